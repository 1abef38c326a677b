"""Writes tools, tool calls and reasoning as plain text, for a template that would silently drop them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from halotune.dataloaders.example import BadRow, Example, Message, Turns, to_json, turn

Render = Callable[[Turns, Any], str]

_SENTINEL = "a_mark_of_no_meaning"


@dataclass(frozen=True)
class Fallbacks:
    """Each field says whether the template drops that content, which must then be written as text."""

    tools: bool
    tool_calls: bool
    tool_results: bool
    reasoning: bool

    @staticmethod
    def of(render: Render) -> "Fallbacks":
        """Renders each kind of content with a sentinel in it, and checks whether the sentinel appears."""

        def omits(*turns: Message, tools: Any = None) -> bool:
            try:
                return _SENTINEL not in render((turn("user", "Hello"), *turns), tools)
            except BadRow:
                return True

        def call(name: str) -> Message:
            tool_call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
            return turn("assistant", "") | {"tool_calls": [tool_call]}

        reply = turn("assistant", "Hello")
        function = {"name": _SENTINEL, "description": "None", "parameters": {"type": "object", "properties": {}}}
        return Fallbacks(
            tools=omits(reply, tools=[{"type": "function", "function": function}]),
            tool_calls=omits(call(_SENTINEL)),
            tool_results=omits(call("f"), turn("tool", _SENTINEL) | {"name": "f", "tool_call_id": "123456789"}, reply),
            reasoning=omits(reply | {"reasoning_content": _SENTINEL, "thinking": _SENTINEL}),
        )

    def apply(self, example: Example) -> Example:
        prompt, tools = tuple(self._message(message, is_history=True) for message in example.prompt), example.tools
        if tools and self.tools:
            listing = "\n".join(["You can call these tools:", "<tools>", *map(to_json, tools), "</tools>"])
            has_system = prompt[0]["role"] == "system"
            system = turn("system", f"{prompt[0]['content']}\n\n{listing}" if has_system else listing)
            prompt, tools = (system, *prompt[has_system:]), None
        replies = tuple(replace(reply, turns=tuple(map(self._message, reply.turns))) for reply in example.replies)
        return Example(example.kind, prompt, replies, tools)

    def _message(self, message: Message, is_history: bool = False) -> Message:
        if message["role"] == "tool" and self.tool_results:
            return turn("user", f"<tool_response>\n{message['content']}\n</tool_response>")
        if self.tool_calls and "tool_calls" in message:
            calls = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if self.reasoning and "reasoning_content" in message and not is_history:
            thought = f"<think>\n{message['reasoning_content']}\n</think>"
            message = message | {"content": f"{thought}\n\n{message['content']}"}
        return message


def is_plain_chat(example: Example) -> bool:
    turns = (*example.prompt, *(message for reply in example.replies for message in reply.turns))
    return not example.tools and all(len(message) == 2 and message["role"] != "tool" for message in turns)
