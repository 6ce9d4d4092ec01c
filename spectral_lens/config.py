"""The options of an analysis and their validation, which needs no model."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, get_args

from spectral_lens.errors import Argument, ParameterError
from spectral_lens.metrics import (
    LAYER_METRIC_NAMES,
    METRICS,
    Metric,
    MetricFamily,
    MetricSelection,
    expand_metric_families,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TABLE_SUFFIXES = (".parquet", ".csv")
CORPUS_SUFFIXES = (".jsonl", ".parquet")  # a CSV file cannot keep a text both safe and unchanged
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")

Laplacian = Literal["combinatorial", "symmetric", "random_walk"]
HeadAggregation = Literal["mass", "uniform", "max"]
GraphTokens = Literal["all", "no_sink", "response"]
Signal = Literal["raw", "centered", "unit"]
SignalSource = Literal["resid_post", "resid_pre", "values", "head_output"]
GraphName = Literal["paper", "response", "head"]
Solver = Literal["exact", "lanczos"]
SolveOn = Literal["auto", "cpu", "device"]
Dtype = Literal["float32", "bfloat16", "float16", "float64"]
AblationMode = Literal["zero", "mean", "resample"]
CalibrationMethod = Literal["auto", "threshold", "linear", "paper"]
EffectMethod = Literal["exact", "attribution"]
Purpose = Literal["verify", "rerank"]
RewardScale = Literal["auto", "probabilities", "logits"]
ScorerName = Literal[
    "verifier",
    "reward",
    "weighted_vote",
    "vote",
    "confidence",
    "deepconf",
    "self_certainty",
    "logprob",
    "entropy",
    "hfer",
    "ensemble",
    "shortest",
    "random",
]


@dataclass(frozen=True, kw_only=True)
class Graph:
    """How attention becomes a graph, and an activation a signal on it.

    The defaults are the paper's graph. `Graph.named("response")` excludes the prompt and the
    attention sink. `Graph.named("head")` excludes the sink, and reads each head's centred output.

    Attributes:
        laplacian: `D - W`, its symmetric normalisation, or the random walk's.
        aggregation: How a layer's heads are combined: by attention mass, uniformly, or by maximum.
        tokens: All tokens, all but the first, or the response (never the first token).
        source: The activation that is the signal: the residual stream after or before the block,
            or a head's own values or output. A layer's graph concatenates those of its heads.
        signal: That activation unchanged, centred, or with unit rows that are then centred.
        cutoff: `hfer` counts the modes from index `floor(cutoff * n)` up.
        normalize_entropy: Divide `entropy` by `log n`.
    """

    laplacian: Laplacian = "combinatorial"
    aggregation: HeadAggregation = "mass"
    tokens: GraphTokens = "all"
    source: SignalSource = "resid_post"
    signal: Signal = "raw"
    cutoff: float = 0.5
    normalize_entropy: bool = False

    def __post_init__(self) -> None:
        check_choice("laplacian", self.laplacian, Laplacian)
        check_choice("aggregation", self.aggregation, HeadAggregation)
        check_choice("tokens", self.tokens, GraphTokens)
        check_choice("source", self.source, SignalSource)
        check_choice("signal", self.signal, Signal)
        if not 0 < self.cutoff < 1:
            raise ParameterError(Argument("cutoff", self.cutoff), " must be between 0 and 1")

    @staticmethod
    def named(graph: "GraphName | Graph") -> "Graph":
        """Return the graph `"paper"`, `"response"` or `"head"`. A `Graph` is returned unchanged."""
        if isinstance(graph, Graph):
            return graph
        check_choice("graph", graph, GraphName)
        if graph == "paper":
            return Graph()
        if graph == "head":
            return Graph(
                aggregation="uniform", tokens="no_sink", source="head_output", signal="centered"
            )
        return Graph(
            laplacian="symmetric",
            aggregation="uniform",
            tokens="response",
            signal="unit",
            normalize_entropy=True,
        )

    @property
    def has_head_signals(self) -> bool:
        return self.source in ("values", "head_output")

    def get_first_position(self, response_start: int) -> int:
        """Return the position of the first token in the graph."""
        return {"all": 0, "no_sink": 1, "response": max(1, response_start)}[self.tokens]

    def get_cutoff_index(self, n: int) -> int:
        """Return the index of the lowest of `n` modes that `hfer` counts."""
        return get_mode_index(n, self.cutoff)


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig:
    """All that determines a table's values, apart from the model and the texts."""

    per_head: bool
    layers: tuple[int, ...] | None
    metrics: tuple[Metric, ...]
    graph: Graph
    solver: Solver
    chat: bool

    @staticmethod
    def from_options(
        per_head: bool = False,
        layers: int | Iterable[int] | None = None,
        metrics: MetricSelection | None = None,
        graph: GraphName | Graph = "paper",
        solver: Solver = "exact",
        chat: bool = False,
    ) -> "AnalysisConfig":
        """Validate and normalise the options of `Lens.analyze`."""
        if layers is not None:
            layers = tuple(layers) if isinstance(layers, Iterable) else (layers,)
            if not layers:
                raise ParameterError(Argument("layers", []), " selects no layers")
        metrics = resolve_metrics(metrics, solver)
        is_confidence_only = all(metric.confidence for metric in metrics)
        if layers is None and is_confidence_only:
            layers = (-1,)  # one row for each text is enough
        return AnalysisConfig(
            per_head=per_head and not is_confidence_only,
            layers=layers,
            metrics=metrics,
            graph=Graph.named(graph),
            solver=solver,
            chat=chat,
        )

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(metric.name for metric in self.metrics)

    def resolve_layers(self, valid: Sequence[int]) -> "AnalysisConfig":
        """Return a copy whose layers are sorted, distinct and among the `valid` ones."""
        layers = {check_layer(layer, valid) for layer in self.layers or valid}
        return replace(self, layers=tuple(sorted(layers)))


def get_mode_index(n: int, fraction: float) -> int:
    """Return `floor(fraction * n)`."""
    return int(n * fraction + 1e-9)  # 100 * 0.29 is just under 29 in binary


def resolve_metrics(metrics: MetricSelection | None, solver: Solver) -> tuple[Metric, ...]:
    """Resolve names and families to metrics, in column order with custom metrics last."""
    check_choice("solver", solver, Solver)
    metrics = "diagnostics" if metrics is None else metrics
    requested = [metrics] if isinstance(metrics, str | Metric) else list(metrics)
    resolved: dict[str, Metric] = {}
    for entry in expand_metric_families(requested):
        metric = _resolve_metric(entry)
        if solver == "exact" or not metric.needs_eigenvectors:
            resolved[metric.name] = metric
        elif entry in requested or metric.reducer == "eigenvalues":
            raise ParameterError(
                f"{metric.name} needs the whole spectrum, which the lanczos solver does not "
                "compute; omit it, or use ",
                Argument("solver", "exact"),
            )
    if not resolved:
        raise ParameterError(Argument("metrics", requested), " selects no metrics")
    return tuple(resolved[name] for name in METRICS | resolved if name in resolved)


def check_choice(name: str, value: object, choices: object, parameter: str = "") -> None:
    """Raise unless `value` is in `choices`. `name` is a parameter, or an item of `parameter`."""
    valid = choices if isinstance(choices, Collection) else get_args(choices)
    if value not in valid:
        subject = ("unknown ", Argument(name, value))
        if parameter:
            subject = (Argument(parameter), f": unknown {name} {value!r}")
        raise ParameterError(*subject, f"; choose from {', '.join(valid)}")


def check_index(name: str, value: object, valid: Collection[int], parameter: str = "") -> int:
    """Return `value` as the index of a layer or head, or raise if it is not in `valid`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and value in valid:
        return int(value)
    is_contiguous = len(valid) == max(valid) - min(valid) + 1
    valid_range = f"{min(valid)} to {max(valid)}" if is_contiguous else ", ".join(map(str, valid))
    subject = (Argument(parameter), f": {name} {value}") if parameter else [Argument(name, value)]
    raise ParameterError(*subject, f" does not exist; the valid range is {valid_range}")


def check_layer(value: object, valid: Sequence[int], parameter: str = "layers") -> int:
    """Check a layer as `check_index` does. A negative one counts from the end of `valid`."""
    if isinstance(value, Integral) and -len(valid) <= int(value) < 0:
        return valid[int(value)]
    return check_index("layer", value, valid, parameter)


def _resolve_metric(entry: str | Metric) -> Metric:
    if not isinstance(entry, Metric):
        if entry not in METRICS:
            check_choice("metric", entry, [*LAYER_METRIC_NAMES, *get_args(MetricFamily)], "metrics")
        return METRICS[entry]
    if METRICS.get(entry.name, entry) != entry or not entry.name.isidentifier():
        raise ValueError(f"your metric needs a new name of letters and digits, not {entry.name!r}")
    return entry
