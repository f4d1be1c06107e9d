"""Small pictures of a few test inputs, and of what the original and the pruned model make of them."""

import base64
import io

import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor, nn

from prunelab.data import Batch, Feed
from prunelab.structure.modules.outputs import without_fixed
from prunelab.structure.modules.running import outputs_of
from prunelab.tasks import Task

COUNT = 3
LONGEST_SIDE = 160


def picture_examples(model: nn.Module, original: nn.Module, feed: Feed, task: Task) -> tuple[dict[str, str], ...]:
    """Return each example's `input`, `original` and `pruned` PNG in base64, or nothing unless outputs are images."""
    if len(feed.shape) != 3:
        return ()
    examples = []
    positions = torch.linspace(0, len(feed) - 1, min(COUNT, len(feed))).long()
    for inputs, _ in feed.stream(positions.split(1)):
        batch = Batch.of(inputs)
        outputs = [outputs_of(each, inputs) for each in (original, model)]
        name = task.counted(outputs[0])[0]
        before, after = (each[name][0].float().cpu() for each in outputs)
        if before.ndim != 3:
            return ()
        if task.scores(outputs[0], batch) is not None or len(before) not in (1, 3):
            pictures = [_coloured(before.argmax(0)), _coloured(after.argmax(0))]
        else:
            pictures = [_stretched(each, without_fixed(before)) for each in (before, after)]
        source = batch.tensors[0][0, :3].float().cpu()
        pngs = map(_png, [_stretched(source, source), *pictures])
        examples.append(dict(zip(("input", "original", "pruned"), pngs, strict=True)))
    return tuple(examples)


def _stretched(image: Tensor, like: Tensor) -> Tensor:
    """Return an image as (height, width, 3), with the range of `like` spread over 0..1."""
    scaled = (image - like.min()) / (like.max() - like.min()).clamp(min=1e-12)
    return (scaled if len(scaled) == 3 else scaled[:1].expand(3, -1, -1)).movedim(0, -1)


def _coloured(classes: Tensor) -> Tensor:
    return torch.from_numpy(colormaps["tab20"](classes.numpy() % 20)[..., :3])


def _png(image: Tensor) -> str:
    picture = Image.fromarray((255 * image.nan_to_num().clamp(0, 1)).round().byte().contiguous().numpy())
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    content = io.BytesIO()
    picture.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
