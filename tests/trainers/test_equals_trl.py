"""Whole runs against TRL's, on the same rows, wherever TRL has the same loss."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import plain, tiny
from tests.support.runs import PLAINLY, assert_same_steps

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")

PAIRS = [
    {"prompt": [{"role": "user", "content": pair["prompt"]}]}
    | {column: [{"role": "assistant", "content": pair[column]}] for column in ("chosen", "rejected")}
    for pair in tiny.sample_pairs(12)
]
DEMONSTRATIONS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]


def trl_run(name, model, tokenizer, rows, folder, **options):
    from datasets import Dataset

    arguments = getattr(trl, f"{name}Config")(
        output_dir=folder,
        per_device_train_batch_size=4,
        max_steps=3,
        learning_rate=0.05,
        lr_scheduler_type="constant",
        optim="sgd",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **options,
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.model, [
        {key: step[key] for key in ("loss", "grad_norm")} for step in trainer.state.log_history if "loss" in step
    ]


@pytest.mark.parametrize(
    ("loss", "settings", "rows", "name", "options"),
    [
        ("sft", {}, DEMONSTRATIONS, "SFT", {}),
        ("dpo", {}, PAIRS, "DPO", {}),
        ("dpo", {"loss.sft_weight": 0.3}, PAIRS, "DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
        ("ipo", {}, PAIRS, "DPO", {"loss_type": ["ipo"]}),
        # TRL shuffles these rows whatever it is told, so each step takes all of them.
        ("kto-zero", {"n_epochs": 3}, tiny.as_binary(PAIRS[:2]), "KTO", {"loss_type": "apo_zero_unpaired"}),
    ],
    ids=["sft", "dpo", "dpo with sft", "ipo", "kto-zero"],
)
def test_losses_gradient_norms_and_weights(train, llama, tmp_path, loss, settings, rows, name, options):
    run = train(loss, rows, PLAINLY | settings)
    model, steps = trl_run(name, plain.load(llama), AutoTokenizer.from_pretrained(llama), rows, tmp_path, **options)
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 1e-6


def test_the_reward_model(train, tmp_path):
    start = train("bradley-terry", PAIRS[:4], PLAINLY).folder / "FINAL"  # So that both begin with the same head.
    run = train("bradley-terry", PAIRS, PLAINLY | {"model.load_from": start})
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(start), AutoTokenizer.from_pretrained(start)
    assert_same_steps(run.steps, trl_run("Reward", model, tokenizer, PAIRS, tmp_path)[1])


def test_the_formulas_of_trls_experimental_trainers():
    """Those trainers tokenize in a way of their own, so they are given our log-probabilities."""
    from types import SimpleNamespace

    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    from halotune.trainers.losses.paired import ORPO, SimPO, SLiC

    logp, lengths = torch.tensor([-3.0, -9.0, -20.0, -4.0, -6.0, -6.5]), torch.tensor([4, 6, 9, 3, 5, 5])
    scores, means = SimpleNamespace(logp=logp, lengths=lengths), logp / lengths

    def trainer(**attributes):
        return SimpleNamespace(accelerator=SimpleNamespace(device="cpu"), label_smoothing=0, alpha=0, **attributes)

    simpo = CPOTrainer.cpo_loss(trainer(loss_type="simpo", beta=10, simpo_gamma=3), means[::2], means[1::2])[0]
    hinge = CPOTrainer.cpo_loss(trainer(loss_type="hinge", beta=1), logp[::2], logp[1::2])[0]
    odds = ORPOTrainer.odds_ratio_loss(trainer(beta=0.25), means[::2], means[1::2])[0]
    torch.testing.assert_close(SimPO().terms(scores), simpo)
    torch.testing.assert_close(SLiC(lambda_coef=0).terms(scores), hinge)
    torch.testing.assert_close(ORPO().terms(scores), -means[::2] - odds)
