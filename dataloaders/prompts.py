"""A dataset as text, for the modes that generate replies or judge them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from halotune.core.errors import UsageError
from halotune.dataloaders.conversations import LINK, History, links_of
from halotune.dataloaders.example import BadRow, Dropped, Example, Kind, canonical_texts, without_replies
from halotune.dataloaders.formats.messages import resembles_messages
from halotune.dataloaders.sources import Split, SplitName
from halotune.dataloaders.splits import no_test_rows_error, split_rows
from halotune.dataloaders.store.corpus import ROW
from halotune.settings import SourceSettings


@dataclass(frozen=True, slots=True)
class Prompt:
    example: Example
    """Without replies."""
    key: int
    """The same hash as the corpus's `prompt_key`."""
    place: str
    references: list[str] = field(default_factory=list)
    """The desirable replies that the data has for this prompt."""

    @staticmethod
    def of(place: str, example: Example) -> "Prompt":
        try:
            return Prompt(without_replies(example), xxhash.xxh3_64_intdigest(canonical_texts(example)[0]), place)
        except BadRow as problem:
            raise UsageError(problem.at(place)) from None

    @property
    def string_or_messages(self) -> str | list[dict[str, Any]]:
        """A single question as a string, and anything else as messages."""
        first, *others = self.example.prompt
        is_question = not others and first.keys() == {"role", "content"} and first["role"] == "user"
        return first["content"] if is_question else list(self.example.prompt)

    @property
    def columns(self) -> dict[str, Any]:
        written = self.string_or_messages
        if isinstance(written, str) and resembles_messages(written):  # It would be read back as those messages.
            written = list(self.example.prompt)
        return {"prompt": written} | ({"tools": self.example.tools} if self.example.tools else {})

    @property
    def text(self) -> str:
        """The prompt as one string, for code that cannot take messages."""
        written = self.string_or_messages
        return written if isinstance(written, str) else "\n\n".join(f"{m['role']}: {m['content']}" for m in written)


def iter_examples(
    splits: list[Split], settings: SourceSettings, dropped: Counter[str], history: History | None = None
) -> Iterator[tuple[str, Example]]:
    """With split=train, every example outside the datasets' test splits. With split=test, those held out."""
    for split in splits:
        split.log_guesses()
    if settings.split == "train":
        yield from _examples([split for split in splits if split.side != SplitName.TEST] or splits, dropped)
        return
    yield from _examples([split for split in splits if split.side == SplitName.TEST], dropped)
    if unsplit := [split for split in splits if split.side == SplitName.EITHER]:
        keys = _held_out_keys(splits, settings, history)
        yield from (item for item in _examples(unsplit, Counter()) if Prompt.of(*item).key in keys)


def read_prompts(
    splits: list[Split], settings: SourceSettings, limit: int | None, dropped: Counter[str], history: History | None
) -> list[Prompt]:
    """The distinct prompts in file order. At most `limit`: a seeded sample, or the first if shuffle=false."""
    prompts = _distinct(iter_examples(splits, settings, dropped, history))
    if not prompts:
        reasons = ", ".join(f"{count} for {reason}" for reason, count in dropped.items())
        raise UsageError(f"datasets: every row was dropped: {reasons}.") if dropped else no_test_rows_error(history)
    order = np.random.default_rng(settings.seed).permutation(len(prompts)) if settings.shuffle else range(len(prompts))
    return [prompts[index] for index in np.sort(order[:limit])]


def prompts_with_keys(splits: list[Split], keys: Iterable[int], needs_references: bool) -> list[Prompt]:
    """The held-out prompts with these keys. References may be in any row, so collecting them reads all the data."""
    wanted, missing = set(keys), set(keys)

    def found() -> Iterator[tuple[str, Example]]:
        for place, example in _examples([split for split in splits if split.side != SplitName.TRAIN], Counter()):
            if (key := Prompt.of(place, example).key) in wanted:
                missing.discard(key)
                yield place, example
            if not missing and not needs_references:
                return

    return _distinct(found())


def _distinct(examples: Iterable[tuple[str, Example]]) -> list[Prompt]:
    prompts: dict[int, Prompt] = {}
    for place, example in examples:
        prompt = Prompt.of(place, example)
        prompt = prompts.setdefault(prompt.key, prompt)
        good = (reply for reply in example.replies if reply.desirable and reply.score is None)
        prompt.references.extend(text for reply in good if (text := reply.turns[0]["content"]).strip())
    return list(prompts.values())


def _examples(splits: list[Split], dropped: Counter[str]) -> Iterator[tuple[str, Example]]:
    for split in splits:
        for place, item in split:
            if isinstance(item, Dropped):
                dropped[item.reason] += 1
            else:
                yield place, item


def _held_out_keys(splits: list[Split], settings: SourceSettings, history: History | None) -> set[int]:
    """Reproduces training's split, in which prompts without a reply take no part."""
    links: list[tuple[int, int, bool]] = []

    def entries() -> Iterator[tuple[int, SplitName, Kind, bool]]:
        for split in splits:
            for place, example in _examples([split], Counter()):
                key = Prompt.of(place, example).key
                links.extend(links_of(example, canonical_texts(without_replies(example))[0], key))
                yield key, split.side, example.kind, all(reply.desirable for reply in example.replies)

    rows = np.fromiter(entries(), [(name, ROW[name]) for name in ("prompt_key", "side", "kind", "desirable")])
    is_bare = rows["kind"] == Kind.PROMPT
    rows = rows if is_bare.all() or (history and not history.lacks_last_run) else rows[~is_bare]
    is_test = split_rows(rows, np.array(links, LINK), settings, history).is_test
    return set(rows["prompt_key"][is_test & (rows["side"] == SplitName.EITHER)].tolist())
