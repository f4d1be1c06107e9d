import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import prunelab
from prunelab.libraries.builtin import CifarResNet
from prunelab.methods.depth.consensus.head_features import HeadFeatures
from prunelab.structure.blocks.finding import find_blocks
from prunelab.structure.cost import measure_cost
from tests.masked_twin import randomised
from tests.networks import Branching, EncoderClassifier, Net, conv, inline, noise_data, pooled_head, small_resnet


def names(stage):
    return [block.name for block in stage.blocks]


@pytest.mark.slow
def test_resnet50_has_twelve_bottlenecks_in_four_stages():
    stages = find_blocks(torchvision.models.resnet50().eval(), torch.randn(2, 3, 32, 32)).stages
    assert [names(stage) for stage in stages] == [
        [f"layer{layer}.{i}" for i in range(1, depth)] for layer, depth in enumerate((3, 4, 6, 3), 1)
    ]
    assert all(stage.fixed for stage in stages)


@pytest.mark.slow
def test_mobilenets_blocks_are_those_it_declares_residual():
    model = torchvision.models.mobilenet_v2().eval()
    declared = [name for name, module in model.named_modules() if getattr(module, "use_res_connect", False)]
    rows = prunelab.inspect(model, noise_data((3, 32, 32)))["blocks"]
    assert [row["name"] for row in rows if row["removable"]] == declared


def test_a_vits_blocks_are_its_whole_layers():
    (stage,) = find_blocks(timm.create_model("test_vit", img_size=32).eval(), torch.randn(2, 3, 32, 32)).stages
    assert (names(stage), stage.fixed) == ([f"blocks.{i}" for i in range(6)], 0)


MODELS = {
    "padded shortcuts": (lambda: CifarResNet(20), (3, 8, 8), 7),
    "Winograd": (lambda: small_resnet(width=72), (1, 9, 9), 4),
    "encoder": (EncoderClassifier, (5, 8), 3),
    "inline sums": (inline, (1, 8, 8), 3),
    "no graph": (Branching, (1, 8, 8), 4),
    "depthwise": (lambda: timm.create_model("test_convnext"), (3, 32, 32), 9),
}


@pytest.mark.parametrize("name", MODELS)
def test_features_and_costs_are_those_of_models_really_cut(name):
    make, shape, count = MODELS[name]
    model, inputs = randomised(make()), torch.randn(11, *shape)
    block_map = find_blocks(model, inputs[:6])
    assert len(block_map.blocks) == count
    head = HeadFeatures(model, block_map, inputs[:2])
    gone, *candidates = block_map.blocks
    gone.removal(model).apply(model)
    features, without = head.measure(inputs.split(6), candidates, [gone])

    def head_input(network):
        seen = []
        last = [module for module in network.modules() if isinstance(module, nn.Linear)][-1]
        with last.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach())):
            network(inputs)
        return seen[0]

    torch.testing.assert_close(features, head_input(model), atol=1e-4, rtol=1e-4)
    for block in candidates:
        shorter = block.removal(model).apply(copy.deepcopy(model))
        torch.testing.assert_close(without[block], head_input(shorter), atol=1e-4, rtol=1e-4)
        assert measure_cost(model, inputs) - block.cost == measure_cost(shorter, inputs)


def test_scoring_a_graph_does_not_run_the_model_for_each_candidate():
    model, inputs, passes = small_resnet().eval(), torch.randn(4, 1, 8, 8), []
    block_map = find_blocks(model, inputs)
    head = HeadFeatures(model, block_map, inputs)
    model.register_forward_hook(lambda *_: passes.append(1))
    head.measure([inputs] * 3, block_map.blocks, [])
    assert len(passes) == 1


def test_an_encoder_layer_is_deleted(tmp_path):
    model, data = EncoderClassifier().eval(), noise_data((5, 8))
    result = prunelab.prune(model, data, method="first-blocks", keep="flops=40%")
    assert [entry["removed"] for entry in result.details["rounds"]] == ["encoder.layers.1", "encoder.layers.2"]
    assert len(result.model.encoder.layers) == result.model.encoder.num_layers == 1
    expected = model.head(model.encoder.layers[0](model.embed(data[0])).mean(1))
    torch.testing.assert_close(prunelab.load(result.save(tmp_path / "a"), base=model).model(data[0]), expected)


def test_a_branch_that_would_still_add_something_is_held():
    block_map = find_blocks(randomised(inline(torch.sigmoid)), torch.randn(2, 1, 8, 8))
    assert (len(block_map.blocks), len(block_map.held)) == (0, 3)


def test_a_branch_with_a_second_source_is_no_block():
    def forward(m, x):
        y = m.stem(x)
        return m.head(y + m.branch(torch.cat([y, x], 1)))

    model = Net(forward, stem=conv(1, 6), branch=conv(7, 6), head=pooled_head(6))
    with pytest.raises(prunelab.PrunelabError, match="no removable block"):
        prunelab.prune(model, noise_data((1, 8, 8)), method="consensus", keep="flops=90%")
