"""Methods that take a `Job`, written and imported as released programs do."""

import numpy as np
import pytest
import torch

import prunelab
from prunelab.methods import METHODS, Job
from prunelab.methods.registry import Options, register
from prunelab.methods.width.magnitude import relative_norms
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions
from prunelab.structure.edits import RemoveBlock
from tests.methods.test_conformance import TEST, prune, same_weights, trained
from tests.networks import small_resnet


@pytest.fixture(autouse=True)
def registry_restored():
    before = set(METHODS)
    yield
    for name in set(METHODS) - before:
        del METHODS[name]


def test_the_released_example_keeps_the_first_units():
    @register("first-units", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions)
    def first_units(job: Job, options: OneShotOptions) -> None:
        """Keep each layer's first units."""
        narrowing = Narrowing(job, options)
        scores = np.zeros(narrowing.map.unit_count)
        narrowing.cut(lambda: narrowing.best(scores, narrowing.counts()))
        job.fine_tune()

    result = prune("first-units", steps=0)
    assert result.pruned.flops <= 0.6 * result.original.flops
    whole = trained().state_dict()
    for name, tensor in result.model.state_dict().items():
        assert tensor.equal(whole[name][tuple(slice(size) for size in tensor.shape)])
    assert METHODS["first-units"].to_dict()["summary"] == "Keep each layer's first units."


@pytest.mark.parametrize("repair", [False, True])
def test_a_job_gives_the_same_model_as_a_problem(repair):
    @register("job-magnitude", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions, any_task=True)
    def magnitude(job, options):
        narrowing = Narrowing(job, options)
        scores = relative_norms(narrowing.map)
        narrowing.cut(lambda: narrowing.best(scores, narrowing.counts(scores)))
        job.fine_tune()

    ours, built_in = (prune(name, repair=repair, steps=5) for name in ("job-magnitude", "magnitude"))
    assert same_weights(ours.model, built_in.model)
    assert (ours.steps, ours.details) == (5, built_in.details)


def test_a_job_has_its_data_and_its_edits_reach_the_artifact(tmp_path):
    block = next(row["name"] for row in prunelab.inspect(trained(), TEST)["blocks"] if not row["reason"])

    @register("one-block", applies_to="ResNets", budgets=("flops",), options=Options, fresh=True)
    def one_block(job, options):
        assert job.model is not job.original
        job.apply(RemoveBlock(modules=(block,)))
        job.details = {"samples": len(job.calibration(20)), "classes": job.has_classes, "round_to": job.round_to}
        job.trainer.fit(job.model, job.trainer.remaining, job.loss)

    result = prune("one-block", keep="flops=95%", steps=3)
    assert METHODS["one-block"].from_scratch
    assert (result.steps, result.details) == (3, {"samples": 20, "classes": True, "round_to": 1})
    again = prunelab.load(result.save(tmp_path / "a"), base=small_resnet()).model
    assert isinstance(again.get_submodule(block), torch.nn.Identity)
    assert same_weights(again, result.model)
