"""The sizes that a decoder's configuration can express, what each costs, and cutting a model to them.

A kind of cut is allowed if the configuration builds tensors of the shapes that the rules for operations give, and if
the result equals its masked twin: the uncut layer with zeros in the place of what goes.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.artifact import Artifact, Model
from prunelab.data.tokenising import MEASURED_TOKENS
from prunelab.language.axes import Axis, Members, Width, members_by_axis
from prunelab.libraries.configurations import Config
from prunelab.libraries.decoders import on_meta, with_generation_settings
from prunelab.structure.cost import Cost
from prunelab.structure.decoder import ROUNDING, Decoder, is_projection, matrix_of
from prunelab.structure.edits.kinds import Edit, KeepChannels, RemoveBlock, Selection
from prunelab.structure.graph.capturing import ExportError
from prunelab.structure.modules.tensors import named_tensors, replace_tensors, sharing_copy
from prunelab.support.errors import PrunelabError, first_line

Kind: TypeAlias = Literal["layers", "mlp", "heads", "hidden"]
KINDS: tuple[Kind, ...] = ("layers", "mlp", "heads", "hidden")
KEY_VALUE_HEADS = "num_key_value_heads"
# The MLP's width goes by one of these, and is None where it is four times the hidden size.
MLP_SETTINGS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")


@dataclass(frozen=True)
class Sizes:
    """A decoder's widths, which all its layers share. Each key-value head has a group of so many `queries`."""

    hidden: int
    mlp: int
    groups: int
    queries: int

    @property
    def heads(self) -> int:
        return self.groups * self.queries


@dataclass(frozen=True)
class Kept:
    """The numbers of one layer's MLP units and query heads that stay, and of the stream's channels. They rise."""

    mlp: Tensor
    heads: Tensor
    hidden: Tensor


class Shapes:
    """What can be cut from one model."""

    def __init__(self, given: Model) -> None:
        self.given, self.decoder = given, Decoder(given.model)
        self._config: Config = given.manifest.base.config or {}
        self._kind: Any = type(given.model)
        self._first = f"{self.decoder.path}.0."
        attention, mlp = (self.decoder.layers[0].get_submodule(each.writer) for each in self.decoder.branches)
        heads = self._config[self._setting("num_attention_heads")]
        groups = self._config.get(KEY_VALUE_HEADS) or heads
        hidden, units = matrix_of(mlp).shape
        self.sizes = Sizes(hidden, units, groups, heads // groups)
        self.head_size = matrix_of(attention).shape[1] // heads
        self.measured_tokens = (given.preprocessing.shape or (MEASURED_TOKENS,))[0]
        self.depth = len(self.decoder.layers)
        model = self.decoder.model
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.tables = token_tables(model)
        self._shapes = self._shapes_at(self.sizes)
        stored = {name: each.shape for name, each in given.model.state_dict().items()}
        if any(stored.get(name) != shape for name, shape in self._shapes.items()):
            raise PrunelabError(
                f"This {self._kind.__name__} has other layers than its configuration says. Merge any adapters first."
            )

    # What the configuration can express

    def config_for(self, sizes: Sizes, layers: Sequence[int]) -> Config:
        config, own = dict(self._config), self.sizes
        if list(layers) != list(range(self.depth)):
            by_layer = {key: each for key, each in config.items() if isinstance(each, list) and len(each) == self.depth}
            config |= {key: [each[n] for n in layers] for key, each in by_layer.items() if "layer" in key}
            config[self._setting("num_hidden_layers")] = len(layers)
        if sizes.mlp != own.mlp or sizes.hidden != own.hidden:
            config[next((key for key in MLP_SETTINGS if key in config), MLP_SETTINGS[0])] = sizes.mlp
        if replace(sizes, mlp=own.mlp) != own:
            config |= {self._setting("hidden_size"): sizes.hidden, self._setting("num_attention_heads"): sizes.heads}
            config |= {self._setting("head_dim"): self.head_size}
            config |= {KEY_VALUE_HEADS: sizes.groups} if KEY_VALUE_HEADS in config else {}
        return config

    def can_build(self, sizes: Sizes) -> bool:
        """Say whether the family builds a model of these sizes. Llama's hidden size must divide by its heads."""
        expected = {name: self._shape(name, sizes) for name in self._shapes}
        try:
            return self._shapes_at(sizes) == expected
        except Exception:  # a family rejects its settings in any way it likes
            return False

    @cached_property
    def held(self) -> dict[Kind, str]:
        """The kinds of cut that this model does not allow, each with its reason."""
        reasons = {kind: self._fault_of(kind) for kind in KINDS}
        return {kind: reason for kind, reason in reasons.items() if reason}

    @property
    def layer_types(self) -> list[str]:
        """Each layer's kind of attention."""
        return list(self._config.get("layer_types") or [""] * self.depth)

    def _setting(self, name: str) -> str:
        return str(self._kind.config_class.attribute_map.get(name, name))

    def _shapes_at(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """Return the shapes of a model with one layer."""
        model = on_meta(self._kind, self.config_for(sizes, [0]))
        return {name: tuple(each.shape) for name, each in model.state_dict().items()}

    @cached_property
    def _members(self) -> dict[Axis, dict[Width, Members]]:
        """For each axis of a model with one layer, the positions that belong to each width."""
        one_layer = rebuilt(self.given, self.config_for(self.sizes, [0]), self.given.model.state_dict(), [])
        return members_by_axis(one_layer.model, self.decoder, self.sizes.heads, self.sizes.groups)

    def _shape(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        shape = list(self._shapes[name])
        for axis in range(len(shape) if sizes != self.sizes else 0):
            for width, members in self._members.get((name, axis), {}).items():
                whole, left = getattr(self.sizes, width), getattr(sizes, width)
                shape[axis] -= len(members.positions) // whole * (whole - left)
        return tuple(shape)

    # Costs

    def cost(self, sizes: Sizes, depth: int, vocabulary: int | None = None) -> Cost:
        """Return the parameters, and the FLOPs of one text of the tokens that are measured."""
        tokens = self.measured_tokens
        flops = 2 * depth * tokens**2 * sizes.heads * self.head_size
        params = 0
        for name, (is_counted, multiplies) in self._roles.items():
            size = math.prod(self._shape(name, sizes))
            size *= depth if name.startswith(self._first) else 1
            if vocabulary and name in self.tables:
                size = size // self.vocabulary * vocabulary
            params += size * is_counted
            flops += tokens * size * multiplies
        return Cost(flops, params)

    @cached_property
    def _roles(self) -> dict[str, tuple[bool, bool]]:
        """For each tensor, whether it is a parameter under its first name, and whether it is a projection's matrix."""
        model = self.decoder.model
        parameters = dict(model.named_parameters())
        matrices = {f"{name}.weight" for name, each in model.named_modules() if is_projection(each)}
        return {name: (name in parameters, name in matrices) for name in self._shapes}

    # Cutting

    def whole(self) -> Kept:
        return Kept(*map(torch.arange, (self.sizes.mlp, self.sizes.heads, self.sizes.hidden)))

    def sizes_of(self, kept: Kept) -> Sizes:
        groups = len((kept.heads // self.sizes.queries).unique())
        return Sizes(len(kept.hidden), len(kept.mlp), groups, len(kept.heads) // groups)

    def columns_of(self, heads: Tensor) -> Tensor:
        return torch.arange(self.sizes.heads * self.head_size).view(-1, self.head_size)[heads].ravel()

    def mask(self, twin: nn.Module, kept: Kept) -> None:
        """Put zeros in a copy of a layer, so that what goes adds nothing to the stream."""
        for branch, columns in zip(self.decoder.branches, (self.columns_of(kept.heads), kept.mlp), strict=True):
            writer = twin.get_submodule(branch.writer)
            matrix = matrix_of(writer)
            rows = ones_at(kept.hidden, matrix[:, 0])
            matrix.mul_(rows[:, None]).mul_(ones_at(columns, matrix[0]))
            if isinstance(writer.bias, Tensor):
                writer.bias.detach().mul_(rows)

    def narrowed(self, twin: nn.Module, kept: Kept) -> nn.Module:
        """Take out of a layer, in place, what is not kept. Only its tensors are of use afterwards."""
        self._rescale_norms(twin, kept)
        return KeepChannels(selections=tuple(self._selections(kept, self._first, ""))).apply(twin)

    def assembled(self, layers: Mapping[int, tuple[nn.Module, Kept]], ends: nn.Module | None = None) -> Artifact:
        """Build the model that has these `narrowed` layers, by their old numbers. Its tensors are its own.

        `ends` is a copy of `without_layers` whose head has been refitted.
        """
        first = next(iter(layers.values()))[1]
        config = self.config_for(self.sizes_of(first), list(layers))
        ends = self.without_layers() if ends is None else ends
        self._rescale_norms(ends, first)
        outer = KeepChannels(selections=tuple(self._selections(first, "", "")))
        tensors = dict(outer.apply(ends).state_dict())
        edits: list[Edit] = [outer] if outer.selections else []
        for place, (number, (layer, kept)) in enumerate(layers.items()):
            tensors |= {f"{self.decoder.path}.{place}.{name}": each for name, each in layer.state_dict().items()}
            selections = tuple(self._selections(kept, self._first, f"{self.decoder.path}.{number}."))
            edits += [KeepChannels(selections=selections)] if selections else []
        gone = [f"{self.decoder.path}.{number}" for number in reversed(range(self.depth)) if number not in layers]
        edits += [RemoveBlock(modules=tuple(gone), how="delete")] if gone else []
        result = rebuilt(self.given, config, tensors, edits)
        self._match_embeddings(result.model, first)
        return result

    def sliced(self, layers: Sequence[int], kept: Kept) -> Artifact:
        """Return the model with only these layers and channels, and no repair."""
        copies = (copy.deepcopy(self.decoder.layers[number]) for number in layers)
        return self.assembled({n: (self.narrowed(each, kept), kept) for n, each in zip(layers, copies, strict=True)})

    def without_layers(self) -> Any:
        """Return a copy of the embeddings, the last norm and the head, in a model whose list of layers is empty."""
        ends = sharing_copy(self.decoder.model)
        ends.set_submodule(self.decoder.path, nn.ModuleList())
        return copy.deepcopy(ends)

    def _selections(self, kept: Kept, within: str, prefix: str) -> Iterator[Selection]:
        """Yield the selections of the first layer's tensors, or without `within` of those outside the layers."""
        if self.sizes_of(kept) == self.sizes:
            return
        units = vars(kept) | {"groups": kept.heads // self.sizes.queries}
        by_mask: dict[bytes, list[Axis]] = {}
        for (name, axis), widths in self._members.items():
            if name in self._shapes and name.startswith(self._first) == bool(within):
                mask = np.ones(self._shapes[name][axis], bool)
                for width, members in widths.items():
                    mask[members.positions] = np.isin(members.units, units[width].cpu())
                if not mask.all():
                    by_mask.setdefault(mask.tobytes(), []).append((prefix + name.removeprefix(within), axis))
        yield from (Selection.of(np.frombuffer(mask, bool), axes) for mask, axes in by_mask.items())

    def _rescale_norms(self, part: nn.Module, kept: Kept) -> None:
        """Make up for the narrower stream: a norm of the twin takes its mean over the channels that are zero too."""
        if len(kept.hidden) < self.sizes.hidden:
            for norm in self.norms_in(part):
                scale_norm(norm, math.sqrt(self.sizes.hidden / len(kept.hidden)))

    def norms_in(self, part: nn.Module) -> list[nn.Module]:
        """Return the norms of the stream in a layer, or in `without_layers`."""
        vectors = (name for name, shape in self._shapes.items() if len(shape) == 1)
        names = {name.removeprefix(self._first) for name in vectors if "hidden" in self._members.get((name, 0), {})}
        return [module for name, module in part.named_modules() if f"{name}.weight" in names]

    @torch.no_grad()
    def _match_embeddings(self, model: Any, kept: Kept) -> None:
        """Gemma multiplies its embeddings by the root of the hidden size, so a narrower one needs a larger table."""
        if len(kept.hidden) == self.sizes.hidden:
            return
        table = model.get_input_embeddings()
        ids = torch.arange(min(len(table.weight), 64), device=table.weight.device)
        factor = float(self.decoder.model.get_input_embeddings()(ids)[:, kept.hidden].float().norm())
        factor /= float(table(ids).float().norm())
        table.weight.mul_(factor)
        if model.get_output_embeddings().weight is table.weight:
            for norm in self.norms_in(model):
                scale_norm(norm, 1 / factor)

    # The masked twin

    def _fault_of(self, kind: Kind) -> str | None:
        """Try a cut of this kind on the last layer alone, and return why it fails, if it does."""
        try:
            kept = self._trial_cut(kind)
            if kept is None:
                return f"the configuration of {self._kind.__name__} cannot express fewer"
            with torch.no_grad(), self.decoder.arithmetic():
                error = self._distance_from_twin(self.depth - 1 if kind == "layers" else 0, kept)
        except ExportError as failure:
            return str(failure).removesuffix(".")
        except Exception as failure:  # a family rejects a cut in any way it likes
            return f"the model does not run with fewer ({first_line(failure)})"
        return None if error <= ROUNDING else "a cut changes what the rest computes, as across a LayerNorm"

    def _trial_cut(self, kind: Kind) -> Kept | None:
        own, whole = self.sizes, self.whole()
        if kind == "layers":
            return whole if self.depth > 1 else None
        if kind == "mlp":
            trials = [replace(whole, mlp=whole.mlp[1::2])]
        elif kind == "heads":
            heads = whole.heads.view(own.groups, own.queries)
            counts = [(groups, own.queries) for groups in range(own.groups - 1, 0, -1)]
            counts += [(own.groups, queries) for queries in range(own.queries - 1, 0, -1)]
            trials = [replace(whole, heads=heads[-groups:, -queries:].ravel()) for groups, queries in counts]
        else:
            trials = [replace(whole, hidden=whole.hidden[-(own.hidden // 2 // own.heads or 1) * own.heads :])]
        return next((each for each in trials if self.can_build(self.sizes_of(each))), None)

    def _distance_from_twin(self, number: int, kept: Kept) -> float:
        decoder = self.decoder
        ids = torch.arange(16, device=decoder.weight.device).view(2, 8) % self.vocabulary
        twin = copy.deepcopy(decoder.layers[number])
        self.mask(twin, kept)
        stream, calls = decoder.start(ids)
        stream = calls[number](twin, stream * ones_at(kept.hidden, stream[0, 0]))
        expected = decoder.logits(decoder.finish(ids, stream).flatten(0, 1))
        found = self.sliced([number], kept).model(input_ids=ids, use_cache=False)[0].flatten(0, 1).float()
        return float((found - expected).norm() / expected.norm())


def token_tables(model: Any) -> list[str]:
    """Return the names of the tensors that have a row for each token."""
    tables = {id(each) for each in (model.get_input_embeddings().weight, *model.get_output_embeddings().parameters())}
    return [name for name, each in named_tensors(model).items() if id(each) in tables]


def ones_at(positions: Tensor, like: Tensor) -> Tensor:
    """Return a vector like this one, with ones at the positions and zeros elsewhere."""
    return torch.zeros_like(like).index_fill_(0, positions.to(like.device), 1)


@torch.no_grad()
def scale_norm(norm: nn.Module, factor: float | Tensor) -> None:
    """Multiply a norm's outputs. Some, as Gemma's, store their scale less one."""
    weight = norm.get_parameter("weight")
    stored = weight.float().clone()
    weight.zero_()
    offset = float(norm(torch.ones_like(weight)).mean().round())
    weight.copy_((stored + offset) * factor - offset)


def rebuilt(given: Model, config: Config, tensors: Mapping[str, Tensor], edits: Sequence[Edit]) -> Artifact:
    """Build the model of another configuration around these tensors, which the `edits` made of the given model's."""
    manifest = given.manifest
    model = with_generation_settings(on_meta(type(given.model), config), manifest.base.processors)
    replace_tensors(model, {name: tensors[name] for name in model.state_dict()})
    device = next(iter(tensors.values())).device
    replace_tensors(
        model, {name: each.to(device) for name, each in named_tensors(model).items() if each.device != device}
    )
    base = manifest.base.model_copy(update={"config": config})
    return Artifact(
        model.eval(), manifest.with_fields(base=base, built_in=(*manifest.built_in, *edits), quantization=None)
    )
