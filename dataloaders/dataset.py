"""A run's data, ready to plan steps from: read, tokenised, split, counted and checked."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halotune.core.errors import UsageError
from halotune.dataloaders.advantages import with_advantages
from halotune.dataloaders.batching.sampler import BatchSampler, Step
from halotune.dataloaders.conversations import History
from halotune.dataloaders.report import count_side
from halotune.dataloaders.sources import Split, SplitName, say_how_read
from halotune.dataloaders.splits import Sides, nothing_held_out, split_rows, thinned
from halotune.dataloaders.store.cache import cached_corpus
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.store.writer import Needs, write_corpus
from halotune.dataloaders.tokenization.encoding import Encoder
from halotune.dataloaders.tokenization.truncation import Limits
from halotune.dataloaders.tokens import Indices
from halotune.settings import DataSettings


@dataclass(frozen=True)
class Dataset:
    corpus: Corpus
    plan: BatchSampler
    evaluation: Step | None
    report: dict[str, dict[str, Any]]
    unused_columns: list[str]
    sides: Sides


def load_corpus(settings: DataSettings, splits: list[Split], encoder: Encoder, limits: Limits) -> Corpus:
    needs = Needs(settings.loss.feedback, settings.loss.head == "reward")
    say_how_read(splits)
    tables = [(split.table.fingerprint(), split.side, split.is_only_dataset) for split in splits]
    ingredients = (tables, settings.columns, settings.labels, encoder.fingerprint(), limits, needs)
    return cached_corpus(ingredients, partial(write_corpus, splits=splits, encoder=encoder, limits=limits, needs=needs))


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
    report = {side: count_side(rows, examples[side], sides.shared_prompts, dropped[side]) for side in examples}
    used = "train" if settings.is_for_training else "test"
    if not len(examples["train"]) and settings.is_for_training:
        reasons = ", ".join(f"{count} for {reason}" for reason, count in report["train"]["dropped"].items())
        cause = f"Every row was dropped: {reasons}."
        if sides.is_test.all() and (rows["side"] == SplitName.EITHER).any():
            cause = "Every row was held out by an earlier run, or is in the test data. test_fraction=0 trains on them."
        raise UsageError(f"datasets: nothing is left to train on. {cause}")
    if not len(examples[used]):
        raise nothing_held_out(history)
    _check_truncation(rows, examples[used].ravel(), settings.max_truncated, limits.max_length, model_limit)

    if settings.loss.feedback == "scores":
        rows = with_advantages(rows, [side.ravel() for side in examples.values()])
        corpus = replace(corpus, rows=rows)
    if settings.loss.compares_replies and not rows["advantage"][examples[used]].any():
        raise UsageError(
            f"loss={settings.loss.name} compares the replies to a prompt, but no prompt has two with different scores. "
            "For one reply a prompt, use loss=kto or loss=ppo."
        )

    def plan(side: str, n_examples: int) -> BatchSampler:
        return BatchSampler(
            rows,
            examples[side],
            batch_size=settings.model.batch_size,
            n_examples=n_examples,
            seed=settings.seed if side == "train" else settings.split_seed,
            shuffle=settings.shuffle,
            with_partners=settings.loss.needs_kl,
            whole_prompts=settings.loss.compares_replies,
        )

    n_evaluated = min(settings.n_eval_examples, len(examples["test"]))
    evaluation = plan("test", n_evaluated).as_one_step() if n_evaluated else None
    n_trained = settings.n_examples or settings.n_epochs * len(examples["train"])
    return Dataset(corpus, plan("train", n_trained), evaluation, report, corpus.unused_columns, sides)


def _select(
    settings: DataSettings, corpus: Corpus, is_test: NDArray[np.bool_]
) -> tuple[dict[str, Indices], dict[str, dict[str, int]]]:
    """Each side's examples, and how many rows it lost for each reason."""
    rows = corpus.rows
    is_used = rows["n_branches"] > 0
    sides = {"train": ~is_test, "test": is_test}
    dropped = {
        side: corpus.dropped[side] | {"undesirable": int(np.sum(mask & ~is_used))} for side, mask in sides.items()
    }
    for desirable, name in ((True, "frac_unique_desirable"), (False, "frac_unique_undesirable")):
        left_out = thinned(
            rows, ~is_test & is_used, desirable, getattr(settings, name), settings.seed if settings.shuffle else None
        )
        is_used[left_out], dropped["train"][name] = False, len(left_out)
    width = 2 if settings.loss.feedback == "pairs" else 1
    examples = {side: np.flatnonzero(mask & is_used).reshape(-1, width) for side, mask in sides.items()}
    return examples, {side: {reason: n for reason, n in counts.items() if n} for side, counts in dropped.items()}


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
