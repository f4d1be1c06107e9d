"""Any other graph, through emx-onnx-cgen. Its code is then made private, strict C99 and thrifty with the stack."""

import math
import re
from dataclasses import dataclass

import onnx

from prunelab.console import silenced
from prunelab.errors import PrunelabError, first_line, from_extra
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.onnx_file import onnx_of

ENTRY = "run_graph"
CODE_BYTES, CODE_BYTES_PER_NODE, STACK_BYTES = 2048, 256, 1024
DECLARATION = re.compile(r"^    (\w+) (tmp\w+)((?:\[\d+\])+);\n", re.MULTILINE)
CALL = re.compile(r"^    node\w+\(.*\);\n", re.MULTILINE)


@dataclass(frozen=True)
class GraphCode:
    """`source` defines the function ENTRY, from the inputs to the scores."""

    source: str
    flash: int
    ram: int


def graph_code(deployed: Deployed) -> GraphCode:
    compiler = from_extra("emx_onnx_cgen.compiler", "c")
    model = _without_names(onnx_of(deployed, batch=1))
    options = compiler.CompilerOptions(model_name=ENTRY, large_temp_threshold_bytes=0, large_weight_threshold=0)
    try:
        with silenced():
            source = compiler.Compiler(options).compile(model)
    except Exception as error:
        raise PrunelabError(f"C cannot express this model: {first_line(error)}. `--format onnx` can.") from error
    if re.search(r"\b(malloc|calloc|realloc)\(", source):
        kinds = re.findall(r"OpType: (\w+)", re.split(r"\b(?:malloc|calloc|realloc)\(", source)[0])
        raise PrunelabError(f"C cannot express the operation {kinds[-1]} without a heap. `--format onnx` can.")
    source = re.sub(
        rf"^_Bool {ENTRY}_load\(.*?^}}\n|^extern const [^\n]*\n", "", source, flags=re.MULTILINE | re.DOTALL
    )
    definitions, entry = re.sub(r"^const ", "static const ", source, flags=re.MULTILINE).split(f"\nvoid {ENTRY}(")
    entry, stack = _sharing_the_stack(entry)
    constants = sum(onnx.numpy_helper.to_array(each).nbytes for each in model.graph.initializer)
    flash = constants + CODE_BYTES + CODE_BYTES_PER_NODE * len(model.graph.node)
    return GraphCode(f"{definitions}\nstatic void {ENTRY}({entry}", flash, stack + STACK_BYTES)


def _without_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """The generator copies names and metadata into comments, where the user's text must not go."""
    graph, names = model.graph, {"": ""}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    model.ClearField("metadata_props")
    for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        value.name = renamed(value.name)
    for node in graph.node:
        node.name, node.input[:], node.output[:] = node.op_type, map(renamed, node.input), map(renamed, node.output)
    return model


def _sharing_the_stack(entry: str) -> tuple[str, int]:
    """Floats whose lifetimes do not overlap share one array. Also gives the bytes of stack.

    Passing each as `void *` also mends the conversions to `const` arrays that C99 does not allow.
    """
    found = {
        name: (kind, math.prod(map(int, sizes[1:-1].split("][")))) for kind, name, sizes in DECLARATION.findall(entry)
    }
    floats = {name: size for name, (kind, size) in found.items() if kind == "float"}
    calls = [re.findall(r"\btmp\w+", call) for call in CALL.findall(entry)]
    last = {name: position for position, names in enumerate(calls) for name in names}
    offsets: dict[str, int] = {}
    for position, names in enumerate(calls):
        for name in (name for name in names if name in floats and name not in offsets):
            taken = sorted(
                (offset, offset + floats[other]) for other, offset in offsets.items() if last[other] >= position
            )
            offset = 0
            for start, end in taken:
                offset = offset if offset + floats[name] <= start else max(offset, end)
            offsets[name] = offset
    length = max((offset + floats[name] for name, offset in offsets.items()), default=0)

    def passed(name: re.Match[str]) -> str:
        return f"(void *)(shared + {offsets[name[0]]})" if name[0] in offsets else f"(void *){name[0]}"

    entry = DECLARATION.sub(lambda declared: "" if declared[2] in floats else declared[0], entry)
    entry = CALL.sub(lambda call: re.sub(r"\btmp\w+", passed, call[0]), entry)
    entry = entry.replace("{\n", f"{{\n    float shared[{length}];\n" if length else "{\n", 1)
    return entry, 4 * length + sum(8 * size for name, (_, size) in found.items() if name not in floats)
