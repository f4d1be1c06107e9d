"""Names that have moved to `prunelab.intrusion.calibration`."""

from prunelab.intrusion.calibration import DetectorPlan, RateLike, Rates, parse_rate, require_site, without_threshold

__all__ = ["DetectorPlan", "RateLike", "Rates", "parse_rate", "require_site", "without_threshold"]
