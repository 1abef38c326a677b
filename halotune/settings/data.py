"""Settings for reading, splitting and tokenizing data."""

from dataclasses import dataclass
from typing import Any, Literal

from halotune.core.errors import UsageError
from halotune.settings.common import CommonSettings
from halotune.settings.fields import Checked, setting
from halotune.settings.loss import LossSettings
from halotune.settings.model import PolicySettings


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Checked):
    desirable: tuple[Any, ...] = ()
    undesirable: tuple[Any, ...] = ()
    threshold: float | None = None

    def __post_init__(self) -> None:
        desirable = {str(value).lower() for value in self.desirable}
        for value in desirable & {str(value).lower() for value in self.undesirable}:
            raise UsageError(f"{value} is in both labels.desirable and labels.undesirable.")


@dataclass(frozen=True, kw_only=True)
class SourceSettings(CommonSettings):
    """Which rows are read, and which of them are held out."""

    datasets: tuple[str, ...] = setting((), "never")
    test_datasets: tuple[str, ...] | None = setting(None, "never")
    test_fraction: float = setting(0.05, "always", ge=0, lt=1)
    test_seed: int | None = setting(None, "if_set", ge=0, lt=2**32)
    split: Literal["train", "test"] = setting("train", "never")
    shuffle: bool = setting(True, "always")
    columns: dict[str, str] = setting(dict, "never")
    labels: LabelSettings = setting(LabelSettings, "never")

    @property
    def split_seed(self) -> int:
        return self.seed if self.test_seed is None else self.test_seed


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings, PolicySettings, LossSettings):
    """Which of those rows a run uses, and how often."""

    frac_unique_desirable: float = setting(1.0, "always", ge=0, le=1)
    frac_unique_undesirable: float = setting(1.0, "always", ge=0, le=1)
    max_truncated: float = setting(0.1, "never", ge=0, le=1)
    n_epochs: int = setting(1, "never", ge=1)
    n_examples: int | None = setting(None, "always", ge=1)
    n_eval_examples: int = setting(512, "if_eval", ge=0)


@dataclass(frozen=True, kw_only=True)
class TemplateSettings(PolicySettings, LossSettings):
    template: str = setting("auto", "never")
    template_args: dict[str, Any] = setting(dict, "always")
