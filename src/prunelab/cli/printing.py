"""Results on stdout, as tables or as JSON."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Column, Table

from prunelab.cli.command import BUDGET_MISSED, COLLAPSED

MOST_CLASSES_SHOWN = 40
VERDICTS = {True: "", False: ", which is a miss", None: ", unconfirmed on this busy machine"}
ROWS: dict[str, tuple[str, str]] = {
    "metric": ("Metric", ".5g"),
    "accuracy": ("Accuracy", ".2%"),
    "macro_f1": ("Macro-F1", ".4f"),
    "false_alarm_rate": ("False-alarm rate", ".2%"),
    "detection_rate": ("Detection rate", ".2%"),
    "unfamiliar_rate": ("Unfamiliar", ".2%"),
    "flops": ("FLOPs", ","),
    "params": ("Parameters", ","),
    "nonzero_params": ("Non-zero parameters", ","),
    "bytes": ("Size (bytes)", ","),
    "latency_ms": ("Latency, median (ms)", ".4g"),
    "latency_p95_ms": ("Latency, p95 (ms)", ".4g"),
    "samples": ("Test samples", ","),
}


def show(result: dict[str, Any], as_json: bool, in_words: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        typer.echo(json.dumps(result))
    else:
        in_words(result)


def exit_if_collapsed(collapsed: bool) -> None:
    if collapsed:
        raise typer.Exit(COLLAPSED)


def exit_if_missed(budget: dict[str, Any]) -> None:
    # None stands for a time that met its budget on a busy machine.
    if budget["met"] is False:
        raise typer.Exit(BUDGET_MISSED)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> None:
    numeric = set(right)
    columns = (Column(h, justify="right" if i in numeric else "left", overflow="fold") for i, h in enumerate(headers))
    drawn = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        drawn.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(drawn)


def measurements(**named: dict[str, Any]) -> None:
    from prunelab.evaluation.figures import title_of

    own = {key: (title_of(key), ".4g") for each in named.values() for key in each.get("figures", ())}
    named = {name: each | each.get("figures", {}) for name, each in named.items()}
    known = {key: row for key, row in (own | ROWS).items() if all(m.get(key) is not None for m in named.values())}
    rows = [[title, *(format(m[key], style) for m in named.values())] for key, (title, style) in known.items()]
    table(["", *(name.capitalize() for name in named)], rows, right=range(1, len(named) + 1))
    last = list(named.values())[-1]
    map_by_class(named)
    how_timed(last)
    baselines(last)


def map_by_class(named: dict[str, dict[str, Any]]) -> None:
    found = [each.get("map_by_class") or {} for each in named.values()]
    if 0 < len(found[0]) <= MOST_CLASSES_SHOWN and all(each.keys() == found[0].keys() for each in found):
        rows = [
            [name, f"{first['support']:,}", *(f"{each[name]['map']:.4f}" for each in found)]
            for name, first in found[0].items()
        ]
        typer.echo()
        table(["mAP of", "Boxes", *map(str.capitalize, named)], rows, right=range(1, len(named) + 2))


def baselines(measured: dict[str, Any]) -> None:
    found = measured.get("baselines")
    if not found:
        return
    keys = [key for key in ROWS if all(each.get(key) is not None for each in found.values())]
    titles = {"boosting": "Gradient boosting, of any size"}
    tree = found.get("tree")
    if tree:
        titles["tree"] = f"Decision tree, in {tree['flash_bytes']:,} of {tree['flash_allowed']:,} bytes"
    rows = [[titles[name], *(format(each[key], ROWS[key][1]) for key in keys)] for name, each in found.items()]
    typer.echo()
    table(["Baseline", *(ROWS[key][0] for key in keys)], rows, right=range(1, len(keys) + 1))


def how_timed(measured: dict[str, Any]) -> None:
    how = measured.get("latency_settings")
    if how:
        typer.echo(f"Latency is in {how['runtime']}, at batch {how['batch']} with {how['threads']} thread(s).")
    if how and "prompt_tokens" in how:
        typer.echo(
            f"It is that of a whole answer: {how['reading_ms']:.3g} ms to read {how['prompt_tokens']} tokens, and "
            f"{how['writing_ms']:.3g} ms to write {how['answer_tokens']}."
        )


def measurement(result: dict[str, Any]) -> None:
    if 0 < len(result["per_class"]) <= MOST_CLASSES_SHOWN:
        rows = [
            [name, *(f"{scores[key]:.4f}" for key in ("precision", "recall", "f1")), f"{scores['support']:,}"]
            for name, scores in result["per_class"].items()
        ]
        table(["Class", "Precision", "Recall", "F1", "Support"], rows, right=range(1, 5))
        typer.echo()
    measurements(model=result)
    robustness(model=result)


def robustness(**named: dict[str, Any]) -> None:
    """Print each model's accuracy on each benchmark; with two models, also the change."""
    measured = {name: found for name, found in named.items() if found.get("robustness")}
    if not measured:
        return

    def figures(found: dict[str, Any]) -> Iterator[tuple[str, float]]:
        for benchmark, accuracy in found["robustness"].items():
            yield benchmark, accuracy
            yield from ((f"  {name}", part) for name, part in found.get("by_corruption", {}).get(benchmark, {}).items())
        yield "Mean", found["mean_robust_accuracy"]

    paired = len(measured) == 2
    rows = [
        [row[0][0], *(f"{value:.2%}" for _, value in row), *[f"{100 * (row[-1][1] - row[0][1]):+z.2f}"] * paired]
        for row in zip(*map(figures, measured.values()), strict=True)
    ]
    typer.echo()
    table(["Benchmark", *map(str.capitalize, measured), *["Δ points"] * paired], rows, right=(1, 2, 3))


def confusion(result: dict[str, Any]) -> None:
    if result["confusion_matrix"] is None:
        typer.echo("\nThere is no confusion matrix: the model has no classes or too many, or gives NaN.")
        return
    numbers = range(1, len(result["per_class"]) + 1)
    rows = zip(numbers, result["per_class"], result["confusion_matrix"], strict=True)
    typer.echo()
    cells = [[f"{number} {name}", *map(str, row)] for number, name, row in rows]
    table(["True \\ predicted", *map(str, numbers)], cells, right=numbers)


def fidelity(result: dict[str, Any]) -> None:
    from prunelab.evaluation.figures import title_of

    for name, value in (result.get("likeness") or {}).items():
        typer.echo(f"{title_of(name)}: {'none to measure' if value is None else format(value, '.4f')}")
    errors = result.get("fidelity")
    if errors:
        each = (f"{name} {'NaN' if error is None else format(error, '.2%')}" for name, error in errors.items())
        typer.echo(f"Relative error: {', '.join(each)}")


def comparison(result: dict[str, Any]) -> None:
    from prunelab.api.summary import index_advice

    measurements(original=result["original"], pruned=result["pruned"])
    robustness(original=result["original"], pruned=result["pruned"])
    delta, reduction = result["delta_accuracy_pp"], result["flops_reduction_pct"]
    changes = [] if delta is None else [f"Δ accuracy {delta:+z.2f} points"]
    changes.append(
        f"a file of {result['pruned']['bytes']:,} bytes" if reduction is None else f"FLOPs reduction {reduction:.2f}%"
    )
    if result.get("speedup"):
        changes.append(f"speed-up {result['speedup']:.2f}x")
    line = ", ".join(changes)
    typer.echo(f"\n{line[0].upper()}{line[1:]}")
    fidelity(result)
    for paragraph in index_advice(result.get("likeness")):
        typer.echo(paragraph)
    saved = result.get("energy_estimate")
    if saved:
        typer.echo(
            f"Estimate, at {saved['watts']:g} W and {saved['grid_intensity']:g} g/kWh: a million inputs save "
            f"{saved['energy_saved_wh_per_million']:.3g} Wh and {saved['co2_saved_g_per_million']:.3g} g of CO2"
        )


def pruning(result: dict[str, Any]) -> None:
    from prunelab.api.summary import counted_points, quantising_alone, search_summary

    comparison(result)
    budget = result["budget"]
    search = result["details"].get("max_drop")
    asked = f"a drop of at most {counted_points(search['points'])}" if search else ", ".join(budget["requested"])
    shares = {kind: percent for kind, percent in budget["achieved_pct"].items() if kind != "latency_ms"}
    achieved = ", ".join(f"{kind}={percent:.2f}%" for kind, percent in shares.items())
    for kind, noun in (("flash", "flash"), ("ram", "RAM")):
        achieved += f" ({budget['achieved'][kind]:,.0f} bytes of {noun})" if kind in budget["achieved"] else ""
    if "latency_ms" in budget["achieved"]:
        achieved += f" ({budget['achieved']['latency_ms']:.4g} ms)"
    if "latency" in shares and result["pruned"]["latency_settings"].get("predicted"):
        achieved += ", as predicted"
    if asked:
        typer.echo(f"Requested {asked}; achieved {achieved}{VERDICTS[budget['met']]}")
    shape = result["details"].get("input_shape")
    if shape:
        typer.echo(f"The input is now {' x '.join(map(str, shape))}")
    kept = result["details"].get("kept")
    if kept:
        typer.echo("It keeps " + ", ".join(f"{left:,} of {whole:,} {name}" for name, (left, whole) in kept.items()))
    tokens = result["details"].get("vocabulary")
    if tokens:
        typer.echo(
            f"The vocabulary has {tokens['tokens']:,} of {tokens['of']:,} tokens. Use the result's own tokeniser"
        )
    speedup = result["details"].get("speedup_over_given")
    if speedup:
        typer.echo(f"Speed-up over the model given: {speedup:.2f}x")
    layers = result["details"].get("int8")
    if layers:
        typer.echo(
            f"int8 for {result['target']}: {layers['integer']} layers compute in integers, {layers['weights_only']} "
            f"only store them, and {layers['float32']} stay in float32"
        )
    typer.echo(f"{result['method']} took {result['steps']:,} steps and {result['seconds']:.1f} s")
    for paragraph in [*search_summary(result["details"]), *quantising_alone(result)]:
        typer.echo(f"\n{paragraph}")
