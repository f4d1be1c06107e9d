"""Two gloo processes on the loopback interface, against one process with the same total batch."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prunelab
from tests.distributed.runs import RUNS, VALUES_PER_BATCH, network, summary

pytestmark = pytest.mark.slow
# Writes its process's number at each step of rank 1.
COUNTING = """
import os
from torch.optim.optimizer import register_optimizer_step_post_hook
from prunelab.cli import main
if os.environ["RANK"] == "1":
    register_optimizer_step_post_hook(lambda *_: print(os.getpid(), flush=True))
main()
"""


def torchrun(*arguments, **settings):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *place, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        **settings,
    )


def finished(*arguments):
    with torchrun(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            return (*process.communicate(timeout=900), process.returncode)
        finally:
            process.terminate()


def flat(weights):
    return torch.cat([each.flatten() for each in weights.values() if each.is_floating_point()])


def test_two_ranks_end_as_one_process_does(tmp_path, simulated, monkeypatch):
    monkeypatch.setattr("prunelab.data.feed.VALUES_PER_BATCH", VALUES_PER_BATCH)
    _, messages, status = finished("-m", "tests.distributed.runs", tmp_path)
    assert status == 0, messages
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name, run in RUNS.items():
        edits, weights = summary(run(threads=1, device="cpu"))
        assert first[name][0] == second[name][0] == edits, name
        torch.testing.assert_close(first[name][1], second[name][1], rtol=0, atol=0)
        # The repair solves ill-conditioned systems, which magnify the rounding of sums that are taken in another order.
        assert (flat(first[name][1]) - flat(weights)).norm() < 1e-3 * flat(weights).norm(), name
        assert name != "train" or (flat(weights) - flat(network().state_dict())).norm() > 1e-2 * flat(weights).norm()
    assert {edit["kind"] for edit in first["auto with splits"][0]} == {"split_layer"}
    assert (first["timed"] > 0, second["timed"]) == (True, 0)
    assert (set(first["batches"]), set(second["batches"])) == ({8}, {8, 9})
    torch.testing.assert_close(first["dropout"][1], second["dropout"][1], rtol=0, atol=0)
    assert [edits for edits, _ in first["frontier"]] == [edits for edits, _ in second["frontier"]] != []
    assert first["fresh"][0] == second["fresh"][0]
    assert first["fresh"][0][0]["kind"] == "replace_model"
    assert prunelab.write_report(tmp_path / "front").answers
    assert "differ in their weights" in first["refusal"] == second["refusal"]
    assert first["alone"] == 1


def test_a_killed_rank_stops_both_and_the_same_command_resumes(cli, tmp_path):
    base = prunelab.train("mlp:64,64", "digits", epochs=5).save(tmp_path / "base")
    (script := tmp_path / "counting.py").write_text(COUNTING)
    command = ["prune", base, "--data", "digits", "--method", "thinet", "--repair", "--keep", "flops=50%"]
    command += ["--steps", 200, "--optimizer", "sgd", "--no-latency", "--device", "cpu", "--out"]
    out = tmp_path / "out"
    with torchrun(script, *command, out, "--checkpoint-every", 0, stdout=subprocess.PIPE) as process:
        *_, victim = (int(process.stdout.readline()) for _ in range(20))
        os.kill(victim, signal.SIGKILL)
        # The pipe closes once no rank holds it.
        process.communicate(timeout=120)
    assert (process.returncode, out.exists()) == (1, False)
    printed, messages, status = finished("-m", "prunelab", *command, out, "--json")
    assert (status, messages.count("Resuming"), messages.count("going on after step")) == (0, 1, 1), messages
    assert json.loads(printed)["steps"] == cli.json(*command, tmp_path / "whole")["steps"] == 200
    resumed, whole = (prunelab.load(folder) for folder in (out, tmp_path / "whole"))
    assert resumed.manifest.edits == whole.manifest.edits
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "counting.py", "out", "whole"]
