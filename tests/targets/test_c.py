import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import prunelab
from prunelab.intrusion.frames import Skip, parse_frame
from prunelab.targets.c import literals
from tests import networks
from tests.c_models import Library, compiled
from tests.generated_frames import frames_of_all_kinds
from tests.masked_twin import randomised
from tests.packets import FRAMES, ethernet, packet_lines, udp, write_capture, write_lines

ETHERNET_FRAMES = [(frame, expected) for frame, link, expected in FRAMES if link == 1]
# Writes the count of each frame's features and their values, from a buffer of exactly the frame's length so that
# ASan sees any read past it.
PARSER = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.c"
int main(void)
{
    static int32_t values[1 << 16];
    uint16_t length;
    while (fread(&length, 2, 1, stdin) == 1) {
        uint8_t *frame = malloc(length);
        struct packet packet;
        int32_t count, i;
        if (fread(frame, 1, length, stdin) != length) return 1;
        if (parse_frame(frame, length, &packet) != (model_predict_packet(frame, length, NULL) >= 0)) return 2;
        count = parse_frame(frame, length, &packet) ? 15 + packet.payload_length + 1 : 0;
        for (i = 0; i < count; i++) values[i] = feature(&packet, i);
        fwrite(&count, 4, 1, stdout);
        fwrite(values, 4, count, stdout);
        free(frame);
    }
    return 0;
}
"""


def c_scores(library, inputs):
    classes, scores = zip(*map(library.predict, inputs.numpy()), strict=True)
    assert list(classes) == np.argmax(scores, 1).tolist()
    return torch.tensor(np.array(scores))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_lines(
        tmp_path_factory.mktemp("packets") / "t.csv", packet_lines({"Benign": 60, "Scan": 60, "Flood": 60})
    )


@pytest.fixture(scope="module")
def detector(table):
    return prunelab.train(
        "mlp:12,9", prunelab.load_data(table, drop="addresses"), epochs=100, training={"keep_best": False}
    ).artifact


@pytest.fixture(scope="module")
def c_parser(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    # Under ASan, a wider model would take far longer than the parser.
    prunelab.export(prunelab.train("mlp:2", prunelab.load_data(table, drop="addresses"), steps=1).artifact, folder)
    (folder / "parser.c").write_text(PARSER)
    program = compiled(
        folder, "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", files=["parser.c"]
    )

    def parse(frames):
        stream = b"".join(np.uint16(len(frame)).tobytes() + frame for frame in frames)
        done = subprocess.run(program, input=stream, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
        assert (done.returncode, done.stderr) == (0, b"")
        values = iter(np.frombuffer(done.stdout, np.int32).tolist())
        return [list(islice(values, count)) for count in values]

    return parse


def as_features(parsed):
    return [] if isinstance(parsed, Skip) else [*parsed[0], *parsed[1], 0]


@pytest.mark.slow
def test_the_c_parser_reads_the_python_parsers_test_frames(c_parser):
    assert c_parser([frame for frame, _ in ETHERNET_FRAMES]) == [as_features(each) for _, each in ETHERNET_FRAMES]


@pytest.mark.parametrize("lots", [1, pytest.param(50, marks=pytest.mark.slow)])
def test_whole_cut_and_mutated_frames_under_asan_and_ubsan_parse_as_in_python(lots, c_parser):
    for seed in range(lots):
        frames = [*frames_of_all_kinds(20_000, seed), bytes(12) + b"\x81\x00" * 2000]
        expected = [as_features(parse_frame(frame, 1)) for frame in frames]
        assert 0.5 < np.mean(list(map(bool, expected))) < 0.8
        assert c_parser(frames) == expected


def test_the_packet_function_gives_what_predict_does_from_many_threads(detector, tmp_path):

    frames = [frame for frame, _ in ETHERNET_FRAMES] + [
        ethernet(udp((bytes(4 * n) + b"\xff" * 4 + b"\x80" * 4).ljust(72, b"\0"))) for n in range(3)
    ]
    frames.append(ethernet(udp(bytes(range(250)) * 8)))
    predicted = {each.row - 1: each for each in prunelab.predict(detector, write_capture(tmp_path / "a.pcap", frames))}
    prunelab.export(detector, tmp_path / "c", name="ids")
    library = Library(tmp_path / "c", 3, name="ids")
    names = library.names("class_names", 3)
    assert {each.label for each in predicted.values()} == set(names)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(library.predict_packet, frames * 50))
    for number, (found, scores) in enumerate(answers):
        if (expected := predicted.get(number % len(frames))) is None:
            assert (found, np.isnan(scores).all()) == (-1, True)
        else:
            assert (names[found], torch.tensor(scores).softmax(0).max()) == (
                expected.label,
                pytest.approx(expected.confidence, 1e-4),
            )
    lines = "\n".join(frame.hex(":").upper() for frame in frames)
    shown = subprocess.run(
        [compiled(tmp_path / "c"), "--frames", "--names"], input=lines, capture_output=True, text=True
    )
    assert shown.stdout.split() == [predicted[n].label if n in predicted else "-" for n in range(len(frames))]


def symbols(folder):
    listed = subprocess.check_output(
        ["nm", compiled(folder, "-O2", "-fno-pie", "-c", files=["model.c"], out="model.o")], text=True
    )
    return [line.split()[-2:] for line in listed.splitlines()]


def assert_self_contained(folder, prefix="model"):
    found = symbols(folder)
    assert not [name for kind, name in found if kind in "bBdDC"]
    assert all(name.startswith(f"{prefix}_") for kind, name in found if kind in "TR")
    assert not {name for kind, name in found if kind == "U"} & {"malloc", "calloc", "free", "fopen", "printf"}


ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ELU(0.7), nn.ReLU6()]
ACTIVATIONS += [nn.Sigmoid(), nn.Hardtanh(-0.3, 0.4), nn.Identity(), nn.Softmax(1)]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_every_width_activation_and_layout_matches_pytorch(tmp_path, layout):
    widths = [300, 75, 1, 33, 8, 40, 17, 129, 64, 7, 16, 31, 9]
    layers = [nn.Flatten(), nn.BatchNorm1d(300)]
    for inputs, outputs, activation in zip(widths, widths[1:], ACTIVATIONS, strict=False):
        linear = nn.Linear(inputs, outputs, bias=outputs != 40)
        linear.weight.data *= 3 * ((torch.rand(outputs, inputs) < 0.6) | (inputs == 1))
        layers += [linear, nn.BatchNorm1d(outputs), activation, nn.Dropout(0.1)]
    model, inputs = (
        nn.Sequential(*layers, nn.BatchNorm1d(9), nn.Linear(9, 5), nn.LogSoftmax(1)),
        torch.randn(500, 3, 100),
    )
    for _ in range(60):
        model(inputs)
    result = prunelab.export(model, tmp_path, input_shape=(3, 100), layout=layout)
    assert result.layers == [layout] * 13
    expected = model.eval()(inputs[:20]).detach()
    assert expected.std(0).min() > 0.01
    torch.testing.assert_close(c_scores(Library(tmp_path, 5), inputs[:20]), expected, atol=2e-3, rtol=0)
    assert_self_contained(tmp_path)


@pytest.mark.slow
def test_each_layer_is_dense_or_sparse_by_itself_and_int8_is_a_quarter_of_the_size(tmp_path):
    pruned = prunelab.prune(
        "mlp:200", "digits", method="percentile", keep="weights=16%", epochs=30, protect="3"
    ).artifact
    results = {
        name: prunelab.export(pruned, tmp_path / name, data="digits", **options)
        for name, options in {
            "auto": {},
            "dense": {"layout": "dense"},
            "int8": {"layout": "dense", "int8": True},
        }.items()
    }
    assert results["auto"].layers == ["sparse", "dense"]
    sizes = {name: compiled(tmp_path / name, "-c", files=["model.c"]).stat().st_size for name in results}
    assert max(sizes["auto"], sizes["int8"]) < 0.5 * sizes["dense"]
    test = prunelab.load_data("digits").test
    found = c_scores(Library(tmp_path / "int8", 10), test.store.inputs[test.rows] / 255).argmax(1)
    assert results["int8"].int8_accuracy == pytest.approx(float((found == test.labels).float().mean()))
    assert results["int8"].accuracy == pytest.approx(prunelab.evaluate(pruned, "digits").accuracy)
    assert results["int8"].max_difference > 100 * results["dense"].max_difference


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs gcc-arm-none-eabi")
@pytest.mark.parametrize(("name", "layout"), [("mlp:3", "auto"), ("mlp:45,45", "sparse"), ("ids-small", "auto")])
def test_the_flash_and_ram_stated_hold_on_a_cortex_m4(table, tmp_path, name, layout):
    stated = prunelab.export(prunelab.load_model(name, table), tmp_path, layout=layout)
    flags = "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-O2", "-fstack-usage", "-c"
    built = compiled(tmp_path, *flags, files=["model.c"], out="model.o", compiler="arm-none-eabi-gcc")
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", built]).split()[6:9])
    assert (data, bss) == (0, 0)
    assert stated.flash_bytes - 8192 < text <= stated.flash_bytes
    frames = dict(re.findall(r":([a-z]\w*)\S*\t(\d+)", (tmp_path / "model.su").read_text()))
    del frames["from_floats"]
    assert stated.ram_bytes - 1024 < sum(map(int, frames.values())) <= stated.ram_bytes


def test_a_tables_names_stay_text_and_its_missing_values_are_filled_in(tmp_path):
    classes = ['a"};int x;/*', "??/\\n%s é", "*/ #error"]
    rows = [
        f'{n % 7},{["x*/", "y"][n % 2]},{n * 1e6},"{classes[n % 3].replace(chr(34), 2 * chr(34))}"' for n in range(90)
    ]
    table = write_lines(tmp_path / "t.csv", ['"a""*/??/",kind,big,label', *rows])
    artifact = prunelab.train("mlp:8", table, epochs=2).artifact
    prunelab.export(artifact, tmp_path / "c")
    (tmp_path / "c/model.c").write_text("#define MODEL_WITH_INPUT_NAMES\n" + (tmp_path / "c/model.c").read_text())
    library = Library(tmp_path / "c", 3)
    assert library.names("class_names", 3) == artifact.classes == sorted(classes)
    assert library.names("input_names", 4) == ['a"*/??/', "big", "kind=x*/", "kind=y"]
    inputs = torch.tensor([[np.nan, 5e7, 1, 0], [np.inf, -np.inf, 0, 1], [3, 1e6, 0, 0]])
    torch.testing.assert_close(c_scores(library, inputs), artifact.model(artifact.preprocessing(inputs)))


@settings(max_examples=300)
@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_a_literal_is_the_same_float(value):
    assert re.fullmatch(r"-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)f", literals.number(value))
    assert np.float32(literals.number(value)[:-1]) == np.float32(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: prunelab.load_model("resnet20").model, (3, 8, 8)), (networks.EncoderClassifier, (16, 8))],
)
def test_other_graphs_are_strict_c_without_a_heap(tmp_path, make, shape):
    model, inputs = randomised(make()).eval(), torch.rand(3, *shape)
    result = prunelab.export(model, tmp_path, input_shape=shape, name="net")
    expected = model(inputs).detach()
    torch.testing.assert_close(
        c_scores(Library(tmp_path, expected.shape[1], "net"), inputs), expected, atol=1e-4, rtol=1e-4
    )
    assert_self_contained(tmp_path, "net")
    if len(shape) == 3:
        assert result.ram_bytes < 5 * 4 * 16 * 8 * 8


@pytest.mark.slow
def test_a_packet_model_that_is_no_chain_still_reads_frames(table, tmp_path):
    model = networks.Net(lambda m, x: m.b((h := m.a(x)) + h.relu()), a=nn.Linear(1515, 4), b=nn.Linear(4, 3))
    artifact = prunelab.train(model, prunelab.load_data(table, use="addresses"), preprocessing="fit", epochs=1).artifact
    prunelab.export(artifact, tmp_path / "c")
    frame, parsed = ETHERNET_FRAMES[0]
    features = torch.tensor([(as_features(parsed) + [0] * 1500)[:1515]], dtype=torch.float32)
    expected = artifact.model(artifact.preprocessing(features))[0].detach()
    torch.testing.assert_close(
        torch.tensor(Library(tmp_path / "c", 3).predict_packet(frame)[1]), expected, atol=1e-4, rtol=1e-4
    )


def test_without_a_compiler_the_c_is_written_and_called_unchecked(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    found = cli.json("export", "mlp:8", "--data", "digits", "--format", "c", "--out", tmp_path / "c")
    assert (found["checked"], found["max_difference"]) == (False, None)
    assert sorted(file.name for file in (tmp_path / "c").iterdir()) == ["main.c", "model.c", "model.h"]


@pytest.mark.slow
def test_wrong_c_fails_its_check_and_leaves_an_earlier_export_as_it_was(detector, tmp_path, monkeypatch):
    prunelab.export(detector, tmp_path / "c")
    before = (tmp_path / "c/model.c").read_bytes()
    monkeypatch.setattr(literals, "number", lambda value: f"{np.float32(value * 1.1)!s}f")
    for folder in ("c", "new"):
        with pytest.raises(prunelab.PrunelabError, match="differ from the PyTorch model's"):
            prunelab.export(detector, tmp_path / folder, force=True)
    assert [each.name for each in tmp_path.iterdir()] == ["c"]
    assert (tmp_path / "c/model.c").read_bytes() == before


def test_a_users_own_main_is_never_replaced(detector, tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    with pytest.raises(prunelab.PrunelabError, match="would be lost"):
        prunelab.export(detector, tmp_path, force=True)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 2), (16, 32), (33, 8), (1, 2)])
def test_no_warning_when_the_compiler_knows_the_sizes(tmp_path, inputs, outputs):
    assert prunelab.export(nn.Sequential(nn.Linear(inputs, outputs)), tmp_path, input_shape=[inputs]).checked
    for level in ("-O2", "-O3", "-Os"):
        compiled(tmp_path, level, "-march=native")
