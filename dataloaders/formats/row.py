"""One row's cells, read by field: as turns, a prompt, a reply or tools."""

from dataclasses import dataclass
from typing import Any

from halotune.dataloaders.example import BadRow, Record, Turns, preview, turn
from halotune.dataloaders.formats.columns import NO_COLUMN, Columns, normalize_name
from halotune.dataloaders.formats.labels import Labels
from halotune.dataloaders.formats.messages import (
    Tools,
    as_messages,
    as_prompt,
    read_list,
    read_system,
    read_text,
    read_tools,
    read_turns,
)
from halotune.dataloaders.readers.cells import is_missing

CUT_OFF_FIELDS = ("cut_off", "chosen_cut_off", "rejected_cut_off")


@dataclass(frozen=True)
class Options:
    """The parsing options that all rows of a file share."""

    columns: Columns
    labels: Labels
    bare_prompts: bool
    keeps_unrated: bool
    repeats_question: bool


class Row:
    def __init__(self, record: Record, columns: dict[str, str], options: Options) -> None:
        self.record, self.columns, self.options = record, columns, options

    def has(self, field: str) -> bool:
        value = self.record[self.columns[field]] if field in self.columns else None
        return type(value) is str or not is_missing(value)

    def cell(self, field: str) -> tuple[Any, str]:
        """The value, and its column's name for messages."""
        column = self.columns.get(field, field)
        value = self.record[column] if field in self.columns else None
        if isinstance(value, BadRow):
            raise BadRow(str(value), column)
        return value, column

    def turns(self, field: str, role: str) -> Turns:
        value, column = self.cell(field)
        return read_turns(as_messages(value, column), column, role)

    def reply_turns(self, field: str) -> Turns:
        """A serialized conversation that shares no user turn with the prompt is the reply's own text."""
        text, column = self.cell(field)
        value = as_messages(text, column, may_be_cut=not self.columns.keys().isdisjoint(CUT_OFF_FIELDS))
        turns = read_turns(value, column, "assistant")
        if value is not text and turns[0]["role"] != "assistant":
            asked = "\n".join(message["content"] for message in self.prompt())
            if not any(message["role"] == "user" and message["content"].strip() in asked for message in turns):
                return (turn("assistant", text),)
        return turns

    def conversation(self) -> Turns:
        value, column = self.cell("messages")
        return read_turns(read_list(value, column), column, "user")

    def context(self) -> str:
        value, column = self.cell("context")
        passages = value if isinstance(value, list) else [value]
        if not all(isinstance(passage, str) or is_missing(passage) for passage in passages):
            raise BadRow(f"expected text, not {preview(value)}. columns.context={NO_COLUMN} leaves it out.", column)
        return "\n\n".join(read_text(passage, column) for passage in passages)

    def tools(self) -> Tools | None:
        if "tools" not in self.columns:
            return None
        is_sharegpt = "conversations" in map(normalize_name, self.columns.values())
        return read_tools(*self.cell("tools"), wrap=is_sharegpt or normalize_name(self.columns["tools"]) == "functions")

    def with_system(self, turns: Turns) -> Turns:
        system = read_system(*self.cell("system")) if "system" in self.columns else ""
        has_own = turns and turns[0]["role"] == "system"
        return (turn("system", system), *turns) if system.strip() and not has_own else turns

    def prompt(self) -> Turns:
        if not self.has("prompt") and self.has("messages"):
            return as_prompt(self.with_system(self.conversation()))
        turns = self.turns("prompt" if "prompt" in self.columns else "input", "user")
        extra = read_text(*self.cell("input")) if "prompt" in self.columns else ""  # Alpaca's second field.
        context = self.context() if "context" in self.columns and turns else ""
        if context and context.strip() not in turns[-1]["content"] + extra:
            extra = f"{extra}\n\n{context}" if extra.strip() else context
        if extra.strip() and turns:
            turns = (*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}\n\n{extra}"})
        earlier: Turns = ()
        for exchange in read_list(*self.cell("history")) if "history" in self.columns else ():
            match exchange:
                case list([str(question), str(answer)]):
                    earlier += (turn("user", question), turn("assistant", answer))
                case _:
                    raise BadRow("expected a list of [question, answer] pairs.", self.columns["history"])
        return as_prompt(self.with_system(earlier + turns))
