"""Segmenters, detection heads and Hugging Face encoders meet a budget, match their twins, reload and export."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import prunelab
from tests.any_models import ENCODERS, RawSsdLite, UNet, batches_for, encoder, lraspp
from tests.masked_twin import randomised, twin_error

VISION = {"UNet": (UNet, 1, 16), "LR-ASPP": (lraspp, 3, 64), "SSDlite": (RawSsdLite, 3, 96)}
QUICK = ("UNet", "BertForSequenceClassification")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in [*VISION, *ENCODERS]]


def shallower(model):
    """Keep one of a MobileNet's residual blocks for each activation. An export takes its time for every layer."""
    kinds = set()
    for name, block in list(model.named_modules()):
        if getattr(block, "use_res_connect", False):
            kind = type(block.block[0][-1])
            if kind in kinds:
                model.set_submodule(name, nn.Identity())
            kinds.add(kind)
    return model


def case(name, shallow=False):
    """The model, its base if it needs one, and its batches."""
    if name in ENCODERS:
        model = randomised(encoder(name, **{"num_hidden_layers": 2} if shallow else {}))
        return model, None, batches_for(model)
    make, channels, side = VISION[name]
    key = "image" if name == "UNet" else "input" if name == "LR-ASPP" else "images"
    model, base = (shallower(make()) if shallow else make() for _ in range(2))
    return randomised(model), base, [{key: torch.randn(12, channels, side, side + 32 * (n == 2))} for n in range(3)]


@pytest.mark.parametrize("name", NAMES)
def test_a_cut_matches_its_masked_twin_on_all_outputs(name):
    model, _, batches = case(name)
    result = prunelab.prune(model, batches, method="magnitude", keep="flops=60%")
    assert 0.5 < result.pruned.flops / result.original.flops <= 0.6
    (edit,) = result.artifact.manifest.edits
    assert twin_error(model, result.model, edit, batches[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_auto_meets_the_budget_reloads_and_exports_at_any_size(name, tmp_path):
    model, base, batches = case(name, shallow=True)
    result = prunelab.prune(model, batches, keep="flops=60%", options={"samples": 32})
    assert result.pruned.flops <= 0.6 * result.original.flops
    loaded = prunelab.load(result.save(tmp_path / "a"), base=base)
    prunelab.export(loaded, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for batch in (batches[0], {key: value[:3] for key, value in batches[-1].items()}):
        with torch.no_grad():
            expected, before = result.model(**batch), model(**batch)
            torch.testing.assert_close(tree_leaves(loaded.model(**batch)), tree_leaves(expected))
        assert [each.shape for each in tree_leaves(expected)] == [each.shape for each in tree_leaves(before)]
        names = ["output"] if name == "UNet" else list(expected)
        found = session.run(names, {key: value.numpy() for key, value in batch.items()})
        for actual, wanted in zip(found, tree_leaves(expected), strict=True):
            assert (torch.from_numpy(actual) - wanted).abs().max() <= 1e-3 * wanted.abs().max()
