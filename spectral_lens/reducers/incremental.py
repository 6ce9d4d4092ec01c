"""Incremental measurement of a growing text, with one forward pass per token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView
from spectral_lens.engine.batching import BatchPlanner, Span
from spectral_lens.engine.dispatch import ActivationCollector, Activations, TextResult
from spectral_lens.engine.predictions import compute_token_statistics
from spectral_lens.engine.reducer import Predictions
from spectral_lens.model.attention import supports_sdpa
from spectral_lens.model.kv_cache import SegmentedTensor
from spectral_lens.model.session import InferenceSession
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.reducers.moments import MomentsReducer


@dataclass(frozen=True)
class _LayerHistory:
    """One layer's tensors for the `k` tokens so far."""

    signals: Mapping[str, SegmentedTensor] = field(default_factory=dict)  # [k, d]
    moments: SegmentedTensor = SegmentedTensor()  # [moment, k - 1, graph], from the second token
    pattern: SegmentedTensor = SegmentedTensor()  # [head, k, k], kept only for the diagnostics

    def truncate(self, k: int) -> "_LayerHistory":
        signals = {source: signal.truncate(k) for source, signal in self.signals.items()}
        return _LayerHistory(signals, self.moments.truncate(k - 1), self.pattern.truncate(k))


@dataclass(frozen=True)
class IncrementalState:
    """The state after the tokens `ids`. It is immutable, so any number of texts can share it.

    Attributes:
        planner: Holds the model and the reducers, which must be built-in ones.
        layers: The history of each layer that a reducer reads.
        predictions: The fields of `Predictions` as `[k - 1, field]`, if a reducer needs them.
        logits: The logits of the next token, if a reducer needs predictions.
    """

    planner: BatchPlanner
    session: InferenceSession
    ids: Int[np.ndarray, " k"] = field(default_factory=lambda: np.empty(0, dtype=int))
    layers: Mapping[int, _LayerHistory] = field(default_factory=dict)
    predictions: SegmentedTensor = SegmentedTensor()
    logits: Float[Tensor, "1 d_vocab"] | None = None

    @staticmethod
    def create_empty(planner: BatchPlanner, past_rope_switch: bool) -> "IncrementalState":
        """Create a state that is valid only for texts on one side of LongRoPE's threshold."""
        adapter = planner.adapter
        length = adapter.n_ctx + 1 if past_rope_switch else None  # never reached
        return IncrementalState(planner, InferenceSession(adapter, length=length, segmented=True))

    @property
    def past_rope_switch(self) -> bool:
        return self.session.length is not None

    def rewind_for(self, text: Tokens) -> "IncrementalState | None":
        """Rewind to the common prefix with `text`, or return None if that is impossible.

        Appended characters may retokenize the end of the text. A recurrent state cannot rewind.
        """
        overlap = min(len(text), len(self.ids))
        prefix_length = int((text.ids[:overlap] == self.ids[:overlap]).cumprod().sum())
        if prefix_length == len(self.ids):
            return self
        k = prefix_length - 1  # the last common token is processed again, for its logits
        session = self.session.fork()
        if k <= 0 or not session.rewind(k):
            return None
        layers = {layer: history.truncate(k) for layer, history in self.layers.items()}
        # The next chunk begins with an unchanged token, so its prediction is kept.
        predictions = self.predictions.truncate(k)
        return IncrementalState(self.planner, session, self.ids[:k], layers, predictions)

    @torch.no_grad()
    def compute_results(self, text: Tokens) -> TextResult:
        """Finish the reducers on `text`, whose tokens must be `ids`."""
        context, outputs, predictions = BatchContext([text]), [], None
        if self.planner.needs_predictions:
            predictions = Predictions(*self.predictions.concatenate().mT[:, None])
            context.check_finite(predictions.entropy + predictions.logprob, 1, "logits")
        for reducer in self.planner.reducers:
            assert isinstance(reducer, BatchReducer)
            state = reducer.create_state(context)
            for layer in reducer.layers:
                history = self.layers[layer]
                if reducer is self._moments_reducer:
                    state[layer] = [history.moments.concatenate().mT[:, None, :, text.first - 1 :]]
                else:  # a new token changes the entire spectrum, so the graph is solved again
                    signal = history.signals[reducer.signal_source].concatenate()[None]
                    pattern = history.pattern.concatenate()[None]
                    reducer.update_batch(
                        state, BatchView(context, layer, pattern, signal, None, [0])
                    )
            outputs += reducer.finish_batch(state, context, predictions)
        if context.errors:
            raise context.errors[0]
        return TextResult(text, outputs)

    @property
    def _moments_reducer(self) -> MomentsReducer | None:
        return next((r for r in self.planner.reducers if isinstance(r, MomentsReducer)), None)

    def _extend_history(
        self, layer: int, rows: Float[Tensor, "head q k"], chunks: Mapping[str, Tensor]
    ) -> _LayerHistory:
        history = self.layers.get(layer, _LayerHistory())
        signals = {
            source: history.signals.get(source, SegmentedTensor()).append(chunk)
            for source, chunk in chunks.items()
        }
        moments, pattern = history.moments, history.pattern
        response_rows = rows if len(self.ids) else rows[:, 1:]
        if (reducer := self._moments_reducer) is not None and response_rows.numel():
            signal = signals["resid_post"].concatenate()
            moments = moments.append(reducer.compute_moments(response_rows, signal).mT)
        if any(r.layers and r is not reducer for r in self.planner.reducers):
            pattern = pattern.append(rows)
        return _LayerHistory(signals, moments, pattern)

    def _extend_predictions(
        self, logits: Float[Tensor, "q d_vocab"], ids: Int[Tensor, " q"]
    ) -> SegmentedTensor:
        rows = torch.cat([logits[:0] if self.logits is None else self.logits, logits[:-1]]).float()
        next_ids = to_index_tensor(logits.device, ids[len(ids) - len(rows) :])
        numeral_ids = to_index_tensor(logits.device, self.planner.numeral_ids)
        return self.predictions.append(compute_token_statistics(rows, next_ids, numeral_ids).mT)


def advance_states(
    states: Sequence[IncrementalState], texts: Sequence[Tokens]
) -> list[IncrementalState]:
    """Process the rest of each state's text. Chunks of similar length share a call to the model.

    The states must have one model and equal reducers, and each one's `ids` must begin its text.
    """
    planner, states = states[0].planner, list(states)
    adapter, budget, longest = planner.adapter, planner.budget, max(texts, key=len)
    chunk_size = planner.create_batch([longest], 0).chunk_size
    can_stack = supports_sdpa(adapter) and planner.can_chunk and not adapter.state.ablations
    can_stack &= adapter.rope_threshold == adapter.n_ctx
    max_count = max(1, planner.count_fitting_copies(longest)) if can_stack else 1
    with adapter.lock_in_eval_mode(), torch.no_grad():
        while True:
            chunks = [t.ids[len(s.ids) :][:chunk_size] for s, t in zip(states, texts, strict=True)]
            sizes = np.array([len(chunk) for chunk in chunks])
            if not sizes.any():
                return states
            order = np.argsort(-sizes, kind="stable")
            padding = sizes.max() - sizes[order]
            order = order[(sizes[order] > 0) & (padding <= budget.call_overhead_tokens)]
            order = order[: min(max_count, max(1, budget.max_tokens // sizes.max()))]
            advanced = _process_chunks([states[i] for i in order], [chunks[i] for i in order])
            for index, state in zip(order, advanced, strict=True):
                states[index] = state


def _process_chunks(
    states: Sequence[IncrementalState], chunks: Sequence[Int[np.ndarray, " q"]]
) -> list[IncrementalState]:
    planner, sessions = states[0].planner, [state.session.fork() for state in states]
    ids = [torch.from_numpy(chunk).long() for chunk in chunks]
    tokens = pad_sequence(ids, batch_first=True)
    session = sessions[0] if len(states) == 1 else InferenceSession.stack_sessions(sessions, ids)
    start = session.position
    histories: list[dict[int, _LayerHistory]] = [{} for _ in states]

    def record_layer(layer: int, activations: Activations) -> None:
        for row, (state, count) in enumerate(zip(states, map(len, chunks), strict=True)):
            rows = activations.pattern[row, :, :count, start - len(state.ids) : start + count]
            signals = {name: x[row, :count].flatten(1) for name, x in activations.signals.items()}
            histories[row][layer] = state._extend_history(layer, rows, signals)

    span, n_heads = Span(start, start + tokens.shape[1]), planner.adapter.n_heads
    collector = ActivationCollector(planner.reducers, planner.layers, n_heads, span, record_layer)
    stop_after = None if planner.needs_predictions else planner.layers[-1]
    logits = session.process_chunk(tokens, collector.hooks, stop_after=stop_after)
    collector.check_hooks_fired()
    advanced = []
    for row, (state, chunk) in enumerate(zip(states, ids, strict=True)):
        all_ids = np.append(state.ids, chunk)
        next_state = IncrementalState(state.planner, sessions[row], all_ids, histories[row])
        if logits is not None:
            own = logits[row, : len(chunk)]
            predictions = state._extend_predictions(own, chunk)
            next_state = replace(next_state, predictions=predictions, logits=own[-1:].clone())
        advanced.append(next_state)
    return advanced
