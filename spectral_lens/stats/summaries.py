"""The summary sentences and notes of an evaluation and of a verifier's validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from spectral_lens.identifiers import Feature
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.stats.bootstrap import has_rare_class
from spectral_lens.stats.confounds import ALPHA, IndependenceTestResult
from spectral_lens.stats.cross_validation import BASELINE_DESCRIPTIONS, list_unbeaten_baselines
from spectral_lens.stats.design import COUNT_DESCRIPTIONS, Design, find_independent_groups

# Below these sizes the test is valid, but has too little power for a null result to be informative.
_POWERED_CLASS_SIZE = 30
_POWERED_GROUP_COUNT = 20
_BORDERLINE_P_VALUE = 0.01
_MAX_LISTED_CELLS = 3


@dataclass(frozen=True)
class EvaluationSummary:
    """The inputs of `Evaluation.verdict` and `Evaluation.next_step`."""

    test: IndependenceTestResult
    strongest: Feature
    design: Design
    comparison_table: pd.DataFrame
    missing_value_notes: list[str]

    def format_summary(self) -> str:
        notes = [] if self.test.is_significant else self.missing_value_notes
        return " ".join([self._describe_test(), describe_control(self.design), *notes])

    def suggest_next_step(self) -> str | None:
        command = "spectral-lens calibrate INPUT --out verifier.json"
        if self.test.is_significant:
            return None
        if self.missing_value_notes:
            return "Fill the empty cells, or leave their texts out, and evaluate again."
        if self._is_underpowered or not self.test.is_testable:
            return (
                f"Label {_POWERED_CLASS_SIZE} or more texts of each class, from "
                f"{_POWERED_GROUP_COUNT} or more problems, then run: {command}"
            )
        if self.strongest.head is None:
            return f"Fit a linear verifier on per-head moments, which often finds more: {command}"
        return f"Combine the heads in a linear verifier, perhaps with a larger --model: {command}"

    @property
    def _is_underpowered(self) -> bool:
        has_few_texts = self.design.minority_class_size < _POWERED_CLASS_SIZE
        return has_few_texts or self.design.group_count < _POWERED_GROUP_COUNT

    def _describe_test(self) -> str:
        control = name_control_variables(self.design)
        p = self.test.p.min()
        statistics = f"(p = {p:.2g} over {len(self.test.p)} features). {self._describe_accuracy()}"
        if self.test.is_significant:
            kind = "borderline signal" if p > _BORDERLINE_P_VALUE else "signal"
            return (
                f"A {kind} survives the control for {control}, most at {self.strongest} "
                f"{statistics}"
            )
        if not self.test.is_testable or (self._is_underpowered and not self.missing_value_notes):
            valid = self.design.valid
            sample = self.design.insufficient_data_reason or (
                f"{valid.sum()} valid and {(~valid).sum()} invalid texts "
                f"in {self.design.group_count} groups"
            )
            return (
                f"There are too few examples to tell whether anything is left after {control}: "
                f"{sample}."
            )
        subject = "No complete feature" if self.missing_value_notes else "No feature"
        return f"{subject} separates valid from invalid beyond {control} {statistics}"

    def _describe_accuracy(self) -> str:
        values = self.comparison_table.pivot(index="scorer", columns="measure", values="value")
        if has_rare_class(self.design.valid):
            paper, length = values["balanced_accuracy"][["paper", "length"]]
            accuracy = f"has a balanced accuracy of {paper:.1%}, and length alone {length:.1%}"
        else:
            paper, length, majority = values["accuracy"][["paper", "length", "majority"]]
            accuracy = (
                f"is {paper:.1%} accurate, length alone {length:.1%} and the majority class "
                f"{majority:.1%}"
            )
        aucs = values["auc"].to_dict()
        return (
            f"Out of sample the paper's rule {accuracy}. Its AUC is {aucs['paper']:.2f}, against "
            f"{format_baseline_values(aucs)}."
        )


@dataclass(frozen=True)
class ValidationSummary:
    """A verifier's out-of-sample performance.

    Attributes:
        method: Its name in `comparison_table`.
        p: The p-value of the test that controls for size.
        comparison_table: The result of `build_comparison_table`.
        design: The texts that it was tested on.
        within: Whether it was fitted to rank within problems.
    """

    method: str
    p: float
    comparison_table: pd.DataFrame
    design: Design
    within: bool

    @property
    def insufficient_data_reason(self) -> str | None:
        if self.within and (reason := self.design.mixed_problems.insufficient_data_reason):
            return f"the problems with both labels have {reason}"
        return self.design.insufficient_data_reason

    @property
    def beyond_length(self) -> bool:
        return self.insufficient_data_reason is None and self.p <= ALPHA

    def format_summary(self) -> str:
        return f"{self._describe_test()} {describe_control(self.design)}"

    def _describe_test(self) -> str:
        if reason := self.insufficient_data_reason:
            return (
                f"There are too few examples to tell whether this verifier beats length: {reason}."
            )
        measure = "within_problem_auc" if self.within else "auc"
        title = "within-problem AUC" if self.within else "AUC"
        table = self.comparison_table
        aucs = table[table["measure"] == measure].set_index("scorer")["value"].to_dict()
        comparison = (
            f"out of sample its {title} is {aucs[self.method]:.2f}, "
            f"against {format_baseline_values(aucs)}"
        )
        control = f"{name_control_variables(self.design)} (p = {self.p:.2g})"
        if not self.beyond_length:
            return f"Nothing here beats {control}, so do not rely on it: {comparison}."
        summary = f"This {self.method} verifier has signal beyond {control}: {comparison}."
        unbeaten = [BASELINE_DESCRIPTIONS[name] for name in list_unbeaten_baselines(table, measure)]
        if unbeaten:
            summary += f" It has no clear lead over {join_words(unbeaten, 'or')}."
        return summary


def list_design_notes(design: Design) -> list[str]:
    """List caveats about the grouping and the class balance."""
    notes = []
    if design.problem_count == len(design):
        notes.append(
            "There are no groups, so each text counts as its own problem. If texts share "
            "problems, give a group column, or these estimates are too optimistic."
        )
    if design.group_count < design.problem_count:
        notes.append(
            "Shared prompts, pairs, and repeated texts or feature rows join "
            f"{design.problem_count} problems into {design.group_count} groups, which folds and "
            f"tests keep whole. The largest has {np.bincount(design.group).max()} texts."
        )
    if design.instruction.any():
        notes.append(
            f"{np.count_nonzero(design.instruction)} texts have a prompt that over a fifth of all "
            "texts share. It is controlled for as an instruction, and does not make them one group."
        )
    if has_rare_class(design.valid):
        notes.append(
            f"{design.valid.mean():.1%} of the texts are valid, so plain accuracy says little. "
            "Every decision threshold is fitted for balanced accuracy, which is 50% by chance."
        )
    return notes


def describe_transfer_overlap(texts: pd.DataFrame, transfer_texts: pd.DataFrame) -> list[str]:
    """Return a note if the tables share a text or prompt. Group names are local to a table."""
    hashes = [t.reindex(columns=["text_hash", "prompt_hash"]) for t in (texts, transfer_texts)]
    group = find_independent_groups(pd.concat(hashes, ignore_index=True))
    shared_count = np.isin(group[len(texts) :], group[: len(texts)]).sum()
    if not shared_count:
        return []
    return [
        f"{shared_count} of the transfer table's {len(transfer_texts)} texts repeat a text or a "
        "prompt of this one, so the transfer is not wholly out of sample."
    ]


def describe_missing_values(features: FeatureMatrix) -> list[str]:
    """Return a note that names the missing cells, if they exclude any feature."""
    is_missing = ~np.isfinite(features.values)
    columns = np.flatnonzero(is_missing.any(0) & ~is_missing.all(0))
    if not len(columns):
        return []
    ids = features.texts["id"].tolist()
    cells = [
        f"text {ids[is_missing[:, column].argmax()]!r} has no finite {features.names[column]}"
        for column in columns[:_MAX_LISTED_CELLS]
    ]
    return [
        f"{len(columns)} feature(s) could not be used because of {is_missing[:, columns].sum()} "
        f"empty cell(s): {join_words(cells)}. Fill those cells, or leave those texts out."
    ]


def name_control_variables(design: Design) -> str:
    return "length" if design.author is None else "length and author"


def describe_control(design: Design) -> str:
    variables = join_words([COUNT_DESCRIPTIONS.get(name, name) for name in design.controlled_for])
    is_partial = len(design.counts.names) < len(COUNT_DESCRIPTIONS)
    return f"The control covers {'only ' if is_partial else ''}{variables}."


def format_baseline_values(values: Mapping[str, float]) -> str:
    """Format `values` as in "0.61 for length alone and 0.64 for the counts"."""
    names = [name for name in BASELINE_DESCRIPTIONS if name in values]
    return join_words([f"{values[name]:.2f} for {BASELINE_DESCRIPTIONS[name]}" for name in names])


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Join `words` as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
