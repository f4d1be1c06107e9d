"""Exporting a model as a folder or file of its own library, which is checked by opening it with that library."""

from dataclasses import replace
from pathlib import Path

from prunelab.artifact.artifact import processor_files
from prunelab.data.batch import Inputs, called
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.library import OpenedModel, Opening
from prunelab.libraries.registry import library_of, opener_of, unfiltered
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import quietly
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.deployed import Deployed
from prunelab.targets.writing import Written, largest_difference, require_same

CHECKED_TEXTS = ["A plain text, with Capitals and 123 digits.", "Καλημέρα, 世界 🙂 naïve"]


def write_library_folder(deployed: Deployed, kind: str, folder: Path, inputs: Inputs) -> Written:
    model, manifest, library = deployed.model, deployed.manifest, library_of(deployed.model)
    if library.format != kind:
        other = f"`--format {library.format}`" if library.format else "`--format onnx` or `--format pt2`"
        raise PrunelabError(
            f"`--format {kind}` is for that library's own models, and {manifest.base.name} is none. Use {other}, which "
            "needs no prunelab either."
        )
    remedy = "Prune the original with `--stock`, which keeps to the shapes that it can load, or use `--format onnx`."
    try:
        stock = library.stock(model)
    except PrunelabError as error:
        raise PrunelabError(f"{kind} cannot load this model. {error} {remedy}") from error

    texts = manifest.preprocessing if isinstance(manifest.preprocessing, TextPreprocessing) else None
    spec = manifest.base.model_copy(update={"processors": processor_files(manifest)})
    with explained("The model cannot be saved in its library's form"):
        saved = OpenedModel(stock, spec, True, {"shape": deployed.shape}, tokeniser=texts, classes=manifest.classes)
        name = library.save(replace(saved, edits=manifest.edits), folder)
    with explained("The export does not open, so nothing was written", remedy), quietly():
        opened = opener_of(name).open(name, Opening())

    if texts and not (opened.tokeniser and _tokens(opened.tokeniser) == _tokens(texts)):
        raise PrunelabError("The folder's tokeniser gives other tokens than the model's, so nothing was written.")
    scaled = deployed.scaled(inputs)
    again = unfiltered(opened.model.eval())
    found, expected = outputs_of(again, scaled), outputs_of(model, scaled)
    for key, output in expected.items():
        require_same(found[key], output)
    largest = max(largest_difference(found[key], output) for key, output in expected.items())
    return Written(lambda each: called(again, deployed.scaled(each)), largest, len(inputs))


def _tokens(texts: TextPreprocessing) -> list[list[int]]:
    ids: list[list[int]] = texts.encoded(CHECKED_TEXTS).kwargs["input_ids"].tolist()
    return ids
