"""The types that every data source is parsed into."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

# Far above what real data has. A row past one of these is refused before any time is spent on it.
MAX_ROW_BYTES = 4_000_000
MAX_TURNS = 1000
MAX_NESTING = 64

to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode

Record = Mapping[str, Any]
Records = Iterator[tuple[int, Record]]
"""A table's rows, each with its number."""

Message = dict[str, Any]
Turns = tuple[Message, ...]


class Kind(IntEnum):
    DEMONSTRATION = 0
    BINARY = 1
    PAIR = 2
    SCORED = 3
    PROMPT = 4
    """No reply yet. Only sampling takes these."""


@dataclass(frozen=True, slots=True)
class Reply:
    """What follows the prompt. It starts and ends with an assistant turn, and only such turns are scored."""

    turns: Turns
    desirable: bool = True
    score: float | None = None
    cut_off: bool = False
    """Generation hit its token limit, so the reply gets no end-of-turn token."""


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its replies. A pair holds its chosen reply, then its rejected one."""

    kind: Kind
    prompt: Turns
    replies: tuple[Reply, ...]
    tools: list[dict[str, Any]] | None = None
    group: str | None = None
    """Its value of `columns.group`."""


@dataclass(frozen=True, slots=True)
class Dropped:
    """A well-formed row that nothing can be learned from."""

    reason: str


class BadRow(Exception):
    """A mistake in one row. The caller adds the file name and row number with `at`."""

    def __init__(self, problem: str, column: str | None = None) -> None:
        super().__init__(problem)
        self.column = column

    def at(self, place: str) -> str:
        return f"{place}, column '{self.column}': {self}" if self.column else f"{place}: {self}"


def preview(value: Any) -> str:
    try:
        return f"{to_json(value):.80}"
    except RecursionError:
        return "a deeply nested value"


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def pair(prompt: Turns, chosen: Turns, rejected: Turns, tools: list[dict[str, Any]] | None = None) -> Example:
    return Example(Kind.PAIR, prompt, (Reply(chosen, True), Reply(rejected, False)), tools)


def without_replies(example: Example) -> Example:
    return Example(Kind.PROMPT, example.prompt, (), example.tools, example.group)


def canonical(value: object) -> bytes:
    """The bytes that are hashed to give a prompt's or a reply's key."""
    try:
        return to_json(value).encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a surrogate pair, such as a cut-off emoji. Remove it.") from None


def canonical_texts(example: Example) -> list[bytes]:
    """The canonical bytes of the prompt, then of each reply."""
    texts = [canonical([example.prompt, example.tools])]
    texts += [canonical(reply.turns) + b" cut off" * reply.cut_off for reply in example.replies]
    if (size := sum(map(len, texts))) > MAX_ROW_BYTES:
        raise BadRow(f"it holds {size:,} bytes of text, and the limit is {MAX_ROW_BYTES:,}.")
    return texts


def filtered(example: Example) -> Example | Dropped:
    """Drops an example that has an empty prompt, an empty reply or two equal replies."""
    if all(is_blank(message) for message in example.prompt if message["role"] != "system"):
        return Dropped("empty_prompt")
    for reply in example.replies:
        if not reply.turns or any(is_blank(message) for message in reply.turns if is_scored(message)):
            return Dropped("empty_reply")
    if example.kind is Kind.PAIR and example.replies[0].turns == example.replies[1].turns:
        return Dropped("tie")
    return example


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))
