"""The settings of `prune` and `frontier`, as one object that is checked before any model or data is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prunelab.api.baselines import BaselinesLike
from prunelab.api.detecting import Rates
from prunelab.api.request import Request
from prunelab.api.resuming import Checkpoints
from prunelab.api.schedule import Schedule
from prunelab.api.session import require_at_least
from prunelab.api.user_metric import Metric
from prunelab.evaluation.robustness.options import Robustness
from prunelab.support.errors import PrunelabError
from prunelab.targets.timing import LatencyOptions


@dataclass(frozen=True)
class PruneSettings:
    """The arguments of `prune`. Each part checks itself when it is made, and this checks that they go together."""

    request: Request
    schedule: Schedule
    timing: LatencyOptions
    checkpoints: Checkpoints
    seed: int
    protect: tuple[str, ...]
    metric: Metric | None
    val_metric: Metric | None
    limit: int | None
    train_limit: int | None
    round_to: int | None = None
    latency: bool | str = True
    rates: Rates = field(default_factory=Rates)
    robustness: Robustness = ()
    robustness_options: Mapping[str, Any] | None = None
    baselines: BaselinesLike = False

    def __post_init__(self) -> None:
        method = self.request.method
        method.check_recovery(self.request.recovery, self.protect)
        if method.must_train and not self.schedule.trains:
            raise PrunelabError(f"{method.name} has to train. Say for how long with `--steps` or `--epochs`.")
        require_at_least(1, limit=self.limit, train_limit=self.train_limit, round_to=self.round_to)
        if (self.round_to or 1) > 1 and "width" not in method.budgets:
            raise PrunelabError(f"`--round-to` rounds widths, which {method.name} does not change. Leave it out.")


def patterns(protect: str | Sequence[str]) -> tuple[str, ...]:
    return (protect,) if isinstance(protect, str) else tuple(protect)
