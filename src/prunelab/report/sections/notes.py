"""What a reader needs to judge the study as a whole: its search, its gaps and its warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prunelab.report.section import METRICS, Section
from prunelab.report.tables import Column, Table, Value
from prunelab.study import Results
from prunelab.study.rows import Estimate

GAPS = {"failed": "failed", "collapsed": "collapsed", "out_of_reach": "out of reach", "missing": "not run yet"}


def cautions(results: Results) -> list[str]:
    found = []
    if results.index.compute == "published":
        found.append(
            "The comparison is unequal: each method trained for its paper's own epochs in each of its phases. "
            "See the steps beside each result."
        )
    counts = Counter(record.status for _, record in results)
    if gaps := [f"{counts[status]:,} {words}" for status, words in GAPS.items() if status in counts]:  # type: ignore[index]
        found.append(f"Of {len(results.index.cells):,} cells: {', '.join(gaps)}. Collapsed runs count in the means.")
    return found


def search(results: Results) -> Iterator[Section]:
    index = results.index
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    for cell, record in results:
        if cell.kind == "search" and record.measured:
            scores[cell.setting, cell.label].append(100 * record.measurement[index.metric])
    rows: list[list[Value]] = [
        [setting, choice, Estimate.of(found, index.interval), "chosen" * (index.winners.get(setting) == choice)]
        for (setting, choice), found in scores.items()
    ]
    if rows:
        columns = [Column("Model and data"), Column("Choice"), Column(f"Validation {METRICS[index.metric]} (%)", ".2f")]
        caption = "Decided on validation data. All later cells use the choice."
        yield Section("Search", [Table.of("search", caption, [*columns, Column("Outcome")], rows)])


def problems(results: Results) -> Iterator[Section]:
    seeds: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for cell, record in results:
        if record.status != "done":
            seeds[cell.setting, cell.label, cell.budget, GAPS[record.status], record.message].append(str(cell.seed))
    columns = [Column(title) for title in ("Model and data", "Method", "Budget", "Status", "Cause", "Seeds")]
    rows = [[*key, ", ".join(found)] for key, found in seeds.items()]
    tables = [Table.of("problems", "The cells without a sound result.", columns, rows)]
    warned = Counter(message for _, record in results for message in record.warnings)
    tables.append(Table.of("warnings", "Warnings", [Column("Warning"), Column("Cells", "d")], warned.items(), True))
    if rows or warned:
        yield Section("Problems and warnings", [table for table in tables if table.rows])
