"""Layer Pruning with Consensus (Giusti Mugnaini et al. 2024, arXiv:2411.14345).

Each distance ranks the blocks by how little skipping one changes the input of the classifier head, and the
block with the lowest rank sum goes. Which of the authors' eight distances made the paper's tables is not
known; the default vote is the first four.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import Field, field_validator
from scipy.stats import rankdata

from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Problem, register
from prunelab.methods.depth.consensus.distances import DISTANCES, GAUSSIAN, Reference
from prunelab.methods.depth.consensus.head_features import HeadFeatures
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions
from prunelab.structure.blocks.finding import Block
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, unknown


class ConsensusOptions(RemovalOptions):
    samples: int = Field(256, ge=4, description="Training samples, balanced over the classes, to score on.")
    metrics: tuple[str, ...] = Field(
        DISTANCES[:4], min_length=1, description=f"The distances that vote: all, or any of {', '.join(DISTANCES)}."
    )

    @field_validator("metrics", mode="before")
    @classmethod
    def _known(cls, value: Any) -> Any:
        names = [str(name).strip().lower() for name in (value.split(",") if isinstance(value, str) else value)]
        for name in names:
            if name not in (*DISTANCES, "all"):
                raise ValueError(str(unknown("distance", name, DISTANCES)).rstrip("."))
        return DISTANCES if "all" in names else tuple(dict.fromkeys(names))


@register("consensus", applies_to=APPLIES_TO, budgets=("flops", "params"), options=ConsensusOptions)
def consensus(problem: Problem, options: ConsensusOptions) -> Candidate:
    """Remove the block whose absence changes the features least, by a vote of several distances."""
    sample = problem.balanced_sample(options.samples)
    batch = scoring_batch(len(sample), sample.inference_batch())
    removal = Removal(problem, options, batch)
    head = HeadFeatures(removal.candidate.model, removal.block_map, first_tensor(problem.example))
    batches = [inputs for inputs, _ in sample.batches(batch)]

    def voted(candidates: list[Block], removed: list[Block]) -> dict[str, Any]:
        features, without = head.measure(batches, candidates, removed)
        if not features.isfinite().all():
            raise PrunelabError("The model's features are NaN or infinite. Check its weights and normalisation.")
        reference = Reference(features, sample.samples.labels)
        if reference.pooled and not removed and GAUSSIAN.keys() & options.metrics:
            note(f"{reference.pooled} classes have one sample each; the Gaussian distances pool them as one class.")
        measured = tuple(dict.fromkeys([*options.metrics, "cka"]))
        scores = reference.distances_of_all([without[block] for block in candidates], measured)
        by_block = dict(zip((block.name for block in candidates), scores, strict=True))
        distances = {metric: {name: found[metric] for name, found in by_block.items()} for metric in measured}
        return vote(distances, options.metrics) | {"pooled_classes": reference.pooled}

    def choose(candidates: list[Block], removed: list[Block]) -> tuple[Block, dict[str, Any]]:
        record = problem.trainer.journal.once("Voting", lambda: voted(candidates, removed), shared=True)
        return next(block for block in candidates if block.name == record["removed"]), record

    return removal.run(choose)


def scoring_batch(samples: int, most: int) -> int:
    """Return a batch size up to `most` that gives every core the same number of full batches."""
    threads = torch.get_num_threads()
    batches = threads * math.ceil(samples / most / threads)
    return max(2, math.ceil(samples / batches))


def vote(distances: Mapping[str, Mapping[str, float]], metrics: Sequence[str]) -> dict[str, Any]:
    """Choose the block of lowest rank sum, from distances by metric and block. CKA settles tied sums."""
    ranks = {
        metric: dict(zip(distances[metric], rankdata(list(distances[metric].values()), "min").tolist(), strict=True))
        for metric in metrics
    }
    sums = {name: sum(ranks[metric][name] for metric in metrics) for name in distances["cka"]}
    removed = min(sums, key=lambda name: (sums[name], distances["cka"][name]))
    return {"removed": removed, "distances": distances, "ranks": ranks, "rank_sums": sums}
