"""The methods by name, with what each declares about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from prunelab.errors import PrunelabError, unknown
from prunelab.methods.budget import Limit
from prunelab.methods.candidate import Candidate
from prunelab.methods.problem import Problem, Recovery


class Options(BaseModel):
    """A method's options. Each field's description is shown by `prunelab methods NAME`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @property
    def sets_size(self) -> bool:
        """Whether these options say by themselves how large the result is, so that no budget is needed."""
        return False


@dataclass(frozen=True)
class Method:
    """A pruning method, with what it declares about itself. See `register`."""

    name: str
    summary: str
    applies_to: str
    budgets: tuple[str, ...]
    options: type[Options]
    must_train: bool
    from_scratch: bool
    run: Callable[[Problem, Any], Candidate]
    recovery: Recovery = "labels"
    any_task: bool = False

    @property
    def takes_repair(self) -> bool:
        """Whether the closed-form repair can be added to it. `auto` has its own, and `fresh` keeps no weights."""
        return "weights" not in self.budgets and self.name not in ("auto", "fresh")

    def check(self, limits: Sequence[Limit]) -> None:
        for limit in limits:
            if limit.kind not in self.budgets:
                others = [method.name for method in METHODS.values() if limit.kind in method.budgets]
                remedy = f" Methods that do: {', '.join(others)}." if others else ""
                raise PrunelabError(
                    f"{self.name} takes budgets in {' or '.join(self.budgets)}, not in {limit.kind}.{remedy}"
                )

    def check_recovery(self, recovery: str | None, protect: Sequence[str]) -> None:
        if self.name == "fresh" and (protect or recovery not in (None, "labels")):
            raise PrunelabError("fresh keeps no layer, and learns from labels. Leave out `--protect` and `--recovery`.")

    def to_dict(self) -> dict[str, Any]:
        defaults = self.options().model_dump(mode="json")
        return {
            "name": self.name,
            "summary": self.summary,
            "applies_to": self.applies_to,
            "budgets": list(self.budgets),
            "must_train": self.must_train,
            "recovery": self.recovery,
            "any_task": self.any_task,
            "options": {
                name: {"default": defaults[name], "description": field.description}
                for name, field in self.options.model_fields.items()
            },
        }


METHODS: dict[str, Method] = {}

Run = TypeVar("Run", bound=Callable[[Problem, Any], Candidate])


def register(
    name: str,
    *,
    applies_to: str,
    budgets: tuple[str, ...],
    options: type[Options],
    must_train: bool = False,
    from_scratch: bool = False,
    recovery: Recovery = "labels",
    any_task: bool = False,
) -> Callable[[Run], Run]:
    """Register a function as a method. Its docstring becomes the method's summary.

    `budgets` are the kinds that it can meet, and `recovery` is its default.
    A method for `any_task` reads labels only to recover by them. The others need labels, and a plain classifier.
    """

    def add(run: Run) -> Run:
        summary = (run.__doc__ or "").strip()
        METHODS[name] = Method(
            name, summary, applies_to, budgets, options, must_train, from_scratch, run, recovery, any_task
        )
        return run

    return add


def find_method(name: str | None) -> Method:
    name = "auto" if name is None else name
    key = name.strip().lower().replace("_", "-")
    if key not in METHODS:
        raise unknown("method", name, sorted(METHODS))
    return METHODS[key]
