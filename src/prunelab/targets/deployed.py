"""The model as every export has it: from pixels in 0..1, or from unscaled features, to class scores."""

import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.artifact.detector import Familiar
from prunelab.artifact.quantization import Quantization
from prunelab.data import ArrayPreprocessing, Batch, Feed, Preprocessing
from prunelab.data.batch import Inputs, called
from prunelab.data.signature import Signature
from prunelab.data.tables.scaling import (
    PACKET_FEATURES,
    PacketPreprocessing,
    TablePreprocessing,
    compressed,
    expanded,
    kept_features,
)
from prunelab.structure.graph.capturing import FreeAxes
from prunelab.structure.modules.outputs import map_outputs, named_outputs
from prunelab.structure.modules.running import logits_of, runs
from prunelab.structure.modules.scores import OneScore, attached_score, detach_class_scores
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError

# From an export's inputs to its outputs.
Runner = Callable[[Any], Any]
INPUT, OUTPUT = "input", "scores"


class Deployed(nn.Module):
    """A CPU copy of a model with the scaling of its inputs, which every export starts from.

    Its exports are int8 if it has a `quantization`. `kept` indexes the features that a packet model reads. `low` and
    `high` replace a table's infinities, and its heavy tails are compressed beyond their `knees`.
    """

    kept: Tensor | None
    mean: Tensor | None
    std: Tensor | None
    low: Tensor | None
    high: Tensor | None
    knees: Tensor | None
    familiar: Familiar | None = None

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        classes: list[str] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__()
        assert preprocessing.shape is not None
        self.model, self.preprocessing, self.classes = plain_copy(model).cpu().float(), preprocessing, classes
        detach_class_scores(self.model)
        for encoder in self.model.modules():
            # Its nested fast path gives zeros at padding, which no export does.
            if isinstance(encoder, nn.TransformerEncoder):
                encoder.use_nested_tensor = False
        self.quantization = quantization
        self.bgr = isinstance(preprocessing, ArrayPreprocessing) and preprocessing.bgr
        self.shape: tuple[int, ...] = preprocessing.shape
        buffers: dict[str, Tensor | None] = dict.fromkeys(["kept", "mean", "std", "low", "high", "knees"])
        if preprocessing.mean is not None:
            along_first = (-1,) + (1,) * (len(self.shape) - 1)
            buffers |= {name: torch.tensor(getattr(preprocessing, name)).view(along_first) for name in ("mean", "std")}
        if isinstance(preprocessing, PacketPreprocessing):
            self.shape = (PACKET_FEATURES,)
            if self.shape != preprocessing.shape:
                buffers["kept"] = torch.from_numpy(kept_features(preprocessing.drop))
        if isinstance(preprocessing, TablePreprocessing):
            buffers["low"], buffers["high"] = preprocessing.bounds.clone()
            buffers["knees"] = None if preprocessing.knees is None else preprocessing.knees.clone()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Any:
        return logits_of(self.model(self.scaled(x))).reshape(x.shape[0], -1)

    @cached_property
    def ports(self) -> tuple[list[str], list[str]]:
        """The names of the export's inputs, and of its outputs."""
        return [INPUT], [OUTPUT]

    @cached_property
    def free_axes(self) -> FreeAxes:
        return [[0]]

    @cached_property
    def other_sizes(self) -> list[Batch]:
        """Inputs of other lengths or image sizes that the export is to take."""
        return []

    def fix_sizes(self) -> None:
        """Fix every size but the batch's, for all later exports."""
        self.other_sizes = []
        vars(self).pop("free_axes", None)

    @cached_property
    def sample_output(self) -> Any:
        """What the model itself returns, for two made-up inputs."""
        with torch.no_grad():
            return called(self.model, self.scaled(self.example_inputs(2)))

    def arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """Return the export's inputs, in its order, from the arguments of a call of the model."""
        return Batch(args, kwargs).tensors[0]

    def with_model(self, model: nn.Module, quantization: Quantization | None = None) -> "Deployed":
        """Return a copy that holds another model of the same inputs and outputs, and keeps the names of its ports."""
        _ = self.ports, self.dtype  # cached while the old model is still there
        other = copy.copy(self)
        other._modules, other.quantization = {"model": model}, quantization
        return other

    @property
    def class_names(self) -> list[str]:
        """The names of the classes, or their numbers if they have no names."""
        with torch.no_grad():
            count = self.class_scores(self(self.example_inputs(2))).shape[1]
        return self.classes or list(map(str, range(count)))

    def as_vectors(self) -> "Deployed":
        """Return the form that takes one tensor and gives one vector for each input. Any other model is refused."""
        return self

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type of the inputs: int64 for a model that takes only whole numbers, such as token ids."""
        if self.mean is not None or runs(self.model, inputs := torch.zeros(2, *self.shape)):
            return torch.float32
        return torch.int64 if runs(self.model, inputs.long()) else torch.float32

    @cached_property
    def one_score(self) -> OneScore | None:
        return OneScore.of(self.model, self.scaled(self.example_inputs(2)))

    def class_scores(self, output: Tensor) -> Tensor:
        """Return a logit for each class, from the export's output."""
        return self.one_score.logits(output) if output.shape[1] == 1 and self.one_score else output

    def scaled(self, x: Any) -> Any:
        """Turn the export's inputs into the model's."""
        if self.kept is not None:
            x = x.index_select(1, self.kept)
        if self.bgr:
            x = torch.cat([x[:, 2:], x[:, 1:2], x[:, :1]], 1)
        if self.low is not None and self.high is not None and self.mean is not None:
            finite = torch.where(x.isinf(), torch.where(x > 0, self.high, self.low), x)
            x = torch.where(x.isnan(), self.mean, finite if self.knees is None else compressed(finite, self.knees))
        # A model may work in place on its input, which is the caller's.
        return x.clone() if self.mean is None or self.std is None else (x - self.mean) / self.std

    def unscaled(self, x: Any) -> Any:
        """Turn the model's inputs into the export's. Features that the model does not read are 0."""
        if self.mean is not None and self.std is not None:
            x = self._expanded(x.detach().double() * self.std + self.mean)
        x = (x.flip(1) if self.bgr else x).detach().to(self.dtype)
        return x if self.kept is None else x.new_zeros(len(x), *self.shape).index_copy_(1, self.kept, x)

    def _expanded(self, x: Tensor) -> Tensor:
        return x if self.knees is None else expanded(x, self.knees)

    def example_inputs(self, count: int) -> Any:
        """Return seeded inputs near those that the model is used to. A table's include a NaN and an infinity."""
        generator = torch.Generator().manual_seed(0)
        if self.dtype == torch.int64:
            # Every vocabulary has a first entry, and not all have a second.
            return torch.zeros(count, *self.shape, dtype=self.dtype)
        if self.mean is None or self.std is None or len(self.shape) > 1:
            return torch.rand(count, *self.shape, generator=generator)
        inputs = torch.zeros(count, *self.shape)
        values = self.mean + self.std * torch.randn(count, *self.preprocessing.shape or (), generator=generator) / 4
        inputs[:, slice(None) if self.kept is None else self.kept] = self._expanded(values)
        if self.low is not None:
            inputs[0, 0], inputs[-1, -1] = torch.nan, torch.inf
        return inputs

    def input_names(self) -> list[str] | None:
        """Return the names of a table's features. Those of a packet's are in the manual."""
        return self.preprocessing.feature_names() if isinstance(self.preprocessing, TablePreprocessing) else None

    def metadata(self) -> dict[str, str]:
        """Return the entries that an export stores about its classes and inputs. Each value is JSON."""
        entries: dict[str, Any] = {"classes": self.classes, "input_shape": self.shape, "inputs": self.input_names()}
        if isinstance(given := self.preprocessing, ArrayPreprocessing) and len(self.shape) == 3:
            entries |= given.resizing()
        return {key: json.dumps(value) for key, value in entries.items() if value is not None}


@dataclass(frozen=True)
class Unscaled:
    """A feed's inputs as the export of `deployed` takes them, or as floats if there is no `deployed`."""

    feed: Feed
    deployed: Deployed | None = None

    def take(self, positions: Tensor) -> Any:
        if self.feed.signature and self.deployed:
            batch = Batch.of(self.feed.take(positions)[0]).to("cpu")
            return self.deployed.unscaled(self.deployed.arranged(batch.args, dict(batch.kwargs)))
        preprocessing, samples = self.feed.preprocessing, self.feed.samples
        stored = samples.store.read(samples.rows[positions], preprocessing).cpu()
        if isinstance(preprocessing, ArrayPreprocessing):
            if preprocessing.mean is not None:
                return preprocessing.unnormalised(stored)
            stored = preprocessing.resized(stored)
        return stored.to(self.deployed.dtype if self.deployed else torch.float32)

    def spread(self, count: int) -> Any:
        """Return inputs from all over the feed, which may be sorted by class, or from its store's largest batch."""
        if own := self.feed.own_parts(count):
            part = max(reversed(own), key=len)
            return self.take(part[torch.arange(max(2, min(count, len(part)))) % len(part)])
        return self.take(torch.linspace(0, len(self.feed) - 1, max(2, min(count, len(self.feed)))).long())

    def batches(self) -> list[Tensor]:
        """Return the positions of each batch's samples."""
        return self.feed.parts()


class DeployedCall(Deployed):
    """A `Deployed` with the model's own arguments, of which the first is scaled. Outputs are plain dicts and tuples."""

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        preprocessing: Preprocessing,
        classes: list[str] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        is_array = preprocessing.kind == "array"
        sized = preprocessing.model_copy(update={"shape": signature.shape}) if is_array else preprocessing
        super().__init__(model, sized, classes, quantization)
        self.signature, self.one_score = signature.in_float32(), attached_score(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return map_outputs(called(self.model, self.scaled(Batch(args, kwargs))), lambda _, tensor: tensor)

    @cached_property
    def ports(self) -> tuple[list[str], list[str]]:
        outputs = list(named_outputs(self.sample_output))
        return [f"{name}_input" if name in outputs else name for name in self.signature.tensors], outputs

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.signature.random_inputs(1).tensors[0].dtype

    def scaled(self, x: Inputs) -> Batch:
        first, *others = (batch := Batch.of(x)).tensors
        return batch.with_tensors([super().scaled(first), *others])

    def unscaled(self, x: Inputs) -> Batch:
        first, *others = (batch := Batch.of(x)).tensors
        kinds = [getattr(torch, each.dtype) for each in self.signature.tensors.values()]
        return batch.with_tensors(list(map(Tensor.to, [super().unscaled(first), *others], kinds)))

    def example_inputs(self, count: int) -> Batch:
        return self.unscaled(self.signature.random_inputs(count))

    def arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.signature.arranged_for(self.model, Batch(args, kwargs))

    @cached_property
    def free_axes(self) -> FreeAxes:
        axes = [[] if each.shared else [0] for each in self.signature.tensors.values()]
        for resized in self.other_sizes:
            for own, before, after in zip(axes, self.example_inputs(2).tensors, resized.tensors, strict=True):
                own += [axis for axis, size in enumerate(after.shape) if size != before.shape[axis] and axis not in own]
        return axes

    @cached_property
    def other_sizes(self) -> list[Batch]:
        """For each length or image side that the model lets vary, a batch in which it differs."""
        found, free = [], set[tuple[str, int]]()
        for axes in self._alike_axes():
            size = next(self.signature.tensors[name].shape[axis] for name, axis in axes)
            # An odd size shows most, and a double one suits a model that halves it several times.
            for other in () if axes <= free else dict.fromkeys([size + 3, 2 * size, max(size // 2, 2)]):
                if other != size and runs(self.model, batch := self.signature.resized(axes, other).random_inputs(2)):
                    found.append(self.unscaled(batch))
                    free |= axes
                    break
        return found

    def _alike_axes(self) -> Iterator[set[tuple[str, int]]]:
        """Yield sets of axes that may have to change together: those of one size and index, then all of one size."""
        tensors = self.signature.tensors.items()
        sizes = {(name, axis): n for name, each in tensors for axis, n in enumerate(each.shape) if n > 1}
        for place, size in dict.fromkeys((axis, size) for (_, axis), size in sizes.items()):
            yield {key for key, each in sizes.items() if (key[1], each) == (place, size)}
        for size in dict.fromkeys(sizes.values()):
            yield {key for key, each in sizes.items() if each == size}

    def as_vectors(self) -> Deployed:
        output = self.sample_output
        takes_more = len(self.signature.arguments) > 1 or not self.signature.positional
        if takes_more or [each.ndim for each in named_outputs(output).values()] != [2]:
            raise PrunelabError(
                f"The C takes one tensor and gives one vector. This model takes {self.signature.describe()}, and gives "
                f"{', '.join(self.ports[1])}. `--format onnx` keeps them all."
            )
        flat = Deployed(self.model, self.preprocessing, self.classes, self.quantization)
        flat.one_score = self.one_score
        return flat


def deploy(
    model: nn.Module,
    signature: Signature | None,
    preprocessing: Preprocessing,
    classes: list[str] | None = None,
    quantization: Quantization | None = None,
    familiar: Familiar | None = None,
) -> Deployed:
    """Return the form of a model that is exported: with its own call if it has a `signature`, or as a classifier."""
    if signature is not None:
        return DeployedCall(model, signature, preprocessing, classes, quantization)
    deployed = Deployed(model, preprocessing, classes, quantization)
    deployed.familiar = familiar
    return deployed
