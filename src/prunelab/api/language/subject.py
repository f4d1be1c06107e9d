"""A model that generates, bound to its texts and to its target."""

from dataclasses import dataclass, replace
from os import PathLike

import torch
from torch import nn

from prunelab.api.leaks import check_validation, unseen_test
from prunelab.api.load_model import load_model
from prunelab.api.options import Options
from prunelab.api.reading import ModelLike, manifest_of
from prunelab.api.session import Session
from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import ArrayPreprocessing, Data, DataLike, Samples, SplitRecord, Splits, split
from prunelab.data.tokenising import is_tokeniser
from prunelab.language.examples import Example, examples_of
from prunelab.language.figures import affordable, with_answers
from prunelab.libraries.checkpoints import require_finite
from prunelab.libraries.configurations import storable_config
from prunelab.libraries.decoders import require_decoder
from prunelab.libraries.library import ModelSpec
from prunelab.libraries.transformers import with_tokenizer
from prunelab.structure.modules.tensors import named_tensors, replace_tensors, sharing_copy
from prunelab.support import distributed
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.llama_cpp.target import LlamaCpp
from prunelab.targets.text import TextTarget, Tokeniser
from prunelab.targets.transformers import Transformers
from prunelab.tasks import Generate

# Unless `--limit` says otherwise, a test takes as long as reading so many tokens.
TESTED_TOKENS = 2**15
# The keywords that mean nothing for such a model.
UNUSED = ("robustness", "baselines", "benign", "false_alarms", "unfamiliar", "val_metric", "per_phase")


def opened(
    model: ModelLike, preprocessing: object = None, device: torch.device | None = None, reads_texts: bool = True
) -> Artifact:
    """Return the model with its tokeniser, in a copy that shares its tensors, or has them on the `device`."""
    if isinstance(model, str | PathLike):
        model = load_model(model)
    module = model.model if isinstance(model, Artifact) else model
    require_decoder(module.config, type(module).__name__)
    manifest = manifest_of(model)
    if is_tokeniser(preprocessing):
        own = with_tokenizer(module, preprocessing, trained=True)
        assert own.tokeniser
        manifest = Manifest(base=own.spec, preprocessing=own.tokeniser, task=Generate.name)
    elif manifest is None and not reads_texts:
        spec = ModelSpec(name=type(module).__name__, config=storable_config(module.config))
        manifest = Manifest(base=spec, preprocessing=ArrayPreprocessing())
    elif manifest is None or (reads_texts and manifest.preprocessing.kind != "text"):
        remedy = "Save it in the model's folder." if isinstance(model, Artifact) else "Pass it as preprocessing=."
        raise PrunelabError(f"A model that generates needs its tokeniser. {remedy}")
    if isinstance(model, Artifact) and not model.trained:
        warn(f"{manifest.base.name} has no weights, so a random model is used. Give `--weights`.")
    copy = sharing_copy(module).eval()
    if device:
        replace_tensors(
            copy, {name: x.detach().to(device) for name, x in named_tensors(copy).items() if x.device != device}
        )
    require_finite(copy)
    return Artifact(copy, manifest)


def target_for(model: Artifact, options: Options, precision: NumberFormat) -> TextTarget:
    """Return the target that was named or that the precision needs, or else llama.cpp if it can run the model."""
    if options.timing.batch != 1:
        raise PrunelabError("A model that generates is timed on one prompt. Leave out the latency's batch.")
    if precision is NumberFormat.INT8:
        raise PrunelabError("A model that generates has no int8 form. Use `--precision q8_0`.")
    kind = LlamaCpp if options.target is None else options.chosen_target
    if not issubclass(kind, TextTarget):
        raise PrunelabError(f"{kind.name} does not run a model that generates. Use `--target llama.cpp`.")
    if precision not in kind.precisions:
        raise PrunelabError(f"{kind.name} does not run {precision}. Use `--target llama.cpp`.")
    target = kind(options.timing)
    try:
        target.require_runs(model)
    except PrunelabError as error:
        if options.target is not None or precision.is_quantised:
            raise
        note(f"The figures are from transformers. {error}")
        return Transformers(options.timing)
    return target


def require_suited(options: Options) -> None:
    for name in UNUSED:
        if getattr(options, name):
            raise PrunelabError(f"The setting {name} does not apply to a model that generates. Leave it out.")
    if distributed.world_size() > 1:
        raise PrunelabError("A model that generates is pruned by one process. Start it without torchrun.")


@dataclass(frozen=True)
class TextSubject:
    """`given` is the model as the caller has it, and `model` shares its tensors on the session's device."""

    given: nn.Module
    model: Artifact
    data: Data
    options: Options

    @classmethod
    def of(cls, session: Session, model: ModelLike, data: DataLike) -> "TextSubject":
        options = session.options
        require_suited(options)
        dataset = session.read([model], data)
        model = load_model(model, seed=options.seed) if isinstance(model, str | PathLike) else model
        own = opened(model, options.preprocessing, session.device)
        return cls(model.model if isinstance(model, Artifact) else model, own, dataset, options)

    @property
    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self.model.manifest)

    def split(self) -> tuple[Splits, "TextSubject"]:
        """Return the splits, and the subject whose manifest records them."""
        data, manifest = self.data, self.model.manifest
        record = self._remembered()
        if record is None:
            planned = SplitRecord.plan(data, data.main.fingerprint(), self.options.seed)
            record = planned.without_copies_of_held_parts(data)
            manifest = manifest.with_fields(splits=(*manifest.splits, record))
        splits = split(data, record)
        splits = replace(splits, test=unseen_test(data, splits, record))
        check_validation(data, splits, learns=False)
        if not data.test:
            warn(
                f"The test samples come out of {data.source}. If the model was trained on them, the figures are too "
                "good. Name unseen data with `--test`."
            )
        return splits, replace(self, model=replace(self.model, manifest=manifest))

    def test_samples(self) -> Samples:
        """Return the data's test part; else what the model's pruning held out; else all of the data."""
        if self.data.test or not self._remembered():
            return self.data.test or self.data.main
        return self.split()[0].test

    def tested(self, samples: Samples) -> list[Example]:
        """Return the examples to test on. The model writes the answers that are missing."""
        limit, seed = self.options.limit, self.options.seed
        examples = examples_of(samples.limited(limit, seed), self.tokeniser)
        if limit:
            return with_answers(self.model, examples)
        chosen = affordable(self.model, examples, TESTED_TOKENS, seed)
        if len(chosen) < len(examples):
            note(f"The test takes {len(chosen):,} of the {len(examples):,} examples. `--limit` says how many.")
        return chosen

    def _remembered(self) -> SplitRecord | None:
        fingerprint = self.data.main.fingerprint()
        return next((each for each in self.model.manifest.splits if each.fingerprint == fingerprint), None)
