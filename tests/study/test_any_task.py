"""Studies of other tasks, targets and precisions, and with the repair."""

from pathlib import Path

import pytest
import torch
from torch import nn

import prunelab
from tests.any_models import review_model, reviews, smooth_images
from tests.networks import conv, fitted
from tests.study.test_running import by_name, run


def denoising():
    clean = smooth_images(160, 8, 8)
    data = clean + 0.2 * torch.randn_like(clean), clean
    model = nn.Sequential(conv(1, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 1))
    return fitted(model, data, loss=nn.functional.mse_loss), data


@pytest.mark.slow
def test_a_denoiser_is_compared_by_psnr_as_prune_measures_it(tmp_path):
    model, data = denoising()
    study = {"models": model, "data": data, "methods": ["auto", "random"], "budgets": "flops=50%", "steps": 3}
    found = by_name(prunelab.run_study(study | {"seeds": [0, 1]}, tmp_path))
    by_hand = prunelab.prune(model, data, keep="flops=50%", steps=3, seed=1, round_to=1, training={"keep_best": False})
    assert {label for label, _ in found} == {"unpruned", "auto", "random"}
    assert found["auto", 1].measurement["figures"] == by_hand.pruned.figures
    assert found["unpruned", 1].measurement["figures"] == by_hand.original.figures
    psnr = {key: record.measurement["figures"]["psnr"] for key, record in found.items()}
    change = sum(psnr["auto", seed] - psnr["unpruned", seed] for seed in (0, 1)) / 2
    (answer,) = prunelab.write_report(tmp_path).answers
    assert all(words in answer for words in ("auto at flops=50%", f"{change:+z.2f} ± ", "dB of PSNR"))
    assert "Δ PSNR" in (tmp_path / "tables/scores.md").read_text(encoding="utf-8")
    with pytest.raises(prunelab.PrunelabError, match="task is match, and thinet can only take a classifier"):
        prunelab.run_study(study | {"methods": "thinet"}, dry_run=True)


@pytest.mark.slow
def test_a_regression_is_not_ranked_by_its_error_as_if_more_were_better(tmp_path):
    inputs = torch.randn(300, 4)
    data = inputs, inputs.square().sum(1, keepdim=True)
    model = fitted(nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)), data, loss=nn.functional.mse_loss)
    study = {"models": model, "data": data, "methods": ["random", "auto"], "budgets": "flops=30%", "seeds": [0]}
    prunelab.run_study(study, tmp_path)
    assert ": auto at flops=30%" in prunelab.write_report(tmp_path).answers[0]


def test_a_task_of_ones_own_without_labels_is_compared_by_fidelity(tmp_path):
    class Loudness(prunelab.Task):
        def divergence(self, student, teacher, batch):
            return (student["output"].abs() - teacher["output"].abs()).square().mean()

    model, (inputs, _) = denoising()
    study = {"models": {"name": model, "task": Loudness()}, "data": {"name": inputs}, "methods": "magnitude"}
    _, (cell, record) = prunelab.run_study(study | {"budgets": "flops=70%", "seeds": [0]}, tmp_path)
    stored = prunelab.load(tmp_path / "models" / cell.key, model).manifest.measurements
    assert (stored["task"], record.details["fidelity"]) == ("custom", pytest.approx(1 - stored["fidelity"]["output"]))
    assert (
        f"{-100 * stored['fidelity']['output']:+z.2f} points of fidelity" in prunelab.write_report(tmp_path).answers[0]
    )


@pytest.mark.slow
def test_a_hugging_face_folder_as_a_classifier_and_as_an_embedder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    review_model(Path("published"))
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(*reviews(), strict=True)))
    models = [
        {"name": "hf:published", "label": "classes"},
        {"name": "hf:published", "task": "embed", "label": "vectors"},
    ]
    study = {"models": models, "data": "reviews.csv", "methods": "magnitude", "budgets": "flops=80%", "seeds": [0]}
    results = prunelab.run_study(study | {"steps": 2}, "out", workers=0)
    assert [(cell.kind, record.message) for cell, record in results] == [
        (kind, "") for kind in ("baseline", "control", "prune", "baseline", "prune")
    ]
    first, second = prunelab.write_report("out").answers
    assert ("points of accuracy" in first, "points of fidelity" in second) == (True, True)


@pytest.mark.slow
def test_each_method_runs_with_and_without_the_repair_and_at_each_precision(tmp_path):
    methods = ["magnitude", "han", {"name": "auto", "precision": "int8", "budgets": []}]
    settings = {"methods": methods, "budgets": ["flops=50%", "weights=50%"], "seeds": [0], "steps": 0}
    results = run(tmp_path, repair=[False, True], target="c", **settings)
    stored = {cell.label: prunelab.load(tmp_path / "models" / cell.key) for cell, _ in results if cell.kind == "prune"}
    assert {label: each.precision for label, each in stored.items()} == {
        "magnitude": "float32",
        "magnitude + repair": "float32",
        "han": "float32",
        "auto in int8": "int8",
    }
    assert {each.manifest.measurements["target"] for each in stored.values()} == {"c"}
    found = by_name(results)
    assert found["magnitude + repair", 0].details["fidelity"] > found["magnitude", 0].details["fidelity"]
    with pytest.raises(prunelab.PrunelabError, match=r"methods\[1\].*single weights"):
        run(tmp_path, methods=[{"name": "han", "repair": True}], budgets="weights=9%")
    with pytest.raises(prunelab.PrunelabError, match=r"\(target\).*does not measure latency"):
        run(tmp_path, methods="auto", budgets="latency=50%", target="c")


@pytest.mark.slow
def test_models_are_timed_at_their_precision(tmp_path, simulated):
    methods = [{"name": "auto", "precision": ["float32", "int8"]}]
    found = by_name(run(tmp_path, models="mlp:512", methods=methods, seeds=[0], steps=0, latency=True))
    assert found["auto in int8", 0].measurement["latency_ms"] != found["auto", 0].measurement["latency_ms"]
