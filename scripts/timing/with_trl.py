"""TRL's side of scripts/benchmark.py and scripts/gpu_check.sh."""

import json
import os
import sys
from importlib.util import find_spec
from typing import Any

import torch
import trl
import trl.trainer.utils
from datasets import load_dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig

# On a CPU, padding costs more than a large batch gains. KTO's KL estimate needs two rows, and only SFT can sort rows.
FASTEST_ON_CPU = {"sft": 4, "dpo": 1, "kto": 2}
TRLS_DEFAULT_MICROBATCH = 8


def make_trainer(
    loss: str,
    rows: str,
    folder: str,
    batch_size: int,
    microbatch: int,
    model: str,
    precision: str,
    adapter: str,
    is_tuned: bool,
    **options: Any,
) -> Any:
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        # TRL computes its head on reply tokens alone only on a GPU. That choice is all that this name decides here.
        trl.trainer.utils._use_triton = lambda _: True
    dtype = torch.bfloat16 if precision == "bf16" and adapter != "none" else torch.float32
    loading: dict[str, Any] = {"dtype": dtype}
    if adapter == "qlora":
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    if is_tuned:
        is_renamed = "activation_checkpointing" in trl.SFTConfig.__dataclass_fields__  # transformers 5.17's is not.
        options["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = False
    if is_tuned and not on_cpu:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, so TRL pads more for its sake.
        options |= {"use_liger_kernel": bool(find_spec("liger_kernel")), "pad_to_multiple_of": 8}
    config = getattr(trl, f"{loss.upper()}Config")(
        output_dir=folder,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=batch_size // microbatch,
        num_train_epochs=1,
        save_strategy="no",
        use_cpu=on_cpu,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        model_init_kwargs=loading,
        **options,
    )
    data = load_dataset("json", data_files=rows, split="train", cache_dir=folder)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return getattr(trl, f"{loss.upper()}Trainer")(
        model, args=config, train_dataset=data, peft_config=None if adapter == "none" else lora
    )


def train(loss: str, tuning: str, prepare: bool, **task: Any) -> None:
    is_tuned = tuning == "fastest"
    microbatch = FASTEST_ON_CPU[loss] if is_tuned and not torch.cuda.is_available() else TRLS_DEFAULT_MICROBATCH
    task |= {"dataset_num_proc": os.cpu_count()} if prepare and is_tuned else {}
    task |= {"train_sampling_strategy": "group_by_length"} if loss == "sft" and is_tuned else {}
    trainer = make_trainer(loss, microbatch=microbatch, is_tuned=is_tuned, **task)
    if not prepare:
        trainer.train()
        trainer.save_model()


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
