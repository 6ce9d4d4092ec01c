"""The Lean 4 proof checker: compilation, and a recheck of the result by the kernel."""

import json
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Self

import joblib
import pandas as pd
import psutil

from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.lean.results import (
    CheckResult,
    Reason,
    add_result_columns,
    parse_messages,
    shorten_message,
)
from spectral_lens.lean.sandbox import enforce_timeout
from spectral_lens.lean.source import (
    Attempt,
    build_attempt,
    format_file,
    mask_non_code,
    name_examples,
    parse_declarations,
    parse_theorems,
)
from spectral_lens.lean.toolchain import Toolchain
from spectral_lens.provenance import compute_cache_key
from spectral_lens.runner.context import RunContext, open_run
from spectral_lens.storage.checkpoints import Arrays, pack_json, unpack_json

_RECHECK_PROGRAM = Path(__file__).with_name("Recheck.lean").resolve()
_NATIVE_AXIOM = re.compile(r"Lean\.(ofReduceBool|ofReduceNat|trustCompiler)|.*\._native\..*")
# In some versions of Lean, a replay loses the auxiliary recursors of a nested inductive type.
_REPLAY_FAILURE = re.compile(
    r"(No such recursor|unknown constant) \S*\.rec_\d|deep recursion|excessive memory",
    re.IGNORECASE,
)

_CHECKER_FILES = sorted(path for path in Path(__file__).parent.glob("*.*") if path.is_file())
_SMOKE_TEST = {"text": "theorem spectral_lens_trial : True := by trivial"}
_MIN_SETUP_SECONDS = 120  # the timeout for headers, statements and rechecks
# Only capitalised words, so that the line cannot contain another command.
_OPEN_COMMAND = re.compile(r"^open(?: scoped)?(?: +[A-Z][\w.]*)+(?=\s*$)", re.MULTILINE)
# Lean takes an unknown name in a statement for a variable, and then fails in one of these ways.
_AUTO_BOUND_ERROR = re.compile(r"failed to synthesize|(?:Type|Sort) \(?\??u[_.]\d")
_UNKNOWN_NAME = re.compile(r"unknown identifier [`'](?![a-zA-Zα-ω][\d₀-₉']*[`'])", re.IGNORECASE)


def check_proofs(
    proofs: Texts,
    *,
    project: str | Path | None = None,
    header: str = "",
    timeout: float = 60,
    jobs: int | None = None,
    sandbox: bool = True,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Label proofs with Lean 4. This runs their code, by default in a sandbox.

    Args:
        proofs: The texts, in any form that `Lens.analyze` takes. A text may continue its prompt
            or restate the prompt's theorem, with code fences and prose around it.
        project: A Lake project whose libraries the proofs may import.
        header: Lines to put before each proof, such as `import Mathlib`. A row's `header` column
            follows them.
        timeout: The seconds that Lean may take to compile one proof.
        jobs: How many proofs are checked at a time. By default, one per usable core.
        sandbox: Whether Lean runs in bubblewrap. With `False`, the proofs' code has your rights.
        save_as: Keep each result in `<save_as>.work`, to resume an interrupted run.
        progress: Whether to show a progress bar.

    Returns:
        The input with `label`, `reason`, `tactics`, `statement_compared` and Lean's `message`. The
        input's own columns of those names are kept as `input_label` and so on. The label is missing
        where the check could not finish through no fault of the proof.
    """
    corpus = Corpus.from_input(proofs).frame
    attempts = [build_attempt(row, header) for row in corpus.to_dict("records")]
    with (
        open_run(None, save_as, progress=progress) as run,
        LeanChecker(run, project, header, timeout, jobs, sandbox) as checker,
    ):
        results = checker.check_attempts(attempts)
    return register_inputs(add_result_columns(corpus, results, attempts), corpus)


class LeanChecker:
    """A proof checker. Use it as a context manager, which kills its processes on exit."""

    def __init__(
        self,
        run: RunContext[None],
        project: str | Path | None,
        header: str,
        timeout: float,
        jobs: int | None,
        sandbox: bool,
    ) -> None:
        if not timeout > 0:
            raise ParameterError(Argument("timeout", timeout), " must be positive")
        if jobs is not None and jobs < 1:
            raise ParameterError(Argument("jobs", jobs), " must be positive")
        if not isinstance(sandbox, bool):
            raise ValueError(f"sandbox must be True or False, not {sandbox!r}")
        self._run = run
        self._header = header
        self._timeout = timeout
        self._setup_timeout = max(timeout, _MIN_SETUP_SECONDS)
        self._jobs = jobs or joblib.cpu_count()  # within the affinity mask and a cgroup's quota
        self._toolchain = Toolchain(project, sandbox, self._setup_timeout)
        libraries = run.is_persistent and self._toolchain.compute_cache_key()
        checker_sources = [path.read_bytes() for path in _CHECKER_FILES]
        self._configuration_key = compute_cache_key(checker_sources, libraries, float(timeout))
        # The threads outlive each call, since a sandbox is killed with the thread that started it.
        self._pool = ThreadPoolExecutor(self._jobs)
        self._temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._directory = Path(self._temporary_directory.name).resolve()
        self._rechecker = _Rechecker(
            self._toolchain, self._directory, self._jobs, self._setup_timeout
        )
        self._compile_shared = cache(self._compile_shared)

    def __enter__(self) -> Self:
        """Run a smoke test, so that a broken installation or header gives no false labels."""
        try:
            attempt = build_attempt(_SMOKE_TEST, self._header)
            result = self._compile_and_recheck(attempt, self._setup_timeout)
            if result.reason != Reason.ACCEPTED:
                raise ValueError(f"Lean fails on a trivial proof: {result.message}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._toolchain.kill_processes()
        self._pool.shutdown(cancel_futures=True)
        self._rechecker.close()
        self._temporary_directory.cleanup()

    def check_attempts(self, attempts: Sequence[Attempt]) -> list[CheckResult]:
        """Check `attempts` in parallel, except duplicates and those with a checkpoint."""
        keys = [self._run.compute_key(self._configuration_key, astuple(item)) for item in attempts]
        unlabelled: dict[str, CheckResult] = {}  # not saved, so that the next run retries them

        def check_pending(pending: dict[str, Attempt]) -> Iterator[tuple[str, Arrays]]:
            futures = {self._pool.submit(self.check_attempt, pending[key]): key for key in pending}
            # Only this thread saves results, so none is saved of a check that `__exit__` kills.
            for future in as_completed(futures):
                result = future.result()
                self._run.advance(1)
                if result.label is None:
                    unlabelled[futures[future]] = result
                else:
                    yield futures[future], pack_json([result.reason, result.message])

        def load_result(key: str) -> CheckResult:
            reason, message = unpack_json(load_arrays(key))
            return CheckResult(Reason(reason), message)

        items = dict(zip(keys, attempts, strict=True))
        load_arrays = self._run.get_or_compute_many("Checking", items, check_pending)
        return [unlabelled.get(key) or load_result(key) for key in keys]

    def check_attempt(self, attempt: Attempt) -> CheckResult:
        """Check one attempt. This method is thread-safe."""
        result = self._compile_and_recheck(attempt, self._timeout)
        if result.label is False and attempt.header:
            header = self._compile_shared(attempt.header)
            if isinstance(header, CheckResult):
                return CheckResult(Reason.UNCHECKED, f"the header fails: {header.message}")
        return result

    def _compile_and_recheck(self, attempt: Attempt, timeout: float) -> CheckResult:
        source = format_file(attempt.imports, name_examples(attempt.source))
        with tempfile.TemporaryDirectory(dir=self._directory, ignore_cleanup_errors=True) as name:
            directory = Path(name)
            proof, output = self._toolchain.compile_source(source, directory, timeout)
            if isinstance(proof, Path):
                return self._recheck_proof(attempt, proof)
            if proof.reason == Reason.FAILED and _AUTO_BOUND_ERROR.search(output):
                return self._find_missing_name(source, directory) or proof
            return proof

    def _find_missing_name(self, source: str, directory: Path) -> CheckResult | None:
        """Find an unknown name such as `ℝ` that Lean auto-bound. One such as `α` is intended."""
        strict = self._toolchain.compile_source(
            source, directory, self._timeout, "-DautoImplicit=false"
        )
        for error in parse_messages(strict.output, "error"):
            if _UNKNOWN_NAME.match(error):
                return CheckResult(Reason.MISSING, shorten_message(error))
        return None

    def _recheck_proof(self, attempt: Attempt, proof: Path) -> CheckResult:
        """Compare the compiled `proof` with the prompt's goal."""
        if attempt.goal_name is None and not parse_theorems(attempt.source):
            return CheckResult(Reason.FAILED, "there is no theorem, lemma or example")
        reference = self._compile_reference(attempt) if attempt.reference.strip() else None
        if isinstance(reference, CheckResult):
            if attempt.goal_name or reference.label is None:
                return CheckResult(
                    Reason.UNCHECKED, f"the prompt's statement fails: {reference.message}"
                )
            reference = None  # the prompt ends inside a command
        header = None
        if reference and parse_declarations(attempt.header):
            header = self._compile_shared(name_examples(attempt.header))
        if isinstance(header, CheckResult):
            if header.label is None:
                return header
            header = None  # it needs the prompt's imports
        return self._rechecker.recheck_proof(attempt, proof, reference, header)

    def _compile_reference(self, attempt: Attempt) -> Path | CheckResult:
        """Compile the header and the prompt without the proof.

        A statement that names something unknown gets the library's namespaces that the proof opens.
        """

        def compile_with(*first_lines: str) -> Path | CheckResult:
            source = "\n".join([*first_lines, name_examples(attempt.reference)])
            return self._compile_shared(format_file(attempt.imports, source))

        opens = _OPEN_COMMAND.findall(mask_non_code(attempt.proof_code))
        if opens and isinstance(
            strict := compile_with("set_option autoImplicit false"), CheckResult
        ):
            opened = strict if strict.label is None else compile_with(*opens)
            if isinstance(opened, Path) or opened.label is None:
                return opened
        return compile_with()

    def _compile_shared(self, source: str) -> Path | CheckResult:
        """Compile a header or a statement, which many attempts share."""
        return self._toolchain.compile_source(source, self._directory, self._setup_timeout).result


class _Rechecker:
    """A pool of persistent processes, since loading the imports takes most of their time."""

    def __init__(
        self, toolchain: Toolchain, directory: Path, capacity: int, timeout: float
    ) -> None:
        self._toolchain = toolchain
        self._directory = directory
        self._capacity = capacity
        self._timeout = timeout
        self._lock = threading.Lock()
        self._idle: list[tuple[tuple[str, ...], psutil.Popen]] = []

    def recheck_proof(
        self, attempt: Attempt, proof: Path, reference: Path | None, header: Path | None
    ) -> CheckResult:
        """Check an attempt's compiled `proof` against its compiled `reference` and `header`."""
        request = {
            "proof": str(proof),
            "reference": reference and str(reference),
            "header": header and str(header),
            "imports": attempt.imports,
            "stated": attempt.goal_name,
            "isOnlyGoal": attempt.is_only_goal,
            "declared": attempt.required_theorems,
        }
        process = self._acquire_process(attempt.imports)
        output = []
        with enforce_timeout(process, self._timeout), suppress(OSError):
            process.stdin.write(json.dumps(request, ensure_ascii=False).encode() + b"\n")
            process.stdin.flush()
            for line in process.stdout:
                if line.startswith(b"{"):
                    self._release_process(attempt.imports, process)
                    return _parse_response(**json.loads(line))
                output.append(line.decode(errors="replace"))
        self._toolchain.close_process(process)
        return CheckResult(
            Reason.UNCHECKED, shorten_message(f"the recheck did not end. {''.join(output)}")
        )

    def close(self) -> None:
        """Kill the idle processes."""
        while self._idle:
            self._toolchain.close_process(self._idle.pop()[1])

    def _acquire_process(self, imports: tuple[str, ...]) -> psutil.Popen:
        with self._lock:
            for index, (loaded_imports, process) in enumerate(self._idle):
                if loaded_imports == imports and process.poll() is None:
                    del self._idle[index]
                    return process
        return self._toolchain.start_process(
            ["lean", "--threads=1", "--run", str(_RECHECK_PROGRAM)],
            Path(tempfile.mkdtemp(dir=self._directory)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            input_paths=[_RECHECK_PROGRAM, self._directory],
        )

    def _release_process(self, imports: tuple[str, ...], process: psutil.Popen) -> None:
        with self._lock:
            self._idle.append((imports, process))
            if len(self._idle) > self._capacity:
                self._toolchain.close_process(self._idle.pop(0)[1])


def _parse_response(outcome: str, details: list[str]) -> CheckResult:
    summary = shorten_message(", ".join(details))
    if outcome == "proved":
        return CheckResult(Reason.ACCEPTED)
    if outcome == "axioms":
        is_native = all(map(_NATIVE_AXIOM.fullmatch, details))
        return CheckResult(Reason.NATIVE if is_native else Reason.SORRY, f"rests on {summary}")
    if outcome == "other statement":
        return CheckResult(Reason.OTHER_STATEMENT, "does not prove the prompt's theorem as stated")
    if outcome == "open goals":
        return CheckResult(Reason.UNCHECKED, f"proves the prompt's last goal, but not {summary}")
    if outcome == "absent":
        return CheckResult(Reason.SORRY, f"Lean did not check {summary}")
    if any(map(_REPLAY_FAILURE.search, details)):
        return CheckResult(Reason.UNCHECKED, f"Lean cannot replay it: {summary}")
    return CheckResult(Reason.FAILED, f"the kernel rejects it: {summary}")
