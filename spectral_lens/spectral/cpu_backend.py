"""CPU tuning: matrix products through oneDNN, block sizes, and a pool of single-thread workers."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from threading import Barrier
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spectral_lens.spectral.precision import allows_reduced_precision, disable_autocast

T = TypeVar("T")
R = TypeVar("R")

TILE_SIZE = 512  # a square tile and its transpose fit in one core's cache

# With AVX-512, oneDNN's float32 matmul is about twice as fast as MKL's on AMD processors.
# The choice depends on the hardware and not on a timing, so that reruns round identically.
USE_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# On Intel processors, torch's MKL finds eigenvectors faster than SciPy's OpenBLAS.
_CPU_NAME = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")  # not in torch 2.6
HAS_FAST_MKL = torch.backends.mkl.is_available() and "Intel" in _CPU_NAME
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 21  # below this, oneDNN's call overhead exceeds its gain
_MEMORY_BOUND_ROWS = 32  # with fewer rows, loading the weights dominates the time
_MIN_ROWS_FOR_COPY = 48  # rows that amortize a contiguous copy of a strided weight
# From this size on, malloc returns new pages, whose faults cost more than the product itself.
_MIN_MMAP_BYTES = 32 << 20
_MIN_TILE_COLUMNS = 1024


def apply_linear(
    x: Float[Tensor, "*rows k"],
    weight: Float[Tensor, "out k"],
    bias: Float[Tensor, " out"] | None = None,
) -> Float[Tensor, "*rows out"]:
    """Compute `x @ weight.T + bias`, through oneDNN where that is faster."""
    # oneDNN is up to hundreds of times slower on a strided weight.
    is_copy_cheap = weight.is_contiguous() or x.numel() >= _MIN_ROWS_FOR_COPY * x.shape[-1]
    if weight.ndim != 2 or not is_copy_cheap or not _should_use_onednn(x, weight):
        return F.linear(x, weight, bias)
    shape, x = (*x.shape[:-1], len(weight)), x.contiguous()
    width = max(_MIN_TILE_COLUMNS, _MIN_MMAP_BYTES // 2 // (math.prod(shape[:-1]) * x.itemsize))
    if len(weight) <= 2 * width:
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
    output = _allocate_huge_pages(shape)  # oneDNN takes no `out`, so its tiles are copied
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        output[..., columns] = apply_linear(
            x, weight[columns], None if bias is None else bias[columns]
        )
    return output


def multiply_transposed(
    left: Float[Tensor, "stack graph m k"], right: Float[Tensor, "stack #graph p k"]
) -> Float[Tensor, "stack graph m p"]:
    """Compute `left @ right.mT`, with one product for all graphs that share a `right`."""
    if right.shape[1] > 1 or not _should_use_onednn(left[0], right[0]):
        return left @ right.mT
    pairs = zip(left.split(1), right.squeeze(1), strict=True)
    return concatenate_tensors([apply_linear(a, b) for a, b in pairs])


def multiply_into_huge_pages(
    left: Float[Tensor, "*batch m k"], right: Float[Tensor, "*batch k p"]
) -> Float[Tensor, "*batch m p"]:
    """Compute `left @ right`. A large result on the CPU is written to huge pages."""
    shape = *left.shape[:-1], right.shape[-1]
    is_large = math.prod(shape) * left.itemsize >= _MIN_MMAP_BYTES
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if not is_large or needs_gradient or not left.is_cpu or left.dtype != torch.float32:
        return left @ right
    return torch.matmul(left, right, out=_allocate_huge_pages(shape))


def concatenate_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Call `torch.cat`, but do not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


@contextmanager
def use_fast_matmul(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Disable autocast and route a model's linear layers through oneDNN, in this thread only."""
    use_onednn = USE_ONEDNN and device.type == "cpu" and dtype == torch.float32
    with disable_autocast(), _OneDnnMode() if use_onednn else nullcontext():
        yield


def should_parallelize(item_count: int) -> bool:
    """Check whether one core per item keeps at least half of torch's threads busy."""
    thread_count = torch.get_num_threads()
    return thread_count == 1 or item_count >= max(2, thread_count // 2)


def map_in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `function` with one core per item. Eigensolvers scale poorly within one matrix."""
    thread_count = torch.get_num_threads()
    if thread_count == 1 or not should_parallelize(len(items)):
        return [function(item) for item in items]
    return list(_get_thread_pool(thread_count, os.getpid()).map(function, items))


@cache
def _get_thread_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """Start workers with one intra-op thread each. `_process_id` gives a fork its own pool."""
    barrier = Barrier(thread_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # torch's lazy initialization would undo the next line
        torch.set_num_threads(1)
        barrier.wait()

    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="spectral-lens")
    list(pool.map(initialize_worker, range(thread_count)))
    torch.set_num_threads(thread_count)  # the workers also changed the default for new threads
    return pool


def _allocate_huge_pages(shape: Sequence[int]) -> Tensor:
    """Allocate through NumPy, which asks Linux for huge pages, as torch does not."""
    return torch.from_numpy(np.empty(shape, np.float32))


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        USE_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, torch.nn.Parameter)  # not a quantized subclass
        and max(x.numel(), _MEMORY_BOUND_ROWS * x.shape[-1]) * weight.shape[-2]
        >= _MIN_ONEDNN_MULTIPLICATIONS
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        and not allows_reduced_precision("cpu")  # oneDNN would follow that setting
    )


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        if func is F.linear and not kwargs:
            return apply_linear(*args)
        if func is torch.addmm and not kwargs:  # GPT-2's `Conv1D` has a transposed weight
            bias, x, weight = args
            if bias.shape == weight.shape[1:]:
                return apply_linear(x, weight.T, bias)
        return func(*args, **(kwargs or {}))
