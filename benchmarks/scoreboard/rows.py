"""The scoreboard's rows. A row is a function from a `Bench` to a `Contest`, and an entry in `ROWS`."""

import math
from dataclasses import replace
from functools import partial

import prunelab
from benchmarks.harness import open_model
from benchmarks.scoreboard import boxes, language, rivals
from benchmarks.scoreboard.bench import Bench, Scored, Work, contest, speedups
from benchmarks.scoreboard.board import Contest, Row
from benchmarks.scoreboard.texts import TextWork

CIFAR, IMAGENET, FLOWERS = "cifar-10-batches-bin", "imagenet-sample", "flowers"
# This side leaves about 73% of the work at 224 pixels, which is near each ImageNet row's budget.
SMALLER_SIDE = 192
GAIN_OVER_INT8 = 1.35
# The photos guide's settings, on a small set.
FEW_PHOTOS, FEW_PHOTOS_SIDE, FEW_PHOTOS_EPOCHS = 1000, 128, 5
FLOWERS_SIDE, FLOWERS_EPOCHS, FLOWERS_TIME = 192, 3, "15m"
MOBILE_SIDE, MOBILE_EPOCHS = 128, 5
STSB, SST2 = ("stsb", "sentence1,sentence2"), ("sst2", "sentence")
# Each with its data, and the repository of its published ONNX file.
ENCODERS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", STSB, "Xenova/all-MiniLM-L6-v2"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", SST2, None),
    "multilingual": ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", STSB, None),
}


def cifar_untrained(bench: Bench) -> Contest:
    work = bench.published("resnet32", bench.data(CIFAR))
    original = work.original()
    ours = work.ours(keep="flops=50%", steps=0)
    return contest(original, ours, rivals.static_int8(work, original), rivals.torch_pruning(work, 0.5))


def cifar(bench: Bench, depth: int, smaller_depth: int) -> Contest:
    data = bench.data(CIFAR)
    work = bench.published(f"resnet{depth}", data)
    original = work.original()
    ours = work.ours(keep="flops=50%")
    smaller = bench.published(f"resnet{smaller_depth}", data).original().called(f"ResNet-{smaller_depth}")
    return contest(original, ours, rivals.static_int8(work, original), smaller)


def deit(bench: Bench) -> Contest:
    work = bench.published("deit", bench.data(IMAGENET))
    original = work.original()
    ours = work.ours(keep="latency=70%")
    smaller = rivals.at_side(work, SMALLER_SIDE).original().called(f"{SMALLER_SIDE} pixels")
    return contest(original, ours, rivals.dynamic_int8(work, original), smaller)


def resnet50_int8(bench: Bench) -> Contest:
    """The budget follows from plain int8's time on this processor."""
    work = bench.published("resnet50", bench.data(IMAGENET))
    original = work.original()
    plain = rivals.static_int8(work, original)
    (timed,), _ = speedups(original, plain)
    percent = math.floor(1000 / (GAIN_OVER_INT8 * timed.speedup)) / 10
    ours = work.ours(keep=f"latency={percent}%", precision="int8")
    small = rivals.at_side(work, SMALLER_SIDE)
    smaller = rivals.static_int8(small, small.original()).called(f"The same at {SMALLER_SIDE} pixels")
    return contest(original, ours, plain, smaller)


def resnet18_untrained(bench: Bench) -> Contest:
    work = bench.published("resnet18", bench.data(IMAGENET))
    original = work.original()
    ours = work.ours(keep="flops=70%", round_to=1, steps=0)
    smaller = rivals.at_side(work, SMALLER_SIDE).original().called(f"{SMALLER_SIDE} pixels")
    return contest(original, ours, rivals.static_int8(work, original), smaller)


def tuning(bench: Bench, name: str) -> Contest:
    data = bench.data(FLOWERS)
    data = replace(data, main=data.main.balanced(FEW_PHOTOS, seed=0))
    model = open_model(name, data, input_shape=[FEW_PHOTOS_SIDE], new_head=True, seed=bench.seed)
    work = bench.work(f"{name}-few-photos", model, data)
    ours = work.ours(prunelab.train, epochs=FEW_PHOTOS_EPOCHS)
    return Contest(ours=ours.entry, rivals=[rivals.tuned_plainly(work, FEW_PHOTOS_EPOCHS).entry])


def flowers(bench: Bench) -> Contest:
    data = bench.data(FLOWERS)
    work = bench.tuned("resnet18", data, FLOWERS_SIDE, FLOWERS_EPOCHS)
    original = work.original()
    ours = work.ours(time=FLOWERS_TIME, options={"resize": True})
    # On a small job of one's own, a smaller network is the strongest rival.
    model = open_model("mobilenetv2", data, input_shape=[MOBILE_SIDE], new_head=True)
    mobile = replace(bench, seed=0).work("mobilenetv2-flowers", model, data)
    smaller = rivals.static_int8(mobile, rivals.tuned_plainly(mobile, MOBILE_EPOCHS))
    label = f"MobileNetV2 at {MOBILE_SIDE} pixels, in plain int8"
    return contest(original, ours, rivals.static_int8(work, original), smaller.called(label))


def _transformer(bench: Bench, name: str) -> Work:
    if name not in ENCODERS:
        return bench.published(name, bench.data(IMAGENET))
    repository, data, _ = ENCODERS[name]
    return TextWork(**vars(bench.work(name, prunelab.load_model(f"hf:{repository}"), bench.texts(*data))))


def _with_rivals(bench: Bench, name: str) -> tuple[Work, Scored, Scored, Scored]:
    work = _transformer(bench, name)
    original = work.original()
    return work, original, *rivals.usual_transformer(work, original, ENCODERS.get(name, [None])[-1])


def int8_alone(bench: Bench, name: str) -> Contest:
    work, original, dynamic, floats = _with_rivals(bench, name)
    return contest(original, work.ours(precision="int8"), dynamic, floats, sized=True)


def beyond_int8(bench: Bench, name: str, gain: float, time: str) -> Contest:
    """The budget follows from the rival's time on this processor."""
    work, original, dynamic, _ = _with_rivals(bench, name)
    (timed,), _ = speedups(original, dynamic)
    percent = math.floor(1000 / (gain * timed.speedup)) / 10
    return contest(original, work.ours(keep=f"latency={percent}%", precision="int8", time=time), dynamic, sized=True)


def stock(bench: Bench, name: str) -> Contest:
    """What is scored and timed is an export of the folder that the model's own library has loaded."""
    work = _transformer(bench, name)

    def through_its_library(model: prunelab.Artifact) -> prunelab.Artifact:
        prunelab.export(model, work.folder / "stock", format="transformers", force=True)
        return prunelab.load_model(f"hf:{work.folder / 'stock'}")

    original, ours = work.original(), work.ours(then=through_its_library, keep="flops=50%", stock=True)
    return contest(original, ours, work.ours(keep="flops=50%").called("The free cut"))


def vocabulary(bench: Bench) -> Contest:
    work = _transformer(bench, "multilingual")
    return contest(work.original(), work.ours(options={"vocabulary": True}), sized=True)


def _int8_row(title: str, name: str) -> Row:
    def meets(found: Contest) -> bool:
        ours, rival = found.ours, found.rivals[0]
        return ours.speedup >= rival.speedup and ours.megabytes <= 1.05 * rival.megabytes and ours.score >= rival.score

    target = "No slower than the usual int8, at most 5% larger, and no less accurate"
    return Row(f"{title}, `--precision int8`", partial(int8_alone, name=name), target, meets)


def _beyond_int8_row(title: str, name: str, gain: float, points: float, time: str, room: float = 1.0) -> Row:
    """The budget asks for `room` times the gain. With none, the noise of two timings decides whether that is met."""
    return Row(
        f"{title}, int8 with a latency budget, `--time {time}`",
        partial(beyond_int8, name=name, gain=room * gain, time=time),
        f"{gain:g}x faster than the usual int8, within {points:g} point{'s' * (points != 1)}",
        lambda found: found.drop <= points and found.ours.speedup >= gain * found.rivals[0].speedup,
    )


def _stock_row(title: str, name: str) -> Row:
    return Row(
        f"{title}, `flops=50%`, `--stock`",
        partial(stock, name=name),
        "Within 0.5 points of the free cut",
        lambda found: found.ours.score >= found.rivals[0].score - 0.5,
    )


def _reaches(found: Contest, score: float, speedup: float = 0, minutes: float = math.inf) -> bool:
    return found.ours.score >= score and found.ours.speedup >= speedup and found.ours.minutes <= minutes


def _tuning_row(title: str, name: str) -> Row:
    return Row(
        f"`train` {title} on {FEW_PHOTOS:,} flowers",
        partial(tuning, name=name),
        "No worse than the loop",
        lambda found: found.ours.score >= found.rivals[0].score,
    )


# The quickest rows have three seeds.
ROWS = {
    "resnet32-untrained": Row(
        "ResNet-32, CIFAR-10, `flops=50%`, `--steps 0`",
        cifar_untrained,
        "87.5 at 1.8x",
        partial(_reaches, score=87.5, speedup=1.8),
        seeds=3,
    ),
    "resnet32": Row(
        "ResNet-32, CIFAR-10, `flops=50%`",
        partial(cifar, depth=32, smaller_depth=20),
        "90.8 at 1.8x, in 3 minutes",
        partial(_reaches, score=90.8, speedup=1.8, minutes=3),
        seeds=3,
    ),
    "resnet56": Row(
        "ResNet-56, CIFAR-10, `flops=50%`",
        partial(cifar, depth=56, smaller_depth=32),
        "92.6 at 1.8x, in 3 minutes",
        partial(_reaches, score=92.6, speedup=1.8, minutes=3),
    ),
    "deit": Row(
        "DeiT-Tiny, ImageNet sample, `latency=70%`", deit, "Within 1.5 points", lambda found: found.drop <= 1.5
    ),
    "resnet50-int8": Row(
        "ResNet-50, ImageNet sample, int8 with a latency budget",
        resnet50_int8,
        f"{GAIN_OVER_INT8}x faster than plain int8, within 2 points",
        lambda found: found.drop <= 2 and found.ours.speedup >= GAIN_OVER_INT8 * found.rivals[0].speedup,
    ),
    "resnet18-untrained": Row(
        "ResNet-18, ImageNet sample, `flops=70%`, `--round-to 1`, `--steps 0`",
        resnet18_untrained,
        "77.1",
        partial(_reaches, score=77.1),
        seeds=3,
    ),
    "flowers": Row(
        f"ResNet-18, flowers, no budget, `--time {FLOWERS_TIME}`, `--set resize=true`",
        flowers,
        "10x within 1 point, on each of three seeds",
        lambda found: found.drop <= 1 and found.ours.speedup >= 10,
    ),
    "train-resnet18": _tuning_row("ResNet-18", "resnet18"),
    "train-mobilenetv2": _tuning_row("MobileNetV2", "mobilenetv2"),
    "train-mobilenetv3": _tuning_row("MobileNetV3-Small", "mobilenetv3"),
    "train-convnext": _tuning_row("ConvNeXt-Atto", "convnext"),
    "minilm-int8": _int8_row("MiniLM-L6, STS-B", "minilm"),
    "distilbert-int8": _int8_row("DistilBERT, SST-2", "distilbert"),
    "deit-int8": _int8_row("DeiT-Tiny, ImageNet sample", "deit"),
    "minilm": _beyond_int8_row("MiniLM-L6, STS-B", "minilm", gain=1.7, points=1, time="10m", room=1.15),
    "distilbert": _beyond_int8_row("DistilBERT, SST-2", "distilbert", gain=3, points=1.5, time="15m"),
    "minilm-stock": _stock_row("MiniLM-L6, STS-B", "minilm"),
    "distilbert-stock": _stock_row("DistilBERT, SST-2", "distilbert"),
    "vocabulary": Row(
        "Multilingual MiniLM-L12, STS-B, `--set vocabulary=true`",
        vocabulary,
        "A third of the size, within 0.3 points",
        lambda found: found.drop <= 0.3 and 3 * found.ours.megabytes <= found.original.megabytes,
    ),
    **language.ROWS,
    **boxes.ROWS,
}
