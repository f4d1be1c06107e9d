"""Opening an artifact. Nothing that it names is imported or run."""

from os import PathLike
from pathlib import Path

from torch import nn

from prunelab.artifact.artifact import Artifact
from prunelab.artifact.folder import MANIFEST, WEIGHTS, is_artifact
from prunelab.artifact.lineage import RETURNED
from prunelab.artifact.manifest import read_manifest
from prunelab.artifact.tensor_file import read_tensors
from prunelab.errors import PrunelabError, explained, first_line
from prunelab.files import require_inside
from prunelab.models import build, from_factory, mismatches, parameters_on_meta
from prunelab.structure.running import clone
from prunelab.structure.tensors import replace_tensors


def load(path: str | PathLike[str], base: nn.Module | str | None = None) -> Artifact:
    """Open an artifact folder. The model comes back on the CPU, in eval mode.

    An artifact of the user's own class needs `base`: an unpruned instance, which is copied, or
    "file.py:factory".
    """
    folder = Path(path).expanduser()
    if not is_artifact(folder):
        raise PrunelabError(f"{folder} is not an artifact: there is no {MANIFEST} in it.")
    manifest = read_manifest(folder / MANIFEST)
    if base is not None:
        model = (from_factory(base) if isinstance(base, str) else clone(base)).cpu()
    elif manifest.base.custom:
        raise PrunelabError(
            f"{folder} was made from your own model ({manifest.base.name}), and an artifact never runs code. "
            "Name the unpruned model with --base file.py:factory, or with base= in Python."
        )
    else:
        with parameters_on_meta():
            model = build(manifest.base)
    misfit = f"{folder} does not fit " + ("the base model given" if base is not None else "its own manifest")
    try:
        with parameters_on_meta():
            for edit in manifest.edits:
                model = edit.apply(model)
    except (PrunelabError, RuntimeError) as error:  # the second, for a layer too large to exist
        raise PrunelabError(f"{misfit}: {first_line(error)}.") from error

    def check(shapes: dict[str, tuple[int, ...]]) -> None:
        if problems := mismatches(model, shapes):
            raise PrunelabError(f"{misfit}: {problems}.")

    with explained(f"Cannot read {folder / WEIGHTS}", "It is missing or damaged; copy or make the artifact again."):
        require_inside(folder / WEIGHTS, folder)
        replace_tensors(model, read_tensors(folder / WEIGHTS, check))
    RETURNED[model] = manifest
    return Artifact(model.eval(), manifest)
