"""Chooses the held-out prompts to generate for, and checks the settings, before any weights load."""

from dataclasses import replace
from datetime import date

import torch

from halotune.core.errors import UsageError
from halotune.dataloaders.dataset import Dataset
from halotune.dataloaders.prompts import Prompt, prompts_with_keys
from halotune.dataloaders.sources import Split
from halotune.evaluation.held_out import HeldOutReplies
from halotune.evaluation.text_metrics import TextMetrics
from halotune.inference.local import LocalSampler
from halotune.labelers.choice import choose_labeler
from halotune.models.preprocessor import Preprocessor
from halotune.models.source import find_saved
from halotune.runs.identity import sampling_identity
from halotune.runs.settings import Settings
from halotune.settings import ReplyEvaluationSettings
from halotune.trainers.loss import Unnamed

REPLIES_SHOWN, TOKENS_SHOWN = 4, 64  # With report_replies=auto.


def n_shown(settings: ReplyEvaluationSettings) -> int:
    return REPLIES_SHOWN if settings.report_replies == "auto" else settings.report_replies


def evaluated_prompts(settings: ReplyEvaluationSettings, splits: list[Split], data: Dataset) -> list[Prompt]:
    keys = list(dict.fromkeys(data.corpus.rows["prompt_key"][data.evaluation.rows].tolist())) if data.evaluation else []
    if settings.measures_replies:
        return prompts_with_keys(splits, keys, needs_references=True)
    return prompts_with_keys(splits, keys[: n_shown(settings)], needs_references=False) if keys else []


def plan_replies(
    settings: Settings, preprocessor: Preprocessor, prompts: list[Prompt], device: torch.device
) -> HeldOutReplies | None:
    is_requested = settings.measures_replies or settings.report_replies not in ("auto", 0)
    if is_requested and not prompts:
        raise UsageError(
            "Replies are generated for held-out prompts, but nothing is evaluated. Raise test_fraction or "
            "n_eval_examples, set test_datasets, or leave out text_metrics, the labeler and report_replies."
        )
    if not is_requested and (not prompts or preprocessor.source.head == "reward"):
        return None
    max_new_tokens = settings.max_new_tokens if is_requested else min(settings.max_new_tokens, TOKENS_SHOWN)
    settings = replace(settings, n_samples=1, max_new_tokens=max_new_tokens)
    return HeldOutReplies(
        settings=settings,
        backend_settings=settings,
        required_metric=settings.eval_metric if settings.follows_evaluation else None,
        sampling_identity=sampling_identity(settings, prompts),
        sampler=LocalSampler(settings, preprocessor, prompts),
        labeler=choose_labeler(settings, device),
        text_metrics=TextMetrics() if settings.text_metrics else None,
        opponent=None if settings.opponent in (None, "data") else _opponent(settings, preprocessor.today, prompts),
    )


def _opponent(ours: ReplyEvaluationSettings, today: date, prompts: list[Prompt]) -> LocalSampler:
    """The opponent uses its own tokenizer and template."""
    source = find_saved(str(ours.opponent), like=ours.model)
    template = "plain" if ours.template == "plain" else "auto"
    settings = replace(ours, loss=Unnamed(), template=template, model=replace(ours.model, max_prompt_length=None))
    return LocalSampler(settings, Preprocessor.of(settings, today, source), prompts)
