"""`--set vocabulary=true`: the model that a method starts from has only the tokens that its texts need."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from prunelab.api.options import Options
from prunelab.api.subject import Subject
from prunelab.artifact import Manifest
from prunelab.data import Samples, Splits
from prunelab.data.signature import Signature
from prunelab.data.texts import TextStore
from prunelab.data.tokenising import TextPreprocessing
from prunelab.data.vocabulary import Vocabulary
from prunelab.libraries.library import TOKENIZER_CONFIG, ProcessorFiles
from prunelab.libraries.registry import library_of
from prunelab.structure.edits.kinds import KeepChannels, Selection
from prunelab.structure.modules.running import all_close, outputs_of
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, explained

OPTION = "The option vocabulary"
CHECKED_TEXTS = 8


def with_fewer_tokens(subject: Subject, splits: Splits, manifest: Manifest, options: Options) -> Subject:
    """Return the subject with a smaller embedding table and tokeniser, and that `manifest` with both.

    On the training and validation texts it gives the original's outputs.
    """
    texts, signature = manifest.preprocessing, manifest.signature
    if not (isinstance(texts, TextPreprocessing) and isinstance(splits.train.store, TextStore) and signature):
        raise PrunelabError(f"{OPTION} needs a model with its tokeniser, and texts for data.")
    if options.metric or options.val_metric:
        raise PrunelabError(f"{OPTION} changes the tokens' ids, which a metric of your own cannot know. Leave one out.")
    vocabulary = Vocabulary(texts.tokenizer)
    seen = texts.prompted([*_texts_of(splits.train), *_texts_of(splits.val)])
    tables = _token_tables(subject.model, max(vocabulary.tokens) + 1)
    rows = next(iter(tables.values())).weight.detach().float().cpu().numpy()
    kept = vocabulary.needed_for([*seen, *library_of(subject.model).usual_texts(subject.model)], texts.pad_id, rows)

    edit = _keeping_rows(tables, kept)
    fewer = texts.model_copy(update={"tokenizer": vocabulary.with_only(kept), "pad_id": kept.index(texts.pad_id)})
    # The tokeniser's settings may list the special tokens by their old ids too.
    files: ProcessorFiles = {name: dict(settings) for name, settings in manifest.base.processors.items()}
    files.get(TOKENIZER_CONFIG, {}).pop("added_tokens_decoder", None)
    manifest = manifest.with_fields(
        base=manifest.base.model_copy(update={"processors": files}),
        edits=(*manifest.edits, edit),
        preprocessing=fewer,
        signature=_with_ids_below(signature, len(kept)),
    )
    model = edit.apply(sharing_copy(subject.model))
    with explained(f"{OPTION} does not work for this model"):
        before = outputs_of(subject.model, texts.encoded(seen[:CHECKED_TEXTS]).to(subject.device))
        if not all_close(outputs_of(model, fewer.encoded(seen[:CHECKED_TEXTS]).to(subject.device)), before):
            raise ValueError("its outputs depend on the tokens' ids, as those of a head that predicts tokens do")
    note(f"The vocabulary keeps {len(kept):,} of {len(vocabulary.tokens):,} tokens.")
    return replace(subject, model=model, manifest=manifest)


def _texts_of(samples: Samples) -> list[str | tuple[str, ...]]:
    store = samples.store
    assert isinstance(store, TextStore)
    return replace(store, texts=[store.texts[row] for row in samples.rows.tolist()]).inputs()


def _token_tables(model: nn.Module, tokens: int) -> dict[str, nn.Embedding]:
    """Return, by name, the table of the tokens' embeddings, and any others that share its weight."""
    tables = {name: each for name, each in model.named_modules() if isinstance(each, nn.Embedding)}
    # A Hugging Face model says which it is. Of any other, it is the longest.
    modules: list[Any] = list(model.modules())
    stated = [each.get_input_embeddings() for each in modules if hasattr(each, "get_input_embeddings")][:1]
    table = max(tables.values(), key=lambda each: (each in stated, each.num_embeddings), default=None)
    if table is None or table.num_embeddings < tokens:
        raise PrunelabError(f"{OPTION} finds no nn.Embedding with a row for each token.")
    return {name: each for name, each in tables.items() if each.weight is table.weight}


def _keeping_rows(tables: dict[str, nn.Embedding], kept: list[int]) -> KeepChannels:
    name, table = next(iter(tables.items()))
    sizes: dict[str, int | tuple[int, ...]] = {"num_embeddings": len(kept)}
    if table.padding_idx is not None:
        sizes["padding_idx"] = min(int(np.searchsorted(kept, table.padding_idx)), len(kept) - 1)
    rows = Selection.of(np.isin(np.arange(table.num_embeddings), kept), [(f"{name}.weight", 0)])
    return KeepChannels(selections=(rows,), attributes=dict.fromkeys(tables, sizes))


def _with_ids_below(signature: Signature, count: int) -> Signature:
    ids = signature.tensors["input_ids"]
    within = ids.model_copy(update={"low": min(ids.low, count - 1), "high": min(ids.high, count - 1)})
    return signature.model_copy(update={"tensors": signature.tensors | {"input_ids": within}})
