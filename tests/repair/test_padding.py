"""Padding is recognised in each of its forms, and changes nothing that is learned from the inputs."""

import pytest
import torch

import prunelab
from prunelab import Batch
from prunelab.data.batch_stores import one_size
from prunelab.quantization.quantizer import Quantizer
from prunelab.structure.modules.running import clone
from prunelab.tasks.classify import Classify
from tests.any_models import encoder, token_batch
from tests.attention_models import MASKED, WORDS, additive, padded
from tests.masked_twin import randomised

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 32}
WRITTEN_OUT = {
    "MPNetForSequenceClassification": {},
    "BertForSequenceClassification": {"attn_implementation": "eager"},
    "DebertaForSequenceClassification": RELATIVE,
    "DebertaV2ForSequenceClassification": RELATIVE,
}


def with_other_padding(ids, pad, extra):
    """The same sequences, with so many more padded positions, and random words in all of them."""
    pad = torch.nn.functional.pad(pad, (0, extra), value=True)
    words = torch.randint(WORDS - 10, pad.shape, generator=torch.Generator().manual_seed(0))
    return torch.where(pad, words, torch.nn.functional.pad(ids, (0, extra))), pad


def repadded(batch):
    ids, pad = with_other_padding(batch["input_ids"], batch["attention_mask"] == 0, extra=0)
    return {"input_ids": ids, "attention_mask": (~pad).long()}


def small_encoder(name):
    return randomised(encoder(name, num_hidden_layers=1, **WRITTEN_OUT[name]))


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.state_dict()), dict(other.state_dict()), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, -1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("on_left", [False, True])
def test_an_additive_mask_marks_padding(fill, on_left):
    ids, pad = padded(6).args
    pad = pad.flip(1) if on_left else pad
    assert Batch((ids, torch.zeros(pad.shape).masked_fill(pad, fill))).mask.equal(~pad)


def test_pytorchs_keyword_marks_padding_on_the_left():
    ids, pad = padded(6).args
    assert Batch((ids,), {"src_key_padding_mask": pad.flip(1)}).mask.equal(~pad.flip(1))


def test_other_numbers_are_no_mask():
    ids, pad = padded(6).args
    assert Batch((ids, -1.0 * pad)).mask is None
    assert Batch((ids, additive(pad) - torch.rand(pad.shape))).mask is None


def test_an_additive_mask_is_extended_with_padding():
    full = Batch((torch.ones(1, 2).long(), torch.zeros(1, 2)))
    assert one_size([full], length=3).args[1].tolist() == [[0, 0, -torch.inf]]


@pytest.mark.parametrize("name", ["written out", pytest.param("decoder layer", marks=pytest.mark.slow)])
def test_other_padding_gives_the_same_pruned_model(name):
    model, data = randomised(MASKED[name]()), [padded(24, length=12, seed=seed) for seed in range(5)]
    other = [Batch(with_other_padding(*batch.args, extra=4)) for batch in data]
    one, two = (prunelab.prune(model, each, keep="params=60%", steps=0) for each in (data, other))
    assert one.artifact.manifest.edits == two.artifact.manifest.edits
    assert_same_weights(one.model, two.model)


def int8_losses(model, batches):
    torch.manual_seed(0)
    quantizer = Quantizer(clone(model), batches, Classify())
    tensors = {node.name: loss for node, loss in quantizer.tensor_losses.items()}
    return tensors | {layer: quantizer.weight_loss(layer, integer=True) for layer in quantizer.ops}


@pytest.mark.parametrize("name", ["written out", "layer, padding", "attention, padding"])
def test_other_padding_gives_the_same_int8_losses(name):
    model, data = randomised(MASKED[name]()), [padded(16, seed=seed) for seed in range(2)]
    other = [Batch(with_other_padding(*batch.args, extra=0)) for batch in data]
    assert int8_losses(model, other) == pytest.approx(int8_losses(model, data), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_other_padding_gives_an_encoder_the_same_int8_losses(name):
    model, data = small_encoder(name), [token_batch(16, 10, seed) for seed in range(2)]
    one, two = (int8_losses(model, [Batch(kwargs=batch) for batch in each]) for each in (data, map(repadded, data)))
    assert one == pytest.approx(two, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MPNetForSequenceClassification", {"steps": 0}),
        ("BertForSequenceClassification", {"steps": 2, "training": {"keep_best": False}}),
        ("DebertaForSequenceClassification", {"method": "magnitude", "repair": True}),
        ("DebertaV2ForSequenceClassification", {"steps": 0}),
    ],
)
def test_written_out_attention_is_pruned_alike_under_other_padding(name, settings):
    model = small_encoder(name)
    data = [token_batch(16, 8 + 2 * seed, seed) for seed in range(6)]
    other = list(map(repadded, data))
    one, two = (prunelab.prune(model, each, keep="params=60%", **settings) for each in (data, other))
    assert sum(map(torch.numel, one.model.parameters())) <= 0.6 * sum(map(torch.numel, model.parameters()))
    assert one.artifact.manifest.edits == two.artifact.manifest.edits
    assert_same_weights(one.model, two.model)
