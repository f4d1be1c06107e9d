"""A stream goes on past a bad row, and every other row gets the answer that it gets from a clean file."""

import json
import os
import threading
from contextlib import suppress

import pytest

import prunelab
from prunelab import PrunelabError
from tests.cli.test_pipes import LINES, TABLES, from_file, in_step, model  # noqa: F401
from tests.packets import packet_lines, write_lines

BAD = {
    "short": ("csv", b"0.5", "1 cells, and the header has 6"),
    "long": ("csv", b"1,2,80,tcp,0.5,Benign,7", "7 cells"),
    "a word": ("csv", b"1,fast,80,tcp,0.5,Benign", "rate is 'fast'"),
    "only words": ("csv", b"a,b,c,d,e,f", "not a number"),
    "bad bytes": ("csv", b"1,2,80,t\xe9p,0.5,Benign", "not text in utf-8"),
    "zeros": ("csv", b"1,2,80,\0\0\0,0.5,Benign", "not text in utf-8"),
    "an open quote": ("csv", b'1,2,80,"tcp,0.5,Benign', "quotation mark"),
    "a stray quote": ("csv", b'1,2,80,"t"cp,0.5,Benign', "quotation mark"),
    "endless": ("csv", b"1" * 4_100_000, "2,000,000 characters"),
    "cut JSON": ("json", b'{"bytes": 1, "ra', "not a JSON object"),
    "a JSON list": ("json", b"[1]", "not a JSON object"),
    "a JSON word": ("json", b'{"rate": "fast"}', "rate is 'fast'"),
    "a JSON key's bytes": ("json", b'{"bytes": 1, "r\xe4te": 2}', "not text in utf-8"),
    "short Zeek": ("zeek", b"1\t2", "2 cells"),
    "short ARFF": ("arff", b"1,2", "not 6 values"),
    "sparse ARFF": ("arff", b"{1 2}", "sparse"),
}


def piped(folder, content):
    os.mkfifo(pipe := folder / "pipe")

    def send():
        with suppress(BrokenPipeError):
            pipe.write_bytes(content)

    threading.Thread(target=send, daemon=True).start()
    return pipe


def answers(artifact, source, **options):
    faults = {}
    found = prunelab.predict(artifact, source, on_bad_row=faults.__setitem__, **options)
    return [(each.row, each.label, pytest.approx(each.confidence, abs=1e-5)) for each in found], faults


def encoded(lines):
    return [f"{line}\n".encode() for line in lines]


@pytest.fixture(scope="module")
def clean(model, tmp_path_factory):  # noqa: F811
    """The model, and its answers to the clean file."""
    artifact = prunelab.load(model)
    return artifact, from_file(artifact, write_lines(tmp_path_factory.mktemp("clean") / "t.csv", LINES))


@pytest.mark.parametrize("name", BAD)
def test_a_bad_row_keeps_its_number_and_costs_no_other_its_answer(name, clean, tmp_path, capsys):
    (artifact, expected), (kind, line, message) = clean, BAD[name]
    lines = encoded(TABLES[kind])
    after_fourth = len(lines) - 8 - (kind == "zeek")
    lines.insert(after_fourth, line + b"\n")
    found, faults = answers(artifact, piped(tmp_path, b"".join(lines)))
    assert found == [(row + (row > 4), *answer) for row, *answer in expected]
    assert (list(faults), message in faults[5]) == ([5], True)
    assert "row 5 gets no answer" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a word", "an open quote"])
def test_the_row_after_a_bad_one_is_answered_at_once(name, clean, tmp_path):
    pieces = [*encoded(LINES[:2]), BAD[name][1] + b"\n", *encoded(LINES[2:4])]
    assert [row for row, *_ in in_step(clean[0], tmp_path / "pipe", pieces, [0, 1, 0, 1, 1])] == [1, 3, 4]


def test_a_stream_may_be_joined_in_the_middle_of_a_line(clean, tmp_path):
    found, faults = answers(clean[0], piped(tmp_path, b"".join(encoded(TABLES["json"]))[9:]))
    assert (found, list(faults)) == (clean[1][1:], [1])


def test_bad_packets_are_each_named(tmp_path):
    header, *rows = packet_lines({"Benign": 30, "Scan": 30})
    artifact = prunelab.train("mlp:4", table := write_lines(tmp_path / "t.csv", [header, *rows]), steps=2).artifact
    wrong = {2: ("payload", "0x0g"), 3: ("srcip", "ten"), 60: ("sport", "70000")}
    for number, (column, text) in wrong.items():
        cells = dict(zip(header.split(","), rows[number - 1].split(","), strict=True))
        rows[number - 1] = ",".join((cells | {column: text}).values())
    found, faults = answers(artifact, piped(tmp_path, b"".join(encoded([header, *rows]))))
    assert found == [each for each in from_file(artifact, table) if each[0] not in wrong]
    assert {row: fault.split(",")[0] for row, fault in faults.items()} == {
        row: f"{column} is {text!r}" for row, (column, text) in wrong.items()
    }


SAVED = {
    "a title that names a column": ["rate", "Port:,eth0", "", *LINES],
    "units, and joined files": [
        LINES[0],
        "B,1/s,,,-,",
        *LINES[1:7],
        "\ufeff" + LINES[0].upper(),
        "B,1/s,,,-,",
        *LINES[7:],
    ],
    "empty rows": [LINES[0], "", ",,,,,", "  ", *LINES[1:]],
    "a line break in the first cell": [f"note,{LINES[0]}", *(f'"two\nlines",{line}' for line in LINES[1:])],
    "quotes and spaces": [
        ";".join(f'"{cell}"' for cell in line.split(",")) + " " * bool(n) for n, line in enumerate(LINES)
    ],
}


@pytest.mark.parametrize("way", SAVED)
def test_a_pipe_and_a_file_are_read_alike(way, clean, tmp_path):
    (file := tmp_path / "t.csv").write_bytes(b"".join(encoded(SAVED[way])))
    assert answers(clean[0], piped(tmp_path, file.read_bytes())) == answers(clean[0], file) == (clean[1], {})


def test_a_stream_without_a_header_may_start_with_half_a_row(clean, tmp_path):
    content = b"".join(encoded([LINES[1][-9:], *LINES[2:]]))
    found, faults = answers(clean[0], piped(tmp_path, content), columns=LINES[0])
    assert (found, list(faults)) == (clean[1][1:], [1])


def test_columns_that_change_their_order_are_not_misread(clean, tmp_path):
    turned = [",".join(line.split(",")[::-1]) for line in LINES]
    found = prunelab.predict(clean[0], piped(tmp_path, b"".join(encoded([*LINES[:2], *turned]))))
    assert next(found).row == 1
    with pytest.raises(PrunelabError, match="another order"):
        next(found)


def test_an_overflow_costs_only_its_row(tmp_path):
    table = write_lines(tmp_path / "t.csv", ["a,label", *(f"{n % 7 / 8 + 1},{'xy'[n % 2]}" for n in range(40))])
    artifact = prunelab.train("mlp:4", table, steps=1).artifact
    artifact.model.register_forward_hook(lambda _, inputs, scores: scores / (inputs[0] < 10))
    found, faults = answers(artifact, piped(tmp_path, b"a\n1\n1e30\n1.5\n"))
    assert ([row for row, *_ in found], list(faults)) == ([1, 3], [2])


def test_the_command_counts_bad_rows_and_does_not_name_them_all(cli, model, tmp_path):  # noqa: F811
    pipe, out = piped(tmp_path, b"".join(encoded([LINES[0], *["0.5"] * 150, *LINES[1:]]))), tmp_path / "new" / "p.csv"
    result = cli("predict", model, pipe, "--out", out, "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (2, {"out": str(out), "rows": 12, "bad_rows": 150})
    assert [line.split(",")[0] for line in out.read_text().splitlines()[1:]] == list(map(str, range(151, 163)))
    assert (len(result.stderr.splitlines()), "in all: 150" in result.stderr) == (12, True)


@pytest.mark.parametrize(
    ("suffix", "lines", "message"),
    [
        ("typo", LINES, "not an artifact"),
        ("", [], "has no rows"),
        ("", [LINES[0], "0.5"], "no rows that can be read"),
        ("", ["x,y", "a,b"], "none of the columns"),
        ("", ['{"x": 1}'], "none of the columns"),
        ("", [line.partition(",")[2] for line in LINES], "no column bytes"),
    ],
)
def test_a_failure_before_the_first_answer_leaves_the_output_alone(cli, model, tmp_path, suffix, lines, message):  # noqa: F811
    (out := tmp_path / "old.csv").write_text("earlier verdicts\n")
    result = cli("predict", f"{model}{suffix}", piped(tmp_path, b"".join(encoded(lines))), "--out", out, "--force")
    assert (result.exit_code, message in result.stderr, out.read_text()) == (2, True, "earlier verdicts\n")
