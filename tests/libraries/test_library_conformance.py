"""What holds for every library, over the registry and the toy."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

import prunelab
from prunelab import PrunelabError
from prunelab.api.export import deployed_without_data
from prunelab.api.subject import Subject
from prunelab.data import as_data
from prunelab.libraries.registry import LIBRARIES, library_named, library_of, usual_task
from prunelab.structure.modules.running import outputs_of
from tests import toys

FACTORY = """
from torch import nn

class Net(nn.Sequential):
    pass

def make():
    return Net(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 3))
"""
PORTS = (["input"], ["scores"])
SLOW = ("timm", "torchvision", "transformers")
# These have no classifiers. See test_sentence_transformers.py and tests/detection.
OTHERS = "sentence-transformers", "torchvision-detectors", "ultralytics"
KEYS = [key for key in LIBRARIES | toys.LIBRARIES if key not in OTHERS]
every_library = pytest.mark.parametrize(
    "key", [pytest.param(key, marks=[pytest.mark.slow] if key in SLOW else []) for key in KEYS]
)


@pytest.fixture(autouse=True)
def with_toys(monkeypatch):
    for key, library in toys.LIBRARIES.items():
        monkeypatch.setitem(LIBRARIES, key, library)


def small_model(key, folder):
    """Return the name of a small classifier of images. A new library adds its own here."""
    if key == "factory":
        (folder / "net.py").write_text(FACTORY)
        return f"{folder}/net.py:make"
    if key == "transformers":
        import transformers

        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=3)
        transformers.ResNetForImageClassification(config).save_pretrained(folder / "hub")
        return f"hf:{folder}/hub"
    names = {"builtin": "mlp:16", "timm": "timm:test_resnet", "torchvision": "torchvision:squeezenet1_1"}
    return (names | {"gated": "gated:16"})[key]


def images(key):
    side = 32 if key in SLOW else 8
    return torch.randn(48, 3, side, side, generator=torch.Generator().manual_seed(0)), torch.arange(48) % 3


@every_library
def test_a_name_and_its_module_have_one_library(key, tmp_path):
    name = small_model(key, tmp_path)
    data = images(key)
    model = prunelab.load_model(name, data, pretrained=False).model
    assert [each for each, library in LIBRARIES.items() if library.has_name(name)] == [key]
    assert library_of(model) is library_named(name)
    # Nothing but its library says what a bare module's outputs mean, and a plain Sequential could be anyone's.
    expected = "match" if key in ("builtin", "factory") else "classify"
    assert usual_task(model, outputs_of(model, data[0][:2])).name == expected


@every_library
def test_a_model_is_opened_by_name_pruned_saved_and_opened_again(key, tmp_path):
    name = small_model(key, tmp_path)
    data = images(key)
    opened = prunelab.load_model(name, data, pretrained=False)
    result = prunelab.prune(opened, data, keep="params=70%", method="magnitude", round_to=1, steps=0, quiet=True)
    folder = result.save(tmp_path / "small")
    again = prunelab.load(folder, base=name if key == "factory" else None).model

    sizes = [sum(each.numel() for each in model.parameters()) for model in (again, opened.model)]
    assert sizes[0] <= 0.7 * sizes[1]
    assert type(again).__name__ == type(opened.model).__name__
    torch.testing.assert_close(outputs_of(again, data[0]), outputs_of(result.model, data[0]), rtol=0, atol=0)


@every_library
def test_a_file_of_weights_is_loaded(key, tmp_path):
    name = small_model(key, tmp_path)
    data = images(key)
    state = prunelab.load_model(name, data, pretrained=False, seed=1).model.state_dict()
    torch.save(state, tmp_path / "weights.pt")
    opened = prunelab.load_model(name, data, weights=tmp_path / "weights.pt")
    assert opened.trained
    torch.testing.assert_close(opened.model.state_dict(), state)


@every_library
def test_the_size_of_grey_files_is_set_without_changing_their_channels(key, tmp_path):
    for number in range(12):
        (tmp_path / "grey" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (40, 40), 20 * number).save(tmp_path / "grey" / "abc"[number % 3] / f"{number}.png")
    name, settings = small_model(key, tmp_path), {"mean": [0.5], "std": [0.5]}
    # With weights, a model has the channels that it was made with.
    state = prunelab.load_model(name, images(key), pretrained=False).model.state_dict()
    torch.save(state, tmp_path / "weights.pt")
    weights = tmp_path / "weights.pt" if key in SLOW else None
    opened = prunelab.load_model(name, tmp_path / "grey", weights=weights, input_shape=[32], **settings)
    assert opened.preprocessing.shape == (3 if key in SLOW else 1, 32, 32)


def test_a_stored_configuration_does_not_make_a_model_hugging_faces(tmp_path):
    opened = prunelab.load_model("gated:16", images("gated"))
    base = opened.manifest.base.model_copy(update={"config": {"width": 16}})
    configured = replace(opened, manifest=opened.manifest.model_copy(update={"base": base}))
    subject = Subject.of(configured, as_data(images("gated")), None, torch.device("cpu"), seed=0)
    assert subject.deployed(subject.model).ports == PORTS
    assert deployed_without_data(configured, None, None, 0, None).ports == PORTS


def test_the_toy_is_offered_for_an_unknown_name_and_refuses_its_own_bad_ones():
    with pytest.raises(PrunelabError, match=r"Choose from: .*gated:NAME"):
        prunelab.load_model("nothing")
    with pytest.raises(PrunelabError, match="Write gated:32"):
        prunelab.load_model("gated:wide")
