"""Select and fit a verifier's rule, and cross-validate it against the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.special import expit
from scipy.stats import norm
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer

from spectral_lens.config import CalibrationMethod
from spectral_lens.data.values import to_json_compatible
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.identifiers import Feature
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.metrics import is_confidence, is_token_mean
from spectral_lens.stats.array_ops import Matrix
from spectral_lens.stats.bootstrap import has_rare_class
from spectral_lens.stats.confounds import compute_conditional_z, fit_stump_beyond_length
from spectral_lens.stats.cross_validation import (
    EstimatorSpec,
    OutOfFoldPredictions,
    Scorer,
    build_baselines,
    build_comparison_table,
    build_majority_baseline,
    fit_increasing_stump,
    make_stump_fitter,
    predict_out_of_fold,
)
from spectral_lens.stats.design import FOLD_COUNT, Design, Folds, RowIndices, read_labels
from spectral_lens.stats.effect_sizes import compute_auc
from spectral_lens.stats.linear import LinearScorer
from spectral_lens.stats.ridge import PriorVariance, fit_linear_scorer, fit_platt_scaling
from spectral_lens.stats.summaries import ValidationSummary, list_design_notes
from spectral_lens.stats.thresholds import DecisionStump
from spectral_lens.verify.rules import LinearRule, StepProbe, ThresholdRule, apply_log_scale
from spectral_lens.verify.scorers import CONFIDENCE_RULE
from spectral_lens.verify.verifier import Verifier

FeatureMask = Bool[np.ndarray, " feature"]
Estimators = dict[str, EstimatorSpec]
PredictionsByName = dict[str, OutOfFoldPredictions]

_CONFIDENCE_FRACTIONS = (0.4, 0.7)  # of the prior variance; the spectral features get the rest
_LEARNING_CURVE_SIZES = (50, 200)
_PRIOR_Z_MARGIN = 2.0  # by which a threshold must beat a linear fit that has a prior
_MIN_LABELS_TO_REFUTE = 200
_MAX_THRESHOLD_LOG_ODDS = 15.0  # beyond this, probabilities round to the decision threshold

_UNFITTED_BASELINES = {
    "log-probability": "logprob",
    "token entropy": "low_entropy",
    "DeepConf": "deepconf",
    "self-certainty": "self_certainty",
}
_LINEAR_BASELINES = {
    "hidden-state probe": "probe",
    "LLM-Check": "llm_check",
    "LapEigvals": "lap_eigvals",
    "Lookback Lens": "lookback",
}


class VerifierTrainer:
    """Fits a verifier to one feature matrix.

    Attributes:
        train_rows: The rows that the final rule is fitted on.
        inner: The folds of `train_rows`, which select the method.
        outer: The split that gives the reported results: the holdout, or else `inner`.
    """

    def __init__(
        self,
        features: FeatureMatrix,
        label: str,
        holdout: str | None,
        within_problem: bool,
        seed: int,
        initial_verifier: Verifier | None,
    ) -> None:
        self.features = features
        self.within_problem = within_problem
        self.seed = seed
        self.initial_verifier = initial_verifier
        initial_rule = None if initial_verifier is None else initial_verifier.rule
        assert not isinstance(initial_rule, ThresholdRule)
        self.factory = EstimatorFactory(features, within_problem, seed, initial_rule)
        self.design = Design.from_texts(features.texts, label, features.values)
        self.notes = list_design_notes(self.design)
        rows, test_rows = np.arange(len(self.design)), None
        if holdout:
            rows, test_rows = self._split_holdout(holdout)
        self.train_rows = rows

        self.train_design = self.design[rows]
        self.train_design.require_folds()
        if within_problem and self.train_design.mixed_problems.problem_count < FOLD_COUNT:
            raise ParameterError(
                Argument("purpose", "rerank"),
                f" needs at least {FOLD_COUNT} groups with both valid and invalid texts; got "
                f"{self.train_design.mixed_problems.problem_count}",
            )
        folds = [(rows[train], rows[test]) for train, test in self.train_design.split_folds(seed)]
        self.inner = self.outer = CrossValidator(self.design, folds, within_problem, seed)
        if test_rows is not None:
            self.outer = replace(self.inner, folds=[(rows, test_rows)])

    def fit_verifier(
        self, method: CalibrationMethod, extra_baselines: Estimators, fields: Mapping[str, object]
    ) -> Verifier:
        """Fit by `method`, and evaluate the result against the baselines.

        Args:
            method: With `"auto"`, the inner folds select the linear or the threshold rule.
            extra_baselines: Baselines to report beside the model-free ones.
            fields: The verifier's `provenance` and `purpose`, and optionally its first `notes`.
        """
        candidates = self.factory.build_candidates(method, has_rare_class(self.train_design.valid))
        inner_predictions = self.inner.predict_all(candidates)
        selected = self._select_method(inner_predictions)
        estimators = {selected: candidates[selected]} | candidates
        estimators |= self.factory.build_partial_estimators(bool(extra_baselines))
        estimators |= build_baselines(self.design, self.within_problem, self.seed) | extra_baselines
        if not self.within_problem:
            estimators["majority"] = build_majority_baseline(self.design)
        cached = inner_predictions if self.outer is self.inner else {}
        predictions = self.outer.predict_all(estimators, cached)
        summary = ValidationSummary(
            method=selected,
            p=self._compute_p_value(predictions[selected], method_count=len(candidates)),
            comparison_table=self.outer.compare_predictions(predictions),
            design=self.design[self.outer.test_rows],
            within=self.within_problem,
        )
        tables = [summary.comparison_table.assign(labels=len(self.train_rows))]
        if extra_baselines:
            tables += self.outer.compute_learning_curve(estimators)

        rule, decision_threshold = self._fit_rule(candidates[selected], inner_predictions[selected])
        fitted_fields = {
            "method": selected,
            "verdict": summary.format_summary(),
            "beyond_length": summary.beyond_length,
            "p_beyond_length": summary.p,
            "controlled_for": self.design.controlled_for,
            "notes": [*to_json_compatible(fields.get("notes", [])), *self.notes],
            "n_texts": len(self.train_rows),
            "valid_share": float(self.train_design.valid.mean()),
            "out_of_sample": to_json_compatible(pd.concat(tables)),
            "length_rule": self._fit_length_rule(),
            "rule": rule,
            "cut": decision_threshold,
            "is_vouched_for": self._inherits_validation(summary),
            "steps": self._fit_step_rule(summary, predictions),
        }
        verifier = Verifier.model_validate({**fields, **fitted_fields})
        scores = {name: predicted.score for name, predicted in predictions.items()}
        verifier._scores = pd.DataFrame(
            scores, self.features.texts["id"].iloc[self.outer.test_rows]
        )
        return verifier

    def _split_holdout(self, holdout: str) -> tuple[RowIndices, RowIndices]:
        """Return the training rows, and the held-out rows that duplicate none of them."""
        is_test = read_labels(self.features.texts, holdout)
        problem = self.design.problem
        if is_test.all() or not is_test.any() or np.isin(problem[is_test], problem[~is_test]).any():
            raise ParameterError(
                Argument("holdout", holdout),
                " must be true for some problems but not all, and for all texts of each",
            )
        is_leaked = is_test & np.isin(self.design.group, self.design.group[~is_test])
        if is_leaked.any():
            example = self.features.texts["id"][is_leaked].tolist()[0]
            cause = (
                f"{is_leaked.sum()} of {is_test.sum()} held-out texts, such as {example!r}, are "
                "from problems that repeat a fitted prompt, text or feature row"
            )
            if is_leaked.sum() == is_test.sum():
                raise ParameterError(Argument("holdout", holdout), f" holds nothing out: {cause}")
            self.notes.append(f"{cause}. They are left out of the figures.")
        return np.flatnonzero(~is_test), np.flatnonzero(is_test & ~is_leaked)

    def _select_method(self, predictions: PredictionsByName) -> str:
        """Select the method with the largest z-score beyond length."""
        z_scores = {name: self.inner.compute_z(value) for name, value in predictions.items()}
        if "linear" in z_scores and self.factory.prior is not None:
            z_scores["linear"] += _PRIOR_Z_MARGIN
        return max(z_scores, key=z_scores.__getitem__)

    def _inherits_validation(self, summary: ValidationSummary) -> bool:
        """Trust the initial verifier's validation, where a test on few labels has little power."""
        if self.initial_verifier is None or not self.initial_verifier.is_trusted:
            return False
        is_above_chance = summary.p < 0.5
        return is_above_chance and len(self.train_rows) < _MIN_LABELS_TO_REFUTE

    def _compute_p_value(self, predictions: OutOfFoldPredictions, method_count: int) -> float:
        z = self.outer.compute_z(predictions)
        if self.outer is not self.inner:
            return float(norm.sf(z))
        # Folds share their training rows, which can double the variance of z under the null.
        return min(1.0, method_count * float(norm.sf(z / 2**0.5)))

    def _fit_estimator(self, estimator: EstimatorSpec) -> Scorer:
        return estimator.fit(estimator.values[self.train_rows], self.train_design)

    def _fit_rule(
        self, estimator: EstimatorSpec, predictions: OutOfFoldPredictions
    ) -> tuple[LinearRule | ThresholdRule, float]:
        """Fit the final rule. Return it with its decision threshold, as a probability."""
        fit = self._fit_estimator(estimator)
        names = self.features.names
        if isinstance(fit, LinearScorer):
            rule = LinearRule.from_fit(fit, names, log_moments=True)
            return rule, float(expit(fit.decision_threshold))
        assert isinstance(fit, DecisionStump)
        if self.within_problem:
            return _build_threshold_rule(fit, names[fit.column]), 0.5
        valid = self.train_design.valid
        slope, intercept = fit_platt_scaling(predictions.score, valid, fit_intercept=True)
        bias = slope * fit.decision_threshold + intercept
        bias = float(np.clip(bias, -_MAX_THRESHOLD_LOG_ODDS, _MAX_THRESHOLD_LOG_ODDS))
        return _build_threshold_rule(fit, names[fit.column], slope, bias), float(expit(bias))

    def _fit_length_rule(self) -> ThresholdRule:
        fitter = make_stump_fitter(self.within_problem, self.seed)
        fit = self._fit_estimator(EstimatorSpec(fitter, self.design.lengths[:, :1]))
        assert isinstance(fit, DecisionStump)
        return _build_threshold_rule(fit, Feature("n_tokens", 0))

    def _fit_step_rule(
        self, summary: ValidationSummary, predictions: PredictionsByName
    ) -> LinearRule | StepProbe | None:
        """Keep a warm start's probe, or fit the per-head moments that decompose by token."""
        if self.initial_verifier and isinstance(self.initial_verifier.steps, StepProbe):
            return self.initial_verifier.steps
        names = [
            name
            for name in self.features.names
            if is_token_mean(name.metric) and name.head is not None
        ]
        if not names or not _should_fit_steps(summary, predictions):
            return None
        values = self.features.get_columns(names)[self.train_rows]
        fit = fit_linear_scorer(values, self.train_design, self.within_problem)
        return LinearRule.from_fit(fit, names, log_moments=False)


@dataclass(frozen=True)
class EstimatorFactory:
    """Builds the estimators on one matrix of spectral and confidence features.

    Attributes:
        within_problem: Whether they are fitted to rank the texts of each problem.
        seed: Breaks ties among features.
        initial_rule: The rule of a warm start.
    """

    features: FeatureMatrix
    within_problem: bool
    seed: int
    initial_rule: LinearRule | None

    def build_candidates(self, method: CalibrationMethod, balanced: bool) -> Estimators:
        """Build the estimators that the verifier's rule is selected from."""
        values = self.features.values
        estimators = {}
        if method in ("auto", "linear"):
            estimators["linear"] = self._build_linear(self._list_prior_variances(), self.prior)
        if method == "threshold" or (method == "auto" and self.initial_rule is None):
            fit = partial(fit_stump_beyond_length, within=self.within_problem)
            estimators["threshold"] = EstimatorSpec(fit, values)
        if method == "paper":
            fit = make_stump_fitter(self.within_problem, self.seed, balanced)
            estimators["paper"] = EstimatorSpec(fit, values)
        return estimators

    def build_partial_estimators(self, with_baselines: bool) -> Estimators:
        """Build the estimators that use no labels, or only one block of features."""
        estimators = {}
        label_free = CONFIDENCE_RULE.map_to_columns(self.features.names)
        if self.initial_rule is not None and self.prior is not None:
            estimators["its start"] = self._build_fixed(self.prior)
        if label_free is not None:
            estimators["no labels"] = self._build_fixed(label_free)
        mask = self._confidence_mask
        if mask.any() and not mask.all():
            estimators["confidence alone"] = self._build_linear([_normalize_mask(mask)], label_free)
            if with_baselines:
                estimators["spectral alone"] = self._build_linear([_normalize_mask(~mask)], None)
        return estimators

    @cached_property
    def prior(self) -> LinearScorer | None:
        """The linear scorer before any label is seen."""
        return (self.initial_rule or CONFIDENCE_RULE).map_to_columns(self.features.names)

    @cached_property
    def _log_values(self) -> Matrix:
        return apply_log_scale(self.features.values, self.features.names)

    @cached_property
    def _confidence_mask(self) -> FeatureMask:
        return np.array([is_confidence(name.metric) for name in self.features.names])

    def _build_linear(
        self, variances: list[PriorVariance], prior: LinearScorer | None
    ) -> EstimatorSpec:
        fit = partial(
            fit_linear_scorer,
            within=self.within_problem,
            prior_variances=variances,
            initial_scorer=prior,
        )
        return EstimatorSpec(fit, self._log_values)

    def _build_fixed(self, scorer: LinearScorer) -> EstimatorSpec:
        return EstimatorSpec(fit_increasing_stump, scorer.score(self._log_values)[:, None])

    def _list_prior_variances(self) -> list[PriorVariance]:
        """List the weightings of the feature blocks that cross-validation selects from."""
        confidence = _normalize_mask(self._confidence_mask)
        spectral = _normalize_mask(~self._confidence_mask)
        variances = [block for block in (confidence, spectral) if block.any()]
        if len(variances) == 2:
            variances[1:] = [
                fraction * confidence + (1 - fraction) * spectral
                for fraction in _CONFIDENCE_FRACTIONS
            ]
        # Pooling by numbers and lines helps on arithmetic, and only adds noise on Lean.
        is_mean = np.array([is_token_mean(name.metric) for name in self.features.names])
        if is_mean.any() and not is_mean.all():
            variances.append(_normalize_mask(is_mean))
        return variances


@dataclass(frozen=True)
class CrossValidator:
    """Evaluates estimators on the same folds."""

    design: Design
    folds: Folds
    within_problem: bool
    seed: int

    @property
    def test_rows(self) -> RowIndices:
        return np.sort(np.concatenate([test for _, test in self.folds]))

    def predict_all(
        self, estimators: Estimators, cached: PredictionsByName | None = None
    ) -> PredictionsByName:
        """Predict `test_rows` with each estimator whose predictions are not `cached`."""
        predictions = dict(cached or {})
        for name, estimator in estimators.items():
            if name not in predictions:
                predicted = predict_out_of_fold(estimator, self.design, self.folds)
                predictions[name] = predicted[self.test_rows]
        return {name: predictions[name] for name in estimators}

    def compare_predictions(self, predictions: PredictionsByName) -> pd.DataFrame:
        design = self.design[self.test_rows]
        return build_comparison_table(predictions, design, self.seed, self.within_problem)

    def compute_z(self, predictions: OutOfFoldPredictions) -> float:
        """Compute the z-score of the association with the labels, after the control for size."""
        scores = predictions.score[:, None]
        design = self.design[self.test_rows]
        return float(compute_conditional_z(scores, design, self.within_problem)[0])

    def compute_learning_curve(self, estimators: Estimators) -> list[pd.DataFrame]:
        """Compare `estimators` on subsamples of each training fold, with one table per size."""
        tables = []
        for size in _LEARNING_CURVE_SIZES:
            if size < min(len(train) for train, _ in self.folds):
                rng = np.random.default_rng([self.seed, size])
                folds = [
                    (train[self.design[train].sample_training_rows(size, rng)[0]], test)
                    for train, test in self.folds
                ]
                predictions = replace(self, folds=folds).predict_all(estimators)
                tables.append(self.compare_predictions(predictions).assign(labels=size))
        return tables


def build_model_baselines(
    values: Matrix,
    extras: Mapping[str, Float[np.ndarray, "text ..."]],
    texts: Sequence[str],
    within_problem: bool,
    seed: int,
) -> Estimators:
    """Build a random forest on `values`, and with the reducers' `extras` the other baselines."""
    estimators = {"random forest": EstimatorSpec(partial(_RandomForest.fit, seed=seed), values)}
    if not extras:
        return estimators

    matrices = {name: rows.reshape(len(rows), -1) for name, rows in extras.items()}
    fit_linear = partial(fit_linear_scorer, within=within_problem)
    for title, name in _UNFITTED_BASELINES.items():
        estimators[title] = EstimatorSpec(fit_increasing_stump, matrices[name])
    # The vocabulary is the most frequent n-grams of all the texts, and depends on no label.
    tfidf = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), max_features=5000, lowercase=False)
    ngrams = sparse.csr_array(tfidf.fit_transform(texts), dtype=np.float32).toarray()
    estimators["character n-grams"] = EstimatorSpec(fit_linear, ngrams)
    for title, name in _LINEAR_BASELINES.items():
        if name in matrices:
            estimators[title] = EstimatorSpec(fit_linear, matrices[name])
    return estimators


@dataclass(frozen=True)
class _RandomForest:
    trees: RandomForestClassifier
    decision_threshold: float

    @staticmethod
    def fit(values: Matrix, design: Design, seed: int) -> "_RandomForest":
        trees = RandomForestClassifier(200, min_samples_leaf=5, n_jobs=-1, random_state=seed)
        return _RandomForest(trees.fit(values, design.valid), float(design.valid.mean()))

    def score(self, values: Matrix) -> Float[np.ndarray, " text"]:
        return np.asarray(self.trees.predict_proba(values)) @ self.trees.classes_


def _normalize_mask(mask: FeatureMask) -> PriorVariance:
    """Divide a total prior variance of 1 evenly among the features in `mask`."""
    return mask / max(1, mask.sum())


def _should_fit_steps(summary: ValidationSummary, predictions: PredictionsByName) -> bool:
    """Return false if confidence has half the signal or more: it then locates errors better."""
    if "no labels" not in predictions:
        return True
    design = summary.design
    scores = np.column_stack([predictions[summary.method].score, predictions["no labels"].score])
    fitted_gain, label_free_gain = compute_auc(scores, design.valid, design.length_deciles) - 0.5
    return summary.beyond_length and not label_free_gain >= fitted_gain / 2


def _build_threshold_rule(
    stump: DecisionStump, name: Feature, slope: float = 1.0, bias: float = 0.0
) -> ThresholdRule:
    return ThresholdRule(
        feature=str(name),
        threshold=stump.threshold,
        valid_if="above" if stump.sign > 0 else "below",
        slope=slope / stump.spread,
        bias=bias,
    )
