"""The titles of the tasks' quality metrics, for tables."""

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
