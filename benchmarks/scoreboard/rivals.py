"""What users do instead. Each rival makes its choices on validation data, and is made once."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import prunelab
from benchmarks import plain_int8, plain_loop
from benchmarks import torch_pruning_peer as peer
from benchmarks.scoreboard.bench import Scored, Work
from benchmarks.scoreboard.board import Entry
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
