"""A tokeniser as a GGUF file states it.

llama.cpp's converter knows a tokeniser by a hash of its ids, so it refuses a trimmed one. Here one is known by how it
splits a text, which no trimming changes.
"""

import json
from typing import Any

from prunelab.data.vocabulary import BYTE
from prunelab.support.errors import PrunelabError, from_extra
from prunelab.targets.text import Tokeniser

ENDINGS, SPACES = "'s|'t|'re|'ve|'m|'ll|'d", r"\s+(?!\S)|\s+"
WORDS = rf"{ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{SPACES}"
LEAD, SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# By llama.cpp's name for each, the patterns that split a text in turn before its pieces are merged.
SPLITS = {
    "gpt-2": [WORDS],
    "smollm": [r"\p{N}", WORDS],
    "qwen2": [rf"(?i:{ENDINGS})|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|\s*[\r\n]+|{SPACES}"],
    "llama-bpe": [rf"(?i:{ENDINGS})|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|\s*[\r\n]+|{SPACES}"],
    "tekken": [rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS}[\r\n/]*|\s*[\r\n]+|{SPACES}"],
}
TELLING_TEXT = "It's 2024567, WE'LL see:\n\n  camelCase.method(x_1);\n/usr/bin\t$3.50  Καλημέρα 世界 🙂 "
# The types of token, as llama.cpp numbers them.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, ONE_BYTE = range(1, 7)


def require_known(tokeniser: Tokeniser) -> str | None:
    """Return llama.cpp's name for how the tokeniser splits texts, or None for SentencePiece's kind. Refuse others."""
    backend, splitters = tokeniser.backend, from_extra("tokenizers", "hf").pre_tokenizers
    kind = type(backend.model).__name__
    if kind != "BPE":
        raise PrunelabError(f"prunelab writes a GGUF only for a BPE tokeniser, and this model's is {kind}.")
    if backend.model.byte_fallback:
        return None

    def places(splitter: Any) -> list[tuple[int, int]]:
        return [offsets for _, offsets in splitter.pre_tokenize_str(TELLING_TEXT)]

    regex, own = from_extra("tokenizers", "hf").Regex, backend.pre_tokenizer
    # A byte-level tokeniser writes a space as Ġ.
    if own and [piece for piece, _ in own.pre_tokenize_str("a b")] == ["a", "Ġb"]:
        for name, patterns in SPLITS.items():
            if places(splitters.Sequence([splitters.Split(regex(each), "isolated") for each in patterns])) == places(
                own
            ):
                return name
    raise PrunelabError(
        f"This model's tokeniser splits texts like none that prunelab writes a GGUF for: {', '.join(SPLITS)}."
    )


def add_tokeniser(writer: Any, tokeniser: Tokeniser, rows: int) -> None:
    """State the tokeniser of a model whose table has so many rows. Some have more rows than tokens."""
    splitting, backend = require_known(tokeniser), tokeniser.backend
    tokens = [backend.id_to_token(number) for number in range(rows)]
    types = [
        UNUSED if each is None else ONE_BYTE if not splitting and BYTE.fullmatch(each) else NORMAL for each in tokens
    ]
    for number, token in backend.get_added_tokens_decoder().items():
        if number < rows and types[number] != ONE_BYTE:
            types[number] = CONTROL if token.special else USER_DEFINED
    listed = json.loads(tokeniser.content)["model"]["merges"]
    merges = [each.split(" ") if isinstance(each, str) else each for each in listed]
    if splitting:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        # llama.cpp merges the pair whose token has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(each, len(merges))) for each in tokens])
        writer.add_add_space_prefix(backend.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))
        # It looks for an added token in the text as it was typed.
        tokens = [
            token.replace("▁", " ") if kind == USER_DEFINED else token
            for token, kind in zip(tokens, types, strict=True)
        ]
        unknown = tokeniser.special("unk")
        if unknown is not None:
            types[unknown] = UNKNOWN
    writer.add_token_list([f"[PAD{number}]" if each is None else each for number, each in enumerate(tokens)])
    writer.add_token_types(types)

    ids = {role: tokeniser.special(role) for role in ("bos", "pad", "unk")}
    ids |= dict(zip(("eos", "eot"), tokeniser.stops, strict=False)) | dict(
        zip(["bos"], tokeniser.opening, strict=False)
    )
    for role, number in ids.items():
        if number is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(bool(tokeniser.opening))
    writer.add_add_eos_token(False)
    if tokeniser.template:
        writer.add_chat_template(tokeniser.settings["chat_template"])
