"""The mapping from a source's columns and paths to the fields of a corpus."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace

import pandas as pd

from spectral_lens.config import check_choice
from spectral_lens.data.chat import REASONING_KEYS, REPLY_KEYS, is_chat
from spectral_lens.data.columns import CandidateExpander, ColumnResolver
from spectral_lens.data.finish_reasons import StatusField, find_status_fields
from spectral_lens.data.json_paths import CURRENT_NODE, list_text_paths, parse_path
from spectral_lens.data.presets import find_preset
from spectral_lens.data.source_tables import (
    SourceTable,
    format_missing_column,
    make_column_argument,
)
from spectral_lens.errors import Argument, ParameterError

ColumnNames = Mapping[str, str | None]
"""The user's column or path for each field. An empty name disables the field."""

IMPLICIT_FIELDS = ("id", "text", "messages", "prompt", "label", "group", "author")
"""The fields that default to the column of the same name."""
RENAMED_FIELDS = {"gold": "gold_answer", "answer": "final_answer", "score": "reward"}
"""The fields that the corpus stores under another name."""

_FIELDS = (*IMPLICIT_FIELDS, "candidates", "steps", *RENAMED_FIELDS)
_TEXT_FIELDS = ("text", "steps", "messages")
_PROBLEM_FIELDS = ("id", "prompt", "prompt_messages", "group", "gold")
_PER_CANDIDATE_FIELDS = ("text", "steps", "label", "answer", "score")


def check_column_names(columns: ColumnNames) -> None:
    for field, name in columns.items():
        check_choice("key", field, _FIELDS, "columns")
        if not isinstance(name, str | None):
            raise ValueError(f"columns[{field!r}] must be a string, got {name!r}")
    if columns.get("text") and columns.get("steps"):
        text, steps = make_column_argument("text"), make_column_argument("steps")
        raise ParameterError(text, " and ", steps, " are mutually exclusive")


class ColumnMapping:
    """The cells of `table` by field, with one entry for each text.

    A field takes the column named in `columns`, or else the column of its own name, or else the
    path of the table's format preset.

    Attributes:
        names: The non-empty entries of `columns`.
        fields: The unparsed cells of each mapped field.
        candidates: The candidates of each row, if a row holds several texts.
        row_indices: The row of `table` that each text came from.
    """

    def __init__(self, table: SourceTable, columns: ColumnNames, need_text: bool) -> None:
        if table.file_name and "source_file" not in table.frame:
            table = replace(table, frame=table.frame.assign(source_file=table.file_name))
        self._columns = ColumnResolver(table)
        self._preset = find_preset(self._columns)
        if self._preset.preprocess:
            self._columns = self._preset.preprocess(self._columns)
        self.table = self._columns.table
        self.names = {field: name for field, name in columns.items() if name}
        self.fields: dict[str, list[object]] = {}
        self.candidates: CandidateExpander | None = None
        self.row_indices = list(range(len(self.table.frame)))
        self._disabled_fields = columns.keys() - self.names.keys()
        if "gold" in self.names and "label" not in self.names:
            self._disabled_fields.add("label")
        self._is_chat_shared = False
        self._text_paths: dict[ColumnResolver, str] = {}
        self._map_fields(need_text)

    def list_passthrough_columns(self) -> list[tuple[Hashable, pd.Series]]:
        """Return the unmapped columns of the candidates, and then those of their problems."""
        resolver = self.candidates.columns if self.candidates else self._columns
        columns = [(name, resolver.table.frame[name]) for name in resolver.list_unclaimed()]
        if self.candidates:
            for name in self._columns.list_unclaimed():
                cells = self.candidates.expand_cells(self._columns.get_cells(name))
                columns.append((name, pd.Series(cells, dtype=object)))
        return columns

    def collect_status_fields(self) -> list[StatusField]:
        """Return the status fields of the rows and of their candidates, with one value per text."""
        fields = list(find_status_fields(self._columns, self._text_paths.get(self._columns)))
        for field, path in self._preset.status_paths.items():
            if match := self._columns.resolve_name(path):
                fields.append((field, match.values))
        if candidates := self.candidates:
            fields = [(field, candidates.expand_cells(cells)) for field, cells in fields]
            text_path = self._text_paths.get(candidates.columns)
            fields += find_status_fields(candidates.columns, text_path)
        return fields

    def _map_fields(self, need_text: bool) -> None:
        paths = self._preset.paths
        if "candidates" in self.names:
            self._expand_candidates(self.names["candidates"])
        elif "candidates" in paths and need_text and self.names.keys().isdisjoint(_TEXT_FIELDS):
            self._expand_candidates(paths["candidates"])
        for field, name in self.names.items():
            if field != "candidates" and not self._map_field(field, name):
                raise self._make_missing_error(name)
        if "id" in paths:  # a batch's `id` column names the request, not the problem
            self._map_field("id", paths["id"])
        for field in ("id", "prompt", "prompt_messages", "label", "group", "author"):
            self._map_default(field)
        if self.candidates:
            self._map_candidate_defaults(self.candidates)
        for field in ("text", "messages"):
            if not self._has_text():
                self._map_default(field)

        if need_text and not self._has_text():
            advice = make_column_argument("text"), " or ", make_column_argument("candidates")
            raise self._make_missing_error("text", "; use ", *advice)
        if not need_text and "prompt" not in self.fields:
            raise self._make_missing_error("prompt", "; use ", make_column_argument("prompt"))

    def _has_text(self) -> bool:
        """A chat that all candidates of a problem share is their prompt, not their text."""
        has_reply = "messages" in self.fields and not self._is_chat_shared
        return has_reply or "text" in self.fields or "steps" in self.fields

    def _expand_candidates(self, name: str) -> None:
        if name in ("*", CURRENT_NODE) and name not in self._columns.names:
            # Of all the cells in a row, only the objects with a text are candidates.
            text_path = next(filter(None, map(self.names.get, _TEXT_FIELDS)), "text")
            name = "*." + text_path.removeprefix("*.")
        match = self._columns.resolve_name(name)
        if match is None:
            raise self._make_missing_error(name)
        self.candidates = CandidateExpander(self._columns, name, match)
        self.row_indices = self.candidates.row_indices
        self._text_paths[self._columns] = name

    def _map_default(self, field: str) -> None:
        if not self._map_field(field) and field in self._preset.paths:
            self._map_field(field, self._preset.paths[field])

    def _map_candidate_defaults(self, candidates: CandidateExpander) -> None:
        """Use a candidate's key as its author, and the candidate itself as its chat or text."""
        authors: list[object] = [key if isinstance(key, str) else None for key in candidates.keys]
        if any(authors) and "author" not in self._disabled_fields:
            self.fields.setdefault("author", authors)
        if not self._has_text() and any(map(is_chat, candidates.values)):
            self.fields["messages"] = candidates.values
            self._is_chat_shared = False
        if "prompt" not in self.fields or "messages" in candidates.columns.names:
            self._map_field("messages")
        if not self._has_text():
            self.fields["text"] = candidates.values
            candidates.columns.claimed.update(REPLY_KEYS, REASONING_KEYS)

    def _map_field(self, field: str, name: str | None = None) -> bool:
        """Map an unmapped `field` to `name`, or to its own column. Return whether that worked."""
        if field in self.fields or field in self._disabled_fields:
            return False
        resolvers = [self._columns]
        if self.candidates and (field != "id" or field in self.names):
            resolvers.insert(1 if field in _PROBLEM_FIELDS else 0, self.candidates.columns)
        for resolver in resolvers:
            match = resolver.resolve_name(name) if name else resolver.find_unclaimed(field)
            if match is None:
                continue
            cells = match.values
            if self.candidates and resolver is self._columns:
                cells = self._distribute_cells(self.candidates, field, cells)
                if cells is None:
                    return False
            if not match.is_path or field in (*_TEXT_FIELDS, "prompt"):
                resolver.claimed.update(match.columns)
            self.fields[field] = cells
            if field in ("text", "steps"):
                self._text_paths.setdefault(resolver, name or field)
            return True
        return False

    def _distribute_cells(
        self, candidates: CandidateExpander, field: str, cells: list[object]
    ) -> list[object] | None:
        """Convert one cell per problem to one per candidate, or return None if `field` has none."""
        # The gold answer `[1, 2]` is an interval, and a prompt may be wrapped in a list.
        has_containers = any(isinstance(cell, list | dict) and len(cell) > 1 for cell in cells)
        if field in _PROBLEM_FIELDS and not has_containers:
            return candidates.repeat_cells(cells)
        if (items := candidates.split_parallel(cells)) is not None:
            return items
        self._is_chat_shared |= field == "messages"
        for row_index, cell in enumerate(cells if field in _PER_CANDIDATE_FIELDS else []):
            count = candidates.count_candidates(row_index)
            is_container = isinstance(cell, list | dict)
            is_single = count == 1 and not is_container
            if count == 0 or is_single or candidates.is_parallel(cell, row_index):
                continue
            cause = f"{field}: {cell!r:.40} is not one value for each of {count} candidates"
            error = self.table.make_error(row_index, cause)
            if field in self.names or is_container:
                raise error
            warnings.warn(f"{error}, so the column is not used as the {field}", stacklevel=2)
            return None
        return candidates.repeat_cells(cells)

    def _make_missing_error(self, name: str, *advice: str | Argument) -> ParameterError:
        message = format_missing_column(self._columns.names, name)
        if parse_path(name) is None:
            message += "; nor is it valid JMESPath, where keys with special characters need quotes"
        if paths := list_text_paths(self.table.frame):
            message += f"; text is found at: {', '.join(paths)}"
        return ParameterError(f"{self.table.source}: {message}", *advice)
