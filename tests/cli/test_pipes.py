import json
import os
import subprocess
import sys
import threading

import pytest

import prunelab
from tests.flows import flow_lines, write_flows
from tests.packets import ethernet, packet_lines, udp, write_capture, write_lines

LINES = flow_lines(12, seed=3)
NAMES, *ROWS = (line.split(",") for line in LINES)
TABLES = {
    "csv": LINES,
    "titled": ["Flows of May", "", *(line.replace(",", ";") for line in LINES)],
    "json": [
        json.dumps({n: c if n in ("proto", "label") else float(c) for n, c in zip(NAMES, row, strict=True)})
        for row in ROWS
    ],
    "zeek": ["#separator \\x09", "#fields\t" + "\t".join(NAMES), *map("\t".join, ROWS), "#close\t2026"],
    "arff": [
        "@relation flows",
        *(f"@attribute {n} {'string' if n in ('proto', 'label') else 'numeric'}" for n in NAMES),
        "@data",
        *LINES[1:],
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    return prunelab.train("mlp:8", write_flows(folder / "t.csv", 500), epochs=20).save(folder / "model")


def in_step(model, pipe, pieces, answers):
    """Each piece is sent only once the answers to those before it have come."""
    os.mkfifo(pipe)
    answered, late = threading.Semaphore(0), []

    def send():
        with pipe.open("wb", buffering=0) as stream:
            for piece, count in zip(pieces, answers, strict=True):
                stream.write(piece)
                late.extend(piece for _ in range(count) if not late and not answered.acquire(timeout=30))

    threading.Thread(target=send, daemon=True).start()
    found = []
    for each in prunelab.predict(model, pipe):
        found.append((each.row, each.label, pytest.approx(each.confidence, abs=1e-5)))
        answered.release()
    assert not late
    return found


def from_file(model, path):
    return [(each.row, each.label, each.confidence) for each in prunelab.predict(model, path)]


@pytest.mark.parametrize("kind", TABLES)
def test_a_piped_table_is_answered_row_by_row(kind, model, tmp_path):
    lines = TABLES[kind]
    is_row = [any(row[-2].rstrip("0") in line for row in ROWS) for line in lines]
    assert sum(is_row) == len(ROWS)
    found = in_step(model, tmp_path / "pipe", [f"{line}\n".encode() for line in lines], is_row)
    assert found == from_file(model, write_lines(tmp_path / "t.csv", LINES))


@pytest.mark.parametrize("ending", ["pcap", "pcapng"])
def test_a_piped_capture_is_answered_packet_by_packet(ending, tmp_path):
    table = write_lines(tmp_path / "t.csv", packet_lines({"Benign": 30, "Scan": 30}))
    artifact, frames = prunelab.train("mlp:8", table).artifact, [ethernet(udp(bytes([n] * 9))) for n in (0, 99, 255)]
    sizes = [write_capture(tmp_path / f"c.{ending}", frames[:count]).stat().st_size for count in (1, 2, 3)]
    content = (tmp_path / f"c.{ending}").read_bytes()
    pieces = [content[start:end] for start, end in zip([0, *sizes], sizes, strict=False)]
    assert in_step(artifact, tmp_path / "pipe", pieces, [1, 1, 1]) == from_file(artifact, tmp_path / f"c.{ending}")


@pytest.mark.slow
def test_the_command_answers_standard_input_before_it_ends_and_names_a_bad_row(model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "prunelab", "predict", model, "-"], text=True, **pipes) as process:
        print(*LINES[:3], sep="\n", file=process.stdin, flush=True)
        assert [process.stdout.readline().split(",")[0] for _ in range(3)] == ["row", "1", "2"]
        _, errors = process.communicate(LINES[3].replace(",", ",fast", 1) + "\n", timeout=60)
    assert (process.returncode, "stdin" in errors, "rate" in errors, "Traceback" in errors) == (2, True, True, False)


def test_a_piped_json_row_may_lack_every_column_and_drift_is_told_at_once(model, tmp_path, capsys):
    lines = [TABLES["json"][0], '{"uid": "C1"}', TABLES["json"][1].replace("tcp", "gre").replace("udp", "gre")]
    found = in_step(model, tmp_path / "pipe", [f"{line}\n".encode() for line in lines], [1, 1, 1])
    assert capsys.readouterr().err.count("hold a category that the model has no feature for") == 1
    assert found == from_file(model, write_lines(tmp_path / "t.jsonl", lines))
