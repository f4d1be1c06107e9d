"""What each release stored opens with the results that it had there."""

import json
import shutil
from pathlib import Path

import pytest

import prunelab
from tests.released.record import STUDY, results_of, write_data

HERE = Path(__file__).parent
EXPECTED = {file.parent.name: json.loads(file.read_text()) for file in sorted(HERE.glob("*/expected.json"))}
ARTIFACTS = [(release, name) for release, expected in EXPECTED.items() for name in expected["artifacts"]]


@pytest.fixture(autouse=True)
def beside_the_data(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_same(found, expected):
    assert found["confidences"] == pytest.approx(expected["confidences"], abs=2e-3)
    for key in ("confusion_matrix", "sizes", "labels"):
        assert found[key] == expected[key]


@pytest.mark.parametrize(("release", "name"), ARTIFACTS)
def test_an_artifact_gives_the_same_split_and_verdicts_also_once_it_is_saved_again(release, name):
    expected = EXPECTED[release]["artifacts"][name]
    assert_same(results_of(HERE / release / name, expected["data"]), expected)
    assert_same(results_of(prunelab.load(HERE / release / name).save("again"), expected["data"]), expected)


@pytest.mark.parametrize(("release", "name"), [each for each in ARTIFACTS if "/" not in each[1]])
def test_an_artifact_is_pruned_further_on_the_same_split(release, name):
    expected = EXPECTED[release]["artifacts"][name]
    result = prunelab.prune(HERE / release / name, expected["data"], method="magnitude", keep="params=80%")
    class_sizes = [[sum(row) for row in each["confusion_matrix"]] for each in (result.pruned.to_dict(), expected)]
    assert class_sizes[0] == class_sizes[1]
    stored = prunelab.load(HERE / release / name).manifest.measurements
    assert result.to_dict()["compared_with"] == stored["compared_with"]


@pytest.mark.parametrize("release", EXPECTED)
def test_a_study_has_all_its_cells(release):
    results = prunelab.run_study(STUDY, shutil.copytree(HERE / release / "study", "study"), workers=0)
    assert (results.ran, results.to_dict()["counts"]) == (0, {"done": 4})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release, expected in EXPECTED.items() for name in expected["answers"]]
)
def test_a_report_gives_the_same_answers(release, name):
    assert prunelab.write_report(HERE / release / name, "report").answers == EXPECTED[release]["answers"][name]


@pytest.mark.parametrize("release", [release for release, expected in EXPECTED.items() if "probe" in expected])
def test_a_probes_timings_predict_the_same_time(release):
    expected, timings = EXPECTED[release]["probe"], HERE / release / "timings.json"
    found = prunelab.evaluate(HERE / release / expected["model"], "flows.csv", latency=True, target=timings)
    assert found.latency_ms == pytest.approx(expected["latency_ms"], rel=1e-3)
