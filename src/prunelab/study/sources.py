"""Finding a study's models, data and benchmarks, checking that they fit, and fingerprinting them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from prunelab.api.checks import require_class_labels
from prunelab.api.language.job import require_method
from prunelab.api.options import Options
from prunelab.api.reading import generates
from prunelab.api.robustness import Benchmarks
from prunelab.api.seeding import seeded
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.artifact.folder import MANIFEST, WEIGHTS
from prunelab.data import Data, TableOptions, as_data
from prunelab.data.published import DOWNLOADS
from prunelab.data.tables.options import Rules
from prunelab.evaluation.robustness.options import parse_requests
from prunelab.libraries.library import Library
from prunelab.libraries.registry import LIBRARIES, find_library, library_named
from prunelab.methods import find_method
from prunelab.structure.modules.tensors import protected_modules
from prunelab.study.arms import At
from prunelab.study.cell import DataSource, ModelSource, TargetSource
from prunelab.study.study_file import DataEntry, ModelEntry, Place, Spec, StudyFile
from prunelab.support.console import quietly
from prunelab.support.errors import PrunelabError, listing, unknown
from prunelab.targets.registry import find_target
from prunelab.tasks.registry import find_task
from prunelab.training import TrainingOptions

NAMED_DATA = ("digits", *DOWNLOADS)


@dataclass(frozen=True)
class Setting:
    """One model with one data set. `models` has the entry's own first, then any that a search may put in its place."""

    entry: ModelEntry
    data_label: str
    models: dict[str, ModelSource]
    data: DataSource
    # Without the robustness benchmarks, which are test data.
    search_data: DataSource
    # What the data's digest is made of, apart from its benchmarks.
    content: tuple[object, ...] = ()
    learns_from_labels: bool = True
    target: TargetSource | None = None

    def with_benchmarks(self, robustness: Sequence[str]) -> "Setting":
        benchmarks = sorted((each.name, each.source and _digest(each.source)) for each in parse_requests(robustness))
        update = {"digest": _hash([*self.content, benchmarks]), "robustness": tuple(robustness)}
        return replace(self, data=self.data.model_copy(update=update))

    def label(self, model: str | None = None) -> str:
        return f"{self.entry.label or _short(model or self.entry.name)} on {self.data_label}"


def _short(name: str) -> str:
    return Path(name).name or name


class Sources:
    """The finder of a study's inputs. `data` is a folder with its files, or what replaces its only data set."""

    def __init__(self, spec: Spec, at: At, file: StudyFile, data: str | None, trust_code: bool, rules: Rules) -> None:
        self._rules = rules
        self._spec, self._at, self._trust_code, self._objects = spec, at, trust_code, file.objects
        self._roots = [file.folder or Path()]
        root = os.environ.get("PRUNELAB_DATA")
        if root:
            self._roots.append(Path(root))
        self._replacement: str | None = None
        if data is not None:
            given = Path(data).expanduser()
            if any((given / entry.name).exists() for entry in spec.data if not Path(entry.name).is_absolute()):
                self._roots.insert(0, given)
            elif len(spec.data) > 1:
                names = listing(entry.name for entry in spec.data)
                raise PrunelabError(f"The study has several data sets, so `--data` must be a folder with {names}.")
            elif not given.exists() and data not in NAMED_DATA:
                raise PrunelabError(f"There is no data at {given}.")
            else:
                self._replacement = str(given.absolute()) if given.exists() else data
                self._roots.append(given.absolute().parent)

    def settings(self) -> list[Setting]:
        spec = self._spec
        labels = [self._label(entry) for entry in spec.data]
        searched = spec.search.grid.get("model", []) if spec.search else []
        found, target = list[Setting](), self._target()
        for number, model in enumerate(spec.models):
            with self._at("models", number):
                sources = {name: self._model(model, name) for name in [model.name, *searched]}
                unknown_labels = set(model.data) - {entry.label or _short(entry.name) for entry in spec.data}
                if unknown_labels:
                    raise unknown("data set", min(unknown_labels), labels)
            for place, (entry, label) in enumerate(zip(spec.data, labels, strict=True)):
                if not model.data or (entry.label or _short(entry.name)) in model.data:
                    data = self._data(entry, place)
                    setting = Setting(model, label, sources, data, data, target=target)
                    with self._at("models", number):
                        if any(other.label() == setting.label() for other in found):
                            raise PrunelabError(f"Two rows would be called {setting.label()}. Give each a label.")
                    found.append(self._checked(setting, number, place))
        return found

    def _label(self, entry: DataEntry) -> str:
        replaced = self._replacement and _short(self._replacement) != _short(entry.name)
        return _short(self._replacement or "") if replaced else entry.label or _short(entry.name)

    def _find(self, name: str, what: str, may_be: tuple[str, ...] = ()) -> str:
        places = [root / Path(name).expanduser() for root in self._roots]
        found = next((place for place in places if place.exists()), None)
        if found:
            return str(found.absolute())
        if name in may_be:
            return name
        raise PrunelabError(
            f"Cannot find {what} {name}; looked for {listing(dict.fromkeys(places))}. "
            "Correct the path, or name the folder that holds it with `--data` or PRUNELAB_DATA."
        )

    def _target(self) -> TargetSource | None:
        name = self._spec.target
        if name is None:
            return None
        with self._at("target"):
            if name.lower().endswith(".json"):
                file = self._find(name, "the timings")
                find_target(file)
                return TargetSource(name=file, digest=_digest(file))
            name = find_target(name).name
            return TargetSource(name=name, digest=name)

    def _located(self, name: str, library: Library) -> str:
        """Return a model's name, with the full path of the file or folder in it."""
        if library.runs_code and not self._trust_code:
            raise PrunelabError(f"{name} would run code from that file. If you trust it, add `--trust-code`.")
        parts = library.around_path(name)
        if parts is None:
            return name
        before, path, after = parts
        if library.runs_code:
            return before + self._find(path, "the code") + after
        # What is not a folder may be a name on a hub.
        return before + self._find(path, "the model", may_be=(path,)) + after

    def _model(self, entry: ModelEntry, name: str) -> ModelSource:
        named = find_task(entry.task or self._spec.task)
        task = named and named.name
        given = self._objects.models.get(name)
        if given:
            given.base()
            return ModelSource(name=name, given=given, task=task, digest=_hash([entry.label, given.digest()]))
        is_folder = Path(name).parent.name or any((root / name).is_dir() for root in self._roots)
        if is_folder and library_named(name) is None:
            name = self._find(name, "the artifact")
        else:
            name = self._located(name, find_library(name))
        weights = entry.weights and self._find(entry.weights, "the weights")
        base = entry.base and self._located(entry.base, LIBRARIES["factory"])
        parts = [_model_digest(name), weights and _digest(Path(weights)), base and _model_digest(base)]
        options = entry.model_dump(include={"mean", "std", "input_shape", "normalise", "pretrained"}, mode="json")
        return ModelSource(name=name, weights=weights, base=base, options=options, task=task, digest=_hash(parts))

    def _data(self, entry: DataEntry, place: int) -> DataSource:
        with self._at("data", place):
            objects = self._objects.data
            names = (*NAMED_DATA, *objects)
            path = self._replacement or self._find(entry.name, "the data", names)
            val, test = (part and self._find(part, "the data", names) for part in (entry.val, entry.test))
            # A table that was loaded by later rules than the study's is read again.
            readings = {"": TableOptions(rules=1)} if self._rules == 1 else None
            given = {name: as_data(objects[name], readings=readings) for name in (path, val, test) if name in objects}
        benchmarks = []
        for owner, texts in (((), self._spec.robustness), (("data", place), entry.robustness)):
            for number, text in enumerate(texts):
                with self._at(*owner, "robustness", number):
                    (request,) = parse_requests(text)
                    source = request.source and self._find(request.source, "the benchmark", NAMED_DATA)
                    benchmarks.append(f"{request.kind}={source}" if source else request.kind)
        # By the first rules every column is used, whether it is asked for or not.
        no_effect = {"seed", "use"} if self._rules == 1 else {"seed"}
        options = entry.options.model_dump(mode="json", exclude_unset=True, exclude=no_effect)
        return DataSource(
            path=path, val=val, test=test, options=options, robustness=tuple(benchmarks), rules=self._rules, given=given
        )

    def _checked(self, setting: Setting, number: int, place: int) -> Setting:
        """Open the models and the data once, so that a mistake shows before any cell runs, and add the digests."""
        spec, source, seed = self._spec, setting.data, self._spec.seeds[0]
        for model in setting.models.values():
            with self._at("data", place), quietly():
                data = source.read(model, seed)
            with self._at("models", number), seeded(seed, quiet=True):
                opened = model.open(data, seed, new_head=any(spec.baseline.length().values()))
                if generates(opened):
                    trains = False
                    _require_only_pruning(spec, source)
                    continue
                subject = Subject.of(opened, data, None, torch.device("cpu"), seed, task=model.named_task)
                # Whether `train` takes this model with this data.
                trains = subject.class_count is not None and subject.task.name == "classify" and subject.data.labelled
                if not trains:
                    _require_no_labels_needed(spec, subject)
                protected_modules(subject.model, spec.protect)
                if spec.baseline.from_scratch and opened.trained:
                    raise PrunelabError("The model is trained, and baseline.from_scratch is set. Leave out one.")
                if not opened.trained and model.code is None and 0 in spec.baseline.length().values():
                    raise PrunelabError("The model has no weights, and the baseline no training. Give it either.")
            trainings: list[tuple[Place, TrainingOptions]] = [(("training",), spec.training)]
            trainings += [(("baseline", "training"), spec.baseline.training)]
            trainings += [(("methods", n, "training"), entry.training) for n, entry in enumerate(spec.methods)]
            for where, training in trainings:
                with self._at(*where):
                    session = Session(Options(training=training.model_dump()), subject.device)
                    session.trainer(subject, subject.feed(subject.data.main), from_scratch=False)
            with self._at(*(("data", place) if spec.data[place].robustness else ()), "robustness"), quietly():
                options = spec.robustness_options.model_dump()
                Benchmarks(source.robustness, options, subject, subject.data.test or subject.data.main, None, seed)
        content = tuple(_data_fingerprints(source, setting.models[setting.entry.name]))
        setting = replace(setting, content=content, learns_from_labels=trains)
        return replace(setting.with_benchmarks(source.robustness), search_data=setting.with_benchmarks(()).data)


def _require_no_labels_needed(spec: Spec, subject: Subject) -> None:
    """Refuse a study that needs labels, for a model of another task or a classifier without labelled data."""
    untrained = not (subject.trained or subject.manifest.base.custom)
    trains_baseline = untrained or spec.baseline.from_scratch or any(spec.baseline.length().values())
    needs = ["the baseline's training"] * trains_baseline + ["the search"] * bool(spec.search)
    needs += [entry.name for entry in spec.methods if not find_method(entry.name).any_task]
    if needs:
        if subject.class_count:
            require_class_labels(subject.data, f"They are needed for {listing(needs)}.")
        name = subject.task.name
        raise PrunelabError(f"The model's task is {name}, and {listing(needs)} can only take a classifier.")


def _require_only_pruning(spec: Spec, source: DataSource) -> None:
    """Refuse what a study cannot do with a model that generates."""
    if spec.baseline.from_scratch or any(spec.baseline.length().values()) or spec.search or source.robustness:
        raise PrunelabError("A model that generates is pruned as it is. Leave out baseline, search and robustness.")
    for entry in spec.methods:
        require_method(find_method(entry.name).name)


def _data_fingerprints(source: DataSource, model: ModelSource) -> list[object]:
    data: Data = source.read(model, 0)

    def digest(name: str) -> str:
        if name not in source.given:
            return _digest(name)
        reading = source.given[name].reading
        if reading is None:
            return ascii(None)
        # The repr of the options does not show what is left out.
        return ascii((_digest(reading.path), reading.options, *sorted(reading.options.left_out)))

    # A table's fingerprint may be of a sample of its rows, and a folder's is of its images' names.
    held = [(role, digest(path)) for role, path in (("val", source.val), ("test", source.test)) if path]
    with seeded(0):
        parts = [part.fingerprint() + part.sample_digest() for part in data.parts()]
    return [[digest(source.path), *held], parts, data.classes]


def _model_digest(name: str) -> str:
    library = library_named(name)
    if library is None:
        return _hash([_digest(Path(name, file)) for file in (MANIFEST, WEIGHTS)])
    parts = library.around_path(name)
    if parts is None:
        return name
    _, path, after = parts
    if Path(path).is_file():
        return _digest(Path(path)) + after.removeprefix(":")
    files = sorted(Path(path).glob("*"))
    return _hash([(file.name, _digest(file)) for file in files]) if files else name


def _digest(source: str | Path) -> str:
    """Hash a file's content, or the names and sizes of a folder's files. A data set's name stands for itself."""
    path = Path(source)
    if not path.exists():
        return str(source)
    if path.is_file():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    files = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    return _hash([(file.relative_to(path).as_posix(), file.stat().st_size) for file in files])


def _hash(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
