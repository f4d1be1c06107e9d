"""A smaller vocabulary, against the tokeniser that it came from."""

from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import prunelab
from prunelab import PrunelabError
from prunelab.data.batch import called
from prunelab.data.vocabulary import Vocabulary
from tests.any_models import encoder

ENGLISH = [
    f"the {a} {b} is {c}ing" for a in ("red", "small", "quiet") for b in ("cat", "house") for c in ("walk", "sing")
]
OTHERS = ["καλημέρα κόσμε 🙂", "zebras jump over foxes", "καλησπέρα φίλε", "the cats are walking home"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]"]


def trained(kind):
    settings = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "WordPiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="[UNK]")), trainers.WordPieceTrainer(**settings)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    elif kind == "BPE":
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="[UNK]", **settings)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.train_from_iterator(ENGLISH + OTHERS * 9, trainer)
    # This one comes last, so its id changes.
    tokenizer.add_special_tokens(["[SEP]"])
    ends = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
    template = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", ends)
    tokenizer.post_processor = (
        processors.RobertaProcessing(*ends, add_prefix_space=False) if kind == "BPE" else template
    )
    return tokenizer


@pytest.mark.parametrize("kind", ["WordPiece", "BPE", "Unigram"])
def test_seen_texts_split_as_before_and_any_other_into_smaller_pieces(kind):
    whole = trained(kind)
    vocabulary = Vocabulary(whole.to_str())
    kept = vocabulary.needed_for(ENGLISH, 0, torch.randn(whole.get_vocab_size(), 8).numpy())
    fewer = Tokenizer.from_str(vocabulary.with_only(kept))
    assert fewer.get_vocab_size() == len(kept) < whole.get_vocab_size()
    for text in ENGLISH:
        assert [kept[number] for number in fewer.encode(text).ids] == whole.encode(text).ids
    for text in OTHERS:
        assert fewer.decode(fewer.encode(text).ids) == text
    assert len(fewer.encode(OTHERS[0])) > len(whole.encode(OTHERS[0]))


def test_the_unused_words_that_stay_are_those_whose_embeddings_are_like_the_used():
    words = ["[UNK]", "a", "b", *map("".join, product("ab", repeat=5))]
    whole = Tokenizer(models.WordPiece({word: number for number, word in enumerate(words)}, unk_token="[UNK]"))
    table = 0.1 * torch.randn(len(words), 4)
    table[[*range(3, 11), *range(29, 35)], 0] += 1
    assert Vocabulary(whole.to_str()).needed_for(words[3:11], 0, table.numpy()) == [*range(11), *range(29, 35)]


def test_a_tokeniser_of_whole_words_is_refused():
    with pytest.raises(PrunelabError, match="no smaller pieces"):
        Vocabulary(Tokenizer(models.WordLevel({"a": 0}, "a")).to_str())


def saved(folder, kind):
    from transformers import PreTrainedTokenizerFast

    own = trained("WordPiece")
    PreTrainedTokenizerFast(tokenizer_object=own, pad_token="[PAD]", model_max_length=32).save_pretrained(folder)
    encoder(kind, vocab_size=own.get_vocab_size(), initializer_range=0.2).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertModel"])
def test_the_result_has_its_own_tokeniser_and_what_new_words_cost_is_measured(kind, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name, request = saved(tmp_path / "whole", kind), {"options": {"vocabulary": True}, "val": ENGLISH[:2]}
    result = prunelab.prune(name, ENGLISH[2:], test=OTHERS * 2, **request)
    tokens, original = result.details["vocabulary"], prunelab.load_model(name)
    assert result.original.params - result.pruned.params == 32 * (tokens["of"] - tokens["tokens"]) > 0
    if kind != "BertModel":
        assert result.fidelity["logits"] > 0.01

    small = prunelab.load(result.save(tmp_path / "small"))
    before, after = (called(each.model, each.preprocessing.encoded(ENGLISH))[0] for each in (original, small))
    torch.testing.assert_close(after, before)
    assert max(prunelab.evaluate(small, ENGLISH, against=original).fidelity.values()) < 1e-4

    prunelab.export(small, tmp_path / "hf", format="transformers")
    own = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert AutoModel.from_pretrained(tmp_path / "hf").config.vocab_size == len(own) == tokens["tokens"]
    assert own.decode(own(OTHERS[0]).input_ids, skip_special_tokens=True) == OTHERS[0]

    prunelab.export(small, tmp_path / "small.onnx")
    with pytest.raises(PrunelabError, match="vocabulary of its own"):
        prunelab.evaluate(tmp_path / "small.onnx", ENGLISH, against=original)


@pytest.mark.slow
def test_a_share_of_the_parameters_is_the_given_models_and_int8_goes_with_it(tmp_path):
    name = saved(tmp_path, "BertForSequenceClassification")
    result = prunelab.prune(name, ENGLISH * 9, keep="params=60%", precision="int8", options={"vocabulary": True})
    assert 0.5 < result.pruned.params / result.original.params <= 0.6


@pytest.mark.slow
def test_a_head_over_the_tokens_is_refused(tmp_path):
    with pytest.raises(PrunelabError, match="vocabulary"):
        prunelab.prune(saved(tmp_path, "BertForMaskedLM"), ENGLISH, options={"vocabulary": True})


def test_a_model_without_texts_is_refused():
    with pytest.raises(PrunelabError, match="needs a model with its tokeniser"):
        prunelab.prune("mlp:16", "digits", options={"vocabulary": True})
