"""The loop that block-removing methods share: choose, remove, recover, until the budget is met."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pydantic import Field

from prunelab.console import note
from prunelab.errors import OutOfReachError, listing
from prunelab.methods.job import Job
from prunelab.methods.registry import Options
from prunelab.structure.blocks.finding import Block, BlockMap, find_blocks
from prunelab.structure.cost.counting import Cost
from prunelab.structure.modules.protection import protected_modules
from prunelab.training import reestimate_batchnorm

APPLIES_TO = "models with residual blocks"

# From the candidates and the blocks already gone, to the next to go and what to record about the choice.
Choose: TypeAlias = Callable[[list[Block], list[Block]], tuple[Block, dict[str, Any]]]


class RemovalOptions(Options):
    min_blocks: int = Field(1, ge=0, description="Blocks that each stage keeps. At 0 its first may go too.")
    batchnorm_samples: int = Field(
        1024,
        ge=0,
        description="Training samples for new BatchNorm statistics after each removal; 0 keeps the old.",
    )


class Removal:
    """Finds the blocks and checks the budget when it is made, so that a refusal comes before any long work."""

    def __init__(self, job: Job, options: RemovalOptions, batch: int = 2) -> None:
        self._job, self._options = job, options
        self._protected = protected_modules(job.model, job.protect)
        self.block_map = find_blocks(job.model, job.train.example(batch))
        if not self.block_map.blocks:
            raise OutOfReachError(_nothing_to_remove(self.block_map))
        if self.block_map.export_error:
            note(f"{self.block_map.export_error} Blocks were found by trial, and scoring them is slower.")
        kept = f"each stage keeps {options.min_blocks} of its blocks (option min_blocks)"
        unprotected = " that is not protected" if job.protect else ""
        job.budget.require_reachable(self._smallest([]), f"every block{unprotected} is then gone, but {kept}.")

    def run(self, choose: Choose) -> None:
        job, budget = self._job, self._job.budget
        removed: list[Block] = []
        job.details["rounds"] = []
        while not budget.allows(self._cost(removed)):
            candidates = self._candidates(removed)
            viable = [block for block in candidates if budget.allows(self._smallest([*removed, block]))]
            block, record = choose(viable or candidates, removed)
            job.apply(block.removal(job.model))
            removed.append(block)
            cost = self._cost(removed)
            note(f"Removed {block.name}: {100 * cost.flops / budget.start.flops:.2f}% of the FLOPs remain")
            reestimate_batchnorm(job.model, job.calibration(self._options.batchnorm_samples))
            steps = 0
            # A repair refits the model to the original, and would undo any training before it.
            if not job.repair:
                job.trainer.expect(phases := 1 + self._rounds_left(removed))
                job.fine_tune(steps := job.trainer.remaining // phases)
            job.details["rounds"].append(
                {"removed": block.name, "flops": cost.flops, "params": cost.params, "steps": steps} | record
            )
        if job.repair and removed:
            job.trainer.expect(len(removed))
        job.fine_tune()

    def _cost(self, removed: list[Block]) -> Cost:
        cost = self._job.budget.start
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

    def _largest_first(self, removed: list[Block]) -> list[Block]:
        """The order of removal that shrinks the model fastest."""
        order = list(removed)
        while candidates := self._candidates(order):
            order.append(max(candidates, key=lambda block: (block.cost.flops, block.cost.params)))
        return order

    def _smallest(self, removed: list[Block]) -> Cost:
        return self._cost(self._largest_first(removed))

    def _rounds_left(self, removed: list[Block]) -> int:
        """An estimate where blocks differ in cost; the last round takes all the steps that are left."""
        order = [*removed, *self._candidates(removed)]
        counts = range(len(removed), len(order) + 1)
        return next((n for n in counts if self._job.budget.allows(self._cost(order[:n]))), len(order)) - len(removed)


def _nothing_to_remove(block_map: BlockMap) -> str:
    if block_map.held:
        cause = f"it does not run as it should without {listing(block_map.held)}"
    else:
        cause = "no part of it adds a branch to that branch's own input"
    export = f" {block_map.export_error}" if block_map.export_error else ""
    return f"The model has no removable block: {cause}.{export} `prunelab methods` lists methods for other models."
