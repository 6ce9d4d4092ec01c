"""The reports and figures of ablation studies and traces."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from spectral_lens.causal.results import Study, Trace
from spectral_lens.report.figures import (
    INVALID_COLOR,
    NEUTRAL_COLOR,
    VALID_COLOR,
    create_figure,
    draw_heatmap,
    draw_reference_line,
    set_integer_ticks,
    set_token_ticks,
)
from spectral_lens.report.html import Page, Section
from spectral_lens.report.plots import plot_heads
from spectral_lens.report.tables import format_table
from spectral_lens.results import PlotAxes

_MAX_LISTED_HEADS = 10
_PART_LABELS = {
    "signal": "the signal: by default, the residual stream after the feature's layer",
    "graph": "the graph: that layer's attention",
    "suspects": "the candidate heads, together",
    "later heads": "all heads after the feature's layer",
}


def build_study_page(study: Study) -> Page:
    record = study.record
    sets = study.conditions[study.conditions["kind"] != "random"].drop(columns="condition")
    setup = f"{record['mode']} ablation", f"{record['n_texts']} texts"
    return Page(
        title=f"Do these heads cause {study.feature}?",
        subtitle=[record["model"], record["dtype"], *setup],
        summary=study.conclusion,
        notes=[
            f"Only {study.feature} at k = {study.k} is tested. The rest is descriptive, and is not "
            "corrected for multiple comparisons.",
            f"{len(record['reference'])} other texts served as the reference.",
        ],
        sections=[
            Section("Dose response", "Bands are paired 95% intervals.", plot_dose_response(study)),
            Section(f"Every diagnostic at k = {study.k}", figure=_plot_changes(study)),
            Section("Without ablation", table=format_table(pd.DataFrame([study.baseline]))),
            Section("The sets of heads", table=format_table(sets)),
            Section("Head scores", figure=plot_heads(study.scores)),
        ],
    )


def plot_dose_response(study: Study, ax: PlotAxes = None) -> Figure:
    titles = {
        "change": f"change in {study.feature}",
        "gap_change": "change in its gap (d)",
        "matched_gap_change": "change in its gap at equal length",
        "gap_left": "fraction of the paired gap that remains",
        "repeat_loss_change": "change in loss on repeated tokens",
        "loss_change": "change in ordinary loss",
    }
    columns = [column for column in titles if column in study.conditions]
    with create_figure(len(columns), ax=ax) as (figure, panels):
        for axes, column in zip(panels, columns, strict=True):
            _draw_dose_response(axes, study.conditions, column, "target heads")
            axes.set_title(titles[column])
        panels[0].legend()
    return figure


def build_trace_page(trace: Trace) -> Page:
    caption = (
        "Paired d is the mean of clean minus corrupted, over its standard deviation between pairs. "
        "Bands are 95% intervals. Filled points are significant after correction for all of them."
    )
    sections = [Section("The gap by layer", caption, _plot_gaps(trace))]
    if trace.found:
        sections = _build_patching_sections(trace) + sections
    if trace.study is not None:
        sections = _build_ablation_sections(trace) + sections
    return Page(
        title="Which heads cause the gap between these pairs?",
        subtitle=[trace.record["model"], trace.record["dtype"], f"{trace.n_pairs} pairs"],
        summary=trace.conclusion,
        notes=[
            "Twins are minimal pairs with equal token counts, so pairing controls for length. "
            f"{len(trace.record['set_aside'])} other texts were held out. They give the means for "
            "ablation, and select the feature unless it was specified."
        ],
        sections=sections,
    )


def plot_trace(trace: Trace, ax: PlotAxes = None) -> Figure:
    panel_count = 1 + trace.found + (trace.study is not None)
    with create_figure(panel_count, 4.0, 3.3, ax=ax) as (figure, panels):
        _draw_gap(panels[0], trace, trace.feature.metric)
        panels[0].set_title(f"the twins' gap in {trace.feature.metric}")
        if trace.found:
            _draw_heads(panels[1], trace)
        if trace.study is not None:
            _draw_ablation(panels[-1], trace)
    return figure


def _plot_changes(study: Study) -> Figure:
    """Plot the target's change in every metric by layer, over the random sets' range."""
    changes = study.changes[study.changes["k"] == study.k]
    with create_figure(changes["metric"].nunique()) as (figure, panels):
        for axes, (metric, rows) in zip(panels, changes.groupby("metric", sort=False), strict=True):
            random = rows[rows["kind"] == "random"].groupby("layer")["change"].agg(["min", "max"])
            band = random.index, random["min"], random["max"]
            axes.fill_between(*band, color=NEUTRAL_COLOR, alpha=0.3, lw=0, label="random sets")
            target = rows[rows["kind"] == "target"]
            axes.plot(target["layer"], target["change"], ".-", color=VALID_COLOR, label="target")
            axes.set(title=f"change in {metric}", xlabel="layer")
            set_integer_ticks(axes)
        panels[0].legend()
    return figure


def _plot_gaps(trace: Trace) -> Figure:
    metrics = trace.gaps["metric"].unique()
    with create_figure(len(metrics), 3.4, 2.5) as (figure, panels):
        for axes, metric in zip(panels, metrics, strict=True):
            axes.sharey(panels[0])
            _draw_gap(axes, trace, metric)
            axes.set_title(metric)
    return figure


def _build_patching_sections(trace: Trace) -> list[Section]:
    heads = trace.heads.dropna(subset="recovered")
    heads = heads.loc[heads["recovered"].abs().nlargest(_MAX_LISTED_HEADS).index]
    heads = heads.rename(columns={"suspect": "candidate", "screen": "first-order estimate"})
    prefixes = ["", "behavior_"][: 1 + ("behavior_screen" in heads)]
    with create_figure(len(prefixes), 6.0, 3.8) as (head_figure, panels):
        for axes, prefix in zip(panels, prefixes, strict=True):
            _draw_heads(axes, trace, prefix)
    grid = trace.positions.pivot(index="layer", columns="position", values="recovered")
    tokens = trace.positions.groupby("position")["token"].first()
    with create_figure(1, 10.0, 3.6) as (position_figure, (axes,)):
        draw_heatmap(axes, grid, "fraction of the gap recovered, to first order", center=0)
        set_token_ticks(axes.xaxis, tokens.tolist(), tokens.index.tolist())
    return [
        Section(
            "Graph or signal",
            "Each corrupted input is run with one part patched from its clean input. A value of 1 "
            "means that the patch recovers the whole gap.",
            table=format_table(trace.parts.replace({"part": _PART_LABELS})),
        ),
        Section(
            "Patching by head",
            "Outlines mark the candidate heads, which were ablated. A dot marks a first-order "
            "estimate, which can have the wrong sign. The other heads were patched exactly, at "
            "the site in the table. The fractions need not sum to 1, since heads interact.",
            head_figure,
            format_table(heads),
        ),
        Section(
            "Patching by position",
            "All of a layer's heads at one token, from the first token that differs. The labels "
            "are the tokens of one corrupted input.",
            position_figure,
        ),
    ]


def _build_ablation_sections(trace: Trace) -> list[Section]:
    with create_figure(1, 6.0, 3.4) as (figure, (axes,)):
        _draw_ablation(axes, trace)
    sets = trace.knock_out[trace.knock_out["kind"] != "random"]
    sets = sets[["kind", "heads", *sets.filter(regex="^(gap_left|repeat_loss)")]]
    sections = [
        Section(
            "Ablation",
            "Heads' outputs are replaced by their means, as are their patterns in the feature's "
            "layer. A random set has as many heads in each layer, and may share some with the "
            "target. A rise in loss on repeated tokens shows that copying was impaired.",
            figure,
            format_table(sets.replace({"kind": {"previous_token": "previous token"}})),
        )
    ]
    if not trace.paths.empty:
        caption = (
            "The strongest previous-token head before the candidates is ablated: everywhere, and "
            "then only in their queries, keys or values."
        )
        sections.append(Section("Path ablation", caption, table=format_table(trace.paths)))
    return sections


def _draw_gap(axes: Axes, trace: Trace, metric: str) -> None:
    rows = trace.gaps[trace.gaps["metric"] == metric]
    significant = rows[rows["p"] <= 0.05]
    draw_reference_line(axes)
    bounds = rows["paired_d_low"], rows["paired_d_high"]
    axes.fill_between(rows["layer"], *bounds, color=VALID_COLOR, alpha=0.15, lw=0)
    axes.plot(rows["layer"], rows["paired_d"], "o-", color=VALID_COLOR, ms=4, mfc="white")
    axes.plot(significant["layer"], significant["paired_d"], "o", color=VALID_COLOR, ms=4)
    if metric == trace.feature.metric:
        point = trace.feature.layer, trace.gap["paired_d"]
        axes.plot(*point, "o", ms=11, mfc="none", color="black", label=str(trace.feature))
        axes.legend(loc="best")
    axes.set(xlabel="layer", ylabel="paired d")
    set_integer_ticks(axes)


def _draw_heads(axes: Axes, trace: Trace, prefix: str = "") -> None:
    heads = trace.heads.set_index(["head", "layer"])
    exact = heads[f"{prefix}recovered"].unstack()
    grid = exact.fillna(heads[f"{prefix}screen"].unstack())
    name = trace.behavior["name"] if prefix else trace.feature
    draw_heatmap(axes, grid, f"fraction of the gap in {name} recovered", center=0)
    rows, columns = exact.isna().to_numpy().nonzero()
    axes.scatter(columns, rows, 2, NEUTRAL_COLOR, lw=0)
    for layer, head in trace.suspects:
        corner = list(grid.columns).index(layer) - 0.5, head - 0.5
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, lw=1.5, color="black", clip_on=False))
    outlined = f"; outlined: {trace.record['candidates']}" if trace.suspects else ""
    axes.set_xlabel(f"layer (dots: first order{outlined})")


def _draw_ablation(axes: Axes, trace: Trace) -> None:
    # With no head ablated, the whole gap remains.
    intact = pd.DataFrame({"kind": ["previous_token", "target"], "k": 0})
    intact[["gap_left", "gap_left_low", "gap_left_high"]] = 1.0
    sets = pd.concat([intact, trace.knock_out[intact.columns]])
    draw_reference_line(axes, 1)
    _draw_dose_response(axes, sets, "gap_left", trace.record["candidates"])
    axes.set_title("the gap that remains after ablation")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="best", frameon=True, edgecolor="none", fontsize=8)


def _draw_dose_response(axes: Axes, sets: pd.DataFrame, column: str, target_label: str) -> None:
    """Draw `column` against the number of ablated heads, for the target and the control sets."""
    random = sets[sets["kind"] == "random"]
    draw_reference_line(axes)
    axes.scatter(
        random["k"], random[column], 14, NEUTRAL_COLOR, alpha=0.7, lw=0, label="random sets"
    )
    for kind, label, color in (
        ("previous_token", "previous-token heads", INVALID_COLOR),
        ("target", target_label, VALID_COLOR),
    ):
        rows = sets[sets["kind"] == kind]
        axes.plot(rows["k"], rows[column], "o-", color=color, ms=4, label=label)
        bounds = rows[f"{column}_low"], rows[f"{column}_high"]
        axes.fill_between(rows["k"], *bounds, color=color, alpha=0.15, lw=0)
    axes.set_xlabel("ablated heads")
    set_integer_ticks(axes)
