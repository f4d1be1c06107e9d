"""Measuring a model."""

from prunelab.evaluation.measurement import Comparison, Measurement, measure

__all__ = ["Comparison", "Measurement", "measure"]
