"""Anthropic's HH-RLHF (Bai et al. 2022): two whole transcripts a row."""

import re

from halotune.dataloaders.example import Dropped, Example, pair, turn

_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}
_REPLY_MARK = "\n\nAssistant:"


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and _REPLY_MARK in text


def read_hh(chosen: str, rejected: str) -> Example | Dropped:
    shared, _, chosen = chosen.rpartition(_REPLY_MARK)
    other, _, rejected = rejected.rpartition(_REPLY_MARK)
    if shared != other:
        return Dropped("prompts_differ")
    parts = _SPEAKER.split("\n\n" + shared.lstrip())
    prompt = tuple(turn(_ROLES[speaker], text.strip()) for speaker, text in zip(parts[1::2], parts[2::2], strict=True))
    return pair(prompt, (turn("assistant", chosen.strip()),), (turn("assistant", rejected.strip()),))
