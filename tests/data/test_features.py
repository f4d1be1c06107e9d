"""Which columns become features, what the features and classes are called, and that stored models keep theirs."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data import SplitRecord, split
from prunelab.data.tables import screening
from prunelab.data.tables.options import column_key
from tests.packets import ethernet, packet_lines, udp, write_capture, write_lines

ROWS = 400
STORED = Path(__file__).parent / "stored"
DRAW = np.random.RandomState(0)
SECONDS = 1.7e9 + DRAW.uniform(0, 86_400 * 5, ROWS)
MOMENTS = pd.Series(pd.to_datetime(SECONDS, unit="s"))
HOSTS = DRAW.randint(1, 9, ROWS)
LABELS = DRAW.choice(["Benign", "Scan"], ROWS)


def wide(text):
    return "".join(chr(ord(letter) + 0xFEE0) for letter in text)


def table(path, **columns):
    frame = pd.DataFrame({"size": np.random.RandomState(1).randint(40, 60, ROWS), "label": LABELS} | columns)
    frame.to_csv(path, index=False)
    return path


def features(path, **options):
    return sorted(load_data(path, **options).main.store.columns)


NO_FEATURES = {
    "times": {
        "a": SECONDS,
        "b": (SECONDS * 1000).astype(int),
        "c": (SECONDS * 1e9).astype(int),
        "Stime": np.where(HOSTS == 1, 0, 1e9 + HOSTS * 1e8),
        "d": MOMENTS.dt.strftime("%Y-%m-%dT%H:%M:%S.%f+02:00"),
        "e": MOMENTS.dt.strftime("%d/%m/%Y %I:%M %p"),
        "f": MOMENTS.dt.strftime("%d-%b-%y"),
        "g": MOMENTS.dt.strftime("%b %d, %Y %H:%M:%S.%f UTC"),
        "h": MOMENTS.dt.strftime("%a %b %d %H:%M:%S %Y"),
        "i": MOMENTS.dt.strftime("[%d/%b/%Y:%H:%M:%S -0700]"),
        "j": MOMENTS.dt.strftime("%H:%M:%S"),
        "date": MOMENTS.dt.strftime("%Y%m%d"),
        "Time": np.sort(SECONDS) - SECONDS.min(),
    },
    "addresses": {
        "k": [f"10.0.0.{host}" for host in HOSTS],
        "l": [f"fe80::{host}" if host > 2 else f"10.0.0.{host}" for host in HOSTS],
        "m": [f"00:1A:2b:3c:4d:0{host}" if host > 1 else "" for host in HOSTS],
        "n": [f"10.0.0.{host}:443" for host in HOSTS],
        "o": [f"10.{host}.0.0/16" for host in HOSTS],
        "src_ip": 0xC0A80000 + HOSTS,
    },
    "ids": {
        "p": np.arange(ROWS) + 7,
        "q": DRAW.permutation(ROWS),
        "r": np.cumsum(DRAW.randint(1, 9, ROWS)),
        "s": [str(uuid.UUID(bytes=DRAW.bytes(16))) for _ in range(ROWS)],
        "t": [f"C{DRAW.bytes(8).hex()}" for _ in range(ROWS)],
        "u": [f"10.0.0.{host}-8.8.8.8-5011{host}-53-17" for host in HOSTS],
        "FlowID": DRAW.randint(0, 2**40, ROWS),
    },
}
MEASUREMENTS = {
    "duration": np.sort(DRAW.exponential(5, ROWS)),
    "elapsed": MOMENTS.dt.strftime("%H:%M:%S"),
    "response_time": np.sort(DRAW.exponential(5, ROWS)),
    "ltime": DRAW.exponential(5, ROWS),
    "memory_bytes": SECONDS.astype(int),
    "tcp.seq": np.sort(SECONDS).astype(int),
    "base": DRAW.randint(0, 2**32, ROWS),
    "large": DRAW.randint(10**9, 2 * 10**9, ROWS),
    "port": DRAW.choice(65_536, ROWS, replace=False),
    "sorted_ttl": np.sort(DRAW.randint(0, 255, ROWS)),
    "protocol_id": HOSTS,
    "ip_version": HOSTS,
    "version": [f"1.2.{host}" for host in HOSTS],
    "month": MOMENTS.dt.strftime("%b"),
    "empty": [""] * ROWS,
}


def test_times_addresses_and_ids_are_left_out_and_measurements_are_not(tmp_path, capsys):
    columns = {name: values for kind in NO_FEATURES.values() for name, values in kind.items()}
    data = load_data(table(tmp_path / "t.csv", **columns, **MEASUREMENTS))
    expected = {name.lower(): kind for kind, names in NO_FEATURES.items() for name in names}
    assert data.reading.options.left_out == expected
    assert set(data.main.store.columns) == {"size", *map(column_key, MEASUREMENTS)}
    assert "ids (FlowID, p, q, r, s, t, u)" in capsys.readouterr().err


def test_the_whole_file_decides_and_not_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "SAMPLED_CELLS", 1)
    rows = np.arange(40_000)
    columns = {"n": rows, "late": np.where(rows < 30_000, "", "10.0.0.1"), "level": np.minimum(rows, 2000)}
    pd.DataFrame(columns | {"label": rows % 2}).to_csv(tmp_path / "t.csv", index=False)
    assert features(tmp_path / "t.csv") == ["level"]


def test_a_declared_type_needs_no_telling_values(tmp_path):
    lines = ["#separator \\x09", "#fields\tat\thost\tlasted\tlabel", "#types\ttime\taddr\tinterval\tstring"]
    assert features(write_lines(tmp_path / "conn.log", [*lines, "1.5\t-\t2.5\ta", "0.5\t-\t1.5\tb"])) == ["lasted"]


def test_nominal_numbers_are_categories(tmp_path):
    lines = ["@relation r", "@attribute code {1,2,7}", "@attribute x numeric", "@attribute class {a,b}", "@data"]
    path = write_lines(
        tmp_path / "t.arff", lines + [f"{code},{n / 2},{'ab'[n % 2]}" for n in range(9) for code in (1, 2, 7)]
    )
    assert prunelab.load_model("mlp:2", path).preprocessing.feature_names() == ["code=1", "code=2", "code=7", "x"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"use": "TS"}, ["ts"]),
        ({"use": "ids,addresses"}, ["host", "n"]),
        ({"use": "all", "drop": "n"}, ["host", "ts"]),
        ({"categorical": "host"}, ["host"]),
    ],
)
def test_a_column_or_a_kind_can_be_kept(tmp_path, options, kept):
    path = table(tmp_path / "t.csv", ts=SECONDS, n=range(ROWS), host=NO_FEATURES["addresses"]["k"])
    assert features(path, **options) == sorted([*kept, "size"])


def test_what_cannot_be_used_is_refused(tmp_path):
    with pytest.raises(PrunelabError, match="no column tss"):
        load_data(table(tmp_path / "t.csv", ts=SECONDS), use="tss")
    with pytest.raises(PrunelabError, match="both name ts"):
        load_data(tmp_path / "t.csv", use="ts", drop="ts")
    with pytest.raises(PrunelabError, match=r"only columns that are no features: ids \(n\), times \(ts\)"):
        load_data(table(tmp_path / "t.csv", ts=SECONDS, n=range(ROWS)), drop="size")
    with pytest.raises(PrunelabError, match="stime"):
        load_data(write_lines(tmp_path / "p.csv", packet_lines({"a": 5})), use="stime")


def test_rows_that_differ_only_in_an_id_stay_on_one_side(tmp_path):
    copied = np.tile(DRAW.rand(ROWS // 10), 10)
    data = load_data(table(tmp_path / "t.csv", size=copied, flow_id=DRAW.permutation(10**5)[:ROWS]))
    splits = split(data, SplitRecord.plan(data, "", 0))
    assert not set(copied[splits.train.rows]) & set(copied[splits.test.rows])


def test_a_week_later_the_verdicts_are_the_same(cli, tmp_path):
    attacked = SECONDS + (LABELS == "Scan") * 86_400 * 3
    cli.json("train", "mlp:4", "--data", table(tmp_path / "a.csv", ts=attacked), "--steps", 20, "--out", tmp_path / "m")
    files = tmp_path / "a.csv", table(tmp_path / "later.csv", ts=attacked + 7 * 86_400), table(tmp_path / "none.csv")
    first, *others = ([each.confidence for each in prunelab.predict(tmp_path / "m", file)] for file in files)
    assert others == [first, first]


def test_later_data_is_read_as_the_model_read_its_own(tmp_path, capsys):
    training, other = table(tmp_path / "a.csv", ts=SECONDS), table(tmp_path / "b.csv", ts=SECONDS + 1000)
    with_times = prunelab.train("mlp:4", load_data(training, use="ts"), steps=1).artifact
    without = prunelab.train("mlp:4", training, steps=1).artifact
    accuracy = prunelab.evaluate(with_times, other).accuracy
    assert prunelab.evaluate(with_times, load_data(other)).accuracy == accuracy
    assert prunelab.evaluate(without, other, against=with_times).original.accuracy == accuracy
    capsys.readouterr()
    prunelab.evaluate(without, load_data(other, use="ts"))
    assert "trained without ts" in capsys.readouterr().err


@pytest.mark.parametrize(("use", "width"), [((), 1507), ("srcip", 1511), ("addresses", 1515)])
def test_packets_have_addresses_only_on_request(tmp_path, use, width):
    for label in "ab":
        write_capture(tmp_path / "c" / label / "x.pcap", [ethernet(udp(label.encode() * n)) for n in range(1, 11)])
    for source in (tmp_path / "c", write_lines(tmp_path / "t.csv", packet_lines({"a": 10, "b": 10}))):
        assert prunelab.load_model("mlp:2", load_data(source, use=use)).preprocessing.shape == (width,)


def test_another_subnet_gets_the_same_verdicts(tmp_path, capsys):
    lines = packet_lines({"a": 30, "b": 30})
    lines = [line.replace("10.0.0.1", "10.0.0.2") if line.endswith("b") else line for line in lines]
    artifact = prunelab.train("mlp:4", write_lines(tmp_path / "t.csv", lines), steps=5).artifact
    assert 'use="addresses"' in capsys.readouterr().err
    moved = write_lines(tmp_path / "moved.csv", [line.replace("10.0.0.", "172.20.3.9") for line in lines])
    here, there = (
        [each.confidence for each in prunelab.predict(artifact, file)] for file in (tmp_path / "t.csv", moved)
    )
    assert here == there


def test_weights_for_all_the_packet_features_are_refused_with_the_flag(cli, tmp_path):
    path = write_lines(tmp_path / "t.csv", packet_lines({"a": 20, "b": 20}))
    save_file(
        prunelab.load_model("mlp:2", load_data(path, use="addresses")).model.state_dict(), tmp_path / "w.safetensors"
    )
    command = "evaluate", "mlp:2", "--weights", tmp_path / "w.safetensors", "--data", path
    assert "--use addresses" in cli.refusal(*command)
    assert cli.json(*command, "--use", "addresses")["params"] == 1515 * 2 + 2 + 2 * 2 + 2
    with pytest.raises(PrunelabError, match='use="addresses"'):
        prunelab.train(nn.Linear(1515, 2), path, preprocessing="fit", steps=1)


@pytest.mark.slow
def test_features_built_from_an_exports_names_give_its_verdicts(tmp_path):
    states = np.where(LABELS == "Scan", "REQ", np.where(HOSTS > 4, "FIN", "no"))
    frame = pd.read_csv(table(tmp_path / "t.csv", **{"Conn State": states, "Flow Rate": HOSTS}))
    artifact = prunelab.train("mlp:8", tmp_path / "t.csv", steps=50).artifact
    prunelab.export(artifact, tmp_path / "m.onnx")
    prunelab.export(artifact, tmp_path / "c", format="c")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    inputs = pd.get_dummies(frame.drop(columns="label"), prefix_sep="=")[names].to_numpy(np.float32)
    verdicts = [artifact.classes[number] for number in session.run(None, {"input": inputs})[0].argmax(1)]
    assert verdicts == [each.label for each in prunelab.predict(artifact, tmp_path / "t.csv")]
    assert '"Conn State=REQ"' in (tmp_path / "c" / "model.c").read_text()


def test_widths_make_no_new_class_category_or_column(tmp_path):
    lines = [f"{wide('Rate')}\u00a0In,m²,m2,state,label", *["1,2,3,Half Open,Web Attack", "2,3,4,FIN,DoS"] * 5]
    lines += ["3,4,5,Half\u00a0Open,Web\u00a0Attack", f"4,5,6,{wide('FIN')},{wide('DoS')}\u200b"] * 4
    data = load_data(write_lines(tmp_path / "t.csv", lines))
    assert (data.classes, list(data.main.store.columns)) == (("DoS", "Web Attack"), ["m2", "m²", "rate_in", "state"])
    preprocessing = prunelab.load_model("mlp:2", data).preprocessing
    assert preprocessing.feature_names()[-2:] == ["state=FIN", "state=Half Open"]
    states = data.main.store.read(torch.arange(18), preprocessing)[:, -2:]
    assert states.tolist() == [[0, 1], [1, 0]] * 9


@pytest.mark.parametrize("options", [{}, {"undersample": 50}])
def test_an_empty_label_is_a_class_only_by_name(tmp_path, options):
    path = write_lines(tmp_path / "t.csv", ["x,label", "1,", "2, ", "3,Normal", "4,Worm", "5,Exploit"])
    named = load_data(path, group=["Attack=*o*t,W*", "Normal="], **options)
    assert [named.classes[label] for label in named.main.labels] == ["Normal"] * 3 + ["Attack"] * 2
    assert len(load_data(path, group="Anything=*", **options).main) == 3


def test_both_readings_of_a_comma_are_offered_and_each_can_be_had(tmp_path):
    path = write_lines(tmp_path / "t.csv", ["x;label", "55,165;a", "12;b"])
    with pytest.raises(PrunelabError, match=r"55165, use .*thousands_comma=True.* 55\.165, use .*decimal_comma=True"):
        load_data(path)
    assert load_data(path, thousands_comma=True).main.store.columns["x"].tolist() == [55_165, 12]
    assert load_data(path, decimal_comma=True).main.store.columns["x"].tolist() == pytest.approx([55.165, 12])


@pytest.mark.parametrize(
    ("cell", "flag", "other"),
    [("1,234.5", "thousands", "decimal"), ("1,234,567", "thousands", "decimal"), ("0,125", "decimal", "thousands")],
)
def test_a_comma_with_one_meaning_is_not_read_by_the_other(tmp_path, cell, flag, other):
    path = write_lines(tmp_path / "t.csv", ["x;label", f"{cell};a", "12;b"])
    with pytest.raises(PrunelabError, match=f"{flag}_comma") as refusal:
        load_data(path, **{f"{other}_comma": True})
    assert f"{other}_comma" not in str(refusal.value)


@pytest.mark.parametrize("read", [Path, load_data])
def test_a_stored_model_reads_its_table_by_the_first_rules(read, capsys):
    # It reads an id, a time and addresses, and has classes and categories that differ only in width.
    expected = json.loads((STORED / "flows-model" / "expected.json").read_text())
    artifact = prunelab.load(STORED / "flows-model")
    found = prunelab.evaluate(artifact, read(STORED / "flows.csv"))
    assert (found.samples, found.accuracy) == (expected["samples"], expected["accuracy"])
    assert "whatever" not in capsys.readouterr().err
    predicted = prunelab.predict(artifact, STORED / "flows.csv")
    assert [artifact.classes.index(each.label) for each in predicted] == expected["labels"]
    assert artifact.preprocessing.feature_names() == expected["inputs"]
    further = prunelab.train(artifact, read(STORED / "flows.csv"), steps=0).artifact.manifest
    assert (further.splits, further.classes) == (artifact.manifest.splits, artifact.manifest.classes)


@pytest.mark.slow
def test_a_stored_study_keeps_its_cells_and_its_columns(tmp_path):
    def widths(folder, results):
        models = (folder / "models" / cell.key for cell, _ in results if cell.kind == "baseline" and cell.seed == 1)
        return [prunelab.load(model).preprocessing.shape[0] for model in models]

    flows, packets = str(STORED / "flows.csv"), str(STORED / "packets.csv")
    study = {"models": "mlp:1", "baseline": {"epochs": 1}, "methods": "random", "budgets": "params=100%"}
    folder = shutil.copytree(STORED / "study", tmp_path / "stored")
    for data in ([flows, packets], [flows, {"name": packets, "options": {"use": "addresses"}}]):
        assert prunelab.run_study(study | {"data": data, "seeds": [0]}, folder, workers=0).ran == 0
    study |= {"data": [flows, packets], "seeds": [1]}
    assert widths(folder, prunelab.run_study(study, folder, workers=0)) == [11, 1515]
    for _ in range(2):
        assert widths(tmp_path / "new", prunelab.run_study(study, tmp_path / "new", workers=0)) == [4, 1507]


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("ImageBase", lambda draw: np.where(draw.rand(3000) < 0.93, 2**30, draw.randint(1, 2**31, 3000)), True),
        ("time", lambda draw: np.where(draw.rand(3000) < 0.92, 1, draw.randint(2, 500, 3000)), True),
        ("NO", lambda draw: draw.randint(0, 400, 3000), True),
        ("CAN ID", lambda draw: np.where(draw.rand(3000) < 0.8, 64, draw.randint(0, 2048, 3000)), True),
        ("flow_id", lambda draw: draw.randint(0, 400, 3000), False),
    ],
)
def test_a_column_that_mostly_repeats_a_few_values_is_no_time_and_no_id(tmp_path, name, values, is_feature):
    draw = np.random.RandomState(0)
    rows = [f"{value},{draw.rand():.3f},{'ab'[number % 2]}" for number, value in enumerate(values(draw))]
    (tmp_path / "t.csv").write_text("\n".join([f"{name},rate,label", *rows]))
    assert (name in prunelab.load_model("mlp:4", tmp_path / "t.csv").preprocessing.feature_names()) == is_feature
