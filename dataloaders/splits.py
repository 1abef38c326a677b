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
class Sides:
    is_test: Mask
    shared_prompts: Keys
    """Those whose conversation is both trained on and tested on, which only a dataset's own test rows can cause."""
    history: History
    """As it is once these training rows are added."""
    digest: str | None
    """Of the held-out rows, unless a split by prompt alone gives the same: runs were stored without it."""


def split_rows(
    rows: NDArray, links: NDArray, settings: SourceSettings, history: History | None, by_prompt: bool = False
) -> Sides:
    """`history` is None unless the model is a run's. `by_prompt` is how releases up to 0.2.0 split.

    To train, `test_fraction` of the data is drawn. A run's model is tested on all that it has not seen.
    """
    keys, earlier = rows["prompt_key"], history or History()
    conversations, is_open = Conversations(keys, links, earlier), rows["side"] == SplitName.EITHER
    is_test, is_train = rows["side"] == SplitName.TEST, rows["side"] == SplitName.TRAIN
    was_trained = conversations.reaching(earlier.trained, earlier.contexts)
    was_trained |= is_open & earlier.is_outdated(keys)
    is_free = is_open & ~np.isin(keys, keys[is_train])
    plain = is_test | _drawn(rows, keys, is_free, settings.test_fraction, settings.split_seed)

    if history and not settings.is_for_training:
        was_trained |= conversations.with_any(~plain) if history.lacks_last_run else False
        is_test |= is_open & ~was_trained
        in_training = was_trained
    else:
        is_free = is_open & ~was_trained & ~conversations.with_any(is_train | conversations.is_greeting)
        is_free &= settings.test_fraction > 0
        stays = is_free & (conversations.reaching(earlier.held_out) | conversations.with_any(is_test))
        drawn = _drawn(rows, conversations.of_row, is_free & ~stays, settings.test_fraction, settings.split_seed)
        is_test = plain if by_prompt else is_test | stays | drawn
        in_training = was_trained | conversations.with_any(~is_test)

    trained, held_out = keys[~is_test], keys[is_test & is_open]
    groups = links[links["is_group"]]
    afterwards = History(
        np.union1d(earlier.trained, trained),
        np.union1d(earlier.contexts, links["other"][np.isin(links["prompt_key"], trained)]),
        np.unique(
            np.concatenate([earlier.held_out, held_out, groups["other"][np.isin(groups["prompt_key"], held_out)]])
        ),
    )
    digest = None if np.array_equal(is_test, plain) else xxhash.xxh3_64_hexdigest(is_test.tobytes())
    return Sides(is_test, np.unique(keys[in_training & conversations.with_any(is_test)]), afterwards, digest)


def nothing_held_out(history: History | None) -> UsageError:
    if history and not history.lacks_last_run:
        doubt = " Or the data is now read otherwise than by 0.2.0, or has changed, so its held-out rows are unknown."
        return UsageError(
            "The run, or one before it, trained on every prompt of this data, or on its conversation."
            f"{doubt if len(history.expected) else ''} "
            "Name other data: test_datasets=[FILE]."
        )
    return UsageError(
        "No row of this data is held out. To use all the rows of a file, name it as test_datasets=[FILE]. "
        "To use a share of datasets, raise test_fraction."
    )


def _drawn(rows: NDArray, units: NDArray, is_free: Mask, fraction: float, seed: int) -> Mask:
    """`fraction` of the free rows' prompts, in whole units, with each mix of labels in its share."""
    free = rows[is_free]
    unit_of_row = np.unique(units[is_free], return_inverse=True)[1]
    sizes = np.bincount(unit_of_row[np.unique(free["prompt_key"], return_index=True)[1]])
    is_binary = free["kind"] == Kind.BINARY
    has_good, has_bad = (
        np.bincount(unit_of_row[is_binary & (free["desirable"] == label)], minlength=len(sizes)) > 0
        for label in (True, False)
    )
    strata = has_good + 2 * has_bad

    generator = np.random.default_rng(seed)
    is_chosen, spare = np.zeros(len(sizes), bool), []
    seen = taken = wanted = 0
    for stratum in np.unique(strata):
        members = generator.permutation(np.flatnonzero(strata == stratum))
        seen += int(sizes[members].sum())
        wanted = int(seen * fraction + 0.5)  # Rounding the running total keeps the overall share right.
        candidates = members[:-1]  # Training keeps a unit of every stratum.
        spare += [candidates[sizes[candidates].argmin()]] if len(candidates) else []
        for unit in candidates:
            if taken >= wanted:
                break
            if taken + sizes[unit] / 2 <= wanted:
                is_chosen[unit], taken = True, taken + int(sizes[unit])
    # Every unit may be over twice the share, as with a few users. A small one is then better than no evaluation.
    if wanted and not taken and spare and 1 < sizes[smallest := min(spare, key=sizes.__getitem__)] <= seen / 2:
        is_chosen[smallest] = True
    is_drawn = np.zeros(len(rows), bool)
    is_drawn[is_free] = is_chosen[unit_of_row]
    return is_drawn


def thinned(rows: NDArray, is_train: NDArray[np.bool_], desirable: bool, share: float, seed: int | None) -> Indices:
    """The training rows of one class that are left out to keep only `share` of it. Without a seed, the last ones."""
    members = np.flatnonzero(is_train & (rows["desirable"] == desirable))
    members = members if seed is None else np.random.default_rng([seed, desirable]).permutation(members)
    return members[math.ceil(round(share * len(members), 6)) :]
