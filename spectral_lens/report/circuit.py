"""The report and the figure of a circuit."""

import re

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from spectral_lens.causal.circuit import FAITHFUL_RANGE, Circuit
from spectral_lens.report.figures import NEUTRAL_COLOR, PALETTE, VALID_COLOR, create_figure
from spectral_lens.report.html import Page, Section
from spectral_lens.report.tables import format_table
from spectral_lens.results import PlotAxes

_MAX_DRAWN_EDGES = 60
_CURVES = ("faithfulness", "top edges", VALID_COLOR), ("random", "random edges", NEUTRAL_COLOR)
_CURVATURES = {"q": -0.12, "k": 0.12, "v": 0.04, "": -0.2}  # These separate parallel edges.
_INPUT_COLORS = {"q": PALETTE[0], "k": PALETTE[1], "v": PALETTE[2], "MLP or output": NEUTRAL_COLOR}


def build_circuit_page(circuit: Circuit) -> Page:
    record = circuit.record
    caption = (
        "An edge's width shows its score, and its color the input that it enters. A dashed edge "
        "opposes the gap. Bands are 95% intervals, and the shaded range counts as faithful."
    )
    return Page(
        title=f"Which edges carry {circuit.feature}?",
        subtitle=[record["model"], record["dtype"], record["method"]],
        summary=circuit.conclusion,
        notes=[f"The scores are from {record['n_training_pairs']} other pairs."],
        sections=[
            Section("The circuit", caption, plot_circuit(circuit)),
            Section("Faithfulness", table=format_table(circuit.faithfulness)),
            Section("The top edges", table=format_table(circuit.edges.head(_MAX_DRAWN_EDGES))),
        ],
    )


def plot_circuit(circuit: Circuit, ax: PlotAxes = None) -> Figure:
    with create_figure(2, 6.0, 5.6, ax=ax) as (figure, (graph_axes, curve_axes)):
        _draw_edges(graph_axes, circuit)
        curve = circuit.faithfulness
        curve_axes.axhspan(*FAITHFUL_RANGE, color=NEUTRAL_COLOR, alpha=0.1, lw=0)
        for name, label, color in _CURVES:
            curve_axes.plot(curve["edge_count"], curve[name], "o-", color=color, ms=4, label=label)
            bounds = curve[f"{name}_low"], curve[f"{name}_high"]
            curve_axes.fill_between(curve["edge_count"], *bounds, color=color, alpha=0.2, lw=0)
        curve_axes.set_xscale("symlog", linthresh=1)
        curve_axes.set_xticks(curve["edge_count"], curve["edge_count"].astype(str), rotation=45)
        curve_axes.set(title="faithfulness on held-out pairs", xlabel="edges", box_aspect=1)
        curve_axes.legend()
    return figure


def _draw_edges(axes: Axes, circuit: Circuit) -> None:
    """Draw the top edges upward, with a row for each layer's heads and one for each MLP."""
    edges = circuit.edges.head(min(_MAX_DRAWN_EDGES, circuit.edge_count or _MAX_DRAWN_EDGES))
    axes.set_title(f"the top {len(edges)} edges for {circuit.feature}")
    targets = edges["receiver"].map(lambda name: _list_targets(name, set(edges["sender"])))
    edges = edges.assign(node=targets).explode("node")
    names = pd.unique(edges[["sender", "node"]].stack())
    nodes = pd.DataFrame({"order": map(_get_execution_order, names)}, names).sort_values("order")
    y = nodes["order"].str[:2].rank(method="dense")
    rows = nodes.groupby(y)["order"]
    # Alternate rows are shifted, so that long edges pass beside the nodes in between.
    x = (rows.cumcount() + 0.5) / rows.transform("size") + 0.09 * (y % 3 - 1)
    max_score = edges["score"].abs().max() or 1
    for sender, receiver, score, node in edges[::-1].itertuples(index=False):
        head_input = receiver.partition(".")[2]
        style = {
            "arrowstyle": "-",
            "connectionstyle": f"arc3,rad={_CURVATURES[head_input]}",
            "color": _INPUT_COLORS.get(head_input, NEUTRAL_COLOR),
            "linewidth": 0.3 + 4 * abs(score) / max_score,
            "linestyle": "--" if score * circuit.gap["gap"] < 0 else "-",
            "alpha": 0.7,
        }
        axes.annotate("", (x[node], y[node]), (x[sender], y[sender]), arrowprops=style)
    box = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": NEUTRAL_COLOR, "lw": 0.6}
    for name in names:
        axes.text(x[name], y[name], name, ha="center", va="center", fontsize=7, bbox=box)
    handles = [Line2D([], [], color=color, label=name) for name, color in _INPUT_COLORS.items()]
    axes.legend(handles=handles, loc="upper center", ncols=4, bbox_to_anchor=(0.5, 0))
    axes.set(xlim=(-0.1, 1.1), ylim=(0.5, y.max() + 0.5))
    axes.set_axis_off()


def _list_targets(receiver: str, senders: set[str]) -> list[str]:
    """List the nodes of `receiver`. Shared keys and values enter each head among `senders`."""
    node = receiver.partition(".")[0]
    if not (match := re.fullmatch(r"(L\d+H)(\d+)-(\d+)", node)):
        return [node]
    heads = (f"{match[1]}{head}" for head in range(int(match[2]), int(match[3]) + 1))
    return [head for head in heads if head in senders] or [node]


def _get_execution_order(node: str) -> tuple[float, ...]:
    """Return the layer, then 0 for a head or 1 for an MLP, then the head's index."""
    if node in ("embed", "output"):
        return (-1 if node == "embed" else float("inf")), 0
    layer, *heads = map(int, re.findall(r"\d+", node))
    return layer, not heads, *heads
