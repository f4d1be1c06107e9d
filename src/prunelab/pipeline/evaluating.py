"""evaluate()"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from prunelab.console import warn
from prunelab.data import DataLike, TableOptions
from prunelab.errors import PrunelabError, validated
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.robustness.request import Robustness, parse_requests
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.gathering import ModelLike, gather
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.subject import PreprocessingLike, Subject
from prunelab.pipeline.timing import warn_if_busy
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.registry import as_shipped
from prunelab.targets.timing import LatencyOptions, interleaved


def evaluate(
    model: ModelLike,
    data: DataLike,
    *,
    against: ModelLike | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    robustness: Robustness = (),
    robustness_options: Mapping[str, Any] | None = None,
    latency: bool = False,
    latency_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> Measurement | Comparison:
    """Measure a model on the test split; with `against`, beside that original on the same samples.

    `robustness` names benchmarks, as in ["fgsm", "cifar-c=CIFAR-10-C"]. Their options are `epsilon`, `pgd_steps`,
    `severity` and `corruption_limit`. Those of `latency` are `batch`, `threads`, `seconds`, `watts` and
    `grid_intensity`.

    >>> evaluate("resnet20", "digits", limit=100).samples
    100
    """
    require_at_least(1, limit=limit)
    parse_requests(robustness)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    timer = OnnxRuntime(timing)
    with runtime(seed, threads, device, quiet) as chosen:
        models = [model] if against is None else [against, model]
        dataset = gather(models, data, val, test, TableOptions(seed=seed))
        subjects = [Subject.of(each, dataset, preprocessing, chosen, seed, use="measure") for each in models]
        tests = [subject.test_samples() for subject in subjects]
        if not tests[0].rows.equal(tests[-1].rows):
            shared = [part.subset(torch.isin(part.rows, other.rows)) for part, other in (tests, tests[::-1])]
            if not shared[0]:
                raise PrunelabError("The two models have no test samples in common. Name some with --test.")
            if len(shared[0]) < min(map(len, tests)):
                warn(f"The two models split this data differently. The {len(shared[0])} test samples of both are used.")
            tests = shared
        runs = [(subject, part.limited(limit, seed)) for subject, part in zip(subjects, tests, strict=True)]
        benchmarks = [Benchmarks(robustness, robustness_options, *run, limit, seed) for run in runs]
        # A float model needs no export unless it is timed.
        exports = [
            each.deployed(each.model) if latency or each.given.precision == "int8" else None for each in subjects
        ]
        timed: list[dict[str, Any]] = [{}] * len(runs)
        if latency:
            timings = interleaved([timer.timed(each) for each in exports if each], timing.seconds)
            timed = [each.to_fields(timing, timer.runtime) for each in timings]
            warn_if_busy(*timings)
        found = []
        for each, (subject, tested), export, fields in zip(benchmarks, runs, exports, timed, strict=True):
            shipped = as_shipped(subject.model, export) if export else subject.model
            found.append(replace(each.added_to(subject.measure(subject.model, tested, shipped), shipped), **fields))
    return found[0] if against is None else Comparison(*found)
