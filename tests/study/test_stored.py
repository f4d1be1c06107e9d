import shutil
from pathlib import Path

import prunelab

STORED = Path(__file__).parent / "stored/format-1"
STUDY = {
    "models": "mlp:6",
    "data": "digits",
    "seeds": [0, 1],
    "baseline": {"epochs": 8},
    "training": {"lr": 0.01},
    "search": {"epochs": 1, "grid": {"batch_size": [32]}},
    "methods": ["thinet", "consensus"],
    "budgets": "flops=70%",
    "robustness": "fgsm",
}


def test_a_stored_study_opens_whole_and_its_cells_keep_their_keys(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "study")
    (answer,) = prunelab.write_report(folder).answers
    assert "thinet at flops=70% has 33.3% fewer FLOPs, and -37.78 ± 24.71 points" in answer
    results = prunelab.run_study(STUDY, folder, workers=0)
    assert (results.ran, results.to_dict()["counts"]) == (0, {"done": 5, "out_of_reach": 2})
    for cell, record in results:
        if record.measured and cell.kind != "search":
            assert prunelab.evaluate(folder / "models" / cell.key, "digits").accuracy == record.measurement["accuracy"]
