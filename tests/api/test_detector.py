import csv
import ctypes
import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.stats import beta
from sklearn.metrics import roc_curve
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import prunelab
from prunelab import PrunelabError
from prunelab.data import Samples
from prunelab.data.dataset import TensorStore
from prunelab.intrusion.baselines import tree_logits
from prunelab.intrusion.figures import detection_figures
from prunelab.intrusion.thresholds import allowed_alarms
from prunelab.structure.modules.scores import LastBias
from tests.c_models import Library
from tests.flows import flow_lines, write_flows
from tests.networks import fitted, small_vit, tinted
from tests.packets import ethernet, packet_lines, udp, write_capture, write_lines

BRIEFLY = {"steps": 300, "training": {"lr": 0.01}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    for seed, (name, count) in enumerate({"train": 3000, "val": 2000, "test": 6000}.items()):
        write_flows(folder / f"{name}.csv", count, seed)
    return folder


@pytest.fixture(scope="module")
def parts(folder):
    data = prunelab.load_data(folder / "train.csv", group=["Flood"])
    return {"data": data, "val": folder / "val.csv", "test": folder / "test.csv"}


@pytest.fixture(scope="module")
def trained(parts):
    return prunelab.train("mlp:32,32", **parts, false_alarms="2%", unfamiliar="1%", baselines=True, **BRIEFLY)


def features(artifact, path):
    samples = prunelab.load_data(path).main
    return samples.store.read(samples.rows, artifact.preprocessing).numpy()


def alarms(artifact, path):
    """On benign rows, by `predict`."""
    labels = [line.rsplit(",")[-1] for line in path.read_text().splitlines()[1:]]
    found = [each.label != "Benign" for each in prunelab.predict(artifact, path)]
    return np.array(found)[np.array(labels) == "Benign"]


def most_alarms(rows, rate):
    """By Clopper and Pearson's upper bound."""
    return max(count for count in range(rows) if beta.ppf(0.95, count + 1, rows - count) <= rate)


@pytest.mark.parametrize(("rows", "rate"), [(299, 0.01), (1000, 0.01), (5000, 0.001), (700, 0.05)])
def test_the_margin_is_clopper_and_pearsons(rows, rate):
    samples = Samples.of(TensorStore(torch.zeros(rows, 1)), torch.zeros(rows))
    assert allowed_alarms(samples, rate, "", "") == most_alarms(rows, rate)


@pytest.mark.slow
def test_the_threshold_uses_up_its_margin_and_no_more(trained, folder):
    raised = alarms(trained.artifact, folder / "val.csv")
    assert raised.sum() == most_alarms(len(raised), 0.02)
    assert trained.measurement.false_alarm_rate == pytest.approx(alarms(trained.artifact, folder / "test.csv").mean())
    assert 0.005 < trained.measurement.false_alarm_rate < 0.022
    by_attack = trained.measurement.detection["by_attack"]
    assert list(by_attack) == ["SYN Flood", "Scan", "UDP Flood"]
    caught = sum(each["recall"] * each["support"] for each in by_attack.values())
    assert caught / sum(each["support"] for each in by_attack.values()) == pytest.approx(
        trained.measurement.detection_rate
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked",
    [
        {"keep": "flash=3500", "target": "c", "precision": "int8", "steps": 250},
        {"precision": "int8"},
        {"keep": "params=30%", "method": "magnitude", "steps": 30, "false_alarms": 0.05},
        {"keep": "weights=30%", "method": "class-blind", "steps": 30},
    ],
)
def test_the_threshold_is_set_again_on_what_ships(asked, trained, parts, folder, tmp_path):
    result = prunelab.prune(trained.artifact, **parts, **asked)
    artifact, rate = prunelab.load(result.save(tmp_path / "small")), asked.get("false_alarms", 0.02)
    raised = alarms(artifact, folder / "val.csv")
    assert 0.6 * most_alarms(len(raised), rate) <= raised.sum() <= most_alarms(len(raised), rate)
    assert 0.4 * rate < result.original.false_alarm_rate < 1.1 * rate
    assert prunelab.evaluate(artifact, **parts) == result.pruned
    rows = features(artifact, folder / "val.csv")
    if asked.get("target") == "c":
        written = prunelab.export(artifact, tmp_path / "c")
        assert written.flash_bytes == result.budget["achieved"]["flash"] <= 3500
        found = [each for each, _ in map(Library(tmp_path / "c", 3).predict, rows)]
    else:
        session = onnxruntime.InferenceSession(prunelab.export(artifact, tmp_path / "m.onnx").path)
        found = session.run(None, {"input": rows})[0].argmax(1)
    assert [artifact.classes[each] for each in found] == [
        each.label for each in prunelab.predict(artifact, folder / "val.csv")
    ]


def test_none_takes_the_threshold_out_again(trained, parts):
    plain = prunelab.train("mlp:32,32", **parts, **BRIEFLY)
    undone = prunelab.train(trained.artifact, **parts, steps=0, false_alarms="none", unfamiliar="none")
    torch.testing.assert_close(undone.model.state_dict(), plain.model.state_dict())
    assert undone.measurement.unfamiliar_rate is None
    assert plain.measurement.false_alarm_rate > 2 * trained.measurement.false_alarm_rate


@pytest.mark.slow
def test_max_drop_counts_points_of_detection(trained, parts):
    result = prunelab.prune(trained.artifact, **parts, max_drop=6)
    assert result.details["max_drop"]["of"] == "detection_rate"
    assert result.pruned.params < result.original.params
    assert result.pruned.detection_rate > result.original.detection_rate - 0.08


@pytest.mark.parametrize(
    ("outputs", "last", "benign"), [(1, nn.Sigmoid(), 0), (1, nn.Identity(), 1), (2, nn.Softmax(1), 1)]
)
def test_any_kind_of_score_takes_a_threshold(outputs, last, benign):
    labels = torch.arange(2000) % 2
    data, held = ((torch.randn(2000, 3) + labels[:, None], labels) for _ in range(2))
    model = nn.Sequential(nn.Linear(3, outputs), last)
    result = prunelab.train(model, data, val=held, test=held, benign=str(benign), false_alarms=0.03, **BRIEFLY)
    assert result.measurement.false_alarm_rate == pytest.approx(most_alarms(1000, 0.03) / 1000)
    with pytest.raises(PrunelabError, match="Linear layer that has a bias"):
        prunelab.train(nn.Linear(3, 2, bias=False), data, val=held, benign="0", false_alarms=0.03)


def test_refusals(cli, trained, folder, tmp_path):
    train = "train", "mlp:8", "--out", tmp_path / "out", "--data"
    flows, other = folder / "train.csv", write_flows(tmp_path / "other.csv", 600, benign="Idle")
    assert "needs 2,995 different benign rows" in cli.refusal(*train, flows, "--false-alarms", "0.1%")
    assert "needs 2,995 different rows" in cli.refusal(*train, flows, "--unfamiliar", "0.001")
    assert "as in 0.1% or 0.001" in cli.refusal(*train, flows, "--false-alarms", "1")
    assert "Use --benign to name one of Idle" in cli.refusal(*train, other, "--false-alarms", "20%")
    assert "Idle" in cli.refusal(*train, other, "--benign", "Idel")
    copies = write_lines(tmp_path / "copies.csv", flow_lines(50)[:1] + flow_lines(50)[1:] * 40)
    assert "needs 299 different benign" in cli.refusal(*train, flows, "--val", copies, "--false-alarms", "1%")
    assert cli.json(*train, other, "--benign", "idle", "--steps", 5)["detection_rate"] is not None


@pytest.mark.slow
def test_a_table_without_labels_serves_for_auto(cli, trained, folder, tmp_path):
    bare = write_lines(tmp_path / "bare.csv", [line.rpartition(",")[0] for line in flow_lines(1500, 5)])
    prune = "prune", trained.save(tmp_path / "big"), "--data", bare, "--keep", "params=50%", "--no-latency"
    assert "--false-alarms none" in cli(*prune, "--out", tmp_path / "small").stderr
    found = cli.json(*prune, "--val", folder / "val.csv", "--test", folder / "test.csv", "--out", tmp_path / "small")
    assert found["pruned"]["detection_rate"] == pytest.approx(trained.measurement.detection_rate, abs=0.05)


def test_unfamiliar_rows_are_flagged_alike_in_python_and_in_c(cli, trained, folder, tmp_path):
    artifact = trained.artifact
    assert np.mean([each.unfamiliar for each in prunelab.predict(artifact, folder / "val.csv")]) <= 0.01
    strange = [f"{10**12 + 10**11 * n},{-40 - n},{9000 + n},tcp,{n + 7},Benign" for n in range(50)]
    mixed = write_lines(tmp_path / "mixed.csv", [*flow_lines(200, 9), ",-0.0,inf,tcp,0,Scan", *strange])
    rows = csv.DictReader(io.StringIO(cli("predict", trained.save(tmp_path / "a"), mixed).stdout))
    flags = [row["unfamiliar"] == "1" for row in rows]
    assert (sum(flags[:200]) <= 6, sum(flags[-50:]) >= 45) == (True, True)
    prunelab.export(tmp_path / "a", tmp_path / "c")
    library, inputs = Library(tmp_path / "c", 3), features(artifact, mixed)
    for function in (library.library.model_unfamiliar, library.library.model_unfamiliar_read):
        assert [function(ctypes.c_void_p(x.ctypes.data), library.predict(x)[0]) > 0 for x in inputs] == flags


def test_unfamiliar_packets_in_c(tmp_path):
    table = write_lines(tmp_path / "t.csv", packet_lines({"Benign": 400, "Scan": 400}))
    artifact = prunelab.train("mlp:8", table, epochs=3, unfamiliar="10%").artifact
    payloads = [b"\xff" * 4 + bytes(4), bytes(4) + b"\xff" * 4, *(bytes([n + 1, 2 * n, 7]) * 4 for n in range(30))]
    frames = [ethernet(udp(payload)) for payload in payloads]
    found = list(prunelab.predict(artifact, write_capture(tmp_path / "c.pcap", frames)))
    assert {each.unfamiliar for each in found} == {False, True}
    prunelab.export(artifact, tmp_path / "c")
    library = Library(tmp_path / "c", 2)
    signal = library.library.model_unfamiliar_packet
    in_c = [signal(frame, ctypes.c_size_t(len(frame)), library.predict_packet(frame)[0]) for frame in frames]
    assert in_c == [each.new_values * each.unfamiliar for each in found]


def test_the_curve_lies_on_scikit_learns():
    labels = torch.arange(4000) % 2
    logits = (torch.randn(4000, 2) + torch.eye(2)[labels]).numpy()
    curve = detection_figures(logits, Samples.of(TensorStore(labels), labels), ["ok", "bad"], [0])["curve"]
    points = set(
        zip(*roc_curve(labels, logits[:, 1].astype(float) - logits[:, 0], drop_intermediate=False)[:2], strict=True)
    )
    assert len(curve) > 15
    assert set(map(tuple, curve)) <= points


@pytest.mark.parametrize("splits", [1, 7, 60])
def test_the_start_of_a_tree_is_the_smaller_tree(splits):
    x = np.random.RandomState(0).randn(2000, 5).astype(np.float32)
    y = (x[:, 0] * x[:, 1] + x[:, 4] > 0) + 2 * (x[:, 2] + x[:, 3] > 1)
    whole, small = (DecisionTreeClassifier(max_leaf_nodes=n, random_state=0).fit(x, y) for n in (2001, splits + 1))
    assert tree_logits(whole, splits, x + 0.1, 4).argmax(1).tolist() == small.predict(x + 0.1).tolist()


@pytest.mark.slow
def test_baselines_and_the_report(cli, trained, parts, folder, tmp_path):
    found, saved = trained.measurement.baselines, trained.save(tmp_path / "a")
    assert (
        found["tree"]["flash_bytes"]
        <= found["tree"]["flash_allowed"]
        == prunelab.export(saved, tmp_path / "c").flash_bytes
    )
    for each in found.values():
        assert each["false_alarm_rate"] < 0.025
        assert each["detection_rate"] == pytest.approx(trained.measurement.detection_rate, abs=0.15)
    flags = "--data", folder / "train.csv", "--val", folder / "val.csv", "--test", folder / "test.csv", "--baselines"
    assert cli.json("evaluate", saved, *flags)["baselines"] == json.loads(json.dumps(found))
    assert (
        "Give the training data as --data"
        in cli("evaluate", saved, "--data", folder / "test.csv", "--baselines").stderr
    )
    prunelab.write_report(saved)
    assert "UDP Flood" in (saved / "tables/attacks.csv").read_text()
    assert "gradient boosting" in (saved / "figures/detection.svg").read_text()


@pytest.mark.slow
def test_a_study_compares_by_detection_beside_the_baselines(cli, folder, tmp_path):
    (tmp_path / "s.toml").write_text(
        f'models = "mlp:16"\ndata = "{folder}/test.csv"\nmethods = "magnitude"\nbudgets = ["params=50%"]\nseeds = [0]\n'
        'baseline = { steps = 200 }\nfalse_alarms = "5%"\nbaselines = true\nmetric = "detection_rate"\n'
    )
    cells = cli.json("study", "run", tmp_path / "s.toml", "--out", tmp_path / "out", "--workers", 1)["cells"]
    assert [list(cell["measurement"]["baselines"]) for cell in cells] == [["tree", "boosting"], ["tree"]]
    assert all(cell["measurement"]["false_alarm_rate"] < 0.06 for cell in cells)
    assert "points of detection" in prunelab.write_report(tmp_path / "out").answers[0]
    assert len((tmp_path / "out/tables/baselines.csv").read_text().splitlines()) == 4


@pytest.mark.slow
def test_a_rate_is_never_set_on_training_rows_and_another_rounding_is_warned_of(
    trained, parts, folder, tmp_path, capsys
):
    with pytest.raises(PrunelabError, match="Give the val= and test= that it had"):
        prunelab.prune(trained.artifact, parts["data"], test=parts["test"], keep="params=50%")
    with pytest.raises(PrunelabError, match="validation attacks cannot show"):
        prunelab.prune(trained.artifact, **parts, max_drop=0.2)
    for int8 in (False, True):
        prunelab.export(trained.artifact, tmp_path / str(int8), int8=int8, **parts)
        assert "its false alarms may differ" not in capsys.readouterr().err
    labels = np.array([line.rsplit(",")[-1] for line in parts["val"].read_text().splitlines()[1:]])
    benign = features(trained.artifact, parts["val"])[labels == "Benign"]
    library = Library(tmp_path / "True", len(trained.artifact.classes))
    raised = sum(trained.artifact.classes[library.predict(row)[0]] != "Benign" for row in benign)
    assert 0 < raised <= most_alarms(len(benign), 0.02)
    for_c = prunelab.prune(trained.artifact, **parts, precision="int8", target="c", latency=False).artifact
    prunelab.export(for_c, tmp_path / "floats.pt2")
    assert "its false alarms may differ" in capsys.readouterr().err


def test_a_rate_enlarges_the_validation_split_and_leaves_the_test_split(monkeypatch, folder):
    for module in ("data.splitting", "api.subject"):
        monkeypatch.setattr(f"prunelab.{module}.MOST_VAL_SAMPLES", 100)
    plain, rated = (prunelab.train("mlp:4", folder / "test.csv", steps=1, false_alarms=rate) for rate in (None, "2%"))
    records = [each.artifact.manifest.splits[0] for each in (plain, rated)]
    assert [(each.val, each.test) for each in records] == [(100, 1200), (480, 1200)]
    assert (
        prunelab.train(rated.artifact, folder / "train.csv", steps=1, false_alarms=0.05).artifact.manifest.splits[1].val
        == 240
    )


@pytest.mark.slow
def test_each_point_of_a_frontier_keeps_the_rate(trained, parts, folder, tmp_path, simulated):
    found = prunelab.frontier(trained.artifact, **parts, points=2, precision="float32", out=tmp_path / "f")
    assert (found.chosen_by, len(found.points) > 0) == ("detection_rate", True)
    for point in found.points:
        raised = alarms(point.artifact, folder / "val.csv")
        assert 0 < raised.sum() <= most_alarms(len(raised), 0.02)
    prunelab.write_report(tmp_path / "f")
    assert "Detection (%)" in (tmp_path / "f/tables/frontier.csv").read_text()


@pytest.mark.slow
def test_a_detector_with_a_smaller_input_is_judged_on_inputs_of_that_size():
    images, val = tinted(noise=0.1), tinted(400, noise=0.1, seed=1)
    only_resizes = {"resize": True, "min_width": 1, "depth": False, "samples": 64}
    rates = {"benign": "0", "false_alarms": "10%"}
    result = prunelab.prune(fitted(small_vit(), images), images, val=val, max_drop=5, options=only_resizes, **rates)
    assert (result.details["max_drop"]["of"], result.details["input_shape"][1] < 24) == ("detection_rate", True)
    assert result.pruned.detection_rate > 0.9


def test_logits_that_look_like_probabilities_take_a_threshold():
    model = nn.Linear(3, 2)
    nn.init.constant_(model.bias, 0.5)
    LastBias(model, torch.zeros(2, 3), [0]).add(2.0)
    assert model.bias.tolist() == [2.5, 0.5]


@pytest.mark.slow
def test_a_budget_of_flash_alone_gives_int8_c_with_a_smaller_signal(tmp_path, default_steps):
    draw = np.random.RandomState(0)
    labels = draw.randint(10, size=1500)
    rows = draw.randn(10, 30)[labels] + draw.randn(len(labels), 30)
    lines = [
        ",".join([*(f"{value:.3f}" for value in row), f"k{label}"]) for row, label in zip(rows, labels, strict=True)
    ]
    table = write_lines(tmp_path / "t.csv", [",".join([*(f"f{n}" for n in range(30)), "label"]), *lines])
    base = prunelab.train("mlp:64", table, benign="k0", unfamiliar="5%", **BRIEFLY)
    result = prunelab.prune(base.artifact, table, keep="flash=4KB")
    assert (result.target, result.precision, result.budget["met"]) == ("c", "int8", True)
    assert result.steps > 1000
    assert result.pruned.macro_f1 > base.measurement.macro_f1 - 0.1
    assert len(result.artifact.manifest.familiar.places) < len(base.artifact.manifest.familiar.places)
    assert prunelab.export(result.artifact, tmp_path / "c").flash_bytes <= 4096

    for request in ({"keep": "flash=8KB", "precision": "float32"}, {"keep": "flash=100KB"}):
        assert prunelab.prune(base.artifact, table, steps=0, **request).precision == "float32"
