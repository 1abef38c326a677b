"""Cached tokens are reused only while everything that produced them is unchanged."""

from pathlib import Path

import pytest

from halotune.dataloaders import dataset
from halotune.dataloaders.store.cache import cached_corpus
from tests.dataloaders.test_formats import PAIRS
from tests.support import tiny


class InterruptedWrite(Exception):
    pass


def test_the_key_covers_data_tokenizer_template_and_limits(read, tmp_path, monkeypatch):
    writes, write = [], dataset.write_corpus
    monkeypatch.setattr(dataset, "write_corpus", lambda *args, **kwargs: writes.append(None) or write(*args, **kwargs))
    monkeypatch.setenv("HALOTUNE_CACHE", str(tmp_path / "cache"))
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", PAIRS)
    assert read("dpo", path).rows == read("dpo", path, {"lr": 0.5, "seed": 9}).rows and len(writes) == 1
    changes = [
        {"template": "plain"},
        {"template_args.x": 1},
        {"model.max_length": 99},
        {"model.added_tokens": ["NA"]},
        {"columns.chosen": "rejected", "columns.rejected": "chosen"},
    ]
    for count, change in enumerate(changes, start=2):
        read("dpo", path, change)
        assert len(writes) == count
    path.write_text(path.read_text().replace("007", "008"))
    assert read("dpo", path).rows[0].reply.startswith("008")


def test_the_key_covers_the_code_in_every_subfolder(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOTUNE_CACHE", str(tmp_path))
    read_bytes = Path.read_bytes

    def key_after_editing(edited):
        def write(folder):
            raise InterruptedWrite(folder.stem)

        with monkeypatch.context() as patch, pytest.raises(InterruptedWrite) as stop:
            patch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path.resolve() == edited))
            cached_corpus("the same data", write)
        return str(stop.value)

    sources = [path.resolve() for path in (tiny.ROOT / "dataloaders").rglob("*.py")]
    assert {path.parent.name for path in sources} >= {"dataloaders", "formats", "readers", "store", "tokenization"}
    assert key_after_editing(None) == key_after_editing(None)
    assert len({key_after_editing(path) for path in (None, *sources)}) == 1 + len(sources)
