"""The files of the C export: model.h, model.c and an example main.c."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from prunelab.artifact.detector import BIN_BITS, HASH
from prunelab.artifact.quantization import NumberFormat
from prunelab.data.batch import Inputs, first_tensor
from prunelab.data.tables.scaling import HEADER_FEATURES, PACKET_FEATURES, PacketPreprocessing, TablePreprocessing
from prunelab.support.errors import PrunelabError
from prunelab.targets.c import layouts
from prunelab.targets.c.chain import ChainCode, chain_code, chain_of
from prunelab.targets.c.compiling import linked_bytes
from prunelab.targets.c.flow import Flow
from prunelab.targets.c.graph import ENTRY, GraphCode, graph_code
from prunelab.targets.c.integer_chain import BIAS_ROOM, INPUT_FRACTION, LOG_2
from prunelab.targets.c.literals import Array, rendered
from prunelab.targets.deployed import Deployed, Runner

FILES = ("model.h", "model.c", "main.c")
PIECEWISE_LINEAR = {"relu", "relu6", "leaky_relu", "hardtanh"}
POINTER_BYTES, UNFAMILIAR_CODE_BYTES, FLOW_CODE_BYTES = 8, 384, 192
# What the templates need that is the same for every model.
CONSTANTS: dict[str, object] = {
    "entry": ENTRY,
    "slice": layouts.SLICE,
    "header_features": HEADER_FEATURES,
    "hash": HASH,
}
CONSTANTS |= {"bin_bits": BIN_BITS, "input_fraction": INPUT_FRACTION, "bias_room": BIAS_ROOM, "log_2": LOG_2}


def check_prefix(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise PrunelabError(f"`--name {name}` starts C names. Use up to 40 letters, digits and _, with a letter first.")


@dataclass(frozen=True)
class CModel:
    """A model as C. `twin` computes in PyTorch what the C should."""

    deployed: Deployed
    code: ChainCode | GraphCode
    precision: NumberFormat
    twin: Runner

    @classmethod
    def of(
        cls, deployed: Deployed, precision: NumberFormat = NumberFormat.FLOAT32, layout: layouts.Layout = "auto"
    ) -> "CModel":
        deployed = deployed.as_vectors()
        if deployed.dtype != torch.float32:
            raise PrunelabError("The C takes floats, and this model takes whole numbers. `--format onnx` takes either.")
        chain = chain_of(deployed, precision)
        if chain is None:
            if precision.is_quantised or layout != "auto":
                raise PrunelabError(
                    "C has int8 weights and a choice of layout only for a chain of Linear layers, and this model has "
                    "other operations. `--format onnx` takes `--int8` for any model."
                )
            return cls(deployed, graph_code(deployed), precision, deployed)
        code = chain_code(deployed, chain, precision, layout)
        return cls(deployed, code, precision, code.integers or deployed)

    def run(self, inputs: Inputs) -> Any:
        return self.twin(first_tensor(inputs))

    @property
    def reads_packets(self) -> bool:
        return isinstance(self.deployed.preprocessing, PacketPreprocessing)

    @property
    def ipv4_only(self) -> bool:
        return isinstance(self.deployed.preprocessing, PacketPreprocessing) and self.deployed.preprocessing.ipv4_only

    @cached_property
    def flow(self) -> Flow | None:
        """The struct of a table's row."""
        preprocessing = self.deployed.preprocessing
        if not isinstance(preprocessing, TablePreprocessing):
            return None
        return Flow.of(
            preprocessing, self.code.places if isinstance(self.code, ChainCode) else range(*preprocessing.shape)
        )

    @cached_property
    def flash(self) -> int:
        """Bytes of flash, as linked for a Cortex-M. Without that compiler, the constants and an allowance for code."""
        sources = self.sources("model", abridged=True)
        names = sum(len(name.encode(errors="replace")) + 4 + POINTER_BYTES for name in self.deployed.class_names)
        signal = sum(array.values.nbytes for array in self._familiar_arrays)
        signal += UNFAMILIAR_CODE_BYTES if self.deployed.manifest.familiar else 0
        flow = self.flow.constant_bytes + FLOW_CODE_BYTES if self.flow else 0
        allowed = self.code.flash + names + signal + flow
        return linked_bytes(sources["model.h"], sources["model.c"], self.precision) or allowed

    @property
    def ram(self) -> int:
        """Bytes of stack. There is no other state."""
        features = self.reads_packets and isinstance(self.code, GraphCode)
        return self.code.ram + 4 * PACKET_FEATURES * features + (4 * len(self.flow.inputs) if self.flow else 0)

    @property
    def _familiar_arrays(self) -> list[Array]:
        familiar = self.deployed.manifest.familiar
        if not familiar:
            return []
        places = np.array(familiar.places, np.min_scalar_type(math.prod(self.deployed.shape)))
        arrays = {
            "places": places,
            "shifts": np.array(familiar.shifts, np.uint8),
            "reach": np.array(familiar.reach, np.uint8),
            "seen": familiar.masks.view(np.uint8),
        }
        if isinstance(self.code, ChainCode):
            read = {place: number for number, place in enumerate(self.code.places)}
            # Only the made-up `Familiar` of a search watches inputs that are not read.
            arrays["places_read"] = np.array([read.get(place, 1) for place in familiar.places], places.dtype)
        return [Array(f"familiar_{name}", values) for name, values in arrays.items()]

    def sources(self, name: str, abridged: bool = False) -> dict[str, str]:
        """Return the text of each file by its name. An `abridged` chain has the right size, but not all its values."""
        chain = self.code if isinstance(self.code, ChainCode) else None
        activations = {each.name for layer in chain.chain.layers for each in layer.activations} if chain else set()
        values = CONSTANTS | {
            "name": name,
            "abridged": abridged,
            "shape": self.deployed.shape,
            "inputs": math.prod(self.deployed.shape),
            "kind": self.deployed.preprocessing.kind,
            "scaled": self.deployed.mean is not None,
            "classes": self.deployed.class_names,
            "one_score": self.deployed.one_score,
            "input_names": self.deployed.input_names(),
            "ipv4_only": self.ipv4_only,
            "flow": self.flow,
            "benign": self.deployed.manifest.benign(self.deployed.class_names),
            "familiar": self.deployed.manifest.familiar,
            "familiar_arrays": self._familiar_arrays,
            "ram": self.ram,
            "chain": chain,
            "graph": None if chain else self.code,
            "integers": self.precision.is_quantised,
            "kernels": sorted({call.kernel for layer in chain.layers for call in layer.calls}) if chain else [],
            "activations": activations,
            "needs_math": bool(activations - PIECEWISE_LINEAR) and not self.precision.is_quantised,
        }
        return {file: rendered(__package__, f"{file}.j2", values) for file in FILES}
