"""Texts, as users save them."""

import csv
import gzip
import json

import pandas as pd
import pytest

import prunelab

TEXTS = ['"Great" he said', "it's, well; fine", 'a 12" record', '"open', "NA", 'closed"', "naïve", "0042"]
LABELS = ["good", "bad"] * 4
ROWS = list(zip(TEXTS, LABELS, strict=True))


def quoted(delimiter, encoding="utf-8", above=()):
    def write(file):
        with file.open("w", newline="", encoding=encoding) as stream:
            csv.writer(stream, delimiter=delimiter).writerows([*above, [" Text", "LABEL"], *ROWS, []])

    return write


def unquoted(file):
    file.write_bytes(gzip.compress("".join(f"{a}\t{b}\n" for a, b in [("text", "label"), *ROWS]).encode()))


FILES = {
    "a.csv": quoted(","),
    "semicolons.CSV": quoted(";", "utf-8-sig", [["Reviews"], []]),
    "quoted.tsv": quoted("\t"),
    "glue.tsv.gz": unquoted,
    "a.jsonl": lambda file: file.write_text("\n\n".join(json.dumps({"Text": a, "label": b}) for a, b in ROWS)),
    "a.parquet": lambda file: pd.DataFrame(ROWS, columns=["text", "label"]).to_parquet(file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_texts(name, tmp_path):
    FILES[name](tmp_path / name)
    data = prunelab.load_data(tmp_path / name, text="text")
    assert [text for (text,) in data.main.store.texts] == TEXTS
    assert [data.classes[label] for label in data.main.labels] == LABELS


def test_pairs_scores_and_empty_texts(tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text('b,a,score\nx,"two\nlines",2.5\n,y,1\n')
    data = prunelab.load_data(file, text="a,b")
    assert (data.main.store.texts, data.main.store.scores.tolist()) == ([("two\nlines", "x"), ("y", "")], [2.5, 1])
    assert (data.labelled, "1 of 2 texts are empty" in capsys.readouterr().err) == (False, True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,label\ngood,1\n", "has no column text. Its columns are review, label"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "line 2, is not a JSON object"),
        ("a.txt", "\n \n", "has no texts"),
    ],
)
def test_a_mistake_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(prunelab.PrunelabError, match=message):
        prunelab.load_data(tmp_path / name, text="text")


def texts_in(file, **options):
    return [text for (text,) in prunelab.load_data(file, **options).main.store.texts]


@pytest.mark.parametrize(
    "rows",
    [
        [["text"], *([f"good; {number}"] for number in range(9)), [""], ["a, b\nc"]],
        [["text", "label"], *([f"good {number}", "0"] for number in range(9)), ['a "b"\tc', "1"]],
    ],
)
def test_a_separator_in_a_text_is_not_the_files(rows, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    assert texts_in(tmp_path / "a.csv", text="text") == [row[0] for row in rows[1:]]


def test_one_column_below_a_spreadsheets_hint_and_with_blank_lines(tmp_path):
    (tmp_path / "a.csv").write_text("sep=,\ntext\ngood; yes\n   \n\nbad\n")
    assert texts_in(tmp_path / "a.csv", text="text") == ["good; yes", "bad"]


def test_a_txt_file_is_a_table_only_if_it_has_the_columns_named(tmp_path):
    (tmp_path / "lines.txt").write_text("good, I think\nbad\n")
    (tmp_path / "table.txt").write_text("Review\tstars\ngood\t1\nbad\t0\n")
    assert texts_in(tmp_path / "lines.txt", text="review", label="stars") == ["good, I think", "bad"]
    assert texts_in(tmp_path / "table.txt", text="review") == ["good", "bad"]


def test_a_score_beside_one_text_is_no_label(tmp_path):
    (tmp_path / "a.csv").write_text("text,score\ngood,-3\nbad,12\n")
    assert not prunelab.load_data(tmp_path / "a.csv", text="text").main.store.has_labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"text": ["a", "b"]}', "line 1: text holds several"),
        ("a.txt", "good\n".encode("utf-16-le"), "utf-16"),
    ],
)
def test_what_is_no_text_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(prunelab.PrunelabError, match=message):
        texts_in(tmp_path / name, text="text")
