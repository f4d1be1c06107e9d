"""A capture or a table that comes through a pipe, in chunks of whatever has arrived."""

import io
import json
import os
import queue
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

from prunelab.console import collected_warnings, warn
from prunelab.data.tables.capture_file import MAGIC, records_in
from prunelab.data.tables.captures import PacketCounts, chunk_of, packets_of, report_tallies
from prunelab.data.tables.chunks import Chunk, Source
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.formats import arff_rows, format_of, json_rows, zeek_rows
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.reading import open_source
from prunelab.data.tables.table_file import ROWS_PER_CHUNK
from prunelab.data.tables.tidying import FIRST_LINES, NoRowsError, decoded_lines
from prunelab.errors import PrunelabError
from prunelab.scratch import scratch_folder

Item = TypeVar("Item")

STDIN = Path("-")


def is_pipe(path: Path) -> bool:
    return path == STDIN or path.is_fifo()


def piped_chunks(
    path: Path, asked: TableOptions, earlier: TableOptions, columns: Collection[str], only: Collection[str] | None
) -> Iterator[Chunk]:
    """Yield chunks as they arrive. A table's header is its first line with one of `columns`. See `open_source`."""
    # The thread that reads may still be waiting when the program ends, so it gets a stream that nothing else closes.
    stream = os.fdopen(os.dup(0), "rb") if path == STDIN else path.open("rb")
    name = Path("stdin") if path == STDIN else path
    if stream.peek(4)[:4] not in MAGIC:
        lines = decoded_lines(text := io.TextIOWrapper(stream, asked.encoding, newline=""), name, asked.encoding)
        yield from _rows(name, _then_closed(_whole_rows(lines), text), asked, earlier, columns, only)
        return
    options, tally, is_told = asked.over(earlier), PacketCounts(), False
    packets = packets_of(_then_closed(records_in(stream, name), stream), name, tally, options.ipv4_only)
    for batch in arriving_batches(packets):
        if tally.cut and not is_told and "payload" not in options.drop:
            is_told = True
            warn(
                f"{name}: the capture's snap length cuts packets short, and the rest of their payloads counts as zeros."
            )
        yield chunk_of(batch, name, None, options.drop)
    report_tallies(name, {name: None}, {name: tally}, options)


def _then_closed(items: Iterable[Item], stream: IO[Any]) -> Iterator[Item]:
    with stream:
        yield from items


def arriving_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield lists of the items that have arrived so far. An error is raised after the items before it."""
    waiting: queue.Queue[Item | Exception] = queue.Queue(ROWS_PER_CHUNK)

    def read() -> None:
        try:
            for item in items:
                waiting.put(item)
            waiting.put(StopIteration())
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=copy_context().run, args=[read], daemon=True).start()
    while True:
        arrived = [waiting.get()]
        with suppress(queue.Empty):
            while len(arrived) < ROWS_PER_CHUNK:
                arrived.append(waiting.get_nowait())
        if batch := [each for each in arrived if not isinstance(each, Exception)]:
            yield batch
        if isinstance(last := arrived[-1], StopIteration):
            return
        if isinstance(last, Exception):
            raise last


def _rows(
    name: Path,
    lines: Iterator[str],
    asked: TableOptions,
    earlier: TableOptions,
    columns: Collection[str],
    only: Collection[str] | None,
) -> Iterator[Chunk]:
    """Read each batch of lines as a file of its own, below the lines that the table began with."""
    header, first = _split_header(lines, asked, earlier, columns)
    # The copy is in UTF-8.
    asked, done, warned = asked.model_copy(update={"encoding": "utf-8"}), 0, set[str]()
    with scratch_folder() as folder:
        for batch in arriving_batches(chain(first, lines)):
            (file := folder / "rows.csv").write_text("".join([*header, *batch]), encoding="utf-8", newline="")
            with collected_warnings() as warnings:
                chunks = _read(partial(open_source, file, asked, earlier, False, only), file, name, done)
            for message in (each.replace(str(file), str(name)) for each in warnings):
                if (kind := re.sub(r"[\d,]+", "", message)) not in warned:
                    warned.add(kind)
                    warn(f"{message} This is from row {done + 1:,} on, and is not said again.")
            for chunk in chunks:
                store = replace(chunk.store, source=str(name)) if isinstance(chunk.store, ColumnStore) else chunk.store
                yield replace(chunk, store=store, file=name, numbers=chunk.numbers + done)
            done += sum(len(chunk.numbers) for chunk in chunks)
            if not header and format_of(first) is json_rows:
                # An empty row with the first one's keys, since JSON leaves out what is missing.
                header = [json.dumps(json.loads(first[0], object_hook=_emptied)) + "\n"]
    if not done:
        raise PrunelabError(f"{name} has no rows.")


def _emptied(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value if isinstance(value, dict) else None for key, value in row.items()}


def _read(opened: Callable[[], tuple[Source, TableOptions]], file: Path, name: Path, done: int) -> list[Chunk]:
    try:
        return list(opened()[0].chunks())
    except NoRowsError:
        return []
    except PrunelabError as error:
        message = re.sub(r", row (\d+)", lambda found: f", row {int(found[1]) + done}", str(error), count=1)
        message = re.sub(r", line \d+", f", after row {done}", message, count=1) if done else message
        raise PrunelabError(message.replace(str(file), str(name))) from error


def _whole_rows(lines: Iterator[str]) -> Iterator[str]:
    """Join lines into rows of CSV, each of which goes on for as long as a quoted cell is open."""
    for line in lines:
        row = line
        while re.search(r'(^|[,;|])"', row) and not row.startswith(("{", "%", "#")) and row.count('"') % 2:
            if (more := next(lines, None)) is None:
                break
            row += more
        yield row


def _split_header(
    lines: Iterator[str], asked: TableOptions, earlier: TableOptions, columns: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the lines up to the header's end, and any row that had to be read to find that end."""
    seen: list[str] = []
    for line in filter(str.strip, lines):
        seen.append(line)
        kind, cells = format_of(seen), {column_key(cell.strip().strip('"')) for cell in re.split(r"[,;\t|]", line)}
        if kind is json_rows:
            return [], seen
        if kind is zeek_rows and not line.startswith("#"):
            return seen[:-1], [line]
        if line.strip().lower().startswith("@data") if kind is arff_rows else not kind and cells & set(columns):
            return seen, []
        if not kind and (not asked.has_header or (len(cells) > 1 and earlier.columns)):
            return [], seen
        if not kind and len(seen) == FIRST_LINES:
            break
    # With no header that names a column of the model's, reading these lines as a file says what is wrong.
    return [], seen
