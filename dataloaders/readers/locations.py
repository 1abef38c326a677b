"""Finds the rows that an item of `datasets=[...]` stands for: a name, a file, a folder, a Hub id or a function."""

__lazy_modules__ = ["huggingface_hub"]

import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download

from halotune.core import compat
from halotune.core.errors import UsageError, did_you_mean, first_line
from halotune.core.user_code import import_object, is_import_path
from halotune.dataloaders.example import Record, Records
from halotune.dataloaders.readers.cells import to_builtin
from halotune.dataloaders.readers.files import FORMATS, format_of, read_arrow, read_file
from halotune.dataloaders.readers.public import BUILT_IN, BuiltIn
from halotune.dataloaders.readers.tables import IsHeader

TEST_NAMES = ("test", "validation", "valid", "val", "eval", "dev")
FIRST_ROWS = 1000


@dataclass(frozen=True)
class Table:
    """Rows that can be read any number of times."""

    name: str
    records: Callable[[], Records]
    fingerprint: Callable[[], str]
    """Changes when the rows do."""

    @cached_property
    def first_rows(self) -> list[Record]:
        """Enough rows to infer what the columns hold."""
        return [record for _, record in islice(self.records(), FIRST_ROWS)]


@dataclass(frozen=True)
class Location:
    train: list[Table]
    test: list[Table]


def locate(item: str, is_header: IsHeader) -> Location:
    name, _, copy = item.partition("@")
    path = Path(__file__).parents[1] / "sample" if item == "sample" else Path(item).expanduser()
    if name in BUILT_IN and not (copy and path.exists() and not Path(copy).expanduser().is_dir()):  # As hh@2.jsonl.
        if copy and not Path(copy).expanduser().is_dir():
            raise UsageError(f"datasets: there is no folder {copy}. It should hold a copy of {BUILT_IN[name].hub_id}.")
        return _hf_dataset(name, str(Path(copy).expanduser()) if copy else BUILT_IN[name].hub_id, BUILT_IN[name])
    if path.is_dir():
        return _folder(path, is_header)
    if path.exists():
        return Location([_file(path, is_header)], [])
    if is_loader(item):
        return _function(item)
    if (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?", item)) and format_of(path) not in FORMATS:
        known = next((dataset for dataset in BUILT_IN.values() if dataset.hub_id == item), None)
        return _hf_dataset(item, match[1], known, match[2])
    names = ["sample", *BUILT_IN]
    raise UsageError(
        f"datasets: there is no file {item}, and no built-in dataset of that name ({', '.join(names)})."
        + did_you_mean(name, [*names, *map(str, path.parent.glob("*"))])
    )


def is_loader(item: str) -> bool:
    return is_import_path(item) and format_of(Path(item)) not in FORMATS and not Path(item).expanduser().exists()


def _file(path: Path, is_header: IsHeader) -> Table:
    def fingerprint() -> str:
        with path.open("rb") as file:
            return path.name + _digest(iter(partial(file.read, 1 << 22), b""))

    return Table(str(path), partial(read_file, path, is_header), fingerprint)


def _folder(folder: Path, is_header: IsHeader) -> Location:
    """Files are test data if their own name, or their folder's, says so."""
    if _was_saved_by_datasets(folder):
        return _hf_dataset(str(folder), str(folder), None)
    for name in ("feedback.jsonl", "samples.jsonl") if (folder / "run.json").exists() else ():
        if (folder / name).exists():  # The result of mode=label or mode=sample.
            return Location([_file(folder / name, is_header)], [])
    by_split: dict[str, list[Table]] = {}
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "~$")) for part in inside.parts) or path.name.startswith("dataset_info")
        if path.is_file() and format_of(path) in FORMATS and not is_hidden:
            words = re.split(r"[^a-z]+", str(inside).lower())
            split = next((name for name in TEST_NAMES if name in words), "train")
            by_split.setdefault(split, []).append(_file(path, is_header))
    if not by_split:
        raise UsageError(f"datasets: the folder {folder} holds no data files ({', '.join(FORMATS)}).")
    return Location(by_split.get("train", []), next((by_split[name] for name in TEST_NAMES if name in by_split), []))


def _was_saved_by_datasets(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _hf_dataset(name: str, where: str, known: BuiltIn | None, config: str | None = None) -> Location:
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    with _loading(name, where):
        if known and (known.data_dir or known.test_file) and not Path(where).is_dir():
            # `datasets` cannot find part of a repository in its cache when offline. The Hub's client can.
            pattern = known.test_file or f"{known.data_dir}/*"
            where = snapshot_download(where, repo_type="dataset", allow_patterns=pattern)
        if _was_saved_by_datasets(Path(where)):
            splits = datasets.load_from_disk(where)
            splits = splits if isinstance(splits, Mapping) else {known.train if known else "train": splits}
        elif known and known.test_file:
            splits = datasets.load_dataset("json", data_files={"test": f"{where}/{known.test_file}"})
        else:
            config, data_dir = config or (known.config if known else None), known.data_dir if known else None
            load = partial(datasets.load_dataset, where, config, data_dir=data_dir)
            splits = load()
            first = next(iter(splits.values()))
            if first.info.builder_name == "csv":  # Type inference would turn 007 into 7, and NA into nothing.
                # With `features` in place of converters, `datasets` would not find the result when offline.
                splits = load(converters=dict.fromkeys(first.column_names, str), na_filter=False)

    def tables(wanted: Iterable[str]) -> list[Table]:
        key = next((key for key in wanted if key in splits), None)
        if key is None:
            return []
        rows = splits[key]
        batches = partial(rows.with_format("arrow").iter, batch_size=1000)
        files = [Path(file["filename"]) for file in rows.cache_files]
        stamp = json.dumps([compat.dataset_fingerprint(rows), [(str(file), file.stat().st_mtime_ns) for file in files]])
        return [Table(f"{name} ({key})", lambda: read_arrow(batches(), rows.features), lambda: stamp)]

    train = tables([known.train if known else "train", "train"])
    test = tables([known.test if known else "test", *TEST_NAMES])
    if train or test:
        return Location(train, test)
    if len(splits) > 1:
        names = ", ".join(splits)
        raise UsageError(f"datasets: {name} has no train split, only {names}. Write a loader that picks one.")
    return Location(tables(splits), [])


@contextmanager
def _loading(name: str, where: str) -> Iterator[None]:
    from datasets.exceptions import DatasetsError

    try:
        yield
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        cause = first_line(error.__cause__ or error)
        if Path(where).is_dir():
            raise UsageError(f"datasets: cannot read {name} from {where}: {cause}") from None
        copy = f"{name}@FOLDER" if name in BUILT_IN else "FOLDER"
        raise UsageError(
            f"datasets: {where} is not a local file, and cannot be downloaded ({cause}). "
            f"Check the name and the network, or name a local copy: datasets=[{copy}]."
        ) from None


def _function(path: str) -> Location:
    """A loader takes no argument, or the split's name. It may read from anywhere, so its rows are hashed."""
    function = import_object(path, "datasets")
    parameters = list(inspect.signature(function).parameters.values())[:1]
    takes_split = any(one.name == "split" or one.default is one.empty for one in parameters)

    def table(split: str) -> Table:
        def records() -> Records:
            rows = function(split) if takes_split else function()
            rows = rows.to_dict("records") if hasattr(rows, "iterrows") else rows  # A DataFrame.
            for number, row in enumerate(() if rows is None else rows, start=1):
                if not isinstance(row, Mapping):
                    raise UsageError(f"{path}, row {number}: a loader must give dicts, but this is {row!r:.60}.")
                yield number, to_builtin(row)

        return Table(f"{path} ({split})", records, lambda: _digest(repr(row).encode() for _, row in records()))

    has_test = takes_split and next(table("test").records(), None) is not None
    return Location([table("train")], [table("test")] if has_test else [])


def _digest(blocks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()
