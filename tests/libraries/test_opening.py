import argparse
import collections
import shutil
from pathlib import PurePosixPath

import pytest
import torch
from safetensors.torch import save_file

from prunelab import PrunelabError, load_model
from prunelab.libraries.builtin import CifarResNet


@pytest.mark.parametrize(("depth", "params"), [(20, 269_722), (32, 464_154), (44, 658_586), (110, 1_727_962)])
def test_resnet_sizes(depth, params):
    assert sum(p.numel() for p in load_model(f"resnet{depth}").model.parameters()) == params


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


SETTINGS = argparse.Namespace(rate=0.1, folder=PurePosixPath("runs"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)},
        lambda state: {"hyper_parameters": {"args": SETTINGS}, "state_dict": prefixed("model.", state)},
        lambda state: {"hyper_parameters": collections.defaultdict(list, rate=0.1), "state_dict": state},
        lambda state: {"args": SETTINGS, "model": prefixed("net._orig_mod.module.", state)},
    ],
)
def test_a_checkpoint_fixes_weights_and_sizes(tmp_path, wrap):
    state = CifarResNet(20, num_classes=7, in_chans=2).state_dict()
    torch.save(wrap(state), tmp_path / "w.pt")
    torch.testing.assert_close(load_model("resnet20", weights=tmp_path / "w.pt").model.state_dict(), state)


def test_a_prefix_that_is_the_models_own_stays(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef make(): return nn.Sequential(nn.Linear(3, 2))")
    state = {"0.weight": torch.ones(2, 3), "0.bias": torch.ones(2)}
    for prefix in ("", "model."):
        torch.save(prefixed(prefix, state), tmp_path / "w.ckpt")
        opened = load_model(f"{tmp_path}/net.py:make", weights=tmp_path / "w.ckpt")
        torch.testing.assert_close(opened.model.state_dict(), state)


def test_a_checkpoint_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"

    class Touch:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(marker))

    torch.save({"state_dict": Touch()}, tmp_path / "w.pt")
    with pytest.raises(PrunelabError, match="only code could load"):
        load_model("resnet20", weights=tmp_path / "w.pt")
    torch.save({"state_dict": CifarResNet(20).state_dict(), "callback": Touch()}, tmp_path / "w.pt")
    assert load_model("resnet20", weights=tmp_path / "w.pt").trained
    assert not marker.exists()


def test_an_mlp_over_the_limit_is_refused_before_any_layer_is_made(monkeypatch):
    monkeypatch.setattr(torch, "empty", None)
    with pytest.raises(PrunelabError, match="which is the limit"):
        load_model("mlp:50000,50000")


def test_normalisation_comes_from_the_options_then_the_weights_then_the_data(tmp_path, capsys):
    state = CifarResNet(20, in_chans=1).state_dict()
    save_file(state, tmp_path / "w.safetensors", {"mean": "0.25", "std": "[0.5]"})
    opened = [
        load_model("resnet20", "digits", weights=tmp_path / "w.safetensors", mean=[0.1], std=[0.2]),
        load_model("resnet20", "digits", weights=tmp_path / "w.safetensors"),
        load_model("resnet20", "digits"),
    ]
    assert [each.preprocessing.mean[0] for each in opened] == pytest.approx([0.1, 0.25, 4.884 / 16], abs=0.003)
    assert [line.split("from the ")[1] for line in capsys.readouterr().err.splitlines()] == [
        "options)",
        "weights)",
        "training split)",
    ]


def test_an_artifacts_weights_bring_its_normalisation(tmp_path):
    folder = load_model("mlp:8", "digits", mean=[0.1], std=[0.2]).save(tmp_path / "a")
    opened = load_model("mlp:8", "digits", weights=folder / "model.safetensors")
    assert (opened.preprocessing.mean, opened.preprocessing.std) == ((0.1,), (0.2,))


def test_a_factory_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbouring_sizes.py").write_text("WIDTH = 7")
    (tmp_path / "net.py").write_text(
        "import torch, neighbouring_sizes as s\ndef make(): return torch.nn.Linear(s.WIDTH, 2)"
    )
    assert load_model(f"{tmp_path}/net.py:make").model.in_features == 7
    with pytest.raises(PrunelabError, match="Did you mean 'make'"):
        load_model(f"{tmp_path}/net.py:mak")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet57", "Did you mean 'resnet56'"),
        ("mlp:", "Write mlp:300"),
        ("timm:resnet18.nothing", "Unknown timm weights"),
        ("torchvision:fcn_resnet50", "Unknown torchvision classifier"),
        ("missing.py:make", "existing file"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(PrunelabError, match=message):
        load_model(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("distilbert/distilbert-base-uncased", "write hf:distilbert/distilbert-base-uncased"),
        ("bert-base-uncased", "write hf:bert-base-uncased"),
        ("saved", "Write hf:saved"),
        ("resnet18.a1_in1k", "write timm:resnet18.a1_in1k"),
        ("model.ONNX", "is an exported file"),
        ("best.pt", "--weights"),
        ("net.py", "net.py:factory"),
    ],
)
def test_a_wrong_name_is_not_blamed_on_the_data(cli, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/config.json").write_text("{}")
    (tmp_path / "texts.tsv").write_text('sentence\tlabel\n"Good, they said\t1\nnot "good"\t0\n')
    assert message in cli.refusal("prune", name, "--data", "texts.tsv", "--keep", "flops=50%", "--out", "small")
    assert message in cli.refusal("evaluate", name, "--data", "texts.tsv")
