"""Writing a decoder as a GGUF file in 16 bits. llama.cpp has a graph for each family, so here they are named."""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from prunelab.artifact import Model
from prunelab.structure.decoder import is_projection, matrix_of
from prunelab.support.errors import PrunelabError, from_extra, listing
from prunelab.targets.llama_cpp.tokens import add_tokeniser, require_known
from prunelab.targets.text import Tokeniser

# By a configuration's `model_type`, llama.cpp's name for its graph.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "phi3": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
}
# Of so many layers in turn, llama.cpp gives all but the last a sliding window.
SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6}
# llama.cpp takes a Gemma of this depth for the largest, whose attention has another scale.
LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}
# These graphs have one activation each.
ACTIVATIONS = {"llama": "silu", "qwen": "silu", "gemma": "gelu", "gpt": "gelu", "gptneox": "gelu"}
# Llama's graph takes any fixed frequencies, as a factor for each. LongRoPE's are fixed within its original context.
BY_FACTORS = {"llama3", "yarn", "longrope"}
# The factor of a pair of channels that does not rotate.
STANDING_STILL = 1e30
# The other graphs have YaRN only with the usual values of these settings.
USUAL_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def gguf_package() -> ModuleType:
    return from_extra("gguf", "gguf")


class GgufFile:
    """One model as llama.cpp reads it. Making it refuses what llama.cpp would compute otherwise than the model."""

    def __init__(self, model: Model) -> None:
        self._model: Any = model.model
        config: Any = model.model.config
        self._tokeniser, self._config = Tokeniser(model.manifest), config
        if config.model_type not in ARCHITECTURES:
            raise PrunelabError(
                f"prunelab writes no GGUF of a {config.model_type} model, only of {listing(ARCHITECTURES, 10)}. Export "
                "it with `--format transformers`, for llama.cpp's own converter."
            )
        self._heads = config.num_attention_heads
        self._groups = getattr(config, "num_key_value_heads", None) or self._heads
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // self._heads
        self._family = ARCHITECTURES[config.model_type]
        if self._family == "qwen2" and self._heads * self._head_size != config.hidden_size:
            # Qwen2's graph needs heads that fill the hidden size. Llama's is the same graph without that need.
            self._family = "llama"
        self._rope = self._ropes().get("full_attention") or self._ropes().get("sliding_attention", {})
        self._rotated = int(self._head_size * self._rope.get("partial_rotary_factor", 1))
        gguf_package()
        require_known(self._tokeniser)
        self._require_same_graph()

    def write(self, path: Path) -> None:
        gguf = gguf_package()
        is_bfloat = self._model.dtype == torch.bfloat16
        # The tensors wait in a file, so that the model is not held twice.
        writer = gguf.GGUFWriter(path, self._family, use_temp_file=True)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16 if is_bfloat else gguf.LlamaFileType.MOSTLY_F16)
        self._add_sizes(writer)
        self._add_positions(writer)
        add_tokeniser(writer, self._tokeniser, len(self._model.get_input_embeddings().weight))
        for name, tensor in self._tensors():
            tensor = tensor.detach().cpu().contiguous()
            if tensor.ndim == 1 or name.startswith("position_embd"):
                writer.add_tensor(name, tensor.float().numpy())
            elif is_bfloat or not tensor.half().isfinite().all():
                values = tensor.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.half().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _require_same_graph(self) -> None:
        config, period = self._config, SLIDING_PERIODS.get(self._family, 1)
        slides = [each == "sliding_attention" for each in getattr(config, "layer_types", None) or ()]
        if any(is_sliding != bool((number + 1) % period) for number, is_sliding in enumerate(slides)):
            raise PrunelabError(
                f"llama.cpp has one pattern of sliding windows for {self._family}, and these layers have another. "
                "The method auto keeps to it."
            )
        ways = {each.get("rope_type", "default") for each in self._ropes().values()}
        unknown = ways - {"default", "linear"} - (BY_FACTORS if self._family == "llama" else {"yarn"})
        if self._family != "llama":
            unknown |= {name for name, usual in USUAL_YARN.items() if self._rope.get(name) not in (None, usual)}
        names = ("hidden_activation", "hidden_act", "activation_function")
        activation = next(getattr(config, name) for name in names if getattr(config, name, None))
        if not activation.startswith(ACTIVATIONS[self._family.rstrip("23")]):
            unknown.add(activation)
        unknown |= {
            name
            for name in ("scale_attn_by_inverse_layer_idx", "use_bidirectional_attention")
            if getattr(config, name, False)
        }
        if unknown:
            raise PrunelabError(
                f"prunelab writes no GGUF of a {config.model_type} model with {listing(sorted(unknown))}."
            )

    def _ropes(self) -> dict[str, dict[str, Any]]:
        """Return the settings of the rotary positions, by the type of layer."""
        settings = getattr(self._config, "rope_parameters", None) or {}
        return settings if "rope_theta" not in settings else {"full_attention": settings}

    def _add_sizes(self, writer: Any) -> None:
        config = self._config
        # Llama's graph has no sliding window, and no second set of frequencies, so it agrees only up to those.
        contexts = [config.max_position_embeddings]
        if self._family == "llama":
            contexts.append(getattr(config, "sliding_window", None))
        if self._rope.get("rope_type") == "longrope":
            contexts.append(self._rope["original_max_position_embeddings"])
        writer.add_context_length(min(filter(None, contexts)))
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(self._heads)
        if self._family == "gpt2":
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        writer.add_feed_forward_length(config.intermediate_size)
        if self._family == "gptneox":
            writer.add_layer_norm_eps(config.layer_norm_eps)
            writer.add_parallel_residual(config.use_parallel_residual)
            return
        writer.add_head_count_kv(self._groups)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if self._family in SLIDING_PERIODS:
            writer.add_sliding_window(config.sliding_window)
            # llama.cpp always caps Gemma 2's scores, so a cap that is never reached stands for none.
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 1e4)
            writer.add_final_logit_softcapping(config.final_logit_softcapping or 1e4 * (self._family == "gemma2"))

    @property
    def _has_factors(self) -> bool:
        is_usual = self._rope.get("rope_type") not in BY_FACTORS and self._rotated == self._head_size
        return self._family == "llama" and not is_usual

    def _add_positions(self, writer: Any) -> None:
        rope, kinds = self._rope, gguf_package().RopeScalingType
        if not rope:
            return
        writer.add_rope_dimension_count(self._head_size if self._has_factors else self._rotated)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._family in SLIDING_PERIODS:
            sliding = self._ropes().get("sliding_attention", rope)
            writer.add_float32(f"{self._family}.rope.freq_base_swa", sliding["rope_theta"])
        if rope.get("rope_type") in ("linear", "yarn") and not self._has_factors:
            writer.add_rope_scaling_type(kinds(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope.get("rope_type") == "yarn" and not self._has_factors:
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _unfused(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters by name, with matrices as (outputs, inputs), and Phi's fused ones in their parts."""
        queries, keys = self._heads * self._head_size, self._groups * self._head_size
        # A head that is the embedding table is not among the parameters, and llama.cpp then uses the table too.
        for name, tensor in self._model.named_parameters():
            module = self._model.get_submodule(name.rpartition(".")[0])
            values = matrix_of(module) if is_projection(module) and tensor.ndim == 2 else tensor.detach()
            if ".qkv_proj." in name:
                names = [name.replace("qkv_proj", each) for each in ("q_proj", "k_proj", "v_proj")]
                yield from zip(names, values.split([queries, keys, keys]), strict=True)
            elif ".gate_up_proj." in name:
                names = [name.replace("gate_up_proj", each) for each in ("gate_proj", "up_proj")]
                yield from zip(names, values.chunk(2), strict=True)
            else:
                yield name, values

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        gguf, model = gguf_package(), self._model
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._family)
        names = gguf.get_tensor_name_map(architecture, self._config.num_hidden_layers)
        for name, values in self._unfused():
            path, _, part = name.rpartition(".")
            own = names.get_name(path)
            if own is None:
                raise PrunelabError(f"llama.cpp's {self._family} has no place for the tensor {name}.")
            if self._family in SLIDING_PERIODS and path.endswith(
                ("post_attention_layernorm", "pre_feedforward_layernorm")
            ):
                own = f"{own.rpartition('.')[0]}.{'ffn_norm' if 'pre_' in path else 'post_attention_norm'}"
            yield f"{own}.{part}", self._converted(own.rpartition(".")[2], values)
        if self._has_factors:
            plain = self._rope["rope_theta"] ** -(torch.arange(0, self._rotated, 2).double() / self._head_size)
            factors = torch.full([self._head_size // 2], STANDING_STILL)
            factors[: len(plain)] = plain / model.base_model.rotary_emb.original_inv_freq.cpu()
            yield "rope_freqs.weight", factors

    def _converted(self, role: str, values: Tensor) -> Tensor:
        if self._family == "llama" and role in ("attn_q", "attn_k"):
            by_head = torch.unflatten(values, 0, (-1, self._head_size))
            # transformers rotates each half of a head with the other, and this graph rotates neighbours.
            rotated = torch.unflatten(by_head[:, : self._rotated], 1, (2, -1)).transpose(1, 2).flatten(1, 2)
            rotated = rotated * self._model.base_model.rotary_emb.attention_scaling
            return torch.cat([rotated, by_head[:, self._rotated :]], 1).flatten(0, 1)
        if (self._family, role) == ("gptneox", "attn_qkv"):
            # transformers keeps each head's query, key and value together.
            return torch.unflatten(values, 0, (self._heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if self._family.startswith("gemma") and role.endswith("norm"):
            values = values.float() + 1
        if (self._family, role) in (("gemma2", "attn_q"), ("gemma3", "attn_q_norm")):
            is_largest = self._config.num_hidden_layers == LARGEST_GEMMAS[self._family]
            assumed = self._config.hidden_size // self._heads if is_largest else self._head_size
            values = values * (assumed / self._config.query_pre_attn_scalar) ** 0.5
        return values
