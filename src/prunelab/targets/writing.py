"""Writing each format to a scratch folder, and comparing it there with the PyTorch model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from prunelab.artifact.quantization import NumberFormat
from prunelab.data.batch import Batch, Inputs, called, first_tensor
from prunelab.structure.edits.layers import merges_tokens
from prunelab.structure.modules.outputs import difference, is_sound, named_outputs, without_fixed
from prunelab.structure.modules.running import close
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.c.chain import ChainCode
from prunelab.targets.c.layouts import Layout
from prunelab.targets.c.sources import CModel
from prunelab.targets.c.target import Program, host_compiler
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.onnx_runtime.layered import without_rounding, write_onnx
from prunelab.targets.onnx_runtime.onnx_file import runner_of
from prunelab.targets.pt2_file import with_free_sizes, write_pt2
from prunelab.targets.qdq import flat_qdq
from prunelab.targets.shipped import FixedSize

# Generic C runs a convolution hundreds of times slower than PyTorch does.
MOST_INPUTS_FOR_GRAPH_C = 2
# An int8 file holds its biases as whole numbers, which moves the scores by up to about this share.
ROUNDED_BIASES = 0.02
# A converted int8 file may be this many times as far from the float model as its simulation in PyTorch is.
MOST_ERROR_RATIO = 3


@dataclass(frozen=True)
class Written:
    """An export that `run` computes. Its largest `difference` on `checked` inputs is None if it could not be run."""

    run: Runner
    difference: float | None
    checked: int
    facts: dict[str, Any] = field(default_factory=dict)


def write_file(deployed: Deployed, kind: str, path: Path, inputs: Inputs) -> Written:
    """Write and check an ONNX or pt2 file. ONNX has the model's own precision, and pt2 always floats."""
    run = with_free_sizes(deployed, lambda: _write_and_check(deployed, kind, path, inputs))
    pairs = list(zip(_tensors(run(inputs.clone())), _tensors(called(deployed, inputs.clone())), strict=True))
    if not all(is_sound(found) and (found.isfinite() | ~expected.isfinite()).all() for found, expected in pairs):
        raise PrunelabError("The int8 model gives NaN or infinite outputs, so nothing was written.")
    return Written(run, max(largest_difference(*pair) for pair in pairs), len(inputs))


def largest_difference(found: Tensor, expected: Tensor) -> float:
    return float(difference(found, expected).abs().max())


def _write_and_check(deployed: Deployed, kind: str, path: Path, inputs: Inputs) -> Runner:
    """Write the file and compare it with the model. An int8 file is compared without its activations' rounding."""
    write: Callable[[Deployed, Path], Runner] = write_onnx if kind == "onnx" else write_pt2
    checked = run = write(deployed, path)
    rounds = deployed.quantization is not None and kind == "onnx"
    if rounds:
        checked = runner_of(without_rounding(onnx.load(path)))
    # Where two pairs of tokens are about as similar, rounding decides which is merged.
    merges = merges_tokens(deployed.model)
    tolerance = ROUNDED_BIASES if rounds or merges else 1e-3
    if rounds and merges:
        tolerance *= 5
    # Batches of sizes other than the traced one.
    trials = [[inputs[:1], inputs[1:]], *(list[Inputs]([each]) for each in deployed.other_sizes)]
    for parts in trials:
        with explained("The export does not run, so nothing was written"):
            found = [_tensors(checked(part.clone())) for part in parts]
        whole = parts[0] if len(parts) == 1 else inputs
        for tensors, expected in zip(zip(*found, strict=True), _tensors(called(deployed, whole.clone())), strict=True):
            # An output that is not one for each input, such as a loss, is compared for no part.
            if len(parts) == 1 or expected.shape[:1] == (len(whole),):
                joined = torch.cat(tensors) if len(parts) > 1 else tensors[0]
                require_same(joined.float(), expected.float(), tolerance)
    return run


def _tensors(output: Any) -> list[Tensor]:
    return list(named_outputs(output).values())


def write_converted(deployed: Deployed, target: FileTarget, folder: Path, inputs: Inputs, name: str) -> Written:
    """Convert and check the model, and write a file named `model` for each of the target's endings."""
    files = target.files(deployed)
    run, rows = target.runner(deployed, files), _fitting_rows(deployed, inputs)
    found, expected = (_unpadded_outputs(each, rows) for each in (run, partial(called, deployed)))
    if deployed.quantization is None:
        for pair in zip(found, expected, strict=True):
            require_same(*pair, ROUNDED_BIASES if merges_tokens(deployed.model) else 1e-3)
    else:
        simulated = _unpadded_outputs(FixedSize(deployed, _simulation(deployed), target.runtime), rows)
        for own, other, exact in zip(found, simulated, expected, strict=True):
            # The two round at other places, and a difference grows from layer to layer as the rounding's own does.
            allowed = MOST_ERROR_RATIO * difference(other, exact).norm()
            allowed += 2 * ROUNDED_BIASES * without_fixed(exact).norm()
            if not difference(own, exact).norm() <= allowed:
                raise PrunelabError(
                    f"In {target.runtime} the int8 model is much further from the float one than its rounding "
                    "explains, so nothing was written. `--format onnx` may keep it right."
                )
    for ending, content in {**files, **target.sources(deployed, files, name)}.items():
        (folder / f"model{ending}").write_bytes(content)
    largest = max(map(largest_difference, found, expected))
    return Written(run, largest, len(rows), target.facts(files))


def _fitting_rows(deployed: Deployed, inputs: Inputs) -> list[Inputs]:
    """Return the inputs, one by one, that a fixed-size file takes uncut. If there are none, return made-up ones."""
    usual = deployed.example_inputs(4)

    def fits(row: Inputs) -> bool:
        mask = Batch.of(row).mask
        if mask is not None and mask.ndim == 2:
            return int(mask.sum()) <= first_tensor(usual).shape[1]
        return first_tensor(row).shape[1:] == first_tensor(usual).shape[1:]

    given, random_inputs = ([each[row : row + 1] for row in range(len(each))] for each in (inputs, usual))
    return list(filter(fits, given)) or random_inputs


def _unpadded_outputs(run: Runner, rows: list[Inputs]) -> list[Tensor]:
    """Return each output's values for all the rows as one vector, without those at padding."""

    def real(output: Tensor, row: Inputs) -> Tensor:
        mask = Batch.of(row).mask
        return (output[mask] if mask is not None and output.shape[:2] == mask.shape else output).float().ravel()

    by_row = [[real(each, row) for each in _tensors(run(row.clone()))] for row in rows]
    return [torch.cat(each) for each in zip(*by_row, strict=True)]


def _simulation(deployed: Deployed) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    model, _ = flat_qdq(deployed, 1)
    return lambda inputs: [each.numpy() for each in model(*map(torch.from_numpy, inputs))]


def write_c(
    deployed: Deployed,
    folder: Path,
    inputs: Tensor,
    name: str,
    precision: NumberFormat,
    layout: Layout,
    check: Callable[[Program, CModel, Tensor], None],
) -> Written:
    """Write the C sources, and check them with the host's compiler if there is one: the scores, and then by `check`."""
    model = CModel.of(deployed, precision, layout)
    for file, source in model.sources(name).items():
        (folder / file).write_text(source, encoding="ascii")
    facts: dict[str, Any] = {"flash_bytes": model.flash, "ram_bytes": model.ram}
    if isinstance(model.code, ChainCode):
        facts["inputs_read"] = len(model.code.places)
        facts["layers"] = ["sparse" if layer.sparse else "dense" for layer in model.code.layers]
    else:
        inputs = inputs[:MOST_INPUTS_FOR_GRAPH_C]
    compiler = host_compiler()
    if compiler is None:
        warn("There is no C compiler here, so the C is unchecked. Install one, or name it in CC.")
        return Written(model.run, None, 0, facts)
    program = Program(compiler, folder, model.ram)
    found = program.scores(inputs)
    require_same(found, model.twin(inputs))
    check(program, model, inputs)
    return Written(model.run, largest_difference(found, deployed(inputs)), len(inputs), facts)


def require_same(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    if not is_sound(expected):
        raise PrunelabError("The PyTorch model gives NaN or infinite scores, so no export of it can be checked.")
    if not close(found, expected, tolerance):
        is_alike = found.shape == expected.shape
        cause = f"by up to {largest_difference(found, expected):.3g}" if is_alike else "in their shape"
        raise PrunelabError(
            f"The export's outputs differ from the PyTorch model's {cause}, so nothing was written. "
            "Switch off whatever is random or stateful in eval mode, or try another `--format`."
        )
