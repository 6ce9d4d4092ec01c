"""A Laplacian's eigendecomposition: tied eigenvalues, mode energies, conditioning and gradients."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd.function import FunctionCtx

from spectral_lens.config import Graph, GraphName
from spectral_lens.spectral.eigensolver import compute_eigenpairs
from spectral_lens.spectral.graph import GraphSignal, build_graph_signal, validate_and_stack
from spectral_lens.spectral.precision import use_full_precision

TIE_WIDTH = 16 * torch.finfo(torch.float32).eps
"""The largest span of a tie relative to `lambda_max`, for every dtype and device."""

# Half the documented error bounds of `hfer` and `entropy`.
_MAX_HFER_CHANGE = 0.001
_MAX_ENTROPY_CHANGE = 0.005
_MAX_UNRESOLVED_FRACTION = 0.01  # below this, float32 meets both bounds on real heads


@dataclass(frozen=True, repr=False)
class Spectrum:
    """A graph and its modes, in ascending order of eigenvalue.

    Attributes:
        weights: The symmetric weight matrix `W`.
        laplacian: Its Laplacian `L`.
        eigenvalues: The eigenvalues of `L`.
        eigenvectors: Its right eigenvectors, as columns. They are orthonormal, for the random
            walk in the inner product of the degrees. Signs, and the basis of a tie, are arbitrary.
        energies: The signal's energy in each mode, averaged over tied modes.
        fiedler_vector: The second eigenvector, with its largest entry positive.
    """

    weights: Float[Tensor, "... n n"]
    laplacian: Float[Tensor, "... n n"]
    eigenvalues: Float[Tensor, "... n"]
    eigenvectors: Float[Tensor, "... n mode"]
    energies: Float[Tensor, "... n"]
    fiedler_vector: Float[Tensor, "... n"]

    def __repr__(self) -> str:
        *batch_shape, n = self.eigenvalues.shape
        if batch_shape:
            return f"Spectrum({batch_shape} graphs of {n} tokens)"
        values = self.eigenvalues.tolist()
        return f"Spectrum({n} tokens, fiedler={values[1]:.3g}, largest={values[-1]:.3g})"


def spectrum(
    pattern: Float[Tensor, "... n n"],
    signal: Float[Tensor, "... n d"],
    *,
    graph: GraphName | Graph = "paper",
    merge_heads: bool = False,
    response_start: int = 0,
) -> Spectrum:
    """Compute the spectrum that underlies `diagnose`, which takes the same arguments.

    Examples:
        Four tokens that all attend to the first make a star:

        >>> star = torch.zeros(4, 4).index_fill(1, torch.tensor(0), 1.0)
        >>> spectrum(star, torch.eye(4)).eigenvalues.round(decimals=4).tolist()
        [0.0, 0.5, 0.5, 2.0]
    """
    graph = Graph.named(graph)
    pattern, signal, shape = validate_and_stack(pattern, signal, graph, merge_heads, response_start)
    graph_signal = build_graph_signal(pattern, signal, graph)
    eigenvalues, eigenvectors, energies, *_ = decompose_laplacian(graph_signal, graph)
    eigenvalues = F.pad(eigenvalues[..., 1:].clamp_min(0), (1, 0))  # the first is 0 by construction
    fiedler_vector = extract_fiedler_vector(eigenvectors, graph_signal, graph)
    weights, laplacian = (pattern + pattern.mT) / 2, graph_signal.laplacian
    if graph.laplacian == "random_walk" and (root_degree := graph_signal.null_vector) is not None:
        laplacian = laplacian * root_degree[..., None, :] / root_degree[..., None]
        eigenvectors = eigenvectors / root_degree[..., None]
    fields = weights, laplacian, eigenvalues, eigenvectors, energies, fiedler_vector
    return Spectrum(*(field.reshape(*shape, *field.shape[2:]) for field in fields))


class Eigendecomposition(NamedTuple):
    """The modes of a stack of Laplacians, in ascending order of eigenvalue.

    Attributes:
        energies: `|u' X|^2` for each eigenvector `u`. The basis of a tie is arbitrary, so tied
            modes get their mean energy.
        ties: For each mode, the index of the first mode in its tie.
        ill_conditioned: Whether float32 rounding may move `hfer` or `entropy` past its bound.
    """

    eigenvalues: Float[Tensor, "stack graph n"]
    eigenvectors: Float[Tensor, "stack graph n mode"]
    energies: Float[Tensor, "stack graph n"]
    ties: Int[Tensor, "stack graph n"]
    ill_conditioned: Bool[Tensor, "stack graph"]


@use_full_precision()
def decompose_laplacian(graph_signal: GraphSignal, graph: Graph) -> Eigendecomposition:
    """Solve in the Laplacians' dtype, and solve the ill-conditioned ones again in float64."""
    modes = _solve_eigendecomposition(graph_signal, graph)
    if graph_signal.laplacian.dtype == torch.float64:
        return modes
    indices = modes.ill_conditioned.nonzero().unbind(1)  # synchronizes with an accelerator
    if not len(indices[0]):
        return modes
    rebuilt = graph_signal.rebuild_in_float64(indices, graph)
    fields = zip(modes, _solve_eigendecomposition(rebuilt, graph), strict=True)
    return Eigendecomposition(*(old.index_put(indices, new[:, 0].to(old)) for old, new in fields))


def extract_fiedler_vector(
    eigenvectors: Float[Tensor, "*batch n mode"], graph_signal: GraphSignal, graph: Graph
) -> Float[Tensor, "*batch n"]:
    """Return the second eigenvector of `graph.laplacian`, with its largest entry positive."""
    vector = eigenvectors[..., 1]
    if graph.laplacian == "random_walk" and graph_signal.null_vector is not None:
        vector = vector / graph_signal.null_vector.reshape(vector.shape)
    return vector * vector.gather(-1, vector.abs().argmax(-1, keepdim=True)).sign()


def find_ties(
    eigenvalues: Float[Tensor, "*batch n"],
    width: float | Float[Tensor, "*#batch 1"] = TIE_WIDTH,
    sizes: Int[Tensor, "*#batch 1"] | None = None,
) -> Int[Tensor, "*batch n"]:
    """Return, for each of the ascending eigenvalues, the index of the first one in its tie.

    A run of gaps up to `width * lambda_max` is a tie if the whole run spans no more than that. A
    wider run is a dense spectrum. Within it only gaps `n` times smaller are ties, so that a
    repeated eigenvalue is always tied and no tie exceeds the span. Padding is never tied.
    """
    index = torch.arange(eigenvalues.shape[-1], device=eigenvalues.device)
    n = len(index) if sizes is None else sizes
    eigenvalues = eigenvalues.detach()
    max_span = width * eigenvalues[..., -1:]
    starts_run = (eigenvalues.diff() > torch.stack([max_span, max_span / n])) | (index[1:] >= n)
    coarse, fine = torch.where(F.pad(starts_run, (1, 0), value=True), index, 0).cummax(-1).values
    run_maximum = eigenvalues.scatter_reduce(-1, coarse, eigenvalues, "amax")
    return torch.where((run_maximum - eigenvalues).gather(-1, coarse) <= max_span, coarse, fine)


def average_within_ties(values: Float[Tensor, "*batch n"], ties: Int[Tensor, "*batch n"]) -> Tensor:
    """Replace each mode's value by the mean over its tie."""
    return values.scatter_reduce(-1, ties, values, "mean", include_self=False).gather(-1, ties)


def normalize_energies(energies: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch n"]:
    """Return each mode's fraction of the total energy, or 0 where the total is 0."""
    return divide_or_zero(energies, energies.sum(-1, keepdim=True))


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / torch.where(denominator > 0, denominator, torch.inf)


def compute_entropy(p: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch"]:
    """Compute `-sum(p log p)`, with a finite gradient where `p` is 0."""
    return -(p * p.clamp_min(torch.finfo(p.dtype).tiny).log()).sum(-1)


def _solve_eigendecomposition(graph_signal: GraphSignal, graph: Graph) -> Eigendecomposition:
    eigenvalues, eigenvectors = _TieAwareEigh.apply(graph_signal.laplacian, graph_signal)  # pyright: ignore[reportGeneralTypeIssues]
    sizes = graph_signal.size_tensor
    energies = graph_signal.compute_mode_energies(eigenvectors.mT)
    # Rounding can move a gap across the tie width, so half and twice that width are tried too.
    widths = TIE_WIDTH * torch.logspace(-1, 1, 3, base=2, device=eigenvalues.device)
    ties = find_ties(eigenvalues.expand(3, -1, -1, -1), widths.view(3, 1, 1, 1), sizes)
    energies = average_within_ties(energies.expand_as(ties), ties)
    fractions = normalize_energies(energies)
    is_high = graph_signal.mark_high_modes(graph)
    ill_conditioned = _is_ill_conditioned(eigenvalues, ties[1], fractions, is_high, sizes)
    return Eigendecomposition(eigenvalues, eigenvectors, energies[1], ties[1], ill_conditioned)


@torch.no_grad()
def _is_ill_conditioned(
    eigenvalues: Float[Tensor, "stack graph n"],
    ties: Int[Tensor, "stack graph n"],
    fractions: Float[Tensor, "3 stack graph n"],
    is_high: Bool[Tensor, "stack 1 n"],
    sizes: Int[Tensor, "stack 1 1"],
) -> Bool[Tensor, "stack graph"]:
    """Test whether eigenvalue errors of float32's `eps * lambda_max` could move a result.

    `fractions` is each mode's fraction of the energy under 1/2, 1 and 2 times `TIE_WIDTH`.
    """
    hfer = (fractions * is_high).sum(-1)
    entropy = compute_entropy(fractions)
    # Rounding mixes adjacent modes that float32 cannot resolve.
    is_unresolved = eigenvalues.diff() < torch.finfo(torch.float32).eps * eigenvalues[..., -1:]
    is_unresolved &= torch.arange(1, ties.shape[-1], device=ties.device) < sizes
    if eigenvalues.dtype == torch.float64:
        # That is harmless within a tie, but only float64 shows reliably which modes are tied.
        is_unresolved &= ties.diff() > 0
    unresolved = torch.where(is_unresolved, fractions[1, ..., 1:] + fractions[1, ..., :-1], 0)
    at_cutoff = (unresolved * is_high.diff()).sum(-1)
    hfer_change = (hfer - hfer[1]).abs().amax(0) + at_cutoff
    return (
        (hfer_change > _MAX_HFER_CHANGE)
        | ((entropy - entropy[1]).abs().amax(0) > _MAX_ENTROPY_CHANGE)
        | (unresolved.sum(-1) > _MAX_UNRESOLVED_FRACTION)
    )


class _TieAwareEigh(torch.autograd.Function):
    """`torch.linalg.eigh` with a gradient that is finite at repeated eigenvalues.

    An eigenvector's gradient divides by its gap to every other eigenvalue. The terms of tied pairs
    are dropped, which is exact because the energies of tied modes do not depend on their basis.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, matrix: Tensor, graphs: GraphSignal) -> tuple[Tensor, Tensor]:
        values, vectors = compute_eigenpairs(matrix, graphs.sizes[:, None], graphs.solve_on)
        ctx.save_for_backward(values, vectors, graphs.size_tensor)
        return values, vectors

    @staticmethod
    @use_full_precision()
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None]:
        grad_values, grad_vectors = gradients
        values, vectors, sizes = ctx.saved_tensors  # pyright: ignore[reportAttributeAccessIssue]
        # The padding repeats the largest eigenvalue, so it shares that one's tie and gradient.
        modes = torch.arange(values.shape[-1], device=values.device).minimum(sizes - 1)
        ties = find_ties(values, sizes=sizes).take_along_dim(modes, -1)
        grad_values = torch.zeros_like(values).scatter_add(-1, modes.expand_as(ties), grad_values)
        gaps = values[..., None, :] - values[..., :, None]
        gaps = gaps.masked_fill(ties[..., None, :] == ties[..., :, None], torch.inf)
        inner = (vectors.mT @ grad_vectors) / gaps + torch.diag_embed(grad_values)
        return vectors @ ((inner + inner.mT) / 2) @ vectors.mT, None
