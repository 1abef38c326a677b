"""Chooses the rows of each optimizer step, as a pure function of the seed and the step number."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from halotune.dataloaders.example import Kind
from halotune.dataloaders.tokens import Indices


@dataclass(frozen=True)
class Step:
    examples: Indices
    """[examples, rows of an example]: a paired loss has a chosen and a rejected row in each; any other, one row."""
    kl_rows: Indices
    """[rows]: the row whose reply follows each row's prompt in the KL estimate. Empty if there is no estimate."""

    @property
    def rows(self) -> Indices:
        return self.examples.ravel()


@dataclass(eq=False)
class BatchSampler:
    rows: NDArray
    examples: Indices
    batch_size: int
    n_examples: int
    seed: int
    shuffle: bool
    with_kl_rows: bool
    whole_prompts: bool = False

    def __post_init__(self) -> None:
        self.with_kl_rows = self.with_kl_rows and len(np.unique(self.rows["prompt_key"][self.examples])) > 1
        self.steps_per_epoch = -(-len(self.examples) // self.batch_size)
        self.epoch_order = lru_cache(maxsize=2)(self._epoch_order)

    def __len__(self) -> int:
        epochs, rest = divmod(self.n_examples, len(self.examples))
        return epochs * self.steps_per_epoch - (-rest // self.batch_size)

    def examples_after(self, n_steps: int) -> int:
        epochs, steps = divmod(n_steps, self.steps_per_epoch)
        return min(self.n_examples, epochs * len(self.examples) + steps * self.batch_size)

    def __getitem__(self, index: int) -> Step:
        """Steps count from 0 here."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._step(*self._window(index))

    def examples_of(self, index: int) -> Indices:
        order, start, stop = self._window(index)
        return order[start:stop]

    def as_one_step(self) -> Step:
        """`n_examples` examples at most, sampled as in an epoch and sorted into file order, for evaluation."""
        drawn = self.epoch_order(0)[: self.n_examples]
        order = np.concatenate([drawn[np.argsort(drawn[:, 0])], self.epoch_order(0)[self.n_examples :]])
        return self._step(order, 0, len(drawn))

    def _window(self, index: int) -> tuple[Indices, int, int]:
        epoch, within = divmod(index, self.steps_per_epoch)
        start = within * self.batch_size
        return self.epoch_order(epoch), start, start + self.examples_after(index + 1) - self.examples_after(index)

    def _step(self, order: Indices, start: int, stop: int) -> Step:
        if not self.with_kl_rows:
            return Step(order[start:stop], np.zeros(0, np.int64))
        keys = self.rows["prompt_key"]
        rows = order[start:stop].ravel()
        by_prompt: dict[int, list[int]] = {}
        for row in rows.tolist():
            by_prompt.setdefault(keys[row], []).append(row)
        groups = list(by_prompt.values())
        if len(groups) == 1:
            later = np.roll(order, -stop, axis=0).ravel()
            later_keys = keys[later]
            groups.append(later[later_keys == later_keys[np.argmax(later_keys != keys[rows[0]])]].tolist())
        partner = {
            row: following[j % len(following)]
            for group, following in zip(groups, [*groups[1:], groups[0]], strict=True)
            for j, row in enumerate(group)
        }
        return Step(order[start:stop], np.array([partner[row] for row in rows.tolist()], np.int64))

    def _epoch_order(self, epoch: int) -> Indices:
        if not self.shuffle:
            return self.examples
        first_rows = self.examples[:, 0]
        if self.whole_prompts:
            group = np.unique(self.rows["prompt_key"][first_rows], return_inverse=True)[1]
        else:
            group = _groups(self.rows[first_rows], size=2 // self.examples.shape[1])
        desirable = np.bincount(group, weights=self.rows["desirable"][first_rows])
        strata = 3 * np.bincount(group) + desirable

        # The shuffle is stratified by label: each stratum is shuffled, then spaced evenly over the epoch.
        generator = np.random.default_rng([self.seed, epoch])
        place = np.zeros(len(strata))
        for stratum in np.unique(strata):
            members = generator.permutation(np.flatnonzero(strata == stratum))
            place[members] = (np.arange(len(members)) + generator.random()) / len(members)
        return self.examples[np.argsort(place[group], kind="stable")]


def _groups(rows: NDArray, size: int) -> Indices:
    """Numbers the groups: each prompt's examples, `size` at a time in file order. A pair's rows stay together."""
    from_pair = rows["kind"] == Kind.PAIR
    order = np.lexsort((from_pair, rows["prompt_key"]))
    keys, kinds = rows["prompt_key"][order], from_pair[order]
    starts_run = np.r_[True, (keys[1:] != keys[:-1]) | (kinds[1:] != kinds[:-1])]
    position = np.arange(len(rows))
    within_run = position - np.maximum.accumulate(np.where(starts_run, position, 0))
    group = np.empty(len(rows), np.int64)
    group[order] = np.cumsum(within_run % size == 0) - 1
    return group
