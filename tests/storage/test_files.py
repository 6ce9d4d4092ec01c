import os
import stat
import sys
from pathlib import Path

import pandas as pd
import pytest

import spectral_lens as sl
from spectral_lens.data.sources import register_inputs
from spectral_lens.storage.checkpoints import open_checkpoint_store
from spectral_lens.storage.files import (
    check_distinct_outputs,
    check_output,
    check_output_directory,
    open_output_directory,
    write_atomically,
    write_text,
)

TABLE = pd.DataFrame({"id": ["a"], "hfer": [0.5]})
CSV = (".csv",)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("source", ["in/a.csv", "in", "in/*.csv", "**/a.*", [Path("in/a.csv")]])
@pytest.mark.parametrize("out", ["in/a.csv", "in/../in/a.csv", "soft.csv", "hard.csv", "to/a.csv"])
def test_input_is_rejected_under_any_name(source, out):
    sl.write_table(TABLE, "in/a.csv")
    Path("soft.csv").symlink_to("in/a.csv")
    Path("hard.csv").hardlink_to("in/a.csv")
    Path("to").symlink_to("in")
    with pytest.raises(ValueError, match="also an input"):
        check_output(out, CSV, None, TABLE, source)


def test_a_file_on_standard_input_is_an_input(monkeypatch):
    sl.write_table(TABLE, "a.csv")
    with Path("a.csv").open() as redirected, pytest.raises(ValueError, match="also an input"):
        monkeypatch.setattr(sys, "stdin", redirected)
        check_output("a.csv", CSV, "-")


def test_table_in_an_input_directory_is_not_an_input():
    write_text("by rfl", "proofs/a.lean")
    sl.write_table(TABLE, "proofs/t.csv")
    assert check_output("proofs/t.csv", CSV, "proofs") == Path("proofs/t.csv")


def test_checks_create_no_files():
    check_output("new/deep/t.csv", CSV)
    check_output_directory("other", ["t.csv"])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("locked.csv", "read-only"),
        ("locked.csv/t.csv", "cannot write"),
        ("x" * 250 + ".csv", "cannot write"),
        ("directory.csv", "is a directory"),
        ("pipe.csv", "not a regular file"),
    ],
)
def test_unwritable_output_is_rejected(out, cause):
    Path("locked.csv").touch(mode=0o444)
    Path("directory.csv").mkdir()
    os.mkfifo("pipe.csv")
    with pytest.raises(ValueError, match=cause):
        sl.write_table(TABLE, out)


def test_atomic_write_preserves_symlink_and_mode():
    write_text("old", "store/t.csv")
    Path("store/t.csv").chmod(0o640)
    Path("t.csv").symlink_to("store/t.csv")
    with write_atomically(Path("t.csv")) as temporary_path:
        temporary_path.write_text("new")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert Path("t.csv").is_symlink() and Path("store/t.csv").read_text() == "new"
    assert stat.S_IMODE(Path("t.csv").stat().st_mode) == 0o640


def test_two_outputs_cannot_share_a_file():
    Path("link.csv").symlink_to("t.csv")
    check_distinct_outputs("t.csv", None, "u.csv", None)
    with pytest.raises(ValueError, match="two outputs"):
        check_distinct_outputs("t.csv", "link.csv")


def write_outputs(text="a"):
    with open_output_directory("out", ["a.txt", "b.txt"]) as directory:
        write_text(text, directory / "a.txt")
        write_text(text, directory / "b.txt")


def test_managed_files_are_replaced_only_while_unmodified():
    write_text("notes", "out/notes.txt")
    write_outputs("first")
    write_outputs("second")
    Path("out").rename("moved")
    check_output_directory("moved", ["a.txt", "b.txt"])
    Path("moved").rename("out")
    write_text("named by the user", "out/b.txt")
    with pytest.raises(ValueError, match=r"b\.txt is in the way"):
        write_outputs("third")
    assert [Path("out", name).read_text() for name in ("a.txt", "b.txt", "notes.txt")] == [
        "second",
        "named by the user",
        "notes",
    ]


@pytest.mark.parametrize("rename_count", range(4))
def test_manifest_stays_valid_after_any_interruption(monkeypatch, rename_count):
    write_outputs("first")
    remaining = iter(range(rename_count))
    rename = Path.replace

    def rename_or_interrupt(path, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", rename_or_interrupt)
        write_outputs("second")
    write_outputs("third")
    assert Path("out/b.txt").read_text() == "third"


@pytest.mark.parametrize("name", ["t.csv.work", "t.csv.work/lock"])
def test_checkpoint_store_preserves_conflicting_user_file(name):
    write_text("mine", name)
    with pytest.raises(ValueError, match="in the way"), open_checkpoint_store("t.csv", keep=False):
        pass
    assert Path(name).read_text() == "mine"


def test_checkpoint_store_deletes_only_its_own_files():
    for name in ".t.csv.123.tmp", ".t.csv.backup.tmp", "t.csv.work/notes.npz":
        write_text("x", name)
    with open_checkpoint_store("t.csv", keep=False) as checkpoints:
        checkpoints["0" * 32] = {}
    remaining_files = {str(path) for path in Path().rglob("*") if path.is_file()}
    assert remaining_files - {"t.csv.work/lock"} == {".t.csv.backup.tmp", "t.csv.work/notes.npz"}


def test_checkpoints_are_private():
    with open_checkpoint_store("t.csv", keep=True) as checkpoints:
        checkpoints["0" * 32] = {}
    Path("t.csv.work", "0" * 32 + ".npz").chmod(0o644)
    with open_checkpoint_store("t.csv", keep=True) as checkpoints:
        checkpoints["1" * 32] = {}
        paths = [Path("t.csv.work"), *Path("t.csv.work").iterdir()]
        assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_input_is_rejected_through_a_derived_frame(lens, name):
    sl.write_table(pd.DataFrame({"text": ["1 + 1 = 2", "2 + 2 = 4"]}), name)
    original = Path(name).read_bytes()
    corpus = sl.read_corpus(name)
    with pytest.raises(ValueError, match="also an input"):
        sl.analyze_to_file(lens, corpus.head(1), name)
    samples = lens.sample(
        sl.read_corpus(name, columns={"prompt": "text"}, need_text=False), 1, max_new_tokens=2
    )
    lines = sl.step_scores(lens, corpus).lines
    for frame in (
        sl.read_corpus(corpus),
        sl.read_table(name),
        samples,
        lines,
        lens.analyze(Path(name)),
    ):
        with pytest.raises(ValueError, match="also an input"):
            sl.write_table(frame.assign(extra=1), name)
        sl.write_table(frame, "copy.parquet")
        assert str(Path.cwd()).encode() not in Path("copy.parquet").read_bytes()
    assert Path(name).read_bytes() == original
    tables = [sl.read_table("copy.parquet"), frame]
    assert pd.concat(tables).attrs == frame.attrs != {}


def test_input_is_rejected_through_a_registered_result():
    class Result:
        pass

    write_text('[{"text": "1 + 1 = 2"}]', "in.json")
    result = register_inputs(Result(), sl.read_corpus("in.json"))
    for source in result, register_inputs(Result(), result):
        with pytest.raises(ValueError, match="also an input"):
            check_output("in.json", (".json",), source)
    assert check_output("in.json", (".json",), Result()) == Path("in.json")
