"""The reports and figures of explanations, comparisons and trajectories."""

import math
from typing import get_args

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from spectral_lens.config import Graph, GraphName
from spectral_lens.explain.results import Comparison, Explanation, Trajectory
from spectral_lens.identifiers import Feature
from spectral_lens.provenance import Metadata, get_metadata
from spectral_lens.report.figures import (
    INVALID_COLOR,
    NEUTRAL_COLOR,
    VALID_COLOR,
    create_figure,
    draw_reference_line,
    format_label,
    set_token_ticks,
)
from spectral_lens.report.html import Page, Section
from spectral_lens.report.tables import format_table
from spectral_lens.report.viewer import View
from spectral_lens.results import PlotAxes

_WIDTH = 10.0
_HEIGHT = 3.2
_LINE_HEIGHT = 0.25
_MAX_LINE_TICKS = 30
_MAX_LINE_CHARACTERS = 60


def build_explanation_report(result: Explanation) -> View | Page:
    """Build the interactive view or, without its data, tables of the largest contributions."""
    sections = [_build_top_section("Largest contributions", result.tokens, "contribution")]
    if result.edges is not None:
        sections.append(_build_top_section("Largest edges", result.edges, "contribution"))
    page = Page(
        title=f"What contributes to {result.feature}?",
        subtitle=[*_describe_provenance(result.record), f"{len(result.pieces)} tokens"],
        summary=result.summary,
        notes=result.notes,
        sections=sections,
    )
    return View(page, [result]) if result.atlas else page


def build_comparison_report(result: Comparison) -> View | Page:
    page = Page(
        title=f"Where do the twins differ in {result.valid.feature}?",
        subtitle=_describe_provenance(result.valid.record),
        summary=result.summary,
        notes=result.notes,
        sections=[_build_top_section("Largest differences", result.tokens, "difference")],
    )
    texts = result.valid, result.twin
    return View(page, texts, result.matches) if all(text.atlas for text in texts) else page


def build_trajectory_page(result: Trajectory) -> Page:
    values = result[result.feature.metric]
    changes = result.assign(change=values.diff()).iloc[1:]
    return Page(
        title=f"{result.feature} along the text",
        subtitle=[*_describe_provenance(get_metadata(result)), f"{len(result)} prefixes"],
        summary=f"It goes from {values.iloc[0]:.4g} to {values.iloc[-1]:.4g}.",
        sections=[
            Section("Each prefix", "Length alone moves every diagnostic.", plot_trajectory(result)),
            _build_top_section("Largest changes", changes, "change", row_count=5),
        ],
    )


def plot_explanation(result: Explanation, ax: PlotAxes = None) -> Figure:
    return _plot_token_bars(result.tokens, "contribution", result.feature, ax)


def plot_comparison(result: Comparison, ax: PlotAxes = None) -> Figure:
    return _plot_token_bars(result.tokens, "difference", result.valid.feature, ax)


def _plot_token_bars(tokens: pd.DataFrame, column: str, feature: Feature, ax: PlotAxes) -> Figure:
    """Plot `column` as a bar per token. Where twins differ, the tick shows both tokens."""
    labels = tokens["token"].fillna("")
    values = tokens[column].to_numpy(float)
    with create_figure(1, _WIDTH, _HEIGHT, ax=ax) as (figure, (axes,)):
        axes.bar(range(len(values)), values, color=np.where(values < 0, INVALID_COLOR, VALID_COLOR))
        draw_reference_line(axes)
        axes.margins(x=0.005)
        axes.set(title=f"{feature}, by token", ylabel=column)
        if "changed" in tokens:
            labels = labels.mask(tokens["changed"], labels + " →" + tokens["twin_token"].fillna(""))
            axes.set_ylabel("valid − twin")
            for index in np.flatnonzero(tokens["changed"]):
                axes.axvspan(index - 0.5, index + 0.5, color=NEUTRAL_COLOR, alpha=0.15, lw=0)
        set_token_ticks(axes.xaxis, labels.tolist(), tokens["position"].ffill().fillna(0).tolist())
    return figure


def plot_trajectory(result: Trajectory, ax: PlotAxes = None) -> Figure:
    metric = result.feature.metric
    values = result[metric].to_numpy()
    if "token" in result:
        with create_figure(1, _WIDTH, _HEIGHT, ax=ax) as (figure, (axes,)):
            axes.plot(values, ".-", color=VALID_COLOR)
            set_token_ticks(axes.xaxis, result["token"].tolist(), result["position"].tolist())
            axes.margins(x=0.01)
            axes.grid(axis="x", alpha=0.15)
            axes.set(title=f"{result.feature} up to each token", ylabel=metric)
        return figure
    ticks = range(0, len(result), math.ceil(len(result) / _MAX_LINE_TICKS))
    labels = [format_label(result["text"].iloc[row], _MAX_LINE_CHARACTERS) for row in ticks]
    with create_figure(1, _WIDTH, 1 + _LINE_HEIGHT * len(ticks), ax=ax) as (figure, (axes,)):
        axes.plot(values, range(len(result)), "o-", color=VALID_COLOR)
        axes.set_yticks(ticks, labels, parse_math=False)
        axes.grid(axis="y", alpha=0.15)
        axes.set(title=f"{result.feature} up to each line", xlabel=metric, ylim=(len(result), -1))
    return figure


def _describe_provenance(record: Metadata) -> list[str]:
    names = {Graph.named(name): f"{name} graph" for name in get_args(GraphName)}
    items = [record["model"], record["dtype"], names.get(Graph(**record["graph"]), "custom graph")]
    modes = [intervention["mode"] for intervention in record["ablated"]]
    items += dict.fromkeys(
        "frequencies filtered" if m == "filter" else "with ablation" for m in modes
    )
    if record["hooks"]:
        items.append("your hooks attached")
    return items


def _build_top_section(title: str, rows: pd.DataFrame, column: str, row_count: int = 10) -> Section:
    """Tabulate the `row_count` rows with the largest absolute value of `column`."""
    rows = rows.replace("", "(rest of a character)")
    table = format_table(rows.loc[rows[column].abs().nlargest(row_count).index])
    return Section(title, table=table.map(format_label, max_length=_MAX_LINE_CHARACTERS))
