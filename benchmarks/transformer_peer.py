"""Torch-Pruning on a timm vision transformer, set up as its own example for those is, at a measured speed-up."""

import copy
from dataclasses import replace
from itertools import product

import torch
import torch_pruning as tp
from timm.layers import Attention
from torch import nn

import prunelab
from benchmarks import torch_pruning_peer as peer
from prunelab.api.subject import Subject
from prunelab.structure.cost import measure_cost
from prunelab.training.keep_best import Validation

# What may be cut: the MLPs' units, those and the heads' widths, or the embedding too.
SCOPES = ("MLPs", "MLPs and attention", "everything")
SCORING_SAMPLES, VALIDATION_SAMPLES = 128, 48


def cut(
    model: nn.Module, choice: peer.Choice, scope: str, ceiling: float, example: torch.Tensor, grads: list
) -> nn.Module | None:
    """The least pruning ratio that meets the ceiling on FLOPs, by bisection."""

    def at(ratio: float) -> nn.Module:
        pruned = copy.deepcopy(model).eval()
        for parameter, grad in zip(pruned.parameters(), grads, strict=True):
            parameter.grad = grad.clone()
        attentions = [each for each in pruned.modules() if isinstance(each, Attention)]
        ignored = [pruned.head, *(each.qkv for each in attentions if scope == "MLPs")]
        ignored += [block.mlp.fc2 for block in pruned.blocks if scope != "everything"]
        heads = {each.qkv: each.num_heads for each in attentions}
        settings = {
            "global_pruning": choice.is_global,
            "pruning_ratio": ratio,
            "ignored_layers": ignored,
            "round_to": 4,
        }
        tp.pruner.BasePruner(pruned, example[:1], choice.scorer(), num_heads=heads, **settings).step()
        for each in attentions:
            each.attn_dim = each.qkv.out_features // 3
            each.head_dim = each.attn_dim // each.num_heads
        pruned.zero_grad()
        return pruned

    low, high, best = 0.0, 0.8, None
    for _ in range(6):
        pruned = at(ratio := (low + high) / 2)
        if measure_cost(pruned, example).flops <= 1.02 * ceiling:
            high, best = ratio, pruned
        else:
            low = ratio
    return best


def at_speedup(original: prunelab.Artifact, data: prunelab.Data, speedup: float, flops: int) -> str:
    """The setup that is nearest to the original on validation images at these FLOPs, and then no faster than asked."""
    subject = Subject.of(original, data, None, torch.device("cpu"), 0)
    splits, model, example = subject.splits(0)[0], subject.model, subject.example
    grads = peer.gradients(model, subject.feed(splits.train.limited(SCORING_SAMPLES, 0)))
    judge = Validation(subject.feed(splits.val), model).limited(VALIDATION_SAMPLES, 0)
    choices = [
        peer.Choice(importance, is_global) for importance in ("magnitude", "taylor") for is_global in (False, True)
    ]
    cuts = {setup: found for setup in product(choices, SCOPES) if (found := cut(model, *setup, flops, example, grads))}
    best = max(cuts, key=lambda setup: judge(cuts[setup]).score)
    rival = replace(original, model=cuts[best])
    while (
        measured := prunelab.evaluate(rival, data, against=original, latency=True, limit=2).speedup
    ) > 1.02 * speedup:
        flops *= measured / speedup
        rival = replace(original, model=cut(model, *best, flops, example, grads))
    return (
        f"Torch-Pruning ({best[0]}, {best[1]}): {100 * prunelab.evaluate(rival, data).accuracy:.1f} at {measured:.2f}x"
    )
