"""What pruning saved: latency and energy, the time that it took, and the blocks, channels and inputs that went."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from prunelab.evaluation.measurement import energy_estimate
from prunelab.report.figures import Charts, Figure
from prunelab.report.section import AXES, METHOD_AND_BUDGET, Section, series
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Row, SettingResults, reduction, speedup, value


def speed(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    timed = [record for row in setting.pruned for record in row.runs.values() if record.baseline_latency_ms]
    if not timed:
        return
    how = timed[0].measurement["latency_settings"]

    def cells(row: Row) -> list[Value]:
        before = setting.mean(row, lambda record, _: record.baseline_latency_ms)
        after = setting.mean(row, value("latency_ms"))
        saved = energy_estimate(before, after, how) if before and after else {}
        return [
            *(row.cell.label, row.cell.budget, setting.mean(row, reduction("flops")), setting.estimate(row, speedup)),
            *(before, after, setting.mean(row, value("latency_p95_ms"))),
            *(saved.get("energy_saved_wh_per_million"), saved.get("co2_saved_g_per_million")),
        ]

    caption = f"The measured speed-up in {how['runtime']}, at batch {how['batch']} with {how['threads']} thread(s)."
    panels = {"": series(setting, setting.pruned, reduction("flops"), speedup)}
    figure = charts.curves("speed", caption, panels, "Reduction in FLOPs (%)", "Speed-up", level=1)
    columns = [*METHOD_AND_BUDGET, Column("Fewer FLOPs (%)", ".1f"), Column("Speed-up", ".2f")]
    columns += [Column(title, ".3g") for title in ("Unpruned (ms)", "Median (ms)", "p95 (ms)")]
    columns += [Column("Estimate: Wh saved", ".3g"), Column("Estimate: g CO₂ saved", ".3g")]
    caption = (
        "Each model took turns with its unpruned one. The savings are estimates for a million inputs, from the "
        f"measured time, an assumed {how['watts']:g} W and {how['grid_intensity']:g} g of CO₂ for a kWh."
    )
    yield Section("Speed", [figure, Table.of("speed", caption, columns, map(cells, setting.pruned))])


def pruning_time(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    if len(setting.pruned) > 1:
        axis = list(setting.axes())[-1]
        caption = "The time to prune and fine-tune, in one worker, while the other workers ran."
        panels = {"": series(setting, setting.pruned, reduction(axis), lambda record, _: record.seconds)}
        figure = charts.curves("time", caption, panels, f"Reduction in {AXES[axis]} (%)", "Seconds", level=0)
        yield Section("Pruning time", [figure])


def removed_parts(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    items = [*_blocks(setting, charts), *_channels(setting, charts), *_inputs(setting)]
    if items:
        yield Section("What went", items)


def _blocks(setting: SettingResults, charts: Charts) -> Iterator[Table | Figure]:
    shares: dict[str, dict[str, float]] = {}
    rows: list[list[Value]] = []
    for row in setting.pruned:
        removed = {seed: [each["removed"] for each in run.details.get("rounds", ())] for seed, run in row.runs.items()}
        removed = {seed: names + row.runs[seed].details.get("removed_layers", []) for seed, names in removed.items()}
        counts = Counter(name for names in removed.values() for name in names)
        if counts:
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
    rows: list[list[Value]] = []
    for row in setting.pruned:
        for seed, run in row.runs.items():
            read = run.details.get("inputs_read")
            if read:
                fresh = "yes" if run.details.get("fresh") else ""
                rows.append([row.cell.label, row.cell.budget, seed, len(read), fresh, ", ".join(read)])
    if rows:
        columns = [*METHOD_AND_BUDGET, Column("Seed", "d"), Column("Count", ",d"), Column("Fresh network")]
        yield Table.of("inputs", "The inputs that are still read", [*columns, Column("Inputs")], rows, len(rows) > 1)


def _by_number(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts layer2 before layer10."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]{0,9})([^0-9]*)", name)]
