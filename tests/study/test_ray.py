"""On a real Ray that stays on the loopback interface.

Even with its dashboard and usage statistics off, Ray asks the clouds' metadata addresses where it is, unless it finds
a cluster configuration in the home folder; and `ray start`, unlike `ray.init`, reports that statistics are off. So
the cluster gets a home with an empty configuration, and a proxy that shows whether any request was made after all.
"""

import json
import os
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

import prunelab
from tests.study.test_running import STUDY, mortal_study

HEAD = """
import sys, ray
resources = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 10**8}
context = ray.init("local", include_dashboard=False, log_to_driver=False, **resources)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
            "HOME": str(tmp_path),
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": "127.0.0.1,localhost",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment
        assert select.select([proxy], [], [], 0)[0] == []


@pytest.mark.slow
def test_cells_run_on_ray_with_a_gpu_each_and_a_lost_one_is_retried(cluster, tmp_path):
    address, environment = cluster
    study = mortal_study(tmp_path, deaths=1)
    with (tmp_path / "mortal.py").open("a") as code:
        code.write('\nif os.environ.get("CUDA_VISIBLE_DEVICES") == "0": pathlib.Path(__file__ + ".gpu").touch()\n')
    file = tmp_path / "study.toml"
    file.write_text("\n".join(f"{k} = {json.dumps(v).replace(': ', ' = ')}" for k, v in study.items()))
    command = ["study", "run", file, "--out", tmp_path / "out", "--ray", address, "--gpus-per-cell", "1", "--json"]
    command += ["--device", "cpu", "--trust-code"]
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    run = subprocess.run(
        [sys.executable, "-m", "prunelab", *command], env=environment, capture_output=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    assert b"worker was lost" in run.stderr
    assert (tmp_path / "mortal.py.gpu").exists()
    local = prunelab.run_study(study, tmp_path / "local", workers=0, threads=1, trust_code=True)
    assert [cell["measurement"] for cell in json.loads(run.stdout)["cells"]] == [each.measurement for _, each in local]
    assert prunelab.run_study(study, tmp_path / "out", workers=0, trust_code=True).ran == 0


@pytest.mark.parametrize(("device", "gpus"), [(None, 0), ("cuda", 1)])
def test_a_cluster_without_a_worker_is_given_the_cells_and_waited_for(tmp_path, monkeypatch, capsys, device, gpus):
    """A stand-in for Ray, whose worker comes up only once a cell is queued, as an autoscaler's does."""
    asked = []

    def remote(num_cpus, num_gpus, max_retries):
        def queued(function, order, threads, device):
            asked.append((num_cpus, num_gpus, device))
            return SimpleNamespace(future=partial(worker.submit, function, order, threads, "cpu"))

        return lambda function: SimpleNamespace(remote=partial(queued, function))

    head = {"Alive": True, "Resources": {"memory": 1e9}}
    ray = SimpleNamespace(is_initialized=lambda: True, cluster_resources=dict, nodes=lambda: [head], remote=remote)
    monkeypatch.setitem(sys.modules, "ray", ray)
    with ThreadPoolExecutor(1) as worker:
        results = prunelab.run_study(STUDY | {"seeds": [0]}, tmp_path, ray="auto", device=device)
    assert (results.to_dict()["counts"], set(asked)) == ({"done": 4}, {(1, gpus, device or "cpu")})
    assert "cells wait for one" in capsys.readouterr().err


def test_an_address_without_a_cluster_is_refused_at_once(tmp_path):
    with socket.socket() as unused, pytest.raises(prunelab.PrunelabError, match="Cannot connect to Ray"):  # noqa: PT012
        unused.bind(("127.0.0.1", 0))
        prunelab.run_study("percentile", tmp_path, data="digits", ray=f"127.0.0.1:{unused.getsockname()[1]}")
