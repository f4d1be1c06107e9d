"""The state of every random generator that a run may draw from, as tensors and plain data."""

import random
from typing import Any

import numpy as np
import torch


def generator_states() -> dict[str, Any]:
    """Return the state of PyTorch's generators, and of Python's and NumPy's, which a Dataset's transforms may use."""
    kind, key, *rest = np.random.get_state()
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (kind, list(map(int, key)), *rest)}
    if torch.cuda.is_initialized():
        states |= {"cuda": torch.cuda.get_rng_state_all(), "current_gpu": torch.cuda.get_rng_state()}
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    """Restore the states. The current GPU gets that of the saved current GPU, whose index may have been another."""
    torch.set_rng_state(states["torch"].cpu())
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if "current_gpu" in states:
        torch.cuda.set_rng_state_all(each.cpu() for each in states["cuda"][: torch.cuda.device_count()])
        torch.cuda.set_rng_state(states["current_gpu"].cpu())
