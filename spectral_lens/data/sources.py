"""Resolution of a source (paths, patterns, standard input or an object) into source tables."""

import glob
import json
import os
import re
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow.parquet as pq

from spectral_lens.data import readers
from spectral_lens.data.readers import DATA_SUFFIXES, TEXT_SUFFIXES, get_format_suffix
from spectral_lens.data.source_tables import SizeLimit, SourceTable
from spectral_lens.data.values import MAX_CHARACTERS, to_builtin_types
from spectral_lens.provenance import METADATA_KEY

_SHARD_NAME = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})\b.*")  # Hugging Face's
_AUXILIARY_FILE = re.compile(
    r"(readme|licen[cs]e|changelog|contributing)([._-]\w+)?\.(md|txt)|dataset_infos?\.json"
    r"|results_\d{4}-.*\.json|lakefile\.lean|lake-manifest\.json",
    re.IGNORECASE,
)
_EXCLUDED_NAME = re.compile(r"\..*|~\$.*|.*\.work|lake-packages", re.DOTALL)
_OUTPUT_HEADERS = (["id", "group", "score", "rank"], ["id", "score", "valid"])
"""The leading columns of the outputs of `rerank` and `verify`."""
_IN_MEMORY = "the input"
_ORIGIN_KEY = "spectral_lens_origin"
_INPUT_FILES: dict[int, frozenset[str]] = {}
"""By `id` of each live result. An attribute would affect its equality and its stored form."""

Input = TypeVar("Input")


def read_sources(source: object, may_hold_texts: bool = True) -> list[SourceTable]:
    """Read each file of `source`, or convert an in-memory object. A string is a path."""
    limit = SizeLimit(may_hold_texts)
    if _is_standard_input(source):
        return [readers.read_stream(sys.stdin.buffer, "standard input", limit)]
    source = materialize_iterator(source)
    if not (paths := _expand_paths(source)):
        return [_convert_object(source)]
    if len({path.is_absolute() for path in paths}) > 1:
        paths = [path.absolute() for path in paths]
    files = _list_files(paths)
    tables = _read_files(files, paths, limit)
    for table in tables:
        table.frame.attrs.pop(_ORIGIN_KEY, None)  # pandas stores attrs in Parquet
    _set_input_files(tables[0].frame, frozenset(map(os.path.realpath, files)))
    return tables


def materialize_iterator(source: Input) -> Input | list:
    """Convert an iterator to a list. Paths are sorted, since `Path.glob` has no fixed order."""
    if not isinstance(source, Iterator):
        return source
    items = list(source)
    return sorted(items) if all(isinstance(item, Path) for item in items) else items


def list_input_files(source: object) -> list[Path]:
    """List the files that reading `source` would open, or that it was computed from."""
    if _is_standard_input(source):
        return []
    return _list_files(_expand_paths(source)) + list(map(Path, _get_input_files(source)))


def is_input_file(source: object, file: Path) -> bool:
    """Return whether `file`, under any of its names, is an input file of `source`."""
    # The reader reports an invalid source. Standard input may be closed, or not be a file.
    with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
        if _is_standard_input(source):
            return os.path.samestat(os.fstat(sys.stdin.fileno()), file.stat())
        return any(path.exists() and path.samefile(file) for path in list_input_files(source))
    return False


def register_inputs(result: Input, *sources: object) -> Input:
    """Record that `result` was computed from `sources`: paths, frames, corpora or other results."""
    paths = [path for source in sources for path in _list_files(_expand_paths(source))]
    files = frozenset(map(os.path.realpath, paths)).union(*map(_get_input_files, sources))
    if isinstance(result, pd.DataFrame):
        _set_input_files(result, files)
    else:
        weakref.finalize(result, _INPUT_FILES.pop, id(result), None)
        _INPUT_FILES[id(result)] = files
    return result


class _TrackedMetadata(dict):
    """A value of `DataFrame.attrs` that also holds the frame's input files.

    `files` is not an item, so it is never stored, and does not make `pd.concat` drop the metadata.
    """

    files: frozenset[str] = frozenset()

    def __deepcopy__(self, memo: dict) -> "_TrackedMetadata":
        metadata = _TrackedMetadata(deepcopy(dict(self), memo))
        metadata.files = self.files  # pandas copies attrs in every operation
        return metadata


def _get_input_files(source: object) -> frozenset[str]:
    frame = source if isinstance(source, pd.DataFrame) else getattr(source, "frame", None)
    values = getattr(frame, "attrs", {}).values()
    file_sets = [value.files for value in values if isinstance(value, _TrackedMetadata)]
    return _INPUT_FILES.get(id(source), frozenset()).union(*file_sets)


def _set_input_files(frame: pd.DataFrame, files: frozenset[str]) -> None:
    if files:
        key = METADATA_KEY if METADATA_KEY in frame.attrs else _ORIGIN_KEY
        frame.attrs[key] = metadata = _TrackedMetadata(frame.attrs.get(key, {}))
        metadata.files = files


def _is_standard_input(source: object) -> bool:
    return isinstance(source, str | Path) and str(source) == "-"


def _expand_paths(source: object) -> list[Path]:
    """List the files and directories that `source` names, with glob patterns expanded."""
    items = [Path(source)] if isinstance(source, str | Path) else source
    if not isinstance(items, list | tuple) or not all(isinstance(item, Path) for item in items):
        return []
    paths = []
    for path in items:
        if os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
            paths.append(path)
            continue
        names = glob.glob(os.path.expanduser(path), recursive=True)  # noqa: PTH111, PTH207
        if not (matches := _exclude_non_inputs(map(Path, names))):
            raise ValueError(f"{str(path)[:300]}: no such file or directory")
        paths += matches
    return paths


def _list_files(paths: list[Path]) -> list[Path]:
    files = (file for path in paths for file in (_select_files(path) if path.is_dir() else [path]))
    return list(dict.fromkeys(files))


def _select_files(directory: Path) -> list[Path]:
    """Select a data set's shards, or else the text files, or else the data files."""
    files = _exclude_non_inputs(_walk_directory(directory))
    text_files = [path for path in files if get_format_suffix(path) in TEXT_SUFFIXES]
    data_files = [path for path in files if get_format_suffix(path) in DATA_SUFFIXES]
    if shards := [path for path in data_files if _SHARD_NAME.fullmatch(path.name)]:
        template = r"\g<split>-*-of-\g<count>*"
        splits = {str(path.with_name(_SHARD_NAME.sub(template, path.name))) for path in shards}
        if len(splits) > 1:
            choices = " or ".join(map(repr, sorted(splits)))
            raise ValueError(f"{directory}: choose one split of the data set: {choices}")
        return shards
    if not text_files and not data_files:
        raise ValueError(f"{directory}: holds no {', '.join(TEXT_SUFFIXES + DATA_SUFFIXES)} files")
    if text_files and data_files:
        # Proofs often have a file of results beside them, and data a file of notes.
        text_file, data_file = text_files[0], data_files[0]
        prefix = f"{glob.escape(str(directory))}/**/*"
        has_proofs = ".lean" in map(get_format_suffix, text_files)
        if len(text_files) <= len(data_files) and not has_proofs:
            raise ValueError(
                f"{directory}: holds both texts ({text_file.name}) and files of rows "
                f"({data_file.name}); choose with a pattern, such as "
                f"{prefix + text_file.suffix!r} or {prefix + data_file.suffix!r}"
            )
        warnings.warn(
            f"{directory}: its {len(text_files)} text file(s) are read, and not its files of rows, "
            f"such as {data_file.name}; for those, give the pattern {prefix + data_file.suffix!r}",
            stacklevel=2,
        )
    return text_files or data_files


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield files recursively and through links, except hidden files, checkpoints and packages."""
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):  # a cycle of links
        return
    for path in directory.iterdir():
        if not _EXCLUDED_NAME.fullmatch(path.name):
            yield from _walk_directory(path, (*ancestors, real_path)) if path.is_dir() else [path]


def _exclude_non_inputs(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths`, without auxiliary files, and without outputs if there is any other data."""
    paths = sorted(path for path in paths if not _AUXILIARY_FILE.fullmatch(path.name))
    inputs = [path for path in paths if not _is_output_file(path)]
    suffixes = TEXT_SUFFIXES + DATA_SUFFIXES
    has_data = any(path.is_dir() or get_format_suffix(path) in suffixes for path in inputs)
    return inputs if has_data else paths


def _is_output_file(path: Path) -> bool:
    names = []
    with suppress(OSError, ValueError, TypeError, RecursionError):  # the reader reports corruption
        if path.suffix.lower() == ".parquet":
            names = pq.read_schema(path).names
        elif path.suffix.lower() in (".csv", ".jsonl") and path.is_file():
            with path.open(encoding="utf-8") as file:
                line = file.readline(MAX_CHARACTERS)
            names = list(json.loads(line)) if line[:1] == "{" else re.findall(r"[^\s\",]+", line)
    return any(names[: len(header)] == header for header in _OUTPUT_HEADERS)


def _read_files(files: list[Path], paths: list[Path], limit: SizeLimit) -> list[SourceTable]:
    """Read the `files` that `paths` expand to: text files as one table, data files as one each."""
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    limit.check_bytes(sum(file.stat().st_size for file in files), paths[0])
    text_files = [file for file in files if get_format_suffix(file) in TEXT_SUFFIXES]
    data_files = [file for file in files if get_format_suffix(file) not in TEXT_SUFFIXES]
    if text_files and data_files:
        cause = f"{text_files[0]} is one text and {data_files[0]} is a file of rows"
        raise ValueError(f"{cause}; give files of one kind")
    names = [file.relative_to(root) for file in files]
    if text_files:
        columns: dict[str, list] = {
            "id": [readers.strip_compression(name).with_suffix("").as_posix() for name in names],
            "text": [readers.decode_text(readers.read_bytes(file, limit), file) for file in files],
        }
        is_single_file = files == paths[:1]
        if not is_single_file and (labels := _infer_labels(names, root)):
            columns["label"] = labels
        frame = pd.DataFrame(columns, index=[name.as_posix() for name in names], dtype=object)
        return [SourceTable(frame, str(root), "file")]
    tables = [readers.read_data_file(file, limit) for file in files]
    if len({(file.parent, _SHARD_NAME.sub(r"\g<split>", file.name)) for file in files}) == 1:
        return tables  # one file, or the shards of one split
    pairs = zip(tables, names, strict=True)
    return [replace(table, file_name=name.as_posix()) for table, name in pairs]


def _infer_labels(names: list[Path], root: Path) -> list[bool] | None:
    """Label files by `valid/` and `invalid/`. `valid/` alone may be a validation split."""
    root = Path(os.path.normpath(root.absolute()))
    parents = [{part.lower() for part in (root.name, *name.parts[:-1])} for name in names]
    directory_sets = [directories & {"valid", "invalid"} for directories in parents]
    if not any(directory_sets):
        return None
    siblings = [*root.iterdir(), *(root.parent.iterdir() if root.name.lower() == "valid" else [])]
    if "invalid" not in {path.name.lower() for path in siblings}.union(*directory_sets):
        return None
    for name, directories in zip(names, directory_sets, strict=True):
        if len(directories) != 1:
            raise ValueError(f"{root / name}: must be under exactly one of valid/ and invalid/")
    return ["valid" in directories for directories in directory_sets]


def _convert_object(source: Any) -> SourceTable:
    if _is_dataset(source):
        table = readers.convert_arrow_table(source.with_format("arrow")[:], _IN_MEMORY)
        return replace(table, frame=table.frame.reset_index(drop=True))
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(drop=source.index.name != "id" or "id" in source)
    elif isinstance(source, Mapping):
        if any(map(_is_dataset, source.values())):
            raise ValueError(f"choose one split of the data set: {', '.join(source)}")
        frame = pd.DataFrame(dict(source))
    elif isinstance(source, Iterable):
        items: Any = to_builtin_types(source) if hasattr(source, "tolist") else list(source)
        if items and all(isinstance(item, Integral) for item in items):  # the token ids of one text
            items = [items]
        records = [dict(item) if isinstance(item, Mapping) else {"text": item} for item in items]
        frame = readers.build_frame(records, _IN_MEMORY)
    else:
        raise ValueError(f"expected texts, a DataFrame or a path, got {type(source).__name__}")
    return SourceTable(frame, _IN_MEMORY, has_arrays=True)


def _is_dataset(source: object) -> bool:
    return hasattr(source, "with_format") and hasattr(source, "to_parquet")
