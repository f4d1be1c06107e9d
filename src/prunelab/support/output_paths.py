"""The one rule for where a command may write.

An output is never an input, nor inside or above one, nor the working folder. What is there already is replaced only
with `--force`, and only once the new content is whole.
"""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunelab.support.errors import PrunelabError, explained
from prunelab.support.files import replacing, require_writable

MANIFEST, WEIGHTS = "prunelab.json", "model.safetensors"
REPORT = "report.html"
# Lists a report's tables and figures, so that only prunelab's own are ever replaced or removed.
REPORT_LISTING = ".report-files"
OTHER_PATH = "Choose another `--out|path`."
AND = " + "


def one_name(paths: Iterable[object]) -> str:
    """Join the paths of one data set's files into a single name, which can be passed wherever a path is taken."""
    names = list(dict.fromkeys(map(str, paths)))
    if len(names) == 1:
        return names[0]
    # With a slash in each, no part of the whole is longer than a file's name may be.
    return AND.join(str(Path(name).expanduser().absolute()) for name in names)


def named_in(path: Path) -> list[Path]:
    """Split a name from `one_name` into its paths."""
    return [Path(name).expanduser() for name in str(path).split(AND)]


def require_apart(out: Path, inputs: Iterable[object] = ()) -> None:
    """Refuse an output that overlaps the working folder or an input: a path, `file.py:factory` or `kind=PATH`."""
    with explained(f"Cannot write {out}", OTHER_PATH):
        if _within(Path.cwd(), out):
            raise PrunelabError(f"{out} is the working folder, or holds it. Name a new folder or file in it.")
        for source in _paths(inputs):
            if _within(out, source) or _within(source, out):
                relation = "is inside" if not _within(source, out) else "is" if _within(out, source) else "holds"
                raise PrunelabError(f"{out} {relation} the input {source}, which is never written to. {OTHER_PATH}")


def require_free_file(out: Path, force: bool) -> None:
    """Check early that `writing` may replace `out`, and can. A pipe or a device has nothing to lose."""
    if out.is_dir():
        raise PrunelabError(f"{out} is a folder. {OTHER_PATH}")
    place = out.resolve()
    if place.name in (MANIFEST, WEIGHTS) and place.with_name(MANIFEST).is_file():
        raise PrunelabError(f"{out} is part of the artifact {place.parent}. {OTHER_PATH}")
    if out.is_file() and not force:
        raise already_there(out)
    if not _is_stream(out):
        require_writable(out)


def already_there(out: Path) -> PrunelabError:
    return PrunelabError(f"{out} already exists. Choose another `--out|path`, or add `--force` to replace it.")


@contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yield the path to write for a user's output. A link stays a link, and a pipe or a device is written directly."""
    if _is_stream(out):
        with explained(f"Cannot write {out}"):
            yield out
    else:
        with replacing(out.resolve()) as scratch:
            yield scratch


def report_files(folder: Path) -> set[Path]:
    """Return the files of the report that prunelab wrote in this folder, if there is one."""
    listing = folder / REPORT_LISTING
    if not listing.is_file():
        return set()
    with explained(f"Cannot read {listing}", "Delete it."):
        names = set(listing.read_text(encoding="utf-8").split())
    subfolders = [name for name in ("figures", "tables") if not (folder / name).is_symlink()]
    files = (file for name in subfolders for file in folder.glob(f"{name}/*"))
    return {listing, folder / REPORT, *(file for file in files if file.relative_to(folder).as_posix() in names)}


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _within(inner: Path, outer: Path) -> bool:
    """Return whether `inner` is `outer` or below it, by identity: links, case and mounts give a file many names."""
    inner = inner.resolve()
    for each in (inner, *inner.parents):
        with suppress(FileNotFoundError, NotADirectoryError):
            if each.samefile(outer):
                return True
    return False


def _paths(inputs: Iterable[object]) -> Iterator[Path]:
    """Yield the existing paths that the inputs refer to. Names of models or data sets, and objects, are skipped."""
    for each in inputs:
        text = str(each) if isinstance(each, str | Path) else ""
        file = text.rpartition(":")[0]
        spellings = text, file if file.endswith(".py") else "", text.partition("=")[2]
        paths = (Path(spelling).expanduser() for spelling in spellings if spelling)
        # Unlike Path.exists, os.path.exists does not raise for a name that is too long.
        found = next(filter(os.path.exists, paths), None)
        if found:
            yield found
        elif text:
            for name in map(str, named_in(Path(text))):
                yield from map(Path, [name] if os.path.exists(name) else glob.glob(name, recursive=True))  # noqa: PTH110, PTH207
