"""Chat templates: which text the model sees, and which parts of it are replies."""

import json
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from halotune.core import compat
from halotune.core.errors import UsageError, first_line
from halotune.dataloaders.example import BadRow, Example, Turns, is_scored, turn
from halotune.dataloaders.tokenization.fallbacks import Fallbacks, is_plain_chat

_BOS = "{% if not messages[0]['content'].startswith(bos_token) %}{{ bos_token }}{% endif %}"
_HALOS = (
    "{% for message in messages %}"
    "{{ '\\n<|' + message['role'] + '|>\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n<|assistant|>\\n' }}{% endif %}"
)
_PLAIN = (
    "{% for message in messages %}"
    "{{ message['content'] }}"
    "{% if message['role'] == 'assistant' and not message['content'].rstrip().endswith(eos_token) %}"
    "{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
_LEAD_START, _LEAD_END = "{# control token #}{% if add_generation_prompt %}{{ ", " }}{% endif %}"


@dataclass(slots=True)
class Rendered:
    """One sequence's text, and the character ranges that are scored, in order."""

    text: str
    spans: list[tuple[int, int]]

    def without_first(self, count: int) -> "Rendered":
        return Rendered(self.text[count:], [(start - count, end - count) for start, end in self.spans])


class Template:
    def __init__(
        self, tokenizer: Any, choice: str, arguments: dict[str, Any], today: date, leads: tuple[str, ...] = ()
    ) -> None:
        """`leads` are the control tokens put before an undesirable and a desirable reply, as in conditional SFT."""
        self.is_plain = choice == "plain"
        self._body, _, saved_lead = _choose_source(tokenizer, choice).partition(_LEAD_START)
        self.leads = leads or (json.loads(saved_lead.removesuffix(_LEAD_END) or '""'),) * 2
        self.source = self._body
        if self.leads[True]:  # Jinja drops a template's last newline, so it must not come before this.
            lead = json.dumps(self.leads[True], ensure_ascii=False)
            self.source = self._body.removesuffix("\n") + _LEAD_START + lead + _LEAD_END
        try:
            self._compiled = compat.compile_chat_template(self._body)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"template={choice}, line {error.lineno}: {error.message}") from None
        # Some templates print the date. A run keeps its start date, so that a resume sees the same tokens.
        special = tokenizer.special_tokens_map
        self._variables = {**self._compiled.globals, **special, "strftime_now": today.strftime, **arguments}
        printed_date = "strftime_now" in self.source and today
        self.fingerprint = repr((self.is_plain, self.source, self.leads, special, arguments, printed_date))

    def render(self, example: Example, separate_turns: bool = False) -> list[list[Rendered]]:
        """For each reply, the sequences that score its assistant turns.

        One sequence serves all of a reply's turns, unless the template rewrites earlier turns as later ones arrive.
        """
        example, first_prompt = self._with_prompt(example)
        replies = []
        for reply in example.replies:
            sequences: list[Rendered] = []
            for i in reversed(range(len(reply.turns))):
                if not is_scored(reply.turns[i]):
                    continue
                history = example.prompt + reply.turns[:i]
                prompt = self._text(history, example.tools, True) if i else first_prompt
                text = self._continued(prompt, (*history, reply.turns[i]), example.tools)
                if reply.cut_off and i == len(reply.turns) - 1:
                    text = prompt + text[len(prompt) :].removesuffix(self._end_of_turn)
                if lead := self.leads[reply.desirable]:
                    prompt, text = prompt + lead, prompt + lead + text[len(prompt) :]
                if separate_turns or not sequences or not sequences[0].text.startswith(text):
                    sequences.insert(0, Rendered(text, []))
                sequences[0].spans.insert(0, (len(prompt), len(text)))
            replies.append(sequences)
        return replies

    def generation_prompt(self, example: Example) -> str:
        return self._with_prompt(example)[1] + self.leads[True]

    def text_around_reply(self) -> tuple[str, str]:
        """What the template writes before and after the reply's own text, in a conversation of one exchange."""
        sentinel = "a-reply-of-no-meaning"
        try:
            text = self._text((turn("user", "Hello"), turn("assistant", sentinel)), None, False)
        except BadRow as problem:
            raise UsageError(problem.at("Testing the template on one question and its reply")) from None
        before, _, after = text.rpartition(sentinel)
        return before, after

    def markers(self) -> list[str]:
        """Strings that reveal a prompt already rendered with HALOs' template, which has no special tokens."""
        return ["<|user|>", "<|assistant|>"] if self._body.endswith(_HALOS) else []

    def _with_prompt(self, example: Example) -> tuple[Example, str]:
        example = example if is_plain_chat(example) else self._fallbacks.apply(example)
        prompt = self._text(example.prompt, example.tools, True)
        self._check_system_is_shown(example, prompt)
        return example, prompt

    @cached_property
    def _end_of_turn(self) -> str:
        return self.text_around_reply()[1]

    @cached_property
    def _fallbacks(self) -> Fallbacks:
        return Fallbacks.of(lambda turns, tools: self._text(turns, tools, False))

    def _continued(self, prompt: str, turns: Turns, tools: Any) -> str:
        """The prompt that generation would give, followed by what the template writes for the last turn."""
        whole = self._text(turns, tools, False)
        if whole.startswith(prompt) and len(whole) > len(prompt):
            return whole
        # Mistral's templates print the system message only while the question is the last turn.
        bare = tuple(message for message in turns if message["role"] != "system")
        if 1 < len(bare) < len(turns):
            bare_prompt = self._text(bare[:-1], tools, True)
            return prompt + self._continued(bare_prompt, bare, tools)[len(bare_prompt) :]
        raise BadRow(
            f"the template's generation prompt, which ends {prompt[-40:]!r}, does not lead into the reply as the "
            "template writes it, so training would not match generation. For a reasoning model, give each reply its "
            "reasoning_content, or set template_args.enable_thinking to what the data has. Or use template=FILE.jinja."
        )

    def _check_system_is_shown(self, example: Example, prompt: str) -> None:
        system, *rest = example.prompt
        if system["role"] != "system" or not rest or system["content"].strip() in prompt:
            return
        if prompt == self._text(tuple(rest), example.tools, True):
            raise BadRow(
                "the template leaves the system message out. Move it into the first user turn, "
                "or use another template: template=FILE.jinja."
            )

    def _text(self, turns: Turns, tools: Any, add_generation_prompt: bool) -> str:
        try:
            # `render` would merge Jinja's globals in again on each call, which takes a third of its time.
            given = {"messages": list(turns), "tools": tools, "add_generation_prompt": add_generation_prompt}
            context = self._compiled.new_context(self._variables | given, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except (jinja2.TemplateError, TypeError) as error:
            joined = _merge_same_role(turns[:-1]) + turns[-1:] if not add_generation_prompt else None
            joined = joined or _merge_same_role(turns)
            if len(joined) < len(turns):  # Some templates require roles to alternate.
                return self._text(joined, tools, add_generation_prompt)
            raise BadRow(
                f"the template refuses this conversation ({first_line(error)}). "
                "Change the row, or use another template: template=FILE.jinja."
            ) from None


def _merge_same_role(turns: Turns) -> Turns:
    joined: list[dict[str, Any]] = []
    for role, run in groupby(turns, key=lambda message: message["role"]):
        messages = list(run)
        is_text = all(message.keys() == {"role", "content"} for message in messages)
        joined += [turn(role, "\n\n".join(message["content"] for message in messages))] if is_text else messages
    return tuple(joined)


def _choose_source(tokenizer: Any, choice: str) -> str:
    if choice not in ("auto", "chat", "plain"):
        try:
            return Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"template={choice} is not auto, chat, plain or a Jinja file: {error}") from None
    if choice != "plain" and tokenizer.chat_template:
        return tokenizer.get_chat_template()
    if tokenizer.eos_token is None:
        raise UsageError("The tokenizer has no end token, so replies could not end. Use template=FILE.jinja.")
    adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return (_BOS if adds_bos else "") + (_PLAIN if choice == "plain" else _HALOS)
