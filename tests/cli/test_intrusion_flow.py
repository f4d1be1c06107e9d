import csv
import gzip
import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import prunelab
from tests.packets import ethernet, packet_lines, udp, write_capture, write_lines

COUNTS = {"Benign": 600, "=cmd|Flood": 200, "Scan": 200}


def rows_of(result):
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


@pytest.fixture
def table(tmp_path):
    return write_lines(tmp_path / "packets.csv", packet_lines(COUNTS))


@pytest.mark.slow
def test_from_a_table_to_verdicts_on_a_capture(cli, table, tmp_path):
    base, small = tmp_path / "base", tmp_path / "small"
    trained = cli.json(
        "train", "ids-small", "--data", table, "--undersample", 150, "--drop", "ports", "--epochs", 20, "--out", base
    )
    pruned = cli.json(
        "prune",
        base,
        "--data",
        table,
        "--method",
        "thinet",
        "--keep",
        "width=25%",
        "--epochs",
        20,
        "--no-latency",
        "--out",
        small,
    )
    assert (
        pruned["original"]["confusion_matrix"] == trained["confusion_matrix"] == [[40, 0, 0], [0, 120, 0], [0, 0, 40]]
    )
    assert (pruned["pruned"]["macro_f1"], pruned["pruned"]["false_alarm_rate"]) == (1, 0)
    assert prunelab.evaluate(small, prunelab.load_data(table)).to_dict() == pruned["pruned"]

    payloads = [b"\0" * 4 * number + b"\xff" * 4 + b"\x80" * 4 for number in range(3)]
    frames = [
        ethernet(udp(payload).replace(b"\x45\0\0" + bytes([28 + len(payload)]), b"\x45\0\0\x64"))
        for payload in payloads
    ]
    capture = write_capture(tmp_path / "c.pcap", [frames[0], ethernet(b"\0" * 28, kind=0x0806), *frames[1:]])
    result = cli("predict", small, capture)
    assert [(row["row"], row["label"]) for row in rows_of(result)] == [
        ("1", "Benign"),
        ("3", "'=cmd|Flood"),
        ("4", "Scan"),
    ]
    assert "1 not IP" in result.stderr
    assert cli.json("predict", small, capture)["predictions"][1]["label"] == "=cmd|Flood"


def test_unseen_labels_and_categories(cli, tmp_path):
    known = [f"{row},{proto},{label}" for row in range(100) for proto, label in (("tcp", "normal"), ("udp", "dos"))]
    write_lines(tmp_path / "a.csv", ["size,proto,kind", *known])
    write_lines(
        tmp_path / "b.csv",
        ["Kind,proto,size,extra", "normal,tcp,1,1", "normal,udp,2,1", "worm,udp,3,1", "dos,sctp,4,1"],
    )
    cli.json(
        "train", "mlp:16", "--data", tmp_path / "a.csv", "--label", "kind", "--epochs", 60, "--out", tmp_path / "m"
    )
    found = cli.json("evaluate", tmp_path / "m", "--data", tmp_path / "b.csv")
    assert (found["samples"], found["false_alarm_rate"]) == (4, 0.5)
    assert found["per_class"]["normal"]["recall"] == 0.5
    assert found["per_class"]["worm"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert "3 worm" in cli("evaluate", tmp_path / "m", "--data", tmp_path / "b.csv", "--confusion").stdout
    write_lines(tmp_path / "c.csv", ["proto,size", "udp,5", "sctp,"])
    result = cli("predict", tmp_path / "m", tmp_path / "c.csv")
    assert (rows_of(result)[0]["label"], len(rows_of(result))) == ("dos", 2)
    assert "1 cells, in proto" in result.stderr
    assert "no column size" in cli.refusal(
        "predict", tmp_path / "m", write_lines(tmp_path / "d.csv", ["proto,x", "udp,1"])
    )


def test_predict_streams_and_a_late_error_leaves_no_file(cli, table, tmp_path):
    model = prunelab.train("mlp:4", table, steps=1).save(tmp_path / "m")
    lines = packet_lines({"a": 20_000})
    late = write_lines(tmp_path / "late.csv", [*lines, lines[1].replace("10.0.0.1", "ten")])
    assert next(prunelab.predict(model, late)).row == 1
    before = set(tmp_path.iterdir())
    assert "row 20001" in cli.refusal("predict", model, late, "--out", tmp_path / "out.csv")
    assert set(tmp_path.iterdir()) == before


def test_predict_on_images(cli, digits_resnet, table, tmp_path):
    pixels = (load_digits().images[:3] * 255 / 16).astype(np.uint8)
    np.savez(tmp_path / "x.npz", pixels)
    (tmp_path / "pictures").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"pictures/{number}.png")
    for source in ("x.npz", "pictures"):
        assert [row["label"] for row in rows_of(cli("predict", digits_resnet, tmp_path / source))] == ["0", "1", "2"]
    assert "holds packets, and the model takes images" in cli.refusal("predict", digits_resnet, table)


def test_the_same_rows_in_another_file_keep_their_split(table, tmp_path):
    trained = prunelab.train("mlp:4", prunelab.load_data(table, split="rows"), steps=1, seed=5)
    (tmp_path / "copy.csv.gz").write_bytes(gzip.compress(table.read_bytes()))
    again = prunelab.prune(trained.artifact, tmp_path / "copy.csv.gz", method="random", keep="width=50%")
    first = prunelab.prune(trained.artifact, table, method="random", keep="width=50%")
    assert again.artifact.manifest.baseline == first.artifact.manifest.baseline


def test_readings_that_contradict_the_model_are_refused(cli, table, tmp_path):
    for name, flags in (("a", []), ("b", ["--undersample", 50])):
        cli("train", "mlp:4", "--data", table, "--use", "addresses", "--steps", 1, "--out", tmp_path / name, *flags)
    assert "different options" in cli.refusal("evaluate", tmp_path / "a", "--data", table, "--against", tmp_path / "b")
    other = write_lines(tmp_path / "other.csv", packet_lines({"Scan": 20}))
    assert "reads addresses" in cli.refusal("evaluate", tmp_path / "a", "--data", other, "--drop", "addresses")
    write_capture(tmp_path / "captures/train/Scan/a.pcap", [ethernet(udp(b"x"))])
    assert "for each split" in cli.refusal("evaluate", tmp_path / "a", "--data", tmp_path / "captures")


def test_a_new_group_joins_the_remembered_ones(cli, table, tmp_path):
    cli("train", "mlp:4", "--data", table, "--group", "Flood", "--steps", 1, "--out", tmp_path / "a")
    # Another port, so that no row is a copy of one that was trained on.
    lines = [line.replace(",5353,", ",5354,") for line in packet_lines({"Normal": 3, "UDP Flood": 2})]
    other = write_lines(tmp_path / "other.csv", lines)
    found = cli.json("evaluate", tmp_path / "a", "--data", other, "--group", "Benign=Normal")["per_class"]
    assert {name: scores["support"] for name, scores in found.items()} == {"Benign": 3, "Flood": 2, "Scan": 0}


def test_predict_refuses_arrays_of_another_shape(cli, digits_resnet, tmp_path):
    np.savez(tmp_path / "x.npz", np.zeros((2, 16, 16), np.uint8))
    assert "takes (1, 8, 8)" in cli.refusal("predict", digits_resnet, tmp_path / "x.npz")
