"""What the fork server imports once, so that the processes forked from it need not."""

import gc
import os
from importlib import import_module

os.environ["CUDA_VISIBLE_DEVICES"] = ""
gc.disable()
for name in (
    "halotune.cli",
    *(f"halotune.commands.{mode}" for mode in ("check", "evaluate", "export", "label", "sample", "train")),
    "peft",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
):
    import_module(name)
import_module("tests.support.overhead").remove()
gc.freeze()
gc.enable()
