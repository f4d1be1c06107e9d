import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer
from safetensors.torch import save_file

import prunelab
from prunelab.api.keywords import PruneKeywords, declarations
from prunelab.cli import app
from prunelab.cli.frontier import show_frontier
from prunelab.evaluation.robustness.options import RobustnessOptions
from prunelab.libraries.builtin import CifarResNet
from prunelab.methods import METHODS
from prunelab.study import run_study
from prunelab.targets.converting import FileTarget
from prunelab.targets.registry import TARGETS, TEXT_TARGETS
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks.registry import TASKS
from prunelab.training import TrainingOptions
from tests import networks

MEASUREMENT = {"accuracy", "macro_f1", "flops", "params", "nonzero_params", "samples"}


def test_prune_then_evaluate(cli, digits_resnet, tmp_path):
    pruned = cli.json(
        *("prune", digits_resnet, "--data", "digits", "--method", "consensus", "--keep", "flops=80%"),
        *("--epochs", 1, "--recovery", "distill", "--set", "samples=64", "--no-latency"),
        *("--out", tmp_path / "small"),
    )
    before, after = pruned["original"], pruned["pruned"]
    assert after.keys() >= MEASUREMENT
    assert after["accuracy"] > 0.9
    assert pruned["delta_accuracy_pp"] == pytest.approx(100 * (after["accuracy"] - before["accuracy"]))
    assert pruned["flops_reduction_pct"] == pytest.approx(100 * (1 - after["flops"] / before["flops"]))
    assert (pruned["method"], pruned["steps"], pruned["collapsed"]) == ("consensus", 21, False)
    compared = cli.json("evaluate", tmp_path / "small", "--data", "digits", "--against", digits_resnet)
    assert compared.keys() >= {"original", "pruned", "delta_accuracy_pp", "flops_reduction_pct", "fidelity"}
    assert compared == {key: pruned[key] for key in compared}
    assert f"{after['accuracy']:.2%}" in cli("evaluate", tmp_path / "small", "--data", "digits").stdout


def test_a_factory_is_trained_and_needs_its_base_afterwards(cli, tmp_path):
    factory = f"{networks.__file__}:small_resnet"
    trained = cli.json("train", factory, "--data", "digits", "--epochs", 2, "--out", tmp_path / "a")
    assert "--base" in cli.refusal("evaluate", tmp_path / "a", "--data", "digits")
    assert (
        cli.json("evaluate", tmp_path / "a", "--data", "digits", "--base", factory)["accuracy"] == trained["accuracy"]
    )


def test_a_collapse_exits_with_3(cli, tmp_path):
    result = cli("train", "mlp:16", "--data", "digits", "--lr", 1e30, "--out", tmp_path / "a", "--json")
    assert (result.exit_code, json.loads(result.stdout)["collapsed"]) == (3, True)
    assert "collapsed" in result.stderr


def test_inspect(cli):
    found = cli.json("inspect", "resnet20")
    assert sum(row["flops"] for row in found["layers"]) == found["flops"] == 40_551_040
    assert sum(row["params"] for row in found["layers"]) == found["params"]
    assert (sum(row["removable"] for row in found["blocks"]), len(found["groups"])) == (6, 12)
    assert "x.view(-1, 400)" in cli("inspect", f"{networks.__file__}:LeNet", "--input-shape", "1,32,32").stdout


@pytest.mark.slow
def test_methods(cli):
    assert [method["name"] for method in cli.json("methods")["methods"]] == sorted(METHODS)
    for name, method in METHODS.items():
        assert name in cli("methods").stdout
        assert all(option in cli("methods", name).stdout for option in method.options.model_fields)


@pytest.mark.slow
def test_demo(cli, tmp_path, monkeypatch, capsys, simulated):
    """`tests/install.sh` runs the whole demo, with real timings."""
    monkeypatch.setattr("prunelab.cli.demo.POINTS", 2)
    result = cli.json("demo", "--out", tmp_path / "demo")
    assert result["points"][-1]["flops"] < result["original"]["flops"] / 2
    assert result["flops_reduction_pct"] >= 0
    assert (
        cli.json("evaluate", tmp_path / "demo", "--data", "digits")["accuracy"] == result["pruned"]["accuracy"] > 0.95
    )
    show_frontier(result)
    assert re.search(r"Speed-up +Accuracy.*point-2 .*The report is", capsys.readouterr().out, re.S)
    assert "What each speed costs" in (tmp_path / "demo/report.html").read_text(encoding="utf-8")
    assert "--force" in cli.refusal("demo", "--out", tmp_path / "demo")


@pytest.mark.slow
def test_demo_of_a_study(cli, tmp_path, monkeypatch):
    def shortened(study, *arguments, **settings):
        return run_study(study | {key: study[key][:1] for key in ("seeds", "budgets")}, *arguments, **settings)

    monkeypatch.setattr("prunelab.study.run_study", shortened)
    result = cli.json("demo", "--study", "--out", tmp_path / "demo")
    assert result["flops_reduction_pct"] >= 45
    assert cli.json("evaluate", tmp_path / "demo", "--data", "digits")["accuracy"] > 0.95
    assert result["cautions"] == []
    assert "fewer FLOPs" in (tmp_path / "demo/report.html").read_text(encoding="utf-8")
    assert "--force" in cli.refusal("demo", "--out", tmp_path / "demo")


def test_help_and_docstrings_name_every_task_target_and_format():
    """They are plain text, so that the help needs no PyTorch."""
    commands = typer.main.get_command(app).commands
    formats = {each.format for each in TARGETS.values() if issubclass(each, FileTarget)}
    helps = {(name, flag.name): flag.help for name in ("prune", "export") for flag in commands[name].params}
    for names, text in [
        (TASKS, helps["prune", "task"]),
        ([*TARGETS, *(name.partition(".")[0] for name in TEXT_TARGETS)], helps["prune", "target"]),
        (formats, helps["export", "format"]),
        (TASKS, re.search(r" task: .*", prunelab.prune.__doc__)[0]),
        (TASKS, re.search(r" task: .*", prunelab.frontier.__doc__)[0]),
        (formats, re.search(r" format: .*", prunelab.export.__doc__)[0]),
    ]:
        assert set(names) <= set(re.findall(r"[\w-]+", text))


def test_help_starts_with_the_six_flags_that_a_newcomer_needs_and_shows_no_python_type(cli):
    text = cli("prune", "--help").stdout
    main = text.partition("Main options:")[2].partition("\n\n")[0]
    assert re.findall(r"^  --([a-z-]+)", main, re.M) == ["data", "out", "keep", "max-drop", "precision", "steps"]
    for name in typer.main.get_command(app).commands:
        assert not re.search(r"<\w", cli(name, "--help").stdout), name


def test_the_version_is_the_packages(cli):
    assert cli("--version").stdout == f"prunelab {prunelab.__version__}\n"


def test_each_dict_of_settings_is_declared_with_the_keys_that_it_takes():
    schemas = {"training": TrainingOptions, "latency_options": LatencyOptions, "robustness_options": RobustnessOptions}
    declared = {name: set(each.keys) for name, each in declarations(PruneKeywords).items() if each.keys}
    assert declared == {name: set(schema.model_fields) for name, schema in schemas.items()}


def test_help_does_not_import_torch():
    script = (
        "import sys, prunelab.cli; prunelab.cli.app(['prune', '--help'], standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    assert "--keep" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet32 --weights w.safetensors", "do not fit resnet32"),
        ("resnet20 --weights cut.safetensors", "may be truncated"),
        ("resnet20 --weights nan.safetensors", "NaN or infinite values in conv1.weight"),
        ("resnet20 --weights w.safetensors --data colour.npz", "of shape (3, 8, 8)"),
        ("resnet20 --weights w.safetensors --data three.npz", "has 10 classes, and three.npz has 3"),
        ("resnet20 --data nowhere", "no data at nowhere"),
        ("mlp:16 --weights mlp.pt --no-normalise", "no removable block"),
        ("resnet20 --weights w.safetensors --keep flops=5%", "The smallest size is 747,136 FLOPs"),
        ("resnet20 --keep 0.5", "Write --keep flops=50%"),
        ("resnet20 --method concensus", "Did you mean 'consensus'"),
        ("resnet20 --set sample=3", "Did you mean 'samples'"),
        ("resnet20 --set metrics=ckaa", "Did you mean 'cka'"),
        ("resnet20 --steps 1 --epochs 1", "not both"),
        ("resnet20 --optimizer lion", "'sgd', 'adam', 'adamw' or 'soap'"),
        ("resnet20 --mean 0.5", "both --mean and --std"),
        ("resnet20 --device abacus", "not available"),
        ("resnet20 --round-to 8", "does not change"),
        ("resnet20 --out .", "is the working folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    state = CifarResNet(20, in_chans=1).state_dict()
    save_file(state, "w.safetensors", {"mean": "0.3", "std": "0.4"})
    save_file(state | {"conv1.weight": state["conv1.weight"] * torch.nan}, "nan.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "w.safetensors").read_bytes()[:-9])
    torch.save(
        {
            "1.weight": torch.ones(16, 64),
            "1.bias": torch.ones(16),
            "3.weight": torch.ones(10, 16),
            "3.bias": torch.ones(10),
        },
        "mlp.pt",
    )
    np.savez("colour.npz", x=np.zeros((50, 8, 8, 3), np.uint8), y=np.arange(50) % 10)
    np.savez("three.npz", x=np.zeros((50, 8, 8), np.uint8), y=np.arange(50) % 3)
    before = set(tmp_path.iterdir())
    usual = ["prune", "--method", "consensus", "--keep", "flops=80%", "--out", "out"]
    usual += [] if "--data" in arguments else ["--data", "digits"]
    assert message in cli.refusal(*usual, *arguments.split())
    assert set(tmp_path.iterdir()) == before
