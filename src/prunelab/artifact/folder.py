"""Writing an artifact's folder, so that it is there whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from prunelab.errors import PrunelabError, explained
from prunelab.files import require_writable

MANIFEST = "prunelab.json"
WEIGHTS = "model.safetensors"


def is_artifact(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def check_destination(path: Path, force: bool) -> None:
    """Refuse now what would fail after the work is done."""
    if path.exists() and not path.is_dir():
        raise PrunelabError(f"{path} is a file, and an artifact is a folder. Choose another --out.")
    if path.exists() and not force and any(path.iterdir()):
        raise PrunelabError(f"{path} already exists. Choose another --out, or add --force to replace it.")
    require_writable(path)


def write_folder(path: Path, write: Callable[[Path], None], force: bool) -> None:
    """`write` fills a scratch folder, which then takes the place of `path`. Other files in `path` stay."""
    check_destination(path, force)
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with explained(f"Cannot write {path}"):
            scratch.mkdir(parents=True)
            write(scratch)
            for file in scratch.iterdir():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            _move_into_place(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move_into_place(scratch: Path, path: Path) -> None:
    if not path.exists():
        scratch.rename(path)
    elif not is_artifact(path):
        # The manifest is what makes a folder an artifact, so it comes last.
        for name in (WEIGHTS, MANIFEST):
            (scratch / name).replace(path / name)
    else:
        old = path.rename(scratch.with_name(f"{scratch.name}.old"))
        try:
            scratch.rename(path)
        except OSError:
            old.rename(path)
            raise
        for entry in old.iterdir():
            if entry.name not in (WEIGHTS, MANIFEST):
                entry.rename(path / entry.name)
        shutil.rmtree(old)
