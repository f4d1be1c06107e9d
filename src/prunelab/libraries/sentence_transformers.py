"""sentence-transformers: an encoder of `transformers`, and the modules that make one vector of its tokens' vectors.

Such a model is named as any `hf:` one is, or given as a `SentenceTransformer`. The modules stay the library's own.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from prunelab.data.batch import called
from prunelab.libraries.library import Library, ModelSpec, OpenedModel, Opening, Width
from prunelab.libraries.transformers import Transformers, file_finder, source_of, with_tokenizer
from prunelab.structure.modules.running import clone, close, device_of, evaluating
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, explained, from_extra, listing, validated
from prunelab.support.files import scratch_folder
from prunelab.tasks import Embed, Task
from prunelab.tasks.embed import Similarity

OUTPUT = "sentence_embedding"
Kind = Literal["Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"]
ACTIVATIONS = {"Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Softplus", "Mish"}
# prunelab's model must embed these as the library's does.
CHECKED_TEXTS = ["A Short Text.", "Another one, with more words than that, so that the first is padded."]
ENCODERS = Transformers()


class Settings(BaseModel, frozen=True, extra="forbid"):
    """All that a model has beside its encoder and its weights."""

    modules: tuple[tuple[Kind, dict[str, str | int | float | list[str] | None]], ...]
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity = "cosine"
    truncate_dim: PositiveInt | None = None
    do_lower_case: bool = False
    # The tokens of the default prompt, where the pooling leaves them out.
    skipped_tokens: NonNegativeInt = 0


class SentenceEncoder(nn.Module):
    """A module from the tokeniser's tensors to the `sentence_embedding`."""

    def __init__(self, encoder: nn.Module, head: list[nn.Module], settings: Settings) -> None:
        super().__init__()
        self.encoder, self.head, self.settings = encoder, nn.ModuleList(head), settings

    @property
    def config(self) -> Any:
        return self.encoder.config

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types).last_hidden_state
        return self.pooled(tokens, attention_mask)

    def pooled(self, tokens: Tensor, mask: Tensor) -> dict[str, Tensor]:
        if self.settings.skipped_tokens:
            # The library's own way branches on the mask's values, which no export can.
            mask = mask * (mask.cumsum(1) > self.settings.skipped_tokens)
        features = {"token_embeddings": tokens, "attention_mask": mask}
        for module in self.head:
            features = module(features)
        width = self.settings.truncate_dim
        return {OUTPUT: features[OUTPUT][:, :width] if width else features[OUTPUT]}


class SentenceTransformers(Library):
    # Only an artifact's spec has this. Users write `hf:`.
    prefix = "sentence-transformers:"
    format = Transformers.format
    has_published_weights = reads_texts = reads_raw_arrays = names_ports = True
    only_classifiers = False

    @property
    def forms(self) -> list[str]:
        return []

    def claims(self, name: str) -> bool:
        return ENCODERS.has_name(name) and len(_listed_modules(name)) > 1

    def open(self, name: str, opening: Opening) -> OpenedModel:
        name = ENCODERS.prefix + name.partition(":")[2]
        modules = _listed_modules(name)
        _require_known(name, [kind for kind, _ in modules])
        if modules[0][1]:
            raise PrunelabError(f"{name} keeps its encoder in {modules[0][1]}. Load it, and pass it from Python.")
        encoder = ENCODERS.open(name, replace(opening, task=Embed()))
        library = from_extra("sentence_transformers", "hf")
        with explained(f"Cannot open {name}"), silenced():
            own = library.SentenceTransformer(
                source_of(name), device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32}
            )
        own[0].model = encoder.model
        return _whole(own, name, encoder.trained)

    def takes_apart(self, model: nn.Module) -> bool:
        return any(_full_name(kind).startswith("sentence_transformers.") for kind in type(model).__mro__)

    def open_object(self, model: nn.Module, shape: Sequence[int] | None = None) -> OpenedModel:
        name = f"The {type(model).__name__}"
        if not isinstance(model, from_extra("sentence_transformers", "hf").SentenceTransformer):
            raise PrunelabError(f"{name} is no SentenceTransformer. Save it, and name its folder as hf:FOLDER.")
        _require_known(name, [_full_name(type(module)) for module in model.children()])
        return _whole(clone(model).float(), name, trained=True)

    def build(self, spec: ModelSpec) -> nn.Module:
        stored = dict(spec.config or {})
        encoder = ModelSpec(
            name=ENCODERS.prefix + spec.name.removeprefix(self.prefix), config=stored.pop("encoder", None)
        )
        settings = validated(Settings, stored, f"setting of {spec.name}:")
        with explained(f"Cannot build {spec.name} from its stored configuration"):
            head = [_module(kind, arguments) for kind, arguments in settings.modules]
        return SentenceEncoder(ENCODERS.build(encoder), head, settings)

    def made(self, model: nn.Module) -> bool:
        return isinstance(model, SentenceEncoder) or self.takes_apart(model)

    def task(self, model: Any) -> Task:
        return Embed(model.settings.similarity_fn_name)

    def completed(self, model: Any, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        tokens = next((each for each in outputs.values() if each.ndim == 3), None)
        if OUTPUT in outputs or tokens is None or mask is None:
            return outputs
        pooled: dict[str, Tensor] = model.pooled(tokens, mask.long())
        return pooled

    def usual_texts(self, model: Any) -> list[str]:
        return list(model.settings.prompts.values())

    def stock(self, model: Any) -> nn.Module:
        return SentenceEncoder(ENCODERS.stock(model.encoder), list(model.head), model.settings).train(model.training)

    def stock_widths(self, model: Any) -> list[Width]:
        widths = ENCODERS.stock_widths(model.encoder)
        return [{(f"encoder.{name}", axis): step for (name, axis), step in each.items()} for each in widths]

    def save(self, opened: OpenedModel, folder: Path) -> str:
        library = from_extra("sentence_transformers", "hf")
        model: Any = opened.model
        if opened.tokeniser is None:
            raise PrunelabError("The model has no tokeniser, which SentenceTransformer needs. Export its artifact.")
        head: list[Any] = [clone(each) for each in model.head]
        settings = model.settings
        for module in head:
            if hasattr(module, "linear"):
                module.in_features = module.linear.in_features
        with scratch_folder() as scratch, silenced():
            ENCODERS.save(replace(opened, model=model.encoder), scratch)
            encoder = _module_class("Transformer")(
                str(scratch), max_seq_length=opened.tokeniser.max_length, do_lower_case=settings.do_lower_case
            )
            for module in head:
                if hasattr(module, "pooling_mode"):
                    module.embedding_dimension = encoder.get_embedding_dimension()
            own = settings.model_dump(include={"prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"})
            library.SentenceTransformer(modules=[encoder, *head], device="cpu", **own).save(
                str(folder), create_model_card=False
            )
        return f"{ENCODERS.prefix}{folder}"


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _listed_modules(name: str) -> list[tuple[str, str]]:
    """Return the class and the folder of each module in the model's modules.json, if it has one."""
    with explained(f"Cannot open {name}", "Give a model's name on the Hugging Face hub, or its folder."), silenced():
        file = file_finder(name)("modules.json")
        return [(each["type"], each["path"]) for each in json.loads(Path(file).read_bytes())] if file else []


def _require_known(name: str, classes: list[str]) -> None:
    remote = [each for each in classes if not each.startswith("sentence_transformers.")]
    if remote:
        raise PrunelabError(
            f"{name} has the module {listing(remote)}, which is not one of sentence-transformers' own. It needs remote "
            "code, which prunelab never runs. Give a model whose modules are all the library's."
        )
    first, *others = [each.rpartition(".")[2] for each in classes] or [""]
    unknown = [kind for kind in others if kind not in get_args(Kind)] + [first] * (first != "Transformer")
    if unknown or "Pooling" not in others:
        lack = f"the module {listing(unknown)}" if unknown else "no Pooling"
        raise PrunelabError(f"{name} has {lack}. prunelab takes a Transformer, and then {listing(get_args(Kind))}.")


def _module_class(kind: str) -> Any:
    return getattr(from_extra("sentence_transformers.sentence_transformer.modules", "hf"), kind)


def _module(kind: Kind, arguments: dict[str, Any]) -> nn.Module:
    if kind == "Dense":
        activation = str(arguments["activation_function"]).rpartition(".")[2]
        if activation not in ACTIVATIONS:
            raise PrunelabError(
                f"A Dense module has the activation {activation}. Known are {listing(sorted(ACTIVATIONS), 10)}."
            )
        arguments = arguments | {"activation_function": getattr(nn, activation)()}
    module: nn.Module = _module_class(kind)(**arguments)
    return module


def _whole(own: Any, name: str, trained: bool) -> OpenedModel:
    """Return a `SentenceTransformer` as a `SentenceEncoder` that shares its weights, and gives the same vectors."""
    first, *head = own.eval().children()
    encoder = with_tokenizer(first.model, own.tokenizer, trained)
    assert encoder.tokeniser
    prompt = own.prompts.get(own.default_prompt_name) or ""
    texts = encoder.tokeniser.model_copy(update={"prompt": prompt})
    skipped = 0
    if prompt and not all(getattr(module, "include_prompt", True) for module in head):
        ids = texts.encoded([""]).kwargs["input_ids"][0].tolist()
        skipped = len(ids) - (ids[-1] in own.tokenizer.all_special_ids)
    fields = {key: getattr(own, key) for key in ("default_prompt_name", "similarity_fn_name", "truncate_dim")}
    fields |= {"prompts": {key: text or "" for key, text in own.prompts.items()}, "skipped_tokens": skipped}
    fields |= {"modules": [(type(each).__name__, each.get_config_dict()) for each in head]}
    settings = validated(Settings, fields | {"do_lower_case": first.do_lower_case}, f"setting of {name}:")
    # An artifact builds its modules from the settings, so these are made in the same way.
    twins = [_module(kind, arguments) for kind, arguments in settings.modules]
    for twin, module in zip(twins, head, strict=True):
        twin.load_state_dict(module.state_dict(), assign=True)
    model = SentenceEncoder(first.model, twins, settings).eval()

    with evaluating(model), silenced():
        found = called(model, texts.encoded(CHECKED_TEXTS).to(device_of(model)))[OUTPUT]
        expected = own.encode(CHECKED_TEXTS, convert_to_tensor=True, show_progress_bar=False)
    if not close(found, expected):
        raise PrunelabError(
            f"{name} has a setting that prunelab cannot follow, since the two give different embeddings. To prune "
            "its encoder alone, open that with transformers.AutoModel, and pass it from Python."
        )
    config = {"encoder": encoder.spec.config} | settings.model_dump(mode="json")
    spec = encoder.spec.model_copy(
        update={"name": SentenceTransformers.prefix + type(first.model).__name__, "config": config}
    )
    return OpenedModel(model, spec, trained, tokeniser=texts)
