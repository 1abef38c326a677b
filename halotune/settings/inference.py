"""Settings for generating and labelling replies."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from halotune.core.errors import UsageError
from halotune.settings.common import CommonSettings
from halotune.settings.data import TemplateSettings
from halotune.settings.fields import Auto, Checked, limited, setting
from halotune.settings.model import PolicySettings

LABELERS = "labeler.reward_model=NAME, labeler.function=FILE.py:NAME, or judge.url and judge.model"


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Checked):
    """An OpenAI-compatible API. Settings are saved, so they hold the name of the key's variable, never the key."""

    group: ClassVar[str] = "server"
    url: str | None = None
    model: str | None = None
    key_variable: str | None = None
    concurrency: int = limited(16, ge=1, le=1024)
    timeout: float = limited(300.0, gt=0)
    retries: int = limited(6, ge=0)
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.url) != bool(self.model):
            raise UsageError(
                f"{self.group}.url and {self.group}.model go together, as in "
                f"{self.group}.url=http://localhost:8000/v1 {self.group}.model=NAME."
            )
        if self.url and not self.url.startswith(("http://", "https://")):
            raise UsageError(f"{self.group}.url must start with http:// or https://.")
        holds_secret = self.url and ("@" in urlsplit(self.url).netloc or "?" in self.url)
        is_name = self.key_variable is None or self.key_variable.isidentifier()
        if holds_secret or not is_name or any("key" in name for name in self.options):
            raise UsageError(
                f"Settings are saved, so {self.group}.* may hold no key or password, and its url no query. Put the key "
                f"in an environment variable, and set {self.group}.key_variable to that variable's name."
            )


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(ServerSettings):
    group = "judge"
    criteria: str = "A good reply is correct, helpful, honest and harmless. Length is no merit in itself."


@dataclass(frozen=True, kw_only=True)
class LabelerSettings(Checked):
    reward_model: str | None = None
    good_class: str | None = None
    reads: Literal["conversation", "reply"] = "conversation"
    function: str | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(CommonSettings, TemplateSettings):
    n_samples: int = setting(1, "never", ge=1, le=10_000)
    max_new_tokens: int = setting(512, "never", ge=1)
    temperature: float | None = setting(None, "never", ge=0)
    top_p: float = setting(0.95, "never", gt=0, le=1)
    server: ServerSettings = setting(ServerSettings, "never")

    @property
    def sampling_temperature(self) -> float:
        return (0.7 if self.mode == "sample" else 0.0) if self.temperature is None else self.temperature


@dataclass(frozen=True, kw_only=True)
class LabelingSettings(PolicySettings):
    labeler: LabelerSettings = setting(LabelerSettings, "never")
    judge: JudgeSettings = setting(JudgeSettings, "never")
    feedback: Literal["auto", "binary", "paired", "scored"] = setting("auto", "never")

    @property
    def labelers(self) -> list[str]:
        """The names of the settings that select a labeler and are set."""
        given = {
            "labeler.reward_model": self.labeler.reward_model,
            "labeler.function": self.labeler.function,
            "judge.model": self.judge.model,
        }
        return [name for name, value in given.items() if value]


@dataclass(frozen=True, kw_only=True)
class ReplyEvaluationSettings(SamplingSettings, LabelingSettings):
    """What an evaluation does with generated replies."""

    text_metrics: bool = setting(False, "never")
    opponent: str | None = setting(None, "never")
    report_replies: int | Auto = setting("auto", "never")

    @property
    def measures_replies(self) -> bool:
        """Whether an evaluation generates replies, and computes metrics from them."""
        return self.text_metrics or bool(self.labelers)
