"""Identical inputs stay on one side of a split, whatever form the data has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prunelab import PrunelabError
from prunelab.data import SplitRecord, as_data, split
from prunelab.data.copies import has_copy_in, input_digests
from tests.flows import flow_lines
from tests.packets import packet_lines, write_lines

# Sample i is a copy of input WHICH[i]. Inputs 0 to 39 come three times, and 40 to 119 once. Class 0 comes first.
WHICH = np.array(sorted([*range(120), *range(40), *range(40)], key=lambda each: each % 2))
LABELS = torch.from_numpy(WHICH % 2)
PIXELS = np.random.RandomState(0).randint(0, 256, (120, 6, 6, 3), np.uint8)
INPUTS = torch.from_numpy(PIXELS[WHICH]).float()


class Items(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(WHICH)

    def __getitem__(self, row):
        return self.item(row)


def folder(path):
    for row, which in enumerate(WHICH):
        (path / str(which % 2)).mkdir(exist_ok=True)
        Image.fromarray(PIXELS[which]).save(path / str(which % 2) / f"{row:03}.png")
    return path


def archive(path):
    np.savez(path / "a.npz", x=PIXELS[WHICH], y=LABELS.numpy())
    return path / "a.npz"


def padded(items):
    ids = pad_sequence([ids for ids, _ in items], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([y for _, y in items])}


def tokens(row):
    return torch.full((2 + WHICH[row] % 11,), 1 + WHICH[row]), int(LABELS[row])


NOISY = transforms.Compose([transforms.ToTensor(), lambda image: image + torch.rand(())])
FORMS = {
    "tensor": lambda _: (INPUTS, LABELS),
    "unlabelled": lambda _: INPUTS,
    "npz": archive,
    "files": folder,
    "texts": lambda _: ([f"text {which}" for which in WHICH], LABELS.tolist()),
    "two arguments": lambda _: ((torch.zeros(200, 2), INPUTS), LABELS),
    "padded batches": lambda _: [padded([tokens(row) for row in rows]) for rows in np.array_split(range(200), 50)],
    "padding loader": lambda _: DataLoader(Items(tokens), 4, shuffle=True, collate_fn=padded),
    "dataset": lambda _: DataLoader(Items(lambda row: (INPUTS[row], LABELS[row])), 7, shuffle=True),
    "regression": lambda _: Items(lambda row: (INPUTS[row], torch.rand(3))),
    "augmented folder": lambda path: Subset(ImageFolder(folder(path), NOISY), range(200)),
}


def rows_of(splits):
    return [part.rows.tolist() for part in (splits.train, splits.val, splits.test)]


@pytest.mark.parametrize("form", FORMS)
def test_copies_stay_on_one_side(form, tmp_path):
    data = as_data(FORMS[form](tmp_path))
    train, val, test = rows_of(split(data, SplitRecord.plan(data, "", seed=1)))
    assert sorted(train + val + test) == list(range(200))
    assert sum(len(set(WHICH[rows])) for rows in (train, val, test)) == 120
    assert (len(test), len(val)) == pytest.approx((40, 16), abs=3)
    assert (WHICH[test] < 40).sum() > 15


def test_data_without_copies_is_split_by_the_seed_alone():
    data = as_data((torch.randn(200, 3), LABELS))
    record, earlier = SplitRecord.plan(data, "", seed=1), SplitRecord(fingerprint="", seed=1, test=40, val=16)
    assert (record.moves, rows_of(split(data, record))) == ("", rows_of(split(data, earlier)))


def test_a_record_from_before_copies_were_sought_gives_the_split_that_it_gave():
    record = SplitRecord(fingerprint="", seed=7, test=4, val=3)
    splits = record.apply(as_data((torch.arange(20.0)[:, None] % 10, torch.arange(20) % 2)))
    assert rows_of(splits)[1:] == [[8, 11, 13], [0, 1, 2, 17]]


def test_a_stored_split_outlasts_a_change_to_the_files(tmp_path):
    data = as_data(folder(tmp_path))
    record = SplitRecord.plan(data, "", seed=0)
    before = rows_of(split(data, record))
    for number, file in enumerate(tmp_path.rglob("*.png")):
        Image.new("L", (6, 6), number).save(file)
    assert rows_of(split(as_data(tmp_path), SplitRecord.model_validate_json(record.model_dump_json()))) == before
    with pytest.raises(PrunelabError, match="record of its split is damaged"):
        record.model_copy(update={"moves": record.moves[:20]}).apply(data)


def test_an_input_that_is_half_of_the_data_is_trained_on():
    inputs = torch.cat([torch.zeros(100, 3), torch.randn(100, 3)])
    data = as_data((inputs, torch.arange(200) % 2))
    for seed in range(5):
        assert set(range(100)) <= set(split(data, SplitRecord.plan(data, "", seed)).train.rows.tolist())


def test_files_are_read_whole_only_if_their_size_and_their_middle_agree(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    for name, place, side in (("top", 0, 200), ("bottom", 199, 200), ("middle", 98, 200), ("small", 0, 20)):
        pixels = np.zeros((side, side), np.uint8)
        pixels[place] = 1
        Image.fromarray(pixels).save(tmp_path / "a" / f"{name}.bmp")
    shutil.copy(tmp_path / "a/top.bmp", tmp_path / "a/top (1).bmp")
    read, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path.stem) or read_bytes(path))
    samples = as_data(tmp_path).main
    assert has_copy_in(samples.subset(np.arange(4)), samples.subset(np.array([4]))).tolist() == [0, 0, 0, 1]
    assert read == {"top", "top (1)", "bottom"}


@pytest.mark.parametrize("lines", [flow_lines(60), packet_lines({"Benign": 30, "Scan": 30})])
def test_rows_are_recognised_in_another_file(lines, tmp_path):
    first, second = write_lines(tmp_path / "a.csv", lines), write_lines(tmp_path / "b.csv", lines[:1] + lines[:20:-1])
    data = as_data(first, test=second)
    identities = data.main.store.identities()
    assert has_copy_in(data.main, data.test).tolist() == np.isin(identities, identities[20:]).tolist()


def test_stored_digests_never_change():
    # These are the first eight bytes of SHA-256: of the float32 values 0 and 1, and of "('a',)".
    numbers, texts = as_data(torch.tensor([[-0.0, 1.0]]).double()), as_data(["a"])
    assert [input_digests(each.main).tobytes().hex() for each in (numbers, texts)] == [
        "22b6f43bd8d27738",
        "6d901f05646c4418",
    ]
