"""What is needed to tokenize data for a model: its tokenizer, chat template and length limits."""

from dataclasses import dataclass, replace
from datetime import date

from halotune.core.errors import UsageError
from halotune.dataloaders.tokenization.encoding import Encoder
from halotune.dataloaders.tokenization.template import Template
from halotune.dataloaders.tokenization.truncation import Limits
from halotune.models.source import ModelSource, find_model
from halotune.settings import TemplateSettings


@dataclass(frozen=True)
class Preprocessor:
    source: ModelSource
    encoder: Encoder
    limits: Limits
    today: date

    @staticmethod
    def of(settings: TemplateSettings, today: date, source: ModelSource | None = None) -> "Preprocessor":
        """For `settings.model`, unless another source is given."""
        leads = settings.loss.leading_tokens()
        model = replace(settings.model, added_tokens=tuple(dict.fromkeys((*settings.model.added_tokens, *leads))))
        source = source or find_model(model, settings.loss.head)
        limits = _limits(settings, source)
        template = Template(source.tokenizer, settings.template, settings.template_args, today, leads)
        encoder = Encoder(source.tokenizer, template, source.settings.added_tokens, source.adapter_type == "loreft")
        return Preprocessor(source, encoder, limits, today)

    @property
    def name(self) -> str:
        return self.source.name


def _limits(settings: TemplateSettings, source: ModelSource) -> Limits:
    max_length = min(settings.model.max_length, source.max_positions or settings.model.max_length)
    max_prompt_length = settings.model.max_prompt_length or max_length // 2
    if max_prompt_length >= max_length:
        raise UsageError(
            f"model.max_prompt_length={max_prompt_length} leaves no room for a reply in {max_length} tokens, the lower "
            "of model.max_length and the model's own limit. Lower it, or leave it out for half of that."
        )
    return Limits(max_length, max_prompt_length)
