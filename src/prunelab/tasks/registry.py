"""The tasks by name, and the one that a model has if none is named."""

from torch import nn

from prunelab.errors import PrunelabError, unknown
from prunelab.models.huggingface import head_of
from prunelab.structure.outputs import Outputs
from prunelab.tasks.classify import Classify
from prunelab.tasks.embed import Embed
from prunelab.tasks.match import Match
from prunelab.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classify(), Embed(), Match())}
# By what follows "For" in the name of a Hugging Face model's class. Any other head is matched.
BY_HEAD: dict[str, Task] = {
    "": Embed(),
    "ObjectDetection": Match(only=("logits", "pred_boxes")),
    **{f"{kind}Classification": Classify() for kind in ("Sequence", "Token", "Image", "Audio", "AudioFrame", "Video")},
    **dict.fromkeys(("MaskedLM", "CTC", "SemanticSegmentation", "MultipleChoice"), Classify()),
}


def find_task(task: str | Task | None) -> Task | None:
    if task is None or isinstance(task, Task):
        return task
    if not isinstance(task, str):
        raise PrunelabError(f"A task is a name or an instance of prunelab.Task, not {task!r}.")
    if (key := task.strip().lower()) not in TASKS:
        raise unknown("task", task, TASKS)
    return TASKS[key]


def usual_task(model: nn.Module, outputs: Outputs) -> Task:
    if (head := head_of(model)) is not None:
        # One score is a regression, and several labels have a sigmoid each.
        has_softmax = getattr(model.config, "problem_type", None) in (None, "single_label_classification")
        task = BY_HEAD.get(head, Match())
        return Match() if isinstance(task, Classify) and (not has_softmax or outputs["logits"].shape[-1] == 1) else task
    first, *others = outputs.values()
    return Classify() if not others and first.ndim == 2 and first.shape[1] > 1 else Match()
