"""The live activations of many batches, in a bounded amount of memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from prunelab.errors import explained
from prunelab.structure.program import Values

MOST_BYTES = 2**30


class Activations:
    """Batches stay in memory while they fit. The others wait in files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, MOST_BYTES
        self._batches: dict[object, tuple[Values, int | None]] = {}
        self._files: dict[object, Path] = {}

    def put(self, key: object, values: Values) -> None:
        size = sum(value.nbytes for value in values.values() if isinstance(value, Tensor))
        if size <= self._room:
            self._batches[key], self._room = (values, size), self._room - size
            return
        file = self._files.setdefault(key, self._folder / str(len(self._files)))
        with explained(f"Cannot keep activations in {self._folder}", "Free some disk space, or set TMPDIR."):
            torch.save(list(values.values()), file)
        self._batches[key] = dict.fromkeys(values), None

    def take(self, key: object) -> Values:
        values, size = self._batches.pop(key)
        if size is None:
            return dict(zip(values, torch.load(self._files[key], weights_only=True), strict=True))
        self._room += size
        return values


@contextmanager
def activations() -> Iterator[Activations]:
    # torch.save would spend most of its time on checksums.
    checked = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        with tempfile.TemporaryDirectory(prefix="prunelab-") as folder:
            yield Activations(Path(folder))
    finally:
        torch.serialization.set_crc32_options(checked)
