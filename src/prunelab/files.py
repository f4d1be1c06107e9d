"""prunelab's own files: written whole or not at all, and read only in a known version."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prunelab.errors import PrunelabError, explained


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


def read_versioned(path: Path, newest: int, what: str, remedy: str) -> dict[str, Any]:
    """A JSON object whose `format_version` this release knows."""
    with explained(f"Cannot read {path}", remedy):
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content["format_version"])
    if not 1 <= version <= newest:
        raise PrunelabError(
            f"{path} has format version {version}, and this prunelab reads up to {newest}. "
            f"Upgrade prunelab to open a newer {what}."
        )
    return content
