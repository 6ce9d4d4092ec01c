import bz2
import datetime
import gzip
import json
import lzma
import re
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spectral_lens as sl
from spectral_lens.data import readers, source_tables
from spectral_lens.data.source_tables import SourceTable
from spectral_lens.storage.tables import read_texts_or_table

ROWS = pd.DataFrame({"id": ["007", "b"], "text": ["one\ntwo é", " 42"], "label": [True, False]})
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
CONTENTS = {
    ".jsonl": ROWS.to_json(orient="records", lines=True).encode(),
    ".csv": ROWS.to_csv(index=False).encode(),
    ".parquet": ROWS.to_parquet(),
}


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", CONTENTS)
def test_single_concatenated_and_truncated_streams(tmp_path, suffix, compression):
    path = tmp_path / f"a{suffix}{compression}"
    compress = COMPRESSORS[compression]
    content = CONTENTS[suffix]
    for compressed in compress(content), compress(content[:20]) + compress(content[20:]):
        path.write_bytes(compressed)
        assert sl.read_corpus(path).to_dict("list") == ROWS.to_dict("list")
    path.write_bytes(compressed[:-9])
    with pytest.raises(ValueError, match="cannot be decompressed"):
        sl.read_corpus(path)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("offset", [0, 3, 8, 30])
def test_a_corrupt_later_stream_raises(tmp_path, compression, offset):
    compress = COMPRESSORS[compression]
    second = bytearray(compress(b"".join(b"row %d\n" % number for number in range(53))))
    second[offset : offset + 4] = b"\xff" * 4
    path = tmp_path / f"a.csv{compression}"
    path.write_bytes(compress(b"text\nfirst\n") + second)
    with pytest.raises(ValueError, match="cannot be decompressed|not UTF-8"):
        sl.read_corpus(path)


def test_xz_streams_may_be_padded_and_longer_than_a_chunk(tmp_path):
    first, second = lzma.compress(b"text\n" + b"a" * 3_000_000, preset=0), lzma.compress(b"\nb")
    (tmp_path / "a.csv.xz").write_bytes(first + bytes(4) + second + bytes(8))
    assert sl.read_corpus(tmp_path / "a.csv.xz")["text"].str.len().tolist() == [3_000_000, 1]


@pytest.mark.parametrize("suffix", [".csv.gz", ".jsonl", ".json", ".parquet"])
def test_the_row_limit_is_checked_before_rows_are_stored(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source_tables, "MAX_ROWS", 3)

    def save(frame):
        path = tmp_path / f"a{suffix}"
        if "json" in suffix:
            frame.to_json(path, orient="records", lines=suffix == ".jsonl")
        else:
            (frame.to_parquet if suffix == ".parquet" else frame.to_csv)(path, index=False)
        return path

    assert len(sl.read_corpus(save(pd.DataFrame({"text": ["a,\n{b,\n{c"] * 3})))) == 3
    table = save(pd.DataFrame({"id": "a", "n_tokens": 5, "layer": range(9)}))
    assert len(read_texts_or_table(table)) == 9
    path = save(pd.DataFrame({"text": ["a"] * 9}))
    assert len(sl.read_table(path)) == 9
    monkeypatch.setattr(SourceTable, "__init__", None)
    with pytest.raises(ValueError, match="limit of 3 rows"):
        sl.read_corpus(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.json.gz", b"[", b'"a",', b'"a"]'), ("a.jsonl.gz", b"", b'"a"\n', b"")],
)
def test_ten_million_json_strings_raise_before_parsing(
    tmp_path, monkeypatch, name, start, row, end
):
    (tmp_path / name).write_bytes(gzip.compress(start + row * 10_000_000 + end, compresslevel=1))
    monkeypatch.setattr(readers, "decode_text", None)
    with pytest.raises(ValueError, match="limit of 5,000,000 rows"):
        sl.read_corpus(tmp_path / name)


JSON_TEXT = st.text('"\\[]{},\na', max_size=5)
JSON_ROW = JSON_TEXT | st.fixed_dictionaries(
    {"text": JSON_TEXT, "tags": st.lists(st.dictionaries(JSON_TEXT, JSON_TEXT), max_size=2)}
)


@settings(max_examples=30)
@given(st.lists(JSON_ROW, min_size=1, max_size=5), st.sampled_from([None, "\n", " ", ""]))
def test_json_rows_are_counted_exactly(tmp_path_factory, rows, separator):
    content = json.dumps(rows) if separator is None else separator.join(map(json.dumps, rows))
    path = tmp_path_factory.mktemp("rows") / "a.json"
    path.write_text(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_CHUNK_BYTES", 7)
        patch.setattr(source_tables, "MAX_ROWS", len(rows))
        assert len(sl.read_corpus(path)) == len(rows)
        patch.setattr(source_tables, "MAX_ROWS", len(rows) - 1)
        patch.setattr(readers, "decode_text", None)
        with pytest.raises(ValueError, match="more than the limit"):
            sl.read_corpus(path)


def test_a_zip_archive_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("rows.csv", CONTENTS[".csv"])
        archive.writestr("__MACOSX/._rows.csv", "")
    assert sl.read_corpus(tmp_path / "a.zip").to_dict("list") == ROWS.to_dict("list")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("more.csv", CONTENTS[".csv"])
    with pytest.raises(ValueError, match="holds 2 files; extract it"):
        sl.read_corpus(tmp_path / "a.zip")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.xz", "a.csv.zip", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize("read", [sl.read_corpus, sl.read_table])
def test_the_limit_holds_after_decompression(tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(source_tables, "MAX_BYTES", 200_000)
    rows = pd.DataFrame({"text": ["x" * 3_000] * 100})
    save = {".parquet": rows.to_parquet, ".xlsx": rows.to_excel}
    path = tmp_path / name
    save.get(path.suffix, rows.to_csv)(path)
    assert path.stat().st_size < 20_000
    with pytest.raises(ValueError, match="larger than the limit"):
        read(path)


def test_the_limits_count_all_files_and_all_candidates(tmp_path, monkeypatch):
    monkeypatch.setattr(source_tables, "MAX_BYTES", 1_000)
    monkeypatch.setattr(source_tables, "MAX_ROWS", 2)
    for name in "ab":
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress(b"x" * 600))
    assert sl.read_corpus(tmp_path / "a.txt.gz")["id"].tolist() == ["a"]
    with pytest.raises(ValueError, match="larger than the limit"):
        sl.read_corpus(tmp_path)
    with pytest.raises(ValueError, match="limit of 2 rows"):
        sl.read_corpus([{"c": ["a", "b", "c"]}], columns={"candidates": "c"})


def test_a_value_that_is_stored_once_counts_for_each_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source_tables, "MAX_BYTES", 200_000)
    pd.DataFrame({"text": ["x" * 3_000] * 100}, dtype="category").to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="larger than the limit"):
        sl.read_corpus(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="larger than the limit"):
        sl.read_corpus([{"prompt": "x" * 3_000, "c": ["a"] * 100}], columns={"candidates": "c"})


def test_a_table_from_write_table_has_no_byte_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(source_tables, "MAX_BYTES", 200_000)
    sl.write_table(pd.DataFrame({"topic": ["x" * 3_000] * 100}), tmp_path / "t.parquet")
    assert len(sl.read_table(tmp_path / "t.parquet")) == 100


def test_an_excel_sheet_is_read_as_its_csv_would_be(tmp_path):
    book = openpyxl.Workbook()
    for row in [], [None, "ID", "Text", "Label"], [None, 1, 42, True], [], [None, 2.0, "a\r\nb", 0]:
        book.active.append(row)
    book.create_sheet("Notes").append(["Made on Monday"])
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="only the first sheet, 'Sheet', is read; to read 'Notes'"):
        corpus = sl.read_corpus(tmp_path / "a.xlsx")
    assert corpus.values.tolist() == [["1", "42", True], ["2", "a\nb", False]]


def test_a_text_truncated_by_excel_raises(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["x" * 40_000])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="row 2: a text is truncated"):
        sl.read_corpus(tmp_path / "a.xlsx")


def test_an_excel_date_has_a_time_part(tmp_path):
    frame = pd.DataFrame({"text": ["a"], "day": [datetime.date(2024, 3, 4)]})
    frame.to_excel(tmp_path / "a.xlsx")
    assert sl.read_corpus(tmp_path / "a.xlsx")["day"].tolist() == ["2024-03-04 00:00:00"]


def test_a_leading_equals_sign_is_preserved_in_excel(tmp_path):
    texts = ["= 2 + 2\n= 4", "=x", "plain", "=="]
    pd.DataFrame({"text": texts}).to_excel(tmp_path / "a.xlsx", index=False)
    assert sl.read_corpus(tmp_path / "a.xlsx")["text"].tolist() == texts


@pytest.mark.parametrize(
    ("cell_type", "result", "is_calculated", "expected"),
    [
        ("n", "5", True, "5"),
        ("n", "0", True, "0"),
        ("str", "", True, ""),
        ("e", "#NAME?", True, "=x"),
        ("n", "0", False, "=x"),  # as XlsxWriter saves it
    ],
)
def test_a_formula_gives_its_saved_result(tmp_path, cell_type, result, is_calculated, expected):
    pd.DataFrame({"id": ["a"], "text": ["=x"]}).to_excel(tmp_path / "plain.xlsx", index=False)
    cell = f'<c r="B2" t="{cell_type}"><f>x</f><v>{result}</v></c>'
    with (
        zipfile.ZipFile(tmp_path / "plain.xlsx") as original,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as edited,
    ):
        for name in original.namelist():
            xml = re.sub('<c r="B2".*?</c>', cell, original.read(name).decode())
            edited.writestr(name, xml.replace('fullCalcOnLoad="1"', "") if is_calculated else xml)
    assert sl.read_corpus(tmp_path / "a.xlsx")["text"].tolist() == [expected]
