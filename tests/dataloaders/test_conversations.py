"""Turns as other trainers and hosted services write them, and as tables and DataFrames hold them."""

import json

import numpy as np
import pytest

from halotune.dataloaders.example import BadRow, Dropped, Kind, canonical_texts, is_scored
from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.prompts import Prompt
from tests.dataloaders.test_formats import bot, user


def example(record):
    (item,) = RowParser().read(record)
    return item


def said(item):
    return [message["content"] for reply in item.replies for message in reply.turns if is_scored(message)]


def chat(mark):
    return [user("A"), bot("One"), user("B"), bot("No idea.") | mark, user("C"), bot("Three")]


UNSCORED = [
    *({key: False} for key in ("loss", "train", "training", "trainable")),
    *({key: 0.0} for key in ("loss_weight", "loss_scale")),
    *({"step_loss_mask": 0}, {"masked": True}, {"Loss": "False"}, {"weight": "0"}),
    {"train_detail": [{"begin_offset": 0, "end_offset": 7, "train": False}]},
    {"content": [{"type": "text", "text": "No idea.", "train": False}]},
]


@pytest.mark.parametrize("mark", UNSCORED, ids=str)
def test_a_marked_turn_is_not_scored(mark):
    assert said(example({"messages": chat(mark)})) == ["One", "Three"]


def test_a_marked_turn_stays_in_the_context(read):
    (row,) = read("sft", [{"messages": chat({"loss": False})}]).rows
    assert row.reply == "One<|im_end|>\nThree<|im_end|>\n" and "No idea." in row.prompt
    rows = [{"prompt": "A", "completion": [bot("One") | {"train": flag}]} for flag in (True, False)]
    assert read("sft", rows).report["train"]["dropped"] == {"empty_reply": 1}


def test_marks_that_change_nothing_leave_the_digest_alone():
    def texts(messages, **columns):
        return canonical_texts(example({"messages": messages, **columns}))

    for mark in ({"loss": True}, {"masked": False}, {"weight": 1}, {"loss": None}):
        assert texts(chat(mark)) == texts(chat({}))
    assert texts([m | {"masked": m["role"] == "user"} for m in chat({})]) == texts(chat({}))
    assert texts(chat({"loss": False}), label=True) == texts(chat({}), label=True)
    assert b'"No idea.", "weight": 0}' in texts(chat({"weight": 0}), label=True)[0]


@pytest.mark.parametrize("side", ["chosen", "rejected"])
@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}], ids=str)
def test_a_shared_turn_may_be_marked_on_one_side_of_a_pair(side, mark):
    unmarked = {name: [*chat({})[:-1], bot(name)] for name in ("chosen", "rejected")}
    item = example(unmarked | {side: [*chat(mark)[:-1], bot(side)]})
    assert said(item) == ["chosen", "rejected"] and len(item.prompt) == 5
    assert "weight" in mark or canonical_texts(item) == canonical_texts(example(unmarked))


def test_a_turn_that_is_marked_in_part_is_refused():
    with pytest.raises(BadRow, match="only part of a turn"):
        example({"messages": chat({"train_detail": [{"train": False}, {"train": True}]})})


SCHEMA = {"type": "object", "properties": {"parcel": {"type": "integer"}}}
TRACK = {"name": "track", "description": "Finds it.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": {"parcel": 7}}}
RESULT = {"role": "tool", "content": '{"in": "Århus"}', "tool_call_id": "c1"}


def openai(calls=(CALL,), result=RESULT):
    turns = [
        {"role": "system", "content": "Be brief."},
        user("Where?"),
        bot("Looking.") | {"tool_calls": calls if isinstance(calls, str) else list(calls), "reasoning": "Hmm."},
        result,
        user("Well?"),
        bot("In Århus."),
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": TRACK}]}


def text(words):
    return {"text": words}


ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "track", "description": "Finds it.", "input_schema": SCHEMA}],
    "messages": [
        user("Where?"),
        bot(
            [
                {"type": "thinking", "thinking": "Hmm.", "signature": "x"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "c1", "name": "track", "input": {"parcel": 7}},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": RESULT["content"]}, text("Well?")]),
        bot("In Århus."),
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [text("Be brief.")],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "track", "description": "Finds it.", "inputSchema": {"json": SCHEMA}}}]
    },
    "messages": [
        user([text("Where?")]),
        bot(
            [
                {"reasoningContent": {"reasoningText": text("Hmm.")}},
                text("Looking."),
                {"toolUse": {"toolUseId": "c1", "name": "track", "input": {"parcel": 7}}},
            ]
        ),
        user([{"toolResult": {"toolUseId": "c1", "content": [{"json": {"in": "Århus"}}]}}]),
        user([text("Well?")]),
        bot([text("In Århus.")]),
    ],
}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [text("Be brief.")]},
    "tools": [{"functionDeclarations": [TRACK]}],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    "contents": [
        {"role": "user", "parts": [text("Where?")]},
        {
            "role": "model",
            "parts": [
                text("Hmm.") | {"thought": True},
                text("Looking."),
                {"functionCall": {"id": "c1", "name": "track", "args": {"parcel": 7}}},
            ],
        },
        {"parts": [{"functionResponse": {"id": "c1", "name": "track", "response": {"in": "Århus"}}}]},
        {"role": "user", "parts": [text("Well?")]},
        {"role": "model", "parts": [text("In Århus.")]},
    ],
}


@pytest.mark.parametrize(
    ("row", "same"),
    [
        (ANTHROPIC, openai()),
        (BEDROCK, openai()),
        (GEMINI, openai(result=RESULT | {"name": "track"})),
        (openai(json.dumps([CALL])), openai()),
        (openai([json.dumps(CALL)]), openai()),
        (openai("[]"), openai([])),
    ],
    ids=["anthropic", "bedrock", "gemini", "calls as text", "each call as text", "no calls as text"],
)
def test_other_formats_give_what_openais_does(row, same):
    assert canonical_texts(example(row)) == canonical_texts(example(same))


def test_a_bedrock_file_scores_calls_and_not_their_results(read, tmp_path):
    import datasets

    (row,) = read("sft", [BEDROCK]).rows
    assert '{"name": "track", "arguments": {"parcel": 7}}' in row.reply and RESULT["content"] in row.prompt
    datasets.Dataset.from_list([BEDROCK]).to_parquet(tmp_path / "a.parquet")
    assert read("sft", tmp_path / "a.parquet").rows == [row]


def test_bedrocks_and_geminis_preferences_are_pairs():
    candidates = [
        {"content": [text("5")], "preferenceLabel": "non-preferred"},
        {"content": [text("4")], "preferenceLabel": "preferred"},
    ]
    bedrock = {"messages": [user([text("2 + 2?")]), {"role": "assistant", "candidates": candidates}]}

    def gemini(*scores):
        replies = ({"role": "model", "parts": [text(reply)]} for reply in "54")
        completions = [{"score": score, "completion": reply} for score, reply in zip(scores, replies, strict=True)]
        return {"contents": [{"role": "user", "parts": [text("2 + 2?")]}], "completions": completions}

    assert example(bedrock) == example(gemini(0, 1)) == example({"prompt": "2 + 2?", "chosen": "4", "rejected": "5"})
    assert example(gemini(1, 1)) == Dropped("tie")
    candidates.pop()
    with pytest.raises(BadRow, match="a 'preferred' and a 'non-preferred'"):
        example(bedrock)


@pytest.mark.parametrize(
    "block",
    [{"fileData": {"fileUri": "a.png"}}, {"image": {}}, {"type": "tool_result", "content": [{"type": "image"}]}, 7],
)
def test_a_block_that_is_not_text_is_refused(block):
    with pytest.raises(BadRow, match="only text can be trained on"):
        example({"messages": [user([text("See"), block]), bot("Yes")]})


ASKED = [{"role": "system", "content": "It's \"short\"} {'a' 'b'} array(1, dtype=x)"}, user("2 + 2?\nSay.")]
PAIR = {"prompt": ASKED, "chosen": [bot("4")], "rejected": [bot("5")]}
WHOLE = {"chosen": [*ASKED, bot("4")], "rejected": [*ASKED, bot("5")]}
SHAREGPT = {"conversations": [{"from": "human", "value": "Hi"}]} | {
    side: {"from": "gpt", "value": side} for side in ("chosen", "rejected")
}
OPENAI_PAIR = {"input": {"messages": ASKED}, "preferred_output": [bot("4")], "non_preferred_output": [bot("5")]}


@pytest.mark.parametrize("row", [PAIR, WHOLE, WHOLE | {"prompt": "2 + 2?\nSay."}, SHAREGPT, OPENAI_PAIR, openai()])
def test_messages_that_datasets_serialized_into_a_csv(parse, tmp_path, row):
    import datasets

    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    assert parse(tmp_path / "a.csv") == parse([row])


@pytest.mark.parametrize("printer", [json.dumps, repr, lambda turns: str(np.array(turns))])
def test_messages_in_a_string_of_any_file(printer):
    assert example({column: printer(turns) for column, turns in PAIR.items()}) == example(PAIR)


@pytest.mark.parametrize("printed", [repr(ASKED)[:-12], str(np.array(ASKED * 600))], ids=["cut off", "abridged"])
def test_incomplete_serialized_messages_are_refused(printed):
    with pytest.raises(BadRow, match="cut off or malformed"):
        example(PAIR | {"prompt": printed})


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (f"{json.dumps(ASKED)}\n\nSummarise [this]", "A sum."),
        ("Write a dialogue as JSON.", json.dumps([user("Hello"), bot("Hi")])),
        ("Flights?", '[{"from": "Oslo", "value": 90}]'),
        ("Staff?", '[{"role": "user", "name": "Kim"}]'),
        ("Wrap it.", json.dumps({"messages": ASKED})),
    ],
)
def test_text_that_only_resembles_messages_stays_text(prompt, reply):
    item = example({"prompt": prompt, "completion": reply})
    assert (item.kind, item.prompt, said(item)) == (Kind.DEMONSTRATION, (user(prompt),), [reply])


def test_a_sample_that_resembles_messages_is_read_back_as_it_was():
    question, reply = json.dumps(ASKED), json.dumps([bot("It goes on")])[:-5]
    written = Prompt.of("", example({"prompt": [user(question)], "completion": "A"})).columns
    item = example(written | {"completion": reply, "cut_off": True})
    assert (item.prompt, said(item)) == ((user(question),), [reply])


def test_a_dataframes_arrays_and_missing_values(read, tmp_path):
    import datasets

    rows = [openai() | {"label": True}, {"messages": chat({}), "tools": None, "label": False}]
    datasets.Dataset.from_list([*rows, rows[1] | {"label": None}]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "frames.py").write_text(
        "import numpy as np, pandas as pd\n"
        f"def frame():\n    return pd.read_parquet({str(tmp_path / 'a.parquet')!r}).astype({{'label': 'boolean'}})\n"
        "def rows():\n    return [{'prompt': np.str_('A'), 'input': np.nan, 'completions': np.array(['b', 'c']),"
        " 'scores': np.array([1, 0], np.float32)}]\n"
    )
    found = read("kto", f"{tmp_path}/frames.py:frame")
    assert found.rows == read("kto", rows).rows and found.report["train"]["dropped"] == {"unrated": 1}
    scored = read("kto", f"{tmp_path}/frames.py:rows", {"labels.threshold": 1}).rows
    assert [(row.reply[0], row.desirable) for row in scored] == [("b", True), ("c", False)]
