"""Calibrating a detector on validation data, as it ships: `--benign`, `--false-alarms` and `--unfamiliar`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from torch import nn

from prunelab.artifact.detector import Detector, Familiar, benign_among
from prunelab.data import Feed, Samples, Splits
from prunelab.data.dataset import class_key
from prunelab.evaluation.measurement import class_logits
from prunelab.intrusion.subject import Subject
from prunelab.intrusion.thresholds import Alarms, allowed_alarms, set_threshold
from prunelab.intrusion.unfamiliar import fit_familiar, largest_familiar
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.scores import LastBias
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing, unknown
from prunelab.targets.registry import as_shipped

RateLike: TypeAlias = float | str | None
AnySubject = TypeVar("AnySubject", bound=Subject)
# Set again on the same rows, a threshold in float32 moves by less than this share of itself, or of 1.
SAME_THRESHOLD = 2e-3


def parse_rate(given: RateLike, flag: str) -> float | None:
    """Parse a rate as a share, or "none" as 0.

    >>> parse_rate("0,1 %", ""), parse_rate(0.02, ""), parse_rate("None", "")
    (0.001, 0.02, 0.0)
    """
    if given is None:
        return None
    text = str(given).strip().lower().replace(",", ".")
    if text == "none":
        return 0.0
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        # Rounded, "0.7%" and 0.007 are the same number.
        rate = float(f"{share:.12g}")
    except ValueError:
        rate = 0.0
    if not 0 < rate < 0.5:
        named = f"`{flag} {given}`" if flag.startswith("--") else f"{flag} {given}"
        raise PrunelabError(f"Cannot use {named}. Give a rate above 0 and under 50%, as in 0.1% or 0.001.")
    return rate


@dataclass(frozen=True)
class Rates:
    """The benign classes and the rates that the user asks for. None keeps the model's own rate, and 0 removes it."""

    benign: tuple[str, ...] = ()
    false_alarms: float | None = None
    unfamiliar: float | None = None
    # The bytes that the model may take.
    flash: float = math.inf

    @classmethod
    def of(cls, benign: str | Sequence[str], false_alarms: RateLike, unfamiliar: RateLike) -> "Rates":
        names = tuple(map(str, [benign] if isinstance(benign, str | int) else benign))
        return cls(names, parse_rate(false_alarms, "--false-alarms"), parse_rate(unfamiliar, "--unfamiliar"))

    @property
    def calibrates(self) -> bool:
        return bool(self.false_alarms or self.unfamiliar)


@dataclass(frozen=True)
class DetectorPlan:
    """The plan for calibrating a detector once its model is trained."""

    # The detector to make. Its `familiar` is a placeholder of the largest size.
    detector: Detector | None = None
    alarms: Alarms | None = None
    # How many validation rows may count as unfamiliar.
    most_unfamiliar: int = 0

    @classmethod
    def of(cls, subject: Subject, splits: Splits, asked: Rates) -> "DetectorPlan":
        """Make the plan, and refuse before any training what cannot be calibrated."""
        own = subject.manifest.detector or Detector()
        rate = own.false_alarms if asked.false_alarms is None else asked.false_alarms
        unfamiliar = (own.familiar and own.familiar.rate) if asked.unfamiliar is None else asked.unfamiliar
        if not (asked.benign or own.benign or rate or unfamiliar):
            return cls()
        names = subject.class_names
        if not (subject.is_plain and names):
            raise PrunelabError(
                "A detector is a classifier of one tensor, with one score for each class or one for two."
            )
        benign = _benign_classes(names, asked.benign or own.benign)
        if (rate or unfamiliar) and subject.validates_on_training_rows:
            raise PrunelabError(
                "A rate cannot be set on rows that the model was trained on. Give the `--val` and `--test` that it had."
            )
        alarms = _checked_alarms(subject, splits.val, benign, rate) if rate else None
        familiar, most_unfamiliar = None, 0
        if unfamiliar:
            if subject.manifest.preprocessing.kind not in ("packets", "table"):
                raise PrunelabError("`--unfamiliar` is for models of packets and tables. Leave it out.")
            most_unfamiliar = allowed_alarms(splits.val, unfamiliar, "--unfamiliar", "rows")
            familiar = largest_familiar(subject.feed(splits.val), len(names), unfamiliar, asked.flash)
        chosen = tuple(names[number] for number in benign)
        site = subject.data.val.fingerprint() if subject.data.val and (rate or unfamiliar) else ""
        detector = Detector(benign=chosen, false_alarms=rate or None, familiar=familiar, site=site)
        return cls(detector, alarms, most_unfamiliar)

    @property
    def criterion(self) -> Alarms | None:
        """What judges candidates in place of accuracy, if there is a rate and the validation data has attacks."""
        return self.alarms if self.alarms and self.alarms.count else None

    def require_same_site(self, subject: Subject, splits: Splits) -> None:
        """Refuse to move rates that were set for a site back to the training data, and say if they move elsewhere."""
        own, wanted = subject.manifest.detector, self.detector
        if not (own and own.has_rate and wanted and wanted.has_rate):
            return
        require_site(subject, splits)
        if not subject.data.val and _is_other_traffic(subject, wanted):
            source = subject.data.source
            warn(f"The detector's rates were set on other rows, and are now set on some of {source}. See `--val`.")

    def calibrate(self, model: nn.Module, shipped: Callable[[], nn.Module], train: Feed, val: Feed) -> Detector | None:
        """Put a threshold into the last bias of a model without one. `shipped()` deploys the model as it then is."""
        if self.detector is None:
            return None
        threshold = set_threshold(model, shipped, val, self.alarms) if self.alarms else 0.0
        familiar: Familiar | None = None
        wanted = self.detector.familiar
        if wanted:
            familiar = fit_familiar(model, shipped(), train, val, wanted, self.most_unfamiliar)
        return self.detector.model_copy(update={"threshold": threshold, "familiar": familiar})

    def original(self, subject: AnySubject, splits: Splits) -> AnySubject:
        """Return the subject with its threshold set as the result's will be: for that rate, on those rows."""
        own, wanted = subject.manifest.detector or Detector(), self.detector or Detector()
        has_same_rate = (own.benign, own.false_alarms) == (wanted.benign, wanted.false_alarms)
        if has_same_rate and not (own.false_alarms and _is_other_traffic(subject, wanted)):
            return subject
        plain = without_threshold(subject)
        other = replace(plain, model=clone(plain.model))  # type: ignore[type-var]
        threshold = 0.0
        if self.alarms:
            model = other.model
            val = other.feed(splits.val)
            threshold = set_threshold(model, lambda: as_shipped(model, other.deployed(model)), val, self.alarms)
        return other.with_fields(detector=wanted.model_copy(update={"threshold": threshold, "familiar": None}))


def require_site(subject: Subject, splits: Splits) -> None:
    """Refuse a call without validation data, if the model's rates were set on other traffic than its training data."""
    own = subject.manifest.detector
    if own and own.has_rate and not subject.data.val and _was_set_elsewhere(subject, own, splits):
        raise PrunelabError(
            f"The detector's rates were set on other traffic than {subject.data.source}, and would not hold there if "
            "they were set on this. Give that traffic again with `--val`."
        )


def _was_set_elsewhere(subject: Subject, own: Detector, splits: Splits) -> bool:
    fingerprint = subject.data.main.fingerprint()
    if own.site:
        return own.site != fingerprint
    trained_on = [step.get("data_fingerprint") for step in subject.manifest.provenance]
    if fingerprint not in trained_on:
        return own.site is None and _has_step_for_a_site(subject)
    if trained_on[-1] != fingerprint:
        return True
    if own.site is not None:
        return False
    if not own.false_alarms or subject.manifest.quantization:
        return _has_step_for_a_site(subject)
    # No site was recorded, but a threshold that was set on these rows would be set there again.
    alarms = Alarms.of(splits.val, benign_among(subject.class_names, own.benign), own.false_alarms)
    shift = alarms.threshold(class_logits(subject.model, subject.feed(splits.val)).numpy())
    return abs(shift) > SAME_THRESHOLD * max(abs(own.threshold), 1)


def _has_step_for_a_site(subject: Subject) -> bool:
    """Return whether the model went through `train --steps 0`, whose use is to set its rates on other traffic."""
    later = subject.manifest.provenance[1:]
    return any(step.get("command") == "train" and not step.get("steps") for step in later)


def _is_other_traffic(subject: Subject, wanted: Detector) -> bool:
    """Return whether the model's own rates may have been set on other rows than the `wanted` detector's will be."""
    manifest = subject.manifest
    site = manifest.detector.site if manifest.detector else None
    if wanted.site or site:
        return wanted.site != site
    return any(step.get("data_fingerprint") != subject.data.main.fingerprint() for step in manifest.provenance[-1:])


def without_threshold(subject: AnySubject) -> AnySubject:
    """Take the threshold out of the last bias. The model as it was trained is the one to prune and to learn from."""
    own = subject.manifest.detector
    if not own or not own.threshold:
        return subject
    model = clone(subject.model)
    LastBias(model, subject.example, benign_among(subject.class_names, own.benign)).add(-own.threshold)
    changed = replace(subject, model=model)  # type: ignore[type-var]
    return changed.with_fields(detector=own.model_copy(update={"threshold": 0.0}))


def _benign_classes(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    by_key = {class_key(name): name for name in classes}
    for name in names:
        if name not in classes and class_key(name) not in by_key:
            raise unknown("benign class", name, classes)
    benign = benign_among(classes, [name if name in classes else by_key[class_key(name)] for name in names])
    if len(benign) == len(classes):
        raise PrunelabError(f"Every class is benign ({listing(classes)}), so there is nothing to detect.")
    return benign


def _checked_alarms(subject: Subject, val: Samples, benign: list[int], rate: float) -> Alarms:
    """Return the limit on false alarms, or refuse a model or data with which no threshold can be set."""
    if not benign:
        names = listing(subject.class_names, 30)
        raise PrunelabError(f"No class is called benign or normal. Use `--benign` to name one of {names}.")
    if not subject.data.has_classes(val):
        raise PrunelabError(
            "The false-alarm rate is set on validation data, which has no labels. Give some that has with "
            "`--val`, or take the threshold out with `prune --false-alarms none`."
        )
    alarms = Alarms.of(val, benign, rate)
    if alarms.is_benign.all():
        warn("The validation data has no attacks, so nothing can be chosen by its detection.")
    # This refuses a model that has no bias to hold the threshold.
    LastBias(subject.model, subject.example, benign)
    return alarms
