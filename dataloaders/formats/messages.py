"""Parses one cell into chat messages, from any of the common message formats."""

import json
import re
from typing import Any

from halotune.dataloaders.example import MAX_NESTING, MAX_TURNS, BadRow, Message, Turns, is_blank, preview, turn
from halotune.dataloaders.formats.providers import Content, as_functions, read_blocks
from halotune.dataloaders.readers.cells import has_trailing_text, is_missing, parse_literal

Tools = list[dict[str, Any]]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep."
_NO, _YES = ("false", "0", "0.0"), ("true", "1", "1.0")
# The keys with which other trainers mask a turn, and the values that take it out of the loss.
_MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"), _NO),
    **dict.fromkeys(("train", "training", "trainable"), _NO),
    "masked": _YES,
}
_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_OF)})["']""", re.IGNORECASE)
_SPEECH = re.compile(r"""["'](content|value|parts|tool_calls)["']\s*:""", re.IGNORECASE)


def read_turns(value: Any, column: str, role: str) -> Turns:
    """A string is one turn by `role`."""
    if isinstance(value, str):
        return (turn(role, value),)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"expected text in quotes or a list of messages, but found {preview(value)}.", column)
    if len(value) > MAX_TURNS:
        raise BadRow(f"it has {len(value):,} turns, and the limit is {MAX_TURNS:,}.", column)
    turns: list[Message] = []
    for raw in value:
        if not isinstance(raw, dict):
            raise BadRow(f"a message needs 'role' and 'content', but found {preview(raw)}.", column)
        if len(raw) == 2 and raw.get("role") in ("user", "assistant") and isinstance(raw.get("content"), str):
            turns.append(turn(raw["role"], raw["content"]))  # Nearly every message.
        else:
            turns += _read_message(raw, column)
    return tuple(turns)


def resembles_messages(text: str) -> bool:
    return bool(_OPENING.match(text) and _SPEAKER.search(text) and _SPEECH.search(text))


def as_messages(value: Any, column: str, may_be_cut: bool = False) -> Any:
    """Parses messages that were serialized to a string, as in a CSV cell. Returns any other value unchanged."""
    if not (isinstance(value, str) and resembles_messages(value)):
        return value
    parsed = parse_literal(value)
    if parsed is None and value.lstrip().startswith("[") and not (may_be_cut or has_trailing_text(value)):
        raise BadRow(
            f"{preview(value)} looks like a list of messages, but is cut off or malformed. Save the data as JSONL. "
            "If it is meant as text, make it the content of a message.",
            column,
        )
    first = parsed[0] if isinstance(parsed, list) else parsed
    keys = {str(key).strip().lower() for key in first} if isinstance(first, dict) else set()
    is_wanted = keys & {"role", "from"} or (column.strip().lower() == "input" and "messages" in keys)
    return parsed if is_wanted else value


def as_prompt(turns: Turns) -> Turns:
    """No turn of a prompt is scored, so the marks that `_read_message` added must not change the prompt's key."""
    for message in turns:
        if message.get("weight") is False:
            return tuple({key: value for key, value in one.items() if value is not False} for one in turns)
    return turns


def read_text(value: Any, column: str) -> str:
    """For a column that may be left empty."""
    if isinstance(value, str):
        return value
    if not is_missing(value):
        raise BadRow(f"expected text in quotes, but found {preview(value)}.", column)
    return ""


def read_system(value: Any, column: str) -> str:
    blocks = value.get("parts", value) if isinstance(value, dict) else value
    return read_blocks(blocks, column).text if isinstance(blocks, list) else read_text(value, column)


def read_list(value: Any, column: str) -> list[Any]:
    """A list, which may be serialized to a string as in a CSV cell."""
    if isinstance(value, str) and value.strip():
        value = parse_literal(value) or _parsed(value, column)
    value = [] if is_missing(value) or not value else value
    if not isinstance(value, list):
        raise BadRow(f"expected a list, but found {preview(value)}.", column)
    _check_nesting(value, column)
    return value


def read_tools(value: Any, column: str, wrap: bool) -> Tools | None:
    """`wrap` is for formats that list bare functions, which templates expect inside a tool."""
    if isinstance(value, dict) and column.lower() == "toolconfig":
        value = value.get("tools")
    tools: Tools = []
    for tool in read_list(value, column):
        tool = _parsed(tool, column) if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise BadRow(f"expected a list of tool definitions, but found {preview(value)}.", column)
        functions = as_functions(tool)
        if functions is None and wrap and "function" not in tool:
            functions = [tool]
        tools += [tool] if functions is None else [{"type": "function", "function": one} for one in functions]
    return tools or None


def _read_message(raw: dict[str, Any], column: str) -> list[Message]:
    """Tool results inside the message become turns of their own, before it."""
    _check_nesting(raw, column)
    fields = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    speaker = str(fields.get("role", fields.get("from", "user" if "parts" in fields else ""))).strip().lower()
    body = fields.get("content", fields.get("value", fields.get("parts")))
    calls = _calls(fields.get("tool_calls"), column) or _calls(fields.get("function_call"), column)
    if not speaker or (body is None and not calls and "content" not in raw):
        raise BadRow(f"a message needs 'role' and 'content', but found {preview(raw)}.", column)
    if speaker not in _ROLE_OF:
        raise BadRow(f"the role {preview(speaker)} is not one of {', '.join(_ROLE_OF)}.", column)
    if speaker == "function_call":
        calls, body = _calls(body, column), ""

    content = read_blocks(body, column) if isinstance(body, list) else Content(read_text(body, column))
    message = turn(_ROLE_OF[speaker], content.text)
    if calls := calls or content.calls:
        message["tool_calls"] = [_tool_call(call, column) for call in calls]
    if reasoning := next((fields[key] for key in _REASONING if fields.get(key)), content.reasoning):
        message["reasoning_content"] = message["thinking"] = read_text(reasoning, column)  # Templates read either.
    if content.results and is_blank(message):
        return content.results
    if fields.get("weight") == 0:
        message["weight"] = 0  # Not False: the data digests of saved runs include this 0, in prompts too.
    elif message["role"] == "assistant" and _is_unscored(fields, body, column):
        message["weight"] = False
    return [*content.results, message | {key: fields[key] for key in ("name", "tool_call_id") if key in fields}]


def _is_unscored(fields: dict[str, Any], content: Any, column: str) -> bool:
    def is_marked(item: Any) -> bool:
        return isinstance(item, dict) and any(str(item[key]).lower() in _MARKS[key] for key in item if key in _MARKS)

    if is_marked(fields):
        return True
    parts = fields.get("train_detail") or fields.get("training_detail") or content
    marks = set(map(is_marked, parts)) if isinstance(parts, list) else set()
    if len(marks) > 1:
        raise BadRow("only part of a turn is marked for training. Turns are scored whole: mark all or none.", column)
    return True in marks


def _calls(value: Any, column: str) -> list[Any]:
    """One call or a list of them. Either may be JSON text."""
    value = _parsed(value, column) if isinstance(value, str) and value.strip() else value
    calls = value if isinstance(value, list) else [value] if value else []
    return [_parsed(call, column) if isinstance(call, str) else call for call in calls]


def _tool_call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow(f"a tool call needs a 'name', but found {preview(call)}.", column)
    arguments = function.get("arguments") or {}
    # OpenAI writes the arguments as JSON text, which templates would quote a second time.
    arguments = _parsed(arguments, column) if isinstance(arguments, str) else arguments
    identifier = {"id": call["id"]} if "id" in call else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(text: str, column: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise BadRow(f"{preview(text)} is not valid JSON ({error}).", column) from None
    except RecursionError:
        raise BadRow(_TOO_DEEP, column) from None
    _check_nesting(value, column)
    return value


def _check_nesting(value: Any, column: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
        if not level:
            return
    raise BadRow(_TOO_DEEP, column)
