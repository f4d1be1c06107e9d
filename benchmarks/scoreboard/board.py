"""What a row is, what it records, and the tables that are made of those records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from string import ascii_uppercase

from pydantic import BaseModel

from benchmarks.harness import table_of

NOT_MEASURED = "Not measured"
# A row has got worse if it loses more points than this, or more than this share of its speed-up.
POINTS_OF_NOISE, SHARE_OF_NOISE = 0.5, 0.1


class Entry(BaseModel, frozen=True):
    """One exported file. More `score` is better, and `choice` says what was chosen for it on validation data."""

    label: str
    score: float
    minutes: float = 0.0
    speedup: float | None = None
    choice: str = ""
    megabytes: float | None = None
    # Further figures, each with its name or unit.
    others: dict[str, float] = {}


class Contest(BaseModel, frozen=True):
    """prunelab's file and its rivals', timed in turns. A row that only trains has no original."""

    original: Entry | None = None
    ours: Entry
    rivals: list[Entry]
    busy: bool = False

    @property
    def drop(self) -> float:
        # A difference of shares of the same samples must not miss a limit by its rounding.
        return round(self.original.score - self.ours.score, 6)


class Record(BaseModel, frozen=True):
    """One seed of one row. `code` is a digest of the package's source, which a commit of docs leaves as it is."""

    contest: Contest
    minutes: float
    commit: str
    code: str
    machine: str
    finished: float

    def is_comparable(self, other: "Record") -> bool:
        return (self.machine, self.code) == (other.machine, other.code)


class Board(BaseModel):
    """The records by row and seed. All of one row's are from the same machine and code, since a cell is their mean."""

    rows: dict[str, dict[int, Record]] = {}

    def add(self, row: str, seed: int, record: Record) -> None:
        kept = {number: each for number, each in self.rows.get(row, {}).items() if each.is_comparable(record)}
        self.rows[row] = dict(sorted((kept | {seed: record}).items()))

    @property
    def records(self) -> list[Record]:
        return [record for seeds in self.rows.values() for record in seeds.values()]


@dataclass(frozen=True)
class Row:
    """`run` takes a `Bench` and gives a `Contest`, which `meets` judges. By default it has `seeds` seeds."""

    title: str
    run: Callable[..., Contest]
    target: str
    meets: Callable[[Contest], bool]
    seeds: int = 1


def summary(rows: Mapping[str, Row], board: Board) -> str:
    """Return the README's table: each row's means over its seeds, beside its target."""
    newest = max(board.records, key=lambda record: record.finished, default=None)
    machines = list(dict.fromkeys(record.machine for name in rows for record in board.rows.get(name, {}).values()))
    marks = dict(zip(machines, ascii_uppercase, strict=False)) if len(machines) > 1 else {}
    lines, has_older = [], False
    for name, row in rows.items():
        records = list(board.rows.get(name, {}).values())
        if not records:
            lines.append([row.title, "", NOT_MEASURED, "", row.target, ""])
            continue
        is_older = records[0].code != newest.code
        has_older |= is_older
        contests = [record.contest for record in records]
        original = _mean([each.original for each in contests]) if contests[0].original else ""
        ours = _mean([each.ours for each in contests]) + " †" * is_older
        rivals = _by_label([rival for each in contests for rival in each.rivals])
        theirs = "<br>".join(f"{label}: {_mean(entries)}" for label, entries in rivals.items())
        met = f"{sum(map(row.meets, contests))} of {len(contests)}"
        title = row.title + (f" ({marks[records[0].machine]})" if marks else "")
        lines.append([title, original, ours, theirs, row.target, met])
    parts = [table_of(["Work", "Original", "prunelab", "Rivals", "Target", "Seeds that meet it"], lines)]
    if newest:
        places = "; ".join(f"({mark}) {machine}" for machine, mark in marks.items()) or machines[0]
        parts.append(f"Measured on {places}." + " † is from earlier code than the rest." * has_older)
    return "\n\n".join(parts)


def details(rows: Mapping[str, Row], board: Board) -> str:
    """Return the table of each seed, and the rivals' choices."""
    lines, choices = [], []
    for name in rows:
        seeds = board.rows.get(name, {})
        if not seeds:
            lines.append([f"`{name}`", "", NOT_MEASURED, "", "", ""])
        for seed, record in seeds.items():
            contest = record.contest
            figures = _mean([contest.ours]) + ", on a busy machine" * contest.busy
            chosen = [f"{each.label}: {each.choice}" for each in contest.rivals if each.choice]
            new = [each for each in chosen if (name, each) not in choices]
            choices += [(name, each) for each in new]
            minutes = f"{contest.ours.minutes:.1f}", f"{record.minutes:.1f}"
            lines.append([f"`{name}`", seed, figures, *minutes, "<br>".join(new)])
    if board.records:
        lines.append(["In all", "", "", "", f"{sum(record.minutes for record in board.records):.0f}", ""])
    return table_of(["Row", "Seed", "prunelab", "Its minutes", "The row's minutes", "The rivals' choices"], lines)


def regressions(board: Board, committed: Board) -> list[str]:
    """Say which rows got worse, on the seeds that both boards have. Speeds count only on the same machine."""
    found = []
    for name, seeds in board.rows.items():
        earlier = committed.rows.get(name, {})
        shared = [seed for seed in seeds if seed in earlier]
        if not shared:
            continue
        before, now = ([records[seed].contest.ours for seed in shared] for records in (earlier, seeds))
        is_worse = _score(now) < _score(before) - POINTS_OF_NOISE
        if seeds[shared[0]].machine == earlier[shared[0]].machine and _speedup(now) and _speedup(before):
            is_worse |= _speedup(now) < (1 - SHARE_OF_NOISE) * _speedup(before)
        if is_worse:
            found.append(f"{name} got worse: from {_mean(before)} to {_mean(now)}.")
    return found


def _by_label(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    return {entry.label: [each for each in entries if each.label == entry.label] for entry in entries}


def _score(entries: Sequence[Entry]) -> float:
    return fmean(each.score for each in entries)


def _speedup(entries: Sequence[Entry]) -> float | None:
    return entries[0].speedup and fmean(each.speedup for each in entries)


def _mean(entries: Sequence[Entry]) -> str:
    speedup = _speedup(entries)
    size = f", {fmean(each.megabytes for each in entries):.1f} MB" if entries[0].megabytes else ""
    others = ", ".join(f"{name} {fmean(each.others[name] for each in entries):.1f}" for name in entries[0].others)
    return (
        f"{_score(entries):.1f}"
        + (f" at {speedup:.2f}x" if speedup else "")
        + size
        + (f" ({others})" if others else "")
    )
