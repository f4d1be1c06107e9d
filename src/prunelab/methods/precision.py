"""`--precision int8` for a job: quantising its model, whichever method made it."""

from dataclasses import replace

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.data.batch import Inputs, first_tensor
from prunelab.methods.job import Job
from prunelab.methods.layer_precision import assign_precisions
from prunelab.methods.registry import Method, Options
from prunelab.quantization.assignment import Assignment
from prunelab.quantization.quantizer import MOST_COLUMNS, Quantizer
from prunelab.repair.calibration import Calibration, fewest
from prunelab.structure.modules.running import clone, evaluating
from prunelab.training.journal import State

# Calibration takes the inputs that so many FLOPs pay for.
FLOPS, FEWEST_SAMPLES, MOST_SAMPLES = 1e11, 128, 1024
MOST_VALUES = 2**25
# So many are enough to tell which layers are sensitive.
ASSIGNING_SAMPLES = 48
# Compensated rounding takes most of the time in layers with more inputs than this.
QUICK_COLUMNS = 2048


def quantise(job: Job, model: nn.Module, assignment: Assignment | None = None, quick: bool = False) -> Quantization:
    """Equalise and round the weights of `model` in place, and give its scales."""
    samples, columns = (FEWEST_SAMPLES, QUICK_COLUMNS) if quick else (MOST_SAMPLES, MOST_COLUMNS)

    def made() -> State:
        with evaluating(model):
            quantizer = Quantizer(model, _batches(job, samples), job.task, columns, job.target.fully_integer)
            chosen = assignment or assign_precisions(quantizer, job)
            return {"scales": quantizer.finish(chosen, job.target.name).model_dump(), "model": model.state_dict()}

    found = job.trainer.journal.once("Quantising", made)
    model.load_state_dict(found["model"])
    return Quantization.model_validate(found["scales"])


def planned_assignment(job: Job, model: nn.Module) -> Assignment:
    """The layers that `quantise` would choose for a model, which stays as it is."""

    def chosen() -> list[list[str]]:
        with evaluating(copy := clone(model)):
            quantizer = Quantizer(copy, _batches(job, ASSIGNING_SAMPLES), job.task)
            found = assign_precisions(quantizer, job)
        return [
            [n for n, op in quantizer.ops.items() if op.owner in each] for each in (found.floats, found.weights_only)
        ]

    def owners(names: list[str]) -> frozenset[tuple[nn.Module, str]]:
        return frozenset((model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in names))

    return Assignment(*map(owners, job.trainer.journal.once("Choosing precisions", chosen)))


def _batches(job: Job, most: int) -> list[Inputs]:
    """They are all held in memory, so large inputs are fewer too."""
    affordable = min(int(FLOPS / max(job.budget.start.flops, 1)), MOST_VALUES // first_tensor(job.example)[0].numel())
    count = min(most, max(fewest(job.train, FEWEST_SAMPLES), affordable))
    return list(Calibration.of(job.original, job.train, job.budget.start.flops, job.seed, count))


def in_int8(job: Job) -> Job:
    """A finished job, with a quantised copy of its model. A search makes many, so each is made quickly."""
    copy = replace(job.continued(), model=clone(job.model), trainer=job.trainer, precision="int8")
    copy.details, copy.quantization = dict(job.details), quantise(copy, copy.model, quick=True)
    return copy


def run_at_precision(job: Job, method: Method, options: Options) -> None:
    """Run a method, and quantise its result if it should be int8 and is not yet."""
    method.run(job, options)
    # For a method that cuts after all its training.
    job.repair_cut()
    if job.precision == "int8" and job.quantization is None:
        job.quantization = quantise(job, job.model)
