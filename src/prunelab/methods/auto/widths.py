"""Which widths a cut may leave."""

from dataclasses import dataclass

import numpy as np

# Runtimes pad a convolution's channels to a vector of floats: 16 with AVX-512, and 8 or 4 elsewhere.
FAST_MULTIPLE = 16
# A Linear layer narrower than this takes too little time for padding to matter.
NARROW_LINEAR = 64
# Where each width has to be timed, a place gets the levels nearest to these shares of its units.
TIMED_SHARES = np.array([1, 15 / 16, 7 / 8, 13 / 16, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 32, 0])


@dataclass(frozen=True)
class Widths:
    """The widths allowed: multiples of `exact`, and of `fast` where that makes a layer faster. Few, if `timed`."""

    exact: int = 1
    fast: int = 1
    timed: bool = False

    def among(self, levels: np.ndarray, channels_per_unit: int = 1, convolves: bool = False) -> np.ndarray:
        """Return the allowed ones among `levels`, which are counts of units from the largest."""
        widths = levels * channels_per_unit
        # A convolution narrower than one vector is padded whatever it keeps.
        is_narrow = widths[0] < self.fast if convolves else widths < NARROW_LINEAR
        allowed: np.ndarray = levels[(widths % self.fast == 0) | is_narrow | (levels == levels[0])]
        if self.timed and len(allowed) > len(TIMED_SHARES):
            allowed = allowed[np.unique(np.abs(allowed - allowed[0] * TIMED_SHARES[:, None]).argmin(1))]
        return allowed
