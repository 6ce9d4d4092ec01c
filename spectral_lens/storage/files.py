"""Validation and atomic writing of output files.

A file that the user named may be replaced, unless it is an input or is read-only. A managed file,
one that the package names in an output directory, is replaced only if the directory's manifest
lists its hash.
"""

import glob
import hashlib
import json
import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import combinations
from pathlib import Path

from spectral_lens.data.sources import is_input_file

MANIFEST_NAME = ".spectral-lens.json"
_MANIFEST_FORMAT = "spectral-lens receipt"
_MANIFEST_VERSION = 1
_BLOCK_BYTES = 2**20

_MANAGED_FILES: ContextVar[frozenset[Path]] = ContextVar("managed files", default=frozenset())
"""The files of the active `open_output_directory` blocks."""


def check_output(path: str | Path, suffixes: tuple[str, ...], *inputs: object) -> Path:
    """Raise if an output cannot be written or is an input. Call it before the computation.

    Args:
        path: The file that the user named. Missing parent directories are created on writing.
        suffixes: The allowed suffixes.
        *inputs: Files, directories, patterns, lists of paths, `"-"`, frames that were read from
            files, or results passed to `register_inputs`. Anything else is ignored.
    """
    path = Path(path)
    if path.suffix.lower() not in suffixes and not path.is_dir():
        raise ValueError(f"{path}: the output's name must end in {' or '.join(suffixes)}")
    _check_file(path, inputs)
    return path


def check_distinct_outputs(*paths: str | Path | None) -> None:
    """Raise if two of `paths` are the same file, under any names."""
    for first, second in combinations(map(Path, filter(None, paths)), 2):
        is_linked = first.exists() and second.exists() and first.samefile(second)
        if is_linked or _resolve_path(first) == _resolve_path(second):
            raise ValueError(f"two outputs would go to {second}; give each a file of its own")


def check_output_directory(directory: str | Path, names: Iterable[str], *inputs: object) -> Path:
    """Raise unless each of `names` can be written as a managed file in `directory`.

    The directory need not exist. `inputs` are as for `check_output`.
    """
    directory = Path(directory)
    paths = [directory / name for name in names]
    for path in paths:
        _check_file(path, inputs)
    for path in paths:
        if path.exists() and not is_in_manifest(path):
            raise ValueError(
                f"{path} is in the way: spectral_lens did not write it, or it was changed "
                "since; move it, or choose another output"
            )
    _check_file(directory / MANIFEST_NAME, inputs)
    check_distinct_outputs(*paths)
    return directory


@contextmanager
def open_output_directory(
    directory: str | Path, names: Collection[str], *inputs: object
) -> Iterator[Path]:
    """Call `check_output_directory`, and add `names` to the manifest as the block writes them.

    This covers every writer that uses `write_atomically`. A later call may replace those files
    while they are unmodified, even if this one is killed. Blocks may be nested.
    """
    directory = check_output_directory(directory, names, *inputs)
    paths = {directory.absolute() / name for name in names}
    token = _MANAGED_FILES.set(_MANAGED_FILES.get() | paths)
    try:
        yield directory
    finally:
        _MANAGED_FILES.reset(token)


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, then flush that file to disk and rename it to `path`.

    A symbolic link stays a link, and the file keeps its permissions and owner. With `private`,
    it gets mode 0600 instead.
    """
    target = _resolve_path(path)
    temporary_path = _get_temporary_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if private or target.exists():
            temporary_path.touch(mode=0o600)  # unreadable to others until it has the target's mode
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists() and not private:
            _copy_permissions(target, temporary_path)
        if path.absolute() in _MANAGED_FILES.get():
            _update_manifest(path, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, _format_write_error(path, error)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(text: str, path: str | Path) -> None:
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def check_writable(path: Path) -> None:
    """Raise unless a file can be created beside `path`. The only reliable test is to create one."""
    first_missing = _resolve_path(path)
    probe_name = _get_temporary_path(first_missing).name
    try:
        while not first_missing.parent.exists():
            first_missing = first_missing.parent
        probe = first_missing.with_name(probe_name)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(_format_write_error(path, error)) from error


def remove_temporary_files(path: Path) -> None:
    """Delete the partial copies of `path` that killed runs left. The output must be locked."""
    target = _resolve_path(path)
    for candidate in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
        if re.fullmatch(rf"\.{re.escape(target.name)}\.\d+\.tmp", candidate.name):
            candidate.unlink()


def is_in_manifest(path: Path) -> bool:
    """Return whether `path` is a managed file that has not been modified."""
    hashes = _read_manifest(path.parent)
    return path.name in hashes and hash_file(path) in hashes[path.name]


def hash_file(path: Path, byte_count: int = sys.maxsize) -> str:
    """Compute the SHA-256 of the first `byte_count` bytes of a file."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(_BLOCK_BYTES, byte_count - file.tell())):
            hasher.update(block)
    return hasher.hexdigest()


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    path = directory / MANIFEST_NAME
    if not path.exists():
        return {}
    with suppress(ValueError, TypeError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"format_version": version, "files": dict(files)} if version == _MANIFEST_VERSION:
                return {name: list(hashes) for name, hashes in files.items()}
    raise ValueError(f"{path} is not a manifest of this version; move it, or upgrade")


def _update_manifest(path: Path, replacement: Path) -> None:
    """List the hashes of both files, so that the manifest is valid before and after the rename."""
    files = _read_manifest(path.parent)
    files[path.name] = sorted({hash_file(file) for file in (path, replacement) if file.exists()})
    manifest = {"format": _MANIFEST_FORMAT, "format_version": _MANIFEST_VERSION, "files": files}
    write_text(json.dumps(manifest), path.with_name(MANIFEST_NAME))


def _check_file(path: Path, inputs: Iterable[object]) -> None:
    check_writable(path)
    if not _resolve_path(path).exists():
        return
    if path.is_dir():
        raise ValueError(f"{path} is a directory; give a file name")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file; choose another output")
    for source in inputs:
        if is_input_file(source, path):
            raise ValueError(f"{path} is also an input; choose another output")
    # The mode is tested too, since `os.access` lets root write any file.
    if not os.access(path, os.W_OK) or not path.stat().st_mode & 0o222:
        raise ValueError(f"{path} is read-only; choose another output")


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # any user may keep the group, but only root the owner
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        target.chmod(stat.S_IMODE(status.st_mode))


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_temporary_path(target: Path) -> Path:
    return target.parent / f".{target.name}.{os.getpid()}.tmp"


def _format_write_error(path: Path, error: OSError) -> str:
    return f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}"
