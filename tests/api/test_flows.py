import copy

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab import PrunelabError
from tests.networks import noise_data


@pytest.fixture
def memorised(tmp_path):
    """Random labels, which a model gets right only on what it was trained on."""
    generator = np.random.RandomState(0)
    np.savez(tmp_path / "noise.npz", x=generator.randn(300, 60), y=generator.randint(0, 10, 300))
    return tmp_path / "noise.npz"


def test_later_commands_never_test_on_what_was_trained_on(memorised, tmp_path):
    trained = prunelab.train("mlp:256", memorised, epochs=40, seed=3, training={"lr": 0.01, "keep_best": False})
    folder = trained.save(tmp_path / "a")
    assert trained.measurement.accuracy < 0.25
    assert prunelab.evaluate(folder, memorised, seed=8) == trained.measurement
    assert (
        prunelab.prune(folder, memorised, method="magnitude", keep="flops=90%", seed=9).original == trained.measurement
    )
    everything = prunelab.evaluate(
        copy.deepcopy(trained.model), memorised, preprocessing=trained.artifact.preprocessing
    )
    assert (everything.samples, everything.accuracy > 0.7) == (300, True)


def test_two_models_are_compared_on_what_neither_saw(memorised):
    first, second = (prunelab.train("mlp:256", memorised, epochs=1, seed=s) for s in (1, 2))
    both = prunelab.evaluate(first.artifact, memorised, against=second.artifact)
    data = prunelab.load_data(memorised)
    held_out = [set(each.artifact.manifest.splits[0].apply(data).test.rows.tolist()) for each in (first, second)]
    assert both.original.samples == both.pruned.samples == len(held_out[0] & held_out[1]) < 30


def test_measurements_follow_their_definitions():
    scores = torch.eye(3)[[0, 0, 1, 1, 1, 2]]
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    found = prunelab.evaluate(model, (scores, torch.tensor([0, 0, 0, 1, 2, 2])))
    assert (found.accuracy, found.macro_f1) == pytest.approx((4 / 6, (4 / 5 + 2 / 4 + 2 / 3) / 3))
    assert (found.flops, found.params, found.nonzero_params, found.samples) == (9, 9, 3, 6)


@pytest.mark.slow
def test_a_bare_module_needs_preprocessing_for_files(digits_resnet):
    artifact = prunelab.load(digits_resnet)
    with pytest.raises(PrunelabError, match="preprocessing="):
        prunelab.evaluate(artifact.model, "digits")
    given = {"mean": artifact.preprocessing.mean, "std": artifact.preprocessing.std}
    assert prunelab.evaluate(artifact.model, "digits", preprocessing=given) == prunelab.evaluate(artifact, "digits")


def test_classes_are_matched_by_name(tmp_path):
    x, names = np.eye(3).repeat(20, 0), np.array(["ant", "bee", "cat"]).repeat(20)
    np.savez(tmp_path / "all.npz", x=x, y=names)
    np.savez(tmp_path / "some.npz", x=x[20:], y=np.char.upper(names[20:]))
    trained = prunelab.train("mlp:16", tmp_path / "all.npz", steps=100, training={"lr": 0.02}).artifact
    assert prunelab.evaluate(trained, tmp_path / "some.npz").accuracy == 1


def test_fine_tuning_an_artifact_keeps_its_zeros():
    artifact = prunelab.train("mlp:32", "digits", epochs=2).artifact
    artifact.model[1].weight.data[:, ::2] = 0
    assert prunelab.train(artifact, "digits", epochs=1).model[1].weight.count_nonzero() == 32 * 32


def test_one_class_for_everything_is_a_collapse():
    model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 4))
    model[1].bias.data[2] = 100
    assert prunelab.prune(model, noise_data((5,)), method="random", keep="width=50%").collapsed
