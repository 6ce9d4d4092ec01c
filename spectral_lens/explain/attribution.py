"""Exact attribution of a feature to tokens and, where its formula allows, to edges.

docs/definitions.md has the formulas. No contribution is negative, and none depends on the solver's
choice of basis for tied modes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import AnalysisConfig, Graph
from spectral_lens.engine.dispatch import Activations, ReducerDispatcher
from spectral_lens.engine.reducer import LayerView, ReducerSource
from spectral_lens.errors import raise_error
from spectral_lens.explain.results import (
    EDGES_PER_TOKEN,
    Explanation,
    ExplanationRequest,
    GraphLocation,
    GraphSummary,
    GraphSummaryPair,
    ViewerData,
    select_viewer_graphs,
)
from spectral_lens.identifiers import Feature
from spectral_lens.metrics import MetricSelection, list_family_metrics
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import TextTokenizer, Tokens
from spectral_lens.reducers.registry import build_reducers
from spectral_lens.reducers.spectrum import FullPatternReducer, select_graph_heads
from spectral_lens.spectral.cpu_backend import apply_linear, map_in_parallel
from spectral_lens.spectral.decomposition import (
    Eigendecomposition,
    average_within_ties,
    decompose_laplacian,
    extract_fiedler_vector,
    normalize_energies,
)
from spectral_lens.spectral.graph import (
    build_graph_signal,
    merge_heads,
    select_head_signal,
    upcast_for_solver,
)
from spectral_lens.spectral.precision import use_full_precision

_PREFIX_BATCH_BYTES = 64 << 20  # of the patterns of prefixes that are evaluated together


class Attribution(NamedTuple):
    """The contributions of tokens and edges to a value.

    Attributes:
        tokens: The contribution of each token from `first_position` on.
        edges: The contribution of each edge among the text's last `m` tokens, in the lower
            triangle. None if the metric is not a sum over edges.
        weights: The weights of those edges.
    """

    first_position: int
    tokens: Float[Tensor, " n"]
    edges: Float[Tensor, "m m"] | None = None
    weights: Float[Tensor, "m m"] | None = None

    def rescale_to(self, value: float) -> "Attribution":
        """Scale the contributions to sum to `value`, which removes their rounding error."""
        tokens = self.tokens.double()
        total = float(tokens.sum())
        if total == 0:
            return self._replace(tokens=torch.full_like(tokens, value / len(tokens)))
        scale = value / total
        edges = None if self.edges is None else self.edges.double() * scale
        return self._replace(tokens=tokens * scale, edges=edges)


class _LayerExplanation(NamedTuple):
    viewer_data: ViewerData
    attribution: tuple[float, Attribution] | None  # with the value, at the feature's layer only


class ExplanationReducer(FullPatternReducer[_LayerExplanation, Explanation]):
    """Attributes one feature and, `with_viewer`, summarizes the graphs that the viewer shows."""

    def __init__(
        self,
        request: ExplanationRequest,
        adapter: ModelAdapter,
        text_tokenizer: TextTokenizer,
        with_viewer: bool,
    ) -> None:
        self._feature = feature = request.feature
        self.layers = adapter.layers if with_viewer else [feature.layer]
        self.heads = select_graph_heads(None if with_viewer else feature.head, adapter.n_heads)
        self._request = request
        self._text_tokenizer = text_tokenizer
        self._with_viewer = with_viewer
        self._is_moment = feature.metric in list_family_metrics("moments")
        if feature.metric in list_family_metrics("eigenvalues"):
            raise ValueError(f"the feature {feature} is not a sum over tokens; use Lens.spectrum")
        if feature.metric in list_family_metrics("routing"):
            raise ValueError(f"the feature {feature} has no attention graph to explain")
        # The moments read the residual stream under every graph, so their view does too.
        self._graph = (
            replace(request.graph, source="resid_post") if self._is_moment else request.graph
        )
        self.signal_source = self._graph.source
        self._n_heads = adapter.n_heads
        # By default `analyze` computes the diagnostics together, which changes their rounding.
        metrics = feature.metric if self._is_moment else "diagnostics"
        self._evaluator = FeatureEvaluator(feature, request.graph, metrics)

    def check(self, text: Tokens) -> None:
        self._evaluator.check_text(text)

    def needs_layer(self, text: Tokens, layer: int) -> bool:
        return layer == self._feature.layer or bool(self._list_viewer_graphs(text, layer))

    def reduce_layer(self, view: LayerView) -> _LayerExplanation:
        def summarize_location(location: GraphLocation) -> GraphSummaryPair:
            head_view = self._select_head(view, location.head)
            return summarize_graphs(head_view, self._graph, self._feature)

        attribution = self._attribute_feature(view) if view.layer == self._feature.layer else None
        locations = self._list_viewer_graphs(view.text, view.layer)
        summaries = map_in_parallel(summarize_location, locations)
        return _LayerExplanation(dict(zip(locations, summaries, strict=True)), attribution)

    def combine_layers(self, text: Tokens, results: list[_LayerExplanation]) -> Explanation:
        ((value, attribution),) = (result.attribution for result in results if result.attribution)
        labels = self._text_tokenizer.get_token_labels(text.ids)
        return Explanation(
            feature=self._feature,
            value=value,
            tokens=_build_token_table(attribution, labels),
            edges=_build_edge_table(attribution, labels),
            graph=self._request.graph,
            pieces=labels,
            n_prompt=text.start,
            atlas={key: pair for result in results for key, pair in result.viewer_data.items()},
            record=self._request.build_metadata(),
        )

    def _attribute_feature(self, view: LayerView) -> tuple[float, Attribution]:
        view = self._select_head(view, self._feature.head)
        value = float(self._evaluator.evaluate_view(view))
        if self._is_moment:
            return value, attribute_moment(view, self._feature).rescale_to(value)
        attributor = GraphAttributor(view, self._graph)
        return value, attributor.attribute_metric(self._feature.metric).rescale_to(value)

    def _select_head(self, view: LayerView, head: int | None) -> LayerView:
        if head is None:
            return view
        signal = select_head_signal(view.signal, self._graph, head, self._n_heads)
        return replace(view, pattern=view.pattern[[self.heads.index(head)]], signal=signal)

    def _list_viewer_graphs(self, text: Tokens, layer: int) -> list[GraphLocation]:
        if not self._with_viewer:
            return []
        locations = select_viewer_graphs(self._feature, self.layers, len(self.heads), len(text))
        return [location for location in locations if location.layer == layer]


class FeatureEvaluator:
    """Computes a feature on views that hold only the heads of its graph."""

    def __init__(
        self, feature: Feature, graph: Graph, metrics: MetricSelection | None = None
    ) -> None:
        """Compute `metrics` together. The default is the feature's metric alone."""
        self._metric = feature.metric
        config = AnalysisConfig.from_options(False, feature.layer, metrics or feature.metric, graph)
        (self._reducer,) = build_reducers(config, n_heads=1)
        self.signal_source: ReducerSource = self._reducer.signal_source

    def check_text(self, text: Tokens) -> None:
        """Raise the `BadTextError` that `analyze` would raise for `text`."""
        self._reducer.check(text)

    def evaluate_view(self, view: LayerView) -> Float[Tensor, ""]:
        return next(self.evaluate_prefixes(view, [len(view.text)]))

    def evaluate_prefixes(self, view: LayerView, lengths: list[int]) -> Iterator[Float[Tensor, ""]]:
        """Yield the feature of each prefix of the ascending `lengths`, which share one pattern."""
        size = max(torch.get_num_threads(), _PREFIX_BATCH_BYTES // view.pattern.nbytes)
        for start in range(0, len(lengths), size):
            texts = [view.text.prefix(n) for n in lengths[start : start + size]]
            n = len(texts[-1])
            signals = {self.signal_source: view.signal[None, :n]}
            activations = Activations(view.pattern[None, :, :n, :n], signals)
            dispatcher = ReducerDispatcher([self._reducer], texts)
            dispatcher.dispatch_activations(self._reducer.layers[0], activations, [0] * len(texts))
            for _, (values,) in dispatcher.collect_results(raise_error):
                yield values[self._metric].squeeze()


class GraphAttributor:
    """Attributes the diagnostics of the graph `W` (`weights`) of a view's merged heads."""

    def __init__(self, view: LayerView, graph: Graph) -> None:
        self.first_position = start = graph.get_first_position(view.text.start)
        pattern = merge_heads(view.pattern[:, start:, start:], graph.aggregation)
        self.weights = (pattern + pattern.T) / 2
        self.graph_signal = build_graph_signal(
            pattern[None, None], view.signal[None, start:], graph
        )
        self._graph = graph
        self._signal = self.graph_signal.signal[0, 0]

    @cached_property
    def modes(self) -> Eigendecomposition:
        """The eigendecomposition, without the stack and graph axes."""
        stacked = decompose_laplacian(self.graph_signal, self._graph)
        return Eigendecomposition(*(field[0, 0] for field in stacked))

    @use_full_precision()
    def attribute_metric(self, metric: str) -> Attribution:
        """Attribute one of the five diagnostics."""
        if metric == "energy":
            return self._attribute_to_edges(self._signal)
        if metric == "fiedler":  # the mean Dirichlet energy of the eigenvectors in its tie
            vectors = self.modes.eigenvectors[:, self.modes.ties == self.modes.ties[1]]
            return self._attribute_to_edges(vectors / math.sqrt(vectors.shape[1]))
        return self._attribute_filtered_energy(self._compute_gains(metric))

    def _compute_gains(self, metric: str) -> Float[Tensor, " mode"]:
        """Return `g` such that `metric` is `sum(g p)`, for the modes' energy fractions `p`."""
        energies = self.modes.energies
        n, tiny = len(energies), torch.finfo(energies.dtype).tiny
        if metric == "hfer":
            indices = torch.arange(n, device=energies.device)
            return (indices >= self._graph.get_cutoff_index(n)).to(energies)
        if metric == "entropy":
            surprisal = -normalize_energies(energies).clamp(tiny, 1).log()
            return surprisal / math.log(n) if self._graph.normalize_entropy else surprisal
        assert metric == "smoothness"
        eigenvalues = self.modes.eigenvalues.clamp_min(0)
        return 1 - eigenvalues / eigenvalues[-1].clamp_min(tiny)

    def _attribute_to_edges(self, signal: Float[Tensor, "n d"]) -> Attribution:
        """Expand `tr(X' L X)` as the sum of `W_ij |y_i - y_j|^2`, with half for each endpoint.

        `Y` is `X`, or `D^(-1/2) X` for a normalized Laplacian.
        """
        y = signal.double()
        if (root_degree := self.graph_signal.null_vector) is not None:
            y = y / root_degree[0, 0, :, None]
        edges = self.weights * torch.cdist(y, y).square()
        edges.fill_diagonal_(0)
        tokens = edges.sum(1) / 2
        return Attribution(self.first_position, tokens, edges.tril(), self.weights.tril(-1))

    def _attribute_filtered_energy(self, gains: Float[Tensor, " mode"]) -> Attribution:
        """Expand `sum(g p)` as the squared row norms of `U sqrt(g) U' X / |X|`.

        Tied modes get their mean gain, which is equivalent to averaging their energies.
        """
        response = average_within_ties(gains, self.modes.ties).sqrt()
        filtered = apply_linear(self.modes.eigenvectors * response, self._fourier_coefficients)
        return Attribution(self.first_position, filtered.square().sum(1))

    @cached_property
    def _fourier_coefficients(self) -> Float[Tensor, "d mode"]:
        """The graph Fourier transform of the signal, scaled to a total energy of 1."""
        norm = self.modes.energies.sum().sqrt()
        signal = self._signal / norm.clamp_min(torch.finfo(norm.dtype).tiny)
        return apply_linear(signal.T, self.modes.eigenvectors.T)


def attribute_moment(view: LayerView, feature: Feature) -> Attribution:
    """Attribute a moment of the view's merged heads by gradient times input.

    Every pooled moment is homogeneous of degree 1 in the attention, so by Euler's theorem it equals
    the sum of each weight times the derivative with respect to that weight.
    """
    with torch.inference_mode(False), torch.enable_grad():
        pattern = merge_heads(view.pattern, "uniform").clone().requires_grad_()
        view = replace(view, pattern=pattern[None], signal=upcast_for_solver(view.signal).clone())
        value = FeatureEvaluator(feature, Graph()).evaluate_view(view)
        (gradient,) = torch.autograd.grad(value, pattern)
    pattern = pattern.detach()
    edges = (pattern * gradient).clamp_min(0)
    start = view.text.first
    return Attribution(start, edges[start:].sum(1), edges, pattern * (edges > 0))


def summarize_graphs(view: LayerView, graph: Graph, feature: Feature) -> GraphSummaryPair:
    """Summarize the view's graph with and without the sink. Include `feature` if it is a moment."""
    moments = {}
    if feature.metric in list_family_metrics("moments"):
        moments[feature.metric] = attribute_moment(view, feature)
    with_sink = _summarize_graph(view, replace(graph, tokens="all"), moments)
    if graph.tokens == "all":
        graph = replace(graph, tokens="no_sink")
    if len(view.text) - graph.get_first_position(view.text.start) < 2:
        return GraphSummaryPair(with_sink, None)
    return GraphSummaryPair(with_sink, _summarize_graph(view, graph, moments))


def _summarize_graph(
    view: LayerView, graph: Graph, moments: dict[str, Attribution]
) -> GraphSummary:
    attributor = GraphAttributor(view, graph)
    diagnostics = list_family_metrics("diagnostics")
    attributions = {metric: attributor.attribute_metric(metric) for metric in diagnostics} | moments
    modes, n = attributor.modes, len(attributor.weights)
    fiedler_vector = extract_fiedler_vector(modes.eigenvectors, attributor.graph_signal, graph)
    top_edges = attributor.weights.clone().fill_diagonal_(0).topk(min(EDGES_PER_TOKEN, n - 1))
    return GraphSummary(
        first_position=attributor.first_position,
        first_high_mode=graph.get_cutoff_index(n),
        contributions={
            metric: np.pad(_convert_to_numpy(tokens), (start, 0), constant_values=np.nan)
            for metric, (start, tokens, *_) in attributions.items()
        },
        fiedler_vector=_convert_to_numpy(fiedler_vector),
        eigenvalues=_convert_to_numpy(modes.eigenvalues.clamp_min(0)),
        energy_fractions=_convert_to_numpy(normalize_energies(modes.energies)),
        neighbors=top_edges.indices.cpu().numpy() + attributor.first_position,
        weights=_convert_to_numpy(top_edges.values),
    )


def _convert_to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def _build_token_table(attribution: Attribution, labels: list[str]) -> pd.DataFrame:
    columns = {
        "position": range(attribution.first_position, len(labels)),
        "token": labels[attribution.first_position :],
        "contribution": attribution.tokens.cpu().numpy(),
    }
    return pd.DataFrame(columns)


def _build_edge_table(attribution: Attribution, labels: list[str]) -> pd.DataFrame | None:
    if attribution.edges is None or attribution.weights is None:
        return None
    weights = attribution.weights.cpu().numpy()
    sources, targets = np.nonzero(weights)
    start = len(labels) - len(weights)
    tokens = np.array(labels[start:], dtype=object)
    columns = {
        "source": start + sources,
        "target": start + targets,
        "source_token": tokens[sources],
        "target_token": tokens[targets],
        "weight": weights[sources, targets],
        "contribution": attribution.edges.cpu().numpy()[sources, targets],
    }
    edges = pd.DataFrame(columns)
    return edges.sort_values("contribution", ascending=False, kind="stable", ignore_index=True)
