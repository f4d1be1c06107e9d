"""Captures and packet tables as sources of rows. Importing this module registers them."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from prunelab.data.tables.chunks import Chunk, Source
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.scaling import PACKET_FIELDS, kept_features
from prunelab.data.tables.sources import (
    FileFormat,
    NoLabelsError,
    TableLayout,
    arriving_batches,
    register_source,
    then_closed,
)
from prunelab.intrusion.captures import (
    MAGIC,
    PASSED,
    Captures,
    PacketCounts,
    capture_files,
    chunk_of,
    packets_of,
    records_in,
    report_tallies,
)
from prunelab.intrusion.packet_table import ADDRESSES, COLUMNS, NUMBERS, PacketTable, is_packet_table
from prunelab.support.console import warn
from prunelab.support.errors import listing, unknown


def _completed(options: TableOptions, screens: bool) -> TableOptions:
    """Refuse an unknown field. If this reading `screens`, leave out the addresses that the options do not ask for."""
    kept_features(options.drop)
    if not screens:
        return options
    usable = [name for name, features in PACKET_FIELDS.items() if features]
    for name in set(options.use) - {*usable, "all"}:
        raise unknown("packet field in `--use`:", name, usable)
    unasked = [name for name in ADDRESSES if not options.asks_for(name, "addresses")]
    if "addresses" in options.drop or set(unasked) <= set(options.drop):
        return options
    fields = ["addresses"] if len(unasked) == len(ADDRESSES) else unasked
    return options.model_copy(update={"left_out": dict.fromkeys(fields, "addresses")})


def _open_captures(path: Path, options: TableOptions, labelled: bool) -> Source:
    captures = Captures(path, options, passes=not labelled)
    loose = [file.name for file, label in captures.labels.items() if label is None]
    if labelled and loose:
        raise NoLabelsError(f"{listing(loose)} has no label. Put captures in one folder for each label.")
    return captures


def _piped_capture(stream: IO[bytes], name: Path, options: TableOptions) -> Iterator[Chunk]:
    tally = PacketCounts()
    warns_of_cuts = "payload" not in options.drop
    packets = packets_of(then_closed(records_in(stream, name), stream), name, tally, options.ipv4_only)
    for batch in arriving_batches(packets):
        if tally.cut and warns_of_cuts:
            warns_of_cuts = False
            warn(
                f"{name}: the capture's snap length cuts packets short, and the rest of their payloads counts as zeros."
            )
        yield chunk_of(batch, name, None, options.drop, options.ipv4_only, passes=True)
    report_tallies(name, {name: None}, {name: tally}, options)


register_source(FileFormat(capture_files, _completed, _open_captures, MAGIC, _piped_capture, PASSED))
register_source(TableLayout(is_packet_table, _completed, PacketTable, COLUMNS, tuple(NUMBERS)))
