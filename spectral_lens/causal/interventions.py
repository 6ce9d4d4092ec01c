"""The interventions that a sweep applies: head ablation, activation patching and path patching."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from spectral_lens.engine.ablation import AblationValues, get_head_sites
from spectral_lens.engine.batching import Batch, BatchPlanner
from spectral_lens.engine.executor import ActivationRecording, ForwardPass
from spectral_lens.identifiers import Head, HeadInput
from spectral_lens.model.adapter import (
    HOOK_MLP_OUT,
    HOOK_PATTERN,
    HOOK_RESID_POST,
    HOOK_RESID_PRE,
    HOOK_Z,
    HookLocation,
    HookName,
)
from spectral_lens.model.interventions import Intervention, RecordedSource, Site

_INPUT_HOOKS: dict[HeadInput, HookName] = {
    "queries": "attn.hook_q",
    "keys": "attn.hook_k",
    "values": "attn.hook_v",
}


@dataclass(frozen=True)
class BaselineRun:
    """A batch that has been run without interventions.

    Attributes:
        recording: The batch's activations. It is empty if they did not fit in memory.
        source_recording: The activations of the source inputs, if the sweep has any.
    """

    planner: BatchPlanner
    batch: Batch
    recording: ActivationRecording
    source_recording: ActivationRecording

    def restore_site(self, site: Site, start: int) -> Intervention:
        """Build the intervention that holds `site` at its baseline from position `start` on."""
        return Intervention(site, self.recording.get_source(site.layer, site.hook_name, start))

    def record_layer(
        self, layer: int, interventions: Sequence[Intervention], hook_names: Sequence[HookName]
    ) -> ActivationRecording:
        """Run only `layer` under `interventions`, and record its `hook_names`."""
        recording = ActivationRecording(recorded_hooks=[(layer, name) for name in hook_names])
        planner = replace(self.planner, reducers=[])
        ForwardPass(
            planner, self.batch, interventions, recording, replay=self.recording, last_layer=layer
        ).run()
        return recording


class InterventionSpec(Protocol):
    """An intervention that applies to any batch. Its `repr` is its checkpoint key."""

    @property
    def first_layer(self) -> int:
        """The first layer that can differ from the baseline run."""
        ...

    @property
    def baseline_hooks(self) -> Collection[HookLocation]:
        """The activations that it reads from `BaselineRun.recording`."""
        return ()

    @property
    def source_hooks(self) -> Collection[HookLocation]:
        """The activations that it reads from `BaselineRun.source_recording`."""
        return ()

    def build_interventions(self, baseline: BaselineRun) -> list[Intervention]: ...


@dataclass(frozen=True)
class HeadAblation(InterventionSpec):
    """Replace the outputs of `heads`, and in `pattern_layer` their patterns, by `values`."""

    heads: Sequence[Head]
    values: AblationValues
    pattern_layer: int | None = None

    @property
    def first_layer(self) -> int:
        return min(self.heads).layer

    def build_interventions(self, baseline: BaselineRun) -> list[Intervention]:
        sites = get_head_sites(self.heads, self.pattern_layer)
        return [
            Intervention(site, self.values.sources[site.layer, site.hook_name]) for site in sites
        ]


@dataclass(frozen=True)
class ActivationPatch(InterventionSpec):
    """Patch `sites` from each text's source input, and hold `frozen_sites` at their baseline.

    A text equals its source in the batch's prefix, which is therefore neither patched nor rerun.

    Attributes:
        positions: The only token to patch in each text, indexed by `Tokens.position`.
    """

    sites: Sequence[Site]
    frozen_sites: Sequence[Site] = ()
    positions: Sequence[int] | None = None

    @property
    def first_layer(self) -> int:
        return min(site.layer for site in self.sites)

    @property
    def baseline_hooks(self) -> Collection[HookLocation]:
        return {(site.layer, site.hook_name) for site in self.frozen_sites}

    @property
    def source_hooks(self) -> Collection[HookLocation]:
        return {(site.layer, site.hook_name) for site in self.sites}

    def build_interventions(self, baseline: BaselineRun) -> list[Intervention]:
        start = baseline.batch.prefix_length
        frozen = [baseline.restore_site(site, start) for site in self.frozen_sites]
        return build_tiled_patches([self], baseline, 1) + frozen


def build_tiled_patches(
    patches: Sequence[ActivationPatch], baseline: BaselineRun, tile_count: int
) -> list[Intervention]:
    """Apply each of `patches` to one tile of a batch that repeats its texts `tile_count` times."""
    batch, n_heads = baseline.batch, baseline.planner.adapter.n_heads
    texts = batch.texts[: len(batch.texts) // tile_count]
    masks: dict[HookLocation, Tensor] = {}
    for tile, patch in enumerate(patches):
        is_patched = torch.ones(len(texts), batch.length, dtype=torch.bool)
        if patch.positions is not None:
            positions = torch.tensor([patch.positions[text.position] for text in texts])
            is_patched = torch.arange(batch.length) == positions[:, None]
        sites = [site for site in patch.sites if site.layer < baseline.planner.depth]
        for site in sites if is_patched[:, batch.prefix_length :].any() else ():
            width = n_heads if site.hook_name in (HOOK_Z, HOOK_PATTERN) else 1
            mask = torch.zeros(tile_count, *is_patched.shape, width)
            mask = masks.setdefault((site.layer, site.hook_name), mask)
            mask[tile][..., site.heads or slice(None)] = is_patched[..., None].float()
    get_source = partial(baseline.source_recording.get_source, start=batch.prefix_length)
    return [
        Intervention(
            Site(*location), get_source(*location), None if mask.all() else mask.flatten(0, 1)
        )
        for location, mask in masks.items()
    ]


@dataclass(frozen=True)
class PathPatch(InterventionSpec):
    """Apply `sender` only along the direct path into one input of the `receivers`.

    Its change to the residual stream bypasses every MLP and every other head. Each receiver's
    pattern and output are recomputed from that input, and the forward pass continues from them.

    Attributes:
        sender: A patch or an ablation of heads in one layer.
        receivers: Heads in later layers.
    """

    sender: InterventionSpec
    receivers: Sequence[Head]
    into: HeadInput

    @property
    def first_layer(self) -> int:
        return min(self.receivers).layer

    @property
    def baseline_hooks(self) -> Collection[HookLocation]:
        layer = self.sender.first_layer
        hooks: set[HookLocation] = {(layer, HOOK_MLP_OUT), (layer, HOOK_RESID_POST)}
        for head in self.receivers:
            hooks |= {(head.layer, name) for name in (HOOK_RESID_PRE, *self._frozen_inputs)}
        return hooks

    @property
    def source_hooks(self) -> Collection[HookLocation]:
        return self.sender.source_hooks

    def build_interventions(self, baseline: BaselineRun) -> list[Intervention]:
        sender_interventions = self.sender.build_interventions(baseline)
        if not sender_interventions:
            return []
        delta = self._compute_residual_delta(baseline, sender_interventions)
        interventions = []
        for site in get_head_sites(self.receivers):
            recording = self._record_receivers(baseline, site.layer, delta)
            for name in HOOK_PATTERN, HOOK_Z:
                source = recording.get_source(site.layer, name, delta.start)
                interventions.append(Intervention(replace(site, hook_name=name), source))
        return interventions

    @property
    def _frozen_inputs(self) -> list[HookName]:
        return [name for head_input, name in _INPUT_HOOKS.items() if head_input != self.into]

    def _compute_residual_delta(
        self, baseline: BaselineRun, interventions: Sequence[Intervention]
    ) -> RecordedSource:
        """Compute what `interventions` add to the residual stream, with the layer's MLP frozen."""
        layer = self.sender.first_layer
        start = min(intervention.source.start for intervention in interventions)
        frozen_mlp = baseline.restore_site(Site(layer, HOOK_MLP_OUT), start)
        recording = baseline.record_layer(layer, [*interventions, frozen_mlp], [HOOK_RESID_POST])
        after = recording.get_source(layer, HOOK_RESID_POST, start).chunks
        before = baseline.recording.get_source(layer, HOOK_RESID_POST).chunks
        return RecordedSource({offset: chunk - before[offset] for offset, chunk in after.items()})

    def _record_receivers(
        self, baseline: BaselineRun, layer: int, delta: RecordedSource
    ) -> ActivationRecording:
        """Record the patterns and head outputs of `layer`, with `delta` added only to `into`."""
        residual = baseline.recording.get_source(layer, HOOK_RESID_PRE).chunks
        shifted = {offset: residual[offset] + chunk for offset, chunk in delta.chunks.items()}
        interventions = [Intervention(Site(layer, HOOK_RESID_PRE), RecordedSource(shifted))]
        for name in self._frozen_inputs:
            interventions.append(baseline.restore_site(Site(layer, name), delta.start))
        return baseline.record_layer(layer, interventions, [HOOK_PATTERN, HOOK_Z])
