"""Detects a row's format from its columns, and parses the row into examples."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from halotune.dataloaders.example import BadRow, Dropped, Example, Kind, Record, Reply, Turns, is_scored, pair, turn
from halotune.dataloaders.formats.columns import Columns, normalize_name
from halotune.dataloaders.formats.hh import is_transcript, read_hh
from halotune.dataloaders.formats.labels import TIES, Labels, as_word, read_score
from halotune.dataloaders.formats.messages import as_messages, as_prompt, read_list, read_turns
from halotune.dataloaders.formats.providers import bedrock_pair, gemini_pair
from halotune.dataloaders.formats.row import CUT_OFF_FIELDS, Options, Row
from halotune.dataloaders.readers.cells import is_empty
from halotune.settings import LabelSettings

Item = Example | Dropped
_Parse = Callable[[Row], Item | list[Item]]
_RowParser = dict[tuple[str, ...], _Parse]

UNRATED = Dropped("unrated")


class RowParser:
    """Parses the rows of one file."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        labels: LabelSettings | None = None,
        bare_prompts: bool = False,
        keeps_unrated: bool = False,
        first_rows: Iterable[Record] = (),
    ) -> None:
        self.parser = _WITH_BARE_PROMPTS if bare_prompts else _SHAPES
        self.columns = Columns(columns or {}, lambda fields: _shape_of(fields) not in (None, _pair_without_prompt))
        self.fields_in = lru_cache(maxsize=64)(self.columns.fields_in)
        repeats = self._repeat_questions(first_rows)
        self.options = Options(self.columns, Labels(labels or LabelSettings()), bare_prompts, keeps_unrated, repeats)

    def _repeat_questions(self, records: Iterable[Record]) -> bool:
        """Whether all pairs begin with their question. One may by chance, as "Hi there!" does with "Hi"."""
        pairs = [texts for record in records if (texts := _texts_of_pair(record, self.fields_in(tuple(record))))]
        return len({question for question, *_ in pairs}) > 1 and all(map(_begin_with_question, pairs))

    def is_header(self, columns: Collection[str]) -> bool:
        return _shape_of(self.fields_in(tuple(columns)), self.parser) is not None

    def read(self, record: Record) -> list[Item]:
        row = Row(record, self.fields_in(tuple(record)), self.options)
        if self.options.bare_prompts and (column := row.columns.get("completion")):
            # A sheet of prompts may have an empty reply column, and an `answer` may be a number to check.
            is_note = self.columns.is_aliased("completion", column) and not isinstance(record[column], str)
            row.record = {**record, column: None} if is_note or record[column] == "" else record
        # A file that mixes formats has nulls in the other formats' columns.
        read = _shape_of(filter(row.has, row.columns), self.parser) or _shape_of(row.columns, self.parser)
        if read is None:
            accepted = "; ".join(" + ".join(fields) for fields in self.parser if "input" not in fields)
            raise BadRow(
                f"the columns {', '.join(map(str, record)) or '(none)'} match no known shape. Accepted: {accepted}. "
                "A single reply may have a label or a score. Name other columns as in columns.prompt=ask "
                "columns.completion=said."
            )
        items = parsed if isinstance(parsed := read(row), list) else [parsed]
        return items if row.columns.keys().isdisjoint(CUT_OFF_FIELDS) else [_with_cut_off(row, item) for item in items]


def _shape_of(fields: Iterable[str], parser: _RowParser | None = None) -> _Parse | None:
    present = set(fields)
    return next((read for needed, read in (parser or _SHAPES).items() if present.issuperset(needed)), None)


def _pair(row: Row, fields: tuple[str, str] = ("chosen", "rejected")) -> Item:
    if row.has("first_score") and row.cell("first_score")[0] == row.cell("second_score")[0] != "":
        return Dropped("tie")
    first, second = map(row.reply_turns, fields)
    if first and first[0]["role"] in ("system", "user"):  # Each reply is a whole conversation.
        return _from_conversations(row, first, second, fields)
    return pair(row.prompt(), _reply(row, first, fields[0]), _reply(row, second, fields[1]), row.tools())


def _pair_with_prompt(row: Row) -> Item:
    """Replies beside a `question` may be whole transcripts, or texts that begin with it."""
    texts = _texts_of_pair(row.record, row.columns)
    if not texts or not row.options.columns.is_aliased("prompt", row.columns["prompt"]):
        return _pair(row)
    question, chosen, rejected = texts
    if is_transcript(chosen):
        return _pair_without_prompt(row)
    if row.options.repeats_question and _begin_with_question(texts):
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


def _pair_without_prompt(row: Row) -> Item:
    fields = ("chosen", "rejected")
    chosen, rejected = (as_messages(*row.cell(field)) for field in fields)
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return _from_conversations(row, row.turns("chosen", "user"), row.turns("rejected", "user"), fields)
    if is_transcript(chosen):
        return read_hh(chosen, rejected)
    shared = "".join(a for a, _ in takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False)))
    length = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())  # Never in the middle of a word.
    first, second = (turn("assistant", text[length:]) for text in (chosen, rejected))
    return pair((turn("user", shared[:length]),), (first,), (second,))


def _from_conversations(row: Row, first: Turns, second: Turns, fields: tuple[str, str]) -> Item:
    """The prompt is the turns that both conversations start with, leaving each at least its last turn."""
    shared, unmarked = 0, {"weight": None}  # Prompt turns are never scored, so their weights may differ.
    while shared < min(len(first), len(second)) - 1 and first[shared] | unmarked == second[shared] | unmarked:
        shared += 1
    if not (first and second) or first[shared]["role"] != "assistant" or second[shared]["role"] != "assistant":
        return Dropped("prompts_differ" if first[shared:][:1] != second[shared:][:1] else "empty_reply")
    chosen, rejected = _reply(row, first[shared:], fields[0]), _reply(row, second[shared:], fields[1])
    return pair(as_prompt(row.with_system(first[:shared])), chosen, rejected, row.tools())


def _comparison(row: Row) -> Item:
    """HALOs' pairwise feedback: a label of 1 prefers A."""
    label, column = row.cell("label")
    if as_word(label) in TIES:
        return Dropped("tie")
    prefers_a = row.options.labels.prefers_a(label, column)
    if prefers_a is None and not row.options.keeps_unrated:
        return UNRATED
    return _pair(row, ("output_b", "output_a") if prefers_a is False else ("output_a", "output_b"))


def _openai_pair(row: Row) -> Item:
    value, column = row.cell("input")
    value = as_messages(value, column)
    if not isinstance(value, dict):
        return _pair(row)
    if "messages" not in value:
        raise BadRow("expected an object with 'messages'.", column)
    record = {**row.record, "input.messages": value["messages"], "input.tools": value.get("tools")}
    return _pair(Row(record, row.columns | {"messages": "input.messages", "tools": "input.tools"}, row.options))


def _completion(row: Row) -> Item:
    prompt, turns = row.prompt(), row.reply_turns("completion")
    turns = turns[len(prompt) :] if as_prompt(turns[: len(prompt)]) == prompt else turns  # It may repeat the prompt.
    return _single(row, prompt, _reply(row, turns, "completion"))


def _scored_replies(row: Row) -> list[Item]:
    prompt, (replies, column), (scores, score_column) = row.prompt(), row.cell("completions"), row.cell("scores")
    replies, scores = read_list(replies, column), read_list(scores, score_column)
    if len(replies) != len(scores):
        raise BadRow(f"there are {len(scores)} scores for {len(replies)} replies.", score_column)
    items: list[Item] = []
    for reply, score in zip(replies, scores, strict=True):
        turns = _reply(row, read_turns(reply, column, "assistant"), "completions")
        items.append(_with_score(row, prompt, turns, read_score(score, score_column)))
    return items or [Dropped("empty_reply")]


def _conversation(row: Row) -> Item:
    """Without feedback every assistant turn is a demonstration; a label or a score judges the last turn alone."""
    if found := _provider_pair(row):
        return found
    turns = row.with_system(row.conversation())
    first = next((i for i, message in enumerate(turns) if message["role"] != "system"), len(turns))
    replies = [i for i in range(first + 1, len(turns)) if is_scored(turns[i])]
    if not replies:
        return Dropped("empty_reply")
    start = replies[-1] if "label" in row.columns or row.has("score") else replies[0]
    return _single(row, as_prompt(turns[:start]), turns[start : replies[-1] + 1])


def _provider_pair(row: Row) -> Item | None:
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


def _single(row: Row, prompt: Turns, turns: Turns) -> Item:
    if "label" not in row.columns and "score" not in row.columns:
        return Example(Kind.DEMONSTRATION, prompt, (Reply(turns),), row.tools())
    label, column = row.cell("label")
    if "label" in row.columns and not (is_empty(label) and row.has("score")):
        desirable = row.options.labels.of_label(label, column)
        if desirable is not None:
            return Example(Kind.BINARY, prompt, (Reply(turns, desirable),), row.tools())
    return _with_score(row, prompt, turns, read_score(*row.cell("score")))


def _with_score(row: Row, prompt: Turns, turns: Turns, score: float | None) -> Item:
    if score is None and row.options.bare_prompts:
        return Example(Kind.PROMPT, prompt, (), row.tools())
    if score is None:
        kept = Example(Kind.DEMONSTRATION, prompt, (Reply(turns),), row.tools())
        return kept if row.options.keeps_unrated else UNRATED
    if (label := row.options.labels.of_score(score)) is None:
        return Example(Kind.SCORED, prompt, (Reply(turns, score=score),), row.tools())
    return Example(Kind.BINARY, prompt, (Reply(turns, label),), row.tools())


def _reply(row: Row, turns: Turns, field: str) -> Turns:
    if not turns or (is_scored(turns[0]) and is_scored(turns[-1])):
        return turns
    if turns[0]["role"] == "assistant" and not any(map(is_scored, turns)):
        return ()
    raise BadRow("a reply must start and end with an assistant turn that is scored.", row.columns[field])


def _with_cut_off(row: Row, item: Item) -> Item:
    def is_cut(field: str) -> bool:
        value, column = row.cell(field)
        if normalize_name(value) not in ("true", "1", "false", "0", "none", "nan", ""):
            raise BadRow(f"{value!r:.60} is not true or false.", column)
        return normalize_name(value) in ("true", "1")

    if isinstance(item, Dropped):
        return item
    fields = ("chosen_cut_off", "rejected_cut_off") if item.kind is Kind.PAIR else ("cut_off",)
    replies = (replace(reply, cut_off=is_cut(field)) for reply, field in zip(item.replies, fields, strict=False))
    return replace(item, replies=tuple(replies))


def _bare_prompt(row: Row) -> Item:
    if found := _provider_pair(row):
        return found
    prompt = row.prompt()
    if prompt and prompt[-1]["role"] == "assistant":
        return _conversation(row) if row.has("messages") else Dropped("prompt_ends_with_a_reply")
    return Example(Kind.PROMPT, prompt, (), row.tools())


_SHAPES: _RowParser = {
    ("prompt", "chosen", "rejected"): _pair_with_prompt,
    ("messages", "chosen", "rejected"): _pair,
    ("input", "chosen", "rejected"): _openai_pair,
    ("prompt", "output_a", "output_b", "label"): _comparison,
    ("chosen", "rejected"): _pair_without_prompt,
    ("prompt", "completion"): _completion,
    ("messages", "completion"): _completion,
    ("input", "completion"): _completion,
    ("prompt", "completions", "scores"): _scored_replies,
    ("messages",): _conversation,
}
_WITH_BARE_PROMPTS = _SHAPES | dict.fromkeys([("messages",), ("prompt",), ("input",)], _bare_prompt)
