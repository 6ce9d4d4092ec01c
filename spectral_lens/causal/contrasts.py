"""The statistics that an intervention changes: a feature's mean, and its gap between classes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from spectral_lens.causal.pairs import MinimalPairs, select_texts
from spectral_lens.causal.readout import FeatureValues
from spectral_lens.causal.sweep import Sweep, SweepResult
from spectral_lens.data.corpus import Corpus
from spectral_lens.errors import check_seed
from spectral_lens.stats.bootstrap import (
    BootstrapWeights,
    compute_intervals,
    sample_bootstrap_weights,
)
from spectral_lens.stats.controls import build_control_basis, compute_residuals
from spectral_lens.stats.design import Codes, Design, find_independent_groups, read_labels
from spectral_lens.stats.effect_sizes import compute_cohens_d, compute_matched_d

Replicates = Float[np.ndarray, "replicate feature"]

_MIN_CLASS_SIZE = 4  # For a descriptive Cohen's d. A test needs more.


@dataclass(frozen=True)
class Contrast:
    """One set of bootstrap replicates, shared by the baseline and every intervention.

    Attributes:
        weights: The first replicate is the sample itself.
        design: The labels, if both classes have enough texts.
    """

    weights: BootstrapWeights
    design: Design | None = None
    pairs: MinimalPairs | None = None

    @staticmethod
    def from_sweep(sweep: Sweep, seed: int) -> "Contrast":
        corpus, texts = sweep.corpus, sweep.plan.texts
        frame = corpus.frame.assign(**corpus.compute_text_metadata(), n_tokens=[*map(len, texts)])
        if corpus.has_prompts:
            frame["n_prompt"] = [text.start for text in texts]
        weights = sample_bootstrap_weights(get_group_codes(corpus), seed)
        has_labels = "label" in frame and frame["label"].notna().any()
        if not has_labels or np.bincount(read_labels(frame), minlength=2).min() < _MIN_CLASS_SIZE:
            return Contrast(weights, pairs=sweep.pairs)
        design = Design.from_texts(frame)
        # Only unpaired texts can have too few groups of one class.
        if sweep.pairs is None and design.insufficient_data_reason:
            weights = sample_bootstrap_weights(design.group, seed, design.valid)
        return Contrast(weights, design, sweep.pairs)

    @property
    def measure(self) -> str:
        """The column that a study tests: the change in the best controlled statistic."""
        if self.pairs is not None:
            return "paired_gap_change"
        return "change" if self.design is None else "matched_gap_change"

    def match_rows(self) -> MinimalPairs | None:
        """Return the minimal pairs or, for other labelled texts, arbitrary cross-class pairs."""
        if self.pairs is not None or self.design is None:
            return self.pairs
        valid, invalid = np.flatnonzero(self.design.valid), np.flatnonzero(~self.design.valid)
        return MinimalPairs(valid[: len(invalid)], invalid[: len(valid)])

    def compute_difference(self, baseline: FeatureValues, ablated: FeatureValues) -> float:
        """Compute the tested gap or, without labels, the change, in the one feature's units."""
        if self.pairs is not None:
            return self.pairs.compute_gaps(baseline).mean()
        if self.design is None:
            return (ablated - baseline).mean()
        label = compute_residuals(self.design.valid[:, None], build_control_basis(self.design))
        return np.linalg.lstsq(label, baseline, rcond=None)[0].item()

    def compute_paired_gap(self, values: FeatureValues) -> Replicates:
        assert self.pairs is not None
        weights = self.weights[:, self.pairs.corrupted]
        return compute_replicate_means(self.pairs.compute_gaps(values), weights)

    @np.errstate(invalid="ignore")  # A replicate with one class has no gap.
    def compute_statistics(self, values: FeatureValues) -> dict[str, Replicates]:
        statistics = {"mean": compute_replicate_means(values, self.weights)}
        if self.design is not None:
            statistics["gap"] = compute_cohens_d(values, self.design.valid, self.weights)
            statistics["matched_gap"] = compute_matched_d(values, self.design, self.weights)
        if self.pairs is not None:
            statistics["paired_gap"] = self.compute_paired_gap(values)
        return statistics

    def tabulate_changes(self, result: SweepResult) -> pd.DataFrame:
        """Tabulate ablated minus baseline with paired intervals, by ablation and then feature."""
        ablated = result.outputs
        before = self.compute_statistics(result.baseline)
        before = {name: np.tile(replicates, len(ablated)) for name, replicates in before.items()}
        after = self.compute_statistics(np.concatenate(ablated, axis=1))
        changes = {
            "change" if name == "mean" else f"{name}_change": after[name] - before[name]
            for name in before
        }
        if self.pairs is not None:
            with np.errstate(invalid="ignore", divide="ignore"):
                changes["gap_left"] = after["paired_gap"] / before["paired_gap"]
        return tabulate_intervals(changes)


def compute_replicate_means(values: FeatureValues, weights: BootstrapWeights) -> Replicates:
    return weights @ values / weights.sum(1, keepdims=True)


def tabulate_intervals(statistics: dict[str, Replicates]) -> pd.DataFrame:
    """Tabulate each of `statistics` with its interval, in one row for each feature."""
    tables = [compute_intervals(replicates, name) for name, replicates in statistics.items()]
    return pd.concat(tables, axis=1)


def get_group_codes(corpus: Corpus) -> Codes:
    """Return each text's independent group, which a split or a replicate keeps whole."""
    return find_independent_groups(corpus.frame.assign(**corpus.compute_text_metadata()))


def split_by_group(corpus: Corpus, text_count: int, seed: int) -> tuple[Corpus, Corpus]:
    """Split off random whole groups with about `text_count` texts. Neither part is empty."""
    groups = get_group_codes(corpus)
    ranks = np.random.default_rng(check_seed(seed)).permutation(groups.max() + 1)[groups]
    last_rank = min(np.sort(ranks)[max(1, text_count) - 1], groups.max() - 1)
    return select_texts(corpus, ranks <= last_rank), select_texts(corpus, ranks > last_rank)
