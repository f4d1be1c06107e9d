"""A study of one's own module and tensors, from Python."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import prunelab
from prunelab import PrunelabError
from tests.networks import digit_tensors

TRAIN, TEST = digit_tensors()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.hidden(x.flatten(1)).relu())


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return copy.deepcopy(prunelab.train(Net(), TRAIN, test=TEST, steps=150, training={"lr": 0.01}).model)


def study(model, **keys):
    data = {"name": TRAIN, "test": TEST}
    return {"models": model, "data": data, "methods": "thinet", "budgets": "flops=50%", "seeds": [0]} | keys


@pytest.mark.slow
def test_the_cells_are_what_prune_gives_and_run_once(model, tmp_path):
    results = prunelab.run_study(study(model, steps=5), tmp_path)
    cell, record = list(results)[-1]
    alone = prunelab.prune(model, TRAIN, test=TEST, method="thinet", keep="flops=50%", steps=5)
    stored = prunelab.load(tmp_path / "models" / cell.key, base=Net())
    assert stored.model(TEST[0]).equal(alone.model(TEST[0]))
    assert (cell.setting, record.measurement["accuracy"]) == ("Net on the data", alone.pruned.accuracy)

    loader = DataLoader(TensorDataset(*TRAIN), batch_size=7)
    assert prunelab.run_study(study(model, steps=5, data={"name": loader, "test": TEST}), tmp_path).ran == 0
    changed = copy.deepcopy(model)
    changed.head.bias.data += 1
    assert prunelab.run_study(study(changed, steps=5), tmp_path).ran == 3
    assert prunelab.run_study(study(model, steps=5, data={"name": TEST, "test": TEST}), tmp_path).ran == 3


def test_two_datasets_with_the_same_labels_are_two_cells(model):
    sets = [{"name": Subset(TensorDataset(TRAIN[0] + n, TRAIN[1]), range(99)), "label": str(n)} for n in (0, 1)]
    assert len({cell.key for cell, _ in prunelab.run_study(study(model, data=sets), dry_run=True)}) == 4


@pytest.mark.slow
def test_workers_are_sent_the_objects_and_a_test_split_that_may_be_known_is_warned_of(model, tmp_path, capsys):
    results = prunelab.run_study(study(model, data=TRAIN), tmp_path, workers=1)
    assert results.to_dict()["counts"] == {"done": 2}
    assert "If the model was trained on them" in capsys.readouterr().err


def test_files_need_the_models_scaling_and_a_pruned_module_its_base(model, tmp_path):
    with pytest.raises(PrunelabError, match="preprocessing"):
        prunelab.run_study(study(model, data="digits"), dry_run=True)
    pruned = prunelab.prune(model, TRAIN, test=TEST, method="magnitude", keep="flops=80%").model
    with pytest.raises(PrunelabError, match='as "base"'):
        prunelab.run_study(study(pruned), dry_run=True)
    entry = {"name": pruned, "base": Net(), "preprocessing": "fit"}
    assert prunelab.run_study(study(entry, data="digits"), tmp_path).to_dict()["counts"] == {"done": 2}


def test_a_fresh_network_in_the_place_of_ones_own_class_opens_again(model, tmp_path):
    result = prunelab.prune(model, TRAIN, test=TEST, keep="params=100", steps=200, options={"min_width": 0.5})
    assert result.details["fresh"]
    assert prunelab.load(result.save(tmp_path / "a"), base=Net()).model(TEST[0]).equal(result.model(TEST[0]))
