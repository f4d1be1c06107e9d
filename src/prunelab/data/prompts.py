"""Texts for a model that generates: plain text, prompts with or without completions, and chats.

Each is a `TextStore`. A row of two is a prompt with its completion, and `columns` says what a row of one is.
"""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunelab.data.dataset import Data, Samples
from prunelab.data.tables.formats import json_records, without_bad_lines
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.table_file import first_lines
from prunelab.data.texts import JSON_LINES, TextStore, read_texts, suffix_of, text_lines
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing

PAIR, CHAT, PROMPT, TEXT = FORMS = ("prompt", "completion"), ("messages",), ("prompt",), ("text",)
ACCEPTED = "a .txt file, or JSON Lines with `text`, with `prompt` and `completion`, or with `messages`"
# A passage of so many characters has nearly 512 tokens of English. A short file is cut into at least so many.
PASSAGE, FEWEST_PASSAGES = 1900, 20


def prompt_data(source: Any, options: TableOptions) -> Data:
    """Read a file, or a list of texts, of pairs or of dicts."""
    if isinstance(source, str | PathLike):
        return _read(Path(source).expanduser(), options)
    if isinstance(source, Data) and source.kind == "text":
        return source
    items = list(source) if isinstance(source, Iterable) and not isinstance(source, torch.Tensor) else []
    records = [_as_record(each) for each in items]
    if not records or None in records:
        raise PrunelabError(f"A model that generates needs texts: {ACCEPTED}, or a list of such dicts.")
    return _from_records("the texts", {n: each for n, each in enumerate(records, 1) if each is not None}, options)


def has_prompt_keys(path: Path, options: TableOptions) -> bool:
    """Say whether this is JSON Lines of completions or chats, which only a model that generates can use."""
    if suffix_of(path) not in JSON_LINES or options.text or options.label:
        return False
    found = without_bad_lines(path, json_records(first_lines(path, options.encoding)))
    keys = {column_key(key) for _, record in found for key in record}
    return "label" not in keys and (keys.issuperset(PAIR) or keys.issuperset(CHAT))


def _read(path: Path, options: TableOptions) -> Data:
    if not path.is_file():
        raise PrunelabError(f"There is no file {path}. Give {ACCEPTED}.")
    if suffix_of(path) in (".txt", ".md", ".raw"):
        passages = _passages("\n".join(text_lines(path, options)))
        return _as_data(str(path), dict(enumerate(((each,) for each in passages), 1)), TEXT)
    if suffix_of(path) not in JSON_LINES:
        table = read_texts(path, options, PAIR, labelled=False).main.store
        assert isinstance(table, TextStore)
        rows = (dict(zip(table.columns, row, strict=True)) for row in table.texts)
        return _from_records(str(path), dict(zip(table.numbers.tolist(), rows, strict=True)), options)
    found = without_bad_lines(path, json_records(text_lines(path, options)))
    return _from_records(str(path), dict(found), options)


def _passages(text: str) -> list[str]:
    """Cut a text into passages, each at its last line break, or if that is early, at its last space.

    >>> _passages("one two three\\n" * 40)[:2]
    ['one two three\\none two three\\n', 'one two three\\none two three\\n']
    """
    size = max(min(PASSAGE, len(text) // FEWEST_PASSAGES), 16)
    found = re.findall(
        rf"(?s).{{1,{size}}}\Z|.{{{size // 2},{size - 1}}}\n|.{{{size // 2},{size}}}(?= )|.{{{size}}}", text
    )
    return [each for each in found if each.strip()]


def _as_record(item: object) -> Mapping[str, Any] | None:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, str) for each in item):
        return dict(zip(PAIR, item, strict=True))
    return item if isinstance(item, Mapping) else None


def _from_records(source: str, given: Mapping[int, Mapping[str, Any]], options: TableOptions) -> Data:
    records = {number: {column_key(key): value for key, value in each.items()} for number, each in given.items()}
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    columns = next((form for form in ([options.text] if options.text else FORMS) if set(form) <= set(keys)), None)
    if records and (columns is None or len(columns) > 2):
        raise PrunelabError(
            f"{source} has the keys {listing(keys, 12)}. Give {ACCEPTED}, or name the prompt's and the completion's "
            "with `--text`."
        )
    columns = columns or TEXT
    is_chat = any(isinstance(record.get(columns[0]), list) for record in records.values())
    rows: dict[int, tuple[str, ...]] = {}
    for number, record in records.items():
        cells = [record.get(key) for key in columns]
        if not cells[0]:
            continue
        if is_chat or columns == CHAT:
            rows[number] = (_chat(cells, f"{source}, line {number}"),)
        elif any(isinstance(cell, list) for cell in cells):
            raise PrunelabError(f"{source}, line {number}: the prompt is a text, so its completion must be one too.")
        else:
            rows[number] = tuple("" if cell is None else str(cell) for cell in cells)
    if 0 < len(rows) < len(records):
        warn(f"{source}: {len(records) - len(rows):,} of {len(records):,} rows have no {columns[0]}, and are left out.")
    return _as_data(source, rows, CHAT if is_chat else columns)


def _chat(cells: list[Any], place: str) -> str:
    """Join lists of messages into one, as JSON."""
    messages = [message for cell in cells if cell for message in (cell if isinstance(cell, list) else [cell])]
    for message in messages:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise PrunelabError(f"{place}: a chat is a list of messages, each with a text for `role` and `content`.")
    return json.dumps([message | {"role": message["role"].strip().lower()} for message in messages])


def _as_data(source: str, rows: Mapping[int, tuple[str, ...]], columns: tuple[str, ...]) -> Data:
    if not rows:
        raise PrunelabError(f"{source} has no texts.")
    store = TextStore(list(rows.values()), np.array(list(rows)), columns)
    samples = Samples.of(store, torch.zeros(len(rows), dtype=torch.long))
    return Data(source, "text", samples, labelled=False, no_classes=f"{source} has texts to generate, and no classes.")
