import pytest
import torch

import prunelab
from prunelab.libraries.builtin import CifarResNet
from prunelab.methods.depth.consensus.distances import DISTANCES
from prunelab.methods.depth.consensus.method import vote
from tests.masked_twin import randomised
from tests.networks import noise_data, small_resnet

DATA = noise_data((1, 8, 8), classes=10, count=120)


@pytest.mark.parametrize("idle", ["4", "5", "6"])
@pytest.mark.parametrize("metrics", ["all", "cka", "bures,procrustes"])
def test_the_block_that_does_least_goes_wherever_it_is(idle, metrics):
    model = randomised(small_resnet())
    for parameter in model.get_submodule(idle).branch[-1].parameters():
        parameter.data *= 1e-3
    result = prunelab.prune(model, DATA, method="consensus", keep="flops=90%", options={"metrics": metrics})
    (record,) = result.to_dict()["details"]["rounds"]
    assert record["removed"] == idle
    assert list(record["ranks"]) == (list(DISTANCES) if metrics == "all" else metrics.split(","))
    assert all(set(by_block) == {"4", "5", "6"} for by_block in record["distances"].values())
    assert all(by_block[idle] == 1 for by_block in record["ranks"].values())


def test_ties_share_a_rank_and_cka_settles_the_sum():
    distances = {"cka": {"a": 0.3, "b": 0.2, "c": 0.1}, "x": {"a": 1, "b": 1, "c": 5}, "y": {"a": 2, "b": 2, "c": 1}}
    record = vote(distances, ["x", "y"])
    assert record["ranks"] == {"x": {"a": 1, "b": 1, "c": 3}, "y": {"a": 2, "b": 2, "c": 1}}
    assert (record["rank_sums"], record["removed"]) == ({"a": 3, "b": 3, "c": 4}, "b")


def test_the_weights_stay_and_the_statistics_are_those_of_the_shorter_model():
    model = randomised(small_resnet())
    options = {"batchnorm_samples": 120}
    pruned = prunelab.prune(
        model, DATA, val=DATA, test=DATA, method="first-blocks", keep="flops=90%", options=options
    ).model
    assert all(parameter.equal(model.get_parameter(name)) for name, parameter in pruned.named_parameters())
    before_norm = pruned[5].branch[0](pruned[:5](DATA[0]))
    torch.testing.assert_close(pruned[5].branch[1].running_mean, before_norm.mean((0, 2, 3)), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_authors_two_blocks_a_stage_cap_resnet56_at_78_97_percent():
    with pytest.raises(prunelab.PrunelabError, match=r"26,395,264 FLOPs \(flops=21.04%\)"):
        prunelab.prune(
            CifarResNet(56), noise_data((3, 32, 32)), method="consensus", keep="flops=20%", options={"min_blocks": 2}
        )


def test_min_blocks_zero_lets_a_lone_block_go():
    result = prunelab.prune(
        small_resnet(blocks=1), DATA, method="consensus", keep="flops=50%", options={"min_blocks": 0}
    )
    assert isinstance(result.model[3], torch.nn.Identity)


def test_steps_are_shared_among_the_removals():
    result = prunelab.prune(small_resnet(), DATA, method="first-blocks", keep="flops=30%", steps=10)
    assert [(r["removed"], r["steps"]) for r in result.details["rounds"]] == [("4", 3), ("5", 3), ("6", 4)]
