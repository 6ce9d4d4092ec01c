"""Readers for each file format: JSON, CSV, Excel, Parquet and Arrow, compressed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import re
import threading
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from spectral_lens.data.source_tables import (
    MAX_BYTES,
    MAX_ROWS,
    SizeLimit,
    SourceTable,
    normalize_header,
)
from spectral_lens.data.values import parse_label, to_builtin_types
from spectral_lens.provenance import METADATA_KEY

TEXT_SUFFIXES = (".lean", ".txt", ".md")
"""The formats that hold one text per file."""
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zip", ".bz2", ".xz")
PANDAS_ATTRS_KEY = b"PANDAS_ATTRS"
"""The key of a frame's `attrs` in an Arrow schema's metadata."""

_CHUNK_BYTES = 1 << 20
_BYTES_PER_CELL = 8
_MIN_BATCH_ROWS = 64
_MAX_BATCH_ROWS = 1 << 16
_EXCEL_CELL_CHARACTERS = 32_767
_STREAM_OPENERS = {
    ".gz": gzip.open,
    ".zst": partial(pa.input_stream, compression="zstd"),  # zstandard ignores truncation
    ".zip": lambda path: _find_zip_member(path).open("rb"),
}
_DECOMPRESSORS = {".bz2": bz2.BZ2Decompressor, ".xz": lzma.LZMADecompressor}
_STREAM_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_EXCEL_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, TypeError)
_NON_WHITESPACE = re.compile(r"\S")
_INTERLEAVED_NULS = re.compile(rb"(?:[^\0]\0+){3}")
_NON_DELIMITER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_QUOTED_CELL = re.compile(r'"[^"]*"')
_FIELD_LIMIT_LOCK = threading.Lock()  # `csv.field_size_limit` is global

NumberedRows = Iterator[tuple[int, list[str]]]
"""The line or row number and the cells of each row that is not blank."""


def read_data_file(path: Path, limit: SizeLimit) -> SourceTable:
    """Read a file in one of `DATA_SUFFIXES`, and add its size to `limit`."""
    is_zip = path.suffix.lower() == ".zip"  # whose own name need not give the format
    suffix = Path(_find_zip_member(path).name).suffix.lower() if is_zip else get_format_suffix(path)
    text_readers = dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json)
    text_readers |= {".csv": _read_csv, ".tsv": partial(_read_csv, delimiters="\t,;")}
    binary_readers = {".xlsx": _read_excel, ".parquet": _read_parquet, ".arrow": _read_arrow}
    if suffix in text_readers:
        table = text_readers[suffix](read_bytes(path, limit), str(path), limit)
    elif suffix in binary_readers:  # these count their bytes after internal decompression
        table = binary_readers[suffix](read_bytes(path, SizeLimit()), str(path), limit)
    elif suffix in (".tar", ".tgz", *TEXT_SUFFIXES):
        raise ValueError(f"{path}: is an archive; extract it and give the directory")
    else:
        suffixes = ", ".join(DATA_SUFFIXES + TEXT_SUFFIXES)
        raise ValueError(f"{path}: unknown format {suffix!r}; save it as one of {suffixes}")
    limit.check_rows(len(table.frame), path, table.frame.columns)
    limit.row_count += len(table.frame)
    return table


def read_stream(stream: BinaryIO, source: str, limit: SizeLimit) -> SourceTable:
    """Read JSON Lines, JSON or CSV from `stream`."""
    data = stream.read(MAX_BYTES + 1)
    limit.check_bytes(len(data), source)
    is_json = _get_first_byte(data) in (b"{", b"[")
    return (_read_json if is_json else _read_csv)(data, source, limit)


def strip_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def get_format_suffix(path: Path) -> str:
    """Return the suffix that gives the format, such as `.csv` for `a.CSV.gz`."""
    return strip_compression(path).suffix.lower()


def read_bytes(path: Path, limit: SizeLimit) -> bytes:
    """Read and decompress `path`, and add its size to `limit`."""
    if strip_compression(path) == path:
        limit.add_bytes(path.stat().st_size, path)
        return path.read_bytes()
    try:
        for chunk in _decompress_file(path):  # measured first, so that a huge file fills no memory
            limit.add_bytes(len(chunk), path)
        buffer = io.BytesIO()
        buffer.writelines(_decompress_file(path))
    except _STREAM_ERRORS as error:
        raise ValueError(f"{path}: cannot be decompressed as {path.suffix} ({error})") from None
    return buffer.getvalue()


def decode_text(data: bytes, source: object) -> str:
    """Decode UTF-8, with universal newlines."""
    _check_no_nul(data, source)
    with _open_text(data, source) as stream:
        return stream.read()


def build_frame(records: list[dict[str, object]], source: str) -> pd.DataFrame:
    """Convert `records` to a frame, in which each key of any record takes a cell in every row."""
    SizeLimit().check_bytes(len(set().union(*records)) * len(records) * _BYTES_PER_CELL, source)
    return pd.DataFrame(records, dtype=object)


def convert_arrow_table(table: pa.Table, source: str, self_destruct: bool = False) -> SourceTable:
    """Convert `table`. With `self_destruct`, each column is freed once it is converted."""
    schema = table.schema
    exact_columns = {}  # pandas would turn these into arrays or floats
    for index, field in enumerate(schema):
        if pa.types.is_nested(field.type):
            exact_columns[field.name] = pd.Series(to_python_values(table[index]), dtype=object)
        elif pa.types.is_integer(field.type) and table[index].null_count:
            exact_columns[field.name] = pd.Series(table[index].to_pylist(), dtype="Int64")
    frame = table.to_pandas(self_destruct=self_destruct)
    frame = frame.reset_index(drop=not any(frame.index.names))
    for name in exact_columns.keys() & set(frame):
        frame[name] = exact_columns[name]
    for name, class_names in _find_label_classes(schema):
        if name in frame:
            frame[name] = frame[name].map(dict(enumerate(class_names)))
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    frame.attrs = read_schema_attrs(schema)
    return SourceTable(frame, source)


def to_python_values(column: pa.Array | pa.ChunkedArray) -> list[object]:
    """Convert a column to a list, with each float32 and float16 as its shortest decimal."""
    values = column.to_pylist(maps_as_pydicts="strict")
    if "float" not in str(column.type):  # Arrow calls float64 "double"
        return values
    return [to_builtin_types(_restore_float_types(value, column.type)) for value in values]


def read_schema_attrs(schema: pa.Schema) -> dict:
    return json.loads((schema.metadata or {}).get(PANDAS_ATTRS_KEY, "{}"))


def release_arrow_memory() -> None:
    """Return the memory of freed Arrow tables to the system, since NumPy cannot reuse it."""
    pa.default_memory_pool().release_unused()


def _decompress_file(path: Path) -> Iterator[bytes]:
    suffix = path.suffix.lower()
    if suffix in _STREAM_OPENERS:
        with _STREAM_OPENERS[suffix](path) as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
        return
    # `bz2.open` and `lzma.open` take a corrupt later stream for trailing garbage, and ignore it.
    with path.open("rb") as file:
        while file.peek(1):
            decompressor = _DECOMPRESSORS[suffix]()
            while not decompressor.eof:
                if decompressor.needs_input and not file.peek(1):
                    raise EOFError("the last stream is truncated")
                block = file.read(_CHUNK_BYTES if decompressor.needs_input else 0)
                yield decompressor.decompress(block, _CHUNK_BYTES)
            file.seek(-len(decompressor.unused_data.lstrip(b"\0")), io.SEEK_CUR)  # NULs are padding


def _find_zip_member(path: Path) -> zipfile.Path:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path}: cannot be decompressed as .zip ({error})") from None
    members = [zipfile.Path(archive, name) for name in archive.namelist()]
    files = [member for member in members if not member.is_dir() and member.name[:1] != "."]
    if len(files) != 1:
        raise ValueError(f"{path}: holds {len(files)} files; extract it and give the directory")
    return files[0]


@contextmanager
def _open_text(data: bytes, source: object, newline: str | None = None) -> Iterator[io.TextIOBase]:
    """Open `data` as UTF-8 text, with `newline` as for `open`. An error names the line."""
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline=newline)
    try:
        yield stream
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, stream.buffer.tell() - len(error.object) + error.start) + 1
        raise ValueError(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from None


def _check_no_nul(data: bytes, source: object) -> None:
    """Reject UTF-16 and UTF-32, which without a byte-order mark can decode as UTF-8."""
    if (index := data.find(b"\0")) >= 0:
        line = data.count(b"\n", 0, index) + 1
        cause = "not UTF-8 text: it contains NUL characters, as UTF-16 does"
        raise ValueError(f"{source}, line {line}: {cause}; save it as UTF-8")


def _get_first_byte(data: bytes) -> bytes:
    return data[:_CHUNK_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip()[:1]


def _read_json(data: bytes, source: str, limit: SizeLimit) -> SourceTable:
    _check_json_row_count(data, source, limit)
    lines, values = _parse_json_values(decode_text(data, source), source)
    unit = "line"
    if len(values) == 1 and isinstance(values[0], list):
        values, lines, unit = values[0], range(1, len(values[0]) + 1), "row"
    for line, value in zip(lines, values, strict=True):
        if not isinstance(value, dict | str):
            raise ValueError(f"{source}, {unit} {line}: expected an object, got {value!r:.40}")
    records: list = [{"text": value} if isinstance(value, str) else value for value in values]
    return SourceTable(build_frame(records, source).set_axis(lines), source, unit)


def _check_json_row_count(data: bytes, source: str, limit: SizeLimit) -> None:
    """Count the strings and objects that are rows, by their delimiters and without parsing."""
    keys = re.findall(r'"(\w+)"\s*:', str(data[:4096]))
    if limit.allows_rows(data.count(b'"') // 2 + data.count(b"{"), keys):
        return
    data = data.replace(rb"\\", b"").replace(rb"\"", b"")
    depth = -1 if _get_first_byte(data) == b"[" else 0
    row_count = quote_count = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        delimiters = data[start : start + _CHUNK_BYTES].translate(None, _NON_DELIMITER_BYTES)
        tokens = np.frombuffer(delimiters, np.uint8)
        tokens = tokens[(quote_count + np.cumsum(tokens == ord('"'))) % 2 == 0]  # outside strings
        steps = 1 * np.isin(tokens, list(b"[{")) - np.isin(tokens, list(b"]}"))
        row_count += np.count_nonzero((depth + steps.cumsum() == 0) & (steps <= 0))  # a row's end
        limit.check_rows(int(row_count), source)
        depth += steps.sum()
        quote_count += delimiters.count(b'"')


def _parse_json_values(text: str, source: str) -> tuple[list[int], list]:
    """Return the line on which each top-level value starts, and the values."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_object)
    lines, values = [], []
    line, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = line if values else error.lineno  # one value may fill the whole file
            raise ValueError(f"{source}, line {line}: not valid JSON ({error.msg})") from None
        except ValueError as error:
            raise ValueError(f"{source}, line {line}: {error}") from None
        except RecursionError:
            raise ValueError(f"{source}, line {line}: nested too deeply") from None
        lines.append(line)
        values.append(value)
        if len(values) > 1 and not isinstance(value, dict | str):  # the caller raises for it
            break
    return lines, values


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice")
    return record


def _read_csv(data: bytes, source: str, limit: SizeLimit, delimiters: str = ",;\t") -> SourceTable:
    """Read with the most frequent of `delimiters` in the header, or in Excel's `sep=` line."""
    if _INTERLEAVED_NULS.search(data[:_CHUNK_BYTES].partition(b"\n")[0]):  # other NULs are data
        _check_no_nul(data, source)
    with _open_text(data, source, newline="") as stream:
        start = stream.read(_CHUNK_BYTES).lstrip("\r\n ")
    header = io.StringIO(_QUOTED_CELL.sub('""', start), newline="").readline()
    delimiter = max(delimiters, key=header.count)
    is_spaced = f"{delimiter} " in header and _has_initial_spaces(data, delimiter, source)
    newline = None if "\r" in header else ""  # with Unix line ends, a cell's "\r" is data
    with _open_text(data, source, newline) as stream, _FIELD_LIMIT_LOCK, ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(MAX_BYTES - 1))
        make_reader = partial(csv.reader, stream, delimiter=delimiter, skipinitialspace=is_spaced)
        names = re.findall(r"\w+", start.partition("\n")[0])
        if not limit.allows_rows(max(data.count(b"\n"), data.count(b"\r")), names):
            rows = islice(filter(str.strip, map("".join, make_reader())), 1, MAX_ROWS + 2)
            limit.check_rows(sum(1 for _ in rows), source)
            stream.seek(0)
        return _apply_header(_number_csv_rows(make_reader(strict=True), source), source, "line")


def _number_csv_rows(reader: Any, source: str) -> NumberedRows:
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and (line > 1 or cells[0] != "sep="):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{source}, line {line}: not valid CSV ({error})") from None


def _has_initial_spaces(data: bytes, delimiter: str, source: str) -> bool:
    """Return whether one space precedes every unquoted cell, and so is not part of them."""
    with _open_text(data, source) as stream:
        unquoted = _QUOTED_CELL.sub('""', stream.read())
    is_spaced = not re.search(f'{delimiter}(?:[^ "\n]|  )', unquoted)
    if not is_spaced and f'{delimiter} "' in unquoted.lstrip().partition("\n")[2]:
        raise ValueError(f"{source}: a space follows some of its {delimiter!r}; remove those")
    return is_spaced


def _read_excel(data: bytes, source: str, limit: SizeLimit) -> SourceTable:
    """Read the first visible sheet that has cells."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limit.check_bytes(sum(member.file_size for member in archive.infolist()), source)
            is_calculated = b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml")
        sheets = _load_sheets(data, data_only=False)
        titles = [title for title, sheet in sheets.items() if any(map(any, sheet.values))]
        if not titles:
            raise ValueError(f"{source}: has no rows")
        if titles[1:]:
            cause = f"only the first sheet, {titles[0]!r}, is read; to read {str(titles[1:])[1:-1]}"
            warnings.warn(f"{source}: {cause}, move it to the front", stacklevel=2)
        source = f"{source}, sheet {titles[0]!r}"
        get_results = cache(lambda: list(_load_sheets(data, data_only=True)[titles[0]].rows))
        rows = []
        for number, values in enumerate(sheets[titles[0]].values, 1):
            cells = [_format_excel_value(value) for value in values]
            for index, cell in enumerate(cells):
                if cell.startswith("="):
                    result = get_results()[number - 1][index]
                    cells[index] = _resolve_formula(cell, result, is_calculated)
            limit.add_bytes(len(cells) + sum(map(len, cells)), source)  # cells share strings
            if _EXCEL_CELL_CHARACTERS in map(len, cells):
                cause = f"a text is truncated at Excel's {_EXCEL_CELL_CHARACTERS:,} characters"
                raise ValueError(f"{source}, row {number}: {cause}; save it as JSON Lines")
            if any(map(str.strip, cells)):
                rows.append((number, cells))
    except _EXCEL_ERRORS as error:
        raise ValueError(f"{source}: not a readable Excel file ({error})") from None
    return _apply_header(iter(rows), source, "row")


def _load_sheets(data: bytes, data_only: bool) -> dict[str, Any]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a wrong size
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _resolve_formula(formula: str, result: Any, is_calculated: bool) -> str:
    """Return the saved `result`. Libraries store a text such as "=x" with no result, or with 0."""
    is_text = result.value in (None, "#NAME?") or (result.value == 0 and not is_calculated)
    return formula if is_text and result.data_type != "str" else _format_excel_value(result.value)


def _format_excel_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    text = "" if value is None else str(getattr(value, "text", value))  # an array formula's text
    return text.replace("_x000D_", "\r").replace("\r\n", "\n")


def _apply_header(rows: NumberedRows, source: str, unit: Literal["line", "row"]) -> SourceTable:
    """Build a table whose column names are the first of `rows`."""
    _, first_row = next(rows, (0, []))
    header = [name.strip() for name in first_row]
    while header and not header[-1]:
        header.pop()
    width = len(header)
    body = {}
    for number, cells in rows:
        if unit == "row":  # Excel does not store a row's trailing blanks
            cells += [""] * (width - len(cells))
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise ValueError(
                f"{source}, {unit} {number}: has {len(cells)} cells, but the header has {width} "
                f"({', '.join(header)[:80]}); put the header first, and quote texts in a CSV file"
            )
        body[number] = cells[:width]
        if body[number] == first_row[:width]:
            raise ValueError(f"{source}, {unit} {number}: repeats the header")
    names = [name or f"column_{number}" for number, name in enumerate(header, 1)]
    frame = pd.DataFrame(list(body.values()), index=list(body), columns=names, dtype=object)
    if len(frame) > 1 and _ends_with_totals(frame):
        raise ValueError(f"{source}, {unit} {max(body)}: is a row of totals; remove it")
    unnamed = [name for name, title in zip(names, header, strict=True) if not title]
    index_columns = [name for name in unnamed if frame[name].str.fullmatch(r"\s*|\d+").all()]
    return SourceTable(frame.drop(columns=index_columns), source, unit)


def _ends_with_totals(frame: pd.DataFrame) -> bool:
    """Return whether the last row starts with "Total", and sums a column or blanks a full one."""
    title, *totals = [cell.strip() for cell in frame.iloc[-1] if cell.strip()]
    if not re.fullmatch(r"(?i)(grand )?totals?:?", title) or any(map(str.isalpha, "".join(totals))):
        return False
    for name, cells in frame.items():
        *numbers, last = pd.to_numeric(cells, errors="coerce").fillna(0)
        is_sum = last != 0 and math.isclose(sum(numbers), last, rel_tol=1e-3)
        is_only_blank = (cells.iloc[:-1] != "").all() and cells.iloc[-1] == ""
        if (is_sum or is_only_blank) and normalize_header(name) not in ("id", "label"):
            return True
    return False


def _read_parquet(data: bytes, source: str, limit: SizeLimit) -> SourceTable:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        schema = file.schema_arrow
        limit.check_rows(file.metadata.num_rows, source, schema.names)
        if METADATA_KEY in read_schema_attrs(schema):  # this package's tables have no byte limit
            table = convert_arrow_table(file.read(), source, self_destruct=True)
            release_arrow_memory()
            return table
        sizes = [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]
        limit.check_bytes(sum(sizes), source)
        # A value that is stored once can fill every row, so large row groups need small batches.
        batch_rows = min(max(MAX_BYTES // (8 * max([1, *sizes])), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        return _read_batches(file.iter_batches(batch_rows), schema, source, limit)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source}: not a readable Parquet file ({error})") from None


def _read_arrow(data: bytes, source: str, limit: SizeLimit) -> SourceTable:
    """Read Arrow's stream format, which Hugging Face's `save_to_disk` writes."""
    try:
        stream = pa.ipc.open_stream(data)
        return _read_batches(stream, stream.schema, source, limit)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source}: not a readable Arrow stream ({error})") from None


def _read_batches(
    reader: Iterable[pa.RecordBatch], schema: pa.Schema, source: str, limit: SizeLimit
) -> SourceTable:
    batches = []
    for batch in reader:
        limit.add_bytes(sum(map(_count_decoded_bytes, batch.columns)), source)
        batches.append(batch)
    limit.check_rows(sum(map(len, batches)), source, schema.names)
    return convert_arrow_table(pa.Table.from_batches(batches, schema), source)


def _count_decoded_bytes(column: pa.Array) -> int:
    if not pa.types.is_dictionary(column.type):
        return column.nbytes
    lengths = pa.array([len(str(value)) for value in column.dictionary.to_pylist()], pa.int64())
    return column.nbytes + (lengths.take(column.indices).sum().as_py() or 0)


def _restore_float_types(value: Any, data_type: pa.DataType) -> object:
    """Undo the widening of `to_pylist`, at any depth."""
    if isinstance(value, float) and pa.types.is_floating(data_type):
        return data_type.to_pandas_dtype()(value)
    if isinstance(value, list):
        return [_restore_float_types(item, data_type.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_map(data_type):
        return {key: _restore_float_types(item, data_type.item_type) for key, item in value.items()}
    if isinstance(value, dict):
        return {key: _restore_float_types(item, data_type[key].type) for key, item in value.items()}
    return value


def _find_label_classes(schema: pa.Schema) -> Iterator[tuple[str, list[str]]]:
    """Yield each Hugging Face `ClassLabel` whose names are labels: class 0 may be `valid`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            with suppress(ValueError):
                if set(map(parse_label, feature["names"])) == {True, False}:
                    yield column, feature["names"]
