"""Trained weights never get a scaling that was fitted to the data."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import prunelab
from prunelab import PrunelabError
from prunelab.data import Feed
from tests.networks import Net

NET = """
import torch
from torch import nn

def fresh():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 2))

def seeded():
    torch.manual_seed(0)
    return fresh()

def trained():
    model = fresh()
    model.load_state_dict(torch.load(__file__.replace("net.py", "w.pt")))
    return model

def backbone():
    model = trained()
    model[3] = nn.Linear(8, 2)
    return model
"""
FLAGS = r"--mean.*--std.*plain pixels in 0\.\.1, those are 0 and 1.*--no-normalise.*0 to 255"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    torch.save(prunelab.load_model("net.py:fresh").model.state_dict(), "w.pt")
    for number in range(20):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (51 + number,) * 3).save(folder / f"{number}.png")


@pytest.mark.parametrize("model", ["net.py:trained", "net.py:backbone", "net.py:fresh --weights w.pt"])
@pytest.mark.parametrize("command", ["evaluate", "train --out a", "prune --keep flops=50% --out a"])
def test_trained_weights_need_their_scaling(model, command, cli):
    assert re.search(FLAGS, cli.refusal(*command.split(), *model.split(), "--data", "photos"))


def test_arrays_need_it_too():
    np.savez("rows.npz", x=np.random.rand(20, 48), y=np.arange(20) % 2)
    with pytest.raises(PrunelabError, match=r"do not say how rows\.npz should be scaled"):
        prunelab.load_model("net.py:trained", "rows.npz")


@pytest.mark.parametrize(("options", "value"), [({"mean": [0], "std": [1]}, 0.2), ({"normalise": False}, 51)])
def test_the_options_give_what_the_message_says(options, value):
    data = prunelab.load_data("photos")
    opened = prunelab.load_model("net.py:trained", data, **options)
    inputs = Feed(data.main, opened.preprocessing, torch.device("cpu")).example(1)
    torch.testing.assert_close(inputs, torch.full((1, 3, 4, 4), float(value)))


def test_raw_pixels_need_no_data():
    opened = prunelab.load_model("timm:test_resnet", pretrained=False, normalise=False)
    assert opened.preprocessing(torch.full((1, 3, 1, 1), 51, dtype=torch.uint8)).flatten() == pytest.approx([51] * 3)


@pytest.mark.parametrize(
    ("factory", "options"), [("fresh", {}), ("seeded", {"new_head": True}), ("seeded", {"pretrained": False})]
)
def test_random_weights_have_their_scaling_fitted(factory, options):
    opened = prunelab.load_model(f"net.py:{factory}", "photos", **options)
    assert opened.preprocessing.mean == pytest.approx([60.5 / 255] * 3, abs=0.01)


def test_the_structure_needs_no_scaling(cli):
    assert cli.json("inspect", "net.py:fresh", "--weights", "w.pt", "--data", "photos")["params"] == 410


def test_a_given_preprocessing_says_the_scaling():
    given = prunelab.ArrayPreprocessing(mean=[0.1], std=[0.7])
    found = prunelab.train("net.py:trained", "photos", preprocessing=given, steps=0).artifact.preprocessing
    assert (found.mean, found.std) == (given.mean, given.std)


def test_a_model_without_a_scaling_predicts_no_image_files():
    with pytest.raises(PrunelabError, match="no stored normalisation"):
        list(prunelab.predict(prunelab.load_model("net.py:trained", input_shape=[4]), "photos"))


def stored_as_format_2(artifact, folder):
    file = artifact.save(folder) / "prunelab.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    return file.parent


def test_only_the_first_releases_models_predict_raw_pixels():
    tensors = torch.rand(40, 3, 4, 4), torch.arange(40) % 2
    model = Net(lambda m, x: m.head(x.flatten(1).float()), head=torch.nn.Linear(48, 2))

    def trained_by(version, **settings):
        artifact = prunelab.train(model, tensors, steps=0, **settings).artifact
        artifact.manifest.provenance[0]["versions"]["prunelab"] = version
        return artifact

    with pytest.raises(PrunelabError, match="no stored normalisation"):
        list(prunelab.predict(trained_by("0.2.0", preprocessing={"legacy_decoding": True}), "photos"))

    old = prunelab.load(stored_as_format_2(trained_by("0.1.0"), "old"), model)
    expected = model(torch.full((1, 3, 4, 4), 51)).softmax(1).max().item()
    for artifact in (old, prunelab.load(old.save("again"), model)):
        assert next(prunelab.predict(artifact, "photos")).confidence == pytest.approx(expected)


def test_an_old_artifacts_weights_ignore_transparency_as_the_artifact_does():
    artifact = prunelab.load_model("mlp:8", "photos")
    for folder, is_old in ((artifact.save("new"), False), (stored_as_format_2(artifact, "old"), True)):
        by_weights = prunelab.load_model("mlp:8", "photos", weights=folder / "model.safetensors")
        assert [each.preprocessing.legacy_decoding for each in (prunelab.load(folder), by_weights)] == [is_old] * 2


@pytest.mark.slow
def test_the_c_of_a_model_that_takes_blue_first_matches_pytorch():
    given = prunelab.ArrayPreprocessing(shape=(3, 4, 4), mean=[0.1, 0.2, 0.3], std=[0.4, 0.5, 0.6], bgr=True)
    result = prunelab.export(prunelab.load_model("net.py:trained").model, "c", format="c", preprocessing=given)
    assert result.checked
    assert result.max_difference < 1e-5
