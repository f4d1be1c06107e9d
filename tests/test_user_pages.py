"""Every flag, function, keyword and method option that a user page shows exists."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import prunelab
from prunelab.callbacks.pruning import PruningCallback
from prunelab.cli import app
from prunelab.data import TableOptions
from prunelab.methods import METHODS

ROOT = Path(__file__).parent.parent
# These two show the flags of other programs: the benchmarks and the tools of development.
NOT_FOR_USERS = ("development.md", "measurements.md")
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/**/*.md")) if page.name not in NOT_FOR_USERS)]

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def inline_code(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return re.findall(r"`([^`]+)`", prose)


@for_each_page
def test_its_flags_exist(page):
    of_a_probes_script = {"--model", "--seconds"}
    known = flags_of(typer.main.get_command(app)) | of_a_probes_script | {"--help"}
    assert {code.split()[0] for code in inline_code(page) if re.match("--[a-z]", code)} <= known


@for_each_page
def test_its_functions_and_their_keywords_exist(page):
    shown = set(re.findall(r"(?<![\w/.-])prunelab\.([A-Za-z_]+)\b(?!\.[a-zA-Z])", page.read_text(encoding="utf-8")))
    assert shown - {"json"} <= set(prunelab.__all__)
    callables = [PruningCallback, *(getattr(prunelab, name) for name in prunelab.__all__ if name != "PrunelabError")]
    known = {name for each in callables for name in inspect.signature(each).parameters} | set(TableOptions.model_fields)
    names_of_features = {"service"}
    assert {code[:-1] for code in inline_code(page) if re.fullmatch("[a-z_]+=", code)} <= known | names_of_features


@for_each_page
def test_its_options_of_methods_exist(page):
    known = {name for method in METHODS.values() for name in method.options.model_fields}
    assert set(re.findall(r"--set ([a-z_]+)=", page.read_text(encoding="utf-8"))) <= known
