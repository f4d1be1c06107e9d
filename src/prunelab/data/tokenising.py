"""What turns texts into a model's inputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.data.stored import StoredSettings
from prunelab.support.errors import PrunelabError, explained, from_extra

MEASURED_TOKENS = 64
MOST_TOKENS = 2**15
# A model's keyword, and the field of the tokeniser's encoding that it takes.
FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}


def is_tokeniser(given: object) -> bool:
    """Return whether this is a tokeniser of `transformers`, without importing that."""
    return hasattr(given, "model_input_names")


class TextPreprocessing(StoredSettings, frozen=True):
    """A Hugging Face tokeniser, which truncates texts at `max_length` tokens."""

    newer_fields = ("prompt",)
    kind: Literal["text"] = "text"
    shape: tuple[int]  # the length at which FLOPs and time are measured
    max_length: int = Field(ge=2, le=MOST_TOKENS)
    keywords: tuple[Literal["input_ids", "token_type_ids", "attention_mask"], ...] = Field(min_length=1)
    pad_id: NonNegativeInt
    pads_left: bool = False
    columns: tuple[str, ...] = ()  # those that held the texts
    prompt: str = Field("", repr=False)  # what is put before each single text
    tokenizer: str = Field("", exclude=True, repr=False)  # tokenizer.json, which an artifact keeps as a file
    mean: ClassVar[None] = None
    std: ClassVar[None] = None

    @classmethod
    def of(cls, tokenizer: Any, config: Any = None, generates: bool = False) -> "TextPreprocessing":
        """Wrap a tokeniser of `transformers`, within the limits of the model's configuration if it has one.

        A model that `generates` never reads its padding, so it needs no token for that.
        """
        if not hasattr(tokenizer, "backend_tokenizer") or (tokenizer.pad_token_id is None and not generates):
            raise PrunelabError(
                f"{type(tokenizer).__name__} has no tokenizer.json or no padding token, so prunelab cannot read texts "
                "with it. Give a DataLoader of token ids instead."
            )
        # Models of RoBERTa's family have two positions that no token takes.
        most = getattr(config, "max_position_embeddings", MOST_TOKENS + 2)
        if not generates:
            most = tokenizer.model_max_length if tokenizer.model_max_length <= most else most - 2
        keywords = [name for name in FIELDS if name in tokenizer.model_input_names or name == "attention_mask"]
        if config is not None and not getattr(config, "type_vocab_size", 0) and "token_type_ids" in keywords:
            keywords.remove("token_type_ids")
        return cls(
            shape=(min(MEASURED_TOKENS, most),),
            max_length=min(most, MOST_TOKENS),
            keywords=tuple(keywords),
            pad_id=tokenizer.pad_token_id or 0,
            pads_left=tokenizer.padding_side == "left",
            tokenizer=tokenizer.backend_tokenizer.to_str(),
        )

    @property
    def token_count(self) -> int:
        return int(load_tokenizer(self.tokenizer, self.max_length).get_vocab_size())

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs

    def encoded(self, texts: Sequence[str | tuple[str, ...]]) -> Batch:
        """Tokenise the texts, and pad them to the longest. A pair becomes one input."""
        tokenizer = load_tokenizer(self.tokenizer, self.max_length)
        encodings = tokenizer.encode_batch(self.prompted(texts))
        longest = max(1, *map(len, encodings))
        for each in encodings:
            each.pad(longest, direction="left" if self.pads_left else "right", pad_id=self.pad_id)
        return Batch(kwargs={k: torch.tensor([getattr(each, FIELDS[k]) for each in encodings]) for k in self.keywords})

    def prompted(self, texts: Sequence[str | tuple[str, ...]]) -> list[str | tuple[str, ...]]:
        return [self.prompt + each if isinstance(each, str) else each for each in texts]

    def too_long(self, texts: Sequence[str | tuple[str, ...]]) -> int:
        """Count the texts that are truncated."""
        # A token stands for at least one byte, and the special ones are few.
        long = [each for each in self.prompted(texts) if len("".join(each).encode()) + 8 > self.max_length]
        return sum(len(each) > self.max_length for each in load_tokenizer(self.tokenizer, None).encode_batch(long))

    def describe(self) -> str:
        return f"a tokeniser, with at most {self.max_length:,} tokens"


@lru_cache(maxsize=4)
def load_tokenizer(content: str, max_length: int | None) -> Any:
    tokenizers = from_extra("tokenizers", "hf")
    with explained("Cannot read the tokeniser", "Its tokenizer.json is damaged; copy or make the artifact again."):
        tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.no_padding()
    if max_length:
        tokenizer.enable_truncation(max_length)
    else:
        tokenizer.no_truncation()
    return tokenizer
