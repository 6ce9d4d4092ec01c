"""Evaluate the GSM8K ranker on held-out problems, then fit it on all problems and save it."""

import pandas as pd

import spectral_lens as sl
from experiments.common import ExperimentConfig, get_estimate, select_full_fits, summarize_aucs
from experiments.gsm8k import SCORING_MODEL, Gsm8kDataset, collect_prompt_hashes
from spectral_lens.data.values import to_json_compatible
from spectral_lens.verify.training import VerifierTrainer, build_model_baselines
from spectral_lens.verify.verifier import SHIPPED_DIRECTORY

MODEL_CARD = [
    "It ranks solutions to grade-school word problems in English, read as a chat by "
    "HuggingFaceTB/SmolLM2-1.7B-Instruct (Apache-2.0).",
    "It was fitted on 3,680 solutions to 920 problems of GSM8K's test set, from "
    "github.com/openai/grade-school-math (MIT, Copyright (c) 2021 OpenAI), which OpenAI labelled "
    "by their final answers.",
    "Its figures are those of the same fit on 650 of the problems, tested on the other 270.",
    "Its scores are not probabilities for other writers. Give it to calibrate with a few dozen of "
    "your own labels to get verdicts.",
    "It is not for Lean or other proofs or for code, and was not tested on harder mathematics, "
    "long chains of thought or other languages.",
]


def fit_with_holdout(dataset):
    """Fit the verifier that `calibrate` fits with `baselines=True` and `holdout="held_out"`."""
    features, texts = dataset.features, dataset.rows["text"].tolist()
    baselines = build_model_baselines(
        features.values, dataset.baseline_features, texts, within_problem=False, seed=0
    )
    trainer = VerifierTrainer(
        features, "label", "held_out", within_problem=False, seed=0, initial_verifier=None
    )
    metadata = {"provenance": dataset.token_cache.provenance, "purpose": "verify"}
    return trainer.fit_verifier("linear", baselines, metadata)


def evaluate_reranking(dataset, scores):
    """Return each ranker's held-out pass@1, and its paired differences from two baselines."""
    candidates = dataset.rows.iloc[dataset.held_out]
    rankers = {
        "ranker": (scores["linear"], "verifier"),
        "vote weighted by the ranker": (scores["linear"], "weighted_vote"),
        "confidence": (scores["no labels"], "verifier"),
        "vote weighted by confidence": (scores["no labels"], "weighted_vote"),
    }
    rows, baseline_rows = [], []
    for name, (score, by) in rankers.items():
        ranks = sl.rerank(candidates, scores=pd.Series(score, candidates["id"]), by=by)
        rates = sl.pass_rates(ranks)
        (author,) = {ranker for ranker in rates["ranker"] if ranker.startswith("best author")}
        row = {"ranker": name, **get_estimate(rates, "ranking", "pass@1", key="ranker")}
        row |= get_estimate(rates, "vote", "pass@1", "lead", "ranker", "lead over the vote")
        row |= get_estimate(rates, author, "pass@1", "lead", "ranker", "lead over the best author")
        rows.append(row)
        baseline_rows = [  # the same for every ranker
            {"ranker": baseline, **get_estimate(rates, baseline, "pass@1", key="ranker")}
            for baseline in ("vote", author, "counts", "random", "oracle")
        ]
    return rows + baseline_rows


def build_shipped_ranker(dataset, verifier):
    """Return `verifier` with its rule refitted on all problems. It keeps its held-out results."""
    rows = dataset.rows
    comparison = select_full_fits(verifier)
    aucs = comparison[comparison["measure"].str.endswith("auc")].round(4)
    fields = {
        "purpose": "rerank",
        "rule": dataset.fit_rule(rows.index.to_numpy())[0],
        "steps": None,
        "n_texts": len(rows),
        "valid_share": float(rows["label"].mean()),
        "notes": MODEL_CARD,
        "out_of_sample": to_json_compatible(aucs),
        "other_dtypes": ["float32"],
        "fitted_prompts": sorted(collect_prompt_hashes(rows, dataset.features)),
    }
    return verifier.model_copy(update=fields)


def run_experiment(config):
    dataset = Gsm8kDataset(config)
    verifier = fit_with_holdout(dataset)
    config.save_results("verify_gsm8k", summarize_aucs(select_full_fits(verifier)))
    config.save_results("rerank_gsm8k", evaluate_reranking(dataset, verifier.scores))
    path = config.get_cache_path("gsm8k.json")
    if config.model == SCORING_MODEL:
        path = SHIPPED_DIRECTORY / "gsm8k.json"
    build_shipped_ranker(dataset, verifier).save(path)


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, model=SCORING_MODEL))
