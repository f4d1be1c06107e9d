import gc
import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import prunelab
from prunelab.cli import app
from prunelab.libraries.builtin import RESNET_DEPTHS
from prunelab.methods.precision import NOTICEABLE
from prunelab.targets.registry import TARGETS
from prunelab.targets.timing import Stopwatch, interleaved
from prunelab.training.allowance import DEFAULT_SECONDS
from tests import savings
from tests.boxes import keep_ultralytics_at_home
from tests.simulated_runtime import ConvertingRuntime, SimulatedRuntime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def timing_cache(tmp_path_factory, worker_id):
    """Not the user's own. The workers of one run share it."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRUNELAB_CACHE", str((own if worker_id == "master" else own.parent) / "timings"))
        yield


@pytest.fixture(autouse=True, scope="session")
def integer_layers_stay():
    """Without a latency budget, no real timing decides which layers compute in integers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prunelab.methods.precision.NOTICEABLE", math.inf)
        yield


@pytest.fixture(autouse=True)
def no_real_time_meets_a_budget(monkeypatch):
    """Such a search takes another course on each run, so a test that makes one would fail only now and then."""

    def refusing(models, seconds):
        if any(isinstance(model, Stopwatch) for model in models):
            pytest.fail("A latency budget needs the fixture `simulated` or `converting`.")
        return interleaved(models, seconds)

    monkeypatch.setattr("prunelab.targets.latency.interleaved", refusing)


@pytest.fixture
def default_steps(monkeypatch):
    monkeypatch.setattr("prunelab.training.allowance.DEFAULT_SECONDS", DEFAULT_SECONDS)


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    """Whatever else runs, the machine does not count as busy for want of a core."""
    monkeypatch.setattr("prunelab.targets.timing.LEAST_CPU_SHARE", 0)


@pytest.fixture
def resnet8(monkeypatch):
    """The name of a built-in ResNet with one block in each stage. Only this process knows it."""
    monkeypatch.setitem(RESNET_DEPTHS, "resnet8", 8)
    return "resnet8"


@pytest.fixture
def simulated(monkeypatch, tmp_path, idle):
    """The default target's times come from a formula. Gives its class."""
    runtime = type("Runtime", (SimulatedRuntime,), {"asked": []})
    monkeypatch.setitem(TARGETS, "onnxruntime", runtime)
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "timings"))
    monkeypatch.setattr("prunelab.methods.precision.NOTICEABLE", NOTICEABLE)
    return runtime


@pytest.fixture
def converting(simulated, monkeypatch):
    """As `simulated`, for a test that needs the real conversions too."""
    monkeypatch.setitem(TARGETS, "onnxruntime", type("Runtime", (ConvertingRuntime,), {"asked": []}))


@pytest.fixture(scope="session")
def real():
    return Path(os.environ["PRUNELAB_DATA"])


@pytest.fixture(scope="session")
def digits_resnet(tmp_path_factory):
    """The folder of a ResNet-20 trained on the digits."""
    return prunelab.train("resnet20", "digits", epochs=4).save(tmp_path_factory.mktemp("trained") / "resnet")


class Cli:
    def __call__(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        """The one line that a mistake gives."""
        result = self(*arguments, "--quiet")
        assert (result.exit_code, result.stdout) == (2, "")
        (message,) = result.stderr.splitlines()
        return message


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def logits_in_new_process(tmp_path):
    """From (artifact folder, base or None, inputs) triples to the logits that another process gets."""

    def run(cases):
        torch.save([(str(folder), base, inputs) for folder, base, inputs in cases], tmp_path / "cases.pt")
        script = (
            "import sys, torch, prunelab; torch.set_grad_enabled(False);"
            "torch.save([prunelab.load(f, b).model(x) for f, b, x in torch.load(sys.argv[1])], sys.argv[2])"
        )
        subprocess.run([sys.executable, "-c", script, tmp_path / "cases.pt", tmp_path / "logits.pt"], check=True)
        return torch.load(tmp_path / "logits.pt")

    return run


def pytest_configure():
    savings.apply()


def pytest_collection_finish():
    """Each full collection would walk all of PyTorch's objects."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    item.runtest = partial(savings.with_stack_room, item.runtest)


def pytest_runtest_logfinish():
    """Later collections also skip what a test leaves for good, such as the runtimes that it imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def ultralytics_stays_at_home(tmp_path_factory):
    keep_ultralytics_at_home(tmp_path_factory.mktemp("settings"))
