"""What a result says in words: a search's drop, what to do if there was little to spare, and whether an index stays."""

from typing import Any

# An index is worth rebuilding if that finds so much more of the neighbours.
WORTH_REBUILDING = 0.02


def counted_points(points: float) -> str:
    return f"{points:g} point{'s' * (points != 1)}"


def search_summary(details: dict[str, Any]) -> list[str]:
    """Return the paragraphs that end the printed summary, and that follow the report's answer."""
    search, spare = details.get("max_drop", {}), details.get("little_to_spare")
    paragraphs = [_drop(search)] if search.get("drop_pp") or search.get("margin_pp") else []
    return [*paragraphs, _little_to_spare(spare)] if spare else paragraphs


def index_advice(likeness: dict[str, float | None] | None) -> list[str]:
    """For an embedder, return a paragraph on whether the result's vectors can search the original's."""
    rebuilt, old = ((likeness or {}).get(key) for key in ("neighbours_kept", "neighbours_kept_in_old_index"))
    if rebuilt is None or old is None:
        return []
    verdict = "Rebuild an index" if rebuilt - old > WORTH_REBUILDING else "There is no need to rebuild an index"
    return [
        f"{verdict} of the original's vectors: new queries find {old:.0%} of their ten nearest neighbours in it, and "
        f"{rebuilt:.0%} in a rebuilt one."
    ]


def quantising_alone(result: dict[str, Any]) -> list[str]:
    """For a cut and quantised model that generates, return a paragraph on the unpruned one at the same precision."""
    alone, pruned = result.get("details", {}).get("quantised_alone"), result.get("pruned", {})
    if not alone:
        return []
    name, style = ("exact_match", ".1%") if "exact_match" in alone["figures"] else ("bits_per_byte", ".3f")
    own, its = (format(each["figures"][name] or 0.0, style) for each in (pruned, alone))
    speed = f", runs {alone['latency_ms'] / pruned['latency_ms']:.2f}x as fast" if alone.get("latency_ms") else ""
    return [
        f"Beside the unpruned model in {result['precision']}, the result has {pruned['bytes'] / alone['bytes']:.0%} of "
        f"the size{speed}, and its {name.replace('_', ' ')} is {own} against {its}."
    ]


def _drop(search: dict[str, Any]) -> str:
    drop, margin, samples = search["drop_pp"], search["margin_pp"], search["validation_samples"]
    if search["of"] == "val_metric":
        return f"The val_metric changes by {-drop:+z.3g}."
    text = f"On {samples:,} validation samples, the result {_loses(drop, search['of'])}."
    if drop + margin > search["points"]:
        text += f" So few cannot rule out a loss of {drop + margin:.1f}. More validation data narrows that."
    return text


def _little_to_spare(found: dict[str, Any]) -> str:
    cut = found["cut"]
    text = (
        f"This model has little to spare: cut to run {cut['speedup']:.2f}x faster, it "
        f"{_loses(cut['drop_pp'], found['of'])} on validation data."
    )
    for each in found["better"]:
        text += (
            f" With {each['name']}, it runs {each['speedup']:.2f}x faster and {_loses(each['drop_pp'])}: use "
            f"{each['flags']}{'' if '--keep' in each['flags'] else ' without --keep'}."
        )
    return text


def _loses(drop: float, metric: str = "") -> str:
    of = f" of {metric.replace('_', ' ').replace('map', 'mAP')}" if metric else ""
    return f"{'gains' if round(drop, 2) < 0 else 'loses'} {abs(drop):.2f} points{of}"
