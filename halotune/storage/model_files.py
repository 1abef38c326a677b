"""Tracks which files in FINAL/ and adapter/ halotune wrote. Libraries choose their names, and users add their own.

Each is recorded in a manifest with its checksum, and is only deleted or replaced while it still matches.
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

MANIFEST = ".model_files"
MODEL_PARTS = ("FINAL", "adapter", "value_head.safetensors")

# Releases up to 0.2.0 kept no manifest, so in their folders the files with these names count as ours.
_STANDARD_NAMES = re.compile(
    r"value_head\.safetensors|(FINAL|adapter)/("
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja|base_fingerprint\.txt|"
    r"(adapter_model|loreft|model(-\d{5}-of-\d{5})?)\.safetensors|model\.safetensors\.index\.json|loreft\.json|"
    r"README\.md)"
)
_OUR_MODEL_CARD = re.compile(b" by halotune, as it was after step |# Model Card for Model ID")


class ModelFiles:
    def __init__(self, folder: Path) -> None:
        """`folder` is a run folder, or a subfolder of its exports/."""
        self.folder, self.manifest = folder, folder / MANIFEST

    def ours(self) -> list[Path]:
        files = [path for path in self._files() if not path.is_symlink()]
        if self.manifest.exists():
            entries = set(self.manifest.read_text(encoding="utf-8").splitlines())
            return [path for path in files if _entry(path, self.folder) in entries]
        standard = filter(self._has_standard_name, files)
        return [path for path in standard if path.suffix != ".md" or _OUR_MODEL_CARD.search(path.read_bytes())]

    def owned_even_if_edited(self, paths: Iterable[Path]) -> list[Path]:
        lines = self.manifest.read_text(encoding="utf-8").splitlines() if self.manifest.exists() else []
        listed = {self.folder / line.partition(" ")[2] for line in lines}
        return [path for path in paths if path in listed or self._has_standard_name(path)]

    def check_can_save(self) -> None:
        """Called before training, so that a user's file does not make the run fail only when it saves the model."""
        standard = [path for path in self._files() if self._has_standard_name(path) and path.parent != self.folder]
        self._check_replaceable([*standard, self.folder / "FINAL" / "config.json"])

    @contextmanager
    def staging(self, replaces_all: bool) -> Iterator[Path]:
        """A temporary folder. Its files are moved into place only after all of them have been written."""
        staging = self.folder / ".saving.draft"
        rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            new = {self.folder / path.relative_to(staging): path for path in staging.rglob("*") if path.is_file()}
            self._check_replaceable(target for target, path in new.items() if not _is_same(target, path))
            old = self.ours()
            entries = [*(_entry(path, self.folder) for path in old), *(_entry(path, staging) for path in new.values())]
            write_text(self.manifest, "".join(f"{entry}\n" for entry in entries))
            remove(old if replaces_all else [], self.folder)
            # The weights are moved last, so that a folder which has them is complete.
            for target in sorted(new, key=lambda target: target.suffix == ".safetensors"):
                target.parent.mkdir(parents=True, exist_ok=True)
                new[target].replace(target)
        finally:
            rmtree(staging, ignore_errors=True)

    def _check_replaceable(self, targets: Iterable[Path]) -> None:
        ours = self.ours()
        for target in targets:
            if target.parent != self.folder and (target.parent.is_symlink() or target.parent.is_file()):
                raise overwrite_refused(target.parent)
            if target.exists(follow_symlinks=False) and target not in ours:
                raise overwrite_refused(target)

    def _files(self) -> list[Path]:
        parts = [self.folder / name for name in MODEL_PARTS if not (self.folder / name).is_symlink()]
        return [path for part in parts for path in (part, *part.rglob("*")) if path.is_file()]

    def _has_standard_name(self, path: Path) -> bool:
        return bool(_STANDARD_NAMES.fullmatch(path.relative_to(self.folder).as_posix()))


def overwrite_refused(path: Path) -> UsageError:
    return UsageError(f"{path} is not as halotune wrote it, and would be replaced. Move it, or use another exp_name.")


def _entry(path: Path, folder: Path) -> str:
    return f"{_checksum(path)} {path.relative_to(folder).as_posix()}"


def _is_same(target: Path, new: Path) -> bool:
    return target.is_file() and not target.parent.is_symlink() and filecmp.cmp(target, new, shallow=False)


def _checksum(path: Path) -> str:
    """Covers only the size and the first 4 MB, since weights are too large to read in full."""
    with path.open("rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read(1 << 22), seed=path.stat().st_size)
