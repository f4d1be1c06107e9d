"""Measured latency beside the FLOPs reduction, and the energy that it stands for."""

from collections.abc import Iterator

from prunelab.evaluation.measurement import energy_estimate
from prunelab.report.figures import Charts
from prunelab.report.section import METHOD_AND_BUDGET, Section, series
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
