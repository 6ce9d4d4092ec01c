"""Running reducers on texts: the plan, the forward pass of a batch, and recorded activations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from spectral_lens.engine.batching import Batch, BatchPlanner, Retention, Span
from spectral_lens.engine.dispatch import (
    ActivationCollector,
    Activations,
    ReducerDispatcher,
    TextResult,
)
from spectral_lens.engine.memory import map_with_oom_retry
from spectral_lens.engine.prefix_cache import CachedPrefixes, PrefixCache, build_batches
from spectral_lens.errors import BadTextError, ErrorHandler, raise_error
from spectral_lens.model.adapter import Hook, HookName, ModelAdapter
from spectral_lens.model.interventions import Intervention, RecordedSource
from spectral_lens.model.session import InferenceSession, LayerResumePoint
from spectral_lens.model.tokenization import Tokens
from spectral_lens.spectral.precision import disable_autocast

T = TypeVar("T")


@dataclass(frozen=True)
class ExecutionPlan:
    """Validated `texts` in input order. `on_error` gets each text that fails during the run."""

    planner: BatchPlanner
    texts: Sequence[Tokens]
    on_error: ErrorHandler = raise_error

    @classmethod
    def from_texts(
        cls, planner: BatchPlanner, texts: Iterable[Tokens], on_error: ErrorHandler
    ) -> "ExecutionPlan":
        valid_texts = []
        for text in texts:
            try:
                planner.check_text(text)
                valid_texts.append(text)
            except BadTextError as error:
                on_error(error)
        return cls(planner, valid_texts, on_error)

    def with_retained_tensors(self, retention: Retention) -> "ExecutionPlan":
        """Return a plan with `retention`. Raise `BadTextError` if a text no longer fits."""
        planner = replace(self.planner, retention=retention)
        for text in self.texts:
            planner.check_text(text)
        return replace(self, planner=planner)

    def run(self, interventions: Sequence[Intervention] = ()) -> Iterator[TextResult]:
        """Yield each text with its reducers' outputs, in the order of the batches."""
        cache = PrefixCache(self.planner, interventions)

        def run_batch(batch: Batch) -> list[TextResult]:
            prefixes = cache.get_or_compute(batch.prefixes)
            forward_pass = ForwardPass(self.planner, batch, interventions, prefixes=prefixes)
            return forward_pass.run(self.on_error)

        batches = build_batches(self.planner, self.texts, cache_prefixes=True)
        for results in self.map_batches(run_batch, batches):
            yield from results

    def map_batches(self, function: Callable[[Batch], T], batches: Sequence[Batch]) -> Iterator[T]:
        """Call `function` under the lock and `no_grad`. Split a batch that runs out of memory."""

        def call_locked(batch: Batch) -> T:
            with self.planner.adapter.lock_in_eval_mode(), torch.no_grad(), disable_autocast():
                return function(batch)

        def split_batch(batch: Batch) -> list[Batch]:
            if not (smaller_batches := batch.split_after_oom(self.planner.can_chunk)):
                reason = "memory ran out; set a lower memory budget, or use the lanczos solver"
                self.on_error(BadTextError(batch.texts[0].id, reason))
            return smaller_batches

        return map_with_oom_retry(call_locked, batches, split_batch)


@dataclass(frozen=True)
class ForwardPass:
    """The planner's reducers on one batch, in the caller's gradient mode.

    Attributes:
        record: The recording that this pass fills.
        replay: A recording of the same batch without interventions. Activations that
            `interventions` cannot change are copied from it.
        last_layer: The last layer to run, for a pass that only records and has no reducers.
    """

    planner: BatchPlanner
    batch: Batch
    interventions: Sequence[Intervention] = ()
    record: "ActivationRecording | None" = None
    replay: "ActivationRecording | None" = None
    last_layer: int | None = None
    prefixes: CachedPrefixes | None = None

    def run(self, on_error: ErrorHandler = raise_error) -> list[TextResult]:
        planner, texts = self.planner, self.batch.texts
        dispatcher = ReducerDispatcher(
            planner.reducers, texts, planner.solve_on, planner.numeral_ids
        )
        layer_count = planner.count_concurrent_layers(self.batch)
        self._run_layers(dispatcher, planner.layers[:layer_count], planner.needs_predictions)
        while layers := dispatcher.get_pending_layers():
            replace(self, record=None)._run_layers(dispatcher, layers[:layer_count], predict=False)
        return dispatcher.collect_results(on_error)

    def _run_layers(self, dispatcher: ReducerDispatcher, layers: list[int], predict: bool) -> None:
        """Process all chunks of the batch, and dispatch the activations of `layers`."""
        if not layers and not predict and self.last_layer is None:
            return
        if self.prefixes is None:
            session = InferenceSession(self.planner.adapter, self.interventions, self.batch.length)
        else:
            session = self.prefixes.fork_session(self.batch.texts, self.batch.length)
            if predict:
                self.prefixes.replay_predictions(dispatcher)
        for span in self.batch.spans:
            if self.prefixes is None and span.start == self.batch.prefix_length > 0:
                session.select_rows(self.batch.prefix_indices)
            if not predict and (replayed := self._replay_chunk(dispatcher, span, layers)):
                session = replayed
            else:
                self._compute_chunk(session, dispatcher, span, layers, predict)

    def _replay_chunk(
        self, dispatcher: ReducerDispatcher, span: Span, layers: list[int]
    ) -> InferenceSession | None:
        """Replay a recorded chunk that precedes all interventions. Return the session after it."""
        if self.replay is None or any(item.start < span.end for item in self.interventions):
            return None
        chunk = self.replay.chunks[span.start]
        if chunk.session is None or not set(layers) <= set(chunk.activations):
            return None
        row_indices = self.batch.get_row_indices(span)
        for layer in layers:
            dispatcher.dispatch_activations(layer, chunk.activations[layer], row_indices)
        return chunk.session.fork(self.interventions)

    def _compute_chunk(
        self,
        session: InferenceSession,
        dispatcher: ReducerDispatcher,
        span: Span,
        layers: list[int],
        predict: bool,
    ) -> None:
        row_indices = self.batch.get_row_indices(span)

        def dispatch_layer(layer: int, activations: Activations) -> None:
            if self.record is not None and span.end <= self.batch.prefix_length:
                self.record.chunks[span.start].activations[layer] = activations
            dispatcher.check_causal(layer, activations.pattern)
            # Replayed by layer, so that a single-chunk batch holds one layer's states at a time.
            if self.prefixes is not None and span.start == self.batch.prefix_length:
                self.prefixes.replay_layer(layer, dispatcher)
            dispatcher.dispatch_activations(layer, activations, row_indices)

        is_prompt = all(span.end < text.start for text in self.batch.texts)
        collector = ActivationCollector(
            self.planner.reducers, layers, session.adapter.n_heads, span, dispatch_layer, is_prompt
        )
        logits_from = dispatcher.predictions.first_position
        stop_after = max(layers, default=self.last_layer)
        if predict:
            stop_after = None if logits_from < span.end else self.planner.depth - 1
        resume_point = self.replay and self.replay.get_resume_point(span.start, self.interventions)
        recorder = self.record and self.record.record_chunk(session.adapter, span.start)
        with recorder or nullcontext([]) as recording_hooks:
            logits = session.process_chunk(
                self.batch.get_tokens(span),
                [*recording_hooks, *collector.hooks],
                stop_after=stop_after,
                resume_point=resume_point,
                logits_from=0 if self.planner.disable_batching else logits_from,
            )
        collector.check_hooks_fired()
        if logits is not None:
            dispatcher.predictions.add_logits(logits, span.end, row_indices)
        if self.record is not None:
            self.record.chunks[span.start].session = session.fork()


@dataclass
class RecordedChunk:
    """One forward call: by layer, the previous block's output and the dispatched activations."""

    block_outputs: dict[int, object] = field(default_factory=dict)
    activations: dict[int, Activations] = field(default_factory=dict)
    session: InferenceSession | None = None  # after the call


class ActivationRecording:
    """Activations that one forward pass stores for later passes, by each chunk's first position.

    Args:
        resume_layers: The layers at which later passes may start.
        recorded_hooks: The layers and hook names whose activations `get_source` returns.
    """

    def __init__(
        self,
        resume_layers: Collection[int] = (),
        recorded_hooks: Collection[tuple[int, HookName]] = (),
    ) -> None:
        self.chunks: dict[int, RecordedChunk] = defaultdict(RecordedChunk)
        self._resume_layers = set(resume_layers) - {0}
        self._values: dict[tuple[int, HookName], dict[int, Tensor]] = {
            key: {} for key in recorded_hooks
        }

    @contextmanager
    def record_chunk(self, adapter: ModelAdapter, start: int) -> Iterator[list[Hook]]:
        """Record the chunk at `start`. Its forward call must attach the hooks that this yields."""

        def store_output(layer: int, _module: object, _args: object, output: object) -> None:
            self.chunks[start].block_outputs[layer] = deepcopy(output)

        def store_value(key: tuple[int, HookName], activation: Tensor) -> None:
            self._values[key][start] = activation.detach().clone()

        with ExitStack() as stack:
            for layer in self._resume_layers:
                previous_block = adapter.model.blocks[layer - 1]
                handle = previous_block.register_forward_hook(partial(store_output, layer))
                stack.enter_context(adapter.register_internal_hook(handle))
            yield [Hook(*key, partial(store_value, key)) for key in self._values]

    def get_source(self, layer: int, hook_name: HookName, start: int = 0) -> RecordedSource:
        """Return the activations of the chunks from position `start` on."""
        chunks = self._values[layer, hook_name]
        return RecordedSource({first: chunk for first, chunk in chunks.items() if first >= start})

    def get_resume_point(
        self, start: int, interventions: Sequence[Intervention]
    ) -> LayerResumePoint | None:
        """Return a resume point at the lowest layer in `interventions`, if it was recorded."""
        chunk = self.chunks[start]
        layer = min((item.site.layer for item in interventions), default=0)
        if chunk.session is None or layer not in chunk.block_outputs:
            return None
        return LayerResumePoint(layer, chunk.block_outputs[layer], chunk.session)
