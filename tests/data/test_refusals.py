"""Data that cannot be used is refused in words that name the cause."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import prunelab

X, Y = torch.zeros(40, 3), torch.arange(40) % 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "The data has inputs and no labels"),
        (X.numpy(), "The data has inputs and no labels"),
        ((X, Y, Y), "The data has 3 parts"),
        (((X, X), Y), "The data has 2 tensors for its inputs"),
        ({"x": X, "y": Y}, "The data is a mapping, with the keys x, y"),
        (DataLoader([{"pixels": x, "labels": y} for x, y in zip(X, Y, strict=True)], 8), "keys pixels, labels"),
        (DataLoader([((x, x), y) for x, y in zip(X, Y, strict=True)], 8), "A batch has 2 tensors"),
        (DataLoader(list(X), 8), "A batch has inputs and no labels"),
        (TensorDataset(X), "A batch has inputs and no labels"),
        (7, "The data is of the type int"),
    ],
)
def test_a_batch_of_another_form(data, message):
    with pytest.raises(prunelab.PrunelabError, match=message):
        prunelab.train(torch.nn.Linear(3, 2), data)


def test_a_table_with_one_class(tmp_path, cli):
    (table := tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{number},Benign\n" for number in range(40)))
    assert "has only one class, Benign" in cli.refusal("train", "mlp:4", "--data", table, "--out", tmp_path / "a")
