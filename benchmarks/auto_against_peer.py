"""`auto` beside Torch-Pruning at its best, at the same size and steps.

    python -m benchmarks.auto_against_peer FOLDER [ROW...]

FOLDER keeps each row's models and figures, so rows can run one at a time. Without rows, all that are missing run.
`time` compares the time to prune, and `table` times the models and prints the table. The peer's choices are made on
validation data.
"""

import json
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch

import prunelab
from benchmarks import torch_pruning_peer as peer
from benchmarks.harness import cifar_resnet, data_folder, print_table, race
from prunelab.api.options import Options
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.evaluation import measure
from prunelab.methods import Budget
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import channels_last, infer
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.timing import LatencyOptions, Timed, interleaved

TUNING_STEPS = 50
# The peer ends with its last weights too.
LAST_WEIGHTS = {"keep_best": False}
PEER_RATES = {"sgd": (3e-4, 1e-3, 3e-3, 1e-2), "adamw": (2e-3, 6e-3)}


@dataclass(frozen=True)
class Row:
    model: str
    keep: str
    steps: int = 0
    epochs: int = 0
    drop: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0,)

    def open(self, seed: int) -> Subject:
        folder = data_folder()
        if self.model.startswith("resnet"):
            model, data = cifar_resnet(self.model)
        elif self.model.startswith("timm"):
            model = prunelab.load_model(self.model, data := prunelab.load_data(folder / "imagenet-sample"))
        else:
            data = prunelab.load_data(folder / "packets/iot-devices.csv.gz", use="all", drop=self.drop, seed=seed)
            model = prunelab.train(self.model, data, epochs=self.epochs, training=LAST_WEIGHTS, seed=seed).artifact
        return Subject.of(model, data, None, torch.device("cpu"), seed)


ROWS = {
    "56": Row("resnet56", "flops=50%"),
    "56-200": Row("resnet56", "flops=50%", steps=200),
    "56-4000": Row("resnet56", "flops=50%", steps=4000),
    "56-quarter": Row("resnet56", "flops=25%"),
    "20": Row("resnet20", "flops=50%"),
    "32": Row("resnet32", "flops=50%"),
    "44": Row("resnet44", "flops=50%"),
    "imagenet-18": Row("timm:resnet18.a1_in1k", "flops=70%"),
    "imagenet-50": Row("timm:resnet50.a1_in1k", "flops=70%"),
    "ids": Row("ids-small", "params=5000", epochs=60, seeds=(0, 1, 2)),
    "ids-no-addresses": Row("ids-small", "params=5000", epochs=60, drop=("addresses",), seeds=(0, 1, 2)),
}


def run_auto(row: Row, subject: Subject, seed: int) -> tuple[torch.nn.Module, dict]:
    length = {"epochs": row.epochs} if row.epochs else {"steps": row.steps}
    result = prunelab.prune(
        subject.given, subject.data, keep=row.keep, round_to=1, training=LAST_WEIGHTS, seed=seed, **length
    )
    score = "macro_f1" if row.epochs else "accuracy"
    return result.model, {
        "original": result.original[score],
        "score": result.pruned[score],
        "flops": result.pruned.flops,
        "params": result.pruned.params,
        "seconds": result.seconds,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "choice": "fresh" if result.details.get("fresh") else "",
    }


def run_peer(row: Row, subject: Subject, seed: int) -> tuple[torch.nn.Module, dict]:
    original, splits = subject.model, subject.splits(seed)[0]
    train, val = subject.feed(splits.train), subject.feed(splits.val if row.epochs else splits.val.limited(1000, seed))
    example = train.example()
    calibration = train.over(train.samples.balanced(256 if row.model.startswith("timm") else 1024, seed))
    ((kind, ceiling),) = Budget(Budget.parse(row.keep), measure_cost(original, example)).ceilings.items()

    def log_probabilities(model: torch.nn.Module) -> torch.Tensor:
        with channels_last(model, example):
            return torch.cat([infer(model, inputs) for inputs, _ in val.batches()]).log_softmax(1)

    theirs = log_probabilities(original)

    def badness(model: torch.nn.Module) -> float:
        if row.epochs:
            return -measure(model, val, subject.given.classes).macro_f1
        return float((theirs.exp() * (theirs - log_probabilities(model))).sum().nan_to_num(torch.inf))

    torch.manual_seed(seed)
    grads = peer.gradients(original, calibration)
    cuts = {str(choice): peer.cut(original, choice, kind, ceiling, example, grads) for choice in peer.CHOICES}
    models = {name: peer.with_new_statistics(model, calibration) for name, model in cuts.items() if model is not None}
    if not row.steps and not row.epochs and row.model.startswith("timm"):
        models |= {f"{name}, old statistics": model for name, model in cuts.items() if model is not None}
    session = Session(Options(steps=row.steps or None, epochs=row.epochs or None), subject.device)
    trainer = session.trainer(subject, train, from_scratch=False)
    trial = max(TUNING_STEPS, trainer.allowed // 30)

    def tuned(model: torch.nn.Module, setting: tuple[str, float], steps: int) -> torch.nn.Module:
        return peer.tuned(model, original, train, trainer.settings, setting[1], setting[0], steps)

    rates = PEER_RATES[trainer.settings.optimizer]
    # A packet model this small predicts nothing until it has trained.
    name = min(
        models,
        key=lambda each: badness(tuned(models[each], ("labels", rates[0]), trial) if row.epochs else models[each]),
    )
    model = models[name]
    if trainer.allowed:
        settings = [(loss, rate) for loss in ("labels", "distill") for rate in rates]
        loss, rate = min(settings, key=lambda each: badness(tuned(model, each, trial)))
        # Short trials favour low rates, so the next higher one gets a whole run too.
        runs = {lr: tuned(model, (loss, lr), trainer.allowed) for lr in rates[rates.index(rate) :][:2]}
        rate = min(runs, key=lambda lr: badness(runs[lr]))
        model, name = runs[rate], f"{name}, {loss}, lr {rate:g}"
    found = subject.measure(model, splits.test)
    score = found.macro_f1 if row.epochs else found.accuracy
    return model, {"score": score, "flops": found.flops, "params": found.params, "choice": name}


def run(folder: Path, name: str) -> None:
    """A name that ends in `:auto` leaves out the peer."""
    name, _, only = name.partition(":")
    row = ROWS[name]
    for seed in row.seeds:
        files = {side: folder / f"{name}.{seed}.{side}.json" for side in ("auto", "peer")[: 1 if only else 2]}
        if all(file.exists() for file in files.values()):
            continue
        subject = row.open(seed)
        torch.save(subject.deployed(subject.model), folder / f"{name}.{seed}.original.pt")
        for side, file in files.items():
            if not file.exists():
                model, figures = (run_peer if side == "peer" else run_auto)(row, subject, seed)
                torch.save(subject.deployed(model), file.with_suffix(".pt"))
                file.write_text(json.dumps(figures | {"threads": torch.get_num_threads()}))
                print(name, seed, side, figures, file=sys.stderr, flush=True)


def time_against_steps() -> None:
    """`auto` with no step, against the peer's 200 steps on labels, which are its quickest."""
    subject = ROWS["56"].open(0)
    train = subject.feed(subject.splits(0)[0].train)
    grads = [torch.zeros_like(parameter) for parameter in subject.model.parameters()]
    half = measure_cost(subject.model, train.example()).flops // 2
    cut = peer.cut(subject.model, peer.CHOICES[0], "flops", half, train.example(), grads)
    settings = Session(Options(steps=200), subject.device).trainer(subject, train, from_scratch=False).settings
    ours = prunelab.prune(subject.given, subject.data, keep="flops=50%", round_to=1, limit=10).seconds
    theirs = race({"peer": lambda: peer.tuned(cut, subject.model, train, settings, 0.003, "labels", 200)}, 1)["peer"]
    print_table(
        ["auto, no step (s)", "The peer's 200 steps (s)", "Ratio"],
        [[f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]],
    )


def table(folder: Path) -> None:
    options, lines, originals = LatencyOptions(), [], {}
    for name, row in ROWS.items():
        found = {
            side: [json.loads(f.read_text()) for f in sorted(folder.glob(f"{name}.*.{side}.json"))]
            for side in ("auto", "peer")
        }
        if not (sides := [side for side in found if found[side]]):
            continue

        def timed(side: str, name: str = name) -> Timed:
            return OnnxRuntime(options).timed(torch.load(folder / f"{name}.0.{side}.pt", weights_only=False))

        if (key := replace(row, keep="", steps=0)) not in originals:
            originals[key] = timed("original")
        before, *after = interleaved([originals[key], *map(timed, sides)], options.seconds)
        scale, style = (1, ".3f") if row.epochs else (100, ".2f")
        line = [name, row.keep, f"{scale * fmean(each['original'] for each in found['auto']):{style}}"]
        for side, timing in zip(sides, after, strict=True):
            scores = [f"{scale * each['score']:{style}}" for each in found[side]]
            mean = f"{scale * fmean(each['score'] for each in found[side]):{style}}"
            line += [mean + f" ({', '.join(scores)})" * (len(scores) > 1), f"{before.median / timing.median:.2f}x"]
        lines.append(line + ([found["peer"][0]["choice"]] if found["peer"] else ["not run", "", ""]))
    print_table(["Row", "Budget", "Original", "auto", "Speed-up", "Peer", "Speed-up", "The peer's choice"], lines)


if __name__ == "__main__":
    (kept := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or [*ROWS, "time", "table"]:
        if each == "time":
            time_against_steps()
        elif each == "table":
            table(kept)
        else:
            # In a process of its own, whose peak of memory is then this row's.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(run, kept, each).result()
