"""A generating model's data: examples as texts, as tokens, and in batches."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.data import Batch, Preprocessing, Samples
from prunelab.data.batch_stores import BatchStore
from prunelab.data.prompts import CHAT, PROMPT
from prunelab.data.texts import TextStore
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.text import Tokeniser

# Plain text is judged in windows of so many tokens, and a longer prompt with its answer than this is left out.
WINDOW, LONGEST = 512, 4096
# A pass without gradients takes about so many tokens at a time.
BATCH_TOKENS = 1024
# What a position is: padding, one that is only read, or one whose next token is learnt.
PADDING, READ, TAUGHT = range(3)


@dataclass(frozen=True)
class Example:
    """Plain text, which has no `prompt`, or a prompt with its `answer`, which is None until it is known."""

    prompt: str | None
    answer: str | None
    # The text of the token that ends the answer, if it is whole.
    end: str | None = None
    # A chat's template writes the special tokens itself.
    is_chat: bool = False
    # Whether the answer is the original's, and not the data's.
    is_written: bool = False


@dataclass(frozen=True)
class Encoded:
    """An example's ids. Those from `start` on are learnt, and those from `start` to `stop` are judged."""

    ids: list[int]
    start: int
    stop: int
    example: Example

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start]


def examples_of(samples: Samples, tokeniser: Tokeniser) -> list[Example]:
    """Return the rows' examples. A chat gives one for each of the assistant's turns."""
    store = samples.store
    assert isinstance(store, TextStore)
    examples: list[Example] = []
    for row in samples.rows.tolist():
        first, *others = store.texts[row]
        if store.columns == CHAT:
            examples += _turns(json.loads(first), tokeniser)
        elif others and others[0].strip():
            examples.append(Example(first, others[0], tokeniser.end))
        else:
            examples.append(Example(first, None) if others or store.columns == PROMPT else Example(None, first))
    return examples


def _turns(messages: list[dict[str, Any]], tokeniser: Tokeniser) -> Iterator[Example]:
    for number, message in enumerate(messages):
        if number and message["role"] == "assistant":
            prompt, whole = tokeniser.chat(messages[:number], opens_turn=True), tokeniser.chat(messages[: number + 1])
            yield Example(prompt, *tokeniser.turn_of(whole, prompt, message["content"]), is_chat=True)
    if messages[-1]["role"] != "assistant":
        yield Example(tokeniser.chat(messages, opens_turn=True), None, is_chat=True)


def encoded(examples: Sequence[Example], tokeniser: Tokeniser) -> list[Encoded]:
    """Tokenise the examples. Plain text may give several windows."""
    found: list[Encoded] = []
    longest, too_long = min(tokeniser.context, LONGEST), 0
    for example in examples:
        if example.prompt is None:
            found += _windows(example, tokeniser)
            continue
        special = not example.is_chat
        prompt = tokeniser.encode(example.prompt, special)
        # A tokeniser of SentencePiece's kind would put a space before an answer that stands alone.
        ids = tokeniser.encode(example.prompt + (example.answer or ""), special)
        if ids[: len(prompt)] != prompt:
            ids = prompt + tokeniser.encode(example.answer or "")
        if len(ids) >= longest:
            too_long += 1
        elif prompt:
            found.append(Encoded(ids + tokeniser.encode(example.end or ""), len(prompt), len(ids), example))
    if too_long:
        warn(f"{too_long:,} of {len(examples):,} examples have {longest:,} tokens or more, and are left out.")
    if not found:
        raise PrunelabError("A split of the data has no text that the model can read. Give more, or shorter prompts.")
    return found


def _windows(example: Example, tokeniser: Tokeniser) -> Iterator[Encoded]:
    ids, opening = tokeniser.encode(example.answer or ""), tokeniser.opening
    room = min(WINDOW, tokeniser.context) - len(opening)
    for part in np.array_split(ids, max(math.ceil(len(ids) / room), 1)):
        window = opening + part.tolist()
        if len(window) > 1:
            yield Encoded(window, 1, len(window), example)


@dataclass(frozen=True)
class Tokens:
    """A batch, padded on the right. All but `rows` are (texts, positions), and `targets` has each next token."""

    ids: Tensor
    targets: Tensor
    roles: Tensor
    rows: Tensor

    @property
    def real(self) -> Tensor:
        return self.roles != PADDING

    @property
    def taught(self) -> Tensor:
        return self.roles == TAUGHT


@dataclass(frozen=True)
class Corpus(BatchStore):
    """Tokenised examples that all have something to learn. A `Feed` reads each batch as the keywords of `Tokens`."""

    texts: Sequence[Encoded]

    @classmethod
    def of(cls, texts: Iterable[Encoded], seed: int) -> "Corpus":
        """Shuffle the texts, so that the first of them are a fair sample."""
        usable = [each for each in texts if len(each.ids) > each.start]
        if not usable:
            raise PrunelabError("The original writes no answer to these prompts, so there is nothing to keep.")
        return cls([usable[place] for place in np.random.RandomState(seed).permutation(len(usable))])

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(each.ids) - 1 for each in self.texts])

    def within(self, tokens: int) -> "Corpus":
        """Return the first texts, with about so many tokens."""
        return self.first(int((self.lengths.cumsum(0) < tokens).sum()) + 1)

    def first(self, count: int) -> "Corpus":
        return replace(self, texts=self.texts[:count])

    def batch(self, rows: Tensor) -> Tokens:
        texts = [self.texts[row] for row in rows.tolist()]
        ids = pad_sequence([torch.tensor(each.ids) for each in texts], batch_first=True)
        roles = [[READ] * (each.start - 1) + [TAUGHT] * (len(each.ids) - each.start) for each in texts]
        return Tokens(ids[:, :-1], ids[:, 1:], pad_sequence(list(map(torch.tensor, roles)), batch_first=True), rows)

    def batches(self, device: torch.device, tokens: int = BATCH_TOKENS) -> list[Tokens]:
        """Return all texts in batches of similar length, each with at most so many tokens or else one text."""
        parts: list[list[int]] = [[]]
        for row in self.lengths.argsort(stable=True).tolist():
            if parts[-1] and (len(parts[-1]) + 1) * self.lengths[row] > tokens:
                parts.append([])
            parts[-1].append(row)
        batches = (vars(self.batch(torch.tensor(rows))) for rows in parts)
        return [Tokens(**{name: each.to(device) for name, each in batch.items()}) for batch in batches]

    def samples(self) -> Samples:
        return Samples.of(self, torch.zeros(len(self), dtype=torch.long))

    def parts(self, rows: Tensor, size: int) -> list[Tensor]:
        """Batches have `size` texts on average. They have equal numbers of tokens, so that steps take equal times."""
        lengths, order = self.lengths[rows].sort(stable=True)
        numbers = (lengths.cumsum(0) - lengths) * math.ceil(len(rows) / size) // lengths.sum()
        return list(order.split(numbers.unique_consecutive(return_counts=True)[1].tolist()))

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Batch]:
        return (Batch(kwargs=vars(self.batch(rows))) for rows in parts)

    def shape(self) -> tuple[int, ...]:
        return (1,)

    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps([(each.ids, each.start) for each in self.texts]).encode()).digest()

    @property
    def has_labels(self) -> bool:
        return False
