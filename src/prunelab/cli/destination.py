"""The `--out` of `train`, `prune` and `frontier`, with the checkpoints beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from prunelab.api.keywords import RUNNING
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError

if TYPE_CHECKING:
    from prunelab.api.frontier_folder import FrontierResult
    from prunelab.api.results import Result
    from prunelab.artifact import Artifact


@dataclass(frozen=True)
class Destination:
    out: Annotated[Path, Option(help="The folder to write.")]
    force: Annotated[bool, Option("--force", help="Replace an earlier result.", rich_help_panel=RUNNING)] = False
    distributed: Annotated[
        bool, Option(help="Share the work with the other processes that torchrun started.", rich_help_panel=RUNNING)
    ] = True

    @property
    def checkpoints(self) -> Path:
        out = self.out.expanduser().resolve()
        return out.with_name(f"{out.name}.checkpoint")

    @contextmanager
    def claimed(self, *inputs: object) -> Iterator[None]:
        """Lock the folder on rank 0, and join the processes that `torchrun` started."""
        from prunelab.support.distributed import joined, only_on_rank_zero, rank

        with joined(self.distributed):
            try:
                with only_on_rank_zero(lambda: self._locked(inputs)):
                    yield
            except PrunelabError as error:
                if rank():
                    raise PrunelabError(f"On rank {rank()}: {error}") from error
                raise

    @contextmanager
    def _locked(self, inputs: tuple[object, ...]) -> Iterator[None]:
        from prunelab.api.session import discard_checkpoints
        from prunelab.artifact.folder import claimed

        with claimed(self.out.expanduser(), self.force, inputs):
            try:
                yield
            except KeyboardInterrupt:
                note("Stopped. The same command goes on from the last checkpoint.")
                raise
            finally:
                discard_checkpoints(self.checkpoints, only_if_empty=True)

    def with_room_for(self, artifact: "Artifact") -> "Artifact":
        """Check that the disk has room for the artifact, and return it."""
        from prunelab.support.distributed import on_rank_zero
        from prunelab.support.files import require_writable

        size = sum(tensor.nbytes for tensor in artifact.model.state_dict().values())
        on_rank_zero(lambda: require_writable(self.out.expanduser(), size))
        return artifact

    def save(self, result: "Result | FrontierResult") -> None:
        """Save the result and discard the checkpoints. Any rank but 0 has nothing to write or print, and exits."""
        from prunelab.api.session import discard_checkpoints
        from prunelab.support.distributed import rank

        if rank():
            raise Exit
        note(f"Saved {result.save(self.out, force=self.force)}")
        discard_checkpoints(self.checkpoints)
