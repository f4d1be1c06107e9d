import gzip
import random
import struct
from ipaddress import ip_address

import dpkt
import duckdb
import numpy as np
import pytest

from prunelab import PrunelabError, load_data, predict
from prunelab.data import ArrayPreprocessing
from prunelab.intrusion.frames import Skip, parse_frame
from tests.generated_frames import whole_frame
from tests.packets import (
    ADDRESSES,
    FRAMES,
    HEADER,
    PLAIN,
    TCP_WITH_OPTIONS,
    ethernet,
    ip,
    packet_lines,
    udp,
    write_capture,
    write_lines,
)


def features(data):
    return data.main.store.read(data.main.rows, ArrayPreprocessing()).numpy()


@pytest.mark.parametrize(("frame", "link", "expected"), FRAMES)
def test_frames(frame, link, expected):
    assert parse_frame(frame, link) == expected


def test_frames_of_all_kinds_give_the_features_that_they_were_built_from():
    draw = random.Random(0)
    for frame, *expected in (whole_frame(draw) for _ in range(3000)):
        assert parse_frame(frame, 1) == tuple(expected)


def test_ipv6_as_dpkt_writes_it_and_as_a_table_has_it_and_a_released_model_passes_over_it(tmp_path, request):
    ends = {"src": "2001:db8::1:2", "dst": "ff02::fb"}
    packet = dpkt.ip6.IP6(nxt=17, hlim=255, plen=11, **{key: ip_address(each).packed for key, each in ends.items()})
    packet.data = dpkt.udp.UDP(sport=5353, dport=53, data=b"abc")
    capture = write_capture(tmp_path / "c/x/a.pcap", [ethernet(bytes(packet), 0x86DD), ethernet(udp(b"abc"))])
    table = write_lines(tmp_path / "t.csv", [HEADER, "{src},5353,{dst},53,udp,255,51,616263,0,x".format(**ends)])
    found = features(load_data(tmp_path / "c"))[0]
    assert found[:16].tolist() == [5353, 53, 255, 51, 0x20, 0, 0x0D, 0xBA, 0xFF, 2, 0, 0xFB, 0, 1, 0, 0x61]
    np.testing.assert_equal(found, features(load_data(table))[0])
    assert [each.row for each in predict(request.config.rootpath / "tests/artifact/stored/packets", capture)] == [2]


def test_a_frame_cut_inside_its_headers_is_malformed():
    frame = ethernet(ip(TCP_WITH_OPTIONS, 6), tags=[0x8100])
    assert {parse_frame(frame[:length], 1) for length in range(len(frame) - 2)} == {Skip.MALFORMED}


@pytest.mark.parametrize("name", ["a.pcap", "a.pcapng"])
def test_a_capture_gives_what_the_table_would(tmp_path, name, capsys):
    payloads = [b"\x12\x34", b"\xab" * 1600]
    frames = [ethernet(udp(payloads[0])), ethernet(b"\0" * 40, kind=0x88CC), ethernet(udp(payloads[1]))]
    write_capture(tmp_path / "captures/Web DDoS" / name, frames)
    rows = [f"10.0.0.1,5353,192.168.1.200,60000,udp,63,{28 + len(p)},{p.hex()},0,Web DDoS" for p in payloads]
    captured, table = load_data(tmp_path / "captures"), load_data(write_lines(tmp_path / "t.csv", [HEADER, *rows]))
    np.testing.assert_equal(features(captured), features(table))
    assert features(table)[0].tolist() == [5353, 60000, 63, 30, *ADDRESSES, 0, 1, 0, 0x12, 0x34] + [0] * 1498
    assert captured.classes == table.classes == ("Web DDoS",)
    assert "of 3 frames, skipped 1 not IP" in capsys.readouterr().err


def test_each_interface_of_a_pcapng_has_its_own_link_type(tmp_path):
    path = write_capture(tmp_path / "x/a.pcapng", [ethernet(udp(b"abc"))])
    second = dpkt.pcapng.InterfaceDescriptionBlockLE(linktype=101)
    packet = dpkt.pcapng.EnhancedPacketBlockLE(iface_id=1, pkt_data=udp(b"abc"))
    path.write_bytes(path.read_bytes() + bytes(second) + bytes(packet))
    first, other = features(load_data(tmp_path))
    np.testing.assert_equal(first, other)


def test_a_big_endian_pcap(tmp_path):
    (tmp_path / "x").mkdir()
    start = struct.pack(">IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)
    (tmp_path / "x/a.pcap").write_bytes(start + struct.pack(">IIII", 0, 0, 31, 31) + udp(b"abc"))
    assert tuple(features(load_data(tmp_path))[0, :15]) == PLAIN[0]


@pytest.mark.parametrize("name", ["a.pcap", "a.pcapng"])
@pytest.mark.parametrize("missing", [1, 30, 50])
def test_a_cut_off_capture_is_reported_with_its_packet(tmp_path, name, missing):
    path = write_capture(tmp_path / "x" / name, [ethernet(udp(b"abc"))] * 3)
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(PrunelabError, match=f"{name} is cut off in packet 3"):
        load_data(tmp_path)


LINES = packet_lines({"Benign": 3, "SYN Flood": 3})


def recelled(change):
    return [",".join(change(line.split(","))) for line in LINES]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES).replace(",", ";"),
        "\n".join(LINES).replace(",", "\t"),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n".join(["Capture of May, lab 2", "", *LINES[:3], "", ",,,,,,,,,", *LINES[3:]]),
        "\n".join([HEADER.upper().replace(",", ", ").replace("_", " "), *LINES[1:]]),
        "\n".join(recelled(reversed)),
        "\n".join(
            [*LINES[:-1], LINES[-1].replace("SYN Flood", " syn flood ").replace("udp", "UDP").replace("ff", "FF")]
        ),
        "\n".join(
            [HEADER, *recelled(lambda c: [*c[:7], bytes.fromhex(c[7]).hex(":") if c[1] != "sport" else "", *c[8:]])[1:]]
        ),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    clean = load_data(write_lines(tmp_path / "clean.csv", LINES))
    (tmp_path / "it's [1].csv").write_bytes(text.encode())
    other = load_data(tmp_path / "it's [1].csv")
    assert (other.main.fingerprint(), other.classes) == (clean.main.fingerprint(), clean.classes)


def test_gzip_and_parquet_and_a_payload_of_digits(tmp_path):
    plain = write_lines(
        tmp_path / "t.csv", [HEADER, "1.2.3.4,1,5.6.7.8,2,tcp,3,4,0012,0,a", "1.2.3.4,1,5.6.7.8,2,other,3,4,,0,b"]
    )
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    duckdb.read_csv(str(plain), dtype={"payload": "VARCHAR"}).write_parquet(str(tmp_path / "t.parquet"))
    for name in ("t.csv", "t.csv.gz", "t.parquet"):
        assert features(load_data(tmp_path / name))[:, 12:17].tolist() == [[1, 0, 0, 0, 0x12], [0, 0, 1, 0, 0]]


def test_a_truncated_gzip_is_refused(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("\n".join(packet_lines({"a": 9000})).encode())[:-2000])
    with pytest.raises(PrunelabError, match=r"t\.csv\.gz"):
        load_data(tmp_path / "t.csv.gz")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ffffffff", "ffxxffff", "row 20002: payload is 'ffxx"),
        ("ffffffff", "fffffff", "row 20002: payload"),
        ("10.0.0.1", "10.0.0.256", "row 20002: srcip is '10.0.0.256', not an IP address"),
        ("192.168.1.200", "", "row 20002: dstip is ''"),
        ("5353", "70000", "row 20002: sport is '70000'"),
        (",63,", ",6.5,", "row 20002: sttl"),
        (",udp,63", "", "line 20003: the row has 8 cells, and the header has 10"),
    ],
)
def test_a_bad_cell_is_reported_with_its_file_and_row(tmp_path, old, new, message):
    lines = [HEADER, *[LINES[1]] * 20_001, LINES[1].replace(old, new), LINES[2]]
    with pytest.raises(PrunelabError, match=f"t.csv, {message}"):
        load_data(write_lines(tmp_path / "t.csv", lines))


@pytest.mark.parametrize(("column", "name"), [(5, "sttl"), (7, "payload"), (9, "label")])
def test_a_missing_column_is_named(tmp_path, column, name):
    with pytest.raises(PrunelabError, match=f"t.csv has no column {name}"):
        load_data(write_lines(tmp_path / "t.csv", recelled(lambda cells: cells[:column] + cells[column + 1 :])))
