"""Padding in the user's calls to the model, which must stay out of the graphs."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from spectral_lens.engine.dispatch import Activations
from spectral_lens.errors import BadTextError
from spectral_lens.model.tokenization import check_unpadded

_MAX_PADDING_WEIGHT = 1e-4  # above this, a padding token counts as attended to


def get_pad_token_ids(model: object, tokenizer: PreTrainedTokenizerBase | None) -> set[int]:
    """Include the model's pad token, since TransformerLens pads with EOS if there is none."""
    tokenizers = (tokenizer, getattr(model, "tokenizer", None))
    token_ids = {getattr(source, "pad_token_id", None) for source in tokenizers}
    return {token_id for token_id in token_ids if token_id is not None}


def check_token_shape(name: str, values: Tensor, batch_size: int, n: int) -> Int[Tensor, "batch n"]:
    """Return the argument `name` on the CPU, if it has one value for each token."""
    values = torch.atleast_2d(torch.as_tensor(values)).cpu()
    if values.shape != (batch_size, n):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, not {(batch_size, n)}")
    return values


def resolve_mask(
    attention_mask: Tensor | None,
    tokens: Tensor | None,
    pad_token_ids: set[int],
    batch_size: int,
    n: int,
) -> Bool[Tensor, "batch n"]:
    """Mark the real tokens. Without `attention_mask`, `tokens` must be unpadded."""
    if attention_mask is not None:
        return check_token_shape("attention_mask", attention_mask, batch_size, n).bool()
    if tokens is not None:
        check_unpadded(
            list(check_token_shape("tokens", tokens, batch_size, n).numpy()), pad_token_ids
        )
    return torch.ones(batch_size, n, dtype=torch.bool)


def remove_padding(
    activations: Activations, mask: Bool[Tensor, "batch n"], row: int
) -> Activations:
    """Select one row of a batch, and keep the tokens that `mask` marks in it."""
    pattern = activations.pattern[row, None]
    signals = {source: signal[row, None] for source, signal in activations.signals.items()}
    if (is_token := mask[row]).all():
        return Activations(pattern, signals)
    rows = pattern[:, :, is_token]
    if (rows[..., ~is_token] > _MAX_PADDING_WEIGHT).any():
        raise BadTextError(row, "it attends to padding; give the model attention_mask too")
    return Activations(rows[..., is_token], {name: x[:, is_token] for name, x in signals.items()})
