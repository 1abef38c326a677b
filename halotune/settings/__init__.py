"""The settings, in small groups. docs/settings.md says what each one means."""

# ruff: noqa: F401
from halotune.settings.common import CommonSettings, HubSettings, OutputSettings, WandbSettings
from halotune.settings.data import DataSettings, LabelSettings, SourceSettings, TemplateSettings
from halotune.settings.fields import Auto, Checked, Identity, Precision, dotted, is_among, limited, setting
from halotune.settings.inference import (
    LABELERS,
    JudgeSettings,
    LabelerSettings,
    LabelingSettings,
    ReplyEvaluationSettings,
    SamplingSettings,
    ServerSettings,
)
from halotune.settings.loss import Feedback, Head
from halotune.settings.model import ModelSettings, PeftSettings, PolicySettings
from halotune.settings.training import (
    BackendSettings,
    CheckpointSettings,
    EvaluationSettings,
    HumanlineSettings,
    LoopSettings,
    OptimizerSettings,
    ScheduleSettings,
)
