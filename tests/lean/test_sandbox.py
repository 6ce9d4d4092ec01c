"""The sandbox is probed only with files under `tmp_path` and a listener that the test opens."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import spectral_lens as sl
from spectral_lens.lean.sandbox import build_sandbox_options
from spectral_lens.lean.toolchain import Toolchain

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("lean") and shutil.which("bwrap")) and not os.environ.get("CI"),
        reason="needs Lean 4 and bubblewrap",
    ),
]
PROOF = "example : 1 = 1 := rfl"


def format_shell_command(script):
    """Return a Lean command that runs `script`, and fails with its output if it prints any."""
    return f"""#eval show IO Unit from do
  let output ← IO.Process.output {{cmd := "bash", args := #["-c", {json.dumps(script)}]}}
  unless output.stdout.isEmpty do throw (.userError output.stdout)
"""


def write_files(directory, files):
    for name, contents in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
        path.chmod(0o755)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_a_proof_is_confined_unless_the_user_opts_out(tmp_path, monkeypatch):
    home = tmp_path / "home"
    # Like elan's, this `lean` is a shim in the home directory that depends on the environment.
    write_files(home, {"private": "", "bin/lean": '#!/bin/sh\nexec "$SELECTED_LEAN" "$@"\n'})
    monkeypatch.setenv("SELECTED_LEAN", shutil.which("lean"))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        probes = {
            "read": f"cat {home}/private",
            "write": f"mkdir -p {home} && touch {home}/written",
            "environment": "grep -qs SELECTED_LEAN= /proc/$$/environ /proc/$PPID/environ",
            "network": f": </dev/tcp/127.0.0.1/{listener.getsockname()[1]}",
            "temporary": "touch ${TMPDIR:-.}/written",
        }
        script = "; ".join(f"({probe}) && echo {name}" for name, probe in probes.items())
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        text = format_shell_command(script) + PROOF
        # This error makes the check compile again, which must not write through the link.
        link = format_shell_command(f"ln -sf {home}/private Proof.lean")
        checked = sl.check_proofs([text, link + "example (x : ℝ) : x + 1 = 1 + x := by simp"])
        assert checked["message"][0] == "temporary"
        assert checked["reason"][1] == "missing import or name"
        assert not (home / "written").exists() and (home / "private").read_text() == ""
        unconfined = Toolchain(None, False, 120).compile_source(text, tmp_path, 120)
        assert unconfined.result.message.split() == list(probes)
    with pytest.raises(ValueError, match="contains the home directory"):
        build_sandbox_options([tmp_path], tmp_path, tmp_path)


@pytest.mark.parametrize("bubblewrap", [None, "echo 'bwrap: No permissions' >&2; exit 1"])
def test_an_unavailable_sandbox_raises(bubblewrap, tmp_path, monkeypatch):
    (tmp_path / "lean").symlink_to(shutil.which("lean"))
    if bubblewrap:
        write_files(tmp_path, {"bwrap": f"#!/bin/sh\n{bubblewrap}\n"})
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "No permissions" if bubblewrap else "install"
    for function in sl.check_proofs, sl.perturb_proofs:
        with pytest.raises(ValueError, match=f"{cause}.*sandbox=False"):
            function([PROOF])
    Toolchain(None, False, 120)


def test_no_process_outlives_the_timeout_or_the_parent(tmp_path):
    def find_sleepers():
        return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == [marker, "600"]]

    marker = str(tmp_path / "sleeper")
    source = format_shell_command(f"setsid bash -c 'exec -a {marker} sleep 600' & wait")
    program = f"""from spectral_lens.lean.toolchain import Toolchain
Toolchain(None, True, 120).compile_source({source!r}, {str(tmp_path)!r}, 120)"""
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=Path(sl.__file__).parents[1]
    ) as parent:
        try:
            wait_until(find_sleepers)
        finally:
            parent.kill()
    wait_until(lambda: not find_sleepers())

    result = Toolchain(None, True, 120).compile_source(source, tmp_path, 2).result
    assert result.message.startswith("no verdict within 2 s")
    wait_until(lambda: not find_sleepers())


def test_a_lake_project_is_read_only_and_brings_its_dependencies(tmp_path):
    project = tmp_path / "project"
    lakefile = f"""import Lake
open Lake DSL
package mine
require near from "../near"
require far from git "{tmp_path}/far"
lean_lib Mine
"""
    write_files(project, {"lakefile.lean": lakefile, "Mine.lean": "import Near\nimport Far\n"})
    for name in "near", "far":
        configuration = f'name = "{name}"\n[[lean_lib]]\nname = "{name.title()}"\n'
        files = {"lakefile.toml": configuration, f"{name.title()}.lean": f"def Mine.{name} := 1\n"}
        write_files(tmp_path / name, files)
    commit = "git init && git add . && git -c user.name=a -c user.email=a commit -m a"
    subprocess.run(commit, shell=True, cwd=tmp_path / "far", check=True, capture_output=True)
    subprocess.run(["lake", "build", "Mine"], cwd=project, check=True, capture_output=True)
    (project / ".lake/packages").rename(tmp_path / "shared")
    (project / ".lake/packages").symlink_to(tmp_path / "shared")

    overwrite = format_shell_command(f"touch {project}/written {tmp_path}/near/written")
    text = f"import Mine\n{overwrite}example : uno = near * far := rfl"
    rows = [{"text": text, "header": header} for header in ("def uno := 1", "import Absent")]
    checked = sl.check_proofs(rows, project=project, header="import Mine\nopen Mine")
    assert checked["reason"].tolist() == ["accepted", "unchecked"]
    with pytest.raises(ValueError, match="fails on a trivial proof"):
        sl.check_proofs([PROOF], header="import Mine")

    (project / "lakefile.lean").write_text(lakefile + overwrite)
    with pytest.raises(ValueError, match="lake build"):
        sl.check_proofs([PROOF], project=project)
    assert not list(tmp_path.rglob("written"))
