"""The model that another learns from after several cuts, at another input size, or with another architecture."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from prunelab.data import Feed, Samples
from prunelab.data.batch import Batch, Inputs, called
from prunelab.data.batch_stores import LoaderStore
from prunelab.structure.cost import measure_cost
from prunelab.structure.outputs import Outputs, named_outputs
from prunelab.structure.running import outputs_of
from prunelab.tasks import Task
from prunelab.training import Loss, distillation
from prunelab.training.keep_best import Validation
from prunelab.training.losses import Forward

# Seeing the student's own crop teaches more. That is worth a pass of up to so many times the student's FLOPs.
MOST_RELATIVE_FLOPS = 4


class StoredOutputs:
    """A model's counted outputs for rows of a feed's store, without augmentation. Each is computed once."""

    def __init__(self, model: nn.Module, feed: Feed, task: Task) -> None:
        self._model, self._feed, self._task = model, feed, task
        self._found: dict[int, Outputs] = {}

    def __call__(self, rows: Tensor) -> Outputs:
        wanted = rows.tolist()
        if missing := sorted(set(wanted) - self._found.keys()):
            self._compute(self._feed.over(Samples(self._feed.samples.store, *[torch.tensor(missing)] * 2)))
        return {name: torch.stack([self._found[row][name] for row in wanted]) for name in self._found[wanted[0]]}

    def _compute(self, feed: Feed) -> None:
        # A Dataset's random transforms must leave training's random numbers alone.
        with torch.random.fork_rng([]), torch.autocast(feed.device.type, enabled=False):
            for inputs, rows in feed.batches():
                outputs = outputs_of(self._model, inputs)
                vectors = {name: outputs[name].reshape(len(rows), -1) for name in self._task.counted(outputs)}
                for place, row in enumerate(rows.tolist()):
                    self._found[row] = {name: each[place] for name, each in vectors.items()}


class Teacher:
    """`train` and `val` give the teacher its own inputs. A student's feeds have the same rows.

    Its outputs are `storable` if they are one vector for each input, which augmentation leaves true. If not, a
    student must take the same inputs.
    """

    def __init__(self, model: nn.Module, train: Feed, val: Feed, task: Task) -> None:
        self.model, self._preprocessing, self._task = model, train.preprocessing, task
        self._flops, outputs = measure_cost(model, train.example()).flops, outputs_of(model, train.example())
        are_vectors = task.invariant and all(outputs[name].ndim == 2 for name in task.counted(outputs))
        # A loader's collate function may move the samples within a batch.
        self.storable = are_vectors and not isinstance(train.samples.store, LoaderStore)
        self._train, self._val = (StoredOutputs(model, feed, task) for feed in (train, val))

    def lesson(self, feed: Feed, student: nn.Module, is_augmented: bool) -> tuple[Feed, Loss]:
        """What to train on, and the loss for its batches."""
        is_cheap = self._flops <= MOST_RELATIVE_FLOPS * measure_cost(student, feed.example()).flops
        if not self.storable or (is_augmented and is_cheap and feed.preprocessing == self._preprocessing):
            return feed, distillation(self.model, self._task)

        def loss(model: Forward, inputs: Inputs, rows: Tensor) -> Tensor:
            return self._task.divergence(named_outputs(called(model, inputs)), self._train(rows), Batch.of(inputs))

        return _numbered(feed), loss

    def outputs_for(self, feed: Feed) -> Outputs:
        """For a feed of training rows, in the order of its batches."""
        return self._train(feed.samples.rows[torch.cat(feed.parts())])

    def validation(self, feed: Feed) -> Validation:
        return Validation(feed, self.model, self._task, stored=self._val if self.storable else None)


def _numbered(feed: Feed) -> Feed:
    """With each sample's row in the place of its label."""
    return feed.over(replace(feed.samples, labels=feed.samples.rows))
