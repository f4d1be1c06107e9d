"""The causal language models of `transformers`: which are refused, and what is stored with the rest."""

import json
from typing import Any

import torch
from torch import nn

from prunelab.libraries.configurations import Config, build_from, self_contained, storable_config
from prunelab.libraries.library import GENERATION_CONFIG, TOKENIZER_CONFIG, ProcessorFiles
from prunelab.structure.cost import count_params
from prunelab.structure.modules.building import LARGEST_DECODER, parameters_on_meta
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, from_extra

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Pruning holds the original, the result, and about so many bytes of activations and statistics.
COPIES, WORKING_BYTES = 2, 2**30


def require_decoder(config: Any, name: str) -> None:
    """Refuse a model that generates in a way that prunelab does not prune."""
    settings = config.to_dict()
    if settings.get("quantization_config"):
        method = dict(settings["quantization_config"]).get("quant_method", "an unknown method")
        raise PrunelabError(
            f"The weights of {name} are quantised already, by {getattr(method, 'value', method)}. Give the checkpoint "
            "in 16 bits, and quantise with `--precision`."
        )
    if settings.get("is_encoder_decoder"):
        raise PrunelabError(f"{name} is an encoder-decoder, which prunelab does not prune. It takes decoders.")
    if any((settings.get(key) or 0) > 1 for key in EXPERTS):
        raise PrunelabError(f"{name} is a mixture of experts, which prunelab does not prune. It takes dense models.")
    if config.get_text_config() is not config:
        raise PrunelabError(f"{name} reads more than text, so prunelab does not prune it. Give its text model alone.")


def own_type(config: Any) -> torch.dtype | str:
    """Return the type that a checkpoint's weights are to be loaded in, which is their own."""
    return getattr(config, "dtype", None) or "auto"


def require_memory(kind: Any, config: Any, dtype: torch.dtype | str, name: str) -> None:
    """Refuse a model that is too large to prune here, from its configuration alone."""
    size = dtype.itemsize if isinstance(dtype, torch.dtype) else 4
    params = count_params(on_meta(kind, storable_config(config)))
    needed, free = COPIES * size * params + WORKING_BYTES, free_memory(torch.device("cpu"))
    if needed > free:
        raise PrunelabError(
            f"{name} has {params:,} parameters, and needs about {needed / 1e9:,.1f} GB of memory. This machine has "
            f"{free / 1e9:,.1f} GB free."
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    return int(from_extra("psutil", "hf").virtual_memory().available)


def on_meta(kind: Any, config: Config) -> nn.Module:
    with silenced(), torch.random.fork_rng([]), parameters_on_meta(LARGEST_DECODER):
        return build_from(kind, config)


def with_generation_files(files: ProcessorFiles, model: Any, tokenizer: Any) -> ProcessorFiles:
    """Add the model's settings for generating, and the chat template, which the library keeps in a file of its own."""
    settings = self_contained(json.loads(model.generation_config.to_json_string(use_diff=True)))
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": each} for name, each in template.items()]
    chat = {"chat_template": template} if template else {}
    return {TOKENIZER_CONFIG: files[TOKENIZER_CONFIG] | chat, GENERATION_CONFIG: settings}


def with_generation_settings(model: Any, files: ProcessorFiles) -> nn.Module:
    if GENERATION_CONFIG in files:
        settings = self_contained(files[GENERATION_CONFIG])
        with silenced():
            model.generation_config = from_extra("transformers", "hf").GenerationConfig.from_dict(settings)
    module: nn.Module = model
    return module
