"""Small pictures of a few test inputs, and of what the original and the pruned model make of them."""

import base64
import io
from collections.abc import Sequence

import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image, ImageDraw
from torch import Tensor, nn

from prunelab.data import Batch, Feed
from prunelab.data.boxes import Boxes
from prunelab.structure.modules.outputs import Outputs, without_fixed
from prunelab.structure.modules.running import outputs_of
from prunelab.tasks import Detect, Task

COUNT = 3
LONGEST_SIDE, BOXES_SIDE, PHOTO_COLOURS = 160, 320, 64


def picture_examples(model: nn.Module, original: nn.Module, feed: Feed, task: Task) -> tuple[dict[str, str], ...]:
    """Return each example's `input`, `original` and `pruned` PNG in base64, if the outputs are images or boxes."""
    if len(feed.shape) != 3:
        return ()
    examples = []
    positions = torch.linspace(0, len(feed) - 1, min(COUNT, len(feed))).long()
    for inputs, _ in feed.stream(positions.split(1)):
        batch = Batch.of(inputs)
        outputs = [outputs_of(each, inputs) for each in (original, model)]
        pixels = batch.tensors[0][0, :3].float().cpu()
        source = _stretched(pixels, pixels)
        if isinstance(task, Detect):
            found = [None, *(task.shown(each, batch)[0] for each in outputs)]
            pngs = [_with_boxes(source, each, task.classes or ()) for each in found]
        else:
            pictures = _as_images(outputs, task, batch)
            if not pictures:
                return ()
            pngs = list(map(_png, [source, *pictures]))
        examples.append(dict(zip(("input", "original", "pruned"), pngs, strict=True)))
    return tuple(examples)


def _as_images(outputs: Sequence[Outputs], task: Task, batch: Batch) -> list[Tensor]:
    """Return both models' first output for one input, or nothing if that is no image."""
    name = task.counted(outputs[0])[0]
    before, after = (each[name][0].float().cpu() for each in outputs)
    if before.ndim != 3:
        return []
    if task.scores(outputs[0], batch) is not None or len(before) not in (1, 3):
        return [_coloured(before.argmax(0)), _coloured(after.argmax(0))]
    return [_stretched(each, without_fixed(before)) for each in (before, after)]


def _stretched(image: Tensor, like: Tensor) -> Tensor:
    """Return an image as (height, width, 3), with the range of `like` spread over 0..1."""
    scaled = (image - like.min()) / (like.max() - like.min()).clamp(min=1e-12)
    return (scaled if len(scaled) == 3 else scaled[:1].expand(3, -1, -1)).movedim(0, -1)


def _coloured(classes: Tensor) -> Tensor:
    return torch.from_numpy(colormaps["tab20"](classes.numpy() % 20)[..., :3])


def _with_boxes(image: Tensor, boxes: Boxes | None, classes: Sequence[str]) -> str:
    scale = BOXES_SIDE / max(image.shape[:2])
    # So few colours keep the manifest small.
    picture = _picture(image).resize((round(scale * image.shape[1]), round(scale * image.shape[0])))
    picture = picture.quantize(PHOTO_COLOURS).convert("RGB")
    pen = ImageDraw.Draw(picture)
    shown = zip((scale * boxes.corners).tolist(), boxes.classes.tolist(), strict=True) if boxes else ()
    named: set[int] = set()
    for (left, top, right, bottom), kind in shown:
        colour = to_hex(colormaps["tab10"](kind % 10))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)
        # The best box of each class has its name.
        if kind not in named:
            pen.text((max(left, 0) + 3, max(top, 0) + 2), classes[kind], "white", stroke_width=2, stroke_fill=colour)
            named.add(kind)
    return _encoded(picture.quantize())


def _picture(image: Tensor) -> Image.Image:
    return Image.fromarray((255 * image.nan_to_num().clamp(0, 1)).round().byte().contiguous().numpy())


def _png(image: Tensor) -> str:
    picture = _picture(image)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return _encoded(picture)


def _encoded(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
