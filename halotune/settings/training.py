"""Settings for the parts of the trainer."""

from dataclasses import dataclass
from typing import Any, Literal

from halotune.settings.common import CommonSettings
from halotune.settings.fields import Auto, Checked, setting
from halotune.settings.model import PolicySettings


@dataclass(frozen=True, kw_only=True)
class HumanlineSettings(Checked):
    humanline: bool = setting(False, "always")
    log_epsilon_P: float = setting(-1.0, "always", lt=0)
    log_epsilon_R: float = setting(1.5, "always", gt=0)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Checked):
    optimizer: str = setting("AdamW", "always")
    optimizer_args: dict[str, Any] = setting(dict, "always")
    weight_decay: float = setting(0.0, "always", ge=0)


@dataclass(frozen=True, kw_only=True)
class BackendSettings(OptimizerSettings, CommonSettings, PolicySettings):
    """A backend also needs the optimizer, whose state it shards."""

    distributed: Literal["auto", "single", "ddp", "fsdp", "zero1", "zero2", "zero3"] = setting("auto", "never")
    n_processes: int | Auto = setting("auto", "never")
    cpu_offload: bool = setting(False, "never")
    shard_within_node: bool = setting(False, "never")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Checked):
    lr: float | None = setting(None, "always", ge=0)
    schedule: Literal["constant", "linear", "cosine", "plateau"] = setting("cosine", "always")
    warmup: float = setting(0.1, "always", ge=0, le=1)
    plateau_patience: int = setting(2, "always", ge=1)
    plateau_factor: float = setting(0.5, "always", gt=0, lt=1)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ScheduleSettings):
    """Evaluation can lower the learning rate, so this includes the schedule."""

    eval_every: int | None = setting(None, "if_eval", ge=1)
    eval_metric: str = setting("eval/loss", "if_eval")
    early_stopping_patience: int | None = setting(None, "always", ge=1)

    @property
    def follows_evaluation(self) -> bool:
        """Whether held-out metrics affect training."""
        return self.schedule == "plateau" or self.early_stopping_patience is not None


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Checked):
    save_every: int | None = setting(None, "never", ge=1)
    keep_checkpoints: int = setting(2, "never", ge=1)
    keep_epochs: bool = setting(False, "never")


@dataclass(frozen=True, kw_only=True)
class LoopSettings(EvaluationSettings, CheckpointSettings):
    """When the loop evaluates and saves, and at what learning rate it steps."""
