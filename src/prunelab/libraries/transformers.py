"""Hugging Face's `transformers`: `hf:NAME` on the hub, or `hf:FOLDER`. An artifact stores the class and its config."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from prunelab.data import ArrayPreprocessing, Batch, Preprocessing
from prunelab.data.tokenising import TextPreprocessing, is_tokeniser
from prunelab.libraries.configurations import (
    build_from,
    self_contained,
    stock_model,
    stock_widths,
    storable_config,
)
from prunelab.libraries.decoders import (
    own_type,
    require_decoder,
    require_memory,
    with_generation_files,
    with_generation_settings,
)
from prunelab.libraries.library import (
    PREPROCESSOR_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Library,
    ModelSpec,
    OpenedModel,
    Opening,
    ProcessorFiles,
    Width,
)
from prunelab.libraries.pretrained import download, require_only_new_head, stored_class_name, used_weights
from prunelab.libraries.processors import (
    image_fields,
    image_shape,
    processor_files,
    processor_settings,
    tokenizer_files,
)
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, explained, from_extra
from prunelab.tasks import Classify, Detect, Embed, Match, Task

# A name on the hub has a publisher or a hyphen, as a rule.
HUB_NAME = re.compile(r"\w[\w.-]*[/-][\w.-]+")
# By what follows "For" in the name of a model's class. Any other head is matched.
TASK_BY_HEAD: dict[str, Task] = {
    "": Embed(),
    "ObjectDetection": Match(only=("logits", "pred_boxes")),
    **{f"{kind}Classification": Classify() for kind in ("Sequence", "Token", "Image", "Audio", "AudioFrame", "Video")},
    **dict.fromkeys(("MaskedLM", "CTC", "SemanticSegmentation", "MultipleChoice"), Classify()),
}
WHOLE_INPUT_HEADS = ("SequenceClassification", "ImageClassification", "AudioClassification")
TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")
NAME_REMEDY = "Give a model's name on the Hugging Face hub, or its folder."


class Transformers(Library):
    prefix = "hf:"
    format = "transformers"
    has_published_weights = True
    reads_texts = True
    reads_colour = True
    reads_raw_arrays = True
    only_classifiers = False
    lists_classes = True
    names_ports = True

    def refuse_if_misnamed(self, name: str) -> None:
        if Path(name, "config.json").expanduser().is_file():
            raise PrunelabError(f"{name} is a Hugging Face model's folder, not an artifact. Write hf:{name}.")

    def hint(self, name: str) -> str:
        return f"For a Hugging Face model, write hf:{name}." if HUB_NAME.fullmatch(name) else ""

    def around_path(self, name: str) -> tuple[str, str, str]:
        return self.prefix, name.removeprefix(self.prefix), ""

    def open(self, name: str, opening: Opening) -> OpenedModel:
        """Open a model from the hub or a folder. For the task `embed` it is the encoder alone, whatever its head."""
        transformers = from_extra("transformers", "hf")
        source = source_of(name)
        with explained(f"Cannot open {name}", NAME_REMEDY), silenced():
            class_name = stored_class_name(name, source)
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            kind = getattr(transformers, class_name) if class_name else None
            if kind is None or (isinstance(opening.task, Embed) and not kind.__name__.endswith("EncoderModel")):
                kind = transformers.MODEL_MAPPING[type(config)]
            dtype: torch.dtype | str = torch.float32
            if kind.can_generate():
                require_decoder(config, f"{name}, a {kind.__name__},")
                dtype = own_type(config) if opening.wants_published_weights else dtype
                require_memory(kind, config, dtype, name)

            if opening.wants_published_weights:
                model, missing = download(kind, source, config, dtype)
            else:
                model, missing = build_from(kind, storable_config(config)), []
            opened = _with_preprocessing(model, source, file_finder(name), opening.pretrained)
            missing = used_weights(model, missing)
        if missing:
            require_only_new_head(name, model, missing, opening.new_head)
        opened = replace(opened, classes=self.class_names(model), has_new_head=bool(missing))
        return opened.with_weights(opening.checkpoint)

    def build(self, spec: ModelSpec) -> nn.Module:
        model = _rebuild(spec)
        # Some classes parametrise their weights, as wav2vec 2.0 does, and an artifact stores plain ones.
        return with_generation_settings(model, spec.processors) if self.generates(model) else plain_copy(model)

    def made(self, model: nn.Module) -> bool:
        """Count a user's subclass too, although only the library's own classes say what their outputs mean."""
        return any(
            kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
            for kind in type(model).__mro__
        )

    def recognise(self, model: nn.Module, known: ModelSpec, example: Tensor | None) -> ModelSpec:
        """Take the model's class and configuration, if they build the same layers and sizes again."""
        if _head_of(model) is not None:
            with suppress(PrunelabError), torch.random.fork_rng([]), parameters_on_meta():
                spec = _spec_of(model, known.processors)
                if _layers(_rebuild(spec)) == _layers(model):
                    return spec
        return known

    def wrap_processor(self, processor: Any, model: nn.Module) -> tuple[Preprocessing, ProcessorFiles] | None:
        config = getattr(model, "config", None)
        if hasattr(processor, "preprocess"):
            images = ArrayPreprocessing(**image_fields(processor, config, _detects(model)))
            images.image_processor()  # refuses one that cannot prepare images
            return images, processor_files(processor)
        if is_tokeniser(processor):
            files = tokenizer_files(processor)
            return TextPreprocessing.of(processor, config), files
        return None

    def ignored_inputs(self, model: nn.Module, batch: Batch) -> list[str]:
        """The library's models take any keyword, and ignore those that they do not know."""
        if _head_of(model) is None:
            return []
        known = {"token_type_ids", *inspect.signature(model.forward).parameters}
        return [key for key, value in batch.kwargs.items() if isinstance(value, Tensor | list) and key not in known]

    def task(self, model: nn.Module) -> Task | None:
        head = _head_of(model)
        if head is None:
            return None
        if _detects(model):
            labels = getattr(model.config, "id2label", {})
            return Detect(classes=tuple(str(labels[number]) for number in sorted(labels)), most_boxes=100)
        return TASK_BY_HEAD.get(head, Match()) if self.has_softmax(model) else Match()

    def fragile_parts(self, model: nn.Module) -> list[str]:
        """Name a detector's encoder, decoder and heads.

        The least change to the features moves objects between the queries. A least-squares fit then blurs them.
        """
        base: Any = getattr(model, "base_model", None)
        if not (_detects(model) and hasattr(base, "decoder")):
            return []
        parts = {part for name, part in base.named_children() if name in ("encoder", "decoder")}
        heads = {head for head in model.children() if head is not base}
        return [name for name, module in model.named_modules() if module in parts | heads]

    def has_softmax(self, model: nn.Module) -> bool:
        if not (_head_of(model) or "").endswith("Classification"):
            return True
        config: Any = model.config
        return config.problem_type in (None, "single_label_classification") and config.num_labels > 1

    def class_names(self, model: nn.Module) -> tuple[str, ...] | None:
        """Return the names of a classifier of whole inputs, or None if they repeat or are LABEL_0, LABEL_1, ..."""
        if not (_head_of(model) or "").endswith(WHOLE_INPUT_HEADS):
            return None
        labels = getattr(model.config, "id2label", None) or {}
        names = tuple(str(labels[number]) for number in sorted(labels))
        return names if len(set(names)) == len(names) > 1 and names[0] != "LABEL_0" else None

    def returns_loss(self, model: nn.Module, outputs: Outputs) -> bool:
        return _head_of(model) is not None and "loss" in outputs

    def require_found(self, name: str) -> None:
        with explained(f"Cannot open {name}", NAME_REMEDY), silenced():
            stored_class_name(name, source_of(name))

    def generates(self, model: nn.Module | str) -> bool:
        kind: Any = model
        if isinstance(model, str):
            # `open` says what is wrong with a name.
            kind = None
            with suppress(Exception), silenced():
                kind = getattr(from_extra("transformers", "hf"), stored_class_name(model, source_of(model)) or "")
        return kind is not None and bool(kind.can_generate())

    def stock(self, model: nn.Module) -> nn.Module:
        if _head_of(model) is None:
            raise PrunelabError(f"{type(model).__name__} is a class of your own, which transformers does not have.")
        return stock_model(model)

    def stock_widths(self, model: nn.Module) -> list[Width]:
        return [] if _head_of(model) is None else stock_widths(model)

    def save(self, opened: OpenedModel, folder: Path) -> str:
        model: Any = opened.model
        for name, settings in opened.spec.processors.items():
            (folder / name).write_text(json.dumps(settings, indent=1), encoding="utf-8")
        if opened.tokeniser:
            (folder / TOKENIZER).write_text(opened.tokeniser.tokenizer, encoding="utf-8")
            tokenizer = from_extra("transformers", "hf").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            for key in TOKEN_SETTINGS:
                # A smaller vocabulary has other ids.
                if getattr(model.config, key, None) is not None and getattr(tokenizer, key) is not None:
                    setattr(model.config, key, getattr(tokenizer, key))
        if opened.classes and len(opened.classes) == model.config.num_labels:
            model.config.id2label = dict(enumerate(opened.classes))
            model.config.label2id = {name: number for number, name in enumerate(opened.classes)}
        with silenced():
            model.save_pretrained(folder)
        return f"{self.prefix}{folder}"


def source_of(name: str) -> str:
    """Return what `from_pretrained` takes for a name."""
    source = name.removeprefix(Transformers.prefix)
    return str(Path(source).expanduser()) if Path(source).expanduser().exists() else source


def file_finder(name: str) -> Callable[[str], str | None]:
    """Return a function from the name of one of a model's files to its path, or to None if it has no such file."""
    cached_file = from_extra("transformers", "hf").utils.cached_file
    return partial(cached_file, source_of(name), _raise_exceptions_for_missing_entries=False)


def _head_of(model: nn.Module) -> str | None:
    """Return what follows "For" in the name of the model's class, or None for a class that a user wrote."""
    kind = type(model)
    return kind.__name__.partition("For")[2] if kind.__module__.startswith("transformers.models.") else None


def _detects(model: nn.Module) -> bool:
    """Tell whether it finds boxes of fixed classes, and not of those that a text names."""
    return _head_of(model) == "ObjectDetection" and not hasattr(model.config, "text_config")


# Stored configurations


def _spec_of(model: nn.Module, processors: ProcessorFiles) -> ModelSpec:
    name = Transformers.prefix + type(model).__name__
    return ModelSpec(name=name, config=storable_config(model.config), processors=processors)


def _rebuild(spec: ModelSpec) -> nn.Module:
    """Build a model with random weights from its stored configuration, by a class of the installed `transformers`."""
    if spec.config is None:
        raise PrunelabError(f"Unknown model {spec.name!r}. It is stored without its configuration.")
    transformers = from_extra("transformers", "hf")
    class_name = spec.name.removeprefix(Transformers.prefix)
    kind = getattr(transformers, class_name, None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise PrunelabError(f"transformers {transformers.__version__} has no model {class_name}. Upgrade it.")
    with explained(f"Cannot build {spec.name} from its stored configuration"), silenced():
        return build_from(kind, self_contained(spec.config))


def _layers(model: nn.Module) -> list[tuple[str, str, list[torch.Size]]]:
    """List each layer's name, type and shapes. A parametrised layer, as in wav2vec 2.0, counts as a plain one."""
    layers = []
    for name, module in model.named_modules():
        if "parametrizations" not in name:
            tensors = (getattr(module, key, None) for key in ("weight", "bias"))
            shapes = [tensor.shape for tensor in tensors if isinstance(tensor, Tensor)]
            layers.append((name, type_before_parametrizations(module).__name__, shapes))
    return layers


# Tokenisers and image processors


def with_tokenizer(model: Any, tokenizer: Any, trained: bool) -> OpenedModel:
    texts, files = TextPreprocessing.of(tokenizer, model.config, model.can_generate()), tokenizer_files(tokenizer)
    if model.can_generate():
        files = with_generation_files(files, model, tokenizer)
    return OpenedModel(model, _spec_of(model, files), trained, tokeniser=texts)


def _with_preprocessing(model: Any, source: str, find: Callable[[str], str | None], trained: bool) -> OpenedModel:
    """Return the model with the tokeniser or the processor that it was published with."""
    transformers = from_extra("transformers", "hf")
    if model.main_input_name == "input_ids":
        if not any(map(find, (TOKENIZER, TOKENIZER_CONFIG, "vocab.txt", "vocab.json"))):
            return OpenedModel(model, _spec_of(model, {}), trained)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        return with_tokenizer(model, tokenizer, trained)

    settings = processor_settings(find)
    if model.main_input_name != "pixel_values" or not (settings or model.config.model_type == "timm_wrapper"):
        files = {PREPROCESSOR_CONFIG: self_contained(settings)} if settings else {}
        return OpenedModel(model, _spec_of(model, files), trained)

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (ValueError, ImportError):
        # Tensors need no processor, so one that transformers lacks is refused only when an image needs it.
        settings = self_contained(settings)
        fields = {"processor": json.dumps(settings), "shape": image_shape(model.config)}
        return OpenedModel(model, _spec_of(model, {PREPROCESSOR_CONFIG: settings}), trained, fields)
    fields = image_fields(processor, model.config, _detects(model))
    return OpenedModel(model, _spec_of(model, processor_files(processor)), trained, fields)
