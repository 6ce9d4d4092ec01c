"""The attention scores and the spectra of heads, on repeated random tokens."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.causal.head_types import SCORE_BY_TYPE, assign_types, compute_ideal_spectra
from spectral_lens.config import Graph
from spectral_lens.engine.batching import FLOAT_BYTES
from spectral_lens.engine.reducer import LayerView, Predictions, Reducer
from spectral_lens.errors import Argument, ParameterError, check_seed
from spectral_lens.identifiers import Head
from spectral_lens.lens import Lens
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import Tokens
from spectral_lens.provenance import set_metadata
from spectral_lens.runner.model_runner import ModelRunner
from spectral_lens.spectral.graph import build_graph_signal

_MAX_TOKEN_ID = 10_000  # Ordinary words have ids between a tenth of this and this.
_MIN_PERIOD = 3  # at 2, the induction target is the previous token
_SOLVER_COPIES = 8  # a layer's patterns, its Laplacians and the solver's copy, in float64


def induction_scores(
    lens: Lens, *, sequences: int = 10, length: int = 50, seed: int = 0
) -> pd.DataFrame:
    """Score every head for induction, previous-token and duplicate-token attention.

    The model reads random tokens twice. Each score is a head's mean attention, during the
    repetition, to one position: `score` to the token that followed the current one the first time,
    `previous_token` to the preceding token, and `duplicate_token` to the current token's first
    occurrence. The result has one row for each `layer` and `head`.

    Args:
        sequences: The number of random sequences.
        length: The number of tokens in each sequence. It is reduced to fit the context, a sliding
            window and the vocabulary.
        seed: The seed of the random sequences.
    """
    table = _measure_heads(lens, sequences, length, seed, with_spectra=False)
    return table.drop(columns=["self", "sink"])


def classify_heads(
    lens: Lens, *, sequences: int = 10, length: int = 50, seed: int = 0
) -> pd.DataFrame:
    """Find every head's type and spectrum, on the tokens of `induction_scores`.

    The arguments, rows and scores are those of `induction_scores`, with two more scores: attention
    to the token itself (`self`), and to the first token or a learned sink (`sink`). `type` is
    `"induction"`, `"previous_token"`, `"duplicate_token"`, `"self"` or `"sink"` if that score is
    over 0.5, and otherwise `"other"`.

    `eigenvalues` is the mean spectrum of the head's graph without the first token. Its mean
    absolute difference from a matching's is `matching_distance`, which is small for induction and
    duplicate-token heads. `path_distance` is small for previous-token heads. `plot_spectra` and
    `write_report` take the result.
    """
    table = _measure_heads(lens, sequences, length, seed, with_spectra=True)
    table.insert(2, "type", assign_types(table))
    spectra = np.array(table["eigenvalues"].tolist())
    for index, (name, ideal) in enumerate(compute_ideal_spectra(spectra.shape[1]).items(), 3):
        table.insert(index, f"{name}_distance", np.abs(spectra - ideal).mean(1))
    return set_metadata(table, model=lens.adapter.name)


def rank_heads(scores: pd.DataFrame, column: str) -> list[Head]:
    """List the heads of `scores` in descending order of `column`."""
    ranked = scores.sort_values(column, ascending=False, kind="stable")
    return list(map(Head, ranked["layer"].tolist(), ranked["head"].tolist()))


def sample_repeated_tokens(
    runner: ModelRunner, sequences: int, length: int, seed: int
) -> tuple[Int[np.ndarray, "sequence position"], int]:
    """Return distinct random tokens twice, after the tokenizer's BOS if any, and the period."""
    adapter, tokenizer = runner.adapter, runner.tokenizer
    bos: list[int] = []
    if tokenizer is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        bos = tokenizer("a")["input_ids"][:1]
    max_id = min(_MAX_TOKEN_ID, adapter.d_vocab, len(tokenizer) if tokenizer else _MAX_TOKEN_ID)
    pool = np.setdiff1d(range(max_id // 10, max_id), tokenizer.all_special_ids if tokenizer else [])
    config = adapter.config and adapter.config.get_text_config()
    window = getattr(config, "sliding_window", None) or adapter.n_ctx
    period = min(length, (adapter.n_ctx - len(bos)) // 2, window - 1, len(pool))
    if sequences < 1:
        raise ParameterError(Argument("sequences", sequences), " must be at least 1")
    if period < _MIN_PERIOD:
        limit = f", but the model allows only {period}" if period < length else ""
        raise ParameterError(Argument("length", length), f" must be at least {_MIN_PERIOD}{limit}")
    rng = np.random.default_rng(check_seed(seed))
    ids = rng.integers(max_id // 10, max_id, (sequences, period))
    for row in ids:  # a token that occurs twice would split a head's attention
        is_invalid = pd.Index(row).duplicated() | ~np.isin(row, pool)
        row[is_invalid] = rng.choice(np.setdiff1d(pool, row), is_invalid.sum(), replace=False)
    return np.hstack([np.tile(bos, (sequences, 1)).astype(int), ids, ids]), period


def _measure_heads(
    lens: Lens, sequences: int, length: int, seed: int, with_spectra: bool
) -> pd.DataFrame:
    tokens, period = sample_repeated_tokens(lens.runner, sequences, length, seed)
    reducer = _HeadReducer(lens.adapter, period, with_spectra)
    outputs = lens.reduce(tokens, reducer, attention_mask=np.ones_like(tokens))
    means = reduce(torch.stack(outputs), "text layer head value -> (layer head) value", "mean")
    if not means.isfinite().all():
        raise ValueError("the model's attention is not finite; try float32")
    table = pd.DataFrame(lens.adapter.heads)
    table[list(SCORE_BY_TYPE.values())] = means[:, : len(SCORE_BY_TYPE)].numpy()
    if with_spectra:
        table.insert(2, "eigenvalues", pd.Series(means[:, len(SCORE_BY_TYPE) :].tolist()))
    return table


class _HeadReducer(Reducer[list[Tensor], Tensor]):
    """Each head's scores, in the order of `SCORE_BY_TYPE`, and optionally its eigenvalues.

    The state is the scores so far, then the chunks of the pattern or, at the end, the eigenvalues.
    """

    def __init__(self, adapter: ModelAdapter, period: int, with_spectra: bool) -> None:
        self.layers = adapter.layers
        self.n_heads = adapter.n_heads
        self.period = period
        self.with_spectra = with_spectra

    def update(self, state: list[Tensor] | None, view: LayerView) -> list[Tensor]:
        rows = view.rows_from(len(view.text) - self.period).float()
        offset = rows.shape[2] - rows.shape[1]
        lags = self.period - 1, 1, self.period, 0
        sums = [rows.diagonal(offset - lag, 1, 2).sum(-1) for lag in lags]
        # A learned sink takes what is missing from a row's sum.
        sums.append((1 - rows[..., 1:].sum(-1)).clamp_min(0).sum(-1))
        scores, *chunks = state or [rows.new_zeros(())]
        scores = scores + torch.stack(sums, -1) / self.period
        if not self.with_spectra:
            return [scores]
        chunks.append(F.pad(view.pattern, (0, len(view.text) - view.pattern.shape[-1])))
        if not view.last:
            return [scores, *chunks]
        pattern = torch.cat(chunks, 1)[None, :, 1:, 1:].cpu().double()
        laplacian = build_graph_signal(
            pattern, pattern[:, 0], Graph()
        ).laplacian  # no signal needed
        return [scores, torch.linalg.eigvalsh(laplacian[0]).clamp_min(0).to(scores)]

    def finish(
        self, text: Tokens, states: list[list[Tensor]], predictions: Predictions | None
    ) -> Float[Tensor, "layer head value"]:
        return torch.stack([torch.cat(state, -1) for state in states]).cpu()

    def memory(self, text: Tokens) -> tuple[int, int]:
        pattern_bytes = self.with_spectra * FLOAT_BYTES * self.n_heads * len(text) ** 2
        return pattern_bytes, _SOLVER_COPIES * pattern_bytes
