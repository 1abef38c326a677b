"""The arithmetic that a job needs, and the rate at which this device can do it."""

import time

import numpy as np
import torch

from halotune.commands.job import Job
from halotune.dataloaders.batching.packing import Packer
from halotune.trainers.engine.engine import Rows

# Dense bf16 TFLOP/s, from NVIDIA's data sheets.
PEAKS = {"H100 80GB HBM3": 989, "H200": 989, "A100": 312}


def needed_flops(job: Job, steps: range | None = None, with_reference: bool = True) -> float:
    """Of a Llama-shaped model's products, in these steps or in all. An adapter's own are too few to count."""
    corpus, plan, total = job.data.corpus, job.data.sampler, 0.0
    for index in steps or range(len(plan)):
        matched, mismatched = Rows.matched(corpus, plan[index]), Rows.mismatched(corpus, plan[index])
        weights, attention = forward_flops(job, matched)
        total += (2 if job.source.adapter_type else 3) * weights + 3 * attention
        if index and job.settings.loss.needs_reference:  # At the first step, the policy is the reference.
            total += sum(forward_flops(job, mismatched)) + with_reference * sum(
                forward_flops(job, matched + mismatched)
            )
    return total


def forward_flops(job: Job, work: Rows) -> tuple[float, float]:
    """With weights, and in attention. Each prefix counts once; the last MLP and the head, only where they are read."""
    if not work.items:
        return 0, 0
    config, batch = job.source.text_config, Packer().pack(work.rows)
    width, n_layers, n_tokens = config.hidden_size, config.num_hidden_layers, batch.input_ids.size
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = (head_width * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    in_mlps = 3 * config.intermediate_size * ((n_layers - 1) * n_tokens + len(np.unique(batch.sources)))
    per_width = 2 * (queries + keys) * n_layers * n_tokens + in_mlps + config.vocab_size * work.n_scored
    return 2 * width * per_width, 4 * queries * n_layers * int((batch.position_ids + 1).sum())


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Also returns its source: a data sheet, or else the best of ten large matrix products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    for model, teraflops in PEAKS.items():
        if model in name and dtype != torch.float32:
            return teraflops * 1e12, f"the data sheet's for {name}"
    size = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times), f"measured on {name}"
