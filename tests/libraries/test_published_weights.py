"""Nothing of a published model is made up or left out in silence, and opening it changes nothing on the hub."""

import json
import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import prunelab
from prunelab import PrunelabError
from tests.any_models import encoder, reviews, tokenizer

TEXTS, LABELS = reviews()


def saved(folder, kind="BertModel", named=None, without=None):
    """Save a model, whose configuration may name another class, and whose checkpoint may lack some weights."""
    encoder(kind).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [named or kind]}))
    if without:
        weights = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
        save_file({key: each for key, each in weights.items() if without not in key}, folder / "model.safetensors")
    return f"hf:{folder}"


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
def test_a_head_without_weights_is_refused(head, tmp_path):
    name = saved(tmp_path, named=f"BertFor{head}")
    with pytest.raises(PrunelabError, match=f"no weights for c.* a BertFor{head} would give random answers.*embed"):
        prunelab.prune(name, TEXTS, keep="flops=80%")
    assert type(prunelab.load_model(name, task="embed").model).__name__ == "BertModel"


def test_a_layer_without_weights_is_refused_even_for_training(tmp_path):
    name = saved(tmp_path, "BertForSequenceClassification", without="layer.1.output.dense.weight")
    with pytest.raises(PrunelabError, match=r"no weights for bert\.encoder\.layer\.1\.output\.dense\.weight"):
        prunelab.load_model(name, new_head=True)


@pytest.mark.slow
def test_train_takes_a_classifier_whose_head_is_missing(tmp_path):
    name = saved(tmp_path, named="BertForSequenceClassification")
    assert prunelab.load_model(name, new_head=True).random_weights.part == "head"
    assert prunelab.train(name, (TEXTS, LABELS), steps=60, training={"lr": 0.003}).measurement.accuracy > 0.9


def test_a_missing_weight_that_is_never_used_does_no_harm(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": [4], "conv_kernel": [400], "conv_stride": [400], "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **convolutions)).eval()
    weights = {key: each for key, each in model.state_dict().items() if key != "masked_spec_embed"}
    model.save_pretrained(tmp_path, state_dict=weights)
    sound = torch.randn(1, 4000)
    torch.testing.assert_close(prunelab.load_model(f"hf:{tmp_path}").model(sound)[0], model(sound)[0])


def test_an_encoder_does_without_a_pooler_that_has_no_weights(tmp_path):
    opened = prunelab.load_model(saved(tmp_path / "hub", "BertForMaskedLM"), task="embed")
    for model in (opened.model, prunelab.load(opened.save(tmp_path / "a")).model):
        assert list(model(torch.ones(1, 4, dtype=torch.long))) == ["last_hidden_state"]


def test_a_text_model_without_its_weights_is_marked_random(tmp_path):
    opened = prunelab.load_model(saved(tmp_path), pretrained=False)
    assert (opened.trained, opened.random_weights.part) == (False, "all")


def test_old_weights_on_the_hub_start_no_conversion(tmp_path, monkeypatch):
    from transformers import modeling_utils

    from prunelab.libraries.pretrained import download

    model = encoder("BertModel")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    def on_the_hub(repository, file, **_):
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    # The hub is out of reach, and only the code that decides on a conversion believes otherwise.
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "cached_file", on_the_hub)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(modeling_utils, "Thread", thread := mock.Mock())
    opened, _ = download(transformers.BertModel, "nobody/old", model.config)
    torch.testing.assert_close(opened.state_dict(), model.state_dict())
    assert (thread.call_count, "DISABLE_SAFETENSORS_CONVERSION" in os.environ) == (0, False)
    transformers.BertModel.from_pretrained("nobody/old", config=model.config)
    assert thread.call_args.kwargs["target"] is modeling_utils.auto_conversion
