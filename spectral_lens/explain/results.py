"""The results of `Lens.explain`, `compare` and `trajectory`, and the viewer's graph summaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from spectral_lens.config import Graph
from spectral_lens.data.sources import register_inputs
from spectral_lens.identifiers import Feature
from spectral_lens.provenance import (
    FORMAT_VERSION,
    Metadata,
    Provenance,
    get_metadata,
    set_metadata,
)
from spectral_lens.results import PlotAxes, PlottableResult, Result
from spectral_lens.storage.tables import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_VIEWER_TOKENS = 1024
EDGES_PER_TOKEN = 6
_MAX_VIEWER_ROWS = 50_000  # tokens times graphs, which bounds the page size
_MAX_VIEWER_ELEMENTS = 16_000_000  # tokens squared times graphs, which bounds the solver time

TokenMatch = tuple[int | None, int | None]
"""Aligned positions in two texts. None marks an insertion or a deletion."""


class GraphLocation(NamedTuple):
    """A head's graph or, if `head` is None, a layer's merged graph."""

    layer: int
    head: int | None


@dataclass(frozen=True)
class GraphSummary:
    """What the viewer shows of one graph.

    Attributes:
        first_high_mode: The index of the lowest mode that `hfer` counts.
        contributions: Per metric, each token's contribution. NaN where the metric ignores a token.
        energy_fractions: Each mode's fraction of the signal's energy, by ascending eigenvalue.
        neighbors: The positions at the other end of each token's heaviest edges.
        weights: The weights of those edges.
    """

    first_position: int
    first_high_mode: int
    contributions: dict[str, Float[np.ndarray, " position"]]
    fiedler_vector: Float[np.ndarray, " n"]
    eigenvalues: Float[np.ndarray, " n"]
    energy_fractions: Float[np.ndarray, " n"]
    neighbors: Int[np.ndarray, "n edge"]
    weights: Float[np.ndarray, "n edge"]


class GraphSummaryPair(NamedTuple):
    """A graph with all tokens, and without the sink if at least 2 tokens then remain."""

    with_sink: GraphSummary
    without_sink: GraphSummary | None


ViewerData = dict[GraphLocation, GraphSummaryPair]


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(PlottableResult):
    """The result of `Lens.explain`. It plots contributions, and its report is the viewer.

    Attributes:
        feature: The metric that is explained, and its layer (and head).
        value: The feature's value for the text, as `Lens.analyze` gives it.
        tokens: `position`, `token` and `contribution`, for each token that the metric reads.
            Positions count from the start of the prompt. The contributions sum to `value`.
        edges: `source` and `target` (positions, the later one first), their tokens, `weight` and
            `contribution`, largest first. These sum to `value` too. None for `hfer`, `entropy`
            and `smoothness`, which are not sums over edges.
        graph: The options that built the graph from attention.
        pieces: The string of every token, including those that the metric does not read.
        n_prompt: The number of tokens in the prompt.
        atlas: The graph summaries that the viewer shows. Empty with `view=False`.
        record: The provenance metadata, as a table stores it.
    """

    feature: Feature
    value: float
    tokens: pd.DataFrame
    edges: pd.DataFrame | None
    graph: Graph
    pieces: list[str]
    n_prompt: int
    atlas: ViewerData
    record: Metadata

    def __repr__(self) -> str:
        return f"Explanation({self.summary!r})"

    @property
    def summary(self) -> str:
        """The value, and the token with the largest contribution."""
        sentence = f"{self.feature} is {self.value:.4g}."
        if self.value == 0:
            return sentence
        top = self.tokens.loc[self.tokens["contribution"].idxmax()]
        # The first token of a multi-byte character holds its string, and the others are empty.
        token = next(filter(None, self.pieces[top["position"] :: -1]), "")
        return (
            f"{sentence} Its largest part, {top['contribution'] / self.value:.1%}, comes from "
            f"“{token}” at position {top['position']}."
        )

    @property
    def notes(self) -> list[str]:
        """Caveats that accompany the summary."""
        if len(self.pieces) <= MAX_VIEWER_TOKENS:
            return []
        return [
            f"The interactive view takes up to {MAX_VIEWER_TOKENS:,} tokens, and this text has "
            f"{len(self.pieces):,}, so the report is a plain one."
        ]

    def save(self, path: str | Path) -> None:
        """Write `tokens` as a Parquet or CSV file."""
        write_table(register_inputs(set_metadata(self.tokens.copy(), **self.record), self), path)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(PlottableResult):
    """The result of `Lens.compare`. It plots differences, and its report is the viewer.

    Attributes:
        valid: The explanation of the first text.
        twin: The explanation of the second text.
    """

    valid: Explanation
    twin: Explanation

    def __repr__(self) -> str:
        return f"Comparison({self.summary!r})"

    @property
    def gap(self) -> float:
        """The valid text's value minus its twin's."""
        return self.valid.value - self.twin.value

    @cached_property
    def matches(self) -> list[TokenMatch]:
        """The token alignment. Texts of equal length are aligned by position."""
        return list(_align_tokens(self.valid.pieces, self.twin.pieces))

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """One row for each match that the metric reads. The `difference`s sum to `gap`.

        The columns are `position`, `token` and `contribution`, the same three for the twin,
        `changed`, which marks where the tokens differ, and `difference`.
        """
        matches = pd.DataFrame(self.matches, columns=["position", "twin_position"], dtype="Int64")
        valid = self.valid.tokens
        twin = self.twin.tokens.add_prefix("twin_")
        table = matches.merge(valid, how="left").merge(twin, how="left")[[*valid, *twin]]
        table = table.dropna(subset=["token", "twin_token"], how="all", ignore_index=True)
        return table.assign(
            changed=table["token"] != table["twin_token"],
            difference=table["contribution"].sub(table["twin_contribution"], fill_value=0),
        )

    @property
    def summary(self) -> str:
        """Both values, and their gap."""
        return (
            f"{self.valid.feature} is {self.valid.value:.5g} in the valid text and "
            f"{self.twin.value:.5g} in its twin, a gap of {self.gap:+.3g}."
        )

    @property
    def notes(self) -> list[str]:
        """Caveats that accompany the summary."""
        notes = [*self.valid.notes, *self.twin.notes]
        lengths = len(self.valid.pieces), len(self.twin.pieces)
        if lengths[0] != lengths[1]:
            notes.append(
                f"The texts have {lengths[0]} and {lengths[1]} tokens. Length alone moves every "
                "diagnostic, so the gap need not come from what they say."
            )
        return notes

    def save(self, path: str | Path) -> None:
        """Write `tokens` as a Parquet or CSV file."""
        table = set_metadata(self.tokens.copy(), **self.valid.record)
        write_table(register_inputs(table, self), path)


class Trajectory(Result, pd.DataFrame):
    """The result of `Lens.trajectory`: a DataFrame that can plot, save and report itself.

    Each row is a prefix, with its `n_tokens` and the metric's value in a column of that name. By
    token, `position` and `token` are those of its last token. By line, `line` (from 0) and `text`
    are those of its last line. Any selection from it is a plain DataFrame.
    """

    @property
    def feature(self) -> Feature:
        """The metric and its layer (and head)."""
        return Feature.parse(get_metadata(self)["feature"])

    def save(self, path: str | Path) -> None:
        """Write the rows as a Parquet or CSV file."""
        write_table(self, path)

    def plot(self, *, ax: PlotAxes = None, **options: object) -> "Figure":  # pyright: ignore[reportIncompatibleVariableOverride, reportIncompatibleMethodOverride]
        """Plot the feature against each prefix's last token or line.

        Args:
            ax: The `Axes` to draw in. By default, a new figure's.
            **options: Options for `DataFrame.plot`. With any, pandas draws the frame instead.
        """
        if options:
            return pd.DataFrame(self).plot(ax=ax, **options).figure
        return self._build_figure(ax=ax)


@dataclass(frozen=True)
class ExplanationRequest:
    """A validated feature, its graph options, and the provenance of the run."""

    feature: Feature
    graph: Graph
    provenance: Provenance

    def build_metadata(self) -> Metadata:
        metadata = self.provenance.to_metadata()
        return {"format_version": FORMAT_VERSION, **metadata, "feature": str(self.feature)}


def select_viewer_graphs(
    feature: Feature, layers: Sequence[int], n_heads: int, n_tokens: int
) -> list[GraphLocation]:
    """Select graphs up to the size limits: the feature's layer, other layers, then their heads.

    Examples:
        GPT-2 has 12 layers and 144 heads, and they all fit up to 320 tokens:

        >>> len(select_viewer_graphs(Feature("hfer", 3), range(12), 12, 320))
        156
    """
    if n_tokens > MAX_VIEWER_TOKENS:
        return []
    nearest, *other_layers = sorted(layers, key=lambda layer: abs(layer - feature.layer))
    locations = [GraphLocation(nearest, feature.head), GraphLocation(nearest, None)]
    locations += [GraphLocation(nearest, head) for head in range(n_heads)]
    locations += [GraphLocation(layer, None) for layer in other_layers]
    locations += [GraphLocation(layer, head) for layer in other_layers for head in range(n_heads)]
    max_count = min(_MAX_VIEWER_ROWS // n_tokens, _MAX_VIEWER_ELEMENTS // n_tokens**2)
    return list(dict.fromkeys(locations))[:max_count]


def _align_tokens(first: Sequence[str], second: Sequence[str]) -> Iterator[TokenMatch]:
    if len(first) == len(second):
        yield from enumerate(range(len(first)))
        return
    opcodes = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    for _, start, end, twin_start, twin_end in opcodes:
        yield from zip_longest(range(start, end), range(twin_start, twin_end))
