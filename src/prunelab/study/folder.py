"""A study's folder: study.json, a file for each finished cell in cells/, and each cell's artifact in models/."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prunelab.artifact.folder import MANIFEST, WEIGHTS, write_folder
from prunelab.errors import PrunelabError, explained, validated
from prunelab.files import locked, read_json, read_versioned, require_inside, require_writable, write_text
from prunelab.models.huggingface import PREPROCESSOR_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from prunelab.pipeline.resuming import discard_checkpoints
from prunelab.study.results import FORMAT_VERSION, Index, Record, Results

INDEX = "study.json"
LOCK = ".lock"
ARTIFACT_FILES = (WEIGHTS, MANIFEST, TOKENIZER, TOKENIZER_CONFIG, PREPROCESSOR_CONFIG)


def is_study(path: Path) -> bool:
    return (path / INDEX).is_file()


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self, force: bool) -> Iterator[None]:
        if self.path.is_file():
            raise PrunelabError(f"{self.path} is a file, and a study needs a folder. Choose another `--out|path`.")
        if is_study(self.path):
            self.index()
        elif not force and any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise PrunelabError(f"{self.path} holds other files. Choose another `--out`, or add `--force`.")
        with locked(self.path / LOCK, self.path):
            require_writable(self.path / INDEX)
            yield

    def index(self) -> Index:
        path = self.path / INDEX
        content = read_versioned(path, FORMAT_VERSION, "study", "Delete it, and run the study again with `--force`.")
        return validated(Index, content, f"entry in {path}:")

    def write_index(self, index: Index) -> None:
        write_text(self.path / INDEX, index.model_dump_json(indent=1))

    def record(self, key: str) -> Record | None:
        path = self.path / "cells" / f"{key}.json"
        if not path.exists():
            return None
        remedy = "Delete it and run the study again."
        with explained(f"Cannot read {path}", remedy):
            return Record.model_validate(read_json(path, self.path, remedy))

    def write_cell(self, key: str, record: Record, files: Mapping[str, bytes]) -> None:
        """Store a cell's model and then its record, so that a cell which has a record is whole."""

        def write(folder: Path) -> None:
            for name in filter(files.__contains__, ARTIFACT_FILES):
                (folder / name).write_bytes(files[name])

        if files:
            write_folder(self.model(key), write, force=True)
        write_text(self.path / "cells" / f"{key}.json", record.model_dump_json())
        discard_checkpoints(self.checkpoints(key))

    def checkpoints(self, key: str) -> Path:
        """Return the folder for the checkpoints of a cell that has not finished."""
        require_inside(self.path / "checkpoints" / key / MANIFEST, self.path)
        return (self.path / "checkpoints" / key).absolute()

    def stored_tasks(self) -> Iterator[dict[str, Any]]:
        """Yield the settings of every finished cell, also of those that the study's index does not list."""
        for file in sorted(self.path.glob("cells/[0-9a-f]*.json")):
            # A damaged cell is reported if the study needs it.
            with suppress(PrunelabError):
                if record := self.record(file.stem):
                    yield record.task

    def model(self, key: str) -> Path:
        require_inside(self.path / "models" / key / MANIFEST, self.path)
        return self.path / "models" / key

    def has_model(self, key: str) -> bool:
        return all((self.model(key) / name).is_file() for name in (WEIGHTS, MANIFEST))

    def results(self, index: Index | None = None, ran: int = 0) -> Results:
        index = index or self.index()
        return Results(index, {cell.key: record for cell in index.cells if (record := self.record(cell.key))}, ran)


def artifact_files(folder: Path) -> dict[str, bytes]:
    for name in ARTIFACT_FILES:
        require_inside(folder / name, folder)
    return {name: (folder / name).read_bytes() for name in ARTIFACT_FILES if (folder / name).exists()}
