"""`audit`: the agreement between a verifier's predictions and a compiler's labels."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from spectral_lens.data.grading import select_graded
from spectral_lens.data.source_tables import require_column
from spectral_lens.data.sources import register_inputs
from spectral_lens.data.values import is_missing
from spectral_lens.results import PlottableResult
from spectral_lens.stats.array_ops import Labels, Vector
from spectral_lens.stats.bootstrap import (
    BootstrapWeights,
    Replicates,
    compute_interval,
    compute_weighted_mean,
    iter_bootstrap_weights,
    mask_if_too_few_groups,
)
from spectral_lens.stats.cross_validation import build_baselines, predict_out_of_fold
from spectral_lens.stats.design import Design, RowIndices, read_labels
from spectral_lens.stats.effect_sizes import WeightedAuc
from spectral_lens.stats.summaries import format_baseline_values
from spectral_lens.verify.verifier import Verifier

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Audit(PlottableResult):
    """The result of `audit`. It plots the mean score for each of the compiler's reasons.

    Attributes:
        summary: The finding, in a sentence or two.
        kappa: Cohen's kappa with the labels, for the `verifier`, for its stored rule on `length`
            and, where the columns allow, for the `counts`, the `author` and the `vote`, which are
            cross-validated on these labels. Each has a 95% interval, as in `verifier_low`.
        by_reason: For each of the compiler's reasons: the mean score, the fraction predicted
            valid, the mean length, and the AUC of accepted proofs against these (chance is 0.5).
        disagreements: The texts whose prediction differs from the label, the most confident first.
    """

    summary: str
    kappa: dict[str, float]
    by_reason: pd.DataFrame
    disagreements: pd.DataFrame

    def __repr__(self) -> str:
        return f"Audit({self.summary!r})"

    def to_dict(self) -> dict[str, object]:
        """Return every field as strict JSON types. NaN becomes None."""
        rows = self.disagreements.to_json(  # passthrough columns may hold dates or any object
            orient="records", double_precision=15, date_format="iso", default_handler=str
        )
        names = ["summary", "kappa", "by_reason"]
        return self._build_summary(FORMAT_VERSION, names, disagreements=json.loads(rows))

    def save(self, path: str | Path) -> None:
        """Write `to_dict` as a JSON file."""
        self._save_summary(self.to_dict(), path)


def audit(scores: pd.DataFrame, verifier: Verifier, *, seed: int = 0) -> Audit:
    """Compare a verifier's predictions with the labels, which are not modified.

    Args:
        scores: The result of `Verifier.verify`, with a `label` column and perhaps a `reason`.
            Texts that could not be graded are excluded, and the summary counts them.
        verifier: The verifier that gave those scores.
        seed: The seed of the folds and the intervals.
    """
    for name in "score", "valid", "note":
        require_column(scores.columns, name, "; is this the result of `verify`?")
    is_graded, notes = select_graded(scores)
    graded = scores[is_graded]
    scored = graded[graded["note"].map(is_missing).astype(bool)].reset_index(drop=True)
    if scored.empty:
        raise ValueError("no text is long enough to have a score")
    design = Design.from_labels(scored, read_labels(scored))
    predicted = read_labels(scored, "valid")
    predictions = {"verifier": predicted} | _predict_baselines(design, verifier, seed)
    kappa = _estimate_kappas(predictions, design, seed)
    disagreements = _sort_by_margin(scored[predicted != design.valid], verifier.cut)

    sentences = [
        f"The verifier and the labels disagree on {len(disagreements)} of {len(scored)} texts: "
        f"{_describe_agreement(kappa, design)}"
    ]
    if len(scored) < len(graded):
        sentences.append(f"{len(graded) - len(scored)} more are too short to score.")
    by_reason = _summarize_by_reason(scored, predicted, design, seed)
    result = Audit(" ".join(sentences + notes), kappa, by_reason, disagreements)
    return register_inputs(result, scores)


def _predict_baselines(design: Design, verifier: Verifier, seed: int) -> dict[str, Labels]:
    predictions = {"length": verifier.length_rule.score(design.lengths[:, :1]) > 0}
    if design.can_cross_validate:
        folds = design.split_folds(seed)
        for name, baseline in build_baselines(design, within=False, seed=seed).items():
            if name not in predictions:
                predictions[name] = predict_out_of_fold(baseline, design, folds).prediction
    return predictions


def _estimate_kappas(predictions: dict[str, Labels], design: Design, seed: int) -> dict[str, float]:
    blocks = [
        [_compute_kappa(predicted, design.valid, weights) for predicted in predictions.values()]
        for weights in design.iter_bootstrap_weights(seed)
    ]
    kappas = {}
    for name, replicates in zip(predictions, np.hstack(blocks), strict=True):
        kappas |= compute_interval(replicates, name)
    return kappas


@np.errstate(invalid="ignore", divide="ignore")
def _compute_kappa(predicted: Labels, label: Labels, weights: BootstrapWeights) -> Replicates:
    predicted_rate = compute_weighted_mean(predicted, weights)
    valid_rate = compute_weighted_mean(label, weights)
    chance = predicted_rate * valid_rate + (1 - predicted_rate) * (1 - valid_rate)
    return (compute_weighted_mean(predicted == label, weights) - chance) / (1 - chance)


def _describe_agreement(kappa: dict[str, float], design: Design) -> str:
    if design.valid.all() or not design.valid.any():
        label = "valid" if design.valid.all() else "invalid"
        return f"all are labelled {label}, so they cannot show agreement beyond chance."
    estimate = f"kappa is {kappa['verifier']:.2f}"
    baselines = format_baseline_values(kappa)
    if reason := design.insufficient_data_reason:
        return f"{estimate}, against {baselines}. There are too few for an interval: {reason}."
    interval = f"{kappa['verifier_low']:.2f} to {kappa['verifier_high']:.2f}"
    return f"{estimate} ({interval}), against {baselines}."


def _summarize_by_reason(
    scored: pd.DataFrame, predicted: Labels, design: Design, seed: int
) -> pd.DataFrame:
    reasons = scored.get("reason", pd.Series(np.where(design.valid, "accepted", "rejected")))
    score = scored["score"].to_numpy(float)
    table = []
    for reason, rows in scored.groupby(reasons.fillna("none")).indices.items():
        mean_score, auc = _bootstrap_reason(score, rows, design, seed)
        row = {"reason": reason, "n": len(rows), "n_tokens": design.lengths[rows, 0].mean()}
        row |= compute_interval(mean_score, "score")
        row["called_valid"] = predicted[rows].mean()
        table.append(row | compute_interval(auc, "auc"))
    return pd.DataFrame(table)


def _bootstrap_reason(
    score: Vector, rows: RowIndices, design: Design, seed: int
) -> tuple[Replicates, Replicates]:
    """Bootstrap the mean score of `rows`, and the AUC of all the valid texts against them."""
    compared = np.union1d(np.flatnonzero(design.valid), rows)
    valid = design.valid[compared]
    group = design.group[compared]
    reason_score = np.where(np.isin(compared, rows), score[compared], np.nan)
    weighted_auc = WeightedAuc(score[compared], valid, np.zeros(len(compared), dtype=int))
    blocks = [
        [compute_weighted_mean(reason_score, weights), weighted_auc.compute_replicates(weights)]
        for weights in iter_bootstrap_weights(group, seed)
    ]
    mean_score, auc = np.hstack(blocks)
    mean_score = mask_if_too_few_groups(mean_score, design.group[rows])
    return mean_score, mask_if_too_few_groups(auc, group, valid)


def _sort_by_margin(texts: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Sort by the score's distance from `threshold`, as a fraction of the way to 0 or 1."""
    texts = texts.drop(columns="note")
    if texts.empty:
        return texts
    distance = texts["score"] - threshold
    margin = np.maximum(distance / (1 - threshold), -distance / threshold)
    order = np.argsort(-margin.to_numpy(), kind="stable")
    return texts.iloc[order].dropna(axis=1, how="all").reset_index(drop=True)
