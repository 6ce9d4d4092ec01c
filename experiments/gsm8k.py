"""Shared code of the GSM8K experiments: the split, the features and a linear fit."""

import zlib
from functools import cached_property

import numpy as np

from experiments.common import summarize_aucs
from experiments.token_features import TokenFeatureCache
from spectral_lens.data.corpus import Corpus
from spectral_lens.stats.cross_validation import OutOfFoldPredictions, build_comparison_table
from spectral_lens.stats.design import Design
from spectral_lens.verify.rules import LinearRule
from spectral_lens.verify.training import EstimatorFactory

SCORING_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SOLUTIONS_PER_PROBLEM = 4


def is_held_out(group):
    return zlib.crc32(group.encode()) % 10 >= 8


def collect_prompt_hashes(rows, features):
    """Return each prompt's hash with and without its trailing newline, since the two differ."""
    stripped = Corpus.from_input(rows.assign(prompt=rows["prompt"].str.strip()))
    return {*features.texts["prompt_hash"], *stripped.compute_text_metadata()["prompt_hash"]}


class Gsm8kDataset:
    """GSM8K's solutions and their features, split by problem.

    `development` and `held_out` are row indices. Features and hyperparameters were selected on
    `development` only.
    """

    def __init__(self, config):
        rows = config.load_corpus("gsm8k")
        self.rows = rows.assign(held_out=rows["group"].map(is_held_out))
        self.development = np.flatnonzero(~self.rows["held_out"])
        self.held_out = np.flatnonzero(self.rows["held_out"])
        self.token_cache = TokenFeatureCache(config, "gsm8k", self.rows)
        self.features, self.baseline_features = self.token_cache.pool_texts()
        self.design = Design.from_texts(self.features.texts)

    @cached_property
    def development_rule(self):
        return self.fit_rule(self.development)[0]

    def fit_rule(self, indices, initial_rule=None):
        """Return the rule that `calibrate` fits on these rows, and its threshold in log-odds."""
        estimator = self._default_estimator
        if initial_rule is not None:
            estimator = self._build_estimator(initial_rule)
        scorer = estimator.fit(estimator.values[indices], self.design[indices])
        rule = LinearRule.from_fit(scorer, self.features.names, log_moments=True)
        return rule, scorer.decision_threshold

    def score_rows(self, rule, indices):
        return rule.score(self.features.get_columns(rule.names)[indices])

    def compare_scorers(self, scores, indices):
        """Return a row of AUCs for each scorer in `scores`, with its difference from the first."""
        predictions = {name: OutOfFoldPredictions(score, score) for name, score in scores.items()}
        return summarize_aucs(build_comparison_table(predictions, self.design[indices], seed=0))

    @cached_property
    def _default_estimator(self):
        return self._build_estimator(initial_rule=None)

    def _build_estimator(self, initial_rule):
        factory = EstimatorFactory(
            self.features, within_problem=False, seed=0, initial_rule=initial_rule
        )
        return factory.build_candidates("linear", balanced=False)["linear"]
