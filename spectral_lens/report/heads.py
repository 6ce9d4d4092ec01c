"""The figures and the report of `classify_heads`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spectral_lens.causal.head_types import HEAD_TYPES, compute_ideal_spectra, summarize_types
from spectral_lens.data.source_tables import require_column
from spectral_lens.identifiers import Head
from spectral_lens.provenance import get_metadata
from spectral_lens.report.figures import PALETTE, create_figure
from spectral_lens.report.html import Page, Section
from spectral_lens.report.tables import format_table
from spectral_lens.results import PlotAxes

_COLOR_BY_TYPE = dict(zip(HEAD_TYPES, [*PALETTE[:4], "#999999", "#dddddd"], strict=True))
_COMMON_TYPES = ("sink", "other")
_MAX_PLOTTED_EIGENVALUE = 2.2  # a path's largest is 2, and a star's grows with its size


def plot_spectra(heads: pd.DataFrame, *, ax: PlotAxes = None) -> Figure:
    """Overlay heads' spectra on those of a matching and of a path, up to an eigenvalue of 2.2.

    Args:
        heads: Rows from `classify_heads`. Up to eight are named, and more are colored by type.
        ax: The `Axes` to draw in.
    """
    for name in "layer", "head", "type", "eigenvalues":
        require_column(heads.columns, name, "; use classify_heads, or its Parquet file")
    if heads.empty or not heads["eigenvalues"].map(pd.api.types.is_list_like).all():
        raise ValueError("heads needs at least one row, and lists of eigenvalues, which CSV loses")
    is_named = len(heads) <= len(PALETTE)
    with create_figure(1, 6.0, 3.8, ax=ax) as (figure, (axes,)):
        legend = {}
        for index, row in enumerate(heads.to_dict("records")):
            label, color = row["type"], _COLOR_BY_TYPE[row["type"]]
            if is_named:
                label, color = f"{Head(row['layer'], row['head'])} {label}", PALETTE[index]
            style: dict = {"lw": 0.6, "zorder": 1} if label in _COMMON_TYPES else {"lw": 1.3}
            ranks = np.linspace(0, 1, len(row["eigenvalues"]))
            (legend[label],) = axes.plot(ranks, row["eigenvalues"], color=color, **style)
        if not is_named:
            legend = {name: legend[name] for name in HEAD_TYPES if name in legend}
        ideals = compute_ideal_spectra(heads["eigenvalues"].map(len).max())
        for (name, values), dash in zip(ideals.items(), ("--", ":"), strict=True):
            (legend[name],) = axes.plot(np.linspace(0, 1, len(values)), values, dash, c="k", lw=1)
        axes.set(xlabel="rank, as a fraction of the modes", ylabel="eigenvalue")
        axes.set_ylim(-0.05, _MAX_PLOTTED_EIGENVALUE)
        axes.legend(legend.values(), legend.keys(), loc="upper left", fontsize=8)
    return figure


def build_heads_page(heads: pd.DataFrame) -> Page:
    if heads.duplicated(["layer", "head"]).any():
        raise ValueError("the table repeats a head; write one report for each model")
    with create_figure(1, 7.0, 4.0) as (type_figure, (axes,)):
        _draw_types(axes, heads)
    with create_figure(2, 4.9, 3.8) as (spectrum_figure, (spectra, distances)):
        plot_spectra(heads, ax=spectra)
        _draw_distances(distances, heads)
    listed = pd.concat(heads[heads["type"] == t] for t in HEAD_TYPES if t not in _COMMON_TYPES)
    listed = listed.drop(columns="eigenvalues").rename(columns={"score": "induction"})
    return Page(
        title="What does each head attend to?",
        subtitle=[get_metadata(heads).get("model"), "repeated random tokens"],
        summary=summarize_types(heads),
        sections=[
            Section("Types", "A type's target gets over half of a head's attention.", type_figure),
            Section(
                "Spectra",
                "Without the first token, an induction or duplicate-token head's graph is close to "
                "a matching, and a previous-token head's is close to a path.",
                spectrum_figure,
            ),
            Section("Heads of the first four types", table=format_table(listed.round(3))),
        ],
    )


def _draw_types(axes: Axes, heads: pd.DataFrame) -> None:
    """Draw a cell for each head. Layers without attention stay blank."""
    grid = np.full((heads["head"].max() + 1, heads["layer"].max() + 1), np.nan)
    grid[heads["head"], heads["layer"]] = heads["type"].map(HEAD_TYPES.index)
    colors = ListedColormap(list(_COLOR_BY_TYPE.values()))
    options = {"vmin": 0, "vmax": len(HEAD_TYPES), "edgecolors": "white", "shading": "nearest"}
    axes.pcolormesh(range(grid.shape[1]), range(len(grid)), grid, cmap=colors, **options)
    axes.set(xlabel="layer", ylabel="head", ylim=(len(grid) - 0.5, -0.5))
    axes.locator_params(integer=True, min_n_ticks=1)
    handles = [Patch(color=color, label=name) for name, color in _COLOR_BY_TYPE.items()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_distances(axes: Axes, heads: pd.DataFrame) -> None:
    for name, color in reversed(_COLOR_BY_TYPE.items()):
        rows = heads[heads["type"] == name]
        axes.scatter(
            rows["matching_distance"], rows["path_distance"], 18, color, lw=0, clip_on=False
        )
    axes.set(xlabel="distance from a matching", ylabel="distance from a path", xlim=0, ylim=0)
