"""Cutting a decoder a layer at a time, and refitting each layer so that its stream stays near the original's.

A layer is refitted as its masked twin, and narrowed afterwards. It also takes over what it can of the removed layers
that follow it, as in ReplaceMe (Shopkhoev et al. 2025).
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.artifact import Artifact
from prunelab.language.examples import Tokens
from prunelab.language.sensitivity import Sensitivity, Step
from prunelab.language.shapes import Kept, Shapes, Sizes, ones_at, scale_norm
from prunelab.language.surgeon import Regression, Surgeon
from prunelab.structure.decoder import LayerCall, matrix_of
from prunelab.support.console import progress


@dataclass(frozen=True)
class Plan:
    """The layers that stay, their sizes, the stream's channels, and how many tokens the vocabulary keeps.

    Units and heads are chosen as a layer is cut. The tokens go last, since no step changes their rows.
    """

    layers: tuple[int, ...]
    sizes: Sizes
    channels: tuple[int, ...]
    vocabulary: int

    @classmethod
    def whole(cls, shapes: Shapes) -> "Plan":
        return cls(tuple(range(shapes.depth)), shapes.sizes, tuple(range(shapes.sizes.hidden)), shapes.vocabulary)


@dataclass
class _Passage:
    """One batch on its way through both models."""

    batch: Tokens
    calls: list[LayerCall]
    original: Tensor
    cut: Tensor


def refitted(
    shapes: Shapes, plan: Plan, batches: Sequence[Tokens], sensitivities: Sequence[Sequence[Sensitivity]]
) -> Artifact:
    """Return the model of the plan, refitted on these batches."""
    decoder, channels = shapes.decoder, torch.tensor(plan.channels)
    passages = []
    for batch in batches:
        stream, calls = decoder.start(batch.ids)
        passages.append(_Passage(batch, calls, stream, stream * ones_at(channels, stream[0, 0])))
    _advance(shapes, passages, range(plan.layers[0]))
    layers, is_unchanged = {}, plan.sizes == shapes.sizes and plan.layers[0] == 0
    pairs = list(zip(plan.layers, [*plan.layers[1:], shapes.depth], strict=True))
    for number, following in progress(pairs, "Repairing", len(pairs)):
        twin, kept = copy.deepcopy(decoder.layers[number]), shapes.whole()
        is_unchanged &= following == number + 1
        if is_unchanged:
            _advance(shapes, passages, [number])
            for passage in passages:
                passage.cut = passage.original
        else:
            kept = _LayerFit(shapes, plan, twin, number, passages).run(following, sensitivities[number])
        layers[number] = shapes.narrowed(twin, kept), kept
    is_narrower = len(channels) < shapes.sizes.hidden
    return shapes.assembled(layers, _refitted_head(shapes, passages) if is_narrower else None)


def choose_heads(shapes: Shapes, surgeon: Surgeon, sizes: Sizes) -> Tensor:
    """Drop whole key-value groups, then the same number of queries from each group, and return the heads left."""
    own = shapes.sizes
    groups = list(torch.arange(own.heads).view(own.groups, own.queries))
    gone = dict(surgeon.drop_sets(list(map(shapes.columns_of, groups)), own.groups - sizes.groups))
    for heads in (each for number, each in enumerate(groups) if number not in gone):
        list(surgeon.drop_sets(list(map(shapes.columns_of, heads[:, None])), own.queries - sizes.queries))
    heads_left: Tensor = (surgeon.columns // shapes.head_size).unique()
    return heads_left


def _advance(shapes: Shapes, passages: list[_Passage], layers: Sequence[int]) -> None:
    for number in layers:
        for passage in passages:
            passage.original = passage.calls[number](shapes.decoder.layers[number], passage.original)


class _LayerFit:
    """The refit of one layer's twin. It moves both streams of each passage past that layer."""

    def __init__(self, shapes: Shapes, plan: Plan, twin: nn.Module, number: int, passages: list[_Passage]) -> None:
        self._shapes, self._plan, self._twin, self._number, self._passages = shapes, plan, twin, number, passages
        self._layer = shapes.decoder.layers[number]
        self._kept = replace(shapes.whole(), hidden=torch.tensor(plan.channels))

    def run(self, following: int, sensitivities: Sequence[Sensitivity]) -> Kept:
        decoder, passages, number = self._shapes.decoder, self._passages, self._number
        steps = [Step.of(decoder, self._layer, each.calls[number], each.original) for each in passages]
        for passage, step in zip(passages, steps, strict=True):
            passage.original = step.after
        _advance(self._shapes, passages, range(number + 1, following))
        steps = [replace(step, after=passage.original) for passage, step in zip(passages, steps, strict=True)]

        # Each passage's stream, with what the twin's branches have written so far.
        streams = [passage.cut for passage in passages]
        for branch, sensitivity in enumerate(sensitivities):
            weights = [
                sensitivity.weights(passage.batch, step.energy(decoder, branch))
                for passage, step in zip(passages, steps, strict=True)
            ]
            if len(self._kept.hidden) < self._shapes.sizes.hidden:
                self._refit_readers(branch, steps)
            wanted = map(self._wanted, [branch] * len(steps), steps, streams)
            written = self._refit_writer(branch, list(wanted), weights, sensitivity)
            streams = [stream + each for stream, each in zip(streams, written, strict=True)]
        for passage, stream in zip(passages, streams, strict=True):
            passage.cut = stream if decoder.adds_plainly else passage.calls[number](self._twin, passage.cut)
        return self._kept

    def _wanted(self, branch: int, step: Step, stream: Tensor) -> Tensor:
        """Return what the branch should write. Where it adds plainly, that makes up for the errors so far."""
        if not self._shapes.decoder.adds_plainly:
            return step.written(branch)
        return step.after - stream if branch else step.before - stream + step.written(0)

    def _inputs(self, name: str) -> list[Tensor]:
        module = self._twin.get_submodule(name)
        return [each.calls[self._number].input_of(module, self._twin, each.cut) for each in self._passages]

    def _refit_readers(self, branch: int, steps: list[Step]) -> None:
        """Have the projections that read the stream estimate its missing channels from those that are left."""
        names = self._shapes.decoder.branches[branch].readers
        first, passages = self._layer.get_submodule(names[0]), self._passages
        pairs = zip(passages, steps, strict=True)
        wanted = [each.calls[self._number].input_of(first, self._layer, step.before) for each, step in pairs]
        estimate = _estimate(self._inputs(names[0]), wanted, [each.batch.real for each in passages])
        for name in names:
            matrix = matrix_of(self._twin.get_submodule(name))
            matrix.copy_(matrix.float() @ estimate)

    def _refit_writer(
        self, branch: int, wanted: list[Tensor], weights: list[Tensor], sensitivity: Sensitivity
    ) -> list[Tensor]:
        """Choose the writer's inputs, refit it, and return what it then writes."""
        shapes, sizes = self._shapes, self._plan.sizes
        name = shapes.decoder.branches[branch].writer
        writer, inputs = self._twin.get_submodule(name), self._inputs(name)
        matrix, bias = matrix_of(writer), writer.bias if isinstance(writer.bias, Tensor) else 0
        rows = zip(inputs, wanted, weights, (each.batch.real for each in self._passages), strict=True)
        regression = Regression(matrix, ((x[real], (y - bias)[real], weight) for x, y, weight, real in rows))
        root = sensitivity.root * ones_at(self._kept.hidden, sensitivity.root[0])
        if branch and sizes.mlp < shapes.sizes.mlp:
            surgeon = regression.surgeon(root)
            surgeon.drop_units(shapes.sizes.mlp - sizes.mlp)
            self._kept = replace(self._kept, mlp=surgeon.columns)
        elif not branch and sizes.heads < shapes.sizes.heads:
            self._kept = replace(self._kept, heads=choose_heads(shapes, regression.surgeon(root), sizes))
        matrix.copy_(regression.fit(self._kept.mlp if branch else shapes.columns_of(self._kept.heads)))
        shapes.mask(self._twin, self._kept)
        return list(map(writer, inputs))


def _estimate(given: list[Tensor], wanted: list[Tensor], real: list[Tensor]) -> Tensor:
    """Return the matrix that takes the twin's normalised stream nearest to the original's."""
    identity = torch.eye(given[0].shape[-1], device=given[0].device)
    rows = zip(given, wanted, real, strict=True)
    return Regression(identity, ((x[kept], y[kept], identity.new_ones(int(kept.sum()))) for x, y, kept in rows)).fit()


def _refitted_head(shapes: Shapes, passages: list[_Passage]) -> Any:
    """Return the model's ends for a narrower stream. A head that is the embedding table can only be rescaled."""
    ends, finish = shapes.without_layers(), shapes.decoder.finish
    given = [finish(each.batch.ids, each.cut) for each in passages]
    wanted = [finish(each.batch.ids, each.original) for each in passages]
    taught = [each.batch.taught for each in passages]
    embeddings, head = ends.get_input_embeddings().weight, ends.get_output_embeddings().weight
    if head is not embeddings:
        head.copy_(head.float() @ _estimate(given, wanted, taught))
        return ends
    x, y = (
        torch.cat([each[kept] for each, kept in zip(side, taught, strict=True)]).float() for side in (given, wanted)
    )
    for norm in shapes.norms_in(ends):
        scale_norm(norm, (x * y).sum(0) / x.square().sum(0).clamp(min=1e-20))
    return ends
