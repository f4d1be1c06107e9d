"""ExecuTorch with its XNNPACK backend, for phones."""

import math
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

from prunelab.data import ArrayPreprocessing
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.integer_graph import dummy_scales
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture
from prunelab.support.errors import from_extra
from prunelab.targets.converting import Files, TimedFileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.qdq import flat_qdq, rounded_to_own_range
from prunelab.targets.timing import interleaved

EXTRA, PTE = "executorch", ".pte"
SIDE, LAYERS, SECONDS = 28, 3, 0.15
# For each kind of layer, one whose speed stands for all, and the shape of its input.
PROXY_LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "linear": (lambda: nn.Linear(512, 512), (64, 512)),
    "pointwise": (lambda: nn.Conv2d(128, 128, 1), (128, SIDE, SIDE)),
    "depthwise": (lambda: nn.Conv2d(192, 192, 3, padding=1, groups=192), (192, SIDE, SIDE)),
    "dense": (lambda: nn.Conv2d(64, 64, 3, padding=1), (64, SIDE, SIDE)),
}
# Reading or writing one value takes about as long as so many of a pointwise layer's FLOPs.
FLOPS_PER_VALUE = 4


class ExecuTorch(TimedFileTarget):
    name, format, runtime, endings = "executorch", "executorch", "ExecuTorch, XNNPACK", (PTE,)

    @property
    def version(self) -> str:
        return version("executorch")

    def require_installed(self) -> None:
        from_extra("executorch.runtime", EXTRA)

    def convert(self, deployed: Deployed, batch: int) -> Files:
        exir = from_extra("executorch.exir", EXTRA)
        xnnpack = from_extra("executorch.backends.xnnpack.partition.xnnpack_partitioner", EXTRA)
        # XNNPACK has no Linear layer from bytes of a stored scale to floats.
        program = torch.export.export(*flat_qdq(deployed, batch, rounded_to_own_range))
        lowered = exir.to_edge_transform_and_lower(
            program,
            transform_passes=[_dequantise_for_each_user],
            partitioner=[xnnpack.XnnpackPartitioner()],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
            constant_methods=deployed.metadata(),
        )
        return {PTE: lowered.to_executorch().buffer}

    def open(self, files: Files) -> "_Session":
        return _Session(files[PTE], self.timing.threads)

    def facts(self, files: Files) -> dict[str, Any]:
        """List the operations that XNNPACK does not take. They run in portable kernels, which are plain loops."""
        reader = from_extra("executorch.exir._serialize._program", EXTRA)
        plans = reader.deserialize_pte_binary(files[PTE]).program.execution_plan
        return {"slow_operations": sorted({each.name.partition("::")[2] for plan in plans for each in plan.operators})}

    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        """Estimate each layer's seconds from the measured speed of its kind, since lowering one takes a second."""
        per_flop = {}
        for kind in sorted({"pointwise", *map(_layer_kind, shapes)}):
            key = f"{'int8' if integer else 'float32'} {kind} FLOP"
            self.cache.fill([key], lambda kind=kind: [self._time_flop(kind, integer)])  # type: ignore[misc]
            per_flop[kind] = self.cache.seconds[key]
        return [s.flops * per_flop[_layer_kind(s)] + FLOPS_PER_VALUE * s.values * per_flop["pointwise"] for s in shapes]

    def _time_flop(self, kind: str, integer: bool) -> float:
        make, shape = PROXY_LAYERS[kind]
        with torch.random.fork_rng([]):
            model = nn.Sequential(*(each for _ in range(LAYERS) for each in (make(), nn.ReLU()))).eval()
        graph = capture(model, torch.zeros(1, *shape))
        ops = quantizable_ops(graph)
        scales = dummy_scales(graph, [op.name for op in ops], self.name) if integer else None
        deployed = Deployed(model, ArrayPreprocessing(shape=shape)).with_model(model, scales)
        (timing,) = interleaved([self.timed(deployed)], SECONDS)
        return timing.median / 1000 / sum(LayerShape.of(op).flops for op in ops)


def _layer_kind(shape: LayerShape) -> str:
    if not shape.kernel:
        return "linear"
    if shape.groups == shape.inputs > 1:
        return "depthwise"
    return "pointwise" if math.prod(shape.kernel) == 1 else "dense"


def _dequantise_for_each_user(module: torch.fx.GraphModule) -> PassResult:
    """Give each reader its own dequantize operation, since the backend fuses one with a single reader.

    The conversion to ExecuTorch's dialect merges equal operations, so this comes after it.
    """
    for node in list(module.graph.nodes):
        if "dequantize_per_tensor" in str(node.target):
            for user in list(node.users)[1:]:
                with module.graph.inserting_before(user):
                    user.replace_input_with(node, module.graph.node_copy(node))
    module.recompile()
    return PassResult(module, modified=True)


class _Session:
    """An open .pte file. It is loaded again whenever the process's one thread pool has been replaced."""

    pools = 0

    def __init__(self, content: bytes, threads: int) -> None:
        self._library = from_extra("executorch.extension.pybindings.portable_lib", EXTRA)
        self._content, self._threads = content, threads
        self._load()

    def _load(self) -> None:
        if self._library._threadpool_get_thread_count() != self._threads:
            self._library._unsafe_reset_threadpool(self._threads)
            _Session.pools += 1
        self._program = from_extra("executorch.runtime", EXTRA).Runtime.get().load_program(self._content)
        self._method, self._pool = self._program.load_method("forward"), _Session.pools

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._pool != _Session.pools:
            self._load()
        return [each.numpy() for each in self._method.execute(list(map(torch.from_numpy, inputs)))]
