"""The limit on what a file may claim to hold, which is checked before anything is allocated for it."""

import zipfile
from pathlib import Path

from prunelab.errors import PrunelabError

# Any file may unpack to this many bytes, and a larger one to so many times its size.
ALWAYS_ALLOWED, MOST_EXPANSION = 2**30, 100


def require_plausible(path: Path, claimed: int) -> None:
    """Refuse a file that claims to unpack to far more bytes than it has, as a decompression bomb does."""
    if claimed > max(ALWAYS_ALLOWED, MOST_EXPANSION * (size := path.stat().st_size)):
        raise PrunelabError(
            f"{path} has {size:,} bytes, and claims to hold {claimed:,}. The limit is {MOST_EXPANSION} times a file's "
            f"size, or {ALWAYS_ALLOWED:,} bytes. If the claim is true, save the file without compression."
        )


def require_plausible_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        require_plausible(path, sum(entry.file_size for entry in archive.infolist()))
