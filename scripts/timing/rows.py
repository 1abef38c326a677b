"""A benchmark's rows, in TRL's conversational layout, which both trainers read."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from halotune.core.atomic import write_lines
from halotune.dataloaders.example import Example
from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.readers.locations import locate
from halotune.dataloaders.sources import Split, SplitName
from halotune.settings import LabelSettings

# Each kind of work, with its title. Its name starts with its loss.
WORKS = {
    "kto": "KTO on HH pairs",
    "dpo": "DPO on HH pairs",
    "sft": "SFT on HH",
    "kto-single": "KTO with one reply a prompt",
    "dpo-long": "DPO with short prompts and long replies",
}


def write_rows(path: Path, work: str, data: str, skip: int, count: int) -> Path:
    """From `count` pairs. If the data has too few, they are used again, each time with a prompt of their own."""
    split = Split(locate(data, RowParser().is_header).train[0], SplitName.TRAIN, {}, LabelSettings())
    pairs = (item for _, item in split if isinstance(item, Example) and (work != "dpo-long" or _is_long(item)))
    pool = list(islice(pairs, skip + count))
    numbered = islice(enumerate(cycle(pool)), skip, skip + count)
    write_lines(
        path, (row for number, pair in numbered for row in _rows(work, _varied(pair, number // len(pool)), number))
    )
    return path


def _is_long(pair: Example) -> bool:
    """Yet within TRL's default length, so that neither trainer cuts it."""
    is_short = sum(len(turn["content"]) for turn in pair.prompt) < 300
    return is_short and all(500 < len(reply.turns[0]["content"]) < 2000 for reply in pair.replies)


def _varied(pair: Example, lap: int) -> Example:
    *earlier, question = pair.prompt
    return replace(pair, prompt=(*earlier, question | {"content": f"{question['content']} {lap}"})) if lap else pair


def _rows(work: str, pair: Example, number: int) -> Iterator[dict[str, Any]]:
    chosen, rejected = (reply.turns for reply in pair.replies)
    labelled = [{"completion": chosen, "label": True}, {"completion": rejected, "label": False}]
    rows: dict[str, list[Any]] = {
        "sft": [{"completion": chosen}],
        "kto": labelled,
        "kto-single": [labelled[number % 2]],
    }
    for row in rows.get(work, [{"chosen": chosen, "rejected": rejected}]):
        yield {"prompt": pair.prompt, **row}
