"""The scoreboard's records and tables, with made-up rows. benchmarks/test_smoke.py runs the real ones."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import prunelab
from benchmarks import consensus_headline
from benchmarks.scoreboard import bench, rows, running
from benchmarks.scoreboard.board import Board, Contest, Entry, Record, Row, details, regressions, summary

ROOT = Path(__file__).parent.parent
WRITTEN = ("README.md", "docs/measurements.md", running.FIGURES)


def between(page, marker):
    return re.search(f"<!-- {marker} -->(.*)<!-- /{marker} -->", page.read_text(encoding="utf-8"), re.S)[1].strip()


def made_up(score, speedup=2.0):
    ours, rival = Entry(label="prunelab", score=score, speedup=speedup), Entry(label="Rival", score=70, speedup=1.5)
    return Contest(original=Entry(label="The original", score=92), ours=ours, rivals=[rival])


@pytest.fixture(autouse=True)
def without_git(monkeypatch):
    """`make test` may not need git, and the copies of the pages are in no repository."""
    monkeypatch.setattr(running, "git", lambda *words: "")


@pytest.fixture
def scoreboard(tmp_path, monkeypatch):
    """Run a board of two made-up rows in a copy of the pages. Return its exit status, and the runs that it made."""
    for name in WRITTEN:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / running.FIGURES).write_text("{}")
    runs = []

    def row(name, seeds):
        def run(given):
            runs.append((name, given.seed))
            return made_up(80 if given.validation else 90 + given.seed)

        return Row(name.title(), run, "91", lambda found: found.ours.score >= 91, seeds)

    monkeypatch.setenv("PRUNELAB_DATA", str(tmp_path))
    monkeypatch.setattr(running, "ROOT", tmp_path)
    monkeypatch.setattr(running, "ROWS", {"quick": row("quick", 3), "long": row("long", 1)})
    monkeypatch.setattr(running, "measure_apart", running.measure)

    def run(*words):
        runs.clear()
        return running.main(words), list(runs)

    return run


def test_it_goes_seed_by_seed_and_resumes(scoreboard, tmp_path):
    assert scoreboard("quick", "--seeds", "1") == (0, [("quick", 1)])
    assert between(tmp_path / "README.md", "scoreboard").splitlines()[2:4] == [
        "| Quick | 92.0 | 91.0 at 2.00x | Rival: 70.0 at 1.50x | 91 | 1 of 1 |",
        "| Long |  | Not measured |  | 91 |  |",
    ]
    assert scoreboard() == (0, [("quick", 0), ("long", 0), ("quick", 2)])
    assert "| Quick | 92.0 | 91.0 at 2.00x | Rival: 70.0 at 1.50x | 91 | 2 of 3 |" in between(
        tmp_path / "README.md", "scoreboard"
    )
    assert scoreboard() == (0, [])


def test_a_row_that_loses_a_thread_on_its_way_gives_no_figure(monkeypatch, tmp_path):
    threads = [2]
    monkeypatch.setattr(running, "machine", lambda: f"{threads[-1]} threads")
    row = Row("Unfair", lambda _: threads.append(1) or made_up(90), "", bool)
    monkeypatch.setattr(running, "ROWS", {"unfair": row})
    with pytest.raises(RuntimeError, match="began on 2 threads and ended on 1"):
        running.measure("unfair", bench.Bench(tmp_path, 0, False))


def test_other_code_is_marked_and_another_processor_replaces_only_its_own_rows(
    scoreboard, tmp_path, monkeypatch, capsys
):
    scoreboard("--seeds", "0")
    monkeypatch.setattr(running, "code_digest", lambda: "changed")
    assert scoreboard("--seeds", "0") == (0, [])
    assert "long, seed 0, is from other code" in capsys.readouterr().out
    assert scoreboard("long", "--again") == (0, [("long", 0)])
    quick, long = between(tmp_path / "README.md", "scoreboard").splitlines()[2:4]
    assert ("†" in quick, "†" in long) == (True, False)

    monkeypatch.setattr(running, "machine", lambda: "another")
    assert scoreboard("long") == (0, [("long", 0)])
    table = between(tmp_path / "README.md", "scoreboard")
    assert ("| Quick (A) | 92.0 |" in table, "| Long (B) | 92.0 |" in table, "; (B) another." in table) == (True,) * 3
    assert scoreboard("quick", "--seeds", "1") == (0, [("quick", 1)])
    assert "| Quick | 92.0 | 91.0 at 2.00x |" in between(tmp_path / "README.md", "scoreboard")


def test_a_mean_never_mixes_seeds_of_different_code(scoreboard, tmp_path, monkeypatch):
    scoreboard("long", "--seeds", "0", "4")
    assert "| Long | 92.0 | 92.0 at 2.00x |" in between(tmp_path / "README.md", "scoreboard")
    monkeypatch.setattr(running, "code_digest", lambda: "changed")
    assert scoreboard("long", "--again") == (0, [("long", 0)])
    assert "| Long | 92.0 | 90.0 at 2.00x |" in between(tmp_path / "README.md", "scoreboard")


def test_validation_writes_no_page_and_is_not_taken_for_the_test(scoreboard, tmp_path, capsys):
    before = [(tmp_path / name).read_bytes() for name in WRITTEN]
    assert scoreboard("long", "--validation") == (0, [("long", 0)])
    assert "80.0 at 2.00x" in capsys.readouterr().out
    assert [(tmp_path / name).read_bytes() for name in WRITTEN] == before
    assert scoreboard("long") == (0, [("long", 0)])


def test_validation_data_comes_from_the_training_part(tmp_path, monkeypatch):
    digits = prunelab.load_data("digits")
    monkeypatch.setenv("PRUNELAB_DATA", str(tmp_path))
    monkeypatch.setattr(prunelab, "load_data", lambda path: digits)
    data = bench.Bench(tmp_path, validation=True).data("digits")
    assert data.test.store is digits.main.store
    assert sorted([*data.main.rows.tolist(), *data.test.rows.tolist()]) == sorted(digits.main.rows.tolist())


def test_a_row_that_fails_stops_no_other(scoreboard):
    running.ROWS["quick"] = replace(running.ROWS["quick"], run=lambda given: 1 / 0)
    assert scoreboard() == (1, [("long", 0)])


@pytest.mark.parametrize(
    ("score", "speedup", "machine", "is_worse"),
    [(89.6, 1.9, "same", False), (89.4, 2, "other", True), (91, 1.7, "same", True), (91, 1.7, "other", False)],
)
def test_which_rows_got_worse(score, speedup, machine, is_worse):
    def board(machine, *contests):
        records = [
            Record(contest=each, minutes=1, commit="", code="", machine=machine, finished=0) for each in contests
        ]
        return Board(rows={"row": dict(enumerate(records))})

    # The second seed has no committed figure, and so does not count.
    now = board(machine, made_up(score, speedup), made_up(0))
    assert bool(regressions(now, board("same", made_up(90)))) == is_worse


def test_the_pages_show_the_committed_figures():
    board = Board.model_validate_json((ROOT / running.FIGURES).read_text())
    assert between(ROOT / "README.md", "scoreboard") == summary(rows.ROWS, board)
    assert between(ROOT / "docs/measurements.md", "scoreboard") == summary(rows.ROWS, board)
    assert between(ROOT / "docs/measurements.md", "seeds") == details(rows.ROWS, board)


def test_the_headlines_verdict():
    done = {"original": {"accuracy": 93.39}, "random-blocks": {"accuracy": 90.0}}
    assert (
        consensus_headline.claim(done, 25)
        == "−3.39 for `random-blocks` with the repair | Not reached in 25 epochs in all"
    )
    assert "| Reached by `auto` in 9 " in consensus_headline.claim(done | {"auto": {"accuracy": 92.73}}, 9)
