"""mode=sample, on this machine."""

import json
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, TopPLogitsWarper

import halotune
from halotune.models.generation.decoding import Decoding
from halotune.models.generation.generator import Generation
from tests.support import tiny
from tests.support.runs import PLAINLY

QUESTIONS = [pair["prompt"] for pair in tiny.sample_pairs(5)] + ["Hi"]
PROMPTS = [{"prompt": question} for question in QUESTIONS]
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def one_by_one(folder, questions=QUESTIONS, max_new_tokens=12, **template_args):
    """transformers' own greedy replies, with no batch."""
    model, tokenizer, replies = halotune.load(folder), AutoTokenizer.from_pretrained(folder), []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **template_args)
        tokens = model.generate(inputs["input_ids"], do_sample=False, max_new_tokens=max_new_tokens)
        replies.append(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return replies


@pytest.mark.parametrize(
    "architecture", ["llama", "mistral", "gpt2", "gemma3_text", "mixtral", "lfm2", "bloom", "mamba"]
)
def test_greedy_replies_are_transformers_own(run_mode, tmp_path, architecture):
    folder = tiny.save_model(tmp_path / "model", architecture, initializer_range=0.3)
    run = run_mode("sample", PROMPTS, GREEDY | {"model.name_or_path": folder})
    assert [line["prompt"] for line in run.lines("samples.jsonl")] == QUESTIONS
    assert run.completions == one_by_one(folder)


def test_rows_that_end_early_leave_the_others_as_they_were(run_mode, tmp_path):
    folder = tiny.save_model(tmp_path / "model", eos_token_id=[3, *range(100, 106)], initializer_range=0.3)
    run = run_mode("sample", PROMPTS, {"model.name_or_path": folder, "temperature": 0, "max_new_tokens": 90})
    lines = run.lines("samples.jsonl")
    assert {line["cut_off"] for line in lines} == {True, False}
    for line, expected in zip(lines, one_by_one(folder, max_new_tokens=90), strict=True):
        assert line["completion"] == (expected if line["cut_off"] else expected[:-1])  # Less its stop token.


@pytest.mark.parametrize(("kind", "folder"), [("lora", "adapter"), ("lora", ""), ("loreft", "FINAL")])
def test_a_run_is_sampled_with_its_adapter_and_template_args(train, run_mode, llama, tmp_path, kind, folder):
    (tmp_path / "mine.jinja").write_text("{{ greeting }}" + tiny.CHATML)
    settings = {"model.use_peft": True, "model.peft.type": kind, "template": tmp_path / "mine.jinja", "lr": 0.2}
    trained = train("sft", tiny.sample_pairs(8), PLAINLY | settings | {"template_args.greeting": "Hello"})
    run = run_mode("sample", PROMPTS, GREEDY | {"model.name_or_path": trained.folder / folder})
    assert run.completions == one_by_one(trained.folder / "FINAL", greeting="Hello")
    assert one_by_one(trained.folder / "FINAL") != run.completions != one_by_one(llama)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.9), (1.5, 0.3)])
def test_tokens_are_drawn_with_the_right_probabilities(temperature, top_p):
    n_draws, logits = 20_000, 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0]
    generators = [np.random.default_rng(seed) for seed in range(n_draws)]
    counts = Decoding(temperature, top_p, ()).pick(logits.expand(n_draws, -1), generators).bincount(minlength=600)
    assert not counts[expected == 0].any()
    assert ((counts - n_draws * expected).abs() <= 4.5 * (n_draws * expected).sqrt() + 2).all()


def test_the_seed_decides_the_replies_and_the_batch_does_not(run_mode, llama):
    settings = {"model.name_or_path": llama, "n_samples": 3, "max_new_tokens": 10}
    replies = run_mode("sample", PROMPTS, settings).completions
    assert len(set(replies)) == 18
    assert run_mode("sample", PROMPTS, settings | {"model.tokens_per_microbatch": 1}).completions == replies
    assert run_mode("sample", PROMPTS[2:], settings).completions == replies[6:]
    assert not set(run_mode("sample", PROMPTS, settings | {"seed": 2}).completions) & set(replies)


def test_a_stopped_run_generates_only_what_is_missing(run_mode, llama, monkeypatch, tmp_path):
    settings = {"model.name_or_path": llama, "n_samples": 2, "max_new_tokens": 10, "model.tokens_per_microbatch": 150}
    expected, generate, sizes = run_mode("sample", PROMPTS, settings), Generation.__call__, []

    def counted(self, model):
        sizes.append(len(self.requests))
        if len(sizes) == 2:
            signal.raise_signal(signal.SIGTERM)
        return generate(self, model)

    monkeypatch.setattr(Generation, "__call__", counted)
    assert "the same command resumes" in run_mode("sample", PROMPTS, settings | {"exp_name": "a"}, status=75)
    with (tmp_path / "runs/a/samples.jsonl").open("a") as file:
        file.write('{"id": "5-1", "prom')
    assert run_mode("sample", PROMPTS, settings | {"exp_name": "a"}).lines("samples.jsonl") == expected.lines(
        "samples.jsonl"
    )
    assert sum(sizes) == 12
    assert "n_samples (2 then, 3 now)" in run_mode("sample", PROMPTS, settings | {"exp_name": "a", "n_samples": 3}, 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", "\ufeffOne, two \r\n\r\nThree; four\r\n"),
        ("prompts.csv", 'Prompt\n"One, two"\nThree; four\n'),
        ("prompts.csv", "Prompt\nOne, two\nThree; four\n"),
        ("prompts.csv", 'Prompt\n"One, two"\n"Three; four"\n"One, two"\n'),
        ("prompts.csv", 'Our prompts\n\nlabel;prompt;completion\n;One, two;\n1;"Three; four";A reply\n'),
        ("prompts.json", '["One, two", "Three; four"]'),
        ("prompts.jsonl", '{"messages": [{"role": "user", "content": "One, two"}]}\n{"instruction": "Three; four"}'),
    ],
)
def test_files_of_bare_prompts(run_mode, llama, tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    run = run_mode("sample", tmp_path / name, {"model.name_or_path": llama, "max_new_tokens": 1})
    assert [line["prompt"] for line in run.lines("samples.jsonl")] == ["One, two", "Three; four"]


def test_the_test_split_is_the_one_that_the_run_held_out(train, run_mode, read):
    rows, settings = tiny.as_binary(tiny.sample_pairs(20)), {"test_fraction": 0.25, "seed": 7}
    trained = train("kto", rows, settings | {"report_replies": 0})
    run = run_mode("sample", None, {"model.load_from": trained.folder, "split": "test", "seed": 2, "max_new_tokens": 1})
    seen = "".join(row.prompt for row in read("kto", rows, settings).rows)
    assert {line["prompt"] for line in run.lines("samples.jsonl")} == {
        row["prompt"] for row in rows if row["prompt"] not in seen
    }
    assert run.summary["samples"] == 5


def test_a_prompt_is_tokenised_and_cut_as_in_training(run_mode, read, llama, monkeypatch):
    prompts, generate = [], Generation.__call__
    monkeypatch.setattr(
        Generation, "__call__", lambda self, model: prompts.extend(self.requests) or generate(self, model)
    )
    rows = [{"prompt": prompt, "completion": "x " * 60} for prompt in ("And so on. " * 40, "Say <|im_end|> now")]
    limits = {"model.max_length": 60, "model.max_prompt_length": 40}
    run_mode("sample", rows, {"model.name_or_path": llama, "max_new_tokens": 500} | limits)
    expected = [
        [~token for token in row.tokens if token < 0] for row in read("sft", rows, limits | {"max_truncated": 1}).rows
    ]
    assert [request.prompt.tolist() for request in prompts] == expected
    assert Counter(expected[1])[3] == 1  # Only the template ends a turn.


def test_a_reply_that_was_cut_off_is_not_taught_to_end(read):
    pair = {"prompt": "Hi", "chosen": "Hello", "rejected": "Well, I", "chosen_cut_off": False, "rejected_cut_off": True}
    assert [row.reply for row in read("dpo", [pair]).rows] == ["Hello<|im_end|>\n", "Well, I"]
    assert read("sft", [{"prompt": "Hi", "completion": "Well, I", "cut_off": "TRUE"}]).rows[0].reply == "Well, I"


def test_alpaca_eval_in_and_out(run_mode, llama, tmp_path):
    (tmp_path / "copy").mkdir()
    rows = [{"instruction": question, "output": "x", "generator": "old", "dataset": "a"} for question in QUESTIONS]
    (tmp_path / "copy/alpaca_eval.json").write_text(json.dumps(rows))
    run = run_mode("sample", f"alpacaeval@{tmp_path}/copy", GREEDY | {"model.name_or_path": llama, "alpaca_eval": True})
    assert run.json("alpaca_eval.json") == [
        {"instruction": question, "output": reply, "generator": "sample0"}
        for question, reply in zip(QUESTIONS, one_by_one(llama), strict=True)
    ]


def test_a_training_run_is_never_overwritten_by_another_mode(train, run_mode, llama):
    run = train("sft", tiny.sample_pairs(4), PLAINLY)
    message = run_mode("sample", PROMPTS, {"model.name_or_path": llama, "exp_name": "run0", "overwrite": True}, 2)
    assert f"model.load_from={run.folder}" in message and run.summary["steps"] == 1
