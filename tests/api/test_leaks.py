"""The labels here are random and are learnt by heart, so any accuracy well over a half comes from a leak."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab import PrunelabError
from prunelab.data import SplitRecord, as_data, split
from tests.flows import flow_lines
from tests.packets import write_lines

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(600, 64, generator=GENERATOR), torch.randint(2, (600,), generator=GENERATOR)
BY_HEART = {"steps": 100, "training": {"lr": 0.01, "optimizer": "adamw", "keep_best": False}}
CUT = {"method": "magnitude", "keep": "params=80%"}


def rows(start, stop):
    return X[start:stop], Y[start:stop]


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


@pytest.fixture(scope="module")
def learnt():
    """A model that was trained on rows 0 to 199."""
    return prunelab.train(network(), rows(0, 200), val=rows(200, 250), test=rows(250, 300), **BY_HEART).artifact


def test_copies_do_not_raise_the_accuracy():
    data = X[:300].repeat(4, 1), Y[:300].repeat(4)
    result = prunelab.train(network(), data, **BY_HEART)
    assert result.measurement.accuracy < 0.7
    assert prunelab.evaluate(result.artifact, data, seed=3) == result.measurement


@pytest.mark.parametrize("part", ["test", "val"])
def test_a_separate_part_stays_whole_and_training_does_without_it(part, capsys):
    held = {"val": rows(400, 500), "test": rows(500, 600)} | {part: rows(0, 100)}
    result = prunelab.train(network(), rows(0, 400), **held, **BY_HEART)
    assert "100 samples of the data are also" in capsys.readouterr().err
    splits = split(as_data(rows(0, 400), **held), result.artifact.manifest.splits[0])
    assert (splits.train.rows.tolist(), len(getattr(splits, part))) == (list(range(100, 400)), 100)
    assert prunelab.evaluate(result.artifact, rows(0, 100)).accuracy < 0.7
    assert prunelab.evaluate(result.artifact, rows(0, 400), **held) == result.measurement


def test_a_class_keeps_its_only_training_samples():
    labels = Y.clone()
    labels[:5] = 2
    data, test = (X[:200], labels[:200]), (X[[*range(5), *range(300, 395)]], labels[[*range(5), *range(300, 395)]])
    result = prunelab.train(nn.Linear(64, 3), data, val=rows(400, 450), test=test, steps=1)
    assert len(split(as_data(data, rows(400, 450), test), result.artifact.manifest.splits[0]).train) == 200
    assert result.measurement.samples == 95


@pytest.mark.parametrize("part", ["test", "val"])
def test_training_on_labels_refuses_to_be_judged_on_the_training_data(part):
    with pytest.raises(PrunelabError, match=f"also training samples.* {part}="):
        prunelab.train(network(), rows(0, 200), **{part: rows(0, 200)}, steps=1)


def test_pruning_without_training_may_be_tested_on_its_own_data(capsys):
    assert prunelab.prune(network(), rows(0, 200), test=rows(0, 200), **CUT).pruned.samples == 200
    assert "180 of the 200 test samples are also training samples" in capsys.readouterr().err


def test_tables_lose_their_test_rows_unless_they_are_split_by_row(tmp_path):
    lines = flow_lines(400)
    table, test = write_lines(tmp_path / "a.csv", lines), write_lines(tmp_path / "b.csv", lines[:101])
    for how, kept in (("distinct", 300), ("rows", 400)):
        data = prunelab.load_data(table, split=how)
        result = prunelab.train("mlp:4", data, test=test, steps=1)
        splits = split(as_data(data, test=test), result.artifact.manifest.splits[0])
        assert (len(splits.train) + len(splits.val), result.measurement.samples) == (kept, 100)


def test_copies_of_the_training_data_are_left_out_of_a_later_test(learnt, tmp_path, capsys):
    stored, unseen = prunelab.load(learnt.save(tmp_path / "a"), network()), prunelab.evaluate(learnt, rows(200, 400))
    assert "also training" not in capsys.readouterr().err
    assert prunelab.evaluate(stored, rows(0, 200), test=rows(100, 400)) == unseen
    assert "100 of the 300 test samples are also training samples, and are left out" in capsys.readouterr().err
    pruned = prunelab.prune(stored, rows(0, 200), val=rows(400, 500), test=rows(100, 400), **CUT)
    assert pruned.original.accuracy == unseen.accuracy


def test_a_test_split_with_a_harmless_overlap_stays_whole(learnt):
    assert prunelab.evaluate(learnt, rows(0, 200), test=rows(198, 600)).samples == 402


def test_too_few_distinct_inputs_to_hold_any_out_are_warned_of(capsys):
    labels = torch.arange(100) % 2
    prunelab.train(network(), (X[labels], labels), steps=1)
    assert "20 of the 20 test samples are also training samples" in capsys.readouterr().err


def test_any_given_weights_get_the_caution(cli, tmp_path):
    for name, (inputs, labels) in {"a": rows(0, 200), "b": rows(200, 300)}.items():
        np.savez(tmp_path / f"{name}.npz", x=inputs.numpy(), y=labels.numpy())
    data, caution = ("--data", tmp_path / "a.npz"), "If the model was trained on them"
    assert caution not in cli("train", "mlp:8", *data, "--steps", 5, "--out", tmp_path / "m").stderr
    given = "mlp:8", "--weights", tmp_path / "m/model.safetensors", "--mean", 0, "--std", 1, *data
    cut = "--method", "magnitude", "--keep", "params=80%", "--no-latency", "--force", "--out", tmp_path / "p"
    assert caution in cli("prune", *given, *cut).stderr
    assert caution in cli("evaluate", tmp_path / "p", *data).stderr
    assert caution not in cli("prune", *given, *cut, "--test", tmp_path / "b.npz").stderr
    assert caution not in cli("prune", tmp_path / "m", *data, *cut).stderr


def test_an_older_artifact_keeps_its_test_split_and_is_warned_of_the_copies_in_it(capsys):
    data = X[:100].repeat(4, 1), Y[:100].repeat(4)
    artifact = prunelab.train(network(), data, steps=1).artifact
    older = SplitRecord(fingerprint=artifact.manifest.splits[0].fingerprint, seed=0, test=80, val=32)
    artifact = replace(artifact, manifest=artifact.manifest.model_copy(update={"splits": (older,)}))
    assert prunelab.train(artifact, data, steps=1).measurement.samples == 80
    assert "of the 80 test samples are also training samples" in capsys.readouterr().err
