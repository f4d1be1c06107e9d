"""The README's and the guides' examples, run as they are written."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import typer
from PIL import Image

import prunelab
from prunelab.cli import app
from tests import decoders
from tests.any_models import review_model, reviews
from tests.packets import ethernet, udp, write_capture

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
README_SECTIONS = QUICK_START, BUDGET, FRONTIER = "Quick start", "To a budget", "The fastest model for each accuracy"
CAPTURES_TO_C = "Train, prune and export"

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def sections_of(text):
    """Map each second-level heading to the text under it."""
    return dict(section.split("\n", 1) for section in re.split(r"^## ", text, flags=re.M)[1:])


def lines_of(code):
    return code.replace("\\\n", " ").splitlines()


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Run the fenced examples of a page, or of its `sections`, in an empty folder. Return the Python names made."""
    monkeypatch.chdir(tmp_path)

    def run(page, respelt=(), sections=()):
        text, names = (ROOT / page).read_text(encoding="utf-8"), {}
        if sections:
            text = "".join(sections_of(text)[heading] for heading in sections)
        for old, new in respelt:
            assert old in text
            text = text.replace(old, new)
        for language, code in EXAMPLE.findall(text):
            if language == "python":
                exec(code, names)
            for program, *words in (shlex.split(line, comments=True) for line in lines_of(code) if language == "sh"):
                if program == "prunelab":
                    assert (result := cli(*words)).exit_code == 0, result.stderr
                else:
                    subprocess.run([sys.executable if program == "python" else program, *words], check=True)
        return names

    return run


def write_noisy_photos(folder, colour, count, side):
    Path(folder).mkdir(parents=True)
    generator = np.random.RandomState(0)
    for number in range(count):
        pixels = generator.randint(100, size=(side, side, 3)) + colour
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{number}.png")


def write_captures():
    """Write a capture for each of two labels, and return the first frame of each."""
    generator, first_frames = np.random.RandomState(0), {}
    for label, port in (("Benign", 443), ("Flood", 50_000)):
        frames = [ethernet(udp(generator.bytes(20), sport=port + number)) for number in range(120)]
        write_capture(path := Path("captures", label, "monday.pcap"), frames)
        first_frames[path] = frames[0]
    return first_frames


def test_the_readme_prunes_to_a_budget(follow):
    names = follow("README.md", [('"flops=25%"', '"flops=25%", steps=100')], [BUDGET])
    assert prunelab.evaluate("small", "digits", against="base").flops_reduction_pct >= 75
    assert onnxruntime.InferenceSession("small.onnx").get_outputs()[0].shape[1] == 10
    assert names["result"].pruned.accuracy > 0.9


@pytest.mark.slow
def test_the_quick_start_with_unlabelled_photos(follow, simulated, monkeypatch):
    write_noisy_photos("photos", (0, 0, 0), count=40, side=32)
    create = timm.create_model

    def without_download(name, pretrained, **sizes):
        model = create(name, **sizes)
        # With random weights the classes nearly tie, and rounding would decide between them.
        model.get_classifier().bias.data[0] = 5
        return model

    monkeypatch.setattr(timm, "create_model", without_download)
    follow("README.md", [("resnet18.a1_in1k", "test_resnet --input-shape 32")], [QUICK_START])
    assert prunelab.load("fast").precision == "int8"
    assert onnxruntime.InferenceSession("fast.onnx").get_outputs()[0].shape[1] == 1000


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-cli"), reason="llama.cpp is not installed")
def test_the_guide_from_a_checkpoint_to_llama_cpp(follow, capfd):
    decoders.saved(Path("tuned"), decoders.tuned())
    decoders.written(Path("train.jsonl"), decoders.TRAIN)
    decoders.written(Path("test.jsonl"), decoders.TEST[:8])
    respelt = [("params=24%", "params=50%"), ("--time 19m", "--steps 20 --no-latency")]
    respelt += [
        ("Where is my card?\\nIntent:", "What is my pear?\\nIt is"),
        ("--single-turn", "--single-turn --offline"),
    ]
    follow("docs/guides/llama-cpp.md", respelt, ["Prune, export and run"])
    assert "a fruit" in capfd.readouterr().out


@pytest.mark.slow
def test_the_readme_finds_the_frontier_of_two_models(follow, simulated):
    write_noisy_photos("photos/red", (150, 0, 0), count=50, side=8)
    write_noisy_photos("photos/green", (0, 150, 0), count=50, side=8)
    prunelab.train("mlp:256", "photos", steps=50).save("resnet")
    prunelab.train("mlp:32", "photos", steps=50).save("mobilenet")
    follow("README.md", [("--time 20m", "--steps 30 --points 2 --precision float32")], [FRONTIER])
    assert json.loads(Path("front/frontier.json").read_text())["points"][-1]["speedup"] > 1
    assert Path("front/report.html").exists()


@pytest.mark.slow
def test_photos(follow, monkeypatch):
    for number in range(40):
        Path("photos", name := ["red", "green"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + number, 50), name).rotate(number).save(f"photos/{name}/{number}.jpg")
    # Nothing is downloaded, and the smallest ResNet that timm has stands in.
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **sizes: create(name, **sizes))
    smaller = [("resnet18.a1_in1k", "test_resnet"), ("shape 128 --epochs 5", "shape 32 --epochs 60")]
    # The quick start's test runs the search, which takes longer than one cut.
    follow("docs/guides/photos.md", [*smaller, ("--out small\n", "--keep flops=50% --epochs 2 --out small\n")])
    rows = [line.split(",") for line in Path("classes.csv").read_text().splitlines()[1:]]
    assert [label for _, label, _, _ in rows] == ["green"] * 20 + ["red"] * 20
    assert Path("small.onnx").exists()


@pytest.mark.slow
def test_without_prunelab(follow):
    Path("texts.txt").write_text("\n".join(reviews()[0]))
    review_model(Path("bert"))
    names = follow("docs/guides/without-prunelab.md", [("hf:NAME", "hf:bert")])
    inputs = dict(names["tokenizer"](["good a b", "dull c d"], return_tensors="pt"))
    assert (
        names["model"](**inputs).logits.argmax(1).tolist()
        == names["module"](**inputs)["logits"].argmax(1).tolist()
        == [1, 0]
    )


@pytest.mark.slow
def test_text(follow, simulated):
    texts, labels = reviews()
    Path("texts.txt").write_text("\n".join(texts[:300]))
    Path("reviews.csv").write_text(
        "text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(texts[300:], labels[300:], strict=True))
    )
    published = review_model(Path("published"))
    names = follow(
        "docs/guides/text.md",
        [("distilbert/distilbert-base-uncased-finetuned-sst-2-english", str(published)), ("=50%", "=70%")],
    )
    assert [each["label"] for each in names["answers"]] == ["POSITIVE", "NEGATIVE"]
    assert len(Path("classes.csv").read_text().splitlines()) == 301


@pytest.mark.slow
def test_own_model(follow):
    result = follow("docs/guides/own-model.md")["result"]
    assert (result.original.metric - result.pruned.metric < 0.6, result.flops_reduction_pct > 40) == (True, True)
    inputs = {"noisy": np.zeros((3, 1, 9, 30), np.float32), "level": np.zeros(3, np.float32)}
    assert onnxruntime.InferenceSession("small.onnx").run(None, inputs)[0].shape == (3, 1, 9, 30)


@pytest.mark.slow
def test_packets_here_and_on_a_cortex_m4(follow, capfd):
    first_frames = write_captures()
    follow("docs/guides/packets.md", sections=[CAPTURES_TO_C])
    assert prunelab.evaluate("small", "captures").accuracy == 1
    assert Path("detector").exists()
    if not shutil.which("arm-none-eabi-gcc"):
        pytest.skip("The detector is built, and needs gcc-arm-none-eabi for its firmware.")
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    Path("frames.h").write_text(
        f"static const unsigned char frames[] = {{{','.join(map(str, b''.join(first_frames.values())))}}};\n"
        f"static const unsigned short lengths[] = {{{','.join(str(len(each)) for each in first_frames.values())}}};\n"
    )
    follow("docs/guides/packets.md", sections=["On a Cortex-M4"])
    assert Path("firmware.elf").exists()
    if not shutil.which("qemu-system-arm"):
        pytest.skip("The firmware is built, and needs qemu-system-arm to run.")
    expected = [next(prunelab.predict(prunelab.load("small"), capture)).label for capture in first_frames]
    capfd.readouterr()
    follow("docs/guides/packets.md", sections=["In an emulator"])
    assert [line for line in capfd.readouterr().err.splitlines() if not line.startswith("qemu-system-arm:")] == expected


@pytest.mark.slow
def test_phone(follow, resnet8):
    assert follow("docs/guides/phone.md", [("resnet20", resnet8)])["classes"] == list("0123456789")


@pytest.mark.slow
def test_raspberry_pi(follow):
    follow("docs/guides/raspberry-pi.md", [("--threads 2", "--threads 1 --seconds 0.1")])
    assert prunelab.evaluate("fast", "digits", against="base").flops_reduction_pct > 20


@pytest.mark.slow
def test_microcontroller(follow, resnet8):
    follow("docs/guides/microcontroller.md", [("resnet20", resnet8), ("flash=100KB", "flash=60KB")])
    assert Path("model.tflite").stat().st_size <= 60 * 1024
    assert prunelab.evaluate("tiny", "digits").accuracy > 0.9


@pytest.mark.slow
def test_compare(follow):
    names = follow("docs/guides/compare.md")
    assert names["results"].to_dict()["counts"] == {"done": 24}
    assert prunelab.evaluate(names["small"], names["test"]).accuracy > 0.85
    assert "thinet" in Path("comparison/report.html").read_text(encoding="utf-8")


def test_no_command_of_the_readme_or_a_guide_escapes_these_tests():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    followed = "".join(sections_of(readme)[heading] for heading in README_SECTIONS)
    assert EXAMPLE.findall(followed) == EXAMPLE.findall(readme)
    for page in (ROOT / "README.md", *ROOT.glob("docs/guides/*.md")):
        assert not re.findall(r"^ {4,}prunelab .*", page.read_text(encoding="utf-8"), re.M)


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: prunelab\.(\w+)$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == sorted(prunelab.__all__)


def test_the_map_of_the_code_names_files_that_exist():
    """A bare file name is in the folder that was named last."""
    text, folder = (ROOT / "docs/development.md").read_text(encoding="utf-8"), ROOT
    for name in re.findall(r"`([\w/.]+(?:\.py|\.j2|/))`", text):
        path = folder / name
        if "/" in name:
            path = ROOT / name if name.startswith(("src/", "tests/", "benchmarks/")) else ROOT / "src/prunelab" / name
        assert path.exists(), name
        folder = path if path.is_dir() else path.parent


def command_lines(text):
    """Return the words after `prunelab` in each command of a page's code blocks and inline code."""
    fence = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
    prose = fence.sub("", text)
    code = [code for language, code in fence.findall(text) if language in ("sh", "")]
    code += re.findall(r"(?:^ {4}.*\n)+", prose, re.M) + re.findall(r"`([^`]+)`", prose.replace("\n", " "))
    found = (re.search(r"(?:^\s*|\| |-m )prunelab (.*)", line) for line in lines_of("\n".join(code)))
    return [shlex.split(each[1], comments=True) for each in found if each]


@for_each_page
def test_commands_and_their_flags_exist(page):
    program = typer.main.get_command(app)
    for words in command_lines(page.read_text(encoding="utf-8")):
        command, rest = program, words
        while hasattr(command, "commands") and rest and not rest[0].startswith("--"):
            assert rest[0] in command.commands, words
            command, rest = command.commands[rest[0]], rest[1:]
        known = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
        assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= known, words


@for_each_page
def test_install_commands_name_extras_that_exist(page):
    text = page.read_text(encoding="utf-8")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    for names in re.findall(r'pip install [^`\n]*?"\.\[([^]]*)]"', text):
        assert set(names.split(",")) <= set(extras)
    assert not re.findall(r"""pip install ["']?prunelab""", text), "The package is on no index."


@for_each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
