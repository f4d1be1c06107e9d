import json

import numpy as np
import onnxruntime
import pytest
import torch

import prunelab
from prunelab.data.tables.scaling import compressed, expanded
from tests.c_models import Library
from tests.flows import write_flows


def test_compression_joins_the_logarithms_of_powers_of_two_by_lines_and_can_be_undone():
    values, knee = torch.randn(2000).double() * 10 ** (12 * torch.rand(2000) - 4), torch.tensor(0.25).double()
    corners = np.r_[0, 0.25 * 2.0 ** np.arange(60)], 0.25 * np.arange(61)
    np.testing.assert_allclose(compressed(values, knee), np.sign(values.numpy()) * np.interp(values.abs(), *corners))
    torch.testing.assert_close(expanded(compressed(values, knee), knee), values)


@pytest.mark.slow
def test_only_a_heavy_tail_is_compressed_and_every_export_follows(tmp_path):
    table = write_flows(tmp_path / "t.csv", 1000)
    artifact = prunelab.load(prunelab.train("mlp:8", table, epochs=3).save(tmp_path / "a"))
    assert [column.name for column in artifact.preprocessing.columns if column.knee is not None] == ["bytes"]
    assert json.loads((tmp_path / "a/prunelab.json").read_text())["format_version"] == 3
    samples = prunelab.load_data(table).main
    rows = samples.store.read(samples.rows[:40], artifact.preprocessing)
    rows[:8, 0] = torch.tensor([0, -5e7, 3e38, 1e-30, torch.nan, torch.inf, -torch.inf, 1024])
    expected = artifact.model(artifact.preprocessing(rows)).detach().numpy()
    session = onnxruntime.InferenceSession(prunelab.export(artifact, tmp_path / "m.onnx").path)
    assert session.run(None, {"input": rows.numpy()})[0] == pytest.approx(expected, rel=1e-4, abs=1e-4)
    for name, int8, share in (("floats", False, 1e-4), ("integers", True, 0.03)):
        prunelab.export(artifact, tmp_path / name, int8=int8, data=table)
        found = np.array([scores for _, scores in map(Library(tmp_path / name, 4).predict, rows.numpy())])
        assert (np.abs(found - expected).max(1) <= share * (1 + np.abs(expected).max(1))).all()


def test_weights_from_elsewhere_keep_plain_standard_scores(tmp_path):
    table, module = write_flows(tmp_path / "t.csv", 300), torch.nn.Linear(6, 4)
    torch.save(prunelab.load_model("mlp:8", table).model.state_dict(), tmp_path / "w.pt")
    assert prunelab.load_model("mlp:8", table, weights=tmp_path / "w.pt").preprocessing.knees is None
    found = [prunelab.train(module, table, preprocessing=each, steps=1).artifact for each in ("fit", "fit-tails")]
    assert [each.preprocessing.knees is None for each in found] == [True, False]
