"""The reports and figures of verifiers, audits and step scores."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spectral_lens.report.figures import INVALID_COLOR, NEUTRAL_COLOR, VALID_COLOR, create_figure
from spectral_lens.report.html import Page, ScoredLine, Section
from spectral_lens.report.tables import (
    SCORER_LABELS,
    format_column_name,
    format_table,
    pivot_measures,
)
from spectral_lens.results import PlotAxes

if TYPE_CHECKING:  # `steps` imports torch, which a verifier's report must not
    from spectral_lens.verify.audit import Audit
    from spectral_lens.verify.steps import StepScores
    from spectral_lens.verify.verifier import Verifier

_MAX_DISAGREEMENTS = 50
_MAX_OPACITY = 170  # of 255, at which the text is still legible


def build_verifier_page(verifier: "Verifier") -> Page:
    table = verifier.figures
    table = table[table["labels"] == table["labels"].max()]
    return Page(
        title=f"A {verifier.method} verifier, to {verifier.purpose}",
        subtitle=[verifier.model, verifier.dtype, f"{verifier.n_texts} texts"],
        summary=verifier.verdict,
        notes=verifier.notes,
        sections=[
            Section(
                "Out of sample, with baselines on the same folds",
                "Intervals are 95%, from a bootstrap over problems.",
                plot_scorers(verifier),
                pivot_measures(table, "scorer"),
            ),
            Section(
                "Paired differences",
                "The verifier minus each other scorer.",
                table=pivot_measures(table, "scorer", "lead"),
            ),
        ],
    )


def plot_scorers(verifier: "Verifier", ax: PlotAxes = None) -> Figure:
    """Plot each scorer's most tightly controlled AUC, and any learning curves."""
    table = verifier.figures
    measure = "matched_auc"
    if verifier.purpose == "rerank":
        measure = "within_problem_auc"
    elif "matched_author_auc" in set(table["measure"]):
        measure = "matched_author_auc"
    rows = table[table["measure"] == measure]
    full_sample = rows[rows["labels"] == rows["labels"].max()].iloc[::-1]
    has_curves = rows["labels"].nunique() > 1
    with create_figure(2 if has_curves else 1, 5.4, 3.4, ax=ax) as (figure, panels):
        _draw_intervals(panels[0], full_sample["scorer"], full_sample[["value", "low", "high"]])
        panels[0].axvline(0.5, color=NEUTRAL_COLOR, ls=":")
        panels[0].set_xlabel(format_column_name(measure))
        if has_curves:
            _draw_learning_curves(panels[1], rows, format_column_name(measure))
    return figure


def build_audit_page(audit: "Audit") -> Page:
    kappas = [
        (SCORER_LABELS.get(name, name), value, audit.kappa[low], audit.kappa[f"{name}_high"])
        for name, value in audit.kappa.items()
        if (low := f"{name}_low") in audit.kappa
    ]
    kappa_table = pd.DataFrame(kappas, columns=["scorer", "kappa", "kappa_low", "kappa_high"])
    columns = ["id", "score", "valid", "label", "reason", "n_tokens"]
    disagreements = audit.disagreements.filter(columns).head(_MAX_DISAGREEMENTS)
    return Page(
        title="Where do the verifier and the labels disagree?",
        summary=audit.summary,
        sections=[
            Section(
                "Agreement with the labels",
                "Cohen's kappa is 0 by chance and at most 1. Intervals are 95%, from a bootstrap "
                "over problems.",
                table=format_table(kappa_table),
            ),
            Section(
                "By reason",
                "The AUC is of accepted texts against these. At 0.5 they score alike.",
                plot_reasons(audit),
                format_table(audit.by_reason),
            ),
            Section(
                "Disagreements",
                f"The {len(disagreements)} most confident of {len(audit.disagreements)}.",
                table=format_table(disagreements),
            ),
        ],
    )


def plot_reasons(audit: "Audit", ax: PlotAxes = None) -> Figure:
    rows = audit.by_reason.sort_values("score")
    estimates = rows[["score", "score_low", "score_high"]]
    with create_figure(1, 5.4, 3.0, ax=ax) as (figure, (axes,)):
        _draw_intervals(axes, rows["reason"].astype(str), estimates)
        axes.set_xlabel("mean probability that the text is valid")
    return figure


def build_steps_page(steps: "StepScores") -> Page:
    tokens = steps.tokens.assign(
        color=_map_scores_to_colors(steps.tokens["score"]),
        token=steps.tokens["token"].str.replace("\n", ""),
    )
    spans = {
        key: list(zip(rows["token"], rows["color"], strict=True))
        for key, rows in tokens.groupby(["id", "line"], sort=False)
    }
    outlined = "is_first_error" if "is_first_error" in steps.lines else "suspect"
    summary = (
        "Each text's lowest line is outlined, whether or not the text is wrong: it is where to "
        "look first, and not a prediction."
    )
    if outlined == "is_first_error":
        summary = (
            f"The verifier judges {steps.lines[outlined].sum()} of {len(steps.texts)} texts wrong. "
            "The likeliest first error of each is outlined."
        )
    sections = []
    for id, rows in steps.lines.groupby("id", sort=False):
        lines = [
            ScoredLine(row["line"], row["score"], row[outlined], spans[id, row["line"]])
            for row in rows.to_dict("records")
        ]
        sections.append(Section(str(id), lines=lines))
    return Page(
        title="Step scores",
        subtitle=[steps.record["model"], steps.record["dtype"]],
        summary=f"{summary} Orange tokens score low and blue ones high.",
        sections=sections,
    )


def _draw_intervals(axes: Axes, labels: pd.Series, estimates: pd.DataFrame) -> None:
    value, low, high = estimates.to_numpy(float).T
    axes.plot(value, labels, "o", color=VALID_COLOR, zorder=3)
    axes.hlines(labels, low, high, color=NEUTRAL_COLOR)
    axes.set_yticks(labels, labels, parse_math=False)


def _draw_learning_curves(axes: Axes, table: pd.DataFrame, ylabel: str) -> None:
    for scorer, rows in table.groupby("scorer", sort=False):
        rows = rows.sort_values("labels")
        axes.plot(rows["labels"].astype(str), rows["value"], ".-", label=scorer)
    axes.lines[-table["scorer"].nunique()].set(color="black", linewidth=2.5)
    axes.set(xlabel="labelled texts", ylabel=ylabel)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _map_scores_to_colors(scores: pd.Series) -> list[str]:
    deviation = scores - scores.median()
    scale = deviation.abs().quantile(0.95) or 1
    opacities = (deviation.abs() / scale).clip(upper=1) * _MAX_OPACITY
    hues = np.where(deviation < 0, INVALID_COLOR, VALID_COLOR)
    return [f"{hue}{int(opacity):02x}" for hue, opacity in zip(hues, opacities, strict=True)]
