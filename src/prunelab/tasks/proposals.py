"""A detector's proposals, which are its boxes before any filtering, and how far two sets of them are apart."""

from dataclasses import dataclass, replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

# A squared error of a box, in units of its own width and height, counts so many times as much as a score's divergence.
BOX_WEIGHT = 10.0
# A narrower box counts as this many pixels wide.
NARROWEST = 2.0
# Added to each probability, which may be 0.
EPSILON = 1e-5
# Where the anchors differ, those with at least this score are matched, and at most so many of each image.
MATCHED_SCORE, MOST_MATCHED = 0.02, 300


@dataclass(frozen=True)
class Proposals:
    """Each anchor's or query's `scores` (..., classes), which are probabilities, and `boxes` (..., 4).

    Boxes are centres and sizes, in the input's pixels. Classes that are `exclusive` share one probability with the
    background. Otherwise each has its own.
    """

    scores: Tensor
    boxes: Tensor
    exclusive: bool

    def __getitem__(self, chosen: int | Tensor) -> "Proposals":
        return replace(self, scores=self.scores[chosen], boxes=self.boxes[chosen])

    @property
    def confidences(self) -> Tensor:
        return self.scores.detach().amax(-1)

    @property
    def outcomes(self) -> Tensor:
        """The probabilities of the classes, and of their absence."""
        taken = self.scores.sum(-1, keepdim=True) if self.exclusive else self.scores
        return torch.cat([self.scores, (1 - taken).clamp(min=0)], -1) + EPSILON

    @property
    def units(self) -> Tensor:
        """What each of a box's four numbers is measured in."""
        sizes = self.boxes[..., 2:].detach().clamp(min=NARROWEST)
        return torch.cat([sizes, sizes], -1)


def paired_divergence(student: Proposals, teacher: Proposals) -> Tensor:
    """Sum, over pairs that line up, the scores' KL divergence and the box's error times the teacher's confidence."""
    found, expected = student.outcomes, teacher.outcomes
    scores = expected * (expected / found).log() - expected + found
    squares = BOX_WEIGHT * ((student.boxes - teacher.boxes) / teacher.units).square().sum(-1)
    # A box that is far off counts by its distance, and not by the square.
    boxes = 2 * squares / ((1 + squares).sqrt() + 1)
    return scores.sum() + (teacher.confidences * boxes).sum()


def noise(proposals: Proposals) -> Tensor:
    """Return a sum whose gradient is a random vector, with the Hessian of `paired_divergence` as its covariance."""
    outcomes, boxes = proposals.outcomes, proposals.boxes
    of_scores = torch.randn_like(outcomes) / outcomes.detach().sqrt()
    of_boxes = torch.randn_like(boxes) * (2 * BOX_WEIGHT * proposals.confidences[..., None]).sqrt() / proposals.units
    return (of_scores * outcomes).sum() + (of_boxes * boxes).sum()


def assigned_divergence(student: Proposals, teacher: Proposals) -> Tensor:
    """Pair one image's queries one to one. An object may pass from one query to another, and must not go to two."""
    costs = _costs(teacher, student).nan_to_num(1e9, 1e9).cpu().numpy()
    rows, columns = (torch.from_numpy(each).to(teacher.boxes.device) for each in linear_sum_assignment(costs))
    return paired_divergence(student[columns], teacher[rows])


def nearest_divergence(student: Proposals, teacher: Proposals) -> Tensor:
    """Pair each of one image's confident anchors with the other model's most similar. The two grids may differ."""
    wanted, given = teacher[_confident(teacher)], student[_confident(student)]
    missed = paired_divergence(student[_costs(wanted, student).argmin(1)], wanted)
    added = paired_divergence(given, teacher[_costs(given, teacher).argmin(1)])
    return (missed + added) / 2


def _confident(proposals: Proposals) -> Tensor:
    scores, places = proposals.confidences.topk(min(MOST_MATCHED, len(proposals.scores)))
    # The best always counts, and so does NaN.
    return places[: max(int((~(scores < MATCHED_SCORE)).sum()), 1)]


@torch.no_grad()
def _costs(some: Proposals, others: Proposals) -> Tensor:
    """Return about the divergence of each pair, as (some, others), by products of matrices."""
    with torch.autocast(some.boxes.device.type, enabled=False):
        # Near 0, the KL divergence is twice the squared distance of the roots.
        scores = 2 * torch.cdist(some.outcomes.sqrt(), others.outcomes.sqrt()).square()
        weights = some.units.square().reciprocal()
        squares = weights @ others.boxes.square().T - 2 * (weights * some.boxes) @ others.boxes.T
        squares += (weights * some.boxes.square()).sum(1, keepdim=True)
    costs: Tensor = scores + 2 * some.confidences[:, None] * ((1 + BOX_WEIGHT * squares.clamp(min=0)).sqrt() - 1)
    return costs
