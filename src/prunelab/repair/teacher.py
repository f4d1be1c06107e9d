"""The model that another learns from, and a loss that makes a student's features predict its teacher's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.batch import Batch, Inputs, called
from prunelab.data.batch_stores import LoaderStore
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.outputs import Outputs, named_outputs
from prunelab.structure.modules.running import channels_last, outputs_of, record_calls
from prunelab.tasks import Task
from prunelab.training import Loss, distillation
from prunelab.training.keep_best import Validation
from prunelab.training.losses import Forward

# The features that a model's head receives, and a loss that makes a student's predict its teacher's.
#
# A few class scores say little about an image. The features behind them say much more, whatever the two models' widths
# and input sizes are.

# As a share of the mean of the diagonal.
RIDGE = 0.5


def linear_head(model: nn.Module, example: Inputs) -> nn.Linear | None:
    """Return the last Linear layer, if it takes one vector for each input and gives an output of the model."""
    last = next((call for call in reversed(record_calls(model, example)) if isinstance(call.module, nn.Linear)), None)
    if last is None or last.output is None or last.output.ndim != 2 or not isinstance(last.module, nn.Linear):
        return None
    return last.module if any(map(last.output.equal, outputs_of(model, example).values())) else None


@contextmanager
def head_inputs(head: nn.Module | None) -> Iterator[list[Tensor]]:
    """Yield a list that holds what the head received last. Without a head it stays empty."""
    seen: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = inputs[:1]

    with ExitStack() as stack:
        if head:
            stack.enter_context(head.register_forward_pre_hook(keep))
        yield seen


def features_of(model: nn.Module, head: nn.Module, feed: Feed) -> Tensor:
    found = []
    with channels_last(model, feed.example()), head_inputs(head) as seen:
        for inputs, _ in feed.batches():
            outputs_of(model, inputs)
            found.append(seen[0].to(torch.float32, copy=True))
    return torch.cat(found)


class FeatureError:
    """The share of the variance of the teacher's features that a linear map of the student's does not explain.

    The map starts as the ridge regression of `targets` on `features`, and is trained with the student.
    """

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self._centre, self._target_centre = features.mean(0), targets.mean(0)
        self._target_variance = targets.var(0, correction=0).mean().clamp(min=1e-12)
        x, y = (features - self._centre).cpu(), (targets - self._target_centre).cpu()
        gram = x.T @ x
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
        self.map = nn.Parameter(torch.linalg.solve(gram, x.T @ y).contiguous().to(features.device))

    def __call__(self, features: Tensor, targets: Tensor) -> Tensor:
        residual = (features.float() - self._centre) @ self.map - (targets - self._target_centre)
        return residual.square().mean() / self._target_variance


# Seeing the student's own crop teaches more. That is worth a pass of up to so many times the student's FLOPs, unless
# the inputs are fewer than this: each then comes so often that its stored outputs cost next to nothing.
MOST_RELATIVE_FLOPS, MANY_INPUTS = 4, 10_000
# The features' error counts so many times as much as the outputs', each as a share of a constant answer's.
FEATURE_WEIGHT = 2.0
# The name of the head's input among the teacher's outputs, and the inputs on which a student's is first mapped to it.
FEATURES, MAPPING_SAMPLES = "<features>", 384


@dataclass(frozen=True)
class Lesson:
    """What to train on, the loss for its batches, and the parameters of that loss itself."""

    feed: Feed
    loss: Loss
    aux: Sequence[nn.Parameter] = ()
    # Set if the targets are the teacher's for the inputs as they are stored, without augmentation.
    stored: "StoredOutputs | None" = None

    def run_as(self, forward: Forward) -> "Lesson":
        """Return the lesson with something else in the student's place, which runs on the student's weights."""
        return replace(self, loss=lambda _, inputs, labels: self.loss(forward, inputs, labels))


class StoredOutputs:
    """A cache of what `run` returns for the rows of a feed's store, without augmentation."""

    def __init__(self, run: Callable[[Inputs], Outputs], feed: Feed) -> None:
        self._run, self._feed = run, feed
        self._found: dict[int, Outputs] = {}

    def __len__(self) -> int:
        return len(self._found)

    def __call__(self, rows: Tensor) -> Outputs:
        wanted = rows.tolist()
        missing = sorted(set(wanted) - self._found.keys())
        if missing:
            own = torch.tensor(missing)
            self._compute(self._feed.over(Samples(self._feed.samples.store, own, own)))
        return {name: torch.stack([self._found[row][name] for row in wanted]) for name in self._found[wanted[0]]}

    def _compute(self, feed: Feed) -> None:
        # A Dataset's random transforms must leave training's random numbers alone.
        with torch.random.fork_rng([]), torch.autocast(feed.device.type, enabled=False):
            for inputs, rows in feed.batches():
                outputs = self._run(inputs)
                for place, row in enumerate(rows.tolist()):
                    # A view would keep its whole tensor, such as all of a transformer's tokens.
                    self._found[row] = {name: each[place].clone() for name, each in outputs.items()}


class Teacher:
    """A model to distil from, which reads its own inputs from `train` and `val`. A student's feeds have the same rows.

    It runs only once it is needed.
    """

    def __init__(self, model: nn.Module, train: Feed, val: Feed, task: Task) -> None:
        self.model, self.feed, self._task, self._val_feed = model, train, task, val
        self._train, self._val = (StoredOutputs(self._targets, feed) for feed in (train, val))

    @cached_property
    def storable(self) -> bool:
        """Whether its outputs are one vector for each input, which holds for that input resized or augmented too."""
        outputs = outputs_of(self.model, self._example)
        are_vectors = self._task.invariant and all(outputs[name].ndim == 2 for name in self._task.counted(outputs))
        # A loader's collate function may move the samples within a batch.
        return are_vectors and not isinstance(self.feed.samples.store, LoaderStore)

    @property
    def teaches_other_sizes(self) -> bool:
        """Whether a student with a smaller input can learn from it."""
        is_by_row = not isinstance(self.feed.samples.store, LoaderStore)
        return self.storable or (is_by_row and self._task.across_sizes() is not None)

    @cached_property
    def _example(self) -> Inputs:
        example: Inputs = self.feed.example()
        return example

    @cached_property
    def _head(self) -> nn.Linear | None:
        return linear_head(self.model, self._example) if self.storable else None

    @contextmanager
    def lesson(self, feed: Feed, student: nn.Module, is_augmented: bool) -> Iterator[Lesson]:
        """Yield what a student trains on: the task's divergence, plus the error of a Linear head's inputs."""
        with channels_last(self.model, self._example):
            if not self.storable:
                is_smaller = feed.shape != self.feed.shape and self.teaches_other_sizes
                yield self._at_two_sizes(feed) if is_smaller else Lesson(feed, distillation(self.model, self._task))
                return
            flops = measure_cost(self.model, self._example).flops
            is_cheap = flops <= MOST_RELATIVE_FLOPS * measure_cost(student, feed.example()).flops
            is_alike = feed.preprocessing == self.feed.preprocessing
            is_live = is_augmented and is_cheap and is_alike and len(feed) >= MANY_INPUTS
            head = linear_head(student, feed.example()) if self._head else None
            error, weight = self._feature_error(feed, student, head) if head else (None, 0.0)
            with head_inputs(head) as seen:

                def loss(model: Forward, inputs: Inputs, rows: Tensor) -> Tensor:
                    targets = self._targets(inputs) if is_live else self._train(rows)
                    outputs = named_outputs(called(model, inputs))
                    divergence = self._task.divergence(outputs, _without_features(targets), Batch.of(inputs))
                    return divergence + weight * error(seen.pop(), targets[FEATURES]) if error and seen else divergence

                yield Lesson(_numbered(feed), loss, [error.map] if error else [], None if is_live else self._train)

    def _at_two_sizes(self, feed: Feed) -> Lesson:
        """The teacher sees each augmented image at its own size, and the student the same image at the feed's."""
        task, smaller = self._task.across_sizes(), feed.preprocessing
        assert task
        assert isinstance(smaller, ArrayPreprocessing)

        def loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
            batch = Batch.of(inputs)
            batch = batch.with_tensors([smaller.resized(batch.tensors[0])])
            targets = task.rescaled(outputs_of(self.model, inputs), self.feed.shape, feed.shape)
            return task.divergence(named_outputs(called(model, batch)), targets, batch)

        return Lesson(self.feed.over(feed.samples), loss)

    def outputs_for(self, feed: Feed) -> Outputs:
        """Return the teacher's outputs for a feed of training rows, in the order of its batches."""
        return _without_features(self._train(_rows(feed)))

    def validation(self, feed: Feed) -> Validation:
        if self.storable:
            return Validation(feed, self.model, self._task, stored=lambda rows: _without_features(self._val(rows)))
        task, own = self._task.across_sizes() or self._task, self._val_feed

        def at_own_size(rows: Tensor) -> Outputs:
            inputs, _ = own.over(Samples(own.samples.store, rows, rows)).take(torch.arange(len(rows)))
            return task.rescaled(outputs_of(self.model, inputs), own.shape, feed.shape)

        is_smaller = feed.shape != own.shape and self.teaches_other_sizes
        return Validation(feed, self.model, task, stored=at_own_size if is_smaller else None)

    def _targets(self, inputs: Inputs) -> Outputs:
        with head_inputs(self._head) as seen:
            outputs = outputs_of(self.model, inputs)
        targets = {name: outputs[name].reshape(len(inputs), -1) for name in self._task.counted(outputs)}
        return targets | {FEATURES: seen[0].float()} if seen else targets

    def _feature_error(self, feed: Feed, student: nn.Module, head: nn.Linear) -> tuple[FeatureError, float]:
        """Return the loss on the head's inputs, and its weight beside the task's divergence."""
        few = feed.over(feed.samples.limited(MAPPING_SAMPLES, seed=0))
        with torch.random.fork_rng([]):
            targets, features = self._train(_rows(few)), features_of(student, head, few)
        outputs = _without_features(targets)
        means = {name: each.mean(0).expand_as(each) for name, each in outputs.items()}
        constant = float(self._task.divergence(means, outputs, Batch.of(feed.example())))
        return FeatureError(features, targets[FEATURES]), FEATURE_WEIGHT * constant


def _without_features(targets: Outputs) -> Outputs:
    return {name: each for name, each in targets.items() if name != FEATURES}


def _rows(feed: Feed) -> Tensor:
    return feed.samples.rows[torch.cat(feed.parts())]


def _numbered(feed: Feed) -> Feed:
    """Return the feed with each sample's row in the place of its label."""
    return feed.over(replace(feed.samples, labels=feed.samples.rows))
