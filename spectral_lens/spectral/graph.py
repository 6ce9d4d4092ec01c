"""Graph Laplacians from attention patterns, with an activation as the graph signal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from spectral_lens.config import Graph, HeadAggregation, SolveOn
from spectral_lens.spectral.cpu_backend import TILE_SIZE, multiply_transposed
from spectral_lens.spectral.precision import use_full_precision


@dataclass(frozen=True)
class GraphSignal:
    """Symmetric Laplacians `L` and signals `X`, in coordinates with the Euclidean inner product.

    Each entry of the stack has its first `sizes` rows and columns, and is padded with zeros.
    """

    laplacian: Float[Tensor, "stack graph n n"]
    signal: Float[Tensor, "stack #graph n d"]
    null_vector: Float[Tensor, "stack graph n"] | None
    """`sqrt(degree)` for a normalized Laplacian. None stands for the constant vector."""
    pattern: Float[Tensor, "stack graph n n"]
    """The source of `laplacian`. It is invalid after `build_graph_signal(overwrite=True)`."""
    sizes: Int[np.ndarray, " stack"]
    solve_on: SolveOn = "auto"

    @cached_property
    def size_tensor(self) -> Int[Tensor, "stack 1 1"]:
        return torch.from_numpy(self.sizes).to(self.signal.device, non_blocking=True)[:, None, None]

    def mark_high_modes(self, graph: Graph) -> Bool[Tensor, "stack 1 mode"]:
        """Mark the modes that `hfer` counts."""
        cutoffs = [graph.get_cutoff_index(size) for size in self.sizes.tolist()]
        is_high = np.arange(self.laplacian.shape[-1]) >= np.array(cutoffs)[:, None, None]
        return torch.from_numpy(is_high).to(self.signal.device, non_blocking=True)

    def compute_dirichlet_energy(self) -> Float[Tensor, "stack graph"]:
        """Compute `tr(X' L X)` as `<L, X X'>`. A layer's heads share the Gram matrix."""
        n = self.signal.shape[-2]
        if n <= TILE_SIZE:
            terms = [_compute_inner_product(self.laplacian, self._gram)]
        else:
            terms = [self._compute_tile_energy(*tile) for tile in _iterate_lower_tiles(n)]
        return torch.stack(terms).sum(0).clamp_min(0).to(self.signal.dtype)

    def compute_total_energy(self) -> Float[Tensor, "stack #graph"]:
        """Compute `|X|^2`, the sum of the mode energies."""
        return torch.linalg.vector_norm(self.signal, dim=-1).square().sum(-1)

    def compute_mode_energies(
        self, modes: Float[Tensor, "stack graph mode n"]
    ) -> Float[Tensor, "stack graph mode"]:
        """Compute `|u' X|^2` for each row `u` of `modes`.

        If `d > n`, `u' (X X') u` is cheaper, provided that several graphs share the Gram matrix
        or the Dirichlet energy reuses it.
        """
        modes = modes.to(self.signal.dtype)
        signal_count, n, d_model = self.signal.shape[1:]
        is_gram_reused = signal_count < modes.shape[1] or n <= TILE_SIZE
        if n >= d_model or not is_gram_reused:
            coefficients = multiply_transposed(modes, self.signal.mT)
            return torch.linalg.vector_norm(coefficients, dim=-1).square()
        energies = torch.linalg.vecdot(multiply_transposed(modes, self._gram), modes)
        if self.null_vector is None:
            # With X = C + 1 m', the mean `m` adds (u' 1) u' (2 C m + |m|^2).
            correction = 2 * self._mean @ self._centered_signal.mT + self._mean @ self._mean.mT
            energies = energies + modes.sum(-1) * multiply_transposed(modes, correction)[..., 0]
        return energies.clamp_min(0)

    def iterate_graphs(self) -> Iterator["GraphSignal"]:
        """Yield each graph as a stack of size 1."""
        signal = self.signal.expand(*self.laplacian.shape[:2], -1, -1)
        for row, column in np.ndindex(*self.laplacian.shape[:2]):
            key = slice(row, row + 1), slice(column, column + 1)
            null_vector = None if self.null_vector is None else self.null_vector[key]
            tensors = self.laplacian[key], signal[key], null_vector, self.pattern[key]
            yield GraphSignal(*tensors, self.sizes[key[0]], self.solve_on)

    def rebuild_in_float64(self, indices: tuple[Tensor, ...], graph: Graph) -> "GraphSignal":
        """Select graphs by `indices` of the first two axes, and rebuild them in float64."""
        signal = self.signal.expand(*self.laplacian.shape[:2], -1, -1)[indices][:, None]
        pattern = self.pattern[indices][:, None]
        laplacian, null_vector = _build_laplacian(pattern.double(), graph, overwrite=True)
        sizes = self.sizes[indices[0].tolist()]
        return GraphSignal(laplacian, signal, null_vector, pattern, sizes, self.solve_on)

    @cached_property
    def _mean(self) -> Float[Tensor, "stack #graph 1 d"]:
        return self.signal.sum(-2, keepdim=True) / self.size_tensor[..., None]

    @cached_property
    def _centered_signal(self) -> Float[Tensor, "stack #graph n d"]:
        """The signal without its mean if `L` annihilates that, which avoids cancellation."""
        return self.signal - self._mean if self.null_vector is None else self.signal

    @cached_property
    def _gram(self) -> Float[Tensor, "stack #graph n n"]:
        return multiply_transposed(self._centered_signal, self._centered_signal)

    def _compute_tile_energy(self, rows: slice, columns: slice) -> Float[Tensor, "stack graph"]:
        signal = self._centered_signal
        gram = multiply_transposed(signal[..., rows, :], signal[..., columns, :])
        energy = _compute_inner_product(self.laplacian[..., rows, columns], gram)
        return energy if rows == columns else 2 * energy  # the transposed tile has the same energy


def build_graph_signal(
    pattern: Float[Tensor, "stack graph n n"],
    signal: Float[Tensor, "stack n d"],
    graph: Graph,
    sizes: Int[np.ndarray, " stack"] | None = None,
    solve_on: SolveOn = "auto",
    *,
    overwrite: bool = False,
) -> GraphSignal:
    """Build `L` from `W = (A + A')/2`. With `overwrite`, `L` may reuse the memory of `pattern`.

    `pattern` and `signal` must be zero from token `sizes` on.
    """
    pattern = upcast_for_solver(pattern)
    signal = upcast_for_solver(signal).to(pattern)[:, None]
    n = pattern.shape[-1]
    sizes = np.full(len(pattern), n) if sizes is None else sizes
    laplacian, null_vector = _build_laplacian(pattern, graph, overwrite)
    if graph.signal == "unit":
        signal = F.normalize(signal, dim=-1)
    result = GraphSignal(laplacian, signal, null_vector, pattern, sizes, solve_on)
    if graph.signal != "raw":
        is_token = torch.arange(n, device=signal.device) < result.size_tensor
        signal = (signal - result._mean) * is_token[..., None]
    if graph.laplacian == "random_walk" and null_vector is not None:
        signal = signal * null_vector[..., None]
    return replace(result, signal=signal)


@use_full_precision()
def merge_heads(
    pattern: Float[Tensor, "*batch head q k"],
    aggregation: HeadAggregation,
    mass: Float[Tensor, "*batch head"] | None = None,
) -> Float[Tensor, "*batch q k"]:
    """Aggregate a layer's heads. If `pattern` is a chunk, `mass` gives each head's full sum.

    Merging before symmetrizing is exact for the means, and for the maximum of causal patterns.
    """
    pattern = upcast_for_solver(pattern)
    if aggregation == "max":
        return pattern.amax(-3)
    if aggregation == "uniform":
        return pattern.mean(-3)
    mass = pattern.sum((-2, -1)) if mass is None else mass
    head_weights = F.normalize(mass, p=1, dim=-1, eps=1e-30)
    merged = head_weights[..., None, :] @ pattern.flatten(-2)
    return merged.squeeze(-2).unflatten(-1, pattern.shape[-2:])


def select_head_signal(
    signal: Float[Tensor, "*batch d"], graph: Graph, head: int | None, n_heads: int
) -> Float[Tensor, "*batch width"]:
    """Return the columns of a layer's signal that belong to the graph of `head`."""
    return (
        signal.chunk(n_heads, -1)[head] if graph.has_head_signals and head is not None else signal
    )


def upcast_for_solver(tensor: Tensor) -> Tensor:
    """Convert to at least float32, and move off MPS, which has no eigensolver."""
    tensor = tensor.cpu() if tensor.is_mps else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def validate_and_stack(
    pattern: Float[Tensor, "... n n"],
    signal: Float[Tensor, "... n d"],
    graph: Graph,
    should_merge_heads: bool,
    response_start: int,
) -> tuple[Float[Tensor, "stack graph m m"], Float[Tensor, "stack m d"], torch.Size]:
    """Slice out the graph's tokens and group the graphs by signal. Also return the batch shape."""
    pattern = upcast_for_solver(torch.as_tensor(pattern))
    signal = upcast_for_solver(torch.as_tensor(signal))
    shapes = f"got {tuple(pattern.shape)} and {tuple(signal.shape)}"
    if (
        pattern.ndim < (3 if should_merge_heads else 2)
        or signal.ndim < 2
        or not pattern.shape[-1] == pattern.shape[-2] == signal.shape[-2]
        or not pattern.numel() * signal.numel()
    ):
        raise ValueError(f"expected a pattern [..., n, n] and a signal [..., n, d]; {shapes}")
    start = graph.get_first_position(response_start)
    pattern, signal = pattern[..., start:, start:], signal[..., start:, :]
    _check_values(pattern, signal)
    if should_merge_heads:
        pattern = merge_heads((pattern + pattern.mT) / 2, graph.aggregation)

    # Leading axes broadcast from the left, so [batch, head, n, n] pairs with [batch, n, d].
    ndim = max(pattern.ndim, signal.ndim)
    pattern_shape = (*pattern.shape[:-2], *[1] * (ndim - pattern.ndim))
    signal_shape = (*signal.shape[:-2], *[1] * (ndim - signal.ndim))
    try:
        shape = torch.Size(np.broadcast_shapes(pattern_shape, signal_shape))  # torch's loads SymPy
    except ValueError:
        raise ValueError(f"the leading axes of pattern and signal differ; {shapes}") from None
    stack_ndim = max((axis + 1 for axis, size in enumerate(signal_shape) if size > 1), default=0)
    stack_size = math.prod(shape[:stack_ndim])
    n, d = signal.shape[-2:]
    pattern = pattern.reshape(*pattern_shape, n, n).expand(*shape, n, n)
    signal = signal.reshape(*signal_shape[:stack_ndim], n, d).expand(*shape[:stack_ndim], n, d)
    return pattern.reshape(stack_size, -1, n, n), signal.reshape(stack_size, n, d), shape


def _check_values(pattern: Float[Tensor, "... n n"], signal: Float[Tensor, "... n d"]) -> None:
    n = signal.shape[-2]
    if n < 2:
        raise ValueError(f"a graph needs at least 2 tokens; got {n}")
    minimum, maximum = pattern.detach().aminmax()
    for name, bound in ("attention pattern", maximum - minimum), ("signal", signal.abs().max()):
        if not bound.isfinite():
            raise ValueError(f"the {name} is not finite (NaN or inf), as after float16 overflow")
    if minimum < 0:
        raise ValueError(
            f"pattern has the negative weight {minimum:.3g}; pass attention after the softmax"
        )


def _build_laplacian(
    pattern: Float[Tensor, "*batch n n"], graph: Graph, overwrite: bool
) -> tuple[Float[Tensor, "*batch n n"], Float[Tensor, "*batch n"] | None]:
    """Return the symmetric Laplacian and, if it is normalized, `sqrt(degree)`."""
    self_loops = pattern.diagonal(dim1=-2, dim2=-1).clone()
    laplacian = _compute_negated_weights(pattern, overwrite)
    diagonal = laplacian.diagonal(dim1=-2, dim2=-1)
    # Self-loops cancel in D - W. Omitting them avoids cancellation error in a near-identity head.
    diagonal.zero_()
    edge_sums = -laplacian.sum(-1)
    diagonal.copy_(edge_sums)
    if graph.laplacian == "combinatorial":
        return laplacian, None

    degree = edge_sums + self_loops
    root_degree = degree.clamp_min(torch.finfo(degree.dtype).tiny).sqrt()
    scale = torch.where(degree > 0, 1 / root_degree, 0)
    laplacian.mul_(scale[..., :, None]).mul_(scale[..., None, :])
    return laplacian, root_degree


def _compute_negated_weights(
    pattern: Float[Tensor, "*batch n n"], overwrite: bool
) -> Float[Tensor, "*batch n n"]:
    n = pattern.shape[-1]
    if n <= TILE_SIZE:
        return (pattern + pattern.mT).mul_(-0.5)
    output = pattern if overwrite else pattern.new_empty(pattern.shape)
    for rows, columns in _iterate_lower_tiles(n):
        tile = (pattern[..., rows, columns] + pattern[..., columns, rows].mT).mul_(-0.5)
        output[..., rows, columns] = tile
        output[..., columns, rows] = tile.mT
    return output


def _compute_inner_product(
    left: Float[Tensor, "stack graph m p"], right: Float[Tensor, "stack #graph m p"]
) -> Float[Tensor, "stack graph"]:
    """Compute the Frobenius inner product. The row sums cancel, so they are added in float64."""
    return (left * right).sum(-1).double().sum(-1)


def _iterate_lower_tiles(n: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of each tile on or below the diagonal."""
    spans = [slice(start, start + TILE_SIZE) for start in range(0, n, TILE_SIZE)]
    for index, rows in enumerate(spans):
        for columns in spans[: index + 1]:
            yield rows, columns
