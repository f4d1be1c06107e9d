"""C for a model that is not a chain, from emx-onnx-cgen, made static, strict C99 and thrifty with the stack."""

import math
import re
from dataclasses import dataclass

import onnx

from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, first_line, from_extra
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.onnx_file import onnx_of

ENTRY = "run_graph"
CODE_BYTES, CODE_BYTES_PER_NODE, STACK_BYTES = 2048, 256, 1024
# The generator's function that loads weights, and its extern declarations.
UNWANTED = re.compile(rf"^_Bool {ENTRY}_load\(.*?^}}\n|^extern const [^\n]*\n", re.MULTILINE | re.DOTALL)
DECLARATION = re.compile(r"^    (\w+) (tmp\w+)((?:\[\d+\])+);\n", re.MULTILINE)
CALL = re.compile(r"^    node\w+\(.*\);\n", re.MULTILINE)


@dataclass(frozen=True)
class GraphCode:
    """A graph's C and its sizes in bytes. `source` defines the function ENTRY, from the inputs to the scores."""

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
    source = UNWANTED.sub("", source)
    definitions, entry = re.sub(r"^const ", "static const ", source, flags=re.MULTILINE).split(f"\nvoid {ENTRY}(")
    entry, stack = _sharing_the_stack(entry)
    constants = sum(onnx.numpy_helper.to_array(each).nbytes for each in model.graph.initializer)
    flash = constants + CODE_BYTES + CODE_BYTES_PER_NODE * len(model.graph.node)
    return GraphCode(f"{definitions}\nstatic void {ENTRY}({entry}", flash, stack + STACK_BYTES)


def _without_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """Strip names and metadata in place. The generator copies them into comments, where a user's text must not go."""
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
    """Make float arrays whose lifetimes do not overlap share memory. Return the new code and its bytes of stack.

    Passing each as `void *` also mends the conversions to `const` arrays that C99 does not allow.
    """
    declarations = DECLARATION.findall(entry)
    found = {name: (kind, math.prod(map(int, sizes[1:-1].split("][")))) for kind, name, sizes in declarations}
    floats = {name: size for name, (kind, size) in found.items() if kind == "float"}
    calls = [re.findall(r"\btmp\w+", call) for call in CALL.findall(entry)]
    last = {name: position for position, names in enumerate(calls) for name in names}
    offsets: dict[str, int] = {}
    for position, names in enumerate(calls):
        for name in (name for name in names if name in floats and name not in offsets):
            # First fit, in the gaps between the arrays that are still alive.
            taken = sorted((at, at + floats[other]) for other, at in offsets.items() if last[other] >= position)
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
