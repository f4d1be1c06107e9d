"""Leaving whole the part of a model that bears no cut, such as DETR's transformer, where the budget has room for it."""

from dataclasses import replace

from prunelab.libraries.registry import library_of
from prunelab.methods import Problem
from prunelab.methods.meters import Meters
from prunelab.structure.cost import count_params, flops_by_module
from prunelab.structure.modules.tensors import protected_modules

# The part stays whole if it takes at most this share of what each limit allows.
MOST_SHARE = 0.5


def sparing(problem: Problem, meters: Meters) -> Problem:
    """Return the problem with that part protected. It then has no origins, so the repair leaves it too."""
    model, budget = problem.original, problem.budget
    names = library_of(model).fragile_parts(model)
    # With these, the rest may not be free to take the whole cut.
    if not names or problem.protect or problem.stock or budget.width or "ram" in meters.resources:
        return problem
    by_module = flops_by_module(model, problem.example)
    flops = sum(by_module[name] for name in names) / budget.start.flops
    params = sum(count_params(model.get_submodule(name)) for name in names) / budget.start.params
    taken = {"flops": flops, "latency": flops, "params": params, "flash": params}
    allowed = {kind: most / getattr(budget.start, kind) for kind, most in budget.ceilings.items()}
    allowed |= {kind: meters.ceilings[kind] / each.start for kind, each in meters.resources.items()}
    if any(taken[kind] > MOST_SHARE * share for kind, share in allowed.items()):
        return problem
    spared = protected_modules(model, names)
    origins = {owner: origin for owner, origin in problem.given.origins.items() if owner[0] not in spared}
    return replace(problem, protect=tuple(names), given=replace(problem.given, origins=origins))
