"""Circuit discovery: edge attribution patching, and the faithfulness of the top edges."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from spectral_lens.causal.circuit import Circuit, CircuitMethod
from spectral_lens.causal.contrasts import compute_replicate_means, get_group_codes, split_by_group
from spectral_lens.causal.interventions import BaselineRun, InterventionSpec
from spectral_lens.causal.pairs import MinimalPairs, read_pairs
from spectral_lens.causal.patching import PatchEffects, Patcher
from spectral_lens.causal.readout import Features, Readout
from spectral_lens.causal.rounding import FLOAT32_TOLERANCE, Float32Mode, check_paired_gap
from spectral_lens.causal.sweep import Sweep
from spectral_lens.config import Graph, GraphName, check_choice
from spectral_lens.data.corpus import Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.executor import ForwardPass
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.lens import Lens
from spectral_lens.model.adapter import HookLocation
from spectral_lens.model.edges import EdgeGraph, EdgePass, check_residual_sum
from spectral_lens.model.interventions import Intervention
from spectral_lens.runner.context import open_run
from spectral_lens.stats.bootstrap import compute_interval

# The values of the mask at which its gradient is taken. Integrated gradients use the midpoint rule.
_MASK_VALUES = {"eap": (1.0,), "eap-ig": (1 / 6, 1 / 2, 5 / 6)}
_EDGE_PERCENTAGES = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100


def find_circuit(
    lens: Lens,
    pairs: Texts,
    feature: Features,
    *,
    method: CircuitMethod = "eap-ig",
    edge_counts: Iterable[int] | None = None,
    graph: GraphName | Graph = "paper",
    chat: bool = False,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> Circuit:
    """Score every edge between heads and MLPs, and test how much of a gap the top edges keep.

    Half of the pairs give the scores, and the others the faithfulness. There each clean input is
    run with every edge outside the circuit set to its value on the corrupted input.

    Args:
        pairs: Minimal pairs, as for `patch`. Intervals need at least twenty.
        feature: A behaviour, such as `"logit_diff"`, or a feature, such as `"entropy@7"`.
        method: `"eap-ig"` averages the gradient at three points between the corrupted and the
            clean run. `"eap"` takes it in the clean run alone, which is faster and less faithful.
        edge_counts: The sizes of the circuits to test, each at the cost of two passes for a pair.
            By default there are ten, from 0.1% to 100% of the edges.
        graph: How attention becomes a graph: `"paper"`, `"response"` or a `Graph`.
        chat: Format each prompt and text as a user's and an assistant's turn.
        seed: The seed of the split of the pairs, the random edges and the bootstrap.
        save_as: Save checkpoints in `<save_as>.work`, and resume from them.
        progress: Show progress bars.
    """
    check_choice("method", method, CircuitMethod)
    readout = Readout.from_features(lens.adapter, feature, graph, chat)
    if len(readout.features) > 1:
        raise ParameterError(Argument("feature", feature), " must be only one")
    (feature,) = readout.features
    corpus = read_pairs(pairs)

    with open_run(lens.runner, save_as, progress=progress) as run:
        edge_graph = EdgeGraph(lens.adapter, feature.layer)
        counts = _check_edge_counts(edge_counts, edge_graph.edge_count)
        texts = run.model.build_plan(corpus, [], chat).texts
        MinimalPairs.from_frame(corpus.frame).align_texts(texts)
        if not get_group_codes(corpus).any():
            raise ValueError("a circuit needs pairs from several problems; these are all from one")
        halves = split_by_group(corpus, len(corpus) // 2, seed)
        sweeps = [Sweep.from_corpus(run, half, readout) for half in halves]
        training, test = (Patcher.from_sweep(sweep, "break", seed) for sweep in sweeps)
        _check_residual_sum(test.sweep, edge_graph)
        error = check_paired_gap(sweeps[1])
        gaps = _measure_gaps(test, edge_graph)
        scores = score_edges(training.sweep, edge_graph, method).mean(0, dtype=float)
        ranking = np.argsort(-np.abs(scores), kind="stable")
        curve, gap = _measure_faithfulness(test, edge_graph, gaps, ranking, counts, seed)
        record = test.sweep.get_metadata() | {
            "method": method,
            "seed": seed,
            "n_training_pairs": len(training.sweep.sources),
            "n_test_pairs": len(test.sweep.sources),
            "test_ids": halves[1].frame["id"].tolist(),
            "rounding_error": error,
        }

    edges = pd.DataFrame(edge_graph.iterate_edges(), columns=["sender", "receiver"])
    edges = edges.assign(score=scores).iloc[ranking].reset_index(drop=True)
    return register_inputs(Circuit(str(feature), edges, curve, gap, record), corpus)


@dataclass(frozen=True)
class EdgePatch(InterventionSpec):
    """Patch each edge from the source input, to the extent that its `mask` is below 1."""

    graph: EdgeGraph
    mask: Float[np.ndarray, " edge"] | float

    def __repr__(self) -> str:
        return f"EdgePatch({hashlib.sha256(np.asarray(self.mask).tobytes()).hexdigest()})"

    @property
    def first_layer(self) -> int:
        return 0

    @property
    def source_hooks(self) -> Collection[HookLocation]:
        return self.graph.recorded_hooks

    def create_pass(self, baseline: BaselineRun) -> EdgePass:
        start, recording = baseline.batch.prefix_length, baseline.source_recording
        source = {key: recording.get_source(*key).chunks[start] for key in self.source_hooks}
        mask = self.mask if isinstance(self.mask, float) else torch.from_numpy(self.mask)
        return EdgePass(self.graph, source, start, mask)

    def build_interventions(self, baseline: BaselineRun) -> list[Intervention]:
        return self.create_pass(baseline).build_interventions()


def score_edges(
    sweep: Sweep, graph: EdgeGraph, method: CircuitMethod
) -> Float[np.ndarray, "pair edge"]:
    """Average the gradient of the feature with respect to the mask over the points of `method`."""
    specs = [EdgePatch(graph, value) for value in _MASK_VALUES[method]]

    def differentiate_patch(baseline: BaselineRun, spec: EdgePatch) -> np.ndarray:
        edge_pass = spec.create_pass(baseline)
        interventions = edge_pass.build_interventions()
        forward_pass = ForwardPass(
            baseline.planner, baseline.batch, interventions, replay=baseline.recording
        )
        with graph.adapter.freeze_weights(), torch.enable_grad():
            total = sweep.readout.measure_features(forward_pass).sum()
        if not total.requires_grad:
            raise ValueError(f"{sweep.readout.features[0]} has no gradient; use `patch` for it")
        return edge_pass.compute_scores(total).cpu().numpy()

    def score_batch(baseline: BaselineRun, _: np.ndarray) -> list[np.ndarray]:
        return [np.mean([differentiate_patch(baseline, spec) for spec in specs], 0)]

    result = _reserve_memory(sweep).map_batches("Scoring edges", specs, repr(specs), score_batch)
    return result.outputs[0]


def _measure_gaps(patcher: Patcher, graph: EdgeGraph) -> Float[np.ndarray, " pair"]:
    """Compute clean minus the empty circuit: the corrupted run, with the clean text's targets."""
    specs = [EdgePatch(graph, np.zeros(graph.edge_count))]
    result = _reserve_memory(patcher.sweep).measure_features("Measuring the gap", specs)
    gaps = -result.compute_effects()[:, 0, 0]
    if abs(gaps.mean()) <= FLOAT32_TOLERANCE * np.abs(result.baseline).mean():
        raise ValueError(
            f"the corrupted inputs change {patcher.feature} by {gaps.mean():.2g}, too little to "
            "divide by; choose a feature that separates the pairs"
        )
    return gaps


def _measure_faithfulness(
    patcher: Patcher,
    graph: EdgeGraph,
    gaps: Float[np.ndarray, " pair"],
    ranking: Int[np.ndarray, " edge"],
    counts: list[int],
    seed: int,
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Test the first `counts` edges of `ranking` and of a random order, and test the mean gap."""
    all_ranks = np.argsort(ranking), np.random.default_rng(seed).permutation(graph.edge_count)
    specs = [EdgePatch(graph, ranks < count) for ranks in all_ranks for count in counts]
    result = _reserve_memory(patcher.sweep).measure_features("Testing circuits", specs)
    changes = gaps[:, None] + result.compute_effects()[..., 0]
    kept = patcher.tabulate_recovery(PatchEffects(gaps, changes))
    gap = compute_interval(compute_replicate_means(gaps[:, None], patcher.weights)[:, 0], "gap")
    if gap["gap_low"] <= 0 <= gap["gap_high"]:  # A ratio to what may be 0 is unbounded.
        kept[["recovered_low", "recovered_high"]] = np.nan
    curve = pd.DataFrame({"edge_count": counts})
    for name, rows in zip(("faithfulness", "random"), np.split(kept.to_numpy(), 2), strict=True):
        curve[[name, f"{name}_low", f"{name}_high"]] = rows
    return curve, gap


def _check_edge_counts(edge_counts: Iterable[int] | None, total: int) -> list[int]:
    if edge_counts is None:
        return sorted({max(1, round(total * percentage / 100)) for percentage in _EDGE_PERCENTAGES})
    counts = list(edge_counts) if isinstance(edge_counts, Iterable) else [edge_counts]
    if not counts or not all(isinstance(k, Integral) and 0 <= k <= total for k in counts):
        raise ParameterError(Argument("edge_counts", counts), f" must be integers in 0 to {total}")
    return sorted(set(map(int, counts)))


def _reserve_memory(sweep: Sweep) -> Sweep:
    """Reserve memory for gradients, and 1/32 as much again for each head's stored output."""
    planner = sweep.plan.planner
    fraction = 1 / (1 + planner.adapter.n_heads / 32)
    budget = replace(planner.budget, total_bytes=int(fraction * planner.budget.total_bytes))
    plan = replace(sweep.plan, planner=replace(planner, budget=budget))
    return replace(sweep, plan=plan).with_retention("gradients")


def _check_residual_sum(sweep: Sweep, graph: EdgeGraph) -> None:
    pairs = zip(sweep.plan.texts, sweep.sources, strict=True)
    pair = max(pairs, key=lambda texts: (texts[0].ids != texts[1].ids).sum())
    precision = Float32Mode() if graph.adapter.dtype.itemsize < 4 else nullcontext()
    with graph.adapter.lock_in_eval_mode(), torch.no_grad(), precision:
        check_residual_sum(graph, *(torch.tensor(text.ids[None]).long() for text in pair))
