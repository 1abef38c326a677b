"""Converts the message formats of Anthropic, Gemini and Bedrock to OpenAI's, which chat templates expect."""

from dataclasses import dataclass, field
from typing import Any

from halotune.dataloaders.example import BadRow, Message, preview, to_json, turn


@dataclass(slots=True)
class Content:
    """What a message's content blocks hold."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """These services put a tool's result inside the user's turn."""


def read_blocks(blocks: list[Any], column: str) -> Content:
    content = Content()
    for block in blocks:
        try:
            _add(content, block, column)
        except (AttributeError, KeyError, TypeError):
            problem = f"only text can be trained on, with tool calls and their results, but found {preview(block)}."
            raise BadRow(problem, column) from None
    return content


def _add(content: Content, block: Any, column: str) -> None:
    kind = block.get("type")
    if kind in ("thinking", "reasoning") or block.get("thought"):
        content.reasoning += _first(block, "thinking", "text", "value")
    elif "reasoningContent" in block:
        content.reasoning += block["reasoningContent"].get("reasoningText", {}).get("text", "")
    elif call := block if kind == "tool_use" else _first(block, "toolUse", "functionCall", "function_call"):
        identifier = _present(id=_first(call, "id", "toolUseId"))
        content.calls.append(identifier | {"name": call["name"], "arguments": _first(call, "input", "args")})
    elif result := (
        block if kind == "tool_result" else _first(block, "toolResult", "functionResponse", "function_response")
    ):
        names = _present(name=result.get("name"), tool_call_id=_first(result, "tool_use_id", "toolUseId", "id"))
        content.results.append(turn("tool", _result_text(_first(result, "content", "response"), column)) | names)
    elif "json" in block:
        content.text += to_json(block["json"])
    elif kind == "text":  # torchtune and LLaMA-Factory have other names for the text.
        content.text += _first(block, "text", "content", "value")
    elif kind != "redacted_thinking" and "cachePoint" not in block:
        content.text += block["text"]


def _result_text(value: Any, column: str) -> str:
    if isinstance(value, list):
        return read_blocks(value, column).text
    return value or "" if isinstance(value, str | None) else to_json(value)


def as_functions(tool: dict[str, Any]) -> list[Any] | None:
    """The functions that a tool's definition declares. None if it is in none of these formats."""
    if "input_schema" in tool:
        return [_function(tool, tool["input_schema"])]
    if isinstance(spec := tool.get("toolSpec"), dict):
        schema = spec.get("inputSchema")
        return [_function(spec, schema.get("json") if isinstance(schema, dict) else schema)]
    declared = _first(tool, "functionDeclarations", "function_declarations")
    return declared if isinstance(declared, list) else None


def _function(tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    return _present(name=tool.get("name"), description=tool.get("description"), parameters=parameters)


def bedrock_pair(candidates: Any, column: str) -> tuple[Message, Message]:
    """The preferred and the other reply of an assistant turn that has `candidates`."""
    try:
        first, second = candidates
        by_label = {one["preferenceLabel"]: turn("assistant", one["content"]) for one in (first, second)}
        return by_label["preferred"], by_label["non-preferred"]
    except (KeyError, TypeError, ValueError):
        problem = f"expected a 'preferred' and a 'non-preferred' candidate, but found {preview(candidates)}."
        raise BadRow(problem, column) from None


def gemini_pair(completions: Any, column: str) -> tuple[Message, Message] | None:
    """The better and the worse of two scored completions. None for a tie."""
    try:
        worse, better = sorted(completions, key=lambda one: float(one["score"]))
        replies = {"role": "model"} | better["completion"], {"role": "model"} | worse["completion"]
        return None if better["score"] == worse["score"] else replies
    except (KeyError, TypeError, ValueError):
        problem = f"expected two items, each with a 'score' and a 'completion', but found {preview(completions)}."
        raise BadRow(problem, column) from None


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
