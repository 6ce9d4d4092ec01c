"""A differentiable feature of the forward passes that the user runs, for `Lens.watch`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from spectral_lens.config import AnalysisConfig, Graph
from spectral_lens.engine.dispatch import Activations, ReducerDispatcher, list_signal_hooks
from spectral_lens.engine.padding import get_pad_token_ids, remove_padding, resolve_mask
from spectral_lens.errors import ShortTextError, raise_error
from spectral_lens.identifiers import Feature, FeatureName
from spectral_lens.metrics import METRICS
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_RESID_POST, Hook, HookName, ModelAdapter
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.registry import build_reducers


class Watched:
    """The feature on the model's latest call, which must cover whole texts and mask any padding."""

    def __init__(
        self, feature: Feature, graph: Graph, response_start: int, pad_token_ids: set[int]
    ) -> None:
        self._feature = feature
        per_head = feature.head is not None
        self._config = AnalysisConfig.from_options(per_head, feature.layer, feature.metric, graph)
        self._response_start = response_start
        self._pad_token_ids = pad_token_ids
        self._activations: dict[HookName, Tensor] = {}
        self._token_ids: Tensor | None = None
        self._attention_mask: Tensor | None = None

    def __call__(self, _logits: object = None) -> Float[Tensor, ""]:
        """Compute the feature's mean over the texts."""
        return self.values().mean()

    def values(self) -> Float[Tensor, " batch"]:
        """Compute the feature for each text."""
        if HOOK_RESID_POST not in self._activations:
            raise ValueError(f"run the model through layer {self._feature.layer} first")
        size, n_heads, query_count, n = self._activations[HOOK_PATTERN].shape
        if query_count != n:
            raise ValueError("a feature needs whole texts; run the model without a key-value cache")
        mask = resolve_mask(self._attention_mask, self._token_ids, self._pad_token_ids, size, n)
        activations = Activations.from_hooks(self._activations, n_heads)
        if mask.all():
            return self._measure_texts(activations, 0)
        unpadded = (remove_padding(activations, mask, row) for row in range(size))
        return torch.cat([self._measure_texts(text, row) for row, text in enumerate(unpadded)])

    @contextmanager
    def attach_hooks(self, adapter: ModelAdapter) -> Iterator[None]:
        """Record each call's attention mask, token ids and activations."""
        layer = self._feature.layer
        names = list_signal_hooks(build_reducers(self._config, adapter.n_heads))
        names |= {HOOK_PATTERN, HOOK_RESID_POST}
        hooks = [Hook(layer, name, partial(self._activations.__setitem__, name)) for name in names]
        model = adapter.model
        with ExitStack() as stack:
            if adapter.hf_model is None:
                handle = model.embed.register_forward_pre_hook(self._record_tokens)
                stack.enter_context(adapter.register_internal_hook(handle))
                module, record = model.blocks[0], self._record_mask
            else:
                module, record = adapter.hf_model, self._record_call
            handle = module.register_forward_pre_hook(record, with_kwargs=True)
            with adapter.register_internal_hook(handle), adapter.attach_hooks(hooks, run_last=True):
                yield

    def _record_tokens(self, _module: object, args: tuple[Tensor | None, ...]) -> None:
        self._token_ids = args[0]

    def _record_mask(self, _module: object, _args: object, kwargs: dict[str, Any]) -> None:
        self._activations.clear()
        self._attention_mask = kwargs.get("attention_mask")

    def _record_call(
        self, module: object, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> None:
        self._record_tokens(module, args or (kwargs.get("input_ids"),))
        self._record_mask(module, args, kwargs)

    def _measure_texts(self, activations: Activations, first_row: int) -> Float[Tensor, " batch"]:
        """Measure texts of equal length, whose rows in the call begin at `first_row`."""
        size, n_heads, n, _ = activations.pattern.shape
        ids = np.zeros(n, dtype=int)
        texts = [Tokens(i, first_row + i, ids, self._response_start) for i in range(size)]
        if n < 2:
            raise ShortTextError(first_row, f"has {n} token(s); a graph needs at least 2")
        (reducer,) = build_reducers(self._config, n_heads)
        reducer.check(texts[0])
        dispatcher = ReducerDispatcher([reducer], texts)
        dispatcher.dispatch_activations(self._feature.layer, activations, range(size))
        results = dispatcher.collect_results(raise_error)
        values = torch.stack([outputs[0][self._feature.metric] for _, outputs in results])
        return values[:, 0, self._feature.head or 0].to(activations.pattern.device)


@contextmanager
def watch_feature(
    adapter: ModelAdapter,
    name: FeatureName,
    graph: Graph,
    response_start: int,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Iterator[Watched]:
    feature = adapter.check_feature(name)
    if METRICS[feature.metric].needs_text:
        raise ValueError(f"{feature.metric} needs the tokens' characters; use patch for it")
    watched = Watched(feature, graph, response_start, get_pad_token_ids(adapter.model, tokenizer))
    with adapter.state.lock, watched.attach_hooks(adapter):
        yield watched
