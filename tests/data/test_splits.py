import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from prunelab.data import ArrayPreprocessing, Feed, SplitRecord, as_data, split
from prunelab.data.feed import augment


def numbered(labels):
    return as_data((torch.arange(float(len(labels)))[:, None], torch.as_tensor(labels)))


@given(st.lists(st.integers(10, 80), min_size=2, max_size=5), st.integers(0, 99))
def test_splits_partition_the_data_in_proportion(sizes, seed):
    data = numbered(torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)))
    splits = split(data, SplitRecord.plan(data, "", seed))
    assert torch.cat([splits.train.rows, splits.val.rows, splits.test.rows]).sort().values.equal(data.main.rows)
    assert (splits.test.labels.bincount(minlength=len(sizes)) - 0.2 * torch.tensor(sizes)).abs().max() < 1.5


def test_what_a_stored_record_gives_never_changes():
    splits = SplitRecord(fingerprint="", seed=7, test=4, val=3).apply(numbered(torch.arange(20) % 2))
    assert (splits.test.rows.tolist(), splits.val.rows.tolist()) == ([0, 1, 2, 17], [8, 11, 13])


def test_classes_of_one_sample_still_give_a_validation_split():
    data = numbered(torch.arange(50))
    assert len(split(data, SplitRecord.plan(data, "", 0)).val) == 4


def test_a_balanced_sample():
    assert numbered([0] * 90 + [1] * 8 + [2] * 2).main.balanced(12, 0).labels.bincount().tolist() == [5, 5, 2]


X, Y = torch.arange(20.0).view(10, 2), torch.arange(10) % 3


class Plain(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return X[index], int(Y[index])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ((X.double().numpy(), Y.tolist()), range(10)),
        (TensorDataset(X, Y), range(10)),
        (Plain(), range(10)),
        (Stream(), range(10)),
        (DataLoader(Plain(), 4, shuffle=True, drop_last=True), range(10)),
        (DataLoader(Plain(), 2, sampler=SubsetRandomSampler([7, 1, 4])), [1, 4, 7]),
    ],
)
def test_forms_of_data_from_python(data, rows):
    ((inputs, labels),) = Feed(as_data(data).main, ArrayPreprocessing(), torch.device("cpu")).batches()
    torch.testing.assert_close((inputs, labels), (X[list(rows)], Y[list(rows)]))


def test_each_image_gets_its_own_crop_and_flip():
    image = torch.randint(1, 256, (3, 8, 8), dtype=torch.uint8)
    crops = [pad(image, (1,) * 4)[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    possible = {variant.numpy().tobytes() for crop in crops for variant in (crop, crop.flip(2))}
    assert {each.numpy().tobytes() for each in augment(image.repeat(300, 1, 1, 1), "crop,flip")} == possible
