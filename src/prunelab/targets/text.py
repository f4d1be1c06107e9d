"""The interface of a runtime for models that generate, and the tokeniser that it shares with their data."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np
from torch import Tensor

from prunelab.artifact import Manifest, Model
from prunelab.artifact.quantization import NumberFormat
from prunelab.data.tokenising import TextPreprocessing, load_tokenizer
from prunelab.libraries.library import GENERATION_CONFIG, TOKENIZER_CONFIG, ProcessorFiles
from prunelab.support.errors import PrunelabError, explained, from_extra
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import Latency
from prunelab.targets.target import Target
from prunelab.targets.timing import Timing

# Models are timed in turns: so many times each, or more while the timing's seconds last.
FEWEST_TURNS, MOST_TURNS = 3, 9


class Tokeniser:
    """A stored model's tokeniser, with its chat template and the tokens that end an answer."""

    def __init__(self, manifest: Manifest) -> None:
        texts = manifest.preprocessing
        assert isinstance(texts, TextPreprocessing)
        self.content, self.context = texts.tokenizer, texts.max_length
        self.backend = load_tokenizer(self.content, None)
        files: ProcessorFiles = manifest.base.processors
        self.settings, self._generation = files.get(TOKENIZER_CONFIG, {}), files.get(GENERATION_CONFIG, {})

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Return a text's ids. With `special`, they begin with the `opening`."""
        return self.opening * special + list(self.backend.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Return the text that these ids add `after` others, with any space that a first token would lose."""
        before, whole = (self.backend.decode(list(each), False) for each in (after[-4:], [*after[-4:], *ids]))
        return str(whole[len(before) :] if whole.startswith(before) else self.backend.decode(list(ids), False))

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokeniser puts before a text."""
        found = self.backend.encode("a")
        return list(found.ids[: [*found.special_tokens_mask, 0].index(0)])

    def special(self, role: str) -> int | None:
        """Return the id of the token that is the "bos", "eos", "pad" or "unk"."""
        token = self.settings.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        number: int | None = None if text is None else self.backend.token_to_id(text)
        return number

    @cached_property
    def stops(self) -> list[int]:
        """The ids that end an answer."""
        listed = np.ravel(self._generation.get("eos_token_id", [])).tolist()
        ids = (each for each in (self.special("eos"), *listed) if each is not None)
        return [each for each in dict.fromkeys(ids) if self.backend.id_to_token(each) is not None]

    @property
    def end(self) -> str | None:
        return self.backend.id_to_token(self.stops[0]) if self.stops else None

    @property
    def template(self) -> str | None:
        stored = self.settings.get("chat_template")
        return (
            {each["name"]: each["template"] for each in stored}.get("default") if isinstance(stored, list) else stored
        )

    def chat(self, messages: list[dict[str, Any]], opens_turn: bool = False) -> str:
        """Write the messages in the model's template, which `transformers` fills in inside Jinja's sandbox."""
        if not self.template:
            raise PrunelabError("The data has chats, and the model has no chat template. Give prompts and completions.")
        with explained("The model's chat template does not take these messages"):
            settings = {"chat_template": self.template, "tokenize": False, "add_generation_prompt": opens_turn}
            return str(self._whole.apply_chat_template(messages, **settings))

    def turn_of(self, chat: str, prompt: str, content: str) -> tuple[str, str | None]:
        """Return the last answer of a chat as the template wrote it, and the token that ends it."""
        turn = chat[len(prompt) :] if chat.startswith(prompt) else content + chat.rpartition(content.strip() or chat)[2]
        special = [each.content for each in self.backend.get_added_tokens_decoder().values()]
        length = turn.find(content.strip()) + len(content.strip())
        places = {each: turn.find(each, length) for each in special if each in turn[length:]}
        end = min(places, key=places.__getitem__, default=None)
        return (content, self.end) if end is None else (turn[: places[end]], end)

    @cached_property
    def _whole(self) -> Any:
        ids = {f"{role}_token": self.special(role) for role in ("bos", "eos", "pad", "unk")}
        tokens = {name: self.backend.id_to_token(number) for name, number in ids.items() if number is not None}
        backend = type(self.backend).from_str(self.content)
        return from_extra("transformers", "hf").PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


@dataclass(frozen=True)
class Lengths:
    """The tokens of a typical prompt and of its answer, at which a model is timed."""

    prompt: int
    answer: int


class Runner(ABC):
    """A model in its runtime. `bytes` is the size of what ships."""

    bytes: int

    @abstractmethod
    def logits(self, texts: Sequence[list[int]], starts: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield a text's number and its logits, a few positions at a time, for each token from its start on."""

    @abstractmethod
    def answers(self, prompts: Sequence[list[int]], most: int) -> list[list[int]]:
        """Return the greedy answers, of at most so many tokens. One that has ended includes its last token."""

    @abstractmethod
    def seconds(self, lengths: Lengths) -> tuple[float, float]:
        """Time the reading of a prompt, and the writing of its answer."""


class TextTarget(Target):
    """A runtime for models that generate. To add one, subclass this and list it in `registry.TEXT_TARGETS`."""

    runtime: ClassVar[str]
    integer_kernels = False
    resources = {"latency": Latency}  # noqa: RUF012

    @abstractmethod
    def require_runs(self, model: Model) -> None:
        """Raise `PrunelabError` if the runtime is missing, or cannot run this model."""

    @abstractmethod
    def running(self, model: Model) -> AbstractContextManager[Runner]:
        """Start the model at its own precision."""

    def timed(self, runners: Sequence[Runner], lengths: Lengths) -> list[dict[str, Any]]:
        """Time a whole answer of each model, in turns, and return the fields of each one's `Measurement`."""
        started, taken = time.monotonic(), list[list[tuple[float, float]]]()
        end = started + FEWEST_TURNS * self.timing.seconds * len(runners)
        while len(taken) < FEWEST_TURNS or (len(taken) < MOST_TURNS and time.monotonic() < end):
            taken.append([runner.seconds(lengths) for runner in runners])
        turns = 1000 * np.array(taken)  # (turns, models, reading and writing)
        found = []
        for parts in turns.swapaxes(0, 1):
            low, middle, high, slow = np.percentile(parts.sum(1), [25, 50, 75, 95]).tolist()
            fields = Timing(middle, slow, len(turns), (high - low) / middle).to_fields(self.timing, self.runtime)
            reading, writing = np.median(parts, 0).tolist()
            fields["latency_settings"] |= {"prompt_tokens": lengths.prompt, "answer_tokens": lengths.answer}
            fields["latency_settings"] |= {"reading_ms": reading, "writing_ms": writing}
            found.append(fields)
        return found

    def require_suited(self, manifest: Manifest, deployed: Callable[[], Deployed], precision: NumberFormat) -> None:
        self._refuse()

    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        self._refuse()

    def shipped(self, deployed: Deployed) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise PrunelabError(f"The target {self.name} is for models that generate text. Leave out `--target`.")
