"""The methods by name, with what each declares about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from prunelab.methods.budget import Limit
from prunelab.methods.problem import Candidate, Problem, Recovery
from prunelab.support.errors import PrunelabError, unknown, validated


class MethodOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A method's options. Each field's description is shown by `prunelab methods NAME`."""

    @property
    def sets_size(self) -> bool:
        """Whether these options say by themselves how large the result is, so that no budget is needed."""
        return False

    @property
    def trims_vocabulary(self) -> bool:
        """Whether the method is to be given the model without the tokens that its data does not need."""
        return False


@dataclass(frozen=True)
class Method:
    """A pruning method, with what it declares about itself. The docstring of `run` is its summary."""

    name: str
    run: Callable[[Problem, Any], Candidate]
    applies_to: str
    # The kinds of budget that it can meet.
    budgets: tuple[str, ...]
    options: type[MethodOptions]
    # Its default.
    recovery: Recovery = "labels"
    must_train: bool = False
    # Whether it starts from random weights, and whether any layer of the original stays.
    from_scratch: bool = False
    keeps_layers: bool = True
    # Whether it reads labels only to recover by them. Other methods need labels, and a plain classifier.
    any_task: bool = False
    # Whether it repairs without `--repair`, picks fast widths without `--round-to`, and quantises without a budget.
    repairs_itself: bool = False
    picks_widths: bool = False
    quantises_alone: bool = False
    # Whether it works out its own steps: from `--time`, and by default. The papers' methods take a count.
    paces_itself: bool = False
    # Whether it can keep to the shapes that a model's own library loads.
    keeps_stock: bool = False
    # It rises when a release changes what the method does, since a study must not average the two.
    edition: int = 1

    @property
    def takes_repair(self) -> bool:
        """Whether the closed-form repair can be added to it."""
        return "weights" not in self.budgets and self.keeps_layers and not self.repairs_itself

    def require_option(self, name: str) -> None:
        if name == "int8" and name not in self.options.model_fields:
            raise PrunelabError(f"{self.name} has no option int8. Use `--precision int8`.")
        if name not in self.options.model_fields:
            raise unknown(f"{self.name} option", name, self.options.model_fields)

    def parsed(self, options: Mapping[str, Any]) -> MethodOptions:
        for name in options:
            self.require_option(name)
        return validated(self.options, options, f"{self.name} option")

    def check(self, limits: Sequence[Limit]) -> None:
        for limit in limits:
            if limit.kind not in self.budgets:
                others = [method.name for method in METHODS.values() if limit.kind in method.budgets]
                remedy = f" Methods that do: {', '.join(others)}." if others else ""
                raise PrunelabError(
                    f"{self.name} takes budgets in {' or '.join(self.budgets)}, not in {limit.kind}.{remedy}"
                )

    def check_recovery(self, recovery: str | None, protect: Sequence[str]) -> None:
        if not self.keeps_layers and (protect or recovery not in (None, "labels")):
            remedy = "Leave out `--protect` and `--recovery`."
            raise PrunelabError(f"{self.name} keeps no layer, and learns from labels. {remedy}")

    def check_repair(self) -> None:
        if "weights" in self.budgets:
            raise PrunelabError(f"The repair is for removed blocks and channels, and {self.name} cuts single weights.")
        if not self.keeps_layers:
            raise PrunelabError(f"The repair refits the weights that stay, and {self.name} keeps none.")

    def to_dict(self) -> dict[str, Any]:
        defaults = self.options().model_dump(mode="json")
        return {
            "name": self.name,
            "summary": (self.run.__doc__ or "").strip(),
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


def register(name: str, **declared: Any) -> Callable[[Run], Run]:
    """Register a function as a method. The keywords are the fields of `Method`."""

    def add(run: Run) -> Run:
        METHODS[name] = Method(name, run, **declared)
        return run

    return add


def find_method(name: str | None) -> Method:
    name = "auto" if name is None else name
    key = name.strip().lower().replace("_", "-")
    if key not in METHODS:
        raise unknown("method", name, sorted(METHODS))
    return METHODS[key]
