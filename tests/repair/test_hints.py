"""The feature maps and residual streams that distillation matches."""

import torch
from torch import nn

from prunelab.data.batch import Batch, called
from prunelab.repair.distillation import hints_between
from prunelab.structure.edits.layers import MergingBlocks
from prunelab.structure.modules.running import outputs_of
from tests.networks import candidate_of, small_resnet, small_vit


def disturbed(original):
    student = candidate_of(original)
    for weight in student.model.parameters():
        weight.detach().add_(0.05 * torch.randn_like(weight))
    return student


def hints_on(original, student, inputs):
    with hints_between(original, student.model, student.origins, inputs) as hints:
        for hint in hints:
            hint.batch = Batch.of(inputs)
        outputs_of(original, inputs)
        called(student.model, inputs)
    return hints


def test_a_maps_error_and_its_gradient_are_the_mean_squares():
    original, x = small_resnet().eval(), torch.randn(4, 1, 8, 8)
    student = disturbed(original)
    hint, maps = hints_on(original, student, x)[0], []
    for model, block in ((student.model, hint.student), (original, hint.teacher)):
        with block.register_forward_hook(lambda module, args, output: maps.append(output.clone())):
            model(x)
    expected, weight = nn.functional.mse_loss(*maps), next(hint.student.parameters())
    torch.testing.assert_close(hint.error, expected)
    torch.testing.assert_close(torch.autograd.grad(hint.error, weight), torch.autograd.grad(expected, weight))


def test_each_block_of_an_encoder_gives_a_hint_in_which_padding_does_not_count():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    original, x = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).eval(), torch.randn(2, 7, 8)
    student, is_padding = disturbed(original), (torch.arange(7) >= 4).expand(2, 7)
    padded = hints_on(original, student, Batch((x,), {"src_key_padding_mask": is_padding}))
    short = hints_on(original, student, x[:, :4])
    assert [hint.teacher for hint in padded] == list(original.layers)
    torch.testing.assert_close([hint.error for hint in padded], [hint.error for hint in short])
    assert all(hint.error > 1e-4 for hint in padded)


def test_merging_equal_tokens_is_no_error():
    original = small_vit(depth=4).eval()
    original.pos_embed.detach().zero_()
    student = candidate_of(original)
    student.model.blocks = MergingBlocks.of(student.model.blocks, kept=0.6, prefix=1)
    even, uneven = (hints_on(original, student, x) for x in (torch.ones(2, 3, 24, 24), torch.randn(2, 3, 24, 24)))
    assert [hint.teacher for hint in even] == list(original.blocks)
    assert max(hint.error for hint in even) < 1e-9 < uneven[-1].error
