"""A sentence-transformers model is taken whole, and the library itself is the reference."""

import json

import onnxruntime
import pytest
import torch

import prunelab
from prunelab import PrunelabError
from prunelab.data.batch import called
from tests.any_models import embedder, reviews

pytestmark = pytest.mark.slow
TEXTS = list(dict.fromkeys(reviews()[0]))
PROMPTED = {"prompts": {"query": "good bad ", "passage": "bad "}, "default_prompt_name": "query"}


@torch.no_grad()
def embedded(artifact, texts):
    return called(artifact.model.eval(), artifact.preprocessing.encoded(texts))["sentence_embedding"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pooling": "cls", "dense": True},
        {"pooling": ("max", "lasttoken", "weightedmean"), "truncate_dim": 80},
        PROMPTED,
        PROMPTED | {"include_prompt": False},
    ],
    ids=str,
)
def test_a_folder_its_artifact_and_its_export_embed_as_the_library_does(settings, tmp_path):
    own = embedder(tmp_path, **settings)
    own.save(str(tmp_path / "whole"))
    expected = own.encode(TEXTS[:20], convert_to_tensor=True)
    artifact = prunelab.load(prunelab.load_model(f"hf:{tmp_path}/whole").save(tmp_path / "artifact"))
    assert artifact.preprocessing.max_length == 10
    torch.testing.assert_close(embedded(artifact, TEXTS[:20]), expected)

    prunelab.export(artifact, tmp_path / "model.onnx")
    feed = {name: each.numpy() for name, each in artifact.preprocessing.encoded(TEXTS[:20]).kwargs.items()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["sentence_embedding"], feed)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)


def test_an_object_is_pruned_and_comes_back_as_one(tmp_path):
    from sentence_transformers import SentenceTransformer

    own = embedder(tmp_path, dense=True, similarity_fn_name="dot", **PROMPTED).train()
    before = {name: each.clone() for name, each in own.state_dict().items()}
    result = prunelab.prune(own, TEXTS, keep="flops=60%", stock=True, steps=5)
    torch.testing.assert_close(own.state_dict(), before)
    assert own.training
    assert (list(result.fidelity), result.task) == (["sentence_embedding"], "embed")
    assert list(result.likeness) == ["cosine", "neighbours_kept", "neighbours_kept_in_old_index"]

    prunelab.export(result.save(tmp_path / "small"), tmp_path / "back", format="transformers")
    back = SentenceTransformer(str(tmp_path / "back"), device="cpu")
    torch.testing.assert_close(back.encode(TEXTS[:9], convert_to_tensor=True), embedded(result.artifact, TEXTS[:9]))
    assert (back.max_seq_length, back.prompts["passage"], back.similarity_fn_name) == (10, "bad ", "dot")
    assert sum(each.numel() for each in back.parameters()) == result.pruned.params < result.original.params


def test_the_summary_and_the_report_say_whether_an_index_stays(cli, tmp_path):
    embedder(tmp_path).save(str(tmp_path / "whole"))
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    arguments = "--data", tmp_path / "texts.txt", "--out", tmp_path / "small", "--no-latency"
    printed = cli("prune", f"hf:{tmp_path}/whole", "--keep", "flops=80%", *arguments).stdout
    assert "Ten nearest neighbours kept: 0." in printed
    assert "an index of the original's vectors: new queries find" in printed
    assert any("new queries find" in each for each in prunelab.write_report(tmp_path / "small").answers)


def test_the_old_layout_opens_whatever_head_its_configuration_names(tmp_path):
    embedder(tmp_path)
    folder = tmp_path / "encoder"
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules": [
            {"name": k, "path": path, "type": f"sentence_transformers.models.{k}"} for k, path in paths.items()
        ],
        "1_Pooling/config": {"word_embedding_dimension": 32, "pooling_mode_cls_token": True},
        "sentence_bert_config": {"max_seq_length": 12, "do_lower_case": False},
        "config": json.loads((folder / "config.json").read_text()) | {"architectures": ["BertForMaskedLM"]},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    opened = prunelab.load_model(f"hf:{folder}")
    first = called(opened.model.encoder, opened.preprocessing.encoded(TEXTS[:4])).last_hidden_state[:, 0]
    torch.testing.assert_close(embedded(opened, TEXTS[:4]), first / first.norm(dim=1, keepdim=True))
    assert (prunelab.inspect(f"hf:{folder}")["task"], opened.preprocessing.max_length) == ("embed", 12)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("custom_st.Pooler", "module custom_st.Pooler.*remote code"),
        ("sentence_transformers.models.LSTM", "module LSTM"),
    ],
)
def test_another_module_is_refused_by_name_and_never_run(kind, said, tmp_path):
    folder = tmp_path / "whole"
    embedder(tmp_path).save(str(folder))
    (folder / "custom_st.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"name": "2", "path": "", "type": kind}]))
    with pytest.raises(PrunelabError, match=said):
        prunelab.load_model(f"hf:{folder}")
    assert not (tmp_path / "ran").exists()


def test_an_artifact_names_no_code_as_its_activation(tmp_path):
    embedder(tmp_path, dense=True).save(str(tmp_path / "whole"))
    manifest = prunelab.load_model(f"hf:{tmp_path}/whole").save(tmp_path / "a") / "prunelab.json"
    manifest.write_text(manifest.read_text().replace("torch.nn.modules.activation.Tanh", "os.abort"))
    with pytest.raises(PrunelabError, match="activation abort"):
        prunelab.load(tmp_path / "a")
