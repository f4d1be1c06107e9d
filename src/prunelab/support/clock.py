"""When a run began, and spans of time as `--time` takes them."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from prunelab.support.errors import PrunelabError

UNITS = {"h": 3600, "m": 60, "s": 1}

_started: ContextVar[float | None] = ContextVar("started", default=None)


@contextmanager
def starting_now() -> Iterator[None]:
    """Count runs within this from here. A command imports PyTorch and reads its data before it calls its function."""
    token = _started.set(time.monotonic())
    try:
        yield
    finally:
        _started.reset(token)


def run_start() -> float:
    return _started.get() or time.monotonic()


def seconds_in(span: str | float | timedelta) -> float:
    """Read a span of time. A text must name its units.

    >>> seconds_in("1h30m"), seconds_in("1.5m"), seconds_in(45)
    (5400.0, 90.0, 45.0)
    """
    seconds = math.nan
    if isinstance(span, timedelta):
        seconds = span.total_seconds()
    elif isinstance(span, str):
        pattern = "".join(rf"(?:(\d*\.?\d+){unit})?" for unit in UNITS)
        found = re.fullmatch(pattern, span.lower().replace(" ", ""))
        if found:
            seconds = sum(float(number) * size for number, size in zip(found.groups("0"), UNITS.values(), strict=True))
    elif isinstance(span, int | float) and not isinstance(span, bool):
        seconds = float(span)
    if not 0 < seconds < math.inf:
        raise PrunelabError(f"`--time` takes a span above zero, as in 90s, 10m or 1h30m, not {span!r}.")
    return seconds


def as_span(seconds: float) -> str:
    """Write a span of time, rounded up.

    >>> as_span(4.2), as_span(61), as_span(200)
    ('5s', '61s', '4m')
    """
    return f"{math.ceil(seconds)}s" if seconds <= 180 else f"{math.ceil(seconds / 60)}m"
