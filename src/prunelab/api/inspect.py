"""Describing a model: its costs, and what can be pruned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from prunelab.api.language import evaluate as language
from prunelab.api.language.subject import opened
from prunelab.api.load_model import load_model
from prunelab.api.options import Options
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.reading import ModelLike, generates, manifest_of
from prunelab.api.session import Session
from prunelab.api.task_detection import names_classes, require_one_pass
from prunelab.artifact import Artifact
from prunelab.data import DataLike
from prunelab.data.batch import Batch, Inputs, first_tensor
from prunelab.data.signature import Signature
from prunelab.libraries.registry import unfiltered, usual_task
from prunelab.structure.blocks.finding import BlockMap, find_blocks
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import count_params, flops_by_module
from prunelab.structure.edits.kept_channels import kept_channels
from prunelab.structure.modules.running import outputs_of
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.deployed import simplest_signature
from prunelab.tasks import Task
from prunelab.tasks.registry import find_task


def inspect(
    model: ModelLike,
    data: DataLike | None = None,
    *,
    preprocessing: PreprocessingLike | None = None,
    protect: Sequence[str] = (),
    task: str | Task | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Report the cost of each layer, what can be removed, and what cannot and why.

    Args:
        model: An artifact, a module, or a name that `load_model` takes. A module needs `data`.
        data: Shows how the model is called.
        preprocessing: As for `prune`.
        protect: Shell-style patterns of the layers whose channels must stay.
        task: As for `prune`.
        seed: Seeds random weights and made-up inputs.
        threads: CPU threads. By default, all cores.
        device: Where to run the model. By default, the best present.
        quiet: Show no progress bars or notes.

    Returns:
        What `--json` prints: `flops` and `params`, each layer's in `layers`, the `blocks`, the channel `groups`, the
        channels that are `held` with their reasons, and the model's `task`, `inputs` and `outputs`.

    Examples:
        >>> inspect("resnet56")["flops"]
        125485696
    """
    options = Options(preprocessing=preprocessing, task=task, seed=seed, threads=threads, device=device, quiet=quiet)
    with Session.open(options) as session:
        if generates(model, task):
            # The checks of each kind of cut need the real weights.
            return language.inspect(opened(model, preprocessing, session.device, reads_texts=False), protect)
        dataset = None if data is None else session.read([model], data)
        if not isinstance(model, Artifact | nn.Module):
            model = load_model(model, dataset, pretrained=False, task=task, seed=seed)
        manifest = manifest_of(model)
        if dataset is None:
            (module, example), asked = _without_data(model, session.device), find_task(task)
            stored = manifest and manifest.task
            usual = usual_task(module, outputs_of(module, example), manifest is not None and names_classes(manifest))
            name = asked.name if asked else stored or usual.name
        else:
            subject = session.subject(model, dataset, use="inspect")
            module, example, name = subject.model, subject.example, subject.task.name
        inputs = Signature.of(module, Batch.of(example)).tensors
        flops = flops_by_module(module, example)
        block_map = find_blocks(module, example)
        return {
            "task": name,
            "input_shape": list(first_tensor(example).shape[1:]),
            "inputs": {key: {"dtype": each.dtype, "shape": list(each.shape)} for key, each in inputs.items()},
            "outputs": {key: list(each.shape[1:]) for key, each in outputs_of(module, example).items()},
            "inputs_read": manifest and manifest.inputs_read(),
            "kept_channels": kept_channels(module, manifest.edits) if manifest and manifest.edits else None,
            "flops": flops[""],
            "params": count_params(module),
            "layers": _layers(module, flops),
            "blocks": _blocks(block_map),
            **_channels(module, example, block_map, protect),
            "export_error": block_map.export_error,
        }


def _without_data(model: Artifact | nn.Module, device: torch.device) -> tuple[nn.Module, Inputs]:
    if not isinstance(model, Artifact) or model.preprocessing.shape is None:
        raise PrunelabError("The model's input shape is not known. Give `--data`, or `--input-shape 3,32,32`.")
    module = unfiltered(plain_copy(model.model)).to(device)
    signature = model.manifest.signature or simplest_signature(module, model.preprocessing)
    example = signature.random_inputs(2).to(device)
    require_one_pass(module)
    with explained(f"The model cannot run on inputs of shape {signature.shape}", "Give `--data`."):
        outputs_of(module, example)
    return module, example


def _layers(model: nn.Module, flops: dict[str, int]) -> list[dict[str, Any]]:
    """List each module's own FLOPs and parameters, without its children's."""
    names = {module: name for name, module in model.named_modules()}

    def below(module: nn.Module) -> int:
        # A ModuleList is never called itself.
        return sum(flops.get(names[child]) or below(child) for child in module.children())

    rows = []
    for module, name in names.items():
        params = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        own = max(flops.get(name, 0) - below(module), 0)
        if own or params:
            rows.append({"name": name, "type": type(module).__name__, "flops": own, "params": params})
    return rows


def _channels(model: nn.Module, example: Inputs, block_map: BlockMap, protect: Sequence[str]) -> dict[str, Any]:
    if block_map.graph is None:
        return {"groups": [], "held": []}
    engine = ChannelEngine(model, example, protect, graph=block_map.graph)
    groups = [
        {
            "name": group.name,
            "layers": list(group.layers),
            "units": len(group),
            "channels_per_unit": group.channels_per_unit,
            "flops": engine.map.flops_of(group.units),
        }
        for group in engine.map.groups
    ]
    return {"groups": groups, "held": [held.to_dict() for held in engine.held()]}


def _blocks(block_map: BlockMap) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number, stage in enumerate(block_map.stages, 1):
        for position, block in enumerate(stage.blocks, stage.fixed):
            reason = None if position else "the first of its stage; min_blocks=0 lets it go"
            cost = {"flops": block.cost.flops, "params": block.cost.params}
            rows.append({"name": block.name, "stage": number, **cost, "removable": not reason, "reason": reason})
    held = {"stage": None, "flops": None, "params": None, "removable": False}
    return rows + [{"name": name, **held, "reason": reason} for name, reason in block_map.held.items()]
