"""A detector's raw outputs: class scores and a box at each of its queries or anchors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.structure.modules.outputs import Outputs
from prunelab.tasks.classify import LOWEST_SCORE

# A query that detects nothing counts this much, so that it does not begin to.
BACKGROUND_WEIGHT = 0.02
# A box of the original with this score is found again by one of its class that has this score and overlap.
ORIGINAL_SCORE, LEAST_SCORE, LEAST_IOU = 0.9, 0.5, 0.5


@dataclass(frozen=True)
class Detections:
    """The two outputs `names` of a detector: `scores` (inputs, queries, classes) and `boxes` (inputs, queries, 4)."""

    names: tuple[str, str]
    scores: Tensor
    boxes: Tensor

    @classmethod
    def among(cls, outputs: Outputs) -> "Detections | None":
        """Take the first output with four numbers at each query as boxes, and the first other with as many queries."""
        by_query = {name: each for name, each in outputs.items() if each.ndim == 3 and each.is_floating_point()}
        for box in sorted(by_query, key=lambda name: "box" not in name):
            for name, each in by_query.items():
                if name != box and by_query[box].shape == (*each.shape[:2], 4):
                    return cls(
                        (name, box), each.detach().float().clamp(min=LOWEST_SCORE), by_query[box].detach().float()
                    )
        return None

    @property
    def has_absolute_boxes(self) -> bool:
        """Whether the boxes are centres and sizes, as Hugging Face's are, and not offsets from anchors."""
        return self.names[1] == "pred_boxes"

    def confidences(self) -> Tensor:
        """Return the probability of each object class, and 0 for a background class, in the shape of `scores`."""
        # With a sigmoid for each class, most queries have no positive score. With a softmax, one class takes those.
        if self.scores.amax(-1).median() < 0:
            return self.scores.sigmoid()
        probabilities = self.scores.softmax(-1)
        ends = probabilities[..., [0, -1]].sum((0, 1))
        probabilities[..., 0 if ends[0] > ends[1] else -1] = 0
        return probabilities

    def query_weights(self) -> Tensor:
        """Return how much each query counts in the divergence, as (inputs, queries)."""
        return self.confidences().amax(-1) + BACKGROUND_WEIGHT

    def found_in(self, other: "Detections") -> Tensor:
        """Tell for each box that this detector is sure of whether the other finds it too."""
        from torchvision.ops import box_convert, box_iou

        (score, kind), (other_score, other_kind) = self.confidences().max(-1), other.confidences().max(-1)
        found = []
        for image, sure in enumerate(score > ORIGINAL_SCORE):
            corners = (box_convert(each, "cxcywh", "xyxy") for each in (self.boxes[image, sure], other.boxes[image]))
            is_alike = (kind[image, sure, None] == other_kind[image]) & (other_score[image] > LEAST_SCORE)
            found.append((is_alike & (box_iou(*corners) >= LEAST_IOU)).any(1))
        return torch.cat(found)
