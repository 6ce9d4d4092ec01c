"""The registry of metrics. All behaviour that depends on the kind of metric reads it."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    from spectral_lens.engine.reducer import Reducer

MetricFamily = Literal["diagnostics", "eigenvalues", "moments", "gated", "confidence", "routing"]
Moment = Literal["degree", "distance", "focus", "loop"]
Pooling = Literal["mean", "number", "line", "unsure", "surprised"]
TokenKind = Literal["token", "digit", "operand", "operator"]
Uncertainty = Literal["entropy", "surprisal", "value_entropy", "value_surprisal"]
Statistic = Literal["mean", "sum", "max"]


class ConfidenceSpec(NamedTuple):
    """A confidence feature: a statistic of an uncertainty measure over one kind of token."""

    token_kind: TokenKind
    uncertainty: Uncertainty
    statistic: Statistic


@dataclass(frozen=True)
class Metric:
    """A number for each text and layer (and head). Make one to put your own reducer in a table.

    Attributes:
        name: Its column in a table.
        reducer: Your own `Reducer`, whose result for a text has one entry per layer: a number, or
            one for each head. For a built-in metric, the family whose reducer computes it.
        needs_signal: Whether it reads the residual stream, and not only attention.
        needs_text: Whether it reads the tokens' characters.
        needs_eigenvectors: Whether only the exact solver can compute it.
        needs_predictions: Whether it reads the model's output.
        moment: For a moment, which sum over a token's attention it takes.
        pooling: For a moment, how the tokens' values are pooled.
        confidence: For a confidence feature, what it reads. It then has no layer and no head.
        log_scale: Whether a linear verifier reads its logarithm.
    """

    name: str
    reducer: "MetricFamily | Reducer"
    _: KW_ONLY
    needs_signal: bool = True
    needs_text: bool = False
    needs_eigenvectors: bool = False
    needs_predictions: bool = False
    moment: Moment | None = None
    pooling: Pooling | None = None
    confidence: ConfidenceSpec | None = None
    log_scale: bool = False


MetricSelection = str | Metric | Iterable[str | Metric]
"""Names of metrics, names of families, or custom metrics."""


def _make_moment_metric(moment: Moment, pooling: Pooling) -> Metric:
    is_gated = pooling in ("unsure", "surprised")
    return Metric(
        moment if pooling == "mean" else f"{moment}_{pooling}",
        "gated" if is_gated else "moments",
        needs_predictions=is_gated,
        needs_signal=moment == "distance",
        needs_text=pooling != "mean",
        moment=moment,
        pooling=pooling,
        log_scale=True,  # a head that attends to the sink varies multiplicatively
    )


def _make_confidence_metric(spec: ConfidenceSpec) -> Metric:
    return Metric(
        "_".join(spec),
        "confidence",
        needs_signal=False,
        needs_text=spec.token_kind != "token",
        needs_predictions=True,
        confidence=spec,
        log_scale=True,
    )


_MOMENT_SPECS = product(get_args(Pooling), get_args(Moment))
_CONFIDENCE_SPECS = [
    *product(("token", "operator"), ("entropy", "surprisal"), get_args(Statistic)),
    *product(("digit", "operand"), get_args(Uncertainty), get_args(Statistic)),
]
_BUILT_IN_METRICS = [
    Metric("fiedler", "diagnostics", needs_signal=False),
    Metric("hfer", "diagnostics"),
    Metric("entropy", "diagnostics", needs_eigenvectors=True),
    Metric("smoothness", "diagnostics"),
    Metric("energy", "diagnostics"),
    *(
        Metric(name, "eigenvalues", needs_signal=False, needs_eigenvectors=True)
        for name in ("spectral_radius", "eigenvalue_entropy", "connectivity_ratio", "upper_share")
    ),
    Metric("router_entropy", "routing"),
    *(_make_moment_metric(moment, pooling) for pooling, moment in _MOMENT_SPECS),
    *(_make_confidence_metric(ConfidenceSpec(*fields)) for fields in _CONFIDENCE_SPECS),
]

METRICS = {metric.name: metric for metric in _BUILT_IN_METRICS}
"""The built-in metrics by name, in the order of a table's columns."""

LAYER_METRIC_NAMES = [metric.name for metric in _BUILT_IN_METRICS if not metric.needs_predictions]
"""The metrics that one layer's activations determine."""

VERIFIER_FAMILIES: list[MetricFamily] = ["moments", "gated", "confidence"]
"""The families that a linear verifier reads by default."""


def expand_metric_families(metrics: MetricSelection) -> list[str | Metric]:
    """List `metrics`, with each family's name replaced by the names of its metrics."""
    entries = [metrics] if isinstance(metrics, str | Metric) else metrics
    return [metric for entry in entries for metric in list_family_metrics(entry) or [entry]]


def list_family_metrics(family: object) -> list[str]:
    """List the names of the built-in metrics in `family`, or none if it is not a family."""
    return [metric.name for metric in _BUILT_IN_METRICS if metric.reducer == family]


def is_token_mean(name: str) -> bool:
    """Return whether the metric `name` is a mean over tokens, and so decomposes by token."""
    return name in METRICS and METRICS[name].pooling == "mean"


def is_confidence(name: str) -> bool:
    """Return whether the metric `name` is a confidence feature, which has no layer."""
    return name in METRICS and METRICS[name].confidence is not None
