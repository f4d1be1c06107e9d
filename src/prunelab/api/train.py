"""Training a classifier: `train`."""

import time
import warnings
from dataclasses import asdict, replace
from functools import partial

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from prunelab.api.keywords import TrainKeywords
from prunelab.api.options import Options, takes
from prunelab.api.reading import ModelLike
from prunelab.api.results import TrainResult, finished, has_collapsed
from prunelab.api.robustness import Benchmarks
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.data import DataLike, Feed, Splits
from prunelab.evaluation.history import History
from prunelab.intrusion.baselines import flash_of, wanted_baselines, with_baselines
from prunelab.intrusion.calibration import DetectorPlan, without_threshold
from prunelab.structure.modules.running import find_head, infer
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError
from prunelab.training import Hook, Trainer
from prunelab.training.batchnorm import FrozenStatistics
from prunelab.training.keep_best import Validation
from prunelab.training.settings import suits_mixed_precision

DEFAULT_EPOCHS = 10
# A new head is fitted to the features that the published BatchNorm statistics give. A batch's own statistics change
# those features, and a run of up to so many steps does not make up for that.
MOST_FROZEN_STEPS = 1000
# The samples that a new head is fitted on.
HEAD_SAMPLES = 2048
# scikit-learn's C, for features whose mean squared distance from their centre is 1.
STRENGTH = 30.0


@takes(TrainKeywords)
def train(model: ModelLike, data: DataLike, options: Options) -> TrainResult:
    """Train a copy of a classifier, for 10 epochs by default. A trained one is fine-tuned, and its zeros stay.

    The result has the best weights on validation data, unless `training` has `keep_best=False`.

    Args:
        model: An `nn.Module`, an `Artifact`, or a name or folder as for `load_model`.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        options: KEYWORDS

    Examples:
        >>> train("mlp:64", "digits", epochs=5).measurement.accuracy > 0.8
        True
    """
    if options.steps is None and options.epochs is None:
        options = replace(options, epochs=DEFAULT_EPOCHS)
    seed = options.seed
    with Session.open(options) as session:
        subject = session.subject(model, session.read([model], data, needs_labels=True), new_head=True)
        if subject.class_count is None or subject.task.name != "classify":
            raise PrunelabError(
                f"train needs a classifier whose one output is a score for each class, and this model's task is "
                f"{subject.task.name}. `prune --steps` trains any model, from its original."
            )
        splits, manifest = subject.splits(seed, options.rates.calibrates, options.trains or subject.has_new_head)
        detection = DetectorPlan.of(subject, splits, options.rates)
        detection.require_same_site(subject, splits)
        baselines = wanted_baselines(options.baselines, subject, lambda: splits)
        subject = without_threshold(subject)
        trained, tested = subject.model, splits.test.limited(options.limit, seed)
        benchmarks = Benchmarks(options.robustness, options.robustness_options, subject, tested, options.limit, seed)

        started = time.perf_counter()
        feed = subject.feed(splits.train.limited(options.train_limit, seed)).on_device().cached()
        val = subject.feed(splits.val).cached()
        history = History(trained, feed, val) if options.history else None
        trainer = _fit(session, subject, feed, val, history)
        seconds = time.perf_counter() - started + trainer.journal.earlier_seconds

        detector = detection.calibrate(trained, lambda: trained, feed, val)
        subject, manifest = subject.with_detector(detector), manifest.model_copy(update={"detector": detector})
        measurement = benchmarks.added_to(subject.measure(trained, tested), trained)
        flash = partial(flash_of, lambda: subject.deployed(trained), {})
        used = Splits(feed.samples, splits.val, tested)
        measurement = with_baselines(measurement, baselines, subject, used, flash, seed)
        collapsed = has_collapsed(trainer.diverged, measurement)

        summary = measurement.to_dict() | {"steps": trainer.spent, "seconds": seconds, "collapsed": collapsed}
        if history:
            summary["history"] = history.epochs
        step = {"command": "train", "seed": seed, "steps": trainer.spent, "training": asdict(trainer.settings)}
        artifact = finished(subject, trained, manifest, summary, step)
    return TrainResult(artifact, trainer.spent, seconds, collapsed, measurement)


def _fit(session: Session, subject: Subject, feed: Feed, val: Feed, history: History | None) -> Trainer:
    """Train the subject's own copy in place, and return the trainer that did it."""
    options, model = session.options, subject.model
    from_scratch = subject.is_untrained(feed)
    trainer = session.trainer(subject, feed, from_scratch)
    trainer.settings = trainer.settings_with({"mixed_precision": suits_mixed_precision(model, feed)})
    if not from_scratch:
        subject.warn_if_test_samples_may_be_known()
    with session.resumable(subject, trainer, val, "train", options.seed, options.history, from_scratch):
        hooks: list[Hook] = []
        if subject.has_new_head:
            if trainer.allowed <= MOST_FROZEN_STEPS and not options.training_chosen & {"lr", "optimizer"}:
                hooks.append(FrozenStatistics(model))
            fit_head(model, feed, options.seed)
        if history:
            hooks.append(history)
        trainer.fit(model, trainer.allowed, hooks=hooks, keep_zeros=not from_scratch, validation=Validation(val))
    return trainer


def fit_head(model: nn.Module, feed: Feed, seed: int) -> None:
    """Fit the head to its inputs by logistic regression, if it is a Linear layer with a bias, on one vector.

    A small data set gives too few steps to train a random head.
    """
    head = find_head(model, feed.example())
    sample = feed.over(feed.samples.balanced(HEAD_SAMPLES, seed))
    labels = sample.samples.labels
    if not isinstance(head, nn.Linear) or head.bias is None or len(labels.unique()) < head.out_features:
        return
    seen: list[Tensor] = []
    size = sample.inference_batch()
    with head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].cpu())):
        for inputs, _ in progress(sample.batches(size), "Fitting the new head", sample.steps_per_epoch(size)):
            infer(model, inputs)
    features = torch.cat(seen).double()
    centre, spread = features.mean(0), features.var(0).sum().sqrt()
    if features.shape != (len(labels), head.in_features) or not 0 < spread < torch.inf:
        return
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = LogisticRegression(C=STRENGTH).fit(((features - centre) / spread).numpy(), labels.numpy())
    weight, bias = torch.from_numpy(fit.coef_) / spread, torch.from_numpy(fit.intercept_)
    if head.out_features == 2:
        # scikit-learn gives one score for two classes: the second's lead.
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    head.load_state_dict({"weight": weight, "bias": bias - weight @ centre})
