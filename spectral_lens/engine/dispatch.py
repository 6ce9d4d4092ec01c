"""Collecting each layer's activations during a forward call, and dispatching them to reducers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import SolveOn
from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView, PerTextAdapter
from spectral_lens.engine.batching import Span
from spectral_lens.engine.predictions import PredictionBuffer
from spectral_lens.engine.reducer import Reducer, ReducerSource
from spectral_lens.errors import ErrorHandler
from spectral_lens.model.adapter import (
    HOOK_PATTERN,
    HOOK_RESID_POST,
    HOOK_RESID_PRE,
    HOOK_ROUTER,
    HOOK_Z,
    Hook,
    HookName,
)
from spectral_lens.model.tokenization import Tokens

SOURCE_HOOKS: dict[ReducerSource, HookName] = {
    "resid_pre": HOOK_RESID_PRE,
    "values": "attn.hook_v",
    "head_output": HOOK_Z,
    "router_logits": HOOK_ROUTER,
    "resid_post": HOOK_RESID_POST,
}


class Activations(NamedTuple):
    """One layer's tensors for the `q` tokens of a chunk, which attend to `k` tokens.

    A pattern that no reducer reads has no heads.
    """

    pattern: Float[Tensor, "batch head q k"]
    signals: dict[str, Float[Tensor, "batch q ..."]]  # by `ReducerSource`

    @staticmethod
    def from_hooks(tensors: Mapping[HookName, Tensor], n_heads: int) -> "Activations":
        """Give a head's signal the shape `[batch, q, head, d_head]`, and repeat shared values."""
        signals = {
            source: tensors[name] for source, name in SOURCE_HOOKS.items() if name in tensors
        }
        if (outputs := signals.get("head_output")) is not None:
            signals["head_output"] = outputs.flatten(2).unflatten(2, (n_heads, -1))
        if (values := signals.get("values")) is not None:
            if values.ndim != 4 or n_heads % values.shape[2]:
                raise ValueError("this model's hook_v has no axis of heads; use another source")
            signals["values"] = values.repeat_interleave(n_heads // values.shape[2], 2)
        if (logits := signals.get("router_logits")) is not None:
            signals["router_logits"] = logits.reshape(*signals["resid_post"].shape[:2], -1)
        return Activations(tensors[HOOK_PATTERN], signals)


class TextResult(NamedTuple):
    """A text, and each reducer's output for it."""

    text: Tokens
    results: list[Any]


def list_signal_hooks(reducers: Sequence[Reducer]) -> set[HookName]:
    names: set[HookName] = {SOURCE_HOOKS[r.signal_source] for r in reducers if r.layers}
    if any(reducer.needs_values for reducer in reducers):
        names.add(HOOK_Z)
    return names


class ActivationCollector:
    """Hooks for one chunk, which call `callback(layer, activations)` when each block finishes.

    With `is_prompt`, the chunk lies within every text's prompt.
    """

    def __init__(
        self,
        reducers: Sequence[Reducer],
        layers: Collection[int],
        n_heads: int,
        span: Span,
        callback: Callable[[int, Activations], None],
        is_prompt: bool = False,
    ) -> None:
        self._n_heads = n_heads
        self._span = span
        self._callback = callback
        self._tensors: dict[int, dict[HookName, Tensor]] = {layer: {} for layer in layers}
        readers = [r for r in reducers if r.needs_pattern and (r.needs_prompt or not is_prompt)]
        self._pattern_layers = {layer for reducer in readers for layer in reducer.layers}
        self.hooks: list[Hook] = []
        for layer, tensors in self._tensors.items():
            names: set[HookName] = list_signal_hooks(reducers)
            names.discard(HOOK_RESID_POST)
            if layer in self._pattern_layers:
                names.add(HOOK_PATTERN)
            self.hooks += [Hook(layer, name, partial(tensors.__setitem__, name)) for name in names]
            self.hooks.append(Hook(layer, HOOK_RESID_POST, partial(self._emit_layer, layer)))

    def check_hooks_fired(self) -> None:
        """Raise if a hook never fired, for which TransformerLens only warns."""
        if self._tensors:
            layer = min(self._tensors)
            raise ValueError(f"the {HOOK_RESID_POST} hook of layer {layer} never fired")

    def _emit_layer(self, layer: int, residual: Tensor) -> None:
        start, end = self._span
        tensors = self._tensors.pop(layer)
        tensors[HOOK_RESID_POST] = residual
        if layer not in self._pattern_layers:
            tensors[HOOK_PATTERN] = residual.new_empty(len(residual), 0, end - start, end)
        if HOOK_PATTERN not in tensors or tensors[HOOK_PATTERN].shape[-2:] != (end - start, end):
            raise ValueError(
                f"layer {layer} gave no attention pattern; load the model with "
                'attn_implementation="eager", or leave that layer out'
            )
        activations = Activations.from_hooks(tensors, self._n_heads)
        tensors.clear()  # the hooks keep this dict alive
        self._callback(layer, activations)


class ReducerDispatcher:
    """Runs `reducers` on the activations of one batch. A failed text does not stop the others.

    In its methods, `row_indices` gives each text's row in the activations.
    """

    def __init__(
        self,
        reducers: Sequence[Reducer],
        texts: Sequence[Tokens],
        solve_on: SolveOn = "auto",
        numeral_ids: Sequence[int] = (),
    ) -> None:
        self.context = BatchContext(texts, solve_on)
        with_prompt = any(r.needs_prompt for r in reducers if r.needs_predictions)
        self.predictions = PredictionBuffer(self.context, with_prompt, numeral_ids)
        self._reducers = [r if isinstance(r, BatchReducer) else PerTextAdapter(r) for r in reducers]
        self._states = [reducer.create_state(self.context) for reducer in self._reducers]
        self._pending_layers = [set(reducer.layers) for reducer in reducers]
        self._signals: dict[tuple[int, str], Tensor] = {}

    def dispatch_activations(
        self, layer: int, activations: Activations, row_indices: Sequence[int]
    ) -> None:
        """Pass the next chunk of `layer` to every reducer that needs it."""
        pattern, chunks = activations
        view = BatchView(self.context, layer, pattern, pattern, None, row_indices)
        for chunk in chunks.values():
            # Any NaN or inf in a token's attention or activations propagates to its sum.
            sums = view.expand_rows(chunk.detach().flatten(2).sum(-1, dtype=torch.float32))
            self.context.check_finite(
                sums, view.start, f"attention or activations at layer {layer}"
            )
        signals = {
            source: self._append_signal(view, source, view.expand_rows(chunks[source]).flatten(2))
            for source in {r.signal_source for r in self._reducers if layer in r.layers}
        }
        jobs = zip(self._reducers, self._states, self._pending_layers, strict=True)
        for reducer, state, pending_layers in jobs:
            if layer in pending_layers and (pattern.shape[1] or not reducer.needs_pattern):
                values = chunks["head_output"] if reducer.needs_values else None
                signal = signals[reducer.signal_source]
                reducer.update_batch(state, replace(view, signal=signal, values=values))
                if view.is_last_chunk and not reducer.needs_another_pass(state, layer):
                    pending_layers.remove(layer)

    def check_causal(self, layer: int, pattern: Float[Tensor, "row head q k"]) -> None:
        """Raise if tokens attend to later ones, which would make chunking and padding wrong."""
        query_count, end = pattern.shape[-2:]
        is_violated = (pattern[:, :, 0, end - query_count + 1 :] > 0).any()
        message = f"layer {layer} attends to later tokens; the model must be causal"
        self.context.add_check(is_violated, message)

    def get_pending_layers(self) -> list[int]:
        """Return the layers that a reducer has not seen, or needs to see again."""
        return sorted(set().union(*self._pending_layers))

    def collect_results(self, on_error: ErrorHandler) -> list[TextResult]:
        predictions = self.predictions.collect_predictions()
        outputs = [
            reducer.finish_batch(state, self.context, predictions)
            for reducer, state in zip(self._reducers, self._states, strict=True)
        ]
        self.context.copy_to_host()
        results = []
        for index, text in enumerate(self.context.texts):
            if index in self.context.errors:
                on_error(self.context.errors[index])
            else:
                results.append(TextResult(text, [output[index] for output in outputs]))
        return results

    def _append_signal(
        self, view: BatchView, source: str, chunk: Float[Tensor, "text q d"]
    ) -> Float[Tensor, "text k d"]:
        """Append a chunk of a signal, and return the signal up to the chunk's end."""
        key, length = (view.layer, source), self.context.length
        if chunk.shape[1] == length:
            return chunk
        if view.start == 0:
            self._signals[key] = chunk.new_empty(len(chunk), length, chunk.shape[-1])
        signal = self._signals.pop(key) if view.is_last_chunk else self._signals[key]
        signal[:, view.start : view.end] = chunk
        return signal[:, : view.end]
