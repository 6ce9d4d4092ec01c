"""The Lean toolchain: its location and libraries, its processes, and compilation."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from spectral_lens.errors import Argument, ParameterError
from spectral_lens.lean.results import CheckResult, Reason, classify_failure, shorten_message
from spectral_lens.lean.sandbox import (
    OPT_OUT_ADVICE,
    SYSTEM_PATH,
    Termination,
    build_sandbox_options,
    enforce_timeout,
    find_bubblewrap,
    kill_process_tree,
    limit_cpu_time,
)
from spectral_lens.provenance import compute_cache_key

_MAX_OUTPUT_BYTES = 1 << 20
_SEARCH_PATH_VARIABLES = ("LEAN_PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PATH")
# Lake asks git for each dependency's revision, and the sandbox hides the user's `safe.directory`.
_GIT_ENVIRONMENT = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "safe.directory",
    "GIT_CONFIG_VALUE_0": "*",
}


class Compilation(NamedTuple):
    """The compiled module's path or the reason that there is none, and Lean's output."""

    result: Path | CheckResult
    output: str = ""


class Toolchain:
    """The Lean on the `PATH`, with the libraries of `LEAN_PATH` and of a Lake project."""

    def __init__(self, project: str | Path | None, sandbox: bool, setup_timeout: float) -> None:
        if project is not None and not any(Path(project).glob("lakefile.*")):
            argument = Argument("project", str(project))
            raise ParameterError(argument, " is not a Lake project: it has no lakefile")
        self._project = None if project is None else Path(project).resolve()
        self._setup_timeout = setup_timeout
        self._prefix = _find_prefix(self._project)
        self._bubblewrap = find_bubblewrap() if sandbox else None
        self._running: set[psutil.Popen] = set()
        self._is_stopped = False

        self._environment = {"PATH": f"{self._prefix / 'bin'}:{SYSTEM_PATH}", **_GIT_ENVIRONMENT}
        if not sandbox:
            self._environment = dict(os.environ)
        # The prefix may be shared with other software, as a conda environment or ~/.local is.
        self._readable_paths = [self._prefix / "bin", self._prefix / "lib"]
        if self._project is not None:
            self._readable_paths += _list_package_directories(self._project)
        self._set_library_path(os.getenv("LEAN_PATH", ""))
        advice = (" in the sandbox; ", *OPT_OUT_ADVICE) if sandbox else ()
        self._version = self._query_program("lean", "--version", "Lean fails ({})", *advice)
        if self._project is not None:
            self._load_project()

    def _set_library_path(self, search_path: str) -> None:
        self._libraries = [Path(name).resolve() for name in search_path.split(os.pathsep) if name]
        self._environment["LEAN_PATH"] = os.pathsep.join(map(str, self._libraries))

    def _load_project(self) -> None:
        """Ask Lake for the search paths. That runs lakefiles, so it is sandboxed too."""
        advice = "Lake cannot load the project ({}); run `lake build` in it first"
        lines = self._query_program("lake", "env", advice).splitlines()
        variables = {name: value for name, _, value in (line.partition("=") for line in lines)}
        self._environment |= {
            name: variables[name] for name in _SEARCH_PATH_VARIABLES if name in variables
        }
        self._set_library_path(self._environment["LEAN_PATH"])

    def _query_program(
        self, program: str, argument: str, template: str, *advice: str | Argument
    ) -> str:
        with tempfile.TemporaryDirectory() as directory:
            status, output = self._run_command(
                [program, argument], Path(directory), self._setup_timeout
            )
        if status != 0:
            cause = shorten_message(output[-300:]) or f"status {status}"
            raise ParameterError(template.format(cause), *advice)
        return output

    def compute_cache_key(self) -> str:
        """Hash Lean's version, its sandboxing and the compiled libraries that it can import."""
        modules = [
            (module, module.lstat().st_mtime_ns)
            for library in self._libraries
            for module in sorted(library.rglob("*.olean"))
        ]
        variables = {name: value for name, value in self._environment.items() if "LEAN_" in name}
        return compute_cache_key(self._version, self._bubblewrap is None, variables, modules)

    def start_process(
        self,
        command: Sequence[str],
        directory: Path,
        *,
        stdin: int,
        stdout: int,
        input_paths: Sequence[Path] = (),
    ) -> psutil.Popen:
        """Start a program of the toolchain, which may write `directory` and read `input_paths`."""
        directory = directory.resolve()
        command = [str(self._prefix / "bin" / command[0]), *command[1:]]
        environment = self._environment
        working_directory = self._project or directory
        if self._bubblewrap:
            readable_paths = [*self._readable_paths, *self._libraries, *input_paths]
            options = build_sandbox_options(readable_paths, directory, working_directory)
            command = [self._bubblewrap, *options, *command]
            environment = environment | {"HOME": str(directory), "TMPDIR": str(directory)}
        process = psutil.Popen(
            command,
            cwd=working_directory,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._running.add(process)
        if self._is_stopped:
            kill_process_tree(process)
        return process

    def close_process(self, process: psutil.Popen) -> None:
        """Kill a process and its descendants, and close its pipes."""
        kill_process_tree(process)
        with suppress(OSError), process:
            self._running.discard(process)

    def kill_processes(self) -> None:
        """Kill every process, and any that a thread starts from now on."""
        self._is_stopped = True
        for process in list(self._running):
            kill_process_tree(process)

    def _run_command(
        self, command: Sequence[str], directory: Path, timeout: float
    ) -> tuple[int | Termination, str]:
        with tempfile.TemporaryFile() as output_file:
            process = self.start_process(
                command, directory, stdin=subprocess.DEVNULL, stdout=output_file.fileno()
            )
            try:
                limit_cpu_time(process, timeout)
                with enforce_timeout(process, timeout) as termination:
                    status = int(process.wait())
            finally:
                self.close_process(process)
            output_file.seek(0)
            output = output_file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
        return termination.result() or status, output

    def compile_source(
        self, source: str, parent_directory: Path, timeout: float, *options: str
    ) -> Compilation:
        """Compile `source`, which runs its code, in a new directory under `parent_directory`."""
        # No directory is reused: earlier code could have left a symbolic link at `path`.
        directory = Path(tempfile.mkdtemp(dir=parent_directory)).resolve()
        path = directory / "Proof.lean"
        path.write_text(source, encoding="utf-8", errors="replace")
        module = path.with_suffix(".olean")
        arguments = ["--json", f"--root={directory}", f"--o={module}", *options, str(path)]
        status, output = self._run_command(["lean", "--threads=1", *arguments], directory, timeout)
        if isinstance(status, Termination):
            message = f"no verdict within {timeout:g} s"
            if status is Termination.TIMEOUT:
                return Compilation(CheckResult(Reason.LIMIT, message))
            return Compilation(
                CheckResult(Reason.UNCHECKED, f"{message}, on an overloaded machine")
            )
        output = output.replace(str(path), path.name)
        result = classify_failure(status, output)
        if result is None and (module.is_symlink() or not module.is_file()):
            result = CheckResult(Reason.SORRY, "ends Lean before the end of the file")
        return Compilation(result or module, output)


def _find_prefix(project: Path | None) -> Path:
    """Return the toolchain's directory. elan's `lean` is a shim that selects one by project."""
    executable = shutil.which("lean")
    if executable is None:
        raise ValueError(
            "Lean 4 is not on the PATH; get it from https://lean-lang.org/install "
            "or with `conda install -c conda-forge lean4`"
        )
    completed = subprocess.run(
        [Path(executable).absolute(), "--print-prefix"],
        cwd=project or tempfile.gettempdir(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if completed.returncode != 0:
        raise ValueError(
            f"`{executable} --print-prefix` fails: {shorten_message(completed.stderr)}"
        )
    return Path(completed.stdout.strip()).resolve()


def _list_package_directories(project: Path) -> list[Path]:
    """Return the project and its dependencies, which may be outside it or behind symbolic links."""
    directories = [project, project / ".lake"]
    with suppress(OSError, ValueError, KeyError):  # Lake reports a missing or invalid manifest
        manifest = json.loads((project / "lake-manifest.json").read_bytes())
        packages_directory = project / manifest.get("packagesDir", ".lake/packages")
        directories.append(packages_directory)
        for package in manifest["packages"]:
            cloned_directory = packages_directory / package["name"].strip("«»")
            directories.append(project / package.get("dir", cloned_directory))
    return [directory.resolve() for directory in directories]
