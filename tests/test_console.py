from itertools import count
from types import SimpleNamespace

from prunelab.support.console import progress, quietly


def test_without_a_terminal_a_long_phase_prints_the_time_left_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr("prunelab.support.console.time", SimpleNamespace(monotonic=count(step=10).__next__))
    with quietly():
        list(progress(range(6), "Repairing", 6))
    assert list(progress(range(6), "Repairing", 6)) == list(range(6))
    lines = ["Repairing: 2 of 6, about 0:00:40 left", "Repairing: 4 of 6, about 0:00:20 left"]
    assert capsys.readouterr().err.splitlines() == lines
