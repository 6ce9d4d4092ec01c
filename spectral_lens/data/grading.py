"""Grades: whether each text's final answer is correct, or why it could not be graded."""

import warnings
from collections import Counter
from itertools import zip_longest

import numpy as np
import pandas as pd
from jaxtyping import Bool

from spectral_lens.answers.equivalence import compare_answers
from spectral_lens.answers.extraction import extract_final_answer, extract_gold_answer
from spectral_lens.data.column_mapping import ColumnMapping
from spectral_lens.data.finish_reasons import (
    INCOMPLETE_GRADES,
    get_completion_statuses,
    merge_statuses,
)
from spectral_lens.data.source_tables import find_column
from spectral_lens.data.values import is_missing, map_distinct

LABEL_OF_GRADE = {"correct": True, "incorrect": False}
_GRADE_OF_LABEL = {label: grade for grade, label in LABEL_OF_GRADE.items()}
_MAX_MARKER_WORDS = 3  # as in "3/4/2024 12:00:00 AM"


def extract_gold_answers(mapping: ColumnMapping) -> list[str | None]:
    """Extract each text's gold answer. Cells that hold none give None, and a warning."""
    cells = mapping.fields["gold"]
    golds = map_distinct(extract_gold_answer, cells)
    unreadable = [i for i, gold in enumerate(golds) if gold is None and not is_missing(cells[i])]
    if unreadable:
        location = mapping.table.format_location(mapping.row_indices[unreadable[0]])
        cause = f"{location}: gold: {cells[unreadable[0]]!r:.60} contains no final answer"
        # Prose with no answer in any row means a wrong column. "#N/A" and dates do not.
        has_prose = any(len(str(cells[i]).split()) > _MAX_MARKER_WORDS for i in unreadable)
        if has_prose and not any(golds):
            raise ValueError(cause)
        warnings.warn(f"{cause}; {len(unreadable)} text(s) have no right answer", stacklevel=2)
    return golds


def add_grades(fields: dict[str, list], mapping: ColumnMapping) -> None:
    """Add `grade` to `fields`: by the gold answers if there is no label, else by the statuses."""
    texts = fields["text"]
    is_empty = [isinstance(text, str) and not text.strip() for text in texts]
    statuses = merge_statuses(mapping.collect_status_fields(), is_empty)
    if "gold_answer" in fields and "label" not in fields:
        if "final_answer" not in fields:
            fields["final_answer"] = list(map(_extract_complete_answer, texts, statuses))
        answers, golds = fields["final_answer"], fields["gold_answer"]
        matches = compare_answers(answers, golds)
        fields["grade"] = list(map(_get_grade, answers, golds, statuses, matches))
        fields["label"] = [LABEL_OF_GRADE.get(grade) for grade in fields["grade"]]
    elif any(statuses):
        fields["grade"] = statuses


def merge_grades(grades: list[str | None], labels: list[bool | None]) -> list[str | None]:
    """Replace each grade by its label's, unless it is in `INCOMPLETE_GRADES` or has no label."""
    return [
        grade if label is None or grade in INCOMPLETE_GRADES else _GRADE_OF_LABEL[label]
        for grade, label in zip_longest(grades, labels)
    ]


def get_ungraded_reasons(texts: pd.DataFrame, label: str = "label") -> pd.Series:
    """Return the grade that explains each missing value in the column `label`, and else None."""
    statuses = get_completion_statuses(texts)
    if "gold_answer" in texts:  # a problem without one cannot fail, even if it is all truncated
        has_no_gold = texts["gold_answer"].astype(object).map(is_missing).astype(bool)
        statuses = statuses.mask(statuses.notna() & has_no_gold, "unreadable_gold")
    column = find_column(texts.columns, label)
    if column is None:
        return statuses
    return statuses.where(texts[column].astype(object).map(is_missing).astype(bool), None)


def format_grade_counts(grades: pd.Series) -> str:
    """Format the counts of the non-missing `grades`, as in `2 no_answer, 1 truncated`."""
    counts = sorted(Counter(grades.dropna()).items())
    return ", ".join(f"{count} {grade}" for grade, count in counts)


def select_graded(
    texts: pd.DataFrame, label: str = "label"
) -> tuple[Bool[np.ndarray, " text"], list[str]]:
    """Return a mask that excludes the texts that could not be graded, and a note if there are any.

    A label that is missing for no recorded reason is not excluded, and raises later.
    """
    reasons = get_ungraded_reasons(texts, label)
    is_graded = reasons.isna().to_numpy()
    if is_graded.all():
        return is_graded, []
    counts = format_grade_counts(reasons)
    if not is_graded.any():
        raise ValueError(f"none of the {len(texts)} texts could be graded ({counts})")
    excluded = f"{(~is_graded).sum()} of {len(texts)} texts"
    return is_graded, [f"Left out {excluded} that could not be graded ({counts})."]


def _extract_complete_answer(text: object, status: str | None) -> str | None:
    is_complete = status not in INCOMPLETE_GRADES
    return extract_final_answer(text) if is_complete and isinstance(text, str) else None


def _get_grade(answer: str | None, gold: str | None, status: str | None, is_match: bool) -> str:
    if status in INCOMPLETE_GRADES:
        return status
    if not gold:
        return "unreadable_gold"
    return _GRADE_OF_LABEL[is_match] if answer else "no_answer"
