from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import prunelab
from prunelab.api.keywords import EvaluateKeywords
from prunelab.cli import flags, printing
from prunelab.support.errors import PrunelabError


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
    """Measure a model's accuracy and size on the test split, or an exported file's beside its original."""
    from prunelab.api.exported_file import runtime_of
    from prunelab.api.language.evaluate import is_gguf
    from prunelab.artifact import is_artifact

    task, is_file = keywords.get("task"), runtime_of(model) is not None or is_gguf(model)
    if is_file and against is None:
        raise PrunelabError(f"{model} is an exported file. Name its original with `--against`, for its inputs' form.")
    dataset = splits.read(
        data, common.seed, *filter(None, [against, None if is_file else model]), labels_optional=True, task=task
    )
    if against is not None and (is_file or is_artifact(Path(model))) and against_weights is None:
        # An artifact or a file has its own weights, so --weights can only mean the original's.
        against_weights, source = source.weights, replace(source, weights=None)
    opened, original = model if is_file else source.open(model, dataset, common.seed, task=task), None
    if against is not None:
        # An embedder may have been made by leaving off the original's head.
        alike = task or ("embed" if not isinstance(opened, str) and opened.manifest.task == "embed" else None)
        original = replace(source, weights=against_weights).open(against, dataset, common.seed, task=alike)
    result = prunelab.evaluate(opened, dataset, against=original, limit=splits.limit, **keywords, **common.settings())
    printing.show(result.to_dict(), common.json, printing.comparison if original else printing.measurement)
    if confusion and not common.json:
        printing.confusion(result.to_dict().get("pruned", result.to_dict()))
