"""The result of checking a proof: its classification from Lean's output, and its columns."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

import pandas as pd

from spectral_lens.data.normalization import rename_conflicting_columns
from spectral_lens.lean.source import Attempt, count_tactics


class Reason(StrEnum):
    """Why a proof has its label."""

    ACCEPTED = "accepted"
    SORRY = "sorry"
    NATIVE = "native code"
    OTHER_STATEMENT = "other statement"
    LIMIT = "timeout"
    MISSING = "missing import or name"
    SYNTAX = "syntax"
    FAILED = "failed proof"
    UNCHECKED = "unchecked"


_ERROR_PATTERNS = {
    Reason.LIMIT: r"\(deterministic\) timeout|maximum number of heartbeats|excessive memory"
    r"|maximum recursion depth|deep recursion|stack overflow",
    Reason.MISSING: r"unknown (module|package|identifier|constant|namespace|tactic)"
    r"|object file .* does not exist|identifier `.*` is unknown",
    Reason.SYNTAX: r"^(unexpected (token|end of input|identifier)|expected (?!type)|unterminated"
    r"|missing end)",
}
_EXITED = re.compile(r"using 'exit' to interrupt Lean")
_SYSTEM_FAILURE = re.compile(
    r"^bwrap: |out of memory|bad_alloc|no space left|failed to create thread|too many open files",
    re.IGNORECASE,
)
_FIRST_SIGNAL_STATUS = 128  # bubblewrap reports a signal as this plus its number
_MAX_MESSAGE_LENGTH = 300
_RESULT_COLUMNS = ("label", "reason", "tactics", "message", "statement_compared")


@dataclass(frozen=True)
class CheckResult:
    """The outcome of checking one proof."""

    reason: Reason
    message: str = ""

    @property
    def label(self) -> bool | None:
        """Whether the proof is valid, or `None` if the check could not tell."""
        return None if self.reason == Reason.UNCHECKED else self.reason == Reason.ACCEPTED


def add_result_columns(
    corpus: pd.DataFrame, results: Sequence[CheckResult], attempts: Sequence[Attempt]
) -> pd.DataFrame:
    """Add Lean's columns. They replace those of an earlier check, but never the input's."""
    corpus = rename_conflicting_columns(
        corpus.drop(columns=_find_result_columns(corpus)), _RESULT_COLUMNS
    )
    labels = [result.label for result in results]
    return corpus.assign(
        label=pd.array(labels, dtype="boolean") if None in labels else labels,
        reason=[result.reason.value for result in results],
        tactics=[count_tactics(attempt.source) for attempt in attempts],
        message=[result.message for result in results],
        statement_compared=[
            attempt.goal_name is not None or result.reason == Reason.OTHER_STATEMENT
            for attempt, result in zip(attempts, results, strict=True)
        ],
    )


def classify_failure(status: int, output: str) -> CheckResult | None:
    """Classify a run of Lean by its exit `status` and `output`. Return `None` on success."""
    errors = parse_messages(output, "error")
    # A broken line also leaves goals unsolved, and that report can come first.
    for error in errors:
        for reason, pattern in _ERROR_PATTERNS.items():
            if re.search(pattern, shorten_message(error), re.IGNORECASE):
                return CheckResult(reason, shorten_message(error))
    if errors:
        return CheckResult(Reason.FAILED, shorten_message(errors[0]))
    if status != 0:
        return _classify_crash(status, output)
    if any(map(_EXITED.search, parse_messages(output, "warning"))):
        return CheckResult(Reason.SORRY, "uses #exit")
    return None


def parse_messages(output: str, severity: str) -> list[str]:
    """Parse the messages with `severity` from the output of `lean --json`."""
    contents = []
    for line in output.split("\n"):
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            message = json.loads(line)
            if message["severity"] == severity:
                contents.append(message["data"].strip())
    return contents


def shorten_message(message: str) -> str:
    """Collapse the whitespace of `message`, and truncate it for a table cell."""
    return " ".join(message.split())[:_MAX_MESSAGE_LENGTH]


def _classify_crash(status: int, output: str) -> CheckResult:
    if limit := re.search(_ERROR_PATTERNS[Reason.LIMIT], output, re.IGNORECASE):
        return CheckResult(Reason.LIMIT, limit[0])
    message = shorten_message(f"Lean ended with status {status}. {output}")
    was_killed = not 0 < status < _FIRST_SIGNAL_STATUS
    if was_killed or _SYSTEM_FAILURE.search(output):
        return CheckResult(Reason.UNCHECKED, message)
    return CheckResult(Reason.FAILED, message)


def _find_result_columns(corpus: pd.DataFrame) -> list[str]:
    """Find the columns that an earlier check wrote. An edited `label` is not one of them."""
    columns = ["reason", "tactics", "message"]
    if not set(columns) <= set(corpus) or not corpus["reason"].isin(list(Reason)).all():
        return []
    if not pd.api.types.is_integer_dtype(corpus["tactics"]):
        return []
    labels = pd.array([CheckResult(Reason(reason)).label for reason in corpus["reason"]], "boolean")
    if "label" in corpus and corpus["label"].astype("boolean").array.equals(labels):
        columns.append("label")
    if "statement_compared" in corpus:
        columns.append("statement_compared")
    return columns
