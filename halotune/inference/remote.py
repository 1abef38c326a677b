"""Generates replies through an OpenAI-compatible server, which applies the model's chat template itself."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from halotune.core.console import Progress, log, printable
from halotune.dataloaders.example import Message
from halotune.dataloaders.prompts import Prompt
from halotune.inference.local import ReplyIndex, reply_entry, reply_id
from halotune.inference.server import Completion, Server
from halotune.runtime.signals import Stopped
from halotune.settings import SamplingSettings
from halotune.storage.journal import Entry, Journal


def generate_on_server(
    settings: SamplingSettings, prompts: Sequence[Prompt], path: Path, should_stop: Callable[[], bool]
) -> Journal:
    """Adds the missing replies to `path`."""

    def request(index: ReplyIndex) -> dict[str, Any]:
        prompt = prompts[index[0]]
        return {
            "messages": list(map(_with_json_arguments, prompt.example.prompt)),
            "tools": prompt.example.tools,
            "tool_choice": prompt.example.tools and "none",  # A tool call then stays in the reply's text.
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.sampling_temperature,
            "top_p": settings.top_p,
            "seed": int(np.random.default_rng((settings.seed, prompt.key, index[1])).integers(2**31)),
            "chat_template_kwargs": settings.template_args or None,
        }

    def entries() -> Iterator[Entry]:
        missing = (i for i in product(range(len(prompts)), range(settings.n_samples)) if reply_id(i) not in journal)
        for index, answer in server.complete(((index, request(index)) for index in missing), should_stop):
            entry = reply_entry(prompts, index, _with_reasoning(answer), answer.cut_off)
            if answer.refusal:
                log(printable(f"{prompts[index[0]].place}: the server gave no reply ({answer.refusal})."))
            yield entry | {"refusal": answer.refusal} if answer.refusal else entry

    defaults = [name for name in ("temperature", "top_p") if getattr(settings, name) == getattr(SamplingSettings, name)]
    journal, server, total = Journal(path), Server(settings.server, defaults), len(prompts) * settings.n_samples
    with Progress("Generating", total, "replies", len(journal)) as progress:
        journal.add(progress.over(entries()))
    if len(journal) < total:
        raise Stopped(f"Stopped. The replies so far are in {path}, and the same command resumes.")
    return journal


def _with_reasoning(answer: Completion) -> str:
    """Restores the reasoning that the server split off. A model trained on the rest alone would learn to skip it."""
    if not answer.reasoning.strip():
        return answer.text
    ending = f"\n</think>\n\n{answer.text.lstrip()}" if answer.text else ""
    return f"<think>\n{answer.reasoning.strip()}{ending}"


def _with_json_arguments(message: Message) -> Message:
    """The API takes a tool call's arguments as a JSON string."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
