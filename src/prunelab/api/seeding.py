"""The seed, threads and device of one run, with the caller's own settings put back afterwards."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from prunelab.structure.graph.capturing import reusing_graphs
from prunelab.support import distributed
from prunelab.support.console import quietly
from prunelab.support.errors import PrunelabError, explained


def require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise PrunelabError(f"`--{name.replace('_', '-')}` must be a whole number from {least}, not {value!r}.")


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        best = torch.accelerator.current_accelerator(check_available=True)
        return distributed.own_device(best or torch.device("cpu"))
    with explained(f"The device {name!r} is not available", "Leave out `--device`, or use `--device cpu`."):
        device = distributed.own_device(torch.device(name))
        return torch.zeros(1, device=device).cpu().to(device).device


@contextmanager
def seeded(
    seed: int, threads: int | None = None, device: str | torch.device | None = "cpu", quiet: bool = False
) -> Iterator[torch.device]:
    if not 0 <= seed < 2**32:
        raise PrunelabError(f"`--seed` must be from 0 to {2**32 - 1}, not {seed}.")
    require_at_least(1, threads=threads)
    chosen = choose_device(device)
    with ExitStack() as stack:
        stack.enter_context(quietly(quiet))
        stack.enter_context(reusing_graphs())
        if torch.is_inference_mode_enabled():
            # Tensors made in it can be neither trained nor changed in place afterwards.
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng([chosen] if chosen.type == "cuda" else []))
        # A Dataset's own transforms may draw from these two.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        if threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield chosen
