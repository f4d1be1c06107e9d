import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab.training import TrainingSettings
from tests.networks import digit_tensors

STUDY = {
    "models": "mlp:24",
    "data": "digits",
    "seeds": [0, 1],
    "baseline": {"steps": 40},
    "steps": 7,
    "methods": ["magnitude", "thinet"],
    "budgets": "flops=50%",
}
# Ends its own process on the first `deaths` training steps that any process takes.
MORTAL = """
import os, pathlib, torch
class Net(torch.nn.Sequential):
    def forward(self, x):
        count = pathlib.Path(__file__).with_name("deaths")
        if self.training and (left := int(count.read_text())):
            count.write_text(str(left - 1))
            os._exit(9)
        return super().forward(x)
def net():
    return Net(torch.nn.Flatten(), torch.nn.Linear(64, 24), torch.nn.ReLU(), torch.nn.Linear(24, 10))
"""


def run(out, **changes):
    flags = {key: changes.pop(key) for key in ("retry_failed", "trust_code") if key in changes}
    return prunelab.run_study(STUDY | changes, out, workers=0, **flags)


def by_name(results):
    return {(cell.label, cell.seed): record for cell, record in results}


@pytest.mark.slow
def test_a_baseline_is_trained_once_and_every_row_gets_the_same_steps(tmp_path):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        found = by_name(run(tmp_path))
    assert len(steps) == 2 * (40 + 3 * 7)
    assert {label: found[label, 1].steps for label, _ in found} == {
        "unpruned": 40,
        "control": 7,
        "magnitude": 7,
        "thinet": 7,
    }
    trained = prunelab.train("mlp:24", "digits", steps=40, seed=1)
    by_hand = prunelab.prune(trained.artifact, "digits", method="thinet", keep="flops=50%", steps=7, seed=1)
    assert found["thinet", 1].measurement == by_hand.pruned.to_dict()
    assert found["unpruned", 1].measurement == by_hand.original.to_dict()


@pytest.mark.slow
def test_a_second_run_does_only_what_is_missing_and_a_key_follows_the_data_not_its_place(tmp_path):
    inputs, labels = digit_tensors()[1]
    np.savez(tmp_path / "a.npz", x=inputs.flatten(1), y=labels)
    out, data = tmp_path / "out", str(tmp_path / "a.npz")
    assert run(out, data=data).ran == 8
    moved = str((tmp_path / "a.npz").rename(tmp_path / "b.npz"))
    assert run(out, data=moved, title="Renamed", interval="normal").ran == 0
    for model in (out / "models").iterdir():
        (model / "model.safetensors").unlink()
    assert run(out, data=moved, methods=["random", "thinet"], seeds=[1]).ran == 2
    assert run(out, data=moved, steps=8, seeds=[1]).ran == 3
    np.savez(moved, x=inputs.flatten(1), y=labels.roll(1))
    assert run(out, data=moved, seeds=[1]).ran == 4


@pytest.mark.slow
def test_cells_that_fail_collapse_or_are_out_of_reach_are_recorded_and_the_rest_go_on(tmp_path, monkeypatch):
    methods = ["consensus", {"name": "random", "training": {"lr": 1e30}}, "thinet", "magnitude"]
    with monkeypatch.context() as patch:
        patch.setattr("prunelab.methods.width.thinet.scales", lambda *_: 1 / 0)
        results = run(tmp_path, methods=methods, budgets=["flops=50%", "flops=1%"], seeds=[0])
    statuses = {(cell.label, cell.budget): record.status for cell, record in results if cell.budget}
    assert [statuses[name, "flops=50%"] for name in ("consensus", "random", "thinet", "magnitude")] == [
        *("out_of_reach", "collapsed", "failed", "done")
    ]
    assert {status for (_, budget), status in statuses.items() if budget == "flops=1%"} == {"out_of_reach"}
    assert "1 failed, 1 collapsed, 5 out of reach" in prunelab.write_report(tmp_path).cautions[0]
    assert run(tmp_path, methods=methods, seeds=[0]).ran == 0
    again = run(tmp_path, methods=methods, seeds=[0], retry_failed=True)
    assert (again.ran, by_name(again)["thinet", 0].status) == (1, "done")


@pytest.mark.slow
def test_the_search_decides_on_validation_data_and_later_cells_use_its_winner(tmp_path):
    (inputs, labels), (test_inputs, test_labels) = digit_tensors()
    search = {"grid": {"lr": [1e-6, 0.02], "model": ["mlp:2", "mlp:24"]}}
    scores = []
    for name, truth in (("right", test_labels), ("wrong", test_labels.roll(1))):
        np.savez(tmp_path / f"{name}.npz", x_train=inputs, y_train=labels, x_test=test_inputs, y_test=truth)
        results = run(
            tmp_path / name, data=str(tmp_path / f"{name}.npz"), search=search, methods="magnitude", seeds=[0]
        )
        scores.append([record.measurement for cell, record in results if cell.kind == "search"])
    assert scores[0] == scores[1]
    assert list(results.index.winners.values()) == ["lr=0.02 model=mlp:24"]
    later = [record.task for cell, record in results if cell.kind != "search"]
    assert [(task["training"]["lr"], task["model"]["name"]) for task in later] == [(0.02, "mlp:24")] * 3


def test_from_scratch_the_control_is_trained_once_on_the_same_batches(tmp_path):
    steps = []
    settings = {"baseline": {"from_scratch": True}, "steps": 50, "budgets": ["weights=100%", "weights=30%"]}
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        control, whole, cut = (record for _, record in run(tmp_path, methods="percentile", seeds=[3], **settings))
    assert len(steps) == 3 * 50
    assert (whole.measurement, whole.details["history"]) == (control.measurement, control.details["history"])
    assert cut.measurement["nonzero_params"] < 0.32 * control.measurement["nonzero_params"]


@pytest.mark.slow
def test_published_compute_gives_each_phase_its_steps_and_is_marked(tmp_path, digits_resnet):
    methods = ["first-blocks", "dais", {"name": "magnitude", "steps": 5}]
    found = run(
        tmp_path, models=str(digits_resnet), baseline={}, seeds=[0], steps=2, compute="published", methods=methods
    )
    blocks = by_name(found)["first-blocks", 0]
    assert [each["steps"] for each in blocks.details["rounds"]] == [2] * 5
    assert [record.steps for _, record in found] == [0, 2, 10, 4, 5]
    report = prunelab.write_report(tmp_path)
    assert "unequal" in report.cautions[0]
    assert "the same steps" not in report.answers[0]


def test_a_schedule_for_each_phase_starts_again():
    recipe = TrainingSettings(100, 9e-4, "adam", "step", 0.0, "none", False, decay_steps=30, period=50)
    optimizer = torch.optim.SGD([torch.zeros(1)], 9e-4)
    scheduler, expected = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.1), []
    for _ in range(50):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [recipe.rate(step, 100) for step in range(100)] == pytest.approx(2 * expected)


def test_a_folder_in_use_or_with_other_files_or_from_a_newer_version_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(prunelab.PrunelabError, match="force=True"):
        run(tmp_path)
    with FileLock(tmp_path / "busy/.lock"), pytest.raises(prunelab.PrunelabError, match="Another run"):
        run(tmp_path / "busy")
    (tmp_path / "busy/study.json").write_text('{"format_version": 2}')
    with pytest.raises(prunelab.PrunelabError, match="Upgrade prunelab"):
        run(tmp_path / "busy")


def children_of(pid):
    return [int(n) for task in Path(f"/proc/{pid}/task").iterdir() for n in (task / "children").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_after_kill_9_the_workers_end_and_a_second_run_finishes_to_the_same_results(tmp_path):
    study, out = STUDY | {"steps": 150, "methods": ["magnitude", "random", "recreation"]}, tmp_path / "out"
    script = (
        "import sys, json, prunelab; prunelab.run_study(json.loads(sys.argv[1]), sys.argv[2], workers=2, threads=2)"
    )
    with subprocess.Popen([sys.executable, "-c", script, json.dumps(study), out], stderr=subprocess.DEVNULL) as driver:
        wait_for(lambda: len(list(out.glob("cells/[0-9a-f]*.json"))) >= 3)
        workers = children_of(driver.pid)
        os.kill(driver.pid, signal.SIGKILL)
    assert len(workers) >= 2
    wait_for(lambda: not any(map(is_running, workers)), seconds=30)
    finished = {file: file.stat().st_mtime_ns for file in out.glob("cells/[0-9a-f]*.json")}
    assert "not run yet" in prunelab.write_report(out).cautions[0]
    resumed, whole = (prunelab.run_study(study, folder, workers=0, threads=1) for folder in (out, tmp_path / "whole"))
    assert 0 < resumed.ran == 10 - len(finished)
    assert all(file.stat().st_mtime_ns == written for file, written in finished.items())
    assert [record.measurement for _, record in resumed] == [record.measurement for _, record in whole]


def mortal_study(folder, deaths):
    (folder / "mortal.py").write_text(MORTAL)
    (folder / "deaths").write_text(str(deaths))
    return STUDY | {"models": f"{folder}/mortal.py:net", "methods": "magnitude", "seeds": [0]}


@pytest.mark.slow
def test_a_lost_workers_cell_is_tried_again(tmp_path):
    results = prunelab.run_study(mortal_study(tmp_path, 1), tmp_path / "out", workers=1, trust_code=True)
    assert (tmp_path / "deaths").read_text() == "0"
    assert [record.status for _, record in results] == ["done"] * 3


@pytest.mark.slow
def test_a_worker_that_has_grown_is_renewed_without_a_warning(tmp_path, monkeypatch, recwarn):
    """loky looks at a worker's memory after a cell, if a second has passed since it last did."""
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "-1e12")
    study = STUDY | {"methods": "magnitude", "seeds": [0], "steps": 2000}
    results = prunelab.run_study(study, tmp_path, workers=1, threads=1)
    assert {record.status for _, record in results} == {"done"}
    assert [str(each.message) for each in recwarn if "loky" in each.filename] == []


@pytest.mark.slow
def test_a_cell_that_always_loses_its_worker_fails_with_those_that_need_it(tmp_path, monkeypatch):
    monkeypatch.setattr("prunelab.study.dispatch.ATTEMPTS", 1)
    results = prunelab.run_study(mortal_study(tmp_path, 9), tmp_path / "out", workers=1, trust_code=True)
    assert [record.message[:19] for _, record in results] == ["Its worker was lost"] + ["Its baseline failed"] * 2


def test_a_model_without_weights_is_trained_however_lucky_its_start(tmp_path):
    inputs = torch.randn(300, 4)
    labels = prunelab.load_model("mlp:24", (inputs, torch.arange(300) % 2), seed=3).model(inputs).diff()[:, 0]
    np.savez(tmp_path / "a.npz", x=inputs, y=labels > labels.median())
    lucky = prunelab.load_model("mlp:24", tmp_path / "a.npz", seed=3)
    assert prunelab.evaluate(lucky, tmp_path / "a.npz").accuracy > 0.7
    assert (
        by_name(run(tmp_path / "out", data=str(tmp_path / "a.npz"), baseline={}, seeds=[3]))["unpruned", 3].steps == 40
    )


def test_a_key_tells_a_files_role_and_a_search_outlasts_a_new_benchmark(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((30, 8, 8), np.uint8), y=np.arange(30) % 10)

    def keys(**changes):
        results = prunelab.run_study(STUDY | {"search": {"grid": {"lr": [0.1]}}} | changes, dry_run=True)
        return {cell.key for cell in results.index.cells}

    assert not set.intersection(
        *(keys(data={"name": "digits", role: str(tmp_path / "a.npz")}) for role in ("val", "test"))
    )
    assert len(keys() & keys(robustness="fgsm")) == 1


@pytest.mark.slow
def test_a_change_of_benchmarks_trains_nothing_and_gives_what_a_fresh_run_does(tmp_path):
    run(tmp_path / "grown", seeds=[0], limit=100)
    more = {"robustness": ["fgsm", "pgd"], "robustness_options": {"epsilon": 0.1}}
    for number, changes in enumerate([{"robustness": "fgsm"}, more]):
        steps = []
        with register_optimizer_step_post_hook(lambda *_, steps=steps: steps.append(1)):
            grown = run(tmp_path / "grown", seeds=[0], limit=100, **changes)
        fresh = run(tmp_path / str(number), seeds=[0], limit=100, **changes)
        assert (steps, grown.ran) == ([], 4)
        assert [(cell, each.measurement, each.steps, each.task) for cell, each in grown] == [
            (cell, each.measurement, each.steps, each.task) for cell, each in fresh
        ]


@pytest.mark.slow
def test_a_cell_resumes_from_within_itself(tmp_path, monkeypatch):
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) in (25, 52):
            raise KeyboardInterrupt

    monkeypatch.setattr("prunelab.training.journal.Journal.is_due", True)
    with register_optimizer_step_post_hook(count):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run(tmp_path / "stopped", seeds=[0])
        resumed = run(tmp_path / "stopped", seeds=[0])
    # Only the two steps that were cut short are taken again.
    assert len(steps) == 40 + 3 * 7 + 2
    assert [each.measurement for _, each in resumed] == [each.measurement for _, each in run(tmp_path / "a", seeds=[0])]
    assert not (tmp_path / "stopped/checkpoints").exists()
