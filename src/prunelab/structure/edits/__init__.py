"""The edits that change a model's shape, and the layers that they may insert."""

from prunelab.structure.edits.kinds import *  # noqa: F403 - released programs import the edits from here.
