"""A .tflite file as a C array, with a header for the firmware that runs it."""

import math
from typing import Any

import numpy as np

from prunelab.targets.c import literals
from prunelab.targets.c.rendering import rendered
from prunelab.targets.deployed import Deployed
from prunelab.targets.litert import flatbuffer
from prunelab.targets.tflite_micro.integer_file import input_shape

HEADER, SOURCE = "_tflite.h", "_tflite.c"
# The methods of MicroMutableOpResolver whose names are not the operation's in title case.
IRREGULAR = {"BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2", "CUMSUM": "CumSum"}


def c_sources(deployed: Deployed, content: bytes, facts: dict[str, Any], name: str) -> dict[str, bytes]:
    graph = flatbuffer.unpacked(content).subgraphs[0]
    given, scores = (graph.tensors[ends[0]] for ends in (graph.inputs, graph.outputs))
    mean, std = (np.array(getattr(deployed.preprocessing, key) or [at]) for key, at in (("mean", 0.0), ("std", 1.0)))
    gain = 1 / (std * given.quantization.scale[0])
    arrays = {"input_gain": gain, "input_offset": given.quantization.zeroPoint[0] - mean * gain}
    if deployed.knees is not None:
        arrays["input_knee"] = deployed.knees.numpy()
    one, rounding = deployed.one_score, scores.quantization
    values = {
        "name": name,
        "lines": [", ".join(map(str, content[start : start + 24])) for start in range(0, len(content), 24)],
        "facts": facts,
        "methods": [IRREGULAR.get(kind, kind.title().replace("_", "")) for kind in facts["operations"]],
        "shape": input_shape(deployed),
        "bgr": deployed.bgr,
        "arrays": {key: list(map(literals.number, each)) for key, each in arrays.items()},
        "classes": deployed.class_names,
        "input_zero": given.quantization.zeroPoint[0],
        "scores": scores,
        "threshold": one and math.floor(one.threshold / rounding.scale[0]) + rounding.zeroPoint[0],
        "places": None if deployed.kept is None else deployed.kept.tolist(),
        "input_names": deployed.input_names(),
    }
    return {ending: rendered(__package__, f"model{ending}.j2", values).encode() for ending in (HEADER, SOURCE)}
