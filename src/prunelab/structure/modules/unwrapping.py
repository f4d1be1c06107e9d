"""The plain module inside PyTorch's wrappers and reparametrisations."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from prunelab.structure.modules.running import evaluating
from prunelab.support.errors import PrunelabError, explained

PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_copy(model: nn.Module) -> nn.Module:
    """Return a copy without DataParallel or torch.compile, in which each computed weight is an ordinary parameter.

    A weight may be computed by torch.nn.utils.prune, weight_norm, spectral_norm or any parametrisation.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise PrunelabError(
            "The model is, or holds, a TorchScript module, whose layers cannot be changed. Pass the nn.Module that it "
            "was scripted or traced from; load_state_dict gives that the same weights."
        )
    model = _inner(model)
    # A hook leaves its result as an attribute, which deepcopy refuses while it is part of an autograd graph.
    computed = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    with explained("The model cannot be copied", "Remove what copy.deepcopy cannot take from its attributes."):
        plain = copy.deepcopy(model, {id(each): each.detach().clone() for each in computed if not each.is_leaf})
    with evaluating(plain):
        _make_plain(plain)
    return plain


def _inner(module: nn.Module) -> nn.Module:
    while isinstance(module, PARALLEL) or "_orig_mod" in dict(module.named_children()):
        module = module.get_submodule("module" if isinstance(module, PARALLEL) else "_orig_mod")
    return module


def _make_plain(module: nn.Module) -> None:
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, hook._tensor_name)
        elif isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
    if parametrize.is_parametrized(module):
        _store_parametrized(module)
    config = vars(module).get("config")
    if getattr(config, "use_cache", False) is True:
        # A Hugging Face classifier may return a key-value cache that nothing reads, and that no graph can hold.
        config.use_cache = False  # type: ignore[union-attr]
    for name, child in list(module.named_children()):
        inner = _inner(child)
        module.add_module(name, inner)
        _make_plain(inner)


def _store_parametrized(module: nn.Module) -> None:
    """Do as `remove_parametrizations`, which would edit a class that the copy shares with the caller's module."""
    parametrizations = module.get_submodule("parametrizations")
    sources = {name: list(each.parameters()) for name, each in parametrizations.named_children()}
    values = {name: getattr(module, name).detach().clone() for name in sources}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        if sources[name]:
            setattr(module, name, nn.Parameter(value, any(each.requires_grad for each in sources[name])))
        else:
            module.register_buffer(name, value)
    # weight_norm adds a hook that reads the keys of its older form.
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if hook.__module__.startswith("torch.nn.utils")]:
        del hooks[key]
