"""Confidence features: entropy and surprisal over a response's tokens, digits and operators."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from spectral_lens.engine.batch_reducer import BatchContext, BatchReducer
from spectral_lens.engine.reducer import Predictions
from spectral_lens.metrics import Metric, TokenKind, Uncertainty
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.diagnostics import check_graph_size

TokenMask = Bool[np.ndarray, " token"]

_ARITHMETIC_OPERATOR = re.compile(r"[-+*/=x×÷−·]|\\?(times|div|cdot)")
_RESULT = re.compile(r"=[ $€£\\*]*\d")
# Formatting is excluded, since it varies between authors and says nothing about the reasoning.
_LIST_MARKER = re.compile(r"^[ \t#*]*(?:step ?\d+|\d+[.)](?=[ *])|[-*] )", re.I | re.MULTILINE)
_PUNCTUATION = re.compile(r"\*\*|(?<=[^\W\d]{2})-|-(?=[^\W\d]{2})")  # bold markup and hyphens


class ConfidenceReducer(BatchReducer[None, dict[str, Tensor]]):
    """Returns each metric as a `[1, 1]` tensor, since it has no layer or head."""

    needs_predictions = True
    needs_prompt = False

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._specs = {metric.name: metric.confidence for metric in metrics if metric.confidence}
        self._needs_text = any(metric.needs_text for metric in metrics)

    def check(self, text: Tokens) -> None:
        check_graph_size(text, text.first, min_tokens=1)
        if self._needs_text:
            text.require_characters()

    def create_state(self, context: BatchContext) -> None:
        """Keep no state, since no layer is read."""

    def finish_batch(
        self, state: None, context: BatchContext, predictions: Predictions | None
    ) -> list[dict[str, Tensor]]:
        assert predictions is not None
        kinds: list[TokenKind] = sorted({spec.token_kind for spec in self._specs.values()})
        rows = []
        for text in context.texts:
            masks = TokenMasks(
                text.pieces() if self._needs_text else [""] * (len(text) - text.first)
            )
            # An empty mask selects all tokens, so that it never looks confident.
            rows.append(np.stack([masks[kind] | ~masks[kind].any() for kind in kinds]))
        is_selected = context.pad_responses(rows, predictions.entropy.device)
        uncertainties = get_token_uncertainties(int(context.firsts.min()), predictions)
        values = torch.stack(list(uncertainties.values()))[:, :, None]
        sums = values.where(is_selected, 0).sum(-1)
        maxima = values.where(is_selected, -torch.inf).amax(-1)
        statistics = {"mean": sums / is_selected.sum(-1), "sum": sums, "max": maxima}
        outputs = {
            name: statistics[statistic][list(uncertainties).index(measure), :, kinds.index(kind)]
            for name, (kind, measure, statistic) in self._specs.items()
        }
        return context.split_by_text({name: x.view(-1, 1, 1) for name, x in outputs.items()})


class TokenMasks:
    """A lazily computed mask for each `TokenKind`. No token's kind depends on a later line.

    Examples:
        >>> strings = ["1", ".", " So", " 1", "2", " +", " 3", " =", " $", "15"]
        >>> for kind in "digit", "operand", "operator":
        ...     print(kind, np.array(strings)[TokenMasks(strings)[kind]].tolist())
        digit [' 1', '2', ' 3', '15']
        operand [' 1', ' 3']
        operator [' +', ' =']
    """

    def __init__(self, token_strings: Sequence[str]) -> None:
        self._strings = token_strings
        self._text = "".join(token_strings)
        self._char_to_token = np.repeat(range(len(token_strings)), list(map(len, token_strings)))
        self.token = np.ones(len(token_strings), dtype=bool)

    def __getitem__(self, kind: TokenKind) -> TokenMask:
        return getattr(self, kind)

    @cached_property
    def digit(self) -> TokenMask:
        return mark_digit_tokens(self._strings) & ~self._mark_matches(_LIST_MARKER)

    @cached_property
    def operand(self) -> TokenMask:
        """The first token of each number that does not follow an equals sign."""
        return mark_run_starts(self.digit) & ~self._mark_matches(_RESULT)

    @cached_property
    def operator(self) -> TokenMask:
        mask = np.array([bool(_ARITHMETIC_OPERATOR.fullmatch(s.strip())) for s in self._strings])
        return mask & ~self._mark_matches(_LIST_MARKER) & ~self._mark_matches(_PUNCTUATION)

    def _mark_matches(self, pattern: re.Pattern[str]) -> TokenMask:
        """Mark the tokens that overlap a match of `pattern`, ignoring its trailing whitespace."""
        mask = np.zeros(len(self._strings), dtype=bool)
        for match in pattern.finditer(self._text):
            end = match.start() + len(match[0].rstrip())
            mask[self._char_to_token[match.start() : end]] = True
        return mask


def get_token_uncertainties(
    first: int, predictions: Predictions
) -> dict[Uncertainty, Float[Tensor, "*text token"]]:
    """Return each uncertainty measure for the tokens from position `first` on."""
    return {
        "entropy": predictions.entropy[..., first - 1 :],
        "surprisal": -predictions.logprob[..., first - 1 :],
        "value_entropy": predictions.value_entropy[..., first - 1 :],
        "value_surprisal": -predictions.value_logprob[..., first - 1 :],
    }


def mark_run_starts(mask: TokenMask) -> TokenMask:
    return mask & ~np.append(False, mask[:-1])


def mark_digit_tokens(token_strings: Sequence[str]) -> TokenMask:
    return np.array([any(map(str.isdigit, string)) for string in token_strings], dtype=bool)
