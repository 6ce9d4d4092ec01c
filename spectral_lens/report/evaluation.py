"""The report and figures of an evaluation."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score, roc_curve

from spectral_lens.report.figures import CLASSES, NEUTRAL_COLOR, create_figure, draw_heatmap
from spectral_lens.report.html import Page, Section
from spectral_lens.report.plots import plot_layers, set_length_title
from spectral_lens.report.subsets import compute_paired_differences
from spectral_lens.report.tables import SCORER_LABELS, format_table, pivot_measures
from spectral_lens.results import PlotAxes
from spectral_lens.stats.evaluation import Evaluation

_PAGE_WIDTH = 10.8
_MAX_PLOTTED_METRICS = 8
_ROC_COLORS = {
    "paper": "black",
    "after_length": "#009e73",
    "length": NEUTRAL_COLOR,
    "counts": "#e69f00",
    "author": "#cc79a7",
    "vote": "#56b4e9",
}


def build_evaluation_page(result: Evaluation) -> Page:
    headline = result.headline.replace({"scorer": SCORER_LABELS})
    sample = f"{len(result.texts)} texts, {result.texts['valid'].sum()} valid"
    sections = [
        Section(
            "Out of sample, with model-free baselines",
            "Nested cross-validation that never splits a problem, with 95% intervals from a "
            "bootstrap over problems. Matched AUC compares only texts in the same decile of "
            "length. Balanced accuracy weights both classes equally.",
            table=pivot_measures(headline, "scorer"),
        ),
        Section(
            "The paper's rule minus each other scorer",
            "Paired differences. One whose interval contains 0 is not significant.",
            table=pivot_measures(headline, "scorer", "lead"),
        ),
        Section(f"The most accurate feature: {result.best}", figure=plot_separation(result)),
        *_build_layer_sections(result),
        Section("Effect sizes", "Blue means higher in valid texts.", _plot_effect_sizes(result)),
    ]
    tables = [
        (
            "Top features",
            "The five best by AUC, then by z beyond length. Only the p beyond length is "
            "corrected for both size and the search over features.",
            _select_top_features(result.features),
        ),
        ("The paper's other protocols", "Out of sample.", result.protocols),
        ("Strata", "Out-of-fold accuracy, and the best feature's d.", result.strata),
        ("Threshold sensitivity", "In-sample.", result.sensitivity),
        (f"Metric correlations at layer {result.best.layer}", "", result.correlations),
        (
            "Worst-classified texts",
            "Out-of-fold predictions of the paper's rule. The margin is the distance from the "
            "decision threshold, in standard deviations.",
            _select_worst_errors(result.texts),
        ),
    ]
    sections += [Section(title, text, table=format_table(table)) for title, text, table in tables]
    return Page(
        title="Is there a spectral signature?",
        subtitle=[result.record.get("model"), result.record.get("dtype"), sample],
        summary=result.verdict,
        notes=[*filter(None, [result.next_step]), *result.notes],
        sections=sections,
    )


def plot_separation(result: Evaluation, ax: PlotAxes = None) -> Figure:
    texts = result.texts
    name = str(result.best)
    feature = result.data.get_columns([result.best])[:, 0]
    bins = np.histogram_bin_edges(feature, 30).tolist()
    with create_figure(3, height=3.2, ax=ax) as (figure, (density, scatter, roc)):
        for value, label, color in CLASSES:
            rows = texts["valid"] == value
            density.hist(feature[rows], bins, density=True, color=color, alpha=0.5, label=label)
            scatter.scatter(texts["n_tokens"][rows], feature[rows], 8, color, alpha=0.5, lw=0)
        density.set(title="class densities", xlabel=name)
        density.legend()
        scatter.set(xlabel="tokens", ylabel=name)
        set_length_title(scatter, "the feature against length", texts["n_tokens"])
        for scorer in texts.filter(list(_ROC_COLORS)):
            label = f"{SCORER_LABELS[scorer]} ({roc_auc_score(texts['valid'], texts[scorer]):.2f})"
            curve = roc_curve(texts["valid"], texts[scorer])[:2]
            roc.plot(*curve, color=_ROC_COLORS[scorer], label=label)
        roc.plot([0, 1], [0, 1], ":", color=NEUTRAL_COLOR)
        roc.set(title="out-of-fold ROC (AUC)", xlabel="false positive rate")
        roc.set_ylabel("true positive rate (valid accepted)")
        roc.legend(loc="lower right", fontsize="x-small", handlelength=1)
    return figure


def _plot_effect_sizes(result: Evaluation) -> Figure:
    features = result.features
    heatmaps = [
        ("cohens_d", "Cohen's d", result.best),
        ("z_beyond_length", "z beyond length", result.strongest),
    ]
    if "paired_d" in features:
        heatmaps.append(("paired_d", "paired d", result.strongest))
    with create_figure(len(heatmaps), _PAGE_WIDTH / len(heatmaps), 2.8) as (figure, panels):
        for axes, (column, title, best) in zip(panels, heatmaps, strict=True):
            if "head" in features:
                rows = features[features["metric"] == best.metric]
                grid = rows.pivot_table(column, "head", "layer", dropna=False)
                title = f"{title}, {best.metric}"
            else:
                grid = features.pivot_table(column, "metric", "layer", dropna=False)
            draw_heatmap(axes, grid.replace([np.inf, -np.inf], np.nan), title, center=0)
    return figure


def _build_layer_sections(result: Evaluation) -> list[Section]:
    """Plot the evaluated features by layer, with heads averaged."""
    data = result.data
    names = pd.MultiIndex.from_tuples([name[:2] for name in data.names], names=["metric", "layer"])
    means = pd.DataFrame(data.values.T, names).groupby(level=[0, 1], sort=False).mean()
    table = means.rename_axis(columns="id").T.stack("layer", future_stack=True).reset_index()
    texts = data.texts.filter(["n_tokens", "group", "pair"]).reset_index(drop=True)
    table = table.join(texts.assign(label=result.texts["valid"].to_numpy()), on="id")
    metrics = [str(metric) for metric in names.unique("metric")[:_MAX_PLOTTED_METRICS]]

    curves = Section("Layer curves", "Medians and quartiles.", plot_layers(table, metrics))
    is_paired = "paired_d" in result.features
    if not is_paired or compute_paired_differences(table, metrics, ["layer"]).empty:
        return [curves]
    caption = (
        "Valid minus invalid within each pair or problem, with 95% intervals. Pairing shows "
        "differences that are too small to separate the curves below. It does not control for "
        "length, nor for the search over layers."
    )
    figure = plot_layers(table, metrics, paired=True)
    return [Section("Paired differences by layer", caption, figure), curves]


def _select_top_features(features: pd.DataFrame) -> pd.DataFrame:
    by_auc = features["auc"].nlargest(5).index
    by_z = features["z_beyond_length"].abs().nlargest(5).index
    top = features.loc[by_auc.append(by_z).unique()]
    top = top.drop(columns=["threshold", "valid_is_higher", "p_welch", "paired_d"], errors="ignore")
    return top.dropna(axis=1, how="all").rename(columns={"accuracy": "in-sample accuracy"})


def _select_worst_errors(texts: pd.DataFrame) -> pd.DataFrame:
    margin = texts["margin"].where(texts["valid"], -texts["margin"])
    errors = texts.assign(margin=margin)[margin < 0]
    return errors.nsmallest(10, "margin")[["id", "valid", "n_tokens", "margin"]]
