"""Attention that builds a pattern only for the layers in which a hook reads it.

A `TransformerBridge` reimplements attention, and always builds the pattern. For the families in
`SDPA_MODEL_TYPES`, transformers' own attention module runs instead, with `_compute_attention` as
its attention function.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_Z, ModelAdapter
from spectral_lens.spectral.cpu_backend import multiply_into_huge_pages

SDPA_MODEL_TYPES = (
    *("llama", "mistral", "gemma", "gemma3_text", "olmo2", "granite", "granitemoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
"""The families with plain softmax attention whose projections the bridge leaves in place."""

_IMPLEMENTATION_NAME = "spectral_lens"


def supports_sdpa(adapter: ModelAdapter) -> bool:
    config = adapter.config
    return (
        config is not None
        and config.model_type in SDPA_MODEL_TYPES
        and config._attn_implementation == "eager"  # which gives additive masks
        and getattr(config, "attn_logit_softcapping", None) is None
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and not getattr(adapter.model, "compatibility_mode", False)
    )


@contextmanager
def skip_unread_patterns(adapter: ModelAdapter, has_padding_mask: bool) -> Iterator[None]:
    """Choose each layer's attention by the hooks that are attached when the block is entered.

    A layer keeps the bridge's attention if it has a hook that only the bridge would call.
    """
    with ExitStack() as stack:
        config: Any = copy(adapter.config)
        for layer in adapter.layers if supports_sdpa(adapter) else ():
            bridge, points = adapter.model.blocks[layer].attn, adapter.attention_points[layer]
            pattern_point = adapter.get_hook_point(layer, HOOK_PATTERN)
            allowed = {pattern_point, adapter.get_hook_point(layer, HOOK_Z)}
            if adapter.has_user_hooks(bridge) or any(map(_has_hooks, points - allowed)):
                continue
            config._attn_implementation_internal = _IMPLEMENTATION_NAME
            forward = partial(
                bridge.original_component,
                pattern_point=pattern_point if _has_hooks(pattern_point) else None,
                has_padding_mask=has_padding_mask,
            )
            stack.enter_context(override_attribute(bridge.original_component, "config", config))
            stack.enter_context(override_attribute(bridge, "forward", forward))
        yield


@contextmanager
def override_attribute(module: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    previous = vars(module).get(name)
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        if previous is not None:
            vars(module)[name] = previous


def _compute_attention(
    module: Any,
    queries: Float[Tensor, "batch head q d_head"],
    keys: Float[Tensor, "batch kv_head k d_head"],
    values: Float[Tensor, "batch kv_head k d_head"],
    mask: Float[Tensor, "batch 1 q k"],
    *,
    scaling: float,
    pattern_point: Callable[[Tensor], Tensor] | None,
    has_padding_mask: bool,
    **_: object,
) -> tuple[Float[Tensor, "batch q head d_head"], Float[Tensor, "batch head q k"] | None]:
    batch_size, n_heads, query_count, d_head = queries.shape
    kv_head_count, key_count = keys.shape[1:3]
    window = getattr(module.config, "sliding_window", None) or key_count
    is_only_causal = window >= key_count and not has_padding_mask
    if pattern_point is None:
        needs_mask = not is_only_causal or query_count not in (1, key_count)
        return sdpa_attention_forward(
            module, queries, keys, values, mask if needs_mask else None, scaling=scaling
        )

    # Heads that share their keys form one matrix, so that the keys are not repeated.
    grouped_shape = batch_size, kv_head_count, -1
    if queries.itemsize > 2:
        queries, scaling = queries * scaling, 1  # half precision must round as transformers does
    scores = multiply_into_huge_pages(queries.reshape(*grouped_shape, d_head), keys.mT)
    scores = scores.view(batch_size, n_heads, query_count, key_count)
    if scaling != 1:
        scores *= scaling
    first_masked = key_count - query_count if is_only_causal else 0
    scores[..., first_masked:] += mask[..., first_masked:]
    pattern = scores.softmax(-1) if scores.requires_grad else torch.softmax(scores, -1, out=scores)
    pattern = pattern_point(pattern)
    outputs = pattern.reshape(*grouped_shape, key_count) @ values
    return outputs.view(queries.shape).transpose(1, 2), pattern


def _has_hooks(point: HookPoint) -> bool:
    return bool(point._forward_hooks or point._forward_pre_hooks or point._backward_hooks)


AttentionInterface.register(_IMPLEMENTATION_NAME, _compute_attention)
