import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data import Feed, SplitRecord, TableOptions, as_data, split
from tests.packets import packet_lines, write_lines

TABLE_II = {
    "Benign": 601_868,
    "DNS Flood": 18_577,
    "Dictionary Attack": 4645,
    "Slowloris": 2974,
    "SYN Flood": 2113,
    "Port Scan": 582,
    "Vulnerability Scan": 445,
    "OS Scan": 156,
    "UDP Flood": 68,
    "ICMP Flood": 58,
}


def splits_of(data, seed=0):
    return split(data, SplitRecord.plan(data, "", seed))


def prepared(samples, preprocessing):
    return Feed(samples, preprocessing, torch.device("cpu")).example(len(samples)).numpy()


@pytest.mark.slow
def test_table_ii(tmp_path):
    rows = (f"1.1.1.1,1,2.2.2.2,2,udp,3,4,00,0,{label}\n" * count for label, count in TABLE_II.items())
    (tmp_path / "aci.csv").write_text(packet_lines({})[0] + "\n" + "".join(rows))
    ten = load_data(tmp_path / "aci.csv", undersample="100x", split="rows")
    five = load_data(tmp_path / "aci.csv", group=["Flood=*flood", "Scan"], undersample="10x", split="rows")
    assert (len(ten.main), len(ten.classes), len(five.main)) == (22_641, 10, 32_462)
    assert dict(zip(five.classes, five.main.labels.bincount().tolist(), strict=True)) == {
        "Benign": 11_830,
        "Dictionary Attack": 4645,
        "Flood": 11_830,
        "Scan": 1183,
        "Slowloris": 2974,
    }
    assert load_data(tmp_path / "aci.csv", undersample=5800, split="rows").main.labels.equal(ten.main.labels)


@pytest.mark.parametrize(("mode", "shared"), [("distinct", False), ("rows", True)])
def test_identical_rows_stay_on_one_side(tmp_path, mode, shared):
    data = load_data(write_lines(tmp_path / "t.csv", packet_lines({"a": 500, "b": 100, "c": 10}, copies=5)), split=mode)
    splits = splits_of(data)
    train, val, test = (set(data.main.store.payloads[part.rows]) for part in (splits.train, splits.val, splits.test))
    assert [bool(train & test), bool(train & val)] == [shared] * 2
    assert splits.test.labels.bincount().tolist() == [100, 20, 2 if shared else 5]


def test_rows_are_identical_once_dropped_features_are_gone(tmp_path):
    lines = packet_lines({"a": 200, "b": 200}, copies=5)
    lines[1:] = [line.replace("5353", str(port)) for port, line in enumerate(lines[1:])]
    data = load_data(write_lines(tmp_path / "t.csv", lines), drop="addresses,ports")
    splits = splits_of(data)
    preprocessing = splits.train.store.fit(splits.train)
    train, test = ({row.tobytes() for row in prepared(part, preprocessing)} for part in (splits.train, splits.test))
    assert (preprocessing.shape, train & test) == ((1505,), set())


def test_undersampling_leaves_the_test_split_at_its_natural_mix(tmp_path):
    path = write_lines(tmp_path / "t.csv", packet_lines({"a": 2000, "b": 300, "c": 50}))
    splits = splits_of(load_data(path, undersample="2x"))
    assert splits.test.labels.bincount().tolist() == [400, 60, 10]
    assert torch.cat([splits.train.labels, splits.val.labels]).bincount().tolist() == [100, 100, 40]


def test_the_sample_is_spread_over_the_file(tmp_path):
    path = write_lines(tmp_path / "t.csv", ["x,label", *(f"{row},a" for row in range(40_000))])
    kept = load_data(path, undersample=2000, split="rows").main.store.columns["x"]
    assert np.abs(np.histogram(kept, 4, (0, 40_000))[0] - 500).max() < 70


def test_a_general_table_against_pandas_and_scikit_learn(tmp_path, capsys):
    lines = [
        " Rate,proto,Rate,Class",
        "1.5,tcp,1,x",
        "Infinity,UDP,2,y",
        "NaN,,3,x",
        "-4,udp ,4,y",
        ",tcp,5,x",
        "7,tcp,6,",
    ]
    data = load_data(write_lines(tmp_path / "t.csv", lines), label="class")
    numbers = StandardScaler().fit(np.array([[1.5], [-4]])).transform([[1.5], [1.5], [-1.25], [-4], [-1.25]])
    repeat = StandardScaler().fit_transform(np.arange(5.0)[:, None])
    expected = np.hstack([pd.get_dummies(["tcp", "udp", "", "udp", "tcp"]), numbers, repeat])
    np.testing.assert_allclose(prepared(data.main, data.main.store.fit(data.main)), expected, atol=1e-6)
    said = capsys.readouterr().err
    assert all(count in said for count in ("3 missing values", "1 infinite values", "1 rows have no label"))


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["a,label", "1,x", "2,y", "oops,x"], {}, "row 3: a is 'oops', in a column of numbers"),
        (["a;label", "1,5;x", "2,25;y"], {}, "decimal_comma=True"),
        (["a;label", "1,5;x", "0.5;y"], {"decimal_comma": True}, "row 2: a is '0.5'.*ambiguous"),
        (["a,label", "12%,x", "7%,y"], {}, "row 1: a is '12%'"),
        (["1,2,x", "3,4,y"], {}, "has no header"),
        (["a,b", "1,x"], {}, "label="),
        (["a,label"], {}, "no rows"),
        (["a,label", "1,x"], {"drop": "b"}, "no column b"),
        (["a,label", "1,x"], {"group": "Scan"}, "matches no label"),
        (["a,label", "1,x"], {"undersample": "half"}, "as in 5800"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, lines, options, message):
    with pytest.raises(PrunelabError, match=message):
        load_data(write_lines(tmp_path / "t.csv", lines), **options)


def test_columns_named_by_number(tmp_path):
    assert load_data(write_lines(tmp_path / "t.csv", ["0,1,target", "5,6,x"]), label="target").classes == ("x",)


def test_the_flags_that_settle_it(tmp_path):
    (tmp_path / "t.csv").write_bytes("größe;port;label\n1.000,5;80;x\n2,25;0x1f;y\n".encode("latin-1"))
    with pytest.raises(PrunelabError, match="encoding="):
        load_data(tmp_path / "t.csv")
    columns = load_data(
        tmp_path / "t.csv", encoding="latin-1", decimal_comma=True, categorical="port"
    ).main.store.columns
    assert [values.tolist() for values in columns.values()] == [[1000.5, 2.25], ["80", "0x1f"]]


def test_warnings_of_giveaways_and_small_classes(tmp_path, capsys):
    generator = np.random.RandomState(0)
    labels = generator.permutation(["normal"] * 200 + ["dos"] * 100 + ["scan"] * 100 + ["worm"] * 6)
    columns = {"id": range(406), "noise": generator.rand(406), "attack": labels != "normal", "label": labels}
    pd.DataFrame(columns | {"code": pd.factorize(labels)[0] + generator.rand(406) / 2}).to_csv(tmp_path / "t.csv")
    prunelab.train("mlp:4", load_data(tmp_path / "t.csv", use="id"), steps=1)
    said = capsys.readouterr().err
    assert 'drop="attack,code,id").' in said
    assert "too small to test, with their distinct test rows: worm (1)." in said


def test_addresses_that_give_the_label_away(tmp_path, capsys):
    lines = packet_lines({"a": 100, "b": 100})
    prunelab.train("mlp:4", load_data(write_lines(tmp_path / "t.csv", lines), use="addresses"), steps=1)
    assert "given away" not in capsys.readouterr().err
    lines = [line.replace("10.0.0.1", "10.0.0.2") if line.endswith("b") else line for line in lines]
    prunelab.train("mlp:4", load_data(write_lines(tmp_path / "t.csv", lines), use="addresses"), steps=1)
    assert 'load_data(drop="addresses").' in capsys.readouterr().err


def test_data_that_is_read_again_an_artifacts_way_keeps_its_test_part(tmp_path):
    main = write_lines(tmp_path / "a.csv", packet_lines({"Benign": 20, "DNS Flood": 20, "SYN Flood": 20}))
    held = write_lines(tmp_path / "b.csv", packet_lines({"Benign": 3, "SYN Flood": 4}))
    data = as_data(main, test=held)
    again = as_data(data, readings={data.reading.digest: TableOptions(group=["Flood"])})
    assert again.classes[:2] == ("Benign", "Flood")
    assert [again.classes[label] for label in again.test.labels] == ["Benign"] * 3 + ["Flood"] * 4
