"""Training a cut decoder on the original's probabilities and last hidden states, or on the data's own tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from prunelab.data import Batch, Feed
from prunelab.language.examples import Corpus, Tokens
from prunelab.language.sensitivity import STATE_WEIGHT
from prunelab.libraries.decoders import free_memory
from prunelab.structure.cost import count_params
from prunelab.structure.decoder import Decoder, has_bfloat16
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError
from prunelab.training import Hook, Loss, Trainer, TrainingSettings, Turn
from prunelab.training.allowance import Price
from prunelab.training.keep_best import Score, Validation
from prunelab.training.pricing import ACCELERATION, CALL, FLOP, WEIGHT, WITH_GRADIENTS
from prunelab.training.settings import FEWEST_BFLOAT16_FLOPS
from prunelab.training.soap import typical_size

# The tokens of a step, and the peak rate as a share of the weights' typical size.
STEP_TOKENS, RELATIVE_RATE = 768, 0.0016
# That rate throws a model that is near the original out of its optimum. So it is lowered until one step would raise the
# loss by this share. From a divergence of 0.037, 120 steps reach 0.026 at an eighth of it, and 0.029 at a third.
MOST_RISE = 0.04
# Steps are judged on so many tokens of validation texts: at the start, at the end, and at most once between.
JUDGED_TOKENS, JUDGEMENTS = 6144, 3
# The original's last hidden states are kept for later passes, up to so many bytes.
MOST_STORED_BYTES = 2**29
# For each weight: itself in float32, its gradient, Adam's two moments, the best so far, and the start.
TRAINING_BYTES = 24
# For texts of up to so many tokens, the gradient of a CPU's fused attention takes several times the plain one's time.
SHORT_TEXT = 128
# A layer makes about so many calls of PyTorch.
CALLS_PER_LAYER = 40

# From a batch to a model's last hidden states, (texts, positions, hidden).
Forward: TypeAlias = Callable[[Tensor], Tensor]


class Teacher:
    """The original, which gives the last hidden states of the positions that are taught."""

    def __init__(self, decoder: Decoder, train: Corpus, val: Corpus) -> None:
        self.decoder, self.train = decoder, train
        self._judged = val.within(JUDGED_TOKENS).batches(decoder.weight.device)
        self._judged_states: list[Tensor] = []
        self._stored: dict[int, Tensor] = {}
        self._stored_bytes = 0

    @property
    def share_stored(self) -> float:
        return len(self._stored) / len(self.train)

    @torch.no_grad()
    def states(self, batch: Tokens) -> Tensor:
        rows = batch.rows.tolist()
        if all(row in self._stored for row in rows):
            return torch.cat([self._stored[row] for row in rows])
        with self.decoder.arithmetic():
            states = self.decoder.states(batch.ids)[batch.taught].to(self.decoder.weight.dtype)
        if self._stored_bytes < MOST_STORED_BYTES:
            self._stored |= zip(rows, states.split(batch.taught.sum(1).tolist()), strict=True)
            self._stored_bytes += states.nbytes
        return states

    @torch.no_grad()
    def loss_on_validation(self, student: Decoder, by_labels: bool = False) -> float:
        """Return the mean KL divergence from the original for each token, or else the cross-entropy."""
        total, count = 0.0, 0
        for number, batch in enumerate(self._judged):
            if not by_labels and number == len(self._judged_states):
                with self.decoder.arithmetic():
                    self._judged_states.append(self.decoder.states(batch.ids)[batch.taught])
            with student.arithmetic():
                states = student.states(batch.ids)[batch.taught]
                targets = batch.targets[batch.taught] if by_labels else self._judged_states[number]
                total += sum(float(self._summed(student, states[n], targets[n])) for n in student.chunks(len(states)))
            count += len(states)
        return total / count if math.isfinite(total) else math.inf

    def loss(self, student: Decoder, by_labels: bool, forward: Forward | None = None) -> Loss:
        """Return the loss of a step. Its logits exist for a few positions at a time, with their gradient."""

        def of_batch(model: Callable[..., Any], inputs: Any, labels: Tensor) -> Tensor:
            batch = Tokens(**Batch.of(inputs).kwargs)
            targets = batch.targets[batch.taught] if by_labels else self.states(batch)
            states = (forward or student.states)(batch.ids)[batch.taught].float()
            total, gradients = states.new_zeros(()), list[Tensor]()
            for chunk in student.chunks(len(states)):
                part = states[chunk].detach().requires_grad_()
                summed = self._summed(student, part, targets[chunk])
                total += summed.detach()
                gradients += torch.autograd.grad(summed, part)
            # This has the value of the sum, and its gradient.
            loss = (total + ((states - states.detach()) * torch.cat(gradients)).sum()) / len(states)
            if targets.shape != states.shape:
                return loss
            errors = (states - targets).square().sum(1) / targets.float().square().sum(1)
            return loss + STATE_WEIGHT * errors.mean()

        return of_batch

    def _summed(self, student: Decoder, states: Tensor, targets: Tensor) -> Tensor:
        """Sum the loss of some positions, whose targets are tokens or the original's states."""
        logits = student.logits(states)
        if not targets.is_floating_point():
            return cross_entropy(logits, targets, reduction="sum")
        with torch.no_grad(), self.decoder.arithmetic():
            expected = self.decoder.logits(targets).log_softmax(1)
        return kl_div(logits.log_softmax(1), expected, reduction="sum", log_target=True)


@dataclass(frozen=True)
class _Judge(Validation):
    loss: Callable[[], float] = field(default=float, kw_only=True)

    def sized_for(self, trained_samples: int) -> Validation:
        return self

    def __call__(self, model: nn.Module) -> Score:
        return Score(-self.loss(), math.nan)


class _BeforeAndAfter(Hook):
    def __init__(self, loss: Callable[[], float]) -> None:
        self._loss, self.losses = loss, list[float]()

    def before_step(self, step: int) -> None:
        self.losses.append(self._loss())

    def after_step(self, step: int) -> None:
        self.losses.append(self._loss())


def usual_settings(decoder: Decoder, train: Corpus) -> TrainingSettings:
    """Return the settings for those that the user did not choose."""
    is_large = count_params(decoder.model) >= FEWEST_BFLOAT16_FLOPS
    return TrainingSettings(
        batch_size=max(round(STEP_TOKENS / float(train.lengths.float().mean())), 1),
        lr=RELATIVE_RATE * typical_size([*decoder.layers[len(decoder.layers) // 2].parameters()]),
        optimizer="adamw",
        schedule="cosine",
        weight_decay=0.0,
        augment="none",
        mixed_precision=is_large and has_bfloat16(decoder.weight.device),
        clip=1.0,
    )


class Training:
    """The training of one cut model, in place. Its embeddings and its head stay as they are."""

    def __init__(self, model: nn.Module, teacher: Teacher, trainer: Trainer, by_labels: bool) -> None:
        self._model, self._teacher, self._trainer, self._by_labels = model, teacher, trainer, by_labels
        is_short = teacher.train.lengths.float().mean() <= SHORT_TEXT
        self.student = Decoder(model, eager_attention=bool(is_short) and trainer.feed.device.type == "cpu")
        tables = self.student.model.get_input_embeddings(), self.student.model.get_output_embeddings()
        self._turn = Turn(
            trainer.feed, trainer.settings, frozen=[each for table in tables for each in table.parameters()]
        )

    def finish(self) -> TrainingSettings | None:
        """Spend all the training that is left, and end with the best weights on validation data.

        Return the settings of the steps, if there were any.
        """
        trainer = self._trainer
        if not trainer.trains or not self._fits_in_memory():
            return None
        loss, turn = self._teacher.loss(self.student, self._by_labels), self._turn
        if "lr" not in trainer.chosen:
            rate = trainer.journal.once("Choosing the rate", lambda: self._safe_rate(loss))
            turn = replace(turn, settings=replace(turn.settings, lr=rate))
        steps = trainer.steps_for(self._model, loss, turn, self._price(trainer.feed))
        if not steps:
            note("There is time for too few steps to help, so none is taken. Give more with `--time`.")
            return None
        judge = _Judge(trainer.feed, loss=self._validation_loss, spacing=1 / (JUDGEMENTS - 1))
        label = "Fine-tuning" if self._by_labels else "Distilling"
        trainer.take_turns(self._model, steps, loss, [turn], keep_zeros=False, label=label, validation=judge)
        return turn.settings

    def phase(self, steps: int, forward: Forward, hooks: Sequence[Hook], label: str) -> None:
        """Take so many steps of a method's own, in which `forward` runs the model."""
        if self._fits_in_memory():
            loss, turn = self._teacher.loss(self.student, self._by_labels, forward), replace(self._turn, hooks=hooks)
            self._trainer.take_turns(self._model, steps, loss, [turn], keep_zeros=False, label=label)

    def _safe_rate(self, loss: Loss) -> float:
        """Try one step at the usual rate. What it adds to the loss goes with the rate's square."""
        watch, usual = _BeforeAndAfter(self._validation_loss), self._turn.settings.lr
        self._trainer.try_out(self._model, loss, replace(self._turn, hooks=[watch]), 1)
        before, after = watch.losses
        allowed, rise = MOST_RISE * before, after - before
        return usual * math.sqrt(allowed / rise) if 0 < allowed < rise < math.inf else usual

    def _validation_loss(self) -> float:
        device = self.student.weight.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._trainer.settings.mixed_precision):
            return self._teacher.loss_on_validation(self.student, self._by_labels)

    def _fits_in_memory(self) -> bool:
        needed, free = TRAINING_BYTES * count_params(self._model), free_memory(self.student.weight.device)
        if needed <= free:
            return True
        cause = f"Training this model needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free"
        if self._trainer.allowance is None:
            raise PrunelabError(f"{cause}. Keep less of it, or use `--steps 0`.")
        note(f"{cause}, so it takes no steps.")
        return False

    def _price(self, feed: Feed) -> Price:
        train, speed = self._teacher.train, 1 if feed.device.type == "cpu" else ACCELERATION
        steps_per_epoch = feed.steps_per_epoch(self._trainer.settings.batch_size)
        tokens = float(train.lengths.sum()) / steps_per_epoch
        taught = sum(len(each.ids) - each.start for each in train.texts) / steps_per_epoch

        def one_pass(decoder: Decoder) -> float:
            products = tokens * sum(map(count_params, decoder.layers))
            products += taught * decoder.model.get_output_embeddings().weight.numel()
            return FLOP * float(products) / speed + CALL * CALLS_PER_LAYER * len(decoder.layers)

        step = WITH_GRADIENTS * one_pass(self.student) + WEIGHT * count_params(self._model) / speed
        storing = 0.0 if self._by_labels else (1 - self._teacher.share_stored) * one_pass(self._teacher.decoder)
        judging = JUDGEMENTS * one_pass(self.student) * JUDGED_TOKENS / tokens
        return Price(step, steps_per_epoch, judging, storing, steps_per_epoch)
