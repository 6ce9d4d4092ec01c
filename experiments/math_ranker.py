"""Evaluate the math ranker and its step probe, then fit them on all texts and save them."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import Ridge

import spectral_lens as sl
from experiments.common import ExperimentConfig, summarize_aucs
from experiments.gsm8k import SCORING_MODEL, collect_prompt_hashes, is_held_out
from experiments.restyling import restyle_steps
from experiments.step_probe import TokenTable
from experiments.token_features import TokenFeatureCache
from spectral_lens.data.values import to_json_compatible
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.stats.bootstrap import (
    compute_interval,
    compute_weighted_mean,
    sample_bootstrap_weights,
)
from spectral_lens.stats.confounds import compute_conditional_z
from spectral_lens.stats.cross_validation import OutOfFoldPredictions, build_comparison_table
from spectral_lens.stats.design import Design
from spectral_lens.stats.linear import standardize_features
from spectral_lens.stats.ridge import fit_linear_scorer
from spectral_lens.stats.summaries import ValidationSummary
from spectral_lens.verify.rules import LinearRule, apply_log_scale
from spectral_lens.verify.scorers import CONFIDENCE_RULE
from spectral_lens.verify.verifier import SHIPPED_DIRECTORY

PLAIN_PROBLEM_COUNT = 330
RESTYLED_PROBLEM_COUNT = 90
MATH_PROBLEM_COUNT = 15
MATH_FOLD_COUNT = 3
OFFSET_PENALTY = 0.1  # for each feature
FAMILY_PATTERNS = ["gpt|o1-", "claude", "gem", "Llama|Athene", "Qwen"]  # the rest are one family

MODEL_CARD = [
    "It ranks solutions to word problems and competition problems in English, and finds their "
    "first wrong step. HuggingFaceTB/SmolLM2-1.7B-Instruct (Apache-2.0) reads them as a chat.",
    "Its rule is that of gsm8k, plus an offset for competition problems, so that one threshold "
    "serves both kinds. It is not shown to rank better than gsm8k.",
    "It was fitted on solutions from github.com/dvlab-research/MR-GSM8K (MIT), whose annotators "
    "labelled their steps, and from github.com/WildEval/ZeroEval (Apache-2.0), labelled by their "
    "final answers.",
    "Its figures pool held-out word problems with a small, cross-validated sample of competition "
    "problems, on which it is much weaker. That sample has no step labels.",
    "Its scores are not probabilities. It is not for proofs, code or other languages.",
]


def sample_corpora(config):
    """Return the rows of each corpus. Held-out MATH problems are kept for a larger experiment."""
    words, math = config.load_corpus("step_labels"), config.load_corpus("math")
    word_order, math_order = (
        np.random.default_rng(0).permutation(sorted(rows["group"].unique()))
        for rows in (words, math)
    )
    words = words.assign(first_error=words["first_error"].astype(float), author="MR-GSM8K")
    plain, rest = np.split(word_order, [PLAIN_PROBLEM_COUNT])
    restyled = words[words["group"].isin(rest[:RESTYLED_PROBLEM_COUNT])]
    texts, lines = zip(*map(restyle_steps, restyled["text"], restyled["first_error"]), strict=True)
    development = [group for group in math_order if not is_held_out(group)]
    return {
        "step_labels": words[words["group"].isin(plain)],
        "restyled_steps": restyled.assign(text=texts, first_error=lines),
        "math": math[math["group"].isin(development[:MATH_PROBLEM_COUNT])],
    }


class MathDataset:
    """Word problems with step labels, and MATH problems with labels of whole texts."""

    def __init__(self, config):
        corpora = {name: x.reset_index(drop=True) for name, x in sample_corpora(config).items()}
        caches = [TokenFeatureCache(config, *item, with_residuals=True) for item in corpora.items()]
        self.rows = pd.concat(corpora.values(), ignore_index=True)
        self.is_math = self.rows["id"].isin(corpora["math"]["id"]).to_numpy()
        self.is_held_out = self.rows["group"].map(is_held_out).to_numpy()
        matrices, extras = zip(*(cache.pool_texts() for cache in caches), strict=True)
        texts = pd.concat([matrix.texts for matrix in matrices], ignore_index=True)
        self.features = FeatureMatrix(
            np.vstack([x.values for x in matrices]), matrices[0].names, texts
        )
        self.design = Design.from_texts(texts)
        self.mean_residuals = np.vstack([extra["probe"] for extra in extras])
        self.tokens = TokenTable(caches, self.rows, np.flatnonzero(~self.is_held_out))

    def score_texts(self, rule):
        return rule.score(self.features.get_columns(rule.names))

    def list_folds(self):
        """Test on held-out word problems, and on MATH by problem and by family of authors."""
        folds = [(~self.is_held_out, self.is_held_out)]
        problem = pd.factorize(self.rows["group"])[0] % MATH_FOLD_COUNT
        family = self.rows["author"].map(get_family).to_numpy()
        for fold, name in product(range(MATH_FOLD_COUNT), np.unique(family[self.is_math])):
            in_fold, in_family = self.is_math & (problem == fold), self.is_math & (family == name)
            folds.append((~self.is_held_out & ~in_fold & ~in_family, in_fold & in_family))
        return [tuple(map(np.flatnonzero, fold)) for fold in folds if fold[1].any()]


def get_family(author):
    return next((pattern for pattern in FAMILY_PATTERNS if re.search(pattern, author)), "other")


def fit_rule(dataset, initial_rule, indices):
    """Add a linear offset to `initial_rule`, which gives both kinds of problem one mean score.

    The model is less certain of hard problems, so their valid solutions score as invalid word
    problems do. Fitting the labels themselves ranked MATH worse than `initial_rule`.
    """
    names, scorer = initial_rule.names, initial_rule.linear
    values = apply_log_scale(dataset.features.get_columns(names)[indices], names)
    is_math, is_valid = dataset.is_math[indices], dataset.design.valid[indices]
    means = pd.Series(scorer.score(values)).groupby([is_math, is_valid]).mean()
    offset = means.loc[False].mean() - means.loc[True].mean()
    z_scores = standardize_features(values, scorer.center, scorer.scale).astype(np.float32)
    ridge = Ridge(OFFSET_PENALTY * len(names)).fit(z_scores, offset * is_math)
    weights, bias = scorer.weights + ridge.coef_, scorer.bias + float(ridge.intercept_)
    return LinearRule.from_fit(replace(scorer, weights=weights, bias=bias), names, log_moments=True)


def predict_texts(dataset, initial_rule):
    """Return each scorer's predictions. Those of the development word problems are in sample."""
    design = dataset.design
    baselines = {"hidden-state probe": dataset.mean_residuals, "counts": design.counts.logs}
    scores = {name: np.zeros(len(design)) for name in ("math", "gsm8k", "confidence", *baselines)}
    for fold, (train, test) in enumerate(dataset.list_folds()):
        test = test if fold else np.flatnonzero(~dataset.is_math)
        scores["math"][test] = dataset.score_texts(fit_rule(dataset, initial_rule, train))[test]
        for name, values in baselines.items():
            scorer = fit_linear_scorer(values[train], design[train], within=False)
            scores[name][test] = scorer.score(values[test])
    scores["gsm8k"] = dataset.score_texts(initial_rule)
    scores["confidence"] = dataset.score_texts(CONFIDENCE_RULE)
    return scores


def compare_texts(dataset, scores, is_selected):
    rows = np.flatnonzero(is_selected)
    predictions = {name: OutOfFoldPredictions(x, x)[rows] for name, x in scores.items()}
    return build_comparison_table(predictions, dataset.design[rows], seed=0)


def compute_step_accuracies(rows, is_accepted, suspect_lines, weights):
    """Return ProcessBench's accuracies on valid and on invalid texts, and their harmonic mean."""
    is_valid = rows["label"].to_numpy(bool)
    is_found = (1 - is_accepted) * (suspect_lines == rows["first_error"].to_numpy())
    right = compute_weighted_mean(np.where(is_valid, is_accepted, np.nan), weights)
    wrong = compute_weighted_mean(np.where(is_valid, np.nan, is_found), weights)
    return {"right": right, "wrong": wrong, "F1": 2 * right * wrong / (right + wrong + 1e-12)}


def select_threshold(dataset, scores, suspect_lines):
    """Maximize a smoothed F1 on the development word problems."""
    used = ~dataset.is_math & ~dataset.is_held_out
    rows, scores, weights = dataset.rows[used], scores[used], np.ones((1, used.sum()))

    def compute_f1(threshold):
        is_accepted = expit(8 * (scores - threshold) / scores.std())
        return compute_step_accuracies(rows, is_accepted, suspect_lines[used], weights)["F1"][0]

    return float(max(np.quantile(scores, np.linspace(0.2, 0.8, 61)), key=compute_f1))


def evaluate_steps(dataset, scores):
    """Return the held-out results of each pair of a verdict and a suspect line, and a threshold."""
    tokens, test = dataset.tokens, dataset.is_held_out
    blocks = {
        "probe": ["confidence", *tokens.layers],
        "probe with moments": ["confidence", *tokens.layers, "moments"],
        "confidence and moments": ["confidence", "moments"],
        "fitted confidence": ["confidence"],
    }
    suspects = {
        name: tokens.find_suspect_lines(tokens.fit_weights(names, np.flatnonzero(~test)))
        for name, names in blocks.items()
    }
    suspects["confidence"] = tokens.find_suspect_lines(None)
    digit_counts = dataset.rows["text"].str.split("\n").explode().str.count(r"\d")
    suspects["most digits"] = digit_counts.groupby(level=0).agg(np.argmax).to_numpy()
    methods = [("math", name) for name in blocks]
    methods += [("gsm8k", "confidence"), ("confidence", "confidence"), ("counts", "most digits")]

    weights = sample_bootstrap_weights(dataset.design.group[test], seed=0)
    rows, f1s, thresholds = [], [], []
    for verdict, line in methods:
        thresholds.append(select_threshold(dataset, scores[verdict], suspects[line]))
        is_accepted = (scores[verdict][test] > thresholds[-1]).astype(float)
        values = compute_step_accuracies(
            dataset.rows[test], is_accepted, suspects[line][test], weights
        )
        f1s.append(values["F1"])
        row = {"verdict": verdict, "line": line, "texts": test.sum()}
        row |= {name: values[name][0] for name in ("right", "wrong")}
        row |= compute_interval(f1s[-1], "F1")
        rows.append(row | (compute_interval(f1s[0] - f1s[-1], "our lead") if rows else {}))
    return rows, thresholds[0]


def build_shipped_ranker(dataset, initial, scores, threshold):
    """Fit on all texts. The figures are those of the out-of-sample `scores`."""
    is_tested, indices = dataset.is_math | dataset.is_held_out, np.arange(len(dataset.rows))
    design, comparison = dataset.design[is_tested], compare_texts(dataset, scores, is_tested)
    comparison = comparison[comparison["measure"].str.endswith("auc")].round(4)
    p = float(norm.sf(compute_conditional_z(scores["math"][is_tested, None], design)[0]))
    summary = ValidationSummary("math", p, comparison, design, within=False)
    tokens, hashes = dataset.tokens, collect_prompt_hashes(dataset.rows, dataset.features)
    fields = {
        "rule": fit_rule(dataset, initial.rule, indices),
        "steps": tokens.build_probe(tokens.fit_weights(["confidence", *tokens.layers], indices)),
        "cut": float(expit(threshold)),
        "verdict": summary.format_summary(),
        "beyond_length": summary.beyond_length,
        "p_beyond_length": p,
        "out_of_sample": to_json_compatible(comparison.assign(labels=(~dataset.is_held_out).sum())),
        "n_texts": len(indices),
        "valid_share": float(dataset.design.valid.mean()),
        "notes": MODEL_CARD,
        "fitted_prompts": sorted({*initial.fitted_prompts, *hashes}),
    }
    return initial.model_copy(update=fields)


def run_experiment(config):
    dataset, initial = MathDataset(config), sl.Verifier.load("gsm8k")
    scores = predict_texts(dataset, initial.rule)
    step_rows, threshold = evaluate_steps(dataset, scores)
    config.save_results("math_steps", step_rows)
    rows = []
    for corpus, is_tested in ("word problems", dataset.is_held_out), ("MATH", dataset.is_math):
        comparison = compare_texts(dataset, scores, is_tested)
        is_accepted = pd.Series(scores["math"][is_tested] > threshold)
        accepted = is_accepted.groupby(dataset.design.valid[is_tested]).mean()
        results = summarize_aucs(comparison, "matched_auc")
        results[0] |= {"valid accepted": accepted[True], "invalid accepted": accepted[False]}
        rows += [{"corpus": corpus, "texts": is_tested.sum()} | row for row in results]
    config.save_results("math_texts", rows)
    build_shipped_ranker(dataset, initial, scores, threshold).save(SHIPPED_DIRECTORY / "math.json")


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, model=SCORING_MODEL, dtype="float32"))
