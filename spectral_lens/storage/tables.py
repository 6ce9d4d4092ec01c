"""Reading and writing tables of features or scores."""

import csv
import json
import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from spectral_lens.config import TABLE_SUFFIXES
from spectral_lens.data.corpus import Corpus, Texts, build_corpus, map_table_columns, resolve_source
from spectral_lens.data.readers import PANDAS_ATTRS_KEY, read_schema_attrs
from spectral_lens.data.source_tables import (
    SourceTable,
    find_column,
    is_table_header,
    normalize_header,
)
from spectral_lens.data.sources import read_sources, register_inputs
from spectral_lens.data.values import (
    MISSING_NUMBER_MARKERS,
    encode_json_fallback,
    parse_label,
    parse_name,
    parse_number,
)
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.metrics import METRICS
from spectral_lens.provenance import FORMAT_VERSION, METADATA_KEY, Metadata, get_metadata
from spectral_lens.storage.files import check_output, hash_file, write_atomically, write_text

INTEGER_COLUMNS = ("n_tokens", "n_prompt", "n_lines", "n_characters", "layer", "head")
_NUMERIC_COLUMNS = (*INTEGER_COLUMNS, *METRICS)
_STRING_COLUMNS = ("id", "group", "author", "answer", "gold_answer", "final_answer")
_STANDARD_COLUMNS = (*_NUMERIC_COLUMNS, "id", "label", "group", "author")

# A spreadsheet evaluates a cell that starts like this. One more apostrophe escapes it, reversibly.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")
_DIGIT_STRING = re.compile(r"0\d+|\d{16,}")  # digits that conversion to a number would change
_CSV_CHUNK_ROWS = 2048
_CHECKSUM_KEY = "spectral_lens.rows_sha256"
_PARQUET_TRAILER_BYTES = 8
_PER_RUN_KEYS = ("run", "skipped")


def read_table(source: str | Path | list[Path] | pd.DataFrame) -> pd.DataFrame:
    """Read a table of features or scores, from this package or any other.

    Args:
        source: A DataFrame, or files in any form that `read_corpus` takes. Several files must
            have been made with the same model and options.
    """
    if isinstance(source, pd.DataFrame):
        return _merge_tables([SourceTable(source, "the table")])
    return _merge_tables(read_sources(source, may_hold_texts=False))


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Save a table as Parquet, with its metadata, or as CSV or JSON Lines. The index is omitted.

    The suffix of `path` selects the format. It may not be a file that `table` was read or
    computed from.
    """
    path = check_output(path, (*TABLE_SUFFIXES, ".jsonl"), table)
    if path.suffix.lower() == ".jsonl":
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        encoder = json.JSONEncoder(ensure_ascii=False, default=encode_json_fallback)
        return write_text("".join(encoder.encode(row) + "\n" for row in rows), path)
    arrow_table = pa.Table.from_pandas(table, preserve_index=False)
    write_table_chunks([arrow_table], path, get_metadata(table), arrow_table.schema)


def write_table_chunks(
    chunks: Iterable[pa.Table], path: Path, metadata: Mapping[str, object], schema: pa.Schema
) -> None:
    """Write `chunks` as one CSV or Parquet file, with one chunk in memory at a time."""
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".csv":
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                for index, chunk in enumerate(chunks):
                    _write_csv(chunk.to_pandas(), file, with_header=index == 0)
            return
        attrs = json.dumps({METADATA_KEY: {"format_version": FORMAT_VERSION, **metadata}})
        schema = schema.with_metadata({**(schema.metadata or {}), PANDAS_ATTRS_KEY: attrs})
        # Floats rarely repeat, so dictionary encoding would only enlarge the file.
        encoded_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
        with (
            temporary_path.open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=encoded_columns) as writer,  # pyright: ignore[reportArgumentType]
        ):
            for chunk in chunks:
                writer.write_table(chunk.cast(schema))
            file.flush()
            writer.add_key_value_metadata({_CHECKSUM_KEY: hash_file(temporary_path)})


def read_verified_metadata(path: Path) -> Metadata:
    """Read the metadata of an unmodified Parquet table, or return `{}` for any other file.

    pandas preserves the metadata of an edited table, so the checksum of the rows decides.
    """
    with suppress(OSError, pa.ArrowException):
        footer = pq.read_metadata(path)
        data_bytes = path.stat().st_size - footer.serialized_size - _PARQUET_TRAILER_BYTES
        checksum = (footer.metadata or {}).get(_CHECKSUM_KEY.encode())
        if checksum == hash_file(path, data_bytes).encode():
            return read_schema_attrs(pq.read_schema(path)).get(METADATA_KEY, {})
    return {}


def read_texts_or_table(
    data: object, columns: Mapping[str, str | None] | None = None, group_pattern: str | None = None
) -> Corpus | pd.DataFrame:
    """Read `data` as a feature table if its header is that of one, and otherwise as a corpus."""
    sources = read_sources(data)
    if not is_table_header(sources[0].frame.columns):
        return Corpus(build_corpus(sources, columns or {}, group_pattern))
    if group_pattern is not None:
        raise ParameterError(
            Argument("group_pattern", group_pattern),
            " applies to texts, not to a feature table; give it when you analyze the texts",
        )
    table = map_table_columns(_merge_tables(sources), columns or {})
    return table if is_table_header(table.columns) else Corpus(table)  # `columns` may add `text`


def load_corpus_or_table(data: Texts) -> Corpus | pd.DataFrame:
    """Return `data` as a `Corpus` if it holds texts, and otherwise as a feature table."""
    return data if isinstance(data, Corpus) else read_texts_or_table(resolve_source(data))


def _merge_tables(sources: list[SourceTable]) -> pd.DataFrame:
    tables = [_normalize_table(source) for source in sources]
    if len(tables) == 1:
        return register_inputs(tables[0], sources[0].frame)
    settings = _get_settings(tables[0])
    for source, table in zip(sources, tables, strict=True):
        if _get_settings(table) != settings:
            raise ValueError(
                f"{source.source} was made with another model or other options than "
                f"{sources[0].source}; read them one at a time"
            )
    merged = pd.concat(tables, ignore_index=True)
    if settings:
        skipped = [text for table in tables for text in get_metadata(table).get("skipped", [])]
        merged.attrs = {METADATA_KEY: settings | {"skipped": skipped}}
    return register_inputs(merged, sources[0].frame)


def _get_settings(table: pd.DataFrame) -> Metadata:
    return {key: value for key, value in get_metadata(table).items() if key not in _PER_RUN_KEYS}


def _normalize_table(source: SourceTable) -> pd.DataFrame:
    table = source.frame.reset_index(drop=True)
    if table.columns.empty:
        raise ValueError(f"{source.source}: has no rows")
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"{source.source}: the column {duplicate!r} occurs twice")
    is_untyped = len(table) > 0 and (table.dtypes == "object").all()
    if is_untyped:
        columns = {_unescape_formula(name): _convert_column(table, name, source) for name in table}
        table = pd.DataFrame(columns)
    if (version := get_metadata(table).get("format_version", 1)) > FORMAT_VERSION:
        raise ValueError(f"this table has format version {version}; upgrade spectral_lens")
    return table.rename(columns=_map_standard_names(table.columns))


def _map_standard_names(columns: pd.Index) -> dict[Hashable, str]:
    """Map `Layer` to `layer`, or to `input_Layer` if the table also has `layer`."""
    names = {}
    for column in columns:
        key = normalize_header(column)
        if key not in _STANDARD_COLUMNS or column == key:
            continue
        if key in columns:
            names[column] = f"input_{column}"
        else:
            names[find_column(columns, key)] = key
    return names


def _convert_column(table: pd.DataFrame, name: Hashable, source: SourceTable) -> pd.Series:
    """Infer the type of a column of a text file. Identifiers and answers remain strings."""
    cells, key = table[name], normalize_header(name)
    is_passthrough = name != key and key in table  # such as an input's `Layer` beside `layer`
    if key in _NUMERIC_COLUMNS and not is_passthrough and is_table_header(table.columns):
        return _downcast_integers(_require_numbers(key, cells, source))
    digit_strings = (isinstance(cell, str) and _DIGIT_STRING.fullmatch(cell) for cell in cells)
    if key not in _STRING_COLUMNS and not any(digit_strings):
        if all(str(cell).lower() in ("true", "false") for cell in cells):
            return cells.map(parse_label).astype(bool)
        if (numbers := _try_parse_numbers(cells)) is not None:
            return _downcast_integers(numbers)
    strings = [_unescape_formula(cell) for cell in cells]
    if key in ("group", "author"):
        strings = [parse_name(string) for string in strings]
    return pd.Series(strings, dtype=object)


def _try_parse_numbers(cells: pd.Series) -> pd.Series | None:
    try:
        return cells.mask(cells.isin(MISSING_NUMBER_MARKERS)).astype(float)
    except (ValueError, TypeError, OverflowError):
        return None


def _require_numbers(name: str, cells: pd.Series, source: SourceTable) -> pd.Series:
    numbers = _try_parse_numbers(cells)
    if numbers is None:  # parse cell by cell, so that the error names the line
        parsed = source.parse_cells(name, range(len(cells)), cells.tolist(), parse_number)
        numbers = pd.Series(parsed)
    is_fraction = numbers % 1 > 0
    if name in INTEGER_COLUMNS and is_fraction.any():
        index = int(is_fraction.argmax())
        raise source.make_error(index, f"{name}: {numbers[index]} is not a whole number")
    return numbers


def _downcast_integers(numbers: pd.Series) -> pd.Series:
    if (numbers % 1 == 0).all() and numbers.abs().max() < 2**53:
        return numbers.astype(int)
    return numbers


def _write_csv(table: pd.DataFrame, file: TextIO, with_header: bool) -> None:
    # The csv module does not quote characters that only some readers treat as separators.
    needs_quotes = any(re.search(r"[\r;\t]", str(name)) for name in table.columns)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        cells = table[name]
        if isinstance(cells.dtype, pd.CategoricalDtype):  # a long cell is not copied for each row
            cells = cells.cat.categories
        needs_quotes |= any(isinstance(cell, str) and "\r" in cell for cell in cells)
        table[name] = table[name].map(_escape_formula)
    table.rename(columns=_escape_formula).to_csv(
        file,
        header=with_header,
        index=False,
        chunksize=_CSV_CHUNK_ROWS,
        lineterminator="\n",
        quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL,
    )


def _escape_formula(cell: Hashable) -> Hashable:
    return "'" + cell if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def _unescape_formula(cell: Hashable) -> Hashable:
    if isinstance(cell, str) and cell.startswith("'") and _FORMULA_PREFIX.match(cell):
        return cell[1:]
    return cell
