"""Real models at default settings, each beside its best rivals. It writes the README's table.

A row and seed that has been measured on this machine is not run again, so the same command resumes.
"""

import argparse
import hashlib
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import prunelab
from benchmarks.harness import ROOT, data_folder, machine, write_between
from benchmarks.scoreboard.bench import Bench
from benchmarks.scoreboard.board import Board, Record, details, regressions, summary
from benchmarks.scoreboard.rows import ROWS
from prunelab.support.files import write_text
from prunelab.targets.timing import processor

FIGURES = "benchmarks/scoreboard/figures.json"


def arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.scoreboard", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Any of {', '.join(ROWS)}. By default all.")
    parser.add_argument("--seeds", nargs="+", type=int, help="By default each row's own.")
    parser.add_argument("--validation", action="store_true", help="Score held-out training data, and write no page.")
    parser.add_argument("--again", action="store_true", help="Also run what was measured with other code.")
    parser.add_argument("--table", action="store_true", help="Run nothing, and only write the tables.")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/scoreboard", help="Keeps files and figures.")
    asked = parser.parse_args(words)
    unknown = [name for name in asked.rows if name not in ROWS]
    if unknown:
        parser.error(f"There is no row {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    return asked


def schedule(names: Sequence[str], seeds: Sequence[int] | None) -> list[tuple[str, int]]:
    """Seed by seed, so that a run that is cut short has every row once."""
    runs = [(name, seed) for name in names for seed in seeds or range(ROWS[name].seeds)]
    return sorted(runs, key=lambda run: run[1])


def git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def code_digest() -> str:
    files = sorted(Path(prunelab.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def measure(name: str, bench: Bench) -> Record:
    commit, code, started = git("rev-parse", "--short", "HEAD"), code_digest(), time.perf_counter()
    before, contest = machine(), ROWS[name].run(bench)
    minutes = (time.perf_counter() - started) / 60
    if machine() != before:
        raise RuntimeError(f"The row began on {before} and ended on {machine()}, so its contest was not fair.")
    return Record(contest=contest, minutes=minutes, commit=commit, code=code, machine=before, finished=time.time())


def measure_apart(name: str, bench: Bench) -> Record:
    """In a process of its own, so that no row gains from another's traces, or holds its memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, name, bench).result()


def record_file(folder: Path, name: str, seed: int) -> Path:
    return folder / "records" / name / f"{seed}.json"


def with_kept_records(board: Board, folder: Path) -> Board:
    """Add the folder's records to the board, where they are its newest."""
    for name in ROWS:
        for file in record_file(folder, name, 0).parent.glob("[0-9]*.json"):
            record, seed = Record.model_validate_json(file.read_text()), int(file.stem)
            seeds = board.rows.get(name, {})
            others = [each for number, each in seeds.items() if number == seed or not each.is_comparable(record)]
            if all(each.finished < record.finished for each in others):
                board.add(name, seed, record)
    return board


def publish(folder: Path) -> Board:
    """Write the figures and the pages' tables. Rows that were not run keep their figures."""
    board = with_kept_records(Board.model_validate_json((ROOT / FIGURES).read_text()), folder)
    board.rows = {name: board.rows[name] for name in ROWS if name in board.rows}
    write_text(ROOT / FIGURES, board.model_dump_json(indent=1, exclude_defaults=True) + "\n")
    write_between(ROOT / "README.md", "scoreboard", f"\n\n{summary(ROWS, board)}\n\n")
    write_between(ROOT / "docs/measurements.md", "scoreboard", f"\n\n{summary(ROWS, board)}\n\n")
    write_between(ROOT / "docs/measurements.md", "seeds", f"\n\n{details(ROWS, board)}\n\n")
    return board


def report(board: Board, committed: Board | None) -> None:
    print(summary(ROWS, board), details(ROWS, board), sep="\n\n", end="\n\n")
    code = code_digest()
    for name, seeds in board.rows.items():
        for seed, record in seeds.items():
            if record.code != code:
                print(f"{name}, seed {seed}, is from other code, at commit {record.commit}. --again runs it afresh.")
    if committed and committed.records:
        print(*regressions(board, committed) or ["No row is worse than its committed figures."], sep="\n")


def main(words: Sequence[str] | None = None) -> int:
    asked = arguments(words)
    # Another processor, or another number of threads, gets a folder of its own and so starts afresh.
    key = hashlib.sha256(f"{processor()} {machine()}".encode()).hexdigest()[:8]
    folder = asked.folder.resolve() / key / ("validation" if asked.validation else "test")
    failed = []
    for name, seed in [] if asked.table else schedule(asked.rows or list(ROWS), asked.seeds):
        file = record_file(folder, name, seed)
        if file.exists() and not (asked.again and Record.model_validate_json(file.read_text()).code != code_digest()):
            continue
        data_folder()
        print(f"== {name}, seed {seed}, at {time.strftime('%H:%M')}", file=sys.stderr, flush=True)
        try:
            record = measure_apart(name, Bench(folder, seed, asked.validation))
        except Exception:
            # The other rows are still worth their time.
            traceback.print_exc()
            failed.append(f"{name}, seed {seed}, failed.")
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, record.model_dump_json())
        print(summary({name: ROWS[name]}, Board(rows={name: {seed: record}})), flush=True)
        if not asked.validation:
            publish(folder)
    if asked.validation:
        report(with_kept_records(Board(), folder), committed=None)
    else:
        report(publish(folder), Board.model_validate_json(git("show", f"HEAD:{FIGURES}") or "{}"))
    print(*failed, sep="\n")
    return 1 if failed else 0
