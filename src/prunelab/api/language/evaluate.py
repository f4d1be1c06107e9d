"""`evaluate` and `inspect`, for a model that generates."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from prunelab.api.exported_file import FileComparison
from prunelab.api.language.measuring import Bench, Measured, stored
from prunelab.api.language.subject import TextSubject, opened, target_for
from prunelab.api.reading import ModelLike, generates
from prunelab.api.results import TrainResult
from prunelab.api.session import Session
from prunelab.artifact import Artifact
from prunelab.data import DataLike
from prunelab.evaluation import Comparison, Measurement
from prunelab.language.figures import judged
from prunelab.language.shapes import Kind, Shapes
from prunelab.structure.cost import count_params
from prunelab.structure.decoder import is_projection
from prunelab.structure.modules.tensors import protected_modules
from prunelab.support.errors import PrunelabError
from prunelab.targets.llama_cpp.target import InLlamaCpp, LlamaCpp
from prunelab.tasks import Generate


def is_gguf(model: object) -> bool:
    return isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".gguf" and not Path(model).is_dir()


def evaluate(session: Session, model: ModelLike, data: DataLike) -> Measurement | Comparison:
    options = session.options
    if options.against is not None and not (generates(options.against) and (is_gguf(model) or generates(model))):
        raise PrunelabError("Only one of the two models generates text, so they cannot be compared.")
    if is_gguf(model):
        return _file_beside_original(session, Path(str(model)).expanduser(), data)
    subject = TextSubject.of(session, model, data)
    models = [subject.model]
    if options.against is not None:
        models.insert(0, opened(options.against, options.preprocessing, session.device))
    target = target_for(
        subject.model, options, max((each.number_format for each in models), key=lambda x: x.is_quantised)
    )
    examples = replace(subject, model=models[0]).tested(subject.test_samples())
    bench = Bench(target, examples, models[0], options)
    measured = list(map(bench.measured, models))
    measured = bench.timed(measured) if options.latency else measured
    return measured[0].measurement if len(measured) == 1 else measured[1].beside(measured[0])


def _file_beside_original(session: Session, path: Path, data: DataLike) -> Comparison:
    options = replace(session.options, target=session.options.target or LlamaCpp.name)
    if options.against is None:
        raise PrunelabError(f"{path} is an exported file. Name its original with `--against`, for its tokeniser.")
    if not path.is_file():
        raise PrunelabError(f"There is no file {path}.")
    subject = TextSubject.of(session, options.against, data)
    target = target_for(subject.model, options, subject.model.number_format)
    if not isinstance(target, LlamaCpp):
        raise PrunelabError(f"{path} runs in llama.cpp, and not in {target.name}. Leave out `--target`.")
    file, table = InLlamaCpp(path, options.timing.threads), subject.model.model.get_input_embeddings()  # type: ignore[operator]
    if file.token_count != len(table.weight):
        raise PrunelabError(f"{path} has a vocabulary of its own. Evaluate its artifact, which has that tokeniser.")
    bench = Bench(target, subject.tested(subject.test_samples()), subject.model, options)
    verdict = judged(file, subject.tokeniser, bench.examples)
    before, after = bench.measured(subject.model), Measured(subject.model, verdict, bench.measurement_of(verdict))
    if options.latency:
        with target.running(subject.model) as original:
            before, after = map(Measured.timed, (before, after), target.timed([original, file], bench.lengths))
    return FileComparison(**vars(after.beside(before)))


def measured_unchanged(session: Session, model: ModelLike, data: DataLike) -> TrainResult:
    """Measure a study's baseline, on the samples that `prune` will test on."""
    splits, subject = TextSubject.of(session, model, data).split()
    target = target_for(subject.model, session.options, subject.model.number_format)
    found = (
        Bench(target, subject.tested(splits.test), subject.model, session.options).measured(subject.model).measurement
    )
    summary = found.to_dict() | {"steps": 0, "seconds": 0.0}
    artifact = stored(subject.model, summary, {"command": "study", "seed": session.options.seed, "steps": 0}, "")
    return TrainResult(artifact, 0, 0.0, found.collapsed, found)


def inspect(model: Artifact, protect: Sequence[str]) -> dict[str, Any]:
    """Describe the model with the keys that any other has. A group is a width that all the layers share."""
    shapes = Shapes(model)
    decoder, sizes, tokens = shapes.decoder, shapes.sizes, shapes.measured_tokens
    cost, protected = shapes.cost(sizes, shapes.depth), protected_modules(decoder.model, protect)
    of_layer = cost - shapes.cost(sizes, shapes.depth - 1)
    rows = [
        {
            "name": name,
            "type": type(module).__name__,
            "flops": tokens * weight.numel() * is_projection(module),
            "params": own,
        }
        for name, module in decoder.model.named_modules()
        for weight in [*module.parameters(recurse=False)][:1]
        for own in [count_params(module)]
    ]
    blocks = []
    for number, layer in enumerate(decoder.layers):
        reason = shapes.held.get("layers") if protected.isdisjoint(layer.modules()) else "it is protected"
        facts: dict[str, Any] = {
            "stage": 1,
            "flops": of_layer.flops,
            "params": of_layer.params,
            "removable": not reason,
        }
        blocks.append({"name": f"{decoder.path}.{number}", **facts, "reason": reason})

    attention, mlp = (
        [f"{decoder.path}.*.{name}" for name in (*each.readers, each.writer)] for each in decoder.branches
    )
    widths: dict[Kind, tuple[list[str], int, int]] = {
        "mlp": (mlp, sizes.mlp, 1),
        "heads": (attention, sizes.heads, shapes.head_size),
        "hidden": ([*attention, *mlp], sizes.hidden, 1),
    }
    groups, held = [], []
    for kind, (layers, units, each) in widths.items():
        modules = protected_modules(decoder.model, layers)
        facts = {"layers": layers, "flops": tokens * sum(module.get_parameter("weight").numel() for module in modules)}
        reason = shapes.held.get(kind) if protected.isdisjoint(modules) else "a layer is protected"
        if reason:
            held.append(facts | {"operation": kind, "module": decoder.path, "reason": reason})
        else:
            groups.append(facts | {"name": kind, "units": units, "channels_per_unit": each})
    return {
        "task": Generate.name,
        "input_shape": [tokens],
        "inputs": {"input_ids": {"dtype": "int64", "shape": [tokens]}},
        "outputs": {"logits": [tokens, len(decoder.model.get_output_embeddings().weight)]},
        "inputs_read": None,
        "kept_channels": model.kept_channels() if model.manifest.built_in else None,
        "flops": cost.flops,
        "params": cost.params,
        "layers": rows,
        "blocks": blocks,
        "groups": groups,
        "held": held,
        "export_error": None,
    }
