"""Tiny detectors beside a decision tree of the same flash, and the signal for unfamiliar traffic beside two others.

    python -m benchmarks.detectors [rate | classes | unfamiliar]...

Two runs go at a time, each with one thread.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import fmean

import torch
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

import prunelab
from benchmarks.harness import data_folder, print_table
from prunelab.api.subject import Subject
from prunelab.data import split
from prunelab.evaluation.measurement import class_logits

UNSW, IOT = "flows/unsw-nb15.csv.gz", "packets/iot-devices.csv.gz"
# Each has its file, how that is read, and the budget of flash.
SETS = {
    "UNSW-NB15 by attack": (UNSW, {"label": "attack_cat", "drop": ["id", "label"]}, "4KB"),
    "CIC-IDS2017 sample": ("flows/cic-ids2017-sample.csv.gz", {}, "4KB"),
    "iot-devices": (IOT, {}, "16KB"),
}
MODEL, FOLDS = "mlp:128,128", 5
ALARM_FLASHES, ALARM_SEEDS = ("2KB", "4KB", "16KB"), 3
LEFT_OUT_MODEL, LEFT_OUT_STEPS = "mlp:64", 1000
QUIETLY = {"threads": 1, "quiet": True}


def pruned(large: prunelab.Artifact, data: prunelab.Data, flash: str, seed: int, boosts: bool) -> dict:
    """The default command's figures, with its baselines."""
    result = prunelab.prune(large, data, keep=f"flash={flash}", baselines=boosts or "tree", seed=seed, **QUIETLY)
    return result.pruned.to_dict() | {"seconds": result.seconds}


def alarms(seed: int) -> list[dict]:
    data = prunelab.load_data(data_folder() / UNSW, drop=["id", "attack_cat"])
    large = prunelab.train(MODEL, data, benign="0", false_alarms="1%", seed=seed, **QUIETLY).artifact
    return [pruned(large, data, flash, seed, boosts=flash == ALARM_FLASHES[-1]) for flash in ALARM_FLASHES]


def with_each(scores: list[float], form: str) -> str:
    return f"{fmean(scores):{form}} ({', '.join(format(score, form) for score in scores)})"


def rate(pool: ProcessPoolExecutor) -> None:
    def figures(runs: list[dict]) -> list[str]:
        false_alarms = fmean(100 * run["false_alarm_rate"] for run in runs)
        return [with_each([100 * run["detection_rate"] for run in runs], ".1f"), f"{false_alarms:.2f}"]

    by_flash, rows = list(zip(*pool.map(alarms, range(ALARM_SEEDS)), strict=True)), []
    for flash, runs in zip(ALARM_FLASHES, by_flash, strict=True):
        trees = [run["baselines"]["tree"] for run in runs]
        rows.append([flash, *figures(runs), *figures(trees), f"{fmean(run['seconds'] for run in runs):.0f}"])
    print_table(["Flash", "Detection", "False alarms", "The tree's detection", "Its false alarms", "Seconds"], rows)
    print("Boosting: {} at {}".format(*figures([run["baselines"]["boosting"] for run in by_flash[-1]])), flush=True)


def one_fold(name: str, fold: int) -> dict:
    """Identical rows stay in one fold."""
    file, options, flash = SETS[name]
    whole = prunelab.load_data(data_folder() / file, **options)
    rows, folds = whole.main, StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    rest, held = list(folds.split(rows.rows, rows.labels, rows.store.identities()[rows.rows]))[fold]
    data = replace(whole, main=rows.subset(torch.from_numpy(rest)), test=rows.subset(torch.from_numpy(held)))
    return pruned(prunelab.train(MODEL, data, seed=fold, **QUIETLY).artifact, data, flash, fold, boosts=False)


def classes(pool: ProcessPoolExecutor) -> None:
    def row(name: str, runs: list[dict]) -> list[str]:
        ours, trees = [run["macro_f1"] for run in runs], [run["baselines"]["tree"]["macro_f1"] for run in runs]
        seconds = fmean(run["seconds"] for run in runs)
        return [name, SETS[name][2], with_each(ours, ".3f"), with_each(trees, ".3f"), f"{seconds:.0f}"]

    runs = {name: [pool.submit(one_fold, name, fold) for fold in range(FOLDS)] for name in SETS}
    headers = ["Data", "Flash", "Macro-F1", "The tree's", "Seconds"]
    print_table(headers, (row(name, [run.result() for run in each]) for name, each in runs.items()))


def left_out(number: int, drop: tuple[str, ...]) -> tuple[float, ...]:
    """The AUCs, of the class's rows against the test rows of the others. Also the shares of both that are flagged."""
    whole = prunelab.load_data(data_folder() / IOT, use="all", drop=drop)
    is_out = whole.main.labels == number
    known, strange = whole.main.subset(~is_out), whole.main.subset(is_out)
    known = replace(known, labels=known.labels - (known.labels > number).long())
    data = replace(whole, main=known, classes=whole.classes[:number] + whole.classes[number + 1 :])
    artifact = prunelab.train(LEFT_OUT_MODEL, data, steps=LEFT_OUT_STEPS, unfamiliar="1%", **QUIETLY).artifact
    subject, familiar = Subject.of(artifact, data, None, torch.device("cpu"), 0), artifact.manifest.familiar
    splits = split(data, artifact.manifest.splits[0])

    def scaled(samples):
        return subject.feed(samples).take(torch.arange(len(samples)))[0]

    forest, signals = IsolationForest(random_state=0).fit(scaled(splits.train.limited(10_000, 0))), []
    for samples in (splits.test, strange):
        logits = class_logits(subject.model, subject.feed(samples))
        counts = familiar.new_values_in(subject.feed(samples), logits.argmax(1).numpy())
        others = -logits.double().softmax(1).amax(1).numpy(), -forest.score_samples(scaled(samples))
        signals.append([each.tolist() for each in (counts, *others)])
    truth = [0] * len(splits.test) + [1] * len(strange)
    flagged = (fmean(count > familiar.most_new for count in each[0]) for each in signals)
    return *(roc_auc_score(truth, usual + other) for usual, other in zip(*signals, strict=True)), *flagged


def unfamiliar(pool: ProcessPoolExecutor) -> None:
    numbers = range(prunelab.load_data(data_folder() / IOT).class_count)
    rows = (
        [
            name,
            *(f"{fmean(each):.3f}" for each in zip(*pool.map(left_out, numbers, [drop] * len(numbers)), strict=True)),
        ]
        for name, drop in (("All", ()), ("Without addresses", ("addresses",)))
    )
    headers = ["Features", "AUC", "Maximum softmax", "Isolation forest", "Known flagged", "Left out flagged"]
    print_table(headers, rows)


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as workers:
        for each in sys.argv[1:] or ["rate", "classes", "unfamiliar"]:
            {"rate": rate, "classes": classes, "unfamiliar": unfamiliar}[each](workers)
