"""Which columns are used, how labels are found and read, and what the output says of it."""

import json
import re

import pytest

from halotune.core.errors import UsageError
from tests.dataloaders.test_conversations import example
from tests.dataloaders.test_formats import BINARY, PAIRS, bot, user
from tests.support import tiny

TUTORIAL = tiny.ROOT / "docs" / "tutorial" / "feedback.csv"


def rated(column, *values):
    return [{"prompt": "Q", "completion": f"{i}", column: value} for i, value in enumerate(values)]


def labelled_replies(found):
    return [(row.reply.removesuffix("<|im_end|>\n"), row.desirable) for row in found.rows]


def test_the_tutorials_sheet_needs_no_settings_and_the_output_says_how_it_was_read(read, capsys):
    found = read("kto", TUTORIAL)
    assert (
        "reading 'Question' as the prompt, 'Answer' as the completion, 'Thumb' as the label" in capsys.readouterr().out
    )
    named = read(
        "kto", TUTORIAL, {"columns.prompt": "Question", "columns.completion": "Answer", "columns.label": "Thumb"}
    )
    assert "reading" not in capsys.readouterr().out
    assert found.rows == named.rows and found.job.identity == named.job.identity


HH = {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"}


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"question": "Q", "answer": "A"}, {"prompt": "Q", "completion": "A"}),
        ({"system_prompt": "S", "query": "Q", "response": "A"}, {"system": "S", "prompt": "Q", "completion": "A"}),
        ({"instruction": "Q", "context": "C", "response": "A"}, {"prompt": "Q\n\nC", "completion": "A"}),
        ({"instruction": "Q", "context": "C", "output": "A"}, {"prompt": "Q\n\nC", "completion": "A"}),
        ({"instruction": "Q", "context": "", "response": "A"}, {"prompt": "Q", "completion": "A"}),
        ({"question": "Q", "context": ["C", "D"], "answer": "A"}, {"prompt": "Q\n\nC\n\nD", "completion": "A"}),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}),
        # In a row that is whole without them, these columns are notes.
        ({"prompt": "Q", "completion": "A", "context": "C", "answer": 4}, {"prompt": "Q", "completion": "A"}),
        ({"messages": [user("Q"), bot("A")], "question": "X", "answer": "Y"}, {"prompt": "Q", "completion": "A"}),
        (HH | {"question": "Hi"}, HH),
    ],
)
def test_other_names_for_columns(row, same):
    assert example(row) == example(same)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("rating", "thumbs_up", "thumbs_down"),
        ("thumb", "thumbsUp", "thumbs-down"),
        ("feedback", "helpful", "Not helpful"),
        ("rating", "good", "poor"),
        ("rating", "up", "down"),
        ("feedback", "👍 Thumbs up", "👎 Thumbs down"),
        ("reaction", "👍🏽", "👎🏽"),
        ("reaction", ":+1::skin-tone-3:", ":thumbsdown:"),
        ("feedback_score", 1, -1),
        ("is_correct_answer", "yes", "no"),
        ("thumbs_up_down", 1, 0),
        ("user_feedback", "positive", "negative"),
        ("isHelpful", True, False),
        ("vote", 1, -1),
    ],
)
def test_a_label_column_is_detected(parse, column, good, bad):
    found = parse(rated(column, good, bad, None))
    assert found == parse(rated("label", True, False, None))
    assert [found[0][2], found[1][2], found[2]] == [True, False, "unrated"]


def test_sft_and_kto_use_a_detected_label_column(read):
    rows = rated("rating", "thumbs_up", "thumbs_down", None)
    found = read("sft", rows)
    assert labelled_replies(found) == [("0", True)] and found.report["train"]["dropped"] == {
        "undesirable": 1,
        "unrated": 1,
    }
    assert labelled_replies(read("kto", rows)) == [("0", True), ("1", False)]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("rating", ["thumbs_up", "neutral", "thumbs_down"]),
        ("stars", [5, 1, 4]),
        ("Note", ["good", "bad"]),
        ("Bewertung", ["👍", "👎🏽"]),
        ("rating", ["gut", "sehr schlecht"]),
        ("feedback_score", [5, 1]),
        ("verdict", [True, False]),
        ("thumbs_down", [False, True]),
        ("rating", ["thumbs_up"] * 4 + ["thumbs_down"]),
    ],
)
def test_a_column_that_may_hold_bad_ratings_is_refused(parse, refused, monkeypatch, column, values):
    monkeypatch.setattr("halotune.dataloaders.readers.locations.FIRST_ROWS", 4)
    rows = rated(column, *values)
    with pytest.raises(UsageError) as error:
        parse(rows)
    for message in (str(error.value), refused("kto", rows)):
        assert f"columns.label={column}" in message and "loss=sft" not in message
    assert len(parse(rows, columns={"label": "none"})) == len(values)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("is_synthetic", [True, False]),
        ("id", [0, 1]),
        ("correct_answer", ["yes", "no"]),
        ("correct_answer", [0, 1, 2, 3]),
        ("correct_label", [1, 0]),
        ("correct", [0, 1, 2, 3]),
        ("direction", ["up", "down", "left"]),
        ("server_status", ["up", "down"]),
        ("is_down", [True, False]),
        ("rating", ["good", "excellent"]),
        ("feedback", ["It was clear and short.", "Just what I had hoped for."]),
        ("metadata", [{"id": 0, "state": "bad"}, {"id": 1, "rating": "thumbs_up"}]),
        ("sentiment", ["positive", "negative"]),
        ("rating", ["thumbs_up"] * 2),
        ("rating", [4, 5]),
        ("word", ["bad", *"abcdefghijklm"]),
    ],
)
def test_other_columns_leave_the_data_as_it_is(parse, column, values):
    rows = rated(column, *values)
    assert parse(rows) == parse([{"prompt": row["prompt"], "completion": row["completion"]} for row in rows])


def advised(message):
    """The settings that an error gives in full."""
    found = dict(re.findall(r"((?:columns|labels)\.\w+)=(?!none)([\w.]*\w|\[[\w,]+\])", message))
    return {name: value.strip("[]").split(",") if "[" in value else value for name, value in found.items()}


@pytest.mark.parametrize(
    ("column", "good", "bad"), [("thumbs_down", False, True), ("isDisliked", 0, 1), ("not_helpful", "no", "yes")]
)
def test_the_advice_for_a_negative_column_name_keeps_the_good_replies(read, refused, column, good, bad):
    rows = rated(column, good, bad)
    settings = advised(refused("sft", rows))
    assert labelled_replies(read("sft", rows, settings)) == [("0", True)]
    assert advised(refused("kto", [{"prompt": "Q", "completion": "A"}, *rows])) == settings
    named = {"columns.label": column}
    assert named | advised(refused("sft", rows, named)) == settings


def test_a_longer_name_is_negative_only_if_it_is_not_negated(read, refused):
    message = refused("sft", rated("clicked_thumbs_down", True), {"columns.label": "clicked_thumbs_down"})
    assert "labels.desirable=[false] labels.undesirable=[true]" in message
    assert labelled_replies(read("sft", rated("not_bad", True, False), {"columns.label": "not_bad"})) == [("0", True)]


def test_an_inverted_mapping_leaves_another_datasets_labels_alone(read, tmp_path):
    paths = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", rated(name, True, False)) for name in ("disliked", "label")]
    settings = {"columns.label": "disliked", "labels.desirable": [False], "labels.undesirable": [True]}
    assert [row.desirable for row in read("kto", [], settings | {"datasets": paths}).rows] == [False, True, True, False]


THUMBS = ("thumbs_up", "thumbs_down")
INSIDE = {
    "feedback.rating": rated("feedback", *({"rating": thumb} for thumb in THUMBS)),
    "feedback.value": rated("feedback", [{"value": 1}], [{"value": 0}]),
    "metadata.x": rated("metadata", *(json.dumps({"x": thumb}) for thumb in THUMBS)),
    "metadata.user.rating": rated("metadata", *({"user": {"rating": thumb}} for thumb in THUMBS)),
    "messages.rating": [
        *({"messages": [user("Q"), bot(f"{i}") | {"rating": thumb}]} for i, thumb in enumerate(THUMBS)),
        {"messages": [user("Q"), bot("2") | {"rating": "thumbs_down"}, user("R"), bot("3")]},
    ],
}


@pytest.mark.parametrize("column", INSIDE)
def test_a_rating_inside_a_cell_is_named_and_can_be_used(read, refused, column):
    for loss in ("sft", "kto"):
        message = refused(loss, INSIDE[column])
        assert advised(message) == {"columns.label": column} and "loss=sft" not in message
    assert labelled_replies(read("sft", INSIDE[column], {"columns.label": column})) == [("0", True)]


def test_a_rating_that_judges_no_scored_reply_is_left_alone(read):
    turns = [user("Q"), bot("A") | {"rating": "thumbs_down", "weight": 0}, user("R"), bot("👎") | {"name": "Bo"}]
    rows = [{"messages": turns}, {"prompt": "Rate it.", "completion": '{"rating": "bad", "a": 1, "b": 2}'}]
    assert len(read("sft", rows).rows) == 2


def test_whether_replies_repeat_the_question_is_decided_for_the_file(parse):
    def pairs(column, *rows):
        return parse([dict(zip((column, "chosen", "rejected"), row, strict=True)) for row in rows])

    by_chance = [("Hi", "Hi there! How can I help?", "Hi there! Go away."), ("Hello", "Hello! Yes?", "What?")]
    for rows in (by_chance, by_chance[:1], by_chance[1:]):
        assert pairs("question", *rows) == pairs("prompt", *rows)
    repeated = [("2 + 2?", "2 + 2? It is 4", "2 + 2? It is 5"), ("Sky? ", "Sky? Blue", "Sky? Red")]
    assert pairs("question", *repeated) == pairs(
        "prompt", ("2 + 2?", " It is 4", " It is 5"), ("Sky?", " Blue", " Red")
    )


def test_a_column_that_first_appears_late(read, monkeypatch, tmp_path):
    monkeypatch.setattr("halotune.dataloaders.readers.locations.FIRST_ROWS", 2)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [*PAIRS[:2], PAIRS[2] | {"note": "Be brief."}])
    for _ in ("read", "cached"):
        assert read("dpo", path).job.data.unused_columns == ["note"]
    assert "Be brief." in read("dpo", path, {"columns.system": "note"}).rows[-1].prompt


def test_a_split_column_that_only_test_rows_have(read):
    assert read("dpo", [*PAIRS[:2], PAIRS[2] | {"split": "test"}]).report["test"]["pairs"] == 1


def test_unrated_rows_are_dropped_and_counted(read, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,label\nQ,0,good\nQ,1,\nQ,2, \n")
    cases = [
        tmp_path / "a.csv",
        rated("label", True, None, float("nan")),
        rated("score", 5, None, ""),
        [{"prompt": "Q", "completion": "1"}, *rated("label", True, None)],
        [{"prompt": "Q", "completions": ["0", "1", "2"], "scores": [5, None, None]}],
    ]
    for rows in cases:
        found = read("kto", rows, {"labels.threshold": 4})
        assert labelled_replies(found) == [("0", True)] and found.report["train"]["dropped"] == {"unrated": 2}
    assert read("dpo", a_against_b(1, None)).report["train"]["dropped"] == {"unrated": 1}


def test_unrated_rows_can_be_labelled_and_sampled(run_mode, llama, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(prompt, completion):\n    return int(completion)\n")
    rows = [row | {"prompt": f"Q{row['completion']}"} for row in rated("label", True, None)]
    run = run_mode("label", rows, {"loss": "kto", "labeler.function": f"{tmp_path}/reward.py:reward"})
    assert run.summary["samples"] == 2
    rows.append({"question": "Q2", "answer": 4})
    run = run_mode("sample", rows, {"model": "hf", "model.name_or_path": llama, "max_new_tokens": 1})
    assert run.summary["prompts"] == 3


def a_against_b(*labels):
    return [{"prompt": "Q", "output_A": "A", "output_B": "B", "label": label} for label in labels]


FOR_STARS = [{"labels.threshold": 4}, {"labels.desirable": [4, 5], "labels.undesirable": [0, 1, 2]}]


@pytest.mark.parametrize("settings", FOR_STARS)
def test_settings_for_ratings_leave_other_datasets_labels_alone(read, tmp_path, capsys, settings):
    files = {
        "stars": rated("label", 1, 5),
        "all low": rated("label", 1, 1),
        "binary": rated("label", 1, 0),
        "pairs": a_against_b(1, 0, "A", "b"),
        "all A": a_against_b(1),
    }
    paths = [tiny.write_jsonl(tmp_path / f"{name.replace(' ', '_')}.jsonl", rows) for name, rows in files.items()]
    found = labelled_replies(read("kto", [], {"datasets": paths} | settings))
    assert [good for _, good in found[:6]] == [False, True, False, False, True, False]
    assert [reply for reply, good in found[6:] if good] == [*"ABABA"]
    output = capsys.readouterr().out
    assert "binary.jsonl: labels.* does not fit 'label'" in output and "stars.jsonl" not in output
    assert labelled_replies(read("dpo", a_against_b(1), settings))[0] == ("A", True)


def test_a_pairs_own_scale_is_mapped_and_another_datasets_is_not(read, refused):
    for labels, settings in [
        ((0, 1), {"labels.desirable": [0], "labels.undesirable": [1]}),
        ((1, 2), {"labels.desirable": [1], "labels.undesirable": [2]}),
        ((7, 1), {"labels.threshold": 4}),
    ]:
        assert [reply for reply, good in labelled_replies(read("dpo", a_against_b(*labels), settings)) if good] == [
            "A",
            "B",
        ]
    assert "2 is not a label" in refused("dpo", a_against_b(1, 2), {"labels.threshold": 4})


def test_huge_integers_and_nan_in_unused_columns(read, tmp_path):
    rows = [row | {"id": 2**64 - 1, "cost": float("nan")} for row in BINARY]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read("kto", tmp_path / "a.json").rows == read("kto", BINARY).rows
