"""From a path or a name to the reader that fits it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from prunelab.data.arrays import read_npy_pair, read_npz
from prunelab.data.box_files import YAML_ENDINGS, read_boxes
from prunelab.data.dataset import Classes, Data, DataLike, Samples, Store
from prunelab.data.image_files import EXTENSIONS, FolderStore, image_files, read_folders
from prunelab.data.in_memory import from_python, listed_classes
from prunelab.data.prompts import has_prompt_keys, prompt_data
from prunelab.data.published import DOWNLOADS, downloaded, read_cifar, read_digits, read_idx
from prunelab.data.tables.labels import class_names
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.reading import file_digest, holds_rows, read_rows
from prunelab.data.tables.sources import is_folder
from prunelab.data.texts import has_text_keys, read_texts
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing, validated
from prunelab.support.output_paths import named_in, one_name

FILES_PER_CHUNK = 256


def load_data(source: str | PathLike[str] | Sequence[str | PathLike[str]], **options: Any) -> Data:
    """Read a data set from files, or by name.

    Args:
        source: A path, or one of `digits`, `mnist`, `fashion-mnist`, `cifar10` and `cifar100`. Several tables or
            captures, in a list or by a glob pattern, are one data set.
        **options: How to read tables, captures and texts. Those left unset are taken from an artifact, if one is used.

    Keyword Args:
        label (str): The column with the classes. By default `label`, or the last of a file that names no columns.
        text (str | Sequence[str]): The column with the texts, or two for pairs. The data is then read as texts.
        drop (str | Sequence[str]): Columns to leave out; for packets also `addresses` and `ports`.
        use (str | Sequence[str]): Columns to keep although they are `times`, `addresses` or `ids`, which are left out
            by default. It also takes those three words, and `all`.
        categorical (str | Sequence[str]): Columns of numbers to treat as categories.
        decimal_comma (bool): Whether `1,5` means one and a half. By default False.
        thousands_comma (bool): Whether `1,500` means fifteen hundred. By default False.
        encoding (str): Any text encoding that Python has. By default `utf-8`.
        header (bool): With False, the file has no header, and its columns are `column1`, `column2` and so on.
        columns (str | Sequence[str]): The column names of a file without a header.
        group (str | Sequence[str] | Mapping): Labels to merge into one class, as in `"Flood=*Flood,Slowloris"`.
            `"Normal="` makes a class of the rows with an empty label.
        undersample (int | str): The most rows to keep of a class, or a multiple of the smallest class, as in `"10x"`.
        split (str): `"distinct"`, the default, keeps identical rows on one side of a split, and `"rows"` does not.
        seed (int): The seed of the undersampling. By default 0.
        ipv4_only (bool): Whether to read only IPv4 packets, and no IPv6, PPPoE or MPLS. By default False.

    Examples:
        >>> len(load_data("digits").test)
        360
    """
    name = source if isinstance(source, str | PathLike) else one_name(source)
    return as_data(name, options=validated(TableOptions, options, "data option"))


def as_data(
    data: DataLike,
    val: DataLike | None = None,
    test: DataLike | None = None,
    options: TableOptions | None = None,
    readings: Mapping[str, TableOptions] | None = None,
    text_columns: tuple[str, ...] | None = None,
    labels_optional: bool = False,
) -> Data:
    """Convert any accepted form of data to `Data`, and attach separate validation and test sets.

    `readings` are an artifact's: how it read each table that it was trained on, by the file's digest. `text_columns` is
    set for a model that takes texts, to the columns in which it last found them.
    """
    options = options or TableOptions()
    joined = _single_set(data, options, readings or {}, text_columns, labels_optional)
    is_text = joined.kind == "text"
    # The separate sets are read as the main one was.
    held_options = options if is_text else joined.spelling()
    held_columns = (text_columns or ()) if is_text else None
    held_readings = {"": joined.reading.options} if joined.reading else {}
    for part, source in (("val", val), ("test", test)):
        if source is not None:
            other = _single_set(source, held_options, held_readings, held_columns)
            other = _numbered_like(joined, listed_classes(data), other, listed_classes(source))
            if other.kind != joined.kind and (other.reading or joined.reading or is_text):
                raise PrunelabError(f"{other.source} is not the same kind of data as {joined.source}.")
            samples = getattr(other, part) or other.main
            if not other.labelled:
                joined = replace(joined, unlabelled_parts=joined.unlabelled_parts | {part})
            joined = replace(joined, val=samples) if part == "val" else replace(joined, test=samples)
            joined = replace(joined, classes=other.classes) if joined.reading or not joined.labelled else joined
    return joined


def _numbered_like(main: Data, main_listed: Classes, other: Data, other_listed: Classes) -> Data:
    """Return `other` with its classes numbered as in `main`. The listed names are those that a Dataset keeps."""
    if other.reading or not main.labelled or not other.labelled or (main.kind == "text" and not main.classes):
        return other.labelled_as(main.classes)
    names = main.classes or main_listed
    # A Dataset's names count only against names that it shares, since "0 - zero" may well be the class "0".
    if not other.classes and other_listed and set(other_listed) & set(names or ()):
        other = replace(other, classes=other_listed)
    if names or not other.classes:
        return other.labelled_as(names)
    numbers = tuple(map(str, range(main.class_count)))
    if set(other.classes) <= set(numbers):
        return other.labelled_as(numbers)
    if len(other.classes) < len(numbers):
        raise PrunelabError(
            f"{main.source} has {len(numbers)} classes without names, and {other.source} has only "
            f"{listing(other.classes, 10)}, so they cannot be matched. Name its classes by their numbers."
        )
    return other


def _single_set(
    data: DataLike,
    options: TableOptions,
    readings: Mapping[str, TableOptions],
    text_columns: tuple[str, ...] | None,
    labels_optional: bool = False,
) -> Data:
    if isinstance(data, Data):
        reading = data.reading
        if reading is None:
            return data
        own, earlier = reading.options, _latest(readings) or reading.options
        has_other_frames = any(each.ipv4_only > own.ipv4_only for each in readings.values())
        has_other_columns = own.left_out != earlier.left_out and own.unused != earlier.unused
        is_alike = own.rules == earlier.rules and not has_other_frames and not has_other_columns
        if is_alike and readings.get(reading.digest, own) == own:
            return data
        again = _read_table(reading.path, reading.asked, readings, labels_optional)
        return again if data.val is None and data.test is None else _with_held_parts(again, data)
    if not isinstance(data, str | PathLike):
        return from_python(data)
    path = Path(data).expanduser()
    if path.suffix.lower() in YAML_ENDINGS:
        return _read_images(path, str(data), options)
    if len(named_in(path)) > 1 and not os.path.exists(path):  # noqa: PTH110
        if not holds_rows(path):
            raise PrunelabError(f"{data} names several data sets, and only tables or captures can be joined. Give one.")
    elif path.is_file() and text_columns is None and has_prompt_keys(path, options):
        return prompt_data(path, options)
    elif path.is_file() and (
        options.text or has_text_keys(path, options) or (text_columns is not None and holds_rows(path))
    ):
        return read_texts(path, options, text_columns or ())
    if holds_rows(path):
        return _read_table(path, options, readings, labels_optional)
    return _read_images(path, str(data), options)


def _with_held_parts(again: Data, earlier: Data) -> Data:
    """Attach an earlier reading's validation and test parts, with their labels grouped as the new reading's are."""
    assert again.reading is not None
    merged = class_names(
        dict.fromkeys(earlier.classes or (), 1), again.reading.options.group, again.reading.options.rules
    )
    names = tuple(dict.fromkeys(merged.values()))
    numbers = torch.tensor([names.index(merged[name]) for name in earlier.classes or ()])
    val, test = (part and replace(part, labels=numbers[part.labels]) for part in (earlier.val, earlier.test))
    reading = replace(again.reading, undersampling=None)
    held = Data(again.source, again.kind, val or test or again.main, val, test, names, reading)
    held = held.labelled_as(again.classes)
    return replace(again, val=held.val, test=held.test, classes=held.classes)


def _read_table(path: Path, options: TableOptions, readings: Mapping[str, TableOptions], labels_optional: bool) -> Data:
    remembered = readings.get(file_digest(path))
    if remembered:
        # Read any other way, the rows would split differently, and some that were trained on would be tested.
        asked = options.model_dump(exclude_unset=True, exclude={"seed", "categorical", "ipv4_only", "use", "rules"})
        if options.drop == remembered.unused:
            asked.pop("drop", None)
        overruled = [_flag(name) for name, value in asked.items() if value != getattr(remembered, name)]
        if overruled:
            warn(f"{path} is read as it was when the model was trained on it, whatever {listing(overruled)} says.")
        return read_rows(
            path, remembered.model_copy(update={"group": {}, "use": options.use}), remembered, labels_optional
        )
    return read_rows(path, options, _latest(readings), labels_optional)


def _latest(readings: Mapping[str, TableOptions]) -> TableOptions | None:
    """Return the last reading, with a column left out only if all leave it out: two models may be given one table."""
    if not readings:
        return None
    *others, last = readings.values()
    left_out = {key: kind for key, kind in last.left_out.items() if all(key in each.unused for each in others)}
    return last.model_copy(update={"left_out": left_out})


def _flag(option: str) -> str:
    return "`--no-header`" if option == "header" else f"`--{option.replace('_', '-')}`"


def _read_images(path: Path, name: str, options: TableOptions) -> Data:
    found = _read_files(path, name)
    given = sorted(options.model_fields_set - {"seed", "rules"})
    if given:
        raise PrunelabError(f"{_flag(given[0])} applies to tables and captures, and {name} is neither.")
    return found


def _read_files(path: Path, name: str) -> Data:
    if not path.exists():
        if name == "digits":
            return read_digits()
        if name not in DOWNLOADS:
            raise PrunelabError(f"There is no data at {path}. Give a path, or one of digits, {', '.join(DOWNLOADS)}.")
        path = downloaded(name)
    if path.is_dir():
        data = read_boxes(path) or read_cifar(path) or read_idx(path) or read_folders(path) or read_npy_pair(path)
    else:
        data = (
            read_npz(path)
            if path.suffix.lower() == ".npz"
            else read_boxes(path) or read_npy_pair(path) or read_idx(path)
        )
    if data is None:
        raise PrunelabError(
            f"{path} is not data that prunelab reads. Give a CSV, TSV, Parquet or .npz file, the folder that holds "
            "CIFAR batches or IDX files, a folder with one subfolder of images or captures for each class, or boxes "
            "as YOLO's data.yaml or COCO's folder."
        )
    return data


def unlabelled_images(path: Path) -> Iterator[tuple[Store, int, list[str | None]]]:
    """Yield chunks as (inputs, the first one's number from 1, each one's file if they come from a folder)."""
    if path.suffix.lower() == ".npz":
        data = read_npz(path, labelled=False)
        samples = data.test or data.main
        yield samples.store, 1, [None] * len(samples)
    elif path.suffix.lower() in EXTENSIONS:
        yield FolderStore(path.parent, [path.name]), 1, [None]
    elif path.is_dir() and (files := image_files(path, path)):
        for start in range(0, len(files), FILES_PER_CHUNK):
            chunk = files[start : start + FILES_PER_CHUNK]
            yield FolderStore(path, chunk), start + 1, list(chunk)
    else:
        raise PrunelabError(
            f"{path} is not a table, a capture, an image, an .npz file, or a folder of images or captures."
        )


def without_labels(source: object) -> Data | None:
    """Read a folder with images and no subfolders as unlabelled data. Return None for anything else."""
    if isinstance(source, str | PathLike) and is_folder(folder := Path(source).expanduser()):
        files = image_files(folder, folder)
        if files and not any("/" in file for file in files):
            samples = Samples.of(FolderStore(folder, files), torch.zeros(len(files), dtype=torch.long))
            reason = f"{folder} has no folders for classes."
            return Data(str(folder), "images", samples, labelled=False, no_classes=reason)
    return None
