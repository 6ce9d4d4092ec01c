"""Features of published baselines, computed in the same forward pass as the spectral metrics."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView
from spectral_lens.engine.reducer import Predictions, Reducer
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.reducers.diagnostics import check_graph_size

_TOP_EIGENVALUE_COUNT = 10
_DEEPCONF_WINDOW = 2048
_DEEPCONF_FRACTION = 0.1


class LikelihoodReducer(Reducer[None, dict[str, Tensor]]):
    """Published scores that need no labels. Higher means more confident.

    - `logprob` and `low_entropy`: the response's mean log-probability, and minus its mean entropy.
    - `self_certainty` (Kang et al. 2025): the mean of `Predictions.certainty`.
    - `deepconf` (Fu et al. 2025): a token's confidence is minus `Predictions.top_logprob`. The
      score is the mean of the lowest tenth of its means over sliding windows of 2,048 tokens.
    """

    needs_predictions = True
    needs_prompt = False

    def __init__(self, adapter: ModelAdapter | None = None) -> None:
        """Ignore `adapter`, which a job passes to the constructor of every extra reducer."""

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first, min_tokens=1)

    def finish(
        self, text: Tokens, states: list[None], predictions: Predictions | None
    ) -> dict[str, Tensor]:
        assert predictions is not None
        response = slice(text.first - 1, None)
        return {
            "logprob": predictions.logprob[response].mean(),
            "low_entropy": -predictions.entropy[response].mean(),
            "self_certainty": predictions.certainty[response].mean(),
            "deepconf": _compute_deepconf(-predictions.top_logprob[response]),
        }


class BaselinesReducer(BatchReducer[dict[int, list[Tensor]], dict[str, Tensor]]):
    """A linear probe's input, and three published summaries of attention.

    - `probe`: the response's mean residual stream, at four evenly spaced layers.
    - `llm_check` (Sriramanan et al. 2024): per layer, the sum over heads of the mean `log A_ii`.
    - `lap_eigvals` (Binkowski et al. 2025): per head, the top of `(column sum)_i / (n - i) - A_ii`.
    - `lookback` (Chuang et al. 2024): per head, the mean of `c / (c + g)`, for a response token's
      mean attention `c` to the prompt and `g` to the response.
    """

    def __init__(self, adapter: ModelAdapter) -> None:
        self.layers = layers = adapter.layers
        self._probe_layers = {layers[max(0, i * len(layers) // 4 - 1)] for i in (1, 2, 3, 4)}

    def create_state(self, context: BatchContext) -> dict[int, list[Tensor]]:
        return {}

    def update_batch(self, state: dict[int, list[Tensor]], view: BatchView) -> None:
        context, device = view.context, view.pattern.device
        is_token = context.mark_tokens(0, range(view.start, view.end), device)[:, None]
        is_response = context.mark_tokens(context.firsts, range(view.end), device)
        pattern = view.expand_rows(view.pattern).float().where(is_token[..., None], 0)
        shape = *pattern.shape[:2], context.length
        state.setdefault(
            view.layer, [*pattern.new_zeros(3, *shape), pattern.new_zeros(shape[0], 0)]
        )
        column_sums, diagonal, lookback, _ = state[view.layer]
        column_sums[..., : view.end] += pattern.sum(2)
        diagonal[..., view.start : view.end] = pattern.diagonal(view.start, 2, 3)

        counts = is_response.cumsum(1)[:, None, view.start :]
        firsts = to_index_tensor(device, context.firsts)[:, None, None]
        to_prompt = (pattern * ~is_response[:, None, None]).sum(-1) / firsts
        to_response = (pattern * is_response[:, None, None]).sum(-1) / counts.clamp_min(1)
        ratios = to_prompt / (to_prompt + to_response).clamp_min(1e-30)
        lookback[..., view.start : view.end] = ratios * (counts > 0)
        if view.is_last_chunk and view.layer in self._probe_layers:
            state[view.layer][3] = view.signal.float().where(is_response[..., None], 0).sum(1)

    def finish_batch(
        self, state: dict[int, list[Tensor]], context: BatchContext, predictions: Predictions | None
    ) -> list[dict[str, Tensor]]:
        device = state[self.layers[0]][0].device
        *statistics, residuals = zip(
            *([x.to(device) for x in state[layer]] for layer in self.layers), strict=True
        )
        column_sums, diagonal, lookback = (torch.stack(tensors, 1) for tensors in statistics)
        lengths, firsts = to_index_tensor(device, np.stack([context.lengths, context.firsts]))
        remaining = lengths.view(-1, 1, 1, 1) - torch.arange(context.length, device=device)
        eigenvalues = (column_sums / remaining - diagonal).where(remaining > 0, -torch.inf)
        eigenvalues = F.pad(eigenvalues, (0, _TOP_EIGENVALUE_COUNT), value=-torch.inf)
        log_diagonal = diagonal.clamp_min(1e-30).log() * (remaining > 0)
        outputs = {
            "probe": torch.cat(residuals, 1) / (lengths - firsts)[:, None],
            "llm_check": log_diagonal.sum((2, 3)) / lengths[:, None],
            "lap_eigvals": eigenvalues.topk(_TOP_EIGENVALUE_COUNT).values.nan_to_num(neginf=0),
            "lookback": lookback.sum(-1) / (lengths - firsts)[:, None, None],
        }
        return context.split_by_text(outputs)


def _compute_deepconf(confidence: Float[Tensor, " token"]) -> Float[Tensor, ""]:
    window_means = confidence.unfold(0, min(_DEEPCONF_WINDOW, len(confidence)), 1).mean(-1)
    count = max(1, int(_DEEPCONF_FRACTION * len(window_means)))
    return window_means.topk(count, largest=False).values.mean()
