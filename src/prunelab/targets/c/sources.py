"""model.h, model.c and an example main.c."""

import copy
import math
import re
from dataclasses import dataclass

import jinja2
import torch

from prunelab.data.tables.scaling import HEADER_FEATURES, PACKET_FEATURES, PacketPreprocessing
from prunelab.errors import PrunelabError
from prunelab.targets.c import layouts, literals
from prunelab.targets.c.chain import ChainCode, chain_code, chain_of, with_int8_weights
from prunelab.targets.c.graph import ENTRY, GraphCode, graph_code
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
        if (chain := chain_of(deployed)) is None:
            if int8 or layout != "auto":
                raise PrunelabError(
                    "C has int8 weights and a choice of layout only for a chain of Linear layers, and this model has "
                    "other operations. --format onnx takes --int8 for any model."
                )
            return cls(deployed, graph_code(deployed), False, deployed)
        twin = deployed
        if int8:
            twin = copy.deepcopy(deployed)
            del twin.model
            twin.model = with_int8_weights(chain)  # type: ignore[assignment]
        return cls(deployed, chain_code(deployed, chain, int8, layout), int8, twin)

    @property
    def reads_packets(self) -> bool:
        return isinstance(self.deployed.preprocessing, PacketPreprocessing)

    @property
    def class_names(self) -> list[str]:
        with torch.no_grad():
            count = self.deployed.class_scores(self.deployed(self.deployed.made_up_inputs(2))).shape[1]
        return self.deployed.classes or list(map(str, range(count)))

    @property
    def flash(self) -> int:
        """The constants' bytes exactly, with an allowance for code."""
        return self.code.flash + sum(
            len(name.encode(errors="replace")) + 4 + POINTER_BYTES for name in self.class_names
        )

    @property
    def ram(self) -> int:
        """Bytes of stack. There is no other state."""
        features = self.reads_packets and isinstance(self.code, GraphCode)
        return self.code.ram + 4 * (PACKET_FEATURES) * features

    def sources(self, name: str) -> dict[str, str]:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("prunelab.targets.c"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {"text": literals.text, "number": literals.number}
        chain = self.code if isinstance(self.code, ChainCode) else None
        activations = {each.name for layer in chain.chain.layers for each in layer.activations} if chain else set()
        values = {
            "name": name,
            "NAME": name.upper(),
            "shape": self.deployed.shape,
            "inputs": math.prod(self.deployed.shape),
            "kind": self.deployed.preprocessing.kind,
            "scaled": self.deployed.mean is not None,
            "classes": self.class_names,
            "one_score": self.deployed.one_score,
            "input_names": self.deployed.input_names(),
            "header_features": HEADER_FEATURES,
            "ram": self.ram,
            "chain": chain,
            "graph": None if chain else self.code,
            "entry": ENTRY,
            "weight": "int8_t" if self.int8 else "float",
            "kernels": sorted({call.kernel for layer in chain.layers for call in layer.calls}) if chain else [],
            "slice": layouts.SLICE,
            "activations": activations,
            "needs_math": bool(activations - PIECEWISE_LINEAR),
        }
        return {file: environment.get_template(f"{file}.j2").render(values) for file in FILES}
