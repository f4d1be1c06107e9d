"""The model as every export has it: from pixels in 0..1, or from unscaled features, to its outputs."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.artifact import Manifest, Model
from prunelab.artifact.quantization import Quantization
from prunelab.data import ArrayPreprocessing, Batch, Feed, Preprocessing
from prunelab.data.batch import Inputs, called
from prunelab.data.batch_stores import BatchStore
from prunelab.data.signature import Signature
from prunelab.data.tables.scaling import (
    PACKET_FEATURES,
    PacketPreprocessing,
    TablePreprocessing,
    compressed,
    expanded,
    kept_features,
)
from prunelab.libraries.library import ModelSpec
from prunelab.libraries.registry import library_of, unfiltered
from prunelab.structure.graph.capturing import FreeAxes
from prunelab.structure.modules.outputs import map_outputs, named_outputs
from prunelab.structure.modules.running import device_of, logits_of, runs
from prunelab.structure.modules.scores import OneScore, attached_score, detach_class_scores
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.structure.modules.unfiltered import Unfiltered
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError

# From an export's inputs to its outputs.
Runner = Callable[[Any], Any]
INPUT, OUTPUT = "input", "scores"


class Deployed(Model, nn.Module):
    """A model on the CPU with the scaling of its inputs, which every export starts from.

    A bare module needs only its preprocessing in the place of a `manifest`.

    It takes the arguments of its `signature`, of which the first is scaled, and gives plain dicts and tuples. A model
    that comes without one gets `simplest_signature`, and gives `only_scores`: a row for each input, at one input size.

    `model` must be a plain module, as `plain_copy` makes. It is shared unless it has to change, so a model that is cut
    or trained afterwards needs a new `Deployed`.

    `kept` indexes the features that a packet model reads. `low` and `high` replace a table's infinities, and its heavy
    tails are compressed beyond their `knees`.
    """

    kept: Tensor | None
    mean: Tensor | None
    std: Tensor | None
    low: Tensor | None
    high: Tensor | None
    knees: Tensor | None

    def __init__(self, model: nn.Module, manifest: Manifest | Preprocessing) -> None:
        super().__init__()
        if not isinstance(manifest, Manifest):
            manifest = Manifest(base=ModelSpec.of_own_class(model), preprocessing=manifest)
        self.model = unfiltered(_ready_for_export(model))
        preprocessing = manifest.preprocessing
        self.only_scores = manifest.signature is None
        self.signature = (manifest.signature or simplest_signature(self.model, preprocessing)).in_float32()
        if preprocessing.kind == "array":
            preprocessing = preprocessing.model_copy(update={"shape": self.signature.shape})
        assert preprocessing.shape is not None
        self.manifest = manifest.with_fields(preprocessing=preprocessing)
        self.bgr = isinstance(preprocessing, ArrayPreprocessing) and preprocessing.bgr
        # The shape of one input of the export. A packet's has all features, also those that were dropped.
        self.shape = (PACKET_FEATURES,) if isinstance(preprocessing, PacketPreprocessing) else preprocessing.shape
        # These two stay when a target puts a rewritten model in this one's place.
        self.is_unfiltered = isinstance(self.model, Unfiltered)
        self._library_metadata = library_of(self.model).metadata(self.model, self.shape)
        for name, tensor in _scaling_buffers(preprocessing).items():
            self.register_buffer(name, tensor)
        if not self.only_scores:
            # The task has decided whether a lone output is a score.
            self.one_score = attached_score(model)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch(args, kwargs)
        output = called(self.model, self.scaled(batch))
        if self.only_scores:
            return logits_of(output).reshape(batch.tensors[0].shape[0], -1)
        return map_outputs(output, lambda _, tensor: tensor)

    def with_model(self, model: nn.Module, quantization: Quantization | None = None) -> "Deployed":
        """Return a copy that holds another model of the same inputs and outputs, and keeps the names of its ports."""
        _ = self.ports  # cached while the old model is still there
        other = self.with_fields(quantization=quantization)
        other._modules = {"model": model}
        return other

    def as_vectors(self) -> "Deployed":
        """Return the form that takes one tensor and gives one vector for each input. Any other model is refused."""
        if self.only_scores:
            return self
        output_axes = [each.ndim for each in named_outputs(self.sample_output).values()]
        takes_more = len(self.signature.arguments) > 1 or not self.signature.positional
        if takes_more or output_axes != [2]:
            raise PrunelabError(
                f"The C takes one tensor and gives one vector. This model takes {self.signature.describe()}, and gives "
                f"{', '.join(self.ports[1])}. `--format onnx` keeps them all."
            )
        flat = Deployed(self.model, self.manifest.with_fields(signature=None))
        flat.one_score = self.one_score
        return flat

    # Inputs

    @property
    def dtype(self) -> torch.dtype:
        """The type of the first input."""
        return self.signature.dtypes[0]

    def arranged(self, batch: Batch) -> Batch:
        """Return the arguments of a call of the model in the export's order."""
        return self.signature.arranged_for(self.model, batch)

    def scaled(self, inputs: Inputs) -> Any:
        """Turn the export's inputs into the model's."""
        if isinstance(inputs, Tensor):
            return self._scaled(inputs)
        first, *others = inputs.tensors
        return inputs.with_tensors([self._scaled(first), *others])

    def unscaled(self, batch: Batch) -> Batch:
        """Turn the model's inputs into the export's."""
        first, *others = batch.tensors
        return batch.with_tensors(list(map(Tensor.to, [self._unscaled(first), *others], self.signature.dtypes)))

    def _scaled(self, x: Tensor) -> Tensor:
        if self.kept is not None:
            x = x.index_select(1, self.kept)
        if self.bgr:
            x = torch.cat([x[:, 2:], x[:, 1:2], x[:, :1]], 1)
        if self.low is not None and self.high is not None and self.mean is not None:
            finite = torch.where(x.isinf(), torch.where(x > 0, self.high, self.low), x)
            x = torch.where(x.isnan(), self.mean, finite if self.knees is None else compressed(finite, self.knees))
        # A model may work in place on its input, which is the caller's.
        return x.clone() if self.mean is None or self.std is None else (x - self.mean) / self.std

    def _unscaled(self, x: Tensor) -> Tensor:
        """Undo `_scaled`. Features that the model does not read are 0."""
        if self.mean is not None and self.std is not None:
            x = x.double() * self.std + self.mean
            x = x if self.knees is None else expanded(x, self.knees)
        x = (x.flip(1) if self.bgr else x).detach()
        return x if self.kept is None else x.new_zeros(len(x), *self.shape).index_copy_(1, self.kept, x)

    def example_inputs(self, count: int) -> Batch:
        """Return seeded inputs near those that the model is used to. A table's include a NaN and an infinity."""
        batch = self.unscaled(self.signature.random_inputs(count))
        if self.low is not None:
            rows = batch.tensors[0]
            rows[0, 0], rows[-1, -1] = torch.nan, torch.inf
        return batch

    # Sizes that may vary

    @cached_property
    def free_axes(self) -> FreeAxes:
        """For each input, the axes whose size the export leaves open."""
        axes = [[] if each.shared else [0] for each in self.signature.tensors.values()]
        for resized in self.other_sizes:
            for own, before, after in zip(axes, self.example_inputs(2).tensors, resized.tensors, strict=True):
                own += [axis for axis, size in enumerate(after.shape) if size != before.shape[axis] and axis not in own]
        return axes

    @cached_property
    def other_sizes(self) -> list[Batch]:
        """For each length or image side that the model lets vary, a batch in which it differs."""
        # With one size, a detector's anchors are constants of the file.
        if self.only_scores or self.is_unfiltered:
            return []
        found = []
        free: set[tuple[str, int]] = set()
        for axes in _alike_axes(self.signature):
            if axes <= free:
                continue
            size = next(self.signature.tensors[name].shape[axis] for name, axis in axes)
            # An odd size shows most, and a double one suits a model that halves it several times.
            for other in dict.fromkeys([size + 3, 2 * size, max(size // 2, 2)]):
                batch = self.signature.resized(axes, other).random_inputs(2)
                if other != size and runs(self.model, batch):
                    found.append(self.unscaled(batch))
                    free |= axes
                    break
        return found

    def fix_sizes(self) -> None:
        """Fix every size but the batch's, for all later exports."""
        self.other_sizes = []
        vars(self).pop("free_axes", None)

    # Outputs

    @cached_property
    def sample_output(self) -> Any:
        """What the model itself returns, for two made-up inputs."""
        with torch.no_grad():
            return called(self.model, self.scaled(self.example_inputs(2)))

    @cached_property
    def one_score(self) -> OneScore | None:
        return OneScore.of(self.model, self.scaled(self.example_inputs(2)))

    def class_scores(self, output: Tensor) -> Tensor:
        """Return a logit for each class, from the export's output."""
        return self.one_score.logits(output) if output.shape[1] == 1 and self.one_score else output

    # Names

    @cached_property
    def ports(self) -> tuple[list[str], list[str]]:
        """The names of the export's inputs, and of its outputs."""
        if self.only_scores:
            return [INPUT], [OUTPUT]
        outputs = list(named_outputs(self.sample_output))
        return [f"{name}_input" if name in outputs else name for name in self.signature.tensors], outputs

    @property
    def class_count(self) -> int:
        with torch.no_grad():
            return self.class_scores(called(self, self.example_inputs(2))).shape[1]

    @property
    def class_names(self) -> list[str]:
        """The names of the classes, or their numbers if they have no names."""
        return list(self.manifest.classes or map(str, range(self.class_count)))

    def input_names(self) -> list[str] | None:
        """Return the names of a table's features. Those of a packet's are in the manual."""
        return self.preprocessing.feature_names() if isinstance(self.preprocessing, TablePreprocessing) else None

    def metadata(self) -> dict[str, str]:
        """Return the entries that an export stores about its classes and inputs. prunelab's own are JSON."""
        classes = self.manifest.classes or None
        entries: dict[str, Any] = {"classes": classes, "input_shape": self.shape, "inputs": self.input_names()}
        if isinstance(self.preprocessing, ArrayPreprocessing) and len(self.shape) == 3:
            entries |= self.preprocessing.resizing()
        if self.preprocessing.kind == "text":
            entries["tokens"] = self.preprocessing.token_count
        own = {key: json.dumps(value) for key, value in entries.items() if value is not None}
        return own | self._library_metadata


def simplest_signature(model: nn.Module, preprocessing: Preprocessing) -> Signature:
    """Return the call of a model whose manifest stores none: one tensor, of the preprocessing's shape.

    That is a classifier's, and all that formats 1 and 2 knew. Only a call shows whether it takes whole numbers.
    """
    assert preprocessing.shape is not None
    zeros = torch.zeros(1, *preprocessing.shape, device=device_of(model))
    # The least and the largest input.
    ends = torch.cat([zeros, zeros + 1])
    if preprocessing.mean is not None:
        # Standard scores near their mean, or else pixels.
        ends = ends - 0.5 if ends.ndim == 2 else preprocessing(ends)
    else:
        # Every vocabulary has a first entry, and not all have a second.
        ids = torch.zeros_like(ends, dtype=torch.int64)
        ends = ids if not runs(model, ends) and runs(model, ids) else ends
    return Signature.of(model, Batch.of(ends))


def _ready_for_export(model: nn.Module) -> nn.Module:
    """Return the model on the CPU, in float32 and eval mode, with its own outputs. If it is so, tensors are shared."""

    def nesting_encoders(module: nn.Module) -> list[nn.TransformerEncoder]:
        # Their nested fast path gives zeros at padding, which no export does.
        return [each for each in module.modules() if isinstance(each, nn.TransformerEncoder) and each.use_nested_tensor]

    tensors = [*model.parameters(), *model.buffers()]
    is_placed = all(each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in tensors)
    is_training = any(each.training for each in model.modules())
    if is_placed and not (is_training or attached_score(model) or nesting_encoders(model)):
        # Exports try inputs of other sizes, on which a model may replace a buffer, as it does to grow a table.
        return sharing_copy(model)
    model = plain_copy(model).cpu().float().eval()
    detach_class_scores(model)
    for encoder in nesting_encoders(model):
        encoder.use_nested_tensor = False
    return model


def _scaling_buffers(preprocessing: Preprocessing) -> dict[str, Tensor | None]:
    buffers: dict[str, Tensor | None] = dict.fromkeys(["kept", "mean", "std", "low", "high", "knees"])
    if preprocessing.mean is not None:
        along_first = (-1,) + (1,) * (len(preprocessing.shape or ()) - 1)
        buffers["mean"] = torch.tensor(preprocessing.mean).view(along_first)
        buffers["std"] = torch.tensor(preprocessing.std).view(along_first)
    if isinstance(preprocessing, PacketPreprocessing) and preprocessing.shape != (PACKET_FEATURES,):
        buffers["kept"] = torch.from_numpy(kept_features(preprocessing.drop))
    if isinstance(preprocessing, TablePreprocessing):
        buffers["low"], buffers["high"] = preprocessing.bounds.clone()
        buffers["knees"] = None if preprocessing.knees is None else preprocessing.knees.clone()
    return buffers


def _alike_axes(signature: Signature) -> Iterator[set[tuple[str, int]]]:
    """Yield sets of axes that may have to change together: those of one size and index, then all of one size."""
    tensors = signature.tensors.items()
    sizes = {(name, axis): n for name, each in tensors for axis, n in enumerate(each.shape) if n > 1}
    for place, size in dict.fromkeys((axis, size) for (_, axis), size in sizes.items()):
        yield {key for key, each in sizes.items() if (key[1], each) == (place, size)}
    for size in dict.fromkeys(sizes.values()):
        yield {key for key, each in sizes.items() if each == size}


@dataclass(frozen=True)
class Unscaled:
    """A feed's inputs as the export of `deployed` takes them, or as floats if there is no `deployed`."""

    feed: Feed
    deployed: Deployed | None = None

    def take(self, positions: Tensor) -> Any:
        deployed, preprocessing, samples = self.deployed, self.feed.preprocessing, self.feed.samples
        if deployed and isinstance(samples.store, BatchStore):
            return deployed.unscaled(deployed.arranged(self.feed.take(positions)[0].to("cpu")))
        stored = samples.store.read(samples.rows[positions], preprocessing).cpu()
        if isinstance(preprocessing, ArrayPreprocessing):
            stored = preprocessing.unnormalised(stored)
        return deployed.arranged(Batch.of(stored.to(deployed.dtype))) if deployed else stored.float()

    def spread(self, count: int) -> Any:
        """Return inputs from all over the feed, which may be sorted by class, or from its store's largest batch."""
        own = self.feed.own_parts(count)
        if own:
            part = max(reversed(own), key=len)
            return self.take(part[torch.arange(max(2, min(count, len(part)))) % len(part)])
        return self.take(torch.linspace(0, len(self.feed) - 1, max(2, min(count, len(self.feed)))).long())

    def batches(self) -> list[Tensor]:
        """Return the positions of each batch's samples."""
        return self.feed.parts()
