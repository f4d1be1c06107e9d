"""Classifying unlabelled inputs, a chunk at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.api.checks import require_class_list, require_kind, require_shape
from prunelab.api.seeding import choose_device
from prunelab.artifact import Artifact, Manifest, load
from prunelab.data import ArrayPreprocessing, Feed, Samples, TableOptions
from prunelab.data.dataset import Store, TensorStore
from prunelab.data.image_files import FolderStore
from prunelab.data.loading import unlabelled_images
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.tables.columns import ColumnStore, warn_of_unseen
from prunelab.data.tables.pipe import BadRows, OnBadRow, is_pipe, piped_chunks
from prunelab.data.tables.reading import holds_rows, open_source
from prunelab.data.tables.scaling import Column, PacketPreprocessing, TablePreprocessing
from prunelab.data.texts import (
    JSON_LINES,
    TextStore,
    holds_texts,
    read_texts,
    suffix_of,
    texts_from_python,
    warn_if_cut,
)
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.checkpoints import require_finite
from prunelab.libraries.registry import library_of
from prunelab.structure.edits.kept_channels import inputs_read
from prunelab.structure.modules.running import infer, outputs_of
from prunelab.structure.modules.scores import attach_class_scores, require_one_output
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError, explained, listing, validated
from prunelab.support.files import as_unicode
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped

TEXTS_PER_CHUNK = 4096
# Some inputs, with each one's row number and file.
Chunk: TypeAlias = tuple[Store, np.ndarray, list[str | None]]


@dataclass(frozen=True)
class Prediction:
    """The class that `predict` gives one input.

    Attributes:
        row: The input's number from 1: a table's row, or a packet's number in its capture.
        label: The class's name, or else its number.
        confidence: The class's softmax probability.
        file: For a folder, the file that the input is from.
        unfamiliar: For a model made with `unfamiliar=`, whether the row is unlike those of training.
        new_values: For such a model, how many of the row's values are new to it.
    """

    row: int
    label: str
    confidence: float
    file: str | None = None
    unfamiliar: bool | None = None
    new_values: int | None = None


def predict(
    model: Artifact | nn.Module | str | PathLike[str],
    inputs: str | PathLike[str] | Tensor | list[Any],
    *,
    device: str | torch.device | None = None,
    on_bad_row: OnBadRow | None = None,
    **options: object,
) -> Iterator[Prediction]:
    """Classify a table, captures, images, texts or a tensor, a chunk at a time. Labels in the input are not needed.

    Args:
        model: An artifact or its folder, or a module, which takes only a tensor.
        inputs: A path, a tensor, or a list of texts. A capture or a table can come through a named pipe, or as "-"
            through standard input.
        device: Where to run the model. By default, the best present.
        on_bad_row: Called with the number and the fault of each row of a pipe that cannot be read.
        **options: How a table is spelt, as for `load_data`: `decimal_comma`, `thousands_comma`, `encoding`,
            `header`, `columns`, `text`.

    Yields:
        A prediction for each input, in order. A bad row of a pipe gets a warning instead, and keeps its number.

    Examples:
        >>> [each.row for each in predict(nn.Linear(4, 3), torch.rand(2, 4))]
        [1, 2]
    """
    where = choose_device(device)
    artifact = load(model) if isinstance(model, str | PathLike) else model
    if isinstance(artifact, Artifact):
        manifest = artifact.manifest
        module, preprocessing = artifact.model, artifact.preprocessing
    elif isinstance(inputs, Tensor):
        manifest = None
        module, preprocessing = artifact, ArrayPreprocessing()
    else:
        raise PrunelabError("A bare module does not say how a file should be scaled. Pass an Artifact, or a tensor.")
    module = plain_copy(module).to(where)
    require_finite(module)
    path = Path(inputs).expanduser() if isinstance(inputs, str | PathLike) else None
    bad = BadRows(path, on_bad_row) if path and is_pipe(path) else None
    chunks = _chunks(artifact, inputs, validated(TableOptions, options, "data option"), bad)

    shipped: nn.Module | None = None
    for store, rows, files in _warning_of_unseen(chunks, preprocessing, is_stream=bad is not None):
        require_shape(store, "The input", preprocessing)
        feed = Feed(Samples.of(store, torch.zeros(len(rows))), preprocessing, where)
        with explained(f"The model cannot run on these inputs, of shape {store.shape()}"):
            if shipped is None:
                _prepare_classifier(module, manifest, feed.example())
                shipped = module
                if manifest and manifest.quantization:
                    shipped = as_shipped(module, Deployed(module, manifest))
            scores = torch.cat([infer(shipped, x).reshape(len(x), -1).float() for x, _ in feed.batches()])
            # The batches may come in another order than the rows.
            scores = scores[torch.cat(feed.parts()).argsort()]
        found = _predictions(scores, feed, rows, files, manifest)
        broken = [each.row for each in found if math.isnan(each.confidence)]
        if broken and not bad:
            raise PrunelabError(f"The model's scores are NaN or infinite for row {listing(broken)}. Check that input.")
        for each in found:
            if bad and math.isnan(each.confidence):
                bad.add(each.row, "the model's scores for it are NaN or infinite")
            else:
                yield each


def _predictions(
    scores: Tensor, feed: Feed, rows: np.ndarray, files: list[str | None], manifest: Manifest | None
) -> list[Prediction]:
    """Turn a chunk's scores, which are (rows, classes), into its predictions."""
    classes = manifest.classes if manifest else None
    require_class_list(classes, scores.shape[1])
    confidences, numbers = scores.softmax(1).max(1)
    labels = [classes[number] if classes else str(number) for number in numbers.tolist()]
    signals: list[tuple[bool | None, int | None]] = [(None, None)] * len(rows)
    familiar = manifest.familiar if manifest else None
    if familiar:
        counts = familiar.new_values_in(feed, numbers.cpu().numpy()).tolist()
        signals = [(count > familiar.most_new, count) for count in counts]
    answers = zip(rows.tolist(), labels, confidences.tolist(), files, signals, strict=True)
    return [
        Prediction(row, label, confidence, file and as_unicode(file), *signal)
        for row, label, confidence, file, signal in answers
    ]


def _warning_of_unseen(chunks: Iterator[Chunk], preprocessing: Preprocessing, is_stream: bool) -> Iterator[Chunk]:
    """Pass the chunks on, and warn of cells that training did not show: at once in a stream, which may never end."""
    total: Counter[tuple[str, str]] = Counter()
    for store, rows, files in chunks:
        if isinstance(store, ColumnStore) and isinstance(preprocessing, TablePreprocessing):
            found = store.unseen_counts(preprocessing)
            if is_stream:
                warn_of_unseen(Counter({key: count for key, count in found.items() if key not in total}))
            total += found
        yield store, rows, files
    if not is_stream:
        warn_of_unseen(total)


def _prepare_classifier(model: nn.Module, manifest: Manifest | None, example: Any) -> None:
    """Make the model return (inputs, classes) scores, or refuse it."""
    task = (manifest and manifest.task) or "classify"
    has_classes = library_of(model).has_softmax(model) or (manifest and manifest.task == "classify")
    reason = f"its task is {task}" if has_classes else "it is a regression, or gives several labels"
    if has_classes and (task == "classify" or "logits" in outputs_of(model, example)):
        require_one_output(model, example)
        attach_class_scores(model, example)
        if infer(model, example).ndim == 2:
            return
        reason = "it has scores for each token or pixel"
    raise PrunelabError(
        f"predict gives one class for each input, and this model does not: {reason}. "
        "Call the artifact's `model` from Python, or run its export."
    )


def _text_chunks(inputs: Any, options: TableOptions, preprocessing: TextPreprocessing) -> Iterator[Chunk]:
    if not isinstance(inputs, str | PathLike):
        if not len(inputs):
            return
        listed = list(inputs)
        if not holds_texts(listed):
            raise PrunelabError("The model takes texts. Give a file, or a list of strings or of pairs.")
        store = texts_from_python(listed).main.store
    else:
        store = read_texts(Path(inputs).expanduser(), options, preprocessing.columns, labelled=False).main.store
    assert isinstance(store, TextStore)
    warn_if_cut(store.inputs(), preprocessing)
    for start in range(0, len(store.texts), TEXTS_PER_CHUNK):
        texts, numbers = (each[start : start + TEXTS_PER_CHUNK] for each in (store.texts, store.numbers))
        yield TextStore(texts, numbers), numbers, [None] * len(numbers)  # type: ignore[arg-type,misc]


def _columns(manifest: Manifest) -> tuple[list[Column] | None, list[Column]]:
    """Return the columns that a table's model reads, and those that were pruned."""
    preprocessing = manifest.preprocessing
    if not isinstance(preprocessing, TablePreprocessing):
        return None, []
    names = [column.name for column in preprocessing.columns for _ in range(column.width)]
    positions = inputs_read(manifest.edits)
    read = set(names if positions is None else (names[position] for position in positions))
    columns = preprocessing.columns
    return [each for each in columns if each.name in read], [each for each in columns if each.name not in read]


def _row_chunks(path: Path, manifest: Manifest, options: TableOptions, bad: BadRows | None) -> Iterator[Chunk]:
    """Yield rows of features, read as the model's last training data was."""
    preprocessing = manifest.preprocessing
    earlier = next(reversed(manifest.readings.values()), TableOptions())
    if isinstance(preprocessing, PacketPreprocessing):
        earlier = earlier.model_copy(update={"ipv4_only": preprocessing.ipv4_only})
    read, unread = _columns(manifest)
    if bad:
        chunks = piped_chunks(path, options, earlier, read, bad)
    else:
        only = None if read is None else {column.name for column in read}
        chunks = open_source(path, options, earlier, labelled=False, only=only)[0].chunks()
    for chunk in chunks:
        require_kind(chunk.store.kind, str(path), preprocessing)
        file = None
        if not (bad or path.is_file()):
            file = (chunk.file.relative_to(path) if path.is_dir() else chunk.file).as_posix()
        rows = chunk.store.filled(unread) if isinstance(chunk.store, ColumnStore) else chunk.store
        yield rows, chunk.numbers, [file] * len(chunk.numbers)


def _require_pixel_scaling(manifest: Manifest) -> None:
    """Refuse image files for a model that was made from tensors. Those of the first release took their raw pixels."""
    preprocessing = manifest.preprocessing
    assert isinstance(preprocessing, ArrayPreprocessing)
    if preprocessing.mean is None and not preprocessing.processor and not manifest.is_from_first_release:
        raise PrunelabError(
            "The model has no stored normalisation for image files. Pass tensors that are scaled as it takes them, "
            "or prune it with `--mean` and `--std`."
        )


def _chunks(
    artifact: Artifact | nn.Module,
    inputs: str | PathLike[str] | Tensor | list[Any],
    options: TableOptions,
    bad: BadRows | None,
) -> Iterator[Chunk]:
    """Yield the inputs. `bad` is given for a pipe."""
    if isinstance(inputs, Tensor):
        yield TensorStore(inputs), np.arange(len(inputs)) + 1, [None] * len(inputs)
        return
    assert isinstance(artifact, Artifact)
    if isinstance(artifact.preprocessing, TextPreprocessing):
        # A table of texts is read more than once.
        if bad and suffix_of(bad.name) not in (".txt", *JSON_LINES):
            raise PrunelabError("Texts come through a pipe only if its name ends in .txt or .jsonl. Give a file.")
        yield from _text_chunks(inputs, options, artifact.preprocessing)
        return
    if isinstance(inputs, list) or options.text:
        require_kind("text", "The input", artifact.preprocessing)
    assert not isinstance(inputs, list)
    path, preprocessing = Path(inputs).expanduser(), artifact.preprocessing
    if not bad and not holds_rows(path) and not path.exists():
        raise PrunelabError(f"There is no input at {path}.")
    if bad or holds_rows(path):
        yield from _row_chunks(path, artifact.manifest, options, bad)
    else:
        require_kind("arrays", str(path), preprocessing)
        for store, first, files in unlabelled_images(path):
            if isinstance(store, FolderStore):
                _require_pixel_scaling(artifact.manifest)
            yield store, np.arange(len(files)) + first, files
