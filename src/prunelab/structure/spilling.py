"""The live activations of many batches, in a bounded amount of memory."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from prunelab.errors import explained
from prunelab.structure.program import Values

MOST_BYTES = 2**30


@dataclass
class _Slot:
    start: int
    capacity: int
    used: int = 0


class Activations:
    """Batches stay in memory while they fit. The others wait in `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._room, self._end = file, MOST_BYTES, 0
        self._batches: dict[object, tuple[Values, int | None]] = {}
        self._slots: dict[object, _Slot] = {}

    def put(self, key: object, values: Values) -> None:
        size = sum(value.nbytes for value in values.values() if isinstance(value, Tensor))
        if size <= self._room:
            self._batches[key], self._room = (values, size), self._room - size
            return
        torch.save(list(values.values()), content := io.BytesIO())
        if key not in self._slots or self._slots[key].capacity < content.tell():
            self._slots[key] = _Slot(self._end, content.tell() * 5 // 4)
            self._end += self._slots[key].capacity
        with explained(f"Cannot keep activations in {tempfile.gettempdir()}", "Free some disk space, or set TMPDIR."):
            self._file.seek(self._slots[key].start)
            self._slots[key].used = self._file.write(content.getbuffer())
            self._file.flush()
        self._batches[key] = dict.fromkeys(values), None

    def take(self, key: object) -> Values:
        values, size = self._batches.pop(key)
        if size is None:
            self._file.seek(self._slots[key].start)
            content = io.BytesIO(self._file.read(self._slots[key].used))
            return dict(zip(values, torch.load(content, weights_only=True), strict=True))
        self._room += size
        return values


@contextmanager
def activations() -> Iterator[Activations]:
    # torch.save would spend most of its time on checksums.
    checked = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        # It has no name, so it goes with the process, however that ends.
        with tempfile.TemporaryFile() as file:
            yield Activations(file)
    finally:
        torch.serialization.set_crc32_options(checked)
