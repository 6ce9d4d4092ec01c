"""Confinement of a subprocess: a bubblewrap sandbox, and a timeout on its CPU time."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

import psutil

from spectral_lens.errors import Argument, ParameterError

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
OPT_OUT_ADVICE = ("to run the proofs' code with your own rights, pass ", Argument("sandbox", False))

# Not all of /usr or /etc: they can hold applications, home directories and credentials.
_SYSTEM_PATHS = """
    /bin /sbin /lib /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/share
    /usr/local/bin /usr/local/lib /etc/alternatives /etc/ld.so.cache /nix/store
"""

_MAX_WALL_CLOCK_FACTOR = 2
_POLL_SECONDS = 0.1
_BLOCKED_STATUSES = (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)


def find_bubblewrap() -> str:
    """Return the path of `bwrap`, or raise `ValueError` if it is not installed."""
    executable = shutil.which("bwrap")
    if executable is None:
        raise ParameterError(
            "Lean's sandbox needs bubblewrap (Linux only), and `bwrap` is not on the PATH; install "
            "it with `apt install bubblewrap` or `conda install -c conda-forge bubblewrap`, or, ",
            *OPT_OUT_ADVICE,
        )
    return str(Path(executable).absolute())


def build_sandbox_options(
    readable_paths: Iterable[Path], writable_directory: Path, working_directory: Path
) -> list[str]:
    """Return the options of `bwrap` for a command with no network and one writable directory.

    The command is killed when the *thread* that started it ends. All paths must be resolved.
    """
    options = ["--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent"]
    for path in _SYSTEM_PATHS.split():
        options += ["--ro-bind-try", path, path]
    options += ["--dev", "/dev", "--proc", "/proc"]
    home_directory = Path("~").expanduser().resolve()
    for path in sorted(set(readable_paths)):
        if home_directory.is_relative_to(path):
            raise ParameterError(
                f"the project or library directory {path} contains the home directory, which the "
                "sandbox must hide; move the project to its own directory, or, ",
                *OPT_OUT_ADVICE,
            )
        options += ["--ro-bind-try", str(path), str(path)]
    options += ["--bind", str(writable_directory), str(writable_directory)]
    for path in "/dev", "/proc", "/":
        options += ["--remount-ro", path]
    return [*options, "--chdir", str(working_directory), "--"]


class Termination(Enum):
    """Why a process was killed at its timeout."""

    TIMEOUT = auto()  # it used all of its CPU time, or was blocked
    STARVED = auto()  # it was waiting for a core or a disk


@contextmanager
def enforce_timeout(process: psutil.Popen, timeout: float) -> Iterator[Future[Termination | None]]:
    """Kill `process` if the block outlasts `timeout` seconds. The result is set after the block.

    A process that has had less than `timeout` of CPU time, and is not blocked, gets until twice
    `timeout` to use the rest.
    """
    finished = threading.Event()
    termination: Future[Termination | None] = Future()

    def monitor_process() -> None:
        termination.set_result(_wait_for_timeout(process, timeout, finished))
        if termination.result():
            kill_process_tree(process)

    monitor = threading.Thread(target=monitor_process)
    monitor.start()
    try:
        yield termination
    finally:
        finished.set()
        monitor.join()


def limit_cpu_time(process: psutil.Popen, timeout: float) -> None:
    """On Linux, end a runaway process that has no sandbox, even if its parent is killed first."""
    with suppress(AttributeError, OverflowError, psutil.Error):
        limit = int(_MAX_WALL_CLOCK_FACTOR * timeout) + 5
        process.rlimit(psutil.RLIMIT_CPU, (limit, limit))


def kill_process_tree(process: psutil.Popen) -> None:
    """Kill a process that leads a process group, with its descendants."""
    with suppress(psutil.Error):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                member.kill()
    with suppress(AttributeError, OSError):
        os.killpg(process.pid, signal.SIGKILL)


def _wait_for_timeout(
    process: psutil.Popen, timeout: float, finished: threading.Event
) -> Termination | None:
    deadline = time.monotonic() + _MAX_WALL_CLOCK_FACTOR * timeout
    wait_seconds = min(timeout, threading.TIMEOUT_MAX)
    previous_usage = None
    while not finished.wait(wait_seconds):
        usage = cpu_seconds, is_blocked = _measure_usage(process)
        if cpu_seconds >= timeout or (is_blocked and usage == previous_usage):
            return Termination.TIMEOUT
        if time.monotonic() >= deadline:
            return Termination.STARVED
        previous_usage, wait_seconds = usage, _POLL_SECONDS
    return None


def _measure_usage(process: psutil.Popen) -> tuple[float, bool]:
    """Return the CPU seconds of a process tree, and whether all of its threads are asleep."""
    cpu_seconds = 0.0
    try:
        members = [process, *process.children(recursive=True)]
        cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in members)
        if psutil.LINUX:  # where a process's status is only that of its main thread
            members = [psutil.Process(task.id) for member in members for task in member.threads()]
        return cpu_seconds, all(member.status() in _BLOCKED_STATUSES for member in members)
    except psutil.Error:  # a process or thread has just ended
        return cpu_seconds, False
