"""Real datasets, tools and reasoning, the report and mode=check."""

import json
import re
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.dataloaders.test_formats import BINARY, PAIRS, bot, gpt, human, user
from tests.support import tiny
from tests.support.runs import PLAINLY
from tests.support.templates import STYLES

needs_shared = pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs ../shared")

SERVES = {
    "formats/alpaca.json": (200, ["sft"]),
    "formats/sharegpt-tools.json": (50, ["sft"]),
    "formats/binary-messages.json": (150, ["sft", "kto"]),
    "formats/sharegpt-pairs.json": (150, ["sft", "dpo", "kto"]),
    "formats/openai-pairs.jsonl": (100, ["sft", "dpo", "kto"]),
    "hh-rlhf/harmless-base/test.jsonl.gz": (300, ["sft", "dpo", "kto"]),
}


@needs_shared
@pytest.mark.parametrize(("name", "loss"), [(name, loss) for name, (_, losses) in SERVES.items() for loss in losses])
def test_each_shared_file_trains_and_every_row_is_counted(train, name, loss):
    n_rows, losses = SERVES[name]
    mode = "train" if loss == losses[-1] else "check"
    run = train(loss, tiny.SHARED / name, PLAINLY | {"mode": mode, "n_examples": 4, "max_truncated": 1})
    report = run.json("data_report.json")["train"]
    assert (
        report["examples"] / (2 if loss == "kto" and "dpo" in losses else 1) + sum(report["dropped"].values()) == n_rows
    )
    assert sum(count for reason, count in report["dropped"].items() if reason != "undesirable") <= 1
    if "binary" in name:
        assert (report["desirable"], report["undesirable"] or report["dropped"]["undesirable"]) == (78, 72)


@needs_shared
def test_oasst(read, train, parse):
    folder = tiny.SHARED / "oasst1"
    assert parse(f"oasst@{folder}") == parse(folder)
    found = read("dpo", f"oasst@{folder}", {"max_truncated": 1})
    for side, name in (("train", "train"), ("test", "validation")):
        rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        replies = [row for row in rows if row["role"] == "assistant"]
        assert found.report[side]["pairs"] == sum(bool(row["rank"]) for row in replies)
        assert found.report[side]["dropped"] == {"unranked": sum(row["rank"] is None for row in replies)}
    assert train("kto", folder, {"n_examples": 4, "n_eval_examples": 2, "max_truncated": 1}).steps


def test_oasst_prefers_rank_0_and_leaves_out_deleted_replies(read):
    def message(name, parent, role, rank=None, deleted=False):
        return {
            "message_id": name,
            "parent_id": parent,
            "text": name,
            "role": role,
            "lang": "en",
            "rank": rank,
            "deleted": deleted,
        }

    replies = [("worst", 2, False), ("best", 0, False), ("gone", 1, True), ("unranked", None, False)]
    found = read(
        "dpo", [message("Q", None, "prompter"), *(message(name, "Q", "assistant", *rest) for name, *rest in replies)]
    )
    assert [(row.reply[:4], row.desirable) for row in found.rows] == [("best", True), ("wors", False)]
    assert found.report["train"]["dropped"] == {"deleted": 1, "unranked": 1}


def test_shp_keeps_five_clear_pairs_a_post(read):
    rows = [
        {
            "post_id": "p",
            "history": "Q",
            "human_ref_A": f"A{i}",
            "human_ref_B": "B",
            "score_A": score,
            "score_B": 10,
            "labels": 1,
        }
        for i, score in enumerate([19, 20, 30, 40, 50, 60, 70])
    ]
    found = read("dpo", rows)
    assert [row.reply[:2] for row in found.rows if row.desirable] == ["A1", "A2", "A3", "A4", "A5"]
    assert found.report["train"]["dropped"] == {"score_ratio_below_2": 1, "over_5_pairs_a_post": 1}


def test_ultrafeedback_has_its_own_split_names_and_drops_ties_and_datasets_mix(read, tmp_path):
    import datasets

    rows = [
        pair | {"score_chosen": 8.0, "score_rejected": score}
        for pair, score in zip(PAIRS, (8.0, 3.0, 7.5), strict=True)
    ]
    splits = {"train_prefs": rows, "test_prefs": rows[1:2], "train_sft": rows[:1]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in splits.items()}).save_to_disk(
        tmp_path / "uf"
    )
    mixed = [f"ultrabin@{tmp_path / 'uf'}", "sample", tiny.write_jsonl(tmp_path / "more.jsonl", BINARY)]
    report = read("kto", [], {"datasets": mixed}).report
    assert (report["train"]["examples"], report["train"]["dropped"], report["test"]["pairs"]) == (410, {"tie": 1}, 41)


def test_halos_feedback_marks_its_own_test_rows(read):
    found = read(
        "kto", [row | {"split": "test" if i < 2 else "train"} for i, row in enumerate(BINARY)], {"test_fraction": 0.5}
    )
    assert found.rows == read("kto", BINARY[2:]).rows and found.report["test"]["examples"] == 2


def test_alpacas_input_system_and_history(parse):
    row = {
        "instruction": "Add.",
        "input": "1 and 2",
        "output": "3",
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
    }
    turns = [{"role": "system", "content": "Be brief."}, user("Hi"), bot("Hello"), user("Add.\n\n1 and 2")]
    assert parse([row]) == parse([{"prompt": turns, "completion": "3"}])


def test_strings_without_a_prompt_column_are_split_between_words(read):
    found = read("dpo", [{"chosen": "The sky is blue.", "rejected": "The sky is black."}], {"template": "plain"})
    assert [(row.prompt, row.reply) for row in found.rows] == [
        ("The sky is", f" {word}.<|im_end|>") for word in ("blue", "black")
    ]


def test_a_turn_of_weight_0_is_not_scored(read):
    (row,) = read(
        "sft", [{"messages": [user("A"), bot("One"), user("B"), bot("Two") | {"weight": 0}, user("C"), bot("Three")]}]
    ).rows
    assert row.reply == "One<|im_end|>\nThree<|im_end|>\n" and "Two" in row.prompt


WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
WITH_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}" + tiny.CHATML.replace(
    "m.content +", "m.content + (m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else '') +"
)


def openai_chat(tool, arguments):
    call = {"type": "function", "function": {"name": tool["name"], "arguments": json.dumps(arguments)}}
    turns = [
        user("Well?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Fine"},
        bot("Good."),
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": tool}]}


@pytest.mark.parametrize(
    "template", [WITH_TOOLS, STYLES["chatml"], STYLES["llama3"], STYLES["mistral"], STYLES["qwen3"]], ids=range(5)
)
def test_each_prompt_holds_its_own_tools_and_calls_are_scored(read, tmp_path, template):
    (tmp_path / "template.jinja").write_text(template)
    chosen = {"template": tmp_path / "template.jinja"}
    rows = [openai_chat(WEATHER, {"city": "Oslo"}), openai_chat(CLOCK, {"zone": "UTC"})]
    first, second = read("sft", rows, chosen).rows
    assert json.dumps(WEATHER) in first.prompt and "zone" not in first.prompt and json.dumps(CLOCK) in second.prompt
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in first.reply and "Good." in first.reply
    assert "Fine" in first.prompt and "Fine" not in first.reply
    assert ("<tool_call>" in first.reply) == (template != WITH_TOOLS)


def test_tools_are_the_same_from_parquet_and_sharegpt(parse, tmp_path):
    import datasets

    rows = [openai_chat(WEATHER, {"city": "Oslo"}), openai_chat(CLOCK, {"zone": "UTC"})]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "tools.parquet")
    assert parse(tmp_path / "tools.parquet") == parse(rows)
    call = {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})}
    sharegpt = {
        "conversations": [human("Well?"), call, {"from": "observation", "value": "Fine"}, gpt("Good.")],
        "tools": json.dumps([WEATHER]),
    }
    assert parse([sharegpt]) == parse(rows[:1])


@pytest.mark.parametrize(
    ("style", "expected"), [("qwen3", "<think>Hmm.</think>Yes."), ("gemma", "<think>\nHmm.\n</think>\n\nYes.")]
)
def test_reasoning_is_scored_whether_or_not_the_template_knows_it(read, tmp_path, style, expected):
    (tmp_path / "template.jinja").write_text(STYLES[style])
    s1k = {"question": "Well?", "deepseek_thinking_trajectory": "Hmm.", "deepseek_attempt": "Yes."}
    for row in ({"messages": [user("Well?"), bot("Yes.") | {"reasoning": "Hmm."}]}, s1k):
        assert read("sft", [row], {"template": tmp_path / "template.jinja"}).rows[0].reply == f"{expected}<|im_end|>\n"


def test_duplicates_and_contradictions_are_kept_and_counted(read):
    flipped = PAIRS[1] | {"chosen": PAIRS[1]["rejected"], "rejected": PAIRS[1]["chosen"]}
    for loss, rows in (
        ("dpo", [*PAIRS, PAIRS[0], PAIRS[0], flipped]),
        ("kto", [*BINARY[:3], BINARY[0], BINARY[0], BINARY[1] | {"label": True}]),
    ):
        report = read(loss, rows).report["train"]
        assert (report["examples"], report["duplicates"], report["contradictory"]) == (6, 2, 1)


def test_a_share_of_one_class_is_kept_and_the_weights_are_explained(train, capsys):
    def output_of(settings):
        run = train("kto", "sample", {"mode": "check"} | settings)
        return run.json("data_report.json"), capsys.readouterr().out

    report, output = output_of({"frac_unique_desirable": 0.1})
    assert (report["train"]["desirable"], report["train"]["dropped"], report["test"]["desirable"]) == (
        20,
        {"frac_unique_desirable": 180},
        40,
    )
    assert "5.5 for 20 desirable rows and 0.55 for 200 undesirable, so that both" in output and "advises" not in output
    assert "advises" in output_of({"loss.desirable_weight": 2, "loss.undesirable_weight": 1})[1]
    assert "only one class" in output_of({"frac_unique_undesirable": 0})[1]


TEXTS = st.sampled_from(["", " ", "a", "b", "<|im_end|>", "a long reply " * 30])


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    st.lists(st.tuples(st.sampled_from(["", "p", "q", "r" * 200]), TEXTS, st.booleans()), max_size=20),
    st.sampled_from(["sft", "kto"]),
)
def test_every_row_is_trained_once_an_epoch_or_held_out_or_counted_as_dropped(read, rows, loss):
    rows = [dict(zip(BINARY[0], row, strict=True)) for row in [*rows, ("kept", "a", True)]]
    found = read(
        loss,
        rows,
        {
            "test_fraction": 0.2,
            "shuffle": True,
            "model.batch_size": 3,
            "model.max_length": 64,
            "max_truncated": 1,
            "seed": 2,
        },
    )
    assert sum(side["examples"] + sum(side["dropped"].values()) for side in found.report.values()) == len(rows)
    trained = Counter(row for step in found.job.data.sampler for row in step.rows.tolist())
    assert set(trained.values()) == {1} and len(trained) == found.report["train"]["examples"]
    assert found.report["test"]["shared_prompts"] == 0


def test_the_writers_batch_size_does_not_change_the_tokens(read, monkeypatch, tmp_path):
    expected = read("kto", "sample").rows
    monkeypatch.setenv("HALOTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("halotune.dataloaders.store.writer.BATCH_BYTES", 700)
    assert read("kto", "sample").rows == expected


def test_check_shows_what_would_be_trained_and_loads_no_weights(train, capsys, monkeypatch):
    rows = [PAIRS[0] | {"chosen": "Bond\x1b[2J", "note": 1}, *PAIRS[1:], PAIRS[0] | {"rejected": ""}]
    settings = PLAINLY | {"exp_name": "mine", "model.batch_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", None)
        run = train("dpo", rows, settings | {"mode": "check"})
    output = capsys.readouterr().out
    assert "<|im_start|>user\nAgent?<|im_end|>\n<|im_start|>assistant\n⟦Bond\\x1b[2J<|im_end|>\n⟧" in output
    assert all(
        text in output
        for text in ("3 examples", "1 dropped for empty_reply", "2 steps", "Replies: median", "not used: 'note'")
    )
    assert 30 < int(re.search(r"saves (\d+)%", output)[1]) < 60
    report = run.json("data_report.json")
    assert train("dpo", rows, settings).json("data_report.json") == report
