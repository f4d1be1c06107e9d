"""The blocks, channels and inputs that were removed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import METHOD_AND_BUDGET, Section
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import SettingResults


def removed_parts(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    if items := [*_blocks(setting, charts), *_channels(setting, charts), *_inputs(setting)]:
        yield Section("What went", items)


def _blocks(setting: SettingResults, charts: Charts) -> Iterator[Table | Figure]:
    shares: dict[str, dict[str, float]] = {}
    rows: list[list[Value]] = []
    for row in setting.pruned:
        removed = {seed: [each["removed"] for each in run.details.get("rounds", ())] for seed, run in row.runs.items()}
        removed = {seed: names + row.runs[seed].details.get("removed_layers", []) for seed, names in removed.items()}
        if counts := Counter(name for names in removed.values() for name in names):
            shares[row.name] = {name: 100 * count / len(removed) for name, count in counts.items()}
            rows += [[row.cell.label, row.cell.budget, seed, ", ".join(names)] for seed, names in removed.items()]
    if shares:
        blocks = sorted({name for found in shares.values() for name in found}, key=_by_number)
        cells = {name: dict.fromkeys(blocks, 0.0) | found for name, found in shares.items()}
        yield charts.heat("blocks", "The blocks and layers that any method removed.", cells, blocks, "Seeds (%)")
        columns = [*METHOD_AND_BUDGET, Column("Seed", "d"), Column("Blocks")]
        yield Table.of("blocks", "The removed blocks, in order", columns, rows, folded=True)


def _channels(setting: SettingResults, charts: Charts) -> Iterator[Table | Figure]:
    shares: dict[str, dict[str, float]] = {}
    rows: list[list[Value]] = []
    for row in setting.pruned:
        # Two groups can start at one layer.
        kept: dict[tuple[str, int], list[int]] = defaultdict(list)
        for run in row.runs.values():
            units: Counter[str] = Counter()
            left: Counter[str] = Counter()
            for group in run.details.get("groups", ()):
                units[group["name"]] += group["units"]
                left[group["name"]] += group["kept"]
            for name in units:
                kept[name, units[name]].append(left[name])
        if kept:
            shares[row.name] = {name: 100 - 100 * fmean(counts) / size for (name, size), counts in kept.items()}
            rows += [[row.cell.label, row.cell.budget, *group, fmean(counts)] for group, counts in kept.items()]
    if shares:
        groups = list(dict.fromkeys(name for found in sorted(shares.values(), key=len, reverse=True) for name in found))
        caption = "The share of each channel group that went, by the layer that makes it."
        yield charts.heat("channels", caption, shares, groups, "Removed (%)")
        columns = [*METHOD_AND_BUDGET, Column("Group"), Column("Units", ",d"), Column("Kept", ",.1f")]
        yield Table.of("channels", "The units that each group kept", columns, rows, folded=True)


def _inputs(setting: SettingResults) -> Iterator[Table]:
    rows: list[list[Value]] = [
        [row.cell.label, row.cell.budget, seed, len(read), "yes" * run.details.get("fresh", False), ", ".join(read)]
        for row in setting.pruned
        for seed, run in row.runs.items()
        if (read := run.details.get("inputs_read"))
    ]
    if rows:
        columns = [*METHOD_AND_BUDGET, Column("Seed", "d"), Column("Count", ",d"), Column("Fresh network")]
        yield Table.of("inputs", "The inputs that are still read", [*columns, Column("Inputs")], rows, len(rows) > 1)


def _by_number(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts layer2 before layer10."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]{0,9})([^0-9]*)", name)]
