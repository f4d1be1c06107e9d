import pytest
import torch
from torch import nn

import prunelab
from tests.networks import noise_data, pooled_head


def wide(groups=1):
    return nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3, groups=groups), nn.Conv2d(64, 4, 1), pooled_head(4))


@pytest.mark.parametrize(
    ("make", "is_native", "training", "expected"),
    [
        (wide, True, {}, torch.bfloat16),
        (wide, False, {}, torch.float32),
        (wide, True, {"mixed_precision": False}, torch.float32),
        (lambda: wide(groups=2), True, {}, torch.float32),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), pooled_head(4)), True, {}, torch.float32),
    ],
    ids=["wide", "emulated", "turned off", "grouped", "tiny"],
)
def test_train_uses_bfloat16_where_it_is_faster(monkeypatch, make, is_native, training, expected):
    capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=is_native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    model, seen = make(), set()
    model[0].register_forward_hook(lambda layer, _, output: seen.add(output.dtype) if layer.training else None)
    prunelab.train(model, noise_data((3, 12, 12)), steps=1, training=training, device="cpu")
    assert seen == {expected}
