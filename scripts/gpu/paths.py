"""Every attention path and precision against the model's plain forward and backward pass in fp32."""

import sys
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from halotune.core.errors import UsageError
from halotune.models.probe import choose_path
from halotune.models.scorer import Scorer
from halotune.runtime.devices import DTYPES
from scripts.gpu.synthetic import N_WORDS, SMALL, make_model

MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 48},
    "gemma2": {"sliding_window": 48, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 48, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOLERANCE = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.06}
SCALE = 256.0  # Keeps fp16's gradients from underflowing.


def main(kinds: list[str]) -> bool:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    words = np.random.default_rng(0).integers(1, N_WORDS, 900, dtype=np.int32)
    parts = [(words[:200], words[200:260]), (words[:200], words[260:600]), (words[600:640], words[640:900])]
    print("| Model | Precision | Asked for | Ran | Error of log-probs | Error of gradient | |\n" + "|---" * 7 + "|")
    passed = True
    for kind in kinds:
        start = make_model(kind, **SMALL, **MODELS[kind], initializer_range=0.05).to(device)
        expected = plain_results(deepcopy(start), parts, device)
        for precision, dtype in DTYPES.items():
            for attention in ("auto", "flash", "flex", "sdpa", "padded"):
                model = deepcopy(start)
                scorer = Scorer(model, model, dtype)
                scorer.device, scorer.loaded_attention = device, "eager" if kind == "gpt_oss" else "sdpa"
                try:
                    choose_path(scorer, scorer, attention)
                except UsageError as refusal:
                    is_fine = not should_run(kind, precision, attention, device)
                    verdict = "refused" if is_fine else f"FAILED: {refusal}"
                    print(f"| {kind} | {precision} | {attention} | | | | {verdict} |")
                else:
                    logps = scorer(
                        scorer.packer().pack([[np.concatenate([~prompt, reply])] for prompt, reply in parts])
                    )
                    errors = [
                        float((got - want).norm() / want.norm())
                        for got, want in zip(results(model, logps), expected, strict=True)
                    ]
                    is_fine = all(error < TOLERANCE[precision] for error in errors)
                    metrics = f"{scorer.path.attention} | {errors[0]:.1e} | {errors[1]:.1e}"
                    print(
                        f"| {kind} | {precision} | {attention} | {metrics} | {'ok' if is_fine else 'FAILED'} |",
                        flush=True,
                    )
                passed &= is_fine
    return passed


def should_run(kind: str, precision: str, attention: str, device: torch.device) -> bool:
    if attention == "flash":
        return device.type == "cuda" and precision != "fp32" and kind in ("llama", "mistral")
    return attention != "flex" or device.type == "cuda"


def plain_results(model: Any, parts: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> list[torch.Tensor]:
    model.set_attn_implementation("eager")
    logps = []
    for prompt, reply in parts:
        tokens = torch.from_numpy(np.concatenate([prompt, reply])).long().to(device)
        every = model(input_ids=tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        logps.append(every.gather(1, tokens[len(prompt) :, None])[:, 0])
    return results(model, torch.cat(logps))


def results(model: Any, logps: torch.Tensor) -> list[torch.Tensor]:
    gradients = torch.autograd.grad(SCALE * logps.mean(), list(model.parameters()))
    return [(logps - logps.mean()).detach(), torch.cat([gradient.flatten() for gradient in gradients])]


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(MODELS)))
