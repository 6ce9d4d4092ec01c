"""Tracing: find a feature that separates minimal pairs, then patch and ablate to find its cause."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from spectral_lens.causal.ablation import (
    StudyConfig,
    check_layer_features,
    compute_ablation_values,
    get_dose_levels,
    run_study,
)
from spectral_lens.causal.behaviors import Behavior, BehaviorName, LogitsFunction, get_pattern_layer
from spectral_lens.causal.contrasts import (
    Contrast,
    compute_replicate_means,
    get_group_codes,
    split_by_group,
    tabulate_intervals,
)
from spectral_lens.causal.head_scores import induction_scores, rank_heads
from spectral_lens.causal.interventions import ActivationPatch, HeadAblation, PathPatch
from spectral_lens.causal.pairs import MinimalPairs, count_shared_tokens, read_pairs
from spectral_lens.causal.patching import PatchEffects, Patcher
from spectral_lens.causal.readout import Features, Readout
from spectral_lens.causal.results import MIN_RECOVERED, Trace
from spectral_lens.causal.rounding import FLOAT32_TOLERANCE, measure_rounding_errors
from spectral_lens.causal.sweep import Sweep
from spectral_lens.config import Graph, GraphName, check_choice
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.ablation import get_head_sites
from spectral_lens.engine.dispatch import SOURCE_HOOKS
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.identifiers import Feature, Head, HeadInput, HeadName
from spectral_lens.lens import Lens
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_Z, ModelAdapter
from spectral_lens.model.interventions import Site
from spectral_lens.provenance import Metadata
from spectral_lens.runner.context import open_run
from spectral_lens.stats.bootstrap import (
    MIN_GROUP_COUNT,
    get_insufficient_data_reason,
    sample_bootstrap_weights,
)
from spectral_lens.stats.confounds import ALPHA
from spectral_lens.stats.design import Codes
from spectral_lens.stats.effect_sizes import compute_paired_d, compute_paired_p_values

_SELECTION_FRACTION = 0.4
_REFERENCE_FRACTION = 0.1  # Held out if `feature` is provided, since mean ablation needs texts.
_MIN_RELATIVE_INDUCTION_SCORE = 0.6  # Of the model's highest score.
_MAX_CANDIDATE_HEADS = 10
_TOP_HEAD_COUNT = 8
_POSITION_COUNT = 48  # From a pair's first differing token.
_CURVE_SET_COUNT = 2


def trace(
    lens: Lens | Callable[[], Lens],
    pairs: Texts,
    *,
    feature: Features | None = None,
    behavior: BehaviorName | LogitsFunction | None = None,
    heads: Iterable[HeadName] | Literal["top"] | None = None,
    random_sets: int = 19,
    graph: GraphName | Graph = "paper",
    chat: bool = False,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> Trace:
    """Find a diagnostic that separates minimal pairs, and trace its gap to the heads that cause it.

    Two fifths of the pairs select the feature, and are the reference for mean ablation. The others
    test its gap. If there is none, the trace stops. Otherwise it patches the graph, the signal
    and each head, and ablates the induction heads against matched random sets.

    Args:
        lens: The model, or a function that loads it once the pairs have been validated.
        pairs: Minimal pairs, as for `patch`. Sixty pairs can confirm a paired d of about 0.55.
        feature: A layer's feature to trace, as for `patch`, or a list to select from. By default,
            every diagnostic that all of `heads` can affect is a candidate.
        behavior: A behaviour, as for `patch`, to measure in the same sweeps and compare with it.
        heads: The heads to ablate instead of the induction heads, most important first. `"top"`
            takes those that patching finds on the pairs that select the feature.
        random_sets: The number of random sets that the ablation is compared with. Each has as
            many heads in each layer. With fewer than 19, p cannot reach 0.05.
        graph: How attention becomes a graph: `"paper"`, `"response"` or a `Graph`.
        chat: Format each prompt and text as a user's and an assistant's turn.
        seed: The seed of the split of the pairs, the random sets and the bootstrap.
        save_as: Save checkpoints in `<save_as>.work`, and resume from them.
        progress: Show progress bars.
    """
    if random_sets < 1:
        raise ParameterError(Argument("random_sets", random_sets), " must be at least 1")
    corpus = read_pairs(pairs)
    minimal_pairs = MinimalPairs.from_frame(corpus.frame)
    lens = lens() if callable(lens) else lens
    finds_heads = isinstance(heads, str) and heads == "top"
    named_heads = None if heads is None or finds_heads else lens.adapter.check_heads(heads)
    readout, candidates = _build_readout(lens.adapter, feature, behavior, named_heads, graph, chat)
    behaviors = readout.features[-1:] if behavior else []

    with open_run(lens.runner, save_as, progress=progress) as run:
        minimal_pairs.align_texts(run.model.build_plan(corpus, [], chat).texts)
        held_out, test_pairs = _split_pairs(corpus, len(candidates) > 1 or finds_heads, seed)
        sweep, held_out_sweep = (Sweep.from_corpus(run, c, readout) for c in (test_pairs, held_out))
        result = _test_gap(sweep, held_out_sweep, candidates, behaviors, seed)
        if not result.found:
            return register_inputs(result, corpus)
        feature = result.feature
        # A behaviour's recovered fractions need a gap to divide by.
        behaviors = [b for b in behaviors if result.behavior["p"] <= ALPHA and b != feature]
        sweep = sweep.with_features([feature, *behaviors])
        scores = induction_scores(lens, seed=seed)
        if finds_heads:
            patcher = Patcher.from_sweep(held_out_sweep.with_features([feature]), "restore", seed)
            table = _add_patching(result, patcher, []).heads.dropna(subset="recovered")
            count = np.clip((table["recovered"] >= MIN_RECOVERED).sum(), 1, _MAX_CANDIDATE_HEADS)
            named_heads = rank_heads(table, "recovered")[:count]
        heads = _select_induction_heads(scores) if named_heads is None else named_heads
        heads = [head for head in heads if head.layer <= feature.layer]
        kind = "top" if finds_heads else "induction" if named_heads is None else "named"
        result.record.update(
            suspects=list(map(str, heads)),
            by_induction=kind == "induction",
            candidates=f"{kind} heads",
        )
        result = _add_patching(result, Patcher.from_sweep(sweep, "restore", seed), heads)
        if heads:
            result = _add_ablation(result, sweep, held_out, scores, random_sets, seed)
    return register_inputs(result, corpus)


def _build_readout(
    adapter: ModelAdapter,
    names: Features | None,
    behavior: object,
    heads: Sequence[Head] | None,
    graph: GraphName | Graph,
    chat: bool,
) -> tuple[Readout, Sequence[Feature]]:
    """Build the readout, which ends with `behavior`, and list the features to select from."""
    readout = Readout.from_features(adapter, ("hfer", -1) if names is None else names, graph, chat)
    check_layer_features(readout, "patch")
    candidates, readout = readout.features, readout.with_diagnostics(adapter.layers)
    if heads == []:
        raise ParameterError(Argument("heads"), " must name at least one head")
    last_head = max(heads or [Head(0, 0)])
    if names is None:
        candidates = [feature for feature in readout.features if feature.layer >= last_head.layer]
    elif (earliest := min(candidates, key=lambda feature: feature.layer)).layer < last_head.layer:
        argument = Argument("heads", str(last_head))
        raise ParameterError(argument, f" lies after {earliest}, so it cannot change it")
    if behavior is None:
        return readout, candidates
    if (parsed := Behavior.from_input(behavior, adapter)) is None:
        check_choice("behavior", behavior, BehaviorName)
    features = [feature for feature in readout.features if feature != parsed]
    return readout.with_features([*features, parsed]), candidates  # pyright: ignore[reportArgumentType]


@dataclass(frozen=True)
class PairedDifferences:
    """Clean minus corrupted in every feature, with each pair's group.

    In half precision, `rounding_errors` is the measured error of one pair's difference.
    """

    features: Sequence[Feature]
    differences: Float[np.ndarray, "pair feature"]
    groups: Codes
    clean: Float[np.ndarray, "pair feature"]
    rounding_errors: Float[np.ndarray, " feature"]

    @staticmethod
    def from_sweep(sweep: Sweep, title: str) -> "PairedDifferences":
        assert sweep.pairs is not None
        values = sweep.measure_features(title).baseline
        differences = sweep.pairs.compute_gaps(values)
        # Rounding errors can have a consistent sign too, and would then be significant.
        is_rounding = np.abs(differences).mean(0) <= FLOAT32_TOLERANCE * np.abs(values).mean(0)
        differences[:, is_rounding] = 0
        errors = measure_rounding_errors(sweep, sweep.pairs)
        groups = get_group_codes(sweep.corpus)[sweep.pairs.corrupted]
        errors = np.full(values.shape[1], np.nan) if errors is None else errors[0]
        clean = values[sweep.pairs.clean]
        return PairedDifferences(sweep.readout.features, differences, groups, clean, errors)

    def with_features(self, features: Sequence[Feature]) -> "PairedDifferences":
        columns = [self.features.index(feature) for feature in features]
        differences, clean = self.differences[:, columns], self.clean[:, columns]
        errors = self.rounding_errors[columns]
        return PairedDifferences(features, differences, self.groups, clean, errors)

    @property
    def is_within_rounding(self) -> Bool[np.ndarray, " feature"]:
        return np.abs(self.differences.mean(0)) <= self.rounding_errors

    def select_column(self) -> int:
        """Select the feature with the largest absolute paired d, of those beyond rounding error."""
        d = compute_paired_d(self.differences) if len(self.differences) > 1 else self.differences[0]
        if not self.is_within_rounding.all():
            d = np.where(self.is_within_rounding, 0, d)
        return int(np.abs(d).argmax())

    def compute_p_values(self, seed: int) -> Float[np.ndarray, " feature"]:
        """Test each feature, corrected for the search over all. An untestable one gets NaN."""
        if get_insufficient_data_reason(self.groups):
            return np.full(len(self.features), np.nan)
        p_values = compute_paired_p_values(self.differences, self.groups, seed)
        return np.where(self.is_within_rounding, np.nan, p_values)

    def summarize_behavior(self, seed: int) -> Metadata:
        """Describe the only feature: its value on the clean inputs, and its gap."""
        weights = sample_bootstrap_weights(self.groups, seed)
        columns = {"clean": self.clean, "positive": self.clean > 0, "gap": self.differences}
        means = {name: compute_replicate_means(values, weights) for name, values in columns.items()}
        row = tabulate_intervals(means).assign(p=self.compute_p_values(seed)).iloc[0]
        return {"name": str(self.features[0]), **row}

    def to_table(self, seed: int) -> pd.DataFrame:
        count = len(self.differences)
        weights = sample_bootstrap_weights(self.groups, seed)
        means = compute_replicate_means(self.differences, weights)
        with np.errstate(invalid="ignore", divide="ignore"):
            variances = compute_replicate_means(self.differences**2, weights) - means**2
            d = means / np.sqrt(variances * count / np.float64(count - 1))
        table = pd.DataFrame(self.features)[["metric", "layer"]]
        return table.join(tabulate_intervals({"gap": means, "paired_d": d})).assign(
            valid_higher=(self.differences > 0).mean(0),
            p=self.compute_p_values(seed),
            rounding_error=self.rounding_errors,
        )


def _split_pairs(corpus: Corpus, selects_feature: bool, seed: int) -> tuple[Corpus, Corpus]:
    """Split into held-out pairs and test pairs. The latter get `MIN_GROUP_COUNT` groups first."""
    group_count = get_group_codes(corpus).max() + 1
    if group_count < 2:
        raise ValueError("a trace needs pairs from several problems; these are all from one")
    fraction = _SELECTION_FRACTION if selects_feature else _REFERENCE_FRACTION
    if group_count > MIN_GROUP_COUNT:
        fraction = min(fraction, 1 - MIN_GROUP_COUNT / group_count)
    return split_by_group(corpus, round(fraction * len(corpus)), seed)


def _test_gap(
    sweep: Sweep,
    held_out: Sweep,
    candidates: Sequence[Feature],
    behaviors: Sequence[Feature],
    seed: int,
) -> Trace:
    """Test the gap in the one of `candidates` that `held_out` selects."""
    gaps = PairedDifferences.from_sweep(sweep, "Measuring pairs")
    feature, has_same_sign = candidates[0], True
    if len(candidates) > 1:
        held_out = held_out.with_features(candidates)
        selection = PairedDifferences.from_sweep(held_out, "Selecting a feature")
        feature = candidates[selection.select_column()]
        means = [split.with_features([feature]).differences.mean() for split in (selection, gaps)]
        has_same_sign = np.sign(means[0]) == np.sign(means[1])
    p = gaps.with_features([feature]).compute_p_values(seed).item()
    listed = [f for f in gaps.features if f in candidates or f not in behaviors]
    p = None if np.isnan(p) else p if has_same_sign else 1.0
    return Trace(
        found=p is not None and p <= ALPHA,
        feature=feature,
        p_gap=p,
        n_pairs=len(gaps.differences),
        gaps=gaps.with_features(listed).to_table(seed),
        behavior=gaps.with_features(behaviors).summarize_behavior(seed) if behaviors else {},
        record=sweep.get_metadata()
        | {"seed": seed, "set_aside": held_out.corpus.frame["id"].tolist()},
    )


def _select_induction_heads(scores: pd.DataFrame) -> list[Head]:
    is_strong = scores["score"] >= _MIN_RELATIVE_INDUCTION_SCORE * scores["score"].max()
    return rank_heads(scores[is_strong], "score")[:_MAX_CANDIDATE_HEADS]


def _add_patching(result: Trace, patcher: Patcher, candidates: Sequence[Head]) -> Trace:
    """Screen every head, then patch the top heads, `candidates` and the feature's layer exactly."""
    adapter = patcher.sweep.run.model.adapter
    features = patcher.sweep.readout.features
    layer, pattern_layer = features[0].layer, get_pattern_layer(features[0])
    layers = [index for index in adapter.layers if index <= features[-1].layer]
    heads = [head for head in adapter.heads if head.layer in layers]
    estimates = patcher.estimate_effects(HOOK_Z, layers)
    screens = [
        patcher.tabulate_recovery(PatchEffects(gaps, changes.sum(2)))["recovered"]
        for gaps, changes in estimates
    ]

    signal = Site(layer, SOURCE_HOOKS[patcher.sweep.readout.config.graph.source])
    parts = {
        "signal": ActivationPatch([signal]),
        "graph": ActivationPatch([Site(layer, HOOK_PATTERN)], frozen_sites=[signal]),
    }
    if candidates:
        parts["suspects"] = ActivationPatch(get_head_sites(candidates, pattern_layer))
    if later_heads := [head for head in heads if head.layer > layer]:
        parts["later heads"] = ActivationPatch(get_head_sites(later_heads))
    top_heads = [heads[row] for s in screens for row in s.abs().nlargest(_TOP_HEAD_COUNT).index]
    exact_heads = sorted({*top_heads, *candidates, *(h for h in heads if h.layer == pattern_layer)})
    patches = [ActivationPatch(get_head_sites([head], pattern_layer)) for head in exact_heads]
    effects = patcher.measure_effects("Patching heads", [*parts.values(), *patches])

    table = pd.DataFrame(heads).assign(suspect=[head in candidates for head in heads])
    table["site"] = np.where(table["layer"] == pattern_layer, "pattern and output", "output")
    part_table, head_maps = pd.DataFrame({"part": list(parts)}), []
    for prefix, screen, effect in zip(("", "behavior_"), screens, effects, strict=False):
        exact = patcher.tabulate_recovery(effect)
        part_table = part_table.join(exact.add_prefix(prefix))
        rows = exact[len(parts) :].set_axis([*map(heads.index, exact_heads)])
        by_head = screen.to_frame("screen").join(rows)
        table = table.join(by_head.add_prefix(prefix))
        head_maps.append(by_head["recovered"].fillna(screen))
    behavior = dict(result.behavior)
    if len(features) > 1:
        behavior["correlation"] = head_maps[0].corr(head_maps[1])
    if later_heads:
        behavior["later"] = part_table["behavior_recovered"].iloc[-1]
    positions = _tabulate_positions(patcher, estimates[0], layers)
    positions = positions[positions["layer"] <= layer]
    return replace(result, parts=part_table, heads=table, positions=positions, behavior=behavior)


def _tabulate_positions(
    patcher: Patcher, estimates: PatchEffects, layers: Sequence[int]
) -> pd.DataFrame:
    """Sum each layer's heads by token. Pairs of varying length align at their first difference."""
    texts = patcher.sweep.plan.texts
    starts = np.array(list(map(count_shared_tokens, texts, patcher.sweep.sources)))
    lengths = np.array(list(map(len, texts)))
    if (lengths == lengths[0]).all():
        starts[:] = starts.min()
    first_position = starts[lengths.argmax()]
    tokens = patcher.get_token_strings()[first_position:][:_POSITION_COUNT]
    changes = np.pad(estimates.changes.sum(3), ((0, 0), (0, 0), (0, len(tokens))))
    aligned = np.stack(
        [changes[i, :, start : start + len(tokens)] for i, start in enumerate(starts)]
    )
    table = pd.DataFrame(
        {"layer": layer, "position": position, "token": token}
        for layer in layers
        for position, token in enumerate(tokens, first_position)
    )
    return table.join(patcher.tabulate_recovery(PatchEffects(estimates.gaps, aligned)))


def _add_ablation(
    result: Trace,
    sweep: Sweep,
    reference: Corpus,
    scores: pd.DataFrame,
    random_sets: int,
    seed: int,
) -> Trace:
    """Ablate `result.suspects`, and then the paths into them from a previous-token head."""
    heads = result.suspects
    k = len(heads)
    config = StudyConfig(
        feature=result.feature,
        target=heads,
        by_induction=result.record["by_induction"],
        k=k,
        random_set_counts=dict.fromkeys(get_dose_levels(k), _CURVE_SET_COUNT) | {k: random_sets},
        mode="mean",
        seed=seed,
    )
    study = run_study(sweep, config, reference, scores)
    result = replace(result, study=study)
    if len(sweep.readout.features) > 1:
        rows = study.changes.query(f"kind == 'target' and k == {k}").filter(like="gap_left")
        result.behavior.update(rows.iloc[-1].to_dict())
        sweep = sweep.with_features([result.feature])
    senders = rank_heads(scores[scores["layer"] < min(heads).layer], "previous_token")[:1]
    if not senders:
        return result

    # Patching would show nothing: in the prompt, the sender's output is the same for both inputs.
    sender = HeadAblation(senders, compute_ablation_values(sweep, senders, "mean", reference, seed))
    inputs = get_args(HeadInput)
    specs = [sender, *(PathPatch(sender, heads, into) for into in inputs)]
    values = sweep.with_retention("recordings").measure_features("Ablating paths", specs)
    changes = Contrast.from_sweep(sweep, seed).tabulate_changes(values)
    paths = pd.DataFrame({"sender": str(senders[0]), "into": ["everything", *inputs]})
    return replace(result, paths=paths.join(changes.filter(like="gap_left")))
