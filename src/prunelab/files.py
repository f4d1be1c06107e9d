"""Writing a file so that it is there whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunelab.errors import explained


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file, which takes the place of `path` if all goes well."""
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        with explained(f"Cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as stream:
                os.fsync(stream.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def require_writable(path: Path) -> None:
    """Refuse now what would fail after the work is done."""
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    with explained(f"Cannot write in {nearest}", "Choose another --out."):
        tempfile.TemporaryFile(dir=nearest).close()
