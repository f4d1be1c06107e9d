"""The forms in which a transformer is written, where PyTorch's exporter would choose slower ones.

All are standard ONNX. On a CPU, ONNX Runtime's fused attention is no faster than the two products and the softmax.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import BOOL, FLOAT
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

LOWEST = float(np.finfo(np.float32).min)
# These treat each token by itself. The last two are the placeholders of `layered.py`.
BY_TOKEN = {"Add", "Sum", "Mul", "Div", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh", "Split", "Linear", "Rounded"}


def attention(
    query: FLOAT,
    key: FLOAT,
    value: FLOAT,
    attn_mask: FLOAT | BOOL | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> FLOAT:
    """Translate `scaled_dot_product_attention`.

    A query whose keys are all masked gives zeros. The exporter finds those by the NaN in every head's probabilities;
    here the mask shows them, once for all layers.
    """
    heads, keys = (_shape(each) for each in (query, key))
    if dropout_p or is_causal or enable_gqa or not isinstance(heads[-1], int):
        arguments = attn_mask, dropout_p, is_causal, scale, enable_gqa
        return aten_scaled_dot_product_attention(query, key, value, *arguments)  # type: ignore[no-any-return]
    ops: Any = op
    last = len(keys) - 1
    scores = ops.MatMul(query, ops.Transpose(key, perm=[*range(last - 1), last, last - 1]))
    scores = ops.Mul(scores, ops.Constant(value_float=heads[-1] ** -0.5 if scale is None else scale))
    if attn_mask is None:
        return ops.MatMul(ops.Softmax(scores, axis=-1), value)  # type: ignore[no-any-return]
    zero, infinite, lowest = (ops.Constant(value_float=each) for each in (0.0, -np.inf, LOWEST))
    bias = ops.Where(attn_mask, zero, infinite) if attn_mask.dtype == ir.DataType.BOOL else attn_mask
    has_keys = ops.Greater(ops.ReduceMax(bias, ops.Constant(value_ints=[-1])), infinite)
    mixed = ops.MatMul(ops.Softmax(ops.Add(scores, ops.Max(bias, lowest)), axis=-1), value)
    return ops.Mul(mixed, ops.Cast(has_keys, to=FLOAT.dtype))  # type: ignore[no-any-return]


def keep_norms_apart(graph: ir.Graph) -> None:
    """Write the sum before each LayerNorm as Sum, which ONNX Runtime does not fuse with it.

    Its SkipLayerNormalization takes several times as long on a CPU as the two do: a seventh of an int8 encoder's time.
    """
    for node in graph:
        source = node.inputs[0] if node.op_type == "LayerNormalization" else None
        producer = source.producer() if source else None
        if producer and producer.op_type == "Add" and all(len(_shape(each)) == 3 for each in producer.inputs):
            producer.op_type = "Sum"


def drop_unread_tokens(graph: ir.Graph) -> None:
    """Where a head reads only the first token, compute only that one after the last attention."""
    narrowed: dict[ir.Node, None] = {}
    for node in reversed(graph):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        is_unread = all(reader in narrowed or _takes_first_token(reader) for reader in readers)
        if readers and is_unread and _is_by_token(node) and not any(each.is_graph_output() for each in node.outputs):
            narrowed[node] = None
    firsts: dict[ir.Value, ir.Value] = {}
    for node in reversed(narrowed):
        for place, value in enumerate(node.inputs):
            if value and len(_shape(value)) == 3 and value.producer() not in narrowed:
                if value not in firsts:
                    firsts[value] = _first_token(graph, value, before=node)
                node.replace_input_with(place, firsts[value])
        for output in node.outputs:
            output.shape = _with_one_token(output)


def _takes_first_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 1 or node.inputs[1] is None:
        return False
    index = ir.convenience.get_const_tensor(node.inputs[1])
    return index is not None and index.numpy().tolist() == 0


def _is_by_token(node: ir.Node) -> bool:
    """Tell whether each token of the node's (batch, tokens, channels) outputs depends on that token's inputs alone."""
    if any(each is not None and each.shape is None for each in node.inputs) or len(_shape(node.outputs[0])) != 3:
        return False
    ranks = [len(_shape(each)) for each in node.inputs]
    if node.op_type == "MatMul":
        return ranks == [3, 2]
    if node.op_type in ("LayerNormalization", "Split") and node.attributes.get_int("axis") not in (-1, 2):
        return False
    return node.op_type in (*BY_TOKEN, "LayerNormalization") and 2 not in ranks


def _first_token(graph: ir.Graph, value: ir.Value, before: ir.Node) -> ir.Value:
    index = ir.node("Constant", [], {"value_ints": [0]})
    taken = ir.node("Gather", [value, index.outputs[0]], {"axis": 1})
    (first,) = taken.outputs
    index.outputs[0].name, first.name = f"{value.name}:index", f"{value.name}:first"
    first.type, first.shape = value.type, _with_one_token(value)
    graph.insert_before(before, [index, taken])
    return first


def _with_one_token(value: ir.Value) -> ir.Shape | None:
    return ir.Shape([value.shape[0], 1, value.shape[2]]) if value.shape else None


def _shape(value: Any) -> tuple[Any, ...]:
    return tuple(value.shape or ()) if value is not None else ()
