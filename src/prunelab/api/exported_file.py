"""An exported file as a model to measure, whoever wrote it. Its original says how to feed it and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from prunelab.api.subject import Subject
from prunelab.data import ArrayPreprocessing, Batch, Feed, Samples
from prunelab.data.batch import Inputs
from prunelab.evaluation import Comparison, Measurement
from prunelab.libraries.registry import library_of
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.on_device import TYPES
from prunelab.targets.onnx_runtime.onnx_file import session_of
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.registry import TARGETS
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import Target
from prunelab.targets.timing import LatencyOptions, Stopwatch, Timed

# So many inputs show whether a file does its own scaling.
TRIED_SAMPLES = 8


@dataclass(frozen=True)
class FileComparison(Comparison):
    @property
    def flops_reduction_pct(self) -> None:  # type: ignore[override]
        return None


def runtime_of(model: object, named: type[Target] | None = None) -> type[Target] | None:
    """Return the target that runs this file: the `named` one, or the first for its ending. None if it is no export."""
    if not isinstance(model, str | PathLike) or Path(model).is_dir():
        return None
    endings: dict[type[Target], str] = {OnnxRuntime: ".onnx"}
    endings |= {each: each.endings[0] for each in TARGETS.values() if issubclass(each, FileTarget)}
    found = [each for each, ending in endings.items() if ending == Path(model).suffix.lower()]
    if found and named and named not in found:
        raise PrunelabError(f"{model} runs in {found[0].name}, and not in {named.name}. Leave out `--target`.")
    return named if found and named else next(iter(found), None)


class ExportedFile:
    """A file in its runtime. `model` is called as the original is, and gives the file's outputs in that one's form."""

    def __init__(self, path: Path, target: Target, original: Subject, tested: Samples) -> None:
        self.path, self._target, self._original = path, target, original
        self.deployed = original.deployed(original.model)
        self._resizing: ArrayPreprocessing | None = None
        if not path.is_file():
            raise PrunelabError(f"There is no file {path}.")
        if isinstance(target, FileTarget):
            target.require_installed()
            with explained(f"Cannot read {path}"):
                self._files = {ending: each.read_bytes() for ending, each in target.paths(path).items()}
            self.bytes = sum(map(len, self._files.values()))
            self._run = target.runner(self.deployed, self._files)
        else:
            self._session = _OnnxSession(path, self.deployed, torch.get_num_threads())
            self.bytes = sum(each.stat().st_size for each in _files_of(path))
            self._run = self._session.run
            self._take_size_of(self._session.image_shape)
        self.model = self._nearest(original.feed(tested.limited(TRIED_SAMPLES, seed=0)))

    def timed(self, timing: LatencyOptions) -> Timed:
        inputs = self.deployed.example_inputs(timing.batch)
        if isinstance(self._target, FileTarget):
            return Stopwatch(partial(self._target.session(self._files).run, [each.numpy() for each in inputs.tensors]))
        return Stopwatch(_OnnxSession(self.path, self.deployed, timing.threads).prepared(self._sized(inputs)))

    def measurement(self, scored: Measurement) -> Measurement:
        """A file has a size in bytes, and no count of FLOPs or parameters."""
        unknown: dict[str, Any] = dict.fromkeys(("flops", "params", "nonzero_params"))
        return replace(scored, **unknown, bytes=self.bytes)

    def _take_size_of(self, shape: tuple[int, ...] | None) -> None:
        own = self._original.preprocessing
        if (
            shape
            and isinstance(own, ArrayPreprocessing)
            and own.shape
            and shape[0] == own.shape[0]
            and shape != own.shape
        ):
            self._resizing = own.model_copy(update={"shape": shape, "resize": True})
            note(f"{self.path} takes {' x '.join(map(str, shape))}, so the original's inputs are resized to that.")

    def _sized(self, inputs: Batch) -> Batch:
        first, *others = inputs.tensors
        return inputs.with_tensors([self._resizing.resized(first), *others]) if self._resizing else inputs

    def _nearest(self, feed: Feed) -> nn.Module:
        """Return the file as a module. prunelab's exports scale their own inputs, and most others take them scaled."""
        own, scaled = (Shipped(self.deployed, partial(self._outputs, each)) for each in (False, True))
        batches = [Batch.of(inputs) for inputs, _ in feed.batches()]

        def divergence(model: nn.Module) -> float:
            task, original = self._original.task, self._original.model
            found = (task.divergence(outputs_of(model, each), outputs_of(original, each), each) for each in batches)
            return sum(float(each.nan_to_num(torch.inf)) for each in found)

        with explained(f"The outputs of {self.path} are not those of the original"):
            first = divergence(own)
            is_scaled = self.deployed.mean is not None and self.deployed.kept is None and divergence(scaled) < first
        if self.deployed.mean is not None:
            way = "takes normalised inputs" if is_scaled else "does its own normalising"
            note(f"By its outputs on a few samples, {self.path} {way}.")
        return scaled if is_scaled else own

    def _outputs(self, scaled: bool, inputs: Inputs) -> dict[str, Tensor]:
        """Run the file on an export's inputs, and return the original's outputs in their order."""
        batch, deployed = Batch.of(inputs), self.deployed
        found = named_outputs(self._run(self._sized(deployed.scaled(batch) if scaled else batch)))
        found = library_of(deployed.model).completed(deployed.model, found, batch.mask)
        if self._resizing:
            found = dict(self._original.task.rescaled(found, self._resizing.shape or (), batch.tensors[0].shape))
        names = list(named_outputs(deployed.sample_output))
        if all(name in found for name in names):
            return {name: found[name] for name in names}
        if len(found) < len(names):
            raise PrunelabError(f"{self.path} gives {listing(found)}, and the original gives {listing(names)}.")
        return found


def _files_of(path: Path) -> set[Path]:
    """Return an ONNX file, and those that hold its external data."""
    entries = (
        each for tensor in onnx.load(path, load_external_data=False).graph.initializer for each in tensor.external_data
    )
    return {path, *(path.parent / each.value for each in entries if each.key == "location")}


class _OnnxSession:
    """An ONNX file whose inputs are the original's: by their names, or else in their order."""

    def __init__(self, path: Path, deployed: Deployed, threads: int) -> None:
        with explained(f"Cannot open {path}"):
            self._session = session_of(path, threads)
        self._path, self._ports = path, self._session.get_inputs()
        own, names = list(deployed.signature.tensors), [each.name for each in self._ports]
        self._sources = {name: own.index(name) for name in names if name in own}
        # BERT's files take token types, also where the tokeniser gives none.
        unmatched = [name for name in names if name not in own and name != "token_type_ids"]
        if unmatched and len(names) != len(own):
            raise PrunelabError(f"{path} takes {listing(names)}, and the original takes {listing(own)}.")
        if unmatched:
            self._sources = {name: place for place, name in enumerate(names)}
        stated, expected = self._session.get_modelmeta().custom_metadata_map, deployed.metadata()
        if stated.get("tokens", expected.get("tokens")) != expected.get("tokens"):
            raise PrunelabError(f"{path} has a vocabulary of its own. Evaluate its artifact, which has that tokeniser.")
        count, *shape = self._ports[0].shape or [None]
        self._is_single = count == 1
        self.image_shape = tuple(shape) if len(shape) == 3 and all(isinstance(n, int) for n in shape) else None

    def run(self, inputs: Inputs) -> dict[str, Tensor]:
        batch = Batch.of(inputs)
        parts = [batch[row : row + 1] for row in range(len(batch))] if self._is_single else [batch]
        with explained(f"ONNX Runtime cannot run {self._path} on these inputs"):
            by_output = zip(*(self.prepared(part)() for part in parts), strict=True)
            outputs = [torch.cat([torch.from_numpy(np.atleast_1d(part)) for part in each]) for each in by_output]
        return {port.name: each for port, each in zip(self._session.get_outputs(), outputs, strict=True)}

    def prepared(self, batch: Batch) -> Callable[[], Sequence[np.ndarray]]:
        """Return a call of the file on this batch."""
        feed = {}
        for port in self._ports:
            source, kind = self._sources.get(port.name), port.type[len("tensor(") : -1]
            tensor = torch.zeros_like(batch.tensors[0]) if source is None else batch.tensors[source]
            feed[port.name] = np.ascontiguousarray(tensor.detach().numpy(), TYPES.get(kind, kind))
        return partial(self._session.run, None, feed)
