"""The parsing and conversion of single cells."""

import json
import math
import unicodedata
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

MAX_CHARACTERS = 4_000_000
MISSING_NUMBER_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "null", "None")
HARNESS_NO_ANSWER = "[invalid]"

_LABEL_PAIRS = ("true/false", "1/0", "yes/no", "valid/invalid", "correct/incorrect")
_LABELS = {
    word: index == 0
    for pair in (*_LABEL_PAIRS, "1.0/0.0")
    for index, word in enumerate(pair.split("/"))
}

Parsed = TypeVar("Parsed")


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN or a blank string."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or bool(pd.api.types.is_scalar(value) and pd.isna(value))


def parse_label(value: object) -> bool | None:
    if is_missing(value):
        return None
    word = str(value).strip().lower()
    if word not in _LABELS:
        raise ValueError(f"the label {str(value)[:40]!r} is none of {', '.join(_LABEL_PAIRS)}")
    return _LABELS[word]


def parse_string(value: object) -> str:
    """Validate a string, without stripping it. A missing value gives the empty string."""
    if not isinstance(value, str):
        if is_missing(value):
            return ""
        raise ValueError(f"{value!r:.40} is not a string")
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"is longer than the limit of {MAX_CHARACTERS:,} characters")
    value.encode()  # a lone surrogate is valid JSON, but raises here
    return value


def parse_id(value: object) -> str | int:
    if is_missing(value):
        raise ValueError("is missing")
    return int(cast(int, value)) if _is_integer(value) else parse_string(value)


def parse_name(value: object) -> str | int | None:
    """Parse a group or an author. A string is stripped and normalized to NFC."""
    if is_missing(value):
        return None
    if _is_integer(value):
        return parse_id(value)
    return unicodedata.normalize("NFC", parse_string(str(value).strip()))


def parse_number(value: object) -> float:
    """Parse a finite number. A missing value gives NaN."""
    value = unwrap_singletons(value)
    if is_missing(value) or str(value).strip() in MISSING_NUMBER_MARKERS:
        return math.nan
    try:
        number = float(cast(str, value))
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{value!r:.40} is not a number written like -1234.5") from None
    if math.isinf(number):
        raise ValueError(f"{value!r:.40} is not a finite number")
    return number


def parse_answer(value: object) -> str | None:
    """Convert an extracted answer to a string, without an exponent if it is a float."""
    value = unwrap_singletons(value)
    if is_missing(value) or value == HARNESS_NO_ANSWER:
        return None
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-")
    if isinstance(value, list | dict):
        raise ValueError(f"{value!r:.40} is not one answer")
    return parse_string(str(value)).strip()


def parse_json_cell(value: object) -> object:
    """Decode a string that holds a JSON list or object. Return any other `value` unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise ValueError("nested too deeply") from None


def unwrap_singletons(value: object) -> object:
    """Return the item inside nested lists of length 1, or None if the innermost is empty."""
    if isinstance(value, list) and len(value) <= 1:
        return unwrap_singletons(next(iter(value), None))
    return value


def map_distinct(function: Callable[[object], Parsed], cells: list[object]) -> list[Parsed]:
    """Call `function` once for each distinct object: candidates share their problem's cells."""
    distinct_cells = {id(cell): cell for cell in cells}
    results = {key: function(cell) for key, cell in distinct_cells.items()}
    return [results[id(cell)] for cell in cells]


def to_builtin_types(value: object) -> object:
    """Convert arrays, tensors, tuples and mappings, at any depth, to lists and dicts.

    A float32 or float16 becomes its shortest decimal: 2.35, not 2.3499999046325684.
    """
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype in (np.float16, np.float32):
        return value.astype(str).astype(float).tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin_types(item) for item in value]
    if to_list := getattr(value, "tolist", None):
        return to_builtin_types(to_list())
    return value


def encode_json_fallback(value: object) -> object:
    """Convert a cell that `json.dumps` cannot serialize; pass it as `default`."""
    return to_builtin_types(value) if hasattr(value, "tolist") else str(value)


def to_json_compatible(value: object) -> Any:
    """Convert frames to lists of records, NumPy scalars to numbers, and NaN or inf to None."""

    def encode_value(item: Any) -> object:
        return item.to_dict("records") if isinstance(item, pd.DataFrame) else item.item()

    return json.loads(json.dumps(value, default=encode_value), parse_constant=lambda _: None)


def _is_integer(value: object) -> bool:
    """Also accept 12.0, which pandas makes of 12 in a column with missing values."""
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**53
    return isinstance(value, Integral) and not isinstance(value, bool)
