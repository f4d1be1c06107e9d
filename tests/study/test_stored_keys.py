"""A study whose model is an object finds its stored cells by a digest, which no new field may change."""

import hashlib

import pytest
from torch import nn

import prunelab
from prunelab.artifact import Artifact
from prunelab.artifact.manifest import read_manifest
from prunelab.study import objects


@pytest.fixture
def digest(monkeypatch):
    # The digest of the weights has PyTorch's source in it.
    monkeypatch.setattr(objects, "weights_digest", lambda model: "")

    def of(model, preprocessing=None):
        described = objects.GivenModel(model, preprocessing, None, None).digest()
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    return of


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("fully-integer", "8ac49368ccee"),
        ("int8", "2cb8819e23ca"),
        ("keep-channels", "eaadee78eb69"),
        ("packets", "e9024e90ca4e"),
        ("replace-layers-table", "be2ef1152ebe"),
    ],
)
def test_a_stored_artifact(digest, request, name, released):
    manifest = read_manifest(request.config.rootpath / "tests/artifact/stored" / name / "prunelab.json")
    assert digest(Artifact(nn.Identity(), manifest)) == released


def test_a_model_that_was_just_opened(digest):
    assert digest(prunelab.load_model("mlp:2", "digits")) == "1fea34f72def"


def test_a_given_preprocessing(digest):
    scaling = {"mean": [0.5] * 3, "std": [0.25] * 3}
    assert digest(nn.Identity(), prunelab.ArrayPreprocessing(**scaling)) == "4b4e28aef75a"
    assert digest(nn.Identity(), prunelab.ArrayPreprocessing(**scaling, bgr=True)) != "4b4e28aef75a"
