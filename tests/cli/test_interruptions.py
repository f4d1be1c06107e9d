"""Real processes, which are killed, run out of room, or meet on one folder."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import prunelab
from prunelab import PrunelabError
from prunelab.artifact.folder import claimed

PRUNE = ["prune", "RESNET", "--steps", "40", "--train-limit", "128", "--batch-size", "16", "--no-latency"]
COMMANDS = {
    "train": (["train", "resnet20", "--steps", "40", "--batch-size", "16"], signal.SIGINT),
    "depth": ([*PRUNE, "--method", "consensus", "--keep", "flops=80%"], signal.SIGKILL),
    "width": ([*PRUNE, "--method", "dais", "--keep", "flops=60%"], signal.SIGKILL),
    "weights": ([*PRUNE, "--method", "percentile", "--keep", "weights=30%"], signal.SIGKILL),
    # Without the option, only this process would be held to one plan.
    "auto": ([*PRUNE, "--keep", "flops=60%", "--set", "plans=2"], signal.SIGKILL),
}
# Writes a line for each step, so that the signal comes in the middle of training however fast the machine is.
COUNTING = """
import signal
from torch.optim.optimizer import register_optimizer_step_post_hook
from prunelab.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
register_optimizer_step_post_hook(lambda *_: print(flush=True))
main()
"""


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("family", COMMANDS)
@pytest.mark.slow
def test_the_same_command_goes_on_after_a_kill_to_the_same_weights(cli, digits_resnet, tmp_path, family):
    command, how = COMMANDS[family]
    command = [str(digits_resnet) if word == "RESNET" else word for word in command]
    command += ["--data", "digits", "--threads", "1", "--device", "cpu", "--out"]
    out, whole = tmp_path / "out", tmp_path / "whole"
    with subprocess.Popen(
        [sys.executable, "-c", COUNTING, *command, out, "--checkpoint-every", "0"], stdout=subprocess.PIPE
    ) as process:
        assert all(process.stdout.readline() for _ in range(10))
        assert "Another run is working" in cli.refusal(*command, out)
        time.sleep(0.02)
        process.send_signal(how)
        assert process.wait() in (-signal.SIGKILL, 130)
    assert not out.exists()
    resumed = cli(*command, out)
    assert (resumed.exit_code, "Resuming" in resumed.stderr) == (0, True)
    cli.json(*command, whole)
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert sorted(tmp_path.iterdir()) == [out, whole]


@pytest.mark.slow
def test_a_write_that_runs_out_of_room_leaves_the_old_artifact(digits_resnet, tmp_path):
    out = shutil.copytree(digits_resnet, tmp_path / "out")
    before = files_in(out)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2); import prunelab.__main__"
    command = ["train", digits_resnet, "--data", "digits", "--steps", "2", "--out", out, "--force"]
    ended = subprocess.run([sys.executable, "-Bc", limited, *command], capture_output=True, text=True)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
    assert f"Error: Cannot write {out}" in ended.stderr
    assert files_in(out) == before


def test_a_full_disk_and_an_unwritable_folder_are_found_before_training(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("prunelab.api.train.train", None)
    command = ["train", "resnet20", "--data", "digits", "--out"]
    (tmp_path / "file").touch()
    assert "Cannot write" in cli.refusal(*command, tmp_path / "file" / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "1,000,000 bytes free" in cli.refusal(*command, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_saves_that_race_leave_one_whole_artifact(tmp_path):
    artifacts = [prunelab.train(name, "digits", steps=1).artifact for name in ("mlp:8", "mlp:9")]
    children = []
    for artifact in artifacts:
        if not (child := os.fork()):
            saved = 0
            try:
                while saved < 20:
                    try:
                        saved += bool(artifact.save(tmp_path / "out", force=True))
                    except PrunelabError as error:
                        if "Another run" not in str(error):
                            raise
            finally:
                os._exit(saved)
        children.append(child)
    assert [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children] == [20, 20]
    assert prunelab.load(tmp_path / "out").manifest.base.name in ("mlp:8", "mlp:9")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("renames", [1, 2])
def test_a_kill_within_a_replacement_is_mended_by_the_next_run(tmp_path, renames):
    old, new = (prunelab.train(name, "digits", steps=1).artifact for name in ("mlp:8", "mlp:9"))
    (old.save(out := tmp_path / "out") / "notes.txt").write_text("mine")
    if not (child := os.fork()):
        rename, left = Path.rename, iter(range(renames - 1))
        Path.rename = lambda *paths: (rename(*paths), next(left, None) is None and os._exit(0))
        try:
            new.save(out, force=True)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with claimed(out, force=True):
        assert prunelab.load(out).manifest.base.name == ["mlp:8", "mlp:9"][renames - 1]
    assert ((out / "notes.txt").read_text(), list(tmp_path.iterdir())) == ("mine", [out])
