"""Which files in FINAL/ and adapter/ are halotune's. Libraries name them, and users put their own beside them.

So each is entered in a list with its checksum, and only a file that is still as listed is deleted or replaced.
"""

import filecmp
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree

import xxhash

from halotune.core.atomic import remove, write_text
from halotune.core.errors import UsageError

LIST = ".model_files"
MODEL_PARTS = ("FINAL", "adapter", "value_head.safetensors")

# The names that a saved model usually has. Releases up to 0.2.0 kept no list, so in their folders these count as ours.
_USUAL = re.compile(
    r"value_head\.safetensors|(FINAL|adapter)/("
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja|base_fingerprint\.txt|"
    r"(adapter_model|loreft|model(-\d{5}-of-\d{5})?)\.safetensors|model\.safetensors\.index\.json|loreft\.json|"
    r"README\.md)"
)
_IN_OUR_CARDS = (b" by halotune, as it was after step ", b"# Model Card for Model ID")


class ModelFiles:
    def __init__(self, folder: Path) -> None:
        """`folder` is a run's, or one in its exports/."""
        self.folder, self.list = folder, folder / LIST

    def ours(self) -> list[Path]:
        files = [path for path in self._files() if not path.is_symlink()]
        if self.list.exists():
            entries = set(self.list.read_text(encoding="utf-8").splitlines())
            return [path for path in files if _entry(path, self.folder) in entries]
        usual = filter(self._is_usual, files)
        return [path for path in usual if path.suffix != ".md" or any(map(path.read_bytes().count, _IN_OUR_CARDS))]

    def named_as_ours(self, paths: Iterable[Path]) -> list[Path]:
        """Those that halotune wrote, also where they were edited since."""
        lines = self.list.read_text(encoding="utf-8").splitlines() if self.list.exists() else []
        listed = {self.folder / line.partition(" ")[2] for line in lines}
        return [path for path in paths if path in listed or self._is_usual(path)]

    def check_nothing_is_in_the_way(self) -> None:
        """Before training, so that it does not come to light only when the model is saved."""
        usual = [path for path in self._files() if self._is_usual(path) and path.parent != self.folder]
        self._check_free([*usual, self.folder / "FINAL" / "config.json"])

    @contextmanager
    def staging(self, replaces_all: bool) -> Iterator[Path]:
        """What is written there moves into the folder only once all of it is whole."""
        staging = self.folder / ".saving.draft"
        rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            new = {self.folder / path.relative_to(staging): path for path in staging.rglob("*") if path.is_file()}
            self._check_free(place for place, path in new.items() if not _is_same(place, path))
            old = self.ours()
            entries = [*(_entry(path, self.folder) for path in old), *(_entry(path, staging) for path in new.values())]
            write_text(self.list, "".join(f"{entry}\n" for entry in entries))
            remove(old if replaces_all else [], self.folder)
            # The weights go last, so that a folder which has them is whole.
            for place in sorted(new, key=lambda place: place.suffix == ".safetensors"):
                place.parent.mkdir(parents=True, exist_ok=True)
                new[place].replace(place)
        finally:
            rmtree(staging, ignore_errors=True)

    def _check_free(self, places: Iterable[Path]) -> None:
        ours = self.ours()
        for place in places:
            if place.parent != self.folder and (place.parent.is_symlink() or place.parent.is_file()):
                raise in_the_way(place.parent)
            if place.exists(follow_symlinks=False) and place not in ours:
                raise in_the_way(place)

    def _files(self) -> list[Path]:
        parts = [self.folder / name for name in MODEL_PARTS if not (self.folder / name).is_symlink()]
        return [path for part in parts for path in (part, *part.rglob("*")) if path.is_file()]

    def _is_usual(self, path: Path) -> bool:
        return bool(_USUAL.fullmatch(path.relative_to(self.folder).as_posix()))


def in_the_way(path: Path) -> UsageError:
    return UsageError(f"{path} is not as halotune wrote it, and would be replaced. Move it, or use another exp_name.")


def _entry(path: Path, folder: Path) -> str:
    return f"{_checksum(path)} {path.relative_to(folder).as_posix()}"


def _is_same(place: Path, new: Path) -> bool:
    return place.is_file() and not place.parent.is_symlink() and filecmp.cmp(place, new, shallow=False)


def _checksum(path: Path) -> str:
    """Of its size and its first megabytes: weights are too large to read for this."""
    with path.open("rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read(1 << 22), seed=path.stat().st_size)
