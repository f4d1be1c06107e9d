"""What a row works with: its data and models, and the files that are scored and timed, whoever made them."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import prunelab
from benchmarks import plain_int8
from benchmarks.harness import data_folder, open_model, time_files
from benchmarks.scoreboard.board import Contest, Entry
from prunelab.data import Feed, Preprocessing, Samples, SplitRecord, Splits, TableOptions, as_data, split
from prunelab.data.splitting import hold_out
from prunelab.support.files import write_text
from prunelab.targets.deployed import Unscaled

# In the place of the test split, a fifth of the training data is scored, and at most so many samples.
MOST_HELD_OUT = 2000
# The files are scored here, so prunelab's own final evaluation may be short.
TESTED_BY_PRUNELAB = 64
SECONDS_TIMED = 3


@dataclass(frozen=True)
class Scored:
    """An exported file with its figures."""

    file: Path
    entry: Entry

    def called(self, label: str) -> "Scored":
        return replace(self, entry=self.entry.model_copy(update={"label": label}))

    def with_size(self) -> "Scored":
        return replace(self, entry=self.entry.model_copy(update={"megabytes": self.file.stat().st_size / 1e6}))


@dataclass(frozen=True)
class Bench:
    """The seed of a run, and the folder that keeps what runs share. With `validation`, no test split is used."""

    folder: Path
    seed: int = 0
    validation: bool = False

    def data(self, name: str) -> prunelab.Data:
        return self._with_test(prunelab.load_data(data_folder() / name))

    def texts(self, name: str, columns: str) -> prunelab.Data:
        train, test = (next(data_folder().glob(f"text/{name}-{part}.*")) for part in ("train", "test"))
        return self._with_test(as_data(train, test=test, options=TableOptions(text=columns)))

    def _with_test(self, data: prunelab.Data) -> prunelab.Data:
        if not self.validation:
            return data
        rest, held = hold_out(data.main, min(len(data.main) // 5, MOST_HELD_OUT), seed=0)
        return replace(data, main=rest, test=held)

    def published(self, name: str, data: prunelab.Data) -> "Work":
        return self.work(name, open_model(name, data), data)

    def tuned(self, name: str, data: prunelab.Data, side: int, epochs: int) -> "Work":
        """A published model that `train` has tuned to the data, once for all seeds."""
        key = f"{name}-tuned-{side}"
        path = self.folder / key / "artifact"
        if not path.exists():
            model = open_model(name, data, input_shape=[side], new_head=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            prunelab.train(model, data, epochs=epochs, limit=TESTED_BY_PRUNELAB).save(path)
        return self.work(key, prunelab.load(path), data)

    def work(self, key: str, model: prunelab.Artifact, data: prunelab.Data) -> "Work":
        """`key` names the model and its data among the kept files."""
        (self.folder / key).mkdir(parents=True, exist_ok=True)
        return Work(model, data, self.folder / key, self.seed)


@dataclass(frozen=True)
class Work:
    """A model with its data, and the folder of all the files that are made from it."""

    model: prunelab.Artifact
    data: prunelab.Data
    folder: Path
    seed: int

    def splits(self, seed: int = 0) -> Splits:
        """The splits that prunelab makes with this seed."""
        return split(self.data, SplitRecord.plan(self.data, self.data.main.fingerprint(), seed))

    def feed(self, samples: Samples, preprocessing: Preprocessing | None = None) -> Feed:
        return Feed(samples, preprocessing or self.model.preprocessing, torch.device("cpu"))

    def accuracy(self, file: Path, preprocessing: Preprocessing | None = None) -> float:
        """The file's accuracy on the test split, in percent. It is kept for as long as the file's bytes stay."""
        kept = self.folder / f"accuracy-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.txt"
        if not kept.exists():
            test = Unscaled(self.feed(self.data.test, preprocessing))
            inputs = (each for part in torch.arange(len(test.feed)).split(256) for each in test.take(part))
            right = plain_int8.scores(file, inputs).argmax(1) == self.data.test.labels
            write_text(kept, str(100 * int(right.sum()) / len(right)))
        return float(kept.read_text())

    def exported(self, name: str, label: str, model: prunelab.Artifact, **facts: object) -> Scored:
        file = self.folder / f"{name}.onnx"
        prunelab.export(model, file, force=True)
        return Scored(file, Entry(label=label, score=self.accuracy(file, model.preprocessing), **facts))

    def original(self) -> Scored:
        """It is exported afresh, so that it gains whatever the export has gained."""
        return self.exported("original", "The original", self.model)

    def ours(self, command: Callable = prunelab.prune, then: Callable | None = None, **request: object) -> Scored:
        """`then` makes the artifact that is scored from the command's."""
        started = time.perf_counter()
        result = command(self.model, self.data, seed=self.seed, limit=TESTED_BY_PRUNELAB, **request)
        minutes = (time.perf_counter() - started) / 60
        name = f"ours-{hashlib.sha256(repr(request).encode()).hexdigest()[:8]}-{self.seed}"
        # Its manifest says what was cut and why, for whoever looks into a row.
        result.save(self.folder / name, force=True)
        return self.exported(name, "prunelab", then(result.artifact) if then else result.artifact, minutes=minutes)

    def rival(self, name: str, make: Callable[[Path], Entry]) -> Scored:
        """The kept rival of this name. If there is none, `make` writes the file that it is given, and scores it."""
        file, figures = self.folder / f"{name}.onnx", self.folder / f"{name}.json"
        if not figures.exists():
            started = time.perf_counter()
            entry = make(file).model_copy(update={"minutes": (time.perf_counter() - started) / 60})
            write_text(figures, entry.model_dump_json())
        return Scored(file, Entry.model_validate_json(figures.read_text()))


def speedups(original: Scored, *others: Scored) -> tuple[list[Entry], bool]:
    """Time the files in turns. Return the others' entries with their speed-ups, and whether the machine was busy."""
    timings = time_files([each.file for each in (original, *others)], SECONDS_TIMED)
    entries = [
        each.entry.model_copy(update={"speedup": timings[0].median / timing.median})
        for each, timing in zip(others, timings[1:], strict=True)
    ]
    return entries, any(timing.busy for timing in timings)


def contest(original: Scored, ours: Scored, *rivals: Scored, sized: bool = False) -> Contest:
    if sized:
        original, ours, *rivals = (each.with_size() for each in (original, ours, *rivals))
    (timed, *others), busy = speedups(original, ours, *rivals)
    return Contest(original=original.entry, ours=timed, rivals=others, busy=busy)
