"""Training a classifier: `train`."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from prunelab.api.baselines import BaselinesLike, flash_of, wanted_baselines, with_baselines
from prunelab.api.detecting import DetectorPlan, RateLike, Rates, without_threshold
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.reading import ModelLike, gather
from prunelab.api.results import TrainResult, finished, has_collapsed
from prunelab.api.resuming import Checkpoints
from prunelab.api.robustness import Benchmarks
from prunelab.api.schedule import Schedule
from prunelab.api.session import require_at_least, runtime
from prunelab.api.subject import Subject
from prunelab.data import DataLike, Feed, Splits, TableOptions
from prunelab.evaluation.history import History
from prunelab.evaluation.robustness.options import Robustness
from prunelab.structure.modules.running import find_head, infer
from prunelab.support.console import progress
from prunelab.support.distributed import joined
from prunelab.support.errors import PrunelabError
from prunelab.training import Hook
from prunelab.training.batchnorm import FrozenStatistics
from prunelab.training.keep_best import Validation

SAMPLES = 2048
# scikit-learn's C, for features whose mean squared distance from their centre is 1.
STRENGTH = 30.0


def fit_head(model: nn.Module, feed: Feed, seed: int) -> None:
    """Fit the head to its inputs by logistic regression, if it is a Linear layer with a bias, on one vector."""
    head, sample = find_head(model, feed.example()), feed.over(feed.samples.balanced(SAMPLES, seed))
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


DEFAULT_EPOCHS = 10
# A new head is fitted to the features that the published BatchNorm statistics give. A batch's own statistics change
# those features, and a run of up to so many steps does not make up for that.
MOST_FROZEN_STEPS = 1000


def train(
    model: ModelLike,
    data: DataLike,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    training: Mapping[str, Any] | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    history: bool = False,
    robustness: Robustness = (),
    robustness_options: Mapping[str, Any] | None = None,
    benign: str | Sequence[str] = (),
    false_alarms: RateLike = None,
    unfamiliar: RateLike = None,
    baselines: BaselinesLike = False,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    distributed: bool = False,
    quiet: bool = False,
) -> TrainResult:
    """Train a copy of a classifier. A trained one is fine-tuned, and its zeros stay.

    The result has the best weights on validation data, unless `training` has `keep_best=False`.

    Args:
        model: An `nn.Module`, an `Artifact`, or a name or folder as for `load_model`.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        epochs: Passes over the training split. By default 10.
        steps: The same, in gradient steps.
        training: Any of `lr`, `batch_size`, `optimizer`, `schedule`, `weight_decay`, `augment`, `keep_best`, `clip`,
            `decay_epochs` and `mixed_precision`.
        val: Separate validation data. By default some is held out of `data`.
        test: Separate test data. By default it is the test split of `data`, or is held out.
        preprocessing: How a bare module's inputs are prepared: an `ArrayPreprocessing`, "fit" or a tokeniser.
        limit: Test on a seeded sample of this size.
        train_limit: Train on a seeded sample of this size.
        history: Record each epoch's loss and accuracy on training and validation data.
        robustness: Benchmarks to measure as well, as in `["fgsm", "cifar-c=CIFAR-10-C"]`.
        robustness_options: Any of `epsilon`, `pgd_steps`, `severity` and `corruption_limit`.
        benign: The classes that are no attack. By default the model's own, or the one called benign or normal.
        false_alarms: Set a threshold that keeps false alarms under this rate, as in "0.1%". "none" takes it out.
        unfamiliar: Add a signal for unfamiliar rows, which at most this share of ordinary ones raise.
        baselines: Also measure a decision "tree" of the same flash, gradient "boosting", or with True both.
        checkpoint: A folder in which the same call goes on from where an earlier one was stopped.
        checkpoint_every: The seconds between checkpoints.
        seed: Seeds the split, the samples and training.
        threads: CPU threads. By default PyTorch's setting stays.
        device: "cpu", "cuda" or "mps". By default the best that is present.
        distributed: Share the work among the processes of `torchrun`. Each must call this, and each gets the result.
        quiet: Show no notes or progress bars. Warnings are still shown.

    Examples:
        >>> train("mlp:64", "digits", epochs=5).measurement.accuracy > 0.8
        True
    """
    schedule = Schedule(steps, DEFAULT_EPOCHS if steps is None and epochs is None else epochs, training)
    require_at_least(1, limit=limit, train_limit=train_limit)
    checkpoints, rates = Checkpoints(checkpoint, checkpoint_every), Rates.of(benign, false_alarms, unfamiliar)
    with joined(distributed), runtime(seed, threads, device, quiet) as chosen:
        dataset = gather([model], data, val, test, TableOptions(seed=seed))
        subject = Subject.of(model, dataset, preprocessing, chosen, seed, new_head=True)
        if subject.class_count is None or subject.task.name != "classify":
            raise PrunelabError(
                f"train needs a classifier whose one output is a score for each class, and this model's task is "
                f"{subject.task.name}. `prune --steps` trains any model, from its original."
            )
        splits, manifest = subject.splits(seed, rates.calibrates, learns=schedule.trains or subject.has_new_head)
        detection = DetectorPlan.of(subject, splits, rates)
        detection.require_same_site(subject, splits)
        rivals = wanted_baselines(baselines, subject, lambda: splits)
        subject = without_threshold(subject)
        trained, val_feed, tested = subject.model, subject.feed(splits.val), splits.test.limited(limit, seed)
        benchmarks = Benchmarks(robustness, robustness_options, subject, tested, limit, seed)
        started = time.perf_counter()
        feed = subject.feed(splits.train.limited(train_limit, seed)).on_device()
        fresh = subject.is_untrained(feed)
        trainer = schedule.trainer(subject, feed, fresh)
        histories = [History(trained, feed, val_feed)] if history else []
        if not fresh:
            subject.warn_if_test_samples_may_be_known()
        with checkpoints.kept_for(subject, trainer, val_feed, "train", seed, history, fresh):
            is_short = trainer.allowed <= MOST_FROZEN_STEPS and not schedule.chosen & {"lr", "optimizer"}
            frozen = [FrozenStatistics(trained)] if subject.has_new_head and is_short else []
            if subject.has_new_head:
                fit_head(trained, feed, seed)
            hooks: list[Hook] = [*frozen, *histories]
            trainer.fit(trained, trainer.allowed, hooks=hooks, keep_zeros=not fresh, validation=Validation(val_feed))
        seconds = time.perf_counter() - started + trainer.journal.earlier_seconds

        detector = detection.calibrate(trained, lambda: trained, feed, val_feed)
        subject, manifest = subject.with_detector(detector), manifest.model_copy(update={"detector": detector})
        measurement = benchmarks.added_to(subject.measure(trained, tested), trained)
        flash = partial(flash_of, lambda: subject.deployed(trained), {}, int8=False)
        used = Splits(feed.samples, splits.val, tested)
        measurement = with_baselines(measurement, rivals, subject, used, flash, seed)
        collapsed = has_collapsed(trainer.diverged, measurement)
        summary = measurement.to_dict() | {"steps": trainer.spent, "seconds": seconds, "collapsed": collapsed}
        summary |= {"history": histories[0].epochs} if history else {}
        step = {"command": "train", "seed": seed, "steps": trainer.spent, "training": asdict(trainer.recipe)}
        artifact = finished(subject, trained, manifest, summary, step)
    return TrainResult(artifact, trainer.spent, seconds, collapsed, measurement)
