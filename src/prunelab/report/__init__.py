"""Results as one HTML page, with its tables and figures as files."""

from prunelab.report.writing import write_report

__all__ = ["write_report"]
