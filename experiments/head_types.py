"""Do head types, and spectral distances alone, agree with TransformerLens's head detector?

The detector reads other sequences, made of words. Its score is averaged over all tokens, so it is
divided by the share of tokens that have a target. It then has the same threshold, 0.5.
"""

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from transformer_lens import head_detector

import spectral_lens as sl
from experiments.common import ExperimentConfig

DISTANCE_BY_TYPE = {
    "induction": "matching_distance",
    "duplicate_token": "matching_distance",
    "previous_token": "path_distance",
}


@torch.no_grad()
def detect_heads(lens, sequences):
    """Return the detector's mean score of every head, for each type."""
    tokens = lens.tokenizer.batch_decode(np.arange(1000, 10_000)[:, None])
    words = [token for token in tokens if token[:1] == " " and token[1:].isalpha()]
    rng = np.random.default_rng(1)
    scores = dict.fromkeys(DISTANCE_BY_TYPE, 0)
    for _ in range(sequences):
        text = "".join(rng.choice(words, 50, replace=False)) * 2
        ids = lens.model.to_tokens(text)
        _, cache = lens.model.run_with_cache(ids, remove_batch_dim=True)
        for name in scores:
            targets = getattr(head_detector, f"get_{name}_head_detection_pattern")(ids.cpu())
            score = head_detector.detect_head(lens.model, text, f"{name}_head", cache=cache)
            scores[name] += score.flatten().numpy() / targets.any(1).numpy().mean() / sequences
    return scores


def compute_auc(distances, is_positive):
    """Compute the probability that a positive head has a smaller distance than a negative one."""
    wins = mannwhitneyu(distances[~is_positive], distances[is_positive]).statistic
    return wins / (is_positive.sum() * (~is_positive).sum())


def compare_with_detector(lens, sequences=10):
    heads = sl.classify_heads(lens, sequences=sequences)
    rows = []
    for name, scores in detect_heads(lens, sequences).items():
        is_ours, is_detected = heads["type"] == name, scores > 0.5
        distances = heads[DISTANCE_BY_TYPE[name]]
        rows.append(
            {
                "type": name,
                "ours": is_ours.sum(),
                "detector": is_detected.sum(),
                "both": (is_ours & is_detected).sum(),
                "AUC for ours": compute_auc(distances, is_ours),
                "AUC for the detector's": compute_auc(distances, is_detected),
                "largest margin of a disagreement": max(
                    abs(scores - 0.5)[is_ours != is_detected], default=0.0
                ),
            }
        )
    return rows


def run_experiment(config):
    config.save_results("head_types", compare_with_detector(config.lens))


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
