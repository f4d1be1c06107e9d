"""The tasks by name, and the one that a model has if none is named."""

from dataclasses import replace
from typing import Any, cast

from torch import nn

from prunelab.data.batch import Inputs
from prunelab.libraries.huggingface import has_softmax, head_of
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import WEIGHT_LAYERS, record_calls
from prunelab.support.errors import PrunelabError, unknown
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
TORCHVISION_HEADS = ("fc", "classifier", "head", "heads")


def find_task(task: str | Task | None) -> Task | None:
    if task is None or isinstance(task, Task):
        return task
    if not isinstance(task, str):
        raise PrunelabError(f"A task is a name or an instance of prunelab.Task, not {task!r}.")
    if (key := task.strip().lower()) not in TASKS:
        raise unknown("task", task, TASKS)
    return TASKS[key]


def usual_task(model: nn.Module, outputs: Outputs, classifies: bool = False) -> Task:
    """Return the task that the model's library gives it. `classifies` says that labels or an artifact name classes.

    The outputs' shape can rule a classifier out, and never makes one: a regression has the same.
    """
    if (head := head_of(model)) is not None:
        task = BY_HEAD.get(head, Match())
        return Match() if isinstance(task, Classify) and not has_softmax(model) else task
    first, *others = outputs.values()
    could_be = not others and first.ndim == 2 and first.shape[1] > 1
    return Classify() if could_be and (classifies or "logits" in outputs or _has_class_head(model)) else Match()


def _has_class_head(model: nn.Module) -> bool:
    """Tell whether the model is a classifier of timm's, torchvision's or prunelab's own, with its head still on."""
    home = type(model).__module__
    if home.startswith("timm.") and hasattr(model, "get_classifier"):
        # A distilled model has two heads.
        found = cast(Any, model).get_classifier()
        heads = list(found) if isinstance(found, tuple) else [found]
    elif home.startswith("torchvision.models."):
        heads = [child for name, child in model.named_children() if name in TORCHVISION_HEADS]
    else:
        return home.startswith("prunelab.libraries.")
    return any(isinstance(layer, WEIGHT_LAYERS) for head in heads if head is not None for layer in head.modules())


def fitted_to(task: Task, model: nn.Module, inputs: Inputs, outputs: Outputs) -> Task:
    """Return the task with what the model says about its outputs, and they themselves do not."""
    if isinstance(task, Match) and not has_softmax(model):
        return replace(task, classifies=False)
    if isinstance(task, Classify) and not task.axis and (scores := outputs[task.counted(outputs)[0]]).ndim > 2:
        layers = [call.module for call in record_calls(model, inputs) if isinstance(call.module, WEIGHT_LAYERS)]
        # Its own axis, or the other if the model then transposes.
        axes = (-1, 1) if scores.ndim == 3 and layers and isinstance(layers[-1], nn.Linear) else (1, -1)
        classes = getattr(layers[-1], "out_channels", len(layers[-1].weight)) if layers else None
        return replace(task, axis=next((axis for axis in axes if scores.shape[axis] == classes), None))
    return task
