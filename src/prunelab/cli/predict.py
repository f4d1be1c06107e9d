import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Exit, Option

from prunelab.cli.command import MISTAKE
from prunelab.cli.flags import Common, TableFormatFlags
from prunelab.support.files import as_text
from prunelab.support.output_paths import require_apart, require_free_file, writing

if TYPE_CHECKING:
    from prunelab.api.predict import Prediction


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="An artifact folder.")],
    inputs: Annotated[
        Path, Argument(metavar="INPUT", help="A table, captures, images, texts or an .npz file; - for a pipe.")
    ],
    *,
    out: Annotated[Path | None, Option(help="Write to this file instead of stdout.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing file.")] = False,
    base: Annotated[str | None, Option(help="file.py:factory, for an artifact of your own class.")] = None,
    table_format: TableFormatFlags,
    common: Common,
) -> None:
    """Classify each row, packet, image or text, as CSV with the columns row, label and confidence."""
    import prunelab
    from prunelab.api.seeding import seeded
    from prunelab.artifact import load
    from prunelab.data.tables.pipe import is_pipe

    inputs = inputs.expanduser()
    is_piped = is_pipe(inputs)
    if out is not None:
        out = out.expanduser()
        require_apart(out, [model, inputs, base])
        require_free_file(out, force)
    bad_rows = 0

    def count_bad_row(row: int, fault: str) -> None:
        nonlocal bad_rows
        bad_rows += 1

    with seeded(common.seed, common.threads, common.device) as device:
        artifact = load(model, base)
        found = prunelab.predict(artifact, inputs, device=device, on_bad_row=count_bad_row, **table_format.given())
        # Nothing is printed, and no file is touched, until there is an answer.
        predictions: Iterator[Prediction] = chain(list(islice(found, 1)), found)
        with _destination(out, is_piped) as stream:
            if is_piped:
                predictions = _flushed(predictions, stream)
            if common.json and out is None:
                _write_json(predictions, stream)
            else:
                more = [] if is_piped or inputs.is_file() else ["file"]
                if artifact.manifest.familiar:
                    more.append("unfamiliar")
                rows = _write_csv(predictions, stream, more)
    if common.json and out is not None:
        print(json.dumps({"out": str(out), "rows": rows} | ({"bad_rows": bad_rows} if is_piped else {})))
    if bad_rows:
        raise Exit(MISTAKE)


@contextmanager
def _destination(out: Path | None, is_piped: bool) -> Iterator[TextIO]:
    """Open the output. The answers to a pipe are written in place, since it may end only by Ctrl-C."""
    if out is None:
        yield sys.stdout
        return
    if is_piped:
        out.parent.mkdir(parents=True, exist_ok=True)
    with (
        nullcontext(out) if is_piped else writing(out) as place,
        place.open("w", encoding="utf-8", newline="") as stream,
    ):
        yield stream


def _flushed(predictions: Iterable["Prediction"], stream: TextIO) -> Iterator["Prediction"]:
    """Flush each answer before waiting for the next."""
    for each in predictions:
        yield each
        stream.flush()


def _write_csv(predictions: Iterable["Prediction"], stream: TextIO, more: list[str]) -> int:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["row", "label", "confidence", *more])
    rows = 0
    for each in predictions:
        cells = {"file": as_text(each.file or ""), "unfamiliar": int(bool(each.unfamiliar))}
        writer.writerow([each.row, as_text(each.label), f"{each.confidence:.4f}", *map(cells.get, more)])
        rows += 1
    return rows


def _write_json(predictions: Iterable["Prediction"], stream: TextIO) -> None:
    stream.write('{"predictions": [')
    for number, each in enumerate(predictions):
        entry = {key: value for key, value in asdict(each).items() if value is not None or key == "file"}
        stream.write(", " * bool(number) + json.dumps(entry))
    stream.write("]}\n")
