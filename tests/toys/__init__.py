"""The worked examples of docs/development.md. Each is in its registry only while its conformance suite runs."""

from tests.toys.cut import SkipDepthwise
from tests.toys.library import Gated
from tests.toys.metric import Concordance
from tests.toys.target import Exported
from tests.toys.task import Huber

TASKS = {task.name: task for task in (Huber(),)}
TARGETS = {target.name: target for target in (Exported,)}
DECISIONS = [SkipDepthwise]
LIBRARIES = {"gated": Gated()}
METRICS = [Concordance]
