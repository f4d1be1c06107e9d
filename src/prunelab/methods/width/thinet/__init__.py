"""ThiNet, with its sweep over calibration data."""
