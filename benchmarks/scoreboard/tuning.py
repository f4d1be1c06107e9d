"""What users do to a language model in plain PyTorch: tuning it for one job, and cutting it by the usual recipe."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils.rnn import pad_sequence

STEPS, BATCH, RATE = 400, 32, 3e-4
# A batch runs in parts of similar length, which leaves little padding.
PARTS = 3
UNJUDGED = -100
COSINE_EXAMPLES = 64


def records(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def train(model: Any, tokenizer: Any, examples: list[dict], steps: int = STEPS, size: int = BATCH, rate: float = RATE):
    """Train on the completions and their end, with the embeddings frozen."""
    model.train().get_input_embeddings().requires_grad_(False)
    pairs = [
        (tokenizer(each["prompt"]).input_ids, [*tokenizer(each["completion"]).input_ids, tokenizer.eos_token_id])
        for each in examples
    ]
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    order = torch.cat([torch.randperm(len(pairs)) for _ in range(steps * size // len(pairs) + 1)])
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    for step, rows in enumerate(order.split(size)[:steps]):
        batch = sorted((pairs[row] for row in rows.tolist()), key=lambda pair: len(pair[0] + pair[1]))
        tokens, loss = sum(len(answer) for _, answer in batch), 0.0
        with torch.autocast("cpu", enabled=has_bfloat16):
            for places in torch.arange(size).tensor_split(PARTS):
                loss += _summed_loss(model, [batch[place] for place in places]) / tokens
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 25 == 0:
            print(f"Tuning: step {step} of {steps}, loss {loss.item():.3f}", flush=True)


def opened(name: str | Path) -> tuple[Any, Any]:
    torch.manual_seed(0)
    # For short texts on a CPU, this attention trains faster than the fused one.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return model, transformers.AutoTokenizer.from_pretrained(name)


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def usual_cut(model: Any, tokenizer: Any, examples: list[dict], layers: int, units: int) -> None:
    """Keep the layers that change the stream most by cosine similarity, and the MLP units of the largest weights."""
    changes = torch.zeros(len(model.model.layers))

    def record(layer: Any, inputs: tuple, output: torch.Tensor) -> None:
        changes[layer.self_attn.layer_idx] += (1 - cosine_similarity(inputs[0], output, -1)).sum()

    hooks = [layer.register_forward_hook(record) for layer in model.model.layers]
    for row in torch.randperm(len(examples))[:COSINE_EXAMPLES].tolist():
        model.model(tokenizer(examples[row]["prompt"] + examples[row]["completion"], return_tensors="pt").input_ids)
    for hook in hooks:
        hook.remove()
    model.model.layers = torch.nn.ModuleList(model.model.layers[n] for n in changes.topk(layers).indices.sort().values)
    for number, layer in enumerate(model.model.layers):
        gate, up, down = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        kept = (
            (gate.weight.square().sum(1) + up.weight.square().sum(1) + down.weight.square().sum(0)).topk(units).indices
        )
        gate.weight, up.weight, down.weight = map(
            torch.nn.Parameter, (gate.weight[kept], up.weight[kept], down.weight[:, kept])
        )
        layer.self_attn.layer_idx = number
    model.config.update({"num_hidden_layers": layers, "intermediate_size": units})


def _summed_loss(model: torch.nn.Module, pairs: list[tuple[list[int], list[int]]]) -> torch.Tensor:
    ids = pad_sequence([torch.tensor(prompt + answer[:-1]) for prompt, answer in pairs], batch_first=True)
    targets = [torch.tensor([UNJUDGED] * (len(prompt) - 1) + answer) for prompt, answer in pairs]
    labels = pad_sequence(targets, batch_first=True, padding_value=UNJUDGED)
    hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state
    judged = labels != UNJUDGED
    return cross_entropy(model.lm_head(hidden[judged]).float(), labels[judged], reduction="sum")
