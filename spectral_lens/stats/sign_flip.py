"""The sign-flip test over independent groups, with max-T correction over features."""

import numpy as np
from jaxtyping import Float

from spectral_lens.errors import check_seed

_BATCH_SIZE = 100


def compute_sign_flip_p_values(
    statistics: Float[np.ndarray, " feature"],
    contributions: Float[np.ndarray, "group feature"],
    flip_count: int,
    seed: int,
    sign_dtype: type[np.signedinteger] = np.int64,
) -> Float[np.ndarray, " feature"]:
    """Return two-sided p-values for `statistics`, corrected for the search over features.

    Args:
        statistics: The observed z of each feature.
        contributions: Each group's term in z, symmetric about 0 under the null hypothesis.
        flip_count: The number of random sign vectors.
        seed: The seed of the signs.
        sign_dtype: The dtype in which signs are drawn. Each dtype has its own random stream.
    """
    rng = np.random.default_rng(check_seed(seed))
    maxima = np.empty(flip_count)
    for start in range(0, flip_count, _BATCH_SIZE):
        batch = maxima[start : start + _BATCH_SIZE]
        signs = 2 * rng.integers(2, size=(len(batch), len(contributions)), dtype=sign_dtype) - 1
        batch[:] = np.abs(signs.astype(contributions.dtype) @ contributions).max(1)
    # A maximum that equals the statistic up to rounding error counts as a tie.
    tolerance = 1e-4 if contributions.dtype == np.float32 else 1e-9
    exceedances = flip_count - np.searchsorted(np.sort(maxima), np.abs(statistics) - tolerance)
    return (1 + exceedances) / (1 + flip_count)
