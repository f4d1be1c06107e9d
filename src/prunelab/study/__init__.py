"""Methods side by side, at equal size and equal training."""

from prunelab.study.results import Results
from prunelab.study.running import run_study

__all__ = ["Results", "run_study"]
