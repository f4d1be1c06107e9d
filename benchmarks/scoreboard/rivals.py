"""What users do instead. Each rival makes its choices on validation data, and is made once."""

import copy
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torchvision.transforms import Normalize

import prunelab
from benchmarks import plain_int8, plain_loop, usual_export
from benchmarks import torch_pruning_peer as peer
from benchmarks.scoreboard.bench import Scored, Work
from benchmarks.scoreboard.board import Entry
from benchmarks.scoreboard.texts import TextWork, texts_of, unit, vectors
from prunelab.structure.cost import measure_cost
from prunelab.targets.deployed import Unscaled

# int8 is calibrated on so many training inputs, and its setup is chosen on as many validation inputs.
INT8_SAMPLES = 64
PEER_CALIBRATION_SAMPLES, PEER_VALIDATION_SAMPLES = 1024, 1000


def static_int8(work: Work, floats: Scored) -> Scored:
    """`floats` is the export of the work's model."""

    def make(file: Path) -> Entry:
        splits = work.splits()
        calibration, validation = (
            Unscaled(work.feed(part)).spread(INT8_SAMPLES) for part in (splits.train, splits.val)
        )
        choice = plain_int8.quantise(floats.file, file, calibration, validation)
        return Entry(label="Plain int8", score=work.accuracy(file), choice=choice)

    return work.rival(f"{floats.file.stem}-int8", make)


def dynamic_int8(work: Work, floats: Scored) -> Scored:
    def make(file: Path) -> Entry:
        validation = Unscaled(work.feed(work.splits().val)).spread(INT8_SAMPLES)
        choice = plain_int8.quantise_dynamically(floats.file, file, validation)
        return Entry(label="Dynamic int8", score=work.accuracy(file), choice=choice)

    return work.rival(f"{floats.file.stem}-dynamic-int8", make)


def usual_transformer(work: Work, floats: Scored, published: str | None = None) -> tuple[Scored, Scored]:
    """The best that the usual tools make of a transformer, in dynamic int8 and in floats.

    `published` is a repository with its ONNX file. `floats` is prunelab's export, which only judges the setups.
    """
    model, val = work.model.model, work.splits().val.limited(INT8_SAMPLES, seed=0)
    if isinstance(work, TextWork):
        model, texts = getattr(model, "encoder", model), [each[0] for each in texts_of(val)]
        inputs = dict(work.model.preprocessing.encoded(texts[:2]).kwargs)
        sizes = "bert", model.config.num_attention_heads, model.config.hidden_size
    else:
        images = Unscaled(work.feed(val)).spread(INT8_SAMPLES)
        sizes, inputs = ("vit", model.blocks[0].attn.num_heads, model.embed_dim), {"input": images[:2]}
        model = nn.Sequential(Normalize(work.model.preprocessing.mean, work.model.preprocessing.std), model)

    def outputs(file: Path) -> np.ndarray:
        if not isinstance(work, TextWork):
            return plain_int8.scores(file, images).numpy()
        found = vectors(file, work.model.preprocessing, texts)
        return found if work.model.classes else unit(found)

    @cache
    def graphs() -> list[Path]:
        files = [usual_export.traced(model, inputs, work.folder / "traced.onnx")]
        if published:
            files.append(
                Path(shutil.copy(hf_hub_download(published, "onnx/model.onnx"), work.folder / "published.onnx"))
            )
        return usual_export.with_optimised(files, *sizes)

    def in_int8(file: Path) -> Entry:
        expected = outputs(floats.file)
        choice = usual_export.best_dynamic(
            graphs(), file, lambda each: float(np.square(outputs(each) - expected).sum())
        )
        return Entry(label="The usual dynamic int8", score=work.accuracy(file), choice=choice)

    def in_floats(file: Path) -> Entry:
        best = usual_export.fastest(graphs())
        shutil.copy(best, file)
        return Entry(label="The usual float file", score=work.accuracy(file), choice=best.stem.replace("-", " and "))

    return work.rival("usual-int8", in_int8), work.rival("usual-float", in_floats)


def at_side(work: Work, side: int) -> Work:
    """The same weights at a smaller input. A vision transformer's position embeddings are resampled, by timm."""
    module = copy.deepcopy(work.model.model)
    if hasattr(module, "set_input_size"):
        module.set_input_size(img_size=(side, side))
    preprocessing = work.model.preprocessing.model_copy(update={"shape": (3, side, side)})
    manifest = work.model.manifest.model_copy(update={"preprocessing": preprocessing})
    folder = work.folder / f"{side}-pixels"
    folder.mkdir(exist_ok=True)
    return replace(work, model=replace(work.model, model=module, manifest=manifest), folder=folder)


def torch_pruning(work: Work, share: float) -> Scored:
    """Of its setups at this share of the FLOPs, the nearest to the original. It does not train."""

    def make(file: Path) -> Entry:
        original, splits = work.model.model, work.splits()
        calibration = work.feed(splits.train.balanced(PEER_CALIBRATION_SAMPLES, seed=0))
        validation = work.feed(splits.val.limited(PEER_VALIDATION_SAMPLES, seed=0))
        ceiling = share * measure_cost(original, calibration.example()).flops
        torch.manual_seed(0)
        model, choice = peer.best_cut(original, ceiling, calibration, validation)
        return Entry(label="Torch-Pruning", score=_shipped(work, model, file), choice=str(choice))

    return work.rival(f"torch-pruning-{share}", make)


def tuned_plainly(work: Work, epochs: int) -> Scored:
    """The work's model after a plain training loop at the best of three rates, on the splits of the work's seed."""

    def make(file: Path) -> Entry:
        splits = work.splits(work.seed)
        model, rate = plain_loop.best_of_rates(
            work.model, work.feed(splits.train), work.feed(splits.val), epochs, work.seed
        )
        return Entry(label="A plain loop", score=_shipped(work, model, file), choice=f"a rate of {rate:g}")

    return work.rival(f"plain-loop-{epochs}-{work.seed}", make)


def _shipped(work: Work, module: nn.Module, file: Path) -> float:
    """Export another module for the same inputs, and return the file's accuracy."""
    prunelab.export(replace(work.model, model=module), file, force=True)
    return work.accuracy(file)
