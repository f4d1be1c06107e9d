"""`evaluate` on an exported file, prunelab's or another's."""

import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import prunelab
from prunelab import PrunelabError
from tests.any_models import embedder, reviews


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return prunelab.train("mlp:32", "digits", epochs=5).save(tmp_path_factory.mktemp("files") / "base")


def test_a_file_scores_as_its_artifact_does_and_has_bytes_for_flops(base, cli, tmp_path):
    small = prunelab.prune(base, "digits", keep="flops=20%")
    file = tmp_path / "small.onnx"
    prunelab.export(small.artifact, file)
    command = "evaluate", file, "--against", base, "--data", "digits", "--latency"
    found = cli.json(*command)
    assert (found["pruned"]["accuracy"], found["original"]["accuracy"]) == (
        small.pruned.accuracy,
        small.original.accuracy,
    )
    assert found["fidelity"] == pytest.approx(small.fidelity, rel=1e-3)
    assert (found["pruned"]["flops"], found["flops_reduction_pct"]) == (None, None)
    assert (found["pruned"]["bytes"], found["speedup"] > 0) == (file.stat().st_size, True)
    assert f"a file of {file.stat().st_size:,} bytes" in cli(*command).stdout


def test_a_plain_export_takes_normalised_inputs_one_at_a_time_and_that_is_said(base, tmp_path, capsys):
    torch.onnx.export(prunelab.load(base).model, (torch.zeros(1, 1, 8, 8),), tmp_path / "plain.onnx", verbose=False)
    found = prunelab.evaluate(tmp_path / "plain.onnx", "digits", against=base)
    assert (found.delta_accuracy_pp, max(found.fidelity.values()) < 1e-4) == (0, True)
    assert (
        found.pruned.bytes
        == sum(each.stat().st_size for each in tmp_path.iterdir())
        > (tmp_path / "plain.onnx").stat().st_size
    )
    assert "takes normalised inputs" in capsys.readouterr().err


class Tokens(nn.Module):
    """An encoder as others export it: with its inputs in another order, and without its pooling."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, attention_mask, input_ids):
        return self.encoder(input_ids, attention_mask).last_hidden_state


@pytest.mark.slow
def test_a_rivals_encoder_gets_the_originals_pooling(tmp_path):
    own, texts = embedder(tmp_path, pooling="cls", dense=True), reviews()[0]
    batch = prunelab.Batch(kwargs={"attention_mask": torch.ones(2, 6).long(), "input_ids": torch.ones(2, 6).long()})
    axes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 2
    file = tmp_path / "rival.onnx"
    torch.onnx.export(Tokens(own[0].model).eval(), tuple(batch.tensors), file, dynamic_shapes=axes, verbose=False)
    found = prunelab.evaluate(file, texts, against=own)
    assert (found.likeness["neighbours_kept"], found.fidelity["sentence_embedding"] < 1e-4) == (1, True)
    quantize_dynamic(file, tmp_path / "int8.onnx")
    assert 1e-3 < prunelab.evaluate(tmp_path / "int8.onnx", texts, against=own).fidelity["sentence_embedding"] < 0.5


@pytest.mark.slow
def test_another_runtimes_file_is_run_there(base, tmp_path):
    pytest.importorskip("openvino")
    prunelab.export(base, tmp_path / "base.xml")
    found = prunelab.evaluate(tmp_path / "base.xml", "digits", against=base, latency=True)
    assert (found.delta_accuracy_pp, "OpenVINO" in found.pruned.latency_settings["runtime"]) == (0, True)


def test_what_cannot_be_compared_is_refused(base, cli, tmp_path):
    file = tmp_path / "other.onnx"
    assert "--against" in cli.refusal("evaluate", file, "--data", "digits")
    with pytest.raises(PrunelabError, match="There is no file"):
        prunelab.evaluate(file, "digits", against=base)
    file.write_text("no model")
    with pytest.raises(PrunelabError, match=r"other\.onnx"):
        prunelab.evaluate(file, "digits", against=base)
    prunelab.export(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), file, input_shape=[1, 8, 8], force=True)
    with pytest.raises(PrunelabError, match="not those of the original"):
        prunelab.evaluate(file, "digits", against=base)
