"""Caches each corpus on disk, keyed by its inputs and by the code of dataloaders/, so that data is tokenized once."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from halotune.core.errors import UsageError
from halotune.dataloaders.store.corpus import METADATA, Corpus

DAYS_KEPT = 30


def cached_corpus(key: object, write: Callable[[Path], None]) -> Corpus:
    """One rank writes while the others wait on a file lock, which cannot time out as a collective would."""
    root = Path(os.getenv("HALOTUNE_CACHE") or Path(HF_HOME) / "halotune").expanduser()
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    folder = root / f"tokens-{xxhash.xxh3_128_hexdigest(repr((key, code)).encode())}"
    temporary = folder.with_suffix(".tmp")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / METADATA).exists():
                _remove_unused(root)
                for stale in (folder, temporary):
                    shutil.rmtree(stale, ignore_errors=True)
                temporary.mkdir()
                try:
                    write(temporary)
                    temporary.rename(folder)
                finally:
                    shutil.rmtree(temporary, ignore_errors=True)
            folder.touch()
            return Corpus.open(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot keep tokens in {root}: {error}. Set HALOTUNE_CACHE in the environment to another folder."
        ) from None


def _remove_unused(root: Path) -> None:
    for path in root.glob("tokens-" + "[0-9a-f]" * 32):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > DAYS_KEPT * 24 * 3600:
                shutil.rmtree(path)
                path.with_suffix(".lock").unlink()
