"""What a release holds, and what it promises."""

import dataclasses
import importlib
import inspect
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import typer
from pydantic import BaseModel

import prunelab
from prunelab.callbacks.pruning import PruningCallback
from prunelab.cli import app
from prunelab.data import TableOptions
from prunelab.evaluation import Comparison, Measurement
from prunelab.methods import METHODS
from prunelab.pipeline import FrontierPoint, FrontierResult, Prediction, PruneResult, TrainResult
from prunelab.pipeline.exporting import ExportResult
from prunelab.pipeline.probing import ProbeResult
from prunelab.study import Results, spec
from prunelab.training import TrainingOptions

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_names.txt")


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"{place}: " if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def members(kind):
    if issubclass(kind, BaseModel):
        yield from (f"{kind.__name__}.{name}" for name in kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("prunelab")):
        for name, member in vars(owner).items():
            generated = name == "model_post_init" or (name == "__init__" and dataclasses.is_dataclass(owner))
            if re.fullmatch("[a-z].*|__(init|call|iter)__", name) and not generated:
                if inspect.isfunction(member):
                    yield from parameters(f"{kind.__name__}.{name}", member)
                elif isinstance(member, property):
                    yield f"{kind.__name__}.{name}"


def flags(name, command):
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)
    for each in command.params:
        yield from (f"{name} {flag}{' (required)' * each.required}" for flag in each.opts + each.secondary_opts)


def public_names():
    for name in prunelab.__all__:
        value = getattr(prunelab, name)
        yield from [name, *members(value)] if inspect.isclass(value) else parameters(name, value)
    sections = spec.Spec, spec.ModelEntry, spec.DataEntry, spec.MethodEntry, spec.BaselineSection, spec.SearchSection
    results = (
        Measurement,
        Comparison,
        TrainResult,
        PruneResult,
        ExportResult,
        ProbeResult,
        Prediction,
        Results,
        FrontierResult,
        FrontierPoint,
    )
    for kind in (*results, *sections, TableOptions, TrainingOptions):
        yield from members(kind)
    yield from parameters("callbacks.PercentilePruning", PruningCallback)
    for name, method in METHODS.items():
        yield from (f"--method {name} --keep {kind}" for kind in method.budgets)
        yield from (f"--method {name} --set {option}" for option in method.options.model_fields)
    yield from flags("prunelab", typer.main.get_command(app))


def test_no_public_name_or_flag_goes_and_each_new_one_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(public_names())
    assert sorted(pinned - present) == [], "Programs rely on these."
    assert sorted(present - pinned) == [], f"Add these to {PINNED.name}."


@pytest.mark.parametrize(
    ("package", "names"),
    [
        ("artifact", "check_destination"),
        ("distributed", "is_launched"),
        ("models", "Checkpoint build fill from_factory mismatches parameters_on_meta"),
        ("training", "reestimate_batchnorm"),
    ],
)
def test_released_exports_stay_though_no_other_package_imports_them(package, names):
    module = importlib.import_module(f"prunelab.{package}")
    assert [name for name in names.split() if not hasattr(module, name)] == []


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    files = (file for file in (ROOT / "src/prunelab").rglob("*") if file.is_file() and file.suffix != ".pyc")
    assert {file.relative_to(ROOT / "src").as_posix() for file in files} <= names
    assert {"prunelab/py.typed", f"prunelab-{prunelab.__version__}.dist-info/licenses/LICENSE"} <= names


def test_a_model_that_was_pickled_with_its_selection_of_inputs_still_opens():
    layer = pickle.loads(b"cprunelab.structure.selecting\nSelectInputs\n.")(torch.tensor([2, 0]))
    assert layer(torch.tensor([5.0, 6.0, 7.0])).tolist() == [7.0, 5.0]


@pytest.mark.parametrize("name", [name for name in prunelab.__all__ if name.islower()] + ["PercentilePruner"])
def test_a_public_function_documents_each_argument_and_has_an_example(name):
    function = getattr(prunelab, name)
    text = inspect.getdoc(function)
    documented = set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:", text, re.M))
    assert set(inspect.signature(function).parameters) - documented == set()
    assert ">>> " in text
