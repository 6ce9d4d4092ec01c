"""The diagnostics and the eigenvalue metrics, by the cheapest solver that gives those requested."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.config import Graph, GraphName, SolveOn, Solver, check_choice, resolve_metrics
from spectral_lens.metrics import list_family_metrics
from spectral_lens.spectral import lanczos
from spectral_lens.spectral.decomposition import (
    compute_entropy,
    decompose_laplacian,
    divide_or_zero,
    normalize_energies,
)
from spectral_lens.spectral.eigensolver import compute_eigenvalues
from spectral_lens.spectral.graph import GraphSignal, build_graph_signal, validate_and_stack
from spectral_lens.spectral.precision import use_full_precision

MetricValues = dict[str, Tensor]

_EIGENVALUE_METRICS = list_family_metrics("eigenvalues")
_MAX_STACK_BYTES = 16 << 20  # the solver holds several copies of a stack


@dataclass(frozen=True)
class Diagnostics:
    """One value per graph. A metric that was not requested is None.

    Attributes:
        fiedler: The second smallest eigenvalue of the Laplacian `L`.
        hfer: The fraction of the signal's energy in the modes from the cutoff up.
        entropy: `-sum(p log p)` over the modes' fractions `p` of the energy.
        smoothness: `1 - energy / (lambda_max |X|^2)`.
        energy: The Dirichlet energy `tr(X' L X)`.
        hfer_error: The Lanczos solver's estimate of its error in `hfer`.
        spectral_radius: The largest eigenvalue, `lambda_max`.
        eigenvalue_entropy: `-sum(p log p)` over the eigenvalues' fractions `p` of their sum.
        connectivity_ratio: `fiedler / lambda_max`.
        upper_share: The fraction of the eigenvalues' sum in the modes from the cutoff up.
    """

    fiedler: Float[Tensor, "..."] | None = None
    hfer: Float[Tensor, "..."] | None = None
    entropy: Float[Tensor, "..."] | None = None
    smoothness: Float[Tensor, "..."] | None = None
    energy: Float[Tensor, "..."] | None = None
    hfer_error: Float[Tensor, "..."] | None = None
    spectral_radius: Float[Tensor, "..."] | None = None
    eigenvalue_entropy: Float[Tensor, "..."] | None = None
    connectivity_ratio: Float[Tensor, "..."] | None = None
    upper_share: Float[Tensor, "..."] | None = None


def diagnose(
    pattern: Float[Tensor, "... n n"],
    signal: Float[Tensor, "... n d"],
    *,
    metrics: Iterable[str] | None = None,
    graph: GraphName | Graph = "paper",
    solver: Solver = "exact",
    merge_heads: bool = False,
    response_start: int = 0,
    seed: int = 0,
) -> Diagnostics:
    """Compute the diagnostics of attention graphs: equations 1 to 9 of arXiv 2601.00791.

    Args:
        pattern: Attention after the softmax. Each `[n, n]` matrix is one graph.
        signal: The activation that is the signal, whatever `graph.source` is. Leading axes pair
            with the pattern's from the left, so `[batch, n, d]` serves `[batch, head, n, n]`.
        metrics: Names of diagnostics or eigenvalue metrics, or of those two families. By default,
            the diagnostics that `solver` supports.
        graph: How attention becomes a graph: a graph's name, or a `Graph`.
        solver: `"exact"` is a dense eigensolver. `"lanczos"` is for thousands of tokens, and
            gives no `entropy`.
        merge_heads: Merge the axis before the last two into one graph per layer.
        response_start: The position of the response, for graphs that exclude the prompt.
        seed: The seed of the Lanczos solver's random start vectors.

    Examples:
        Tokens that each attend to the previous one make a path:

        >>> import math
        >>> path = torch.ones(63).diag(-1)
        >>> fiedler = diagnose(path, torch.eye(64)).fiedler.item()
        >>> math.isclose(fiedler, 1 - math.cos(math.pi / 64), abs_tol=1e-6)
        True
    """
    graph = Graph.named(graph)
    names = [metric.name for metric in resolve_metrics(metrics, solver)]
    for name in names:
        choices = list_family_metrics("diagnostics") + _EIGENVALUE_METRICS
        check_choice("diagnostic", name, choices, "metrics")
    pattern, signal, shape = validate_and_stack(pattern, signal, graph, merge_heads, response_start)
    solve_stack = DiagnosticsSolver(names, graph, solver, seed).solve_stack
    size = max(torch.get_num_threads(), _MAX_STACK_BYTES // pattern[0].nbytes)
    rows = list(map(solve_stack, pattern.split(size), signal.split(size)))
    values = {name: torch.cat([row[name] for row in rows]).reshape(shape) for name in rows[0]}
    if not torch.stack(list(values.values())).isfinite().all():
        raise ValueError(
            f"the energy of signal overflows {pattern.dtype}; scale it down, or pass float64"
        )
    return Diagnostics(**values)


@dataclass(frozen=True)
class DiagnosticsSolver:
    """Computes `metrics` on inputs that are already validated and cut to the graph's tokens."""

    metrics: Sequence[str]
    graph: Graph
    method: Solver
    seed: int = 0
    report_conditioning: bool = False  # add `ill_conditioned` to `hfer` and `entropy`

    @use_full_precision()
    def solve_stack(
        self,
        pattern: Float[Tensor, "stack graph n n"],
        signal: Float[Tensor, "stack n d"],
        sizes: Int[np.ndarray, " stack"] | None = None,
        solve_on: SolveOn = "auto",
        overwrite: bool = False,
    ) -> MetricValues:
        """Return each metric as a `[stack, graph]` tensor. Only the exact solver takes `sizes`."""
        names = list(self.metrics)
        may_be_dense = self.method == "exact" or lanczos.may_use_dense_solver(pattern.shape[-1])
        if pattern.requires_grad or (self._needs_eigenvectors and may_be_dense):
            overwrite = False  # a second solve in float64 starts from the pattern
        graphs = build_graph_signal(
            pattern, signal, self.graph, sizes, solve_on, overwrite=overwrite
        )
        values = self._solve_spectrum(graphs) if set(names) != {"energy"} else {}
        if "energy" in names or "smoothness" in names:
            values["energy"] = graphs.compute_dirichlet_energy()
        if "smoothness" in names:
            max_energy = values["lambda_max"] * graphs.compute_total_energy()
            values["smoothness"] = (1 - divide_or_zero(values["energy"], max_energy)).clamp(0, 1)
        if self.method == "lanczos" and "hfer" in names:
            names.append("hfer_error")
        if self._needs_eigenvectors and self.report_conditioning:
            names.append("ill_conditioned")
        return {name: values[name] for name in names}

    @property
    def _needs_eigenvectors(self) -> bool:
        return "hfer" in self.metrics or "entropy" in self.metrics

    def _solve_spectrum(self, graphs: GraphSignal) -> MetricValues:
        shape = graphs.laplacian.shape
        if self.method != "lanczos" or not lanczos.should_use_lanczos(shape[-1]):
            return self._solve_dense(graphs)
        rows = [self._solve_lanczos(single) for single in graphs.iterate_graphs()]
        names = set.intersection(*map(set, rows))
        return {name: torch.cat([row[name] for row in rows]).view(shape[:2]) for name in names}

    def _solve_lanczos(self, graphs: GraphSignal) -> MetricValues:
        laplacian = graphs.laplacian
        first_high_mode = self.graph.get_cutoff_index(laplacian.shape[-1])
        estimates = lanczos.estimate_metrics(graphs, first_high_mode, self.metrics, self.seed)
        if estimates is None:
            return self._solve_dense(graphs)
        values = {name: laplacian.new_full((1, 1), value) for name, value in estimates.items()}
        return values | {"ill_conditioned": laplacian.new_zeros(1, 1, dtype=torch.bool)}

    def _solve_dense(self, graphs: GraphSignal) -> MetricValues:
        if self._needs_eigenvectors or graphs.laplacian.requires_grad:
            return self._solve_all_modes(graphs)
        solve = partial(compute_eigenvalues, sizes=graphs.sizes[:, None], solve_on=graphs.solve_on)
        values = {}
        if set(self.metrics) & set(_EIGENVALUE_METRICS):
            values = self._summarize_eigenvalues(solve(graphs.laplacian), graphs)
        # On the CPU, a selected eigenvalue is more precise than one of the whole spectrum.
        ranks = {"fiedler": 1} if "fiedler" in self.metrics else {}
        ranks |= {"lambda_max": -1} if "smoothness" in self.metrics else {}
        if ranks:
            eigenvalues = solve(graphs.laplacian, list(ranks.values())).clamp_min(0)
            values |= zip(ranks, eigenvalues.unbind(-1), strict=True)
        return values

    def _solve_all_modes(self, graphs: GraphSignal) -> MetricValues:
        modes = decompose_laplacian(graphs, self.graph)
        fractions = normalize_energies(modes.energies)
        # The solver's error scales with the sink's eigenvalue. The Rayleigh quotient's does not.
        vector = modes.eigenvectors[..., 1:2].detach()
        fiedler = (vector.mT @ graphs.laplacian @ vector)[..., 0, 0]
        hfer = (fractions * graphs.mark_high_modes(self.graph)).sum(-1).clamp_max(1)
        values = {
            "fiedler": fiedler.clamp_min(0),
            "lambda_max": modes.eigenvalues[..., -1],
            "hfer": hfer,
            "hfer_error": torch.zeros_like(hfer),
            "entropy": self._compute_entropy(fractions, graphs),
            "ill_conditioned": modes.ill_conditioned,
        }
        if set(self.metrics) & set(_EIGENVALUE_METRICS):
            values |= self._summarize_eigenvalues(modes.eigenvalues, graphs)
        return values

    def _summarize_eigenvalues(
        self, eigenvalues: Float[Tensor, "stack graph n"], graphs: GraphSignal
    ) -> MetricValues:
        eigenvalues = eigenvalues.clamp_min(0)
        ranks = torch.arange(eigenvalues.shape[-1], device=eigenvalues.device)
        fractions = normalize_energies(eigenvalues * ((ranks > 0) & (ranks < graphs.size_tensor)))
        return {
            "spectral_radius": eigenvalues[..., -1],
            "eigenvalue_entropy": self._compute_entropy(fractions, graphs),
            "connectivity_ratio": divide_or_zero(eigenvalues[..., 1], eigenvalues[..., -1]),
            "upper_share": (fractions * graphs.mark_high_modes(self.graph)).sum(-1).clamp_max(1),
        }

    def _compute_entropy(
        self, fractions: Float[Tensor, "stack graph n"], graphs: GraphSignal
    ) -> Float[Tensor, "stack graph"]:
        entropy = compute_entropy(fractions)
        if self.graph.normalize_entropy:
            return entropy / graphs.size_tensor[..., 0].to(entropy).log()
        return entropy
