"""The reducers of the attention moments: per token, and pooled over the response."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from spectral_lens.config import AnalysisConfig
from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView
from spectral_lens.engine.batching import FLOAT_BYTES
from spectral_lens.engine.reducer import Output, Predictions
from spectral_lens.metrics import Metric, Pooling
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.reducers.confidence import (
    TokenMasks,
    get_token_uncertainties,
    mark_digit_tokens,
    mark_run_starts,
)
from spectral_lens.reducers.diagnostics import check_graph_size
from spectral_lens.spectral.graph import merge_heads
from spectral_lens.spectral.moments import compute_token_moments
from spectral_lens.spectral.precision import use_full_precision

MomentChunks = dict[int, list[Float[Tensor, "moment text graph q"]]]
"""By layer, the moments of the tokens from the batch's lowest `Tokens.first` on."""

_MIN_GATE = 1e-6  # so that a text without numbers gets the unweighted mean


class TokenMomentsReducer(BatchReducer[MomentChunks, Output]):
    """Accumulates the moments of each response token. Subclasses define `finish_batch`."""

    needs_prompt = False

    def __init__(self, moments: Sequence[str], layers: Sequence[int], n_heads: int | None) -> None:
        """Pass None as `n_heads` for one graph per layer, the mean of its heads."""
        self.moments = moments
        self.layers = layers
        self.n_heads = n_heads

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first, min_tokens=1)

    def memory(self, text: Tokens) -> tuple[int, int]:
        return FLOAT_BYTES * len(self.moments) * (self.n_heads or 1) * len(text), 0

    def create_state(self, context: BatchContext) -> MomentChunks:
        return defaultdict(list)

    def update_batch(self, state: MomentChunks, view: BatchView) -> None:
        rows = view.pattern[:, :, max(0, int(view.context.firsts.min()) - view.start) :]
        if not rows.shape[2]:
            return
        signal = view.signal
        if view.shares_rows:  # compute a shared prefix's moments once
            text_indices = np.zeros(len(rows), dtype=int)
            text_indices[view.row_indices] = range(len(view.row_indices))
            signal = signal[to_index_tensor(signal.device, text_indices)]
        moments = self.compute_moments(rows, signal)
        state[view.layer].append(view.expand_rows(moments.transpose(0, 1)).transpose(0, 1))

    def compute_moments(
        self, rows: Float[Tensor, "*text head q k"], signal: Float[Tensor, "*text k d"]
    ) -> Float[Tensor, "moment *text graph q"]:
        if not self.n_heads:
            rows = merge_heads(rows, "uniform").unsqueeze(-3)
        return compute_token_moments(rows, signal, self.moments)

    def stack_token_moments(
        self, state: MomentChunks, context: BatchContext
    ) -> Float[Tensor, "text moment layer graph token"]:
        """Join and release the chunks. Tokens outside a text's response are 0."""
        device = state[self.layers[0]][0].device
        layers = [
            torch.cat(state.pop(layer), -1).to(device).transpose(0, 1) for layer in self.layers
        ]
        positions = range(context.firsts.min(), context.length)
        is_response = context.mark_tokens(context.firsts, positions, device)
        return torch.stack(layers, 2).masked_fill_(~is_response[:, None, None, None], 0)


class MomentsReducer(TokenMomentsReducer[dict[str, Tensor]]):
    """Returns each pooled moment as a `[layer, graph]` tensor."""

    def __init__(self, metrics: Sequence[Metric], config: AnalysisConfig, n_heads: int) -> None:
        moments = sorted({str(metric.moment) for metric in metrics})
        super().__init__(moments, config.layers or (), n_heads if config.per_head else None)
        self.metrics = metrics
        self.needs_predictions = any(metric.needs_predictions for metric in metrics)

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first)
        if any(metric.needs_text for metric in self.metrics):
            text.require_characters()

    def finish_batch(
        self, state: MomentChunks, context: BatchContext, predictions: Predictions | None
    ) -> list[dict[str, Tensor]]:
        values = self.stack_token_moments(state, context)
        pooled = _TokenPooler(context, predictions, values.device).pool_tokens(
            values.flatten(1, 3), {metric.pooling for metric in self.metrics if metric.pooling}
        )
        by_moment = {name: x.view(values.shape[:-1]).unbind(1) for name, x in pooled.items()}
        outputs = {
            metric.name: by_moment[str(metric.pooling)][self.moments.index(str(metric.moment))]
            for metric in self.metrics
        }
        is_finite = torch.stack(list(pooled.values()), 1).isfinite().flatten(1).all(1)
        context.add_check(~is_finite, "its activations are not finite; try float32")
        return context.split_by_text(outputs)


@dataclass
class _TokenPooler:
    """Pools values over each response's tokens. Only the gates need `predictions`."""

    context: BatchContext
    predictions: Predictions | None
    device: torch.device

    @use_full_precision()
    def pool_tokens(
        self, values: Float[Tensor, "text value token"], poolings: set[Pooling]
    ) -> dict[str, Float[Tensor, "text value"]]:
        pooled = {"line": self._pool_lines(values)} if "line" in poolings else {}
        for pooling in poolings - {"line"}:
            weights = self._compute_weights(pooling).to(values)
            pooled[pooling] = (values @ weights[..., None])[..., 0] / weights.sum(-1, keepdim=True)
        return pooled

    def _pool_lines(self, values: Float[Tensor, "text value token"]) -> Float[Tensor, "text value"]:
        """Compute the minimum of the lines' means. Line 0 collects the padding."""
        rows = [np.unique(text.lines(), return_inverse=True)[1] + 1 for text in self.context.texts]
        lines = self.context.pad_responses(rows, self.device)[:, None]
        size = max(row[-1] for row in rows) + 1
        counts = lines.new_zeros(len(rows), 1, size).scatter_add_(-1, lines, torch.ones_like(lines))
        sums = values.new_zeros(*values.shape[:2], size).scatter_add(
            -1, lines.expand_as(values), values
        )
        return (sums / counts.clamp_min(1)).where(counts > 0, torch.inf)[..., 1:].amin(-1)

    def _compute_weights(self, pooling: Pooling) -> Float[Tensor, "text token"]:
        context, first = self.context, int(self.context.firsts.min())
        is_response = context.mark_tokens(context.firsts, range(first, context.length), self.device)
        if pooling == "mean":
            return is_response
        if pooling == "number":  # the tokens that precede a number, if there are any
            starts = (mark_run_starts(mark_digit_tokens(pieces)) for pieces in self._pieces)
            rows = [np.append(row[1:], False) | ~row[1:].any() for row in starts]
            return context.pad_responses(rows, self.device)
        assert self.predictions is not None
        measures = get_token_uncertainties(first, self.predictions)
        is_digit = self._is_digit
        if pooling == "unsure":  # each token that precedes a digit, by that digit's value entropy
            entropy = measures["value_entropy"].to(self.device).where(is_digit, 0)
            gate = F.pad(entropy[:, 1:], (0, 1))
        else:  # each number's last token, by the square root of the number's total surprisal
            surprisal = measures["surprisal"].to(self.device).where(is_digit, 0)
            numbers = (is_digit & ~F.pad(is_digit[:, :-1], (1, 0))).cumsum(-1)
            totals = F.pad(surprisal * 0, (0, 1)).scatter_add(-1, numbers, surprisal)
            is_number_end = is_digit & ~F.pad(is_digit[:, 1:], (0, 1))
            gate = totals.gather(-1, numbers).clamp_min(0).sqrt() * is_number_end
        return (gate + _MIN_GATE) * is_response

    @cached_property
    def _pieces(self) -> list[list[str]]:
        return [text.pieces() for text in self.context.texts]

    @cached_property
    def _is_digit(self) -> Bool[Tensor, "text token"]:
        rows = [TokenMasks(pieces).digit for pieces in self._pieces]
        return self.context.pad_responses(rows, self.device)
