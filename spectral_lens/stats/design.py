"""The study design: each text's label, size, problem, independent group and author, and folds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from spectral_lens.data.source_tables import require_column
from spectral_lens.data.values import is_missing, parse_label
from spectral_lens.errors import check_seed
from spectral_lens.stats.array_ops import Codes, Labels, Matrix, Vector
from spectral_lens.stats.bootstrap import (
    MIN_GROUP_COUNT,
    BootstrapWeights,
    get_insufficient_data_reason,
    iter_bootstrap_weights,
)
from spectral_lens.stats.duplicates import RowPairs, find_duplicate_rows

COUNT_DESCRIPTIONS = {
    "n_tokens": "total tokens",
    "n_prompt": "prompt tokens",
    "n_response": "response tokens",
    "n_lines": "lines",
    "n_characters": "characters",
}
FOLD_COUNT = 5
_MAX_AUTHORS = 1000  # each takes a column of the controls

RowIndices = Int[np.ndarray, " row"]
Folds = list[tuple[RowIndices, RowIndices]]
"""Training rows and test rows."""


@dataclass(frozen=True)
class SizeCounts:
    """The counts of `COUNT_DESCRIPTIONS` that are known for every text, in that order."""

    names: tuple[str, ...]
    values: Matrix

    @staticmethod
    def from_texts(texts: pd.DataFrame) -> "SizeCounts":
        counts = texts.reindex(columns=list(COUNT_DESCRIPTIONS))
        counts = counts.apply(pd.to_numeric, errors="coerce").astype(float)
        if counts["n_prompt"].notna().any():
            counts["n_prompt"] = counts["n_prompt"].fillna(0)  # these texts have no prompt
        counts["n_response"] = counts["n_tokens"] - counts["n_prompt"]
        counts = counts.loc[:, np.isfinite(counts).all()]
        return SizeCounts(tuple(counts.columns), counts.to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "SizeCounts":
        return SizeCounts(self.names, self.values[rows])

    @property
    def logs(self) -> Matrix:
        """Logarithms, in which ratios and products are linear. A count of 0 is taken as 1/2."""
        return np.log(self.values.clip(0.5))


@dataclass(frozen=True)
class Design:
    """One entry per text.

    Attributes:
        valid: The label.
        counts: The size.
        problem: The problem, within which candidates are compared.
        group: The independent unit: a problem, joined with any that repeat its prompt or texts.
        instruction: The code from `encode_instructions`.
        author: The author, if there is more than one.
        vote: The final answer's fraction of its problem's votes, if known. 0 without an answer.
    """

    valid: Labels
    counts: SizeCounts
    problem: Codes
    group: Codes
    instruction: Codes
    author: Codes | None
    vote: Vector | None

    @staticmethod
    def from_texts(
        texts: pd.DataFrame, label: str = "label", values: Matrix | None = None
    ) -> "Design":
        """Read a design with both classes. Duplicate rows of `values`, if given, share a group."""
        valid = read_labels(texts, label)
        if valid.all() or not valid.any():
            name = "valid" if valid.any() else "invalid"
            raise ValueError(f"{label!r} has only one class: all {len(valid)} texts are {name}")
        design = Design.from_labels(texts, valid, values)
        if design.author is not None and design.author.max() >= _MAX_AUTHORS:
            raise ValueError(
                f"{design.author.max() + 1} authors are too many to control for; merge the rarest "
                f"values of 'author' to leave at most {_MAX_AUTHORS}"
            )
        return design

    @staticmethod
    def from_labels(texts: pd.DataFrame, valid: Labels, values: Matrix | None = None) -> "Design":
        """Build a design from the parsed labels `valid`, which may be of one class."""
        author = vote = None
        if "author" in texts and texts["author"].nunique(dropna=False) > 1:
            author = pd.factorize(texts["author"], use_na_sentinel=False)[0]
        if "vote" in texts:
            votes = pd.Series(pd.to_numeric(texts["vote"], errors="coerce")).astype(float)
            vote = votes.fillna(0).to_numpy() if votes.notna().any() else None
        return Design(
            valid=valid,
            counts=SizeCounts.from_texts(texts),
            problem=encode_problems(texts),
            group=find_independent_groups(texts, values),
            instruction=encode_instructions(texts),
            author=author,
            vote=vote,
        )

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, rows: np.ndarray) -> "Design":
        subset = {name: value[rows] for name, value in vars(self).items() if value is not None}
        return replace(self, **subset)

    @property
    def lengths(self) -> Matrix:
        """The total token count and, if there are prompts, the response's."""
        return self.counts.values[:, np.isin(self.counts.names, ["n_tokens", "n_response"])]

    @property
    def length_deciles(self) -> Codes:
        """Deciles of the token count. Equal counts share one."""
        length = self.lengths[:, 0]
        return np.searchsorted(np.quantile(length, np.arange(1, 10) / 10), length)

    @property
    def controlled_for(self) -> list[str]:
        return list(self.counts.names) + ([] if self.author is None else ["author"])

    @property
    def group_count(self) -> int:
        return len(np.unique(self.group))

    @property
    def problem_count(self) -> int:
        return len(np.unique(self.problem))

    @property
    def mixed_problems(self) -> "Design":
        """The subset of problems that have both a valid and an invalid text."""
        problems = np.intersect1d(self.problem[self.valid], self.problem[~self.valid])
        return self[np.isin(self.problem, problems)]

    @property
    def minority_class_size(self) -> int:
        return int(min(self.valid.sum(), (~self.valid).sum()))

    @property
    def insufficient_data_reason(self) -> str | None:
        return get_insufficient_data_reason(self.group, self.valid)

    @property
    def can_cross_validate(self) -> bool:
        return self.group_count >= FOLD_COUNT and self._min_groups_per_class >= 2

    @property
    def _min_groups_per_class(self) -> int:
        return min(len(np.unique(self.group[rows])) for rows in (self.valid, ~self.valid))

    def iter_bootstrap_weights(self, seed: int) -> Iterator[BootstrapWeights]:
        return iter_bootstrap_weights(self.group, seed, self.valid)

    def require_folds(self) -> None:
        """Raise ValueError unless the sample can be cross-validated."""
        if self.can_cross_validate:
            return
        cause = f"{self.group_count} problem(s)"
        if self.group_count < self.problem_count:
            cause = (
                f"repeated texts or prompts join {self.problem_count} problems into "
                f"{self.group_count}"
            )
        raise ValueError(
            f"too few groups to cross-validate: {cause}, with the rarer label in "
            f"{self._min_groups_per_class}; at least {FOLD_COUNT} are needed, with each label in 2"
        )

    def split_folds(self, seed: int, count: int = FOLD_COUNT) -> Folds:
        """Split into `count` folds that keep groups whole and stratify the minority class.

        Groups are sorted by their minority count and then by size, and each run of `count`
        groups is assigned to the folds in random order.
        """
        rng = np.random.default_rng(check_seed(seed))
        group = pd.factorize(self.group)[0]
        sizes = np.bincount(group)
        count = min(count, len(sizes))
        is_minority = self.valid == (self.valid.mean() < 0.5)
        order = np.lexsort((rng.random(len(sizes)), -sizes, -np.bincount(group, is_minority)))
        runs = np.tile(np.arange(count), (len(sizes) // count + 1, 1))
        fold = rng.permuted(runs, axis=1).ravel()[np.argsort(order)][group]
        return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(count)]

    def sample_training_rows(
        self, size: int, rng: np.random.Generator
    ) -> tuple[RowIndices, RowIndices]:
        """Return `size` rows from as few random groups as possible, and the other groups' rows."""
        group_rank = rng.permutation(self.group.max() + 1)[self.group]
        train = np.lexsort((rng.random(len(self)), group_rank))[:size]
        return train, np.flatnonzero(group_rank > group_rank[train].max())


def read_labels(texts: pd.DataFrame, label: str = "label") -> Labels:
    """Parse the column `label`. Raise ValueError if a value is missing."""
    column = texts[require_column(texts.columns, label, "; a label must be fixed for each id")]
    labels = [parse_label(value) for value in column]
    if missing := [id for id, value in zip(texts["id"], labels, strict=True) if value is None]:
        raise ValueError(
            f"{len(missing)} of {len(texts)} texts have a missing label, such as "
            f"{missing[0]!r}; label them or leave them out"
        )
    return np.array(labels, dtype=bool)


def encode_groups(texts: pd.DataFrame, column: str = "group") -> Codes:
    """Encode `column` as integers from 0. Each missing value gets a code of its own."""
    if column not in texts:
        return np.arange(len(texts))
    missing = texts[column].map(is_missing).to_numpy(bool)
    codes = pd.factorize(texts[column].mask(missing))[0]
    codes[missing] = codes.max() + 1 + np.arange(missing.sum())
    return codes


def encode_instructions(texts: pd.DataFrame) -> Codes:
    """Encode from 1 the prompts that are too frequent to fit in one fold, and all others as 0.

    Such a prompt is treated as an instruction to control for, and not as a problem.
    """
    prompt = encode_groups(texts, "prompt_hash")
    is_frequent = np.bincount(prompt) > max(1, len(texts) / FOLD_COUNT)
    return np.where(is_frequent, is_frequent.cumsum(), 0)[prompt]


def encode_problems(texts: pd.DataFrame) -> Codes:
    """Encode each text's `group` or, if no text has one, its prompt."""
    if "group" in texts and not texts["group"].map(is_missing).all():
        return encode_groups(texts)
    return _label_components(len(texts), [_link_equal_prompts(texts)])


def find_independent_groups(texts: pd.DataFrame, values: Matrix | None = None) -> Codes:
    """Return the units that folds, bootstrap replicates and tests must keep whole.

    They are the connected components of texts that share a `group`, `pair`, `text_hash`,
    `prompt_hash` or (nearly) a row of `values`. Rows are not compared if there are already too
    few groups for a test.
    """
    links = [_link_equal_values(texts, column) for column in ("group", "pair", "text_hash")]
    links.append(_link_equal_prompts(texts))
    declared = _label_components(len(texts), links)
    if values is None or len(np.unique(declared)) < MIN_GROUP_COUNT:
        return declared
    links.append(find_duplicate_rows(values, texts["n_tokens"].to_numpy(float)))
    return _label_components(len(texts), links)


def sum_by_group(values: Matrix, group: Codes) -> np.ndarray:
    """Return one row of sums for each code, up to the highest in `group`."""
    ones = np.ones(len(group), dtype=values.dtype)
    return sparse.csr_array((ones, (group, np.arange(len(group))))) @ values


def center_within_groups(values: Matrix, group: Codes) -> Matrix:
    sizes = np.bincount(group).clip(1).astype(values.dtype)
    return values - (sum_by_group(values, group) / sizes[:, None])[group]


def _link_equal_values(texts: pd.DataFrame, column: str) -> RowPairs:
    """Pair each text with the first that has its value in `column`."""
    codes = encode_groups(texts, column)
    first = np.unique(codes, return_index=True)[1]
    return np.stack([np.arange(len(codes)), first[codes]])


def _link_equal_prompts(texts: pd.DataFrame) -> RowPairs:
    return _link_equal_values(texts, "prompt_hash")[:, encode_instructions(texts) == 0]


def _label_components(text_count: int, links: list[RowPairs]) -> Codes:
    start, end = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(start)), (start, end)), shape=(text_count, text_count))
    return connected_components(graph, directed=False)[1].astype(int)
