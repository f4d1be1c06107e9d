"""The `--out` of `train`, `prune` and `frontier`, with the checkpoints beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from prunelab.console import note

if TYPE_CHECKING:
    from prunelab.artifact import Artifact
    from prunelab.pipeline.frontier_folder import FrontierResult
    from prunelab.pipeline.results import Result


@dataclass(frozen=True)
class Destination:
    out: Annotated[Path, Option(help="The folder to write.")]
    force: Annotated[bool, Option("--force", help="Replace an earlier result.")] = False
    checkpoint_every: Annotated[
        float | None, Option(metavar="SECONDS", help="Default: 10, or more for a model that is slow to save.")
    ] = None

    @property
    def _checkpoints(self) -> Path:
        out = self.out.expanduser().resolve()
        return out.with_name(f"{out.name}.checkpoint")

    @contextmanager
    def claimed(self, *inputs: object) -> Iterator[None]:
        from prunelab.artifact.folder import claimed
        from prunelab.pipeline.resuming import discard_checkpoints

        with claimed(self.out.expanduser(), self.force, inputs):
            try:
                yield
            except KeyboardInterrupt:
                note("Stopped. The same command goes on from the last checkpoint.")
                raise
            finally:
                discard_checkpoints(self._checkpoints, only_if_empty=True)

    def settings(self) -> dict[str, Any]:
        return {"checkpoint": self._checkpoints, "checkpoint_every": self.checkpoint_every}

    def with_room_for(self, artifact: "Artifact") -> "Artifact":
        from prunelab.files import require_writable

        require_writable(self.out.expanduser(), sum(tensor.nbytes for tensor in artifact.model.state_dict().values()))
        return artifact

    def save(self, result: "Result | FrontierResult") -> None:
        from prunelab.pipeline.resuming import discard_checkpoints

        note(f"Saved {result.save(self.out, force=self.force)}")
        discard_checkpoints(self._checkpoints)
