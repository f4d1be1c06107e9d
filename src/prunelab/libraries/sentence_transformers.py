"""The modules that sentence-transformers puts after an encoder, which are part of the model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunelab.support.errors import PrunelabError, listing

# The task `embed` judges the direction of the tokens' mean, which these poolings have too. So does Normalize.
MEANS = {"mean", "mean_tokens", "mean_sqrt_len_tokens"}


@dataclass(frozen=True)
class SentenceEmbedder:
    """A model whose embedding has the direction of the mean of its encoder's vectors."""

    max_length: int | None


def read_embedder(name: str, find: Callable[[str], str | None]) -> SentenceEmbedder | None:
    """Return None for a model without such modules, and refuse one whose embedding is more than the tokens' mean.

    `find` returns the path of one of the model's files, or None if it has no such file.
    """

    def read(file: str) -> Any:
        path = find(file)
        return {} if path is None else json.loads(Path(path).read_bytes())

    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in read("modules.json")]
    if modules in ([], [("Transformer", "")]):
        return None
    left_out = []
    for kind, folder in modules:
        if kind == "Pooling":
            modes = _pooling_modes(read(f"{folder}/config.json"))
            if len(modes) > 1 or modes[0] not in MEANS:
                left_out.append(f"Pooling by {' and '.join(modes)}")
        elif kind != "Normalize" and (kind, folder) != ("Transformer", ""):
            left_out.append(f"{kind} in {folder or 'its folder'}")
    encoder, whole = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
    if encoder.get("do_lower_case"):
        left_out.append("do_lower_case")
    if whole.get("truncate_dim"):
        left_out.append("truncate_dim")
    if (whole.get("prompts") or {}).get(whole.get("default_prompt_name")):
        left_out.append(f"the prompt {whole['default_prompt_name']!r}")
    if left_out:
        raise PrunelabError(
            f"{name} is a sentence-transformers model, and prunelab would leave out {listing(left_out)}. It takes an "
            "encoder whose embedding is the mean of its tokens. To prune the encoder alone, open it with "
            "transformers.AutoModel, and pass it from Python."
        )
    return SentenceEmbedder(encoder.get("max_seq_length"))


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    """Return the modes, which older versions store as a switch for each. Without any, the library takes the mean."""
    switches = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    modes = settings.get("pooling_mode") or switches or "mean"
    return [modes] if isinstance(modes, str) else modes
