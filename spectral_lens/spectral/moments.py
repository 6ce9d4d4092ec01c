"""Per-token moments of the sink-free attention graph. They are causal, and need no eigensolver."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.spectral.precision import use_full_precision


@use_full_precision()
def compute_token_moments(
    rows: Float[Tensor, "*text head q k"], signal: Float[Tensor, "*text k d"], names: Sequence[str]
) -> Float[Tensor, "moment *text head q"]:
    """Compute sums over the keys `j > 0` of the attention `a` of the last `q` of `k` tokens.

    - `degree`, `sum(a_j)`: the attention outside the sink, and the token's term of `tr(D)`.
    - `distance`, `sum(a_j (1 - cos(x, x_j)))`: its term of `tr(X' L X)` for unit rows.
    - `focus`, `sqrt(sum(a_j^2))`: the square root of its term of `|A|^2`, which enters `tr(L^2)`.
    - `loop`, the attention to itself: its term of `tr(W)`.

    Examples:
        The last of three tokens gives half to the sink, and half to an orthogonal token:

        >>> rows = torch.tensor([[[0.5, 0.5, 0.0]]])
        >>> compute_token_moments(rows, torch.eye(3), ["degree", "distance", "loop"]).flatten()
        tensor([0.5000, 0.5000, 0.0000])
    """
    rows = rows[..., 1:].to(torch.promote_types(rows.dtype, torch.float32))
    query_count, key_count = rows.shape[-2:]
    offset = key_count - query_count

    def compute_distance() -> Tensor:
        x = signal[..., 1:, :].to(rows)
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)
        cosines = x[..., -query_count:, :] @ x.mT / (norms[..., -query_count:, :] * norms.mT)
        distances = (1 - cosines).tril(offset)  # later tokens may be padding that overflowed
        if rows.shape[:-3].numel() == 1:  # a long text, so avoid a temporary of the pattern's size
            by_token = rows.flatten(0, -3).permute(1, 2, 0)
            products = distances.view(query_count, 1, key_count) @ by_token
            return products.squeeze(1).T.reshape(rows.shape[:-1])
        return torch.linalg.vecdot(rows, distances.unsqueeze(-3))

    formulas = {
        "degree": lambda: rows.sum(-1),
        "distance": compute_distance,
        "focus": lambda: torch.linalg.vector_norm(rows, dim=-1),
        "loop": lambda: rows.diagonal(offset, -2, -1),
    }
    return torch.stack([formulas[name]() for name in names])
