"""Which settings are part of a run's identity. It names the run, so a change here would rename stored runs."""

from dataclasses import fields
from types import SimpleNamespace
from typing import get_args

import pytest

from halotune.runs.identity import identity_of
from halotune.runs.settings import Settings
from halotune.runs.validation import check_settings, defaults
from halotune.settings import ModelSettings, is_among
from halotune.settings.fields import Identity
from tests.support.runs import Run
from tests.support.tiny import ROOT

RULES = {
    prefix + entry.name: entry.metadata.get("identity")
    for prefix, group in (("", Settings), ("model.", ModelSettings))
    for entry in fields(group)
    if prefix + entry.name not in ("loss", "model")
}
SOURCE = SimpleNamespace(fingerprint=lambda: "weights", tokenizer=SimpleNamespace(get_vocab=dict))
FOLLOWING_EVALUATION = [{"schedule": "plateau"}, {"early_stopping_patience": 2}]


def identity(changes=None):
    config = defaults() | {"loss": {"_target_": "halotune.trainers.losses.imitation.SFT"}, "datasets": ["hh"]}
    config["model"]["name_or_path"] = "model"
    for name, value in (changes or {}).items():
        group, _, key = name.rpartition(".")
        (config[group] if group else config)[key] = value
    return identity_of(check_settings(config), SOURCE, None, "data", "template")


def declared(*rules):
    return {name for name, rule in RULES.items() if rule in rules}


def counted(changes=None):
    keys = identity(changes)
    return {name for name in RULES if any(is_among(key, [name]) for key in keys)}


def test_every_setting_declares_its_rule():
    assert [name for name, rule in RULES.items() if rule not in get_args(Identity)] == []


@pytest.mark.parametrize(("name", "value"), [("seed", 7), ("model.batch_size", 7)])
def test_always_counts_at_the_default_and_when_changed(name, value):
    assert counted() == declared("always")
    assert identity({name: value}) == identity() | {name: value} != identity()


@pytest.mark.parametrize("context", [{}, *FOLLOWING_EVALUATION], ids=str)
def test_never_does_not_count_even_when_changed(context):
    changes = {"save_every": 7, "cache_dir": "elsewhere", "wandb.project": "other", "model.attention": "padded"}
    assert identity(context | changes) == identity(context)


@pytest.mark.parametrize("value", [0, 7])
def test_if_set_counts_only_when_it_differs_from_the_default(value):
    assert "test_seed" not in identity({"test_seed": None})
    assert identity({"test_seed": value}) == identity() | {"test_seed": value}


@pytest.mark.parametrize("following", FOLLOWING_EVALUATION, ids=str)
def test_if_eval_counts_only_when_evaluation_affects_training(following):
    changes = {"eval_every": 7, "n_eval_examples": 7, "eval_metric": "eval/perplexity"}
    assert identity(changes) == identity()
    assert counted(following) == declared("always", "if_eval")
    assert identity(following | changes) == identity(following) | changes
    # A new "if_eval" setting would rename the stored runs that follow evaluation.
    assert declared("if_eval") == changes.keys()


@pytest.mark.parametrize(
    ("folder", "loss"), [("kto-model-6109b818", "binary.KTO"), ("sft-model-3df960c6", "imitation.SFT")]
)
def test_the_settings_that_count_by_default_are_those_of_a_stored_run(folder, loss):
    stored = Run(ROOT / "tests/stored/format-1/folders" / folder).json("run.json")["identity"]
    today = identity({"loss._target_": f"halotune.trainers.losses.{loss}"})
    assert today.keys() == stored.keys(), 'Declare a new setting as "if_set" or "never".'
