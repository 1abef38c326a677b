"""Decides which rows are held out."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from halotune.core.errors import UsageError
from halotune.dataloaders.conversations import Conversations, History, Keys, Mask
from halotune.dataloaders.example import Kind
from halotune.dataloaders.sources import SplitName
from halotune.dataloaders.tokens import Indices
from halotune.settings import SourceSettings


@dataclass(frozen=True)
class TrainTestSplit:
    is_test: Mask
    shared_prompts: Keys
    """Prompts whose conversation is in both splits, which only a given test split can cause."""
    history: History
    """The earlier runs' history, with this split added."""
    digest: str | None
    """A hash of `is_test`. None if splitting by prompt gives the same, as runs up to 0.2.0 have no such hash."""


def split_rows(
    rows: NDArray, links: NDArray, settings: SourceSettings, history: History | None, by_prompt: bool = False
) -> TrainTestSplit:
    """`history` is None unless the model comes from a run. `by_prompt` splits as releases up to 0.2.0 did.

    Training holds out `test_fraction` of the data. Other modes test a run's model on everything that it has not seen.
    """
    keys, earlier = rows["prompt_key"], history or History()
    conversations, is_unsplit = Conversations(keys, links, earlier), rows["side"] == SplitName.EITHER
    is_test, is_train = rows["side"] == SplitName.TEST, rows["side"] == SplitName.TRAIN
    was_trained = conversations.containing(earlier.trained, earlier.contexts)
    was_trained |= is_unsplit & earlier.is_outdated(keys)
    is_eligible = is_unsplit & ~np.isin(keys, keys[is_train])
    prompt_split = is_test | _draw(rows, keys, is_eligible, settings.test_fraction, settings.split_seed)

    if history and not settings.is_for_training:
        was_trained |= conversations.with_any(~prompt_split) if history.lacks_last_run else False
        is_test |= is_unsplit & ~was_trained
        in_training = was_trained
    else:
        is_eligible = is_unsplit & ~was_trained & ~conversations.with_any(is_train | conversations.is_greeting)
        is_eligible &= settings.test_fraction > 0
        stays = is_eligible & (conversations.containing(earlier.held_out) | conversations.with_any(is_test))
        drawn = _draw(rows, conversations.of_row, is_eligible & ~stays, settings.test_fraction, settings.split_seed)
        is_test = prompt_split if by_prompt else is_test | stays | drawn
        in_training = was_trained | conversations.with_any(~is_test)

    trained, held_out = keys[~is_test], keys[is_test & is_unsplit]
    groups = links[links["is_group"]]
    held_out_groups = groups["other"][np.isin(groups["prompt_key"], held_out)]
    updated = History(
        np.union1d(earlier.trained, trained),
        np.union1d(earlier.contexts, links["other"][np.isin(links["prompt_key"], trained)]),
        np.unique(np.concatenate([earlier.held_out, held_out, held_out_groups])),
    )
    digest = None if np.array_equal(is_test, prompt_split) else xxhash.xxh3_64_hexdigest(is_test.tobytes())
    return TrainTestSplit(is_test, np.unique(keys[in_training & conversations.with_any(is_test)]), updated, digest)


def no_test_rows_error(history: History | None) -> UsageError:
    if history and not history.lacks_last_run:
        doubt = " Or the data has changed, or 0.2.0 parsed it differently, so the run's held-out rows are unknown."
        return UsageError(
            "The run, or one before it, trained on every prompt of this data, or on its conversation."
            f"{doubt if len(history.expected) else ''} Name other data: test_datasets=[FILE]."
        )
    return UsageError(
        "No row of this data is held out. To use all the rows of a file, name it as test_datasets=[FILE]. "
        "To use a share of datasets, raise test_fraction."
    )


def _draw(rows: NDArray, units: NDArray, is_eligible: Mask, fraction: float, seed: int) -> Mask:
    """Draws `fraction` of the eligible prompts, stratified by label. Rows with the same unit stay together."""
    eligible = rows[is_eligible]
    unit_of_row = np.unique(units[is_eligible], return_inverse=True)[1]
    sizes = np.bincount(unit_of_row[np.unique(eligible["prompt_key"], return_index=True)[1]])
    is_binary = eligible["kind"] == Kind.BINARY
    has_good, has_bad = (
        np.bincount(unit_of_row[is_binary & (eligible["desirable"] == label)], minlength=len(sizes)) > 0
        for label in (True, False)
    )
    strata = has_good + 2 * has_bad

    generator = np.random.default_rng(seed)
    is_chosen, fallbacks = np.zeros(len(sizes), bool), []
    seen = taken = wanted = 0
    for stratum in np.unique(strata):
        members = generator.permutation(np.flatnonzero(strata == stratum))
        seen += int(sizes[members].sum())
        wanted = int(seen * fraction + 0.5)  # Rounding the running total keeps the overall share right.
        candidates = members[:-1]  # Training keeps a unit of every stratum.
        fallbacks += [candidates[sizes[candidates].argmin()]] if len(candidates) else []
        for unit in candidates:
            if taken >= wanted:
                break
            if taken + sizes[unit] / 2 <= wanted:
                is_chosen[unit], taken = True, taken + int(sizes[unit])
    # Every unit may be over twice the share, as with a few users. A small one is then better than no evaluation.
    if wanted and not taken and fallbacks and 1 < sizes[smallest := min(fallbacks, key=sizes.__getitem__)] <= seen / 2:
        is_chosen[smallest] = True
    is_drawn = np.zeros(len(rows), bool)
    is_drawn[is_eligible] = is_chosen[unit_of_row]
    return is_drawn


def dropped_rows(rows: NDArray, is_train: Mask, desirable: bool, share: float, seed: int | None) -> Indices:
    """The training rows to drop so that only `share` of one class is kept. Without a seed, the last ones."""
    members = np.flatnonzero(is_train & (rows["desirable"] == desirable))
    members = members if seed is None else np.random.default_rng([seed, desirable]).permutation(members)
    return members[math.ceil(round(share * len(members), 6)) :]
