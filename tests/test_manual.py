"""The README's and the guides' examples, run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
from PIL import Image

import prunelab
from tests.any_models import review_model, reviews
from tests.packets import ethernet, udp, write_capture

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a page's fenced examples in an empty folder, and gives the Python names that they made."""
    monkeypatch.chdir(tmp_path)

    def run(page, respelt=()):
        text, names = (ROOT / page).read_text(encoding="utf-8"), {}
        for old, new in respelt:
            assert old in text
            text = text.replace(old, new)
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S):
            if language == "python":
                exec(code, names)
            for program, *words in (shlex.split(line, comments=True) for line in code.splitlines() if language == "sh"):
                if program == "prunelab":
                    assert (result := cli(*words)).exit_code == 0, result.stderr
                else:
                    subprocess.run([sys.executable if program == "python" else program, *words], check=True)
        return names

    return run


def test_the_quick_start(follow):
    names = follow("README.md")
    assert prunelab.evaluate("small", "digits", against="base").flops_reduction_pct >= 75
    assert onnxruntime.InferenceSession("small.onnx").get_outputs()[0].shape[1] == 10
    assert names["result"].pruned.accuracy > 0.9


def test_photos(follow, monkeypatch):
    for number in range(40):
        Path("photos", name := ["red", "green"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + number, 50), name).rotate(number).save(f"photos/{name}/{number}.jpg")
    # Nothing is downloaded, and the smallest ResNet that timm has stands in.
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **sizes: create(name, **sizes))
    follow(
        "docs/guides/photos.md", [("resnet18.a1_in1k", "test_resnet"), ("shape 128 --epochs 5", "shape 32 --epochs 60")]
    )
    rows = [line.split(",") for line in Path("classes.csv").read_text().splitlines()[1:]]
    assert [label for _, label, _, _ in rows] == ["green"] * 20 + ["red"] * 20
    assert Path("small.onnx").exists()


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


def test_packets(follow):
    generator = np.random.RandomState(0)
    for label, port in (("Benign", 443), ("Flood", 50_000)):
        frames = [ethernet(udp(generator.bytes(20), sport=port + number)) for number in range(120)]
        write_capture(Path("captures", label, "monday.pcap"), frames)
    follow("docs/guides/packets.md")
    assert prunelab.evaluate("small", "captures").accuracy == 1
    assert Path("detector").exists()


@pytest.mark.slow
def test_phone(follow):
    assert follow("docs/guides/phone.md")["classes"] == list("0123456789")


@pytest.mark.slow
def test_raspberry_pi(follow):
    follow("docs/guides/raspberry-pi.md", [("--threads 2", "--threads 1 --seconds 0.1")])
    assert prunelab.evaluate("fast", "digits", against="base").flops_reduction_pct > 20


@pytest.mark.slow
def test_microcontroller(follow):
    follow("docs/guides/microcontroller.md")
    assert Path("model.tflite").stat().st_size <= 100 * 1024
    assert prunelab.evaluate("tiny", "digits").accuracy > 0.9


def test_compare(follow):
    names = follow("docs/guides/compare.md")
    assert names["results"].to_dict()["counts"] == {"done": 24}
    assert prunelab.evaluate(names["small"], names["test"]).accuracy > 0.85
    assert "thinet" in Path("comparison/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
