"""Truncates an example that is too long, removing the least important parts first."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from halotune.dataloaders.example import Example, Kind, Reply, is_scored
from halotune.dataloaders.tokens import Encoded, Tokens

Encode = Callable[[Example], Encoded]


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_prompt_length: int


@dataclass(slots=True)
class Truncated:
    encoded: Encoded
    prompt_was_cut: bool
    turns_cut: list[int]
    """For each reply, how many of its assistant turns were shortened or lost."""


def truncate(example: Example, encoded: Encoded, encode: Encode, limits: Limits) -> Truncated:
    if len(encoded) <= limits.max_length:
        return Truncated(encoded, False, [0] * len(example.replies))

    turns_lost = 0
    if example.kind is Kind.DEMONSTRATION:
        example, turns_lost = _without_last_turns(example, encode, limits.max_length)
        encoded = encode(example) if turns_lost else encoded

    room = max(limits.max_prompt_length, limits.max_length - encoded.longest_reply())
    prompt_was_cut = len(encoded.prompt) > room
    if prompt_was_cut:
        encoded = _without_oldest_turns(example, encoded, encode, room)
    prompt = encoded.prompt
    if len(prompt) > room:
        head = room // 2
        prompt = np.concatenate([prompt[:head], prompt[head - room :]])

    reply_room = limits.max_length - len(prompt)
    turns_cut = [turns_lost + any(len(branch) > reply_room for branch in reply) for reply in encoded.replies]
    replies = [[branch[:reply_room] for branch in reply] for reply in encoded.replies]
    return Truncated(Encoded(prompt, replies), prompt_was_cut, turns_cut)


def truncate_prompt(
    example: Example, encode: Callable[[Example], Tokens], limits: Limits, n_new: int
) -> tuple[Tokens, bool]:
    """Truncates a prompt as training would for a reply of `n_new` tokens. Also returns whether it was truncated."""

    def with_reply(shorter: Example) -> Encoded:
        return Encoded(encode(shorter), [[np.zeros(min(n_new, limits.max_length), np.int32)]])

    truncated = truncate(example, with_reply(example), with_reply, limits)
    return truncated.encoded.prompt, truncated.prompt_was_cut


def _without_last_turns(example: Example, encode: Encode, max_length: int) -> tuple[Example, int]:
    turns = example.replies[0].turns
    ends = [i + 1 for i, message in enumerate(turns) if is_scored(message)][::-1]

    def without(count: int) -> Example:
        return replace(example, replies=(Reply(turns[: ends[count]]),) if count else example.replies)

    lost = bisect_left(range(len(ends) - 1), True, key=lambda count: len(encode(without(count))) <= max_length)
    return without(lost), lost


def _without_oldest_turns(example: Example, encoded: Encoded, encode: Encode, room: int) -> Encoded:
    """Drops whole exchanges, so that what is left still starts with the system message and a question."""
    turns = example.prompt
    questions = [i for i, message in enumerate(turns) if message["role"] == "user"]

    def without(count: int) -> Encoded:
        system = tuple(message for message in turns[: questions[count]] if message["role"] == "system")
        return encode(replace(example, prompt=system + turns[questions[count] :]))

    if len(questions) < 2:
        return encoded
    return without(bisect_left(range(len(questions) - 1), True, lo=1, key=lambda n: len(without(n).prompt) <= room))
