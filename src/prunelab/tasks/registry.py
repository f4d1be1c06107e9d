"""The tasks by name."""

from prunelab.support.errors import PrunelabError, unknown
from prunelab.tasks.classify import Classify
from prunelab.tasks.detect import Detect
from prunelab.tasks.embed import Embed
from prunelab.tasks.generate import Generate
from prunelab.tasks.match import Match
from prunelab.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classify(), Detect(), Embed(), Generate(), Match())}


def find_task(task: str | Task | None) -> Task | None:
    if task is None or isinstance(task, Task):
        return task
    if not isinstance(task, str):
        raise PrunelabError(f"A task is a name or an instance of prunelab.Task, not {task!r}.")
    key = task.strip().lower()
    if key not in TASKS:
        raise unknown("task", task, TASKS)
    return TASKS[key]
