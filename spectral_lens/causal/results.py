"""The results of an ablation study and of a trace, with their conclusions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from spectral_lens.identifiers import Feature, Head
from spectral_lens.provenance import Metadata
from spectral_lens.results import PlottableResult
from spectral_lens.stats.confounds import ALPHA

STUDY_FORMAT_VERSION = 3
TRACE_FORMAT_VERSION = 3
STUDY_FILES = (
    *(f"{name}.parquet" for name in ("conditions", "changes", "scores")),
    *("summary.json", "dose_response.png", "report.html"),
)
TRACE_FILES = (
    *(f"{name}.parquet" for name in ("gaps", "parts", "heads", "positions", "knock_out", "paths")),
    *("summary.json", "trace.png", "report.html"),
)

_MEASURE_TEMPLATES = {
    "change": "{}",
    "matched_gap_change": "the size-matched gap (d) in {}",
    "paired_gap_change": "the paired gap in {}",
}
MIN_RECOVERED = 0.1  # The fraction of the gap from which a head is reported.
_ADDITIVITY_TOLERANCE = 0.5  # For the fractions of the signal and the graph, which sum to about 1.
_MAX_GAP_LEFT = 0.95  # Above this, an ablation's effect is negligible.
_MAX_LISTED_HEADS = 4
_MIN_INDUCTION_SCORE = 0.2
_Z_FOR_POWER = 3.24  # The sum of the normal quantiles of a two-sided 5% level and of 90% power.


@dataclass(frozen=True, repr=False)
class Study(PlottableResult):
    """The result of `ablation_study`. Changes are ablated minus baseline, with 95% intervals.

    Its figure is the dose-response curve: each change against the number of ablated heads.

    Attributes:
        conclusion: The result in words.
        feature: The one feature that was tested.
        k: The one number of heads that was tested.
        measure: What `p` tests: `paired_gap_change` for minimal pairs, `matched_gap_change` for
            other labelled texts, and else `change`.
        p: The fraction of matched sets, including the target, that remove at least as much of the
            gap, or without labels change the feature at least as much. None if there is no clear
            gap, if the heads cannot affect the feature, or if the gap (without labels, the change)
            is within `rounding_error`.
        conditions: One row per set of heads: its `overlap` with the target, and the change in the
            feature, in its valid-invalid gap (Cohen's d, raw and matched on size), in loss, and in
            loss on repeated tokens. Minimal pairs add the paired gap's change, and `gap_left`.
        changes: The change in every diagnostic at every layer, which is descriptive and untested.
            They and the losses are measured for the first five random sets of each size.
        baseline: The statistics without ablation.
        scores: Every head's scores, from `induction_scores`.
        record: The model, the options, and the ids of the reference texts.
        rounding_error: The measured error of one pair's gap (without labels, of one text's change)
            in the feature's units. None unless the model is in half precision.
    """

    conclusion: str
    feature: Feature
    k: int
    measure: str
    p: float | None
    conditions: pd.DataFrame
    changes: pd.DataFrame
    baseline: dict[str, float]
    scores: pd.DataFrame
    record: Metadata
    rounding_error: float | None = None

    def __repr__(self) -> str:
        return f"Study({self.conclusion!r})"

    def summary(self) -> Metadata:
        """Return all attributes but the tables, as strict JSON types."""
        names = "conclusion", "feature", "k", "measure", "p", "baseline", "record", "rounding_error"
        return self._build_summary(STUDY_FORMAT_VERSION, names)

    def save(self, folder: str | Path) -> None:
        """Write the tables, the summary, the dose-response curve and the report.

        Args:
            folder: The output directory. A file there is replaced only if a save wrote it.
        """
        self._save_directory(self.summary(), folder, STUDY_FILES)


@dataclass(frozen=True, repr=False, kw_only=True)
class Trace(PlottableResult):
    """The result of `trace`. Every statistic is from the pairs that did not select the feature.

    Without a gap, only `gaps` has rows. The `suspects` are the induction heads up to the
    feature's layer, the heads that you named, or the top heads of the held-out pairs.
    Its figure has the gap by layer, the heat map of heads and the ablation.

    Attributes:
        found: Whether the paired gap in the feature was confirmed.
        feature: The metric and layer that were selected, or that you named.
        p_gap: The p-value of the gap. None if there were too few pairs for a test, or if the gap
            is within `rounding_error`.
        n_pairs: The number of pairs on which the gap was tested.
        gaps: For each metric and layer, the `gap` (clean minus corrupted) and its `paired_d`, the
            fraction of pairs with the clean input higher, a `p` corrected for the search and, in
            half precision, the `rounding_error`. A gap within that has no `p`.
        parts: The fraction of the gap `recovered` by patching only the `signal`, only the `graph`
            of the feature's layer, and the `suspects` together.
        heads: For each head, whether it is a `suspect`, its attribution patching estimate
            (`screen`) and, for the top heads, the suspects and the feature's layer, the exact
            fraction `recovered`. The `site` is its output or, in the feature's layer, its pattern
            too. A behaviour adds the same columns with the prefix `behavior_`.
        positions: The attribution patching estimate for each layer's heads at each token.
        study: The ablation of the suspects against matched random sets, if there are suspects.
        paths: The `gap_left` with the top previous-token head ablated, everywhere and then only in
            the suspects' queries, keys or values.
        behavior: If one was given, its `name`, its mean on the `clean` inputs, the fraction of them
            on which it is `positive`, and its `gap`. After patching, the `correlation` of its head
            map with the feature's, the fraction that heads in `later` layers than the feature's
            recover, and its `gap_left` with the suspects ablated.
        record: The model and the options.
    """

    found: bool
    feature: Feature
    p_gap: float | None
    n_pairs: int
    gaps: pd.DataFrame
    parts: pd.DataFrame = field(default_factory=pd.DataFrame)
    heads: pd.DataFrame = field(default_factory=pd.DataFrame)
    positions: pd.DataFrame = field(default_factory=pd.DataFrame)
    study: Study | None = None
    paths: pd.DataFrame = field(default_factory=pd.DataFrame)
    behavior: Metadata = field(default_factory=dict)
    record: Metadata

    def __repr__(self) -> str:
        return f"Trace({self.conclusion!r})"

    @property
    def gap(self) -> pd.Series:
        """The feature's row of `gaps`."""
        return self.gaps.set_index(["metric", "layer"]).loc[self.feature[:2]]

    @property
    def rounding_error(self) -> float | None:
        """The measured error of one pair's gap. None unless the model is in half precision."""
        error = float(self.gap["rounding_error"])
        return None if pd.isna(error) else error

    @property
    def first_layer(self) -> int | None:
        """The first layer with a significant gap in any diagnostic, corrected for the search."""
        layers = self.gaps["layer"][self.gaps["p"] <= ALPHA]
        return int(layers.min()) if len(layers) else None

    @property
    def suspects(self) -> list[Head]:
        """The heads that were patched together and ablated."""
        return [Head.parse(name) for name in self.record.get("suspects", [])]

    @property
    def carriers(self) -> list[Head]:
        """The heads that each recover a tenth of the gap or more, in descending order."""
        if self.heads.empty:
            return []
        heads = self.heads.query(f"recovered >= {MIN_RECOVERED} and recovered_low > 0")
        heads = heads.sort_values("recovered", ascending=False)
        return list(map(Head, heads["layer"].tolist(), heads["head"].tolist()))

    @property
    def knock_out(self) -> pd.DataFrame:
        """The ablation study's sets of heads, each with its `gap_left`."""
        return pd.DataFrame() if self.study is None else self.study.conditions

    @property
    def gap_left(self) -> float | None:
        """The gap with the suspects ablated, over the baseline gap. None without a study."""
        if self.study is None:
            return None
        return float(_get_tested_conditions(self.study)[0]["gap_left"])

    @property
    def p(self) -> float | None:
        """The fraction of matched sets, including the suspects, that remove as much of the gap."""
        return None if self.study is None else self.study.p

    @property
    def conclusion(self) -> str:
        """The result in words."""
        gap, error = self.gap["gap"], self.rounding_error
        if error is not None and abs(gap) <= error:
            text = describe_rounding(f"the gap in {self.feature}", gap, error, self.record["dtype"])
            return f"There is no conclusion: {text}."
        if not self.found:
            return self._describe_missing_gap() + self._describe_rounding() + self._describe_task()
        return (
            f"{self._describe_ablation()} The gap, clean minus corrupted, is "
            f"{format_estimate(self.gap, 'gap')}, a paired d of {self.gap['paired_d']:.2f} on "
            f"{self.n_pairs} pairs that did not select it (p = {self.p_gap:.2g}). That is a "
            "difference between these two conditions, and need not follow validity. "
            f"{self._describe_parts()} {self._describe_heads()}{self._describe_task()}"
        )

    def summary(self) -> Metadata:
        """Return all attributes but the tables, as strict JSON types."""
        names = "feature", "conclusion", "found", "p_gap", "n_pairs", "first_layer", "gap_left", "p"
        return self._build_summary(
            TRACE_FORMAT_VERSION,
            (*names, "rounding_error", "behavior", "record"),
            gap=self.gap.to_dict(),
            carriers=list(map(str, self.carriers)),
        )

    def save(self, folder: str | Path) -> None:
        """Write the tables, the summary, the figure and the report.

        Args:
            folder: The output directory. A file there is replaced only if a save wrote it.
        """
        self._save_directory(self.summary(), folder, TRACE_FILES)

    def _describe_missing_gap(self) -> str:
        if self.p_gap is None:
            return (
                "There are too few independent pairs to test for a gap between clean and "
                f"corrupted inputs: {self.n_pairs} were left for the test. Nothing was traced."
            )
        return (
            "No gap between clean and corrupted inputs was confirmed, so nothing was traced. The "
            f"candidate, {self.feature}, has a paired d of "
            f"{format_estimate(self.gap, 'paired_d', '.2f')} on {self.n_pairs} pairs "
            f"(p = {self.p_gap:.2g}), which would detect a d of "
            f"{_Z_FOR_POWER / self.n_pairs**0.5:.2f} with 90% power."
        )

    def _describe_rounding(self) -> str:
        count = (self.gaps["gap"].abs() <= self.gaps["rounding_error"]).sum()
        if not count:
            return ""
        return (
            f" In {count} of {len(self.gaps)} features the gap is within the rounding error of "
            f"{self.record['dtype']}, so try again in float32."
        )

    def _describe_parts(self) -> str:
        signal, graph = self.parts.set_index("part")["recovered"][["signal", "graph"]]
        if abs(signal + graph - 1) > _ADDITIVITY_TOLERANCE:
            return "That gap is an interaction of the signal and the graph, and in neither alone."
        return (
            f"Patching the signal recovers {signal:z.0%} of that gap, and patching the layer's "
            f"graph {graph:z.0%}."
        )

    def _describe_heads(self) -> str:
        recovered = self.heads.set_index(["layer", "head"])["recovered"]
        names = [f"{head} ({recovered[head]:z.0%})" for head in self.carriers[:_MAX_LISTED_HEADS]]
        if not names:
            return "No single head clearly recovers a tenth of it."
        return f"Patched one at a time, these heads recover most: {', '.join(names)}."

    def _describe_ablation(self) -> str:
        """Say first whether the suspects cause the gap, and then give the evidence."""
        kind, gap = self.record["candidates"], f"the gap in {self.feature}"
        if self.study is None:
            return f"The {kind} lie in later layers, so they do not cause {gap}."
        if self.record["by_induction"] and self.study.scores["score"].max() < _MIN_INDUCTION_SCORE:
            kind = "best candidates for induction heads, of which this model has none,"
        target, random = _get_tested_conditions(self.study)
        if self.p is None or not target["gap_left_high"] < 1 or target["gap_left"] > _MAX_GAP_LEFT:
            answer = f"Nothing shows that the {kind} cause {gap}"
        elif 1 / (1 + len(random)) > ALPHA:
            answer = f"The {kind} affect {gap}, but the random sets are too few for a test"
        elif self.p > ALPHA:
            answer = f"The {kind} affect {gap}, but not clearly more than random sets do"
        elif target["gap_left_high"] < 0:
            answer = f"Without the {kind}, {gap} changes sign"
        else:
            answer = (
                f"The {kind} cause {'most' if target['gap_left_high'] < 0.5 else 'part'} of {gap}"
            )
        p = "" if self.p is None else f", with p = {self.p:.2g} against random sets"
        return (
            f"{answer}. Ablating them ({', '.join(map(str, self.suspects))}) leaves "
            f"{format_estimate(target, 'gap_left', 'z.0%')} of it{p}. "
            f"{_describe_disjoint_sets(random, 'gap_left', 'z.0%')}"
        )

    def _describe_task(self) -> str:
        if not (row := self.behavior):
            return ""
        gap = f"gap in {row['name']}"
        clarity = "a" if _excludes_zero(row, "gap") else "no clear"
        text = f" The pairs have {clarity} {gap}: {format_estimate(row, 'gap')}."
        if row["name"] == "logit_diff":
            verb = "does" if row["positive_low"] > 0.5 else "does not clearly do"
            text += f" The model {verb} the task, preferring {row['positive']:.0%} of the answers."
        if "correlation" in row:
            text += f" The two gaps' head maps have a correlation of {row['correlation']:z.2f}."
        if "later" in row:
            text += f" Heads after the feature's layer recover {row['later']:z.0%} of the {gap}."
        if "gap_left" in row:
            text += f" The ablation leaves {format_estimate(row, 'gap_left', 'z.0%')} of the {gap}."
        return text


def add_test_result(
    study: Study, heads: Sequence[Head], by_induction: bool, difference: float
) -> Study:
    """Set the `conclusion` of `study` and, if `difference` exceeds its rounding error, its `p`."""
    subject = f"the top {study.k} induction heads" if by_induction else f"the {study.k} named heads"
    if min(heads).layer > study.feature.layer:
        text = f"Ablating {subject} cannot affect {study.feature}: the first is {min(heads)}."
        return replace(study, conclusion=text)
    if study.rounding_error is not None and abs(difference) <= study.rounding_error:
        name = f"the {'change' if study.measure == 'change' else 'gap'} in {study.feature}"
        text = describe_rounding(name, difference, study.rounding_error, study.record["dtype"])
        return replace(study, conclusion=f"There is no conclusion: {text}.")

    target, random = _get_tested_conditions(study)
    p, clause = _compute_p_value(study, target, random)
    text = (
        f"Ablating {subject} changes {_MEASURE_TEMPLATES[study.measure].format(study.feature)} by "
        f"{format_estimate(target, study.measure)}, {clause}. "
        f"{_describe_disjoint_sets(random, study.measure, '+.3g')} "
        f"Loss on repeated tokens changes by {target['repeat_loss_change']:+.2f}"
    )
    if "loss_change" in target:
        text += f", and ordinary loss by {target['loss_change']:+.2f}"
    text += "."
    if by_induction and not target["repeat_loss_change_low"] > 0:
        text += " The ablation did not impair copying, so it does not test induction."
    return replace(study, conclusion=text, p=p)


def describe_rounding(subject: str, difference: float, error: float, dtype: str) -> str:
    return (
        f"{subject}, {abs(difference):.2g}, is within the rounding error of {dtype}, measured as "
        f"{error:.2g}; load the model in float32"
    )


def format_estimate(row: Mapping[str, float] | pd.Series, name: str, spec: str = "+.3g") -> str:
    """Format the statistic `name` of `row` with its interval, by the format `spec`."""
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    if np.isnan(low):
        return f"{row[name]:{spec}} (too few groups for an interval)"
    return f"{row[name]:{spec}} (95% interval {low:{spec}} to {high:{spec}})"


def _describe_disjoint_sets(random: pd.DataFrame, column: str, spec: str) -> str:
    """Give the range of the random sets that have no target head, since `p` counts all."""
    values = random[column][random["overlap"] == 0]
    if values.empty:
        return f"Each of the {len(random)} random sets shares a head with them."
    return (
        f"The {len(values)} of {len(random)} random sets that share no head with them give "
        f"{values.min():{spec}} to {values.max():{spec}}."
    )


def _excludes_zero(row: Mapping[str, float] | pd.Series, name: str) -> bool:
    return bool(row[f"{name}_low"] > 0 or row[f"{name}_high"] < 0)


def _get_tested_conditions(study: Study) -> tuple[pd.Series, pd.DataFrame]:
    """Return the target's row and the random sets' rows for `study.k` heads."""
    rows = study.conditions[study.conditions["k"] == study.k]
    return rows[rows["kind"] == "target"].iloc[0], rows[rows["kind"] == "random"]


def _compute_p_value(
    study: Study, target: pd.Series, random: pd.DataFrame
) -> tuple[float | None, str]:
    """Rank `target` among the `random` sets, and return p with the clause that interprets it."""
    measure = study.measure
    if measure == "change":
        effect, random_effects = abs(target[measure]), random[measure].abs()
        clause = "which is {} than random heads in the same layers do"
    else:
        gap = measure.removesuffix("_change")
        if not _excludes_zero(study.baseline, gap):
            baseline = format_estimate(study.baseline, gap)
            return None, f"which is untested: the baseline gap of {baseline} is not clear"
        toward_zero = -np.sign(study.baseline[gap])
        effect, random_effects = toward_zero * target[measure], toward_zero * random[measure]
        if not (effect > 0 and _excludes_zero(target, measure)):
            # Noise that happens to exceed the other sets' noise is no reduction of the gap.
            return 1.0, "which is no clear reduction of it (p = 1)"
        clause = "which removes {} of it than random heads in the same layers do"
    p = (1 + int((~(random_effects < effect)).sum())) / (1 + len(random))
    if 1 / (1 + len(random)) > ALPHA:
        clause = f"and {len(random)} matched random sets are too few for a significant result"
    return p, f"{clause.format('more' if p <= ALPHA else 'no more')} (p = {p:.2g})"
