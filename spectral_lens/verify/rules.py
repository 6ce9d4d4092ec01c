"""The stored forms of a verifier's rule: a threshold, a linear model, or a probe for steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from jaxtyping import Float
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from spectral_lens.identifiers import Feature
from spectral_lens.metrics import METRICS
from spectral_lens.stats.linear import LinearScorer

_LOG_FLOOR = 1e-3
_FeatureName = Annotated[str, AfterValidator(lambda name: str(Feature.parse(name)))]


def apply_log_scale(
    values: Float[np.ndarray, "text feature"], names: Sequence[Feature]
) -> Float[np.ndarray, "text feature"]:
    """Take the logarithm of each column whose metric has `log_scale`."""
    is_logged = [name.metric in METRICS and METRICS[name.metric].log_scale for name in names]
    if not any(is_logged):
        return values
    scaled = values.clip(0)
    scaled += _LOG_FLOOR
    np.log(scaled, out=scaled)
    np.copyto(scaled, values, where=np.logical_not(is_logged))
    return scaled


class _StoredRule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ThresholdRule(_StoredRule):
    """Predicts valid on one side of a threshold on one feature.

    The log-odds are `bias` at the threshold, and grow by `slope` per unit on its valid side.
    """

    kind: Literal["threshold"] = "threshold"
    feature: _FeatureName
    threshold: float
    valid_if: Literal["above", "below"]
    slope: PositiveFloat
    bias: float = 0.0

    @property
    def names(self) -> list[Feature]:
        return [Feature.parse(self.feature)]

    def score(self, values: Float[np.ndarray, "text 1"]) -> Float[np.ndarray, " text"]:
        margin = values[:, 0].astype(float) - self.threshold
        if self.valid_if == "below":
            margin = -margin
        return self.slope * margin + self.bias


class LinearRule(_StoredRule):
    """A `LinearScorer` whose features are identified by name."""

    kind: Literal["linear"] = "linear"
    log_moments: bool
    features: list[_FeatureName]
    center: list[float]
    scale: list[PositiveFloat]
    weights: list[float]
    bias: float

    @model_validator(mode="after")
    def _check_lengths(self) -> "LinearRule":
        if not 0 < len(self.features) == len(self.center) == len(self.scale) == len(self.weights):
            raise ValueError("features, center, scale and weights differ in length")
        return self

    @staticmethod
    def from_fit(fit: LinearScorer, names: Sequence[Feature], log_moments: bool) -> "LinearRule":
        def round_significant(values: np.ndarray, digits: int) -> list[float]:
            return [float(f"{value:.{digits}g}") for value in values]

        return LinearRule(
            log_moments=log_moments,
            features=[str(names[column]) for column in fit.columns],
            center=round_significant(fit.center, 8),
            scale=round_significant(fit.scale, 5),
            weights=round_significant(fit.weights, 5),
            bias=fit.bias,
        )

    @cached_property
    def names(self) -> list[Feature]:
        return [Feature.parse(name) for name in self.features]

    @property
    def linear(self) -> LinearScorer:
        arrays = map(np.array, (range(len(self.center)), self.center, self.scale, self.weights))
        return LinearScorer(*arrays, bias=self.bias)

    def map_to_columns(self, names: Sequence[Feature]) -> LinearScorer | None:
        """Return a scorer for the columns `names`, or None if one of its features is missing."""
        index = {name: column for column, name in enumerate(names)}
        if not all(name in index for name in self.names):
            return None
        return replace(self.linear, columns=np.array([index[name] for name in self.names]))

    def score(self, values: Float[np.ndarray, "text feature"]) -> Float[np.ndarray, " text"]:
        if self.log_moments:
            values = apply_log_scale(values, self.names)
        return self.linear.score(values)


class StepProbe(_StoredRule):
    """The logarithm of each token's error rate, as a linear function.

    Attributes:
        confidence: The weights of `build_confidence_features`. The first is the bias.
        residual: By layer, the weights of the token's residual stream at unit norm.
    """

    kind: Literal["probe"] = "probe"
    confidence: list[float] = Field(min_length=20, max_length=20)
    residual: dict[int, list[float]]
