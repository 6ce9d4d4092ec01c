"""Cluster bootstrap intervals, and the minimum sample for any interval or test.

Row 0 of an array of weights or replicates is the original sample. With too few groups the other
rows are NaN, and so is every interval computed from them.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from spectral_lens.errors import check_seed
from spectral_lens.stats.array_ops import Codes, Labels, Vector, iter_blocks

MIN_GROUP_COUNT = 10
MIN_CLASS_SIZE = 10
MIN_GROUPS_PER_CLASS = 5
RARE_CLASS_FRACTION = 0.25
REPLICATE_COUNT = 1000
_TAIL_PROBABILITY = 0.025

BootstrapWeights = Float[np.ndarray, "replicate text"]
Replicates = Float[np.ndarray, " replicate"]


def get_insufficient_data_reason(group: Codes, valid: Labels | None = None) -> str | None:
    """Return why the sample is too small for a test or an interval, or None if it is not.

    Pass the labels `valid` for a statistic that compares the classes, and so needs enough of each.

    Examples:
        >>> get_insufficient_data_reason(np.array([0, 0, 1, 1]))
        '2 independent group(s), where 10 are needed'
    """
    sizes = np.unique(group, return_counts=True)[1]
    if len(sizes) < MIN_GROUP_COUNT:
        return f"{len(sizes)} independent group(s), where {MIN_GROUP_COUNT} are needed"
    if sizes.max() > len(group) / 2:
        return f"{sizes.max()} of {len(group)} texts in one group"
    if valid is None:
        return None
    for name, in_class in ("valid", valid), ("invalid", ~valid):
        group_count = len(np.unique(group[in_class]))
        if in_class.sum() < MIN_CLASS_SIZE or group_count < MIN_GROUPS_PER_CLASS:
            return (
                f"{in_class.sum()} {name} text(s) in {group_count} group(s), where "
                f"{MIN_CLASS_SIZE} in {MIN_GROUPS_PER_CLASS} are needed"
            )
    return None


def has_rare_class(valid: Labels) -> bool:
    """Return whether plain accuracy would reward a classifier for ignoring one class."""
    return not RARE_CLASS_FRACTION <= valid.mean() <= 1 - RARE_CLASS_FRACTION


def iter_bootstrap_weights(
    group: Codes, seed: int, valid: Labels | None = None
) -> Iterator[BootstrapWeights]:
    """Yield the rows of `sample_bootstrap_weights` in blocks, to bound memory."""
    codes, names = pd.factorize(group)
    count = len(names)
    is_sufficient = get_insufficient_data_reason(codes, valid) is None
    rng = np.random.default_rng(check_seed(seed))
    yield np.ones((1, len(codes)))
    for block in iter_blocks(REPLICATE_COUNT, len(codes)):
        group_weights = np.full((block.stop - block.start, count), np.nan)
        if is_sufficient:
            for row in group_weights:
                row[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        yield group_weights.take(codes, axis=1)


def sample_bootstrap_weights(
    group: Codes, seed: int, valid: Labels | None = None
) -> BootstrapWeights:
    """Resample whole groups with replacement, and return each text's multiplicity."""
    return np.concatenate(list(iter_bootstrap_weights(group, seed, valid)))


def mask_if_too_few_groups(
    replicates: Replicates, group: Codes, valid: Labels | None = None
) -> Replicates:
    """Keep only the point estimate if `group`, of the texts that the statistic uses, is too few."""
    if get_insufficient_data_reason(group, valid) is None:
        return replicates
    return np.append(replicates[0], np.full(len(replicates) - 1, np.nan))


@np.errstate(invalid="ignore")
def compute_weighted_mean(values: Vector, weights: BootstrapWeights) -> Replicates:
    """Return the mean of `values` in each replicate, ignoring NaN."""
    values = values.astype(float)
    return weights @ np.nan_to_num(values) / (weights @ ~np.isnan(values))


def compute_intervals(
    replicates: Float[np.ndarray, "replicate column"], name: str = ""
) -> pd.DataFrame:
    """Return each column's estimate and 95% percentile interval over its finite replicates.

    The result's columns are `{name}`, `{name}_low` and `{name}_high`, or `value`, `low` and `high`.
    """
    ordered = np.sort(np.where(np.isfinite(replicates[1:]), replicates[1:], np.nan), axis=0)
    last = np.maximum(np.isfinite(ordered).sum(0) - 1, 0)
    indices = np.floor(_TAIL_PROBABILITY * last), np.ceil((1 - _TAIL_PROBABILITY) * last)
    low, high = np.take_along_axis(ordered, np.stack(indices).astype(int), 0)
    if name:
        return pd.DataFrame({name: replicates[0], f"{name}_low": low, f"{name}_high": high})
    return pd.DataFrame({"value": replicates[0], "low": low, "high": high})


def compute_interval(replicates: Replicates, name: str = "") -> dict[str, float]:
    """Return the row of `compute_intervals` for one statistic."""
    row = compute_intervals(replicates[:, None], name).iloc[0]
    return {str(key): float(value) for key, value in row.items()}
