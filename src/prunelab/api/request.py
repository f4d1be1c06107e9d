"""What `prune` is asked for: a method, its options and a budget."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, cast, get_args

from prunelab.artifact.quantization import Precision
from prunelab.methods import Method, Options, find_method
from prunelab.methods.budget import Budget, Keep, Limit
from prunelab.methods.problem import Recovery
from prunelab.support.errors import PrunelabError, unknown, validated
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.registry import TARGETS, find_target
from prunelab.targets.target import Target


@dataclass(frozen=True)
class Request:
    """A method with its options, and the budget that it is to meet on a target."""

    method: Method
    limits: tuple[Limit, ...]
    recovery: Recovery
    options: Options
    max_drop: float | None
    target: type[Target]
    precision: Precision
    repair: bool
    # Whether the user chose the target.
    names_target: bool

    @property
    def searches_by_time(self) -> bool:
        """Whether `max_drop` asks for the fastest model, and not the smallest."""
        return self.max_drop is not None and self.names_target and "latency" in self.target.resources


def check_request(
    method: str | None,
    keep: Keep,
    recovery: str | None,
    options: Mapping[str, Any] | None,
    max_drop: float | None = None,
    target: str | PathLike[str] | None = None,
    precision: str = "float32",
    repair: bool = False,
) -> Request:
    """Parse what a method is asked for, and refuse all that can be without reading a model or data."""
    chosen = find_method(method)
    settings = validated(chosen.options, options or {}, f"{chosen.name} option")
    if max_drop is not None and (keep or settings.sets_size):
        raise PrunelabError("`--max-drop` finds the size by itself. Give it or a size, not both.")
    if max_drop is not None and not 0 < max_drop < 100:
        raise PrunelabError(f"`--max-drop` is in points of accuracy, above 0 and below 100, not {max_drop:g}.")
    named = None if target is None else find_target(target)
    wanted = check_precision(precision)
    is_int8 = wanted == "int8" or (named and named.fully_integer)
    needs_no_budget = settings.sets_size or (is_int8 and chosen.quantises_alone)
    limits = () if max_drop or (needs_no_budget and not keep) else Budget.parse(keep)
    recovery = recovery or chosen.recovery
    chosen.check(limits)
    if recovery not in get_args(Recovery):
        raise unknown("recovery", recovery, get_args(Recovery))
    if repair:
        chosen.check_repair()
    kind = _target(named, limits)
    wanted = "int8" if kind.fully_integer else wanted
    repair = repair and chosen.takes_repair
    return Request(chosen, limits, cast(Recovery, recovery), settings, max_drop, kind, wanted, repair, bool(named))


def check_precision(name: str) -> Precision:
    if (precision := str(name).strip().lower()) not in get_args(Precision):
        raise unknown("precision", precision, get_args(Precision))
    return cast(Precision, precision)


def frontier_request(
    models: int, options: Mapping[str, Any] | None, target: str | PathLike[str] | None, precision: str | None
) -> Request:
    if not models:
        raise PrunelabError("Give at least one model.")
    options = {"resize": True, "low_rank": True, "merge_tokens": True, **(options or {})}
    precision = precision or (find_target(target) if target else OnnxRuntime).precisions[0]
    request = check_request("auto", "flops=100%", None, options, None, target, precision)
    return replace(request, limits=())


def _target(target: type[Target] | None, limits: tuple[Limit, ...]) -> type[Target]:
    """Return the target that is named, or else the first that measures the most kinds of this budget."""
    kinds = {limit.kind for limit in limits}
    if target is None and "ram" not in kinds:
        return max(TARGETS.values(), key=lambda each: len(kinds & each.resources.keys()))
    # An arena is that of one runtime's own file, so no other can be the target.
    target = target or next(each for each in TARGETS.values() if "ram" in each.resources)
    for kind in sorted(kinds - target.resources.keys()):
        if others := [other.name for other in TARGETS.values() if kind in other.resources]:
            raise PrunelabError(
                f"The target {target.name} does not measure {kind}. Use `--target {others[0]}`, or leave it out."
            )
    return target
