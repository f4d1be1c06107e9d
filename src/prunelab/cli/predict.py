import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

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
    pass_columns: Annotated[
        list[str] | None, Option("--pass", metavar="COLUMN", help="Copy a column of a table, such as an id or a time.")
    ] = None,
    table_format: TableFormatFlags,
    common: Common,
) -> None:
    """Classify each row, packet, image or text, as CSV with the columns row, label and confidence.

    A detector adds alarm, and a capture each packet's time and five-tuple.
    """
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
        reading = {"on_bad_row": count_bad_row, "pass_columns": pass_columns or (), **table_format.given()}
        found = prunelab.predict(artifact, inputs, device=device, **reading)
        # Nothing is printed, and no file is touched, until there is an answer.
        first = list(islice(found, 1))
        predictions: Iterator[Prediction] = chain(first, found)
        with _destination(out, is_piped) as stream:
            if is_piped:
                predictions = _flushed(predictions, stream)
            if not common.json or out is not None:
                rows = _write_csv(predictions, stream, _columns(first, not (is_piped or inputs.is_file())))
            elif is_piped:
                stream.writelines(f"{_as_json(each)}\n" for each in predictions)
            else:
                _write_json(predictions, stream)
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


def _entries(prediction: "Prediction") -> dict[str, Any]:
    own = {key: value for key, value in vars(prediction).items() if value is not None or key == "file"}
    del own["passed"]
    return own | prediction.passed


def _columns(first: list["Prediction"], has_files: bool) -> list[str]:
    """Return the names of the CSV's columns, from the first prediction if there is one."""
    left_out = {"new_values"} if has_files else {"new_values", "file"}
    names = _entries(first[0]) if first else ["row", "label", "confidence", "file"]
    return [name for name in names if name not in left_out]


def _write_csv(predictions: Iterable["Prediction"], stream: TextIO, columns: list[str]) -> int:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(as_text, columns))
    rows = 0
    for each in predictions:
        entries = _entries(each)
        writer.writerow(_cell(entries[name]) for name in columns)
        rows += 1
    return rows


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    # A flag is 0 or 1.
    return f"{value:d}" if isinstance(value, int) else as_text(value or "")


def _as_json(prediction: "Prediction") -> str:
    return json.dumps(_entries(prediction))


def _write_json(predictions: Iterable["Prediction"], stream: TextIO) -> None:
    stream.write('{"predictions": [')
    for number, each in enumerate(predictions):
        stream.write(", " * bool(number) + _as_json(each))
    stream.write("]}\n")
