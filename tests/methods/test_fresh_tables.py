"""The fresh network for tables: its columns, its made-up rows, and its benign rows."""

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.dataset import TensorStore
from prunelab.intrusion.thresholds import Alarms
from prunelab.methods.fresh.columns import Elimination
from prunelab.methods.fresh.rows import mixed_rows
from tests.api.test_resuming import same_weights, steps_of, stopped  # noqa: F401
from tests.pretend_accelerator import DEVICE, pretend_accelerator


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The class is the sign of the sum of a and b. Each other column is a hint that is often wrong."""
    generator = np.random.RandomState(0)
    values = generator.randn(1500, 14)
    labels = values[:, 0] + values[:, 1] > 0
    for column in range(2, 14):
        values[:, column] = (labels ^ (generator.rand(1500) < 0.25)) + 0.1 * values[:, column]
    header = ["a", "b", *(f"hint{number}" for number in range(12)), "label"]
    lines = [
        ",".join([*map("{:.4f}".format, row), "xy"[int(label)]]) for row, label in zip(values, labels, strict=True)
    ]
    path = tmp_path_factory.mktemp("table") / "rows.csv"
    path.write_text("\n".join([",".join(header), *lines]))
    return path


@pytest.fixture(scope="module")
def base(table):
    return prunelab.train("mlp:16", table, steps=5).artifact


@pytest.fixture
def quick(monkeypatch):
    """A few steps choose the columns, and have a teacher."""
    monkeypatch.setattr("prunelab.methods.fresh.columns.FEWEST_STEPS", 20)
    monkeypatch.setattr("prunelab.methods.fresh.rows.BY_HEART", 1)
    monkeypatch.setattr("prunelab.methods.fresh.rows.MIXED_PER_ROW", 2)


def test_the_inputs_with_the_smallest_weights_are_closed_first():
    inputs, network = torch.randn(4000, 4), nn.Linear(4, 2, bias=False)
    network.weight.data = torch.tensor([[0.0, 0, 0, 0], [4, 0, 8, 1]])
    labels = torch.multinomial(network(inputs).detach().softmax(1), 1)[:, 0]
    feed = Feed(Samples.of(TensorStore(inputs), labels), ArrayPreprocessing(), torch.device("cpu"))
    elimination = Elimination(network, feed, count=2, steps=20)
    for step in range(20):
        elimination.after_step(step)
    assert (elimination.ranking(), elimination.open.tolist()) == ([2, 0, 3, 1], [1, 0, 1, 0])


@pytest.mark.slow
def test_training_finds_the_columns_that_the_trees_ranked_last(base, table, monkeypatch):
    monkeypatch.setattr("prunelab.methods.fresh.method.ranked_by_trees", lambda _: tuple(range(13, -1, -1)))
    result, taken = steps_of(lambda: prunelab.prune(base, table, method="fresh", keep="params=80", steps=1000))
    assert (result.pruned.accuracy > 0.97, result.pruned.params <= 80, result.steps, taken) == (True, True, 1000, 1000)
    assert prunelab.prune(base, table, method="fresh", keep="params=80", steps=900).pruned.accuracy < 0.93


@pytest.mark.slow
def test_a_chosen_column_that_takes_more_flash_stays_within_the_budget(table, tmp_path, monkeypatch):
    """The class is a category, whose long names the C must hold to read it."""
    header, *lines = table.read_text().splitlines()
    rows = [f"kind,{header}", *(f"{line[-1] * 60},{line}" for line in lines)]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    base = prunelab.train("mlp:16", tmp_path / "rows.csv", steps=5).artifact
    last = [number for number, name in enumerate(base.preprocessing.feature_names()) if name.startswith("kind")]
    ranking = (*(number for number in range(16) if number not in last), *last)
    monkeypatch.setattr("prunelab.methods.fresh.method.ranked_by_trees", lambda _: ranking)
    request = {"method": "fresh", "keep": "flash=1700", "precision": "int8", "steps": 1000}
    result = prunelab.prune(base, tmp_path / "rows.csv", **request)
    assert (result.pruned.accuracy, result.budget["achieved"]["flash"] <= 1700) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("writes", [20, 60])
def test_a_stopped_run_ends_as_a_whole_one(base, table, quick, stopped, tmp_path, writes):  # noqa: F811
    def run(**settings):
        return prunelab.prune(base, table, method="fresh", keep="params=80", steps=100, **settings)

    stopped(run, writes)
    assert same_weights(run(checkpoint=tmp_path), run())


@pytest.mark.slow
def test_it_mixes_no_devices(base, table, quick):
    with pretend_accelerator():
        result = prunelab.prune(base, table, method="fresh", keep="params=80", steps=300, device=DEVICE)
    assert result.pruned.accuracy > 0.8


def test_made_up_rows_mix_two_rows_of_one_class_and_get_that_class():
    labels = torch.tensor([0, 2]).repeat(50)
    inputs = torch.rand(100, 6) + labels[:, None]
    mixed, probabilities = mixed_rows(inputs, Samples.of(TensorStore(inputs), labels), classes=3, seed=0)
    # (made-up rows, columns): the row that each value comes from.
    sources = (mixed[:, None] == inputs).int().argmax(1)
    assert inputs.gather(0, sources).equal(mixed)
    assert {len(set(row)) for row in sources.tolist()} == {1, 2}
    assert (labels[sources] == probabilities.argmax(1)[:, None]).all()


@pytest.mark.parametrize(("allowed", "odds"), [(250, 2), (10, 10), (0, 10), (1000, 1)])
def test_benign_rows_outnumber_attacks_by_the_root_of_the_rate(allowed, odds):
    alarms, labels = Alarms(benign=(1,), is_benign=np.ones(1000, bool), allowed=allowed), torch.tensor([0, 1, 2, 1])
    assert alarms.repeats(labels, torch.ones(4, dtype=torch.long)).tolist() == [1, odds, 1, odds]
