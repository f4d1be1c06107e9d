"""The C's struct for a table's row gives the alarms of `predict`."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from torch import nn

import prunelab
from prunelab.targets.c.literals import text
from tests.c_models import compiled
from tests.cli.test_bad_rows import encoded, piped
from tests.packets import write_lines

# By Zeek's name: the field in C, and the type.
FIELDS = {
    "id.resp_p": ("id_resp_p", "port"),
    "duration": ("duration", "interval"),
    "proto": ("proto", "enum"),
    "service": ("service", "string"),
    "history": ("history", "string"),
    "class": ("class_", "string"),
}
PROGRAM = """#include <math.h>
#include <stdio.h>
#include "model.h"
static const struct ids_flow flows[] = {%s};
int main(void) {
    size_t i;
    for (i = 0; i < sizeof flows / sizeof *flows; i++) {
        const int found = ids_predict_flow(&flows[i], NULL);
        printf("%%d %%d %%d\\n", found, ids_is_alarm(found), ids_unfamiliar_flow(&flows[i], found) > 0);
    }
    return ids_is_alarm(-1) || ids_is_alarm(IDS_CLASSES) || !ids_is_benign[0] || ids_is_benign[1];
}
"""


def rows_of(count, seed, strange=False):
    """Each category decides some labels. Zeek's histories differ in their letter case, and its protocols do not."""
    draw = np.random.RandomState(seed)
    for _ in range(count):
        port, duration = draw.choice([22, 80]), draw.choice([f"{draw.exponential():.4f}", "-"], p=[0.9, 0.1])
        proto = draw.choice(["tcp", "udp", *["TCP", "tc", "tcpx", "gre"] * strange])
        service = draw.choice(["http", "-", "Größe", *["https"] * strange])
        history, kind = draw.choice(["S", "s", "ShAD", *["shad"] * strange]), draw.choice(["a*/", 'b"'])
        votes = (proto.lower() == "tcp") + (service != "http") + (history == "S") + (kind == 'b"') + (port == 22)
        yield [str(port), duration, proto, service, history, kind], ["Benign", "Scan", "Worm"][votes // 2]


def zeek_log(rows):
    header = ["#separator \\x09", "\t".join(["#fields", "uid", *FIELDS, "label"])]
    header.append("\t".join(["#types", "string", *(kind for _, kind in FIELDS.values()), "string"]))
    return header + ["\t".join([f"C{number:x}Zq{number}", *cells, label]) for number, (cells, label) in enumerate(rows)]


def initialiser(cells):
    def value(cell, kind):
        if kind in ("port", "interval"):
            return "NAN" if cell == "-" else f"{float(cell)}f"
        return "NULL" if cell == "-" else text(cell)

    pairs = zip(FIELDS.values(), cells, strict=True)
    return "{" + ", ".join(f".{name} = {value(cell, kind)}" for (name, kind), cell in pairs) + "}"


class NoChain(nn.Module):
    def __init__(self, inputs=12):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(inputs, 16), nn.Linear(inputs, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.first(x) * self.second(x))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    log = tmp_path_factory.mktemp("zeek") / "conn.log"
    log.write_text("\n".join(zeek_log(rows_of(1500, 0))) + "\n", encoding="utf-8")
    return prunelab.load_data(log, drop="uid", split="rows")


@pytest.mark.parametrize("kind", ["floats", "int8 on fewer inputs", pytest.param("graph", marks=pytest.mark.slow)])
def test_a_zeek_stream_and_the_struct_give_the_same_alarms(cli, data, tmp_path, kind):
    settings = {"steps": 200, "training": {"lr": 0.02}, "unfamiliar": "5%"} | (
        {"preprocessing": "fit"} if kind == "graph" else {}
    )
    result = prunelab.train(NoChain() if kind == "graph" else "mlp:16", data, **settings)
    if kind.startswith("int8"):
        request = {"keep": "params=110", "method": "fresh", "target": "c", "precision": "int8", "steps": 100}
        result = prunelab.prune(result.artifact, data, **request)
        assert len(result.details["inputs_read"]) < 12
    prunelab.export(result.artifact, tmp_path / "c", format="c", name="ids")
    model = [result.save(tmp_path / "model"), *["--base", f"{__file__}:NoChain"] * (kind == "graph")]

    rows = list(rows_of(200, 1, strange=True))
    stream = piped(tmp_path, b"".join(encoded(zeek_log(rows))))
    answers = list(map(json.loads, cli("predict", *model, stream, "--pass", "uid", "--json").stdout.splitlines()))
    assert [each["uid"] for each in answers] == [f"C{number:x}Zq{number}" for number in range(len(rows))]

    write_lines(tmp_path / "c/flows.c", [PROGRAM % ",\n".join(initialiser(cells) for cells, _ in rows)])
    program = compiled(tmp_path / "c", *["-w"] * (kind == "graph"), files=["model.c", "flows.c"])
    found = [list(map(int, line.split())) for line in subprocess.check_output([program], text=True).splitlines()]
    classes = result.artifact.manifest.classes
    assert found == [[classes.index(each["label"]), each["alarm"], each["unfamiliar"]] for each in answers]
    assert 20 < sum(each["alarm"] for each in answers) < 190


@pytest.mark.parametrize("columns", [["int", "2nd */ x", "a.b", "a_b", "速度", "linux"], ["only text"]])
def test_any_column_gives_a_field_that_c_and_cpp_take(tmp_path, columns):
    cells = [[str(n % 5)] * len(columns) if len(columns) > 1 else ["xy"[n % 2]] for n in range(40)]
    lines = [",".join([*columns, "label"]), *(",".join([*row, "ab"[n % 2]]) for n, row in enumerate(cells))]
    (tmp_path / "t.csv").write_text("\n".join(lines), encoding="utf-8")
    artifact = prunelab.train("mlp:4", prunelab.load_data(tmp_path / "t.csv", split="rows"), steps=1).artifact
    prunelab.export(artifact, tmp_path / "c", format="c")
    assert "is_alarm" not in (tmp_path / "c/model.h").read_text()
    assert compiled(tmp_path / "c", "-std=gnu99").exists()
    if shutil.which("g++"):
        subprocess.run(["g++", "-fsyntax-only", "-x", "c++", tmp_path / "c/model.h"], check=True)
