"""Each kind of row of the scoreboard, and the Consensus headline, on tiny models and a few of the real images.

    pytest benchmarks/test_smoke.py

This takes a few minutes, so it is no part of CI. Run it before a long run.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import timm

import prunelab
from benchmarks import consensus_headline, harness, plain_loop
from benchmarks.scoreboard import bench, rivals, rows, running
from benchmarks.scoreboard.board import Board, Record, summary


@pytest.fixture
def tiny(monkeypatch):
    """Every model is a small one with random weights, on a few of the real images, and trains for a few steps."""
    load_data, prune, create = prunelab.load_data, prunelab.prune, timm.create_model

    def few(path):
        data = load_data(path)
        return replace(data, main=data.main.limited(80, 0), test=data.test.limited(20, 0))

    def small(name, pretrained, **sizes):
        if name.startswith("deit"):
            return create(name, depth=4, embed_dim=48, **sizes)
        return create("test_resnet", **sizes)

    def open_small(name, data, **settings):
        if name in harness.TIMM:
            side = {} if name == "deit" else {"input_shape": [48]}
            return prunelab.load_model(f"timm:{harness.TIMM[name]}", data, **settings | side)
        return prunelab.load_model("resnet20", data, weights=harness.data_folder() / "resnets/resnet20.safetensors")

    def briefly(model, data, **request):
        changes = {} if request.keys() & {"steps", "epochs", "time"} else {"steps": 2}
        # So small a model's time is mostly the call's, which no cut shortens.
        changes |= {"keep": "latency=99%"} if "precision" in request else {}
        return prune(model, data, latency_options={"seconds": 0.02}, **request | changes)

    monkeypatch.setattr(prunelab, "load_data", few)
    monkeypatch.setattr(prunelab, "prune", briefly)
    monkeypatch.setattr(timm, "create_model", small)
    for module in (harness, bench, rows):
        monkeypatch.setattr(module, "open_model", open_small)
    for name, value in {"SMALLER_SIDE": 32, "FLOWERS_TIME": "30s", "MOBILE_EPOCHS": 1}.items():
        monkeypatch.setattr(rows, name, value)
    monkeypatch.setattr(bench, "SECONDS_TIMED", 0.05)
    monkeypatch.setattr(rivals, "INT8_SAMPLES", 16)
    monkeypatch.setattr(rivals.peer, "CHOICES", rivals.peer.CHOICES[-2:])
    monkeypatch.setattr(plain_loop, "BATCH", 16)


# The text rows have no tiny models.
LEFT_OUT = "resnet56|train-[mc]|minilm|distilbert|vocabulary"


@pytest.mark.parametrize("name", [name for name in rows.ROWS if not re.match(LEFT_OUT, name)])
def test_a_row_runs(tiny, tmp_path, name):
    record = running.measure(name, bench.Bench(tmp_path))
    board = Board(rows={name: {0: Record.model_validate_json(record.model_dump_json())}})
    assert re.search(r"\| [01] of 1 \|", summary({name: rows.ROWS[name]}, board))
    # Twenty test images allow only multiples of five percent.
    assert all(each.score % 5 == 0 for each in (record.contest.ours, *record.contest.rivals))


def test_the_headline_runs_an_arm_at_a_time(tiny, tmp_path, monkeypatch):
    page = Path(shutil.copy(consensus_headline.PAGE, tmp_path))
    monkeypatch.setattr(consensus_headline, "PAGE", page)
    monkeypatch.setattr(consensus_headline, "KEEP", "flops=80%")
    monkeypatch.setitem(consensus_headline.ROBUSTNESS, "robustness_options", {"corruption_limit": 2})
    consensus_headline.main(["consensus", "--epochs", "1", "--folder", str(tmp_path)])
    assert page.read_text(encoding="utf-8").count("| Not run |") == 2
    consensus_headline.main(["--epochs", "1", "--folder", str(tmp_path)])
    assert "| Not run |" not in page.read_text(encoding="utf-8")
    steps = [json.loads((tmp_path / f"1-epochs/{arm}.json").read_text())["steps"] for arm in consensus_headline.ARMS]
    assert steps == [2, 2, 2]
