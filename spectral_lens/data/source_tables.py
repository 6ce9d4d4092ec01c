"""Source tables, their size limits and the lookup of their columns."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

import pandas as pd

from spectral_lens.errors import Argument, ParameterError

MAX_BYTES = 2 << 30
MAX_ROWS = 5_000_000

Parsed = TypeVar("Parsed")
ColumnName = TypeVar("ColumnName", bound=Hashable)


@dataclass(frozen=True)
class SourceTable:
    """The unparsed rows of one file or object.

    Attributes:
        frame: The cells. The index holds each row's location in the source.
        source: The name of the file or object in error messages.
        unit: What the index counts or names.
        file_name: The source's relative path, if it is one of several files.
        has_arrays: Whether cells may hold arrays or tuples, and not only lists and dicts.
    """

    frame: pd.DataFrame
    source: str
    unit: Literal["row", "line", "file"] = "row"
    file_name: str | None = None
    has_arrays: bool = False

    def format_location(self, row_index: int) -> str:
        return f"{self.source}, {self.unit} {self.frame.index[row_index]}"

    def make_error(self, row_index: int, *parts: str | Argument | ValueError) -> ParameterError:
        return ParameterError(f"{self.format_location(row_index)}: ", *parts)

    def parse_cells(
        self,
        name: str,
        row_indices: Iterable[int],
        cells: Iterable[object],
        parse: Callable[[object], Parsed],
    ) -> list[Parsed]:
        """Apply `parse` to `cells`, and prefix an error with the cell's location and `name`."""
        values = []
        for row_index, cell in zip(row_indices, cells, strict=True):
            try:
                values.append(parse(cell))
            except ValueError as error:
                raise self.make_error(row_index, f"{name}: ", error) from None
        return values


@dataclass
class SizeLimit:
    """The running size of one input, over all its files and after decompression.

    Attributes:
        may_hold_texts: False if the input is known to be a table, whose rows are not limited.
    """

    may_hold_texts: bool = True
    byte_count: int = 0
    row_count: int = 0

    def check_bytes(self, byte_count: int, source: object) -> None:
        """Raise `ValueError` if `byte_count` more bytes would exceed `MAX_BYTES`."""
        if self.byte_count + byte_count > MAX_BYTES:
            raise ValueError(
                f"{source}: the uncompressed input is larger than the limit of "
                f"{MAX_BYTES >> 30} GiB; split it"
            )

    def add_bytes(self, byte_count: int, source: object) -> None:
        self.check_bytes(byte_count, source)
        self.byte_count += byte_count

    def allows_rows(self, row_count: int, columns: Iterable[object] = ()) -> bool:
        """Return whether `row_count` more rows with these `columns` are within `MAX_ROWS`."""
        is_limited = self.may_hold_texts and not is_table_header(columns)
        return not is_limited or self.row_count + row_count <= MAX_ROWS

    def check_rows(self, row_count: int, source: object, columns: Iterable[object] = ()) -> None:
        if not self.allows_rows(row_count, columns):
            raise ValueError(f"{source}: more than the limit of {MAX_ROWS:,} rows; split it")


def normalize_header(name: object) -> str:
    return str(name).strip().lower()


def is_table_header(columns: Iterable[object]) -> bool:
    """Return whether `columns` are those of a feature table, and not of texts."""
    names = set(map(normalize_header, columns))
    return {"layer", "n_tokens"} <= names and "text" not in names


def find_column(columns: Iterable[ColumnName], name: str) -> ColumnName | None:
    """Return the one of `columns` that equals `name` in any letter case, or None."""
    header = normalize_header(name)
    matches = [column for column in columns if normalize_header(column) == header]
    if len(matches) > 1:
        raise ValueError(f"the columns {matches[0]!r} and {matches[1]!r} both mean {name!r}")
    return next(iter(matches), None)


def require_column(columns: Iterable[ColumnName], name: str, advice: str = "") -> ColumnName:
    """Return `find_column`'s result, or raise a `ValueError` that ends in `advice`."""
    columns = list(columns)
    column = find_column(columns, name)
    if column is None:
        raise ValueError(format_missing_column(columns, name) + advice)
    return column


def format_missing_column(columns: Iterable[Hashable], name: str) -> str:
    names = [str(column)[:40] for column in columns]
    return f"there is no {name!r} column; the columns are: {', '.join(names[:30])}"


def make_column_argument(field: str, name: object = ...) -> Argument:
    """Return `read_corpus(..., columns={field: name})`, as a part of an error message."""
    return Argument("columns", {field: name}, "read_corpus")
