from itertools import count

import pytest

from halotune.dataloaders.example import Dropped, canonical_texts
from halotune.dataloaders.sources import open_splits
from halotune.settings import SourceSettings
from tests.support import tiny


@pytest.fixture
def parse(tmp_path):
    """Parses rows or a path without starting a command. Two equal results are tokenized alike.

    Each reply gives its prompt's and its own canonical text, its label and its score. A dropped row gives its reason.
    """
    numbers = count()

    def run(rows, **settings):
        path = tiny.write_jsonl(tmp_path / f"parsed{next(numbers)}.jsonl", rows) if isinstance(rows, list) else rows
        found = []
        for split in open_splits(SourceSettings(datasets=(str(path),), **settings)):
            for _, item in split:
                if isinstance(item, Dropped):
                    found.append(item.reason)
                    continue
                prompt, *texts = canonical_texts(item)
                found += [
                    (prompt, text, one.desirable, one.score) for text, one in zip(texts, item.replies, strict=True)
                ]
        assert found
        return found

    return run
