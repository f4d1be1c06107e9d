"""What prune() says and refuses once it has the model and the data, before any work."""

from prunelab.console import note, warn
from prunelab.errors import PrunelabError
from prunelab.methods import METHODS
from prunelab.methods.job import Job
from prunelab.pipeline.checks import require_class_labels
from prunelab.pipeline.request import Request
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.subject import Subject
from prunelab.structure.graph.capturing import capture
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget


def check_task(subject: Subject, request: Request, schedule: Schedule) -> None:
    """Say what the task is, and refuse a method or a recovery that needs more than it has."""
    method, signature = request.method, subject.given.manifest.signature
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
    if schedule.trains and request.recovery != "distill" and lacks:
        raise PrunelabError(
            f"`--recovery {request.recovery}` needs class labels and a classifier. Use `--recovery distill`."
        )


def check_start(subject: Subject, request: Request, untrained: bool) -> None:
    base = subject.given.manifest.base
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


def checked_timer(job: Job, request: Request, latency: bool | str, is_named: bool) -> TimedTarget | None:
    """Refuse a model that the target cannot run, and give the target that will time the result, if one will."""
    timer = timer_for(job.target)
    if is_named or job.precision == "int8":
        job.target.check(job.deployed_original, job.precision == "int8")
    # The time in another runtime says nothing about a microcontroller's.
    if (not latency or (latency == "auto" and job.target.fully_integer)) and not request.latency_limits:
        return None
    try:
        timer.check(job.deployed_original, int8=False)
    except PrunelabError as error:
        if latency != "auto" or request.latency_limits:
            raise
        note(f"The speed-up will not be measured. {error}")
        return None
    return timer


def check_validation_data(subject: Subject, untrained: bool) -> None:
    if untrained:
        raise PrunelabError("`--max-drop` measures from the accuracy of a trained model. Train this one first.")
    first = next(iter(subject.given.manifest.provenance), {})
    held_out = (
        first.get("command") == "train"
        and first.get("steps")
        and first.get("data_fingerprint") == subject.data.main.fingerprint()
    )
    if not subject.data.val and not held_out:
        warn(
            "The validation samples come out of the training data, and the model may have been trained on them. "
            "The drop on new data can then be larger or smaller. Name unseen data with `--val`."
        )
