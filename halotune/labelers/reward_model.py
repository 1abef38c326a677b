"""Scores replies with a reward model, or any other sequence classifier that transformers loads."""

import math
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from halotune.core.console import log
from halotune.core.errors import UsageError
from halotune.dataloaders.example import BadRow, Example, Kind, Reply, turn
from halotune.dataloaders.tokenization.encoding import Encoder
from halotune.dataloaders.tokenization.template import Template
from halotune.dataloaders.tokens import ids_of
from halotune.labelers.labeler import Labeler, Sample, ShouldStop, Verdicts
from halotune.models.restore import restore
from halotune.models.source import (
    adapter_config,
    commit_of,
    fingerprint_of,
    loading,
    resolve_location,
    resolve_run_folder,
    safe_loading,
)
from halotune.runtime.devices import DTYPES, fastest_precision
from halotune.settings import LabelingSettings

TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32768}
SORT_WINDOW = 4096  # This many samples at a time are tokenized and sorted by length.
_GOOD_CLASSES = ("positive", "pos", "good", "desirable", "helpful", "safe", "chosen")

Inputs = dict[str, list[int]]


class RewardModel(Labeler):
    def __init__(self, settings: LabelingSettings, device: torch.device) -> None:
        """Loads the config and tokenizer but not the weights, so that a wrong setting is found at once."""
        self.settings, self.device = settings, device
        self.location = resolve_location(resolve_run_folder(str(settings.labeler.reward_model)))
        self.is_adapter = bool(adapter_config(Path(self.location)))
        base = adapter_config(Path(self.location)).get("base_model_name_or_path", self.location)
        trust = {"trust_remote_code": settings.model.trust_remote_code}
        with loading(self.location, "labeler.reward_model"):
            config = AutoConfig.from_pretrained(base, **trust)
            self.tokenizer = AutoTokenizer.from_pretrained(self.location, truncation_side="left", **trust)
        if any(name.endswith(("LM", "LMHeadModel")) for name in config.architectures or ()) and not self.is_adapter:
            raise self._not_a_classifier()
        self.good_class = None if self.is_adapter else _good_class(config, settings.labeler.good_class)
        self.default_threshold = None if self.good_class is None else 0.5
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        self.max_length = min(settings.model.max_length, positions, self.tokenizer.model_max_length)

    def identity(self) -> Any:
        folder = Path(self.location)
        weights = fingerprint_of(folder) if folder.is_dir() else f"{self.location}@{commit_of(self.location, None)}"
        return weights, self.good_class, self.settings.labeler.reads, self.max_length, self.settings.precision

    def verdicts(self, samples: Mapping[str, Sample], should_stop: ShouldStop) -> Verdicts:
        model, n_truncated = self._load(), 0
        for keys in batched(samples, SORT_WINDOW):
            inputs = {key: self._tokenize(samples[key]) for key in keys}
            n_truncated += sum(len(row["input_ids"]) == self.max_length for row in inputs.values())
            for batch in self._batches(inputs):
                if should_stop():
                    return
                for key, score in zip(batch, self._scores(model, [inputs[key] for key in batch]), strict=True):
                    yield {"id": key, "score": score if math.isfinite(score) else None}
        if n_truncated:
            log(f"{n_truncated:,} samples were left-truncated to the reward model's {self.max_length:,} tokens.")

    def _load(self) -> Any:
        """The model is not kept between calls, so that training gets the memory back."""
        precision = fastest_precision(self.device) if self.settings.precision == "auto" else self.settings.precision
        if self.is_adapter:
            model = restore(self.location, self.settings.model.trust_remote_code)
            missing = model.can_generate()
        else:
            with loading(self.location, "labeler.reward_model"):
                model, report = AutoModelForSequenceClassification.from_pretrained(
                    self.location, output_loading_info=True, **safe_loading(self.settings.model)
                )
            missing = report["missing_keys"]
        if missing:
            raise self._not_a_classifier()
        model.config.use_cache = False
        return model.to(self.device, DTYPES[precision]).eval()

    def _not_a_classifier(self) -> UsageError:
        return UsageError(
            f"labeler.reward_model={self.settings.labeler.reward_model} has no trained head for scoring. Name a "
            "sequence classifier, or train one with loss=bradley-terry. To use a chat model as a judge, set judge.url."
        )

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, Template(self.tokenizer, "chat", {}, date.today()))

    def _tokenize(self, sample: Sample) -> Inputs:
        prompt, with_prompt = sample.prompt, self.settings.labeler.reads == "conversation"
        if with_prompt and self.tokenizer.chat_template:
            reply = Reply((turn("assistant", sample.text),))
            example = Example(Kind.BINARY, prompt.example.prompt, (reply,), prompt.example.tools)
            try:
                encoded = self._encoder.encode(example)
            except BadRow as problem:
                raise UsageError(problem.at(f"{prompt.place}, for the reward model")) from None
            tokens = ids_of(np.concatenate([encoded.prompt, encoded.replies[0][-1]]))
            return {"input_ids": tokens[-self.max_length :].tolist()}
        texts = (prompt.text, sample.text) if with_prompt else (sample.text or " ",)
        options = {"max_length": self.max_length, "split_special_tokens": True, "return_attention_mask": False}
        return dict(self.tokenizer(*texts, truncation=True, **options))

    def _batches(self, inputs: dict[str, Inputs]) -> Iterator[list[str]]:
        budget = self.settings.model.tokens_per_microbatch
        budget = TOKENS_PER_BATCH[self.device.type] if budget == "auto" else budget
        keys = sorted(inputs, key=lambda key: -len(inputs[key]["input_ids"]))
        while keys:
            size = max(1, budget // len(inputs[keys[0]]["input_ids"]))
            yield keys[:size]
            keys = keys[size:]

    @torch.no_grad()
    def _scores(self, model: Any, rows: list[Inputs]) -> list[float]:
        config = model.config.get_text_config()
        original_pad = config.pad_token_id
        if original_pad is None:  # A causal model pools its last non-pad token, so pick an id that ends no row.
            config.pad_token_id = min(set(range(len(rows) + 1)) - {row["input_ids"][-1] for row in rows})
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        inputs = {}
        for name in rows[0]:
            column, pad = [torch.tensor(row[name]) for row in rows], config.pad_token_id if name == "input_ids" else 0
            inputs[name] = pad_sequence(column, batch_first=True, padding_value=pad).to(self.device)
        logits = model(**inputs).logits.float()
        config.pad_token_id = original_pad
        if self.good_class is None:
            return logits[:, 0].tolist()
        is_multi_label = model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multi_label else logits.softmax(dim=1))[:, self.good_class].tolist()


def _good_class(config: Any, wanted: str | None) -> int | None:
    """The index of the class whose probability is the score, or None for a model with a single output."""
    if config.num_labels == 1 and not wanted:
        return None
    classes = {name.lower(): number for number, name in config.id2label.items()} if config.num_labels > 1 else {}
    found = [classes[name] for name in ([wanted.lower()] if wanted else _GOOD_CLASSES) if name in classes]
    if len(found) != 1:
        choices = ", ".join(config.id2label.values()) if classes else "none, so leave it out"
        raise UsageError(f"labeler.good_class must name the class that is good. The model's classes: {choices}.")
    return found[0]
