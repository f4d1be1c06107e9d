"""Training a classifier: `train`."""

import math
import time
import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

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
from prunelab.artifact import Artifact
from prunelab.data import DataLike, Feed, Splits
from prunelab.evaluation.history import History
from prunelab.intrusion.baselines import flash_of, wanted_baselines, with_baselines
from prunelab.intrusion.calibration import DetectorPlan, without_threshold
from prunelab.structure.modules.running import find_head, infer
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError
from prunelab.training import Trainer
from prunelab.training.batchnorm import batch_norms
from prunelab.training.keep_best import Validation
from prunelab.training.settings import suits_mixed_precision
from prunelab.training.soap import typical_size
from prunelab.training.trials import RATIO, Choice, Trials

DEFAULT_EPOCHS = 10
# A new head is fitted to the features that the published BatchNorm statistics give. A batch's own statistics change
# those features, and a run of up to so many steps does not make up for that.
MOST_FROZEN_STEPS = 1000
# The samples that a new head is fitted on.
HEAD_SAMPLES = 2048
# scikit-learn's C, for features whose mean squared distance from their centre is 1.
STRENGTH = 30.0
# A head that is sure of its training samples gives the layers below it little to learn, so its scores are scaled down.
# On held-back flowers, ConvNeXt-Atto ends at 90.6% with 0.5, at 92.1% with this, and at 91.2% with 0.05.
TRAINED_CONFIDENCE = 0.15
# AdamW moves each weight by about the rate, and published networks differ fivefold in their weights' typical size.
# So the rate is this share of that size, and less in a run of fewer steps than it takes to settle again.
RELATIVE_RATE, SETTLING_STEPS = 0.002, 100
# A small set gains more from twice the steps than from steadier ones.
MOST_IN_SMALL_SET, SMALL_BATCH = 10_000, 32
# Two standard errors of an accuracy near 90%, times the root of the number of samples.
ACCURACY_NOISE = 0.6


@takes(TrainKeywords)
def train(model: ModelLike, data: DataLike, options: Options) -> TrainResult:
    """Train a copy of a classifier, for 10 epochs by default. A trained one is fine-tuned, and its zeros stay.

    Without a rate, a long fine-tuning starts with short trials on validation data, whose steps come on top.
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
        trainer, choice, trials = _fit(session, subject, feed, val, history)
        seconds = time.perf_counter() - started + trainer.journal.earlier_seconds

        detector = detection.calibrate(trained, lambda: trained, feed, val)
        subject = subject.with_fields(detector=detector)
        measurement = benchmarks.added_to(subject.measure(trained, tested), trained)
        flash = partial(flash_of, lambda: subject.deployed(trained), {})
        used = Splits(feed.samples, splits.val, tested)
        measurement = with_baselines(measurement, baselines, subject, used, flash, seed)
        collapsed = has_collapsed(trainer.diverged, measurement)

        summary = measurement.to_dict() | {"steps": trainer.spent, "seconds": seconds, "collapsed": collapsed}
        if history:
            summary["history"] = history.epochs
        if trials:
            summary["trials"] = trials
        training = asdict(trainer.settings) | asdict(choice)
        step = {"command": "train", "seed": seed, "steps": trainer.spent, "training": training}
        result = Artifact(trained, manifest.with_fields(detector=detector, quantization=None))
        artifact = finished(subject, result, summary, step)
    return TrainResult(artifact, trainer.spent, seconds, collapsed, measurement)


def _fit(
    session: Session, subject: Subject, feed: Feed, val: Feed, history: History | None
) -> tuple[Trainer, Choice, list[dict[str, Any]]]:
    """Train the subject's own copy in place. Return the trainer that did it, its choice, and the trials behind that."""
    options, model = session.options, subject.model
    from_scratch = subject.is_untrained(feed)
    if not from_scratch:
        subject.warn_if_test_samples_may_be_known()
    # A short trial says little about a run from scratch, or about a table's rare classes.
    tunes = options.autotune and not (from_scratch or subject.data.reading or "lr" in options.training_chosen)
    picks_optimizer = subject.has_new_head and not options.training_chosen & {"lr", "optimizer"}
    transfers = tunes and picks_optimizer and options.trains and len(feed.shape) == 3

    trainer = (_for_transfer(session, feed) if transfers else session).trainer(subject, feed, from_scratch)
    trainer.settings = trainer.settings_with({"mixed_precision": suits_mixed_precision(model, feed)})
    is_frozen = picks_optimizer and trainer.allowed <= MOST_FROZEN_STEPS and bool(batch_norms(model))
    choice = Choice(_transfer_rate(model, trainer.allowed, is_frozen) if transfers else trainer.settings.lr, is_frozen)
    # Of a few validations on a small set, the best is mostly the luckiest.
    margin = ACCURACY_NOISE / math.sqrt(max(len(val), 1)) if transfers else 0.0

    with session.resumable(subject, trainer, val, "train", options.seed, options.history, from_scratch, tunes):
        if subject.has_new_head:
            fit_head(model, feed, options.seed, TRAINED_CONFIDENCE if transfers else 1.0)
        trials = Trials(model, trainer, val)
        if tunes:
            choice = trials.best_near(choice)
        trainer.settings = replace(trainer.settings, lr=choice.lr)
        hooks = choice.hooks(model) + ([history] if history else [])
        validation = Validation(val, margin=margin)
        trainer.fit(model, trainer.allowed, hooks=hooks, keep_zeros=not from_scratch, validation=validation)
    return trainer, choice, trials.records()


def _for_transfer(session: Session, feed: Feed) -> Session:
    """Return the session with the defaults for bringing an image model to new classes."""
    defaults: dict[str, Any] = {"optimizer": "adamw"}
    chosen = session.options.training_options
    if not chosen.decay_epochs:
        defaults["schedule"] = "onecycle"
    if len(feed) <= MOST_IN_SMALL_SET:
        defaults["batch_size"] = SMALL_BATCH
    return replace(session, options=replace(session.options, training=defaults | chosen.model_dump(exclude_none=True)))


def _transfer_rate(model: nn.Module, steps: int, is_frozen: bool) -> float:
    rate = RELATIVE_RATE * typical_size([*model.parameters()]) * math.sqrt(min(steps / SETTLING_STEPS, 1))
    adapts = batch_norms(model) and not is_frozen
    # Rounded, since a sum's last digits differ between processors.
    return float(f"{rate * RATIO if adapts else rate:.2g}")


def fit_head(model: nn.Module, feed: Feed, seed: int, confidence: float = 1.0) -> None:
    """Fit the head to its inputs by logistic regression, if it is a Linear layer with a bias, on one vector.

    A small data set gives too few steps to train a random head. `confidence` scales the head's scores.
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
    head.load_state_dict({"weight": confidence * weight, "bias": confidence * (bias - weight @ centre)})
