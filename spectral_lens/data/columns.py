"""Lookup of cells by column name or JMESPath, and expansion of rows into their candidates."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, cast

import pandas as pd
import pyarrow as pa

from spectral_lens.data.chat import is_chat
from spectral_lens.data.json_paths import CURRENT_NODE, JsonPath, Wildcard, parse_path
from spectral_lens.data.readers import build_frame, to_python_values
from spectral_lens.data.source_tables import (
    SizeLimit,
    SourceTable,
    find_column,
    make_column_argument,
)
from spectral_lens.data.values import is_missing, parse_json_cell, to_builtin_types


class ColumnMatch(NamedTuple):
    """One value for each row, and the columns that the values were read from."""

    values: list[object]
    columns: list[Hashable]
    is_path: bool = False


class ColumnResolver:
    """The columns of `table`. Those in `claimed` are used up, and are not passed through."""

    def __init__(self, table: SourceTable) -> None:
        names = table.frame.columns
        if names.has_duplicates:
            duplicate = names[names.duplicated()][0]
            raise ValueError(f"{table.source}: the column {duplicate!r} occurs twice")
        self.table = table
        self.names: list[Hashable] = names.tolist()
        self.claimed: set[Hashable] = set()
        self._cells: dict[Hashable, list[object]] = {}

    def list_unclaimed(self) -> list[Hashable]:
        return [name for name in self.names if name not in self.claimed]

    def get_cells(self, column: Hashable) -> list[object]:
        if column not in self._cells:
            self._cells[column] = _list_cells(self.table.frame[column], self.table.has_arrays)
        return self._cells[column]

    def find_unclaimed(self, name: str) -> ColumnMatch | None:
        column = self._find_column(self.list_unclaimed(), name)
        return None if column is None else ColumnMatch(self.get_cells(column), [column])

    def resolve_name(self, name: str) -> ColumnMatch | None:
        """Return the column `name` or, if there is none, the result of `name` as a path."""
        column = name if name in self.names else self._find_column(self.names, name)
        if column is not None:
            return ColumnMatch(self.get_cells(column), [column])
        path = parse_path(name)
        return path and self.evaluate_path(path)

    def evaluate_path(self, path: JsonPath | Wildcard) -> ColumnMatch | None:
        """Evaluate `path` on each row. Return None if every result is empty."""
        if CURRENT_NODE in path.roots:
            columns = {str(column): column for column in self.names}
        else:
            matches = {root: self._find_column(self.names, root) for root in sorted(path.roots)}
            columns = {root: column for root, column in matches.items() if column is not None}
        values = []
        for row_index, row in enumerate(zip(*map(self.get_cells, columns.values()), strict=True)):
            try:
                values.append(_search_row(path, dict(zip(columns, row, strict=True))))
            except (ValueError, TypeError) as error:
                raise self.table.make_error(row_index, str(error)[:300]) from None
        if all(map(_is_empty, values)):
            return None
        if CURRENT_NODE in path.roots:  # `*.solution` uses only the columns that have a solution
            used_keys = {key for value in values if isinstance(value, dict) for key in value}
            columns = {key: column for key, column in columns.items() if key in used_keys}
        return ColumnMatch(values, list(columns.values()), is_path=True)

    def _find_column(self, columns: list[Hashable], name: str) -> Hashable | None:
        try:
            return find_column(columns, name)
        except ValueError as error:
            raise ValueError(f"{self.table.source}: {error}") from None


class CandidateExpander:
    """The items of each problem's list or object. A problem without any gets one empty item.

    Attributes:
        row_indices: The row of each candidate's problem.
        keys: Each candidate's index in its list, or its key in its object.
        values: Each candidate's value at the path `name`.
        columns: The keys of the candidates that are objects, as columns.
    """

    def __init__(self, problems: ColumnResolver, name: str, match: ColumnMatch) -> None:
        self._table = table = problems.table
        containers = [parse_json_cell(cell) for cell in match.values]
        self._keys_by_row = [self._list_keys(name, *item) for item in enumerate(containers)]
        SizeLimit().check_rows(sum(len(keys) or 1 for keys in self._keys_by_row), table.source)
        self.row_indices = [row for row, keys in enumerate(self._keys_by_row) for _ in keys or [0]]
        self.keys = [key for keys in self._keys_by_row for key in keys or [0]]
        self.values = self._flatten_containers(containers)

        items, text_keys = self.values, set()
        path = parse_path(name) if match.is_path else None
        if isinstance(path, Wildcard) and path.inner.text != CURRENT_NODE:
            # The columns of `tries[*].proof` are the keys of `tries[*]`.
            parents = problems.evaluate_path(replace(path, inner=JsonPath(CURRENT_NODE))) or match
            items, text_keys = self._flatten_containers(parents.values), path.inner.roots
        records = [item if isinstance(item, dict) else {} for item in items]
        frame = build_frame(records, table.source).set_axis(table.frame.index[self.row_indices])
        self.columns = ColumnResolver(replace(table, frame=frame, has_arrays=False))
        self.columns.claimed.update(text_keys)
        problems.claimed.update(match.columns)

    def count_candidates(self, row_index: int) -> int:
        return len(self._keys_by_row[row_index])

    def expand_cells(self, cells: list[object]) -> list[object]:
        """Convert one cell per problem to one per candidate."""
        return self.split_parallel(cells) or self.repeat_cells(cells)

    def repeat_cells(self, cells: list[object]) -> list[object]:
        copies = [cells[row_index] for row_index in self.row_indices]
        byte_count = sum(len(cell) for cell in copies if isinstance(cell, str))
        SizeLimit().check_bytes(byte_count, self._table.source)
        return copies

    def split_parallel(self, cells: list[object]) -> list[object] | None:
        """Return each candidate's item of `cells`, or None unless these are parallel containers."""
        rows = (row_index for row_index, keys in enumerate(self._keys_by_row) if keys)
        if not all(self.is_parallel(cells[row_index], row_index) for row_index in rows):
            return None
        containers = [parse_json_cell(cell) for cell in cells]
        # A failed request has no candidates, and its `error` object is not a parallel container.
        has_container = any(
            isinstance(container, list | dict) and (keys or not container)
            for container, keys in zip(containers, self._keys_by_row, strict=True)
        )
        return self._flatten_containers(containers) if has_container else None

    def is_parallel(self, cell: object, row_index: int) -> bool:
        """Return whether `cell` is empty, or has an item for each candidate of that row."""
        keys = self._keys_by_row[row_index]
        cell = parse_json_cell(cell)
        if isinstance(cell, list):
            return not cell or (len(cell) == len(keys) and not is_chat(cell))
        if isinstance(cell, dict):
            return not cell or not cell.keys().isdisjoint(keys)
        return is_missing(cell)

    def _list_keys(self, name: str, row_index: int, container: object) -> list[int | str]:
        if isinstance(container, list | dict):
            return list(container if isinstance(container, dict) else range(len(container)))
        if is_missing(container):
            return []
        cause = f"candidates: {container!r:.40} is not a list or an object in JSON"
        advice = make_column_argument("text", name)
        raise self._table.make_error(row_index, f"{cause}; if it is one text, use ", advice)

    def _flatten_containers(self, containers: list[object]) -> list[object]:
        items = []
        for container, keys in zip(containers, self._keys_by_row, strict=True):
            if keys and isinstance(container, dict):
                items += [container.get(key) for key in keys]
            elif keys and isinstance(container, list) and container:
                items += container
            else:
                items += [None] * max(len(keys), 1)
        return items


def _list_cells(series: pd.Series, has_arrays: bool) -> list[object]:
    """Convert a column to Python values, with each float32 and float16 as its shortest decimal."""
    if series.dtype == object:
        return [to_builtin_types(cell) for cell in series] if has_arrays else series.tolist()
    if isinstance(series.dtype, pd.ArrowDtype):
        return to_python_values(pa.array(series))
    if getattr(series.dtype, "categories", series).dtype.kind == "f":
        return cast(list[object], to_builtin_types(series.to_numpy()))
    return series.tolist()


def _search_row(path: JsonPath | Wildcard, row: dict[str, object]) -> object:
    """Evaluate `path` on `row`. Decode cells as JSON only if the result is otherwise empty."""
    row = {name: None if cell is pd.NA or _is_nan(cell) else cell for name, cell in row.items()}
    value = path.search(row)
    if _is_empty(value):
        return path.search({name: parse_json_cell(cell) for name, cell in row.items()})
    return value


def _is_nan(cell: object) -> bool:
    return isinstance(cell, float) and cell != cell


def _is_empty(value: object) -> bool:
    if isinstance(value, list):
        return all(item is None for item in value)
    return value is None or value == {}
