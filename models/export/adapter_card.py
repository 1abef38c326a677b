"""adapter/README.md. It travels with the adapter, so it holds no absolute path."""

from pathlib import Path

import yaml

from halotune.models.source import ModelSource

_QUANTIZED = {
    "4bit": "It was trained on 4-bit weights (bitsandbytes' NF4, with double quantization)",
    "8bit": "It was trained on 8-bit weights (bitsandbytes' int8)",
}


def adapter_card(source: ModelSource) -> str:
    base = Path(source.base)
    task = "text-classification" if source.head == "reward" else "text-generation"
    header = {"library_name": "peft", "pipeline_tag": task, "tags": ["halotune", source.adapter_type]}
    if base.is_absolute():
        name = "/".join(base.parts[-2:]) if base.name == "FINAL" else base.name
    else:
        name = header["base_model"] = source.base
    name = " ".join(name.replace("`", " ").split())
    bits = source.settings.quantization
    quantized = f" {_QUANTIZED[bits]}, so quantize the base in the same way." if bits else ""
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# An adapter for `{name}`\n\n"
        f"halotune trained it, with peft's `{source.adapter_type}` method. The tokenizer and chat template that it was "
        "trained with are in this folder. The model card in the run's `FINAL/` gives the data and the figures.\n\n"
        "Load it with `halotune.load(path)`, or onto its base with `peft.PeftModel.from_pretrained(base, path)`."
        f"{quantized}\n"
    )
