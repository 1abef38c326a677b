"""Settings that several groups share, and those of the run folder."""

from dataclasses import dataclass
from typing import Literal

from halotune.settings.fields import Auto, Checked, Precision, setting


@dataclass(frozen=True, kw_only=True)
class CommonSettings(Checked):
    mode: Literal["train", "check", "eval", "sample", "label", "report", "export"] = setting("train", "never")
    seed: int = setting(1, "always", ge=0, lt=2**32)

    @property
    def is_for_training(self) -> bool:
        return self.mode in ("train", "check", "export")


@dataclass(frozen=True, kw_only=True)
class WandbSettings(Checked):
    enabled: bool = False
    project: str = "halotune"
    entity: str | None = None


@dataclass(frozen=True, kw_only=True)
class HubSettings(Checked):
    repo_id: str | None = None
    private: bool = True


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Checked):
    """Where results go."""

    cache_dir: str = setting("runs", "never")
    exp_name: str | None = setting(None, "never")
    overwrite: bool = setting(False, "never")
    save_dtype: Precision | Auto = setting("auto", "always")
    wandb: WandbSettings = setting(WandbSettings, "never")
    hub: HubSettings = setting(HubSettings, "never")
