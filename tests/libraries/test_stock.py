"""`--stock`, and the folder that `transformers` loads."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import prunelab
from prunelab import PrunelabError
from prunelab.libraries.registry import library_of
from prunelab.methods.auto.allocation import Allocator, Choices
from tests.any_models import IMAGE, TEXT, batches_for, encoder, review_model, reviews

DEEP = {"num_hidden_layers": 3}
SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2) | {"pad_token_id": 0}
FAMILIES = {
    "BertForSequenceClassification": DEEP,
    "DistilBertForSequenceClassification": {"n_layers": 3},
    "RobertaModel": DEEP,
    "XLMRobertaForTokenClassification": DEEP,
    "ElectraForQuestionAnswering": DEEP,
    "MPNetModel": DEEP,
    "DebertaV2ForSequenceClassification": DEEP,
    "AlbertModel": {},
    "ModernBertModel": DEEP | SPECIAL | {"local_attention": 4, "global_attn_every_n_layers": 2},
    "ViTForImageClassification": DEEP,
    "Dinov2Model": DEEP,
    "Wav2Vec2ForSequenceClassification": DEEP,
}
WITHOUT_PRUNELAB = """
import sys, torch
sys.modules["prunelab"] = None
import transformers
found = {}
for name, (folder, batch) in torch.load(sys.argv[1]).items():
    model, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    found[name] = model(**batch)[0].detach()
torch.save(found, sys.argv[2])
"""


@pytest.mark.slow
def test_each_family_is_cut_and_loads_in_a_process_without_prunelab(tmp_path):
    cases, expected = {}, {}
    for name, settings in FAMILIES.items():
        model = encoder(name, initializer_range=0.1, **settings)
        batches = batches_for(model, 4)
        share = 85 if "Wav2Vec2" in name else 60
        result = prunelab.prune(model, batches, keep=f"flops={share}%", stock=True, quiet=True)
        assert 100 - share <= result.flops_reduction_pct < 125 - share, name
        assert prunelab.export(result.save(tmp_path / name), tmp_path / f"{name}-hf", format="transformers").checked
        cases[name], expected[name] = (str(tmp_path / f"{name}-hf"), batches[0]), result.model(**batches[0])[0]
    torch.save(cases, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_PRUNELAB, tmp_path / "cases.pt", tmp_path / "found.pt"], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lowered"),
    [("ViTForImageClassification", "num_attention_heads"), ("BertForSequenceClassification", "hidden_size")],
)
def test_heads_or_the_hidden_size_go_where_the_family_allows(name, lowered, tmp_path):
    model = encoder(name)
    result = prunelab.prune(model, batches_for(model, 4), keep="flops=30%", stock=True, options={"depth": False})
    prunelab.export(result.artifact, tmp_path / "hf", format="transformers")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert config[lowered] < (TEXT | IMAGE)[lowered]


@pytest.mark.slow
def test_the_commands_give_a_pipeline_its_classes_and_tokeniser(cli, tmp_path):
    from transformers import pipeline

    review_model(tmp_path / "bert")
    texts, labels = reviews()
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    prune = "prune", f"hf:{tmp_path}/bert", "--data", tmp_path / "texts.txt", "--no-latency", "--keep", "flops=40%"
    cli.json(*prune, "--stock", "--out", tmp_path / "stock")
    export = "export", tmp_path / "stock", "--format", "transformers", "--out"
    assert cli.json(*export, tmp_path / "hf")["checked"]
    answers = pipeline("text-classification", str(tmp_path / "hf"))(texts[:40])
    assert [each["label"] for each in answers] == [["NEGATIVE", "POSITIVE"][label] for label in labels[:40]]

    assert "already exists" in cli.refusal(*export, tmp_path / "hf")
    assert cli.json(*export, tmp_path / "hf", "--force")["checked"]
    assert "is an artifact" in cli.refusal(*export, cli_artifact(cli, prune, tmp_path), "--force")
    (tmp_path / "hf/adapter_config.json").write_text("{}")
    assert "adapter_config.json" in cli.refusal(*export, tmp_path / "hf", "--force")

    said = cli.refusal("export", tmp_path / "free", "--format", "transformers", "--out", tmp_path / "other")
    assert ("--stock" in said, (tmp_path / "other").exists()) == (True, False)


def cli_artifact(cli, prune, folder):
    cli.json(*prune, "--method", "magnitude", "--out", folder / "free")
    return folder / "free"


@pytest.mark.slow
def test_a_search_keeps_to_it_in_every_round(simulated):
    model = encoder("BertForSequenceClassification", num_hidden_layers=3)
    result = prunelab.prune(model, batches_for(model), stock=True, task="embed", max_drop=20, steps=20)
    assert len(result.details["max_drop"]["trials"]) > 1
    assert result.flops_reduction_pct > 20
    assert library_of(model).stock(result.model).config != model.config


@pytest.mark.slow
def test_a_family_that_can_express_no_cut_is_refused():
    import transformers

    model = transformers.MobileNetV1Model(transformers.MobileNetV1Config(depth_multiplier=0.25, image_size=32)).eval()
    with pytest.raises(PrunelabError, match="configuration of MobileNetV1Model can express no cut"):
        prunelab.prune(model, [{"pixel_values": torch.randn(16, 3, 32, 32)}] * 3, keep="flops=50%", stock=True)


def test_other_models_and_methods_are_refused(cli, tmp_path):
    prune = "prune", "mlp:16", "--data", "digits", "--out", tmp_path / "a", "--keep", "flops=50%", "--stock"
    assert "no configuration to express a cut" in cli.refusal(*prune)
    assert "Only auto takes" in cli.refusal(*prune, "--method", "magnitude")
    with pytest.raises(PrunelabError, match="own models, and mlp:16 is none"):
        prunelab.export("mlp:16", tmp_path / "hf", format="transformers", data="digits")


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_of_tied_places_is_near_the_best_of_all_plans(seed):
    generator = np.random.default_rng(seed)
    levels = [np.arange(40, 0, -1), np.arange(80, 0, -2), np.arange(12, 0, -1)]
    losses = [np.sort(generator.exponential(size=each[0] + 1)).cumsum()[::-1].copy() for each in levels]
    choices = Choices(
        losses, levels, np.zeros((3, 3), bool), [], lambda plans: {"flops": plans @ [1, 1, 9]}, ties=[np.array([0, 1])]
    )
    allocator = Allocator(choices, {"flops": 120})
    plan = allocator.solve()
    every = np.array([[tied, 2 * tied, own] for tied in levels[0] for own in levels[2] if 3 * tied + 9 * own <= 120])
    assert plan[1] == 2 * plan[0]
    assert allocator.fits(plan)
    assert allocator.loss(plan) <= 1.03 * allocator.loss(every).min()
