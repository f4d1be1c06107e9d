"""What `frontier` returns, and its folder: an artifact for each point and baseline, and frontier.json."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from prunelab.api.results import PruneResult
from prunelab.artifact import Artifact
from prunelab.artifact.folder import MANIFEST, WEIGHTS, claimed
from prunelab.evaluation import Measurement
from prunelab.support.errors import PrunelabError, explained
from prunelab.support.files import read_versioned, write_text
from prunelab.support.output_paths import report_files

INDEX, FORMAT_VERSION = "frontier.json", 1
FOLDER_NAME = re.compile(r"original|int8|q8_0|q4_0|q4_k_m|input-\d+x\d+|point-\d+")


@dataclass(frozen=True)
class FrontierPoint:
    """One model of a frontier, or one of its baselines.

    Attributes:
        name: The name of its folder, as in "point-1" or "original".
        source: The given model that it comes from.
        result: The model, compared with its source.
        speedup: How many times as fast it is as the first model given.
        validation_drop: What it loses on validation data, in the frontier's `chosen_by`.
        kept: Its `layers`, `channels` and `splits`, each beside the source's.
    """

    name: str
    source: str
    result: PruneResult
    speedup: float
    validation_drop: float
    kept: dict[str, tuple[int, int]]

    @property
    def artifact(self) -> Artifact:
        """The model with its preprocessing and history."""
        return self.result.artifact

    @property
    def measurement(self) -> Measurement:
        """The figures on the test split."""
        return self.result.pruned

    @property
    def accuracy_interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval of the accuracy, if each test sample is either right or wrong."""
        accuracy = self.measurement.accuracy
        if accuracy is None or not self.measurement.per_class:
            return None
        samples = self.measurement.samples
        low, high = binomtest(round(accuracy * samples), samples).proportion_ci(method="wilson")
        return float(low), float(high)

    def to_dict(self) -> dict[str, Any]:
        """Return the point's entry in frontier.json, without its path."""
        manifest, result = self.artifact.manifest, self.result
        shape = manifest.signature.shape if manifest.signature else manifest.preprocessing.shape
        return self.measurement.to_dict() | {
            "name": self.name,
            "source": self.source,
            "speedup": self.speedup,
            "precision": self.artifact.precision,
            "input_shape": list(shape or ()),
            "accuracy_interval": self.accuracy_interval and list(self.accuracy_interval),
            "validation_drop": self.validation_drop,
            "kept": {name: list(counts) for name, counts in self.kept.items()},
            "fidelity": result.fidelity,
            "likeness": result.likeness,
            "steps": result.steps,
        }


@dataclass
class FrontierResult:
    """The models that trade speed against quality best, with their baselines.

    Attributes:
        points: The chosen models, from the slowest.
        baselines: The original, and what int8 or a smaller input gives alone.
        chosen_by: The validation figure by whose drop the points were chosen.
        target: The runtime that timed the models.
        steps: The optimiser steps that were taken in all.
        seconds: The time taken.
        cautions: Warnings on how far the figures can be trusted.
        folder: Where the frontier was saved, if it was.
    """

    points: list[FrontierPoint]
    baselines: list[FrontierPoint]
    chosen_by: str
    target: str
    steps: int
    seconds: float
    cautions: list[str]
    folder: Path | None = None

    @property
    def original(self) -> Measurement:
        """The figures of the first model given."""
        return self.baselines[0].measurement

    def save(self, path: str | PathLike[str], *, force: bool = False) -> Path:
        """Write frontier.json and an artifact for each point and baseline, and return the folder.

        Args:
            path: The folder. Files in it that are not a frontier's stay.
            force: Replace a frontier that is there already.
        """
        folder = Path(path).expanduser()
        artifacts = {each.name: each.artifact for each in self.baselines + self.points}
        with claimed(folder, force):
            # While the artifacts change, nothing may list them with their old figures.
            for file in (folder / INDEX, *report_files(folder)):
                file.unlink(missing_ok=True)
            for name, artifact in artifacts.items():
                artifact.save(folder / name, force=force)
            for stale in folder.iterdir():
                if FOLDER_NAME.fullmatch(stale.name) and stale.name not in artifacts and not stale.is_symlink():
                    _remove_artifact(stale)
            write_text(folder / INDEX, json.dumps({"format_version": FORMAT_VERSION} | self._content(Path()), indent=1))
        self.folder = folder
        return folder

    def to_dict(self) -> dict[str, Any]:
        """Return the figures that `--json` prints."""
        return self._content(self.folder)

    def _content(self, folder: Path | None) -> dict[str, Any]:
        listed = {
            key: [each.to_dict() | {"path": folder and str(folder / each.name)} for each in points]
            for key, points in (("points", self.points), ("baselines", self.baselines))
        }
        rest = {key: getattr(self, key) for key in ("chosen_by", "target", "steps", "seconds", "cautions")}
        return {"original": self.original.to_dict()} | listed | rest


def is_frontier(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def read_frontier(folder: Path) -> dict[str, Any]:
    """Read a saved frontier, in the form of `FrontierResult.to_dict`."""
    remedy = "The file is damaged; make the frontier again."
    content = read_versioned(folder / INDEX, FORMAT_VERSION, "frontier", remedy)
    with explained(f"Cannot read {folder / INDEX}", remedy):
        for point in content["points"] + content["baselines"]:
            if not FOLDER_NAME.fullmatch(point["name"]):
                raise PrunelabError(f"{folder / INDEX} lists {point['name']!r}, which is no point's name. {remedy}")
            point["path"] = str(folder / point["name"])
    return content


def _remove_artifact(folder: Path) -> None:
    with suppress(OSError):
        for name in (MANIFEST, WEIGHTS):
            (folder / name).unlink()
        folder.rmdir()
