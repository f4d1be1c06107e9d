"""A cell's settings are keywords of `prune` and `train`."""

import inspect

import prunelab
from prunelab.study.cell import CellTask, DataSource, ModelSource


def keywords_of(kind):
    return CellTask(kind=kind, model=ModelSource(name="mlp:8"), data=DataSource(path="digits"), seed=0).keywords()


def test_every_setting_reaches_prune_even_at_its_default():
    of_the_cell = {"kind", "model", "data", "seed", "parent", "from_scratch", "as_given", "target"}
    settings = CellTask.model_fields.keys() - of_the_cell
    given = keywords_of("prune")
    assert settings <= given.keys() <= inspect.signature(prunelab.prune).parameters.keys()
    assert given["precision"] == "float32"


def test_a_baseline_gets_only_what_train_takes():
    assert (
        {"steps", "training"} <= keywords_of("baseline").keys() <= inspect.signature(prunelab.train).parameters.keys()
    )
