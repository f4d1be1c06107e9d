"""The two usual ways to rank blocks, which Consensus is compared with.

By cosine similarity is ShortGPT's Block Influence (Men et al. 2024, arXiv:2403.03853), here scored again after each
removal. By measured loss is SLEB (Song et al. 2024, arXiv:2402.09025), here with the divergence from the original.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.utils import _pytree as pytree

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions
from prunelab.structure.blocks.finding import Block
from prunelab.structure.modules.running import outputs_of
from prunelab.training.keep_best import Validation


class ScoredOptions(RemovalOptions):
    samples: int = Field(256, ge=2, description="Training samples to score on.")


@register("cosine-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=ScoredOptions, any_task=True)
def cosine_blocks(problem: Problem, options: ScoredOptions) -> Candidate:
    """Remove the block whose output is most like its input, by cosine similarity."""
    removal, sample = Removal(problem, options), problem.balanced_sample(options.samples)

    def similarities(candidates: list[Block]) -> list[float]:
        entered, totals = dict[Block, Tensor](), dict.fromkeys(candidates, 0.0)

        def enter(block: Block, module: nn.Module, args: Any, kwargs: Any) -> None:
            entered[block] = _first_tensor((args, kwargs)).flatten(1).clone()

        def leave(block: Block, module: nn.Module, args: Any, output: Any) -> None:
            before, after = entered.pop(block), _first_tensor(output).flatten(1)
            after = before + after if block.how == "branch" else after
            totals[block] += float(cosine_similarity(before.float(), after.float()).sum())

        with ExitStack() as hooks:
            for block in candidates:
                hooks.enter_context(block.modules[0].register_forward_pre_hook(partial(enter, block), with_kwargs=True))
                hooks.enter_context(block.modules[-1].register_forward_hook(partial(leave, block)))
            for inputs, _ in sample.batches():
                outputs_of(removal.candidate.model, inputs)
        return [totals[block] / len(sample) for block in candidates]

    return removal.run(lambda candidates, _: _highest(problem, candidates, partial(similarities, candidates)))


@register("loss-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=ScoredOptions, any_task=True)
def loss_blocks(problem: Problem, options: ScoredOptions) -> Candidate:
    """Remove the block without which the outputs stay nearest to the original's."""
    removal = Removal(problem, options)
    judge = Validation(problem.balanced_sample(options.samples), problem.original, problem.task)

    def nearness(block: Block) -> float:
        with block.skipped():
            return max(judge(removal.candidate.model).score, -1e30)

    return removal.run(lambda candidates, _: _highest(problem, candidates, lambda: list(map(nearness, candidates))))


def _highest(problem: Problem, candidates: list[Block], score: Any) -> tuple[Block, dict[str, Any]]:
    scores: list[float] = problem.trainer.journal.once("Scoring", score, shared=True)
    by_name = {block.name: each for block, each in zip(candidates, scores, strict=True)}
    return candidates[scores.index(max(scores))], {"scores": by_name}


def _first_tensor(values: Any) -> Tensor:
    return next(each for each in pytree.tree_leaves(values) if isinstance(each, Tensor))
