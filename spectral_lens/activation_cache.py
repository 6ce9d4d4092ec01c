"""Analysis of the activations that `run_with_cache` has already stored."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformers import PreTrainedTokenizerBase

from spectral_lens.config import AnalysisConfig, Graph, GraphName, Solver
from spectral_lens.engine.dispatch import Activations, ReducerDispatcher, list_signal_hooks
from spectral_lens.engine.padding import (
    check_token_shape,
    get_pad_token_ids,
    remove_padding,
    resolve_mask,
)
from spectral_lens.errors import BadTextError, raise_error
from spectral_lens.measurements import Measurements
from spectral_lens.metrics import MetricSelection
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_RESID_POST, HookName, ModelAdapter
from spectral_lens.model.fingerprint import describe_model
from spectral_lens.model.tokenization import TextTokenizer, Tokens
from spectral_lens.provenance import Provenance
from spectral_lens.reducers.registry import build_reducers, collect_measurements

_TOKEN_IDS_KEY = "embed.hook_in"  # in a TransformerBridge's cache


@torch.no_grad()
def analyze_cache(
    cache: ActivationCache | Mapping[str, Tensor],
    per_head: bool = False,
    *,
    attention_mask: Int[Tensor, "batch n"] | None = None,
    layers: Iterable[int] | None = None,
    metrics: MetricSelection | None = None,
    graph: GraphName | Graph = "paper",
    solver: Solver = "exact",
    response_start: int | Sequence[int] = 0,
    tokens: Int[Tensor, "batch n"] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> pd.DataFrame:
    """Compute the table of `Lens.analyze` from cached `hook_pattern` and `hook_resid_post`.

    The other arguments are those of `Lens.analyze`.

    Args:
        cache: An `ActivationCache`, or a dict with the same keys. Another `Graph.source` needs its
            own hook. Metrics that read only attention, such as `fiedler`, need no signal.
        attention_mask: 1 for real tokens. Padded texts need it, or padding would join the graphs.
        layers: By default, every layer whose pattern is in the cache.
        metrics: Names of metrics, `"diagnostics"` (the default) or `"moments"`, or a `Metric`.
        response_start: The number of prompt tokens in each text.
        tokens: The token ids that were run. They show whether there is padding, and moments by
            number and by line need them.
        tokenizer: Decodes `tokens`. By default it is that of the cache's model.
    """
    tensors = cache.cache_dict if isinstance(cache, ActivationCache) else cache
    config = AnalysisConfig.from_options(per_head, layers, metrics, graph, solver)
    if unavailable := [metric.name for metric in config.metrics if metric.needs_predictions]:
        raise ValueError(
            f"metrics such as {unavailable[0]!r} need the model's output, which no cache holds; "
            "use Lens"
        )
    if "router_entropy" in config.metric_names:
        raise ValueError("router_entropy needs the routers' logits, which no cache holds; use Lens")
    model = getattr(cache, "model", None)
    adapter = ModelAdapter(model) if hasattr(model, "hook_dict") else None
    if adapter is not None and config.layers:  # so that -1 is the model's last layer
        config = config.resolve_layers(adapter.layers)
    config = config.resolve_layers(_list_layers(tensors))
    layers = list(config.layers or ())
    batch_size, n_heads, n, _ = _get_pattern(tensors, layers[0]).shape
    tokenizer = tokenizer or getattr(model, "tokenizer", None)
    token_ids = tensors.get(_TOKEN_IDS_KEY) if tokens is None else tokens
    if attention_mask is None and batch_size > 1 and (token_ids is None or tokenizer is None):
        raise ValueError(
            f"a batch of {batch_size} texts needs attention_mask=, or tokens= and tokenizer= to "
            "show that it has no padding"
        )
    pad_token_ids = get_pad_token_ids(model, tokenizer)
    mask = resolve_mask(attention_mask, token_ids, pad_token_ids, batch_size, n)

    reducers = build_reducers(config, n_heads)
    names = list_signal_hooks(reducers)
    results = []
    for text in _build_tokens(mask, response_start, tokens, tokenizer):
        for reducer in reducers:
            reducer.check(text)
        dispatcher = ReducerDispatcher(reducers, [text])
        for layer in layers:
            activations = _get_activations(tensors, layer, text.position, mask, config, names)
            dispatcher.dispatch_activations(layer, activations, [0])
        results += dispatcher.collect_results(raise_error)

    measurements = collect_measurements(results, config.metric_names)
    texts = measurements.texts if np.any(response_start) else measurements.texts[["n_tokens"]]
    # A cache records neither the attached hooks nor the format of its texts.
    provenance = Provenance.from_config(config).model_copy(update={"chat": None})
    if adapter is not None:
        provenance |= describe_model(adapter)
    texts = texts.assign(id=range(batch_size))
    return Measurements(texts, measurements.values, {}).to_table(provenance)


def _list_layers(tensors: Mapping[str, Tensor]) -> list[int]:
    matches = (re.fullmatch(rf"blocks\.(\d+)\.{HOOK_PATTERN}", str(name)) for name in tensors)
    layers = sorted(int(match[1]) for match in matches if match)
    if not layers:
        raise ValueError(f"the cache holds no {HOOK_PATTERN}; pass the one from run_with_cache")
    return layers


def _get_activations(
    tensors: Mapping[str, Tensor],
    layer: int,
    row: int,
    mask: Bool[Tensor, "batch n"],
    config: AnalysisConfig,
    signal_hooks: set[HookName],
) -> Activations:
    """Return the activations of one text at `layer`, without padding."""
    pattern = _get_pattern(tensors, layer)
    by_hook: dict[HookName, Tensor] = {HOOK_PATTERN: pattern}
    if any(metric.needs_signal for metric in config.metrics):
        by_hook |= {name: _get_signal(tensors, layer, name, mask.shape) for name in signal_hooks}
    else:
        by_hook[HOOK_RESID_POST] = pattern.new_zeros(*mask.shape, 1)
    pattern, signals = remove_padding(Activations.from_hooks(by_hook, pattern.shape[1]), mask, row)
    if not pattern.sum(dtype=torch.float32).isfinite():
        raise BadTextError(row, f"non-finite attention (NaN or inf) at layer {layer}")
    if config.graph.aggregation == "max" and pattern.triu(1).any():
        pattern = (pattern + pattern.mT) / 2  # only causal patterns can be aggregated first
    return Activations(pattern, signals)


def _get_pattern(tensors: Mapping[str, Tensor], layer: int) -> Float[Tensor, "batch head n n"]:
    pattern = tensors[f"blocks.{layer}.{HOOK_PATTERN}"]
    if pattern.ndim < 3 or pattern.shape[-1] != pattern.shape[-2]:
        raise _make_slice_error(layer)
    return pattern[None] if pattern.ndim == 3 else pattern


def _get_signal(
    tensors: Mapping[str, Tensor], layer: int, name: HookName, batch_shape: torch.Size
) -> Float[Tensor, "batch n ..."]:
    signal = tensors.get(f"blocks.{layer}.{name}")
    if signal is None:
        raise ValueError(
            f"the cache has no {name} for layer {layer}; cache it too, or use a "
            "metric of attention alone, such as fiedler"
        )
    has_batch_axis = signal.ndim > 2 and signal.shape[:2] == batch_shape
    signal = signal if has_batch_axis else signal[None]
    if signal.shape[:2] != batch_shape:
        raise _make_slice_error(layer)
    return signal


def _make_slice_error(layer: int) -> ValueError:
    return ValueError(
        f"the cache holds only some positions of layer {layer}, and a graph needs them all; "
        "make it without pos_slice and without a key-value cache"
    )


def _build_tokens(
    mask: Bool[Tensor, "batch n"],
    response_start: int | Sequence[int],
    tokens: Int[Tensor, "batch n"] | None,
    tokenizer: PreTrainedTokenizerBase | None,
) -> list[Tokens]:
    batch_size, n = mask.shape
    if tokens is None:
        tokens, tokenizer = torch.zeros(batch_size, n, dtype=torch.long), None
    token_ids = check_token_shape("tokens", tokens, batch_size, n)
    text_tokenizer = TextTokenizer(tokenizer, n, int(token_ids.max()) + 1)
    return [
        text_tokenizer.wrap_ids(index, index, token_ids[index][mask[index]].numpy(), start)
        for index, start in enumerate(np.broadcast_to(response_start, batch_size).tolist())
    ]
