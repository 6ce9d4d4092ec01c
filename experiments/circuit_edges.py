"""Does a signature share its edges with a behaviour, and is any circuit for it faithful?

With `n` held-out pairs whose circuit errs by half of the mean gap, the interval of the faithfulness
is about 1 / sqrt(n) to each side. So 40 pairs resolve the faithful range of 0.8 to 1.2.
"""

import numpy as np
import pandas as pd

import spectral_lens as sl
from experiments.behavior_heads import (
    SELECTION_PAIR_COUNT,
    SELECTION_SEED,
    TASKS,
    build_pairs,
    select_feature,
)
from experiments.common import ExperimentConfig
from spectral_lens.causal.circuit_discovery import score_edges
from spectral_lens.causal.pairs import read_pairs
from spectral_lens.causal.patching import Patcher
from spectral_lens.causal.readout import Readout
from spectral_lens.causal.sweep import Sweep
from spectral_lens.model.edges import EdgeGraph
from spectral_lens.runner.context import open_run

SIGNATURE_SEED, BEHAVIOR_SEED = 31, 32
TEST_PAIR_COUNTS = {"ioi": 64, "copy": 48, "binding": 40}  # as many again give the scores
REDUCED_PAIR_COUNTS = {("SmolLM2-135M", "binding"): 20}  # its pairs take three times as long
BEHAVIOR_PAIR_COUNT = 20
PERCENTAGES = 1, 5, 20
SPLIT_COUNT = 50


def score_pairs(lens, pairs, feature, method="eap-ig", save_as=None):
    """Return the scores that `find_circuit` averages, by pair and by edge."""
    readout = Readout.from_features(lens.adapter, feature, "paper", False)
    graph = EdgeGraph(lens.adapter, readout.features[0].layer)
    with open_run(lens.runner, save_as) as run:
        patcher = Patcher.from_sweep(Sweep.from_corpus(run, read_pairs(pairs), readout), "break", 0)
        scores = score_edges(patcher.sweep, graph, method)
    return pd.DataFrame(scores, columns=pd.MultiIndex.from_tuples(graph.iterate_edges()))


def find_circuit(config, pairs, feature, percentages, method="eap-ig"):
    """Return a circuit, and its curve as one row, with columns such as `top_1%_low`."""
    (parsed,) = Readout.from_features(config.lens.adapter, feature, "paper", False).features
    total = EdgeGraph(config.lens.adapter, parsed.layer).edge_count
    counts = [round(total * percentage / 100) for percentage in percentages]
    options = {"method": method, "edge_counts": counts, "save_as": config.get_cache_path("edges")}
    circuit = sl.find_circuit(config.lens, pairs, feature, **options)
    print(circuit.conclusion, flush=True)
    row = {}
    for percentage, estimates in zip(
        percentages, circuit.faithfulness.to_dict("records"), strict=True
    ):
        for name, prefix in ("faithfulness", "top"), ("random", "random"):
            for suffix in "", "_low", "_high":
                row[f"{prefix}_{percentage}%{suffix}"] = estimates[name + suffix]
    return circuit, row | {"faithful_edges": circuit.edge_count}


def measure_ioi_circuit(config):
    rows = []
    for corruption, task in {"other name": "ioi", "third name": "ioi_abc"}.items():
        texts = sl.twins(task, 80, BEHAVIOR_SEED)
        for method in "eap-ig", "eap":
            circuit, estimates = find_circuit(config, texts, "logit_diff", [1, 5], method)
            circuit.save(config.get_cache_path(f"ioi {corruption} {method}"))
            rows.append({"corruption": corruption, "method": method} | estimates)
    config.save_results("circuit_ioi", rows)


def compute_overlap(first, second):
    """Return the shared fraction of the top 1% of edges, by absolute mean over the rows."""
    count = first.shape[1] // 100
    tops = [np.argpartition(-np.abs(scores.mean(0)), count)[:count] for scores in (first, second)]
    return len(np.intersect1d(*tops)) / count


def compare_edges(signature, behavior, other_behaviors):
    """Return mean overlaps between random halves of the pairs, on the edges of both graphs.

    The edges into `output` are omitted, because each graph reads it at its own layer.
    """
    edges = signature.drop(columns="output", level=1).columns
    tables = [table[edges].to_numpy() for table in (signature, behavior, *other_behaviors)]
    rng, rows = np.random.default_rng(0), []
    for _ in range(SPLIT_COUNT):
        halves = [np.array_split(rng.permutation(table), 2) for table in tables]
        shared = [compute_overlap(halves[0][0], half) for _, half in halves]
        rows.append([shared[1], np.mean(shared[2:]), shared[0], compute_overlap(*halves[1])])
    names = "shared", "with_other_tasks", "signature_halves", "behavior_halves"
    return dict(zip(names, np.mean(rows, 0), strict=True))


def compare_circuits(config):
    lens, save_as = config.lens, config.get_cache_path("edges")
    behaviors = {
        task: score_pairs(
            lens, build_pairs(task, BEHAVIOR_PAIR_COUNT, BEHAVIOR_SEED), behavior, save_as=save_as
        )
        for task, (_, behavior) in TASKS.items()
    }
    for task, default_count in TEST_PAIR_COUNTS.items():
        pair_count = REDUCED_PAIR_COUNTS.get((config.model_name, task), default_count)
        feature = str(select_feature(lens, build_pairs(task, SELECTION_PAIR_COUNT, SELECTION_SEED)))
        pairs = build_pairs(task, 2 * pair_count, SIGNATURE_SEED)
        circuit, estimates = find_circuit(config, pairs, feature, PERCENTAGES)
        training = pairs[~pairs["id"].isin(circuit.record["test_ids"])]
        signature = score_pairs(lens, training, feature, save_as=save_as)  # from the checkpoints
        others = [scores for name, scores in behaviors.items() if name != task]
        row = {"task": task, "feature": feature, "pairs": pair_count, **circuit.gap}
        row |= compare_edges(signature, behaviors[task], others) | estimates
        config.save_results("circuit_edges", [row], key="task")


def run_experiment(config):
    measure_ioi_circuit(config)
    compare_circuits(config)


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
