"""A YOLO that gives all its anchors' boxes and scores, in the layout of its library's exports, and nothing else.

The boxes are decoded here with no layer, so that no cut, repair or rounding can reach the decoding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.structure.modules.unfiltered import Unfiltered

# By output, the head's lists of layers for distances and for classes. The second pair needs no suppression.
BRANCHES = {"output0": ("cv2", "cv3"), "one2one": ("one2one_cv2", "one2one_cv3")}


class UnfilteredHead(Unfiltered):
    def forward(self, maps: Sequence[Tensor]) -> dict[str, list[tuple[Tensor, Tensor]]]:
        """Return for each output the maps of distances and of logits at each level."""
        found = {}
        for name, keys in BRANCHES.items():
            distances, logits = (getattr(self, key, None) for key in keys)
            if distances is not None and logits is not None:
                found[name] = [(distances[level](x), logits[level](x)) for level, x in enumerate(maps)]
        return found


class UnfilteredYolo(Unfiltered):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        own: Any = super()
        return {name: _decoded(levels, images) for name, levels in own.forward(images).items()}


def _decoded(levels: list[tuple[Tensor, Tensor]], images: Tensor) -> Tensor:
    """Return (images, 4 + classes, anchors): each box's centre and size in pixels, and its probabilities."""
    distances, logits = (torch.cat([each.flatten(2) for each in maps], 2).float() for maps in zip(*levels, strict=True))
    bins = distances.shape[1] // 4
    if bins > 1:
        # Each side's distance is the mean of a distribution over whole strides.
        shares = distances.unflatten(1, (4, bins)).softmax(2)
        distances = (shares * torch.arange(bins, device=images.device).float()[:, None]).sum(2)
    # (3, anchors): the column and the row of each cell's centre, and its stride.
    cells = []
    for each, _ in levels:
        rows, columns = (torch.arange(size, device=images.device).float() + 0.5 for size in each.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        cells.append(torch.stack([x, y, torch.full_like(x, images.shape[2] // each.shape[2])]).flatten(1))
    centres, strides = torch.cat(cells, 1).split([2, 1])
    before, after = distances.split(2, 1)
    return torch.cat([(centres + (after - before) / 2) * strides, (before + after) * strides, logits.sigmoid()], 1)
