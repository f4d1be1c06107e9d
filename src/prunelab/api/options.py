"""What the user asked for: the keywords, parsed and checked before any model or data is read."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, get_args

from prunelab.api.keywords import (
    EvaluateKeywords,
    FrontierKeywords,
    PruneKeywords,
    TrainKeywords,
    documented,
    parameters,
)
from prunelab.api.seeding import require_at_least
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import DataLike
from prunelab.intrusion.calibration import Rates
from prunelab.methods import Budget, Limit, Method, MethodOptions, find_method
from prunelab.methods.problem import Recovery
from prunelab.support.clock import seconds_in
from prunelab.support.errors import PrunelabError, unknown, validated
from prunelab.targets.registry import TARGETS, find_target
from prunelab.targets.target import Target
from prunelab.targets.timing import LatencyOptions
from prunelab.training import TrainingOptions, allowance

Keywords = ParamSpec("Keywords")
Models = TypeVar("Models", contravariant=True)
Returned = TypeVar("Returned", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Options(PruneKeywords, FrontierKeywords, TrainKeywords, EvaluateKeywords):
    """The keywords of one call, with the defaults of all others. Its properties parse them."""

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise PrunelabError("Give `--steps` or `--epochs`, not both.")
        if self.time is not None and self.counts_steps:
            raise PrunelabError("`--time` decides the number of steps. Leave out `--steps` and `--epochs`, or it.")
        require_at_least(0, steps=self.steps, epochs=self.epochs)
        require_at_least(1, limit=self.limit, train_limit=self.train_limit, round_to=self.round_to, points=self.points)
        if self.checkpoint_every is not None and not self.checkpoint_every >= 0:
            raise PrunelabError(f"`--checkpoint-every` takes seconds, from 0, not {self.checkpoint_every}.")
        # Parsing these refuses their mistakes.
        _ = self.training_options, self.timing, self.rates, self.seconds

    @property
    def counts_steps(self) -> bool:
        return self.steps is not None or self.epochs is not None

    @cached_property
    def seconds(self) -> float | None:
        """The wall time that the whole run is given."""
        return None if self.time is None else seconds_in(self.time)

    @property
    def default_seconds(self) -> float:
        """The nominal seconds of training that the method takes, where the user said nothing about it."""
        is_default = not self.counts_steps and self.time is None and self.chosen_method.paces_itself
        return allowance.DEFAULT_SECONDS if is_default else 0.0

    @property
    def trains(self) -> bool:
        return bool(self.steps or self.epochs or self.seconds or self.default_seconds)

    @cached_property
    def training_options(self) -> TrainingOptions:
        return validated(TrainingOptions, self.training or {}, "training setting")

    @property
    def training_chosen(self) -> frozenset[str]:
        """The names of the training settings that the user set."""
        return frozenset(self.training_options.model_dump(exclude_none=True))

    @cached_property
    def timing(self) -> LatencyOptions:
        return validated(LatencyOptions, self.latency_options or {}, "latency setting")

    @cached_property
    def rates(self) -> Rates:
        return replace(Rates.of(self.benign, self.false_alarms, self.unfamiliar), flash=self.flash_bytes)

    @property
    def flash_bytes(self) -> float:
        """The budget of flash if it is given in bytes, and otherwise infinity."""
        return min((each.count for each in self.limits if each.kind == "flash" and not each.shares), default=math.inf)

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.protect,) if isinstance(self.protect, str) else tuple(self.protect)

    def provenance(self) -> dict[str, Any]:
        """Return the settings that decide any pruned model, as an artifact records them."""
        return {
            "command": "prune",
            "method": self.chosen_method.name,
            "options": self.method_options.model_dump(mode="json"),
            "keep": [limit.text for limit in self.limits],
            "max_drop": self.max_drop,
            "protect": self.patterns,
            "recovery": self.chosen_recovery,
            "seed": self.seed,
        }

    @cached_property
    def chosen_method(self) -> Method:
        return find_method(self.method)

    @cached_property
    def method_options(self) -> MethodOptions:
        return self.chosen_method.parsed(self.options or {})

    @property
    def chosen_recovery(self) -> Recovery:
        recovery = self.recovery or self.chosen_method.recovery
        if recovery not in get_args(Recovery):
            raise unknown("recovery", recovery, get_args(Recovery))
        return recovery

    @property
    def adds_repair(self) -> bool:
        return self.repair and self.chosen_method.takes_repair

    @cached_property
    def limits(self) -> tuple[Limit, ...]:
        return Budget.parse(self.keep) if self.keep else ()

    @cached_property
    def chosen_target(self) -> type[Target]:
        """The target that is named, or else the first that measures the most kinds of this budget."""
        kinds = {limit.kind for limit in self.limits}
        if self.target is not None:
            return find_target(self.target)
        if "ram" in kinds:
            # An arena is that of one runtime's own file, so no other can be the target.
            return next(each for each in TARGETS.values() if "ram" in each.resources)
        return max(TARGETS.values(), key=lambda each: len(kinds & each.resources.keys()))

    @property
    def chosen_precision(self) -> NumberFormat:
        asked = NumberFormat.named(self.precision or "float32")
        return self.chosen_target.precisions[0] if self.chosen_target.fully_integer else asked

    @property
    def searches_by_time(self) -> bool:
        """Whether `max_drop` asks for the fastest model, and not the smallest."""
        return self.max_drop is not None and self.target is not None and "latency" in self.chosen_target.resources

    @property
    def sets_no_size(self) -> bool:
        """Whether nothing says how large the result is to be, so that `prune` finds the fastest within one point."""
        only_quantises = self.chosen_precision.is_quantised and self.chosen_method.quantises_alone
        is_asked = self.method_options.sets_size or self.method_options.trims_vocabulary or only_quantises
        return not (self.keep or self.max_drop is not None or is_asked)

    def check_budget(self) -> None:
        """Refuse a budget that the method or the target does not take."""
        method, has_size = self.chosen_method, self.method_options.sets_size
        if self.max_drop is not None and (self.keep or has_size):
            raise PrunelabError("`--max-drop` finds the size by itself. Give it or a size, not both.")
        if self.max_drop is not None and not 0 < self.max_drop < 100:
            raise PrunelabError(f"`--max-drop` is in points of accuracy, above 0 and below 100, not {self.max_drop:g}.")
        method.check(self.limits)
        target, kinds = self.chosen_target, {limit.kind for limit in self.limits}
        if self.target is None and "ram" not in kinds:
            return
        for kind in sorted(kinds - target.resources.keys()):
            others = [other.name for other in TARGETS.values() if kind in other.resources]
            if others:
                raise PrunelabError(
                    f"The target {target.name} does not measure {kind}. Use `--target {others[0]}`, or leave it out."
                )

    def check_pruning(self) -> None:
        """Refuse all that can be about a call of `prune`."""
        self.check_budget()
        method = self.chosen_method
        method.check_recovery(self.chosen_recovery, self.patterns)
        if self.repair:
            method.check_repair()
        if self.time is not None and not method.paces_itself:
            raise PrunelabError(f"Only auto takes `--time`. Say how long {method.name} trains with `--steps`.")
        if self.stock and not method.keeps_stock:
            raise PrunelabError(
                f"Only auto takes `--stock`. Leave it out: {method.name}'s result may load all the same."
            )
        if method.must_train and not self.trains:
            raise PrunelabError(f"{method.name} has to train. Say for how long with `--steps` or `--epochs`.")
        if (self.round_to or 1) > 1 and "width" not in method.budgets:
            raise PrunelabError(f"`--round-to` rounds widths, which {method.name} does not change. Leave it out.")


class PublicFunction(Protocol[Models, Keywords, Returned]):
    def __call__(self, model: Models, data: DataLike, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Returned: ...


def takes(
    keywords: Callable[Keywords, object],
) -> Callable[[Callable[[Models, DataLike, Options], Returned]], PublicFunction[Models, Keywords, Returned]]:
    """Put one class of `keywords.py` in the place of a function's last parameter, in its signature and docstring."""

    def publish(function: Callable[..., Any]) -> Any:
        own = inspect.signature(function)
        first, second, _ = own.parameters.values()
        signature = own.replace(parameters=[first, second, *parameters(keywords)])

        @wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            return function(given.pop(first.name), given.pop(second.name), Options(**given))

        public.__doc__ = documented(function.__doc__ or "", keywords)
        public.__signature__ = signature  # type: ignore[attr-defined]
        return public

    return publish
