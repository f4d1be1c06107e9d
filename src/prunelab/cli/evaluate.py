from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import prunelab
from prunelab.api.keywords import EvaluateKeywords
from prunelab.cli import flags, printing


def evaluate(
    model: flags.Model,
    data: flags.DataSource,
    *,
    against: Annotated[str | None, Option(help="The original, to compare with on the same samples.")] = None,
    against_weights: Annotated[Path | None, Option(help="The original's weights.")] = None,
    confusion: Annotated[bool, Option("--confusion", help="Also print the confusion matrix.")] = False,
    keywords: Annotated[dict[str, Any], EvaluateKeywords],
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    common: flags.Common,
) -> None:
    """Measure a model's accuracy and size on the test split."""
    from prunelab.artifact import is_artifact

    task = keywords.get("task")
    dataset = splits.read(data, common.seed, *filter(None, [against, model]), labels_optional=True)
    if against is not None and is_artifact(Path(model)) and against_weights is None:
        # An artifact has its own weights, so --weights can only mean the original's.
        against_weights, source = source.weights, replace(source, weights=None)
    opened, original = source.open(model, dataset, common.seed, task=task), None
    if against is not None:
        # An embedder may have been made by leaving off the original's head.
        alike = task or ("embed" if opened.manifest.task == "embed" else None)
        original = replace(source, weights=against_weights).open(against, dataset, common.seed, task=alike)
    result = prunelab.evaluate(opened, dataset, against=original, limit=splits.limit, **keywords, **common.settings())
    printing.show(result.to_dict(), common.json, printing.comparison if original else printing.measurement)
    if confusion and not common.json:
        printing.confusion(result.to_dict().get("pruned", result.to_dict()))
