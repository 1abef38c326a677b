"""Keeps each corpus on disk under a key of everything that went into it, so that data is tokenised once."""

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
from halotune.dataloaders.store.corpus import FACTS, Corpus

DAYS_KEPT = 30


def cached_corpus(ingredients: object, write: Callable[[Path], None]) -> Corpus:
    """Of several processes, one writes while the others wait on a lock, which cannot time out as a collective would."""
    root = Path(os.getenv("HALOTUNE_CACHE") or Path(HF_HOME) / "halotune").expanduser()
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    folder = root / f"tokens-{xxhash.xxh3_128_hexdigest(repr((ingredients, code)).encode())}"
    draft = folder.with_suffix(".draft")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / FACTS).exists():
                _remove_unused(root)
                for stale in (folder, draft):
                    shutil.rmtree(stale, ignore_errors=True)
                draft.mkdir()
                try:
                    write(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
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
