"""Normalization of source tables into one corpus: parsed fields, unique ids, groups and grades."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat, takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from spectral_lens.config import METRICS
from spectral_lens.data import chat
from spectral_lens.data.chat import NO_CHAT
from spectral_lens.data.column_mapping import (
    IMPLICIT_FIELDS,
    RENAMED_FIELDS,
    ColumnMapping,
    ColumnNames,
)
from spectral_lens.data.grading import add_grades, extract_gold_answers, merge_grades
from spectral_lens.data.source_tables import (
    SizeLimit,
    SourceTable,
    make_column_argument,
    normalize_header,
)
from spectral_lens.data.values import (
    encode_json_fallback,
    is_missing,
    map_distinct,
    parse_answer,
    parse_id,
    parse_json_cell,
    parse_label,
    parse_name,
    parse_number,
    parse_string,
)
from spectral_lens.errors import Argument, ParameterError

_DEFAULTS = {
    **{"id": None, "text": "", "prompt": "", "prompt_messages": NO_CHAT, "label": None},
    **{"group": None, "author": None, "gold_answer": None, "final_answer": None},
    **{"reward": math.nan, "grade": None},
}
"""The corpus's fields in column order, each with its value for a source that lacks it."""
_RESERVED_NAMES = {
    *("n_tokens", "n_prompt", "n_lines", "n_characters", "layer", "head", "hfer_error", "score"),
    *("ill_conditioned", "rank", "valid", "note", "answer", "text_hash", "prompt_hash"),
    *(*METRICS, *IMPLICIT_FIELDS, *RENAMED_FIELDS.values(), "prompt_messages"),
}
_SAVED_FIELDS = {"gold_answer": parse_answer, "final_answer": parse_answer, "reward": parse_number}
_LABEL_DIRECTORY = re.compile(r"(?<![^/])(?:in)?valid/", re.IGNORECASE)
_NULLABLE_DTYPES = {
    "integer": "Int64",
    "boolean": "boolean",
    "floating": float,
    "mixed-integer-float": float,
}


class _Origin(NamedTuple):
    """A text's table, its row there, its row among all tables, and its key among the candidates."""

    table: SourceTable
    row_index: int
    problem_index: int
    key: int | str

    def make_error(self, *parts: str | Argument) -> ParameterError:
        return self.table.make_error(self.row_index, *parts)


def normalize_tables(
    tables: list[SourceTable], columns: ColumnNames, group_pattern: str | None, need_text: bool
) -> pd.DataFrame:
    """Concatenate `tables` as a corpus. The other parameters are those of `read_corpus`."""
    source = tables[0].source
    SizeLimit().check_rows(sum(len(table.frame) for table in tables), source)
    mappings = [ColumnMapping(table, columns, need_text) for table in tables if table.frame.size]
    if not mappings:
        raise ValueError(f"{source}: has no rows")
    text_counts = [len(mapping.row_indices) for mapping in mappings]
    SizeLimit().check_rows(sum(text_counts), source)
    parsed_tables = [_parse_table(mapping, need_text) for mapping in mappings]
    fields = _concatenate_fields([fields for fields, _ in parsed_tables], text_counts)
    passthrough = _concatenate_passthrough([frame for _, frame in parsed_tables], text_counts)

    origins = list(_generate_origins(mappings))
    row_ids = fields.get("id") or [origin.problem_index for origin in origins]
    if None in row_ids:
        raise origins[row_ids.index(None)].make_error("has no id, though other files have")
    row_ids = _unify_types(row_ids)
    fields["id"] = _make_unique_ids(row_ids, origins)
    if group_pattern is not None:
        fields["group"] = _group_by_pattern(group_pattern, row_ids, origins)
    elif "group" not in fields:
        has_candidates = any(mapping.candidates for mapping in mappings)
        fields |= _infer_groups(fields, row_ids, origins, has_candidates)
    if "grade" in fields:
        fields["grade"] = merge_grades(fields["grade"], fields.get("label", []))
        passthrough = _rename_input_grades(pd.DataFrame(passthrough), fields["grade"])
    names = [name for name in _DEFAULTS if name in fields]
    return pd.DataFrame({name: _convert_field(name, fields[name]) for name in names} | passthrough)


def rename_conflicting_columns(corpus: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Prefix each of `names` that `corpus` has with `input_`, until the name is unused."""
    for name in names:
        if name in corpus:
            corpus = corpus.rename(columns={name: _add_input_prefix(name, set(corpus))})
    return corpus


def _add_input_prefix(name: str, used_names: set[Hashable]) -> str:
    name = f"input_{name}"
    return _add_input_prefix(name, used_names) if name in used_names else name


def _generate_origins(mappings: list[ColumnMapping]) -> Iterator[_Origin]:
    offset = 0
    for mapping in mappings:
        keys = mapping.candidates.keys if mapping.candidates else repeat(0)
        for row_index, key in zip(mapping.row_indices, keys, strict=False):
            yield _Origin(mapping.table, row_index, offset + row_index, key)
        offset += len(mapping.table.frame)


def _parse_table(mapping: ColumnMapping, need_text: bool) -> tuple[dict, dict]:
    """Return the parsed fields of one table, and its passthrough columns."""
    fields = _parse_fields(mapping, need_text)
    # A corpus that is read again keeps the fields that were named the first time.
    frame = mapping.table.frame
    may_be_corpus = "id" in frame and ("text" in frame or "text" not in fields)
    columns = [(str(name), cells) for name, cells in mapping.list_passthrough_columns()]
    input_names = {name for name, _ in columns}
    passthrough: dict[str, pd.Series] = {}
    for name, cells in columns:
        if may_be_corpus and name in _SAVED_FIELDS and name not in fields:
            with suppress(ValueError):
                fields[name] = [_SAVED_FIELDS[name](cell) for cell in cells.tolist()]
                continue
        if normalize_header(name) in _RESERVED_NAMES or name in passthrough:
            name = _add_input_prefix(name, {*input_names, *passthrough})
        passthrough[name] = cells
    return fields, passthrough


def _parse_fields(mapping: ColumnMapping, need_text: bool) -> dict[str, list]:
    def parse_field(field: str, parse: Callable[[object], object]) -> list:
        return mapping.table.parse_cells(field, mapping.row_indices, mapping.fields[field], parse)

    parsers = {
        "id": parse_id,
        "prompt_messages": chat.parse_prompt_messages,
        "label": _parse_label_cell,
        "group": parse_name,
        "author": parse_name,
        "answer": parse_answer,
        "score": parse_number,
        "prompt": partial(_parse_prompt_cell, need_text=need_text),
        "text": partial(_parse_text, mapping=mapping),
        "steps": _parse_steps,
    }
    column_names = RENAMED_FIELDS | {"steps": "text"}
    fields = {
        column_names.get(field, field): parse_field(field, parse)
        for field, parse in parsers.items()
        if field in mapping.fields
    }
    if "prompt" in fields:
        fields["prompt"], chats = map(list, zip(*fields["prompt"], strict=True))
        if any(messages != NO_CHAT for messages in chats):
            fields["prompt_messages"] = chats
            if not any(fields["prompt"]):
                del fields["prompt"]
    if "messages" in mapping.fields and "text" in fields:
        fields["prompt_messages"] = parse_field("messages", chat.parse_history)
    elif "messages" in mapping.fields and need_text:
        conversations = parse_field("messages", chat.parse_conversation)
        fields["prompt_messages"], fields["text"] = map(list, zip(*conversations, strict=True))
    if "gold" in mapping.fields:
        fields["gold_answer"] = extract_gold_answers(mapping)
    if "text" in fields:
        add_grades(fields, mapping)
    return fields


def _parse_label_cell(value: object) -> bool | None:
    try:
        return parse_label(value)
    except ValueError as error:
        advice = make_column_argument("label", "")
        raise ParameterError(f"{error}; to ignore this column, use ", advice) from None


def _parse_prompt_cell(value: object, need_text: bool) -> tuple[str, str]:
    prompt, messages = chat.parse_prompt(value)
    if messages != NO_CHAT and not need_text:
        advice = make_column_argument("prompt", "prompt[-1].content")
        raise ParameterError("is a chat, but sampling needs text; name one message, as in ", advice)
    return prompt, messages


def _parse_steps(value: object) -> str:
    steps = parse_json_cell(value)
    if isinstance(steps, list):
        return parse_string("\n".join(map(parse_string, steps)))
    if isinstance(steps, str) and steps.startswith(("['", '["')):
        raise ValueError(f"{steps!r:.40} is not a list in JSON; save the file as JSON Lines")
    return parse_string(steps)


def _parse_text(value: object, mapping: ColumnMapping) -> str | np.ndarray:
    """Parse a string, a message, a completion's choice, a list of typed parts, or token ids."""
    if isinstance(value, dict):
        return chat.extract_reply(value)
    if not isinstance(value, list):
        return parse_string(value)
    if any(isinstance(item, dict) and "type" in item for item in value):
        return chat.extract_message_text({"content": value})
    if len(value) == 1 and (mapping.candidates or _is_token_ids(value[0])):
        return _parse_text(value[0], mapping)
    if all(item is None for item in value):
        return ""
    if _is_token_ids(value):
        return np.asarray(value)

    name = mapping.names.get("text", "text")
    if mapping.candidates:
        name = mapping.names.get("candidates", "...")
    elif chat.is_chat(value):
        raise ParameterError("is a chat; use ", make_column_argument("messages", name))
    raise ParameterError(
        f"{value!r:.40} is a list; use ",
        make_column_argument("candidates", f"{name}[]" if mapping.candidates else name),
        " if each item is a text, or ",
        make_column_argument("steps", name),
        " if the items are the lines of one text",
    )


def _is_token_ids(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(type(item) is int and abs(item) < 2**63 for item in value)


def _concatenate_fields(tables: list[dict[str, list]], text_counts: list[int]) -> dict[str, list]:
    fields: dict[str, list] = {name: [] for table in tables for name in table}
    for name, values in fields.items():
        for table, count in zip(tables, text_counts, strict=True):
            values += table.get(name) or [_DEFAULTS[name]] * count
    return fields


def _concatenate_passthrough(tables: list[dict[str, pd.Series]], text_counts: list[int]) -> dict:
    passthrough = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        chunks = [
            table[name] if name in table else pd.Series([None] * count)
            for table, count in zip(tables, text_counts, strict=True)
        ]
        if len({chunk.dtype for chunk in chunks}) > 1:
            chunks = [chunk.astype(object) for chunk in chunks]
        passthrough[name] = _convert_passthrough(pd.concat(chunks))
    return passthrough


def _convert_passthrough(column: pd.Series) -> ExtensionArray | list[str | None]:
    """Give `column` one type, so that Parquet can store it. Mixed values become JSON text."""
    if column.dtype != object:
        return column.array
    if dtype := _NULLABLE_DTYPES.get(pd.api.types.infer_dtype(column)):
        with suppress(OverflowError, TypeError):  # integers beyond 64 bits
            return column.astype(dtype).array
    return map_distinct(_serialize_cell, column.tolist())


def _serialize_cell(cell: object) -> str | None:
    if isinstance(cell, str):
        return cell
    return None if is_missing(cell) else json.dumps(cell, default=encode_json_fallback)


def _rename_input_grades(passthrough: pd.DataFrame, grades: list[str | None]) -> dict:
    """Prefix the input's `grade` column with `input_`, or drop it if it only repeats `grades`."""
    if "grade" in passthrough:
        pairs = zip(passthrough["grade"], grades, strict=True)
        if all(is_missing(cell) or cell == grade for cell, grade in pairs):
            del passthrough["grade"]
    names = [name for name in passthrough if normalize_header(name) == "grade"]
    return dict(rename_conflicting_columns(passthrough, names).items())


def _convert_field(name: str, values: list) -> list | ExtensionArray:
    if name in ("group", "author"):
        values = _unify_types(values)
    if name in ("label", "group", "author") and None in values:
        return pd.array(values, dtype="boolean" if name == "label" else None)
    return values


def _unify_types(values: list) -> list:
    """Convert `values` to strings, unless all are missing or integers within 64 bits."""
    if all(value is None or (isinstance(value, int) and abs(value) < 2**63) for value in values):
        return values
    return [None if value is None else str(value) for value in values]


def _make_unique_ids(row_ids: list, origins: list[_Origin]) -> list:
    """Add the candidate's key and then the file's name to each id, where ids would collide."""
    ids = row_ids
    problem_indices = (origin.problem_index for origin in origins)
    if _has_duplicates(list(zip(problem_indices, ids, strict=True))):
        ids = [f"{id}-{origin.key}" for origin, id in zip(origins, ids, strict=True)]
    if _has_duplicates(ids) and all(origin.table.file_name for origin in origins):
        ids = [f"{origin.table.file_name}/{id}" for origin, id in zip(origins, ids, strict=True)]
    first_origins: dict[Hashable, _Origin] = {}
    for origin, id in zip(origins, ids, strict=True):
        first = first_origins.setdefault(id, origin)
        if first is not origin:
            location = first.table.format_location(first.row_index)
            location = location.removeprefix(f"{origin.table.source}, ")
            cause = f"the id {id!r} is repeated from {location}; if it names the problem, use "
            raise origin.make_error(cause, make_column_argument("group", "id"))
    return ids


def _has_duplicates(values: Sequence[Hashable]) -> bool:
    return len(set(values)) < len(values)


def _infer_groups(
    fields: dict[str, list], row_ids: list, origins: list[_Origin], has_candidates: bool
) -> dict[str, list]:
    """Return the field `group`, from the prompt or else from the row of several candidates."""
    prompts = fields.get("prompt") or [""] * len(origins)
    if chats := fields.get("prompt_messages"):
        pairs = zip(prompts, chats, strict=True)
        prompts = [prompt if messages == NO_CHAT else messages for prompt, messages in pairs]
    group_ids = {prompt: _hash_prompt(prompt) for prompt in set(prompts) if prompt}
    problem_indices = [origin.problem_index for origin in origins]
    if has_candidates and _has_duplicates(row_ids):
        defaults = row_ids
    elif _has_duplicates(problem_indices):  # candidates with their own ids
        defaults = problem_indices
    elif group_ids:
        defaults = [None] * len(origins)
    else:
        return {}
    return {"group": list(map(group_ids.get, prompts, defaults))}


def _hash_prompt(prompt: str) -> str:
    digest = hashlib.sha256(unicodedata.normalize("NFC", prompt).encode()).hexdigest()
    return f"prompt-{digest[:12]}"


def _group_by_pattern(pattern: str, row_ids: list, origins: list[_Origin]) -> list[str]:
    """Search each id for `pattern`. For files of one text, search the names or else the paths."""
    argument = Argument("group_pattern", pattern)
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ParameterError(argument, f" is not a valid regular expression: {error}") from None
    names = paths = [str(id) for id in row_ids]
    if origins[0].table.unit == "file":
        paths = [_LABEL_DIRECTORY.sub("", name) for name in names]
        names = [PurePosixPath(name).name for name in names]
    by_name, by_path = _match_groups(expression, names), _match_groups(expression, paths)
    if len(by_name) == len(by_path) == len(names):
        pairs = list(zip(by_name, by_path, strict=True))
        if not len(set(by_name)) == len(set(by_path)) == len(set(pairs)):  # different partitions
            index = next(index for index, (name, path) in enumerate(pairs) if name != path)
            raise origins[index].make_error(
                argument,
                f" matches both the file's name, as {by_name[index]!r}, and its path, as "
                f"{by_path[index]!r}; put / after the group to select a directory, or .*/ instead "
                "of ^ to select the name",
            )
    groups = max(by_name, by_path, key=len)
    if len(groups) < len(names):
        raise origins[len(groups)].make_error(argument, f" does not match {names[len(groups)]!r}")
    return groups


def _match_groups(expression: re.Pattern[str], names: list[str]) -> list[str]:
    """Return the first captured group of each name, up to the first name that does not match."""
    matches = takewhile(bool, map(expression.search, names))
    return [next(filter(None, match.groups()), match[0]) for match in matches if match]
