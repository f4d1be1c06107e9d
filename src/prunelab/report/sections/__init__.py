"""The parts of a report. Each gives nothing where the study has nothing for it."""
