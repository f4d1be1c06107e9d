"""The kinds of cut. Their edits are made in this order, and deleting a block renumbers modules, so blocks are last."""

from prunelab.methods.auto.decisions.blocks import RemoveBlocks
from prunelab.methods.auto.decisions.channels import CutChannels
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.methods.auto.decisions.inputs import CutInputs

DECISIONS: tuple[type[Decision], ...] = (CutChannels, CutInputs, RemoveBlocks)

__all__ = ["DECISIONS", "Decision", "Evidence"]
