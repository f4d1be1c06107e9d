"""Writing a kit that times a model's layers on another machine."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunelab.api.export import copy_together, deployed_without_data
from prunelab.api.load_model import load_model
from prunelab.api.options import Options
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.reading import ModelLike
from prunelab.api.session import Session
from prunelab.artifact import Artifact
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import Data, DataLike
from prunelab.support.errors import PrunelabError, validated
from prunelab.support.files import scratch_folder
from prunelab.support.output_paths import already_there, require_apart, require_free_file
from prunelab.targets.probing.kit import FILES, SCRIPT, write_kit
from prunelab.targets.registry import TARGETS, find_target
from prunelab.targets.target import ProbeableTarget
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks import Task


@dataclass(frozen=True)
class ProbeResult:
    """The kit that `probe` wrote.

    Attributes:
        path: Its folder.
        script: The file to run on the device.
        target: The runtime that it times.
        precision: "float32" or "int8".
        layers: How many single layers it times.
        models: How many whole models it times.
        bytes: The size of its files.
    """

    path: str
    script: str
    target: str
    precision: str
    layers: int
    models: int
    bytes: int

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, as `--json` prints them."""
        return asdict(self)


def probe(
    model: ModelLike,
    out: str | PathLike[str],
    *,
    target: str = "onnxruntime",
    precision: str = "float32",
    data: DataLike | None = None,
    task: str | Task | None = None,
    preprocessing: PreprocessingLike | None = None,
    input_shape: Sequence[int] | None = None,
    latency_options: Mapping[str, Any] | None = None,
    force: bool = False,
    seed: int = 0,
    threads: int | None = None,
    quiet: bool = False,
) -> ProbeResult:
    """Write a kit that times the model's layers on another machine, with only NumPy and the runtime.

    Its script writes a timings file there, which the `target` of `prune` and `evaluate` takes here.

    Args:
        model: An artifact, a module, or a name that `load_model` takes. A module needs `data` or `input_shape`.
        out: The folder to write.
        target: The runtime on the other machine. Python must be able to run it without PyTorch.
        precision: "float32" or "int8".
        data: Shows how the model is called.
        task: As for `prune`.
        preprocessing: As for `prune`.
        input_shape: The shape of one input, if there is no `data`.
        latency_options: As for `evaluate`. Only `batch` counts.
        force: Replace an existing kit.
        seed: Seeds the samples and the made-up inputs.
        threads: CPU threads. By default, all cores.
        quiet: Show no progress bars or notes.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     probe("mlp:16", folder, data="digits").target
        'onnxruntime'
    """
    folder = Path(out).expanduser()
    kind = find_target(target)
    wanted = NumberFormat.named(precision)
    if not issubclass(kind, ProbeableTarget):
        others = ", ".join(name for name, each in TARGETS.items() if issubclass(each, ProbeableTarget))
        raise PrunelabError(f"A probe needs a runtime that Python can run without PyTorch: {others}.")
    chosen = kind(validated(LatencyOptions, latency_options or {}, "latency setting"))
    require_apart(folder, [model, data.source if isinstance(data, Data) else data])
    if folder.is_file() or (not force and any(folder.glob("*"))):
        raise already_there(folder)
    for file in FILES:
        require_free_file(folder / file, force)
    options = Options(task=task, preprocessing=preprocessing, seed=seed, threads=threads, device="cpu", quiet=quiet)
    with Session.open(options) as session, torch.no_grad(), scratch_folder() as scratch:
        if data is not None:
            subject = session.subject(model, session.read([model], data), use="export")
            deployed = subject.deployed(subject.model)
            name = subject.manifest.base.name
        else:
            if not isinstance(model, Artifact | nn.Module):
                model = load_model(model, input_shape=input_shape, pretrained=False, task=task, seed=seed)
            deployed = deployed_without_data(model, preprocessing, input_shape, seed, task, needs_weights=False)
            name = model.manifest.base.name if isinstance(model, Artifact) else type(model).__name__
        kit = write_kit(deployed, name, chosen, wanted, scratch)
        size = sum((scratch / file).stat().st_size for file in FILES)
        copy_together({scratch / file: folder / file for file in FILES})
    layers = sum(len(each.shapes) for each in kit.layers)
    return ProbeResult(str(folder), str(folder / SCRIPT), kit.target, wanted.value, layers, len(kit.models), size)
