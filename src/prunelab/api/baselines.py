"""Names that have moved to `prunelab.intrusion.baselines`."""

from prunelab.intrusion.baselines import BaselinesLike, flash_of, wanted_baselines, with_baselines

__all__ = ["BaselinesLike", "flash_of", "wanted_baselines", "with_baselines"]
