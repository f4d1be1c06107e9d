"""What a release holds."""

import inspect
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import prunelab

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    files = (file for file in (ROOT / "src/prunelab").rglob("*") if file.is_file() and file.suffix != ".pyc")
    assert {file.relative_to(ROOT / "src").as_posix() for file in files} <= names
    assert {"prunelab/py.typed", f"prunelab-{prunelab.__version__}.dist-info/licenses/LICENSE"} <= names


@pytest.mark.parametrize("name", [name for name in prunelab.__all__ if name.islower()] + ["PercentilePruner"])
def test_a_public_function_documents_each_argument_and_has_an_example(name):
    function = getattr(prunelab, name)
    text = inspect.getdoc(function)
    documented = set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:", text, re.M))
    assert set(inspect.signature(function).parameters) - documented == set()
    assert ">>> " in text
