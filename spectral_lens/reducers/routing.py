"""The reducer of `router_entropy`, for a mixture of experts."""

import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import AnalysisConfig
from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer, BatchView
from spectral_lens.engine.reducer import Predictions
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.diagnostics import check_graph_size
from spectral_lens.spectral.decomposition import compute_entropy

_EntropyByLayer = dict[int, Float[Tensor, " text"]]


class RouterEntropyReducer(BatchReducer[_EntropyByLayer, dict[str, Tensor]]):
    """Returns the response's mean entropy over the experts, repeated for a layer's graphs."""

    signal_source = "router_logits"
    needs_pattern = False

    def __init__(self, config: AnalysisConfig, n_heads: int) -> None:
        self.layers = config.layers or ()
        self._graph_count = n_heads if config.per_head else 1

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first, min_tokens=1)

    def create_state(self, context: BatchContext) -> _EntropyByLayer:
        return {}

    def update_batch(self, state: _EntropyByLayer, view: BatchView) -> None:
        if view.is_last_chunk:
            context, logits = view.context, view.signal.float()
            is_response = context.mark_tokens(context.firsts, range(view.end), logits.device)
            entropy = compute_entropy(logits.where(is_response[..., None], 0).softmax(-1))
            state[view.layer] = (entropy * is_response).sum(1) / is_response.sum(1)

    def finish_batch(
        self, state: _EntropyByLayer, context: BatchContext, predictions: Predictions | None
    ) -> list[dict[str, Tensor]]:
        device = state[self.layers[0]].device
        values = torch.stack([state[layer].to(device) for layer in self.layers], 1)
        return context.split_by_text(
            {"router_entropy": values[..., None].repeat(1, 1, self._graph_count)}
        )
