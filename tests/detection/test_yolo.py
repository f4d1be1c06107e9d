"""A YOLO that Ultralytics trained, from its file to a file that Ultralytics opens without prunelab."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunelab
from prunelab import PrunelabError
from prunelab.data import Feed
from tests.boxes import photos, random_yolo, trained_yolo

pytestmark = pytest.mark.slow
GUIDE = Path(__file__).parents[2] / "docs/guides/yolo.md"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    file, data = trained_yolo(tmp_path_factory.mktemp("yolo"))
    return f"ultralytics:{file}", data


@pytest.fixture(scope="module")
def small(trained):
    return prunelab.prune(*trained, keep="flops=50%", steps=0)


def their_map(file, data, folder):
    from ultralytics import YOLO

    return YOLO(file).val(data=data, split="test", rect=False, plots=False, project=folder, device="cpu").box.map


def test_the_pixels_and_the_map_are_ultralytics_own(trained, small, tmp_path):
    from ultralytics.data.augment import LetterBox

    name, data = trained
    test = prunelab.load_data(data).test
    ours, _ = Feed(test, prunelab.load_model(name, input_shape=[80]).preprocessing, torch.device("cpu")).take(
        torch.arange(1)
    )
    theirs = LetterBox(80)(image=np.array(Image.open(test.store.root / test.store.files[0])))
    assert (255 * ours[0].permute(1, 2, 0) - torch.from_numpy(theirs)).abs().max() < 1.01
    assert (
        0.5
        < small.original.figures["map"]
        == pytest.approx(their_map(name.partition(":")[2], data, tmp_path), abs=0.01)
    )


def test_auto_keeps_the_map_where_a_cut_by_magnitude_loses_it(trained, small):
    plain = prunelab.prune(*trained, keep="flops=50%", method="magnitude")
    assert plain.pruned.figures["map"] + 0.2 < small.pruned.figures["map"] > small.original.figures["map"] - 0.1
    for block in (each for each in small.model.modules() if hasattr(each, "forward_split")):
        assert 2 * block.c == block.cv1.bn.num_features


def test_the_pt_works_without_prunelab_and_further_training_keeps_its_size(trained, small, tmp_path):
    prunelab.export(small.artifact, tmp_path / "small.pt")
    further = re.search(r"```python\n(from ultralytics import YOLO\nfrom .*?)```", GUIDE.read_text(), re.S)[1]
    further = further.replace('"data.yaml"', repr(str(trained[1])))
    further = further.replace("epochs=30", "epochs=1, amp=False, plots=False, workers=0, project='runs', device='cpu'")
    script = f"""
import json, sys
sys.modules["prunelab"] = None
from ultralytics import YOLO
found = {{"map": YOLO("small.pt").val(data={str(trained[1])!r}, split="test", rect=False, plots=False).box.map}}
found["boxes"] = len(YOLO("small.pt").predict({str(trained[1].parent / "images/test/000.png")!r})[0].boxes)
found["export"] = YOLO("small.pt").export(format="onnx", simplify=False)
try:
    YOLO("small.pt").train(data={str(trained[1])!r}, epochs=1, amp=False, plots=False, workers=0, project="runs")
except KeyError as error:
    found["refusal"] = str(error)
{further}
found["trained"] = model.ckpt_path
open("found.json", "w").write(json.dumps(found))
"""
    home = {"YOLO_CONFIG_DIR": str(tmp_path / "home")}
    (tmp_path / "home/Ultralytics").mkdir(parents=True)
    (tmp_path / "home/Ultralytics/Arial.ttf").symlink_to(Path(os.environ["YOLO_CONFIG_DIR"], "Ultralytics/Arial.ttf"))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env=os.environ | home)
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["map"], found["boxes"]) == (pytest.approx(small.pruned.figures["map"], abs=0.01), 2)
    assert "trainer=KeepCut" in found["refusal"]
    theirs = prunelab.evaluate(tmp_path / found["export"], trained[1], against=trained[0])
    assert theirs.pruned.figures == pytest.approx(small.pruned.figures, abs=1e-3)

    again = prunelab.prune(f"ultralytics:{tmp_path / found['trained']}", trained[1], keep="flops=80%", steps=0)
    assert again.original.params == small.pruned.params
    assert prunelab.evaluate(again.save(tmp_path / "again"), trained[1]).figures == again.pruned.figures


def test_int8_keeps_the_map_and_ultralytics_runs_its_file(trained, tmp_path, simulated):
    result = prunelab.prune(*trained, precision="int8", steps=0)
    assert result.details["int8"]["integer"] > 5
    assert result.pruned.figures["map"] > result.original.figures["map"] - 0.03
    prunelab.export(result.artifact, tmp_path / "small.onnx")
    assert their_map(tmp_path / "small.onnx", trained[1], tmp_path) == pytest.approx(
        result.pruned.figures["map"], abs=0.01
    )


def test_a_smaller_input_learns_from_the_original_at_its_own_size(trained, tmp_path):
    options = {"resize": True, "depth": False, "low_rank": False, "min_width": 1}
    plain, taught = (prunelab.prune(*trained, keep="flops=45%", options=options, steps=n) for n in (0, 80))
    assert taught.artifact.preprocessing.shape == (3, 64, 64)
    assert taught.pruned.figures["map"] > plain.pruned.figures["map"] + 0.03
    assert taught.likeness["map_agreement"] > 0.4
    prunelab.export(taught.artifact, tmp_path / "small.pt")
    assert their_map(tmp_path / "small.pt", trained[1], tmp_path) == pytest.approx(
        taught.pruned.figures["map"], abs=0.03
    )


def test_the_command_line_searches_by_map_and_reports_boxes(trained, cli, tmp_path, simulated):
    name, data = trained
    found = cli.json("prune", name, "--data", data, "--max-drop", "3", "--steps", "0", "--out", tmp_path / "a")
    assert (found["task"], found["details"]["max_drop"]["of"]) == ("detect", "map")
    assert found["flops_reduction_pct"] > 10
    assert cli("report", tmp_path / "a").exit_code == 0
    assert (tmp_path / "a/figures/examples.svg").read_text().count("<image") == 9
    assert re.search(
        r"mAP at 0.5:0.95.*\bgreen +\d+ +0\.\d", cli("evaluate", tmp_path / "a", "--data", data).stdout, re.S
    )
    assert cli.json("inspect", name)["flops"] == found["original"]["flops"]
    assert "ultralytics:" in cli.refusal("inspect", name.partition(":")[2])
    assert "no file gone.pt" in cli.refusal("inspect", "ultralytics:gone.pt")
    assert "writes a .pt file" in cli.refusal(
        "export", tmp_path / "a", "--format", "ultralytics", "--out", tmp_path / "b"
    )
    assert "--format ultralytics" in cli.refusal(
        "export", tmp_path / "a", "--format", "transformers", "--out", tmp_path / "b"
    )
    assert "class" in cli.refusal("predict", tmp_path / "a", data.parent / "images/test")


def test_a_frontier_without_labels_goes_by_the_originals_boxes(trained, tmp_path, simulated, capsys):
    name, data = trained
    found = prunelab.frontier(
        name, data.parent / "images/train", points=1, steps=0, precision="float32", out=tmp_path / "f"
    )
    assert (found.chosen_by, found.baselines[0].result.likeness) == ("map_agreement", {"map_agreement": 1})
    assert "the original's stand in" in capsys.readouterr().err
    assert any(each.name.startswith("input-") for each in found.baselines)
    assert "original's boxes" in prunelab.write_report(tmp_path / "f").path.read_text().replace("&#39;", "'")


@pytest.mark.parametrize(
    ("when_smaller", "when_cut", "expected"), [(5, 0.5, [False, False]), (5, 2, [False, True]), (2, 0.5, [True, True])]
)
def test_a_frontier_keeps_a_costly_input_size_until_a_point_is_lost(
    trained, simulated, monkeypatch, when_smaller, when_cut, expected
):
    offered = []

    class Unchanged:
        def __init__(self, search, problem, options, last, precision):
            offered.append(options.resize)
            self.cut = lambda share: last.copy()

    def drop_of(search, candidate):
        is_smaller = candidate.data.train.shape != search.root.train.shape
        return when_smaller if is_smaller else when_cut * bool(offered), 0.0

    monkeypatch.setattr("prunelab.methods.search.frontier.Cutter", Unchanged)
    monkeypatch.setattr("prunelab.methods.search.rounds.Search.drop_of", drop_of)
    monkeypatch.setattr("prunelab.methods.search.rounds.Search.size_of", lambda *_: 0.8 ** len(offered))
    prunelab.frontier(*trained, points=2, steps=0, precision="float32")
    assert offered == expected


def test_a_study_compares_detectors_by_map(trained, small, tmp_path):
    name, data = trained
    study = {"models": name, "data": str(data), "methods": "magnitude", "budgets": "flops=50%", "seeds": [0]}
    prunelab.run_study(study, tmp_path / "study", workers=0, trust_code=True)
    page = prunelab.write_report(tmp_path / "study").path.read_text()
    assert "points of mAP" in page
    assert ">MAP<" not in page
    assert f"{100 * small.original.figures['map']:.2f}" in page


def test_an_object_that_has_predicted_is_fused_and_still_reopens(trained, tmp_path):
    from ultralytics import YOLO

    yolo = YOLO(trained[0].partition(":")[2]).fuse()
    result = prunelab.prune(yolo, trained[1], keep="flops=70%", steps=0)
    assert prunelab.evaluate(result.save(tmp_path / "a"), trained[1]).figures == result.pruned.figures
    prunelab.export(tmp_path / "a", tmp_path / "a.pt")
    assert their_map(tmp_path / "a.pt", trained[1], tmp_path) == pytest.approx(result.pruned.figures["map"], abs=0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.update(activation="open('ran', 'w')"),
        lambda config: config["backbone"][0].__setitem__(2, "YAML"),
        lambda config: config["backbone"][0].__setitem__(2, "TorchVision"),
        lambda config: config["backbone"][0][3].append("ast"),
    ],
)
def test_an_artifact_runs_nothing_that_its_configuration_names(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from prunelab.api.load_model import taken_apart

    file = taken_apart(random_yolo("yolov8n")).save("a") / "prunelab.json"
    assert prunelab.load("a").model(photos(1))[0].shape == (1, 6, 84)
    change((manifest := json.loads(file.read_text()))["base"]["config"])
    file.write_text(json.dumps(manifest))
    with pytest.raises(PrunelabError, match="stored YOLO"):
        prunelab.load("a")
    assert not Path("ran").exists()


def test_opening_a_yolo_calls_nobody_and_leaves_stdout_and_the_environment_alone(trained, tmp_path):
    script = f"""
import os, sys, prunelab, PIL.Image

def refuse(event, _):
    assert event not in ("socket.getaddrinfo", "socket.connect"), event

sys.addaudithook(refuse)
prunelab.load_model({trained[0]!r})
assert PIL.Image.open.__module__ == "PIL.Image"
assert not os.environ.keys() & {{"OMP_NUM_THREADS", "YOLO_OFFLINE"}}
"""
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("YOLO_", "OMP_"))}
    done = subprocess.run(
        [sys.executable, "-c", script], env=plain | {"YOLO_CONFIG_DIR": str(tmp_path)}, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b""), done.stderr.decode()
