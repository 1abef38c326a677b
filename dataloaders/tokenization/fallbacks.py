"""Writes tools, tool calls and reasoning as plain text, for a template that would otherwise drop them in silence."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from halotune.dataloaders.example import BadRow, Example, Message, Turns, turn

Render = Callable[[Turns, Any], str]

_MARK = "a_mark_of_no_meaning"


@dataclass(frozen=True)
class Omissions:
    tools: bool
    tool_calls: bool
    tool_results: bool
    reasoning: bool

    @staticmethod
    def of(render: Render) -> "Omissions":
        """Found by rendering each with a mark in it."""

        def omits(*turns: Message, tools: Any = None) -> bool:
            try:
                return _MARK not in render((turn("user", "Hello"), *turns), tools)
            except BadRow:
                return True

        def call(name: str) -> Message:
            function = {"name": name, "arguments": {"a": 1}}
            return turn("assistant", "") | {
                "tool_calls": [{"id": "123456789", "type": "function", "function": function}]
            }

        reply = turn("assistant", "Hello")
        function = {"name": _MARK, "description": "None", "parameters": {"type": "object", "properties": {}}}
        return Omissions(
            tools=omits(reply, tools=[{"type": "function", "function": function}]),
            tool_calls=omits(call(_MARK)),
            tool_results=omits(call("f"), turn("tool", _MARK) | {"name": "f", "tool_call_id": "123456789"}, reply),
            reasoning=omits(reply | {"reasoning_content": _MARK, "thinking": _MARK}),
        )

    def spelled_out(self, example: Example) -> Example:
        prompt, tools = tuple(self._message(message, is_history=True) for message in example.prompt), example.tools
        if tools and self.tools:
            listing = "\n".join(["You can call these tools:", "<tools>", *map(_json, tools), "</tools>"])
            has_system = prompt[0]["role"] == "system"
            system = turn("system", f"{prompt[0]['content']}\n\n{listing}" if has_system else listing)
            prompt, tools = (system, *prompt[has_system:]), None
        replies = tuple(replace(reply, turns=tuple(map(self._message, reply.turns))) for reply in example.replies)
        return Example(example.kind, prompt, replies, tools)

    def _message(self, message: Message, is_history: bool = False) -> Message:
        if message["role"] == "tool" and self.tool_results:
            return turn("user", f"<tool_response>\n{message['content']}\n</tool_response>")
        if self.tool_calls and "tool_calls" in message:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if self.reasoning and "reasoning_content" in message and not is_history:
            message = message | {
                "content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"
            }
        return message


def is_plain_chat(example: Example) -> bool:
    turns = (*example.prompt, *(message for reply in example.replies for message in reply.turns))
    return not example.tools and all(len(message) == 2 and message["role"] != "tool" for message in turns)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
