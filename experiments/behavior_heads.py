"""Does a signature share its heads with a behaviour, and is it more than the tokens' surprisal?

The feature and the top heads are selected on pairs that are not reported. The 40 pairs that are
patched give 90% power at a paired d of 0.51, and the 100 of the regression at 0.32.
"""

import re

import numpy as np

import spectral_lens as sl
from experiments.common import DIAGNOSTICS, ExperimentConfig, join_prompts
from spectral_lens.causal.interventions import ActivationPatch
from spectral_lens.causal.pairs import read_pairs
from spectral_lens.causal.patching import Patcher
from spectral_lens.causal.readout import Readout
from spectral_lens.causal.sweep import Sweep
from spectral_lens.engine.ablation import get_head_sites
from spectral_lens.identifiers import Feature
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_Z
from spectral_lens.runner.context import open_run
from spectral_lens.stats.bootstrap import compute_intervals, sample_bootstrap_weights

TASKS = {"binding": (0, "loss"), "copy": (2, "loss"), "ioi": (0, "logit_diff")}
"""Each task's wording and behaviour."""
SELECTION_SEED, TEST_SEED = 21, 22
SELECTION_PAIR_COUNT, PATCHED_PAIR_COUNT, REGRESSION_PAIR_COUNT = 20, 40, 100
TOP_HEAD_COUNT = 5
NAMES = "signature", "behavior"


def build_pairs(task, count, seed):
    """Return pairs whose two inputs have the same tokens to predict.

    A derivation's corrupted input is that of `sl.twins`. Its clean input has the same response,
    and premises that make the response correct.
    """
    if task == "ioi":
        return sl.twins("ioi_abc", count, seed)
    pairs = sl.twins(task, count, seed, wording=TASKS[task][0])
    for index, row in pairs[~pairs["label"]].iterrows():
        values = [value for line in row.text.split("\n") for value in re.findall(r"\d+", line)[:2]]
        prompt = re.sub(r"\d+", "{}", row.prompt).format(*values)
        pairs.loc[index - 1, ["prompt", "text"]] = prompt, row.text
    return pairs


def measure_gaps(lens, pairs, metrics, layers):
    """Return clean minus corrupted on the whole texts, by pair and by metric and layer."""
    table = lens.analyze(join_prompts(pairs), layers=layers, metrics=metrics)
    values = table.pivot(index="id", columns="layer", values=metrics).astype(float)
    return values[::2] - values[1::2].to_numpy()


def select_feature(lens, pairs):
    """Select the largest paired d in the later half of the layers, which most heads can reach."""
    layers = lens.adapter.layers
    gaps = measure_gaps(lens, pairs, DIAGNOSTICS, layers[len(layers) // 2 :])
    return Feature(*(gaps.mean() / gaps.std()).abs().idxmax())


def build_patcher(run, pairs, features):
    readout = Readout.from_features(run.model.adapter, features, "paper", chat=False)
    return Patcher.from_sweep(Sweep.from_corpus(run, read_pairs(pairs), readout), "restore", seed=0)


def estimate_head_maps(run, pairs, feature, behavior):
    """Return the first-order recovered fractions as `[feature, replicate, head]`.

    For the signature, heads in its own layer are patched at their patterns.
    """
    layers = run.model.adapter.layers
    patcher = build_patcher(run, pairs, [feature, behavior])
    effects = patcher.estimate_effects(HOOK_Z, layers)
    (patterns,) = build_patcher(run, pairs, feature).estimate_effects(HOOK_PATTERN, [feature.layer])
    effects[0].changes[:, layers.index(feature.layer)] = patterns.changes[:, 0]
    return [
        patcher.weights @ changes.sum(2).reshape(len(gaps), -1) / (patcher.weights @ gaps)[:, None]
        for gaps, changes in effects
    ]


def compute_interval(name, replicates):
    return compute_intervals(np.array(replicates)[:, None], name).iloc[0].to_dict()


def control_surprisal(lens, pairs, feature):
    """Regress the paired gap on the gap in summed surprisal. The intercept is what remains."""
    table = measure_gaps(lens, pairs, [feature.metric, "token_surprisal_sum"], [feature.layer])
    gaps, surprisals = table.to_numpy().T
    weights = sample_bootstrap_weights(np.arange(len(gaps)), seed=0)
    means = weights @ gaps / len(gaps)
    intercepts = [np.polyfit(surprisals, gaps, 1, w=np.sqrt(row))[1] for row in weights]
    return {
        **compute_interval("paired_d", means / np.sqrt(weights @ gaps**2 / len(gaps) - means**2)),
        "surprisal_d": surprisals.mean() / surprisals.std(),
        "surprisal_r": np.corrcoef(gaps, surprisals)[0, 1],
        **compute_interval("left_after_surprisal", intercepts / means),
    }


def run_task(config, task):
    lens, behavior = config.lens, TASKS[task][1]
    selection = build_pairs(task, SELECTION_PAIR_COUNT, SELECTION_SEED)
    pairs = build_pairs(task, REGRESSION_PAIR_COUNT, TEST_SEED)
    patched = pairs[: 2 * PATCHED_PAIR_COUNT]
    feature = select_feature(lens, selection)
    row = {"task": task, "feature": str(feature), "behavior": behavior}
    with open_run(lens.runner, config.get_cache_path(f"behavior_heads {task}")) as run:
        head_sets = [
            [lens.adapter.heads[index] for index in np.argsort(-head_map[0])[:TOP_HEAD_COUNT]]
            for head_map in estimate_head_maps(run, selection, feature, behavior)
        ]
        maps = estimate_head_maps(run, patched, feature, behavior)
        patcher = build_patcher(run, patched, [feature, behavior])
        specs = [ActivationPatch(get_head_sites(heads, feature.layer)) for heads in head_sets]
        effects = patcher.measure_effects("Patching", specs)
    correlations = [np.corrcoef(*replicate)[0, 1] for replicate in zip(*maps, strict=True)]
    row |= compute_interval("map_r", correlations)
    row["shared_heads"] = len(set(head_sets[0]) & set(head_sets[1]))
    for name, heads, effect in zip(NAMES, head_sets, effects, strict=True):
        row[f"{name}_heads"] = " ".join(map(str, heads))
        recovery = patcher.tabulate_recovery(effect).to_dict("records")
        for source, cells in zip(
            ("own", "other") if name == NAMES[0] else ("other", "own"), recovery, strict=True
        ):
            row |= {key.replace("recovered", f"{name}_by_{source}"): x for key, x in cells.items()}
    return row | control_surprisal(lens, pairs, feature)


def run_experiment(config):
    for task in reversed(TASKS):
        config.save_results("behavior_heads", [run_task(config, task)], key="task")


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
