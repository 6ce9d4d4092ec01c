"""The rounding error of a half-precision model, measured against float32 on a sample of texts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from spectral_lens.causal.interventions import InterventionSpec
from spectral_lens.causal.pairs import MinimalPairs, select_texts
from spectral_lens.causal.results import describe_rounding
from spectral_lens.causal.sweep import Sweep

FLOAT32_TOLERANCE = 1e-6
"""A gap below this fraction of a feature's magnitude is within the rounding error of float32."""

_SAMPLE_SIZE = 8  # In pairs or, without pairs, in texts.
_HALF_DTYPES = (torch.bfloat16, torch.float16)
# These do not round, and must not copy a weight that they read only a part of.
_EXACT_FUNCTIONS = ("__get__", "__getitem__", "embedding", "view", "size", "dim")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def measure_rounding_errors(
    sweep: Sweep, pairs: MinimalPairs | None, specs: Sequence[InterventionSpec] = ()
) -> Float[np.ndarray, "intervention feature"] | None:
    """Measure the root mean square error of a difference, or return None in full precision.

    Args:
        pairs: If provided, the difference is clean minus corrupted.
        specs: If provided, each row is the error of one spec's effect. Otherwise there is one row.
    """
    run = sweep.run
    if run.model.adapter.dtype not in _HALF_DTYPES:
        return None
    if pairs is None:
        units = np.arange(len(sweep.corpus))[None]
    else:
        units = np.stack([pairs.clean, pairs.corrupted])
    count = units.shape[1]
    sample = units[:, np.linspace(0, count - 1, min(count, _SAMPLE_SIZE)).astype(int)]
    rows = np.unique(sample)
    sweep = Sweep.from_corpus(run, select_texts(sweep.corpus, rows), sweep.readout)
    sweep = replace(sweep, pairs=None)  # The sample is batched alike with and without pairs.

    def compute_differences(dtype: torch.dtype) -> Float[np.ndarray, "unit intervention feature"]:
        # The dtype is part of the model's key, so that the two runs get separate checkpoints.
        dtype_run = replace(run, model_key=f"{run.model_key} {dtype}")
        result = replace(sweep, run=dtype_run).measure_features("Measuring rounding", specs)
        values = result.compute_effects() if specs else result.baseline[:, None]
        values = values[np.searchsorted(rows, sample)]
        return values[0] if pairs is None else values[0] - values[1]

    rounded = compute_differences(run.model.adapter.dtype)
    with Float32Mode():
        precise = compute_differences(torch.float32)
    return np.sqrt(np.square(rounded - precise).mean(0))


def check_paired_gap(sweep: Sweep) -> float | list[float] | None:
    """Return the rounding error of the gap in each feature, or raise if it hides the gap."""
    if sweep.pairs is None or (errors := measure_rounding_errors(sweep, sweep.pairs)) is None:
        return None
    gaps = sweep.pairs.compute_gaps(sweep.measure_features("Measuring the gap").baseline).mean(0)
    for feature, gap, error in zip(sweep.readout.features, gaps, errors[0], strict=True):
        if abs(gap) <= error:
            dtype = str(sweep.run.model.adapter.dtype).removeprefix("torch.")
            raise ValueError(describe_rounding(f"the paired gap in {feature}", gap, error, dtype))
    return errors.squeeze().tolist()


class Float32Mode(TorchFunctionMode):
    """Run half-precision operations in float32, in this thread only.

    Each operation gets temporary copies of its operands, so the model is neither modified nor
    duplicated. Use it without gradients, which would retain those copies.
    """

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        if name in _EXACT_FUNCTIONS:
            return func(*args, **kwargs or {})
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[0] != "_")
        target, operands = (args[:1], args[1:]) if is_in_place else ((), args)
        operands, options = tree_map(_upcast_operand, (operands, kwargs or {}))
        return func(*target, *operands, **options)


def _upcast_operand(operand: object) -> object:
    if isinstance(operand, Tensor) and operand.dtype in _HALF_DTYPES:
        return operand.float()
    if isinstance(operand, torch.dtype) and operand in _HALF_DTYPES:
        return torch.float32
    return operand
