"""Classifying unlabelled inputs, a chunk at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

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
from prunelab.data.tables.options import column_key, comma_separated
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
from prunelab.libraries.registry import library_of, unfiltered
from prunelab.structure.edits.kept_channels import inputs_read
from prunelab.structure.modules.running import infer, outputs_of
from prunelab.structure.modules.scores import attach_class_scores, require_one_output
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError, explained, listing, validated
from prunelab.support.files import as_unicode
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped

TEXTS_PER_CHUNK = 4096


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
        alarm: For a model with benign classes, whether the class is another one.
        passed: The texts of the columns in `pass_columns`, and a packet's time and five-tuple, by their names. A name
            that one of the attributes here has gets `input_` before it.
    """

    row: int
    label: str
    confidence: float
    file: str | None = None
    unfamiliar: bool | None = None
    new_values: int | None = None
    alarm: bool | None = None
    passed: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class _Inputs:
    """Some inputs, with each one's row number, and with its file and its passed columns if it has those."""

    store: Store
    rows: np.ndarray
    files: Sequence[str | None] = ()
    passed: Mapping[str, Sequence[str]] = field(default_factory=dict)


def predict(
    model: Artifact | nn.Module | str | PathLike[str],
    inputs: str | PathLike[str] | Tensor | list[Any],
    *,
    device: str | torch.device | None = None,
    on_bad_row: OnBadRow | None = None,
    pass_columns: str | Sequence[str] = (),
    **options: object,
) -> Iterator[Prediction]:
    """Classify a table, captures, images, texts or a tensor, a chunk at a time. Labels in the input are not needed.

    Args:
        model: An artifact or its folder, or a module, which takes only a tensor.
        inputs: A path, a tensor, or a list of texts. A capture or a table can come through a named pipe, or as "-"
            through standard input.
        device: Where to run the model. By default, the best present.
        on_bad_row: Called with the number and the fault of each row of a pipe that cannot be read.
        pass_columns: Columns of a table of features to copy to the predictions, such as a flow's id and time.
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
    module = unfiltered(plain_copy(module)).to(where)
    require_finite(module)
    path = Path(inputs).expanduser() if isinstance(inputs, str | PathLike) else None
    bad = BadRows(path, on_bad_row) if path and is_pipe(path) else None
    chunks = _chunks(
        artifact, inputs, validated(TableOptions, options, "data option"), _passed_names(pass_columns), bad
    )

    shipped: nn.Module | None = None
    for chunk in _warning_of_unseen(chunks, preprocessing, is_stream=bad is not None):
        store = chunk.store
        require_shape(store, "The input", preprocessing)
        feed = Feed(Samples.of(store, torch.zeros(len(chunk.rows))), preprocessing, where)
        with explained(f"The model cannot run on these inputs, of shape {store.shape()}"):
            if shipped is None:
                _prepare_classifier(module, manifest, feed.example())
                shipped = module
                if manifest and manifest.quantization:
                    shipped = as_shipped(module, Deployed(module, manifest))
            scores = torch.cat([infer(shipped, x).reshape(len(x), -1).float() for x, _ in feed.batches()])
            # The batches may come in another order than the rows.
            scores = scores[torch.cat(feed.parts()).argsort()]
        found = _predictions(scores, feed, chunk, manifest)
        broken = [each.row for each in found if math.isnan(each.confidence)]
        if broken and not bad:
            raise PrunelabError(f"The model's scores are NaN or infinite for row {listing(broken)}. Check that input.")
        for each in found:
            if bad and math.isnan(each.confidence):
                bad.add(each.row, "the model's scores for it are NaN or infinite")
            else:
                yield each


def _passed_names(asked: str | Sequence[str]) -> dict[str, str]:
    """Return the output's name for each column that is to be passed on, by its key."""
    taken = {each.name for each in fields(Prediction)}
    names = {column_key(name): name for name in comma_separated(asked) if name}
    return {key: f"input_{name}" if key in taken else name for key, name in names.items()}


def _predictions(scores: Tensor, feed: Feed, chunk: _Inputs, manifest: Manifest | None) -> list[Prediction]:
    """Turn a chunk's scores, which are (rows, classes), into its predictions."""
    require_class_list(manifest.classes if manifest else None, scores.shape[1])
    classes = (manifest and manifest.classes) or [str(number) for number in range(scores.shape[1])]
    confidences, numbers = scores.softmax(1).max(1)
    found = numbers.tolist()
    columns: dict[str, Sequence[Any]] = {"row": chunk.rows.tolist(), "confidence": confidences.tolist()}
    columns["label"] = [classes[number] for number in found]
    if chunk.files:
        columns["file"] = [file and as_unicode(file) for file in chunk.files]
    benign = manifest.benign(classes) if manifest else []
    if benign:
        columns["alarm"] = [number not in benign for number in found]
    familiar = manifest.familiar if manifest else None
    if familiar:
        counts = familiar.new_values_in(feed, numbers.cpu().numpy())
        columns |= {"unfamiliar": (counts > familiar.most_new).tolist(), "new_values": counts.tolist()}
    if chunk.passed:
        columns["passed"] = _by_row(chunk.passed)
    return [Prediction(**row) for row in _by_row(columns)]


def _by_row(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _warning_of_unseen(chunks: Iterator[_Inputs], preprocessing: Preprocessing, is_stream: bool) -> Iterator[_Inputs]:
    """Pass the chunks on, and warn of cells that training did not show: at once in a stream, which may never end."""
    total: Counter[tuple[str, str]] = Counter()
    for chunk in chunks:
        if isinstance(chunk.store, ColumnStore) and isinstance(preprocessing, TablePreprocessing):
            found = chunk.store.unseen_counts(preprocessing)
            if is_stream:
                warn_of_unseen(Counter({key: count for key, count in found.items() if key not in total}))
            total += found
        yield chunk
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


def _text_chunks(inputs: Any, options: TableOptions, preprocessing: TextPreprocessing) -> Iterator[_Inputs]:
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
        yield _Inputs(TextStore(texts, numbers), numbers)  # type: ignore[arg-type]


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


def _row_chunks(
    path: Path, manifest: Manifest, options: TableOptions, passed: Mapping[str, str], bad: BadRows | None
) -> Iterator[_Inputs]:
    """Yield rows of features, read as the model's last training data was."""
    preprocessing = manifest.preprocessing
    earlier = next(reversed(manifest.readings.values()), TableOptions())
    if isinstance(preprocessing, PacketPreprocessing):
        earlier = earlier.model_copy(update={"ipv4_only": preprocessing.ipv4_only})
    read, unread = _columns(manifest)
    if bad:
        chunks = piped_chunks(path, options, earlier, read, list(passed), bad)
    else:
        only = None if read is None else {column.name for column in read}
        chunks = open_source(path, options, earlier, labelled=False, only=only, passed=list(passed))[0].chunks()
    for chunk in chunks:
        require_kind(chunk.store.kind, str(path), preprocessing)
        files: list[str] = []
        if not (bad or path.is_file()):
            files = [(chunk.file.relative_to(path) if path.is_dir() else chunk.file).as_posix()] * len(chunk.numbers)
        rows = chunk.store.filled(unread) if isinstance(chunk.store, ColumnStore) else chunk.store
        yield _Inputs(rows, chunk.numbers, files, {passed.get(key, key): each for key, each in chunk.passed.items()})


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
    passed: Mapping[str, str],
    bad: BadRows | None,
) -> Iterator[_Inputs]:
    """Yield the inputs. `bad` is given for a pipe."""
    takes_rows = isinstance(artifact, Artifact) and artifact.preprocessing.kind in ("table", "packets")
    if passed and (isinstance(inputs, Tensor) or not takes_rows):
        raise PrunelabError("`--pass|pass_columns=` is for tables of features. Match other answers by their row.")
    if isinstance(inputs, Tensor):
        yield _Inputs(TensorStore(inputs), np.arange(len(inputs)) + 1)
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
        yield from _row_chunks(path, artifact.manifest, options, passed, bad)
    else:
        require_kind("arrays", str(path), preprocessing)
        for store, first, files in unlabelled_images(path):
            if isinstance(store, FolderStore):
                _require_pixel_scaling(artifact.manifest)
            yield _Inputs(store, np.arange(len(files)) + first, files)
