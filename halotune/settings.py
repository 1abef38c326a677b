"""Every setting, with its type, its default and its limits. docs/settings.md says what each one means."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal
from urllib.parse import urlsplit

from halotune.errors import UsageError

if TYPE_CHECKING:
    from halotune.trainers.loss import Loss
else:
    Loss = Any  # Importing it would import torch, which --help must not wait for.

Auto = Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]
Head = Literal["tokens", "values", "reward"]
"""What the model gives a loss: token log-probabilities; those and a critic's values; or one reward for each reply."""

LABELERS = "labeler.reward_model=NAME, labeler.function=FILE.py:NAME, or judge.url and judge.model"


def limited(default: Any, **limits: float) -> Any:
    """A field with bounds, named as pydantic names them: gt, ge, lt, le."""
    return field(default=default, metadata=limits)


class Checked:
    """A dataclass that refuses unknown keys, and numbers that are not finite."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True, "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class PeftSettings(Checked):
    type: str = "lora"
    lora_r: int = limited(16, ge=1)
    lora_alpha: float = limited(32, gt=0)
    target_modules: str | tuple[str, ...] = "all-linear"
    options: dict[str, Any] = field(default_factory=dict)
    """The method's own options. Users write them straight under model.peft."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Checked):
    name: str = "hf"
    name_or_path: str = ""
    revision: str | None = None
    tokenizer_name_or_path: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    reference: str | None = None
    load_from: str | None = None
    use_peft: bool = False
    peft: PeftSettings = field(default_factory=PeftSettings)
    quantization: Literal["4bit", "8bit"] | None = None
    added_tokens: tuple[str, ...] = ()
    lr_multiplier: float = limited(1.0, gt=0)
    batch_size: int = limited(32, ge=1)
    tokens_per_microbatch: int | Auto = "auto"
    max_length: int = limited(8192, ge=2)
    max_prompt_length: int | None = limited(None, ge=1)
    max_grad_norm: float | None = limited(1.0, gt=0)
    activation_checkpointing: bool | Auto = "auto"
    attention: Literal["auto", "sdpa", "flash", "flex", "padded"] = "auto"

    def __post_init__(self) -> None:
        if self.tokens_per_microbatch != "auto" and self.tokens_per_microbatch < 1:
            raise UsageError("model.tokens_per_microbatch must be at least 1, or auto.")
        if self.peft != PeftSettings() and not self.use_peft:
            raise UsageError("model.peft is set, but model.use_peft is not. Add model.use_peft=true.")
        if not all(token.strip() for token in self.added_tokens):
            raise UsageError("model.added_tokens holds an empty token.")


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Checked):
    desirable: tuple[Any, ...] = ()
    undesirable: tuple[Any, ...] = ()
    threshold: float | None = None

    def __post_init__(self) -> None:
        for value in {str(value).lower() for value in self.desirable} & {
            str(value).lower() for value in self.undesirable
        }:
            raise UsageError(f"{value} is in both labels.desirable and labels.undesirable.")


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
class ServerSettings(Checked):
    """An OpenAI-compatible API. Its key is named here and never held, since settings are saved."""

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
class ReportSettings(Checked):
    """All that mode=report needs."""

    cache_dir: str
    exp_name: str | None
    runs: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Checked):
    """All that mode=export needs. The rest is in the run's folder."""

    cache_dir: str
    exp_name: str
    checkpoint: int | None
    save_dtype: Precision | Auto
    hub: HubSettings
    model: ModelSettings
    """For the starting model's new place, and for leave to run its code or load its pickles."""
    loss: dict[str, Any] = field(default_factory=dict)
    """Names the user's own loss again."""


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    mode: Literal["train", "check", "eval", "sample", "label", "report", "export"] = "train"
    loss: Loss
    model: ModelSettings
    datasets: tuple[str, ...] = ()
    test_datasets: tuple[str, ...] | None = None
    test_fraction: float = limited(0.05, ge=0, lt=1)
    test_seed: int | None = limited(None, ge=0, lt=2**32)
    columns: dict[str, str] = field(default_factory=dict)
    labels: LabelSettings = field(default_factory=LabelSettings)
    frac_unique_desirable: float = limited(1.0, ge=0, le=1)
    frac_unique_undesirable: float = limited(1.0, ge=0, le=1)
    template: str = "auto"
    template_args: dict[str, Any] = field(default_factory=dict)
    max_truncated: float = limited(0.1, ge=0, le=1)

    cache_dir: str = "runs"
    exp_name: str | None = None
    overwrite: bool = False

    seed: int = limited(1, ge=0, lt=2**32)
    shuffle: bool = True
    n_epochs: int = limited(1, ge=1)
    n_examples: int | None = limited(None, ge=1)
    lr: float | None = limited(None, ge=0)
    optimizer: str = "AdamW"
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    weight_decay: float = limited(0.0, ge=0)
    schedule: Literal["constant", "linear", "cosine", "plateau"] = "cosine"
    plateau_patience: int = limited(2, ge=1)
    plateau_factor: float = limited(0.5, gt=0, lt=1)
    warmup: float = limited(0.1, ge=0, le=1)
    precision: Precision | Auto = "auto"

    humanline: bool = False
    log_epsilon_P: float = limited(-1.0, lt=0)
    log_epsilon_R: float = limited(1.5, gt=0)

    distributed: Literal["auto", "single", "ddp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    n_processes: int | Auto = "auto"
    cpu_offload: bool = False
    shard_within_node: bool = False

    eval_every: int | None = limited(None, ge=1)
    n_eval_examples: int = limited(512, ge=0)
    eval_metric: str = "eval/loss"
    early_stopping_patience: int | None = limited(None, ge=1)
    save_every: int | None = limited(None, ge=1)
    keep_checkpoints: int = limited(2, ge=1)
    keep_epochs: bool = False
    save_dtype: Precision | Auto = "auto"
    wandb: WandbSettings = field(default_factory=WandbSettings)

    split: Literal["train", "test"] = "train"
    n_samples: int = limited(1, ge=1, le=10_000)
    max_new_tokens: int = limited(512, ge=1)
    temperature: float | None = limited(None, ge=0)
    top_p: float = limited(0.95, gt=0, le=1)
    alpaca_eval: bool = False
    server: ServerSettings = field(default_factory=ServerSettings)

    labeler: LabelerSettings = field(default_factory=LabelerSettings)
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    feedback: Literal["auto", "binary", "paired", "scored"] = "auto"
    text_metrics: bool = False
    opponent: str | None = None
    report_replies: int | Auto = "auto"
    runs: tuple[str, ...] = ()

    prefetch: bool = False
    checkpoint: int | None = limited(None, ge=1)
    hub: HubSettings = field(default_factory=HubSettings)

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
            raise UsageError(f"{setting} one reply a prompt. Leave it out, or n_samples={self.n_samples}.")

    @property
    def is_for_training(self) -> bool:
        return self.mode in ("train", "check", "export")

    @property
    def labelers(self) -> list[str]:
        """The names of the settings that choose one."""
        given = {
            "labeler.reward_model": self.labeler.reward_model,
            "labeler.function": self.labeler.function,
            "judge.model": self.judge.model,
        }
        return [name for name, value in given.items() if value]

    @property
    def measures_replies(self) -> bool:
        """Whether an evaluation generates replies, and takes figures from them."""
        return self.text_metrics or bool(self.labelers)

    @property
    def sampling_temperature(self) -> float:
        return (0.7 if self.mode == "sample" else 0.0) if self.temperature is None else self.temperature

    @property
    def split_seed(self) -> int:
        return self.seed if self.test_seed is None else self.test_seed

    @property
    def follows_evaluation(self) -> bool:
        """Whether held-out figures steer the training."""
        return self.schedule == "plateau" or self.early_stopping_patience is not None


def is_among(setting: str, names: Iterable[str]) -> bool:
    """Whether it is named, or is in a group that is."""
    return any(f"{setting}.".startswith(f"{name}.") for name in names)


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"model": {"batch_size": 32}} as {"model.batch_size": 32}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
