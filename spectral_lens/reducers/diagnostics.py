"""The reducer of the diagnostics and the eigenvalue metrics, which solves many graphs at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.config import AnalysisConfig
from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView
from spectral_lens.engine.batching import FLOAT_BYTES
from spectral_lens.engine.reducer import Predictions
from spectral_lens.errors import ShortTextError
from spectral_lens.metrics import Metric
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.spectral.cpu_backend import concatenate_tensors
from spectral_lens.spectral.diagnostics import DiagnosticsSolver, MetricValues
from spectral_lens.spectral.graph import merge_heads, upcast_for_solver
from spectral_lens.spectral.lanczos import NotConvergedError, estimate_workspace_bytes

_CPU_BUCKET_BYTES = 8 << 20  # so that the solver's temporaries stay in the cache
_MAX_CPU_BUCKET_BYTES = 128 << 20  # while the graphs do not divide evenly among the threads
_ACCELERATOR_BUCKET_BYTES = 1 << 30
_MAX_BUFFER_BYTES = 256 << 20  # of one text's per-head graphs at a layer, while it is chunked

_SOLVER_COPIES = 4
_FLOAT64_SOLVER_COPIES = 8  # additional, for an ill-conditioned graph


def check_graph_size(text: Tokens, first_position: int, min_tokens: int = 2) -> None:
    """Raise `ShortTextError` if `text` has fewer than `min_tokens` from `first_position` on."""
    if (count := max(0, len(text) - first_position)) < min_tokens:
        reason = f"too short: {count} token(s) to measure, of at least {min_tokens}"
        raise ShortTextError(text.id, reason)


class _GraphStack(NamedTuple):
    """Graphs that are padded with zeros from `sizes` on. `indices` locates each in the output."""

    graphs: Float[Tensor, "stack graph n n"]
    signal: Float[Tensor, "stack n d"]
    sizes: Int[np.ndarray, " stack"]
    indices: Int[np.ndarray, "stack graph"]


@dataclass
class _LayerProgress:
    solved_count: int = 0  # of each text's graphs
    buffer: Float[Tensor, "text graph n n"] | None = None
    running_mass: Float[Tensor, "text head"] | float = 0
    final_mass: Float[Tensor, "text head"] | None = None


@dataclass
class _BatchState:
    """`starts` are the graphs' first positions, and `bucket` has the graphs not yet solved."""

    starts: Int[np.ndarray, " text"]
    layers: dict[int, _LayerProgress] = field(default_factory=lambda: defaultdict(_LayerProgress))
    bucket: list[_GraphStack] = field(default_factory=list)
    results: list[tuple[Int[np.ndarray, "stack graph"], MetricValues]] = field(default_factory=list)


class DiagnosticsReducer(BatchReducer[_BatchState, MetricValues]):
    """Returns each metric as a `[layer, graph]` tensor."""

    def __init__(self, metrics: Sequence[Metric], config: AnalysisConfig, n_heads: int) -> None:
        self._graph = graph = config.graph
        self._per_head = config.per_head
        self._graph_count = n_heads if config.per_head else 1
        self._needs_signal = any(metric.needs_signal for metric in metrics)
        names = [metric.name for metric in metrics]
        self._solver = DiagnosticsSolver(
            names, graph, config.solver, report_conditioning=config.per_head
        )
        self.layers = config.layers or ()
        self.needs_prompt = graph.tokens != "response"
        if self._needs_signal:
            self.signal_source = graph.source
        if not config.per_head and graph.aggregation == "mass" and graph.tokens != "all":
            self.chunked_pass_count = 2  # without the sink, the heads' masses differ

    def check(self, text: Tokens) -> None:
        check_graph_size(text, self._graph.get_first_position(text.start))

    def memory(self, text: Tokens) -> tuple[int, int]:
        n = len(text) - self._graph.get_first_position(text.start)
        count = self._count_graphs_per_pass(n)
        graph_bytes = FLOAT_BYTES * n * n
        if self._solver.method == "lanczos":
            return count * graph_bytes, estimate_workspace_bytes(n, count)
        return count * graph_bytes, (_SOLVER_COPIES * count + _FLOAT64_SOLVER_COPIES) * graph_bytes

    def create_state(self, context: BatchContext) -> _BatchState:
        return _BatchState(
            np.array([self._graph.get_first_position(t.start) for t in context.texts])
        )

    def needs_another_pass(self, state: _BatchState, layer: int) -> bool:
        return state.layers[layer].solved_count < self._graph_count

    def update_batch(self, state: _BatchState, view: BatchView) -> None:
        progress, offset = state.layers[view.layer], int(state.starts.min())
        rows = view.pattern[:, :, max(0, offset - view.start) :, offset:]
        n, (row_count, end) = view.context.length - offset, rows.shape[2:]
        if not row_count:
            return
        if self._per_head:
            count = self._graph_count if row_count == n else self._count_graphs_per_pass(n)
            rows = view.expand_rows(upcast_for_solver(rows[:, progress.solved_count :][:, :count]))
        else:
            rows = self._merge_heads(rows, state, view, is_whole=row_count == n)[:, None]
        if row_count == n:
            self._submit_graphs(rows, state, view)
            return

        if progress.buffer is None:
            progress.buffer = rows.new_zeros(*rows.shape[:2], n, n)
        progress.buffer[:, :, end - row_count : end, :end] = rows
        if view.is_last_chunk:
            graphs, progress.buffer = progress.buffer, None
            mass, progress.running_mass = progress.running_mass, 0
            tolerance = max(1e-5, torch.finfo(view.pattern.dtype).eps / 4)
            if isinstance(mass, Tensor) and (mass.amin(1) < (1 - tolerance) * mass.amax(1)).any():
                progress.final_mass = mass
            else:
                self._submit_graphs(graphs, state, view)

    def finish_batch(
        self, state: _BatchState, context: BatchContext, predictions: Predictions | None
    ) -> Sequence[MetricValues]:
        self._solve_bucket(state, context)
        if not state.results:  # every text has failed
            return []
        shape = len(context.texts), len(self.layers), self._graph_count
        indices = np.concatenate([indices.ravel() for indices, _ in state.results])
        order = np.zeros(shape, int)
        order.flat[indices] = range(len(indices))
        values = {}
        for name in state.results[0][1]:
            solved = torch.cat([result[name].flatten() for _, result in state.results])
            values[name] = solved[to_index_tensor(solved.device, order)]
        is_finite = torch.stack([v.isfinite() for v in values.values()], 1).flatten(1).all(1)
        context.add_check(~is_finite, "non-finite results: its activations overflow when squared")
        return context.split_by_text(values)

    def _count_graphs_per_pass(self, n: int) -> int:
        return min(self._graph_count, max(1, _MAX_BUFFER_BYTES // (FLOAT_BYTES * n * n)))

    def _merge_heads(
        self,
        rows: Float[Tensor, "row head q k"],
        state: _BatchState,
        view: BatchView,
        is_whole: bool,
    ) -> Float[Tensor, "text q k"]:
        progress, rows = state.layers[view.layer], upcast_for_solver(rows)
        if self._graph.aggregation != "mass":
            return view.expand_rows(merge_heads(rows, self._graph.aggregation))
        if (mass := progress.final_mass) is None:
            row_count, key_count = rows.shape[2:]
            positions = range(view.end - key_count, view.end)
            is_token = view.context.mark_tokens(state.starts, positions, rows.device)[:, None]
            if np.ptp(state.starts):
                sums = (view.expand_rows(rows) * is_token[:, None]).sum(-1)
            else:
                sums = view.expand_rows(rows.sum(-1))
            mass = sums.where(is_token[..., -row_count:], 0).sum(-1)
            if not is_whole:
                # The masses are known only after the last chunk. If they differ, it is repeated.
                progress.running_mass = progress.running_mass + mass
                return view.expand_rows(merge_heads(rows, "uniform"))
        return merge_heads(view.expand_rows(rows), "mass", mass)

    def _submit_graphs(
        self, graphs: Float[Tensor, "text graph n n"], state: _BatchState, view: BatchView
    ) -> None:
        """Add `graphs` to the bucket, and solve that once it is full."""
        context, progress = view.context, state.layers[view.layer]
        heads = slice(progress.solved_count, progress.solved_count + graphs.shape[1])
        progress.solved_count = heads.stop
        shape = len(context.texts), len(self.layers), self._graph_count
        indices = np.arange(np.prod(shape)).reshape(shape)[:, self.layers.index(view.layer), heads]
        stack = _GraphStack(*self._align_tokens(graphs, state.starts, view), indices)
        if self._per_head and self._needs_signal and self._graph.has_head_signals:
            signal = stack.signal.unflatten(-1, (self._graph_count, -1))[:, :, heads]
            stack = _GraphStack(
                stack.graphs.flatten(0, 1)[:, None],
                signal.transpose(1, 2).flatten(0, 1),
                stack.sizes.repeat(graphs.shape[1]),
                indices.reshape(-1, 1),
            )
        if self._solver.method == "lanczos":
            self._solve_each_text(stack, state, view)
            return

        layouts = {(item.graphs.shape, item.graphs.device) for item in [*state.bucket[:1], stack]}
        if len(layouts) > 1:  # a pass over the last heads, or a model on several devices
            self._solve_bucket(state, context)
        state.bucket.append(stack)
        max_bytes = _CPU_BUCKET_BYTES if stack.graphs.is_cpu else _ACCELERATOR_BUCKET_BYTES
        is_uneven = len(state.bucket) * indices.size % torch.get_num_threads()
        if stack.graphs.is_cpu and is_uneven and stack.graphs.nbytes <= max_bytes:
            max_bytes = _MAX_CPU_BUCKET_BYTES
        if len(state.bucket) * (stack.graphs.nbytes + stack.signal.nbytes) >= max_bytes:
            self._solve_bucket(state, context)

    def _align_tokens(
        self, graphs: Float[Tensor, "text graph n n"], starts: np.ndarray, view: BatchView
    ) -> tuple[
        Float[Tensor, "text graph m m"], Float[Tensor, "text m d"], Int[np.ndarray, " text"]
    ]:
        """Move each text's tokens to the front, and zero its padding and its non-finite rows."""
        context, offset, sizes = view.context, int(starts.min()), view.context.lengths - starts
        signal = upcast_for_solver(view.signal[:, offset:, : None if self._needs_signal else 1])
        is_buffer = view.start > offset
        row_sums = graphs.detach().sum((1, 3))
        is_token = context.mark_tokens(starts, range(offset, context.length), graphs.device)
        description = f"attention or activations at layer {view.layer}"
        context.check_finite(row_sums.where(is_token, 0), offset, description)
        is_token &= row_sums.isfinite()
        # Later hooks may edit the activations, so all but a chunked text's buffer are copied.
        graphs = graphs.nan_to_num_(0, 0, 0) if is_buffer else graphs.nan_to_num(0, 0, 0)
        graphs *= is_token[:, None, :, None].to(graphs)  # vectorized, as `masked_fill_` is not
        signal = signal.where(is_token[..., None], 0)
        if np.ptp(starts):
            graphs.masked_fill_(~is_token[:, None, None], 0)
            # Rotate, since the zeroed tokens before a start are as good as padding.
            order = (np.arange(sizes.max()) + (starts - offset)[:, None]) % graphs.shape[-1]
            index = to_index_tensor(graphs.device, order)
            graphs = graphs.take_along_dim(index[:, None, :, None], 2)
            graphs = graphs.take_along_dim(index[:, None, None], 3)
            signal = signal.take_along_dim(index[..., None], 1)
        return graphs, signal, sizes

    def _solve_bucket(self, state: _BatchState, context: BatchContext) -> None:
        if not state.bucket:
            return
        graphs, signals, sizes, indices = zip(*state.bucket, strict=True)
        state.bucket.clear()
        graphs, signals = concatenate_tensors(graphs), concatenate_tensors(signals)
        sizes = np.concatenate(sizes)
        values = self._solver.solve_stack(graphs, signals, sizes, context.solve_on, overwrite=True)
        state.results.append((np.concatenate(indices), values))

    def _solve_each_text(self, stack: _GraphStack, state: _BatchState, view: BatchView) -> None:
        """Use the Lanczos solver, which takes no padding, and may fail for one text."""
        context = view.context
        context.copy_to_host()
        for graphs, signal, n, indices in zip(*stack, strict=True):
            text_index = int(indices[0]) // (len(self.layers) * self._graph_count)
            if text_index in context.errors:
                continue
            inputs = graphs[None, :, :n, :n].contiguous(), signal[None, :n]
            try:
                values = self._solver.solve_stack(*inputs, None, context.solve_on, overwrite=True)
                state.results.append((indices, values))
            except NotConvergedError as error:
                context.record_error(text_index, f"at layer {view.layer}, {error}")
