import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import prunelab
from prunelab.data.tables import sources
from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.columns import ColumnStore
from tests.packets import ethernet, packet_lines, udp, write_capture, write_lines


@dataclass
class Pairs:
    """A file with two bytes for each row: a level, and the letter of its class."""

    path: Path

    def chunks(self):
        levels, letters = np.frombuffer(self.path.read_bytes(), np.uint8).reshape(-1, 2).T
        labels, codes = np.unique(letters, return_inverse=True)
        store = ColumnStore(str(self.path), {"level": levels.astype(np.float32)})
        yield Chunk(store, self.path, np.arange(len(levels)) + 1, list(map(chr, labels)), codes)

    def label_counts(self):
        return Counter(self.path.read_bytes()[1::2].decode())


def test_a_new_file_format_takes_one_registration(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SOURCES", sources.registered(object))
    sources.register_source(
        sources.FileFormat(
            files=lambda path: [path] if path.suffix == ".pairs" else [],
            completed=lambda options, screens: options,
            open=lambda path, options, labelled: Pairs(path),
            magic=(),
            piped=None,
        )
    )
    path = tmp_path / "levels.pairs"
    path.write_bytes(b"\x01a\x09b\x02a")
    data = prunelab.load_data(path)
    assert (data.kind, data.classes) == ("table", ("a", "b"))
    assert data.main.labels.tolist() == [0, 1, 0]
    assert data.main.store.columns["level"].tolist() == [1, 9, 2]


@pytest.mark.slow
def test_packets_are_read_as_such_when_only_the_data_package_is_imported(tmp_path):
    table = write_lines(tmp_path / "t.csv", packet_lines({"Benign": 3, "Scan": 3}))
    (tmp_path / "captures" / "Scan").mkdir(parents=True)
    write_capture(tmp_path / "captures" / "Scan" / "a.pcap", [ethernet(udp(b"abc"))])
    program = "import sys; from prunelab.data import load_data; print(*(load_data(p).kind for p in sys.argv[1:]))"
    command = [sys.executable, "-c", program, table, tmp_path / "captures"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["packets"] * 2
