"""Quantising a candidate to int8, whichever method made it."""

from dataclasses import replace

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.data.batch import Inputs, first_tensor
from prunelab.methods.candidate import Candidate
from prunelab.methods.layer_precision import assign_precisions
from prunelab.methods.problem import Problem
from prunelab.quantization.assignment import Assignment
from prunelab.quantization.quantizer import MOST_COLUMNS, Quantizer
from prunelab.repair.calibration import fewest
from prunelab.structure.modules.running import clone, evaluating
from prunelab.training.journal import State

# Calibration takes the inputs that so many FLOPs pay for.
FLOPS, FEWEST_SAMPLES, MOST_SAMPLES = 1e11, 128, 1024
MOST_VALUES = 2**25
# So many are enough to tell which layers are sensitive.
ASSIGNING_SAMPLES = 48
# Compensated rounding takes most of the time in layers with more inputs than this.
QUICK_COLUMNS = 2048


def quantise(
    problem: Problem, model: nn.Module, assignment: Assignment | None = None, quick: bool = False
) -> Quantization:
    """Equalise and round the weights of `model` in place, and return its scales."""
    samples, columns = (FEWEST_SAMPLES, QUICK_COLUMNS) if quick else (MOST_SAMPLES, MOST_COLUMNS)

    def made() -> State:
        with evaluating(model):
            batches = _batches(problem, samples)
            quantizer = Quantizer(model, batches, problem.task, columns, problem.target.fully_integer)
            chosen = assignment or assign_precisions(quantizer, problem)
            return {"scales": quantizer.finish(chosen, problem.target.name).model_dump(), "model": model.state_dict()}

    found = problem.trainer.journal.once("Quantising", made)
    model.load_state_dict(found["model"])
    return Quantization.model_validate(found["scales"])


def planned_assignment(problem: Problem, model: nn.Module) -> Assignment:
    """Return the layers that `quantise` would choose for a model, without changing it."""

    def chosen() -> list[list[str]]:
        with evaluating(copy := clone(model)):
            quantizer = Quantizer(copy, _batches(problem, ASSIGNING_SAMPLES), problem.task)
            found = assign_precisions(quantizer, problem)
        kinds = found.floats, found.weights_only
        return [[name for name, calls in quantizer.layers.items() if calls[0].owner in kind] for kind in kinds]

    def owners(names: list[str]) -> frozenset[tuple[nn.Module, str]]:
        return frozenset((model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in names))

    return Assignment(*map(owners, problem.trainer.journal.once("Choosing precisions", chosen)))


def _batches(problem: Problem, most: int) -> list[Inputs]:
    """Return the calibration batches. They are all held in memory, so large inputs are fewer too."""
    by_flops = int(FLOPS / max(problem.budget.start.flops, 1))
    by_memory = MOST_VALUES // first_tensor(problem.example)[0].numel()
    count = min(most, max(fewest(problem.train, FEWEST_SAMPLES), min(by_flops, by_memory)))
    return list(problem.calibration(count))


def at_precision(problem: Problem, candidate: Candidate) -> Candidate:
    """Quantise the candidate in place, if it should be int8 and is not yet."""
    if problem.precision == "int8" and candidate.quantization is None:
        candidate.quantization = quantise(problem.at_size_of(candidate), candidate.model, candidate.assignment)
    return candidate


def int8_copy(problem: Problem, candidate: Candidate) -> Candidate:
    """Return a quantised copy of a finished candidate. A search makes many, so each is made quickly."""
    model = clone(candidate.model)
    return replace(candidate, model=model, quantization=quantise(problem.continuing_from(candidate), model, quick=True))
