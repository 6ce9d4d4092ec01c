"""Summarizing logits as `Predictions`, in few passes over the vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.engine.batch_reducer import BatchContext
from spectral_lens.engine.reducer import Predictions
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.spectral.precision import disable_autocast

_TOP_TOKEN_COUNT = 20  # as in DeepConf
_VOCABULARY_BLOCK_SIZE = 64
_MIN_LOGIT = -1e4  # below the largest; it replaces -inf, for a token with probability 0
_CPU_TILE_LOGITS = 1 << 19  # these and their exponentials stay in the CPU's cache
_ACCELERATOR_TILE_LOGITS = 1 << 26


class PredictionBuffer:
    """A batch's `Predictions` so far. Only `with_prompt` includes the prompts', which are else NaN.

    Attributes:
        values: The fields, at the positions that make the predictions.
        first_position: The first of those positions that is needed.
    """

    def __init__(
        self, context: BatchContext, with_prompt: bool, numeral_ids: Sequence[int]
    ) -> None:
        self.values: Float[Tensor, "field text position"] | None = None
        self._context = context
        self._numeral_ids = numeral_ids
        self._first_positions = (context.firsts - 1) * (not with_prompt)
        self.first_position = int(self._first_positions.min())

    def add_logits(
        self, logits: Float[Tensor, "row q d_vocab"], end: int, row_indices: Sequence[int]
    ) -> None:
        """Add the predictions made at the `q` positions before `end`."""
        context, device = self._context, logits.device
        _, query_count, d_vocab = logits.shape
        index = np.arange(end - query_count, end)
        is_needed = (index >= self._first_positions[:, None]) & (
            index < context.lengths[:, None] - 1
        )
        texts, offsets = is_needed.nonzero()
        if not len(texts):
            return
        positions = index[offsets]
        next_ids = np.concatenate(
            [t.ids[index[m] + 1] for t, m in zip(context.texts, is_needed, strict=True)]
        )
        rows = np.asarray(row_indices)[texts] * query_count + offsets
        indices = to_index_tensor(device, np.stack([texts, positions, rows, next_ids]))

        tile_size = (_CPU_TILE_LOGITS if logits.is_cpu else _ACCELERATOR_TILE_LOGITS) // d_vocab
        if logits.requires_grad:  # each tile's gradient would have the size of all logits
            tile_size = len(rows)
        numeral_ids, logits = to_index_tensor(device, self._numeral_ids), logits.flatten(0, 1)
        tiles = [
            compute_token_statistics(logits.index_select(0, tile_rows).float(), ids, numeral_ids)
            for tile_rows, ids in indices[2:].split(max(1, tile_size), 1)
        ]
        self._get_values(device)[:, indices[0], indices[1]] = torch.cat(tiles, 1)

    def copy_prefixes(self, source: "PredictionBuffer", rows: Sequence[int], span: slice) -> None:
        """Copy the predictions at the positions `span` from each text's row of `source`."""
        if source.values is not None:
            values = source.values[:, to_index_tensor(source.values.device, rows), span]
            self._get_values(values.device)[..., span] = values

    def collect_predictions(self) -> Predictions | None:
        """Return all predictions, and fail the texts whose logits were not finite."""
        if self.values is None:
            return None
        context, starts = self._context, self._first_positions + 1
        is_needed = context.mark_tokens(starts, range(1, context.length), self.values.device)
        context.check_finite(self.values.sum(0).where(is_needed, 0), 1, "logits")
        return Predictions(*self.values)

    def _get_values(self, device: torch.device) -> Float[Tensor, "field text position"]:
        if self.values is None:
            shape = len(fields(Predictions)), len(self._context.texts), self._context.length - 1
            self.values = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
        return self.values


@disable_autocast()
def compute_token_statistics(
    logits: Float[Tensor, "token d_vocab"],
    next_token_ids: Int[Tensor, " token"],
    numeral_ids: Int[Tensor, " numeral"],
) -> Float[Tensor, "field token"]:
    """Compute the fields of `Predictions`, in order. This may overwrite the float32 `logits`."""
    d_vocab = logits.shape[-1]
    top_logits = _select_top_values(logits, min(_TOP_TOKEN_COUNT, d_vocab))
    maximum = top_logits.detach().amax(-1, keepdim=True)
    logits = logits - maximum if logits.requires_grad else logits.sub_(maximum)
    next_logit = logits.gather(-1, next_token_ids[:, None])[:, 0]
    logits = logits.clamp_min(_MIN_LOGIT) if logits.requires_grad else logits.clamp_min_(_MIN_LOGIT)

    numeral_logits = logits.index_select(-1, numeral_ids)
    log_numeral_mass = numeral_logits.logsumexp(-1)
    numeral_logprobs = numeral_logits - log_numeral_mass[:, None]
    value_entropy = -torch.linalg.vecdot(numeral_logprobs.exp(), numeral_logprobs)

    weights = (logits * math.log2(math.e)).exp2_()  # on AMD processors, `exp` is slow
    mass = weights.sum(-1)
    log_mass = mass.log()
    weighted = weights * logits if logits.requires_grad else weights.mul_(logits)
    entropy = log_mass - weighted.sum(-1) / mass
    is_numeral = (next_token_ids[:, None] == numeral_ids).any(-1)
    value_logprob = next_logit - torch.where(is_numeral, log_numeral_mass, log_mass)
    top_logprob = (top_logits - maximum).clamp_min(_MIN_LOGIT).mean(-1) - log_mass
    certainty = log_mass - logits.mean(-1) - math.log(d_vocab)
    logprob = next_logit - log_mass
    return torch.stack([logprob, entropy, value_logprob, value_entropy, top_logprob, certainty])


def _select_top_values(rows: Float[Tensor, "token choice"], k: int) -> Float[Tensor, "token k"]:
    """Compute `topk`, which is slow on long rows, within the `k` blocks with the largest maxima."""
    size = _VOCABULARY_BLOCK_SIZE
    blocks_end = rows.shape[-1] // size * size
    if blocks_end > k * size:
        blocks = rows[:, :blocks_end].unflatten(-1, (-1, size))
        top_indices = blocks.amax(-1).topk(k, sorted=False).indices
        top_blocks = blocks.gather(1, top_indices[..., None].expand(-1, -1, size))
        rows = torch.cat([top_blocks.flatten(1), rows[:, blocks_end:]], -1)
    return rows.topk(k, sorted=False).values
