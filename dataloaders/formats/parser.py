"""Recognises a row's shape from its columns, and reads it into examples."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from halotune.dataloaders.example import (
    BadRow,
    Dropped,
    Example,
    Kind,
    Record,
    Reply,
    Turns,
    is_scored,
    pair,
    turn,
)
from halotune.dataloaders.formats.columns import Columns, normal
from halotune.dataloaders.formats.hh import is_transcript, read_hh
from halotune.dataloaders.formats.labels import TIES, Labels, as_word, read_score
from halotune.dataloaders.formats.messages import (
    as_prompt,
    read_list,
    read_turns,
    unpacked,
)
from halotune.dataloaders.formats.providers import bedrock_pair, gemini_pair
from halotune.dataloaders.formats.row import CUTS, Row, Rules
from halotune.dataloaders.readers.cells import is_empty
from halotune.settings import LabelSettings

Items = Iterator[Example | Dropped]
_Shapes = dict[tuple[str, ...], Callable[[Row], Items]]

UNRATED = Dropped("unrated")


class Shapes:
    """Reads one file's rows."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        labels: LabelSettings | None = None,
        bare_prompts: bool = False,
        keeps_unrated: bool = False,
        first_rows: Iterable[Record] = (),
    ) -> None:
        self.shapes = _WITH_BARE_PROMPTS if bare_prompts else _SHAPES
        self.columns = Columns(columns or {}, lambda fields: _shape_of(fields) not in (None, _pair_without_prompt))
        self.fields_in = lru_cache(maxsize=64)(self.columns.fields_in)
        repeats = self._repeat_questions(first_rows)
        self.rules = Rules(self.columns, Labels(labels or LabelSettings()), bare_prompts, keeps_unrated, repeats)

    def _repeat_questions(self, records: Iterable[Record]) -> bool:
        """Whether all pairs begin with their question. One may by chance, as "Hi there!" does with "Hi"."""
        pairs = [texts for record in records if (texts := _texts_of_pair(record, self.fields_in(tuple(record))))]
        return len({question for question, *_ in pairs}) > 1 and all(map(_begin_with_question, pairs))

    def is_header(self, columns: Collection[str]) -> bool:
        return _shape_of(self.fields_in(tuple(columns)), self.shapes) is not None

    def read(self, record: Record) -> Items:
        row = Row(record, self.fields_in(tuple(record)), self.rules)
        if self.rules.bare_prompts and (column := row.columns.get("completion")):
            # A sheet that waits for its replies has their column empty, and an `answer` may be a number to check.
            is_note = self.columns.is_aliased("completion", column) and not isinstance(record[column], str)
            row.record = {**record, column: None} if is_note or record[column] == "" else record
        # A file that mixes shapes has nulls in the other shapes' columns.
        read = _shape_of(filter(row.has, row.columns), self.shapes) or _shape_of(row.columns, self.shapes)
        if read is None:
            accepted = "; ".join(" + ".join(fields) for fields in self.shapes if "input" not in fields)
            raise BadRow(
                f"the columns {', '.join(map(str, record)) or '(none)'} match no known shape. Accepted: {accepted}. "
                "A single reply may have a label or a score. Name other columns as in columns.prompt=ask "
                "columns.completion=said."
            )
        is_marked = not row.columns.keys().isdisjoint(CUTS)
        return (_with_cuts(row, item) for item in read(row)) if is_marked else read(row)


def _shape_of(fields: Iterable[str], shapes: _Shapes | None = None) -> Callable[[Row], Items] | None:
    present = set(fields)
    return next((read for needed, read in (shapes or _SHAPES).items() if present.issuperset(needed)), None)


def _pair(row: Row, fields: tuple[str, str] = ("chosen", "rejected")) -> Items:
    if row.has("first_score") and row.cell("first_score")[0] == row.cell("second_score")[0] != "":
        yield Dropped("tie")
        return
    first, second = map(row.reply_turns, fields)
    if first and first[0]["role"] in ("system", "user"):  # Each reply is a whole conversation.
        yield _from_conversations(row, first, second, fields)
    else:
        yield pair(row.prompt(), _reply(row, first, fields[0]), _reply(row, second, fields[1]), row.tools())


def _pair_with_prompt(row: Row) -> Items:
    """Replies beside a `question` may be whole transcripts, or texts that begin with it."""
    texts = _texts_of_pair(row.record, row.columns)
    if not texts or not row.rules.columns.is_aliased("prompt", row.columns["prompt"]):
        return _pair(row)
    question, chosen, rejected = texts
    if is_transcript(chosen):
        return _pair_without_prompt(row)
    if row.rules.repeats_question and _begin_with_question(texts):
        parts = {"prompt": question, "chosen": chosen[len(question) :], "rejected": rejected[len(question) :]}
        row.record = {**row.record, **{row.columns[field]: text for field, text in parts.items()}}
    return _pair(row)


def _texts_of_pair(record: Record, columns: Mapping[str, str]) -> tuple[str, str, str] | None:
    match [record.get(columns.get(field, "")) for field in ("prompt", "chosen", "rejected")]:
        case [str(question), str(chosen), str(rejected)] if chosen and rejected:
            return question.rstrip(), chosen, rejected
    return None


def _begin_with_question(texts: tuple[str, str, str]) -> bool:
    return all(text.startswith(texts[0]) for text in texts[1:])


def _pair_without_prompt(row: Row) -> Items:
    chosen, rejected = unpacked(*row.cell("chosen")), unpacked(*row.cell("rejected"))
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        yield _from_conversations(
            row, row.turns("chosen", "user"), row.turns("rejected", "user"), ("chosen", "rejected")
        )
    elif is_transcript(chosen):
        yield read_hh({"chosen": chosen, "rejected": rejected})
    else:
        shared = chosen[
            : next(
                (i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b),
                min(len(chosen), len(rejected)),
            )
        ]
        length = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())  # Never in the middle of a word.
        first, second = (turn("assistant", text[length:]) for text in (chosen, rejected))
        yield pair((turn("user", shared[:length]),), (first,), (second,))


def _from_conversations(row: Row, first: Turns, second: Turns, fields: tuple[str, str]) -> Example | Dropped:
    """The prompt ends where the last assistant turn that both reach begins."""
    shared, unmarked = 0, {"weight": None}  # No turn of a prompt is scored, whichever side says so.
    while shared < min(len(first), len(second)) - 1 and first[shared] | unmarked == second[shared] | unmarked:
        shared += 1
    if not (first and second) or first[shared]["role"] != "assistant" or second[shared]["role"] != "assistant":
        return Dropped("prompts_differ" if first[shared:][:1] != second[shared:][:1] else "empty_reply")
    chosen, rejected = _reply(row, first[shared:], fields[0]), _reply(row, second[shared:], fields[1])
    return pair(as_prompt(row.with_system(first[:shared])), chosen, rejected, row.tools())


def _a_against_b(row: Row) -> Items:
    """HALOs' pairwise feedback: a label of 1 prefers A."""
    label, column = row.cell("label")
    if as_word(label) in TIES:
        return iter([Dropped("tie")])
    prefers_a = row.rules.labels.prefers_a(label, column)
    if prefers_a is None and not row.rules.keeps_unrated:
        return iter([UNRATED])
    return _pair(row, ("output_b", "output_a") if prefers_a is False else ("output_a", "output_b"))


def _openai_pair(row: Row) -> Items:
    value, column = row.cell("input")
    value = unpacked(value, column)
    if not isinstance(value, dict):
        return _pair(row)
    if "messages" not in value:
        raise BadRow("expected an object with 'messages'.", column)
    record = {**row.record, "input.messages": value["messages"], "input.tools": value.get("tools")}
    return _pair(Row(record, row.columns | {"messages": "input.messages", "tools": "input.tools"}, row.rules))


def _completion(row: Row) -> Items:
    prompt, turns = row.prompt(), row.reply_turns("completion")
    yield _single(
        row,
        prompt,
        _reply(row, turns[len(prompt) :] if as_prompt(turns[: len(prompt)]) == prompt else turns, "completion"),
    )


def _scored_replies(row: Row) -> Items:
    prompt, (replies, column), (scores, score_column) = row.prompt(), row.cell("completions"), row.cell("scores")
    replies, scores = read_list(replies, column), read_list(scores, score_column)
    if len(replies) != len(scores):
        raise BadRow(f"there are {len(scores)} scores for {len(replies)} replies.", score_column)
    for reply, score in zip(replies, scores, strict=True):
        turns = _reply(row, read_turns(reply, column, "assistant"), "completions")
        yield _with_score(row, prompt, turns, read_score(score, score_column))
    if not replies:
        yield Dropped("empty_reply")


def _conversation(row: Row) -> Items:
    """Without feedback every assistant turn is a demonstration; a label or a score judges the last turn alone."""
    if hosted := _hosted_pair(row):
        yield hosted
        return
    turns = row.with_system(row.conversation())
    replies = [
        i for i, message in enumerate(turns) if is_scored(message) and any(m["role"] != "system" for m in turns[:i])
    ]
    if not replies:
        yield Dropped("empty_reply")
        return
    start = replies[-1] if "label" in row.columns or row.has("score") else replies[0]
    yield _single(row, as_prompt(turns[:start]), turns[start : replies[-1] + 1])


def _hosted_pair(row: Row) -> Example | Dropped | None:
    """Bedrock's and Gemini's preference rows have the columns of a conversation."""
    messages, column = row.cell("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(last, dict) and "candidates" in last and last.get("content") is None:
        messages, replies = messages[:-1], bedrock_pair(last["candidates"], column)
    elif isinstance(last, dict) and "parts" in last and row.has("completions"):
        if not (ranked := gemini_pair(*row.cell("completions"))):
            return Dropped("tie")
        replies = ranked
    else:
        return None
    chosen, rejected = (_reply(row, read_turns(reply, column, "assistant"), "messages") for reply in replies)
    return pair(as_prompt(row.with_system(read_turns(messages, column, "user"))), chosen, rejected, row.tools())


def _single(row: Row, prompt: Turns, turns: Turns) -> Example | Dropped:
    if "label" not in row.columns and "score" not in row.columns:
        return Example(Kind.DEMONSTRATION, prompt, (Reply(turns),), row.tools())
    label, column = row.cell("label")
    if "label" in row.columns and not (is_empty(label) and row.has("score")):
        desirable = row.rules.labels.of_label(label, column)
        if desirable is not None:
            return Example(Kind.BINARY, prompt, (Reply(turns, desirable),), row.tools())
    return _with_score(row, prompt, turns, read_score(*row.cell("score")))


def _with_score(row: Row, prompt: Turns, turns: Turns, score: float | None) -> Example | Dropped:
    if score is None and row.rules.bare_prompts:
        return Example(Kind.PROMPT, prompt, (), row.tools())
    if score is None:
        kept = Example(Kind.DEMONSTRATION, prompt, (Reply(turns),), row.tools())
        return kept if row.rules.keeps_unrated else UNRATED
    if (label := row.rules.labels.of_score(score)) is None:
        return Example(Kind.SCORED, prompt, (Reply(turns, score=score),), row.tools())
    return Example(Kind.BINARY, prompt, (Reply(turns, label),), row.tools())


def _reply(row: Row, turns: Turns, field: str) -> Turns:
    if not turns or (is_scored(turns[0]) and is_scored(turns[-1])):
        return turns
    if turns[0]["role"] == "assistant" and not any(map(is_scored, turns)):
        return ()
    raise BadRow("a reply must start and end with an assistant turn that is scored.", row.columns[field])


def _with_cuts(row: Row, item: Example | Dropped) -> Example | Dropped:
    def is_cut(field: str) -> bool:
        value, column = row.cell(field)
        if normal(value) not in ("true", "1", "false", "0", "none", "nan", ""):
            raise BadRow(f"{value!r:.60} is not true or false.", column)
        return normal(value) in ("true", "1")

    if isinstance(item, Dropped):
        return item
    fields = ("chosen_cut_off", "rejected_cut_off") if item.kind is Kind.PAIR else ("cut_off",)
    replies = (replace(reply, cut_off=is_cut(field)) for reply, field in zip(item.replies, fields, strict=False))
    return replace(item, replies=tuple(replies))


def _bare_prompt(row: Row) -> Items:
    if hosted := _hosted_pair(row):
        yield hosted
        return
    prompt = row.prompt()
    if prompt and prompt[-1]["role"] == "assistant":
        yield from _conversation(row) if row.has("messages") else [Dropped("prompt_ends_with_a_reply")]
    else:
        yield Example(Kind.PROMPT, prompt, (), row.tools())


_SHAPES: _Shapes = {
    ("prompt", "chosen", "rejected"): _pair_with_prompt,
    ("messages", "chosen", "rejected"): _pair,
    ("input", "chosen", "rejected"): _openai_pair,
    ("prompt", "output_a", "output_b", "label"): _a_against_b,
    ("chosen", "rejected"): _pair_without_prompt,
    ("prompt", "completion"): _completion,
    ("messages", "completion"): _completion,
    ("input", "completion"): _completion,
    ("prompt", "completions", "scores"): _scored_replies,
    ("messages",): _conversation,
}
_WITH_BARE_PROMPTS = _SHAPES | dict.fromkeys([("messages",), ("prompt",), ("input",)], _bare_prompt)
