"""Copies between the host and an accelerator, with as few synchronizations as possible."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor


def to_index_tensor(
    device: torch.device, values: Sequence[int] | np.ndarray | Tensor
) -> Int[Tensor, "..."]:
    return move_to_device(torch.as_tensor(values, dtype=torch.long), device)


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without the synchronization of a blocking copy from the host to a CUDA device."""
    # On MPS, a non-blocking copy may read the host's memory after it has been freed.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy `tensors` in one transfer for each device, as their widest dtype."""
    indices_by_device = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            indices_by_device[tensor.device].append(index)
    copies = list(tensors)
    for indices in indices_by_device.values():
        flattened = [tensors[index].flatten() for index in indices]
        segments = torch.cat(flattened).cpu().split([len(vector) for vector in flattened])
        for index, segment in zip(indices, segments, strict=True):
            copies[index] = segment.view(tensors[index].shape).to(tensors[index].dtype)
    return copies
