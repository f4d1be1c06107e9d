"""Parsing `--robustness NAME[=PATH]`, and the settings that the benchmarks share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, Field, field_validator

from prunelab.support.errors import PrunelabError, unknown

WITH_PATH = ("shift", "cifar-c", "imagenet-c")
ATTACKS = ("fgsm", "pgd")
KINDS = (*WITH_PATH, "corruptions", *ATTACKS)
USUAL_SEVERITY = {"cifar-c": 4, "imagenet-c": 5, "corruptions": 3}

Robustness: TypeAlias = str | Sequence[str] | Mapping[str, Any]


class RobustnessOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    epsilon: float = Field(8 / 255, ge=0)
    pgd_steps: int = Field(10, ge=1)
    severity: int | None = Field(None, ge=1, le=5)
    corruption_limit: int | None = Field(None, ge=1)

    @field_validator("epsilon", mode="before")
    @classmethod
    def _share_of_the_range(cls, value: Any) -> float:
        try:
            share = float(Fraction(str(value).replace(" ", "")))
        except (ValueError, ZeroDivisionError):
            raise ValueError("write a number or a fraction, as in 8/255") from None
        if share > 1:
            raise ValueError(f"it is a share of the range of a pixel, so at most 1. Write {share:g}/255")
        return share

    def severity_of(self, kind: str) -> int:
        return self.severity or USUAL_SEVERITY[kind]


@dataclass(frozen=True)
class Request:
    """One benchmark. Its `name` is its kind, unless two share a kind. `source` is a path, or data from Python."""

    name: str
    kind: str
    source: Any = None


def parse_requests(robustness: Robustness) -> list[Request]:
    """Return the benchmarks that were asked for, in the order given.

    >>> [each.name for each in parse_requests(["FGSM", "shift=a/one.npz", "shift=two.npz"])]
    ['fgsm', 'shift:one.npz', 'shift:two.npz']
    """
    if isinstance(robustness, Mapping):
        pairs = list(robustness.items())
    else:
        texts = dict.fromkeys([robustness] if isinstance(robustness, str) else robustness)
        pairs = [(name, source.strip() or None) for name, _, source in (text.partition("=") for text in texts)]
    requests = [_request(name, source) for name, source in pairs]
    kinds = Counter(each.kind for each in requests)
    named = [
        replace(each, name=f"{each.kind}:{Path(each.source).name}") if each.source and kinds[each.kind] > 1 else each
        for each in requests
    ]
    for name, count in Counter(each.name for each in named).items():
        if count > 1:
            raise PrunelabError(f"Two robustness benchmarks would both be called {name}. Leave out or rename one.")
    return named


def _request(name: str, source: Any) -> Request:
    kind = name.strip().lower().replace("_", "-")
    if kind not in KINDS:
        raise unknown("robustness benchmark", name, KINDS)
    if kind in WITH_PATH and source is None:
        raise PrunelabError(f"The benchmark {kind} is read from files. Write {kind}=PATH.")
    if kind not in WITH_PATH and source is not None:
        setting = "`--epsilon`" if kind in ATTACKS else "`--severity`"
        raise PrunelabError(f"The benchmark {kind} is made from the test data and takes no value. Set {setting}.")
    return Request(kind, kind, source)
