"""Minimal pairs: a clean input, labelled true, and a corrupted one with equally many tokens."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.pairs import describe_unequal_pairs
from spectral_lens.data.values import parse_json_cell
from spectral_lens.engine.batching import TextGroup
from spectral_lens.errors import BadTextError
from spectral_lens.model.tokenization import Tokens
from spectral_lens.stats.design import encode_groups, read_labels


class NotPairedError(ValueError):
    """The texts are not minimal pairs."""


@dataclass(frozen=True)
class MinimalPairs:
    """The row indices of each pair. One clean input may belong to several pairs."""

    clean: Int[np.ndarray, " pair"]
    corrupted: Int[np.ndarray, " pair"]

    @staticmethod
    def from_frame(frame: pd.DataFrame) -> "MinimalPairs":
        """Pair the rows of `frame` that share a `pair` or, without that column, a `group`."""
        column = "pair" if "pair" in frame else "group"
        if column not in frame or "label" not in frame or frame["label"].isna().any():
            raise NotPairedError(
                "minimal pairs need one row for each input, with a `label` (true for the clean "
                "input, false for the corrupted one), and a `pair` or `group` in common"
            )
        labels = read_labels(frame)
        codes = encode_groups(frame, column)
        clean_counts = np.bincount(codes, labels).astype(int)
        corrupted_counts = np.bincount(codes, ~labels).astype(int)
        has_corrupted = corrupted_counts >= 1 if column == "pair" else corrupted_counts == 1
        is_paired = ((clean_counts == 1) & has_corrupted)[codes]
        if not is_paired.all():
            row = is_paired.argmin()
            raise NotPairedError(
                f"the {column} of text {frame['id'].tolist()[row]!r} has "
                f"{clean_counts[codes[row]]} clean and {corrupted_counts[codes[row]]} corrupted "
                "inputs; a minimal pair has one of each, so give each pair its own value in a "
                "column `pair`"
            )
        clean_rows = np.empty(len(clean_counts), dtype=int)
        clean_rows[codes[labels]] = np.flatnonzero(labels)
        corrupted_rows = np.flatnonzero(~labels)
        return MinimalPairs(clean_rows[codes[corrupted_rows]], corrupted_rows)

    def compute_gaps(self, values: Float[np.ndarray, "text ..."]) -> Float[np.ndarray, "pair ..."]:
        """Compute clean minus corrupted."""
        return values[self.clean] - values[self.corrupted]

    def align_texts(self, texts: Sequence[Tokens]) -> list[tuple[Tokens, Tokens]]:
        """Return each pair's clean and corrupted text, or raise if their lengths differ."""
        aligned = [(texts[i], texts[j]) for i, j in zip(self.clean, self.corrupted, strict=True)]
        lengths = [(len(clean), len(corrupted)) for clean, corrupted in aligned]
        if any(clean != corrupted for clean, corrupted in lengths):
            message = describe_unequal_pairs([corrupted.id for _, corrupted in aligned], lengths)
            raise NotPairedError(f"{message}; `make_pairs` can skip them, given the tokenizer")
        return aligned

    def group_texts(self, texts: Sequence[Tokens]) -> list[TextGroup]:
        """Group each clean input with its corrupted ones, so that their prefix is run once."""
        groups: dict[int, TextGroup] = {}
        for clean, corrupted in self.align_texts(texts):
            group = groups.get(clean.position, TextGroup([clean], len(clean)))
            prefix_length = min(group.prefix_length, count_shared_tokens(clean, corrupted))
            groups[clean.position] = TextGroup([*group.texts, corrupted], prefix_length)
        return list(groups.values())


def read_pairs(texts: Texts) -> Corpus:
    """Read `texts`, without the rows of `perturb_proofs` whose tokens cannot be aligned."""
    corpus = Corpus.from_input(texts)
    frame = corpus.frame
    if "perturbation" not in frame or "pair" not in frame:
        return corpus
    swapped = frame["pair"][frame["perturbation"] == "swapped lemma"]
    is_aligned = frame["pair"].isin(swapped) & (frame["perturbation"] != "deleted step")
    if is_aligned.all() or not is_aligned.any():
        return corpus
    warnings.warn(
        f"only pairs with a swapped lemma are used, which omits {(~is_aligned).sum()} texts",
        stacklevel=3,
    )
    return select_texts(corpus, is_aligned)


def select_texts(corpus: Corpus, rows: np.ndarray | pd.Series) -> Corpus:
    """Select `rows`, a mask or 0-based indices, and number them from 0."""
    return corpus.select_rows(corpus.frame.index[rows].to_numpy()).reset_index()


def locate_positions(text: Tokens, cell: object) -> dict[str, int]:
    """Convert a clean text's named positions, as in `make_pairs`, to token indices."""
    positions = parse_json_cell(cell)
    if not isinstance(positions, dict):
        raise BadTextError(text.id, f"its positions must map names to tokens, not {cell!r}")
    indices = {}
    for name, position in positions.items():
        if isinstance(position, str) and position and position in text.text:
            end = text.text.index(position) + len(position)
            position = int((text.require_characters()[:, 1] >= end).argmax())
        if position not in range(-len(text), len(text)):
            raise BadTextError(text.id, f"has no token {position!r} for the position {name!r}")
        indices[name] = int(position) % len(text)
    return indices


def count_shared_tokens(first: Tokens, second: Tokens) -> int:
    """Count the tokens of the shared prefix, which never includes the last token."""
    differing = np.flatnonzero(first.ids != second.ids)
    return int(differing[0]) if len(differing) else len(first) - 1
