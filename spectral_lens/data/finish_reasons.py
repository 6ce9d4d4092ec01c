"""Truncated replies and failed requests, from the fields that samplers write beside a text."""

import re
from collections.abc import Iterator

import pandas as pd

from spectral_lens.data.columns import ColumnResolver
from spectral_lens.data.source_tables import normalize_header
from spectral_lens.data.values import is_missing, parse_json_cell, unwrap_singletons

_FINISH_REASON_FIELDS = (
    *("finish_reason", "finish_reasons", "finishreason"),
    *("stop_reason", "stop_reasons", "stopreason", "done_reason"),
)
STATUS_FIELDS = {*_FINISH_REASON_FIELDS, "finished", "status", "status_code", "error", "grade"}
INCOMPLETE_GRADES = ("request_failed", "truncated")
UNLABELLED_GRADES = (*INCOMPLETE_GRADES, "no_answer", "unreadable_gold")

_TRUNCATIONS = {
    *("length", "max_tokens", "max_new_tokens", "max_output_tokens", "model_length"),
    *("model_context_window_exceeded", "content_filter", "incomplete"),
}
_FAILURES = {"error", "errored", "abort", "aborted", "failed", "cancelled", "canceled", "expired"}
_FALSE_VALUES = ("false", "0", "0.0", "no")
_HTTP_ERROR = re.compile(r"[45]\d\d(\.0)?")
_PATH_SEPARATOR = re.compile(r"[.\[]")

StatusField = tuple[str, list]
"""A name from `STATUS_FIELDS`, and that field's value in each row."""


def parse_status(field: str, value: object, is_empty: bool) -> str | None:
    """Return the one of `UNLABELLED_GRADES` that `value` of `field` implies, or None.

    An `error` or a failed `status` beside a text may be a checker's result, so those mean
    `request_failed` only if the text `is_empty`.
    """
    value = unwrap_singletons(value)
    if is_missing(value):
        return None
    if field in _FINISH_REASON_FIELDS and isinstance(value := parse_json_cell(value), dict):
        value = value.get("type")  # SGLang writes {"type": "length", "length": 256}
    status = str(value).strip().lower()
    if field == "grade":
        return status if status in UNLABELLED_GRADES else None
    if field == "finished":
        return "truncated" if status in _FALSE_VALUES else None
    if field == "error":
        return "request_failed" if is_empty and value and status not in _FALSE_VALUES else None
    if status in _TRUNCATIONS:
        return "truncated"
    if status in _FAILURES and field in _FINISH_REASON_FIELDS:
        return "request_failed"
    is_failure = status in _FAILURES or _HTTP_ERROR.fullmatch(status)
    return "request_failed" if is_failure and is_empty and field.startswith("status") else None


def merge_statuses(fields: list[StatusField], is_empty: list[bool]) -> list[str | None]:
    """Return, for each text, the first of `UNLABELLED_GRADES` that any of `fields` implies."""
    grades: list[str | None] = [None] * len(is_empty)
    for field, values in fields:
        for index, value in enumerate(values):
            if grade := parse_status(field, value, is_empty[index]):
                grades[index] = min(grade, grades[index] or grade, key=UNLABELLED_GRADES.index)
    return grades


def get_completion_statuses(texts: pd.DataFrame) -> pd.Series:
    """Apply `merge_statuses` to the columns of a corpus or table with one row per text."""
    names = [name for name in texts if normalize_header(name) in STATUS_FIELDS]
    fields = [(normalize_header(name), texts[name].tolist()) for name in names]
    return pd.Series(merge_statuses(fields, [False] * len(texts)), texts.index, dtype=object)


def find_status_fields(columns: ColumnResolver, text_path: str | None) -> Iterator[StatusField]:
    """Yield the status columns, then the status fields of each object along `text_path`.

    For `choices[0].message.content`, that finds `choices[0].finish_reason`.
    """
    for name in columns.names:
        if normalize_header(name) in STATUS_FIELDS:
            yield normalize_header(name), columns.get_cells(name)
    for values in _find_objects_along(columns, text_path) if text_path else ():
        for key in {key for value in values if isinstance(value, dict) for key in value}:
            if normalize_header(key) in STATUS_FIELDS:
                cells = [value.get(key) if isinstance(value, dict) else None for value in values]
                yield normalize_header(key), cells


def _find_objects_along(columns: ColumnResolver, text_path: str) -> Iterator[list[object]]:
    paths = [path.strip() for path in text_path.split("||")]
    prefixes = {path[: match.start()] for path in paths for match in _PATH_SEPARATOR.finditer(path)}
    for prefix in filter(None, prefixes):
        if parent := columns.resolve_name(prefix):
            yield [parse_json_cell(value) for value in parent.values]
    if match := columns.resolve_name(text_path):
        yield match.values  # not decoded: a text that is JSON is the model's output
