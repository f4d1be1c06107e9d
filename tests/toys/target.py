"""A toy target: a program of `torch.export`'s, with int8 weights and rounded activations, which PyTorch runs."""

from io import BytesIO

import torch

from prunelab.targets.converting import FileTarget
from prunelab.targets.qdq import flat_qdq

ENDING = ".program"


class Exported(FileTarget):
    name, format, runtime, endings = "exported", "program", "PyTorch", (ENDING,)
    integer_kernels, resources = True, {}

    def require_installed(self):
        """PyTorch is always there."""

    @torch.no_grad()
    def convert(self, deployed, batch):
        program = torch.export.export(*flat_qdq(deployed, batch))
        torch.export.save(program, file := BytesIO(), extra_files=deployed.metadata())
        return {ENDING: file.getvalue()}

    def open(self, files):
        return Session(files[ENDING])


class Session:
    def __init__(self, content):
        self._program = torch.export.load(BytesIO(content)).module()

    def run(self, inputs):
        return [each.detach().numpy() for each in self._program(*map(torch.from_numpy, inputs))]
