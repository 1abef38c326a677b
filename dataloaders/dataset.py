"""Prepares a run's data: reads, tokenizes, splits, counts and checks it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halotune.core.errors import UsageError
from halotune.dataloaders.advantages import with_advantages
from halotune.dataloaders.batching.sampler import BatchSampler, Step
from halotune.dataloaders.conversations import History, Mask
from halotune.dataloaders.report import count_split
from halotune.dataloaders.sources import Split, SplitName
from halotune.dataloaders.splits import TrainTestSplit, dropped_rows, no_test_rows_error, split_rows
from halotune.dataloaders.store.cache import cached_corpus
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.store.writer import LossNeeds, write_corpus
from halotune.dataloaders.tokenization.encoding import Encoder
from halotune.dataloaders.tokenization.truncation import Limits
from halotune.dataloaders.tokens import Indices
from halotune.settings import DataSettings


@dataclass(frozen=True)
class Dataset:
    corpus: Corpus
    sampler: BatchSampler
    evaluation: Step | None
    report: dict[str, dict[str, Any]]
    unused_columns: list[str]
    split: TrainTestSplit


def load_corpus(settings: DataSettings, splits: list[Split], encoder: Encoder, limits: Limits) -> Corpus:
    needs = LossNeeds(settings.loss.feedback, settings.loss.head == "reward")
    for split in splits:
        split.log_guesses()
    tables = [(split.table.fingerprint(), split.side, split.is_only_dataset) for split in splits]
    cache_key = (tables, settings.columns, settings.labels, encoder.fingerprint(), limits, needs)
    return cached_corpus(cache_key, partial(write_corpus, splits=splits, encoder=encoder, limits=limits, needs=needs))


def prepare_dataset(
    settings: DataSettings,
    corpus: Corpus,
    limits: Limits,
    model_limit: int | None,
    history: History | None,
    by_prompt: bool = False,
) -> Dataset:
    rows, sides = corpus.rows, split_rows(corpus.rows, corpus.links, settings, history, by_prompt)
    examples, dropped = _select(settings, corpus, sides.is_test)
    report = {name: count_split(rows, examples[name], sides.shared_prompts, dropped[name]) for name in examples}
    used = "train" if settings.is_for_training else "test"
    if not len(examples["train"]) and settings.is_for_training:
        reasons = ", ".join(f"{count} for {reason}" for reason, count in report["train"]["dropped"].items())
        cause = f"Every row was dropped: {reasons}."
        if sides.is_test.all() and (rows["side"] == SplitName.EITHER).any():
            cause = "Every row was held out by an earlier run, or is in the test data. test_fraction=0 trains on them."
        raise UsageError(f"datasets: nothing is left to train on. {cause}")
    if not len(examples[used]):
        raise no_test_rows_error(history)
    _check_truncation(rows, examples[used].ravel(), settings.max_truncated, limits.max_length, model_limit)

    if settings.loss.feedback == "scores":
        rows = with_advantages(rows, [indices.ravel() for indices in examples.values()])
        corpus = replace(corpus, rows=rows)
    if settings.loss.compares_replies and not rows["advantage"][examples[used]].any():
        raise UsageError(
            f"loss={settings.loss.name} compares the replies to a prompt, but no prompt has two with different scores. "
            "For one reply a prompt, use loss=kto or loss=ppo."
        )

    def sampler(name: str, n_examples: int) -> BatchSampler:
        return BatchSampler(
            rows,
            examples[name],
            batch_size=settings.model.batch_size,
            n_examples=n_examples,
            seed=settings.seed if name == "train" else settings.split_seed,
            shuffle=settings.shuffle,
            with_kl_rows=settings.loss.needs_kl,
            whole_prompts=settings.loss.compares_replies,
        )

    n_evaluated = min(settings.n_eval_examples, len(examples["test"]))
    evaluation = sampler("test", n_evaluated).as_one_step() if n_evaluated else None
    n_trained = settings.n_examples or settings.n_epochs * len(examples["train"])
    return Dataset(corpus, sampler("train", n_trained), evaluation, report, corpus.unused_columns, sides)


def _select(settings: DataSettings, corpus: Corpus, is_test: Mask) -> tuple[dict[str, Indices], dict[str, dict]]:
    """The examples of each split, and the number of rows dropped from it for each reason."""
    rows = corpus.rows
    is_used = rows["n_branches"] > 0
    masks = {"train": ~is_test, "test": is_test}
    dropped = {name: corpus.dropped[name] | {"undesirable": int(np.sum(masks[name] & ~is_used))} for name in masks}
    seed = settings.seed if settings.shuffle else None
    for desirable, setting in ((True, "frac_unique_desirable"), (False, "frac_unique_undesirable")):
        left_out = dropped_rows(rows, ~is_test & is_used, desirable, getattr(settings, setting), seed)
        is_used[left_out], dropped["train"][setting] = False, len(left_out)
    width = 2 if settings.loss.feedback == "pairs" else 1
    examples = {name: np.flatnonzero(mask & is_used).reshape(-1, width) for name, mask in masks.items()}
    return examples, {name: {reason: n for reason, n in counts.items() if n} for name, counts in dropped.items()}


def _check_truncation(table: NDArray, rows: Indices, allowed: float, max_length: int, model_limit: int | None) -> None:
    turns = table["turns"][rows]
    share = table["turns_cut"][rows].sum() / turns.sum()
    if share <= allowed:
        return
    lengths = np.repeat(table["uncut_length"][rows], turns)
    enough = int(np.sort(lengths)[-1 - int(allowed * len(lengths))])
    fix = f"Set model.max_length={enough}"
    if model_limit and enough > model_limit:
        fix = f"That needs model.max_length={enough}, but this model stops at {model_limit}. Use a longer model"
    raise UsageError(
        f"{share:.0%} of the replies would be cut at model.max_length={max_length}, and max_truncated allows "
        f"{allowed:.0%}. {fix}, or raise max_truncated."
    )
