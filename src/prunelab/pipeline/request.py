"""What `prune` is asked for: a method, its options and a budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, get_args

from prunelab.errors import PrunelabError, unknown, validated
from prunelab.methods import Budget, find_method
from prunelab.methods.budget import Keep, Limit
from prunelab.methods.job import Recovery
from prunelab.methods.registry import Method, Options


@dataclass(frozen=True)
class Request:
    method: Method
    limits: tuple[Limit, ...]
    recovery: Recovery
    options: Options
    max_drop: float | None = None


def check_request(
    method: str | None,
    keep: Keep,
    recovery: str | None,
    options: Mapping[str, Any] | None,
    max_drop: float | None = None,
) -> Request:
    """All that can be refused without reading a model or data."""
    chosen = find_method(method)
    settings = validated(chosen.options, options or {}, f"{chosen.name} option")
    if max_drop is not None and (keep or settings.sets_size):
        raise PrunelabError("--max-drop finds the size by itself. Give it or a size, not both.")
    if max_drop is not None and not 0 < max_drop < 100:
        raise PrunelabError(f"--max-drop is in points of accuracy, above 0 and below 100, not {max_drop:g}.")
    limits = () if max_drop or (settings.sets_size and not keep) else Budget.parse(keep)
    recovery = recovery or chosen.recovery
    chosen.check(limits)
    if recovery not in get_args(Recovery):
        raise unknown("recovery", recovery, get_args(Recovery))
    return Request(chosen, limits, cast(Recovery, recovery), settings, max_drop)
