"""Reading data in the way that the models' manifests record."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from torch import nn

from prunelab.api.checks import require_class_labels
from prunelab.artifact import Artifact, Manifest, Model, is_artifact
from prunelab.artifact.artifact import RETURNED
from prunelab.artifact.folder import MANIFEST
from prunelab.artifact.manifest import read_manifest
from prunelab.data import Data, DataLike, TableOptions, as_data
from prunelab.data.loading import without_labels
from prunelab.data.prompts import prompt_data
from prunelab.data.tokenising import TextPreprocessing, is_tokeniser
from prunelab.libraries.registry import library_named, library_of, names_generator, opener_of, require_model_name
from prunelab.support.errors import PrunelabError
from prunelab.tasks import Generate, Task
from prunelab.tasks.registry import find_task

ModelLike: TypeAlias = Artifact | nn.Module | str | PathLike[str]


def gather(
    models: Sequence[ModelLike | Model],
    data: DataLike,
    val: DataLike | None = None,
    test: DataLike | None = None,
    options: TableOptions | None = None,
    labels_optional: bool = False,
    preprocessing: object = None,
    task: str | Task | None = None,
) -> Data:
    """Read the data as these models' artifacts say that it must be; as texts if `preprocessing` is a tokeniser."""
    # How the data is read follows from the models, so a wrong name would be blamed on the data.
    for model in models:
        if isinstance(model, str | PathLike) and not is_artifact(Path(model).expanduser()):
            require_model_name(str(model))
    if any(generates(model, task) for model in models):
        if not labels_optional:
            raise PrunelabError("This is for classifiers, and the model generates text. Tune it with its own library.")
        asked = options or TableOptions()
        val, test = (None if part is None else prompt_data(part, asked) for part in (val, test))
        return as_data(prompt_data(data, asked), val, test)
    if labels_optional:
        data = without_labels(data) or data
    manifests = [manifest for manifest in map(manifest_of, models) if manifest]
    text_columns = _text_columns(models, manifests, preprocessing)
    # Two models may have read one file differently. The later reading stands for the file, and both count for new data.
    ways = [way for manifest in manifests for way in manifest.readings.values()]
    known = {str(number): way for number, way in enumerate(ways)}
    known |= {digest: way for manifest in manifests for digest, way in manifest.readings.items()}
    try:
        dataset = as_data(data, val, test, options, known, text_columns, labels_optional)
    except PrunelabError:
        # The data may suit the model that was meant.
        for model in models:
            if isinstance(model, str) and library_named(model):
                opener_of(model).require_found(model)
        raise
    if not labels_optional:
        require_class_labels(dataset, "This needs a class for each input.")
    reading = dataset.reading
    if reading and not dataset.test:
        ways = [manifest.readings[reading.digest] for manifest in manifests if reading.digest in manifest.readings]
        if len(set(map(_choice_of_rows, ways))) > 1:
            raise PrunelabError(
                f"The two models read {dataset.source} with different options, so each was trained on some of the "
                "other's test rows. Evaluate each by itself, or name separate data with `--test`."
            )
    return dataset


def generates(model: ModelLike | Model, task: str | Task | None = None) -> bool:
    """Say whether this is a model that generates text, and is to be used for that. Refuse that task for any other."""
    asked, manifest = find_task(task), manifest_of(model)
    if isinstance(model, Model | nn.Module):
        module = model.model if isinstance(model, Model) else model
        does = library_of(module).generates(module)
    elif manifest:
        does = manifest.generates
    else:
        does = isinstance(model, str) and names_generator(model)
    if isinstance(asked, Generate) and not does:
        raise PrunelabError("The task generate is for the causal language models of transformers, and this is none.")
    return does and (asked is None or isinstance(asked, Generate))


def _text_columns(
    models: Sequence[ModelLike | Model], manifests: list[Manifest], preprocessing: object
) -> tuple[str, ...] | None:
    """Return the columns in which a model last found its texts, () to look for them, or None if it takes none."""
    stored = [manifest.preprocessing for manifest in manifests]
    known = [each.columns for each in stored if isinstance(each, TextPreprocessing)]
    if known:
        return max(known)
    libraries = [library_named(model) for model in models if isinstance(model, str)]
    libraries += [
        library_of(each) for each in models if isinstance(each, nn.Module) and library_of(each).takes_apart(each)
    ]
    takes_texts = is_tokeniser(preprocessing) or any(library.reads_texts for library in libraries if library)
    return () if takes_texts else None


def _choice_of_rows(options: TableOptions) -> str:
    """Return those options that decide which rows are read and how they are split."""
    unrelated = {"ipv4_only", "rules", "use"}
    if not options.undersample:
        unrelated.add("seed")
    return options.model_dump_json(exclude=unrelated)


def manifest_of(model: ModelLike | Model) -> Manifest | None:
    if isinstance(model, Model):
        return model.manifest
    if isinstance(model, nn.Module):
        return RETURNED.get(model)
    if isinstance(model, str | PathLike) and is_artifact(Path(model).expanduser()):
        return read_manifest(Path(model).expanduser() / MANIFEST)
    return None
