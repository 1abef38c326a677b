"""Reads the rows of a user's file, numbered as an editor or a spreadsheet would number them."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from halotune.core.errors import UsageError, first_line
from halotune.dataloaders.example import MAX_ROW_BYTES, Record, Records
from halotune.dataloaders.readers.cells import without_nulls
from halotune.dataloaders.readers.tables import IsHeader, read_delimited, read_workbook

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
READ_SIZE = 1 << 16

# JSON may escape a character as six bytes. MAX_ROW_BYTES itself is checked after parsing.
_MAX_RAW_ROW = 6 * MAX_ROW_BYTES
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, is_header: IsHeader) -> Records:
    kind = format_of(path)
    takes_bare_prompts = is_header(["prompt"])
    if kind not in FORMATS and not (kind == ".txt" and takes_bare_prompts):
        raise UsageError(f"{path}: unknown file extension. These are read: {', '.join(FORMATS)}, and .gz.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if kind == ".parquet":
                yield from _parquet(file, path)
            elif kind == ".xlsx":
                yield from read_workbook(file, str(path), is_header)
            elif kind in (".csv", ".tsv"):
                yield from read_delimited(file, str(path), is_header)
            elif kind == ".txt":
                lines = enumerate(io.TextIOWrapper(file, encoding="utf-8-sig"), start=1)
                yield from ((number, {"prompt": line.rstrip()}) for number, line in lines if line.strip())
            else:
                yield from _json(file, path, kind, takes_bare_prompts)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as 'CSV UTF-8'.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from None


def read_arrow(batches: Iterator[Any], features: dict[str, Any]) -> Records:
    """A ClassLabel's codes are read as its names."""
    names = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
        for column, value in record.items():
            if column in names:
                record[column] = names[column][value] if value is not None and value >= 0 else None
            elif isinstance(value, list | dict):
                record[column] = without_nulls(value)
        yield number, record


def _parquet(file: Any, path: Path) -> Records:
    import pyarrow
    from datasets import Features
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file)
        yield from read_arrow(table.iter_batches(batch_size=1000), Features.from_arrow_schema(table.schema_arrow))
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}") from None


def _json(file: Any, path: Path, kind: str, takes_bare_prompts: bool) -> Records:
    """A .json or a .jsonl file may hold either layout: one list, or one object after another."""
    start = file.read(4096)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnicodeDecodeError("utf-8", start, 0, 1, "UTF-16")
    file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
    is_list = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    for number, value in _json_values(file, path, is_list) if is_list or kind == ".json" else _json_lines(file, path):
        if takes_bare_prompts and isinstance(value, str | list):
            value = {"prompt": value}
        if not isinstance(value, dict):
            raise UsageError(f"{path}, row {number}: each row must be a JSON object, not {json.dumps(value):.40}.")
        yield number, value


def _json_values(file: IO[bytes], path: Path, is_list: bool) -> Iterator[tuple[int, Any]]:
    """Parses a row at a time, so that memory does not grow with the file."""
    stream, decode = io.TextIOWrapper(file, encoding="utf-8"), json.JSONDecoder().raw_decode
    text, at, number, is_inside = "", 0, 1, False
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if is_list and text.startswith("]" if is_inside else "[", at):
            at, is_inside = at + 1, not is_inside
            continue
        try:
            value, at = decode(text, at)
        except json.JSONDecodeError as error:
            text, at = text[at:], 0
            if len(text) < _MAX_RAW_ROW and (more := stream.read(max(READ_SIZE, len(text)))):
                text += more
            elif text or is_inside:
                limit = f", or over {MAX_ROW_BYTES:,} bytes" if len(text) >= _MAX_RAW_ROW else ""
                raise UsageError(f"{path}, row {number}: not valid JSON ({error.msg}){limit}.") from None
            else:
                return
        except (RecursionError, ValueError) as error:
            raise _parser_limit_error(path, number, error) from None
        else:
            yield number, value
            number += 1


def _json_lines(file: IO[bytes], path: Path) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(iter(partial(file.readline, _MAX_RAW_ROW), b""), start=1):
        if not line.strip():
            continue
        if len(line) == _MAX_RAW_ROW:
            raise UsageError(f"{path}, row {number}: a row may hold at most {MAX_ROW_BYTES:,} bytes of text.")
        try:
            yield number, json.loads(line.decode("utf-8-sig"))
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, row {number}: not valid JSON at character {error.pos + 1} ({error.msg}). "
                "Each line must be one JSON object."
            ) from None
        except UnicodeDecodeError:
            raise UsageError(f"{path}, row {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
        except (RecursionError, ValueError) as error:
            raise _parser_limit_error(path, number, error) from None


def _parser_limit_error(path: Path, number: int, error: Exception) -> UsageError:
    problem = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
    return UsageError(f"{path}, row {number}: {problem}.")
