"""`--time`: refusing a span that is too short, and holding back what the final measurements will take."""

import time
from itertools import islice

import torch

from prunelab.api.outcome import ResultBuilder
from prunelab.methods import Problem
from prunelab.structure.modules.running import channels_last, outputs_of
from prunelab.support import distributed
from prunelab.support.clock import as_span
from prunelab.support.errors import PrunelabError
from prunelab.training.allowance import Clock

# Pricing, planning and repairing take about as long as so many passes over the calibration inputs, and quantising
# as so many more. Capturing and checking graphs takes the seconds besides.
CUTTING_PASSES, QUANTISING_PASSES, GRAPH_SECONDS = 30, 10, 1.0
TIMED_BATCHES = 3
# For comparing a result's outputs with the original's, and writing it.
SAVING_SECONDS = 1.0
# A span that is proposed leaves some time for steps too.
ROOM = 1.5


def keep_to_time(builder: ResultBuilder, results: int, export_seconds: float) -> None:
    """End the trainer's clock early enough to measure so many `results`. The original's export took those seconds."""
    problem = builder.problem
    clock, journal = problem.trainer.allowance, problem.trainer.journal
    if not isinstance(clock, Clock):
        return
    with torch.random.fork_rng([]):
        samples, per_sample = _pace_of_inference(problem, getattr(builder.options.method_options, "samples", None))
    finishing = export_seconds + SAVING_SECONDS + (2 * builder.timer.timing.seconds if builder.timer else 0)
    passes = CUTTING_PASSES + QUANTISING_PASSES * problem.precision.is_quantised
    measuring = (results + 1) * len(builder.splits.test) * per_sample
    work = passes * samples * per_sample + GRAPH_SECONDS + measuring + results * finishing
    needed = distributed.from_rank_zero(clock.now(journal) - clock.start + work)
    if needed > clock.end - clock.start:
        raise PrunelabError(
            f"`--time` is too short: cutting and measuring this model take about {as_span(needed)} here, before any "
            f"training. Try `--time {as_span(ROOM * needed)}`, or test on fewer samples with `--limit`."
        )
    # Measuring the original now shows what the benchmarks and the user's metric take too. A result is no slower.
    started = time.monotonic()
    with torch.random.fork_rng([]):
        builder.comparer.given()
    clock.hold_back(results * (time.monotonic() - started + finishing))


def _pace_of_inference(problem: Problem, samples: int | None) -> tuple[int, float]:
    """Return the number of calibration inputs, and the least seconds that the original takes for one."""
    calibration, seconds = problem.calibration(samples), []
    with channels_last(problem.original, problem.example):
        for inputs in islice(calibration, TIMED_BATCHES):
            started = time.monotonic()
            # Copying the outputs waits for a GPU.
            for output in outputs_of(problem.original, inputs).values():
                output.cpu()
            seconds.append(time.monotonic() - started)
    return len(calibration.feed), min(seconds) / calibration.size
