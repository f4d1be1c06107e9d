"""The baseline of a model that cannot be trained on labels: an embedder, a denoiser, or any model without labels."""

from prunelab.artifact import Artifact
from prunelab.data import Data
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.results import TrainResult, finished
from prunelab.pipeline.runtime import choose_device
from prunelab.pipeline.subject import Subject
from prunelab.study.task import Task


def learns_from_labels(subject: Subject) -> bool:
    """Whether `train` takes this model with this data."""
    return subject.class_count is not None and subject.task.name == "classify" and subject.data.labelled


def as_given(model: Artifact, data: Data, task: Task, device: str | None) -> TrainResult:
    """The model unchanged, with its split and its measurement on the samples that `prune` will test on."""
    subject = Subject.of(model, data, None, choose_device(device), task.seed, task=task.model.named_task)
    splits, manifest = subject.splits(task.seed)
    tested = subject.labelled(splits.test.limited(task.limit, task.seed))
    benchmarks = Benchmarks(task.data.robustness, task.robustness_options, subject, tested, task.limit, task.seed)
    measurement = benchmarks.added_to(subject.measure(subject.model, tested), subject.model)
    summary = measurement.to_dict() | {"steps": 0, "seconds": 0.0, "collapsed": measurement.collapsed}
    artifact = finished(subject, subject.model, manifest, summary, {"command": "study", "seed": task.seed, "steps": 0})
    return TrainResult(artifact, 0, 0.0, measurement.collapsed, measurement)
