"""No command harms a file that was there before it."""

import os
import resource
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import prunelab
from prunelab.support.files import PREFIX, scratch_folder

STUDY = 'models = "model"\ndata = "data/rows.npz"\nseeds = [0]\nmethods = ["magnitude"]\nbudgets = "flops=70%"\n'
DATA = "--data data/rows.npz"
FROM_WEIGHTS = f"mlp:8 --weights hf/model.safetensors {DATA} --val held/val.npz --test held/test.npz"
# Each command, whether it writes a folder, and all that it reads.
COMMANDS = {
    f"train model {DATA} --steps 1": (True, ["model", "data/rows.npz"]),
    f"train {FROM_WEIGHTS} --steps 1": (True, ["hf/model.safetensors", "held/val.npz", "held/test.npz"]),
    f"prune model {DATA} --keep flops=70% --no-latency": (True, ["model", "data/rows.npz"]),
    f"prune {FROM_WEIGHTS} --keep flops=70% --no-latency": (True, ["hf/model.safetensors", "held/test.npz"]),
    f"frontier model {DATA} --points 1 --precision float32": (True, ["model", "data/rows.npz"]),
    f"train code/net.py:make {DATA} --steps 1": (True, ["code/net.py"]),
    f"export model --format onnx {DATA}": (False, ["model", "data/rows.npz"]),
    "export mlp:8 --weights hf/model.safetensors --format pt2": (False, ["hf/model.safetensors"]),
    "export model --format c": (True, ["model"]),
    "predict model data/rows.npz": (False, ["model", "data/rows.npz"]),
    "study run plans/study.toml --workers 0": (True, ["plans/study.toml", "model", "data/rows.npz"]),
    "report model": (True, []),
    "demo": (True, []),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for folder in ("data", "held", "hf", "code", "plans", "mine"):
        (root / folder).mkdir()
    for seed, name in enumerate(["data/rows.npz", "held/val.npz", "held/test.npz"]):
        labels = np.arange(60) % 3
        np.savez(root / name, x=np.random.RandomState(seed).randn(60, 5) + 3 * labels[:, None], y=labels)
    trained = prunelab.train("mlp:8", root / "data/rows.npz", steps=100, training={"lr": 0.05})
    pruned = prunelab.prune(trained.artifact, root / "data/rows.npz", method="magnitude", keep="flops=90%")
    pruned.save(root / "model")
    pruned.save(root / "other")
    scaling = {name: str(getattr(trained.artifact.preprocessing, name)) for name in ("mean", "std")}
    save_file(trained.model.state_dict(), root / "hf/model.safetensors", scaling)
    (root / "code/net.py").write_text("import torch\ndef make(): return torch.nn.Linear(5, 3)\n")
    (root / "plans/study.toml").write_text(STUDY.replace('"model"', '"../model"').replace('"data/', '"../data/'))
    for name in ("report.html", "model.c", "notes.txt"):
        (root / "mine" / name).write_text("mine")
    return root


@pytest.fixture
def project(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "project"))
    return Path.cwd()


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def clashes(writes_folder, inputs):
    yield from [".", "..", "data/..", str(Path.cwd())]
    for number, each in enumerate(map(Path, inputs)):
        (link := Path(f"link{number}")).symlink_to(each)
        yield from [each, each.resolve(), link, each.parent, f"mine/../{each}"]
        if each.is_dir():
            yield from [each / "new", each / "model.safetensors", link / "prunelab.json"]
        else:
            os.link(each, f"hard{number}")
            yield f"hard{number}"
    if not writes_folder:
        yield from ["other/model.safetensors", "other/prunelab.json", "mine"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_clash_is_refused_and_changes_no_byte(command, project, cli):
    places = list(clashes(*COMMANDS[command]))
    before = contents(project)
    for out in places:
        message = cli.refusal(*command.split(), "--out", out, "--force")
        assert any(cause in message for cause in ("the input", "working folder", "the artifact", "is a folder")), out
    assert "--out" in cli.refusal(*command.split(), "--out", "mine" if COMMANDS[command][0] else "mine/notes.txt")
    assert contents(project) == before


def test_the_functions_keep_the_same_rule(project):
    before = contents(project)
    for call in (
        lambda: prunelab.export("model", "model/model.safetensors", format="onnx", force=True),
        lambda: prunelab.export(prunelab.load("model"), "other/prunelab.json", format="onnx", force=True),
        lambda: prunelab.load("model").save(".", force=True),
        lambda: prunelab.write_report("model", "mine"),
        lambda: prunelab.write_report("model", "model/inside", force=True),
        lambda: prunelab.run_study("plans/study.toml", "data", force=True),
    ):
        with pytest.raises(prunelab.PrunelabError):
            call()
    assert contents(project) == before


def test_a_report_replaces_its_own_files_and_with_force_the_users(project, cli):
    for flags in ([], [], ["--out", "mine", "--force"]):
        assert cli("report", "model", *flags).exit_code == 0
    assert Path("mine/report.html").read_text() == Path("model/report.html").read_text()
    assert Path("mine/notes.txt").read_text() == "mine"


def test_the_old_models_report_goes_with_it(project, cli):
    cli.json("report", "other")
    Path("other/tables/mine.csv").write_text("mine")
    cli.json("train", "model", *DATA.split(), "--steps", 1, "--out", "other", "--force")
    assert set(map(str, contents(Path("other")))) == {"model.safetensors", "prunelab.json", "tables/mine.csv"}


def test_links_pipes_permissions_and_the_home_folder(project, cli, monkeypatch):
    predict = "predict", "model", "data/rows.npz"
    expected = cli(*predict).stdout
    (private := Path("mine/notes.txt")).chmod(0o600)
    (link := Path("link.csv")).symlink_to(private)
    cli.json(*predict, "--out", link, "--force")
    assert (link.is_symlink(), private.read_text(), stat.S_IMODE(private.stat().st_mode)) == (True, expected, 0o600)

    os.mkfifo(pipe := Path("pipe"))
    read = []
    (reader := threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)).start()
    cli.json(*predict, "--out", pipe)
    reader.join(30)
    assert (pipe.is_fifo(), read) == (True, [expected])

    monkeypatch.setenv("HOME", str(project / "mine"))
    cli.json(*predict, "--out=~/p.csv")
    assert (Path("mine/p.csv").read_text(), Path("~").exists()) == (expected, False)


@pytest.mark.parametrize("flag", ["--data", "--val", "--test", "--weights"])
def test_a_file_is_never_passed_over_for_a_second_one(flag, project, cli):
    data = [] if flag == "--data" else DATA.split()
    message = cli.refusal("evaluate", "model", *data, flag, "held/val.npz", flag, "held/test.npz")
    assert ("is given 2 times" if flag == "--weights" else "names several data sets") in message


def run(*arguments, **settings):
    command = [sys.executable, "-m", "prunelab", *arguments, "--quiet"]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "pt2", "c"])
def test_a_failed_export_is_one_message_and_leaves_the_old_one(kind, project):
    prunelab.export("model", out := "firmware" if kind == "c" else f"model.{kind}")
    before = contents(project)

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    done = run("export", "model", "--format", kind, "--out", out, "--force", preexec_fn=small_files)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert b"too large" in done.stderr
    assert contents(project) == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full device")
@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.slow
def test_a_full_standard_output_is_one_message(flags, project):
    with Path("/dev/full").open("w") as full:
        done = run("predict", "model", "data/rows.npz", *flags, stdout=full)
    assert (done.returncode, done.stderr) == (2, b"Error: The output cannot be written: No space left on device.\n")


@pytest.mark.slow
def test_a_windows_code_page_takes_any_text(project):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = run("evaluate", "model", "--against", "other", *DATA.split(), env=environment)
    assert (done.returncode, "Δ" in done.stdout.decode()) == (0, True)


def test_what_a_killed_run_left_is_removed_and_a_living_runs_is_not(project, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(temporary := tmp_path / "temporary"))
    temporary.mkdir()
    script = (
        "import os, pathlib; from prunelab.support.files import scratch_folder\n"
        "from prunelab.support.output_paths import writing\n"
        "with scratch_folder() as folder, writing(pathlib.Path('p.csv')) as file:\n"
        "    (folder / 'large').touch(); file.write_text('half'); os._exit(9)"
    )
    names = set(project.iterdir())
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(temporary)}).returncode == 9
    assert (len(list(temporary.glob(f"{PREFIX}*"))), Path("p.csv").exists()) == (1, False)
    with scratch_folder() as living, scratch_folder():
        assert (living.exists(), len(list(temporary.iterdir()))) == (True, 2)
    cli.json("predict", "model", "data/rows.npz", "--out", "p.csv")
    assert (list(temporary.iterdir()), set(project.iterdir()) - names) == ([], {project / "p.csv"})


def test_a_run_ends_well_while_another_takes_its_folder_for_abandoned(tmp_path, monkeypatch):
    remove = os.rmdir

    def after_the_other_locks(path, **keywords):
        if Path(path).name.startswith(PREFIX):
            Path(path, "lock").touch()
        remove(path, **keywords)

    with scratch_folder(tmp_path) as folder:
        (folder / "large").touch()
        monkeypatch.setattr(os, "rmdir", after_the_other_locks)
    assert [file.name for file in folder.parent.iterdir()] == ["lock"]
