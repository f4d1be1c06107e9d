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
        (((X, X), Y), r"takes \(input\), and a batch gives \(float32\[2, 3\], float32\[2, 3\]\)"),
        ({"x": X, "labels": Y}, r"takes \(input\), and a batch gives \(x=float32\[2, 3\]\)"),
        (DataLoader([{"pixels": x, "labels": y} for x, y in zip(X, Y, strict=True)], 8), r"gives \(pixels="),
        (DataLoader(list(X), 8), "has inputs and no labels"),
        (TensorDataset(X), "has inputs and no labels"),
        ((X, Y - 0.5), "must be one whole number"),
        ((X, Y[:7]), "40 inputs and 7 labels"),
        (7, "The data is of the type int"),
    ],
)
def test_a_batch_of_another_form(data, message):
    with pytest.raises(prunelab.PrunelabError, match=message):
        prunelab.train(torch.nn.Linear(3, 2), data)


def test_a_table_with_one_class(tmp_path, cli):
    (table := tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{number},Benign\n" for number in range(40)))
    assert "has only one class, Benign" in cli.refusal("train", "mlp:4", "--data", table, "--out", tmp_path / "a")
