"""A message names the flag on the command line, and the keyword in Python."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import prunelab
from prunelab.data import TableOptions
from prunelab.evaluation.robustness.options import RobustnessOptions
from prunelab.support.errors import MARKED, worded
from prunelab.training import TrainingOptions

SOURCE = Path(prunelab.__file__).parent
# These write command lines, or are run as one.
OF_COMMANDS = (
    "cli/",
    "api/summary.py",
    "methods/search/alternatives.py",
    "report/frontier.py",
    "targets/probing/script.py",
    "targets/c/target.py",
    "targets/c/compiling.py",
)


def texts():
    """Each string in the source that is no docstring, with x for what an f-string fills in."""
    for file in SOURCE.rglob("*.py"):
        if not file.relative_to(SOURCE).as_posix().startswith((*OF_COMMANDS, "support/errors.py", "api/keywords.py")):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            inner = {node.value for node in nodes if isinstance(node, ast.Expr)}
            inner |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
            for node in (node for node in nodes if node not in inner):
                if isinstance(node, ast.JoinedStr):
                    yield "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def test_no_message_names_a_flag_in_python_and_each_keyword_exists():
    functions = [getattr(prunelab, name) for name in prunelab.__all__ if name.islower()]
    keywords = {name for function in functions for name in inspect.signature(function).parameters} | {"x"}
    settings = {
        "load_data": TableOptions.model_fields,
        "load_model": inspect.signature(prunelab.load_model).parameters,
        "training": TrainingOptions.model_fields,
        "robustness_options": RobustnessOptions.model_fields,
    }
    messages = [text for text in texts() if " " in text and re.search(r"--[a-z]", text)]
    assert len(messages) > 100
    for message in messages:
        assert not re.search(r"--[a-z]", worded(message)), message
        for marked in MARKED.finditer(message):
            spelt = worded(marked[0])
            if nested := re.match(r'(load_\w+)\((\w+)=|(\w+)=\{"(\w+)"', spelt):
                owner, name = filter(None, nested.groups())
                assert name in settings[owner], spelt
            else:
                assert set(re.findall(r'(?<!["\w])(\w+)=', spelt)) <= keywords, spelt


@pytest.mark.parametrize(
    ("flags", "keywords", "on_command_line", "in_python"),
    [
        (["--steps", 1, "--epochs", 1], {"steps": 1, "epochs": 1}, "--steps or --epochs,", "steps= or epochs=,"),
        (["--keep", "flops=0.5"], {"keep": "flops=0.5"}, "Write --keep flops=50%.", 'Write keep="flops=50%".'),
        (["--round-to", 0], {"round_to": 0}, "--round-to must be", "round_to= must be"),
    ],
)
def test_one_mistake_in_both_interfaces(cli, tmp_path, flags, keywords, on_command_line, in_python):
    command = ["prune", "mlp:8", "--data", "digits", "--keep", "flops=50%", "--out", tmp_path / "a"]
    assert on_command_line in cli.refusal(*command, *flags)
    with pytest.raises(prunelab.PrunelabError, match=re.escape(in_python)):
        prunelab.prune("mlp:8", "digits", **{"keep": "flops=50%"} | keywords)


def test_a_users_own_text_is_left_alone():
    with pytest.raises(prunelab.PrunelabError, match="old --test file"):
        prunelab.load_data("old --test file.csv")
