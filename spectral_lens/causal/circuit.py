"""The result of `find_circuit`, with its conclusion and its stored form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

from spectral_lens.causal.results import format_estimate
from spectral_lens.provenance import Metadata
from spectral_lens.results import PlottableResult

CircuitMethod = Literal["eap-ig", "eap"]

CIRCUIT_FORMAT_VERSION = 1
_TABLE_FILES = "edges.parquet", "faithfulness.parquet"
CIRCUIT_FILES = *_TABLE_FILES, "summary.json", "circuit.png", "report.html"
FAITHFUL_RANGE = 0.8, 1.2
_FORMAT = "spectral-lens circuit"


@dataclass(frozen=True, repr=False)
class Circuit(PlottableResult):
    """The result of `find_circuit`. A circuit of `k` edges is the first `k` rows of `edges`.

    Its plot is a graph of the top edges, beside the faithfulness curve.

    Attributes:
        feature: The behaviour or the spectral feature.
        edges: Every edge's `sender`, `receiver` and `score`, by descending absolute score. The
            score estimates the edge's part of the gap, clean minus corrupted.
        faithfulness: For each `edge_count`, the fraction of the held-out pairs' gap that the top
            edges keep (`faithfulness`), and that as many `random` edges keep, with 95% intervals.
        gap: The mean `gap` on the held-out pairs, with `gap_low` and `gap_high`.
        record: The model, the options and the numbers of pairs.
    """

    feature: str
    edges: pd.DataFrame
    faithfulness: pd.DataFrame
    gap: dict[str, float]
    record: Metadata

    def __repr__(self) -> str:
        return f"Circuit({self.conclusion!r})"

    @property
    def edge_count(self) -> int | None:
        """The size of the smallest faithful circuit, or None if only the whole graph is faithful.

        Its interval lies between 0.8 and 1.2, as does the estimate of every larger circuit. So a
        curve that crosses that range by chance does not count.
        """
        curve = self.faithfulness[::-1]
        is_inside = curve.filter(like="faithfulness").apply(pd.Series.between, args=FAITHFUL_RANGE)
        counts = curve["edge_count"][is_inside.all(axis=1) & is_inside["faithfulness"].cummin()]
        return int(counts.min()) if counts.min() < len(self.edges) else None

    @property
    def conclusion(self) -> str:
        """The result in words."""
        gap = (
            f"On {self.record['n_test_pairs']} held-out pairs, the gap in {self.feature} is "
            f"{format_estimate(self.gap, 'gap')}."
        )
        if not (self.gap["gap_low"] > 0 or self.gap["gap_high"] < 0):
            return f"No gap was confirmed, and so no circuit. {gap}"
        if self.edge_count is None:
            return (
                "No tested circuit short of the whole graph reliably keeps "
                f"{FAITHFUL_RANGE[0]:.0%} to {FAITHFUL_RANGE[1]:.0%} of the gap. {gap}"
            )
        row = self.faithfulness.set_index("edge_count").loc[self.edge_count]
        return (
            f"The top {self.edge_count:,} of {len(self.edges):,} edges keep "
            f"{format_estimate(row, 'faithfulness', 'z.0%')} of the gap. As many random edges "
            f"keep {format_estimate(row, 'random', 'z.0%')}. {gap}"
        )

    def summary(self) -> Metadata:
        """Return all attributes but the tables, as strict JSON types."""
        names = "feature", "conclusion", "edge_count", "gap", "record"
        return self._build_summary(CIRCUIT_FORMAT_VERSION, names, format=_FORMAT)

    def save(self, directory: str | Path) -> None:
        """Write the tables, the summary, the figure and the report.

        Args:
            directory: The output directory. A file there is replaced only if a save wrote it.
        """
        self._save_directory(self.summary(), directory, CIRCUIT_FILES)

    @staticmethod
    def load(directory: str | Path) -> "Circuit":
        """Read the `directory` that `save` wrote."""
        directory = Path(directory)
        fields = json.loads((directory / "summary.json").read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            raise ValueError(f"{directory} does not hold a saved circuit")
        if (version := fields["format_version"]) != CIRCUIT_FORMAT_VERSION:
            raise ValueError(f"{directory} has format_version {version}; upgrade to read it")
        edges, curve = (pd.read_parquet(directory / name) for name in _TABLE_FILES)
        gap = pd.Series(fields["gap"], dtype=float).to_dict()  # JSON has null for NaN.
        return Circuit(fields["feature"], edges, curve, gap, fields["record"])
