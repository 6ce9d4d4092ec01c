"""The reducers that score each token of a response. No score depends on a later line."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from spectral_lens.engine.batch_reducer import BatchContext
from spectral_lens.engine.reducer import LayerView, Predictions, Reducer
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.confidence import TokenMasks, get_token_uncertainties
from spectral_lens.reducers.diagnostics import check_graph_size
from spectral_lens.reducers.moments import MomentChunks, TokenMomentsReducer
from spectral_lens.verify.rules import LinearRule, StepProbe

TokenScores = Float[np.ndarray, " token"]

_OPERATOR_WEIGHT = 0.5  # relative to a digit; higher marks too early a line, lower too late
_OTHER_WEIGHT = 0.001  # only orders the lines that have no arithmetic
_MIN_UNCERTAINTY = 0.01  # in nats; added before the logarithm


class UncertaintyTokenScorer(Reducer[Tensor | None, TokenScores]):
    """Scores digits and operators by minus the sum of their surprisal and entropy."""

    needs_predictions = True
    needs_prompt = False
    line_statistic = "sum"
    name = "confidence"

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first, 1)

    def finish(self, text: Tokens, states: list, predictions: Predictions | None) -> TokenScores:
        assert predictions is not None
        values = get_token_uncertainties(text.first, predictions)
        masks = TokenMasks(text.pieces())
        weights = np.select([masks.digit, masks.operator], [1.0, _OPERATOR_WEIGHT], _OTHER_WEIGHT)
        return -weights * (values["surprisal"] + values["entropy"]).numpy()


class MomentTokenScorer(TokenMomentsReducer[TokenScores]):
    """Applies a linear rule to each token's moments. The mean is the rule on the mean moments."""

    line_statistic = "mean"
    name = "moments"

    def __init__(self, rule: LinearRule, n_heads: int) -> None:
        names = rule.names
        fit = rule.linear
        moments = sorted({name.metric for name in names})
        layers = sorted({name.layer for name in names})
        super().__init__(moments, layers, n_heads)
        self.weights = np.zeros((len(moments), len(layers), n_heads))
        for (moment, layer, head), weight in zip(names, fit.weights / fit.scale, strict=True):
            self.weights[moments.index(moment), layers.index(layer), head] = weight
        self.bias = fit.bias - fit.center @ (fit.weights / fit.scale)

    def finish_batch(
        self, state: MomentChunks, context: BatchContext, predictions: Predictions | None
    ) -> list[TokenScores]:
        (moments,) = context.copy_to_host(self.stack_token_moments(state, context))
        scores = np.einsum("mlh,bmlht->bt", self.weights, moments.numpy()) + self.bias
        first = context.firsts.min()
        rows = zip(scores, context.texts, strict=True)
        return [row[text.first - first : len(text) - first] for row, text in rows]


class ProbeTokenScorer(UncertaintyTokenScorer):
    """Scores a token by minus its error rate, so that a line's sum is its log-probability."""

    needs_pattern = False
    name = "probe"

    def __init__(self, probe: StepProbe, adapter: ModelAdapter) -> None:
        self._probe = probe
        self.layers = sorted(probe.residual)
        for layer, weights in probe.residual.items():
            if layer not in adapter.layers or len(weights) != adapter.d_model:
                raise ValueError(f"the step probe's layer {layer} does not fit {adapter.name!r}")

    def update(self, state: Tensor | None, view: LayerView) -> Tensor | None:
        if not view.last:
            return None
        residual = normalize_residual(view.signal[view.text.first :])
        return (residual * residual.new_tensor(self._probe.residual[view.layer])).sum(-1).cpu()

    def finish(self, text: Tokens, states: list, predictions: Predictions | None) -> TokenScores:
        assert predictions is not None
        log_rates = build_confidence_features(text, predictions) @ self._probe.confidence
        return -np.exp(log_rates + sum(state.numpy() for state in states))


def build_token_scorer(
    rule: LinearRule | StepProbe | None, adapter: ModelAdapter
) -> UncertaintyTokenScorer | MomentTokenScorer:
    if isinstance(rule, StepProbe):
        return ProbeTokenScorer(rule, adapter)
    return MomentTokenScorer(rule, adapter.n_heads) if rule else UncertaintyTokenScorer()


def normalize_residual(residual: Float[Tensor, "token d"]) -> Float[Tensor, "token d"]:
    return F.normalize(residual.float(), dim=-1)


def build_confidence_features(
    text: Tokens, predictions: Predictions
) -> Float[np.ndarray, "token feature"]:
    """Multiply 1 and the four log-uncertainties by the masks of the four kinds of token."""
    uncertainties = torch.stack(list(get_token_uncertainties(text.first, predictions).values()), 1)
    values = F.pad((uncertainties.clamp_min(0) + _MIN_UNCERTAINTY).log(), (1, 0), value=1).numpy()
    masks = TokenMasks(text.pieces())
    kinds = np.column_stack([masks.token, masks.digit, masks.operand, masks.operator])
    return (kinds[:, :, None] * values[:, None]).reshape(len(values), -1)
