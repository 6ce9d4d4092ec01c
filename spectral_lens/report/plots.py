"""The public plots: metrics by layer, heatmaps of heads, and a graph's spectrum."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from spectral_lens.data.source_tables import require_column
from spectral_lens.identifiers import Head
from spectral_lens.metrics import LAYER_METRIC_NAMES
from spectral_lens.report.figures import (
    NEUTRAL_COLOR,
    VALID_COLOR,
    create_figure,
    draw_heatmap,
    draw_reference_line,
    set_integer_ticks,
    set_token_ticks,
)
from spectral_lens.report.subsets import (
    Band,
    Subset,
    compute_mean_difference,
    compute_paired_band,
    compute_quartile_band,
    has_several_models,
    split_concatenated,
    split_subsets,
)
from spectral_lens.results import PlotAxes

if TYPE_CHECKING:
    from spectral_lens.spectral.decomposition import Spectrum

ColumnNames = str | Sequence[str]

_HEAD_SCORE_COLUMNS = ("score", "previous_token", "duplicate_token")
_SIGNED_COLUMNS = ("effect", "recovered")
_LENGTH_BIN_COUNT = 20
_MAX_HEADS_BY_POSITION = 12
_MAX_GRAPH_TICKS = 36
_MAX_LINEAR_EIGENVALUE = 10
_MIN_PLOTTED_ENERGY = 1e-9
_WEIGHT_GAMMA = 0.35  # makes small weights visible beside the sink's


def plot_layers(
    table: pd.DataFrame,
    metrics: ColumnNames | None = None,
    *,
    by: ColumnNames | None = None,
    paired: bool = False,
    ax: PlotAxes = None,
) -> Figure:
    """Plot each metric by layer: the median over texts, in a band between the quartiles.

    Heads are averaged. With several curves, a last panel shows their texts' lengths.

    Args:
        table: A table from `Lens.analyze`, or several such tables concatenated.
        metrics: The columns to plot. By default, every built-in metric in the table.
        by: The column or columns whose values each get a curve. The default is `label`. A column
            of many numbers is binned by quartile. Different values of `model` are never mixed.
        paired: Plot the mean of valid minus invalid within each `pair` (or else `group`), with its
            95% interval. Fewer than 10 pairs get no interval.
        ax: An `Axes` for each metric, or one to split among them. The lengths are then omitted.
    """
    metrics = _resolve_columns(table, metrics, LAYER_METRIC_NAMES)
    for name in "id", "layer":
        require_column(table.columns, name)
    keys = _to_list(by)
    if by is None and not paired and "label" in table and table["label"].notna().any():
        keys.append("label")
    if "model" not in keys and has_several_models(table):
        keys.append("model")
    subsets = split_subsets(table, keys)
    compute_band = compute_paired_band if paired else compute_quartile_band
    bands = [compute_band(subset.rows, metrics) for subset in subsets]
    shows_lengths = len(subsets) > 1 and not paired and "n_tokens" in table and ax is None
    with create_figure(len(metrics) + shows_lengths, ax=ax) as (figure, panels):
        first_curve = len(panels[0].lines)
        for axes, metric in zip(panels, metrics, strict=False):
            _draw_curves(axes, metric, subsets, bands)
            if paired:
                draw_reference_line(axes)
                axes.set_ylabel("valid − invalid")
            elif metric == "energy" and table[metric].min() > 0:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:.1e}")
                axes.yaxis.set_minor_formatter("")
        if shows_lengths:
            _draw_lengths(panels[-1], subsets)
        if len(subsets) > 1 or paired:
            unit = " pairs" if paired else ""
            labels = [f"{s.name} ({b.size}{unit})" for s, b in zip(subsets, bands, strict=True)]
            panels[0].legend(panels[0].lines[first_curve:][: len(labels)], labels)
    return figure


def plot_heads(
    table: pd.DataFrame,
    columns: ColumnNames | None = None,
    *,
    difference: bool = False,
    ax: PlotAxes = None,
) -> Figure:
    """Plot a layer-by-head heatmap of each column's mean. Signed values are centered on 0.

    Concatenated results, such as two models', get a panel each on one color scale. A `model`
    column names the panels, and tables of texts need one.

    Args:
        table: A per-head table, or the result of `induction_scores`, `head_effects` or `patch`.
        columns: The columns to plot. By default, all the metrics, scores and effects that it has.
        difference: Plot valid minus invalid, within pairs or groups where the table has them.
        ax: An `Axes` for each panel, or one to split among them.
    """
    if "head" in table and table["head"].isna().all():
        table = table.drop(columns="head")
    if "recovered" in table and ("position" in table or "head" not in table):
        return _plot_sites(table, _resolve_columns(table, columns, ["recovered"]), ax)
    require_column(table.columns, "head", "; analyse the texts per head")
    defaults = [*LAYER_METRIC_NAMES, *_HEAD_SCORE_COLUMNS, *_SIGNED_COLUMNS]
    columns = _resolve_columns(table, columns, defaults)
    keys = ["head", "layer"]
    parts = split_concatenated(table)
    means = [
        compute_mean_difference(rows, columns, keys)
        if difference
        else rows.groupby(keys, dropna=False)[columns].mean()
        for _, rows in parts
    ]
    panel_count = len(parts) * len(columns)
    width = 5.5 if panel_count == 1 else 4
    column_count = len(columns) if len(parts) > 1 and len(columns) > 1 else 3
    with create_figure(panel_count, width, column_count=column_count, ax=ax) as (figure, panels):
        for index, column in enumerate(columns):
            grids = [mean[column].unstack("layer") for mean in means]
            title = "induction" if column == "score" else column
            if difference:
                title = f"{column}, valid − invalid"
            elif column == "energy":
                grids = [pd.DataFrame(np.log10(grid.where(grid > 0))) for grid in grids]
                title = "log10 energy"
            center = 0 if difference or column in _SIGNED_COLUMNS else None
            column_panels = panels[index :: len(columns)]
            for axes, (name, _), grid in zip(column_panels, parts, grids, strict=True):
                draw_heatmap(axes, grid, f"{name}\n{title}".lstrip(), center, pd.concat(grids))
    return figure


def plot_spectrum(
    spectrum: "Spectrum", tokens: Sequence[str] | None = None, *, ax: PlotAxes = None
) -> Figure:
    """Plot a graph's weights, Fiedler vector and eigenvalues, and each mode's share of energy.

    Args:
        spectrum: The result of `Lens.spectrum` or `spectrum`, or a batch of one.
        tokens: Labels for the graph's tokens. A spectrum from a `Lens` has its own.
        ax: Four `Axes`, or one to split among the panels.
    """
    tensors = spectrum.eigenvalues, spectrum.energies, spectrum.weights, spectrum.fiedler_vector
    eigenvalues, energies, weights, fiedler = (t.detach().cpu().numpy().squeeze() for t in tensors)
    if eigenvalues.ndim != 1:
        shape = list(spectrum.eigenvalues.shape[:-1])
        raise ValueError(f"spectrum has the batch shape {shape}; plot one graph at a time")
    size = len(eigenvalues)
    if tokens is None:
        tokens = getattr(spectrum, "tokens", None)
    if tokens is not None and len(tokens) != size:
        raise ValueError(f"tokens has {len(tokens)} entries, but the graph has {size} tokens")
    first = getattr(spectrum, "first_position", 0)
    cutoff = getattr(spectrum, "first_high_mode", None)

    with create_figure(4, 5.4, 3.9, 2, ax) as (figure, (graph, vector, modes, energy)):
        image = graph.imshow(weights, norm=PowerNorm(_WEIGHT_GAMMA), cmap="magma_r", aspect="auto")
        figure.colorbar(image, ax=graph)
        graph.set(title="graph weights", xlabel="token", ylabel="token")
        vector.plot(fiedler, ".-", color=VALID_COLOR)
        draw_reference_line(vector)
        vector.set(title="Fiedler vector", xlabel="token")
        if tokens is not None:
            for axis in graph.xaxis, graph.yaxis, vector.xaxis:
                set_token_ticks(axis, tokens, range(first, first + size), _MAX_GRAPH_TICKS)

        modes.plot(eigenvalues, ".", color=VALID_COLOR)
        if eigenvalues[-1] > _MAX_LINEAR_EIGENVALUE:  # the sink's eigenvalue grows with the text
            modes.set_yscale("symlog", linthresh=1)
            modes.yaxis.set_major_formatter("{x:g}")
        modes.set(title=f"eigenvalues (Fiedler value {eigenvalues[1]:.3g})", xlabel="mode")
        fractions = energies / (energies.sum() or 1)
        energy.plot(np.log10(fractions.clip(_MIN_PLOTTED_ENERGY)), ".", color=VALID_COLOR)
        energy.set(title="log10 fraction of energy", xlabel="mode")
        for axes in modes, energy:
            set_integer_ticks(axes)
            if cutoff is not None:
                axes.axvline(cutoff - 0.5, c=NEUTRAL_COLOR, ls="--", lw=0.8, label="hfer's cutoff")
        if cutoff is not None:
            modes.legend(loc="upper left")
    return figure


def set_length_title(axes: Axes, title: str, lengths: pd.Series) -> None:
    """Title a plot of token counts or, if they are all equal, say why it shows nothing."""
    note = f"every text has {lengths.max()} tokens,\nso length explains no difference"
    axes.set_title(title if lengths.nunique() > 1 else note)


def _plot_sites(table: pd.DataFrame, columns: list[str], ax: PlotAxes) -> Figure:
    """Plot patching results that are by whole layer or by position."""
    heatmaps = list(product(split_concatenated(table), columns))
    with create_figure(len(heatmaps), 9.0, 3.6, column_count=1, ax=ax) as (figure, panels):
        for axes, ((name, rows), column) in zip(panels, heatmaps, strict=True):
            keys = list(rows.filter(["layer", "head", "position"]).dropna(axis=1, how="all"))
            title = f"{name}\n{column}".lstrip()
            if "position" not in keys:
                draw_heatmap(axes, rows.set_index("layer")[[column]].T, title, 0, table[[column]])
                axes.set(yticks=[], ylabel="")
                continue
            grid = rows.pivot_table(column, keys[:-1], "position", dropna=False)
            if has_names := not pd.api.types.is_numeric_dtype(grid.columns):
                grid = grid[rows["position"].unique()]
            if "head" in keys:
                strongest = grid.abs().max(axis=1).nlargest(_MAX_HEADS_BY_POSITION).index
                grid = grid.loc[strongest.sort_values()]
                heads = [str(Head(*site)) for site in grid.index]
                grid.index = pd.Index(heads, name="strongest heads")
            draw_heatmap(axes, grid, title, 0, table[[column]])
            if not has_names:
                tokens = rows.groupby("position")["token"].first()
                set_token_ticks(axes.xaxis, tokens.tolist(), tokens.index.tolist())
    return figure


def _draw_curves(axes: Axes, metric: str, subsets: list[Subset], bands: list[Band]) -> None:
    # Earlier curves are wider, so that they stay visible under later ones.
    widths = np.linspace(1.3, 2.8, len(subsets))[::-1]
    for subset, (low, center, high, _), width in zip(subsets, bands, widths, strict=True):
        style = {"linestyle": subset.line_style, "linewidth": width, "markersize": 4 * width}
        axes.plot(center[metric], marker=".", color=subset.color, **style)
        bounds = low[metric], high[metric]
        axes.fill_between(center.index, *bounds, color=subset.color, alpha=0.2, lw=0)
    axes.set(title=metric, xlabel="layer")
    set_integer_ticks(axes)


def _draw_lengths(axes: Axes, subsets: list[Subset]) -> None:
    lengths = [subset.rows.drop_duplicates("id")["n_tokens"] for subset in subsets]
    bins = np.histogram_bin_edges(np.concatenate(lengths), _LENGTH_BIN_COUNT).tolist()
    for subset, values in zip(subsets, lengths, strict=True):
        axes.hist(values, bins, color=subset.color, alpha=0.5)
    axes.set(xlabel="tokens", ylabel="texts")
    set_length_title(axes, "the control: length", pd.concat(lengths))
    set_integer_ticks(axes)


def _resolve_columns(
    table: pd.DataFrame, requested: ColumnNames | None, defaults: Sequence[str]
) -> list[str]:
    names = _to_list(requested) or [name for name in defaults if name in table] or defaults[:1]
    return [require_column(table.columns, name) for name in names]


def _to_list(names: ColumnNames | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
