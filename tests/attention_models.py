"""Small models that attend to padded sequences, in each of the ways that PyTorch offers."""

import torch
from torch import nn

from prunelab import Batch

WIDTH, HEADS, WORDS = 24, 4, 40


class Attending(nn.Module):
    """Embeddings, then `attend(layer, x, pad)`, then a classifier of the first token or of each."""

    def __init__(self, layer, attend, tags=False):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(WORDS, WIDTH), layer, nn.Linear(WIDTH, 3)
        self.attend, self.tags = attend, tags

    def forward(self, ids, pad):
        x = self.attend(self.layer, self.embedding(ids), pad)
        return self.head(x if self.tags else x[:, 0])


class WrittenOut(nn.Module):
    """Attention as tutorials write it. `for_heads` gives the padding mask its axes."""

    def __init__(self, for_heads=lambda pad, heads: pad[:, None, None]):
        super().__init__()
        self.heads, self.for_heads = HEADS, for_heads
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, pad):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(self.for_heads(pad, self.heads), -1e9)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class LearnedQueries(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.attention = nn.Parameter(torch.randn(1, 3, WIDTH)), attention()

    def forward(self, x, pad):
        return self.attention(self.queries.expand(x.shape[0], -1, -1), x, x, pad)[0]


def padded(count, length=10, seed=0):
    """Sequences of mixed lengths, with a mask that is True at padding."""
    generator = torch.Generator().manual_seed(seed)
    pad = torch.arange(length) >= torch.randint(3, length + 1, (count, 1), generator=generator)
    return Batch((torch.randint(1, WORDS, (count, length), generator=generator).masked_fill(pad, 0), pad))


def additive(mask):
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(mask, -torch.inf)


def future(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)


def per_head(pad, heads):
    return pad[:, None].expand(-1, pad.shape[1], -1).repeat_interleave(heads, 0)


def attention(**options):
    return nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | options)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 32, **{"batch_first": True} | options)


def encoder():
    return nn.TransformerEncoder(encoder_layer(), 2)


def decoder_layer():
    return nn.TransformerDecoderLayer(WIDTH, HEADS, 32, batch_first=True)


def _encoded(layer, x, pad):
    return layer(x, src_key_padding_mask=pad)


def _decoded(layer, x, pad):
    return layer(x, x.tanh(), tgt_mask=future(x), tgt_key_padding_mask=pad, memory_key_padding_mask=pad)


def _called(layer, x, pad):
    return layer(x, pad)


MASKED = {
    "layer, padding": lambda: Attending(encoder_layer(), _encoded),
    "layer, additive padding": lambda: Attending(encoder_layer(), lambda f, x, pad: _encoded(f, x, additive(pad))),
    "layer, causal and padding": lambda: Attending(encoder_layer(), lambda f, x, pad: f(x, future(x), pad), tags=True),
    "layer, mask for each head": lambda: Attending(
        encoder_layer(), lambda f, x, pad: f(x, per_head(pad, f.self_attn.num_heads))
    ),
    "layer, tokens first": lambda: Attending(
        encoder_layer(batch_first=False, norm_first=True),
        lambda f, x, pad: _encoded(f, x.transpose(0, 1), pad).transpose(0, 1),
    ),
    "attention, padding": lambda: Attending(attention(), lambda f, x, pad: x + f(x, x, x, pad)[0]),
    "attention, causal": lambda: Attending(
        attention(), lambda f, x, pad: x + f(x, x, x, attn_mask=additive(future(x)))[0], tags=True
    ),
    "attention, one query": lambda: Attending(attention(), lambda f, x, pad: f(x[:, :1], x, x, pad)[0]),
    "attention, three sources": lambda: Attending(attention(), lambda f, x, pad: f(x, x.tanh(), x.relu(), pad)[0]),
    "attention, learned queries": lambda: Attending(LearnedQueries(), _called),
    "encoder, padding": lambda: Attending(encoder(), _encoded),
    "encoder, padding, tags": lambda: Attending(encoder(), _encoded, tags=True),
    "encoder, causal": lambda: Attending(encoder(), lambda f, x, pad: f(x, additive(future(x))), tags=True),
    "decoder layer": lambda: Attending(decoder_layer(), _decoded, tags=True),
    "decoder": lambda: Attending(nn.TransformerDecoder(decoder_layer(), 2), _decoded, tags=True),
    "transformer": lambda: Attending(
        nn.Transformer(WIDTH, HEADS, 1, 1, 32, batch_first=True),
        lambda f, x, pad: f(x, x.tanh(), None, future(x), None, pad, pad, pad),
        tags=True,
    ),
    "written out": lambda: Attending(WrittenOut(), _called),
    "written out, expanded": lambda: Attending(
        WrittenOut(lambda pad, heads: pad[:, None, None].expand(-1, heads, -1, -1)), _called
    ),
    "written out, repeated": lambda: Attending(
        WrittenOut(lambda pad, heads: pad[:, None, None].repeat(1, heads, pad.shape[1], 1)), _called
    ),
}
