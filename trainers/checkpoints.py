"""Checkpoints in one format for all backends: full tensors by name, spread over each rank's safetensors files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from halotune.core import compat
from halotune.core.console import log
from halotune.core.errors import TrainingError, UsageError, first_line
from halotune.runtime.world import World
from halotune.storage.run_folder import CHECKPOINT_FILE, RunFolder, numbered
from halotune.trainers.backends.single import Backend
from halotune.trainers.state import State

FORMAT_VERSION = 1
MANIFEST, FAILURE = "manifest.json", "failure.json"
FILE_BYTES = 1 << 31


@dataclass(frozen=True)
class Checkpoints:
    """Its methods are collectives: call them on every rank."""

    folder: Path
    world: World
    keep: int

    def save(self, backend: Backend, state: State, is_kept: bool = False) -> Path:
        """`is_kept` exempts it from pruning."""
        path = self._path(state.step)
        self._write(path, _entries(backend, with_optimizer=True), state=asdict(state), is_kept=is_kept)
        if self.world.is_rank_zero:
            self._prune(path)
        return path

    def save_best(self, backend: Backend, step: int) -> None:
        self._write(self.best(step), _entries(backend, with_optimizer=False))
        if self.world.is_rank_zero:
            self._prune_best(also_needed=step)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, intact or not. This one is not a collective."""
        return [int(path.name.removeprefix("step-")) for path in numbered(self.folder, "step") if _own_files(path)]

    def newest(self, up_to: int | None = None) -> Path | None:
        """The newest intact checkpoint. For a failed run, the newest from before the failure."""
        last = self.failure().get("good_step") if up_to is None else up_to
        steps = [step for step in self.steps() if last is None or step <= last]
        for path in map(self._path, reversed(self.world.gather(steps)[0])):
            if self._is_intact(path):
                best = self.state_of(path).best_step
                if best is None or not self.best(best).exists() or self._is_intact(self.best(best)):
                    return path
            log(f"Skipping the corrupt checkpoint {path}.")
        return None

    def at_step(self, step: int) -> Path | None:
        return path if self._is_intact(path := self._path(step)) else None

    def weights(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        for name in _manifest(path)["files"]:
            with safe_open(path / name, "pt") as file:
                keys = (key for key in file.offset_keys() if key.endswith("/weight"))
                yield from ((key.removesuffix("/weight"), file.get_tensor(key)) for key in keys)

    def state_of(self, path: Path) -> State:
        state = _manifest(path)["state"]
        state.pop("metrics_bytes", None)  # Releases up to 0.2.0 stored it.
        return State(**state)

    def failure(self) -> dict[str, Any]:
        """The `message` and `good_step` of a run that would only fail again if it were resumed. Otherwise empty."""
        return RunFolder(self.folder).read(FAILURE)

    def record_failure(self, message: str, good_step: int) -> None:
        if self.world.is_rank_zero:
            with suppress(OSError):  # Without the record, the same command trains until it fails again.
                self.folder.mkdir(exist_ok=True)
                RunFolder(self.folder).write(FAILURE, {"message": message, "good_step": good_step})
        self.world.wait()

    def load(self, path: Path, backend: Backend) -> None:
        """Loads the weights, and the optimizer's state if the checkpoint has it."""
        manifest = _manifest(path)
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path / name, "pt")) for name in manifest["files"]]
            stored = {key: file for file in files for key in file.offset_keys()}
            by_weight: dict[str, dict[str, Any]] = {}
            for key, value in (stored | manifest["values"]).items():
                name, _, part = key.rpartition("/")
                by_weight.setdefault(name, {})[part] = value
            for name in by_weight.keys() ^ backend.weights.keys():
                raise UsageError(f"{path} does not fit this model: {name} is trained in only one of them.")
            for name, weight in backend.weights.items():
                parts = {
                    part: value.get_tensor(f"{name}/{part}") if hasattr(value, "get_tensor") else value
                    for part, value in sorted(by_weight[name].items())
                }
                backend.assign(weight, parts.pop("weight"))
                if parts:
                    backend.assign_optimizer_state(weight, parts)

    def best(self, step: int) -> Path:
        return self.folder / f"best-{step:08}"

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def _write(self, path: Path, entries: Iterator[tuple[str, Any]], **extras: Any) -> None:
        """The manifest is written after all other files are on disk, so it marks a complete checkpoint."""
        staging = self.folder / "draft"
        writer = _Writer(staging, self.world.rank)
        if self.world.is_rank_zero:
            _remove(staging)
        self.world.wait()
        values, bytes_by_rank = {}, [0] * self.world.size
        for key, value in entries:
            if not isinstance(value, Tensor):
                values[key] = value
                continue
            owner = bytes_by_rank.index(min(bytes_by_rank))
            bytes_by_rank[owner] += value.nbytes
            if owner == self.world.rank:
                writer.add(key, value)
        writer.flush()

        results = self.world.gather((writer.checksums, writer.failure))
        failure = next((failure for _, failure in results if failure), None)
        if self.world.is_rank_zero and not failure:
            files = {name: checksum for checksums, _ in results for name, checksum in checksums.items()}
            manifest = {"format_version": FORMAT_VERSION, "files": files, "values": values, **extras}
            failure = _commit(staging, path, manifest)
        if failure := self.world.gather(failure)[0]:
            if self.world.is_rank_zero:
                _remove(staging)
            raise TrainingError(
                f"Cannot write {path}: {failure}. Earlier checkpoints are whole. Free some disk space, "
                "then run the same command to resume."
            )

    def _is_intact(self, path: Path) -> bool:
        try:
            files = list(_manifest(path)["files"].items())[self.world.rank :: self.world.size]
            is_intact = all(_checksum(path / name) == checksum for name, checksum in files)
        except (OSError, ValueError, KeyError):
            is_intact = False
        return self.world.all(is_intact)

    def _prune(self, newest: Path) -> None:
        """Also removes checkpoints later than `newest`, which the resume skipped as corrupt."""
        manifests = {path: manifest for path, manifest in self._manifests().items() if path <= newest}
        kept = {*list(manifests)[-self.keep :], *(path for path in manifests if manifests[path]["is_kept"])}
        for path in {*numbered(self.folder, "step")} - kept:
            _remove(path)
        self._prune_best()

    def _prune_best(self, also_needed: int | None = None) -> None:
        steps = [also_needed, *(manifest["state"]["best_step"] for manifest in self._manifests().values())]
        for path in {*numbered(self.folder, "best")} - {self.best(step) for step in steps if step is not None}:
            _remove(path)

    def _manifests(self) -> dict[Path, dict[str, Any]]:
        manifests = {}
        for path in numbered(self.folder, "step"):
            with suppress(OSError, ValueError, KeyError):
                manifests[path] = _manifest(path)
        return manifests


class _Writer:
    """Writes one rank's files. It records an error instead of raising it, so that the rank stays in the collectives."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self.pending: dict[str, Tensor] = {}
        self.pending_bytes = 0
        self.checksums: dict[str, str] = {}
        self.failure: str | None = None

    def add(self, key: str, tensor: Tensor) -> None:
        # bitsandbytes shares its lookup tables between weights, and safetensors refuses shared memory.
        self.pending[key] = tensor.to("cpu", copy=tensor.numel() <= 256 or compat.is_view(tensor)).contiguous()
        self.pending_bytes += tensor.nbytes
        if self.pending_bytes >= FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        path = self.folder / f"process{self.rank:04}-{len(self.checksums):04}.safetensors"
        try:
            if self.pending and not self.failure:
                self.folder.mkdir(parents=True, exist_ok=True)
                save_file(self.pending, path)
                _sync(path)
                self.checksums[path.name] = _checksum(path)
        except (OSError, SafetensorError) as error:
            self.failure = first_line(error)
        self.pending, self.pending_bytes = {}, 0


def _entries(backend: Backend, with_optimizer: bool) -> Iterator[tuple[str, Any]]:
    for name, weight in backend.weights.items():
        yield f"{name}/weight", backend.full_tensor(weight)
        if with_optimizer:
            yield from ((f"{name}/{key}", value) for key, value in backend.optimizer_state(weight))


def _commit(staging: Path, path: Path, manifest: dict[str, Any]) -> str | None:
    try:
        (staging / MANIFEST).write_text(json.dumps(manifest | {"checksum": _digest(manifest)}), encoding="utf-8")
        _sync(staging / MANIFEST)
        _remove(path)
        path.mkdir(exist_ok=True)
        for name in (*manifest["files"], MANIFEST):  # One by one, since either folder may hold a user's files.
            shutil.copymode(staging / MANIFEST, staging / name)  # safetensors ignores the umask.
            shutil.move(staging / name, path / name)
        _sync(path)
        _sync(path.parent)
        _remove(staging)
    except OSError as error:
        return first_line(error)
    return None


def _own_files(path: Path) -> list[Path]:
    """Sorted, so that the manifest is deleted first."""
    return sorted(file for file in path.glob("*") if re.fullmatch(CHECKPOINT_FILE, file.name))


def _remove(path: Path) -> None:
    if not path.is_symlink():  # A user who moved it elsewhere wants to keep it.
        for file in _own_files(path):
            file.unlink()
        with suppress(OSError):  # It holds a user's files.
            path.rmdir()


def _manifest(path: Path) -> dict[str, Any]:
    manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
    if manifest.pop("checksum") != _digest(manifest):
        raise ValueError("the manifest is corrupt")
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer halotune (format {version}). Upgrade to read it.")
    return manifest


def _digest(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
