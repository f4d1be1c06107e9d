import pytest
import timm
import torch

import prunelab
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.kinds import MergeTokens
from prunelab.structure.edits.layers import MergingBlocks, merged
from prunelab.structure.modules.running import clone
from tests.networks import LeNet, blobs, fitted, small_vit, tinted
from tests.simulated_runtime import QUICK

TRAIN, TEST = tinted(noise=0.1), tinted(120, noise=0.1, seed=1)
ONLY_MERGES = {"merge_tokens": True, "min_width": 1, "depth": False}


def test_tokens_join_their_nearest_as_in_a_plain_loop():
    x, sizes = torch.randn(1, 12, 5), torch.randint(1, 4, (1, 12, 1)).float()
    givers, takers = list(range(1, 12, 2)), list(range(2, 12, 2))
    similarity = {(a, b): float(torch.cosine_similarity(x[0, a], x[0, b], 0)) for a in givers for b in takers}
    pairs = sorted((max(((a, b) for b in takers), key=similarity.get) for a in givers), key=similarity.get)[-3:]
    groups = [[0], *([a] for a in givers if a not in dict(pairs))]
    groups += [[b, *(a for a, partner in pairs if partner == b)] for b in takers]
    tokens, counts = merged(x, sizes, 3, prefix=1)
    assert counts.ravel().tolist() == [float(sizes[0, group].sum()) for group in groups]
    means = [(x[0, group] * sizes[0, group]).sum(0) / sizes[0, group].sum() for group in groups]
    torch.testing.assert_close(tokens[0], torch.stack(means))


def test_merging_equal_tokens_changes_nothing_for_the_class_token():
    blocks, tokens = small_vit(4).eval().blocks, torch.randn(2, 3, 16).repeat_interleave(torch.tensor([1, 32, 32]), 1)
    found = MergingBlocks.of(blocks, 0.6, prefix=1)(tokens)
    assert found.shape[1] == 1 + 15
    torch.testing.assert_close(found[:, 0], blocks(tokens)[:, 0])


@pytest.mark.slow
def test_a_merged_model_meets_its_budget_reloads_and_exports(tmp_path):
    model = fitted(small_vit(4).eval(), TRAIN)
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=65%", options=ONLY_MERGES, steps=2)
    assert result.details["tokens_kept"] < 0.8
    assert result.pruned.flops == measure_cost(result.model, TEST[0][:2]).flops <= 0.65 * result.original.flops
    assert result.pruned.accuracy > 0.9
    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    assert loaded.model(TEST[0]).equal(result.model(TEST[0]))
    assert loaded.kept_channels()["head"]["outputs"] == [0, 1, 2, 3]
    assert prunelab.export(loaded, tmp_path / "a.onnx", data=TEST).max_difference < 0.02


@pytest.mark.slow
def test_rounds_merge_again_from_all_tokens(tmp_path):
    model, options = fitted(small_vit(4).eval(), TRAIN), ONLY_MERGES | {"resize": False, "low_rank": False}
    result = prunelab.prune(model, TRAIN, test=TEST, max_drop=10, options=options, steps=20, latency_options=QUICK)
    assert [edit.kind for edit in result.artifact.manifest.edits] == ["merge_tokens"]
    assert prunelab.load(result.save(tmp_path / "a"), base=model).model(TEST[0]).equal(result.model(TEST[0]))


@pytest.mark.slow
def test_other_models_keep_their_positions():
    result = prunelab.prune(LeNet(), blobs((1, 32, 32), count=80), keep="flops=70%", options={"merge_tokens": True})
    assert "tokens_kept" not in result.details
    with pytest.raises(prunelab.PrunelabError, match="not a Sequential of blocks"):
        MergeTokens(blocks="head", kept=0.5, prefix=1).apply(clone(small_vit(4).eval()))


class WithTokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vit = small_vit(4)

    def forward(self, x):
        tokens = self.vit.forward_features(x)
        return {"logits": self.vit.forward_head(tokens), "tokens": tokens}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"resize": True}])
def test_a_model_that_also_returns_its_tokens_keeps_them_all(options):
    model = WithTokens().eval()
    fitted(model.vit, TRAIN, steps=20)
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=50%", options={"samples": 64} | options)
    assert result.pruned.flops <= 0.5 * result.original.flops
    assert result.model(TEST[0])["tokens"].shape == model(TEST[0])["tokens"].shape


@pytest.mark.slow
def test_a_merged_model_of_a_real_size_converts_to_onnx():
    model = timm.create_model("vit_tiny_patch16_224", depth=4).eval()
    model = MergeTokens(blocks="blocks", kept=0.66, prefix=1).apply(model)
    images = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        expected = model(images)
    (found,) = torch.onnx.export(program, verbose=False)(images)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
