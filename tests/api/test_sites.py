"""A detector whose rates were set on another network keeps them for that network, or the command is refused."""

from dataclasses import replace

import pytest

import prunelab
from prunelab import PrunelabError
from prunelab.intrusion.thresholds import allowed_alarms
from tests.flows import flow_lines, write_flows
from tests.packets import write_lines

CUT = {"method": "magnitude", "keep": "params=90%"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_flows(tmp_path_factory.mktemp("home") / "home.csv", 2500)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Here all flows are larger, as attacks are at home."""
    header, *lines = flow_lines(800, seed=1)
    larger = [f"{8 * float(size):.6g},{rest}" for size, rest in (line.split(",", 1) for line in lines)]
    return write_lines(tmp_path_factory.mktemp("site") / "site.csv", [header, *larger])


@pytest.fixture(scope="module")
def base(home):
    return prunelab.train("mlp:16", home, false_alarms="10%", steps=100, training={"lr": 0.01}).artifact


@pytest.fixture(scope="module")
def sited(base, home, site):
    return prunelab.train(base, home, val=site, steps=0).artifact


def unrecorded(artifact):
    """As it was stored before artifacts recorded a site."""
    detector = artifact.manifest.detector.model_copy(update={"site": None})
    return replace(artifact, manifest=artifact.manifest.model_copy(update={"detector": detector}))


def false_alarms(artifact, site):
    return prunelab.evaluate(artifact, site).false_alarm_rate


COMMANDS = {
    "prune": lambda model, data: prunelab.prune(model, data, **CUT),
    "another rate": lambda model, data: prunelab.prune(model, data, false_alarms="20%", **CUT),
    "int8": lambda model, data: prunelab.prune(model, data, precision="int8"),
    "train": lambda model, data: prunelab.train(model, data, steps=1),
    "frontier": lambda model, data: prunelab.frontier(model, data, points=2, precision="float32"),
    "baselines": lambda model, data: prunelab.evaluate(model, data, baselines="tree"),
}


@pytest.mark.parametrize("stored", [lambda artifact: artifact, unrecorded], ids=["recorded", "unrecorded"])
@pytest.mark.parametrize("command", COMMANDS)
def test_without_the_sites_traffic_a_command_is_refused(command, stored, sited, home):
    with pytest.raises(PrunelabError, match="Give that traffic again with val="):
        COMMANDS[command](stored(sited), home)


def test_with_it_the_rate_holds_there_and_the_result_remembers(base, sited, home, site, tmp_path):
    small = prunelab.prune(sited, home, val=site, **CUT).save(tmp_path / "small")
    assert false_alarms(small, site) == false_alarms(sited, site) < 0.1 < 0.15 < false_alarms(base, site)
    with pytest.raises(PrunelabError, match="val="):
        prunelab.train(small, home, steps=1)
    assert not prunelab.train(small, home, steps=0, false_alarms="none").artifact.manifest.detector.threshold


def test_a_move_to_a_site_is_not_reported_as_what_pruning_did(base, sited, home, site):
    result = prunelab.prune(base, home, val=site, **CUT)
    assert result.original.accuracy == prunelab.evaluate(sited, home).accuracy != prunelab.evaluate(base, home).accuracy


def test_nor_is_a_move_between_two_prunings(base, home, site):
    moved = prunelab.train(prunelab.prune(base, home, **CUT).artifact, home, val=site, steps=0)
    result = prunelab.prune(moved.artifact, home, val=site, **CUT)
    assert result.original.false_alarm_rate == moved.measurement.false_alarm_rate


def test_rates_that_were_set_at_home_need_no_flag(base, home):
    again = prunelab.train(base, home, steps=0, false_alarms="20%").artifact
    for artifact in (base, again, unrecorded(base), unrecorded(again)):
        assert prunelab.prune(artifact, home, **CUT).original == prunelab.evaluate(artifact, home)


def test_a_site_that_was_given_as_the_data_is_kept_too(base, home, site, capsys):
    tuned = prunelab.train(base, site, steps=0, false_alarms="20%").artifact
    assert "are now set on some of" in capsys.readouterr().err
    with pytest.raises(PrunelabError, match="val="):
        prunelab.prune(tuned, home, **CUT)


def test_the_rate_of_unfamiliar_rows_belongs_to_its_site_too(base, home, site):
    artifact = prunelab.train(base, home, val=site, steps=0, false_alarms="none", unfamiliar="5%").artifact
    for each in (artifact, unrecorded(artifact)):
        with pytest.raises(PrunelabError, match="val="):
            prunelab.prune(each, home, **CUT)


@pytest.mark.slow
def test_an_int8_export_keeps_the_sites_threshold(sited, home, site, tmp_path):
    import onnxruntime

    samples = prunelab.load_data(site).main
    benign = samples.subset(samples.labels == sited.classes.index("Benign"))
    with pytest.raises(PrunelabError, match="Give that traffic again with val="):
        prunelab.export(sited, tmp_path / "m.onnx", int8=True, data=home)
    written = prunelab.export(sited, tmp_path / "m.onnx", int8=True, data=home, val=site)
    session = onnxruntime.InferenceSession(written.path)
    scores = session.run(None, {"input": benign.store.read(benign.rows, sited.preprocessing).numpy()})[0]
    raised = scores.argmax(1) != sited.classes.index("Benign")
    assert raised.mean() == pytest.approx(false_alarms(sited, site), abs=0.02)
    assert raised.sum() <= allowed_alarms(benign, 0.1, "", "")
