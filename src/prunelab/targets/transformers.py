"""`transformers` as the runtime of a model that generates: its own `generate`, in PyTorch."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.artifact import Model
from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.decoder import Decoder
from prunelab.support.console import progress, silenced
from prunelab.support.errors import from_extra
from prunelab.targets.text import Lengths, Runner, TextTarget, Tokeniser

# A batch has at most so many tokens, with its answers.
BATCH_TOKENS = 2048


class Transformers(TextTarget):
    name = format = runtime = "transformers"
    precisions = (NumberFormat.FLOAT32,)

    def require_runs(self, model: Model) -> None:
        """It runs every model that it has built."""

    @contextmanager
    def running(self, model: Model) -> Iterator[Runner]:
        yield InPyTorch(model, self.timing.threads)


class InPyTorch(Runner):
    def __init__(self, model: Model, timed_threads: int = 1) -> None:
        self._decoder, self._threads = Decoder(model.model), timed_threads
        self._stops = Tokeniser(model.manifest).stops
        # The model's own settings may sample, or penalise repeats.
        self._decoder.model.generation_config = from_extra("transformers", "hf").GenerationConfig()
        self.bytes = sum(each.nbytes for each in model.model.parameters())

    def logits(self, texts: Sequence[list[int]], starts: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        decoder, parts = self._decoder, _by_length(texts, 0)
        for numbers in progress(parts, "Scoring", len(parts)):
            ids = pad_sequence([torch.tensor(texts[number][:-1]) for number in numbers], batch_first=True)
            with torch.no_grad(), decoder.arithmetic():
                states = decoder.states(ids.to(decoder.weight.device))
            judged = (own[starts[n] - 1 : len(texts[n]) - 1] for n, own in zip(numbers, states, strict=True))
            yield from logits_in_chunks(decoder, numbers, list(judged))

    def answers(self, prompts: Sequence[list[int]], most: int) -> list[list[int]]:
        found, parts = dict[int, list[int]](), _by_length(prompts, most)
        for numbers in progress(parts, "Answering", len(parts)):
            written = self._generated([prompts[number] for number in numbers], most, self._stops)
            for number, ids in zip(numbers, written, strict=True):
                found[number] = ids[: next((place + 1 for place, each in enumerate(ids) if each in self._stops), most)]
        return [found[number] for number in range(len(prompts))]

    def seconds(self, lengths: Lengths) -> tuple[float, float]:
        prompt, threads, taken = [0] * lengths.prompt, torch.get_num_threads(), []
        torch.set_num_threads(self._threads)
        try:
            # The first token comes from reading the prompt.
            for tokens in (1, 1 + lengths.answer):
                started = time.perf_counter()
                self._generated([prompt], tokens, stops=[])
                taken.append(time.perf_counter() - started)
        finally:
            torch.set_num_threads(threads)
        return taken[0], max(taken[1] - taken[0], 0.0)

    def _generated(self, prompts: list[list[int]], most: int, stops: list[int]) -> list[list[int]]:
        def padded(rows: list[list[int]]) -> Tensor:
            tensors = [torch.tensor(row, device=self._decoder.weight.device) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_side="left")

        ids, mask = padded(prompts), padded([[1] * len(each) for each in prompts])
        settings = {"max_new_tokens": most, "do_sample": False, "use_cache": True, "pad_token_id": 0}
        with torch.no_grad(), self._decoder.arithmetic(), silenced():
            whole = self._decoder.model.generate(ids, attention_mask=mask, eos_token_id=stops or None, **settings)
        written: list[list[int]] = whole[:, ids.shape[1] :].tolist()
        return written


def logits_in_chunks(decoder: Decoder, numbers: Sequence[int], states: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield what `Runner.logits` does, from the last hidden states of the texts with these numbers."""
    owners = torch.tensor(numbers).repeat_interleave(torch.tensor(list(map(len, states))))
    joined = torch.cat(states).to(decoder.weight.device)
    for chunk in decoder.chunks(len(joined)):
        with torch.no_grad(), decoder.arithmetic():
            logits = decoder.logits(joined[chunk])
        present, counts = owners[chunk].unique_consecutive(return_counts=True)
        yield from zip(present.tolist(), logits.split(counts.tolist()), strict=True)


def _by_length(texts: Sequence[list[int]], added: int) -> list[list[int]]:
    """Group the texts' numbers into batches of similar length, where each text will get so many more tokens."""
    parts: list[list[int]] = []
    for number in sorted(range(len(texts)), key=lambda number: len(texts[number])):
        if not parts or (len(parts[-1]) + 1) * (len(texts[number]) + added) > BATCH_TOKENS:
            parts.append([])
        parts[-1].append(number)
    return parts
