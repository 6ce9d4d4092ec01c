"""Minimal pairs from clean and corrupted prompts, with their answers and named positions."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from spectral_lens.data.source_tables import SourceTable
from spectral_lens.data.values import encode_json_fallback, is_missing, parse_json_cell
from spectral_lens.errors import Argument, ParameterError, SkippedWarning

Token = str | int
"""A token's string, with any leading space, or its id."""

_TOKEN_COLUMNS = {"answer": "answer_tokens", "distractor": "distractor_tokens"}
_MAX_LISTED_PAIRS = 20


def make_pairs(
    clean: Iterable[str | Sequence[int]],
    corrupted: Iterable[str | Sequence[int]],
    *,
    answers: Token | Iterable[Token | Iterable[Token]] | None = None,
    distractors: Token | Iterable[Token | Iterable[Token]] | None = None,
    positions: Mapping[str, Token | Iterable[Token]] | None = None,
    tokenizer: Callable[[str], Mapping[str, Any]] | None = None,
    skip_bad: bool = False,
) -> pd.DataFrame:
    """Tabulate minimal pairs, with one row for each input. `label` is true for the clean one.

    A single answer, distractor or position applies to every pair.

    Args:
        clean: Strings, or rows of token ids without padding.
        corrupted: For each clean input, one with equally many tokens.
        answers: For each pair, the token that should follow the clean input, such as `" Mary"` or
            its id, or a list of tokens whose probabilities are summed.
        distractors: The tokens with which `"logit_diff"` compares the answers.
        positions: For each name, each pair's token index, which counts any BOS token and may be
            negative. A string names the last token of its first occurrence in the clean input.
        tokenizer: Such as `lens.tokenizer`, to check the lengths of strings now and not on use.
        skip_bad: Omit the pairs of unequal length with a warning, instead of raising.

    Examples:
        >>> make_pairs(["a b a"], ["a c d"], answers=" b")[["text", "answer_tokens"]].values
        array([['a b a', '[" b"]'],
               ['a c d', '[" b"]']], dtype=object)
    """
    clean = _convert_to_list(clean)
    if not clean:
        raise ParameterError(Argument("clean", []), " has no inputs")

    def get_cells(name: str, values: object) -> list:
        is_single = isinstance(values, str | Integral)
        cells = _convert_to_list(values) * (len(clean) if is_single else 1)
        if len(cells) != len(clean):
            raise ValueError(f"{name} has {len(cells)} entries, but clean has {len(clean)}")
        return cells

    columns = {"clean": clean, "corrupted": get_cells("corrupted", corrupted)}
    for name, tokens in ("answer", answers), ("distractor", distractors):
        if tokens is not None:
            columns[name] = get_cells(f"{name}s", tokens)
    if positions:
        cells = [get_cells(f"positions[{name!r}]", value) for name, value in positions.items()]
        rows = zip(*cells, strict=True)
        columns["positions"] = [dict(zip(positions, row, strict=True)) for row in rows]
    frame = pd.DataFrame(columns, dtype=object)

    inputs = frame[["clean", "corrupted"]]
    if tokenizer is not None or not any(isinstance(text, str) for text in inputs.values.flat):
        tokenize = lambda text: tokenizer(text)["input_ids"] if tokenizer else text  # noqa: E731
        lengths = inputs.map(lambda text: len(tokenize(text) if isinstance(text, str) else text))
        is_equal = lengths["clean"] == lengths["corrupted"]
        if not is_equal.all():
            message = describe_unequal_pairs(lengths.index, lengths.to_numpy())
            if not skip_bad or not is_equal.any():
                raise ValueError(message)
            warnings.warn(f"{message}; they are skipped", SkippedWarning, stacklevel=2)
        frame = frame[is_equal]
    elif skip_bad:
        raise ParameterError(Argument("skip_bad", True), " needs ", Argument("tokenizer"))
    return expand_pairs(SourceTable(frame, "pairs")).frame.reset_index(drop=True).infer_objects()


def expand_pairs(table: SourceTable) -> SourceTable:
    """Give the columns `clean` and `corrupted` a row each. Return any other table unchanged."""
    frame = table.frame
    if not {"clean", "corrupted"} <= set(frame) or "text" in frame or "label" in frame:
        return table
    pairs = frame.iloc[np.arange(len(frame)).repeat(2)]
    prefix = f"{table.file_name}/" if table.file_name else ""
    names = [f"{prefix}{name}" for name in pairs.get("id", pairs.index)]
    ids = map("{}-{}".format, names, ["clean", "corrupted"] * len(frame))
    columns = {
        "id": list(ids),
        "text": frame[["clean", "corrupted"]].to_numpy(object).ravel(),
        "label": [True, False] * len(frame),
        "pair": names,
    }
    if "group" not in frame and "prompt" not in frame:
        columns["group"] = names
    # As JSON, a token keeps its type and its leading space in every file format.
    for name, column in _TOKEN_COLUMNS.items():
        if name in frame:
            cells = [_convert_to_list(parse_json_cell(cell)) for cell in pairs[name]]
            columns[column] = list(map(_encode_json, cells))
    if "positions" in frame:
        columns["positions"] = [_encode_json(parse_json_cell(cell)) for cell in pairs["positions"]]
    pairs = pairs.drop(columns=["clean", "corrupted", *_TOKEN_COLUMNS], errors="ignore")
    return replace(table, frame=pairs.assign(**columns))


def describe_unequal_pairs(names: Iterable[object], lengths: Iterable[Sequence[int]]) -> str:
    """List the pairs whose clean and corrupted `lengths` differ."""
    pairs = [(name, *counts) for name, counts in zip(names, lengths, strict=True)]
    unequal = [f"{name!r} has {a} and {b}" for name, a, b in pairs if a != b]
    ellipsis = ", ..." if len(unequal) > _MAX_LISTED_PAIRS else ""
    return (
        f"clean and corrupted inputs must have the same number of tokens, and {len(unequal)} of "
        f"{len(pairs)} pairs do not: {', '.join(unequal[:_MAX_LISTED_PAIRS])}{ellipsis}"
    )


def _convert_to_list(values: Any) -> list:
    """List `values`, in which arrays and tensors become lists. A single value is one item."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [] if is_missing(values) and not isinstance(values, str) else [values]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=encode_json_fallback)
