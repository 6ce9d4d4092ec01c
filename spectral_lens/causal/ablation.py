"""Head ablation: each head's effect on a feature, and a test of some heads against random ones."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from spectral_lens.causal.behaviors import get_pattern_layer
from spectral_lens.causal.contrasts import (
    Contrast,
    compute_replicate_means,
    get_group_codes,
    split_by_group,
    tabulate_intervals,
)
from spectral_lens.causal.head_scores import induction_scores, rank_heads, sample_repeated_tokens
from spectral_lens.causal.interventions import HeadAblation
from spectral_lens.causal.pairs import select_texts
from spectral_lens.causal.readout import LOSS, Features, Readout
from spectral_lens.causal.results import Study, add_test_result, describe_rounding
from spectral_lens.causal.rounding import check_paired_gap, measure_rounding_errors
from spectral_lens.causal.sweep import Sweep, SweepResult
from spectral_lens.config import AblationMode, EffectMethod, Graph, GraphName, check_choice
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.grading import select_graded
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.ablation import AblationValues, get_head_sites
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.identifiers import Feature, Head, HeadName
from spectral_lens.lens import Lens
from spectral_lens.model.tokenization import Tokens
from spectral_lens.provenance import set_metadata
from spectral_lens.runner.context import open_run
from spectral_lens.stats.bootstrap import sample_bootstrap_weights

_DEFAULT_HEAD_COUNT = 10
_DETAILED_RANDOM_SET_COUNT = 5
_CANDIDATE_SET_COUNT = 40
_REPEAT_SEQUENCE_COUNT = 10
_REPEAT_PERIOD = 16
_MAX_REFERENCE_TEXTS = 16
_REFERENCE_FRACTION = 0.2


def head_effects(
    lens: Lens,
    texts: Texts,
    feature: Features,
    *,
    method: EffectMethod = "exact",
    mode: AblationMode = "mean",
    reference: Texts | None = None,
    graph: GraphName | Graph = "paper",
    chat: bool = False,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Ablate each head in turn, and return the change in `feature` with its 95% interval.

    `effect` is the change in the feature's mean. For minimal pairs it is the change in their gap,
    clean minus corrupted, and the mean's change is in `change`. Heads after the feature's layer
    have an effect of 0. In half precision, an effect within the measured rounding error is NaN,
    and `ValueError` is raised if all are, or if the paired gap is.

    Args:
        texts: Any input of `Lens.analyze`.
        feature: One feature or behaviour, or a list of them, as for `patch`.
        method: `"exact"` runs every ablation. `"attribution"` estimates them all from one
            gradient, so confirm its top heads with `"exact"`.
        mode: What replaces a head's output: `"zero"`, its `"mean"` on the reference texts, or with
            `"resample"` its output on them.
        reference: The reference texts. By default a fifth of `texts`, up to 16 and in whole
            groups, is held out.
        graph: How attention becomes a graph: `"paper"`, `"response"` or a `Graph`.
        chat: Format each prompt and text as a user's and an assistant's turn.
        seed: The seed of the reference split and the bootstrap.
        save_as: Save checkpoints in `<save_as>.work`, and resume from them.
        progress: Show a progress bar.
    """
    check_choice("method", method, EffectMethod)
    readout = Readout.from_features(lens.adapter, feature, graph, chat)
    last_layer = max(feature.layer for feature in readout.features)
    corpus, reference = _read_with_reference(texts, reference, mode, seed)
    heads = [head for head in lens.adapter.heads if head.layer <= last_layer]

    with open_run(lens.runner, save_as, progress=progress) as run:
        sweep = Sweep.from_corpus(run, corpus, readout)
        contrast = Contrast.from_sweep(sweep, seed)
        check_paired_gap(sweep)
        values = compute_ablation_values(sweep, heads, mode, reference, seed)
        ablations = [HeadAblation([head], values) for head in heads]
        if method == "exact":
            result = sweep.with_optional_recording().measure_features("Ablating heads", ablations)
            changes = result.compute_effects()
        else:
            # Each text needs its own gradient at every token, so no prefix is shared.
            unshared = replace(sweep, share_prefixes=False)
            result = unshared.compute_attributions("Screening heads", HeadAblation(heads, values))
            changes = np.hstack([layer.sum(1, dtype=float) for layer in result.outputs])
        changes = np.pad(changes, ((0, 0), (0, len(lens.adapter.heads) - len(heads)), (0, 0)))
        tables, errors = [], []
        for feature, change in zip(readout.features, np.moveaxis(changes, -1, 0), strict=True):
            effects = {"effect": compute_replicate_means(change, contrast.weights)}
            if sweep.pairs is not None:
                effects = {
                    "effect": contrast.compute_paired_gap(change),
                    "change": effects["effect"],
                }
            tables.append(pd.DataFrame(lens.adapter.heads).join(tabulate_intervals(effects)))
            errors.append(
                _mask_rounding_noise(tables[-1], sweep.with_features([feature]), ablations, method)
            )
        measure = "change" if sweep.pairs is None else "paired_gap_change"
        metadata = sweep.get_metadata() | {"feature": readout.names, "measure": measure}
    metadata["rounding_error"] = errors if readout.is_list else errors[0]
    return register_inputs(set_metadata(readout.join_tables(tables), **metadata), corpus)


def ablation_study(
    lens: Lens,
    texts: Texts,
    *,
    feature: Features | None = None,
    k: int | None = None,
    ks: Iterable[int] | None = None,
    heads: Iterable[HeadName] | None = None,
    mode: AblationMode = "mean",
    reference: Texts | None = None,
    random_sets: int = 49,
    curve_sets: int = 5,
    graph: GraphName | Graph = "paper",
    chat: bool = False,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> Study:
    """Test whether some heads cause a feature, or its gap between valid and invalid texts.

    The heads are ablated, and so are random sets with as many heads in each layer. In the
    feature's own layer their patterns are ablated too: to their mean, or with `"zero"` to uniform.

    Args:
        texts: Any input of `Lens.analyze`. With labels the gap is tested, and for minimal pairs
            the paired gap.
        feature: The feature or behaviour to test, as for `patch`. By default, `hfer` at the last
            layer. Choose it, and `k`, before you look at any result. Of a list, the first is
            tested and the others are described in `changes`.
        k: The one number of heads to test. By default the largest of `ks`, or all of `heads`,
            or else 10 (a quarter of a smaller model's heads).
        ks: Further numbers of heads, for a dose-response curve. By default 1, 2, 4 and so on.
        heads: The heads to ablate, most important first. By default, the induction heads in the
            order of their scores.
        mode: What replaces a head's output: `"zero"`, its `"mean"` on the reference texts, or with
            `"resample"` its output on them.
        reference: The reference texts. By default a fifth of `texts`, up to 16 and in whole
            groups, is held out.
        random_sets: The number of random sets of `k` heads that the test compares with.
        curve_sets: The number of random sets for each of `ks`.
        graph: How attention becomes a graph: `"paper"`, `"response"` or a `Graph`.
        chat: Format each prompt and text as a user's and an assistant's turn.
        seed: The seed of the head scores, the reference split, the random sets and the bootstrap.
        save_as: Save checkpoints in `<save_as>.work`, and resume from them.
        progress: Show a progress bar.
    """
    adapter = lens.adapter
    readout = Readout.from_features(adapter, feature or ("hfer", -1), graph, chat)
    check_layer_features(readout, "head_effects")
    feature = readout.features[0]
    if random_sets < 1:
        raise ParameterError(Argument("random_sets", random_sets), " must be at least 1")
    if curve_sets < 0:
        raise ParameterError(Argument("curve_sets", curve_sets), " must be at least 0")
    readout = readout.with_diagnostics(adapter.layers)
    readout = readout.with_features([*readout.features, LOSS])
    named_heads = None if heads is None else adapter.check_heads(heads)
    k, ks = _resolve_head_counts(k, ks, named_heads, len(adapter.heads))
    corpus, reference = _read_with_reference(texts, reference, mode, seed)

    with open_run(lens.runner, save_as, progress=progress) as run:
        scores = induction_scores(lens, seed=seed)
        config = StudyConfig(
            feature=feature,
            target=named_heads or rank_heads(scores, "score"),
            by_induction=named_heads is None,
            k=k,
            random_set_counts=dict.fromkeys(ks, curve_sets) | {k: random_sets},
            mode=mode,
            seed=seed,
        )
        return run_study(Sweep.from_corpus(run, corpus, readout), config, reference, scores)


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """The test that a study declares before it runs: one `feature` under the first `k` heads.

    Attributes:
        target: The heads, most important first.
        by_induction: Whether `target` was ranked by induction score.
        random_set_counts: For each number of heads, the number of matched random sets.
    """

    feature: Feature
    target: Sequence[Head]
    by_induction: bool
    k: int
    random_set_counts: Mapping[int, int]
    mode: AblationMode
    seed: int


class _Condition(NamedTuple):
    """Heads to ablate together. Unless `is_detailed`, only the tested feature is measured."""

    kind: Literal["target", "previous_token", "random"]
    heads: Sequence[Head]
    is_detailed: bool = True


def run_study(
    sweep: Sweep, config: StudyConfig, reference: Corpus | None, scores: pd.DataFrame
) -> Study:
    """Ablate the target heads and their controls, and test the target against the random sets."""
    sweep = sweep.with_optional_recording()
    feature_sweep = sweep.with_features([config.feature])
    readout = sweep.readout
    contrast = Contrast.from_sweep(sweep, config.seed)
    conditions = _build_conditions(config, scores, sweep.run.model.adapter.n_heads)
    heads = [head for condition in conditions for head in condition.heads]
    pattern_layer = get_pattern_layer(config.feature)
    if all(head.layer != pattern_layer for head in config.target[: max(config.random_set_counts)]):
        pattern_layer = None
    values = compute_ablation_values(
        sweep, heads, config.mode, reference, config.seed, pattern_layer
    )
    ablations = [HeadAblation(condition.heads, values, pattern_layer) for condition in conditions]
    readouts = [readout if c.is_detailed else feature_sweep.readout for c in conditions]
    result = sweep.measure_features("Ablating heads", ablations, readouts)

    def get_values(indices: Iterable[int], features: Sequence[Feature]) -> SweepResult:
        baseline = readout.get_columns(result.baseline, features)
        outputs = [readouts[i].get_columns(result.outputs[i], features) for i in indices]
        return SweepResult(baseline, baseline, outputs)

    table = pd.DataFrame(
        (
            index,
            kind,
            len(heads),
            " ".join(map(str, heads)),
            len({*heads} & {*config.target[: len(heads)]}),
        )
        for index, (kind, heads, _) in enumerate(conditions)
    ).set_axis(["condition", "kind", "k", "heads", "overlap"], axis=1)
    detailed = [index for index, condition in enumerate(conditions) if condition.is_detailed]
    features = [feature for feature in readout.features if feature != LOSS]
    changes = table.loc[detailed, ["kind", "k", "condition"]]
    changes = changes.merge(pd.DataFrame(features)[["metric", "layer"]], how="cross")
    changes = changes.join(contrast.tabulate_changes(get_values(detailed, features)))

    tested = get_values(table.index, [config.feature])
    table = table.join(contrast.tabulate_changes(tested))
    baseline = tabulate_intervals(contrast.compute_statistics(tested.baseline)).iloc[0].to_dict()

    losses = {}
    if LOSS in readout.features:
        losses["loss"] = get_values(detailed, [LOSS]), contrast.weights
    else:
        detailed = [index for index in detailed if conditions[index].kind == "target"]
    losses["repeat_loss"] = (
        _measure_repeat_loss(sweep, [ablations[index] for index in detailed], config.seed),
        sample_bootstrap_weights(np.arange(_REPEAT_SEQUENCE_COUNT), config.seed),
    )
    for name, (loss, weights) in losses.items():
        baseline[name] = float(loss.baseline.mean())
        loss_changes = Contrast(weights).tabulate_changes(loss).set_axis(detailed)
        table = table.join(loss_changes.add_prefix(f"{name}_"))

    target = conditions.index(_Condition("target", config.target[: config.k]))
    pairs = contrast.match_rows()
    # With the whole readout, since the layers that are read determine the attention kernels.
    errors = measure_rounding_errors(sweep, pairs, [] if pairs else [ablations[target]])
    study = Study(
        conclusion="",
        feature=config.feature,
        k=config.k,
        measure=contrast.measure,
        p=None,
        conditions=table,
        changes=changes,
        baseline=baseline,
        scores=scores,
        record=sweep.get_metadata()
        | {"mode": config.mode, "seed": config.seed, "n_texts": len(sweep.corpus)}
        | {"reference": [] if reference is None else reference.frame["id"].tolist()},
        rounding_error=None
        if errors is None
        else readout.get_columns(errors, [config.feature]).item(),
    )
    difference = contrast.compute_difference(tested.baseline, tested.outputs[target])
    study = add_test_result(study, conditions[target].heads, config.by_induction, difference)
    return register_inputs(study, sweep.corpus, reference)


def compute_ablation_values(
    sweep: Sweep,
    heads: Sequence[Head],
    mode: AblationMode,
    reference: Corpus | None,
    seed: int,
    pattern_layer: int | None = None,
) -> AblationValues:
    chat = sweep.readout.config.chat
    plan = None if reference is None else sweep.run.model.build_plan(reference, [], chat)
    sites = get_head_sites(heads, pattern_layer)
    return AblationValues.from_reference([(s.layer, s.hook_name) for s in sites], mode, plan, seed)


def check_layer_features(readout: Readout, alternative: str) -> None:
    """Raise if a feature is one head's, and advise `alternative`."""
    for feature in readout.features:
        if feature.head is not None:
            advice = f" names a head; give a layer's feature, or use `{alternative}`"
            raise ParameterError(Argument("feature", str(feature)), advice)


def get_dose_levels(k: int) -> list[int]:
    """Return the powers of two below `k`, the head counts of a dose-response curve."""
    return [2**power for power in range(int(k).bit_length()) if 2**power < k]


def sample_matched_sets(
    heads: Sequence[Head], n_heads: int, count: int, rng: np.random.Generator
) -> list[list[Head]]:
    """Sample up to `count` distinct other sets with as many heads in each layer as `heads`.

    The empirical p is exact only if `heads` is exchangeable with them, so they cannot simply avoid
    it. But a set that contains much of it is a poor control. So all sets are sampled with little
    pairwise overlap, and each layer's heads are permuted so that a random set becomes `heads`.
    """
    sizes = Counter(head.layer for head in heads)
    sets = _sample_low_overlap_sets(sizes, n_heads, count + 1, rng)
    pivot = sets.pop(rng.integers(len(sets)))

    def shuffle_layer(layer: int, leading: Collection[Head]) -> list[Head]:
        shuffled = [Head(layer, head) for head in rng.permutation(n_heads).tolist()]
        return sorted(shuffled, key=lambda head: head not in leading)

    permutation = {}
    for layer in sorted(sizes):
        permutation.update(
            zip(shuffle_layer(layer, pivot), shuffle_layer(layer, heads), strict=True)
        )
    return [sorted(permutation[head] for head in head_set) for head_set in sets]


def _sample_low_overlap_sets(
    sizes: Mapping[int, int], n_heads: int, count: int, rng: np.random.Generator
) -> list[frozenset[Head]]:
    """Sample distinct sets, each the candidate that overlaps least with the earlier sets."""
    max_count = math.prod(math.comb(n_heads, size) for size in sizes.values())
    sets: list[frozenset[Head]] = []

    def sample_set() -> frozenset[Head]:
        return frozenset(
            Head(layer, head)
            for layer, size in sorted(sizes.items())
            for head in rng.permutation(n_heads)[:size].tolist()
        )

    def count_overlaps(candidate: frozenset[Head]) -> list[int]:
        return sorted((len(candidate & head_set) for head_set in sets), reverse=True)

    while len(sets) < min(count, max_count):
        best = min((sample_set() for _ in range(_CANDIDATE_SET_COUNT)), key=count_overlaps)
        if best not in sets:
            sets.append(best)
    return sets


def _build_conditions(config: StudyConfig, scores: pd.DataFrame, n_heads: int) -> list[_Condition]:
    """For each head count, list the target, the top previous-token heads and the random sets."""
    previous_token_heads = rank_heads(scores, "previous_token")
    conditions = []
    for k, count in sorted(config.random_set_counts.items()):
        conditions.append(_Condition("target", config.target[:k]))
        conditions.append(_Condition("previous_token", previous_token_heads[:k]))
        rng = np.random.default_rng([config.seed, k])
        for index, heads in enumerate(sample_matched_sets(config.target[:k], n_heads, count, rng)):
            conditions.append(_Condition("random", heads, index < _DETAILED_RANDOM_SET_COUNT))
    return conditions


def _resolve_head_counts(
    k: int | None, ks: Iterable[int] | None, named_heads: Sequence[Head] | None, head_count: int
) -> tuple[int, list[int]]:
    ks = None if ks is None else list(ks)
    max_count = head_count if named_heads is None else len(named_heads)
    if named_heads == []:
        raise ParameterError(Argument("heads"), " must name at least one head")
    for name, count in [("k", k), *(("ks", count) for count in ks or ())]:
        if count is not None and not 1 <= count <= max_count:
            reason = f" is not a possible number of heads; the valid range is 1 to {max_count}"
            raise ParameterError(Argument(name, count), reason)
    if k is None and ks:
        k = max(ks)
    elif k is None:
        k = max_count if named_heads else min(_DEFAULT_HEAD_COUNT, max(1, head_count // 4))
    return k, get_dose_levels(k) if ks is None else ks


def _read_with_reference(
    texts: Texts, reference: Texts | None, mode: AblationMode, seed: int
) -> tuple[Corpus, Corpus | None]:
    """Read the graded `texts` and the `reference`, which by default is held out from them."""
    check_choice("mode", mode, AblationMode)
    corpus = Corpus.from_input(texts)
    if "label" in corpus.frame:
        is_graded, notes = select_graded(corpus.frame)
        corpus = select_texts(corpus, is_graded)
        for note in notes:
            warnings.warn(note, stacklevel=3)
    if mode == "zero":
        return corpus, None
    if reference is not None:
        return corpus, Corpus.from_input(reference)
    if not get_group_codes(corpus).any():
        advice = ", or texts from at least two groups so that one can be held out"
        raise ParameterError(Argument("mode", mode), " needs ", Argument("reference"), advice)
    text_count = min(_MAX_REFERENCE_TEXTS, int(_REFERENCE_FRACTION * len(corpus)))
    held_out, remaining = split_by_group(corpus, text_count, seed)
    return remaining, held_out


def _measure_repeat_loss(sweep: Sweep, ablations: Sequence[HeadAblation], seed: int) -> SweepResult:
    """Measure the loss on repeated random tokens, other than those of the head scores."""
    runner = sweep.run.model
    rows, period = sample_repeated_tokens(runner, _REPEAT_SEQUENCE_COUNT, _REPEAT_PERIOD, seed + 1)
    texts = [Tokens(i, i, ids, len(ids) - period + 1) for i, ids in enumerate(rows)]
    sweep = replace(sweep, plan=replace(sweep.plan, texts=texts), share_prefixes=False)
    return sweep.with_features([LOSS]).measure_features("Testing copying", ablations)


def _mask_rounding_noise(
    table: pd.DataFrame, sweep: Sweep, ablations: Sequence[HeadAblation], method: EffectMethod
) -> float | None:
    """Set the effects within rounding error to NaN in `table`, and return the first head's error.

    Ablating the first head changes the rounding in every later layer, so its error is a threshold
    for all heads. An exact effect is a difference of rounded values, and must exceed its own too.
    """
    errors = measure_rounding_errors(sweep, sweep.pairs, ablations[:1])
    if errors is None:
        return None
    (feature,) = sweep.readout.features
    # A head's output reaches its own layer's signal, but not its attention.
    reads_signal = all(metric.needs_signal for metric in sweep.readout.config.metrics)
    rows = [
        row for row, spec in enumerate(ablations) if spec.first_layer < feature.layer + reads_signal
    ]
    magnitudes = table["effect"][rows].abs()
    thresholds = pd.Series(errors.item(), rows)
    unconfirmed = [row for row in rows[1:] if magnitudes[row] > thresholds[row]]
    if method == "exact" and unconfirmed:
        specs = [ablations[row] for row in unconfirmed]
        head_errors = measure_rounding_errors(sweep.with_optional_recording(), sweep.pairs, specs)
        assert head_errors is not None
        thresholds[unconfirmed] = head_errors.ravel()
    is_noise = magnitudes <= thresholds
    if rows and is_noise.all():
        row = magnitudes.idxmax()
        subject = f"the largest effect on {feature}"
        dtype = sweep.get_metadata()["dtype"]
        raise ValueError(describe_rounding(subject, magnitudes[row], thresholds[row], dtype))
    table.loc[is_noise.index[is_noise], ["effect", "effect_low", "effect_high"]] = np.nan
    return errors.item()
