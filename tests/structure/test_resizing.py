import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import nn
from torchvision.models import VisionTransformer

from prunelab.data import Batch
from prunelab.structure.edits.kinds import ResizePositions
from prunelab.structure.edits.resizing import resizing_edits, smaller_sizes
from prunelab.structure.modules.running import infer
from prunelab.support.errors import PrunelabError
from tests.any_models import UNet, encoder
from tests.networks import LeNet, conv, pooled_head

IMAGES = torch.rand(2, 3, 32, 32)


def timm_vit(size):
    """Its width is the image's side, and must not be taken for it."""
    return timm.create_model(
        "vit_tiny_patch16_224", img_size=size, patch_size=8, embed_dim=32, depth=1, num_heads=2, num_classes=4
    ).eval()


def test_a_convolutional_network_needs_no_edit_and_keeps_its_aspect_ratio():
    model, images = nn.Sequential(conv(3, 4), pooled_head(4)), torch.rand(2, 3, 32, 64)
    assert list(smaller_sizes(model, images)) == [(3, side, 2 * side) for side in (28, 24, 20, 16, 12, 8)]
    assert resizing_edits(model, images, (3, 8, 16)) == []


def test_position_embeddings_are_resampled_as_timm_does():
    model, twin = timm_vit(32), timm_vit(24)
    positions = resample_abs_pos_embed(model.pos_embed, [3, 3])
    twin.load_state_dict(model.state_dict() | {"pos_embed": positions})
    sizes = smaller_sizes(model, IMAGES)
    assert list(sizes) == [(3, 24, 24), (3, 16, 16), (3, 8, 8)]
    torch.testing.assert_close(sizes[3, 24, 24](IMAGES[..., :24, :24]), twin(IMAGES[..., :24, :24]))


@pytest.mark.parametrize("library", ["torchvision", "transformers"])
def test_other_vision_transformers_run_at_the_smaller_size(library):
    if library == "torchvision":
        model, example = VisionTransformer(32, 8, 1, 2, 32, 32, num_classes=4), IMAGES
    else:
        model = encoder("ViTForImageClassification", image_size=32, patch_size=8, num_labels=4)
        example = Batch(kwargs={"pixel_values": IMAGES})
    (edit,) = resizing_edits(model, example, (3, 16, 16))
    assert infer(edit.apply(model), IMAGES[..., :16, :16]).shape == (2, 4)


def test_a_flattening_network_and_one_with_an_image_for_its_output_have_no_smaller_size():
    assert smaller_sizes(LeNet(), torch.rand(2, 1, 32, 32)) == {} == smaller_sizes(UNet(), torch.rand(2, 1, 16, 16))


def test_a_stored_edit_cannot_grow_the_grid():
    with pytest.raises(PrunelabError, match="no positions pos_embed"):
        ResizePositions(tensors=("pos_embed",), before=(4, 4), after=(4000, 4000)).apply(timm_vit(32))
