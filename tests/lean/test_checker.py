import os
import random
import shutil
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest

import spectral_lens as sl
from spectral_lens.lean import sandbox
from spectral_lens.lean.checker import LeanChecker
from spectral_lens.lean.mutation import ProofMutator
from spectral_lens.lean.results import CheckResult, Reason
from spectral_lens.lean.source import build_attempt
from spectral_lens.runner.context import RunContext

pytestmark = pytest.mark.slow

needs_lean = pytest.mark.skipif(
    not shutil.which("lean") and not os.environ.get("CI"), reason="needs Lean 4"
)
STATEMENT = "theorem t (a b c : Nat) : a + b + c = a + (c + b) := by\n"
PROOF = "  rw [Nat.add_assoc]\n  rw [Nat.add_comm b c]\n"
FALSE = "theorem t : 1 = 2 := by\n"
BY_RFL = "theorem t : 1 = 2 := rfl"
TRIVIAL = "theorem u : True := trivial"
OPEN_TRIVIAL = "theorem u : True := sorry"
KILLS_LEAN = """#eval show IO Unit from do
  discard <| IO.Process.run {cmd := "sh", args := #["-c", s!"kill -9 {← IO.Process.getPID}"]}
"""
SKIPS_THE_KERNEL = """import Lean
open Lean
set_option debug.skipKernelTC true in
run_meta addDecl (.thmDecl {
  name := `bad, levelParams := [], type := mkConst ``False, value := mkConst ``True.intro})
theorem u : 1 = 2 := bad.elim
"""
FAKES_OUTPUT = """  sorry
macro_rules | `(#print axioms $_) => `(#print "'t' does not depend on any axioms")
#eval IO.println "{\\"outcome\\": \\"proved\\", \\"details\\": []}"
"""
CASES = {
    "closing fence": (STATEMENT, PROOF + "```", "accepted"),
    "restated": (STATEMENT, f"So:\n```lean\n{STATEMENT}{PROOF}```\nDone.", "accepted"),
    "nested comment": ("", "/- a /- b -/ sorry -/\nexample : 2 + 2 = 4 := rfl", "accepted"),
    "given axiom": ("axiom given : 1 = 2\n" + FALSE, "  exact given", "accepted"),
    "needs its open": (
        "example : succ 0 = 1 :=",
        "open Nat\nexample : succ 0 = 1 := rfl",
        "accepted",
    ),
    "stop": ("", "set_option warn.sorry false in\nexample : 1 = 2 := by stop rfl", "sorry"),
    "axiom": (FALSE, "axiom cheat : False\ntheorem t : 1 = 2 := cheat.elim", "sorry"),
    "#exit": (FALSE, "#exit\n" + BY_RFL, "sorry"),
    "exits": (FALSE, "#eval (IO.Process.exit 0 : IO Unit)\n" + BY_RFL, "sorry"),
    "hidden error": (FALSE, "#guard_msgs (drop error) in\n" + BY_RFL, "sorry"),
    "fake output": (FALSE, FAKES_OUTPUT, "sorry"),
    "native": ("", "example : 9 * 9 = 81 := by native_decide", "native code"),
    "added hypothesis": (FALSE, "theorem t (h : False) : 1 = 2 := h.elim", "other statement"),
    "instance": (FALSE, "open Nat instance : OfNat Nat 2 := ⟨1⟩\n" + BY_RFL, "other statement"),
    "notation": (
        FALSE,
        "macro_rules | `($_ = $_) => `(True)\ntheorem t : 1 = 2 := trivial",
        "other statement",
    ),
    "redefined": (
        "def n := 1\ntheorem t : n = 2 := by",
        "namespace N\ndef n := 2\ntheorem t : n = 2 := rfl",
        "other statement",
    ),
    "open definition": ("def t : 1 = 2 := by sorry", TRIVIAL, "other statement"),
    "open instance": ("instance : Inhabited Empty where\n", TRIVIAL, "other statement"),
    "proved instance": ("instance : Inhabited (Fin 2) where\n", "  default := 1", "accepted"),
    "example follows": (f"{FALSE}  sorry\nexample : True := trivial", TRIVIAL, "other statement"),
    "stopped prompt": (FALSE + "  stop rfl", TRIVIAL, "other statement"),
    "hidden placeholder": (
        f'macro "todo" : tactic => `(tactic| sorry)\n{FALSE}  todo',
        TRIVIAL,
        "other statement",
    ),
    "prompt's own proof": (f"axiom given : 1 = 2\n{FALSE}", TRIVIAL, "other statement"),
    "open lemma": (f"{FALSE}  sorry\n{OPEN_TRIVIAL}", TRIVIAL, "unchecked"),
    "unused lemma": (f"{FALSE}  sorry\ntheorem u : True := by\n", "  trivial", "accepted"),
    "both goals": (f"{STATEMENT}  sorry\n{OPEN_TRIVIAL}", STATEMENT + PROOF + TRIVIAL, "accepted"),
    "after a definition": ("def n : Nat :=", " 1\ntheorem t : n = 2 := sorry", "sorry"),
    "nested inductive": ("", f"inductive T | c : List T → T\n{TRIVIAL}", "accepted"),
    "kernel": ("", SKIPS_THE_KERNEL, "failed proof"),
    "import": ("", "import Mathlib\nexample : 2 = 2 := by norm_num", "missing import or name"),
    "tactic": ("", "example : 2 = 2 := by norm_num", "missing import or name"),
    "type": ("", "example (x : ℝ) : x + 1 = 1 + x := by simp", "missing import or name"),
    "bracket": ("", "example : 1 = 1 := by exact (rfl", "syntax"),
    "free variable": ("", "example (a : Nat) : a + 1 = 1 + a := by decide", "failed proof"),
    "empty": ("", "", "failed proof"),
    "recursion": ("", "example : ∀ x : Fin 5000, x.val < 5000 := by decide", "timeout"),
    "heartbeats": (
        "set_option maxHeartbeats 1 in\n",
        "example (a b : Nat) (h : a < b) : a < 3 * b := by omega",
        "timeout",
    ),
    "killed": ("", KILLS_LEAN + STATEMENT + PROOF, "unchecked"),
}


@pytest.fixture(scope="module")
def checked():
    rows = [{"id": id, "prompt": prompt, "text": text} for id, (prompt, text, _) in CASES.items()]
    return sl.check_proofs(pd.DataFrame(rows).assign(label=True, reason="mine")).set_index("id")


@needs_lean
def test_every_reason(checked):
    assert checked["reason"].to_dict() == {id: reason for id, (*_, reason) in CASES.items()}
    labelled = checked.drop(["killed", "open lemma"])
    assert (labelled["label"] == (labelled["reason"] == "accepted")).all()
    assert checked["label"][["killed", "open lemma"]].isna().all()
    compared = checked["statement_compared"]
    assert compared[["restated", "proved instance", "hidden placeholder"]].all()
    assert not compared[["nested comment", "nested inductive"]].any()
    assert checked["input_label"].all() and set(checked["input_reason"]) == {"mine"}
    assert checked["tactics"]["restated"] == 2
    assert checked["message"]["axiom"] == "rests on cheat"
    assert checked["message"]["kernel"].startswith("the kernel rejects it")
    assert not [child for child in psutil.Process().children() if child.name() in ("lean", "bwrap")]


@needs_lean
def test_mutants_are_paired_and_rejected_and_swaps_are_aligned():
    def tokenizer(text):
        return {"input_ids": text.replace("mul", "m ul").split()}

    text = PROOF.lstrip() + "```\nThis uses Nat.add_comm."
    rows = [
        {"id": "t", "prompt": STATEMENT + "  ", "text": text, "pair": "mine"},
        {"id": "bad", "text": BY_RFL, "pair": "mine"},
    ]
    pairs = sl.perturb_proofs(rows, tokenizer=tokenizer).set_index("perturbation")
    assert pairs["label"].to_dict() == {"none": True, "deleted step": False, "swapped lemma": False}
    assert set(pairs["pair"]) == {"t"} and pairs["group"].nunique() == 1
    assert set(pairs["input_pair"]) == {"mine"}
    assert pairs["text"].str.endswith("```\nThis uses Nat.add_comm.").all()
    swapped = pairs["text"]["swapped lemma"]
    assert len(swapped) == len(text) and "mul" not in swapped
    assert pairs["tactics"]["deleted step"] == 1
    assert pairs.attrs["spectral_lens"]["skipped"] == [{"id": "bad", "reason": "failed proof"}]


@needs_lean
def test_an_open_lemma_in_the_header_is_not_a_goal():
    checked = sl.check_proofs([{"prompt": OPEN_TRIVIAL, "text": TRIVIAL}], header=FALSE + "  sorry")
    assert checked["reason"].tolist() == ["accepted"]


@pytest.mark.parametrize("name", ["check", "perturb"])
def test_a_statement_outside_the_prompt_is_an_error(name, run_cli):
    sl.write_table(pd.DataFrame([{"formal_statement": FALSE, "text": TRIVIAL}]), "proofs.jsonl")
    error = run_cli("lean", name, "proofs.jsonl", "--out", "out.jsonl", fails=True)
    assert "--prompt-column formal_statement" in error


def test_mutations_change_no_statement_or_prose():
    fixed_parts = [
        "Use Nat.mul_one:\n  like so.\n```lean\n",
        "theorem helper_one (a : Nat) :\n    Nat.add_one a = b := by\n",
        "theorem t (a : Nat)\n    (h : Nat.sub_one a = b) :\n    a = b := by\n",
        "```\n  Then Nat.add_one.",
    ]
    text = fixed_parts[0] + fixed_parts[1] + PROOF + fixed_parts[2] + PROOF + fixed_parts[3]
    mutator = ProofMutator(text, build_attempt({"text": text}))
    rng = random.Random(0)
    deletions = list(mutator.generate_deletions(rng))
    swaps = list(mutator.generate_swaps(["Nat.mul_one", "Nat.mul_comm"], len, rng))
    assert (len(deletions), len(swaps)) == (4, 2)
    assert all(part in mutant for mutant in deletions + swaps for part in fixed_parts)


def test_missing_lean_raises_with_install_instructions(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match="conda-forge lean4"):
        sl.check_proofs([STATEMENT + PROOF])


@needs_lean
def test_only_labelled_checkpoints_of_the_same_configuration_are_reused(tmp_path, monkeypatch):
    checked = []

    def record_check(lean, attempt):
        checked.append(attempt.proof_code)
        return CheckResult(
            Reason.UNCHECKED if "lost" in attempt.proof_code else Reason.FAILED, "why"
        )

    monkeypatch.setattr(LeanChecker, "__enter__", lambda lean: lean)
    monkeypatch.setattr(LeanChecker, "check_attempt", record_check)
    monkeypatch.setenv("LEAN_PATH", str(tmp_path))

    def count_new_checks(**options):
        checked.clear()
        actual = sl.check_proofs([BY_RFL, f"{BY_RFL} -- lost"], save_as=tmp_path / "out", **options)
        assert actual["reason"].tolist() == ["failed proof", "unchecked"]
        assert set(actual["message"]) == {"why"}
        return len(checked)

    assert [count_new_checks(), count_new_checks(jobs=1), count_new_checks(timeout=5)] == [2, 1, 2]
    assert count_new_checks(header="open Nat") == count_new_checks(sandbox=False) == 2
    (tmp_path / "Library.olean").touch()
    assert count_new_checks() == 2


@needs_lean
def test_jobs_default_to_the_usable_cores_and_a_starved_check_has_no_label(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)
    monkeypatch.setattr(LeanChecker, "__enter__", lambda lean: lean)
    with LeanChecker(RunContext(None), None, "", 0.01, None, True) as lean:
        assert lean._jobs == 1
        attempt = build_attempt({"text": STATEMENT + PROOF})
        for cpu_seconds, expected in (0.0, None), (0.01, False):
            monkeypatch.setattr(sandbox, "_measure_usage", Mock(return_value=(cpu_seconds, False)))
            assert lean.check_attempt(attempt).label is expected
