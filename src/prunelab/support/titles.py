"""The words for figures and for a frontier's points, which the terminal and the report share."""

from typing import Any

TITLES = {
    "psnr": "PSNR (dB)",
    "mean_iou": "Mean IoU",
    "relative_error": "Relative error to the labels",
    "spearman": "Spearman correlation",
    "agreement": "Agreement with the original",
    "cosine": "Cosine to the original",
    "boxes_found": "Share of sure boxes found again",
}


def title_of(name: str) -> str:
    return TITLES.get(name, name.replace("_", " ").capitalize())


# Descriptions of a frontier's points, for the terminal and the report. A point is a dict, as in the JSON.

ADDED = {"splits": "{:,} split in two", "merges": "tokens merged at up to {} depths"}


def score_of(point: dict[str, Any], chosen_by: str = "") -> tuple[str, float | None]:
    """Return the title and the value of a point's main quality metric."""
    if point["metric"] is not None:
        return "Metric", point["metric"]
    if chosen_by == "detection_rate" and point[chosen_by] is not None:
        return "Detection (%)", 100 * point[chosen_by]
    if point["accuracy"] is not None:
        return "Accuracy (%)", 100 * point["accuracy"]
    if chosen_by in (point.get("figures") or {}):
        return title_of(chosen_by), point["figures"][chosen_by]
    for name, value in (point.get("figures") or point["likeness"] or {}).items():
        return title_of(name), value
    errors = list(point["fidelity"].values())
    return "One less the relative error", None if None in errors else 1 - max(errors)


def describe_changes(point: dict[str, Any], original: dict[str, Any]) -> str:
    """Describe how a point differs from the model that it comes from, and its input from the original's."""
    parts = [f"from {point['source']}"] * (point["source"] != original["source"])
    for name, (left, whole) in point["kept"].items():
        if left != whole:
            parts.append(ADDED[name].format(left) if name in ADDED else f"{left:,} of {whole:,} {name}")
    if point["input_shape"] != original["input_shape"]:
        parts.append(f"input {' x '.join(map(str, point['input_shape']))}")
    return ", ".join(parts + ["int8"] * (point["precision"] == "int8"))
