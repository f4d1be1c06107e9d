"""What `predict` gives beside a class: the alarm, the columns that are passed on, and a packet's time and addresses."""

import csv
import io
import json
import socket
import struct

import dpkt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import prunelab
from prunelab import PrunelabError
from prunelab.data.tables.general_table import GeneralTable, plain_store
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.scaling import Column
from prunelab.data.tables.table_file import TableInMemory
from tests.cli.test_bad_rows import encoded, piped
from tests.cli.test_pipes import NAMES, ROWS, model  # noqa: F401
from tests.packets import ethernet, ip, packet_lines, udp, write_lines

IDS = [f"C{number:03}" for number in range(len(ROWS))]
IDS[1:4] = "=1+1", "007", ""
WITH_IDS = [["Flow ID", *NAMES], *([own, *row] for own, row in zip(IDS, ROWS, strict=True))]
TABLES = {
    "csv": list(map(",".join, WITH_IDS)),
    "jsonl": [json.dumps({n: c for n, c in zip(WITH_IDS[0], row, strict=True) if c}) for row in WITH_IDS[1:]],
    "log": ["#fields\t" + "\t".join(WITH_IDS[0]), *("\t".join(c or "-" for c in row) for row in WITH_IDS[1:])],
}


def source(folder, kind, is_piped, lines=None):
    lines = lines or TABLES[kind]
    return piped(folder, b"".join(encoded(lines))) if is_piped else write_lines(folder / f"t.{kind}", lines)


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("kind", TABLES)
def test_columns_are_passed_as_they_are_written(model, tmp_path, kind, is_piped):  # noqa: F811
    found = list(prunelab.predict(model, source(tmp_path, kind, is_piped), pass_columns=["flow_id,Label", "rate"]))
    rows = zip(IDS, ROWS, strict=True)
    assert [each.passed for each in found] == [
        {"flow_id": own, "input_Label": row[-1], "rate": row[1]} for own, row in rows
    ]
    assert [each.alarm for each in found] == [each.label != "Benign" for each in found]
    assert {each.alarm for each in found} == {True, False}


def test_passed_cells_stay_with_their_rows_past_bad_rows_files_and_chunks(model, tmp_path):  # noqa: F811
    header, *rows = TABLES["csv"]
    stream = source(tmp_path, "csv", True, [header, rows[0], "C9,1,fast,80,tcp,0,Benign", "", "x", *rows[4:6]])
    found = prunelab.predict(model, stream, pass_columns="flow id")
    assert [(each.row, each.passed["flow id"]) for each in found] == [(1, IDS[0]), (4, IDS[4]), (5, IDS[5])]

    (folder := tmp_path / "days").mkdir()
    for name, count in {"a": 17_000, "b": 3}.items():
        write_lines(folder / f"{name}.csv", [header, *(f"{name}{n + 1},1,2,80,tcp,0,Benign" for n in range(count))])
    found = list(prunelab.predict(model, folder, pass_columns="flow id"))
    assert len(found) == 17_003
    assert all(each.passed["flow id"] == f"{each.file[0]}{each.row}" for each in found)


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("kind", TABLES)
def test_a_missing_column_is_refused_before_any_answer(model, tmp_path, kind, is_piped):  # noqa: F811
    with pytest.raises(PrunelabError, match=r"has no column uid\. .*[Ff]low.[Ii][Dd]"):
        next(prunelab.predict(model, source(tmp_path, kind, is_piped), pass_columns="uid"))


def test_a_tensor_has_no_columns_to_pass(model):  # noqa: F811
    with pytest.raises(PrunelabError, match="is for tables"):
        next(prunelab.predict(model, torch.zeros(1, 6), pass_columns="uid"))


def test_the_command_writes_csv_as_text_and_a_stream_as_json_lines(cli, model, tmp_path):  # noqa: F811
    output = cli("predict", model, source(tmp_path, "csv", False), "--pass", "Flow ID").stdout
    rows = list(csv.DictReader(io.StringIO(output)))
    assert list(rows[0]) == ["row", "label", "confidence", "alarm", "Flow ID"]
    assert [row["Flow ID"] for row in rows] == [IDS[0], "'=1+1", *IDS[2:]]

    lines = cli("predict", model, source(tmp_path, "log", True), "--pass", "Flow ID", "--json").stdout.splitlines()
    found = [(each["Flow ID"], each["alarm"]) for each in map(json.loads, lines)]
    assert found == [(own, row["alarm"] == "1") for own, row in zip(IDS, rows, strict=True)]


def test_a_model_without_a_benign_class_raises_no_alarms(tmp_path):
    table = write_lines(tmp_path / "t.csv", packet_lines({"Camera": 20, "Plug": 20}))
    artifact = prunelab.train("mlp:4", table, steps=1).artifact
    assert {each.alarm for each in prunelab.predict(artifact, table)} == {None}
    named = prunelab.train("mlp:4", table, steps=1, benign="plug").artifact
    assert all(each.alarm == (each.label == "Camera") for each in prunelab.predict(named, table))


@pytest.fixture(scope="module")
def sensor(tmp_path_factory):
    table = write_lines(tmp_path_factory.mktemp("packets") / "t.csv", packet_lines({"Benign": 30, "Scan": 30}))
    return prunelab.train("mlp:4", table, steps=1).artifact


def ipv6():
    ends = {end: socket.inet_pton(socket.AF_INET6, text) for end, text in {"src": "2001:db8::1", "dst": "::2"}.items()}
    segment = bytes(dpkt.tcp.TCP(sport=1, dport=443))
    return ethernet(bytes(dpkt.ip6.IP6(nxt=6, plen=len(segment), data=segment, **ends)), kind=0x86DD)


FIVE_TUPLES = {
    ethernet(udp(b"a")): ("10.0.0.1", "5353", "192.168.1.200", "60000", "udp"),
    ipv6(): ("2001:db8::1", "1", "::2", "443", "tcp"),
    ethernet(ip(b"gre!", 47)): ("10.0.0.1", "", "192.168.1.200", "", "47"),
}


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("kind", ["pcap", "nano", "pcapng"])
def test_a_packet_has_its_time_and_five_tuple(sensor, tmp_path, kind, is_piped):
    content = io.BytesIO()
    writer = dpkt.pcapng.Writer(content) if kind == "pcapng" else dpkt.pcap.Writer(content, nano=kind == "nano")
    for number, frame in enumerate([ethernet(bytes(28), kind=0x0806), *FIVE_TUPLES]):
        writer.writepkt(frame, ts=1_700_000_000.25 + number)
    (path := tmp_path / "c.pcap").write_bytes(content.getvalue())
    found = list(prunelab.predict(sensor, piped(tmp_path, path.read_bytes()) if is_piped else path))
    assert list(found[0].passed) == ["time", "srcip", "sport", "dstip", "dsport", "protocol"]
    fraction = "25".ljust(9 if kind == "nano" else 6, "0")
    expected = [(f"170000000{n}.{fraction}", *each) for n, each in enumerate(FIVE_TUPLES.values(), 1)]
    assert [tuple(each.passed.values()) for each in found] == expected
    with pytest.raises(PrunelabError, match=r"has no column uid\. It has time"):
        next(prunelab.predict(sensor, path, pass_columns="uid"))


def test_an_interface_sets_the_unit_and_the_start_of_its_times(sensor, tmp_path):
    options = [(9, bytes([128 + 10])), (14, struct.pack("<q", -100)), (0, b"")]
    options = [dpkt.pcapng.PcapngOptionLE(code=code, data=data) for code, data in options]
    with (tmp_path / "c.pcapng").open("wb") as stream:
        writer = dpkt.pcapng.Writer(stream, idb=dpkt.pcapng.InterfaceDescriptionBlockLE(opts=options))
        stream.write(bytes(dpkt.pcapng.EnhancedPacketBlockLE(ts_high=1, ts_low=512, pkt_data=ethernet(udp(b"a")))))
        writer.close()
    (found,) = prunelab.predict(sensor, tmp_path / "c.pcapng")
    assert float(found.passed["time"]) == (2**32 + 512) / 1024 - 100


NUMBERS = st.from_regex(r" ?[-+]?[0-9]{0,22}(\.[0-9]{0,20})?([eE][-+]?[0-9]{1,2})? ?", fullmatch=True)


@given(st.lists(st.tuples(NUMBERS, st.text("aZ -\t\xa0é", max_size=4)), min_size=1, max_size=2))
def test_rows_that_are_read_without_a_query_are_read_as_with_one(rows):
    table = TableInMemory("t", None, ["size", "kind"], rows)
    quick = plain_store(table, [Column(name="size"), Column(name="kind", categories=("a",))], ["size", "kind"])
    if quick:
        (chunk,) = GeneralTable(table, None, TableOptions(categorical=["kind"], rules=2)).chunks()
        np.testing.assert_equal((quick.columns, quick.spelt), (chunk.store.columns, chunk.store.spelt))


def test_a_plain_stream_needs_no_query(model, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(TableInMemory, "_run", None)
    assert len(list(prunelab.predict(model, source(tmp_path, "log", True), pass_columns="flow id"))) == len(ROWS)
