"""Packing texts into batches, and splitting batches into chunks, within a memory budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from spectral_lens.config import SolveOn
from spectral_lens.engine.memory import GIB, MemoryBudget
from spectral_lens.engine.reducer import Reducer
from spectral_lens.errors import BadTextError
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.attention import supports_sdpa
from spectral_lens.model.tokenization import Tokens

Retention = Literal["nothing", "recordings", "gradients"]
"""What a forward pass retains for every layer, besides the reducers' states."""

FLOAT_BYTES = 4
# For each layer: the retained copies of its residual stream, and of its attention pattern.
_RETAINED_COPIES = {"nothing": (0, 0), "recordings": (8, 1), "gradients": (40, 4)}
_PATTERN_COPIES = 4  # scores, masked scores, the softmax and its cast, in the running layer
_STREAM_COPIES = 16  # temporaries of the residual stream's size, mostly the MLP's activations
_MIN_RETRY_CHUNK_SIZE = 16
_MIN_EFFICIENT_CHUNK_SIZE = 256  # below this, the call overhead dominates
_SMALL_CHUNK_PATTERNS_IN_BUDGET = 16
_SHARED_PATTERN_FACTOR = 4  # after a long shared prefix, even short texts have wide patterns
_FORK_OVERHEAD_TOKENS = 4  # the time to copy a prefix's cache for one text


class Span(NamedTuple):
    """A chunk's half-open range of token positions."""

    start: int
    end: int


@dataclass(frozen=True, eq=False)
class TextGroup:
    """Texts whose first `prefix_length` tokens are one of `prefix_count` shared prefixes."""

    texts: Sequence[Tokens]
    prefix_length: int
    prefix_count: int = 1

    @classmethod
    def from_groups(cls, groups: Sequence["TextGroup"]) -> "TextGroup":
        texts = [text for group in groups for text in group.texts]
        prefix_length = min(group.prefix_length for group in groups)
        return cls(texts, prefix_length, sum(group.prefix_count for group in groups))

    @property
    def saved_token_count(self) -> int:
        """The tokens that are not processed, because the prefixes are shared."""
        return max(0, len(self.texts) - self.prefix_count) * self.prefix_length


@dataclass(frozen=True)
class Batch:
    """Texts that are processed together, `chunk_size` tokens at a time.

    Each distinct prefix of `prefix_length` tokens is processed once: in the batch's first chunks,
    or before the batch if it is among the cached `prefixes`.
    """

    texts: Sequence[Tokens]
    chunk_size: int
    prefix_length: int = 0
    prefixes: "SharedPrefixes | None" = None

    @cached_property
    def length(self) -> int:
        return max(map(len, self.texts))

    @cached_property
    def spans(self) -> list[Span]:
        """The chunks, without those of cached prefixes."""
        starts = list(range(self.prefix_length, self.length, self.chunk_size))
        if self.prefixes is None:
            starts = [*range(0, self.prefix_length, self.chunk_size), *starts]
        return [Span(start, end) for start, end in pairwise([*starts, self.length])]

    @cached_property
    def prefix_indices(self) -> list[int]:
        """The index of each text's prefix, in order of first appearance."""
        indices: dict[bytes, int] = {}
        keys = (text.beginning(self.prefix_length) for text in self.texts)
        return [indices.setdefault(key, len(indices)) for key in keys]

    @property
    def processed_token_count(self) -> int:
        """The tokens in all of `spans`, including padding."""
        suffix_tokens = len(self.texts) * (self.length - self.prefix_length)
        if self.prefixes is not None or not self.prefix_length:
            return suffix_tokens
        return suffix_tokens + len(set(self.prefix_indices)) * self.prefix_length

    def get_tokens(self, span: Span) -> Int[Tensor, "row q"]:
        """Return a chunk's token ids: one row for each prefix or, after it, for each text."""
        rows = self._padded_ids
        if span.end <= self.prefix_length:
            rows = rows[np.unique(self.prefix_indices, return_index=True)[1]]
        return torch.from_numpy(rows[:, span.start : span.end])

    def get_row_indices(self, span: Span) -> Sequence[int]:
        """Return each text's row in a chunk."""
        return self.prefix_indices if span.end <= self.prefix_length else range(len(self.texts))

    def split_after_oom(self, can_chunk: bool) -> list["Batch"]:
        """Drop the cached prefixes, or else halve the texts, or else halve `chunk_size`."""
        if self.prefixes is not None:
            return [replace(self, prefixes=None)]
        if half := len(self.texts) // 2:
            return [replace(self, texts=self.texts[:half]), replace(self, texts=self.texts[half:])]
        if can_chunk and self.chunk_size > _MIN_RETRY_CHUNK_SIZE:
            return [replace(self, chunk_size=self.chunk_size // 2)]
        return []

    @cached_property
    def _padded_ids(self) -> Int[np.ndarray, "text n"]:
        # Attention is causal, so right padding needs no mask and changes no result.
        positions = np.arange(self.length)
        return np.stack(
            [text.ids.take(positions, mode="clip") for text in self.texts], dtype=np.int64
        )


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    """Distinct prefixes of one length, which are cached across the batches that continue them.

    Attributes:
        texts: For each prefix, a text that starts with it. The next token is part of a prefix's
            key, because the prefix predicts it.
        batch: The prefixes, which may themselves continue shorter cached prefixes.
        needs_attention: Whether reducers read their attention, and not only their residual stream.
        byte_count: The memory that they take while cached.
    """

    texts: Sequence[Tokens]
    batch: Batch
    needs_attention: bool
    needs_predictions: bool
    byte_count: int

    @property
    def lineage(self) -> list["SharedPrefixes"]:
        """These prefixes and all their ancestors."""
        parent = self.batch.prefixes
        return [self] if parent is None else [self, *parent.lineage]

    def get_row_indices(self, texts: Sequence[Tokens]) -> list[int]:
        return [self._row_by_key[text.beginning(self.batch.length + 1)] for text in texts]

    @cached_property
    def _row_by_key(self) -> dict[bytes, int]:
        return {text.beginning(self.batch.length + 1): row for row, text in enumerate(self.texts)}


@dataclass(frozen=True)
class BatchPlanner:
    """The batch and chunk sizes with which `reducers` fit in `budget`.

    Attributes:
        disable_batching: Process each text alone and in one chunk, as user hooks expect.
        retention: Anything but `"nothing"` disables chunking.
        numeral_ids: The tokens that are numbers, if a reducer needs predictions.
    """

    adapter: ModelAdapter
    budget: MemoryBudget
    reducers: Sequence[Reducer]
    disable_batching: bool = False
    retention: Retention = "nothing"
    solve_on: SolveOn = "auto"
    numeral_ids: Sequence[int] = ()

    @cached_property
    def layers(self) -> list[int]:
        return sorted({layer for reducer in self.reducers for layer in reducer.layers})

    @property
    def depth(self) -> int:
        """The number of layers that have to run."""
        return self.adapter.n_layers if self.needs_predictions else max(self.layers, default=-1) + 1

    @property
    def needs_predictions(self) -> bool:
        return any(reducer.needs_predictions for reducer in self.reducers)

    @cached_property
    def builds_patterns(self) -> bool:
        is_unread = self.can_chunk and not any(r.layers and r.needs_pattern for r in self.reducers)
        return not (is_unread and supports_sdpa(self.adapter))

    @property
    def can_chunk(self) -> bool:
        return not self.disable_batching and self.retention == "nothing"

    def fits_in_memory(self, text: Tokens) -> bool:
        """Return whether `text` fits with the reducer states of one layer at a time."""
        return self.count_fitting_copies(text) > 0

    def count_fitting_copies(self, text: Tokens) -> int:
        return self.budget.total_bytes // sum(self._estimate_bytes(text))

    def check_text(self, text: Tokens) -> None:
        """Raise `BadTextError` if a reducer rejects `text`, or if it exceeds the budget."""
        for reducer in self.reducers:
            reducer.check(text)
        if self.fits_in_memory(text):
            return
        advice = "use the lanczos solver, the response graph or moments, a shorter text"
        if self.disable_batching:
            advice = "remove your hooks, which disable chunking, or use a shorter text"
        elif self.retention != "nothing":
            advice = "patching and gradients retain every layer, so use a shorter text"
        raise BadTextError(
            text.id,
            f"its {len(text)} tokens need about {sum(self._estimate_bytes(text)) / GIB:.3g} GiB, "
            f"and {self.budget.total_bytes / GIB:.3g} GiB is free; {advice}, or more memory",
        )

    def pack_groups(self, groups: Iterable[TextGroup]) -> list[Batch]:
        """Pack `groups`, each of equally long texts, into batches of similar length.

        A group stays in one batch unless it exceeds the budget. The longest texts come first, so
        that an out-of-memory error occurs early.
        """
        ordered: list[TextGroup] = []
        for group in sorted(groups, key=lambda g: (-len(g.texts[0]), -g.prefix_length)):
            if len(group.texts) == 1 or self.fits_in_batch(group):
                ordered.append(group)
            else:
                ordered += [TextGroup([text], group.prefix_length) for text in group.texts]
        merged = merge_groups(ordered, self._can_share_batch)
        return [self.create_batch(group.texts, group.prefix_length) for group in merged]

    def pack_texts(self, texts: Iterable[Tokens], prefix_length: int = 0) -> list[Batch]:
        return self.pack_groups(TextGroup([text], prefix_length) for text in texts)

    def fits_in_batch(self, group: TextGroup) -> bool:
        """Return whether `group`, whose first text is the longest, is within a batch's limits."""
        budget, longest = self.budget, group.texts[0]
        token_count = _count_suffix_tokens(group)
        padding = len(group.texts) * len(longest) - sum(map(len, group.texts))
        pattern_limit = budget.pattern_bytes * (
            _SHARED_PATTERN_FACTOR if group.prefix_length else 1
        )
        return (
            not self.disable_batching
            and len(longest) <= self.adapter.rope_threshold
            and padding <= budget.call_overhead_tokens  # more would cost more than another call
            and token_count <= budget.max_tokens
            and self._count_attention_bytes(token_count, len(longest)) <= pattern_limit
            and len(group.texts) <= self.count_fitting_copies(longest)
        )

    def create_batch(self, texts: Sequence[Tokens], prefix_length: int) -> Batch:
        length = max(map(len, texts))
        chunk_size = self._choose_chunk_size(len(texts), length) if self.can_chunk else length
        # A hybrid's recurrent state is updated in place, which a backward pass does not support.
        is_recurrent = len(self.adapter.layers) < self.adapter.n_layers
        if self.disable_batching or (is_recurrent and self.retention == "gradients"):
            prefix_length = 0
        return Batch(texts, chunk_size, prefix_length)

    def count_concurrent_layers(self, batch: Batch) -> int:
        """Count the layers whose reducer states fit in memory between the chunks of `batch`."""
        if len(batch.spans) == 1 or not self.can_chunk:
            return self.adapter.n_layers
        layer_bytes, fixed_bytes = zip(*map(self._estimate_bytes, batch.texts), strict=True)
        total = self.reserve_prefix_memory(batch.prefixes).budget.total_bytes
        return max(1, min(total - sum(fixed_bytes), total // 2) // sum(layer_bytes))

    def reserve_prefix_memory(self, prefixes: SharedPrefixes | None) -> "BatchPlanner":
        """Return a planner with the memory that remains while `prefixes` are cached."""
        reserved = sum(level.byte_count for level in prefixes.lineage) if prefixes else 0
        budget = replace(self.budget, total_bytes=self.budget.total_bytes - reserved)
        return replace(self, budget=budget)

    def estimate_cost(self, batches: Sequence[Batch]) -> int:
        """Estimate the time of `batches` as a number of tokens. Cached prefixes count once."""
        cached = {level for batch in batches if batch.prefixes for level in batch.prefixes.lineage}
        pass_count = max((reducer.chunked_pass_count for reducer in self.reducers), default=1)
        total = 0
        for batch in [*batches, *(prefixes.batch for prefixes in cached)]:
            cost = batch.processed_token_count + self.budget.call_overhead_tokens * len(batch.spans)
            if batch.prefix_length:
                cost = pass_count * (cost + _FORK_OVERHEAD_TOKENS * len(batch.texts))
            total += cost
        return total

    def _can_share_batch(self, groups: Sequence[TextGroup]) -> bool:
        """Return whether adding the last of `groups` fits, and costs no more than another call."""
        merged = TextGroup.from_groups(groups)
        separate = TextGroup.from_groups(groups[:-1]), groups[-1]
        extra_tokens = _count_suffix_tokens(merged) - sum(map(_count_suffix_tokens, separate))
        return extra_tokens <= self.budget.call_overhead_tokens and self.fits_in_batch(merged)

    def _estimate_bytes(self, text: Tokens) -> tuple[int, int]:
        """Estimate the bytes for each concurrent layer, and the bytes that are needed once."""
        adapter, n = self.adapter, len(text)
        chunk_size = min(n, self._choose_chunk_size(1, n)) if self.can_chunk else n
        stream_bytes = FLOAT_BYTES * n * adapter.d_model
        reducer_bytes = [reducer.memory(text) for reducer in self.reducers]
        source_count = len({"resid_post", *(reducer.signal_source for reducer in self.reducers)})
        layer_bytes = source_count * stream_bytes + sum(
            state_bytes for state_bytes, _ in reducer_bytes
        )

        fixed_bytes = sum(working_bytes for _, working_bytes in reducer_bytes)
        if self.needs_predictions:
            fixed_bytes += FLOAT_BYTES * chunk_size * adapter.d_vocab
        fixed_bytes += _PATTERN_COPIES * self._count_attention_bytes(chunk_size, n)
        fixed_bytes += _STREAM_COPIES * FLOAT_BYTES * chunk_size * adapter.d_model
        streams, patterns = _RETAINED_COPIES[self.retention]
        retained_bytes = streams * stream_bytes + patterns * count_pattern_bytes(adapter, n, n)
        fixed_bytes += self.depth * retained_bytes + count_cache_bytes(adapter, n, self.depth)
        return layer_bytes, fixed_bytes

    def _count_attention_bytes(self, query_count: int, key_count: int) -> int:
        """Count the bytes of one layer's pattern or, if none is built, of the attention mask."""
        pattern_bytes = count_pattern_bytes(self.adapter, query_count, key_count)
        return pattern_bytes if self.builds_patterns else pattern_bytes // self.adapter.n_heads

    def _choose_chunk_size(self, text_count: int, length: int) -> int:
        if not self.builds_patterns:
            row_bytes = FLOAT_BYTES * text_count * (length + self.adapter.d_vocab)
            max_size = self.budget.total_bytes // (_SMALL_CHUNK_PATTERNS_IN_BUDGET * row_bytes)
            return max(1, min(length, self.budget.max_tokens, max_size))
        row_bytes = count_pattern_bytes(self.adapter, text_count, length)
        chunk_size = self.budget.pattern_bytes // row_bytes
        if chunk_size >= length:
            return length
        # Small chunks are inefficient, so they may exceed `pattern_bytes`.
        max_size = self.budget.total_bytes // (_SMALL_CHUNK_PATTERNS_IN_BUDGET * row_bytes)
        return max(1, chunk_size, min(_MIN_EFFICIENT_CHUNK_SIZE, max_size))


def merge_groups(
    groups: Iterable[TextGroup], can_merge: Callable[[Sequence[TextGroup]], bool]
) -> list[TextGroup]:
    """Merge runs of consecutive `groups` greedily, extending each run while `can_merge(run)`."""
    runs: list[list[TextGroup]] = []
    for group in groups:
        if runs and can_merge([*runs[-1], group]):
            runs[-1].append(group)
        else:
            runs.append([group])
    return [TextGroup.from_groups(run) for run in runs]


def count_pattern_bytes(adapter: ModelAdapter, query_count: int, key_count: int) -> int:
    return FLOAT_BYTES * adapter.n_heads * query_count * key_count


def count_cache_bytes(adapter: ModelAdapter, token_count: int, depth: int) -> int:
    return 2 * FLOAT_BYTES * depth * token_count * adapter.d_kv


def _count_suffix_tokens(group: TextGroup) -> int:
    """Count the tokens after the prefixes, with every text padded to the first one's length."""
    return len(group.texts) * (len(group.texts[0]) - group.prefix_length)
