"""The rows of language models. llama.cpp scores each GGUF file from texts, with the file's own tokeniser."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import prunelab
from benchmarks.harness import data_folder
from benchmarks.scoreboard import tuning
from benchmarks.scoreboard.bench import TESTED_BY_PRUNELAB, Bench, Scored
from benchmarks.scoreboard.board import Contest, Entry, Row
from prunelab.artifact.quantization import NumberFormat
from prunelab.support.files import write_text
from prunelab.targets.llama_cpp import programs
from prunelab.targets.llama_cpp.target import InLlamaCpp, LlamaCpp
from prunelab.targets.text import Lengths
from prunelab.targets.timing import LatencyOptions

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
ONE_JOB = {"keep": "params=24%", "precision": "q8_0", "options": {"vocabulary": True}, "time": "19m"}
GENERAL = {"keep": "params=80%", "time": "28m"}
# The medians of Banking77's prompts and answers, and a short exchange.
BANKING_LENGTHS, TEXT_LENGTHS = Lengths(15, 4), Lengths(128, 32)
LONGEST_ANSWER, WIKITEXT_WINDOWS, LAMBADA_PASSAGES, TESTED_PASSAGES = 14, 24, 400, 4


def language_file(name: str) -> Path:
    return data_folder() / "language" / name


def continuations(file: Path, prompts: Sequence[str], most: int) -> list[str]:
    settings = {"n_predict": most, "temperature": 0, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
    with programs.serving(file, 168) as server:
        found = server.ask("/completion", settings | {"prompt": list(prompts), "response_fields": ["index", "content"]})
    return [each["content"] for each in sorted(found, key=lambda each: each["index"])]


def scored(file: Path, label: str, figures: Callable[[Path], dict], **facts: object) -> Scored:
    """The file's `figures` are kept for as long as its bytes stay."""
    kept = file.with_name(f"figures-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.json")
    if not kept.exists():
        write_text(kept, json.dumps(figures(file)))
    return Scored(file, Entry(label=label, **json.loads(kept.read_text()), **facts)).with_size()


def as_gguf(model: object, file: Path, precision: NumberFormat | None = None) -> Path:
    prunelab.export(model, file, force=True)
    return file if precision is None else quantised(file, precision)


def quantised(file: Path, precision: NumberFormat) -> Path:
    rounded = file.with_stem(f"{file.stem}-{precision}")
    programs.quantise(file, rounded, precision)
    return rounded


def contest(lengths: Lengths, *files: Scored) -> Contest:
    """Time a whole answer of the original, of prunelab's file and of the rivals, in turns."""
    times = LlamaCpp(LatencyOptions()).timed([InLlamaCpp(each.file) for each in files], lengths)
    speedups = [times[0]["latency_ms"] / each["latency_ms"] for each in times]
    ours, *rivals = (
        each.entry.model_copy(update={"speedup": n}) for each, n in zip(files[1:], speedups[1:], strict=True)
    )
    busy = any(each["latency_settings"]["busy"] for each in times)
    return Contest(original=files[0].entry, ours=ours, rivals=rivals, busy=busy)


class Banking:
    """SmolLM2-135M, tuned once for all seeds and processors. It is scored on every other test question."""

    def __init__(self, bench: Bench) -> None:
        self.seed, self.folder = bench.seed, bench.folder / "smollm2-banking"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.train, self.test = (tuning.records(language_file(f"banking77-{part}.jsonl")) for part in ("train", "test"))
        self.checkpoint = bench.folder.parent.parent / "smollm2-banking"
        if not (self.checkpoint / "tokenizer.json").exists():
            model, tokenizer = tuning.opened(SMALL)
            tuning.train(model, tokenizer, self.train)
            tuning.save(model, tokenizer, self.checkpoint)
        self.test = self.test[::2]
        if bench.validation:
            # The original was tuned on these, so its figure is too good.
            self.train, self.test = [each for n, each in enumerate(self.train) if n % 10], self.train[::10]
        self.artifact = self.folder / f"ours-{self.seed}"

    def figures(self, file: Path) -> dict:
        answers = continuations(file, [each["prompt"] for each in self.test], LONGEST_ANSWER)
        right = [answer == each["completion"] for answer, each in zip(answers, self.test, strict=True)]
        return {"score": 100 * sum(right) / len(right)}

    def original(self) -> Scored:
        return scored(as_gguf(f"hf:{self.checkpoint}", self.folder / "original.gguf"), "The original", self.figures)

    def prune(self) -> None:
        settings = {"test": self.test, "limit": TESTED_BY_PRUNELAB, "seed": self.seed}
        prunelab.prune(f"hf:{self.checkpoint}", self.train, **settings, **ONE_JOB).save(self.artifact, force=True)

    def ours(self) -> Scored:
        minutes = prunelab.load(self.artifact).manifest.measurements["seconds"] / 60
        return scored(
            as_gguf(self.artifact, self.artifact.with_suffix(".gguf")), "prunelab", self.figures, minutes=minutes
        )


def one_job(bench: Bench) -> Contest:
    work = Banking(bench)
    work.prune()
    original = work.original()
    unpruned = [
        scored(quantised(original.file, each), f"Unpruned, {each}", work.figures)
        for each in (NumberFormat.Q8_0, NumberFormat.Q4_0)
    ]
    return contest(BANKING_LENGTHS, original, work.ours(), *unpruned)


def beats_quantising(found: Contest) -> bool:
    unquantised = found.original.model_copy(update={"speedup": 1.0})
    as_accurate = [unquantised, *(each for each in found.rivals if each.score >= found.ours.score)]
    rival = max(as_accurate, key=lambda each: each.speedup)
    is_ahead = found.ours.speedup >= 3 * rival.speedup and 4 * found.ours.megabytes <= rival.megabytes
    return is_ahead and found.drop <= 1.5 and found.ours.minutes <= 20


def usual_recipe(bench: Bench) -> Contest:
    """The rival gets the depth of the other row's result, no fewer weights in its layers, and as many steps.

    It keeps the rate of the tuning, since prunelab's low one suits only a model that was repaired.
    """
    work = Banking(bench)
    if not work.artifact.exists():
        work.prune()
    ours, (model, tokenizer) = prunelab.load(work.artifact), tuning.opened(work.checkpoint)
    step, layer = ours.manifest.provenance[-1], model.model.layers[0]
    own, attention = (
        sum(map(torch.numel, each.parameters())) for each in (ours.model.model.layers[0], layer.self_attn)
    )
    units = max(math.ceil((own - attention) / (3 * model.config.hidden_size) / 32), 1) * 32
    tuning.usual_cut(model, tokenizer, work.train, ours.model.config.num_hidden_layers, units)
    tuning.train(model, tokenizer, work.train, step["steps"], step["training"]["batch_size"])
    tuning.save(model, tokenizer, work.folder / "usual")
    file = as_gguf(f"hf:{work.folder / 'usual'}", work.folder / "usual.gguf", NumberFormat(ONE_JOB["precision"]))
    choice = f"{model.config.num_hidden_layers} layers, {units} units, {step['steps']} steps"
    rival = scored(file, "Cosine and magnitude, trained on the labels", work.figures, choice=choice)
    return contest(BANKING_LENGTHS, work.original(), work.ours(), rival)


def general_texts(bench: Bench) -> tuple[Path, Path]:
    """Return the texts to prune on, which are no part of WikiText, and those to score."""
    folder = bench.folder / "smollm2-text"
    folder.mkdir(parents=True, exist_ok=True)
    texts = (language_file(name).read_text(encoding="utf-8") for name in ("wikipedia.txt", "web.txt"))
    write_text(folder / "general.txt", "\n".join(texts))
    return folder / "general.txt", language_file(f"wikitext2-{'val' if bench.validation else 'test'}.txt")


def general_text(bench: Bench) -> Contest:
    """The score is the share of LAMBADA's last words that are the greedy answer."""
    train, test = general_texts(bench)
    passages = [each["text"].rpartition(" ") for each in tuning.records(language_file("lambada-test.jsonl"))]

    def figures(file: Path) -> dict:
        flags = ["--model", file, "--file", test, "--ctx-size", "512", "--chunks", str(WIKITEXT_WINDOWS), "--offline"]
        printed = subprocess.run(["llama-perplexity", *flags], capture_output=True, text=True, check=True)
        perplexity = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed.stdout + printed.stderr)[1])
        tested = passages[:LAMBADA_PASSAGES]
        answers = continuations(file, [start for start, _, _ in tested], 5)
        right = [
            bool(re.match(rf" {re.escape(word)}\b", answer))
            for answer, (_, _, word) in zip(answers, tested, strict=True)
        ]
        return {"score": 100 * sum(right) / len(right), "others": {"perplexity": perplexity}}

    result = prunelab.prune(f"hf:{SMALL}", train, test=test, limit=TESTED_PASSAGES, seed=bench.seed, **GENERAL)
    result.save(train.with_name(f"ours-{bench.seed}"), force=True)
    ours = scored(
        as_gguf(result.artifact, train.with_name("ours.gguf")), "prunelab", figures, minutes=result.seconds / 60
    )
    original = scored(as_gguf(f"hf:{SMALL}", train.with_name("original.gguf")), "The original", figures)
    return contest(
        TEXT_LENGTHS, original, ours, scored(quantised(original.file, NumberFormat.Q4_0), "Unpruned, q4_0", figures)
    )


def scaling(bench: Bench) -> Contest:
    """Each model is cut by the command line, in a process of its own. The score is its token accuracy."""
    train, test = general_texts(bench)

    def run(name: str) -> Entry:
        out = train.with_name(name.rpartition("/")[2])
        words = [
            "prune",
            f"hf:{name}",
            "--data",
            train,
            "--test",
            test,
            "--limit",
            str(TESTED_PASSAGES),
            "--no-latency",
        ]
        words += ["--keep", "params=80%", "--steps", "0", "--seed", str(bench.seed), "--out", out, "--force", "--json"]
        started, process = (
            time.perf_counter(),
            subprocess.Popen([sys.executable, "-m", "prunelab", *words], stdout=subprocess.PIPE),
        )
        found = json.load(process.stdout)
        peak, minutes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024, (time.perf_counter() - started) / 60
        others = {"million parameters": found["original"]["params"] / 1e6, "GB": peak / 1e9, "minutes": minutes}
        score = 100 * found["pruned"]["figures"]["token_accuracy"]
        return Entry(label=name.rpartition("/")[2], score=score, minutes=minutes, others=others)

    return Contest(ours=run(LARGER), rivals=[run(SMALL)])


def scales(found: Contest) -> bool:
    larger, smaller = (each.minutes / each.others["million parameters"] for each in (found.ours, *found.rivals))
    return found.ours.others["GB"] < 6 and larger <= smaller


ROWS = {
    "smollm2-banking": Row(
        f"SmolLM2-135M tuned on Banking77, `{ONE_JOB['keep']}`, `q8_0`, `--set vocabulary=true`, "
        f"`--time {ONE_JOB['time']}`",
        one_job,
        "3x faster than the fastest precision that is as accurate, a quarter of its size, within 1.5 points",
        beats_quantising,
    ),
    "smollm2-usual": Row(
        "The same, beside the usual recipe",
        usual_recipe,
        "5 points ahead",
        lambda found: found.ours.score >= found.rivals[0].score + 5,
    ),
    "smollm2-text": Row(
        f"SmolLM2-135M, LAMBADA and WikiText-2, `params=80%`, `--time {GENERAL['time']}`",
        general_text,
        "At most 1.7x the perplexity",
        lambda found: found.ours.others["perplexity"] <= 1.7 * found.original.others["perplexity"],
    ),
    "smollm2-360m": Row(
        "SmolLM2-360M, general text, `params=80%`, `--steps 0`",
        scaling,
        "Under 6 GB, in no more time for each parameter than the smaller model",
        scales,
    ),
}
