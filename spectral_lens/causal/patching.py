"""Activation patching and path patching: the fraction of a paired gap that each site recovers."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float

from spectral_lens.causal.contrasts import compute_replicate_means, get_group_codes
from spectral_lens.causal.interventions import ActivationPatch, InterventionSpec, PathPatch
from spectral_lens.causal.pairs import MinimalPairs, locate_positions, read_pairs
from spectral_lens.causal.readout import Features, Readout
from spectral_lens.causal.rounding import FLOAT32_TOLERANCE, check_paired_gap
from spectral_lens.causal.sweep import Sweep, SweepResult
from spectral_lens.config import EffectMethod, Graph, GraphName, check_choice, check_layer
from spectral_lens.data.corpus import Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.identifiers import (
    Feature,
    Head,
    HeadInput,
    HeadName,
    PatchDirection,
    SiteName,
)
from spectral_lens.lens import Lens
from spectral_lens.model.adapter import (
    HOOK_MLP_OUT,
    HOOK_PATTERN,
    HOOK_RESID_PRE,
    HOOK_Z,
    HookName,
    ModelAdapter,
)
from spectral_lens.model.interventions import Site
from spectral_lens.provenance import set_metadata
from spectral_lens.runner.context import open_run
from spectral_lens.stats.bootstrap import (
    MIN_GROUP_COUNT,
    BootstrapWeights,
    compute_intervals,
    sample_bootstrap_weights,
)

_MIN_RELATIVE_GAP = 1e-3  # The mean gap over the mean absolute gap. Below it, the pairs cancel.
_MAX_SHORT_SWEEP = 8  # In patches.
_SITE_HOOKS: dict[SiteName, HookName] = {
    "head": HOOK_Z,
    "pattern": HOOK_PATTERN,
    "mlp": HOOK_MLP_OUT,
    "resid": HOOK_RESID_PRE,
}


def patch(
    lens: Lens,
    pairs: Texts,
    feature: Features,
    *,
    site: SiteName = "head",
    method: EffectMethod = "exact",
    layers: Iterable[int] | None = None,
    heads: Iterable[HeadName] | None = None,
    together: bool = False,
    by_position: bool = False,
    receivers: Iterable[HeadName] | None = None,
    into: HeadInput = "keys",
    direction: PatchDirection = "restore",
    graph: GraphName | Graph = "paper",
    chat: bool = False,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Patch each site in turn from the clean input into the corrupted input.

    The result has `layer`, `head`, and `recovered` with its 95% interval. That is the mean change
    in the feature over the pairs' mean gap: 0 if the site recovers none of the gap, 1 if all.
    In half precision, a gap within the measured rounding error raises `ValueError`.

    Args:
        pairs: Minimal pairs. A clean input (`label` true) and its corrupted input share a `pair`
            or else a `group`, and have equally many tokens.
        feature: A metric and its layer, such as `"entropy@7"`, `"fiedler@5.1"` for head 1, or
            `(metric, 7)` for your own `Metric`. Or a behaviour: `"logit_diff"`, `"loss"`, `"kl"`,
            or a function of one text's logits `[1, token, d_vocab]` and, optionally, of its row.
            A list shares one sweep, and adds the column `feature`.
        site: The activation to patch: a `"head"`'s output, its attention `"pattern"`, an
            `"mlp"`'s output, or `"resid"`, the residual stream as it enters a layer.
        method: `"exact"` runs every patch. `"attribution"` estimates them all from one gradient,
            so confirm its top sites with `"exact"`.
        layers: The layers to patch. By default, all up to the feature's.
        heads: The only heads to patch, such as `["5.1", "6.9"]`.
        together: Patch all the selected sites at once, which gives one row.
        by_position: Patch one token at a time, which adds `position` and one pair's `token`.
            If the pairs have named `positions`, only those are patched.
        receivers: Path patching: patch each earlier head only along its direct path into these.
        into: The input of the `receivers` to patch: `"queries"`, `"keys"` or `"values"`.
        direction: `"break"` patches from the corrupted input into the clean one, and `recovered`
            is then the fraction of the gap that is removed.
        graph: How attention becomes a graph: `"paper"`, `"response"` or a `Graph`.
        chat: Format each prompt and text as a user's and an assistant's turn.
        seed: The seed of the bootstrap.
        save_as: Save checkpoints in `<save_as>.work`, and resume from them.
        progress: Show a progress bar.
    """
    check_choice("site", site, SiteName)
    check_choice("method", method, EffectMethod)
    check_choice("into", into, HeadInput)
    check_choice("direction", direction, PatchDirection)
    readout = Readout.from_features(lens.adapter, feature, graph, chat)
    feature = max(readout.features, key=lambda feature: feature.layer)
    receiver_heads = []
    if receivers is not None:
        receiver_heads = lens.adapter.check_heads(receivers, "receivers")
        _check_path_options(receiver_heads, feature, site, method, together)
    last_layer = min(receiver_heads).layer - 1 if receiver_heads else feature.layer
    sites = _select_sites(lens.adapter, site, layers, heads, last_layer)
    if receiver_heads and max(sender.layer for sender in sites) > last_layer:
        argument = Argument("receivers", list(map(str, receiver_heads)))
        raise ParameterError("a path into ", argument, " must start in an earlier layer")
    corpus = read_pairs(pairs)

    with open_run(lens.runner, save_as, progress=progress) as run:
        sweep = Sweep.from_corpus(run, corpus, readout)
        patcher = Patcher.from_sweep(sweep, direction, seed)
        error = check_paired_gap(sweep)
        positions = _list_positions(patcher) if by_position else {None: None}
        groups = [sites] if together else [[member] for member in sites]
        patches = [
            ActivationPatch(group, positions=indices)
            for group in groups
            for indices in positions.values()
        ]
        if method == "exact":
            if len(patches) > _MAX_SHORT_SWEEP:
                patcher.measure_gaps()  # A gap that is too small raises before the long sweep.
            upstream = [head for head in receiver_heads if head.layer <= feature.layer]
            specs = [PathPatch(spec, upstream, into) for spec in patches] if upstream else patches
            effects = patcher.measure_effects("Patching", specs)
        else:
            effects = _estimate_patch_effects(patcher, patches)
        metadata = sweep.get_metadata()

    labels = _label_patches(groups)
    if by_position:
        strings = patcher.get_token_strings()
        longest = max(patcher.sweep.plan.texts, key=len).position
        tokens = [
            (name, strings[indices[longest]]) for name, indices in positions.items() if indices
        ]
        labels = labels.merge(pd.DataFrame(tokens, columns=["position", "token"]), how="cross")
    tables = []
    for feature, effect in zip(readout.features, effects, strict=True):
        tables.append(labels.join(patcher.tabulate_recovery(effect)))
        if not _check_gap_interval(patcher, feature, effect):  # A ratio to 0 is unbounded.
            tables[-1][["recovered_low", "recovered_high"]] = np.nan
    gaps = [float(effect.gaps.mean()) * (1 if direction == "restore" else -1) for effect in effects]
    metadata |= {"feature": readout.names, "site": site, "method": method, "direction": direction}
    metadata |= {"gap": gaps if readout.is_list else gaps[0], "n_pairs": len(effects[0].gaps)}
    table = set_metadata(readout.join_tables(tables), **metadata, rounding_error=error)
    return register_inputs(table, corpus)


class PatchEffects(NamedTuple):
    """Each pair's source value (`gaps`) and patched values (`changes`), minus its baseline."""

    gaps: Float[np.ndarray, " pair"]
    changes: Float[np.ndarray, "pair *patch"]


@dataclass(frozen=True)
class Patcher:
    """A sweep over one input of each pair, with the other input as its source."""

    sweep: Sweep
    weights: BootstrapWeights
    direction: PatchDirection

    @staticmethod
    def from_sweep(sweep: Sweep, direction: PatchDirection, seed: int) -> "Patcher":
        pairs = MinimalPairs.from_frame(sweep.corpus.frame)
        clean, corrupted = zip(*pairs.align_texts(sweep.plan.texts), strict=True)
        texts, sources = (corrupted, clean) if direction == "restore" else (clean, corrupted)
        texts = [replace(text, position=index) for index, text in enumerate(texts)]
        weights = sample_bootstrap_weights(get_group_codes(sweep.corpus)[pairs.corrupted], seed)
        plan = replace(sweep.plan, texts=texts)
        return Patcher(replace(sweep, plan=plan, pairs=None, sources=sources), weights, direction)

    @property
    def feature(self) -> Feature:
        return self.sweep.readout.features[0]

    def get_token_strings(self) -> list[str]:
        """Return the tokens of the first longest patched text, or their ids without a tokenizer."""
        ids = max(self.sweep.plan.texts, key=len).ids
        runner = self.sweep.run.model
        if runner.tokenizer is None:
            return list(map(str, ids))
        return runner.text_tokenizer.decode_token_strings(ids)

    def measure_gaps(self) -> Float[np.ndarray, " pair"]:
        """Check every feature's gap, and return the first one's."""
        return self.measure_effects("Measuring the gap", [])[0].gaps

    def measure_effects(self, title: str, specs: Sequence[InterventionSpec]) -> list[PatchEffects]:
        """Measure the effects of `specs` on each feature."""
        result = self.sweep.with_retention("recordings").measure_features(title, specs)
        return self._split_features(result, result.compute_effects() if specs else result.baseline)

    def estimate_effects(self, hook_name: HookName, layers: Sequence[int]) -> list[PatchEffects]:
        """Run attribution patching. The changes have the shape `[pair, layer, position, head]`."""
        spec = ActivationPatch([Site(layer, hook_name) for layer in layers])
        result = self.sweep.compute_attributions("Screening", spec)
        return self._split_features(result, np.stack(result.outputs, 1, dtype=float))

    def tabulate_recovery(self, effects: PatchEffects) -> pd.DataFrame:
        """Tabulate each patch's mean change over the mean gap, with its interval."""
        changes = rearrange(effects.changes, "pair ... -> pair (...)")
        gaps = compute_replicate_means(effects.gaps[:, None], self.weights)
        with np.errstate(invalid="ignore", divide="ignore"):
            replicates = compute_replicate_means(changes, self.weights) / gaps
        return compute_intervals(replicates + 0.0, "recovered")  # The sum turns -0.0 into 0.0.

    def _split_features(self, result: SweepResult, changes: np.ndarray) -> list[PatchEffects]:
        """Split `changes` along its last axis, or raise if a mean gap is too small to divide by."""
        effects = []
        for index, feature in enumerate(self.sweep.readout.features):
            gaps = (result.source - result.baseline)[:, index]
            rounding_error = FLOAT32_TOLERANCE * np.abs(result.baseline[:, index]).mean()
            if abs(gaps.mean()) <= max(rounding_error, _MIN_RELATIVE_GAP * np.abs(gaps).mean()):
                raise ValueError(
                    f"the pairs' mean gap in {feature} is {abs(gaps.mean()):.2g}, too small to "
                    "divide by; choose a feature that separates them, as `trace` does"
                )
            effects.append(PatchEffects(gaps, changes[..., index]))
        return effects


def _check_path_options(
    receivers: Sequence[Head], feature: Feature, site: SiteName, method: str, together: bool
) -> None:
    argument = Argument("receivers", list(map(str, receivers)))
    if not receivers:
        raise ParameterError(Argument("receivers"), " must name at least one head")
    if min(receivers).layer > feature.layer:
        raise ParameterError(argument, f" lie after {feature}, so they cannot change it")
    options = ("site", site, "head"), ("method", method, "exact"), ("together", together, False)
    for name, value, required in options:
        if value != required:
            reason = "; path patching is exact, and takes one sender head at a time"
            raise ParameterError(argument, " conflicts with ", Argument(name, value), reason)


def _select_sites(
    adapter: ModelAdapter,
    site: SiteName,
    layers: Iterable[int] | None,
    heads: Iterable[HeadName] | None,
    last_layer: int,
) -> list[Site]:
    has_heads = site in ("head", "pattern")
    valid_layers = adapter.layers if has_heads else range(adapter.n_layers)
    if heads is not None and (layers is not None or not has_heads):
        conflict = Argument("layers") if has_heads else Argument("site", site)
        raise ParameterError(Argument("heads"), " conflicts with ", conflict)
    if layers is None:
        layers = [layer for layer in valid_layers if layer <= last_layer]
    layers = layers if isinstance(layers, Iterable) else [layers]
    layers = sorted({check_layer(layer, valid_layers) for layer in layers})
    if not has_heads:
        sites = [Site(layer, _SITE_HOOKS[site]) for layer in layers]
    else:
        heads = [head for head in adapter.heads if head.layer in layers] if heads is None else heads
        sites = [
            Site(layer, _SITE_HOOKS[site], [head]) for layer, head in adapter.check_heads(heads)
        ]
    if not sites:
        raise ValueError(f"no {site} site is selected in the layers up to {last_layer}")
    return sites


def _list_positions(patcher: Patcher) -> dict[str | int, list[int]]:
    """Return each pair's token index for every named position or, without any, for every index."""
    sweep = patcher.sweep
    frame, texts = sweep.corpus.frame, sweep.plan.texts
    if "positions" not in frame:
        return {index: [index] * len(texts) for index in range(sweep.max_length)}
    clean_rows = MinimalPairs.from_frame(frame).clean
    clean_texts = sweep.sources if patcher.direction == "restore" else texts
    rows = list(map(locate_positions, clean_texts, frame["positions"].iloc[clean_rows]))
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"every pair must name the same positions as the first: {[*rows[0]]}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _estimate_patch_effects(
    patcher: Patcher, patches: Sequence[ActivationPatch]
) -> list[PatchEffects]:
    """Sum the attributions over the sites and positions of each of `patches`."""
    last_layer = patcher.sweep.plan.planner.depth - 1  # Later sites have no effect.
    layers = sorted({min(site.layer, last_layer) for spec in patches for site in spec.sites})

    def sum_attributions(attributions: np.ndarray, spec: ActivationPatch) -> np.ndarray:
        by_position = np.zeros_like(attributions[:, 0, :, 0])
        for site in spec.sites:
            if site.layer <= last_layer:
                by_position += attributions[:, layers.index(site.layer), :, (site.heads or [0])[0]]
        if spec.positions is None:
            return by_position.sum(1)
        return by_position[range(len(by_position)), spec.positions]

    return [
        PatchEffects(gaps, np.stack([sum_attributions(changes, spec) for spec in patches], 1))
        for gaps, changes in patcher.estimate_effects(patches[0].sites[0].hook_name, layers)
    ]


def _check_gap_interval(patcher: Patcher, feature: Feature, effects: PatchEffects) -> bool:
    """Return whether the gap's interval excludes 0, and warn if it does not."""
    gap = compute_intervals(compute_replicate_means(effects.gaps[:, None], patcher.weights)).iloc[0]
    if np.isnan(gap["low"]):
        warnings.warn(
            f"too few independent pairs to test their gap in {feature} "
            f"({MIN_GROUP_COUNT} are needed), so `recovered` describes only these pairs",
            stacklevel=3,
        )
    elif gap["low"] <= 0 <= gap["high"]:
        warnings.warn(
            f"these pairs have no clear gap in {feature} (its interval contains 0), so "
            "`recovered` has no interval; `trace` finds a feature that has a gap",
            stacklevel=3,
        )
    return gap["low"] > 0 or gap["high"] < 0


def _label_patches(groups: Sequence[Sequence[Site]]) -> pd.DataFrame:
    """Tabulate each patch's location. A layer or head is missing if it has several, or none."""
    rows = []
    for first, *others in groups:
        layer = first.layer if all(site.layer == first.layer for site in others) else None
        rows.append(
            {"layer": layer, "head": first.heads[0] if first.heads and not others else None}
        )
    table = pd.DataFrame(rows)
    return table.astype({name: "Int64" for name in table if table[name].hasnans})
