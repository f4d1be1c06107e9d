"""`export`, for a model that generates: a folder of `transformers` or a GGUF file, checked by running it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunelab.api.load_model import load_model
from prunelab.artifact import Artifact
from prunelab.libraries.library import GENERATION_CONFIG, TOKENIZER
from prunelab.support.console import quietly, silenced, warn
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.llama_cpp import programs
from prunelab.targets.llama_cpp.gguf_file import GgufFile
from prunelab.targets.llama_cpp.target import InLlamaCpp
from prunelab.targets.text import Runner, Tokeniser
from prunelab.targets.transformers import InPyTorch

CHECKED_TEXTS = [
    "A plain text, with Capitals and 12345 digits. It's short.",
    "def first(items):\n    return items[0]\n\nWhat does this do?",
    "Καλημέρα, 世界 🙂 naïve",
]
# In 16 bits, two runtimes' logits differ by at most this share of how the logits vary.
MOST_ERROR = 0.15


@dataclass(frozen=True)
class Exported:
    """Where each of the written files is to go, and the largest difference in a logit, if the export was run."""

    moves: dict[Path, Path]
    difference: float | None


def write(model: Artifact, kind: str, scratch: Path, destination: Path) -> Exported:
    if kind == "gguf":
        return _write_gguf(model, scratch, destination)
    if kind != "transformers":
        raise PrunelabError(
            f"A model that generates has no {kind} form. Use `--format gguf` or `--format transformers`."
        )
    if model.quantization:
        warn(f"The artifact is {model.precision}, and `--format transformers` has no such form, so this is in floats.")
    difference = _write_folder(model, scratch)
    return Exported({file: destination / file.name for file in sorted(scratch.iterdir())}, difference)


def _write_folder(model: Artifact, folder: Path) -> float:
    module: Any = model.model
    tokeniser, files = Tokeniser(model.manifest), model.manifest.base.processors
    with explained("The model cannot be saved in its library's form"), silenced():
        # The library refuses to save some settings that it has loaded, such as a temperature without sampling.
        module.generation_config = type(module.generation_config)()
        module.save_pretrained(folder)
    (folder / GENERATION_CONFIG).unlink(missing_ok=True)
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=1), encoding="utf-8")
    (folder / TOKENIZER).write_text(tokeniser.content, encoding="utf-8")
    with explained("The folder does not open, so nothing was written"), quietly():
        again = load_model(f"hf:{folder}")
    if _ids(Tokeniser(again.manifest)) != _ids(tokeniser):
        raise PrunelabError("The folder's tokeniser gives other tokens than the model's, so nothing was written.")
    return _difference(InPyTorch(again), model)


def _write_gguf(model: Artifact, scratch: Path, destination: Path) -> Exported:
    file, tokeniser = scratch / "16-bits.gguf", Tokeniser(model.manifest)
    GgufFile(model).write(file)
    try:
        programs.require_installed()
    except PrunelabError as error:
        instead = f", and not in {model.precision}" if model.quantization else ""
        warn(f"The GGUF is in 16 bits{instead}, and has not been run. {error}")
        return Exported({file: destination}, None)
    runner = InLlamaCpp(file)
    if runner.encoded(CHECKED_TEXTS) != [tokeniser.encode(each, special=True) for each in CHECKED_TEXTS]:
        raise PrunelabError(
            "llama.cpp splits texts into other tokens than the model's tokeniser, so nothing was written."
        )
    difference = _difference(runner, model)
    if model.quantization:
        unrounded, file = file, scratch / "model.gguf"
        programs.quantise(unrounded, file, model.number_format)
        difference = _difference(InLlamaCpp(file), model, is_rounded=True)
    return Exported({file: destination}, difference)


def _ids(tokeniser: Tokeniser) -> list[list[int]]:
    return [tokeniser.encode(each, special=True)[: tokeniser.context - 1] for each in CHECKED_TEXTS]


def _difference(export: Runner, model: Artifact, is_rounded: bool = False) -> float:
    """Return the largest difference from the model in any logit. Refuse one that is more than rounding."""
    texts = [each for each in _ids(Tokeniser(model.manifest)) if len(each) > 1]

    def centred_logits(runner: Runner) -> Tensor:
        parts = sorted(runner.logits(texts, [1] * len(texts)), key=lambda part: part[0])
        logits = torch.cat([each.cpu() for _, each in parts])
        return logits - logits.mean(1, keepdim=True)

    with quietly():
        found, expected = centred_logits(export), centred_logits(InPyTorch(model))
    error = float((found - expected).norm() / expected.norm())
    if not error <= (1.0 if is_rounded else MOST_ERROR):
        raise PrunelabError(f"The export's logits differ from the model's by {error:.0%}, so nothing was written.")
    return float((found - expected).abs().max())
