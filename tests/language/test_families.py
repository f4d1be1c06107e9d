"""Cutting decoders of many families, against their masked twins and their own library."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import prunelab
from prunelab import PrunelabError
from prunelab.api.language.subject import opened
from prunelab.language.shapes import Shapes
from prunelab.structure import decoder
from tests.decoders import FAMILIES, TEST, TRAIN, greedy, saved, tokenizer, untrained

QUICK = ("llama", "gpt2", "gemma2")
every_family = pytest.mark.parametrize(
    "family", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
)
IDS = torch.randint(500, (2, 20), generator=torch.Generator().manual_seed(0))
# Their heads share out the hidden size, and a LayerNorm would see a channel go.
ONLY_DEPTH_AND_MLP = ("gpt2", "gpt_neox", "gpt_bigcode")


def prune(model, **settings):
    return prunelab.prune(model, TRAIN[:120], test=TEST[:4], preprocessing=tokenizer(), **settings)


def masked_twin(original, layers, mlp, head_columns):
    """The uncut model, with hooks that skip the other layers and zero the other units and heads."""
    twin = copy.deepcopy(original)
    blocks = next(each for each in twin.modules() if isinstance(each, torch.nn.ModuleList))
    for number, block in enumerate(blocks):
        if number not in layers:
            block.register_forward_hook(lambda _, given, output: given[0] if torch.is_tensor(output) else given[:1])
        for name, module in block.named_modules():
            if name.endswith(("down_proj", "mlp.c_proj", "dense_4h_to_h", "o_proj")):
                kept = head_columns if name.endswith("o_proj") else mlp
                module.register_forward_pre_hook(
                    lambda _, given, kept=kept: given[0] * torch.isin(torch.arange(given[0].shape[-1]), kept)
                )
    return twin


@every_family
@torch.no_grad()
def test_a_cut_without_repair_is_its_masked_twin(family):
    original = untrained(family)
    shapes = Shapes(opened(original, tokenizer()))
    assert set(shapes.held) == ({"heads", "hidden"} if family in ONLY_DEPTH_AND_MLP else set())
    layers, mlp = [0, shapes.depth - 2, shapes.depth - 1], torch.randperm(shapes.sizes.mlp)[:40].sort().values
    # A whole group; one query of each group; all.
    for heads in ([2, 3], [1, 2], [0, 1, 2, 3])[2 * (family in ONLY_DEPTH_AND_MLP) :]:
        cut = shapes.sliced(layers, replace(shapes.whole(), mlp=mlp, heads=torch.tensor(heads)))
        columns = torch.cat([torch.arange(shapes.head_size) + head * shapes.head_size for head in heads])
        expected = masked_twin(original, layers, mlp, columns)(IDS, use_cache=False).logits
        torch.testing.assert_close(cut.model(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
@torch.no_grad()
def test_channels_that_carry_nothing_go_without_a_change(family):
    original, kept = untrained(family), torch.arange(64)[torch.arange(64) % 4 > 0]
    original.get_input_embeddings().weight[:, ::4] = 0
    for name, parameter in original.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter[::4] = 0
    shapes = Shapes(opened(original, tokenizer()))
    cut = shapes.sliced(range(shapes.depth), replace(shapes.whole(), hidden=kept))
    assert cut.model.config.hidden_size == 48
    torch.testing.assert_close(cut.model(IDS).logits, original(IDS).logits, atol=2e-3, rtol=2e-3)


@every_family
def test_the_result_meets_its_budget_and_loads_in_its_own_library(family, tmp_path):
    original = untrained(family)
    before = copy.deepcopy(original.state_dict())
    result = prune(original, keep="params=65%", options={"plans": 1})
    params = sum(each.numel() for each in result.model.parameters())
    assert 0.55 < params / original.num_parameters() <= 0.65
    assert (result.pruned.params, result.budget["met"]) == (params, True)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        result.model(torch.zeros(1, 64, dtype=torch.long))
    # The rotary angles are a product too.
    assert result.pruned.flops == pytest.approx(counter.get_total_flops() // 2, rel=1e-3)
    assert all(each.equal(before[name]) for name, each in original.state_dict().items())
    assert not {each.data_ptr() for each in original.parameters()} & {
        each.data_ptr() for each in result.model.parameters()
    }

    prunelab.export(result.save(tmp_path / "artifact"), tmp_path / "folder", format="transformers")
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder", output_loading_info=True)
    assert not any(found.values())
    torch.testing.assert_close(loaded(IDS).logits, result.model(IDS).logits)
    answers = [
        greedy(model, tokenizer(), TEST[0]["prompt"], 12, use_cache=cache)
        for model, cache in ((loaded, True), (loaded, False), (result.model, True))
    ]
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_repair_finds_units_that_are_copies(family):
    original = untrained(family)
    for name, parameter in original.named_parameters():
        if any(part in name for part in ("gate_proj", "up_proj", "c_fc")):
            units = parameter.data.movedim(-1 if family == "gpt2" else 0, 0)
            units[1::2] = units[::2]
    mlp = sum(each.numel() for name, each in original.named_parameters() if ".mlp." in name and "c_proj.b" not in name)
    # Varied texts reach every unit.
    texts = [tokenizer().decode(torch.randint(260, 590, (60,))) for _ in range(150)]
    keep = f"params={original.num_parameters() - mlp // 2}"
    result = prunelab.prune(original, texts, preprocessing=tokenizer(), limit=2, keep=keep, protect="*attn")
    writer = next(name for name in result.kept_channels() if name.endswith(("0.mlp.down_proj", "0.mlp.c_proj")))
    units = result.kept_channels()[writer]["inputs"]
    # By chance, a quarter of the pairs would go whole.
    assert len({unit // 2 for unit in units}) >= 0.9 * len(units)
    ids = tokenizer()(texts[0], return_tensors="pt").input_ids
    expected = original(ids).logits
    assert (result.model(ids).logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.slow
def test_sliding_windows_keep_their_pattern():
    types = untrained("gemma3_text").config.layer_types
    result = prune(untrained("gemma3_text"), keep="params=60%", options={"min_width": 1})
    assert result.model.config.layer_types == types[: result.model.config.num_hidden_layers] != types


@pytest.mark.parametrize("has_instructions", [True, False])
def test_sixteen_bits_stay_sixteen_bits(has_instructions, monkeypatch, tmp_path):
    monkeypatch.setattr(decoder, "has_bfloat16", lambda device: has_instructions)
    name = saved(tmp_path / "model", untrained(num_hidden_layers=2).bfloat16())
    result = prunelab.prune(name, TRAIN[:40], test=TEST[:2], keep="params=80%", steps=2, options={"plans": 1})
    again = prunelab.load(result.save(tmp_path / "artifact"))
    assert {each.dtype for each in again.model.parameters()} == {torch.bfloat16}
    assert (again.precision, result.steps) == ("bfloat16", 2)
    assert again.model(IDS).logits.equal(result.model(IDS).logits)
    assert (tmp_path / "artifact/model.safetensors").stat().st_size < 2.05 * result.pruned.params


def test_inspect_says_what_can_go_and_why_the_rest_cannot():
    llama, gpt = (prunelab.inspect(untrained(each)) for each in ("llama", "gpt2"))
    assert [each["removable"] for each in llama["blocks"]] == [True] * 4
    assert {each["name"]: each["units"] for each in llama["groups"]} == {"mlp": 128, "heads": 4, "hidden": 64}
    assert llama["params"] == untrained().num_parameters()
    assert [each["operation"] for each in gpt["held"] if each["reason"]] == ["heads", "hidden"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            transformers.MixtralConfig(architectures=["MixtralForCausalLM"]),
            "a MixtralForCausalLM, is a mixture of experts",
        ),
        (transformers.T5Config(architectures=["T5ForConditionalGeneration"]), "is an encoder-decoder"),
        (
            transformers.LlamaConfig(architectures=["LlamaForCausalLM"], quantization_config={"quant_method": "gptq"}),
            "quantised already, by gptq",
        ),
        (
            transformers.LlamaConfig(
                architectures=["LlamaForCausalLM"], dtype="bfloat16", hidden_size=16384, num_hidden_layers=400
            ),
            r"has 646,.* parameters, and needs about 2,58\d\.\d GB of memory",
        ),
    ],
)
def test_a_model_is_refused_from_its_configuration_before_any_weight_is_read(config, cause, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(PrunelabError, match=cause):
        prunelab.prune(f"hf:{tmp_path}", TRAIN, keep="params=50%")
