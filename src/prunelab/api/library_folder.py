"""Exporting a model as a folder of its own library, which is checked by opening it with that library."""

from pathlib import Path

from prunelab.artifact.artifact import processor_files
from prunelab.data.batch import Inputs, called
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.library import OpenedModel, Opening
from prunelab.libraries.registry import library_of, opener_of
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import quietly
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.deployed import Deployed
from prunelab.targets.writing import Written, largest_difference, require_same

CHECKED_TEXTS = ["A plain text, with Capitals and 123 digits.", "Καλημέρα, 世界 🙂 naïve"]


def write_library_folder(deployed: Deployed, folder: Path, inputs: Inputs) -> Written:
    model, manifest, library = deployed.model, deployed.manifest, library_of(deployed.model)
    if library.format is None:
        raise PrunelabError(
            f"`--format transformers` is for Hugging Face models that were pruned with `--stock`, and "
            f"{manifest.base.name} is none. Use `--format onnx` or `--format pt2`, which need no prunelab either."
        )
    remedy = "Prune the original with `--stock`, which keeps to the shapes that it can load, or use `--format onnx`."
    try:
        stock = library.stock(model)
    except PrunelabError as error:
        raise PrunelabError(f"transformers cannot load this model. {error} {remedy}") from error

    texts = manifest.preprocessing if isinstance(manifest.preprocessing, TextPreprocessing) else None
    spec = manifest.base.model_copy(update={"processors": processor_files(manifest)})
    with explained("The model cannot be saved in its library's form"):
        name = library.save(OpenedModel(stock, spec, True, tokeniser=texts, classes=manifest.classes), folder)
    with explained("The folder does not open, so nothing was written", remedy), quietly():
        opened = opener_of(name).open(name, Opening())

    if texts and not (opened.tokeniser and _tokens(opened.tokeniser) == _tokens(texts)):
        raise PrunelabError("The folder's tokeniser gives other tokens than the model's, so nothing was written.")
    scaled = deployed.scaled(inputs)
    found, expected = outputs_of(opened.model.eval(), scaled), outputs_of(model, scaled)
    for key, output in expected.items():
        require_same(found[key], output)
    largest = max(largest_difference(found[key], output) for key, output in expected.items())
    return Written(lambda each: called(opened.model, deployed.scaled(each)), largest, len(inputs))


def _tokens(texts: TextPreprocessing) -> list[list[int]]:
    ids: list[list[int]] = texts.encoded(CHECKED_TEXTS).kwargs["input_ids"].tolist()
    return ids
