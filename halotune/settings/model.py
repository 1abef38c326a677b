"""The settings under `model.`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from halotune.core.errors import UsageError
from halotune.settings.fields import Auto, Checked, Precision, limited, setting


@dataclass(frozen=True, kw_only=True)
class PeftSettings(Checked):
    type: str = "lora"
    lora_r: int = limited(16, ge=1)
    lora_alpha: float = limited(32, gt=0)
    target_modules: str | tuple[str, ...] = "all-linear"
    options: dict[str, Any] = field(default_factory=dict)
    """The PEFT method's own options. Users write them directly under model.peft."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Checked):
    name: str = setting("hf", "never")
    name_or_path: str = setting("", "never")
    revision: str | None = setting(None, "never")
    tokenizer_name_or_path: str | None = setting(None, "never")
    trust_remote_code: bool = setting(False, "never")
    allow_pickle: bool = setting(False, "never")
    reference: str | None = setting(None, "never")
    load_from: str | None = setting(None, "never")
    use_peft: bool = setting(False, "always")
    peft: PeftSettings = setting(PeftSettings, "always")
    quantization: Literal["4bit", "8bit"] | None = setting(None, "always")
    added_tokens: tuple[str, ...] = setting((), "always")
    lr_multiplier: float = setting(1.0, "never", gt=0)
    batch_size: int = setting(32, "always", ge=1)
    tokens_per_microbatch: int | Auto = setting("auto", "never")
    max_length: int = setting(8192, "always", ge=2)
    max_prompt_length: int | None = setting(None, "always", ge=1)
    max_grad_norm: float | None = setting(1.0, "always", gt=0)
    activation_checkpointing: bool | Auto = setting("auto", "never")
    attention: Literal["auto", "sdpa", "flash", "flex", "padded"] = setting("auto", "never")
    fused_ops: bool = setting(True, "never")

    def __post_init__(self) -> None:
        if self.tokens_per_microbatch != "auto" and self.tokens_per_microbatch < 1:
            raise UsageError("model.tokens_per_microbatch must be at least 1, or auto.")
        if self.peft != PeftSettings() and not self.use_peft:
            raise UsageError("model.peft is set, but model.use_peft is not. Add model.use_peft=true.")
        if not all(token.strip() for token in self.added_tokens):
            raise UsageError("model.added_tokens holds an empty token.")


@dataclass(frozen=True, kw_only=True)
class PolicySettings(Checked):
    model: ModelSettings
    precision: Precision | Auto = setting("auto", "always")
