"""The kinds of cut, in the order of their edits. Deleting a block renumbers modules, so its edits are the last."""

from prunelab.methods.auto.decisions.blocks import RemoveBlocks
from prunelab.methods.auto.decisions.channels import CutChannels
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.methods.auto.decisions.inputs import CutInputs
from prunelab.methods.auto.decisions.positions import MergeSimilarTokens, ShrinkInput
from prunelab.methods.auto.decisions.splits import SplitLayers

DECISIONS: list[type[Decision]] = [CutChannels, CutInputs, RemoveBlocks, SplitLayers, ShrinkInput, MergeSimilarTokens]

__all__ = ["DECISIONS", "Decision", "Evidence"]
