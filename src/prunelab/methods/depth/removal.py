"""The loop that block-removing methods share: choose, remove, recover, until the budget is met."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pydantic import Field

from prunelab.methods import Candidate, MethodOptions, Problem, fine_tune
from prunelab.structure.blocks.finding import Block, BlockMap, find_blocks
from prunelab.structure.cost import Cost
from prunelab.structure.modules.tensors import protected_modules
from prunelab.support.console import note
from prunelab.support.errors import OutOfReachError, listing
from prunelab.training.batchnorm import reestimate_batchnorm

APPLIES_TO = "models with residual blocks"

# From the candidates and the blocks already gone, to the next to go and what to record about the choice.
Choose: TypeAlias = Callable[[list[Block], list[Block]], tuple[Block, dict[str, Any]]]


class RemovalOptions(MethodOptions):
    min_blocks: int = Field(1, ge=0, description="Blocks that each stage keeps. At 0 its first may go too.")
    batchnorm_samples: int = Field(
        1024, ge=0, description="Training samples for new BatchNorm statistics after each removal; 0 keeps the old."
    )


class Removal:
    """The removal of blocks from a copy of the original. Making it checks the budget, before any work."""

    def __init__(self, problem: Problem, options: RemovalOptions, batch: int = 2) -> None:
        self._problem, self._options = problem, options
        self.candidate = problem.given.copy()
        self._protected = protected_modules(self.candidate.model, problem.protect)
        self.block_map = find_blocks(self.candidate.model, problem.train.example(batch))
        if not self.block_map.blocks:
            raise OutOfReachError(_nothing_to_remove(self.block_map))
        if self.block_map.export_error:
            note(f"{self.block_map.export_error} Blocks were found by trial, and scoring them is slower.")
        kept = f"each stage keeps {options.min_blocks} of its blocks (option min_blocks)"
        unprotected = " that is not protected" if problem.protect else ""
        problem.budget.require_reachable(self._smallest([]), f"every block{unprotected} is then gone, but {kept}.")

    def run(self, choose: Choose) -> Candidate:
        problem, budget, cut = self._problem, self._problem.budget, self.candidate
        removed: list[Block] = []
        cut.details["rounds"] = []
        while not budget.allows(self._cost(removed)):
            candidates = self._candidates(removed)
            viable = [block for block in candidates if budget.allows(self._smallest([*removed, block]))]
            block, record = choose(viable or candidates, removed)
            cut.apply(block.removal(cut.model))
            removed.append(block)
            cost = self._cost(removed)
            note(f"Removed {block.name}: {100 * cost.flops / budget.start.flops:.2f}% of the FLOPs remain")
            reestimate_batchnorm(cut.model, problem.balanced_sample(self._options.batchnorm_samples))
            steps = 0
            # A repair refits the model to the original, and would undo any training before it.
            if not problem.repairer:
                phases = 1 + self._rounds_left(removed)
                problem.trainer.expect(phases)
                steps = problem.trainer.remaining // phases
                # Each phase has a new optimiser and schedule: carrying them on measured no better on ResNet-20.
                fine_tune(problem, cut, steps)
            outcome = {"removed": block.name, "flops": cost.flops, "params": cost.params, "steps": steps}
            cut.details["rounds"].append(outcome | record)
        if problem.repairer and removed:
            problem.trainer.expect(len(removed))
        return fine_tune(problem, cut)

    def _cost(self, removed: list[Block]) -> Cost:
        cost = self._problem.budget.start
        for block in removed:
            cost -= block.cost
        return cost

    def _candidates(self, removed: list[Block]) -> list[Block]:
        least = self._options.min_blocks
        return [
            block
            for stage in self.block_map.stages
            if stage.fixed + sum(block not in removed for block in stage.blocks) > least
            for block in stage.blocks[0 if stage.fixed or least == 0 else 1 :]
            if block not in removed and not any(self._protected.intersection(m.modules()) for m in block.modules)
        ]

    def _smallest(self, removed: list[Block]) -> Cost:
        """Return the cost once every further block that may go has gone, the largest first."""
        gone = list(removed)
        while candidates := self._candidates(gone):
            gone.append(max(candidates, key=lambda block: (block.cost.flops, block.cost.params)))
        return self._cost(gone)

    def _rounds_left(self, removed: list[Block]) -> int:
        """Estimate how many more blocks will go. The last round takes all the steps that are left."""
        ahead = self._candidates(removed)
        enough = (n for n in range(len(ahead)) if self._problem.budget.allows(self._cost(removed + ahead[:n])))
        return next(enough, len(ahead))


def _nothing_to_remove(block_map: BlockMap) -> str:
    if block_map.held:
        cause = f"it does not run as it should without {listing(block_map.held)}"
    else:
        cause = "no part of it adds a branch to that branch's own input"
    export = f" {block_map.export_error}" if block_map.export_error else ""
    return f"The model has no removable block: {cause}.{export} `prunelab methods` lists methods for other models."
