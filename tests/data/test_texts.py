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
