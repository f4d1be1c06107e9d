"""predict()"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.artifact import Artifact, load
from prunelab.data import ArrayPreprocessing, Feed, Samples, TableOptions
from prunelab.data.samples import Store, TensorStore
from prunelab.data.tables.columns import ColumnStore, warn_of_unseen
from prunelab.data.tables.reading import holds_rows, open_source
from prunelab.data.tables.scaling import TablePreprocessing
from prunelab.data.unlabelled import unlabelled_images
from prunelab.errors import PrunelabError, explained, listing, validated
from prunelab.files import as_unicode
from prunelab.models.checkpoints import require_finite
from prunelab.pipeline.checks import require_class_list, require_kind, require_shape
from prunelab.pipeline.runtime import choose_device
from prunelab.structure.running import infer
from prunelab.structure.scores import attach_class_scores, require_one_output
from prunelab.structure.unwrapping import plain_copy
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped


@dataclass(frozen=True)
class Prediction:
    """`row` counts from 1: a table's row, or a packet's number in its capture. `file` is set for a folder."""

    row: int
    label: str
    confidence: float
    file: str | None = None


def predict(
    model: Artifact | nn.Module | str | PathLike[str],
    inputs: str | PathLike[str] | Tensor,
    *,
    device: str | torch.device | None = None,
    **options: object,
) -> Iterator[Prediction]:
    """Classify a table, captures, images or a tensor, a chunk at a time. Labels in the input are not needed.

    `options` say how a table is spelt: `decimal_comma`, `encoding`, `header` and `columns`.
    A bare module takes only a tensor.
    """
    where = choose_device(device)
    artifact = load(model) if isinstance(model, str | PathLike) else model
    if isinstance(artifact, Artifact):
        module, preprocessing, classes = artifact.model, artifact.preprocessing, artifact.classes
    elif isinstance(inputs, Tensor):
        module, preprocessing, classes = artifact, ArrayPreprocessing(), None
    else:
        raise PrunelabError("A bare module does not say how a file should be scaled. Pass an Artifact, or a tensor.")
    module = plain_copy(module).to(where)
    require_finite(module)
    shipped: nn.Module | None = None
    if isinstance(artifact, Artifact) and (scales := artifact.manifest.quantization):
        shipped = as_shipped(module, Deployed(module, preprocessing, classes, scales))
    unseen: Counter[str] = Counter()
    is_prepared = False
    for store, rows, files in _chunks(artifact, inputs, validated(TableOptions, options, "data option")):
        if isinstance(store, ColumnStore) and isinstance(preprocessing, TablePreprocessing):
            unseen += store.unseen(preprocessing)
        require_shape(store, "The input", preprocessing)
        feed = Feed(Samples.of(store, torch.zeros(len(rows))), preprocessing, where)
        with explained(f"The model cannot run on these inputs, of shape {store.shape()}"):
            if not is_prepared:
                require_one_output(module, feed.example(), changes=False)
                attach_class_scores(module, feed.example())
                is_prepared = True
            scores = torch.cat([infer(shipped or module, x).reshape(len(x), -1).float() for x, _ in feed.batches()])
        require_class_list(classes, scores.shape[1])
        confidences, numbers = scores.softmax(1).max(1)
        if len(broken := rows[confidences.isnan().cpu().numpy()]):
            raise PrunelabError(f"The model's scores are NaN or infinite for row {listing(broken)}. Check that input.")
        for row, number, confidence, file in zip(
            rows.tolist(), numbers.tolist(), confidences.tolist(), files, strict=True
        ):
            yield Prediction(row, classes[number] if classes else str(number), confidence, file and as_unicode(file))
    warn_of_unseen(unseen)


def _chunks(
    artifact: Artifact | nn.Module, inputs: str | PathLike[str] | Tensor, options: TableOptions
) -> Iterator[tuple[Store, np.ndarray, list[str | None]]]:
    if isinstance(inputs, Tensor):
        yield TensorStore(inputs), np.arange(len(inputs)) + 1, [None] * len(inputs)
        return
    assert isinstance(artifact, Artifact)
    path, preprocessing = Path(inputs).expanduser(), artifact.preprocessing
    if not path.exists():
        raise PrunelabError(f"There is no input at {path}.")
    if holds_rows(path):
        earlier = next(reversed(artifact.manifest.readings.values()), TableOptions())
        source, _ = open_source(path, options.over(earlier), labelled=False)
        for chunk in source.chunks():
            require_kind("table" if isinstance(chunk.store, ColumnStore) else "packets", str(path), preprocessing)
            file = chunk.file.relative_to(path).as_posix() if path.is_dir() else None
            yield chunk.store, chunk.numbers, [file] * len(chunk.numbers)
    else:
        require_kind("arrays", str(path), preprocessing)
        for store, first, files in unlabelled_images(path):
            yield store, np.arange(len(files)) + first, files
