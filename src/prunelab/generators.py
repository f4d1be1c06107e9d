"""The state of every random generator that a run may draw from, as tensors and plain data."""

import random
from typing import Any

import numpy as np
import torch


def generator_states() -> dict[str, Any]:
    """A Dataset's own transforms may draw from Python's and NumPy's."""
    kind, key, *rest = np.random.get_state()
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (kind, list(map(int, key)), *rest)}
    if torch.cuda.is_initialized():
        states |= {"cuda": torch.cuda.get_rng_state_all(), "current_gpu": torch.cuda.get_rng_state()}
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    """The GPU in use gets the state of the one that was in use, which in another process has another number."""
    torch.set_rng_state(states["torch"].cpu())
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if "current_gpu" in states:
        torch.cuda.set_rng_state_all(each.cpu() for each in states["cuda"][: torch.cuda.device_count()])
        torch.cuda.set_rng_state(states["current_gpu"].cpu())
