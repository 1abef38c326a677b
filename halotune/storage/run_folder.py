"""A run folder: its lock, which files in it are halotune's, and whether its run is new, unfinished or finished."""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from halotune.core.atomic import remove, write_text
from halotune.core.errors import UsageError
from halotune.storage.model_files import MODEL_PARTS, ModelFiles, overwrite_refused

FORMAT_VERSION = 1
TEMPLATE = "used_template.jinja"

HISTORY = {"trained": "training_prompts.u64", "contexts": "training_contexts.u64", "held_out": "held_out_prompts.u64"}
REPORT, REPLIES_SHOWN, ENDING = "report.html", "shown_replies.json", "ending.txt"
DATA_REPORT = "data_report.json"

# The files that each mode writes besides run.json, config.yaml and summary.json.
_EVALUATION = (REPLIES_SHOWN, "metrics.jsonl", DATA_REPORT, REPORT)
_RESULTS = {
    "train": (ENDING, *HISTORY.values(), *_EVALUATION),
    "eval": _EVALUATION,
    "sample": ("samples.jsonl", "alpaca_eval.json"),
    "label": ("verdicts.jsonl", "scored.jsonl", "feedback.jsonl"),
}
_OTHER_NAMES = {"train": (*MODEL_PARTS, "checkpoints", "exports", "replies", TEMPLATE), "eval": ("replies",)}
# The files that halotune writes in subfolders, where users keep files too. safetensors writes through a .tmp file.
CHECKPOINT_FILE = r"manifest\.json|process\d{4}-\d{4}\.safetensors|\.tmp\w{6}"
_IN_SUBFOLDERS = re.compile(
    rf"checkpoints/((step|best)-\d{{8}}|draft)/({CHECKPOINT_FILE})|checkpoints/failure\.json|"
    r"checkpoints/reference/(values\.f32|ends\.i64|tokens\.json)|"
    r"replies/([0-9a-f]{8}/)?(step-\d+|model|reference|opponent|verdicts)\.jsonl"
)
# These two are also written to folders that hold no run, so they are recognized by their content.
_MARKERS = {REPORT: " · halotune</title>", DATA_REPORT: '"contradictory": '}


class RunFolder:
    def __init__(self, path: Path, mode: str = "train") -> None:
        self.path, self.mode = path, mode
        self.checkpoints = path / "checkpoints"
        self.reference = self.checkpoints / "reference"
        self.metrics = path / "metrics.jsonl"

    def record(self) -> dict[str, Any]:
        """The content of run.json: the identity, the start date, and an id for wandb.

        Empty for a new run, and for another program's file of that name.
        """
        record = self.read("run.json")
        if not (isinstance(record.get("format_version"), int) and {"id", "started", "identity"} <= record.keys()):
            return {}
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{self.path} was written by a newer halotune. Upgrade to use it.")
        return record

    def config(self) -> dict[str, Any]:
        return self.read("config.yaml")

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.path / name
        try:
            text = path.read_text(encoding="utf-8") if path.is_file() else "{}"
            return dict(yaml.load(text, yaml.CSafeLoader) if name.endswith(".yaml") else json.loads(text))
        except (ValueError, TypeError, yaml.YAMLError):
            raise UsageError(f"{path} is corrupt. Restore it, or use another run.") from None

    def holds_results(self) -> bool:
        return any(path.stat().st_size for path in self._results())

    def holds_model(self) -> bool:
        return any((self.path / "FINAL").glob("*.safetensors"))

    def is_finished(self) -> bool:
        return (self.path / "summary.json").exists()

    def metric(self, name: str) -> float | None:
        return self.read("summary.json").get("eval_after", {}).get(name)

    def check_can_run(self, identity: dict[str, Any], overwrite: bool, inputs: Sequence[Path]) -> None:
        """Raises if the folder holds anything but this run, or with `overwrite`, another run of the same mode.

        Also raises if the run would delete one of its `inputs`, or replace a user's file.
        """
        record = self.record()
        if not record:
            names = ("run.json", "config.yaml", "summary.json", *_RESULTS[self.mode], *_OTHER_NAMES.get(self.mode, ()))
            for path in (self.path / name for name in names):
                if path.exists(follow_symlinks=False) and not (path.name == DATA_REPORT and _has_marker(path)):
                    raise UsageError(f"{self.path} holds {path.name}, but no halotune run. Use another exp_name.")
            return
        if (mode := record.get("mode", "train")) != self.mode:
            hint = f" To use its model, set model.load_from={self.path}." if mode == "train" else ""
            raise UsageError(
                f"{self.path} holds a run of mode={mode}, so mode={self.mode} needs another exp_name.{hint}"
            )
        if not overwrite:
            self._check_identity(identity, record)
            if self.is_finished():
                return
        for name in _MARKERS.keys() & _RESULTS[self.mode]:
            check_may_replace(self.path / name)
        to_delete = self._own_files() if overwrite else []
        if self.mode == "train":
            for path in self.checkpoints.glob("*") if overwrite else ():
                # A symlink's target is not deleted, so the new run would resume from it.
                if path.is_symlink() and re.fullmatch(r"(step|best)-\d{8}|reference", path.name):
                    raise overwrite_refused(path)
            ModelFiles(self.path).check_can_save()
            to_delete += [path for model in self._models(with_exports=overwrite) for path in model.ours()]
        self._check_keeps_inputs(inputs, to_delete)

    def _check_keeps_inputs(self, inputs: Sequence[Path], to_delete: list[Path]) -> None:
        root = self.path.resolve()
        # A folder elsewhere may hold symlinks to the run's files.
        locations = (path.resolve() for item in inputs for path in (item, *item.glob("*")))
        for location in (location for location in locations if location.is_relative_to(root)):
            if any(path.resolve().is_relative_to(location) for path in to_delete):
                raise UsageError(f"This run would delete {location}, which is one of its inputs. Use another exp_name.")

    def _check_identity(self, identity: dict[str, Any], record: dict[str, Any]) -> None:
        stored = record["identity"]
        names = [*(name for name in identity if name not in stored), *stored]
        names = [name for name in names if identity.get(name) != stored.get(name)]
        # Content digests, such as "the data", come first: they are the cause when an `auto` setting has changed.
        changed = [name for name in names if name.startswith("the ")]
        changed += [f"{key} ({stored.get(key)} then, {identity.get(key)} now)" for key in names if key not in changed]
        if changed:
            raise UsageError(
                f"{self.path} holds another run. What differs: {'; '.join(changed)}. "
                "Use another exp_name, or overwrite=true to start it over."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The OS releases the lock when its process dies, so a killed run leaves none behind."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(f"Another run is writing to {self.path}. Wait for it, or use another exp_name.") from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror}. Set cache_dir to another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def start(self, identity: dict[str, Any], today: date, arguments: Sequence[str]) -> None:
        remove(self._own_files(), self.path)
        for model in self._models(with_exports=True):
            remove([*model.ours(), model.manifest], self.path)
        if self.mode == "train":
            ModelFiles(self.path).manifest.touch()
        record = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "started": today.isoformat()}
        self.write("run.json", record | {"mode": self.mode, "arguments": list(arguments), "identity": identity})

    def write(self, name: str, content: dict[str, Any]) -> None:
        is_yaml = name.endswith(".yaml")
        text = yaml.safe_dump(content, sort_keys=False) if is_yaml else json.dumps(content, indent=2) + "\n"
        check_may_replace(self.path / name)
        write_text(self.path / name, text)

    def _own_files(self) -> list[Path]:
        """All but the model files. summary.json marks a finished run, so it is written last and removed first."""
        return [self.path / "summary.json", *self._results(), self.path / "config.yaml"]

    def _results(self) -> list[Path]:
        folders = [self.path / name for name in _OTHER_NAMES.get(self.mode, ())]
        inside = (path for folder in folders for path in folder.rglob("*"))
        ours = [path for path in inside if _IN_SUBFOLDERS.fullmatch(path.relative_to(self.path).as_posix())]
        return [path for path in (*(self.path / name for name in _RESULTS[self.mode]), *ours) if path.is_file()]

    def _models(self, with_exports: bool) -> list[ModelFiles]:
        exports = [path for path in numbered(self.path / "exports", "step") if with_exports and not path.is_symlink()]
        return list(map(ModelFiles, [self.path, *exports])) if self.mode == "train" else []


def numbered(folder: Path, kind: str) -> list[Path]:
    """Subfolders named like step-00000012, in order. A user's step-best or step-00000012.tar does not match."""
    return sorted(path for path in folder.glob(f"{kind}-{'[0-9]' * 8}") if path.is_dir())


def check_may_replace(path: Path) -> None:
    if path.name in _MARKERS and path.exists() and not _has_marker(path):
        raise overwrite_refused(path)


def _has_marker(path: Path) -> bool:
    return path.is_file() and _MARKERS[path.name].encode() in path.read_bytes()


def find_source_run(model: Path) -> RunFolder | None:
    """The training run, if `model` is its folder, its FINAL/, its adapter/ or one of its exports."""
    path = model.resolve()
    if path.name in ("FINAL", "adapter"):
        path = path.parent
    if path.parent.name == "exports" and not (path / "run.json").exists():
        path = path.parents[1]
    run = RunFolder(path)
    record = run.record()
    return run if record and record.get("mode", "train") == "train" and run.config() else None
