"""Baselines: a decision tree and gradient boosting, beside a model's measurement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from prunelab.api.subject import Subject
from prunelab.data import Splits
from prunelab.evaluation import Measurement
from prunelab.evaluation.baselines import Baselines
from prunelab.evaluation.detection import Alarms
from prunelab.evaluation.measurement import benign_among
from prunelab.support.errors import PrunelabError, unknown
from prunelab.targets.c.chain import chain_of
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed

NAMES = ("tree", "boosting")
# True stands for both.
BaselinesLike: TypeAlias = bool | str | Sequence[str]


def wanted_baselines(asked: BaselinesLike, subject: Subject, splits: Callable[[], Splits]) -> tuple[str, ...]:
    """Return the baselines' names, and refuse now what would fail after the work."""
    names = NAMES * asked if isinstance(asked, bool) else (asked,) if isinstance(asked, str) else tuple(asked)
    for name in set(names) - set(NAMES):
        raise unknown("baseline", name, NAMES)
    if not names:
        return ()
    if not subject.is_plain or len(subject.given.preprocessing.shape or ()) != 1:
        raise PrunelabError("`--baselines` is for classifiers of packets, tables and other rows of features.")
    parts = splits()
    if not (subject.data.has_classes(parts.train) and subject.data.has_classes(parts.val)):
        raise PrunelabError("The baselines learn from labels, and the data has none. Leave out `--baselines`.")
    if "tree" in names:
        flash_of(lambda: subject.deployed(subject.model), {}, int8=False)
    return names


def flash_of(deploy: Callable[[], Deployed], budget: Mapping[str, Any], int8: bool) -> float:
    """Return the bytes that the tree may take: the model's whole budget of flash, or else the size of its C."""
    if "flash" in budget.get("achieved", ()):
        return float(max(budget["achieved"]["flash"], budget["ceilings"]["flash"]))
    return CModel.of(deployed := deploy(), int8 and chain_of(deployed) is not None).flash


def with_baselines(
    measurement: Measurement,
    names: Sequence[str],
    subject: Subject,
    splits: Splits,
    flash: Callable[[], float],
    seed: int,
) -> Measurement:
    """Fit and measure the baselines, with the benign classes and the false-alarm rate of the subject's detector."""
    if not names:
        return measurement
    detector, known = subject.given.manifest.detector, subject.class_names
    classes = subject.data.classes or known
    benign = benign_among(known, detector.benign if detector else ())
    alarms = Alarms.of(splits.val, benign, detector.false_alarms) if detector and detector.false_alarms else None
    rivals = Baselines(subject.feed(splits.train), subject.feed(splits.val), len(known), alarms, seed)
    fitted = {name: rivals.tree(flash()) if name == "tree" else rivals.boosting() for name in names}
    found = {name: rivals.measured(each, subject.feed(splits.test), classes, benign) for name, each in fitted.items()}
    return replace(measurement, baselines=found)
