"""A decoder with only the tokens that its texts need, in its embeddings, its head and its tokeniser."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prunelab.artifact import Artifact
from prunelab.data.tokenising import TextPreprocessing
from prunelab.data.vocabulary import Vocabulary
from prunelab.language.examples import Example
from prunelab.language.shapes import rebuilt
from prunelab.libraries.library import GENERATION_CONFIG, TOKENIZER_CONFIG, ProcessorFiles
from prunelab.structure.edits.kinds import KeepChannels, Selection
from prunelab.structure.modules.tensors import named_tensors, sharing_copy
from prunelab.support.console import note
from prunelab.targets.text import Tokeniser

# Each token costs a row of the head for every token that is written, so few stay for words that the texts lack.
SPARE_FOR_EACH_USED = 0.25
ID_SETTINGS = ("token_id", "suppress_tokens", "bad_words_ids")


def with_fewer_tokens(given: Artifact, examples: Sequence[Example]) -> Artifact:
    """Return the model for texts like these. It shares its layers' tensors, and splits these texts as before."""
    model: Any = given.model
    manifest, texts = given.manifest, given.preprocessing
    assert isinstance(texts, TextPreprocessing)
    vocabulary, table = Vocabulary(texts.tokenizer), model.get_input_embeddings().weight
    # A prompt's last token may be another when its answer follows.
    seen = [each.prompt for each in examples if each.prompt] + [(e.prompt or "") + (e.answer or "") for e in examples]
    seen += [each.answer for each in examples if each.prompt and each.answer] + [Tokeniser(manifest).end or ""]
    rows = table.detach().float().cpu().numpy()
    kept = vocabulary.needed_for(seen, texts.pad_id, rows, SPARE_FOR_EACH_USED)
    note(f"The vocabulary keeps {len(kept):,} of {len(vocabulary.tokens):,} tokens.")

    owners = {id(each) for each in (table, *model.get_output_embeddings().parameters())}
    axes = [(name, 0) for name, each in named_tensors(model).items() if id(each) in owners]
    edit = KeepChannels(selections=(Selection.of(np.isin(np.arange(len(table)), kept), axes),))
    new_ids = {old: new for new, old in enumerate(kept)}
    files: ProcessorFiles = {name: dict(settings) for name, settings in manifest.base.processors.items()}
    files.get(TOKENIZER_CONFIG, {}).pop("added_tokens_decoder", None)
    files[GENERATION_CONFIG] = _renumbered(files.get(GENERATION_CONFIG, {}), new_ids)
    fewer = given.with_fields(
        base=manifest.base.model_copy(update={"processors": files}),
        preprocessing=texts.model_copy(
            update={"tokenizer": vocabulary.with_only(kept), "pad_id": new_ids[texts.pad_id]}
        ),
    )
    config = _renumbered(manifest.base.config or {}, new_ids) | {"vocab_size": len(kept)}
    return rebuilt(fewer, config, edit.apply(sharing_copy(model)).state_dict(), [edit])


def _renumbered(settings: dict[str, Any], new_ids: dict[int, int]) -> dict[str, Any]:
    """Give the settings that name tokens their new ids. Those that name a dropped token go."""

    def renumbered(value: Any) -> Any:
        if not isinstance(value, list):
            return new_ids.get(value)
        return [renumbered(each) for each in value if set(np.ravel(each).tolist()) <= new_ids.keys()] or None

    return {key: renumbered(value) if key.endswith(ID_SETTINGS) else value for key, value in settings.items()}
