"""The layers that edits insert: ones that select or compare inputs, two thin factors, and blocks that merge tokens."""

import copy
import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

# A subclass may compute something else with its weight.
SPLITTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)

# Tokens are merged after these shares of the blocks. A merge after every block loses no less, and takes longer.
DEPTHS = (1 / 4, 2 / 4, 3 / 4)


class SelectInputs(nn.Module):
    """A layer that keeps the positions `indices` of its input's last axis.

    >>> SelectInputs(torch.tensor([0, 2]))(torch.tensor([[5.0, 6.0, 7.0]])).tolist()
    [[5.0, 7.0]]
    """

    indices: Tensor

    def __init__(self, indices: Tensor) -> None:
        super().__init__()
        # Not in the state dict: the edit stores the indices, and has checked them.
        self.register_buffer("indices", indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.index_select(x, -1, self.indices)

    def extra_repr(self) -> str:
        return f"kept={len(self.indices)}"


class CompareInputs(nn.Module):
    """A layer whose outputs are 1 where the input at one of `indices` is above its threshold, and else 0.

    >>> CompareInputs(torch.tensor([0, 0, 1]), torch.tensor([4.5, 5.5, 0.5]))(torch.tensor([[5.0, 6.0]])).tolist()
    [[1.0, 0.0, 1.0]]
    """

    indices: Tensor
    thresholds: Tensor

    def __init__(self, indices: Tensor, thresholds: Tensor) -> None:
        super().__init__()
        self.register_buffer("indices", indices, persistent=False)
        self.register_buffer("thresholds", thresholds, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        values = torch.index_select(x, -1, self.indices)
        above = (values > self.thresholds).to(x.dtype)
        # The gradient passes straight through. With none, every attack would fail, and no input would seem to matter.
        return above + (values - values.detach()) if x.requires_grad else above

    def extra_repr(self) -> str:
        return f"comparisons={len(self.indices)}"


def can_split(layer: Any, rank: int = 1) -> bool:
    return type(layer) in SPLITTABLE and getattr(layer, "groups", 1) == 1 and rank <= min(layer.weight.flatten(1).shape)


def factors_of(layer: Any, rank: int) -> nn.Sequential:
    """Return two new layers for this one, which stays as it is. The first has its window, and the second its bias."""
    weight, is_linear = layer.weight.detach(), isinstance(layer, nn.Linear)
    first = copy.deepcopy(layer, {id(layer.weight): None, id(layer.bias): None})
    setattr(first, "out_features" if is_linear else "out_channels", rank)
    with torch.random.fork_rng([]):
        second = type(layer)(rank, len(weight), *[1] * (not is_linear), bias=False, device="meta")
    mix, window = _factorised(weight.flatten(1).float(), rank)
    first.weight = nn.Parameter(window.reshape(rank, *weight.shape[1:]).to(weight), layer.weight.requires_grad)
    second.weight = nn.Parameter(mix.reshape(second.weight.shape).to(weight), layer.weight.requires_grad)
    second.bias = layer.bias
    return nn.Sequential(first, second).train(layer.training)


def _factorised(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return factors (outputs, rank) and (rank, columns) with entries of one size, so that they learn at one rate."""
    if matrix.is_meta:
        return matrix[:, :rank], matrix[:rank]
    lengths = matrix.norm(dim=1, keepdim=True).clamp(min=1e-20).cpu().double()
    even = matrix.cpu().double() / lengths
    basis = torch.linalg.eigh(even @ even.T)[1][:, -rank:]
    mix, window = lengths * basis, basis.T @ even
    balance = (window.square().mean() / mix.square().mean()).clamp(min=1e-40) ** 0.25
    return (mix * balance).contiguous(), window / balance


def is_pair(module: nn.Module) -> bool:
    """Tell whether the module has the form that `factors_of` gives. A factor may have been split again."""
    return (
        type(module) is nn.Sequential and len(module) == 2 and all(can_split(each) or is_pair(each) for each in module)
    )


class MergingBlocks(nn.Sequential):
    """Transformer blocks, with three merges between them that each leave the share `kept` of the patches' tokens.

    The first `prefix` tokens, such as a class token, are never merged. Attention counts a token as often as it has
    patches. Without that, merging loses more than a smaller input does. After Bolya et al. 2023, arXiv:2210.09461.
    """

    kept: float
    prefix: int

    @classmethod
    def of(cls, blocks: nn.Module, kept: float, prefix: int) -> "MergingBlocks":
        merging = cls(OrderedDict(blocks.named_children()))
        merging.kept, merging.prefix, merging.training = kept, prefix, blocks.training
        return merging

    def forward(self, input: Tensor) -> Tensor:
        x, sizes = input, None
        merges_after = {round(depth * len(self)) for depth in DEPTHS}
        for number, block in enumerate(self, 1):
            if not isinstance(block, nn.Identity):
                x = block(x) if sizes is None else block(x, attn_mask=sizes.log().mT[:, None].to(x.dtype))
            count = int((1 - self.kept) * (x.shape[1] - self.prefix)) if number in merges_after else 0
            if count:
                x, sizes = merged(x, torch.ones_like(x[..., :1]) if sizes is None else sizes, count, self.prefix)
        return x

    def extra_repr(self) -> str:
        return f"kept={self.kept}"


def can_merge(module: nn.Module) -> bool:
    """Tell whether this is a Sequential of blocks that each take an additive attention mask, as timm's do."""
    if type(module) is not nn.Sequential or len(module) < 2:
        return False
    blocks = [each for each in module if not isinstance(each, nn.Identity)]
    return bool(blocks) and all("attn_mask" in inspect.signature(each.forward).parameters for each in blocks)


def merged(x: Tensor, sizes: Tensor, count: int, prefix: int) -> tuple[Tensor, Tensor]:
    """Merge `count` tokens away. Return the rest, (batch, tokens, channels), and their `sizes` in patches.

    This is bipartite matching: each even token finds its nearest odd one, and the nearest pairs of all are merged.
    """
    directions = normalize(x[:, prefix:].detach(), dim=-1)
    similarity, partner = (directions[:, ::2] @ directions[:, 1::2].mT).max(-1)
    is_nearer = similarity[:, None] > similarity[:, :, None]
    places = torch.arange(similarity.shape[1], device=x.device)
    is_tied = (similarity[:, None] == similarity[:, :, None]) & (places < places[:, None])
    goes = (is_nearer | is_tied).to(torch.float32).sum(-1) < count
    totals = torch.cat([x * sizes, sizes], -1)
    sources, targets = totals[:, prefix::2], totals[:, prefix + 1 :: 2]
    # Products with matrices of 0 and 1 move the tokens, since every runtime has those, and they keep the order.
    joins = (partner[:, None] == places[: targets.shape[1], None]) & goes[:, None]
    new_places = (~goes).to(torch.float32).cumsum(-1) - 1
    stays = (new_places[:, None] == places[: len(places) - count, None]) & ~goes[:, None]
    totals = torch.cat([totals[:, :prefix], stays.to(x.dtype) @ sources, targets + joins.to(x.dtype) @ sources], 1)
    # The sizes become attention's mask. One with a gradient rules out the fused kernel, and breaks the ONNX export.
    sizes = totals[..., -1:].detach()
    return totals[..., :-1] / sizes, sizes


def merges_tokens(model: nn.Module) -> bool:
    return any(isinstance(module, MergingBlocks) for module in model.modules())


def stop_merging(model: nn.Module) -> nn.Module:
    """Change the model so that all its tokens stay, and return it."""
    for name, module in list(model.named_modules()):
        if isinstance(module, MergingBlocks):
            model.set_submodule(name, nn.Sequential(OrderedDict(module.named_children())).train(module.training))
    return model
