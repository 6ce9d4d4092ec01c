"""Time first-order edge scores against TransformerLens's `attribution_patch`, on IOI pairs."""

import pandas as pd
import torch
from transformer_lens.tools.analysis import attribution_patching

import spectral_lens as sl
from experiments.benchmarks.ablation import build_row
from experiments.benchmarks.common import time_call
from experiments.circuit_edges import score_pairs
from experiments.common import ExperimentConfig

TEMPLATE = "When Mary and John left the {}, {} gave the key to"
LOCATIONS = ["store", "school", "office", "park"]


def name_node(node):
    """Return the name that `find_circuit` gives to a node of TransformerLens."""
    names = {"embed": "embed", "logits": "output", "attn_head_out": f"L{node.layer}H{node.head}"}
    names |= dict.fromkeys(["mlp_in", "mlp_out"], f"MLP{node.layer}")
    return names.get(node.kind, f"L{node.layer}H{node.head}.{node.kind[0]}")


def sum_positions(edge_scores):
    """Sum TransformerLens's scores, which are by position, for each sender and receiver."""
    index = pd.MultiIndex.from_tuples([tuple(map(name_node, edge)) for edge in edge_scores])
    return pd.Series(edge_scores.values(), index).groupby(level=[0, 1]).sum()


def run_experiment(config):
    lens, encode = config.lens, config.lens.tokenizer.encode
    clean, corrupted = (
        [encode(TEMPLATE.format(location, name)) for location in LOCATIONS]
        for name in ("John", "Paul")
    )
    answer, distractor = encode(" Mary")[-1], encode(" John")[-1]
    pairs = sl.make_pairs(clean, corrupted, answers=answer, distractors=distractor)
    seconds, scores = time_call(lambda: score_pairs(lens, pairs, "logit_diff", "eap").mean(), 2)
    # It differentiates its second input, so the inputs are swapped and the metric is negated.
    baseline_seconds, result = time_call(
        lambda: attribution_patching.attribution_patch(
            lens.model.eval(),
            torch.tensor(corrupted),
            torch.tensor(clean),
            lambda logits: logits[0, -1, distractor] - logits[0, -1, answer],
            attribution_patching.EdgeAttributionConfig(granularity="edge"),
        )
    )
    difference = (scores - sum_positions(result.edge_scores)).abs().max(skipna=False)
    job = "first-order edge scores against attribution_patch"
    row = build_row(job, seconds, baseline_seconds, f"within {difference:.0e}")
    config.save_results("speed_circuit", [row])


if __name__ == "__main__":
    run_experiment(
        ExperimentConfig.parse_arguments(__doc__, model="openai-community/gpt2", dtype="float32")
    )
