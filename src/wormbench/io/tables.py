"""Read user-supplied tables from text files and spreadsheets."""

import csv
import math
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from unicodedata import normalize

import numpy as np

from wormbench.errors import WormbenchError, format_name_list
from wormbench.io.files import PathLike

MAX_BYTES = 1 << 30
MAX_TITLE_ROWS = 50
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SEPARATORS = ",\t;| "
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
STARTS_AS_NUMBER = re.compile(r"[+\-−(]?[.,]?\d")

HeaderPredicate = Callable[[list[str]], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    columns: list[str]
    separator: str
    line: int


@dataclass(frozen=True)
class Table:
    """A table with a located header. The rows of a text file are read lazily."""

    path: Path
    columns: list[str]  # as written; names may repeat
    separator: str
    header_line: int
    sheet: str = ""
    body: list[list[str]] | None = field(default=None, repr=False)  # None for a text file
    title_rows: Sequence[list[str]] = field(default=(), repr=False)  # above the header

    @property
    def name(self) -> str:
        return f"{self.path.name}, sheet {self.sheet}" if self.sheet else self.path.name

    @cached_property
    def rows(self) -> list[Row]:
        return list(self.read_rows())

    def read_rows(self) -> Iterator[Row]:
        """Yield each row, padded to the header's width. Skip blank rows and repeated headers."""
        width = len(self.columns)
        min_width = _get_trimmed_length(self.columns)
        records = self._read_records() if self.body is None else enumerate(self.body, start=1)
        for offset, cells in records:
            if not any(cell.strip() for cell in cells) or cells == self.columns:
                continue
            line = self.header_line + offset
            if len(cells) < min_width or any(cell.strip() for cell in cells[width:]):
                raise WormbenchError(
                    f"{self.name}, line {line}: the row has {len(cells)} cells and the header "
                    f"{width}. Fix or remove the row."
                )
            yield Row(line, cells[:width] + [""] * (width - len(cells)))

    def has_column(self, column: str) -> bool:
        return normalize_column_name(column) in map(normalize_column_name, self.columns)

    def find_column(self, *names: str) -> int:
        """Return the index of the first of `names` that is a column, in any spelling."""
        return find_column_index(names, self.columns, self.name)

    def get_strings(self, column_index: int) -> list[str]:
        return [row.cells[column_index].strip() for row in self.rows]

    def parse_numbers(self, column_index: int) -> np.ndarray:
        """Parse a column as float64, with NaN for missing values."""
        cells = self.get_strings(column_index)
        try:
            return np.array(cells, dtype=np.float64)
        except ValueError:
            has_decimal_comma = any(
                DECIMAL_COMMA.fullmatch(cell) and not THOUSANDS_OR_DECIMAL.fullmatch(cell)
                for cell in cells
            ) and not any("." in cell for cell in cells)
        values = np.empty(len(cells))
        for row_index, cell in enumerate(cells):
            literal = (cell.replace(",", ".") if has_decimal_comma else cell).replace("−", "-")
            try:
                values[row_index] = math.nan if cell.lower() in MISSING_VALUES else float(literal)
            except ValueError:
                raise self.make_row_error(
                    row_index,
                    f"{format_name_list([cell])!r} in column "
                    f"{format_name_list([self.columns[column_index]])} is not a plain "
                    "number. Write it like 1234.5, with no thousands separator or unit",
                ) from None
        return values

    def make_row_error(self, row_index: int, message: str) -> WormbenchError:
        return WormbenchError(f"{self.describe_row(row_index)}: {message}.")

    def describe_row(self, row_index: int) -> str:
        return f"{self.name}, line {self.rows[row_index].line}"

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the cells of each record, with its line number relative to the header."""
        with _open_text(self.path) as file:
            # The sentinel line parses as an empty row, unless it is inside an unclosed quote.
            lines = chain(islice(file, self.header_line, None), ["\n"])
            reader = _create_csv_reader(lines, self.separator)
            for cells in reader:
                yield reader.line_num, cells
            if cells:
                raise WormbenchError(f"{self.name} has a quote that is never closed. Remove it.")


def read_table(
    path: PathLike, required: Collection[str | tuple[str, ...]], max_bytes: int = MAX_BYTES
) -> Table:
    """Return the one table that has all `required` columns. A tuple lists a column's aliases."""
    path = Path(path)
    alias_groups = [(column,) if isinstance(column, str) else column for column in required]
    tables = find_tables(path, partial(_has_required_columns, alias_groups), max_bytes=max_bytes)
    if len(tables) > 1:
        sheets = format_name_list(table.sheet for table in tables)
        raise WormbenchError(f"{path.name} has a table on each of the sheets {sheets}. Keep one.")
    if not tables:
        names = ", ".join(
            " or ".join(dict.fromkeys((aliases[0], aliases[-1]))) for aliases in alias_groups
        )
        raise WormbenchError(f"{path.name} has no header row with the columns {names}. Add one.")
    return tables[0]


def find_tables(
    path: Path, *predicates: HeaderPredicate, max_bytes: int = MAX_BYTES, first_match: bool = False
) -> list[Table]:
    """Return the table of a text file, or of each sheet that has one.

    Args:
        path: A text file or a workbook.
        predicates: Recognise a header row. They are tried in order.
        max_bytes: The maximum size of the uncompressed file.
        first_match: Accept a matching row as the header even if the next row matches too.
    """
    tables = []
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        for sheet, rows in _read_sheets(path, max_bytes).items():
            if header := _find_header({"": rows[: MAX_TITLE_ROWS + 2]}, predicates, first_match):
                body = rows[header.line :]
                tables.append(Table(path, *header, sheet, body, rows[: header.line - 1]))
        return tables
    with _open_text(path, max_bytes) as file:
        lines = list(islice(file, MAX_TITLE_ROWS + 2))
        rows_by_separator: dict[str, list[list[str]]] = {
            separator: [next(_create_csv_reader([line], separator), []) for line in lines]
            for separator in SEPARATORS
        }
    if header := _find_header(rows_by_separator, predicates, first_match):
        title_rows = rows_by_separator[header.separator][: header.line - 1]
        tables.append(Table(path, *header, title_rows=title_rows))
    return tables


def read_text(path: Path) -> str:
    with _open_text(path) as file:
        return file.read()


def find_column_index(names: Sequence[str], columns: Sequence[str], table_name: str) -> int:
    """Return the index in `columns` of the first of `names` that occurs. Raise if ambiguous."""
    for name, normalize_name in product(names, (str.lower, normalize_column_name)):
        key = normalize_name(name)
        indices = [i for i, column in enumerate(map(normalize_name, columns)) if column == key]
        if len(indices) == 1:
            return indices[0]
        if indices:
            raise WormbenchError(
                f"{table_name} has {len(indices)} columns named {format_name_list([name])}. "
                "Keep one."
            )
    raise WormbenchError(
        f"{table_name} has no column named {format_name_list(names[:1])}. Add one."
    )


def normalize_column_name(name: str) -> str:
    """Remove case and delimiters, so that `Sequence ID` equals `sequence_id`."""
    return re.sub(r"[\s_#-]", "", name.lower())


def unify_spellings(strings: Sequence[str]) -> list[str]:
    """Replace strings that differ only in case or Unicode form by their first occurrence."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(normalize("NFKC", text).casefold(), text) for text in strings]


def _has_required_columns(alias_groups: Sequence[Sequence[str]], cells: list[str]) -> bool:
    names = set(map(normalize_column_name, cells))
    return len(cells) > 1 and all(
        names.intersection(map(normalize_column_name, aliases)) for aliases in alias_groups
    )


def _find_header(
    rows_by_separator: dict[str, list[list[str]]],
    predicates: Sequence[HeaderPredicate],
    first_match: bool,
) -> _Header | None:
    """Find the header row. A title may match too, so prefer a row that is followed by data."""
    row_indices = range(min(MAX_TITLE_ROWS + 1, *map(len, rows_by_separator.values())))
    for is_header in predicates:
        fallback = None
        for index, (separator, rows) in product(row_indices, rows_by_separator.items()):
            columns = [cell.strip() for cell in rows[index]]
            if not is_header(columns):
                continue
            header = _Header(columns, separator, index + 1)
            fallback = fallback or header
            next_row = next(filter(_get_trimmed_length, rows[index + 1 :]), [])
            width = _get_trimmed_length(columns)
            widths_match = _get_trimmed_length(next_row) <= width <= len(next_row)
            if widths_match and (first_match or not is_header(next_row)):
                return header
        # A space-separated fallback may be a sentence, so try the remaining predicates first.
        if fallback and (fallback.separator != " " or is_header is predicates[-1]):
            return fallback
    return None


def _get_trimmed_length(cells: Sequence[str]) -> int:
    """Return the number of cells, excluding trailing blank ones."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


@contextmanager
def _open_text(path: Path, max_bytes: int = MAX_BYTES) -> Iterator[TextIO]:
    if path.stat().st_size > max_bytes:
        raise WormbenchError(f"{path.name} is over {max_bytes >> 20:,} MiB, the limit for it.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise WormbenchError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise WormbenchError(f"{path.name} is not a valid table: {error}.") from None


def _read_sheets(path: Path, max_bytes: int) -> dict[str, list[list[str]]]:
    """Read each visible worksheet from cell A1. A formula yields its cached value."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    size = path.stat().st_size
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        if size <= max_bytes:
            with CalamineWorkbook.from_path(path) as workbook:
                return {
                    sheet.name: _read_cells(workbook, sheet.name)
                    for sheet in workbook.sheets_metadata
                    if sheet.typ == SheetTypeEnum.WorkSheet
                    and sheet.visible == SheetVisibleEnum.Visible
                }
    except Exception as error:  # zipfile and calamine share no exception type
        raise WormbenchError(
            f"{path.name} is damaged, or is not a spreadsheet ({error}). Save it again."
        ) from None
    raise WormbenchError(f"{path.name} expands to over {max_bytes >> 20:,} MiB, the limit for it.")


def _read_cells(workbook: Any, sheet_name: str) -> list[list[str]]:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    rows = sheet.to_python(skip_empty_area=False)
    return [[str(cell).removesuffix(".0") for cell in row] for row in rows]
