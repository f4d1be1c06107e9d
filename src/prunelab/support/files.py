"""Files: written whole and by one run at a time, read within limits, and kept for a while in scratch folders."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from prunelab.support.errors import PrunelabError, explained

MOST_JSON_BYTES = 2**26


def as_unicode(name: str) -> str:
    r"""Return a file name as valid Unicode. A byte that is not UTF-8 is escaped, as in `caf\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def cache_folder() -> Path:
    return Path(os.environ.get("PRUNELAB_CACHE") or "~/.cache/prunelab").expanduser()


@contextmanager
def replacing(path: Path, locks: bool = True) -> Iterator[Path]:
    """Yield a scratch file that atomically replaces `path`, with its permissions, if the block succeeds.

    Its name is always the same, so the next write removes what a killed one left. A caller that has locked the
    folder needs no `locks`.
    """
    scratch = path.with_name(f".prunelab-new.{path.name}")
    with locked(path.with_name(f".prunelab-lock.{path.name}"), path) if locks else nullcontext():
        try:
            with explained(f"Cannot write {path}"):
                path.parent.mkdir(parents=True, exist_ok=True)
                scratch.unlink(missing_ok=True)
                keeps_mode = path.is_file() and not path.is_symlink()
                if keeps_mode:
                    scratch.touch(0o600)
                yield scratch
                with scratch.open("rb+") as stream:
                    os.fsync(stream.fileno())
                if keeps_mode:
                    shutil.copymode(path, scratch)
                scratch.replace(path)
        finally:
            with suppress(OSError):
                scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def require_writable(path: Path, size: int = 0) -> None:
    """Check that `size` bytes can be written at `path`, so that a run fails before its work and not after."""
    with explained(f"Cannot write {path}", "Choose another `--out|path`."):
        nearest = next(parent for parent in path.resolve().parents if parent.exists())
        free = shutil.disk_usage(nearest).free
        if free <= size:
            needed = f", and {path} may need {size:,}" if size else ""
            raise PrunelabError(
                f"The disk of {nearest} has {free:,} bytes free{needed}. Make room, or choose another `--out|path`."
            )
        tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def locked(file: Path, guarded: Path, wait: bool = False) -> Iterator[None]:
    """Hold a reentrant lock on `file`, which the system frees if the holder dies. Without `wait`, fail if taken."""
    lock = FileLock(file, is_singleton=True)
    with explained(f"Cannot write {guarded}", "Choose another `--out|path`."):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            raise PrunelabError(f"Another run is working in {guarded}. Wait for it to end.") from None
    try:
        yield
    finally:
        # filelock does not count a lock on a file that has been deleted, so this cannot let two in.
        if lock.lock_counter == 1:
            with suppress(OSError):
                file.unlink()
        lock.release()


def require_inside(file: Path, folder: Path) -> None:
    """Refuse a link that leads out of `folder`, and a device or pipe. The folder may come from anyone."""
    if not file.resolve().is_relative_to(folder.resolve()):
        raise PrunelabError(f"{file} is a link that leads out of {folder}. Copy the file itself there, as cp -L does.")
    if file.exists() and not file.is_file():
        raise PrunelabError(f"{file} is not a regular file.")


def read_json(file: Path, folder: Path, remedy: str) -> dict[str, Any]:
    with explained(f"Cannot read {file}", remedy):
        require_inside(file, folder)
        size = file.stat().st_size
        if size > MOST_JSON_BYTES:
            raise PrunelabError(f"{file} has {size:,} bytes, and the limit is {MOST_JSON_BYTES:,}.")
        return {**json.loads(file.read_bytes())}


def read_versioned(path: Path, newest: int, what: str, remedy: str) -> dict[str, Any]:
    """Read a JSON object, and check that this release knows its `format_version`."""
    content = read_json(path, path.parent, remedy)
    with explained(f"Cannot read the format version in {path}", remedy):
        version = int(content["format_version"])
    if not 1 <= version <= newest:
        raise PrunelabError(
            f"{path} has format version {version}, and this prunelab reads up to {newest}. "
            f"Upgrade prunelab to open a newer {what}."
        )
    return content


PREFIX = "prunelab-scratch-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary folder. First remove those beside it whose runs have died, and so hold no lock."""
    with ExitStack() as stack:
        with explained("Cannot make a temporary folder", "Make room, or name another place in TMPDIR."):
            # A folder has its content only once it is locked.
            for content in (parent or Path(tempfile.gettempdir())).glob(f"{PREFIX}*/content"):
                _remove_if_abandoned(content.parent)
            # Once the lock is free, another run may make its file anew. That run then removes what is left.
            temporary = tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(temporary))
            stack.enter_context(FileLock(folder / "lock"))
            (folder / "content").mkdir()
        yield folder / "content"


def _remove_if_abandoned(folder: Path) -> None:
    # A timeout is an OSError, as is another user's folder.
    with suppress(OSError):
        if not folder.is_symlink():
            with FileLock(folder / "lock", blocking=False):
                pass
            shutil.rmtree(folder)


# Any file may unpack to this many bytes, and a larger one to so many times its size.
ALWAYS_ALLOWED, MOST_EXPANSION = 2**30, 100


def require_plausible(path: Path, claimed: int) -> None:
    """Refuse a file that claims to unpack to far more bytes than it has, as a decompression bomb does."""
    size = path.stat().st_size
    if claimed > max(ALWAYS_ALLOWED, MOST_EXPANSION * size):
        raise PrunelabError(
            f"{path} has {size:,} bytes, and claims to hold {claimed:,}. The limit is {MOST_EXPANSION} times a file's "
            f"size, or {ALWAYS_ALLOWED:,} bytes. If the claim is true, save the file without compression."
        )


def require_plausible_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        require_plausible(path, sum(entry.file_size for entry in archive.infolist()))


def as_text(cell: str) -> str:
    """Escape a cell that starts like a formula, which a spreadsheet would otherwise run.

    >>> as_text("=1+1"), as_text("-1.5")
    ("'=1+1", '-1.5')
    """
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-][\d.]+", cell) else cell
