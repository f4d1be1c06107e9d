"""What the benchmarks share: the data folder, models, timing and tables."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np
import torch

import prunelab
from prunelab.targets.onnx_runtime.onnx_file import onnxruntime
from prunelab.targets.timing import Timing, interleaved

ROOT = Path(__file__).parent.parent
TOKENS_TIMED = 64
TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
}


def data_folder() -> Path:
    if "PRUNELAB_DATA" not in os.environ:
        sys.exit("Set PRUNELAB_DATA to the folder with the data sets; see docs/measurements.md.")
    return Path(os.environ["PRUNELAB_DATA"])


def open_model(name: str, data: prunelab.Data, **settings: object) -> prunelab.Artifact:
    """One of `TIMM`, or a CIFAR ResNet, with its published weights."""
    if name in TIMM:
        return prunelab.load_model(f"timm:{TIMM[name]}", data, **settings)
    return prunelab.load_model(name, data, weights=data_folder() / f"resnets/{name}.safetensors", **settings)


def named_model(name: str) -> tuple[prunelab.Artifact, prunelab.Data]:
    """The model with the data that it was trained for: the ImageNet sample, or CIFAR-10."""
    data = prunelab.load_data(data_folder() / ("imagenet-sample" if name in TIMM else "cifar-10-batches-bin"))
    return open_model(name, data), data


def machine() -> str:
    """The processor, with those of its instructions that decide how fast int8 and training are, and the threads."""
    facts = torch.cpu.get_capabilities()
    names = {"avx2": "AVX2", "avx512_f": "AVX-512", "avx512_vnni": "VNNI", "avx512_bf16": "bfloat16", "amx_tile": "AMX"}
    threads = torch.get_num_threads()
    instructions = ", ".join(title for name, title in names.items() if facts.get(name))
    return f"{facts['cpu_name']} ({instructions or facts['architecture']}), {threads} thread{'s' * (threads > 1)}"


class OnnxFile:
    """A file as a user would run it: ONNX Runtime's defaults, one thread, one input."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options)
        generator, self._inputs = np.random.RandomState(0), {}
        for port in self._session.get_inputs():
            if port.type == "tensor(float)":
                # A file that takes images of any size says which it was made for.
                is_fixed = all(isinstance(size, int) for size in port.shape[1:])
                stated = self._session.get_modelmeta().custom_metadata_map
                shape = port.shape[1:] if is_fixed else json.loads(stated["input_shape"])
                self._inputs[port.name] = generator.rand(1, *shape).astype(np.float32)
            else:
                ranges = {"input_ids": (100, 1000), "attention_mask": (1, 2), "token_type_ids": (0, 1)}
                self._inputs[port.name] = generator.randint(*ranges[port.name], (1, TOKENS_TIMED))

    def once(self) -> float:
        started = time.perf_counter()
        self._session.run(None, self._inputs)
        return time.perf_counter() - started


def time_files(files: Sequence[Path], seconds: float) -> list[Timing]:
    return interleaved(list(map(OnnxFile, files)), seconds)


def race(contenders: Mapping[str, Callable[[], object]], repeats: int = 3) -> dict[str, float]:
    """Each contender's median seconds. They take turns, so that drift in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(times) for name, times in seconds.items()}


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield "| " + " | ".join(headers) + " |"
    yield "|" + "---|" * len(headers)
    for row in rows:
        yield "| " + " | ".join(map(str, row)) + " |"


def table_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(table_lines(headers, rows))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headers, rows):
        print(line, flush=True)


def write_between(page: Path, marker: str, text: str) -> None:
    """Put the text between a page's `<!-- marker -->` and `<!-- /marker -->`."""
    between = re.compile(f"(?<=<!-- {marker} -->).*?(?=<!-- /{marker} -->)", re.DOTALL)
    content, count = between.subn(lambda _: text, page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} must have one pair of <!-- {marker} --> and <!-- /{marker} -->.")
    page.write_text(content, encoding="utf-8")
