"""The intrusion detector: captures and packet features, thresholds, unfamiliar traffic, and the trees to beat.

`api` calls `calibration`, `figures`, `baselines` and `c_check`. The packages below get a `Criterion` and added figures
as arguments, and the sources of rows that `packet_sources` registers.
"""
