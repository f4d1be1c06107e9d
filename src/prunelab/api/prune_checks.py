"""What `prune` says and refuses once it has the model and the data, before any work."""

from prunelab.api.checks import require_class_labels
from prunelab.api.request import Request
from prunelab.api.settings import PruneSettings
from prunelab.api.subject import Subject
from prunelab.methods import METHODS, Problem
from prunelab.structure.graph.capturing import capture
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget


def check_task(subject: Subject, settings: PruneSettings) -> None:
    """Say what the task is, and refuse a method or a recovery that needs more than it has."""
    request, signature = settings.request, subject.given.manifest.signature
    method = request.method
    note(f"Task: {subject.task.name}" + (f", measured at {signature.describe()}" if signature else ""))
    others = ", ".join(each.name for each in METHODS.values() if each.any_task)
    if not method.any_task:
        if not subject.is_plain:
            raise PrunelabError(
                f"{method.name} needs class labels, and a classifier of one tensor with one output. For any other "
                f"model use {others}."
            )
        require_class_labels(subject.data, f"{method.name} needs class labels. These methods do not: {others}.")
    lacks = not subject.has_classes(subject.data.main) or (request.recovery == "tofd" and not subject.is_plain)
    if settings.schedule.trains and request.recovery != "distill" and lacks:
        raise PrunelabError(
            f"`--recovery {request.recovery}` needs class labels and a classifier. Use `--recovery distill`."
        )


def check_start(subject: Subject, request: Request, untrained: bool) -> None:
    """Refuse what these weights cannot be pruned with, and warn of what may make the figures mislead."""
    base = subject.given.manifest.base
    if subject.has_new_head and not untrained:
        raise PrunelabError(f"The head of {base.name} is new, and its weights are random. Train the model first.")
    if untrained and request.recovery != "labels":
        raise PrunelabError(f"`--recovery {request.recovery}` learns from an original that is untrained. Use labels.")
    if request.repair:
        # Some methods do without the graph, and would only find it missing after all their work.
        capture(subject.model, subject.example)
    if not (untrained or subject.given.trained or subject.bare or base.custom):
        warn(f"{base.name} has no weights, so a random model is pruned. Give `--weights`, or train it.")
    if not untrained:
        subject.warn_if_test_samples_may_be_known()
    if request.max_drop is not None and (untrained or subject.has_classes(subject.data.main)):
        check_validation_data(subject, untrained)


def checked_timer(problem: Problem, settings: PruneSettings) -> TimedTarget | None:
    """Refuse a model that the target cannot run, and return the target that will time the result, if one will."""
    request, timer, limits = settings.request, timer_for(problem.target), problem.budget.of_kind("latency")
    latency = settings.latency or request.searches_by_time
    if request.names_target or problem.precision == "int8":
        problem.target.check(problem.given.deployed(), problem.precision == "int8")
    # The time in another runtime says nothing about a microcontroller's.
    if (not latency or (latency == "auto" and problem.target.fully_integer)) and not limits:
        return None
    try:
        timer.check(problem.given.deployed(), int8=False)
    except PrunelabError as error:
        if latency != "auto" or limits:
            raise
        note(f"The speed-up will not be measured. {error}")
        return None
    return timer


def check_validation_data(subject: Subject, untrained: bool) -> None:
    if untrained:
        raise PrunelabError("`--max-drop` measures from the accuracy of a trained model. Train this one first.")
    first = next(iter(subject.given.manifest.provenance), {})
    was_trained = first.get("command") == "train" and first.get("steps")
    held_out = was_trained and first.get("data_fingerprint") == subject.data.main.fingerprint()
    if not subject.data.val and not held_out:
        warn(
            "The validation samples come out of the training data, and the model may have been trained on them. "
            "The drop on new data can then be larger or smaller. Name unseen data with `--val`."
        )
