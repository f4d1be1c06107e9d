"""Attention loses heads and width with any kind of mask, as it does without."""

import onnxruntime
import pytest
import torch
from torch import nn

import prunelab
from prunelab import Batch
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import measure_cost
from prunelab.structure.graph.capturing import capture, counterparts, operation
from prunelab.structure.modules.running import clone
from prunelab.training.losses import distillation
from tests.any_models import encoder, token_batch
from tests.attention_models import HEADS, MASKED, WIDTH, Attending, WrittenOut, attention, padded
from tests.masked_twin import masked_twin, randomised
from tests.networks import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def without_a_unit_of_each_group(model, example):
    engine = ChannelEngine(model, example, thorough=False)
    cut = engine.map.everything()
    cut[[group.units[1] for group in engine.map.groups]] = False
    _, edit = engine.checked(lambda: cut)
    pruned = edit.apply(clone(model))
    assert engine.map.cost(engine.map.sizes - 1) == measure_cost(pruned, example)
    return pruned, edit


def head_counts(model):
    names = ("num_heads", "heads", "num_attention_heads")
    return {vars(module)[name] for module in model.modules() for name in names if name in vars(module)}


@pytest.mark.parametrize("name", MASKED)
def test_a_head_is_cut_as_its_twin_is_masked(name):
    model = randomised(MASKED[name]())
    pruned, edit = without_a_unit_of_each_group(model, padded(2))
    assert head_counts(pruned) == {HEADS - 1}
    assert pruned.embedding.embedding_dim < WIDTH
    ids, pad = padded(5, length=7, seed=1).args
    expected = masked_twin(model, pruned, edit)(ids, pad)
    # Without gradients PyTorch takes its fast paths, and has no nested one for three heads.
    with torch.no_grad():
        torch.testing.assert_close(pruned(ids, pad), expected, atol=1e-4, rtol=1e-4)


def test_the_nested_fast_path_stays_where_it_works():
    model = randomised(MASKED["encoder, padding"]())
    result = prunelab.prune(model, [padded(16, seed=seed) for seed in range(4)], method="random", keep="width=50%")
    assert head_counts(result.model) == {2}
    assert model.layer.use_nested_tensor
    assert result.model.layer.use_nested_tensor
    ids, pad = padded(5, seed=9).args
    expected = masked_twin(model, result.model, *result.artifact.manifest.edits)(ids, pad)
    with torch.no_grad():
        torch.testing.assert_close(result.model.eval()(ids, pad), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Attending(
            WrittenOut(lambda pad, _: pad[:, None, None].repeat(1, HEADS, 1, 1)), lambda f, x, pad: f(x, pad)
        ),
        lambda: Attending(attention(), lambda f, x, pad: x * f(x, x, x, pad)[1][..., :1]),
    ],
    ids=["a literal number of masks", "the heads' mean weights are used"],
)
def test_heads_that_the_code_depends_on_stay(make):
    pruned, _ = without_a_unit_of_each_group(randomised(make()), padded(2))
    assert head_counts(pruned) == {HEADS}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MPNetModel", "DebertaV2ForSequenceClassification"])
def test_heads_with_relative_positions_are_cut(name):
    model = encoder(name, num_hidden_layers=1, relative_attention=True, pos_att_type=["c2p", "p2c"])
    pruned, _ = without_a_unit_of_each_group(randomised(model), Batch(kwargs=token_batch(2, 9)))
    assert head_counts(pruned) == {3}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder, padding, tags", "transformer"])
def test_the_result_reloads_and_exports(name, tmp_path):
    data = [padded(16, length=8 + seed, seed=seed) for seed in range(4)]
    result = prunelab.prune(randomised(MASKED[name]()), data, keep="params=40%", steps=2)
    assert result.model.embedding.embedding_dim < WIDTH
    loaded = prunelab.load(result.save(tmp_path / "small"), base=MASKED[name]())
    ids, pad = padded(5, length=7, seed=9).args
    expected = result.model.eval()(ids, pad).detach()
    assert loaded.model(ids, pad).equal(expected)
    prunelab.export(loaded, tmp_path / "small.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "small.onnx").run(None, {"ids": ids.numpy(), "pad": pad.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)


def mean_of_all_positions():
    """A model that would read the zeros which the nested fast path leaves at padding."""
    layers = MASKED["encoder, padding"]().layer
    return randomised(Attending(layers, lambda f, x, pad: f(x, src_key_padding_mask=pad).mean(1, keepdim=True)))


def test_a_teacher_and_its_copy_agree_although_only_one_takes_gradients():
    model = mean_of_all_positions()
    assert distillation(model)(clone(model), padded(8), None).item() == pytest.approx(0, abs=1e-6)


def test_graphs_of_two_lengths_are_matched_although_a_whole_slice_is_left_out():
    def forward(m, x):
        length = x.shape[1]
        return m.b((m.a(x) @ x.mT * m.causal[:length, :length]).softmax(-1) @ x)

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2), causal=torch.ones(8, 8).tril())
    whole, shorter = (capture(model, torch.randn(2, length, 4)) for length in (8, 5))
    assert len(whole.nodes) != len(shorter.nodes)
    for one, other in [(whole, shorter), (shorter, whole)]:
        found = counterparts(one, other)
        computed = [node for node in one.nodes if operation(node) not in ("slice", "alias")]
        assert [found[node].name for node in computed] == [node.name for node in computed]


class MeanOverPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, src_key_padding_mask):
        return self.encoder(x, src_key_padding_mask=src_key_padding_mask).mean(1)


@pytest.mark.slow
def test_an_encoder_that_reads_its_padded_positions_exports(tmp_path):
    padding = torch.arange(6) >= (2 + torch.arange(40) % 5)[:, None]
    data = {"x": torch.randn(40, 6, 8), "src_key_padding_mask": padding}
    assert prunelab.export(MeanOverPadding().eval(), tmp_path / "a.onnx", data=data).max_difference < 1e-4
