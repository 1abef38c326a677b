"""Replies from a model behind an OpenAI-compatible server, which applies the model's template itself."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from halotune.core.console import Progress, log, printable
from halotune.dataloaders.example import Message
from halotune.dataloaders.prompts import Prompt
from halotune.inference.local import Slot, id_of, reply_entry
from halotune.inference.server import Answer, Server
from halotune.settings import SamplingSettings
from halotune.storage.journal import Entry


def remote_replies(
    settings: SamplingSettings, prompts: Sequence[Prompt], done: Collection[str], should_stop: Callable[[], bool]
) -> Iterator[Entry]:
    def request(slot: Slot) -> dict[str, Any]:
        prompt = prompts[slot[0]]
        return {
            "messages": list(map(_as_the_api_takes_it, prompt.example.prompt)),
            "tools": prompt.example.tools,
            "tool_choice": prompt.example.tools and "none",  # A call then stays in the reply's text.
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.sampling_temperature,
            "top_p": settings.top_p,
            "seed": int(np.random.default_rng((settings.seed, prompt.key, slot[1])).integers(2**31)),
            "chat_template_kwargs": settings.template_args or None,
        }

    untouched = (
        name for name in ("temperature", "top_p") if getattr(settings, name) == getattr(SamplingSettings, name)
    )
    server = Server(settings.server, optional=list(untouched))
    slots = (slot for slot in product(range(len(prompts)), range(settings.n_samples)) if id_of(slot) not in done)
    with Progress("Generating", len(prompts) * settings.n_samples, "replies", len(done)) as progress:
        for slot, answer in server.answers(((slot, request(slot)) for slot in slots), should_stop):
            entry = reply_entry(prompts, slot, _as_written(answer), answer.cut_off)
            if answer.refusal:
                log(printable(f"{prompts[slot[0]].place}: the server gives no reply ({answer.refusal})."))
            yield entry | {"refusal": answer.refusal} if answer.refusal else entry
            progress.advance()


def _as_written(answer: Answer) -> str:
    """Puts back the reasoning that the server took out. Trained on without it, a model would learn to skip it."""
    if not answer.reasoning.strip():
        return answer.text
    ending = f"\n</think>\n\n{answer.text.lstrip()}" if answer.text else ""
    return f"<think>\n{answer.reasoning.strip()}{ending}"


def _as_the_api_takes_it(message: Message) -> Message:
    """It wants a call's arguments as JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
