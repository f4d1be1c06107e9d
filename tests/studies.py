"""Study results that are made up, for the tests of what reads them."""

from prunelab.study.results import Cell, Index, Record, Results


def random_inputs(curves, sparse=(), setting="net on data", **index):
    """`curves` is {label: {share of the size kept: [the change in accuracy, in points, for each seed]}}."""
    cells, records = [], {}

    def add(kind, label, budget, seed, kept, points):
        key = f"{len(cells):x}"
        cells.append(
            Cell(key=key, kind=kind, setting=setting, label=label, budget=budget, seed=seed, sparse=label in sparse)
        )
        score = 0.8 + 0.03 * seed + points / 100
        sizes = {"flops": 10**6 * (1 if label in sparse else kept), "nonzero_params": 10**4 * kept}
        measurement = {"accuracy": score, "macro_f1": score, "samples": 100, **sizes}
        records[key] = Record(status="done", measurement=measurement, seconds=1 + kept)

    for seed in range(max(len(changes) for points in curves.values() for changes in points.values())):
        add("baseline", "unpruned", "", seed, 1, 0)
    for label, points in curves.items():
        for number, (kept, changes) in enumerate(points.items()):
            for seed, change in enumerate(changes):
                add("control" if label == "control" else "prune", label, f"budget {number}", seed, kept, change)
    return Results(Index(title="Made up", cells=cells, **index), records)
