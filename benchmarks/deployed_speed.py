"""The C export against ONNX Runtime and against its own dense form, and block removal in ONNX Runtime.

One core, batch 1. Name parts to run only those: packets, sparse, crossover, depth.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import prunelab
from benchmarks.harness import data_folder, named_model, print_table, race
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.onnx_file import onnxruntime, session_of

CALLS = 500
LOOP = """
#include "model.c"
int repeat(const float *inputs, int count, int calls)
{
    int call, total = 0;
    for (call = 0; call < calls; call++) total += model_predict(inputs + call % count * MODEL_INPUTS, NULL);
    return total;
}
"""
SCRATCH = tempfile.TemporaryDirectory()


def inputs_for(artifact: prunelab.Artifact) -> np.ndarray:
    return Deployed(artifact.model, artifact.preprocessing).example_inputs(8).tensors[0].numpy()


def in_c(artifact: prunelab.Artifact, **options: object) -> Callable[[], object]:
    folder, inputs = Path(tempfile.mkdtemp(dir=SCRATCH.name)), inputs_for(artifact)
    prunelab.export(artifact, folder, quiet=True, **options)
    (folder / "loop.c").write_text(LOOP)
    flags = ["-std=c99", "-O3", "-march=native", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, folder / "loop.c", "-o", folder / "loop.so"], check=True)
    library = ctypes.CDLL(folder / "loop.so")
    return lambda: library.repeat(ctypes.c_void_p(inputs.ctypes.data), len(inputs), CALLS)


def in_onnx_runtime(artifact: prunelab.Artifact) -> Callable[[], object]:
    """With its inputs and outputs bound beforehand, which leaves the least of Python's overhead in its time."""
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "model.onnx")
    prunelab.export(artifact, path, quiet=True)
    session, inputs = session_of(path, threads=1), inputs_for(artifact)[:1]
    binding = session.io_binding()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in (inputs, session.run(None, {"input": inputs})[0])]
    binding.bind_ortvalue_input("input", values[0])
    binding.bind_ortvalue_output("scores", values[1])
    return lambda held=values: [session.run_with_iobinding(binding) for _ in range(CALLS)]


def microseconds(**contenders: Callable[[], object]) -> list[float]:
    return [1e6 * seconds / CALLS for seconds in race(contenders, repeats=21).values()]


def packets() -> None:
    data, rows = prunelab.load_data(data_folder() / "packets/iot-devices.csv.gz", use="addresses"), []
    models = {name: prunelab.load_model(name, data) for name in ("ids-small", "mlp:200", "mlp:3")}
    narrow = prunelab.prune(models["ids-small"], data, method="magnitude", keep="width=4%", quiet=True)
    for name, artifact in (models | {"ids-small, width=4%": narrow.artifact}).items():
        ours, theirs = microseconds(c=in_c(artifact, layout="dense"), onnx=in_onnx_runtime(artifact))
        size = sum(parameter.numel() for parameter in artifact.model.parameters())
        rows.append([name, f"{size:,}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x"])
    print_table(["Dense model", "Parameters", "C (µs)", "ONNX Runtime (µs)", "Speed of C"], rows)


def sparse() -> None:
    data, rows = prunelab.load_data(data_folder() / "mnist"), []
    trained = prunelab.train("mlp:300", data, epochs=3, quiet=True).artifact
    dense = in_c(trained)
    for keep in ("weights=5%", "weights=2%"):
        result = prunelab.prune(trained, data, method="class-blind", keep=keep, epochs=1, quiet=True)
        ours, theirs = microseconds(sparse=in_c(result.artifact), dense=dense)
        rows.append([keep, f"{result.pruned.accuracy:.2%}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x"])
    print_table(["mlp:300", "Accuracy", "C (µs)", "Dense C (µs)", "Speed"], rows)


def crossover() -> None:
    rows = []
    for name, shape in (("mlp:300", 784), ("mlp:64", 64)):
        speeds = []
        for density in (0.3, 0.2, 0.1, 0.05):
            artifact = prunelab.load_model(name, (torch.rand(20, shape), torch.arange(20) % 2))
            weight = artifact.model[1].weight.data
            weight *= torch.rand_like(weight) < density
            ours, theirs = microseconds(**{layout: in_c(artifact, layout=layout) for layout in ("sparse", "dense")})
            speeds.append(f"{theirs / ours:.2f}x")
        rows.append([f"{shape} x {name[4:]}", *speeds])
    print_table(["Sparse against dense", "30% kept", "20%", "10%", "5%"], rows)


def depth() -> None:
    model, data = named_model("resnet56")
    rows = []
    for method in ("consensus", "magnitude"):
        found = prunelab.prune(model, data, method=method, keep="flops=50%", limit=100, latency=True, quiet=True)
        times = (f"{each.latency_ms:.2f}" for each in (found.original, found.pruned))
        rows.append([method, f"{found.flops_reduction_pct:.1f}%", *times, f"{found.speedup:.2f}x"])
    print_table(["ResNet-56", "FLOPs reduction", "Before (ms)", "After (ms)", "Speed-up"], rows)


if __name__ == "__main__":
    for part in (packets, sparse, crossover, depth):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
            print()
