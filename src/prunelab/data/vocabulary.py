"""Dropping tokens from a tokeniser. Texts that it has seen are split as before, and any other into smaller pieces."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from prunelab.data.tokenising import load_tokenizer
from prunelab.support.errors import PrunelabError

# New texts have new words. So of the unused tokens that are spelt with the texts' letters, this share stays: those
# whose embeddings are most like the used ones'. With 10,000 English sentences and a multilingual model, that leaves
# 0.3% of other sentences' tokens to be split anew. It is 2.9% without them, and 1.5% by the tokeniser's own order.
SPARE_SHARE = 0.25
# RoBERTa's family counts its positions from the padding's id, so an id this low stays where it is.
FIXED_IDS = 256
BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    """The content of a tokenizer.json, with its `tokens` by their ids."""

    def __init__(self, content: str) -> None:
        self._content, self._tokenizer = content, load_tokenizer(content, None)
        self._model = json.loads(content)["model"]
        kind = type(self._tokenizer.model).__name__
        if kind not in ("WordPiece", "BPE", "Unigram"):
            raise PrunelabError(f"A {kind} tokeniser has no smaller pieces for a word, so it cannot lose any.")
        self._ids: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=True)
        self.tokens = {number: token for token, number in self._ids.items()}
        self._prefix: str = self._model.get("continuing_subword_prefix") or ""
        self._suffix: str = self._model.get("end_of_word_suffix") or ""

    def needed_for(
        self, texts: Sequence[Any], pad_id: int, table: np.ndarray, most_spare: float = math.inf
    ) -> list[int]:
        """Return the ids to keep for texts like these, in rising order.

        `table` has each token's embedding. For each token that is used, at most `most_spare` unused ones stay.
        """
        used = {number for each in self._tokenizer.encode_batch(texts) for number in each.ids}
        kept = used | {number for number, token in self.tokens.items() if self._is_smallest(token)}
        kept |= {*self._tokenizer.get_added_tokens_decoder(), *self._tokenizer.encode("", "").ids}
        kept |= set(range(pad_id + 1)) if pad_id < FIXED_IDS else {pad_id}
        unknown = self._ids.get(self._model.get("unk_token"), self._model.get("unk_id"))
        kept |= set() if unknown is None else {unknown}

        letters = {letter for number in used for letter in self.tokens[number]}
        spare = np.array([n for n, token in sorted(self.tokens.items()) if n not in kept and set(token) <= letters])
        if len(spare):
            likeliest = spare[np.argsort(-_likeness(table[spare], table[sorted(used)]), kind="stable")]
            kept.update(likeliest[: int(min(SPARE_SHARE * len(spare), most_spare * len(used)))].tolist())
        return sorted(self._with_parts(kept))

    def with_only(self, kept: Sequence[int]) -> str:
        """Return the tokenizer.json that has only these ids, numbered from 0 in their order."""
        content, new = json.loads(self._content), {old: number for number, old in enumerate(kept)}
        model = content["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [entry for number, entry in enumerate(model["vocab"]) if number in new]
            model["unk_id"] = new.get(model["unk_id"])
        else:
            model["vocab"] = {token: new[number] for token, number in model["vocab"].items() if number in new}
        if "merges" in model:
            merges = zip(model["merges"], self._merges(), strict=True)
            model["merges"] = [entry for entry, numbers in merges if all(each in new for each in numbers)]
        for token in content["added_tokens"]:
            token["id"] = new[token["id"]]
        if content.get("padding"):
            content["padding"]["pad_id"] = new[content["padding"]["pad_id"]]
        _renumber(content.get("post_processor") or {}, new)
        return json.dumps(content)

    def _is_smallest(self, token: str) -> bool:
        return len(token.removeprefix(self._prefix).removesuffix(self._suffix)) <= 1 or bool(BYTE.fullmatch(token))

    def _merges(self) -> list[tuple[int, int, int]]:
        """Return the ids of each of BPE's merges: of its two parts, and of what they make."""
        pairs = (each.split(" ") if isinstance(each, str) else each for each in self._model.get("merges", ()))
        return [(self._ids[a], self._ids[b], self._ids[a + b[len(self._prefix) :]]) for a, b in pairs]

    def _with_parts(self, kept: set[int]) -> set[int]:
        """Add the tokens from which BPE merges these."""
        parts: dict[int, list[int]] = defaultdict(list)
        for first, second, whole in self._merges():
            parts[whole] += [first, second]
        waiting = list(kept)
        while waiting:
            new = set(parts.pop(waiting.pop(), ())) - kept
            kept |= new
            waiting += new
        return kept


def _renumber(processor: dict[str, Any], new: dict[int, int]) -> None:
    """Give the special tokens that a post-processor adds their new ids."""
    for each in processor.get("processors", ()):
        _renumber(each, new)
    for each in processor.get("special_tokens", {}).values():
        each["ids"] = [new[number] for number in each["ids"]]
    for key in processor.keys() & {"cls", "sep"}:
        processor[key][1] = new[processor[key][1]]


def _likeness(others: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Score each of the `others` by Fisher's linear discriminant between the two sets of rows."""
    covariance = np.atleast_2d(np.cov(np.vstack([used, others]).T))
    damping = (1e-3 * covariance.diagonal().mean() + 1e-30) * np.eye(len(covariance))
    scores: np.ndarray = others @ np.linalg.solve(covariance + damping, used.mean(0) - others.mean(0))
    return scores
