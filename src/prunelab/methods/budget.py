"""Budgets: what may remain of a model, as in flops=50%."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

from prunelab.structure.cost import Cost
from prunelab.support.errors import OutOfReachError, PrunelabError, unknown

KINDS = ("flops", "params", "width", "weights", "latency", "flash", "ram")
NOUNS = {"flops": "FLOPs", "params": "parameters"}
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 1, "kb": 2**10, "mb": 2**20}
VALUE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\d{1,2})?)\s*(%|[kmg]|[km]?b|)")
MILLISECONDS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "µs": 1e-3, "μs": 1e-3}
TIME = re.compile(rf"((?:\d+\.?\d*|\.\d+)(?:e-?\d{{1,2}})?)\s*({'|'.join(MILLISECONDS)})")

Keep: TypeAlias = str | Sequence[str] | Mapping[str, str | int]


@dataclass(frozen=True)
class Limit:
    """One ceiling: `shares` of the model's size as exact fractions, or a `count`, which for latency is in ms."""

    kind: str
    text: str
    shares: tuple[Fraction, ...] = ()
    count: float = 0

    @classmethod
    def parse(cls, text: str) -> "Limit":
        kind, equals, value = (part.strip() for part in text.lower().partition("="))
        if not equals:
            raise PrunelabError(f"`--keep {text}` does not say what to keep. Write {_respelt('flops', kind)}.")
        if kind not in KINDS:
            raise unknown("kind of budget", kind, KINDS)
        if kind == "latency" and (time := TIME.fullmatch(value)):
            milliseconds = float(time[1]) * MILLISECONDS[time[2]]
            if not milliseconds:
                raise PrunelabError(f"`--keep {text}` says how long the model may take, so it must be above 0.")
            return cls(kind, f"{kind}={value}", count=milliseconds)
        plain = value.replace("_", "") if kind == "width" else re.sub(r"_|,(?=\d{3}(\D|$))", "", value)
        matches = [VALUE.fullmatch(part.strip()) for part in plain.split(",")]
        parts = [(Fraction(match[1]), match[2]) for match in matches if match]
        if len(parts) == len(matches) <= (2 if kind == "width" else 1):
            if all(unit == "%" for _, unit in parts):
                if not all(0 < number <= 100 for number, _ in parts):
                    raise PrunelabError(f"`--keep {text}` says what remains, so it must be above 0% and at most 100%.")
                return cls(kind, f"{kind}={value}", shares=tuple(number / 100 for number, _ in parts))
            count = parts[0][0] * MULTIPLES.get(parts[0][1], 0)
            if kind not in ("width", "latency") and count.denominator == 1 and count > 1:
                return cls(kind, f"{kind}={value}", count=int(count))
        other = ", or a time as in latency=5ms" * (kind == "latency")
        raise PrunelabError(f"Cannot read `--keep {text}`. Write {_respelt(kind, value)}{other}.")

    def ceiling(self, size: int) -> int:
        return math.floor(self.shares[0] * size) if self.shares else int(self.count)


def _respelt(kind: str, value: str) -> str:
    """Return the flag that an unreadable value probably meant."""
    match = VALUE.fullmatch(value)
    number = float(match[1]) if match else 0.5
    percent = 100 * number if number <= 1 and not value.endswith("%") else number
    return f"`--keep {kind}={percent if 0 < percent <= 100 else 50:g}%`"


@dataclass(frozen=True)
class Budget:
    """Limits that all hold. Shares are of `start`, the model that was given, or of its `weights`, zeros included."""

    limits: tuple[Limit, ...]
    start: Cost
    weights: int = 0
    # For each kind that has to be measured, once it is: its ceiling, and the size at the start.
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @staticmethod
    def parse(keep: Keep) -> tuple[Limit, ...]:
        if isinstance(keep, Mapping):
            texts = [f"{kind}={value}" for kind, value in keep.items()]
        else:
            texts = [str(text) for text in keep] if isinstance(keep, list | tuple) else [str(keep)]
        if not texts:
            raise PrunelabError("Say what should remain, as in `--keep flops=50%`.")
        limits = tuple(map(Limit.parse, texts))
        if sum(limit.kind == "width" for limit in limits) > 1:
            raise PrunelabError("Give width once. width=49%,45% sets the first layer and the rest.")
        return limits

    def of_kind(self, kind: str) -> list[Limit]:
        return [limit for limit in self.limits if limit.kind == kind]

    @property
    def ceilings(self) -> dict[str, int]:
        """The most FLOPs and parameters allowed, for those of the two that are limited."""
        starts = {kind: getattr(self.start, kind) for kind in NOUNS if self.of_kind(kind)}
        return {kind: min(limit.ceiling(start) for limit in self.of_kind(kind)) for kind, start in starts.items()}

    @property
    def width(self) -> tuple[Fraction, ...]:
        return next((limit.shares for limit in self.of_kind("width")), ())

    @property
    def tightest_on_weights(self) -> Limit:
        return min(self.of_kind("weights"), key=lambda limit: limit.ceiling(self.weights))

    def allows(self, cost: Cost) -> bool:
        return all(getattr(cost, kind) <= ceiling for kind, ceiling in self.ceilings.items())

    def require_reachable(self, smallest: Cost, reason: str) -> None:
        for kind, ceiling in self.ceilings.items():
            least = getattr(smallest, kind)
            if least > ceiling:
                # Rounded up, so that asking for the figure shown succeeds.
                percent = math.ceil(Fraction(10_000 * least, getattr(self.start, kind))) / 100
                raise self.refusal(kind, f"{least:,} {NOUNS[kind]} ({kind}={percent:g}%): {reason}")

    def refusal(self, kind: str, smallest: str) -> OutOfReachError:
        asked = " ".join(limit.text for limit in self.of_kind(kind))
        return OutOfReachError(f"The budget {asked} is out of reach. The smallest size is {smallest}")

    def report(
        self, cost: Cost, nonzero_weights: int, measured: Mapping[str, tuple[float, float, float]] | None = None
    ) -> dict[str, Any]:
        """Set what was achieved beside what was requested. `measured` has further kinds' (size, ceiling, start)."""
        ceilings = dict[str, float](self.ceilings)
        achieved = asdict(cost)
        start = asdict(self.start)
        for kind, sizes in (measured or {}).items():
            achieved[kind], ceilings[kind], start[kind] = sizes
        if self.of_kind("weights"):
            ceilings["weights"] = self.tightest_on_weights.ceiling(self.weights)
            achieved["weights"], start["weights"] = nonzero_weights, self.weights
        return {
            "requested": [limit.text for limit in self.limits],
            "ceilings": ceilings,
            "achieved": achieved,
            "met": all(achieved[kind] <= ceiling for kind, ceiling in ceilings.items()),
            "achieved_pct": {kind: 100 * size / (start[kind] or 1) for kind, size in achieved.items()},
        }
