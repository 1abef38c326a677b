"""All the settings of a command, and the rules between groups. Only the layers that run commands import this."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from halotune.core.errors import UsageError
from halotune.settings import (
    LABELERS,
    BackendSettings,
    DataSettings,
    HubSettings,
    HumanlineSettings,
    LoopSettings,
    ModelSettings,
    OutputSettings,
    ReplyEvaluationSettings,
)
from halotune.settings.fields import Auto, Checked, Precision, setting

if TYPE_CHECKING:
    from halotune.trainers.loss import Loss
else:
    Loss = Any  # Importing it would import torch, which --help must not wait for.


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Checked):
    """The settings that mode=report needs."""

    cache_dir: str
    exp_name: str | None
    runs: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Checked):
    """The settings that mode=export needs. It reads the rest from the run folder."""

    cache_dir: str
    exp_name: str
    checkpoint: int | None
    save_dtype: Precision | Auto
    hub: HubSettings
    model: ModelSettings
    """Gives the starting model's new location, and permission to run its code or load its pickles."""
    loss: dict[str, Any] = field(default_factory=dict)
    """A custom loss must be named again, since it is never imported from the saved config."""


@dataclass(frozen=True, kw_only=True)
class Settings(ReplyEvaluationSettings, OutputSettings, LoopSettings, BackendSettings, HumanlineSettings, DataSettings):
    """Inherits from the groups, so that setting names stay flat while each component takes only the group it reads."""

    loss: Loss
    alpaca_eval: bool = setting(False, "never")
    runs: tuple[str, ...] = setting((), "never")
    prefetch: bool = setting(False, "never")
    checkpoint: int | None = setting(None, "never", ge=1)

    def __post_init__(self) -> None:
        if not self.datasets:
            raise UsageError("datasets is required: a list such as datasets=[hh] or datasets=[my_pairs.jsonl].")
        needs_model = self.mode != "label" and not self.server.url
        if needs_model and not (self.model.name_or_path or self.model.load_from):
            raise UsageError(f"model={self.model.name} needs model.name_or_path: a Hub id or a folder.")
        self._check_replies()
        if self.n_processes != "auto" and self.n_processes < 1:
            raise UsageError("n_processes must be at least 1, or auto.")
        if self.checkpoint and self.mode != "export":
            raise UsageError("checkpoint is for mode=export. Training resumes from the newest one by itself.")
        if self.loss.feedback == "pairs" and min(self.frac_unique_desirable, self.frac_unique_undesirable) < 1:
            raise UsageError(
                "frac_unique_desirable and frac_unique_undesirable would break up the pairs that "
                f"{self.loss.name} needs."
            )
        if self.lr == 0:
            raise UsageError("lr=0 cannot change any weight. Leave lr out for the default, or set it above 0.")
        if (self.model.reference or self.humanline) and self.is_for_training and not self.loss.needs_reference:
            setting = "humanline" if self.humanline else "model.reference"
            raise UsageError(f"loss={self.loss.name} uses no reference. Leave {setting} out.")
        if self.humanline and self.model.reference:
            raise UsageError("With humanline=true the reference follows the policy. Leave model.reference out.")
        if self.loss.sft_weight and self.loss.head == "reward":
            raise UsageError("loss.sft_weight needs token probabilities, which a reward model does not give.")

    def _check_replies(self) -> None:
        if len(self.labelers) > 1:
            raise UsageError(f"{' and '.join(self.labelers)} are both set. Keep one of them.")
        if self.server.url and self.mode != "sample":
            raise UsageError("server.url is for mode=sample. A judge is named by judge.url and judge.model.")
        if self.runs:
            raise UsageError("runs is for mode=report. To use a run's model, set model.load_from.")
        if self.opponent and not self.labelers:
            raise UsageError(f"opponent needs something to compare the replies: {LABELERS}.")
        if self.report_replies != "auto" and not 0 <= self.report_replies <= 100:
            raise UsageError("report_replies must be auto, or from 0 to 100.")
        if self.n_samples > 1 and (self.temperature == 0 or self.alpaca_eval):
            setting = "alpaca_eval=true takes" if self.alpaca_eval else "temperature=0 gives"
            raise UsageError(f"{setting} one reply per prompt. Leave out either that or n_samples={self.n_samples}.")
