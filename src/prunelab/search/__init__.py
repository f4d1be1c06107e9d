"""The one search for a size: under a measured ceiling, or within a loss of accuracy."""

from prunelab.search.bracket import Bracket, Outcome, search
from prunelab.search.proposals import geometric, halving, interpolating

__all__ = ["Bracket", "Outcome", "geometric", "halving", "interpolating", "search"]
