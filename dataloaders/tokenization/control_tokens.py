"""Tokenizes special tokens in the data as ordinary text: a reply that contains `<|im_end|>` must not end the turn."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from halotune.dataloaders.example import BadRow, Example

# These belong to a reply's content, even where a tokenizer marks them as special.
CONTENT_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# Unicode reserves these two for a program's internal use, so that text has no reason to hold them.
_HIDDEN, _ALIAS = "\ufdd0", "\ufdd1"


class ControlTokens:
    """Hides the data's control tokens while the template renders, so that only the template's own become special.

    Those are then renamed to aliases. A second tokenizer knows the aliases, and reads the real names as ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, exempt: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._special = {id_: token for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: id_ for id_, token in self._special.items()}
        self._any = _alternatives(self._ids)
        control = self._ids.keys() - {*CONTENT_MARKUP, *exempt}
        self._control, self.ids = _alternatives(control), {self._ids[token] for token in control}

    def hide(self, example: Example) -> Example | None:
        """The example with its control tokens hidden, or None if it contains none."""
        content = (example.prompt, [reply.turns for reply in example.replies], example.tools)
        text = "\0".join(_strings(content))
        if not self._control.search(text):
            return None
        if _HIDDEN in text or _ALIAS in text:
            raise BadRow("the text holds U+FDD0 or U+FDD1, which are not characters. Remove them.")
        prompt, replies, tools = self._hidden(content)
        kept = tuple(replace(old, turns=turns) for turns, old in zip(replies, example.replies, strict=True))
        return Example(example.kind, prompt, kept, tools)

    def reveal(self, rendered: str) -> str:
        aliased = self._any.sub(lambda match: _alias(self._ids[match[0]]), rendered)
        return re.sub(f"{_HIDDEN}(\\d+){_HIDDEN}", lambda match: self._special[int(match[1])].content, aliased)

    def encode(self, revealed: str) -> tuple[Any, list[int]]:
        """The encoding, for its offsets, and the real token ids."""
        tokenizer, real_ids = self._aliasing_tokenizer
        encoding = tokenizer.encode(revealed, add_special_tokens=False)
        return encoding, [real_ids.get(id_, id_) for id_ in encoding.ids]

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: f"{_HIDDEN}{self._ids[match[0]]}{_HIDDEN}", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return type(value)(map(self._hidden, value)) if isinstance(value, list | tuple) else value

    @cached_property
    def _aliasing_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        aliases = []
        for id_, token in self._special.items():
            aliases.append(AddedToken(_alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False))
        tokenizer.add_tokens(aliases)
        return tokenizer, {tokenizer.token_to_id(_alias(id_)) or id_: id_ for id_ in self._special}


def _alias(token_id: int) -> str:
    return f"{_ALIAS}{token_id}{_ALIAS}"


def _alternatives(words: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _strings(value: Any) -> list[str]:
    found, pending = [], [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return found
