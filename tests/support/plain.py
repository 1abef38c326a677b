"""The definitions, written out one sequence at a time on the model's own forward pass. Nothing here uses halotune."""

import copy
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def tokenize(tokenizer, prompt, reply):
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    before = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}])["input_ids"]
    assert whole[: len(before)] == before
    return before, whole[len(before) :]


def token_logps(model, prompt, reply, **arguments):
    tokens = torch.tensor([prompt + reply], device=next(model.parameters()).device)
    logits = model(input_ids=tokens, **arguments).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(reply)), reply]


def log_ratio(model, reference, prompt, reply):
    with torch.no_grad():
        start = token_logps(reference, prompt, reply).sum()
    return token_logps(model, prompt, reply).sum() - start


def sft(model, _reference, tokenizer, pairs):
    logps = torch.cat([token_logps(model, *tokenize(tokenizer, pair["prompt"], pair["chosen"])) for pair in pairs])
    return -logps.mean(), {}


def dpo(model, reference, tokenizer, pairs, beta=0.1):
    def r(pair, column):
        return log_ratio(model, reference, *tokenize(tokenizer, pair["prompt"], pair[column]))

    margins = torch.stack([r(pair, "chosen") - r(pair, "rejected") for pair in pairs])
    accuracy = ((margins > 0).sum() + (margins == 0).sum() / 2).item() / len(pairs)
    metrics = {"rewards/margin": beta * margins.mean().item(), "accuracy": accuracy}
    return -torch.log(torch.sigmoid(beta * margins)).mean(), metrics


def kto(model, reference, tokenizer, rows, beta=0.1, w_d=1.0, w_u=1.0):
    tokens = [tokenize(tokenizer, row["prompt"], row["completion"]) for row in rows]
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    replies = {p: [reply for row, (_, reply) in zip(rows, tokens, strict=True) if row["prompt"] == p] for p in prompts}
    mismatched = []
    for i, row in enumerate(rows):
        j = sum(earlier["prompt"] == row["prompt"] for earlier in rows[:i])
        others = replies[prompts[(prompts.index(row["prompt"]) + 1) % len(prompts)]]
        mismatched.append(log_ratio(model, reference, tokens[i][0], others[j % len(others)]).item())
    kl_raw = sum(mismatched) / len(rows)
    z = max(0.0, kl_raw)
    terms = []
    for row, (prompt, reply) in zip(rows, tokens, strict=True):
        r = log_ratio(model, reference, prompt, reply)
        good, bad = w_d * (1 - torch.sigmoid(beta * (r - z))), w_u * (1 - torch.sigmoid(beta * (z - r)))
        terms.append(good if row["label"] else bad)
    return torch.stack(terms).mean(), {"kl_raw": kl_raw, "kl": z}


def train(
    folder, loss, examples, batch_size, lr, optimizer=torch.optim.SGD, model=None, reference=None, **loss_options
):
    """One epoch in file order, at a constant rate, clipped at 1. Returns the model and each step's metrics."""
    model, tokenizer = model or load(folder), AutoTokenizer.from_pretrained(folder)
    reference = reference or copy.deepcopy(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer(weights, lr=lr)
    steps = []
    for start in range(0, len(examples), batch_size):
        value, metrics = loss(model, reference, tokenizer, examples[start : start + batch_size], **loss_options)
        optimizer.zero_grad()
        value.backward()
        norm = math.sqrt(sum(weight.grad.double().square().sum() for weight in weights if weight.grad is not None))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        steps.append({"loss": value.item(), "grad_norm": norm, **metrics})
    return model, steps


def largest_difference(first, second):
    ours, theirs = dict(first.named_parameters()), dict(second.named_parameters())
    assert ours.keys() == theirs.keys()
    return max((ours[name].cpu() - theirs[name].cpu()).abs().max().item() for name in ours)
