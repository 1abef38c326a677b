"""Counts the causal architectures in transformers that halotune can train, and on which attention path.

    python -m scripts.architectures              # All of them.
    python -m scripts.architectures llama mamba

Each gets a tiny random model, whose log-probs and gradients through halotune are compared with those of its plain
forward pass. The exit status is 1 if any differ. It runs on one CPU core, needs Linux, and downloads nothing.
"""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

import argparse
import copy
import io
import multiprocessing
import resource
import signal
import warnings
from collections import Counter
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from halotune.core.errors import UsageError, first_line
from halotune.models.probe import choose_path
from halotune.models.scorer import Scorer

MAX_PARAMETERS = 30_000_000
MAX_BYTES = 3 << 30
MAX_SECONDS = 60
LOGP_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3  # Relative to the norm of the whole gradient.

VOCABULARY = 256
N_LAYERS = 2
# Each size, and the names that configs have for it.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size output_embedding_size "
    "lru_width attention_hidden_size word_embed_proj_dim mamba_d_ssm",
    48: "intermediate_size ffn_dim ffn_hidden_size d_ff dff d_inner n_inner decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim d_head kv_channels v_head_dim global_head_dim q_lora_rank kv_lora_rank mamba_d_state state_size "
    "ssm_state_size linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "chunk_size mamba_chunk_size index_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group n_groups topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
# For the architectures whose sizes depend on each other in other ways.
SPECIAL: dict[str, dict[str, Any]] = {
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_options(config: Any) -> dict[str, Any]:
    """The changes that shrink a default config. One layer of each kind is kept."""
    defaults = config.to_dict()
    options: dict[str, Any] = {
        name: size for size, names in SIZES.items() for name in names.split() if name in defaults
    }
    options |= {name: 1 for name, value in defaults.items() if name.endswith("_token_id") and isinstance(value, int)}
    options |= {name: 0.1 for name in ("initializer_range", "init_std") if name in defaults}
    if "qk_rope_head_dim" in defaults:  # Latent attention derives it.
        options.pop("head_dim", None)

    depth = getattr(config, "num_hidden_layers", None)
    by_layer = {name: value for name, value in defaults.items() if isinstance(value, list) and len(value) == depth}
    kinds = [tuple(value[i] for value in by_layer.values() if isinstance(value[i], str)) for i in range(depth or 0)]
    kept = sorted({*range(N_LAYERS), *map(kinds.index, kinds)})
    options |= {name: [value[i % len(value)] for i in kept] for name, value in by_layer.items() if name not in options}
    options |= {name: len(kept) for name in DEPTHS if name in defaults}

    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            options[name] = type(part)(**tiny_options(part))
    return options | SPECIAL.get(config.model_type, {})


def tiny_model(name: str) -> Any:
    config = CONFIG_MAPPING[name](**tiny_options(CONFIG_MAPPING[name]()))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=False, dtype=torch.float32).eval()


def plain_logps(model: Any, prompt: Any, reply: Any) -> Tensor:
    tokens = torch.tensor([*prompt, *reply], dtype=torch.long)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]


def gradient_of(logps: Tensor, model: Any) -> Tensor:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(logps.sum(), weights, materialize_grads=True)])


def check(name: str) -> tuple[str, str]:
    """The outcome (shared-prefix, padded, refused, differs, failed or skipped), and its details."""
    draw = np.random.default_rng(1).integers
    prompt, *others = (draw(4, VOCABULARY // 2, length, np.int32) for length in (9, 6, 11, 3, 5))
    pairs = [(prompt, others[0]), (prompt, others[1]), (others[2], others[3])]
    try:
        model = tiny_model(name)
        expected = torch.cat([plain_logps(model, *pair) for pair in pairs])
        expected_gradient = gradient_of(expected, model)
        if not expected_gradient.isfinite().all():
            raise ValueError("its own gradient is not finite")
    except Exception as error:  # Nothing of halotune's has run yet.
        return "skipped", f"no tiny model: {first_line(error)}"

    try:
        scorer = Scorer(model, model, torch.float32)
        with redirect_stdout(io.StringIO()) as reason:
            choose_path(scorer, scorer, "auto")
        logps = scorer(scorer.packer().pack([[np.append(~prompt, reply)] for prompt, reply in pairs]))
        gradient = gradient_of(logps, model)
    except Exception as error:
        return "refused" if isinstance(error, UsageError) else "failed", first_line(error)
    path = "padded" if scorer.path.attention == "padded" else "shared-prefix"
    logp_error = (logps - expected).abs().max().item()
    gradient_error = (torch.dist(gradient, expected_gradient) / expected_gradient.norm()).item()
    errors = f"log-probs within {logp_error:.0e}, gradients within {gradient_error:.0e}."
    if logp_error <= LOGP_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE:
        return path, " ".join([errors, *reason.getvalue().split()])
    return "differs", f"{path}: {errors}"


def check_with_limits(name: str) -> tuple[str, str]:
    """In a process of its own, so that no architecture can exhaust the memory, hang, or affect the next."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_limit_and_check, args=(name, sender))
    with receiver:
        with sender:
            process.start()
        process.join()
        return ("failed", f"its process ended with status {process.exitcode}") if process.exitcode else receiver.recv()


def _limit_and_check(name: str, sender: Connection) -> None:
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.alarm(MAX_SECONDS)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcome, details = check(name)
    sender.send((outcome, details[:300]))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types, as in config.json (default: all)")
    names = parser.parse_args(arguments).names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [name for name in names if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        parser.error(f"transformers has no causal language model of type {', '.join(unknown)}")

    check("llama")  # Does the slow imports once, for every process to inherit.
    counts: Counter[str] = Counter()
    for name in names:
        outcome, details = check_with_limits(name)
        counts[outcome] += 1
        print(f"{name:28}{outcome:15}{details}", flush=True)
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{len(names)} architectures in transformers {transformers.__version__}: {totals}.")
    return int(counts["differs"] + counts["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
