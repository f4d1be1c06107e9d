"""A decoder with only the tokens that its texts need, and what each smaller vocabulary loses on other texts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from prunelab.artifact import Artifact, Model
from prunelab.data.tokenising import TextPreprocessing
from prunelab.data.vocabulary import Vocabulary
from prunelab.language.examples import Corpus, Encoded, Example, encoded
from prunelab.language.sensitivity import divergences
from prunelab.language.shapes import Shapes, rebuilt, token_tables
from prunelab.libraries.library import GENERATION_CONFIG, TOKENIZER_CONFIG, ProcessorFiles
from prunelab.structure.decoder import Decoder
from prunelab.structure.edits.kinds import KeepChannels, Selection
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.targets.text import Tokeniser

# The levels: for each token that the texts use, at most so many stay for the words that they lack.
SPARES = (4.0, 1.0, 0.25, 0.0)
# What a word loses when it is split anew is measured on texts of about so many tokens.
MEASURED_TOKENS = 2048
ID_SETTINGS = ("token_id", "suppress_tokens", "bad_words_ids")

# The ids that stay, in rising order.
Level: TypeAlias = list[int]


def trimmed(given: Artifact, examples: Sequence[Example]) -> tuple[Artifact, list[Level]]:
    """Return the model at the largest level, and each smaller level in its ids. All split these texts as before."""
    # A prompt's last token may be another when its answer follows.
    seen = [each.prompt for each in examples if each.prompt] + [(e.prompt or "") + (e.answer or "") for e in examples]
    seen += [each.answer for each in examples if each.prompt and each.answer] + [Tokeniser(given.manifest).end or ""]

    def level(model: Artifact, spare: float) -> Level:
        module: Any = model.model
        texts, table = _texts_of(model), module.get_input_embeddings().weight.detach().float().cpu().numpy()
        return Vocabulary(texts.tokenizer).needed_for(seen, texts.pad_id, table, spare)

    largest = with_only(given, level(given, SPARES[0]))
    by_size = {len(each): each for each in (level(largest, spare) for spare in SPARES[1:])}
    return largest, list(by_size.values())


def losses_of(levels: Sequence[Level], shapes: Shapes, val: Corpus) -> Tensor:
    """Return what each level adds to the divergence of a validation token.

    Few texts are split anew, so the loss for each added token is measured once, at the smallest level.
    """
    before = _by_example(val.texts)
    added, after = [], dict[Example, list[Encoded]]()
    for level in levels:
        texts = encoded(list(before), Tokeniser(with_only(shapes.given, level).manifest))
        after = _by_example([replace(each, ids=[level[number] for number in each.ids]) for each in texts])
        added.append(sum(max(_length(after[each]) - _length(before[each]), 0) for each in after))

    loss, pieces, tokens = 0.0, 0, 0
    for example, texts in after.items():
        more = _length(texts) - _length(before[example])
        if more > 0 and tokens < MEASURED_TOKENS:
            loss += _loss_between(shapes.decoder, Corpus(before[example]), Corpus(texts))
            pieces, tokens = pieces + more, tokens + _length(texts)
    taught = sum(len(each.ids) - each.start for each in val.texts)
    return torch.tensor(added, dtype=torch.float64) * max(loss, 0.0) / max(pieces, 1) / taught


def _by_example(texts: Sequence[Encoded]) -> dict[Example, list[Encoded]]:
    """Gather each example's windows. One that the data repeats counts once."""
    windows: dict[Example, dict[tuple[int, ...], Encoded]] = defaultdict(dict)
    for each in texts:
        windows[each.example][tuple(each.ids)] = each
    return {example: list(found.values()) for example, found in windows.items()}


def _length(texts: Sequence[Encoded]) -> int:
    return sum(len(each.ids) for each in texts)


def _loss_between(decoder: Decoder, before: Corpus, after: Corpus) -> float:
    """Return the summed divergence if only the prompt is split anew, and else how much less likely the answer is."""

    def taught(corpus: Corpus) -> tuple[Tensor, Tensor]:
        batches = corpus.batches(decoder.weight.device)
        states = torch.cat([decoder.states(each.ids)[each.taught] for each in batches])
        return states, torch.cat([each.targets[each.taught] for each in batches])

    def surprise(states: Tensor, targets: Tensor) -> float:
        parts = decoder.chunks(len(states))
        return sum(float(cross_entropy(decoder.logits(states[n]), targets[n], reduction="sum")) for n in parts)

    (old_states, old_targets), (new_states, new_targets) = taught(before), taught(after)
    if old_targets.equal(new_targets):
        return divergences(decoder, old_states, [new_states])[0] * len(old_targets)
    return surprise(new_states, new_targets) - surprise(old_states, old_targets)


def _texts_of(model: Model) -> TextPreprocessing:
    texts = model.preprocessing
    assert isinstance(texts, TextPreprocessing)
    return texts


def with_only(given: Model, kept: Level) -> Artifact:
    """Return the model with only these tokens in its tables and its tokeniser. It shares its layers' tensors."""
    model: Any = given.model
    manifest, texts, table = given.manifest, _texts_of(given), model.get_input_embeddings().weight
    axes = [(name, 0) for name in token_tables(model)]
    edit = KeepChannels(selections=(Selection.of(np.isin(np.arange(len(table)), kept), axes),))
    new_ids = {old: new for new, old in enumerate(kept)}
    files: ProcessorFiles = {name: dict(settings) for name, settings in manifest.base.processors.items()}
    files.get(TOKENIZER_CONFIG, {}).pop("added_tokens_decoder", None)
    files[GENERATION_CONFIG] = _renumbered(files.get(GENERATION_CONFIG, {}), new_ids)
    tokenizer = Vocabulary(texts.tokenizer).with_only(kept)
    fewer = manifest.with_fields(
        base=manifest.base.model_copy(update={"processors": files}),
        preprocessing=texts.model_copy(update={"tokenizer": tokenizer, "pad_id": new_ids[texts.pad_id]}),
    )
    config = _renumbered(manifest.base.config or {}, new_ids) | {"vocab_size": len(kept)}
    return rebuilt(Artifact(model, fewer), config, edit.apply(sharing_copy(model)).state_dict(), [edit])


def _renumbered(settings: dict[str, Any], new_ids: dict[int, int]) -> dict[str, Any]:
    """Give the settings that name tokens their new ids. Those that name a dropped token go."""

    def renumbered(value: Any) -> Any:
        if not isinstance(value, list):
            return new_ids.get(value)
        return [renumbered(each) for each in value if set(np.ravel(each).tolist()) <= new_ids.keys()] or None

    return {key: renumbered(value) if key.endswith(ID_SETTINGS) else value for key, value in settings.items()}
