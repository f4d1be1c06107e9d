"""Tables as security teams keep them. Each must give what the clean CSV gives."""

import gzip
import json

import numpy as np
import onnxruntime
import pytest
import torch

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data.tables.scaling import TablePreprocessing
from tests.c_models import Library

NAMES = ["duration", "id.resp_p", "proto", "local", "label"]
ROWS = [
    [
        "" if n == 5 else f"{n / 8}",
        f"{[53, 80, 443][n % 3]}",
        ["udp", "tcp"][n % 2],
        ["true", "false"][n % 5 > 0],
        ["Benign", "Web – XSS"][n % 2],
    ]
    for n in range(60)
]


def csv_text(rows=ROWS, names=NAMES, ending="\n"):
    return "".join(",".join(row) + ending for row in [names, *rows])


def zeek(rows, last="\t"):
    head = ["#separator \\x09", "#set_separator\t,", "#empty_field\t(empty)", "#unset_field\t-", "#path\tconn"]
    head += ["#fields\t" + "\t".join(NAMES[:-1]) + last + "label", f"#types\tinterval\tport\tenum\tbool{last}string"]
    cells = ([{"": "-", "true": "T", "false": "F"}.get(cell, cell) for cell in row] for row in rows)
    return "\n".join([*head, *("\t".join(row[:-1]) + last + row[-1] for row in cells), "#close\t2026-01-01\n"])


def json_lines(nested):
    def record(duration, port, proto, local, label):
        own = {"id": {"resp_p": int(port)}} if nested else {"id.resp_p": int(port)}
        return (
            own
            | {"proto": proto, "local": local == "true", "label": label}
            | ({"duration": float(duration)} if duration else {})
        )

    return "".join(json.dumps(record(*row)) + "\n" for row in ROWS)


def arff():
    head = [
        "% Flows",
        "@RELATION flows",
        *(f"@attribute '{name}' real" for name in NAMES[:-1]),
        "@attribute class {a, b}",
        "@data",
    ]
    return "\n".join(head + [", ".join([*(cell or "?" for cell in row[:-1]), f"'{row[-1]}'"]) for row in ROWS])


UNITS = [["s", "", "-", "", ""]]
SAVED = {
    "conn.log": (zeek(ROWS).encode(), {}),
    "joined.log.gz": (gzip.compress((zeek(ROWS[:20]) + zeek(ROWS[20:])).encode()), {}),
    "conn.log.labeled": (zeek(ROWS, last="   ").encode(), {}),
    "json.log": (json_lines(False).encode(), {}),
    "nested.jsonl": (json_lines(True).encode(), {}),
    "flows.arff": (arff().encode(), {}),
    "joined.csv": (
        csv_text(ROWS[:55]).encode("utf-8-sig") + csv_text(ROWS[55:], [n.upper() for n in NAMES]).encode("utf-8-sig"),
        {},
    ),
    "mixed.csv": ((csv_text(ROWS[:55], ending="\r\n") + csv_text(ROWS[55:]) + "\r").encode(), {}),
    "units.csv": ((csv_text(UNITS + ROWS[6:]) + csv_text(UNITS + ROWS[:6])).encode(), {}),
    "no-units.csv": (csv_text([["-"] * 5, *ROWS]).encode(), {}),
    "underlined.csv": (csv_text([["--------", "----", "-----", "-----", "-----"], *ROWS]).encode(), {}),
    "windows.csv": (csv_text().encode("cp1252"), {"encoding": "Windows-1252"}),
    "big-endian.csv.gz": (gzip.compress(("\ufeff" + csv_text()).encode("utf-16-be")), {"encoding": "UTF-16BE"}),
    "big-endian-marked.csv": (("\ufeff" + csv_text()).encode("utf-16-be"), {"encoding": "utf-16"}),
}


def content(source, **options):
    data = load_data(source, **options)
    rows = zip(*data.main.store.columns.values(), (data.classes[each] for each in data.main.labels), strict=True)
    return list(data.main.store.columns), sorted(map(repr, rows))


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(csv_text(), encoding="utf-8")
    return tmp_path / "clean.csv"


@pytest.mark.parametrize("name", SAVED)
def test_it_gives_what_the_clean_file_gives(clean, name):
    saved, options = SAVED[name]
    clean.with_name(name).write_bytes(saved)
    assert content(clean.with_name(name), **options) == content(clean)


@pytest.mark.parametrize(
    ("name", "saved", "options", "message"),
    [
        ("a.csv", csv_text().encode("cp1252"), {}, "not text in utf-8. .*encoding="),
        ("a.csv", csv_text().encode("utf-16-be"), {"encoding": "ascii"}, "not text in ascii"),
        ("a.csv", b"a,label\n1,x\n", {"encoding": "klingon"}, "klingon.*no such text encoding"),
        ("a.csv", b"a,label\n1,x\n", {"encoding": "zlib"}, "no such text encoding"),
        ("a.log", (zeek(ROWS) + "#fields\tts\tquery\n").encode(), {}, "line 69: a log with other fields"),
        ("a.log", (zeek(ROWS) + "1\t2\n").encode(), {}, "line 69: the row has 2 cells"),
        ("a.arff", (arff() + "\n{1 2}").encode(), {}, "sparse ARFF"),
        ("a.jsonl", (json_lines(False) + "{oops\n").encode(), {}, "line 61, is not a JSON object"),
        ("a.csv", b"a,label\nlong,x\n1,x\n2,y\n3,x\n4,y\n", {}, "row 1: a is 'long'"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(tmp_path, name, saved, options, message):
    (tmp_path / name).write_bytes(saved)
    with pytest.raises(PrunelabError, match=message):
        load_data(tmp_path / name, **options)


@pytest.mark.slow
def test_a_folder_or_a_pattern_of_tables_is_one_data_set(clean, cli):
    (days := clean.with_name("days")).mkdir()
    (days / "monday.csv").write_text(csv_text(ROWS[:30]), encoding="utf-8")
    (days / "tuesday.log").write_text(zeek(ROWS[30:]), encoding="utf-8")
    (days / "README.md").write_text("Two days.")
    assert content(days) == content(days / "*day.*") == content(clean)
    prunelab.train("mlp:4", days, epochs=1).save(model := clean.with_name("model"))
    assert cli("predict", model, days).stdout.splitlines()[-1].startswith("30,")
    assert {each.file for each in prunelab.predict(model, days)} == {"monday.csv", "tuesday.log"}
    (days / "other.csv").write_text("duration,size,label\n1,2,x\n")
    with pytest.raises(PrunelabError, match=r"differ in the columns id.resp_p, local, proto, size"):
        load_data(days)


def test_categories_that_differ_in_case_stay_apart_only_where_both_are_in_use(tmp_path):
    rows = [["Ss"[n % 2], "TCP" if n == 7 else ["tcp", "udp"][n % 3 > 0], f"{n}", "ab"[n % 2]] for n in range(200)]
    (table := tmp_path / "t.csv").write_text(csv_text(rows, ["history", "proto", "size", "label"]))
    trained = prunelab.load(prunelab.train("mlp:8", table, steps=150, training={"lr": 0.02}).save(tmp_path / "a"))
    assert trained.preprocessing.feature_names() == ["history=S", "history=s", "proto=tcp", "proto=udp", "size"]
    assert [each.label for each in prunelab.predict(trained, table)] == [row[-1] for row in rows]


@pytest.mark.slow
def test_a_column_that_was_constant_has_no_effect_and_its_change_is_reported(tmp_path, capsys):
    def table(name, constant, kind):
        rows = [[constant, kind, f"{n % 10}", "ab"[n % 10 > 4]] for n in range(80)]
        (tmp_path / name).write_text(csv_text(rows, ["flags", "kind", "size", "label"]))
        return tmp_path / name

    trained = prunelab.train("mlp:8", usual := table("usual.csv", "0.1", "x"), epochs=5).artifact
    expected = list(prunelab.predict(trained, usual))
    assert "differ" not in capsys.readouterr().err
    assert list(prunelab.predict(trained, table("later.csv", "4e9", "y"))) == expected
    assert "80 cells, in flags, differ from the one value" in capsys.readouterr().err

    inputs = np.float32([[0.1, 1, 7], [4e9, 0, 7]])
    prunelab.export(trained, tmp_path / "a.onnx")
    first, second = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"input": inputs})[0]
    np.testing.assert_allclose(first, second, atol=1e-6)
    for int8 in (False, True):
        prunelab.export(trained, folder := tmp_path / f"c{int8}", int8=int8, data=usual)
        np.testing.assert_allclose(Library(folder, 2).predict(inputs[1])[1], first, atol=0.02)
    # As the first release stored it.
    stored = TablePreprocessing(**trained.preprocessing.model_dump() | {"std": (1.0, 1.0, 3.0)})
    assert stored(torch.from_numpy(inputs))[1, 0] == pytest.approx(0)


@pytest.mark.slow
def test_predict_remembers_the_names_and_needs_only_the_columns_that_are_read(tmp_path):
    generator, names = np.random.RandomState(0), [*"abcdefgh", "label"]
    values = generator.randn(300, 8).round(3)
    rows = [[*map(str, row), "xy"[int(row[2] > 0)]] for row in values]
    (table := tmp_path / "t.csv").write_text(csv_text(rows[1:], rows[0]))
    trained = prunelab.train("mlp:16", load_data(table, columns=names), epochs=40).artifact
    result = prunelab.prune(trained, table, keep="params=12%", options={"fresh": False})
    small, read = result.artifact, result.details["inputs_read"]
    expected = list(prunelab.predict(small, table, columns=names))
    places = [names.index(name) for name in read]
    files = {
        "no header": csv_text(rows[1:], rows[0]),
        "no labels": csv_text([row[:-1] for row in rows[1:]], rows[0][:-1]),
        "only those read": csv_text(
            [[row[place] for place in places] + [["7", "n.a."][n == 3]] for n, row in enumerate(rows)], [*read, "note"]
        ),
    }
    assert len(read) < 8
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
        assert list(prunelab.predict(small, tmp_path / f"{name}.csv")) == expected
    (tmp_path / "short.csv").write_text("a,b,d,e,f,g,h\n1,2,3,4,5,6,7\n")
    with pytest.raises(PrunelabError, match=r"no column c, which the model reads|The model reads c"):
        list(prunelab.predict(small, tmp_path / "short.csv"))


@pytest.mark.slow
def test_a_long_list_of_files_is_one_data_set(cli, tmp_path):
    files = [tmp_path / f"{'conn' * 20}.{number}.csv" for number in range(len(ROWS))]
    for file, row in zip([*files, tmp_path / "all.csv"], [*([row] for row in ROWS), ROWS], strict=True):
        file.write_text(csv_text(row), encoding="utf-8")
    assert load_data(files).main.fingerprint() == load_data(tmp_path / "all.csv").main.fingerprint()
    flags = (word for file in files for word in ("--data", file))
    assert cli.json("train", "mlp:4", *flags, "--epochs", 40, "--out", tmp_path / "out")["samples"] == 12
