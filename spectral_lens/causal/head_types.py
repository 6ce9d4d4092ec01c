"""The types of heads, and the ideal spectra with which a head's spectrum is compared."""

import numpy as np
import pandas as pd
from jaxtyping import Float

SCORE_BY_TYPE = {
    "induction": "score",
    "previous_token": "previous_token",
    "duplicate_token": "duplicate_token",
    "self": "self",
    "sink": "sink",
}
"""For each type, the column with a head's mean attention to that type's target."""

HEAD_TYPES = (*SCORE_BY_TYPE, "other")
_MIN_SCORE = 0.5


def compute_ideal_spectra(n: int) -> dict[str, Float[np.ndarray, " n"]]:
    """Compute the Laplacian eigenvalues of a matching and of a path, with edge weights of 1/2."""
    rank = np.arange(n)
    return {"matching": (rank >= n / 2).astype(float), "path": 1 - np.cos(np.pi * rank / n)}


def assign_types(scores: pd.DataFrame) -> pd.Series:
    """Name the target that gets over half of each head's attention, or else `"other"`."""
    by_type = pd.DataFrame({name: scores[column] for name, column in SCORE_BY_TYPE.items()})
    return by_type.idxmax(axis=1).where(by_type.max(axis=1) > _MIN_SCORE, "other")


def summarize_types(heads: pd.DataFrame) -> str:
    counts = ", ".join(f"{(heads['type'] == name).sum()} {name}" for name in HEAD_TYPES)
    return f"The {len(heads)} heads by type: {counts}."
