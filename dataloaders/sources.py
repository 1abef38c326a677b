"""Turns `datasets` and `test_datasets` into examples, each with its split and, for errors, its file and row."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, lru_cache, reduce
from itertools import islice

from halotune.core.console import log, printable
from halotune.core.errors import UsageError, did_you_mean, first_line
from halotune.dataloaders.example import BadRow, Dropped, Example, Kind, Record, Records, filtered, without_replies
from halotune.dataloaders.formats.column_names import is_negative_name
from halotune.dataloaders.formats.columns import NO_COLUMN, normalize_name
from halotune.dataloaders.formats.labels import Labels, UnknownLabel
from halotune.dataloaders.formats.nested import with_nested_column
from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.formats.unused_columns import UnusedColumns
from halotune.dataloaders.readers.cells import is_empty
from halotune.dataloaders.readers.locations import TEST_NAMES, Location, Table, locate
from halotune.dataloaders.readers.public import LAYOUTS, Rewritten
from halotune.settings import LabelSettings, SourceSettings

ROWS_SEARCHED_FOR_LABELS = 100_000


class SplitName(IntEnum):
    TRAIN = 0
    TEST = 1
    EITHER = 2
    """From a dataset with no test split of its own."""


@dataclass(frozen=True)
class Split:
    table: Table
    side: SplitName
    columns: dict[str, str]
    labels: LabelSettings
    bare_prompts: bool = False
    """Whether to keep prompts that have no reply."""
    keeps_unrated: bool = False
    """Whether to keep replies that have no rating."""
    is_only_dataset: bool = True
    unused_columns: dict[str, None] = field(default_factory=dict, init=False, compare=False)
    """An ordered set, which is filled as rows are read."""

    @cached_property
    def first_columns(self) -> list[str]:
        if not self.table.first_rows:
            raise UsageError(f"{self.table.name} is empty: it has no rows.")
        return list(dict.fromkeys(column for record in self.table.first_rows for column in record))

    @cached_property
    def fields(self) -> dict[str, str]:
        """Each field that the first rows fill, and which column fills it."""
        fields_in = RowParser(self._columns).fields_in
        layouts = dict.fromkeys(map(tuple, self.table.first_rows))
        return {} if self._rewrite else {name: column for row in layouts for name, column in fields_in(row).items()}

    def log_guesses(self) -> None:
        """Logs each guess that was made about the columns."""
        is_aliased = RowParser(self.columns).columns.is_aliased
        if taken := [f"{column!r} as the {name}" for name, column in self.fields.items() if is_aliased(name, column)]:
            log(printable(f"{self.table.name}: reading {', '.join(taken)}."))
        if self._labels != self.labels:
            column = self.fields["label"]
            log(printable(f"{self.table.name}: labels.* does not fit {column!r}, which is read without it."))

    def __iter__(self) -> Iterator[tuple[str, Example | Dropped]]:
        # Rewritten rows have standard columns, and must not get a mapping that is meant for another dataset.
        rewrite, parser = self._rewrite, RowParser()
        if not rewrite:
            parser = RowParser(
                self._columns, self._labels, self.bare_prompts, self.keeps_unrated, self.table.first_rows
            )
        checks_ratings = not (rewrite or self.bare_prompts or self.keeps_unrated or self._ignores_labels)
        scanner = self.scan_first_rows(self._columns)

        @lru_cache(maxsize=64)
        def unused_in(columns: tuple[str, ...]) -> list[str]:
            unused = [] if rewrite else _unused_columns(columns, parser)
            self.unused_columns.update(dict.fromkeys(unused))
            return unused

        groups: dict[int, str] = {}  # By row number, which a rewritten row keeps.
        records = self._record_groups(groups) if "group" in self.columns else self.table.records()
        for number, record in self._with_usage_errors(rewrite(records)) if rewrite else records:
            place, group = f"{self.table.name}, row {number}", groups.pop(number, None)
            if isinstance(record, Dropped):
                yield place, record
                continue
            try:
                items, unused = parser.read(record), unused_in(tuple(record))
                is_searched = checks_ratings and getattr(items[0], "kind", None) is Kind.DEMONSTRATION
                if is_searched and (column := scanner.add(record, unused, parser.fields_in(tuple(record)))):
                    raise scanner.error_for(column)
            except UnknownLabel as problem:
                raise UsageError(f"{problem.at(place)} {self._values_in(problem.column)} {problem.ADVICE}") from None
            except BadRow as problem:
                raise UsageError(problem.at(place)) from None
            for item in items:
                if isinstance(item, Example):
                    item = self._filtered(item if group is None else replace(item, group=group))
                yield place, item

    def _record_groups(self, groups: dict[int, str]) -> Records:
        """A row with no value is in no group. 7, 7.0 and "7" are one group, since the type depends on the format."""
        fields_in = RowParser(self.columns).fields_in
        for number, record in self.table.records():
            column = fields_in(tuple(record)).get("group")
            if column and isinstance(record[column], BadRow):
                raise UsageError(BadRow(str(record[column]), column).at(f"{self.table.name}, row {number}"))
            if column and not is_empty(record[column]):
                groups[number] = str(record[column]).strip().removesuffix(".0")
            yield number, record

    @cached_property
    def _rewrite(self) -> Callable[[Records], Rewritten] | None:
        return next((rewrite for columns, rewrite in LAYOUTS.items() if columns.issubset(self.first_columns)), None)

    @property
    def _ignores_labels(self) -> bool:
        return normalize_name(self.columns.get("label", "")) == NO_COLUMN

    @cached_property
    def _columns(self) -> dict[str, str]:
        """The `columns` settings, plus a label column if one was detected."""
        found = None if self._ignores_labels else self.scan_first_rows().label_column()
        return self.columns | {"label": found} if found else self.columns

    @cached_property
    def _labels(self) -> LabelSettings:
        column = self.fields.get("label")
        if column and is_negative_name(self.columns.get("label", "")) and not is_negative_name(column):
            return LabelSettings()  # The mapping for another dataset's `thumbs_down` would invert these labels.
        values = (record.get(str(column)) for _, record in self.table.records())
        labels, names_winner = Labels(self.labels), "output_a" in self.fields
        is_for_others = column and labels.are_for_other_data(values, names_winner, self.is_only_dataset)
        return LabelSettings() if is_for_others else self.labels

    def scan_first_rows(self, columns: dict[str, str] | None = None) -> UnusedColumns:
        """Scans the unused columns of those first rows that otherwise have no feedback."""
        parser, scanner = RowParser(columns or self.columns), UnusedColumns()
        for record in () if self._rewrite else self.table.first_rows:
            fields = parser.fields_in(tuple(record))
            if fields.keys().isdisjoint(("label", "score", "scores", "chosen")):
                scanner.add(record, _unused_columns(tuple(record), parser), fields)
        return scanner

    def _filtered(self, example: Example) -> Example | Dropped:
        kept = filtered(example)
        return filtered(without_replies(example)) if self.bare_prompts and isinstance(kept, Dropped) else kept

    def _with_usage_errors(self, rewritten: Rewritten) -> Rewritten:
        number = 0
        try:
            for number, record in rewritten:
                yield number, record
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.table.name}, after row {number}: a row lacks a column of the first, or has a wrong value "
                f"({first_line(error)})."
            ) from None

    def _values_in(self, column: str | None) -> str:
        rows = islice(self.table.records(), ROWS_SEARCHED_FOR_LABELS)
        counts = Counter(f"{record.get(str(column))!r:.30}" for _, record in rows)
        listed = ", ".join(f"{value} ({count:,})" for value, count in counts.most_common(12))
        return f"The column holds {listed}{', and more' if len(counts) > 12 else ''}."


def _unused_columns(columns: tuple[str, ...], parser: RowParser) -> list[str]:
    used = parser.fields_in(columns).values()
    return [column for column in columns if column not in used and normalize_name(column) != "split"]


def open_splits(settings: SourceSettings, bare_prompts: bool = False, keeps_unrated: bool = False) -> list[Split]:
    is_header = RowParser(settings.columns, bare_prompts=bare_prompts).is_header
    found: list[tuple[Table, SplitName]] = []
    for item in settings.datasets:
        location = _with_marked_test_rows(locate(item, is_header))
        if not location.train and settings.is_for_training:
            raise UsageError(f"datasets: {item} has only test data. Name its files one by one to train on them.")
        has_test = location.test or settings.test_datasets is not None
        found += [(table, SplitName.TRAIN if has_test else SplitName.EITHER) for table in location.train]
        found += [(table, SplitName.TEST) for table in location.test if settings.test_datasets is None]
    for item in settings.test_datasets or ():
        location = _with_marked_test_rows(locate(item, is_header))
        found += [(table, SplitName.TEST) for table in location.test or location.train]

    is_only_dataset = len({*settings.datasets, *(settings.test_datasets or ())}) == 1
    inner = [column for column in settings.columns.values() if "." in str(column)]
    options = (settings.columns, settings.labels, bare_prompts, keeps_unrated, is_only_dataset)
    splits = [Split(reduce(_with_nested_column, inner, table), side, *options) for table, side in found]
    columns = {normalize_name(column): column for split in splits for column in split.first_columns}
    for name, column in settings.columns.items():
        everywhere = (normalize_name(key) for split in splits for _, record in split.table.records() for key in record)
        if normalize_name(column) not in (*columns, NO_COLUMN) and normalize_name(column) not in everywhere:
            raise UsageError(
                f"columns.{name}={column}, but no dataset has that column.{did_you_mean(column, columns.values())} "
                f"They have: {', '.join(columns.values())}."
            )
    return splits


def _with_nested_column(table: Table, column: str) -> Table:
    return replace(table, records=lambda: ((n, with_nested_column(record, column)) for n, record in table.records()))


def _with_marked_test_rows(location: Location) -> Location:
    """A `split` column, as in HALOs' feedback files, marks a file's test rows."""
    if location.test or len(location.train) != 1:
        return location
    (table,) = location.train
    columns = dict.fromkeys(column for record in table.first_rows for column in record)
    column = next((column for column in columns if normalize_name(column) == "split"), None)

    def is_test(record: Record) -> bool:
        return normalize_name(record.get(str(column))) in TEST_NAMES

    def part(wanted: bool) -> Table:
        def records() -> Records:
            return ((number, record) for number, record in table.records() if is_test(record) == wanted)

        return replace(table, records=records, fingerprint=lambda: f"{table.fingerprint()} {wanted}")

    if column is None or not all(next(part(wanted).records(), None) for wanted in (True, False)):
        return location
    return Location([part(False)], [part(True)])
