"""Three models, pruned to half their time in ExecuTorch, OpenVINO and LiteRT; and ResNet-20 for a microcontroller.

    python -m benchmarks.runtimes [resnet18 | mobilenetv2 | distilbert | micro]...

A model's name may be followed by some of its rows, as in resnet18:litert,int8. The three keep their depth and calibrate
on 128 inputs, since each plan that is tried costs a conversion. The int8 artifact is one for all runtimes: the model
at 70% of its FLOPs, quantised for ONNX Runtime.
"""

import sys
import tempfile
from pathlib import Path

import prunelab
from benchmarks.any_model import DISTILBERT, texts
from benchmarks.harness import named_model, print_table
from prunelab.targets.registry import TARGETS

RUNTIMES = ("openvino", "litert", "executorch")
QUICKLY = {"depth": False, "samples": 128}
MICRO_STEPS, MICRO_IMAGES = 4000, 2000


def in_runtimes(name: str, rows: list[str], folder: Path):
    if name == "distilbert":
        (data, test), original = texts("sst2", "sentence"), prunelab.load_model(DISTILBERT)
    else:
        (original, data), test = named_model(name), None
    for runtime in (each for each in RUNTIMES if each in rows):
        result = prunelab.prune(
            original, data, test=test, keep="latency=50%", target=runtime, options=QUICKLY, steps=0, limit=32
        )
        written = prunelab.export(result.artifact, folder / f"{name}{TARGETS[runtime].endings[0]}")
        time = f"{result.original.latency_ms:.3g} to {result.pruned.latency_ms:.3g} ms ({100 / result.speedup:.1f}%)"
        slow = ", ".join(written.slow_operations)
        yield [
            name,
            runtime,
            time,
            result.budget["met"],
            f"{written.max_difference:.1e}",
            slow,
            f"{result.seconds:.0f}",
        ]
    if "int8" not in rows:
        return
    twin = prunelab.prune(original, data, test=test, keep="flops=70%", precision="int8", options=QUICKLY, steps=0)
    found = {each: prunelab.evaluate(twin.artifact, test or data, target=each).accuracy for each in RUNTIMES}
    scores = ", ".join(
        f"{each} {100 * value:.1f}" for each, value in ({"onnxruntime": twin.pruned.accuracy} | found).items()
    )
    yield [name, "int8", f"{scores}, on {twin.pruned.samples:,} inputs", twin.details["int8"], "", "", ""]


def micro(folder: Path) -> None:
    original, data = named_model("resnet20")
    request = {"keep": ["flash=100KB", "ram=75%"], "steps": MICRO_STEPS, "training": {"batch_size": 32}}
    result = prunelab.prune(original, data, target="tflite-micro", limit=MICRO_IMAGES, **request)
    written, shares = prunelab.export(result.artifact, folder / "micro.tflite"), result.budget["achieved_pct"]
    sizes = (
        f"{size:,} ({shares[kind]:.1f}%)" for kind, size in (("flash", written.flash_bytes), ("ram", written.ram_bytes))
    )
    scores = (f"{100 * each.accuracy:.2f}" for each in (result.original, result.pruned))
    headers = ["Flash", "Arena", "Original", "In the interpreter", "Parameters", "Steps", "Seconds"]
    print_table(headers, [[*sizes, *scores, f"{result.pruned.params:,}", result.steps, f"{result.seconds:.0f}"]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[1:] or ["resnet18", "mobilenetv2", "distilbert", "micro"]:
            if each == "micro":
                micro(Path(scratch))
            else:
                headers = ["Model", "Runtime", "Time", "Met", "Largest difference", "Off the fast path", "Seconds"]
                name, _, rows = each.partition(":")
                print_table(headers, in_runtimes(name, rows.split(",") if rows else [*RUNTIMES, "int8"], Path(scratch)))
