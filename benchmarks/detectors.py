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

import prunelab
from benchmarks.harness import data_folder, print_table
from prunelab.api.subject import Subject
from prunelab.data import split
from prunelab.evaluation.measurement import class_logits

UNSW, IOT = "flows/unsw-nb15.csv.gz", "packets/iot-devices.csv.gz"
# Each has its file, how that is read, and the budget of flash.
SETS = {
    "UNSW-NB15": (UNSW, {"drop": ["id", "attack_cat"]}, "4KB"),
    "UNSW-NB15 by attack": (UNSW, {"label": "attack_cat", "drop": ["id", "label"]}, "4KB"),
    "CIC-IDS2017 sample": ("flows/cic-ids2017-sample.csv.gz", {}, "4KB"),
    "iot-devices": (IOT, {"use": "addresses"}, "16KB"),
}
MODEL, TRAINING_STEPS, PRUNING_STEPS = "mlp:128,128", 2000, 7500
LEFT_OUT_MODEL, LEFT_OUT_STEPS = "mlp:64", 1000
QUIETLY = {"threads": 1, "quiet": True}


def pruned(name: str, seed: int, detector: dict) -> dict:
    file, options, flash = SETS[name]
    data, shared = prunelab.load_data(data_folder() / file, **options), {"seed": seed, **QUIETLY}
    large = prunelab.train(MODEL, data, steps=TRAINING_STEPS, **detector, **shared)
    request = {"keep": f"flash={flash}", "target": "c", "precision": "int8", "steps": PRUNING_STEPS}
    request["training"] = {"batch_size": 512}
    result = prunelab.prune(large.artifact, data, baselines=True if seed == 0 else "tree", **request, **shared)
    return result.pruned.to_dict() | {"flash": result.budget["achieved"]["flash"], "seconds": result.seconds}


def rate(pool: ProcessPoolExecutor) -> None:
    runs = [pool.submit(pruned, "UNSW-NB15", seed, {"benign": "0", "false_alarms": "1%"}) for seed in range(10)]
    found, keys = [run.result() for run in runs], ("false_alarm_rate", "detection_rate")
    rows = [[100 * each[key] for each in (run, run["baselines"]["tree"]) for key in keys] for run in found]
    rows = [*enumerate(rows), ("Mean", list(map(fmean, zip(*rows, strict=True))))]
    headers = ["Seed", "False alarms", "Detection", "The tree's false alarms", "The tree's detection"]
    print_table(headers, ([seed, *(f"{each:.2f}" for each in row)] for seed, row in rows))
    boosting = found[0]["baselines"]["boosting"]
    print(f"At most {max(run['flash'] for run in found):,} bytes, in {fmean(run['seconds'] for run in found):.0f} s.")
    print("Boosting, seed 0: {detection_rate:.2%} at {false_alarm_rate:.2%}".format(**boosting))


def classes(pool: ProcessPoolExecutor) -> None:
    def row(name: str, found: list[dict]) -> list[str]:
        scores = [run["macro_f1"] for run in found], [run["baselines"]["tree"]["macro_f1"] for run in found]
        shown = (f"{fmean(each):.3f} ({', '.join(f'{score:.3f}' for score in each)})" for each in scores)
        boosting = found[0]["baselines"]["boosting"]["macro_f1"]
        return [name, f"{max(run['flash'] for run in found):,}", *shown, f"{boosting:.3f}"]

    runs = {name: [pool.submit(pruned, name, seed, {}) for seed in range(3)] for name in list(SETS)[1:]}
    headers = ["Data", "Bytes", "Macro-F1", "The tree's", "Boosting, seed 0"]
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
