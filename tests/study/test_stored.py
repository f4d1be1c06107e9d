import shutil
from pathlib import Path

import pytest

import prunelab

STORED = Path(__file__).parent / "stored"
SEARCHED = {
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
WITH_AUTO = {
    "models": "mlp:8",
    "data": "digits",
    "seeds": [0],
    "baseline": {"epochs": 20},
    "training": {"lr": 0.01},
    "methods": ["auto", "magnitude"],
    "budgets": "flops=70%",
    "steps": 10,
}


@pytest.mark.parametrize(
    ("name", "study", "answer", "counts"),
    [
        (
            "format-1",
            SEARCHED,
            "thinet at flops=70% has 33.3% fewer FLOPs, and -37.78 ± 24.71 points",
            {"done": 5, "out_of_reach": 2},
        ),
        ("format-1-auto", WITH_AUTO, "auto at flops=70% has 30.1% fewer FLOPs, and +0.28 points", {"done": 4}),
    ],
    ids=["searched", "with auto"],
)
def test_a_stored_study_opens_whole_and_its_cells_keep_their_keys(tmp_path, name, study, answer, counts):
    folder = shutil.copytree(STORED / name, tmp_path / "study")
    (found,) = prunelab.write_report(folder).answers
    assert answer in found
    results = prunelab.run_study(study, folder, workers=0)
    assert (results.ran, results.to_dict()["counts"]) == (0, counts)
    for cell, record in results:
        if record.measured and cell.kind != "search":
            assert prunelab.evaluate(folder / "models" / cell.key, "digits").accuracy == record.measurement["accuracy"]
