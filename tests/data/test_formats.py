"""Zeek's escapes, ARFF's grammar, and the types that files declare."""

import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io.arff import loadarff

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data.loading import as_data
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.table_file import TableFile

STORED = Path(__file__).parent / "stored"


def opened(file, content):
    file.write_text(content, encoding="utf-8")
    return TableFile(file, TableOptions().over(None))


def cells(table):
    ((_, batch),) = table.chunks(list(table.columns.values()))
    return [[cell or "" for cell in column.to_pylist()] for column in batch.columns]


# A value as Zeek's two writers spell it.
TEXTS = {
    r"caf\xc3\xa9": "café",
    "café": "café",
    r"a\x09b": "a\tb",
    r"\x2d": "-",
    r"\x28empty)": "(empty)",
    "(empty)": "",
    "-": None,
    r"\\\\host\\x41": r"\\host\x41",
    r"\x00\xff": r"\x00\xff",
    r"\x23tag": "#tag",
}


def test_zeeks_escapes_give_what_its_json_gives(tmp_path):
    log = "#separator \\x09\n#fields\tn\ttext\n#types\tcount\tstring\n"
    log += "".join(f"1\t{escaped}\n" for escaped in TEXTS)
    lines = "".join(json.dumps({"n": 1, "text": text}) + "\n" for text in TEXTS.values())
    found = cells(opened(tmp_path / "a.log", log))
    assert found == cells(opened(tmp_path / "b.log", lines)) == [["1"] * 10, [each or "" for each in TEXTS.values()]]


def test_a_zeek_log_names_its_own_separators_and_markers(tmp_path):
    head = ["#separator \\x7c", "#set_separator|;", "#empty_field|EMPTY", "#unset_field|\\x3f"]
    head += ["#fields|names|flags|ts|peers|proto", "#types|set[string]|vector[bool]|time|set[addr]|enum"]
    rows = [r"a;b\x3bc;\x3f|T;?;F|1|EMPTY|-", "?|EMPTY|2|::1;::2|tcp"]
    table = opened(tmp_path / "a.log", "\n".join(head + rows))
    assert cells(table) == [["a,b;c,?", ""], ["true,null,false", ""], ["1", "2"], ["", "::1,::2"], ["-", "tcp"]]
    assert table.declared == {"ts": "time", "peers": "address", "proto": "category"}


ARFF = r"""% A comment
@RELATION some flows
@attribute	size	INTEGER [0, 9] % bytes
@attribute 'the port'{ '80', '443' }
@attribute seen date "yyyy-MM-dd HH:mm"
@attribute note string
@attribute class {1, 02}
@DATA % the rows
1.5,80,"2026-01-01 10:00",'50% of "it", it\'s',1 % a first comment
% 2,80,?,x,1
?, 443 , ? ,"two\nlines",02% it's, another
3,443,2026-01-02 10:00 ,'?',1
"""


def test_arff_comments_quotes_and_types(tmp_path):
    table = opened(tmp_path / "a.arff", ARFF)
    assert cells(table) == [
        ["1.5", "", "3"],
        ["80", "443", "443"],
        ["2026-01-01 10:00", "", "2026-01-02 10:00"],
        ['50% of "it", it\'s', "two\nlines", "?"],
        ["1", "02", "1"],
    ]
    assert table.declared == {"the_port": "category", "seen": "time", "class": "category"}


def test_arff_gives_what_scipy_reads(tmp_path):
    head = "@relation r\n@attribute size real\n@attribute port {22,80}\n@attribute class {'a b',c}\n@data\n"
    (file := tmp_path / "a.arff").write_text(head + "1.5,22,'a b'\n% c\n?,80,c\n-2e3,80,'a b'\n")
    data, (theirs, _) = load_data(file), loadarff(file)
    np.testing.assert_array_equal(data.main.store.columns["size"], theirs["size"])
    assert data.main.store.columns["port"].tolist() == theirs["port"].astype(str).tolist()
    assert [data.classes[label] for label in data.main.labels] == theirs["class"].astype(str).tolist()


@pytest.mark.parametrize("row", ["1 80 ? x 1", "1,80,?,'open,1", "1,80,?,x,1,{5}", "1,80,?,5%,1"])
def test_a_row_that_is_not_arff_is_named(tmp_path, row):
    with pytest.raises(PrunelabError, match="line 13: the row is not 5 values"):
        opened(tmp_path / "a.arff", ARFF + row)


def test_an_escaped_nul_is_text_and_a_raw_one_is_named(tmp_path):
    assert cells(opened(tmp_path / "a.jsonl", json.dumps({"name": "a\0"}))) == [["a\0"]]
    with pytest.raises(PrunelabError, match=r"a\.csv.*NUL from line 2"):
        opened(tmp_path / "a.csv", "name,n\na\0,1\n")


def test_parquet_declares_its_times(tmp_path):
    now = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    columns = {"at": [now], "day": [now.date()], "hour": [now.time()], "lasted": [now - now], "n": [1]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert TableFile(tmp_path / "a.parquet", TableOptions()).declared == dict.fromkeys(["at", "day", "hour"], "time")


@pytest.mark.parametrize("name", ["escapes.log", "comments.arff"])
def test_a_released_model_reads_its_training_file_as_it_did(name):
    """The expected figures are the release's own. It took escapes and comments as they stood."""
    file, artifact = STORED / name, prunelab.load(STORED / name.split(".")[0])
    expected = json.loads((STORED / "expected.json").read_text())[name]
    found = prunelab.evaluate(artifact, file)
    assert [found.samples, found.accuracy, found.macro_f1] == pytest.approx(expected["figures"])
    assert as_data(file, readings=artifact.manifest.readings).main.fingerprint() == expected["fingerprint"]
    confidences = [each.confidence for each in prunelab.predict(artifact, file)]
    assert confidences == pytest.approx(expected["confidences"], abs=1e-4)
    assert len(load_data(file).classes) == 2 < len(artifact.classes)
