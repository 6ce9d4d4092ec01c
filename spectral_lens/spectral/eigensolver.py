"""Dense symmetric eigensolvers: LAPACK with one core per matrix on the CPU, and `eigh` elsewhere.

A Laplacian of `size` rows may be padded with zeros to `n` rows. Its spectrum is then padded by
repeating the largest eigenvalue, with zero eigenvectors.

Calling LAPACK's stages separately makes a few eigenvalues cost little more than the tridiagonal
reduction. SciPy's Python wrappers hold the GIL and lack `ormtr`, so the routines are called through
ctypes, which releases the GIL, at the addresses that `scipy.linalg.cython_lapack` exports.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float, Int
from threadpoolctl import ThreadpoolController
from torch import Tensor

from spectral_lens.config import SolveOn
from spectral_lens.spectral.cpu_backend import HAS_FAST_MKL, map_in_parallel, should_parallelize

Sizes = Int[np.ndarray, "*#batch"]

HAS_BATCHED_CUDA_EIGH = torch.__version__ >= "2.12"  # earlier versions loop over the matrices
_MAX_HOST_ROWS = 1024  # above this, even a loop is expected to be faster on the device
_MAX_DEVICE_BATCH = (1 << 16) - 1  # the limit of cuSOLVER's batched solver
_MAX_TASK_ELEMENTS = 1 << 17  # small matrices share a call, which amortizes Python's overhead
_MIN_TASKS_PER_THREAD = 6  # so that no core waits long for the last task

# The sizes at which single-threaded LAPACK is fastest. Torch is as fast below them, with no Python
# overhead per matrix, and above them it can spread one matrix over idle cores.
_SERIAL_EIGENVALUE_ROWS = range(80, 1025)
_SERIAL_EIGENPAIR_ROWS = range(200, 513)
_MAX_LAPACK_ROWS = 1 << 15  # the workspace length, about n^2, is a 32-bit integer
_MAX_FLOAT32_ROWS = 128  # above this, float32 `eigvalsh` can miss `fiedler` by 2e-4
_LAPACK_BLOCK_SIZE = 64  # the maximum number of Householder reflectors applied at once
_REDUCTION_BLOCK_SIZE = 16  # `sytrd` takes this from its workspace, and is slower with its own 32

_UPPER = b"U"  # OpenBLAS reduces this triangle about 15% faster than the lower one
_DOUBLE = np.dtype(np.float64)
_C_INT = np.dtype(np.intc)
_ROUTINE_PREFIXES = {np.dtype(np.float32): "s", _DOUBLE: "d"}
_LapackArgument = bytes | int | float | np.ndarray

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def compute_eigenpairs(
    matrices: Float[Tensor, "*batch n n"], sizes: Sizes | None = None, solve_on: SolveOn = "auto"
) -> tuple[Float[Tensor, "*batch n"], Float[Tensor, "*batch n n"]]:
    """Compute what `torch.linalg.eigh` does, without a gradient. Both triangles must be filled."""
    values, modes = _solve_matrices(matrices, sizes, solve_on, None, with_vectors=True)
    return values, modes.mT


def compute_eigenvalues(
    matrices: Float[Tensor, "*batch n n"],
    ranks: Sequence[int] | None = None,
    sizes: Sizes | None = None,
    solve_on: SolveOn = "auto",
) -> Float[Tensor, "*batch rank"]:
    """Compute the eigenvalues at `ranks`, by default all. 0 is the smallest, and -1 the largest."""
    return _solve_matrices(matrices, sizes, solve_on, ranks, with_vectors=False)[0]


def _solve_matrices(
    matrices: Float[Tensor, "*batch n n"],
    sizes: Sizes | None,
    solve_on: SolveOn,
    ranks: Sequence[int] | None,
    with_vectors: bool,
) -> list[Tensor]:
    """Return the eigenvalues and, `with_vectors`, the eigenvectors as rows."""
    *batch_shape, n, _ = matrices.shape
    sizes = np.broadcast_to(n if sizes is None else sizes, batch_shape).flatten()
    stack = matrices.detach().reshape(-1, n, n)
    if solve_on == "auto":
        is_faster = n > _MAX_HOST_ROWS or (stack.is_cuda and HAS_BATCHED_CUDA_EIGH)
        solve_on = "device" if is_faster else "cpu"
    solve = _solve_on_host if stack.is_cpu or solve_on == "cpu" else _solve_on_device
    results = solve(stack, sizes, ranks, with_vectors)
    return [
        result.to(stack.device, non_blocking=True).view(*batch_shape, *result.shape[1:])
        for result in results
    ]


def _solve_on_device(
    stack: Float[Tensor, "stack n n"], sizes: Sizes, ranks: Sequence[int] | None, with_vectors: bool
) -> list[Tensor]:
    """Give the padding distinct negative eigenvalues, which sort first, and then drop them."""
    n = stack.shape[-1]
    index = torch.arange(n, device=stack.device)
    size = torch.from_numpy(sizes).to(stack.device, non_blocking=True)[:, None]
    # Within the Laplacian's own norm, so that the padding adds no rounding error.
    scale = stack.diagonal(0, 1, 2).amax(-1, keepdim=True)
    padding = torch.where(scale > 0, scale, 1) * (index + n) / (2 * n) * (index >= size)
    solve = partial(_solve_with_torch, ranks=None, with_vectors=with_vectors)
    parts = (stack - padding.diag_embed()).split(_MAX_DEVICE_BATCH)
    values, *modes = map(torch.cat, zip(*(_solve_with_retry(solve, p) for p in parts), strict=True))
    order = (index + n - size).clamp_max(n - 1)
    modes = [m.take_along_dim(order[..., None], 1) * (index < size)[..., None] for m in modes]
    return [_select_ranks(values.gather(1, order), ranks), *modes]


def _solve_on_host(
    stack: Float[Tensor, "stack n n"], sizes: Sizes, ranks: Sequence[int] | None, with_vectors: bool
) -> list[Tensor]:
    """Cut the padding off, and give each core matrices of one size."""
    matrices, (count, n, _) = stack.cpu().numpy(), stack.shape
    values = np.empty((count, len(ranks or range(n))), matrices.dtype)
    modes = np.zeros((count * with_vectors, n, n), matrices.dtype)
    serial_rows = _SERIAL_EIGENPAIR_ROWS if with_vectors else _SERIAL_EIGENVALUE_ROWS
    max_rows = _MAX_LAPACK_ROWS if should_parallelize(count) else serial_rows[-1]
    use_lapack = has_lp64_interface() and not (with_vectors and HAS_FAST_MKL)
    lapack_rows = range(serial_rows.start, max_rows + 1) if use_lapack else ()

    def solve_task(indices: Int[np.ndarray, " task"]) -> None:
        size = int(sizes[indices[0]])
        solver = _solve_with_lapack if size in lapack_rows else _solve_with_torch
        solve = partial(solver, ranks=ranks, with_vectors=with_vectors)
        rows = slice(indices[0], indices[0] + 1) if len(indices) == 1 else indices  # not a copy
        results = _solve_with_retry(solve, torch.from_numpy(matrices[rows, :size, :size]))
        task_values = results[0].numpy()
        values[rows] = task_values if ranks else task_values[:, np.arange(n).clip(max=size - 1)]
        if with_vectors:
            modes[rows, :size, :size] = results[1].numpy()

    tasks, max_task_size = [], count // (_MIN_TASKS_PER_THREAD * torch.get_num_threads())
    for size in np.unique(sizes)[::-1]:
        indices = np.flatnonzero(sizes == size)
        step = max(1, min(_MAX_TASK_ELEMENTS // size**2, max_task_size))
        tasks += np.split(indices, range(step, len(indices), step))
    with _blas_thread_limit.acquire():
        map_in_parallel(solve_task, tasks)
    return [torch.from_numpy(array) for array in (values, modes)[: 1 + with_vectors]]


def _solve_with_retry(
    solve: Callable[[Tensor], Sequence[Tensor]], matrices: Float[Tensor, "stack n n"]
) -> Sequence[Tensor]:
    """Call `solve`. If it fails or returns NaN, retry in float64 without negligible entries.

    MKL's solver can return NaN where squares of entries underflow, as under a sharp softmax.
    """
    with suppress(torch.linalg.LinAlgError):
        results = solve(matrices)
        if math.isfinite(sum(result.sum() for result in results)):
            return results
    entries = matrices.double()
    threshold = torch.finfo(torch.float64).eps ** 2 * entries.abs().amax((-2, -1), keepdim=True)
    entries = torch.where(entries.abs() < threshold, 0, entries)
    return [result.to(matrices.dtype) for result in solve(entries)]


def _solve_with_torch(
    matrices: Float[Tensor, "stack n n"], ranks: Sequence[int] | None, with_vectors: bool
) -> list[Tensor]:
    if with_vectors:
        values, vectors = torch.linalg.eigh(matrices)
        return [values, vectors.mT]
    is_small = matrices.shape[-1] <= _MAX_FLOAT32_ROWS
    values = torch.linalg.eigvalsh(matrices if is_small else matrices.double())
    return [_select_ranks(values, ranks).to(matrices.dtype)]


def _solve_with_lapack(
    matrices: Float[Tensor, "stack n n"], ranks: Sequence[int] | None, with_vectors: bool
) -> list[Tensor]:
    arrays = matrices.numpy()
    count, n, _ = arrays.shape
    values = np.empty((count, len(ranks or range(n))), arrays.dtype)
    modes = np.empty((count * with_vectors, n, n), arrays.dtype)
    for index, reduction in enumerate(map(TridiagonalReduction, arrays)):
        if with_vectors:
            reduction.write_eigenpairs(values[index], modes[index])
        elif ranks is None:
            reduction.write_eigenvalues(values[index])
        else:
            values[index] = [reduction.compute_eigenvalue(rank % n) for rank in ranks]
    return [torch.from_numpy(array) for array in (values, modes)[: 1 + with_vectors]]


def _select_ranks(values: Float[Tensor, "stack n"], ranks: Sequence[int] | None) -> Tensor:
    return values if ranks is None else torch.stack([values[:, rank] for rank in ranks], 1)


class TridiagonalReduction:
    """A symmetric matrix as `Q T Q'`: `T` is tridiagonal, `Q` a product of reflectors."""

    def __init__(self, matrix: Float[np.ndarray, "n n"]) -> None:
        n = len(matrix)
        self._matrix = matrix
        self._reflectors = matrix.copy(order="C")
        self._tau = np.zeros(n, matrix.dtype)
        self._diagonal = np.zeros(n, matrix.dtype)
        self._off_diagonal = np.zeros(n, matrix.dtype)
        # No reflector touches the last row. The attention sink is permuted there, so that its
        # large entry adds no rounding error to the small eigenvalues.
        self._sink_index = int(matrix.diagonal().argmax())
        self._swap_with_sink(self._reflectors)
        self._swap_with_sink(self._reflectors.T)

        outputs = (self._diagonal, self._off_diagonal, self._tau)
        workspace = _allocate_workspace(_REDUCTION_BLOCK_SIZE * n, matrix.dtype)
        call_lapack("sytrd", matrix.dtype, _UPPER, n, self._reflectors, n, *outputs, *workspace)

    def compute_eigenvalue(self, rank: int) -> float:
        """Compute the Rayleigh quotient of eigenvector `rank`, which further sinks do not spoil."""
        vectors = self._compute_tridiagonal_eigenvector(rank).astype(self._matrix.dtype)[None]
        self._apply_reflectors(vectors, _allocate_workspace(1, vectors.dtype))  # unblocked
        return float(vectors[0] @ self._matrix @ vectors[0])

    def write_eigenvalues(self, values: Float[np.ndarray, " mode"]) -> None:
        values[:] = self._diagonal
        call_lapack("sterf", values.dtype, len(values), values, self._off_diagonal.copy())

    def write_eigenpairs(
        self, values: Float[np.ndarray, " mode"], vectors: Float[np.ndarray, "mode n"]
    ) -> None:
        """Solve by divide and conquer, into the contiguous arrays `values` and `vectors`."""
        n = len(values)
        values[:] = self._diagonal
        bands = (values, self._off_diagonal.copy())
        workspace = _allocate_workspace((n + _LAPACK_BLOCK_SIZE + 1) ** 2, values.dtype)
        int_workspace = _allocate_workspace(5 * n + 3, _C_INT)
        call_lapack("stedc", values.dtype, b"I", n, *bands, vectors, n, *workspace, *int_workspace)
        self._apply_reflectors(vectors, workspace)

    def _compute_tridiagonal_eigenvector(self, rank: int) -> Float[np.ndarray, " n"]:
        """Use bisection and inverse iteration, in float64 so that no entry's square underflows."""
        n = len(self._diagonal)
        bands = (self._diagonal.astype(_DOUBLE), self._off_diagonal.astype(_DOUBLE))
        located = (np.empty(n), np.empty(n, _C_INT), np.empty(n, _C_INT))  # W, IBLOCK, ISPLIT
        workspace = (np.empty(5 * n), np.empty(3 * n, _C_INT))
        unused = np.empty((2, 1), _C_INT)
        selection = (b"I", b"B", n, 0.0, 0.0, rank + 1, rank + 1, 0.0)
        call_lapack("stebz", _DOUBLE, *selection, *bands, *unused, *located, *workspace)
        vector = np.empty(n)
        call_lapack("stein", _DOUBLE, n, *bands, 1, *located, vector, n, *workspace, unused)
        return vector

    def _apply_reflectors(
        self, vectors: Float[np.ndarray, "mode n"], workspace: tuple[np.ndarray, int]
    ) -> None:
        """Back-transform eigenvectors of `T` to those of the matrix, in place."""
        count, n = vectors.shape
        left_factor = (b"L", _UPPER, b"N", n, count, self._reflectors, n, self._tau)
        call_lapack("ormtr", vectors.dtype, *left_factor, vectors, n, *workspace)
        self._swap_with_sink(vectors)

    def _swap_with_sink(self, rows: Float[np.ndarray, "m n"]) -> None:
        rows[:, [-1, self._sink_index]] = rows[:, [self._sink_index, -1]]


def call_lapack(routine: str, dtype: np.dtype, *arguments: _LapackArgument) -> None:
    """Call `routine` in the precision of `dtype`, with all of its arguments but the last, `INFO`.

    Arrays are read and written in place. LAPACK is column-major, so it sees them transposed.
    """
    name = _ROUTINE_PREFIXES[dtype] + routine
    info = ctypes.c_int()
    pointers = [_convert_to_pointer(argument, dtype) for argument in arguments]
    _load_routine(name)(*pointers, ctypes.byref(info))
    if info.value:
        raise torch.linalg.LinAlgError(f"LAPACK's {name} failed with code {info.value}")


def has_lp64_interface() -> bool:
    """Check that SciPy's LAPACK takes a C `int`. A capsule's name is its routine's C signature."""
    return _get_capsule_name(_get_capsule("ssytrd")).endswith(b", int *)")


def _get_capsule(name: str) -> object:
    from scipy.linalg import cython_lapack  # slow to import, and only graph solves need it

    return cython_lapack.__pyx_capi__[name]


@cache
def _load_routine(name: str) -> Callable[..., None]:
    capsule = _get_capsule(name)
    return ctypes.CFUNCTYPE(None)(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))


def _convert_to_pointer(argument: _LapackArgument, dtype: np.dtype) -> object:
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    if isinstance(argument, int):
        return ctypes.byref(ctypes.c_int(argument))
    if isinstance(argument, float):
        return ctypes.byref(np.ctypeslib.as_ctypes_type(dtype)(argument))
    return argument


def _allocate_workspace(size: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
    return np.empty(size, dtype), size


@cache
def _get_pthread_pools() -> ThreadpoolController:
    """Select the BLAS libraries with their own threads. OpenMP builds follow torch's setting."""
    _load_routine("ssytrd")  # loads the library
    return ThreadpoolController().select(threading_layer="pthreads")


class _BlasThreadLimit:
    """A reference-counted limit of one BLAS thread. The setting is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(_get_pthread_pools().limit(limits=1))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._exit_stack.close()


_blas_thread_limit = _BlasThreadLimit()
