"""A common interface to the key-value caches of transformers and of HookedTransformer."""

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from spectral_lens.model.adapter import ModelAdapter

_MIN_SEGMENT_LENGTH = 16  # a shorter last segment is merged with the next, which bounds their count

Layer = TypeVar("Layer")


@dataclass(frozen=True)
class SegmentedTensor:
    """Consecutive segments of tokens. Tensors that were extended from one prefix share its storage.

    The last segment sets the width, and earlier ones are padded with zeros to match. So the rows
    of a causal attention pattern can be appended too.
    """

    segments: tuple[Float[Tensor, "*batch token width"], ...] = ()

    @property
    def token_count(self) -> int:
        return sum(segment.shape[-2] for segment in self.segments)

    def append(self, rows: Float[Tensor, "*batch token width"]) -> "SegmentedTensor":
        """Return this tensor followed by a copy of `rows`, which may be a view of a larger one."""
        kept, merged = self.segments, ()
        if kept and kept[-1].shape[-2] < _MIN_SEGMENT_LENGTH:
            kept, merged = kept[:-1], kept[-1:]
        return SegmentedTensor((*kept, SegmentedTensor((*merged, rows)).concatenate()))

    def truncate(self, token_count: int) -> "SegmentedTensor":
        """Return the first `token_count` tokens, as views."""
        kept = []
        for segment in self.segments:
            if token_count > 0:
                kept.append(segment[..., :token_count, :])
            token_count -= segment.shape[-2]
        return SegmentedTensor(tuple(kept))

    def concatenate(self) -> Float[Tensor, "*batch token width"]:
        """Copy all the segments into one tensor."""
        width = self.segments[-1].shape[-1]
        padded = [
            segment
            if segment.shape[-1] == width
            else F.pad(segment, (0, width - segment.shape[-1]))
            for segment in self.segments
        ]
        return torch.cat(padded, -2)


class _SegmentedLayer(DynamicLayer):
    """One layer's keys and values, whose copies share their common prefix as they grow."""

    _keys = SegmentedTensor()
    _values = SegmentedTensor()

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self._keys = self._keys.append(key_states)
        self._values = self._values.append(value_states)
        self.is_initialized = True
        return self._keys.concatenate(), self._values.concatenate()

    def get_seq_length(self) -> int:
        return self._keys.token_count

    def truncate(self, length: int) -> None:
        self._keys = self._keys.truncate(length)
        self._values = self._values.truncate(length)


class _StackedLayer(DynamicLayer):
    """The layers of several texts as one batch. Row `i` has `counts[i]` new tokens.

    Each text's earlier keys are padded on the left, which keeps the distances between its tokens.
    """

    def __init__(self, layers: Sequence[Any], counts: Sequence[int], length: int) -> None:
        super().__init__()
        self._members = list(zip(layers, counts, strict=True))
        self._length = length
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        start, query_count = self._length, key_states.shape[2]
        self._length += query_count
        states = torch.stack([key_states, value_states])
        stacked = F.pad(states, (0, 0, start, 0))
        for row, (layer, count) in enumerate(self._members):
            keys, values = layer.update(*states[:, row, None, :, :count])
            tokens = slice(start + count - keys.shape[2], start + count)
            stacked[:, row, :, tokens] = torch.cat([keys, values])
        return stacked[0], stacked[1]

    def get_seq_length(self) -> int:
        return self._length


class _SegmentedEntry(_SegmentedLayer):
    """The equivalent for `HookedTransformer`, whose tensors have tokens before heads."""

    def __init__(self, empty: Float[Tensor, "batch 0 head d_head"]) -> None:
        super().__init__()
        self.append(empty, empty)

    @property
    def past_keys(self) -> Float[Tensor, "batch token head d_head"]:
        return self._keys.concatenate().transpose(1, 2)

    def append(self, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.update(new_keys.transpose(1, 2), new_values.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)


class BridgeCache:
    """Keeps keys outside a sliding window too, so that a pattern's columns are token positions."""

    def __init__(self, adapter: ModelAdapter, segmented: bool) -> None:
        self.cache = DynamicCache(config=adapter.config)  # a hybrid's layers keep other states
        layer_class = _SegmentedLayer if segmented else DynamicLayer
        self.cache.layers = [
            layer_class() if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) else layer
            for layer in self.cache.layers
        ]

    def count_tokens(self, layer: int) -> int:
        return self.cache.get_seq_length(layer)

    def select_rows(self, rows: Int[Tensor, " rows"]) -> None:
        self.cache.reorder_cache(rows)  # pyright: ignore[reportArgumentType]

    def truncate(self, length: int) -> bool:
        """Keep the first tokens, if all layers are segmented. A recurrent state never is."""
        layers = [layer for layer in self.cache.layers if isinstance(layer, _SegmentedLayer)]
        if len(layers) < len(self.cache.layers):
            return False
        for layer in layers:
            layer.truncate(length)
        return True

    def fork(self) -> "BridgeCache":
        fork = copy(self)
        fork.cache = copy(self.cache)
        fork.cache.layers = [_copy_layer(layer) for layer in self.cache.layers]
        return fork

    def stack_caches(self, caches: Sequence[Any], counts: Sequence[int], length: int) -> None:
        """Make one call read and extend the segmented `caches`, the longest of `length` tokens."""
        by_layer = zip(*(cache.cache.layers for cache in caches), strict=True)
        self.cache.layers[:] = [_StackedLayer(layers, counts, length) for layers in by_layer]

    def copy_layers_from(self, other: "KeyValueCache", depth: int) -> None:
        self.cache.layers[:depth] = [_copy_layer(layer) for layer in other.cache.layers[:depth]]


class HookedCache:
    """For `HookedTransformer`, which only transformer-lens 3 has."""

    def __init__(self, adapter: ModelAdapter, row_count: int, segmented: bool) -> None:
        from transformer_lens.cache import key_value_cache

        cache_class = key_value_cache.TransformerLensKeyValueCache
        self.cache: Any = cache_class.init_cache(adapter.model.cfg, adapter.device, row_count)
        if segmented:
            self.cache.entries = [_SegmentedEntry(entry.past_keys) for entry in self.cache.entries]

    def count_tokens(self, layer: int) -> int:
        return self.cache.entries[layer].past_keys.shape[1]

    def select_rows(self, rows: Int[Tensor, " rows"]) -> None:
        self.cache.previous_attention_mask = self.cache.previous_attention_mask[rows]
        for entry in self.cache.entries:
            entry.past_keys = entry.past_keys[rows]
            entry.past_values = entry.past_values[rows]

    def truncate(self, length: int) -> bool:
        self.cache.previous_attention_mask = self.cache.previous_attention_mask[:, :length]
        for entry in self.cache.entries:
            entry.truncate(length)
        return True

    def fork(self) -> "HookedCache":
        fork = copy(self)
        fork.cache = copy(self.cache)
        fork.cache.entries = [copy(entry) for entry in self.cache.entries]
        return fork

    def copy_layers_from(self, other: "KeyValueCache", depth: int) -> None:
        assert isinstance(other, HookedCache)
        self.cache.entries[:depth] = [copy(entry) for entry in other.cache.entries[:depth]]


KeyValueCache = BridgeCache | HookedCache


def create_cache(adapter: ModelAdapter, row_count: int, segmented: bool) -> KeyValueCache:
    """Create a cache that supports `truncate` if `segmented`, and `select_rows` otherwise."""
    if adapter.hf_model is None:
        return HookedCache(adapter, row_count, segmented)
    return BridgeCache(adapter, segmented)


@torch.no_grad()
def _copy_layer(layer: Layer) -> Layer:
    """Deep-copy a recurrent state, which is updated in place. Keys and values are replaced."""
    return copy(layer) if type(layer) in (DynamicLayer, _SegmentedLayer) else deepcopy(layer)
