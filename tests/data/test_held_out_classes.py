"""Validation and test data whose classes are not those of training are used rightly, or refused by name."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data import as_data


def folders(root, classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (8, 8), (number, 0, 0)).save(root / name / f"{number}.png")
    return root


def image_folder(root, classes):
    return ImageFolder(folders(root, classes), ToTensor())


@pytest.mark.parametrize("part", ["val", "test"])
@pytest.mark.parametrize("opened", [folders, image_folder, lambda *given: DataLoader(image_folder(*given), 3)])
def test_a_part_that_lacks_a_class_keeps_the_numbers_of_training(tmp_path, part, opened):
    data = as_data(opened(tmp_path / "all", "abc"), **{part: opened(tmp_path / "some", "bc")})
    assert getattr(data, part).labels.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("part", ["val", "test"])
@pytest.mark.parametrize("opened", [folders, image_folder])
def test_a_class_that_training_lacks_is_named(tmp_path, part, opened):
    with pytest.raises(PrunelabError, match="does not know: zebra"):
        as_data(opened(tmp_path / "all", "abc"), **{part: opened(tmp_path / "other", ["a", "b", "zebra"])})


def test_folders_named_by_number_match_numbered_labels(tmp_path):
    np.savez(tmp_path / "d.npz", images=np.zeros((12, 8, 8, 3), np.uint8), labels=np.arange(12))
    data = as_data(tmp_path / "d.npz", test=folders(tmp_path / "some", ["2", "10"]))
    assert data.test.labels.tolist() == [10, 10, 2, 2]
    with pytest.raises(PrunelabError, match="has only cat, dog"):
        as_data(tmp_path / "d.npz", test=folders(tmp_path / "named", ["cat", "dog"]))


def test_a_class_of_the_test_folder_alone_is_kept_and_named(tmp_path, capsys):
    folders(tmp_path / "train", "ab"), folders(tmp_path / "test", ["a", "zebra"])
    data = load_data(tmp_path)
    assert [data.classes[label] for label in data.test.labels] == ["a", "a", "zebra", "zebra"]
    assert "no training images of zebra" in " ".join(capsys.readouterr().err.split())


def test_no_split_is_passed_over_in_silence(tmp_path, capsys):
    folders(tmp_path / "train", "ab"), folders(tmp_path, ["test"]), folders(tmp_path / "val", "ab")
    load_data(tmp_path)
    assert "are left out" in " ".join(capsys.readouterr().err.split())
    folders(tmp_path / "validation", "ab")
    with pytest.raises(PrunelabError, match="both val and validation"):
        load_data(tmp_path)


@pytest.mark.parametrize("name", ["val", "valid", "validation"])
def test_an_archive_may_spell_its_validation_split_out(tmp_path, name):
    parts = {"train": 8, name: 4, "test": 6}
    arrays = {f"x_{part}": np.zeros((count, 3)) for part, count in parts.items()}
    np.savez(tmp_path / "d.npz", **arrays, **{f"y_{part}": np.arange(count) % 2 for part, count in parts.items()})
    assert [len(part) for part in load_data(tmp_path / "d.npz").parts()] == [8, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--undersample", "40"]])
def test_rows_of_a_new_class_count_as_errors(tmp_path, cli, flags):
    def table(name, labels, first=0):
        rows = (
            f"{'abz'.index(label) + number / 2000},{label}\n" for label in labels for number in range(first, 120, 2)
        )
        (tmp_path / name).write_text("x,label\n" + "".join(rows))
        return tmp_path / name

    known, held = ["--data", table("train.csv", "ab"), *flags], table("held.csv", "abz", first=1)
    cli.json("train", "mlp:16", *known, "--epochs", 60, "--lr", 0.05, "--out", tmp_path / "a")
    request = ["--method", "magnitude", "--keep", "params=80%", "--steps", 5, "--out", tmp_path / "b"]
    found = cli.json("prune", tmp_path / "a", *known, "--val", held, "--test", held, *request)
    assert found["original"]["samples"] == 180
    assert found["original"]["accuracy"] == pytest.approx(2 / 3)


def test_numbered_labels_beyond_the_model_are_refused():
    x = torch.randn(40, 3)
    with pytest.raises(PrunelabError, match=r"has 2 classes, and .* has 3"):
        prunelab.train(torch.nn.Linear(3, 2), (x, torch.arange(40) % 2), val=(x, torch.arange(40) % 3))
