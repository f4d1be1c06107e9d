"""Reading and writing model.safetensors. A tensor that is mostly zeros is stored as a bit mask and its other values."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

MASK, VALUES = ":mask", ":values"
MOST_DENSITY = 0.6
FEWEST_ELEMENTS = 256


def write_tensors(state: Mapping[str, Tensor], path: Path) -> None:
    tensors, sparse = {}, {}
    for key, original in state.items():
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        tensor = original.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size = tensor.numel()
        if tensor.ndim > 1 and size >= FEWEST_ELEMENTS and tensor.count_nonzero() < MOST_DENSITY * size:
            sparse[key], kept = list(tensor.shape), tensor != 0
            tensors[key + MASK], tensors[key + VALUES] = torch.from_numpy(np.packbits(kept.numpy())), tensor[kept]
        else:
            tensors[key] = tensor
    save_file(tensors, path, {"sparse": json.dumps(sparse)} if sparse else None)


def stored_keys(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        return {key.removesuffix(MASK).removesuffix(VALUES) for key in list(file.keys())}


def read_tensors(path: Path, check: Callable[[dict[str, tuple[int, ...]]], None]) -> dict[str, Tensor]:
    """Read the tensors, all as dense ones. `check` is given the header's shapes before anything is allocated."""
    with safe_open(path, "pt") as file:
        sparse = {key: tuple(shape) for key, shape in json.loads((file.metadata() or {}).get("sparse", "{}")).items()}
        dense = set(file.keys()) - {key + part for key in sparse for part in (MASK, VALUES)}
        check({key: tuple(file.get_slice(key).get_shape()) for key in sorted(dense)} | sparse)
        # Cloned, so that the model does not depend on a mapping of the file.
        tensors = {key: file.get_tensor(key).clone() for key in dense}
        for key, shape in sparse.items():
            mask, values = file.get_tensor(key + MASK), file.get_tensor(key + VALUES)
            if len(mask) != math.ceil(math.prod(shape) / 8):
                raise ValueError(f"the mask of {key} does not have its shape")
            kept = torch.from_numpy(np.unpackbits(mask.numpy(), count=math.prod(shape))).bool().view(shape)
            tensors[key] = values.new_zeros(shape).index_put_((kept,), values)
    return tensors
