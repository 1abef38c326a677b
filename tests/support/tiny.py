"""Tiny tokenizers, models and data, made on the spot."""

import json
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
VOCABULARY = 420

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 3,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {
        "num_key_value_heads": 2,
        "original_max_position_embeddings": 40,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "gpt2": {},
    "gpt_neox": {},
    "cohere": {"num_key_value_heads": 2, "logit_scale": 0.5},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "router_jitter_noise": 0.1},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "mamba": {"state_size": 4},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "bloom": {},
}


def sample_pairs(count, start=0):
    lines = (ROOT / "dataloaders" / "sample" / "train.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[start : start + count]]


def as_binary(pairs):
    return [
        {"prompt": pair["prompt"], "completion": pair[column], "label": column == "chosen"}
        for pair in pairs
        for column in ("chosen", "rejected")
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text for pair in sample_pairs(200) for text in pair.values()], trainer)
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, eos="<|im_end|>", **options):
    """Its pad token is its end token, as many real ones' are."""
    backend = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template, **options
    )


def make_model(architecture="llama", seed=0, **changes):
    config = AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES.get(architecture, {}) | changes)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config)


def save_model(folder, architecture="llama", dtype=torch.float32, tokenizer=None, **changes):
    make_model(architecture, **changes).to(dtype).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder
