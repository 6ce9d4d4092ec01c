"""Sweeps: features measured on the same texts under many interventions in turn."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from spectral_lens.causal.behaviors import (
    ResidualReducer,
    TargetTokens,
    add_targets,
)
from spectral_lens.causal.interventions import (
    ActivationPatch,
    BaselineRun,
    InterventionSpec,
    build_tiled_patches,
)
from spectral_lens.causal.pairs import MinimalPairs, NotPairedError, count_shared_tokens
from spectral_lens.causal.readout import FeatureValues, Readout
from spectral_lens.data.corpus import Corpus
from spectral_lens.engine.batching import Batch, Retention, TextGroup
from spectral_lens.engine.executor import ActivationRecording, ExecutionPlan, ForwardPass
from spectral_lens.engine.memory import is_out_of_memory
from spectral_lens.engine.prefix_cache import build_batches
from spectral_lens.identifiers import Feature
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_Z
from spectral_lens.model.interventions import Intervention
from spectral_lens.model.tokenization import Tokens
from spectral_lens.provenance import Metadata
from spectral_lens.runner.model_runner import ModelRun
from spectral_lens.storage.checkpoints import Arrays


class SweepResult(NamedTuple):
    """The values of a sweep, with the texts in order of position.

    Attributes:
        baseline: The features without intervention.
        source: The features of the source inputs, or `baseline` if the sweep has none.
        outputs: The features under each intervention, or the attributions of each site.
    """

    baseline: FeatureValues
    source: FeatureValues
    outputs: list[Float[np.ndarray, "text ..."]]

    def compute_effects(self) -> Float[np.ndarray, "text intervention feature"]:
        return np.stack(self.outputs, axis=1) - self.baseline[:, None]


@dataclass(frozen=True)
class Sweep:
    """Tokenized texts. Each batch has one baseline run, from which every intervention resumes.

    Attributes:
        plan: The texts to run, with the reducers of `readout`.
        pairs: The minimal pairs of `corpus`, or None if its texts are not all paired.
        sources: For activation patching, each text's source input, indexed by `Tokens.position`.
        share_prefixes: Whether a prefix that several texts share is run only once.
    """

    run: ModelRun
    corpus: Corpus
    readout: Readout
    plan: ExecutionPlan
    pairs: MinimalPairs | None = None
    sources: Sequence[Tokens] = ()
    share_prefixes: bool = True

    @staticmethod
    def from_corpus(run: ModelRun, corpus: Corpus, readout: Readout) -> "Sweep":
        reducers = readout.build_reducers(run.model.adapter)
        metric_reducers = [r for r in reducers if not isinstance(r, ResidualReducer)]
        plan = run.model.build_plan(corpus, metric_reducers, readout.config.chat)
        pairs, clean_indices = None, np.arange(len(corpus))
        with suppress(NotPairedError):
            candidates = MinimalPairs.from_frame(corpus.frame)
            candidates.align_texts(plan.texts)
            pairs = candidates
            clean_indices[pairs.corrupted] = pairs.clean
        if behaviors := readout.behaviors:
            plan = add_targets(plan, corpus, behaviors, run.model.text_tokenizer, clean_indices)
            planner = replace(plan.planner, reducers=reducers)
            plan = ExecutionPlan.from_texts(planner, plan.texts, plan.on_error)
        return Sweep(run, corpus, readout, plan, pairs)

    def with_features(self, features: Sequence[Feature]) -> "Sweep":
        readout = self.readout.with_features(features)
        reducers = readout.build_reducers(self.run.model.adapter)
        plan = replace(self.plan, planner=replace(self.plan.planner, reducers=reducers))
        return replace(self, readout=readout, plan=plan)

    def with_retention(self, retention: Retention) -> "Sweep":
        """Reserve memory for `retention`, or raise if a text then exceeds the budget."""
        return replace(self, plan=self.plan.with_retained_tensors(retention))

    def with_optional_recording(self) -> "Sweep":
        """Record baseline runs if they fit in memory. Otherwise ablations rerun every layer."""
        planner = replace(self.plan.planner, retention="recordings")
        if not all(map(planner.fits_in_memory, self.plan.texts)):
            return self
        return replace(self, plan=replace(self.plan, planner=planner))

    def get_metadata(self) -> Metadata:
        return self.run.model.get_provenance(self.readout.config, self.corpus).to_metadata()

    def measure_features(
        self,
        title: str,
        specs: Sequence[InterventionSpec] = (),
        readouts: Sequence[Readout] | None = None,
    ) -> SweepResult:
        """Measure the features without intervention, and then under each of `specs`.

        Args:
            title: The progress bar's title.
            readouts: For each spec, the part of the sweep's readout to measure. By default, all.
        """
        jobs = list(zip(specs, readouts or [self.readout] * len(specs), strict=True))
        patches = [s for s in specs if isinstance(s, ActivationPatch) and not s.frozen_sites]
        can_tile = len(patches) == len(specs) and readouts is None

        def measure_batch(baseline: BaselineRun, values: FeatureValues) -> list[np.ndarray]:
            if can_tile:
                return self._measure_tiles(patches, baseline, values)
            return [
                self._rerun_batch(spec.build_interventions(baseline), readout, baseline, values)
                for spec, readout in jobs
            ]

        return self.map_batches(title, specs, repr(jobs), measure_batch, can_tile)

    def compute_attributions(self, title: str, spec: InterventionSpec) -> SweepResult:
        """Estimate the effect of each site of `spec` to first order, from backward passes.

        The outputs have the shape `[text, position, head, feature]`.
        """
        adapter = self.run.model.adapter
        max_length = self.max_length

        def differentiate_batch(baseline: BaselineRun, _: FeatureValues) -> list[np.ndarray]:
            interventions = []
            strengths = []
            for intervention in spec.build_interventions(baseline):
                has_heads = intervention.site.hook_name in (HOOK_Z, HOOK_PATTERN)
                shape = len(baseline.batch.texts), max_length, adapter.n_heads if has_heads else 1
                strengths.append(torch.zeros(shape, requires_grad=True))
                interventions.append(replace(intervention, strength=strengths[-1]))
            forward_pass = ForwardPass(
                baseline.planner, baseline.batch, interventions, replay=baseline.recording
            )
            gradients = []
            with adapter.freeze_weights(), torch.enable_grad():
                values = self.readout.measure_features(forward_pass)
                zero = 0 * sum(strength.sum() for strength in strengths)  # No site may be upstream.
                for total in (values.sum(0) + zero).unbind():
                    gradients.append(torch.autograd.grad(total, strengths, retain_graph=True))
            return [np.stack(by_feature, -1) for by_feature in zip(*gradients, strict=True)]

        sweep = self.with_retention("gradients")
        return sweep.map_batches(title, [spec], f"attribution {spec!r}", differentiate_batch)

    @property
    def max_length(self) -> int:
        return max(map(len, self.plan.texts))

    def map_batches(
        self,
        title: str,
        specs: Sequence[InterventionSpec],
        description: str,
        compute_outputs: Callable[[BaselineRun, FeatureValues], list[np.ndarray]],
        can_tile: bool = False,
    ) -> SweepResult:
        """Checkpoint `compute_outputs` for each batch, under a key that includes `description`.

        With `can_tile`, it may get a batch that repeats its texts, and returns one tile's rows.
        """
        readout_key = self.readout.get_checkpoint_key()
        sweep_key = self.run.compute_key(readout_key, description, self.max_length)

        def compute_tiles(batch: Batch, tile_count: int) -> Arrays:
            tiled = replace(batch, texts=[*batch.texts] * tile_count)
            try:
                baseline, values, source_values = self._run_baseline(tiled, specs)
                outputs = compute_outputs(baseline, values)
            except (RuntimeError, MemoryError) as error:
                if tile_count == 1 or not is_out_of_memory(error):
                    raise
                return {}
            positions = np.array([text.position for text in batch.texts])
            arrays = [positions, values, source_values, *outputs]
            return {str(index): array[: len(positions)] for index, array in enumerate(arrays)}

        def compute_batch(batch: Batch) -> Arrays:
            tile_count = self._count_tiles(batch, len(specs)) if can_tile else 1
            return compute_tiles(batch, tile_count) or compute_tiles(batch, 1)

        def get_batch(batch: Batch) -> Arrays:
            texts = [*batch.texts, *self._get_sources(batch)]
            inputs = [sweep_key, *((text.position, text.start, text.ids) for text in texts)]
            targets = [text for text in texts if isinstance(text, TargetTokens)]
            inputs += [(text.answers, text.distractors, text.clean_ids) for text in targets]
            arrays = self.run.get_or_compute(inputs, lambda: compute_batch(batch))
            self.run.advance(len(batch.texts))
            return arrays

        with self.run.show_progress(title, len(self.plan.texts)):
            batches = list(self.plan.map_batches(get_batch, self._build_batches()))
        positions, *arrays = (
            np.concatenate([batch[str(index)] for batch in batches])
            for index in range(len(batches[0]))
        )
        order = np.argsort(positions)
        values, source_values, *outputs = (array[order] for array in arrays)
        return SweepResult(values, source_values, outputs)

    def _build_batches(self) -> list[Batch]:
        planner, texts = self.plan.planner, self.plan.texts
        if self.sources:
            lengths = map(count_shared_tokens, texts, self.sources)
            return planner.pack_groups(map(TextGroup, ([text] for text in texts), lengths))
        if not self.share_prefixes:
            return planner.pack_texts(texts)
        if self.pairs is not None:
            return planner.pack_groups(self.pairs.group_texts(texts))
        return build_batches(planner, texts, cache_prefixes=False)

    def _get_sources(self, batch: Batch) -> list[Tokens]:
        return [self.sources[text.position] for text in batch.texts] if self.sources else []

    def _run_baseline(
        self, batch: Batch, specs: Sequence[InterventionSpec]
    ) -> tuple[BaselineRun, FeatureValues, FeatureValues]:
        """Record what `specs` need, and measure the features of `batch` and of its sources."""
        planner = self.plan.planner
        hooks = {hook for spec in specs for hook in spec.baseline_hooks}
        resume_layers = {spec.first_layer for spec in specs} | {layer for layer, _ in hooks}
        source_hooks = {hook for spec in specs for hook in spec.source_hooks}
        recording = ActivationRecording(resume_layers, hooks)
        source_recording = ActivationRecording(recorded_hooks=source_hooks)
        record = None if planner.retention == "nothing" else recording
        values = self.readout.measure_features(ForwardPass(planner, batch, record=record))
        source_values = values
        if self.sources:
            source_batch = replace(batch, texts=self._get_sources(batch))
            source_pass = ForwardPass(planner, source_batch, record=source_recording)
            source_values = self.readout.measure_features(source_pass)
        baseline = BaselineRun(planner, batch, recording, source_recording)
        return baseline, values.numpy(), source_values.numpy()

    def _count_tiles(self, batch: Batch, patch_count: int) -> int:
        """Count the patches to run in one call, while the call's fixed cost dominates its time."""
        planner = self.plan.planner
        token_count = len(batch.texts) * (batch.length - batch.prefix_length)
        ratio = planner.budget.call_overhead_tokens / token_count
        # The baseline and source runs are tiled too, so the time is least at this square root.
        count = int(min(2 * ratio, math.sqrt(patch_count * ratio / 2), patch_count))
        group = TextGroup(batch.texts, batch.prefix_length)
        while count > 1 and not planner.fits_in_batch(TextGroup.from_groups([group] * count)):
            count //= 2
        return max(1, count)

    def _measure_tiles(
        self, patches: Sequence[ActivationPatch], baseline: BaselineRun, values: FeatureValues
    ) -> list[FeatureValues]:
        """Measure one of `patches` in each tile of the batch, as a change from that tile."""
        text_count = len({text.position for text in baseline.batch.texts})
        tile_count = len(values) // text_count
        outputs = []
        for start in range(0, len(patches), tile_count):
            group = patches[start : start + tile_count]
            interventions = build_tiled_patches(group, baseline, tile_count)
            changes = self._rerun_batch(interventions, self.readout, baseline, values) - values
            for patch, change in zip(group, np.split(changes, tile_count), strict=False):
                is_affected = [f.layer >= patch.first_layer for f in self.readout.features]
                outputs.append(values[:text_count] + change * is_affected)
        return outputs

    def _rerun_batch(
        self,
        interventions: Sequence[Intervention],
        readout: Readout,
        baseline: BaselineRun,
        baseline_values: FeatureValues,
    ) -> FeatureValues:
        """Measure the features that `interventions` precede. The others keep their baseline."""
        values = self.readout.get_columns(baseline_values, readout.features)
        first_layer = min((item.site.layer for item in interventions), default=math.inf)
        is_affected = [feature.layer >= first_layer for feature in readout.features]
        if any(is_affected):
            readout = readout.with_features(list(compress(readout.features, is_affected)))
            reducers = readout.build_reducers(baseline.planner.adapter)
            planner = replace(baseline.planner, reducers=reducers)
            rerun = ForwardPass(planner, baseline.batch, interventions, replay=baseline.recording)
            values[:, is_affected] = readout.measure_features(rerun).numpy()
        return values
