"""Maps a row's columns to the fields that the parser reads."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from halotune.core.errors import UsageError, did_you_mean

# Each field, and the columns that fill it, best first.
FIELDS = {
    "prompt": ("prompt", "instruction"),
    "input": ("input",),
    "context": (),
    "history": ("history",),
    "system": ("system",),
    "messages": ("messages", "conversations", "conversation_input"),
    "completion": ("completion", "output"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "score": ("score", "reward"),
    "completions": ("completions", "responses"),
    "scores": ("scores", "rewards"),
    "output_a": ("output_a",),
    "output_b": ("output_b",),
    "first_score": ("score_chosen", "reward_a"),
    "second_score": ("score_rejected", "reward_b"),
    "tools": ("tools", "functions", "toolconfig"),
    "group": (),
    "cut_off": ("cut_off",),
    "chosen_cut_off": ("chosen_cut_off",),
    "rejected_cut_off": ("rejected_cut_off",),
}
# Used only if the row has no prompt or no reply without them: beside `messages`, `answer` is just metadata.
ALIASES = {
    "prompt": ("question", "query"),
    "messages": ("contents", "conversation"),
    "completion": ("response", "answer", "reply"),
    "system": ("systeminstruction", "system_instruction", "system_prompt"),
    "context": ("context",),
}
NO_COLUMN = "none"
"""As in columns.context=none: turns off the detection of that field's column by alias or by values."""


class Columns:
    def __init__(self, given: Mapping[str, str], is_complete: Callable[[Collection[str]], bool]) -> None:
        self.renamed = {field: normalize_name(column) for field, column in given.items()}
        self.is_complete = is_complete
        for field in self.renamed.keys() - FIELDS.keys():
            raise UsageError(
                f"There is no setting columns.{field}.{did_you_mean(field, FIELDS)} There are: {', '.join(FIELDS)}."
            )

    def fields_in(self, columns: Collection[str]) -> dict[str, str]:
        """Each field that these columns fill, and which column fills it."""
        named = {normalize_name(column): column for column in columns}
        chosen = {field: named.pop(column) for field, column in self.renamed.items() if column in named}
        fields = _filled(FIELDS, named) | chosen
        aliased = {
            field: column
            for field, column in _filled(ALIASES, named).items()
            if field not in fields and self.renamed.get(field) != NO_COLUMN
        }
        if "chosen" in fields:
            aliased.pop("completion", None)
        if "prompt" in fields | aliased:
            aliased.pop("messages", None)
        else:
            aliased.pop("context", None)
        if not self.is_complete(fields) and aliased.keys() & {"prompt", "messages", "completion"}:
            return aliased | fields
        # A `prompt` is self-contained, but an instruction may refer to its context.
        if "context" in aliased and normalize_name(fields.get("prompt")) == "instruction":
            fields["context"] = aliased["context"]
        return fields

    def is_aliased(self, field: str, column: str) -> bool:
        return normalize_name(column) not in (*FIELDS[field], self.renamed.get(field))


def _filled(names_of: Mapping[str, tuple[str, ...]], named: Mapping[str, str]) -> dict[str, str]:
    return {field: named[name] for field, names in names_of.items() for name in reversed(names) if name in named}


def normalize_name(column: Any) -> str:
    return "_".join(str(column).lower().split())
