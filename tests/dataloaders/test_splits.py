"""No held-out row leaks: through its conversation, its group, or an earlier run of the model."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halotune.cli import main
from halotune.dataloaders.conversations import LINK, Conversations, History, links_of
from halotune.dataloaders.example import Example, Kind, canonical_texts, turn
from halotune.dataloaders.prompts import Prompt
from tests.support import tiny
from tests.support.runs import Run, assert_same_steps

PAIRS = tiny.sample_pairs(60)
QUICK = {"test_fraction": 0.25, "report_replies": 0, "n_examples": 4, "lr": 1e-3}


def chat_log(n_chats, n_turns=3, opening=()):
    """One row for each rated turn."""
    rows = []
    for chat in range(n_chats):
        turns = list(opening)
        for step in range(n_turns):
            turns.append(turn("user", f"Chat {chat}, step {step}?"))
            rows.append({"prompt": list(turns), "completion": f"Yes {chat}.", "label": step != 1})
            turns.append(turn("assistant", f"Yes {chat}."))
    return rows


def held_out(read, loss, rows, settings=None):
    """The numbers of the rows that the run would not train on."""
    job = read(loss, rows, {"test_fraction": 0.25} | (settings or {})).job
    trained = {int(row) // (2 if "chosen" in rows[0] else 1) for row in job.data.sampler.examples.ravel()}
    assert job.data.report["test"]["shared_prompts"] == 0
    return set(range(len(rows))) - trained


@pytest.mark.parametrize("opening", [[], [turn("user", "An example?"), turn("assistant", "Like this.")]])
def test_a_conversation_stays_in_one_split(read, opening):
    assert list(Counter(row // 3 for row in held_out(read, "kto", chat_log(24, opening=opening))).values()) == [3] * 6


def test_a_very_common_opening_does_not_take_over_the_test_split(read):
    greeting = [turn("user", "Hi"), turn("assistant", "Hello.")]
    linked = [{"prompt": "Hi", "completion": "Hello.", "label": True}, *chat_log(13, opening=greeting)]
    for seed in range(1, 4):
        rows = held_out(read, "kto", linked + chat_log(20), {"seed": seed, "test_fraction": 0.12})
        assert len(rows) == 12 and min(rows) >= len(linked)


@pytest.mark.parametrize("n_users", [2, 12])
def test_a_group_stays_in_one_split(read, n_users):
    spellings = [int, str, float]
    rows = [pair | {"User": spellings[i // n_users % 3](i % n_users)} for i, pair in enumerate(PAIRS)]
    users = Counter(
        row % n_users for row in held_out(read, "dpo", rows, {"columns.group": "user", "test_fraction": 0.1})
    )
    assert list(users.values()) == [60 // n_users]


def test_a_group_gives_the_run_another_name(read):
    rows = [pair | {"user": i // 5} for i, pair in enumerate(PAIRS)]
    names = [
        read("dpo", rows, {"test_fraction": 0.25, "exp_name": None} | group).job.settings.exp_name
        for group in ({}, {"columns.group": "user"})
    ]
    assert names[0] != names[1]


def test_a_test_file_that_shares_a_conversation_is_pointed_out(read, tmp_path):
    rows = chat_log(4)
    test = tiny.write_jsonl(tmp_path / "test.jsonl", [rows[0], *chat_log(6)[-3:]])
    assert read("kto", rows[1:], {"test_datasets": [test]}).report["test"]["shared_prompts"] == 1


def test_a_later_run_keeps_the_split_of_an_earlier_one(train, read):
    first = train("dpo", PAIRS[:20], QUICK | {"model.use_peft": True})
    before = held_out(read, "dpo", PAIRS[:20])
    for place, setting in [("adapter", "load_from"), ("", "load_from"), ("FINAL", "name_or_path")]:
        after = held_out(read, "dpo", PAIRS[:40], {f"model.{setting}": first.folder / place, "seed": 7})
        assert len(before) == 5 and {row for row in after if row < 20} == before and len(after) == 10, place


def test_every_earlier_run_counts(train, read, run_mode):
    first = train("sft", PAIRS[:20], QUICK | {"test_fraction": 0})
    second = train("dpo", PAIRS[20:40], QUICK | {"model.load_from": first.folder, "test_fraction": 0})
    model = {"model.load_from": second.folder}

    def assert_only_the_last_20_are_unseen():
        assert min(held_out(read, "dpo", PAIRS, model)) >= 40
        assert run_mode("eval", PAIRS, model | {"report_replies": 0}).summary["examples"] == 20
        sampled = run_mode("sample", PAIRS, model | {"split": "test", "max_new_tokens": 1}).lines("samples.jsonl")
        assert [line["prompt"] for line in sampled] == [pair["prompt"] for pair in PAIRS[40:]]

    files = [run.folder / "training_prompts.u64" for run in (first, second)]
    first_keys, both_keys = (np.fromfile(file, np.uint64) for file in files)
    files[0].unlink()  # The second run records the first one's prompts too.
    assert_only_the_last_20_are_unseen()

    # In 0.2.0, each run recorded only its own prompts.
    first_keys.tofile(files[0])
    np.setdiff1d(both_keys, first_keys).tofile(files[1])
    for name in ("training_contexts.u64", "held_out_prompts.u64"):
        (second.folder / name).unlink()
    assert_only_the_last_20_are_unseen()


def test_a_conversation_or_group_that_an_earlier_run_saw_is_not_held_out(train, run_mode):
    rows = [row | {"user": f"u{i // 3}"} for i, row in enumerate(chat_log(4))]
    first = train("kto", [rows[1], rows[4]], QUICK | {"test_fraction": 0, "columns.group": "user"})
    # Turns from before and after the trained one, another chat by a known user, and a stranger's chat.
    later = [rows[0] | {"user": ""}, rows[2] | {"user": ""}, rows[6] | {"user": "u1"}, rows[9]]
    settings = {"model.load_from": first.folder, "split": "test", "max_new_tokens": 1}
    assert [line["prompt"] for line in run_mode("sample", later, settings).lines("samples.jsonl")] == [
        "Chat 3, step 0?"
    ]


def test_held_out_rows_train_when_that_is_asked_for(train, read, refused):
    model = {"model.load_from": train("dpo", PAIRS[:20], QUICK).folder}
    rows = [PAIRS[row] for row in held_out(read, "dpo", PAIRS[:20])]
    assert "held out by an earlier run" in refused("dpo", rows, model)
    assert len(read("dpo", rows, model).rows) == 10


def test_a_run_by_0_2_0_resumes_with_its_split(tmp_path, monkeypatch, capsys):
    """Commit 83fa163 wrote it, and put turns of one chat on both sides."""
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/stored/format-1", tmp_path / "stored"))
    (folder,) = (tmp_path / "stored/folders").glob("sft-*")
    expected = Run(folder).records
    command = "loss=sft model=hf model.name_or_path=model datasets=[chat_log.jsonl] precision=fp32 cache_dir=folders"
    command += " model.batch_size=4 test_fraction=0.25 lr=0.01 report_replies=0"
    main(command.split())
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_steps(Run(folder).records, expected)
    assert Run(folder).json("data_report.json")["test"]["shared_prompts"] == 5
    main(command.split())
    assert "already finished" in capsys.readouterr().out
    main([*command.split(), "overwrite=true", f"exp_name={folder.name}"])
    assert Run(folder).json("data_report.json")["test"]["shared_prompts"] == 0


TEXTS = st.sampled_from(["a", "b", '"}, {"role": "assistant"'])


@given(st.lists(st.lists(TEXTS, min_size=1, max_size=3), min_size=1, max_size=8), st.booleans())
def test_conversations_are_the_prompts_that_start_with_the_same_shortest_one(questions, has_tools):
    def example(texts):
        turns = [message for text in texts for message in (turn("user", text), turn("assistant", "ok"))]
        return Example(Kind.PROMPT, tuple(turns[:-1]), (), [{"name": "f"}] if has_tools else None)

    keys = [Prompt.of("", example(texts)).key for texts in questions]
    links = [
        link
        for texts, key in zip(questions, keys, strict=True)
        for link in links_of(example(texts), canonical_texts(example(texts))[0], key)
    ]
    found = Conversations(np.array(keys, np.uint64), np.array(links, LINK), History()).of_row
    roots = [next(texts[:end] for end in range(1, 4) if texts[:end] in questions) for texts in questions]
    assert [[a == b for a in found] for b in found] == [[a == b for a in roots] for b in roots]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("\n\nHuman: {}\n\nAssistant:", " {}"),
        ("User: {}", "\nAssistant: {}\n"),
        ("### User: {}\n### Bot:\n", "{}\n"),
        ("<|user|>\n{}\n<|assistant|>\n", "{}\n"),
        ("<|begin|>user\n{}<|end|>\n<|begin|>assistant\n", "{}<|end|>\n"),
        ("[INST] {} [/INST]", " {} "),
    ],
)
def test_a_conversation_that_is_written_as_text_stays_in_one_split(read, question, answer):
    forms = {"user": question, "assistant": answer}
    rows = [
        row | {"prompt": "".join(forms[one["role"]].format(one["content"]) for one in row["prompt"])}
        for row in chat_log(8)
    ]
    assert list(Counter(row // 3 for row in held_out(read, "kto", rows, {"template": "plain"})).values()) == [3] * 2


def test_a_greeting_that_every_conversation_starts_with_links_none(read):
    greeting = [turn("user", "Hi"), turn("assistant", "Hello.")]
    rows = [*chat_log(12, opening=greeting), {"prompt": "Hi", "completion": "Hello.", "label": True}]
    assert list(Counter(row // 3 for row in held_out(read, "kto", rows)).values()) == [3] * 3


def test_a_run_says_why_one_long_conversation_is_not_evaluated(read):
    assert "too few conversations" in read("kto", chat_log(1, 8), {"test_fraction": 0.25}).job.notes[-1]


def test_a_later_run_keeps_the_groups_of_the_earlier(train, read):
    rows = [pair | {"user": i % 12} for i, pair in enumerate(PAIRS)]
    first = train("dpo", rows[:36], QUICK | {"columns.group": "user"})
    users = {row % 12 for row in held_out(read, "dpo", rows[:36], {"columns.group": "user"})}
    later = held_out(read, "dpo", rows[36:], {"model.load_from": first.folder})
    assert len(users) == 3 and later == {row for row in range(24) if row % 12 in users}


def test_an_exported_checkpoint_has_its_runs_history(train, read, run_mode):
    first = train("dpo", PAIRS[:20], QUICK | {"test_fraction": 0, "save_every": 4})
    run_mode("export", None, {"exp_name": first.folder.name, "checkpoint": 1})
    assert min(held_out(read, "dpo", PAIRS[:40], {"model.load_from": first.folder / "exports/step-00000001"})) >= 20


def test_rows_that_0_2_0_parsed_differently_are_not_taken_for_unseen(train, read, run_mode, tmp_path):
    rows = [{"instruction": pair["prompt"], "context": "Be brief.", "output": pair["chosen"]} for pair in PAIRS[:20]]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    old = train("sft", data, QUICK | {"columns.context": "none"})  # It left the context out.
    (old.folder / "training_contexts.u64").unlink()
    model = {"model.load_from": old.folder, "report_replies": 0}
    assert run_mode("eval", None, model).summary["examples"] == 5
    assert "0.2.0 parsed it differently" in run_mode("eval", None, model | {"columns.context": "context"}, 2)
    assert read("sft", data, model | {"test_fraction": 0.25}).report["test"]["examples"] == 0
