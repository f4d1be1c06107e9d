"""Every kind of cell in each recipe's paper profile, on a few made-up samples and for a step or two."""

import copy

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

import prunelab
from prunelab.evaluation.robustness.corruptions import CORRUPTIONS
from prunelab.study.study_file import StudyFile
from tests.packets import packet_lines, write_lines


def paper(name, **changes):
    content = copy.deepcopy(dict(StudyFile.open(name).content))
    study = content | content.pop("profiles")["paper"] | {"seeds": [0], "steps": 1} | changes
    del study["epochs"]
    study.pop("profiles", None)
    return study


def run(study, folder, data):
    results = prunelab.run_study(study, folder / "out", data=data, workers=0)
    # One step of training may well leave a model that predicts one class.
    assert [(cell, record.message) for cell, record in results if not record.measured] == []
    assert prunelab.write_report(folder / "out").answers
    return results


def noise(*shape):
    return np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)


def write_images(folder, count):
    for wnid in ("n01440764", "n01443537"):
        (folder / wnid).mkdir(parents=True)
        for number, image in enumerate(noise(count, 32, 32, 3)):
            Image.fromarray(image).save(folder / wnid / f"{number}.JPEG")


@pytest.fixture
def consensus(tmp_path, monkeypatch):
    study = paper("consensus", limit=4, robustness_options={"corruption_limit": 1})
    study["training"]["batch_size"] = 4
    for method in (each for each in study["methods"] if each["name"] != "auto"):
        method["options"] |= {"batchnorm_samples": 0} | ({"samples": 8} if method["name"] == "consensus" else {})
    # Random weights under a few steps give features that are large, but finite.
    study["training"]["lr"] = 1e-9
    for part, count in (("data_batch_1", 24), ("test_batch", 4)):
        (tmp_path / "cifar-10-batches-bin").mkdir(exist_ok=True)
        rows = np.hstack([np.arange(count, dtype=np.uint8)[:, None] % 2 * 9, noise(count, 3072)])
        rows.tofile(tmp_path / f"cifar-10-batches-bin/{part}.bin")
    np.savez(tmp_path / "cifar102_test.npz", images=noise(4, 32, 32, 3), labels=np.arange(4) * 3)
    (tmp_path / "CIFAR-10-C").mkdir()
    np.save(tmp_path / "CIFAR-10-C/labels.npy", np.arange(10) % 2 * 9)
    for name in CORRUPTIONS:
        np.save(tmp_path / f"CIFAR-10-C/{name}.npy", noise(10, 32, 32, 3))
        write_images(tmp_path / "ImageNet-C" / name / "5", 1)
    write_images(tmp_path / "imagenet/train", 8)
    write_images(tmp_path / "imagenet/val", 2)
    (tmp_path / "resnets").mkdir()
    for model in study["models"]:
        state = prunelab.load_model(model["name"], pretrained=False).model.state_dict()
        scaling = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
        save_file(state, tmp_path / model.setdefault("weights", "resnets/resnet50.safetensors"), scaling)
    study["models"][-1]["input_shape"] = 32
    return study


@pytest.mark.slow
def test_consensus_every_method(consensus, tmp_path):
    consensus["models"] = [consensus["models"][0] | {"budgets": "flops=94%"}]
    results = run(consensus, tmp_path, tmp_path)
    assert len({cell.label for cell, _ in results if cell.kind == "prune"}) == 2 + 8 + 2 + 1
    assert {tuple(each.measurement["robustness"]) for _, each in results} == {("fgsm", "shift", "cifar-c")}


@pytest.mark.slow
def test_consensus_every_model_reaches_its_last_budget(consensus, tmp_path):
    consensus |= {"methods": consensus["methods"][-1:], "robustness": []}
    consensus["models"] = [model | {"budgets": model["budgets"][-1]} for model in consensus["models"]]
    found = [record for cell, record in run(consensus, tmp_path, tmp_path) if cell.kind == "prune"]
    assert [record.steps for record in found] == [9, 15, 21, 8]
    assert "imagenet-c" in found[-1].measurement["robustness"]


@pytest.mark.slow
def test_percentile(tmp_path):
    study = paper("percentile", steps=2, budgets=["weights=90%", "weights=1%"])
    study["search"] = {"grid": {name: [values[0], values[-1]] for name, values in study["search"]["grid"].items()}}
    kinds = [cell.kind for cell, _ in run(study, tmp_path, "digits")]
    assert kinds == ["search"] * 16 + ["baseline"] + ["prune"] * 10


@pytest.mark.slow
def test_intrusion(tmp_path):
    (tmp_path / "packets").mkdir()
    labels = "Benign", "DNS Flood", "SYN Flood", "Port Scan", "OS Scan", "Slowloris"
    write_lines(tmp_path / "packets/ACI-IoT-2023-Payload.csv", packet_lines(dict.fromkeys(labels, 12)))
    study = paper("intrusion", baseline={"steps": 10}, budgets="width=87%,79%")
    study["methods"][1]["grid"]["group"] = [13]
    study["methods"][-1]["budgets"] = "flops=1%"
    results = run(study, tmp_path, tmp_path)
    assert len({(cell.setting, cell.method) for cell, _ in results if cell.kind == "prune"}) == 2 * 8
    assert [len(each.measurement["per_class"]) for cell, each in results if cell.kind == "baseline"] == [4, 6]
    theseus = next(record for cell, record in results if cell.method == "iterative-theseus")
    assert theseus.steps == theseus.details["replacements"] + 1
