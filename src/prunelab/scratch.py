"""Temporary folders that do not outlive a killed run for long."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from prunelab.errors import explained

PREFIX = "prunelab-scratch-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary folder. First remove those beside it whose runs have died, and so hold no lock."""
    with ExitStack() as stack:
        with explained("Cannot make a temporary folder", "Make room, or name another place in TMPDIR."):
            # A folder has its content only once it is locked.
            for content in (parent or Path(tempfile.gettempdir())).glob(f"{PREFIX}*/content"):
                _remove_if_abandoned(content.parent)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent)))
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
