import pandas as pd
import pytest

from spectral_lens.lean.checker import _parse_response
from spectral_lens.lean.results import CheckResult, Reason, add_result_columns, classify_failure
from spectral_lens.lean.source import build_attempt

RESULTS = [CheckResult(Reason.ACCEPTED), CheckResult(Reason.SYNTAX, "expected term")]
ATTEMPTS = [build_attempt({"text": "example : True := trivial"})] * 2


@pytest.mark.parametrize(
    ("status", "output", "label"),
    [
        (-9, "", None),
        (137, "", None),
        (1, "INTERNAL PANIC: out of memory", None),
        (134, "Stack overflow detected. Aborting.", False),
        (-9, '{"severity": "error", "data": "unsolved goals"}', False),
        (1, "bwrap: Creating new namespace failed", None),
        (3, "", False),
    ],
)
def test_only_a_fault_of_the_proof_gives_a_false_label(status, output, label):
    assert classify_failure(status, output).label is label


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("No such recursor Nested.rec_1", "unchecked"),
        ("while replaying declaration 'bad':\n(kernel) declaration type mismatch", "failed proof"),
    ],
)
def test_a_defect_of_the_replay_gives_no_label(error, reason):
    assert _parse_response("kernel", [error]).reason == reason


def test_input_columns_are_kept_through_repeated_checks():
    inputs = {
        "label": [False, False],
        "reason": ["a", "b"],
        "tactics": [1, 2],
        "message": ["c", "d"],
    }
    checked = add_result_columns(pd.DataFrame(inputs | {"input_reason": "e"}), RESULTS, ATTEMPTS)
    renamed = checked[["input_label", "input_input_reason", "input_tactics", "input_message"]]
    assert list(renamed.to_dict("list").values()) == list(inputs.values())
    assert checked["input_reason"].tolist() == ["e", "e"]
    pd.testing.assert_frame_equal(add_result_columns(checked, RESULTS, ATTEMPTS), checked)

    edited = add_result_columns(checked.assign(label=True), RESULTS, ATTEMPTS)
    assert edited["input_input_label"].all()
