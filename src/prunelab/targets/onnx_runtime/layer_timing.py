"""The time of single layers, read from ONNX Runtime's profiler.

Many layers run side by side in one graph. So a drift in the machine's speed hits all alike, and no layer finds its
weights in the cache, as in a real model. The changes of layout and precision at each layer's two ends, which a real
model would not have, are left out.
"""

import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from prunelab.artifact.quantization import ActivationScale
from prunelab.console import progress
from prunelab.scratch import scratch_folder
from prunelab.structure.layer_shapes import LayerShape
from prunelab.targets.onnx_runtime.onnx_file import session_of
from prunelab.targets.onnx_runtime.writer import Writer
from prunelab.targets.rewriting import Weights
from prunelab.targets.timing import LatencyOptions

OPSET, IR_VERSION = 20, 10
MOST_VALUES, MOST_LAYERS = 2**25, 160
FEWEST_RUNS, MOST_RUNS, SECONDS = 4, 30, 0.3
CONVERSIONS = re.compile(r"Reorder|Transpose$|QuantizeLinear|DequantizeLinear")
ACTIVATIONS = {
    "relu": "Relu",
    "hardswish": "HardSwish",
    "gelu": "Gelu",
    "sigmoid": "Sigmoid",
    "hardsigmoid": "HardSigmoid",
    "leaky_relu": "LeakyRelu",
    "tanh": "Tanh",
}
SIGNED, RECTIFIED = ActivationScale(scale=0.05, zero_point=128), ActivationScale(scale=0.05, zero_point=0)
CONVERTED_VALUES = 2**17


def time_layers(shapes: Sequence[LayerShape], integer: bool, options: LatencyOptions) -> list[float]:
    """Each layer's seconds."""
    chunks = list(_chunks(shapes, options.batch))
    found = []
    for chunk in progress(chunks, "Timing layers", len(chunks)):
        writer, inputs, outputs = Writer(), dict[str, tuple[int, ...]](), []
        for number, shape in enumerate(chunk):
            writer.prefix = f"layer{number}"
            outputs.append(_write(writer, shape, integer and not shape.transposed, options.batch, inputs))
        seconds = [0.0] * len(chunk)
        for (name, kind), least in _profile(writer, inputs, outputs, options).items():
            if not CONVERSIONS.match(kind) and (named := re.search(r"layer(\d+):", name)):
                seconds[int(named[1])] += least
        found += seconds
    return found


def time_conversion(options: LatencyOptions) -> float:
    """The seconds in which one value turns from a float into a byte, or back."""
    writer = Writer()
    output = writer.rounded("x", SIGNED)
    return sum(_profile(writer, {"x": (1, CONVERTED_VALUES)}, [output], options).values()) / 2 / CONVERTED_VALUES


def _chunks(shapes: Sequence[LayerShape], batch: int) -> Iterator[list[LayerShape]]:
    chunk: list[LayerShape] = []
    for shape in shapes:
        if chunk and (len(chunk) == MOST_LAYERS or batch * sum(each.values for each in chunk) > MOST_VALUES):
            yield chunk
            chunk = []
        chunk.append(shape)
    if chunk:
        yield chunk


def _write(writer: Writer, shape: LayerShape, integer: bool, batch: int, inputs: dict[str, tuple[int, ...]]) -> str:
    """Add the layer and its inputs, and give its output's name."""

    def placed(name: str, channels: int, size: tuple[int, ...]) -> str:
        axes = (channels, *size) if shape.kernel else (*size, channels)
        inputs[name := f"{writer.prefix}:{name}"] = (batch * shape.repeats, *axes)
        return name

    x, bias = placed("x", shape.inputs, shape.size), np.zeros(shape.outputs, np.float32)
    if integer:
        weights = Weights(np.ones(shape.weight_shape, np.int8), bias, np.full(shape.outputs, 1e-3, np.float32))
        y = writer.layer(shape, writer.rounded(x, SIGNED), weights, SIGNED.scale)
    else:
        y = writer.layer(shape, x, Weights(np.full(shape.weight_shape, 1e-3, np.float32), bias))
    in_bytes = integer and bool(shape.kernel)
    # A float convolution takes a sum in for next to nothing, if its other term comes from a convolution too.
    if shape.adds and (in_bytes or not shape.kernel):
        terms = [y, placed("skip", shape.outputs, shape.output_size)]
        y = writer.node("Add", [writer.rounded(term, SIGNED) for term in terms] if in_bytes else terms)
    if in_bytes:
        y = writer.rounded(y, RECTIFIED if shape.activation == "relu" else SIGNED)
    if shape.activation == "silu":
        return writer.node("Mul", [y, writer.node("Sigmoid", [y])])
    if shape.activation and not (in_bytes and shape.activation == "relu"):
        return writer.node(ACTIVATIONS[shape.activation], [y])
    return y


def _profile(
    writer: Writer, inputs: dict[str, tuple[int, ...]], outputs: list[str], options: LatencyOptions
) -> dict[tuple[str, str], float]:
    """The seconds of each node that the runtime ran, by its name and kind. Noise only adds, so fast runs count."""
    graph = helper.make_graph(
        writer.nodes,
        "layers",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        writer.constants,
    )
    model: onnx.ModelProto = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
    )
    values = np.random.RandomState(0).randn(max(map(math.prod, inputs.values()))).astype(np.float32)
    feed = {name: values[: math.prod(shape)].reshape(shape) for name, shape in inputs.items()}
    with scratch_folder() as folder:
        session, started = session_of(model, options.threads, profile=folder / "profile"), time.perf_counter()
        for run in range(1, MOST_RUNS + 1):
            session.run(None, feed)
            if run >= FEWEST_RUNS and time.perf_counter() - started > SECONDS:
                break
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            microseconds[event["name"], event["args"]["op_name"]].append(event["dur"])
    # The profiler counts whole microseconds. A mean over the faster half resolves less than one.
    return {key: float(np.sort(each)[: len(each) // 2].mean()) / 1e6 for key, each in microseconds.items()}
