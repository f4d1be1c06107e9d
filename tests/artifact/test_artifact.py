import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import prunelab
from prunelab import PrunelabError
from tests import networks

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_stored_artifacts_open_to_their_logits(folder):
    expected = json.loads((folder / "expected.json").read_text())
    artifact = prunelab.load(folder, base=expected["base"] and eval(expected["base"], vars(networks)))
    logits = artifact.model(artifact.preprocessing(torch.tensor(expected["inputs"])))
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_blocks_then_channels_then_blocks_reload_in_a_new_process(digits_resnet, tmp_path, logits_in_new_process):
    folder, flops = digits_resnet, []
    for number, method in enumerate(["consensus", "thinet", "first-blocks"]):
        result = prunelab.prune(folder, "digits", method=method, keep="flops=90%")
        folder = result.save(tmp_path / str(number))
        flops.append(result.pruned.flops)
    inputs = torch.randn(4, 1, 8, 8)
    assert logits_in_new_process([(folder, None, inputs)])[0].equal(result.model(inputs))
    assert sorted(file.name for file in folder.iterdir()) == ["model.safetensors", "prunelab.json"]
    assert flops[2] <= 0.9 * flops[1] <= 0.81 * flops[0]
    assert result.original == prunelab.evaluate(digits_resnet, "digits")


def test_a_returned_module_pruned_again_keeps_its_history(tmp_path):
    data = networks.noise_data((1, 8, 8))
    once = prunelab.prune(networks.small_resnet().eval(), data, method="first-blocks", keep="flops=80%")
    twice = prunelab.prune(
        prunelab.load(once.save(tmp_path / "once"), networks.small_resnet()).model,
        data,
        method="magnitude",
        keep="flops=80%",
    )
    loaded = prunelab.load(twice.save(tmp_path / "a"), base=networks.small_resnet())
    assert loaded.model(data[0]).equal(twice.model(data[0]))
    with pytest.raises(PrunelabError, match="base="):
        prunelab.load(tmp_path / "a")
    with pytest.raises(PrunelabError, match="does not fit the base model given"):
        prunelab.load(tmp_path / "a", base=networks.small_resnet(width=9))


def attributes(**values):
    return {"edits": [{"kind": "keep_channels", "selections": [], "attributes": {"2": values}}]}


def selection(keep, size=12):
    return {"edits": [{"kind": "keep_channels", "selections": [{"size": size, "keep": keep, "axes": [["1.bias", 0]]}]}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade prunelab"),
        ({"base": {"name": "evil.py:make"}}, "Unknown model"),
        ({"base": {"name": "evil.py:make", "custom": True}}, "never runs code"),
        ({"base": {"name": "timm:local-dir:somewhere"}}, "Unknown timm model"),
        ({"base": {"name": "timm:resnet18", "arguments": {"checkpoint_path": 1}}}, "checkpoint_path"),
        ({"base": {"name": "mlp:50000,50000", "arguments": {"in_features": 4, "num_classes": 3}}}, "limit"),
        ({"edits": []}, "of another shape"),
        ({"edits": [{"kind": "exec"}]}, "Bad entry"),
        ({"edits": [{"kind": "remove_block", "modules": ["1.weight.data"]}]}, "no module"),
        (attributes(inplace=0), "no size inplace"),
        (attributes(forward=1), "no size forward"),
        (selection("0-9999999999"), "not rising"),
        (selection("3,2"), "not rising"),
        (selection("0-9998", size=9999), "no tensor 1.bias"),
    ],
)
def test_a_manifest_can_do_nothing_but_describe_its_weights(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    Path("evil.py").write_text("open('ran', 'w')")
    manifest = shutil.copytree(STORED / "keep-channels", tmp_path / "a") / "prunelab.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(PrunelabError, match=message):
        prunelab.load("a")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "prunelab.json"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = shutil.copytree(STORED / "keep-channels", tmp_path / "a") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(PrunelabError, match=name):
        prunelab.load(tmp_path / "a")


def test_one_changed_bit_in_the_weights_is_noticed(tmp_path):
    folder = prunelab.load(STORED / "keep-channels").save(tmp_path / "a")
    manifest, content = json.loads((folder / "prunelab.json").read_text()), (folder / "model.safetensors").read_bytes()
    assert manifest["checksums"] == {"model.safetensors": hashlib.sha256(content).hexdigest()}
    (folder / "model.safetensors").write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(PrunelabError, match=r"model\.safetensors is damaged"):
        prunelab.load(folder)


def test_replacing_needs_force_spares_other_files_and_survives_a_failed_write(tmp_path, monkeypatch):
    artifact, out = prunelab.load(STORED / "keep-channels"), tmp_path / "out"
    (artifact.save(out) / "notes.txt").write_text("mine")
    with pytest.raises(PrunelabError, match="force=True"):
        artifact.save(out)
    artifact.save(out, force=True)
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    assert before["notes.txt"] == b"mine"

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("prunelab.artifact.folder.save_file", full_disk)
    with pytest.raises(PrunelabError, match="No space left"):
        artifact.save(out, force=True)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert list(tmp_path.iterdir()) == [out]
