"""How well a model answers, from running it in its target, and how that compares with the original."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from prunelab.artifact import Model
from prunelab.language.examples import Encoded, Example, encoded
from prunelab.methods.search.accuracy import ONE_SIDED_95
from prunelab.targets.text import Lengths, Runner, Tokeniser
from prunelab.targets.transformers import InPyTorch

# An answer may be so many tokens longer than the longest that is expected. One that nobody gave may have so many.
SPARE_TOKENS, OPEN_TOKENS = 4, 64
# Plain text is timed as so many tokens read, and so many written.
PLAIN_LENGTHS = Lengths(128, 32)
# Writing a token takes about so many times as long as reading one, in a batch of at least so many prompts.
WRITING, FEWEST_WRITTEN = 4, 64
# Exact match decides only if the original has at least this much of it. Free answers never match.
LEAST_EXACT_MATCH = 0.5
SHOWN_ANSWERS, SHOWN_CHARACTERS = 6, 400


@dataclass(frozen=True)
class Verdict:
    """One model on some examples."""

    figures: dict[str, float | None]
    # By example: the nats of its judged tokens, their count, the tokens that it finds likeliest, and its answer.
    nats: dict[Example, float]
    tokens: dict[Example, int]
    likeliest: dict[Example, list[int]]
    answers: dict[Example, str]
    bytes: int

    def has_collapsed(self, original: "Verdict") -> bool:
        """Say whether its logits are not finite, or it gives one answer where the original rightly gives several."""
        is_constant = len(set(self.answers.values())) == 1 < len(set(original.answers.values()))
        return self.figures["perplexity"] is None or (is_constant and deciding_figure(original) == "exact_match")

    def matches(self) -> dict[Example, bool]:
        return {
            each: answer == (each.answer or "").strip() for each, answer in self.answers.items() if not each.is_written
        }


def with_answers(model: Model, examples: Sequence[Example]) -> list[Example]:
    """Have the model write the answers that are missing."""
    tokeniser, missing = Tokeniser(model.manifest), [each for each in examples if each.answer is None]
    if not missing:
        return list(examples)
    texts = encoded(missing, tokeniser)
    answers = InPyTorch(model).answers([each.prompt for each in texts], _room(texts, tokeniser, OPEN_TOKENS))
    written = {}
    for text, ids in zip(texts, answers, strict=True):
        end = tokeniser.decode(ids[-1:]) if ids[-1] in tokeniser.stops else None
        answer = tokeniser.decode(ids[:-1] if end else ids, text.prompt)
        written[text.example] = replace(text.example, answer=answer, end=end, is_written=True)
    return [each for each in (written.get(each, each) for each in examples) if each.answer is not None]


def affordable(model: Model, examples: Sequence[Example], tokens: int, seed: int) -> list[Example]:
    """Return a seeded sample that takes as long to judge as reading so many tokens does.

    The model answers the prompts that have no answer, a few at a time, since their lengths show only then.
    """
    order, chosen, spent = np.random.RandomState(seed).permutation(len(examples)).tolist(), list[Example](), 0
    tokeniser = Tokeniser(model.manifest)
    while order and spent < tokens:
        # Each open answer may be a long one.
        count = max((tokens - spent) // (WRITING * OPEN_TOKENS), FEWEST_WRITTEN)
        part, order = [examples[place] for place in order[:count]], order[count:]
        for example in with_answers(model, part):
            if spent < tokens:
                answer = len(tokeniser.encode(example.answer or "")) * (1 if example.prompt is None else WRITING)
                spent += len(tokeniser.encode(example.prompt or "")) + answer
                chosen.append(example)
    return chosen


def typical_lengths(examples: Sequence[Example], tokeniser: Tokeniser) -> Lengths:
    texts = [each for each in encoded(examples, tokeniser) if each.example.prompt is not None]
    if not texts:
        half = tokeniser.context // 2
        return Lengths(min(PLAIN_LENGTHS.prompt, half), min(PLAIN_LENGTHS.answer, half - 1))
    prompt = round(median(each.start for each in texts))
    answer = round(median(len(each.ids) - each.start for each in texts))
    return Lengths(prompt, max(min(answer, tokeniser.context - prompt - 1), 1))


def judged(runner: Runner, tokeniser: Tokeniser, examples: Sequence[Example]) -> Verdict:
    """Score the answers' tokens, and have the model write its own."""
    texts = encoded(examples, tokeniser)
    scored = [each for each in texts if each.stop > each.start]
    nats, tokens = dict.fromkeys(examples, 0.0), dict.fromkeys(examples, 0)
    likeliest: dict[Example, list[int]] = {each: [] for each in examples}
    done, right, total = [0] * len(scored), 0, 0.0
    for number, logits in runner.logits([each.ids[: each.stop] for each in scored], [each.start for each in scored]):
        text, first = scored[number], scored[number].start + done[number]
        targets = torch.tensor(text.ids[first : first + len(logits)], device=logits.device)
        surprise = float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
        done[number], total = done[number] + len(logits), total + surprise
        right += int((logits.argmax(1) == targets).sum())
        nats[text.example] += surprise
        tokens[text.example] += len(logits)
        likeliest[text.example] += logits.argmax(1).tolist()
    size = sum(len(tokeniser.decode(each.ids[each.start : each.stop], each.prompt).encode()) for each in scored)
    is_finite = bool(scored) and total / sum(done) < 700
    figures: dict[str, float | None] = {
        "perplexity": math.exp(total / sum(done)) if is_finite else None,
        "bits_per_byte": total / math.log(2) / max(size, 1) if is_finite else None,
        "token_accuracy": right / max(sum(done), 1),
    }
    answers = _answers(runner, tokeniser, [each for each in texts if each.example.prompt is not None])
    verdict = Verdict(figures, nats, tokens, likeliest, answers, runner.bytes)
    matches = verdict.matches()
    if not matches:
        return verdict
    exact = fmean(matches[each] for each in examples if each in matches)
    return replace(verdict, figures={"exact_match": exact} | figures)


def _answers(runner: Runner, tokeniser: Tokeniser, texts: list[Encoded]) -> dict[Example, str]:
    """Return the greedy answers. If no expected answer has a second line, one ends with its first."""
    if not texts:
        return {}
    is_open = any(each.example.is_written for each in texts)
    most = OPEN_TOKENS if is_open else max(each.stop - each.start for each in texts) + SPARE_TOKENS
    has_lines = is_open or any("\n" in (each.example.answer or "").strip() for each in texts)
    answers = {}
    for text, ids in zip(
        texts, runner.answers([each.prompt for each in texts], _room(texts, tokeniser, most)), strict=True
    ):
        ends = {*tokeniser.stops, *tokeniser.encode(text.example.end or "")}
        length = next((place for place, each in enumerate(ids) if each in ends), len(ids))
        answer = tokeniser.decode(ids[:length], text.prompt).strip()
        answers[text.example] = answer if has_lines else answer.partition("\n")[0].strip()
    return answers


def _room(texts: list[Encoded], tokeniser: Tokeniser, wanted: int) -> int:
    """Return how many tokens may be written after the longest prompt."""
    return max(min(wanted, tokeniser.context - max(each.start for each in texts)), 1)


def agreement(original: Verdict, pruned: Verdict) -> float | None:
    """Return the share of greedy answers that are the original's, or for plain text that of the likeliest tokens."""
    if original.answers:
        return fmean(pruned.answers.get(each) == answer for each, answer in original.answers.items())
    pairs = (zip(own, pruned.likeliest[each], strict=True) for each, own in original.likeliest.items())
    return fmean(a == b for each in pairs for a, b in each)


def deciding_figure(original: Verdict) -> str:
    """Return the figure in which a drop is counted."""
    if (original.figures.get("exact_match") or 0) >= LEAST_EXACT_MATCH:
        return "exact_match"
    return "agreement" if original.answers and not original.matches() else "perplexity"


def drop_of(original: Verdict, pruned: Verdict) -> tuple[float, float]:
    """Return the points that are lost, and by how many chance may understate that.

    For perplexity, they are 100 times one less the original's over the pruned model's, for the original's tokens.
    """
    figure = deciding_figure(original)
    if figure == "exact_match":
        matches = pruned.matches()
        losses = np.array([int(right) - int(matches.get(each, False)) for each, right in original.matches().items()])
    elif figure == "agreement":
        losses = np.array([pruned.answers.get(each) != answer for each, answer in original.answers.items()])
    else:
        losses = np.array([pruned.nats[each] - nats for each, nats in original.nats.items()])
        losses /= max(fmean(original.tokens.values()), 1e-9)
    mean, margin = float(losses.mean()), ONE_SIDED_95 * float(losses.std()) / math.sqrt(len(losses))
    if not math.isfinite(mean + margin):
        return 100.0, 0.0
    return 100 * (-math.expm1(-mean) if figure == "perplexity" else mean), 100 * margin


def shown_answers(original: Verdict, pruned: Verdict) -> list[dict[str, Any]]:
    """Return a few prompts with both models' answers, of which up to half differ."""
    shared = [each for each in original.answers if each in pruned.answers]
    differing = [each for each in shared if original.answers[each] != pruned.answers[each]]
    alike = [each for each in shared if original.answers[each] == pruned.answers[each]]

    def spread(examples: list[Example], count: int) -> list[Example]:
        return examples[:: max(len(examples) // max(count, 1), 1)][:count]

    chosen = spread(alike, SHOWN_ANSWERS - min(len(differing), SHOWN_ANSWERS // 2))
    chosen += spread(differing, SHOWN_ANSWERS - len(chosen))
    return [
        {
            "prompt": (each.prompt or "")[-SHOWN_CHARACTERS:],
            "expected": None if each.is_written else (each.answer or "").strip()[:SHOWN_CHARACTERS],
            "original": original.answers[each][:SHOWN_CHARACTERS],
            "pruned": pruned.answers[each][:SHOWN_CHARACTERS],
        }
        for each in chosen
    ]
