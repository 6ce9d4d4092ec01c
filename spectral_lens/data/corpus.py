"""The corpus: validated texts with their prompts and passthrough columns, one row per text."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from spectral_lens.data.chat import NO_CHAT, Messages
from spectral_lens.data.column_mapping import RENAMED_FIELDS, ColumnNames, check_column_names
from spectral_lens.data.normalization import normalize_tables
from spectral_lens.data.pairs import expand_pairs
from spectral_lens.data.readers import COMPRESSION_SUFFIXES, DATA_SUFFIXES, TEXT_SUFFIXES
from spectral_lens.data.source_tables import (
    SourceTable,
    make_column_argument,
    normalize_header,
    require_column,
)
from spectral_lens.data.sources import read_sources, register_inputs
from spectral_lens.errors import ParameterError, ParameterWarning
from spectral_lens.provenance import InputShape

Prompt = str | Sequence[int] | ArrayLike
"""A string, or token ids."""
Prompts = Prompt | Iterable[Prompt]
"""One prompt for all the texts, or one for each."""
SingleText = Prompt | Mapping[str, object] | pd.Series | Path
"""A string, token ids, a row of a corpus, or a file that holds one text."""

CONTENT_COLUMNS = ("text", "prompt", "prompt_messages")
"""The model's input. All other columns are passed through to the results."""

_PROMPT_SYNONYMS = ("question", "problem", "instruction", "query", "input", "formal_statement")
_PROMPT_WARNING_KEY = "spectral_lens_noticed"  # in `attrs`, so that a second read does not warn


def read_corpus(
    source: object,
    *,
    columns: Mapping[str, str | None] | None = None,
    group_pattern: str | None = None,
    need_text: bool = True,
) -> pd.DataFrame:
    """Read and validate texts, without loading a model. Reading the result again changes nothing.

    Args:
        source: A file, a directory, a pattern such as `runs/*.jsonl`, a list of `Path`s, `-` for
            standard input, a DataFrame, a Hugging Face data set, or a list of texts or of dicts.
        columns: The source's column, or a JMESPath path into its rows, for each field, as in
            `{"candidates": "choices[*].text", "gold": "doc.answer"}`. The fields are `id`, `text`,
            `prompt`, `messages`, `candidates`, `steps`, `label`, `group`, `author`, `gold`,
            `answer` and `score`. An empty name ignores the column that has the field's name.
        group_pattern: A regular expression whose first group is the row's problem. It is searched
            for in the id or, for a file of one text, in its name or else its path.
        need_text: Whether every row needs a text. Pass False for prompts to sample from.

    Examples:
        >>> read_corpus([{"Text": "2 + 2 = 4", "Label": "yes"}]).to_dict("records")
        [{'id': 0, 'text': '2 + 2 = 4', 'label': True}]
        >>> row = {"id": "p", "tries": ["A: 4", "A: 5"], "ok": [True, False]}
        >>> read_corpus([row], columns={"candidates": "tries", "label": "ok"})
            id  text  label group
        0  p-0  A: 4   True     p
        1  p-1  A: 5  False     p
    """
    return build_corpus(read_sources(source), columns or {}, group_pattern, need_text)


class Text(NamedTuple):
    """The model's input for one row of a corpus."""

    row_index: int
    id: str | int
    text: str | Int[np.ndarray, " n"]
    prompt: str | tuple[int, ...]
    messages: Messages | None


@dataclass(frozen=True)
class Corpus:
    """A frame from `read_corpus`, whose index holds each text's row index in the input.

    Attributes:
        has_attention_mask: Whether the user's mask has removed the padding from the token ids.
    """

    frame: pd.DataFrame
    has_attention_mask: bool = False

    @staticmethod
    def from_input(
        texts: "Texts", prompts: Prompts | None = None, attention_mask: ArrayLike | None = None
    ) -> "Corpus":
        if isinstance(texts, Mapping) and "input_ids" in texts:  # a tokenizer's output
            attention_mask = texts.get("attention_mask", attention_mask)
            texts = texts["input_ids"]
        if prompts is not None:
            source = texts.frame if isinstance(texts, Corpus) else resolve_source(texts)
            corpus = Corpus(_read_with_prompts(source, prompts))
        elif isinstance(texts, Corpus):
            corpus = texts
        else:
            corpus = Corpus(read_corpus(resolve_source(texts)))
        return corpus if attention_mask is None else corpus._remove_padding(attention_mask)

    @staticmethod
    def from_single_text(text: SingleText, prompt: Prompt | None) -> "Corpus":
        if isinstance(text, pd.Series):
            row = cast(pd.Series, text)
            corpus = Corpus.from_single_text(row.to_dict(), prompt)
            return Corpus(register_inputs(corpus.frame, row.to_frame()))
        is_row = isinstance(text, Mapping) and "input_ids" not in text
        texts = [text] if is_row or isinstance(text, str) else text
        corpus = Corpus.from_input(cast(Texts, texts), prompt)
        if len(corpus) != 1:
            raise ValueError(f"text must be one text, not {len(corpus)}")
        return corpus

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[Text]:
        for row_index, row in self.content.frame.to_dict("index").items():
            messages = json.loads(row.get("prompt_messages") or NO_CHAT)
            yield Text(row_index, row["id"], row["text"], row.get("prompt", ""), messages)

    @property
    def content(self) -> "Corpus":
        """The corpus with only `id` and `CONTENT_COLUMNS`."""
        return replace(self, frame=self.frame.filter(["id", *CONTENT_COLUMNS]))

    @property
    def passthrough_columns(self) -> pd.DataFrame:
        return self.frame.drop(columns=list(CONTENT_COLUMNS), errors="ignore")

    @property
    def has_prompts(self) -> bool:
        return "prompt" in self.frame or "prompt_messages" in self.frame

    def select_rows(self, row_indices: Sequence[int] | np.ndarray) -> "Corpus":
        """Select texts by `row_indices`, which they keep."""
        return replace(self, frame=self.frame.loc[row_indices])

    def reset_index(self) -> "Corpus":
        return replace(self, frame=self.frame.reset_index(drop=True))

    def list_input_formats(self, chat: bool) -> tuple[InputShape, ...]:
        """List the distinct formats in which the texts reach the model."""
        formats: set[InputShape] = set()
        for text in self:
            is_chat = chat or text.messages is not None
            formats.add("chat" if is_chat else "prompt" if text.prompt else "text")
        return tuple(sorted(formats))

    def compute_text_metadata(self) -> pd.DataFrame:
        """Compute each text's size, and the hashes that keep duplicates in one fold."""
        rows = []
        for text in self:
            prompt = str(text.prompt) if text.messages is None else json.dumps(text.messages)
            row: dict[str, object] = {}
            if isinstance(content := text.text, str):
                row = {"n_lines": content.count("\n") + 1, "n_characters": len(content)}
            else:
                content = str(content.tolist())
            row["text_hash"] = _hash_text(prompt + content)
            if self.has_prompts:
                row["prompt_hash"] = prompt and _hash_text(prompt)
            rows.append(row)
        return pd.DataFrame(rows, self.frame.index)

    def _remove_padding(self, attention_mask: ArrayLike) -> "Corpus":
        masks = list(_convert_array(attention_mask))
        if masks and np.isscalar(masks[0]):
            masks = [masks]
        rows = self.frame["text"].tolist()
        if any(isinstance(ids, str) for ids in rows):
            raise ValueError("attention_mask requires token ids, but the texts are strings")
        if list(map(len, masks)) != list(map(len, rows)):
            raise ValueError("attention_mask must have the shape of the token ids")
        texts = [ids[np.array(mask, dtype=bool)] for ids, mask in zip(rows, masks, strict=True)]
        frame = self.frame.assign(text=pd.Series(texts, dtype=object))
        return Corpus(frame, has_attention_mask=True)


Texts = str | Path | Iterable[object] | Corpus
"""A string, strings, token ids, dicts, a DataFrame, a Hugging Face data set, or a `Path`."""


def build_corpus(
    tables: list[SourceTable],
    columns: ColumnNames,
    group_pattern: str | None = None,
    need_text: bool = True,
    has_prompts: bool = False,
) -> pd.DataFrame:
    """Normalize `tables`, and warn of an unused prompt column unless the caller `has_prompts`."""
    check_column_names(columns)
    if not any(map(columns.get, ("text", "candidates", "steps", "messages"))) and need_text:
        tables = list(map(expand_pairs, tables))
    try:
        corpus = normalize_tables(tables, columns, group_pattern, need_text)
    except RecursionError:
        raise ValueError(f"{tables[0].source}: a value is nested too deeply") from None
    unused_names = [
        name
        for name in corpus
        if normalize_header(name) in _PROMPT_SYNONYMS
        and not pd.api.types.is_numeric_dtype(corpus[name])
    ]
    if unused_names and not has_prompts and not Corpus(corpus).has_prompts:
        if "prompt" not in columns and _PROMPT_WARNING_KEY not in tables[0].frame.attrs:
            cause = f"the column {unused_names[0]!r} is not used as the prompt"
            advice = make_column_argument("prompt", unused_names[0])
            warning = ParameterWarning(f"{cause}; to put it before each text, use ", advice)
            warnings.warn(warning, stacklevel=3)
        corpus.attrs[_PROMPT_WARNING_KEY] = True
    return register_inputs(corpus, tables[0].frame)


def map_table_columns(table: pd.DataFrame, columns: ColumnNames) -> pd.DataFrame:
    """Copy each column of a feature table that `columns` names to the name of its field."""
    check_column_names(columns)
    copies = {}
    for field, name in columns.items():
        if name and field in ("candidates", "steps", "gold"):
            argument = make_column_argument(field, name)
            raise ParameterError(argument, " is for texts, not a feature table; give it to analyze")
        if name:
            copies[RENAMED_FIELDS.get(field, field)] = table[require_column(table.columns, name)]
    disabled_fields = {field: f"input_{field}" for field, name in columns.items() if not name}
    return table.assign(**copies).rename(columns=disabled_fields)


def resolve_source(texts: Texts) -> Texts:
    """Treat a bare string as one text, unless it is a file name, which is never a text."""
    if isinstance(texts, list | tuple) and texts and all(map(_is_file_name, texts)):
        raise ValueError(f"{texts[0]!r} is a file's name; pass Path objects to read files")
    if not isinstance(texts, str):
        return texts
    is_data_path = texts.lower().endswith(DATA_SUFFIXES) and len(texts.split()) == 1
    return Path(texts) if is_data_path or _is_file_name(texts) else [texts]


def parse_token_rows(value: object) -> list[tuple[int, ...]] | None:
    """Convert one or more rows of token ids to tuples. Return None for any other `value`."""
    rows = _convert_array(value)
    if not isinstance(rows, list | tuple) or not rows:
        return None
    token_rows = []
    for row in [rows] if isinstance(rows[0], Integral) else map(_convert_array, rows):
        if not isinstance(row, list | tuple) or not all(isinstance(id, Integral) for id in row):
            return None
        token_rows.append(tuple(map(int, row)))
    return token_rows


def _convert_array(value: Any) -> Any:
    """Convert an array, or a tensor on any device, to lists. Return any other `value` unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _read_with_prompts(source: Texts, prompts: Any) -> pd.DataFrame:
    corpus = build_corpus(read_sources(source), {}, has_prompts=True)
    token_rows = parse_token_rows(prompts)
    if isinstance(prompts, str):
        prompts = [prompts] * len(corpus)
    elif token_rows:
        prompts = token_rows * len(corpus) if len(token_rows) == 1 else token_rows
    prompts = list(prompts)
    if len(prompts) != len(corpus):
        raise ValueError(f"got {len(corpus)} texts but {len(prompts)} prompts")
    corpus = read_corpus(corpus.assign(prompt="" if token_rows else prompts))
    if token_rows:
        corpus["prompt"] = pd.Series([row or "" for row in prompts], corpus.index, dtype=object)
    return corpus


def _is_file_name(text: object) -> bool:
    suffixes = (*DATA_SUFFIXES, *TEXT_SUFFIXES, *COMPRESSION_SUFFIXES)
    return isinstance(text, str) and text.lower().endswith(suffixes) and os.path.isfile(text)  # noqa: PTH113


def _hash_text(text: str) -> str:
    # The letter keeps a spreadsheet from reading the hash as a number.
    return "h" + hashlib.sha256(text.encode()).hexdigest()[:12]
