"""From tables or other files of rows to labelled data, undersampled as it streams past."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from prunelab.data.dataset import Data, Reading, Samples
from prunelab.data.splitting import TEST_SHARE
from prunelab.data.tables.chunks import Chunk, RowStore, Source
from prunelab.data.tables.formats import arff_rows
from prunelab.data.tables.general_table import GeneralTable
from prunelab.data.tables.labels import class_cap, class_names, in_order, natural_test_sizes
from prunelab.data.tables.options import NonFeature, TableOptions
from prunelab.data.tables.screening import described, screen
from prunelab.data.tables.sources import (
    PASS,
    Joined,
    NoLabelsError,
    WithPassed,
    format_at,
    layout_of,
    row_files,
    table_files,
)
from prunelab.data.tables.table_file import TableFile
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError, explained, listing

MOST_CLASSES = 10_000
DIGEST_BYTES = 2**20


def holds_rows(path: Path) -> bool:
    return bool(row_files(path))


def file_digest(path: Path) -> str:
    """Identify files without reading all of them, by their size, their start and their end."""
    content = hashlib.sha256()
    for file in row_files(path):
        with explained(f"Cannot read {file}"), file.open("rb") as stream:
            size = file.stat().st_size
            content.update(b"%d" % size + stream.read(DIGEST_BYTES))
            stream.seek(max(size - DIGEST_BYTES, 0))
            content.update(stream.read())
    return content.hexdigest()[:24]


def open_source(
    path: Path,
    asked: TableOptions,
    earlier: TableOptions | None = None,
    labelled: bool = True,
    only: Collection[str] | None = None,
    passed: Sequence[str] = (),
) -> tuple[Source, TableOptions]:
    """Open files of rows. Return the source, and the options with what each column is for filled in.

    `earlier` is how a model's own training data was read; its columns and labels need not all be here. Of a general
    table, `only` those columns are read. The chunks also have the texts of the `passed` columns.
    """
    options = asked.over(earlier)
    file_format = format_at(path)
    if file_format:
        file_format.require_passed(passed, path)
        options = file_format.completed(options, _screens(options, earlier))
        return file_format.open(path, options, labelled), options
    tables = [TableFile(file, options, remembered=earlier, known=only or ()) for file in table_files(path)]
    for table in tables:
        table.require(passed, PASS)
    source, options = source_of(tables, asked, earlier, labelled, only)
    return WithPassed(source, tables, passed) if passed else source, options


def source_of(
    tables: list[TableFile],
    asked: TableOptions,
    earlier: TableOptions | None,
    labelled: bool,
    only: Collection[str] | None,
) -> tuple[Source, TableOptions]:
    """Do what `open_source` does, for tables that are open."""
    options = asked.over(earlier)
    screens = _screens(options, earlier)
    for table in tables if only else ():
        table.assume_missing(only or ())
    options = options.model_copy(update={"label": _label(tables, options, labelled)})
    labels = [options.label if options.label in table.columns else None for table in tables]
    layout = layout_of(tables[0])
    if layout:
        options = layout.completed(options, screens)
        return Joined([layout.open(*each, options) for each in zip(tables, labels, strict=True)]), options
    options = _screened(tables, options) if screens else options
    parts = [GeneralTable(*each, options, only) for each in zip(tables, labels, strict=True)]
    new = set(asked.drop + asked.categorical) - set(earlier.drop + earlier.categorical if earlier else ())
    absent = new - {name for table in tables for name in table.columns}
    tables[0].require(sorted(absent), "Check `--drop` and `--categorical`.")
    categorical = tuple(sorted({name for part in parts for name in part.categorical}))
    for part, table in zip(parts, tables, strict=True):
        part.categorical = categorical
        odd = set(part.features) ^ set(parts[0].features)
        if only is None and odd:
            raise PrunelabError(
                f"{tables[0].path} and {table.path} differ in the columns {listing(sorted(odd))}. Leave those out "
                "with `--drop`, or name only files of one kind."
            )
    return Joined(parts), options.model_copy(update={"categorical": categorical})


def _screens(options: TableOptions, earlier: TableOptions | None) -> bool:
    """Return whether this reading decides what is left out. A model's first one does, for all the later ones."""
    return earlier is None and options.rules > 1


def _screened(tables: list[TableFile], options: TableOptions) -> TableOptions:
    """Leave out the times, addresses and ids that the options do not ask for, and add the declared categories."""
    names = {key: name for table in tables for key, name in table.names.items()}
    absent = set(options.use) - {*names, *get_args(NonFeature), "all"}
    tables[0].require(sorted(absent), "`--use` takes those, and times, addresses, ids or all.")
    usable = sorted(names.keys() - {options.label, *options.drop})
    # A table's only column is plainly meant.
    found = screen(tables, usable, options) if len(usable) > 1 else {}
    left_out = {key: kind for key, kind in found.items() if not options.asks_for(key, kind)}
    if left_out:
        columns = described(left_out, names)
        remedy = f"To keep a column, name it as in `--use {next(iter(left_out))}`."
        if len(left_out) == len(usable):
            raise PrunelabError(f"{tables[0].path} has only columns that are no features: {columns}. {remedy}")
        warn(f"Left out of the features, since they do not carry over to new data: {columns}. {remedy}")
    declared = {key for table in tables for key, kind in table.declared.items() if kind == "category"}
    categorical = tuple(sorted({*options.categorical, *declared.intersection(usable)}))
    return options.model_copy(update={"left_out": left_out, "categorical": categorical})


def _label(tables: list[TableFile], options: TableOptions, labelled: bool) -> str:
    """Return the label's column: by default `label`, or the last of ARFF or of a file that names no columns."""
    first = tables[0]
    numbered = not (options.header or options.columns or first.typed or first.kind)
    is_last = numbered or (first.kind is arff_rows and "label" not in first.columns)
    label = options.label or (list(first.columns)[-1] if is_last and labelled else "label")
    for table in tables if labelled else ():
        remedy = "Name the column with the classes with `--label`. If the first line is data, add `--no-header`."
        table.require([label], remedy, NoLabelsError)
    return label


def read_rows(
    path: Path, asked: TableOptions, earlier: TableOptions | None = None, labels_optional: bool = False
) -> Data:
    """Read files of rows. With `labels_optional`, rows for a model trained on `earlier` ones need no labels."""
    try:
        source, options = open_source(path, asked, earlier)
    except NoLabelsError as error:
        if not labels_optional or earlier is None or asked.label not in (None, earlier.label):
            raise
        return _without_labels(path, asked, earlier, str(error))
    unmet = [key for key, kind in options.left_out.items() if earlier and asked.use and asked.asks_for(key, kind)]
    if unmet:
        warn(f"The model was trained without {listing(unmet)}, and `--use` cannot add to what it reads.")
    # Without undersampling every row is kept, and one pass does for both counting and reading.
    chunks = None if options.undersample else list(source.chunks())
    counts = source.label_counts() if chunks is None else _label_counts(chunks)
    names = class_names(counts, options.group, options.rules)
    classes = _classes(path, counts, names, [name for name in asked.group if not earlier or name not in earlier.group])
    index = {name: i for i, name in enumerate(classes)}
    number = {label: index[name] for label, name in names.items()}
    sizes = np.bincount(list(number.values()), [counts[label] for label in number]).astype(np.int64)

    cap = class_cap(options, sizes)
    natural = natural_test_sizes(sizes, TEST_SHARE) if cap and options.split == "distinct" else None
    wanted = sizes if cap is None else np.minimum(sizes, cap + (0 if natural is None else natural))
    parts = list(_undersample(source.chunks() if chunks is None else iter(chunks), number, sizes, wanted, options.seed))
    if cap is not None:
        note(f"Undersampling to {cap:,} rows a class keeps {np.minimum(sizes, cap).sum():,} of {sizes.sum():,}.")
    stores, labels, written = zip(*parts, strict=True)
    store = type(stores[0]).joined(stores)
    samples = Samples.of(store, torch.from_numpy(np.concatenate(labels)))
    if options.group:
        usual = names | class_names(counts, {}, options.rules)
        samples = replace(samples, ungrouped=np.array([usual[each] for each in np.concatenate(written)], object))
    reading = Reading(path, file_digest(path), options, None if natural is None else (cap or 0, natural), asked)
    return Data(str(path), store.kind, samples, classes=classes, reading=reading)


def _without_labels(path: Path, asked: TableOptions, earlier: TableOptions, why: str) -> Data:
    source, options = open_source(path, asked, earlier, labelled=False)
    chunks = list(source.chunks())
    if any(map(any, (chunk.labels for chunk in chunks))):
        raise PrunelabError(why)
    store = type(chunks[0].store).joined([chunk.store for chunk in chunks])
    samples = Samples.of(store, torch.zeros(sum(len(chunk.numbers) for chunk in chunks), dtype=torch.long))
    reading = Reading(path, file_digest(path), options, asked=asked)
    return Data(str(path), store.kind, samples, reading=reading, labelled=False, no_classes=why)


def _label_counts(chunks: list[Chunk]) -> Counter[str | None]:
    counts: Counter[str | None] = Counter()
    for chunk in chunks:
        counts.update(dict(zip(chunk.labels, np.bincount(chunk.codes).tolist(), strict=True)))
    return counts


def _classes(
    path: Path, counts: Counter[str | None], names: dict[str | None, str], groups: list[str]
) -> tuple[str, ...]:
    classes = in_order(set(names.values()))
    if not 0 < len(classes) <= MOST_CLASSES:
        raise PrunelabError(
            f"{path} has {len(classes):,} different labels among {counts.total():,} usable rows. Check `--label`."
        )
    empty = [name for name in groups if name not in classes]
    if empty:
        raise PrunelabError(f"`--group {listing(empty)}` matches no label. The labels are {listing(classes, 30)}.")
    unlabelled = sum(count for label, count in counts.items() if label not in names)
    if unlabelled:
        warn(
            f"{path}: {unlabelled:,} rows have no label, and are left out. If they are a class, name it as in "
            "`--group Normal=`."
        )
    return classes


def _undersample(
    chunks: Iterator[Chunk], number: dict[str | None, int], sizes: np.ndarray, wanted: np.ndarray, seed: int
) -> Iterator[tuple[RowStore, np.ndarray, np.ndarray]]:
    """Keep a uniform sample of exactly `wanted[c]` rows of each class c. Yield (rows, classes, labels as written)."""
    # Rows are chosen by their rank within their class, so the sample does not depend on the chunks.
    generator = np.random.RandomState(seed)
    chosen = {c: _floyd_sample(generator, sizes[c], wanted[c]) for c in (wanted < sizes).nonzero()[0]}
    passed = np.zeros_like(sizes)
    for chunk in chunks:
        labels = np.array([number.get(label, -1) for label in chunk.labels])[chunk.codes]
        keep = labels >= 0
        for c, ranks in chosen.items():
            rows = (labels == c).nonzero()[0]
            start, stop = np.searchsorted(ranks, [passed[c], passed[c] + len(rows)])
            keep[rows] = False
            keep[rows[ranks[start:stop] - passed[c]]] = True
            passed[c] += len(rows)
        written = np.array(chunk.labels, object)[chunk.codes[keep]]
        yield chunk.store if keep.all() else chunk.store.select(keep), labels[keep], written


def _floyd_sample(generator: np.random.RandomState, size: int, count: int) -> np.ndarray:
    """Sample `count` numbers below `size` by Floyd's algorithm, in memory that does not grow with `size`."""
    chosen: set[int] = set()
    for top, draw in enumerate(generator.random_sample(count).tolist(), size - count):
        pick = int(draw * (top + 1))
        chosen.add(top if pick in chosen else pick)
    return np.array(sorted(chosen))
