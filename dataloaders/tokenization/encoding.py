"""Tokenizes examples. The result always equals the tokenization of the whole rendered conversation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from halotune.core.errors import UsageError
from halotune.dataloaders.example import Example
from halotune.dataloaders.tokenization.control_tokens import CONTENT_MARKUP, ControlTokens
from halotune.dataloaders.tokenization.template import Rendered, Template
from halotune.dataloaders.tokens import Encoded, Tokens, common_prefix, ids_of


@dataclass(slots=True)
class RenderedExample:
    replies: list[list[Rendered]]
    has_control_tokens: bool
    prefix: str = ""
    """The text that all sequences start with, up to a safe point to split tokenization. `replies` hold the rest."""


class Encoder:
    def __init__(
        self, tokenizer: Any, template: Template, added_tokens: Collection[str] = (), separate_turns: bool = False
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(
                f"{type(tokenizer).__name__} gives no character offsets, which are needed to find each reply. "
                "Set model.tokenizer_name_or_path to a copy that has a tokenizer.json."
            )
        self.template = template
        self.added_tokens, self.separate_turns = added_tokens, separate_turns
        self.tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.post_processor = None  # It would trim spaces from the offsets.
        self._added_ids = set(self.tokenizer.get_added_tokens_decoder())
        self._control = ControlTokens(self.tokenizer, exempt=added_tokens)

    def render(self, example: Example) -> RenderedExample:
        hidden = None if self.template.is_plain else self._control.hide(example)
        replies = self.template.render(hidden or example, self.separate_turns)
        if hidden or not self._split_token:
            return RenderedExample(replies, hidden is not None)
        first = replies[0][0]
        prefix = first.text[: max(0, first.text.rfind(self._split_token, 0, first.spans[0][0]))]
        if not all(one.text.startswith(prefix + self._split_token) for reply in replies for one in reply):
            return RenderedExample(replies, False)
        rests = [[one.without_first(len(prefix)) for one in reply] for reply in replies]
        return RenderedExample(rests, False, prefix)

    def run_tokenizer(self, batch: Sequence[RenderedExample]) -> tuple[list[Any], list[Any]]:
        """A prefix is tokenized once for all of its replies, and without offsets, which is faster."""
        replies = (reply for item in batch if not item.has_control_tokens for reply in item.replies)
        texts = [one.text for reply in replies for one in reply]
        prefixes = self.tokenizer.encode_batch_fast([item.prefix for item in batch], add_special_tokens=False)
        return prefixes, self.tokenizer.encode_batch(texts, add_special_tokens=False)

    def apply_masks(self, batch: Sequence[RenderedExample], encodings: tuple[list[Any], list[Any]]) -> list[Encoded]:
        """Turns the output of `run_tokenizer` into token arrays whose sign is the loss mask."""
        prefixes, remaining = encodings[0], iter(encodings[1])

        def tokens(item: RenderedExample, sequence: Rendered) -> Tokens:
            if item.has_control_tokens:
                return self._tokenize_as_text(sequence)
            encoding = next(remaining)
            return self._masked(encoding, encoding.ids, sequence)

        def encoded(item: RenderedExample, prefix: Any) -> Encoded:
            replies = [[tokens(item, one) for one in reply] for reply in item.replies]
            return _split_off_prompt(~np.array(prefix.ids, np.int32), replies, any(self.template.leads))

        return [encoded(*both) for both in zip(batch, prefixes, strict=True)]

    def encode(self, example: Example) -> Encoded:
        batch = [self.render(example)]
        return self.apply_masks(batch, self.run_tokenizer(batch))[0]

    def encode_prompt(self, example: Example) -> Tokens:
        """The ids that a reply is generated from."""
        hidden = None if self.template.is_plain else self._control.hide(example)
        text = self.template.generation_prompt(hidden or example)
        if hidden:
            return np.array(self._control.encode(self._control.reveal(text))[1], np.int32)
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def decode_reply(self, prompt: Tokens, reply: list[int]) -> str:
        """Without the template's tokens. Some tokenizers drop a text's first space, which a plain reply needs."""
        before = [id_ for id_ in prompt[-8:].tolist() if id_ not in self._control.ids] if self.template.is_plain else []
        whole, start = (
            self.tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (before + [id_ for id_ in reply if id_ not in self._control.ids], before)
        )
        return whole[len(start) :]

    def looks_templated(self, example: Example) -> bool:
        return any(marker in message["content"] for message in example.prompt for marker in self._markers)

    def fingerprint(self) -> str:
        added = sorted(self.added_tokens)
        return repr((self.tokenizer.to_str(), self.template.fingerprint, added, self.separate_turns))

    @cached_property
    def _split_token(self) -> str:
        """The template's last token before a reply, if the tokenizer always splits the text there."""
        added = self.tokenizer.get_added_tokens_decoder()
        before = [added[id_] for id_ in self._added_tokens_in(self.template.text_around_reply()[0])]
        tokens = [one for one in before if one.special and not (one.lstrip or one.normalized or one.single_word)]
        is_inside_another = tokens and sum(tokens[-1].content in token.content for token in added.values()) > 1
        return tokens[-1].content if tokens and not is_inside_another else ""

    @cached_property
    def _markers(self) -> set[str]:
        if self.template.is_plain:
            return set()
        tokens = {str(self.tokenizer.id_to_token(id_)) for id_ in self.template_tokens()}
        tokens -= {*CONTENT_MARKUP, *self.added_tokens}
        return {*filter(str.strip, tokens), *self.template.markers()}

    def end_of_turn_id(self) -> int | None:
        """The token at which generation should stop, if the template ends replies with one."""
        return next(iter(self._added_tokens_in(self.template.text_around_reply()[1])), None)

    def template_tokens(self) -> list[int]:
        return self._added_tokens_in("".join(self.template.text_around_reply()))

    def _added_tokens_in(self, text: str) -> list[int]:
        return [id_ for id_ in self.tokenizer.encode(text, add_special_tokens=False).ids if id_ in self._added_ids]

    def _tokenize_as_text(self, sequence: Rendered) -> Tokens:
        def moved(position: int) -> int:
            return len(self._control.reveal(sequence.text[:position]))

        revealed = Rendered(self._control.reveal(sequence.text), [(moved(a), moved(b)) for a, b in sequence.spans])
        return self._masked(*self._control.encode(revealed.text), revealed)

    def _masked(self, encoding: Any, ids: list[int], sequence: Rendered) -> Tokens:
        def token_from(position: int) -> int:
            """The first token that holds text from here on. One that straddles the boundary goes to the reply."""
            for character in range(position, len(sequence.text)):
                index = encoding.char_to_token(character)
                if index is not None:
                    # An added token may swallow the spaces after it, and is still the prompt's.
                    return index + (ids[index] in self._added_ids and encoding.token_to_chars(index)[0] < position)
            return len(ids)

        tokens = ~np.array(ids, dtype=np.int32)
        for start, end in sequence.spans:
            scored = slice(max(1, token_from(start)), token_from(end))  # Nothing predicts the first token.
            tokens[scored] = ~tokens[scored]
        return tokens


def _split_off_prompt(prefix: Tokens, replies: list[list[Tokens]], has_leads: bool) -> Encoded:
    first, *others = (sequence for reply in replies for sequence in reply)
    length = int((first >= 0).argmax())
    for sequence in others:
        length = common_prefix(first[:length], sequence)
    branches = [[sequence[length:] for sequence in reply] for reply in replies]
    if len(replies) > 1 and not has_leads:
        # A token that straddles the boundary in one reply moves it for both, or they would be scored on different text.
        for reply in branches:
            if len(reply[0]) and reply[0][0] < 0:
                start = int(np.argmax(reply[0] >= 0))
                reply[0][:start] = ids_of(reply[0][:start])
    return Encoded(np.concatenate([prefix, first[:length]]), branches)
