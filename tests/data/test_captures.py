"""Captures as their tools leave them."""

import gzip
import struct

import pytest

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.intrusion.captures import frames
from tests.packets import ethernet, udp, write_capture

FRAME, CHECK = ethernet(udp(b"payload!" * 10)), b"\xde\xad\xbe\xef"
ARP = ethernet(bytes(28), kind=0x0806)


def pcap(captured, length, link=1):
    return (
        struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, link)
        + struct.pack("<IIII", 0, 0, len(captured), length)
        + captured
    )


def pcapng(captured, interface=b"", flags=b"", order="<"):
    def block(kind, body):
        return struct.pack(f"{order}II", kind, len(body) + 12) + body + struct.pack(f"{order}I", len(body) + 12)

    def option(code, value):
        return struct.pack(f"{order}HH", code, len(value)) + value.ljust(4, b"\0") + bytes(4) if value else b""

    packet = struct.pack(f"{order}5I", 0, 0, 0, len(captured), len(captured)) + captured + bytes(-len(captured) % 4)
    section = block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))
    return (
        section
        + block(1, struct.pack(f"{order}HHI", 1, 0, 0) + option(13, interface))
        + block(6, packet + option(2, flags))
    )


@pytest.mark.parametrize(
    "saved",
    [
        pcap(FRAME + CHECK, len(FRAME) + 4, link=0x24000001),
        pcap(FRAME + CHECK, len(FRAME) + 4, link=0x50000001),
        pcap(FRAME + CHECK[:2], len(FRAME) + 4, link=0x24000001),
        pcapng(FRAME + CHECK, interface=b"\x04"),
        pcapng(FRAME + CHECK, interface=b"\x20", order=">"),
        pcapng(FRAME + CHECK, flags=struct.pack("<I", 4 << 5 | 1)),
        pcapng(FRAME, flags=struct.pack("<I", 1)),
    ],
    ids=["libpcap", "the draft", "cut within it", "bytes", "bits", "a packet's flags", "none"],
)
def test_a_frame_check_sequence_is_left_out(tmp_path, saved):
    (tmp_path / "a.pcap").write_bytes(saved)
    assert list(frames(tmp_path / "a.pcap")) == [(1, FRAME)]


def test_rotated_captures_are_read_in_their_order_and_other_files_are_named(tmp_path, capsys):
    names = ["b.pcap", "b.pcap1", "b.pcap2", "b.pcap10", "c.pcapng.1"]
    for number, name in enumerate([*names, "d.dump"]):
        write_capture(tmp_path / "Benign" / name, [ethernet(udp(b"", sport=number))])
    assert load_data(tmp_path).main.store.headers[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert "d.dump is not named as a capture is" in capsys.readouterr().err


def test_a_short_snap_length_is_counted(tmp_path, capsys):
    write_capture(tmp_path / "Benign/whole.pcap", [FRAME] * 2)
    (tmp_path / "Benign/short.pcap").write_bytes(pcap(FRAME[:64], len(FRAME)))
    load_data(tmp_path)
    assert "1 of 3 packets were cut short by the capture's snap length" in capsys.readouterr().err
    load_data(tmp_path, drop="payload")
    assert capsys.readouterr().err == ""


def test_a_class_or_a_capture_with_no_readable_frame_is_an_error_that_names_the_protocol(tmp_path, capsys):
    for label in ("Benign", "Flood"):
        write_capture(tmp_path / "all" / label / "a.pcap", [ethernet(udp(label.encode(), sport=n)) for n in range(20)])
    quiet = write_capture(tmp_path / "all/Benign/night.pcap", [ARP, ARP, ethernet(bytes(30), kind=0x88B5)])
    trained = prunelab.train("mlp:2", tmp_path / "all", steps=1).artifact
    assert "no frame in night.pcap can be read" in capsys.readouterr().err
    with pytest.raises(PrunelabError, match="holds 2 of ARP, 1 of EtherType 0x88b5"):
        list(prunelab.predict(trained, quiet))
    write_capture(tmp_path / "all/Spoofing/a.pcap", [ARP])
    with pytest.raises(PrunelabError, match="Spoofing has no frame that can be read: it holds 1 of ARP"):
        load_data(tmp_path / "all")


def test_a_damaged_compressed_capture_gives_one_message(tmp_path):
    packed = bytearray(gzip.compress(write_capture(tmp_path / "a.pcap", [FRAME] * 50).read_bytes()))
    packed[10] |= 0b110
    (tmp_path / "a.pcap.gz").write_bytes(packed)
    with pytest.raises(PrunelabError, match=r"Cannot read packet 1 of .*invalid block type"):
        list(frames(tmp_path / "a.pcap.gz"))
