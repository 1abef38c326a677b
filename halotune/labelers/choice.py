"""Builds the labeler that the settings name."""

import torch

from halotune.labelers.function import FunctionLabeler
from halotune.labelers.judge import Judge
from halotune.labelers.labeler import Labeler
from halotune.labelers.reward_model import RewardModel
from halotune.settings import LabelingSettings


def choose_labeler(settings: LabelingSettings, device: torch.device) -> Labeler | None:
    if settings.labeler.reward_model:
        return RewardModel(settings, device)
    if settings.labeler.function:
        return FunctionLabeler(settings.labeler.function)
    return Judge(settings.judge) if settings.judge.model else None
