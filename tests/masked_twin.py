"""A masked twin made from the original's modules, with none of the package's graph analysis."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


@torch.no_grad()
def randomised(model):
    """Zero-initialised layers and unit statistics would hide a wrong cut."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter[0].numel() > 1 and name.endswith(("weight", "table", "embed")):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif "bias" in name:
            parameter.uniform_(-0.2, 0.2)
        else:
            parameter.uniform_(0.5, 1.5)
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            buffer.uniform_(-0.2, 0.2)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 1.5)
    return model.eval()


def _over_kept(narrow, kept, size):
    def hook(module, inputs, output):
        (x,) = inputs
        last = type(module) is nn.LayerNorm or x.shape[1] != size or getattr(module, "channel_dim", 1) == -1
        axis = x.ndim - 1 if last else 1
        return torch.zeros_like(output).index_copy(axis, kept, narrow(x.index_select(axis, kept)))

    return hook


@torch.no_grad()
def masked_twin(original, pruned, edit):
    twin = copy.deepcopy(original).eval()
    tensors = dict(twin.named_parameters(remove_duplicate=False))
    kept = {(id(tensors[n]), axis): s.positions() for s in edit.selections for n, axis in s.axes if n in tensors}
    for name, module in twin.named_modules():
        weight = getattr(module, "in_proj_weight", getattr(module, "weight", None))
        if isinstance(module, nn.Linear | nn.MultiheadAttention | nn.modules.conv._ConvNd):
            axis = 0 if getattr(module, "transposed", False) else 1
            if (id(weight), axis) in kept:
                gone = torch.ones(weight.shape[axis], dtype=torch.bool).index_fill(0, kept[id(weight), axis], False)
                weight.index_fill_(axis, gone.nonzero()[:, 0], 0)
        elif (id(weight), 0) in kept and "Norm" in type(module).__name__ and not hasattr(module, "running_mean"):
            module.register_forward_hook(_over_kept(pruned.get_submodule(name), kept[id(weight), 0], len(weight)))
    return twin


@torch.no_grad()
def twin_error(original, pruned, edit, inputs):
    """The largest difference in any output, relative to that output's largest value. A dict holds keywords."""

    def outputs(model):
        return tree_leaves(model(**inputs) if isinstance(inputs, dict) else model(inputs.clone()))

    errors = []
    for actual, expected in zip(outputs(pruned.eval()), outputs(masked_twin(original, pruned, edit)), strict=True):
        if isinstance(expected, torch.Tensor):
            assert actual.shape == expected.shape
            errors.append(float((actual - expected).abs().max() / expected.abs().max()))
    return max(errors)
