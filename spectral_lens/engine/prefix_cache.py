"""Processing shared prefixes once: a global prefix of all texts, and the prompt of each group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from spectral_lens.engine.batch_reducer import BatchContext
from spectral_lens.engine.batching import (
    FLOAT_BYTES,
    Batch,
    BatchPlanner,
    SharedPrefixes,
    Span,
    TextGroup,
    count_cache_bytes,
    count_pattern_bytes,
    merge_groups,
)
from spectral_lens.engine.dispatch import ActivationCollector, Activations, ReducerDispatcher
from spectral_lens.engine.predictions import PredictionBuffer
from spectral_lens.model.interventions import Intervention
from spectral_lens.model.session import InferenceSession
from spectral_lens.model.tokenization import Tokens

_PREFIXES_IN_BUDGET = 4  # the global prefix and the prompts may each take a quarter of the budget


def build_batches(
    planner: BatchPlanner, texts: Sequence[Tokens], cache_prefixes: bool
) -> list[Batch]:
    """Batch `texts` by length, and share their prefixes where that lowers the estimated cost.

    Without `cache_prefixes`, no prefix outlives a batch, so each batch processes its own.
    """
    if planner.disable_batching:
        return planner.pack_texts(texts)
    # Above `rope_threshold`, even the first tokens are rotated differently.
    long_texts = [text for text in texts if len(text) > planner.adapter.rope_threshold]
    short_texts = [text for text in texts if len(text) <= planner.adapter.rope_threshold]
    builder = _BatchBuilder(planner, cache_prefixes)
    options = [builder.pack_by_prompt(short_texts, None)]
    all_texts = TextGroup(short_texts, _get_common_prefix_length(short_texts))
    if global_prefix := builder.plan_prefixes(all_texts, None):
        options.insert(0, builder.pack_by_prompt(short_texts, global_prefix))  # it wins a tie
    return planner.pack_texts(long_texts) + min(options, key=planner.estimate_cost)


class PrefixCache:
    """The prefixes of the latest batch. Batches that share prefixes are consecutive."""

    def __init__(self, planner: BatchPlanner, interventions: Sequence[Intervention]) -> None:
        self._planner = planner
        self._interventions = interventions
        self._latest: CachedPrefixes | None = None

    def get_or_compute(self, prefixes: SharedPrefixes | None) -> "CachedPrefixes | None":
        """Evict all entries but `prefixes` and their ancestors, then compute the missing ones."""
        lineage = prefixes.lineage if prefixes else []
        while self._latest is not None and self._latest.prefixes not in lineage:
            self._latest = self._latest.parent
        if prefixes and (self._latest is None or self._latest.prefixes is not prefixes):
            parent = self.get_or_compute(prefixes.batch.prefixes)
            self._latest = CachedPrefixes(self._planner, prefixes, self._interventions, parent)
        return self._latest


class CachedPrefixes:
    """The session after processing `prefixes`, and the activations that the reducers need."""

    def __init__(
        self,
        planner: BatchPlanner,
        prefixes: SharedPrefixes,
        interventions: Sequence[Intervention],
        parent: "CachedPrefixes | None",
    ) -> None:
        self.prefixes = prefixes
        self.parent = parent
        self._activations: dict[tuple[Span, int], Activations] = {}
        context = BatchContext(prefixes.texts)
        self._predictions = PredictionBuffer(context, True, planner.numeral_ids)
        self._session = InferenceSession(planner.adapter, interventions)
        if parent is not None:
            self._session = parent.fork_session(prefixes.texts, length=None)
        stop_after = None if prefixes.needs_predictions else planner.depth - 1
        for span in prefixes.batch.spans:
            callback = partial(self._store_activations, span)
            collector = ActivationCollector(
                planner.reducers,
                planner.layers,
                planner.adapter.n_heads,
                span,
                callback,
                is_prompt=not prefixes.needs_attention,
            )
            tokens = prefixes.batch.get_tokens(span)
            logits = self._session.process_chunk(tokens, collector.hooks, stop_after=stop_after)
            collector.check_hooks_fired()
            if logits is not None:
                self._predictions.add_logits(logits, span.end, range(len(logits)))
            del logits  # before the next chunk allocates its own

    def fork_session(self, texts: Sequence[Tokens], length: int | None) -> InferenceSession:
        """Return a session that has processed each text's prefix, with a final `length`."""
        session = self._session.fork()
        session.length = length
        session.select_rows(self.prefixes.get_row_indices(texts))
        return session

    def replay_layer(self, layer: int, dispatcher: ReducerDispatcher) -> None:
        if self.parent is not None:
            self.parent.replay_layer(layer, dispatcher)
        rows = self.prefixes.get_row_indices(dispatcher.context.texts)
        for span in self.prefixes.batch.spans:
            dispatcher.dispatch_activations(layer, self._activations[span, layer], rows)

    def replay_predictions(self, dispatcher: ReducerDispatcher) -> None:
        if self.parent is not None:
            self.parent.replay_predictions(dispatcher)
        rows = self.prefixes.get_row_indices(dispatcher.context.texts)
        span = slice(self.prefixes.batch.prefix_length, self.prefixes.batch.length)
        dispatcher.predictions.copy_prefixes(self._predictions, rows, span)

    def _store_activations(self, span: Span, layer: int, activations: Activations) -> None:
        self._activations[span, layer] = activations


@dataclass(frozen=True)
class _BatchBuilder:
    """The choice of prefixes to share. A `parent` is a cached prefix that all texts start with."""

    planner: BatchPlanner
    cache_prefixes: bool

    def pack_by_prompt(self, texts: Sequence[Tokens], parent: SharedPrefixes | None) -> list[Batch]:
        """Pack the groups whose prompts are worth sharing, and then all other texts."""
        batches, remaining = [], []
        estimate_cost, start = self.planner.estimate_cost, _get_prefix_end(parent)
        for group in self._group_by_prompt(texts, parent):
            if _extends_parent(group, parent):
                shared = self._pack_group(group, self.plan_prefixes(group, parent))
                unshared = self._pack_group(TextGroup(group.texts, start), parent)
                if estimate_cost(shared) <= estimate_cost(unshared):
                    batches += shared
                    continue
            remaining += group.texts
        return batches + self._pack_group(TextGroup(remaining, start), parent)

    def _pack_group(self, group: TextGroup, prefixes: SharedPrefixes | None) -> list[Batch]:
        """Pack the texts of `group` individually, after the cached `prefixes` if there are any."""
        length = group.prefix_length
        if prefixes is not None:
            batches = self.planner.reserve_prefix_memory(prefixes).pack_texts(group.texts, length)
            return [replace(batch, prefix_length=length, prefixes=prefixes) for batch in batches]
        # Every batch processes its prefixes again, which adds to the overhead of a call.
        overhead = self.planner.budget.call_overhead_tokens + length
        budget = replace(self.planner.budget, call_overhead_tokens=overhead)
        batches = replace(self.planner, budget=budget).pack_texts(group.texts, length)
        return [b if len(b.texts) > 1 else replace(b, prefix_length=0) for b in batches]

    def plan_prefixes(
        self, group: TextGroup, parent: SharedPrefixes | None
    ) -> SharedPrefixes | None:
        """Return the prefixes of `group`, or None if they should not or cannot be cached."""
        planner, adapter = self.planner, self.planner.adapter
        if not (self.cache_prefixes and planner.depth and _extends_parent(group, parent)):
            return None
        start, length = _get_prefix_end(parent), group.prefix_length
        distinct = list({text.beginning(length + 1): text for text in group.texts}.values())
        truncated = [Tokens(text.position, text.id, text.ids[:length]) for text in distinct]
        batch = replace(planner.create_batch(truncated, start), prefixes=parent)

        is_in_prompts = all(length < text.start for text in group.texts)
        readers = [r for r in planner.reducers if r.needs_prompt or not is_in_prompts]
        needs_attention = any(reducer.layers and reducer.needs_pattern for reducer in readers)
        needs_predictions = any(reducer.needs_predictions for reducer in readers)

        layer_bytes = FLOAT_BYTES * (length - start) * adapter.d_model
        if needs_attention:
            patterns = (count_pattern_bytes(adapter, s.end - s.start, s.end) for s in batch.spans)
            layer_bytes = 2 * layer_bytes + sum(patterns)
        cache_bytes = count_cache_bytes(adapter, length, planner.depth)
        byte_count = len(distinct) * (len(planner.layers) * layer_bytes + cache_bytes)
        prefixes = SharedPrefixes(distinct, batch, needs_attention, needs_predictions, byte_count)
        if byte_count > planner.budget.total_bytes // _PREFIXES_IN_BUDGET:
            return None
        longest = max(group.texts, key=len)
        return prefixes if planner.reserve_prefix_memory(prefixes).fits_in_memory(longest) else None

    def _group_by_prompt(
        self, texts: Sequence[Tokens], parent: SharedPrefixes | None
    ) -> list[TextGroup]:
        """Group `texts` by prompt, and merge groups whose prompts have similar lengths.

        Merged groups fill batches together, but their prefixes are cut to the shortest one.
        """
        budget = self.planner.budget

        @cache
        def get_max_group_count(longest: TextGroup) -> int:
            if (prefixes := self.plan_prefixes(longest, parent)) is None:
                return 1
            max_bytes = budget.total_bytes // _PREFIXES_IN_BUDGET
            return min(budget.max_tokens // longest.prefix_length, max_bytes // prefixes.byte_count)

        def can_merge(run: Sequence[TextGroup]) -> bool:
            extra_tokens = sum(group.saved_token_count for group in run)
            extra_tokens -= TextGroup.from_groups(run).saved_token_count
            is_cheaper = extra_tokens <= budget.call_overhead_tokens
            return is_cheaper and len(run) <= get_max_group_count(run[0])

        texts_by_prompt = defaultdict(list)
        for text in texts:
            texts_by_prompt[text.beginning(text.start)].append(text)
        # The prefix excludes the prompt's last token, which predicts the response's first token.
        groups = [
            TextGroup(members, max(0, min(members[0].start, len(members[0])) - 1))
            for members in texts_by_prompt.values()
        ]
        unshared = [group for group in groups if not group.saved_token_count]
        shared = [group for group in groups if group.saved_token_count]
        shared.sort(key=lambda group: group.prefix_length)
        return unshared + merge_groups(reversed(shared), can_merge)


def _get_prefix_end(prefixes: SharedPrefixes | None) -> int:
    return 0 if prefixes is None else prefixes.batch.length


def _extends_parent(group: TextGroup, parent: SharedPrefixes | None) -> bool:
    """Return whether the texts of `group` share more tokens than those of `parent`."""
    return group.saved_token_count > 0 and group.prefix_length > _get_prefix_end(parent)


def _get_common_prefix_length(texts: Sequence[Tokens]) -> int:
    """Count the tokens that all `texts` (or their prompts) start with, less the last one."""
    if not texts:
        return 0
    common = texts[0].ids
    for text in texts:
        common = common[: text.start or len(text)]
        mismatches = np.flatnonzero(common != text.ids[: len(common)])
        if len(mismatches):
            common = common[: mismatches[0]]
    return max(0, len(common) - 1)
