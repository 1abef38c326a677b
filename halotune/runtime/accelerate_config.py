"""Turns the options that `accelerate launch` puts in the environment into settings, or refuses them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from halotune.core.console import log
from halotune.core.errors import UsageError
from halotune.settings import BackendSettings, ModelSettings

_STRATEGIES: dict[str, dict[str, Any]] = {
    "full_shard": {"distributed": "fsdp"},
    "hybrid_shard": {"distributed": "fsdp", "shard_within_node": True},
    "no_shard": {"distributed": "ddp"},
}
_ALIASES = {"true": "full_shard", "1": "full_shard", "3": "no_shard", "4": "hybrid_shard"}


def apply_accelerate_config[T: BackendSettings](settings: T) -> T:
    choices = dict(_choices(settings))
    # transformers reads these too, and would then load empty weights on every rank but 0.
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ.pop(name, None)
    for name, value in choices.items():
        group, _, key = name.rpartition(".")
        current = getattr(settings.model if group else settings, key)
        if current not in (value, getattr(ModelSettings if group else BackendSettings, key)):
            raise UsageError(f"{name}={current}, but accelerate's config asks for {value}. Change one of the two.")
        change = {"model": replace(settings.model, **{key: value})} if group else {key: value}
        settings = replace(settings, **change)
    if choices:
        log("From accelerate: " + ", ".join(f"{name}={value}" for name, value in choices.items()))
    return settings


def _choices(settings: BackendSettings) -> Iterator[tuple[str, Any]]:
    for name, what in (("USE_MEGATRON_LM", "Megatron-LM"), ("USE_PARALLELISM_CONFIG", "a parallelism_config")):
        if _variable(f"ACCELERATE_{name}") == "true":
            raise _unsupported(what)
    if _variable("ACCELERATE_DYNAMO_BACKEND") not in ("", "no"):
        raise _unsupported("a dynamo backend")

    precision = _variable("ACCELERATE_MIXED_PRECISION")
    if precision == "fp8":
        raise _unsupported("fp8")
    # "no" is also accelerate's default, so an explicit precision setting wins over it.
    if precision in ("bf16", "fp16") or (precision == "no" and settings.precision == "auto"):
        yield "precision", precision.replace("no", "fp32")

    if _variable("ACCELERATE_USE_FSDP") == "true":
        yield from _fsdp_choices()
    if _variable("ACCELERATE_USE_DEEPSPEED") == "true":
        yield from _deepspeed_choices()


def _fsdp_choices() -> Iterator[tuple[str, Any]]:
    given = {_variable("FSDP_SHARDING_STRATEGY"), _variable("FSDP_RESHARD_AFTER_FORWARD")} - {""}
    for strategy in {_ALIASES.get(name, name) for name in given} - {"full_shard"} or {"full_shard"}:
        if strategy not in _STRATEGIES:
            raise _unsupported(
                "FSDP that keeps unsharded weights after the forward pass (distributed=zero2 is like it)"
            )
        yield from _STRATEGIES[strategy].items()
    if _variable("FSDP_OFFLOAD_PARAMS") == "true":
        yield "cpu_offload", True
    if _variable("FSDP_ACTIVATION_CHECKPOINTING") == "true":
        yield "model.activation_checkpointing", True


def _deepspeed_choices() -> Iterator[tuple[str, Any]]:
    if _variable("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        raise _unsupported("a DeepSpeed config file (use distributed=zero1, zero2 or zero3, and cpu_offload)")
    stage = _variable("ACCELERATE_DEEPSPEED_ZERO_STAGE") or "2"
    yield "distributed", "ddp" if stage == "0" else f"zero{stage}"
    offloads = {_variable(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")}
    if "nvme" in offloads:
        raise _unsupported("offloading to NVMe")
    if "cpu" in offloads:
        yield "cpu_offload", True
    if _variable("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") not in ("", "1", "auto"):
        raise _unsupported("gradient accumulation steps (model.batch_size is the global batch size)")
    if (clipping := _variable("ACCELERATE_GRADIENT_CLIPPING")) not in ("", "auto"):
        yield "model.max_grad_norm", float(clipping) or None


def _variable(name: str) -> str:
    value = os.environ.get(name, "").lower()
    return "" if value == "none" else value


def _unsupported(what: str) -> UsageError:
    return UsageError(f"accelerate's config asks for {what}, which halotune does not support. Remove it there.")
