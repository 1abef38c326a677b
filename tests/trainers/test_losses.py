"""The whole family: each loss against its paper, in every way of running, and on a planted preference."""

import copy
import re
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import halotune
from halotune.trainers.engine.engine import Engine
from tests.support import formulas, plain, tiny
from tests.support.processes import run_together
from tests.support.runs import PLAINLY, assert_same_steps, assert_same_weights

LOSSES = sorted(path.stem for path in (tiny.ROOT / "config" / "loss").glob("*.yaml"))
PAIRS = tiny.sample_pairs(12)


def assert_equal(run, model, steps):
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 2e-6


@pytest.mark.parametrize(
    ("loss", "sft_weight"), [*((loss, 0) for loss in formulas.PAIRED), ("dpo", 0.3), ("kto-zero", 0.3)]
)
def test_losses_on_pairs_equal_their_formulas(train, llama, loss, sft_weight):
    run = train(loss, PAIRS, PLAINLY | {"model.batch_size": 8 if "kto" in loss else 4, "loss.sft_weight": sft_weight})
    assert_equal(run, *plain.train(llama, partial(formulas.on_pairs, loss, sft_weight=sft_weight), PAIRS, 4, 0.05))


SCORED = [
    {"prompt": pair["prompt"], "completions": [pair["chosen"], pair["rejected"], "Yes."], "scores": scores}
    for pair, scores in zip(PAIRS, [[3, -1, 0.5], [0.1, 0.1, 0.1], [2, 0, 0], [1, 5, 2]] * 2, strict=False)
]


@pytest.mark.parametrize("sequence_level", [True, False])
def test_grpo_equals_its_formula(train, llama, sequence_level):
    run = train("grpo", SCORED, PLAINLY | {"model.batch_size": 6, "loss.sequence_level": sequence_level})
    formula = partial(formulas.on_scores, partial(formulas.grpo, sequence_level=sequence_level))
    assert_equal(run, *plain.train(llama, formula, SCORED, 2, 0.05))


def test_ppo_equals_its_formula(train, llama):
    run, model = train("ppo", SCORED, PLAINLY | {"model.batch_size": 6, "lr": 1}), plain.load(llama)
    model.critic = torch.nn.Linear(32, 1)
    for weight in model.critic.parameters():
        torch.nn.init.zeros_(weight)
    model, steps = plain.train(llama, partial(formulas.on_scores, formulas.ppo), SCORED, 2, 1, model=model)
    torch.testing.assert_close(load_file(run.folder / "value_head.safetensors")["weight"], model.critic.weight[0].data)
    assert model.critic.weight.abs().max() > 1e-3
    del model.critic
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 2e-5  # This rate is twenty times the others.


def test_humanline_clamps_token_ratios_against_the_policy_of_one_update_before(train, llama):
    earlier, clamped = [plain.load(llama)], []

    def formula(model, _, tokenizer, pairs):
        earlier.append(copy.deepcopy(model))
        value = formulas.on_pairs("dpo", model, earlier[-2], tokenizer, pairs, clamp=(-0.05, 0.1))
        clamped.append(value[0] != formulas.on_pairs("dpo", model, earlier[-2], tokenizer, pairs)[0])
        return value

    run = train(
        "dpo", PAIRS, PLAINLY | {"model.batch_size": 3, "humanline": True, "log_epsilon_P": -0.05, "log_epsilon_R": 0.1}
    )
    assert_equal(run, *plain.train(llama, formula, PAIRS, 3, 0.05))
    assert all(clamped[1:])


def test_csft_scores_each_reply_after_its_token_and_generation_gets_the_good_one(train, llama, read):
    run = train("csft", PAIRS[:2], PLAINLY)
    tokenizer, start = AutoTokenizer.from_pretrained(run.folder / "FINAL"), plain.load(llama)
    start.resize_token_embeddings(422, mean_resizing=False)
    for table in (start.lm_head.weight.data, start.model.embed_tokens.weight.data):
        table[420:] = table[:420].mean(0)
    logps = []
    for row in tiny.as_binary(PAIRS[:2]):
        prompt, reply = plain.tokenize(AutoTokenizer.from_pretrained(llama), row["prompt"], row["completion"])
        token = tokenizer.convert_tokens_to_ids("<|good|>" if row["label"] else "<|bad|>")
        logps.append(plain.token_logps(start, [*prompt, token], reply))
    assert run.steps[0]["loss"] == pytest.approx(-torch.cat(logps).mean().item())

    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": PAIRS[0]["prompt"]}], add_generation_prompt=True, tokenize=False
    )
    assert prompt.endswith("<|im_start|>assistant\n<|good|>")
    assert {row.prompt for row in read("dpo", PAIRS[:1], {"model.load_from": run.folder / "FINAL"}).rows} == {prompt}


def reward_of(model, tokenizer, pairs, column):
    chats = [
        [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[column]}] for pair in pairs
    ]
    return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]


@pytest.mark.parametrize("way", [{}, {"model.use_peft": True}, {"model.attention": "padded"}], ids=str)
def test_the_reward_model_is_bradley_terry_and_loads_as_a_classifier(train, tmp_path, way):
    # Here a reply's last token is the pad token, which transformers would skip when it looks for the reward.
    folder = tiny.save_model(
        tmp_path / "model", tokenizer=tiny.make_tokenizer(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    )
    test_file = tiny.write_jsonl(tmp_path / "test.jsonl", PAIRS[8:])
    run = train(
        "bradley-terry", PAIRS[:8], PLAINLY | way | {"model.name_or_path": folder, "test_datasets": [test_file]}
    )
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "FINAL")
    models = [AutoModelForSequenceClassification.from_pretrained(run.folder / "FINAL")]
    for model in [*models, halotune.load(run.folder / ("adapter" if "model.use_peft" in way else "FINAL"))]:
        chosen, rejected = (reward_of(model, tokenizer, PAIRS[8:], column) for column in ("chosen", "rejected"))
        expected = {"eval/loss": -torch.sigmoid(chosen - rejected).log().mean(), "eval/rewards/chosen": chosen.mean()}
        assert_same_steps(run.evaluations[-1:], [{name: value.item() for name, value in expected.items()}])
    assert "eval/perplexity" not in run.evaluations[-1]


# Each loss, and humanline on the two that use the most of it.
CASES = [*((loss, {}) for loss in LOSSES), ("kto", {"humanline": True}), ("ppo", {"humanline": True})]


@pytest.mark.cpu
def test_every_loss_is_the_same_at_any_microbatch_size_on_fsdp_with_lora_and_after_a_resume(train, arguments, tmp_path):
    usual = PLAINLY | {"shuffle": True, "n_examples": 12, "model.tokens_per_microbatch": 150}
    # The losses take turns with LoRA. Those that add weights to the model, or keep old ones, run both ways.
    cases = [
        (loss, usual | extra | {"model.use_peft": lora})
        for index, (loss, extra) in enumerate(CASES)
        for lora in ((False, True) if extra or loss in ("bradley-terry", "csft", "ppo") else (index % 2 == 1,))
    ]
    started = [arguments(loss, PAIRS, settings | {"distributed": "fsdp"}) for loss, settings in cases]
    output = run_together(tmp_path, [(command, stop) for command, _ in started for stop in (2, 0)])
    assert output.count("Resuming after step 2") == len(cases)
    for (loss, settings), (_, sharded) in zip(cases, started, strict=True):
        assert sharded.summary["state_per_process"][0]["weights"] < 0.51 * sharded.summary["trainable_parameters"]
        # One example at a time. The tests against the formulas take each step as a single micro-batch.
        run = train(loss, PAIRS, settings | {"model.tokens_per_microbatch": 1})
        assert_same_steps(sharded.steps, [{name: step[name] for name in ("loss", "grad_norm")} for step in run.steps])
        assert_same_weights(sharded, run)


@pytest.mark.parametrize(("loss", "extra"), CASES, ids=str)
def test_every_loss_learns_a_planted_preference_on_held_out_prompts(train, llama, loss, extra):
    def planted(pairs, good, bad):
        return [{"prompt": pair["prompt"], "chosen": good, "rejected": bad} for pair in pairs]

    @torch.no_grad()
    def share_preferring(good, bad, folder):
        pairs, tokenizer = planted(tiny.sample_pairs(20, start=100), good, bad), AutoTokenizer.from_pretrained(folder)
        if loss == "bradley-terry":
            score = partial(reward_of, AutoModelForSequenceClassification.from_pretrained(folder), tokenizer, pairs)
            return (score("chosen") > score("rejected")).float().mean()
        model = plain.load(folder)

        def logp(pair, text):
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": pair["prompt"]}], add_generation_prompt=True
            )
            return plain.token_logps(model, prompt["input_ids"], tokenizer(f"{text}<|im_end|>\n")["input_ids"]).sum()

        return sum(logp(pair, good) > logp(pair, bad) for pair in pairs) / len(pairs)

    # Both ways round, so that the starting model's own leaning cannot pass for learning.
    for good, bad in (("AAA", "ZZZ"), ("ZZZ", "AAA")):
        settings = {"lr": 1e-2, "model.batch_size": 8, "test_fraction": 0, "n_epochs": 1} | extra
        run = train(loss, planted(tiny.sample_pairs(48), good, bad), settings)
        assert share_preferring(good, bad, run.folder / "FINAL") >= 0.9


@pytest.mark.parametrize(
    ("loss", "passes"),
    [("simpo", 0), ("orpo", 0), ("slic", 0), ("bradley-terry", 0), ("csft", 0), ("kto-zero", 1), ("kto", 2)],
)
def test_a_loss_pays_only_for_what_it_declares(train, monkeypatch, loss, passes):
    works, score = [], Engine.score
    monkeypatch.setattr(Engine, "score", lambda self, work: works.append(work.items) or score(self, work))
    n_pairs = 4 if loss in ("csft", "kto-zero", "kto") else 8
    assert len(train(loss, PAIRS[:n_pairs], PLAINLY).steps) == 2  # The first needs no scoring.
    assert len(list(filter(None, works))) == passes


def test_grpo_needs_replies_to_compare_and_keeps_a_prompts_together(refused, read):
    assert "no prompt has two with different scores" in refused("grpo", tiny.as_binary(PAIRS)[::3])
    data = read("grpo", SCORED, {"shuffle": True}).job.data
    prompts = data.corpus.rows["prompt_key"][data.sampler[0].rows].reshape(-1, 3)
    assert (prompts == prompts[:, :1]).all()


def test_the_worked_example_in_the_docs(train, refused, llama, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs" / "losses.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) < 25
    (tmp_path / "hinge.py").write_text(code)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setitem(formulas.PAIRED, "hinge", lambda w, v: (1 - 5 * formulas.margin(w, v)).clamp(min=0))
    loss, settings = f"{tmp_path}/hinge.py:Hinge", PLAINLY | {"loss.beta": 0.5, "exp_name": "mine"}
    assert_equal(train(loss, PAIRS, settings), *plain.train(llama, partial(formulas.on_pairs, "hinge"), PAIRS, 4, 0.05))

    (tmp_path / "hinge.py").write_text(code.replace("1 -", "2 -"))
    assert "the user's code" in refused(loss, PAIRS, settings)
    assert "Did you mean Hinge?" in refused(f"{tmp_path}/hinge.py:Hing", PAIRS)
    assert "must be a subclass" in refused(f"{tmp_path}/hinge.py:Scores", PAIRS)


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("averaged", "r_l))", "r_l)).mean()", "takes the mean itself"),
        ("undecorated", "@dataclass(frozen=True, kw_only=True)", "", "needs the decorator"),
        ("misspelt", "    beta:", '    averaged_over = "token"\n    beta:', "one of: examples, tokens"),
        ("unreferenced", "    beta:", "    needs_reference = False\n    beta:", "reads a log-ratio"),
    ],
)
def test_mistakes_in_a_users_loss(refused, tmp_path, monkeypatch, name, old, new, expected):
    (code,) = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs" / "losses.md").read_text(), re.DOTALL)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / f"{name}.py").write_text(code.replace(old, new))
    assert expected in refused(f"{tmp_path}/{name}.py:Hinge", "sample")


@pytest.mark.parametrize("settings", [{"exp_name": None}, {"exp_name": "sweep"}])
def test_a_sweep_gives_separate_folders_and_returns_the_chosen_metric(arguments, monkeypatch, tmp_path, settings):
    from hydra._internal.core_plugins.basic_launcher import BasicLauncher

    from halotune.cli import main
    from tests.support.runs import Run

    jobs, launch = [], BasicLauncher.launch
    monkeypatch.setattr(BasicLauncher, "launch", lambda *args, **kwargs: jobs.extend(launch(*args, **kwargs)) or jobs)
    monkeypatch.setattr(sys, "argv", ["halotune"])
    command, _ = arguments(
        "dpo,kto", "sample", settings | {"lr": "1e-4,5e-4", "n_examples": 8, "eval_metric": "eval/rewards/margin"}
    )
    main(["-m", *command])
    saved = [Run(path.parent).evaluations[-1]["eval/rewards/margin"] for path in tmp_path.glob("runs/*/summary.json")]
    assert len(set(saved)) == 4 and sorted(job.return_value for job in jobs) == sorted(saved)


def test_the_loop_names_no_loss():
    for path in [*tiny.ROOT.glob("trainers/*.py"), *tiny.ROOT.glob("trainers/engine/*.py")]:
        assert not re.search(r"loss\.(name|title)|trainers\.losses", path.read_text()), path
