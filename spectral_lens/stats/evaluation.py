"""The paper's analysis of a labelled table, with model-free baselines beside each result."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd

from spectral_lens.data.source_tables import require_column
from spectral_lens.data.sources import register_inputs
from spectral_lens.identifiers import Feature
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.provenance import Metadata, get_metadata
from spectral_lens.results import PlottableResult
from spectral_lens.stats import cross_validation, protocols, summaries
from spectral_lens.stats.bootstrap import has_rare_class
from spectral_lens.stats.confounds import (
    IndependenceTestResult,
    fit_stump_beyond_length,
    run_independence_test,
)
from spectral_lens.stats.cross_validation import EstimatorSpec, OutOfFoldPredictions
from spectral_lens.stats.design import Design, encode_groups
from spectral_lens.stats.effect_sizes import compute_effect_sizes, compute_paired_effects
from spectral_lens.stats.thresholds import DecisionStump, fit_most_accurate_stump
from spectral_lens.storage.tables import read_table

EVALUATION_FORMAT_VERSION = 2


@dataclass(frozen=True, repr=False)
class Evaluation(PlottableResult):
    """The result of `evaluate`. It plots the best feature by class and length, and ROC curves.

    Attributes:
        verdict: The conclusion, and the variables that were controlled for.
        beyond_length: Whether a feature is significant after the control for size (and author),
            corrected for the search over features.
        p_beyond_length: That test's p-value.
        controlled_for: The counts in that control, and `author` if it was included.
        next_step: What to try after a null result.
        features: One row per feature. Its `accuracy` is in-sample.
        length: The same statistics for token count alone.
        headline: Out-of-fold measures with 95% intervals: the paper's nested cross-validation,
            the strongest feature given size, length alone, the majority class and, where the
            table allows, the counts, the author alone and the vote. `lead` is the first one's
            paired difference from each.
        protocols: Out-of-sample accuracy under the paper's other protocols, beside length's.
        sensitivity: In-sample accuracy as the best feature's threshold changes.
        strata: Out-of-fold accuracy by length, and by each requested column.
        correlations: Pearson correlations of the metrics at the best feature's layer and head.
        best: The feature that the paper's rule selects on all texts.
        strongest: The feature with the largest absolute z given size.
        texts: Each text's label, length and out-of-fold scores. `margin` is positive where the
            paper's rule predicts valid.
        notes: What was left out or assumed.
        data: The feature matrix, for plots.
        record: The table's provenance, if it has any.
    """

    verdict: str
    beyond_length: bool
    p_beyond_length: float
    controlled_for: list[str]
    next_step: str | None
    features: pd.DataFrame
    length: dict[str, float]
    headline: pd.DataFrame
    protocols: pd.DataFrame
    sensitivity: pd.DataFrame
    strata: pd.DataFrame
    correlations: pd.DataFrame
    best: Feature
    strongest: Feature
    texts: pd.DataFrame
    notes: list[str]
    data: FeatureMatrix
    record: Metadata

    def __repr__(self) -> str:
        return f"Evaluation({self.verdict!r})"

    def to_dict(self) -> dict[str, object]:
        """Return all fields but `texts` and `data`, as strict JSON types. NaN becomes None."""
        names = [field.name for field in fields(self) if field.name not in ("texts", "data")]
        in_sample = ["features.accuracy", "length.accuracy"]
        return self._build_summary(EVALUATION_FORMAT_VERSION, names, in_sample=in_sample)

    def save(self, path: str | Path) -> None:
        """Write `to_dict` as a JSON file."""
        self._save_summary(self.to_dict(), path)


def evaluate(
    table: pd.DataFrame | str | Path,
    label: str = "label",
    *,
    metrics: Sequence[str] | None = None,
    strata: Sequence[str] = (),
    transfer: pd.DataFrame | str | Path | None = None,
    seed: int = 0,
) -> Evaluation:
    """Test whether any feature separates valid from invalid texts, after controlling for size.

    Args:
        table: One row per text and layer (and head), with `id`, `n_tokens`, `layer`, metrics
            and a label. `group`, `author`, `vote`, `n_prompt`, `n_lines` and `n_characters` are
            used where they exist.
        label: The label's column. Texts that could not be graded are left out, with a note.
        metrics: The metric columns. By default, the known ones and any number that varies
            between a text's rows.
        strata: Columns to stratify the results by, besides length.
        transfer: Another labelled table, on which to test this one's threshold.
        seed: The seed of the folds, the bootstrap and the test.
    """
    frame = read_table(table)
    require_column(frame.columns, label, "; name the column that holds the labels")
    unfiltered, notes = FeatureMatrix.from_table(frame, metrics).drop_ungraded(label)
    data, feature_notes = unfiltered.drop_unusable()
    notes += feature_notes
    design = Design.from_texts(data.texts, label, data.values)
    design.require_folds()
    missing_value_notes = summaries.describe_missing_values(unfiltered)
    del unfiltered

    evaluator = _Evaluator(data, design, seed)
    accuracies = evaluator.protocols.run_all(data.values)
    if transfer is not None:
        target = FeatureMatrix.from_table(read_table(transfer), [evaluator.best.metric])
        target, ungraded_notes = target.drop_ungraded(label)
        accuracies["transfer"] = evaluator.compute_transfer_accuracies(target, label)
        notes += [f"Transfer table: {note}" for note in ungraded_notes]
        notes += summaries.describe_transfer_overlap(data.texts, target.texts)

    test = run_independence_test(data.values, design, seed)
    strongest = data.names[np.abs(test.z).argmax()]
    predictions = evaluator.cross_validate()
    headline = cross_validation.build_comparison_table(predictions, design, seed)
    summary = summaries.EvaluationSummary(test, strongest, design, headline, missing_value_notes)
    scores = {name: scorer.score for name, scorer in predictions.items() if name != "majority"}
    result = Evaluation(
        verdict=summary.format_summary(),
        beyond_length=test.is_significant,
        p_beyond_length=float(test.p.min()),
        controlled_for=design.controlled_for,
        next_step=summary.suggest_next_step(),
        features=evaluator.tabulate_features(test),
        length=compute_effect_sizes(design.lengths[:, :1], design, seed).to_dict("records")[0],
        headline=headline,
        protocols=pd.DataFrame([{"protocol": name} | row for name, row in accuracies.items()]),
        sensitivity=protocols.compute_threshold_sensitivity(data.values, design, evaluator.stump),
        strata=evaluator.tabulate_strata(strata, predictions),
        correlations=evaluator.correlate_metrics(),
        best=evaluator.best,
        strongest=strongest,
        texts=data.texts[["id", "n_tokens"]].assign(
            valid=design.valid, **scores, margin=predictions["paper"].margin
        ),
        notes=notes + missing_value_notes + summaries.list_design_notes(design),
        data=data,
        record=get_metadata(frame),
    )
    return register_inputs(result, table, transfer)


class _Evaluator:
    """A labelled table, its folds, and the stump that the paper's rule fits on all of it."""

    def __init__(self, data: FeatureMatrix, design: Design, seed: int) -> None:
        self.data = data
        self.design = design
        self.seed = seed
        self.folds = design.split_folds(seed)
        self.balanced = has_rare_class(design.valid)  # otherwise plain accuracy, as in the paper
        self.protocols = protocols.Protocols(design, self.folds, seed, self.balanced)
        self.stump = fit_most_accurate_stump(data.values, design, seed, self.balanced)
        self.best = data.names[self.stump.column]

    def cross_validate(self) -> dict[str, OutOfFoldPredictions]:
        fit_stump = cross_validation.make_stump_fitter(False, self.seed, self.balanced)
        estimators = {
            "paper": EstimatorSpec(fit_stump, self.data.values),
            "after_length": EstimatorSpec(fit_stump_beyond_length, self.data.values),
            **cross_validation.build_baselines(self.design, within=False, seed=self.seed),
            "majority": cross_validation.build_majority_baseline(self.design),
        }
        # Its accuracy is compared with that of the paper's rule, so it has the same objective.
        estimators["length"] = EstimatorSpec(fit_stump, self.design.lengths)
        return {
            name: cross_validation.predict_out_of_fold(estimator, self.design, self.folds)
            for name, estimator in estimators.items()
        }

    def tabulate_features(self, test: IndependenceTestResult) -> pd.DataFrame:
        values, texts = self.data.values, self.data.texts
        names = pd.DataFrame(self.data.names).dropna(axis=1, how="all")
        table = pd.concat([names, compute_effect_sizes(values, self.design, self.seed)], axis=1)
        pair = encode_groups(texts, "pair") if "pair" in texts else self.design.problem
        paired_effects = compute_paired_effects(values, self.design.valid, pair)
        return table.assign(z_beyond_length=test.z, p_beyond_length=test.p, **paired_effects)

    def compute_transfer_accuracies(self, target: FeatureMatrix, label: str) -> dict[str, float]:
        """Apply the fitted stump and the length baseline, unchanged, to `target`."""
        design = Design.from_texts(target.texts, label)
        feature = target.get_columns([self.best])[:, 0].astype(float)
        predictions = self.stump.sign * (feature - self.stump.threshold) > 0
        length_stump = DecisionStump.fit(self.design.lengths, self.design.valid, 0, self.balanced)
        length_split = length_stump.predict_labels(design.lengths), design.valid
        return protocols.average_accuracies([(predictions, design.valid)], [length_split])

    def tabulate_strata(
        self, columns: Sequence[str], predictions: dict[str, OutOfFoldPredictions]
    ) -> pd.DataFrame:
        texts = self.data.texts
        feature = self.data.values[:, self.stump.column]
        labels = {
            "accuracy": predictions["paper"].prediction,
            "length_accuracy": predictions["length"].prediction,
        }
        tables = {}
        for name in "n_tokens", *([columns] if isinstance(columns, str) else columns):
            column = texts[require_column(texts.columns, name)]
            tables[name] = protocols.compute_stratum_accuracies(
                column, feature, self.design, labels
            )
        return pd.concat(tables, names=["column"]).reset_index(0).reset_index(drop=True)

    def correlate_metrics(self) -> pd.DataFrame:
        location = self.best.layer, self.best.head
        names = [name for name in self.data.names if (name.layer, name.head) == location]
        values = pd.DataFrame(self.data.get_columns(names), columns=[name.metric for name in names])
        return values.corr().rename_axis("metric").reset_index()
