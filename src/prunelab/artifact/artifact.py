"""The Artifact, and saving it."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from torch import nn

from prunelab.artifact.folder import MANIFEST, WEIGHTS, checksum, write_folder
from prunelab.artifact.manifest import Manifest
from prunelab.artifact.quantization import Precision
from prunelab.artifact.tensor_file import write_tensors
from prunelab.data import Preprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.models.huggingface import PREPROCESSOR_CONFIG, TOKENIZER
from prunelab.structure.edits.kept_channels import KeptChannels, kept_channels


@dataclass(frozen=True)
class RandomWeights:
    """Which `part` of a model was random when it was opened, and the sum of all its weights then."""

    part: Literal["all", "head"]
    weight_sum: float

    @classmethod
    def of(cls, model: nn.Module, part: Literal["all", "head"]) -> "RandomWeights":
        return cls(part, sum(float(each.detach().cpu().double().numpy().sum()) for each in model.parameters()))

    def is_still_random(self, model: nn.Module, part: Literal["all", "head"]) -> bool:
        """Return whether that is the random part, and the model has not been trained in place since."""
        return part == self.part and self == RandomWeights.of(model, part)


@dataclass(frozen=True)
class Artifact:
    """A model, with how its inputs are prepared, what its outputs mean and how it came about.

    Attributes:
        model: The PyTorch module.
        manifest: What prunelab.json holds: the base model, its edits, preprocessing, classes, splits and measurements.
        trained: False only for an architecture that was opened without weights.
        random_weights: Which part `load_model` left random, if any. `train` and `prune` choose their start by it.

    Examples:
        >>> import prunelab, tempfile
        >>> artifact = prunelab.load_model("mlp:16", "digits")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     prunelab.load(artifact.save(f"{folder}/model")).precision
        'float32'
    """

    model: nn.Module
    manifest: Manifest
    trained: bool = True
    random_weights: RandomWeights | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        """How raw inputs are resized, scaled or tokenised for the model."""
        return self.manifest.preprocessing

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of the model's scores, if they are known."""
        return None if self.manifest.classes is None else list(self.manifest.classes)

    @property
    def precision(self) -> Precision:
        """The precision of the exports, "float32" or "int8". `model` is a float module either way."""
        return "int8" if self.manifest.quantization else "float32"

    def kept_channels(self) -> dict[str, KeptChannels]:
        """Return, by layer, its `original` name and the unpruned model's `inputs` and `outputs` that it still has."""
        return kept_channels(self.model, self.manifest.edits)

    def save(self, path: str | PathLike[str], *, force: bool = False) -> Path:
        """Write the artifact atomically, and return its folder.

        Args:
            path: The folder to make.
            force: Replace an artifact that is there already.
        """

        def write(folder: Path) -> None:
            write_tensors(self.model.state_dict(), folder / WEIGHTS)
            # Under these names, `transformers` finds them too.
            for name, settings in self._processor_files().items():
                (folder / name).write_text(json.dumps(settings, indent=1), encoding="utf-8")
            if isinstance(self.preprocessing, TextPreprocessing):
                (folder / TOKENIZER).write_text(self.preprocessing.tokenizer, encoding="utf-8")
            checksums = {name: checksum(folder / name) for name in (WEIGHTS, TOKENIZER) if (folder / name).exists()}
            (folder / MANIFEST).write_text(self.manifest.to_json(checksums), encoding="utf-8")
            (folder / WEIGHTS).chmod((folder / MANIFEST).stat().st_mode)

        destination = Path(path).expanduser()
        write_folder(destination, write, force)
        return destination

    def _processor_files(self) -> dict[str, dict[str, Any]]:
        """Return the settings of a Hugging Face tokeniser or processor, for the input size that the model now takes."""
        files: dict[str, dict[str, Any]] = dict(self.manifest.base.processors.items())
        images = self.preprocessing
        processor = images.image_processor() if images.kind == "array" and images.mean else None
        if processor:
            files[PREPROCESSOR_CONFIG] = processor.settings
        return files
