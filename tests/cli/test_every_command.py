"""Every command protects its user's files. A new command fails here until it has a case."""

import inspect
import multiprocessing
import os
import shutil
import signal
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pytest
import torch

import spectral_lens as sl
from spectral_lens.causal.circuit import CIRCUIT_FILES
from spectral_lens.causal.results import STUDY_FILES, TRACE_FILES
from spectral_lens.cli import main
from spectral_lens.engine.batching import BatchPlanner
from spectral_lens.lean.checker import LeanChecker
from spectral_lens.lean.results import CheckResult, Reason
from spectral_lens.report.html import _create_environment
from spectral_lens.runner import jobs
from spectral_lens.storage.checkpoints import CheckpointStore

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Case:
    """One invocation of a command. MODEL is a tiny model, and every file of `INPUTS` exists.

    Attributes:
        line: The arguments, with every option that takes a path. Outputs go under out/.
        implicit: The output files that no option names.
        checkpoints: The checkpoint directory of a resumable command.
        keeps_checkpoints: Whether that directory remains after a success.
        variants: Further argument lines with their implicit outputs.
    """

    line: str
    implicit: tuple[str, ...] = ()
    checkpoints: str | None = None
    keeps_checkpoints: bool = False
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)


INPUTS = (
    "a.txt",
    "b.txt",
    "in.jsonl",
    "other.jsonl",
    "proofs.jsonl",
    "t.parquet",
    "u.parquet",
    "v.json",
)
CASES = {
    "analyze": Case("in.jsonl --model MODEL --out out/t.parquet", checkpoints="t.parquet.work"),
    "evaluate": Case("t.parquet --transfer u.parquet --out out/r.html"),
    "plot": Case("t.parquet --out out/p.png"),
    "spectrum": Case("--text abc --layer 0 --model MODEL --out out/p.png"),
    "explain": Case("a.txt b.txt --feature hfer@0 --model MODEL --out out/e.html"),
    "demo": Case(
        "--model MODEL --pairs 10 --out out",
        implicit=(
            *("sample.jsonl", "table.parquet", "layers.png", "report.html"),
            *(f"trace/{name}" for name in TRACE_FILES),
        ),
        checkpoints="table.parquet.work",
    ),
    "twins": Case("copy --out out/t.jsonl"),
    "corrupt": Case("in.jsonl --model MODEL --out out/t.jsonl"),
    "trace": Case(
        "in.jsonl --model MODEL --feature energy@1 --random-sets 1 --out out",
        implicit=TRACE_FILES,
        checkpoints="trace.work",
        keeps_checkpoints=True,
    ),
    "circuit": Case(
        "in.jsonl --model MODEL --feature energy@0 --method eap --edge-counts 3 --out out",
        implicit=CIRCUIT_FILES,
        checkpoints="circuit.work",
        keeps_checkpoints=True,
    ),
    "patch": Case(
        "in.jsonl --model MODEL --feature energy@2 --out out/p.csv",
        checkpoints="p.csv.work",
    ),
    "heads": Case(
        "--model MODEL --out out/h.csv --plot out/p.png --report out/r.html",
        variants={"--model MODEL --out out/h.csv": ("h.png",)},
    ),
    "ablate": Case(
        "in.jsonl --reference other.jsonl --model MODEL --k 1 --random-sets 1 --out out",
        implicit=STUDY_FILES,
        checkpoints="study.work",
        keeps_checkpoints=True,
    ),
    "effects": Case(
        "in.jsonl --reference other.jsonl --feature energy@0 --model MODEL --out out/e.csv "
        "--plot out/p.png",
        checkpoints="e.csv.work",
        variants={"in.jsonl --feature energy@0 --model MODEL --out out/e.csv": ("e.png",)},
    ),
    "sample": Case(
        "other.jsonl --model MODEL --n 2 --max-new-tokens 3 --out out/c.jsonl",
        checkpoints="c.jsonl.work",
    ),
    "rerank": Case(
        "in.jsonl --verifier v.json --by verifier --out out/r.jsonl", checkpoints="r.jsonl.work"
    ),
    "calibrate": Case(
        "in.jsonl --verifier v.json --out out/v.json --report out/r.html",
        checkpoints="v.json.work",
        keeps_checkpoints=True,
    ),
    "verify": Case("in.jsonl --verifier v.json --out out/s.csv", checkpoints="s.csv.work"),
    "steps": Case(
        "in.jsonl --verifier v.json --out out/l.csv --tokens out/t.csv --report out/r.html",
        checkpoints="l.csv.work",
    ),
    "audit": Case("in.jsonl --verifier v.json --out out/a.csv", checkpoints="a.csv.work"),
    "lean check": Case("proofs.jsonl --out out/c.jsonl", checkpoints="c.jsonl.work"),
    "lean perturb": Case("proofs.jsonl --out out/p.jsonl", checkpoints="p.jsonl.work"),
}
RESUMABLE = [name for name, case in CASES.items() if case.checkpoints]


def list_commands(app=main.app, prefix=""):
    commands = {}
    for name in app:
        if not name.startswith("-"):
            subcommands = list_commands(app[name], f"{prefix}{name} ")
            commands |= subcommands or {prefix + name: app[name]}
    return commands


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, lens):
    directory = tmp_path_factory.mktemp("inputs")
    ids = range(24)
    texts = pd.DataFrame(
        {
            "prompt": [f"{i // 2}?" for i in ids],
            "text": [f"{'ab'[i % 2]} {i}\nA: {i}" for i in ids],
            "label": [i % 2 == 0 for i in ids],
        }
    )
    sl.write_table(texts, directory / "in.jsonl")
    others = [{"prompt": f"Say {i}.", "text": f"It is {i}."} for i in range(3)]
    sl.write_table(pd.DataFrame(others), directory / "other.jsonl")
    proof = "example (p : Prop) (h : p) : p ∧ p := by\n  constructor\n  exact h\n  exact h"
    sl.write_table(
        pd.DataFrame({"text": [proof, "example : 1 = 2 := rfl"]}), directory / "proofs.jsonl"
    )
    for name in "a.txt", "b.txt":
        (directory / name).write_text(f"This is {name}")
    for name in "t.parquet", "u.parquet":
        sl.write_table(lens.analyze(texts, layers=[0]), directory / name)
    sl.calibrate(texts, lens, method="linear", layers=[0]).save(directory / "v.json")
    return directory


@pytest.fixture
def run_case(run_cli, inputs, model_directory, lens, monkeypatch):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    monkeypatch.setattr(sl.Lens, "from_pretrained", lambda *_, **__: lens)
    return lambda name, line, **options: run_cli(
        *f"{name} {line}".replace("MODEL", model_directory).split(), **options
    )


@pytest.fixture
def get_early_error(run_case, monkeypatch):
    """Run a command that must fail before any computation and change no file; return its error."""

    def fail_test(*_, **__):
        pytest.fail("the computation started")

    for name in "evaluate", "check_proofs", "perturb_proofs", "plot_layers", "twins":
        monkeypatch.setattr(sl, name, fail_test)
    monkeypatch.setattr(sl.Lens, "from_pretrained", fail_test)

    def get_error(name, line):
        before = read_all_files()
        error = run_case(name, line, fails=True)
        assert read_all_files() == before
        shutil.rmtree("out", ignore_errors=True)
        return error

    return get_error


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def list_invocations(name):
    """Yield each argument line of a command, with its explicit and its implicit outputs."""
    case = CASES[name]
    for line, implicit in {case.line: case.implicit, **case.variants}.items():
        explicit = [Path(word) for word in line.split() if word.startswith("out/")]
        yield line, explicit, [Path("out", file) for file in implicit]


def create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def test_every_command_has_a_case_with_all_its_paths():
    assert set(list_commands()) == set(CASES)
    for name, app in list_commands().items():
        for option in inspect.signature(app.default_command).parameters.values():
            if option.kind == option.KEYWORD_ONLY and option.annotation in (Path, Path | None):
                assert f"--{option.name.replace('_', '-')} " in CASES[name].line, name


@pytest.mark.parametrize("name", list_commands())
def test_no_input_is_overwritten(get_early_error, name):
    for line, explicit, implicit in list_invocations(name):
        for source in set(line.split()) & set(INPUTS):
            for target in explicit + implicit:
                create_parent(target).hardlink_to(source)
                assert f"{target} is also an input" in get_early_error(name, line)


def test_local_model_files_count_as_inputs(get_early_error, model_directory):
    assert "also an input" in get_early_error(
        "calibrate", "in.jsonl --model MODEL --out MODEL/config.json"
    )


@pytest.mark.parametrize("name", list_commands())
def test_unmanaged_and_read_only_files_are_not_overwritten(get_early_error, name):
    checkpoints = [Path("out", CASES[name].checkpoints)] if name in RESUMABLE else []
    for line, explicit, implicit in list_invocations(name):
        for target in implicit + checkpoints:
            create_parent(target).write_text("mine")
            assert f"{target} is in the way" in get_early_error(name, line)
        for target in explicit:
            create_parent(target).touch(mode=0o444)
            assert f"{target} is read-only" in get_early_error(name, line)


@pytest.mark.parametrize("name", list_commands())
def test_unwritable_directory_fails_before_any_work(get_early_error, name):
    Path("file").touch()  # not even root can create a path under a file
    for line, explicit, _ in list_invocations(name):
        for target in explicit or ["out"]:
            assert "cannot write" in get_early_error(
                name, f"{line} ".replace(f" {target} ", f" file/{target} ")
            )


@pytest.mark.parametrize("name", list_commands())
def test_two_outputs_cannot_be_one_file(get_early_error, name):
    for line, explicit, _ in list_invocations(name):
        for target in explicit[1:]:
            create_parent(target).symlink_to(explicit[0].name)
            assert "two outputs" in get_early_error(name, line)


def fake_lean_check(lean, attempt, timeout):
    """Return Lean's result for these tests' proofs, without its startup time."""
    is_proved = attempt.source.count("exact h") == 2 or "trivial" in attempt.source
    return CheckResult(Reason.ACCEPTED if is_proved else Reason.FAILED)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("name", RESUMABLE)
def test_killed_command_resumes_from_its_checkpoints(run_case, monkeypatch, name):
    if name.startswith("lean") and not shutil.which("lean") and not os.environ.get("CI"):
        pytest.skip("needs Lean 4")
    case = CASES[name]
    monkeypatch.setattr(jobs, "_MAX_SHARD_TEXTS", 16)
    monkeypatch.setattr(BatchPlanner, "fits_in_batch", lambda _, group: len(group.texts) <= 12)
    monkeypatch.setattr(LeanChecker, "_compile_and_recheck", fake_lean_check)
    # Rendering takes most of the time, and has no checkpoints.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setitem(_create_environment().filters, "panels", lambda _: [])
    saved = []
    save = CheckpointStore.__setitem__
    parent = os.getpid()

    def save_and_kill_child(checkpoints, key, arrays):
        save(checkpoints, key, arrays)
        saved.append(key)
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    def run_in_child():
        torch.set_num_threads(1)  # a fork has none of the parent's threads
        run_case(name, case.line)

    monkeypatch.setattr(CheckpointStore, "__setitem__", save_and_kill_child)
    run_case(name, case.line)
    expected_files = {
        path: data for path, data in read_all_files().items() if ".work" not in str(path)
    }
    all_keys = set(saved)
    shutil.rmtree("out")
    saved.clear()

    child = multiprocessing.get_context("fork").Process(target=run_in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    (checkpoint,) = Path("out", case.checkpoints).glob("*.npz")

    run_case(name, case.line)
    assert saved and set(saved) == all_keys - {checkpoint.stem}
    assert {path: Path(path).read_bytes() for path in expected_files} == expected_files
    assert Path("out", case.checkpoints).exists() == case.keeps_checkpoints


def test_default_figure_is_replaced_on_a_second_run(run_case):
    for seed in 0, 1:
        before = read_all_files().get(Path("h.png"))
        run_case("heads", f"--model MODEL --length 5 --sequences 1 --seed {seed} --out h.csv")
        assert Path("h.png").read_bytes() != before
