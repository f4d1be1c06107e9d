"""The energy that a saving in time stands for."""

from typing import Any

JOULES_PER_KWH = 3.6e6


def energy_estimate(before_ms: float, after_ms: float, settings: dict[str, Any]) -> dict[str, Any]:
    """Estimate the energy saved on a million inputs, if the device draws `watts` while it computes and none otherwise.

    >>> energy_estimate(5.6, 2.0, {"batch": 1, "watts": 10, "grid_intensity": 500})["co2_saved_g_per_million"]
    5.0
    """
    joules = settings["watts"] * (before_ms - after_ms) / 1000 / settings["batch"] * 1e6
    return {
        "energy_saved_pct": 100 * (1 - after_ms / before_ms),
        "energy_saved_wh_per_million": round(1000 * joules / JOULES_PER_KWH, 9),
        "co2_saved_g_per_million": round(joules / JOULES_PER_KWH * settings["grid_intensity"], 9),
        "watts": settings["watts"],
        "grid_intensity": settings["grid_intensity"],
        "basis": "An estimate: measured time x assumed power x assumed grid intensity. No power was measured.",
    }
