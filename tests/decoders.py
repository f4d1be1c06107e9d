"""Small language models from configurations, with a tokeniser and a job that one of them can learn."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

END = "<|end|>"
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
KINDS = {
    "a fruit": ["apple", "pear", "plum", "cherry"],
    "an animal": ["horse", "otter", "crow", "mouse"],
    "a tool": ["hammer", "saw", "drill", "spade"],
    "a colour": ["green", "blue", "amber", "violet"],
}
FILLERS = ["old", "small", "my", "your", "that", "quite", "nice", "odd", "big", "new", "first", "other"]
UNUSED_WORDS = "".join(f" {a}{b}{c}ing" for a in "bdfgk" for b in "aeiou" for c in "lmnprst")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 128}
GEMMA = GROUPED | {"head_dim": 32}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma": GEMMA | {"num_key_value_heads": 1},
    "gemma2": GEMMA | {"sliding_window": 8, "query_pre_attn_scalar": 24},
    "gemma3_text": GEMMA | {"sliding_window": 8, "query_pre_attn_scalar": 24, "num_hidden_layers": 7},
    "gpt2": {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 128},
    "gpt_bigcode": {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 128},
    "phi3": GROUPED,
    "gpt_neox": SIZES | {"max_position_embeddings": 128},
}


def questions(count, seed=0):
    """Distinct prompts with their completions."""
    generator, found = random.Random(seed), {}
    while len(found) < count:
        kind = generator.choice(list(KINDS))
        words = [*generator.sample(FILLERS, generator.randint(1, 4)), generator.choice(KINDS[kind])]
        found[f"What is {' '.join(words)}?\nIt is"] = f" {kind}"
    return [{"prompt": prompt, "completion": completion} for prompt, completion in found.items()]


EXAMPLES = questions(460)
TRAIN, TEST = EXAMPLES[:400], EXAMPLES[400:]


def written(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records), encoding="utf-8")
    return path


@cache
def tokenizer(sentencepiece=False):
    """Byte-level BPE as GPT-2's, or BPE with a fallback to bytes and an opening token as Llama 2's."""
    texts = [each["prompt"] + each["completion"] for each in TRAIN] + [UNUSED_WORDS, "user assistant system"] * 30
    special = [END, "<|turn|>", "<s>", "<unk>"]
    if sentencepiece:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, special_tokens=special))
        learnt = json.loads(backend.to_str())["model"]
        tokens = [*learnt["vocab"], *(f"<0x{number:02X}>" for number in range(256))]
        vocabulary, merges = {token: n for n, token in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        backend.add_special_tokens(special)
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", 2)])
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, initial_alphabet=alphabet)
        backend.train_from_iterator(texts, trainer)
    roles = {"eos_token": END, "bos_token": "<s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **roles)


def untrained(family="llama", sentencepiece=False, **settings):
    """Its weights are large enough for attention to matter, and its norms and biases are not at their start."""
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer(sentencepiece)), "eos_token_id": 0, "bos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | ids | {"initializer_range": 0.1} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


@cache
def tuned():
    """A Llama that answers the questions."""
    model = untrained(initializer_range=0.05)
    ids = [torch.tensor(tokenizer()(each["prompt"] + each["completion"] + END).input_ids) for each in TRAIN]
    batch = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    # An answer is two words and the end.
    labels = batch.where(torch.arange(batch.shape[1]) >= torch.tensor([[len(each) - 3] for each in ids]), -100)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    with torch.enable_grad():
        for rows in torch.randint(len(batch), (100, 16)):
            model(input_ids=batch[rows].clamp(min=0), labels=labels[rows]).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=1.3)
    return model


def saved(folder, model, sentencepiece=False):
    model.save_pretrained(folder)
    tokenizer(sentencepiece).save_pretrained(folder)
    return f"hf:{folder}"


def greedy(model, own_tokenizer, prompt, most=6, **settings):
    """The library's own greedy answer, as ids."""
    ids = own_tokenizer(prompt, return_tensors="pt").input_ids
    plain = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": most, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **plain | settings)[0, ids.shape[1] :].tolist()
