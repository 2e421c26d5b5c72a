"""Read numeric and categorical columns by name, from Parquet or from a `Table`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from wormbench.errors import WormbenchError
from wormbench.io.tables import (
    MISSING_VALUES,
    STARTS_AS_NUMBER,
    Table,
    find_column_index,
    read_table,
    unify_spellings,
)

BATCH_ROW_COUNT = 1 << 16
SAMPLE_ROW_COUNT = 200
PARQUET_SUFFIXES = (".parquet", ".pq")
PANDAS_INDEX_PREFIXES = ("__index_level_", "Unnamed: ")
STRING_TYPES = (pa.string(), pa.large_string())

Categorical = tuple[list[str], np.ndarray]  # the distinct strings, and each row's index into them


class ColumnReader:
    """Reads columns by case-insensitive name. Parquet is read in batches, so it has no limit."""

    def __init__(self, file: Path | Table, required: Collection[str | tuple[str, ...]]) -> None:
        self.name = file.name
        self._source: pq.ParquetFile | Table
        if isinstance(file, Path) and file.suffix.lower() in PARQUET_SUFFIXES:
            self._source, names = _open_parquet(file)
        else:
            self._source = read_table(file, required) if isinstance(file, Path) else file
            names = self._source.columns
        self.names = [name for name in names if name and not name.startswith(PANDAS_INDEX_PREFIXES)]

    @property
    def row_count(self) -> int:
        """Return an upper bound on the number of rows, without parsing them."""
        source = self._source
        if not isinstance(source, Table):
            return source.metadata.num_rows
        if source.body is not None:
            return len(source.body)
        with source.path.open("rb") as file:
            return sum(1 for _ in file)

    def find_column(self, *aliases: str) -> str:
        """Return the file's spelling of the first of `aliases` that is a column."""
        return self.names[find_column_index(aliases, self.names, self.name)]

    def is_text(self, name: str) -> bool:
        """Return whether the first rows of a column hold text and no number."""
        source = self._source
        if isinstance(source, Table):
            index = source.columns.index(name)
            rows = islice(source.read_rows(), SAMPLE_ROW_COUNT)
            cells = [row.cells[index].strip() for row in rows]
        elif source.schema_arrow.field(self.find_column(name)).type in STRING_TYPES:
            with self._translate_errors():
                batches = islice(source.iter_batches(SAMPLE_ROW_COUNT, columns=[name]), 1)
                cells = [cell for batch in batches for cell in batch[0].drop_null().to_pylist()]
        else:
            return False
        values = [cell for cell in cells if cell.lower() not in MISSING_VALUES]
        return bool(values) and not any(map(STARTS_AS_NUMBER.match, values))

    def read(
        self, numeric_columns: Sequence[str], text_columns: Sequence[str]
    ) -> tuple[np.ndarray, dict[str, Categorical]]:
        """Read `numeric_columns` as one matrix, and `text_columns` as categoricals by name."""
        source = self._source
        if isinstance(source, Table):
            numeric_indices = self._find_indices(source, numeric_columns)
            text_indices = self._find_indices(source, text_columns)
            values, texts = _read_table_columns(source, numeric_indices, text_indices)
            return values, dict(zip(text_columns, map(_encode_categorical, texts), strict=True))
        with self._translate_errors():
            columns = source.read(list(map(self.find_column, text_columns))).columns
            texts = [column.cast(pa.string()) for column in columns]
            values = self.read_numbers(numeric_columns)
            return values, dict(zip(text_columns, map(_encode_categorical, texts), strict=True))

    def read_numbers(self, columns: Sequence[str]) -> np.ndarray:
        batches = list(self.iter_batches(columns)) or [np.empty((0, len(columns)))]
        return batches[0] if len(batches) == 1 else np.vstack(batches)

    def iter_batches(self, columns: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield float64 arrays of shape (rows, columns), with NaN for empty cells."""
        source = self._source
        if isinstance(source, Table):
            yield _read_table_columns(source, self._find_indices(source, columns), [])[0]
            return
        names = [self.find_column(column) for column in columns]
        with self._translate_errors():
            for batch in source.iter_batches(BATCH_ROW_COUNT, columns=names, use_threads=False):
                floats = (batch[name].cast(pa.float64(), safe=False) for name in names)
                yield np.column_stack([column.to_numpy(zero_copy_only=False) for column in floats])

    def _find_indices(self, table: Table, columns: Sequence[str]) -> list[int]:
        return [table.columns.index(self.find_column(column)) for column in columns]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert an Arrow read error to a `WormbenchError` that names the file."""
        try:
            yield
        except (pa.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
            raise WormbenchError(
                f"{self.name} is damaged or has a column that is not numbers: {error}"
            ) from None


def _read_table_columns(
    table: Table, numeric_indices: Sequence[int], text_indices: Sequence[int]
) -> tuple[np.ndarray, list[pa.ChunkedArray]]:
    """Parse with Arrow, which is ten times as fast, and fall back to `Table` for irregular files.

    `Table` accepts more formats, and names the line of an error.
    """
    column_types = {str(index): pa.float64() for index in numeric_indices}
    column_types |= {str(index): pa.string() for index in text_indices}
    if table.separator.strip(" "):
        with suppress(pa.ArrowException):
            arrow_table = csv.read_csv(
                table.path,
                csv.ReadOptions(
                    skip_rows=table.header_line,
                    column_names=list(map(str, range(len(table.columns)))),
                ),
                csv.ParseOptions(delimiter=table.separator, quote_char=False),
                csv.ConvertOptions(
                    include_columns=list(column_types),
                    column_types=column_types,
                    null_values=["", "NA"],
                ),
            )
            values = np.array([arrow_table[str(index)].to_numpy() for index in numeric_indices]).T
            if not np.isnan(values).all(axis=1).any():
                return values, [arrow_table[str(index)] for index in text_indices]
    texts = [pa.chunked_array([table.get_strings(index)], pa.string()) for index in text_indices]
    return np.column_stack(list(map(table.parse_numbers, numeric_indices))), texts


def _encode_categorical(column: pa.ChunkedArray) -> Categorical:
    """Dictionary-encode a string column, merging spellings that differ in case or padding."""
    encoded = column.fill_null("").combine_chunks().dictionary_encode()
    texts = unify_spellings([text.strip(' \t"') for text in encoded.dictionary.to_pylist()])
    code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    merged_codes = np.array([code_by_text[text] for text in texts], int)
    return list(code_by_text), merged_codes[encoded.indices.to_numpy()]


def _open_parquet(path: Path) -> tuple[pq.ParquetFile, list[str]]:
    """Return the open file and its column names."""
    path.stat()  # raises FileNotFoundError, which must not be reported as corruption
    try:
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        return file, file.schema_arrow.names
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        raise WormbenchError(f"{path.name} is not a Parquet file, or is cut off.") from None
