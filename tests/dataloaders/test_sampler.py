"""Which rows make each step, and which are held out."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from halotune.dataloaders.batching.sampler import BatchSampler
from halotune.dataloaders.conversations import LINK
from halotune.dataloaders.example import Kind
from halotune.dataloaders.sources import SplitName
from halotune.dataloaders.splits import split_rows
from halotune.dataloaders.store.corpus import ROW
from halotune.runs.settings import Settings
from halotune.settings import ModelSettings
from halotune.trainers.losses.imitation import SFT


def table(prompts, labels=True):
    rows = np.zeros(len(prompts), ROW)
    rows["prompt_key"], rows["desirable"], rows["kind"], rows["side"] = prompts, labels, Kind.BINARY, SplitName.EITHER
    return rows


def sampler(rows, batch_size, n_examples=None, seed=1, shuffle=True):
    examples = np.arange(len(rows))[:, None]
    options = {"batch_size": batch_size, "seed": seed, "shuffle": shuffle, "with_kl_rows": True}
    return BatchSampler(rows, examples, n_examples=n_examples or len(rows), **options)


def order(steps):
    return [row for step in steps for row in step.rows.tolist()]


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=40), st.integers(1, 9), st.booleans())
def test_each_epoch_trains_every_row_once_and_no_partner_shares_its_prompt(rows, batch_size, shuffle):
    rows = table(*zip(*rows, strict=True))
    steps = list(sampler(rows, batch_size, 2 * len(rows), shuffle=shuffle))
    for epoch in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
        assert sorted(order(epoch)) == list(range(len(rows)))
        assert {len(step.rows) for step in epoch[:-1]} <= {batch_size}
    for step in steps:
        if len(set(rows["prompt_key"])) == 1:
            assert len(step.kl_rows) == 0
        else:
            assert (rows["prompt_key"][step.rows] != rows["prompt_key"][step.kl_rows]).all()


def test_partners_are_the_next_prompts_replies_counted_cyclically():
    steps = list(sampler(table([7, 7, 7, 8, 9, 9, 5, 5, 5, 5, 5, 5, 8]), 6, shuffle=False))
    assert steps[0].kl_rows.tolist() == [3, 3, 3, 4, 0, 1]
    assert steps[1].kl_rows.tolist() == [12, 3, 12, 3, 12, 3]
    assert steps[2].kl_rows.tolist() == [0]


def test_the_shuffle_is_stratified_seeded_and_different_each_epoch():
    rows = table(np.arange(400), np.arange(400) < 100)
    steps = list(sampler(rows, 20, 800))
    assert {int(rows["desirable"][step.rows].sum()) for step in steps} <= {4, 5, 6}
    assert order(steps[:20]) != order(steps[20:])
    assert order(steps) == order(sampler(rows, 20, 800)) != order(sampler(rows, 20, 800, seed=2))


def test_a_prompts_rows_stay_together_two_at_a_time():
    rows = table(np.tile(np.arange(50), 4))
    prompts = rows["prompt_key"][order(sampler(rows, 200))].reshape(-1, 2)
    assert (prompts[:, 0] == prompts[:, 1]).all()
    assert np.mean(prompts[1:, 0] == prompts[:-1, 0]) < 0.1


def test_n_examples_runs_on_through_epochs():
    assert [len(step.rows) for step in sampler(table(np.arange(10)), 4, n_examples=17)] == [4, 4, 2, 4, 3]


def test_the_test_split_goes_by_prompt_and_is_stratified():
    rows = table(np.repeat(np.arange(200), 2), np.repeat(np.arange(200) < 20, 2))

    def held_out(fraction):
        settings = Settings(loss=SFT(), model=ModelSettings(name_or_path="x"), datasets=("x",), test_fraction=fraction)
        return split_rows(rows, np.zeros(0, LINK), settings, None).is_test

    is_test = held_out(0.1)
    assert Counter(rows["desirable"][is_test].tolist()) == {True: 4, False: 36}
    assert not set(rows["prompt_key"][is_test]) & set(rows["prompt_key"][~is_test])
    assert not held_out(0).any()
