"""CSV, TSV and xlsx, as spreadsheets save them. Every cell stays the text that was typed."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any
from zipfile import BadZipFile, ZipFile

from halotune.core.errors import UsageError, first_line
from halotune.dataloaders.example import MAX_ROW_BYTES, BadRow, Records

IsHeader = Callable[[Collection[str]], bool]
Rows = Iterator[tuple[int, list[Any]]]

ROWS_ABOVE_HEADER = 30
_DELIMITERS = ",\t;|"


def read_delimited(file: Any, name: str, is_header: IsHeader) -> Records:
    """The delimiter is the one that makes one of the first lines a header."""
    csv.field_size_limit(MAX_ROW_BYTES)
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    first_lines = list(islice(text, ROWS_ABOVE_HEADER))

    def score(delimiter: str) -> tuple[int, int]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(first_lines, delimiter=delimiter))
        header_width = max(map(len, filter(is_header, rows)), default=0)
        if header_width == 1:  # A single column has no delimiter, so the best one cuts the fewest of its cells.
            return 1, -sum(len(row) > 1 for row in rows)
        return 2 * bool(header_width), max(map(len, islice(filter(any, rows), 2)), default=0)

    delimiter = max(_DELIMITERS, key=score)
    delimiter = "\x1f" if score(delimiter) == (1, 0) else delimiter  # Keeps later rows whole too.
    # A space after every delimiter, the header's included, is formatting. Otherwise it is part of the cell.
    top = [line for line in first_lines if delimiter in line][:2]
    top[1:] = [re.sub(r'"[^"]*"?', " ", line) for line in top[1:]]  # Quoted cells are no evidence.
    is_spaced = all(cell.startswith(" ") for line in top for cell in line.split(delimiter)[1:3])

    def rows() -> Rows:
        number = 0
        try:
            reader = csv.reader(chain(first_lines, text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
            for number, row in enumerate(reader, start=1):
                yield number, row
        except csv.Error as error:
            raise UsageError(
                f"{name}, row {number + 1}: {error}. A cell that starts with a quote must end with one, quotes "
                f"inside it must be doubled, and it may hold at most {MAX_ROW_BYTES:,} bytes."
            ) from None

    return _records(rows(), name, is_header)


def read_workbook(file: Any, name: str, is_header: IsHeader) -> Records:
    from openpyxl import load_workbook

    def workbook(data_only: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):
            book = load_workbook(file, read_only=True, data_only=data_only)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record them wrongly.
        return book

    def results(title: str) -> Rows:
        yield from enumerate(workbook(data_only=True)[title].iter_rows(), start=1)

    def rows(sheet: Any) -> Rows:
        computed = results(sheet.title)  # Lazy, so that only a sheet with formulas is read twice.
        for number, row in enumerate(sheet.iter_rows(), start=1):
            if any(cell.data_type == "f" for cell in row):
                values = next(cells for at, cells in computed if at == number)
                row = [_result(*cells, awaits_calculation) for cells in zip(row, values, strict=True)]
            yield number, [_as_typed(cell) for cell in row]

    try:
        sheets = workbook(data_only=False).worksheets
        archive = ZipFile(file)
        books = (archive.read(part) for part in archive.namelist() if part.endswith("workbook.xml"))
        awaits_calculation = any(b'fullCalcOnLoad="1"' in book for book in books)
    except (BadZipFile, KeyError, ValueError) as error:
        raise UsageError(f"{name} is not an Excel workbook ({first_line(error)}).") from None
    tops = ((sheet, islice(rows(sheet), ROWS_ABOVE_HEADER)) for sheet in sheets)
    with_data = [sheet for sheet, top in tops if any(is_header(list(map(str, row))) for _, row in top)]
    if len(with_data) > 1:
        titles = ", ".join(sheet.title for sheet in with_data)
        raise UsageError(f"{name} has data on several sheets ({titles}). Save each as a file of its own.")
    return _records(rows((with_data or sheets)[0]), name, is_header, pads=True)


def _records(rows: Rows, name: str, is_header: IsHeader, pads: bool = False) -> Records:
    filled = ((number, row) for number, row in rows if any(str(cell).strip() for cell in row))
    first_rows = list(islice(filled, ROWS_ABOVE_HEADER))
    if not first_rows:
        return
    # If no header is recognized, the first row with several cells stands in, so that the error can list the columns.
    ranks = [(is_header(list(map(str, row))), _width(row) > 1) for _, row in first_rows]
    at = ranks.index(max(ranks))
    header = [str(cell).strip() for cell in first_rows[at][1]]
    header = header[: max(i for i, title in enumerate(header) if title) + 1]
    titles = [title.lower() for title in header if title]
    for title in {title for title in titles if titles.count(title) > 1}:
        raise UsageError(f"{name}, row {first_rows[at][0]}: there are two columns named '{title}'. Rename one.")

    for number, row in chain(first_rows[at + 1 :], filled):
        if [str(cell).strip() for cell in row[: len(header)]] == header:  # Files that were joined repeat it.
            continue
        if _width(row[len(header) :]) or (len(row) < len(header) and not pads):
            raise UsageError(
                f"{name}, row {number}: it has {len(row)} cells, but the header has {len(header)}. "
                "A cell that holds the delimiter or a line break must be in quotes."
            )
        cells = chain(row, [""] * len(header))
        yield number, {title: cell for title, cell in zip(header, cells, strict=False) if title}


def _width(cells: Iterable[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _result(cell: Any, result: Any, awaits_calculation: bool) -> Any:
    """pandas saves any text that starts with = as a formula, with no result or with 0 for one. That stays text."""
    has_none = result.data_type == "n" and (result.value is None or (awaits_calculation and result.value == 0))
    return cell if has_none and isinstance(cell.value, str) else result


def _as_typed(cell: Any) -> str | BadRow:
    """Undoes a spreadsheet's conversion of text to a number. A BadRow is raised only if its column is used."""
    value = cell.value
    if cell.data_type == "e":
        return BadRow(f"the cell shows the error {value}. Format the column as text, and type it again.")
    if isinstance(value, bool):
        return str(value).upper()
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, int | float):
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}"
        if digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format):
            return f"{value:0{len(cell.number_format)}.{len(digits[2] or '')}f}"
    return BadRow(
        f"the spreadsheet holds {value} as a date or a formatted number, not as typed. Format the column as text."
    )
