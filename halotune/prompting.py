"""A model as far as it is known without its weights: its tokenizer, its template and its limits."""

from dataclasses import dataclass, replace
from datetime import date

import torch

from halotune.dataloaders.encoding import Encoder
from halotune.dataloaders.template import Template
from halotune.dataloaders.truncation import Limits
from halotune.errors import UsageError
from halotune.models.devices import fastest_precision
from halotune.models.source import ModelSource, find_model
from halotune.paths import with_absolute_paths
from halotune.run_folder import RunFolder
from halotune.settings import Settings


@dataclass(frozen=True)
class Prompting:
    source: ModelSource
    encoder: Encoder
    limits: Limits
    today: date

    @staticmethod
    def of(settings: Settings, today: date, source: ModelSource | None = None) -> "Prompting":
        """For `settings.model`, unless another source is given."""
        leads = settings.loss.leading_tokens()
        model = replace(settings.model, added_tokens=tuple(dict.fromkeys((*settings.model.added_tokens, *leads))))
        source = source or find_model(model, settings.loss.head)
        limits = _limits(settings, source)
        template = Template(source.tokenizer, settings.template, settings.template_args, today, leads)
        encoder = Encoder(source.tokenizer, template, source.settings.added_tokens, source.adapter_type == "loreft")
        return Prompting(source, encoder, limits, today)

    @property
    def name(self) -> str:
        return self.source.name

    def resolved(self, settings: Settings, device: torch.device) -> Settings:
        model = replace(
            self.source.settings, max_length=self.limits.max_length, max_prompt_length=self.limits.max_prompt_length
        )
        precision = fastest_precision(device) if settings.precision == "auto" else settings.precision
        return with_absolute_paths(replace(settings, model=model, precision=precision))

    def other_first_day(self, folder: RunFolder, settings: Settings) -> date | None:
        """The day that the run started, if the template prints the date and that was not today."""
        started = date.fromisoformat(folder.record().get("started", self.today.isoformat()))
        is_dated = "strftime_now" in self.encoder.template.source
        return started if is_dated and started != self.today and not settings.overwrite else None


def _limits(settings: Settings, source: ModelSource) -> Limits:
    max_length = min(settings.model.max_length, source.max_positions or settings.model.max_length)
    max_prompt_length = settings.model.max_prompt_length or max_length // 2
    if max_prompt_length >= max_length:
        raise UsageError(
            f"model.max_prompt_length={max_prompt_length} leaves no room for a reply in {max_length} tokens, the lower "
            "of model.max_length and the model's own limit. Lower it, or leave it out for half of that."
        )
    return Limits(max_length, max_prompt_length)
