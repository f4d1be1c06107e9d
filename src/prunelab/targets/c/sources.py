"""model.h, model.c and an example main.c."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import torch

from prunelab.data.tables.scaling import HEADER_FEATURES, PACKET_FEATURES, PacketPreprocessing
from prunelab.errors import PrunelabError
from prunelab.targets.c import layouts
from prunelab.targets.c.chain import ChainCode, chain_code, chain_of
from prunelab.targets.c.graph import ENTRY, GraphCode, graph_code
from prunelab.targets.c.integer_activations import LOG_2
from prunelab.targets.c.integer_chain import BIAS_ROOM, INPUT_FRACTION
from prunelab.targets.c.linking import linked_bytes
from prunelab.targets.c.rendering import rendered
from prunelab.targets.deployed import Deployed, Runner

FILES = ("model.h", "model.c", "main.c")
PIECEWISE_LINEAR = {"relu", "relu6", "leaky_relu", "hardtanh"}
POINTER_BYTES = 8


def check_prefix(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise PrunelabError(f"--name {name} starts C names. Use up to 40 letters, digits and _, with a letter first.")


@dataclass(frozen=True)
class CModel:
    """`twin` computes in PyTorch what the C should."""

    deployed: Deployed
    code: ChainCode | GraphCode
    int8: bool
    twin: Runner

    @classmethod
    def of(cls, deployed: Deployed, int8: bool = False, layout: layouts.Layout = "auto") -> "CModel":
        deployed = deployed.as_vectors()
        if deployed.dtype != torch.float32:
            raise PrunelabError("The C takes floats, and this model takes whole numbers. --format onnx takes either.")
        if (chain := chain_of(deployed, int8)) is None:
            if int8 or layout != "auto":
                raise PrunelabError(
                    "C has int8 weights and a choice of layout only for a chain of Linear layers, and this model has "
                    "other operations. --format onnx takes --int8 for any model."
                )
            return cls(deployed, graph_code(deployed), False, deployed)
        code = chain_code(deployed, chain, int8, layout)
        return cls(deployed, code, int8, code.integers or deployed)

    @property
    def reads_packets(self) -> bool:
        return isinstance(self.deployed.preprocessing, PacketPreprocessing)

    @cached_property
    def flash(self) -> int:
        """As linked for a Cortex-M. Without the cross-compiler, the constants' bytes and an allowance for code."""
        sources = self.sources("model", abridged=True)
        names = sum(len(name.encode(errors="replace")) + 4 + POINTER_BYTES for name in self.deployed.class_names)
        return linked_bytes(sources["model.h"], sources["model.c"], self.int8) or self.code.flash + names

    @property
    def ram(self) -> int:
        """Bytes of stack. There is no other state."""
        features = self.reads_packets and isinstance(self.code, GraphCode)
        return self.code.ram + 4 * (PACKET_FEATURES) * features

    def sources(self, name: str, abridged: bool = False) -> dict[str, str]:
        """By file. An `abridged` chain has the right size, and not all its values."""
        chain = self.code if isinstance(self.code, ChainCode) else None
        activations = {each.name for layer in chain.chain.layers for each in layer.activations} if chain else set()
        values = {
            "name": name,
            "abridged": abridged,
            "shape": self.deployed.shape,
            "inputs": math.prod(self.deployed.shape),
            "kind": self.deployed.preprocessing.kind,
            "scaled": self.deployed.mean is not None,
            "classes": self.deployed.class_names,
            "one_score": self.deployed.one_score,
            "input_names": self.deployed.input_names(),
            "header_features": HEADER_FEATURES,
            "ram": self.ram,
            "chain": chain,
            "graph": None if chain else self.code,
            "entry": ENTRY,
            "int8": self.int8,
            "input_fraction": INPUT_FRACTION,
            "bias_room": BIAS_ROOM,
            "log_2": LOG_2,
            "kernels": sorted({call.kernel for layer in chain.layers for call in layer.calls}) if chain else [],
            "slice": layouts.SLICE,
            "activations": activations,
            "needs_math": bool(activations - PIECEWISE_LINEAR) and not self.int8,
        }
        return {file: rendered(__package__, f"{file}.j2", values) for file in FILES}
