"""llama.cpp as a target. Every figure comes from running the GGUF file."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.artifact import Model
from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.decoder import MOST_LOGITS
from prunelab.support.console import progress
from prunelab.support.errors import explained
from prunelab.support.files import scratch_folder
from prunelab.targets.llama_cpp import programs
from prunelab.targets.llama_cpp.gguf_file import GgufFile, gguf_package
from prunelab.targets.text import Lengths, Runner, TextTarget

# A request has so many prompts to answer, or about so many tokens to score.
ANSWERED_AT_ONCE, SCORED_AT_ONCE = 512, 1024
# A timing is the median of the runs that take so many seconds, and of at most so many.
TIMED_SECONDS, MOST_RUNS = 0.3, 9


class LlamaCpp(TextTarget):
    name = runtime = "llama.cpp"
    format = "gguf"
    precisions = (NumberFormat.FLOAT32, NumberFormat.Q8_0, NumberFormat.Q4_K_M, NumberFormat.Q4_0)

    def require_runs(self, model: Model) -> None:
        programs.require_installed()
        GgufFile(model)

    @contextmanager
    def running(self, model: Model) -> Iterator[Runner]:
        with scratch_folder() as folder:
            file = folder / "16-bits.gguf"
            GgufFile(model).write(file)
            if model.number_format.is_quantised:
                unrounded, file = file, folder / "model.gguf"
                programs.quantise(unrounded, file, model.number_format)
                unrounded.unlink()
            yield InLlamaCpp(file, self.timing.threads)


class InLlamaCpp(Runner):
    """A GGUF file, whoever wrote it."""

    def __init__(self, file: Path, timed_threads: int = 1) -> None:
        self._file, self._threads, self.bytes = file, timed_threads, file.stat().st_size
        self._runs = 1

    def logits(self, texts: Sequence[list[int]], starts: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """The server gives no probabilities for a prompt's tokens, so the file's head is applied to their states."""
        if not texts:
            return
        head, cap = self._head()
        at_once = max(1, SCORED_AT_ONCE * len(texts) // sum(map(len, texts)))
        firsts = range(0, len(texts), at_once)
        with programs.serving(self._file, max(map(len, texts)), gives_states=True) as server:
            for first in progress(firsts, "Scoring", len(firsts)):
                content = [each[:-1] for each in texts[first : first + at_once]]
                found = server.ask("/embedding", {"content": content, "embd_normalize": -1})
                for each in sorted(found, key=lambda each: each["index"]):
                    number = first + each["index"]
                    # JSON has null for what is not finite.
                    states = torch.from_numpy(np.array(each["embedding"][starts[number] - 1 :], np.float32))
                    for part in states.split(max(1, MOST_LOGITS // len(head))):
                        logits = part @ head.T
                        yield number, cap * (logits / cap).tanh() if cap else logits

    def answers(self, prompts: Sequence[list[int]], most: int) -> list[list[int]]:
        settings = {"n_predict": most, "temperature": 0, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
        settings |= {"cache_prompt": False, "response_fields": ["index", "tokens"]}
        written: list[list[int]] = []
        firsts = range(0, len(prompts), ANSWERED_AT_ONCE)
        with programs.serving(self._file, max(map(len, prompts)) + most) as server:
            for first in progress(firsts, "Answering", len(firsts)):
                found = server.ask("/completion", settings | {"prompt": prompts[first : first + ANSWERED_AT_ONCE]})
                listed = found if isinstance(found, list) else [found]
                written += [each["tokens"] for each in sorted(listed, key=lambda each: each["index"])]
        return written

    def seconds(self, lengths: Lengths) -> tuple[float, float]:
        seconds = programs.bench(self._file, lengths, self._threads, self._runs)
        self._runs = min(math.ceil(TIMED_SECONDS / sum(seconds)), MOST_RUNS)
        return seconds

    def encoded(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that llama.cpp's own tokeniser gives."""
        with programs.serving(self._file, 16) as server:
            return [server.ask("/tokenize", {"content": each, "add_special": True})["tokens"] for each in texts]

    @property
    def token_count(self) -> int:
        return int(self._tensors["token_embd.weight"].shape[1])

    @cached_property
    def _reader(self) -> Any:
        with explained(f"Cannot read {self._file}"):
            return gguf_package().GGUFReader(self._file)

    @property
    def _tensors(self) -> dict[str, Any]:
        return {each.name: each for each in self._reader.tensors}

    def _head(self) -> tuple[Tensor, float]:
        """Return the file's head as it is rounded there, and the cap on its logits, which is 0 if it has none."""
        stored = self._tensors.get("output.weight") or self._tensors["token_embd.weight"]
        matrix = np.array(gguf_package().dequantize(stored.data, stored.tensor_type), np.float32)
        caps = (
            each.contents() for name, each in self._reader.fields.items() if name.endswith("final_logit_softcapping")
        )
        return torch.from_numpy(matrix), next(caps, 0.0)
