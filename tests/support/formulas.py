"""Each paper's formula, one reply at a time, for a step of pairs. Nothing here uses halotune."""

import math
import statistics
from dataclasses import dataclass
from functools import partial

import torch
from torch import log, sigmoid

from tests.support import plain


@dataclass
class Reply:
    logps: torch.Tensor
    ratios: torch.Tensor
    values: torch.Tensor
    score: float
    peers: list

    @property
    def p(self):
        return self.logps.mean().exp()


def mean(terms):
    return torch.stack(list(terms)).mean()


def clip(ratio, advantage, epsilon):
    return torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


def margin(w, v):
    return 0.1 * (w.ratios.sum() - v.ratios.sum())


PAIRED = {
    "dpo": lambda w, v: -log(sigmoid(margin(w, v))),
    "cdpo": lambda w, v: -0.8 * log(sigmoid(margin(w, v))) - 0.2 * log(1 - sigmoid(margin(w, v))),
    "ipo": lambda w, v: (w.ratios.mean() - v.ratios.mean() - 1 / (2 * 0.1)) ** 2,
    "simpo": lambda w, v: -log(sigmoid(10 * w.logps.mean() - 10 * v.logps.mean() - 3)),
    "slic": lambda w, v: (1 - w.logps.sum() + v.logps.sum()).clamp(min=0) - 0.1 * w.logps.sum(),
    "orpo": lambda w, v: -w.logps.mean() - 0.25 * log(sigmoid(log((w.p / (1 - w.p)) / (v.p / (1 - v.p))))),
    "kto-zero": lambda w, v: ((1 - sigmoid(0.1 * w.ratios.sum())) + (1 - sigmoid(-0.1 * v.ratios.sum()))) / 2,
}


def grpo(replies, sequence_level=True):
    def term(reply):
        advantage = (reply.score - statistics.mean(reply.peers)) / (statistics.stdev(reply.peers) or math.inf)
        ratio = (reply.ratios.mean() if sequence_level else reply.ratios).exp()
        inverse = (-reply.ratios).exp()
        return -(clip(ratio, advantage, 0.01) - 0.01 * (inverse - log(inverse) - 1)).mean()

    return mean(map(term, replies))


def ppo(replies):
    terms = []
    for reply in replies:
        advantage, next_value, n = 0, 0, len(reply.ratios)
        for t in reversed(range(n)):
            value = reply.values[t]
            advantage = (reply.score if t == n - 1 else 0) + 0.99 * next_value - value.item() + 0.99 * 0.95 * advantage
            critic = 0.5 * (value - 0.99 ** (n - 1 - t) * reply.score) ** 2
            terms.append(-clip(reply.ratios[t].exp(), advantage, 0.5) + 0.01 * critic + 0.1 * reply.ratios[t])
            next_value = value.item()
    return mean(terms)


def replies_of(model, reference, tokenizer, prompt, texts, scores, clamp=(-math.inf, math.inf)):
    for text, score in zip(texts, scores, strict=True):
        before, reply = plain.tokenize(tokenizer, prompt, text)
        logps, values = plain.token_logps(model, before, reply), None
        if hasattr(model, "critic"):
            hidden = model.model(torch.tensor([before + reply], device=model.device)).last_hidden_state
            values = model.critic(hidden)[0, len(before) - 1 : -1, 0]
        yield Reply(
            logps, (logps - plain.token_logps(reference, before, reply).detach()).clamp(*clamp), values, score, scores
        )


def on_pairs(name, model, reference, tokenizer, pairs, sft_weight=0, **options):
    pairs = [
        list(replies_of(model, reference, tokenizer, p["prompt"], [p["chosen"], p["rejected"]], [1, 0], **options))
        for p in pairs
    ]
    sft = -torch.cat([w.logps for w, _ in pairs]).mean()
    return mean(PAIRED[name](*pair) for pair in pairs) + sft_weight * sft, {}


def on_scores(formula, model, reference, tokenizer, rows):
    read = partial(replies_of, model, reference, tokenizer)
    return formula([reply for row in rows for reply in read(row["prompt"], row["completions"], row["scores"])]), {}
