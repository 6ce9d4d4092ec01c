from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import spectral_lens as sl
from spectral_lens.report.figures import render_figure

MATHTEXT = "$\\frac{$"


@pytest.fixture(scope="module")
def table(lens, sample):
    return lens.analyze(sample[:24], per_head=True, metrics="hfer")


def get_image(figure):
    return figure.axes[0].images[0]


def get_legend_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def compute_differences(rows):
    means = rows.pivot_table("hfer", "group", "label")
    return means[True] - means[False]


def test_plots_show_the_table_values(table):
    image = get_image(sl.plot_heads(table, "hfer")).get_array()
    assert image[3, 1] == pytest.approx(table.query("layer == 1 and head == 3")["hfer"].mean())
    curves = sl.plot_layers(table, "hfer")
    valid = table.query("label and layer == 2").groupby("id")["hfer"].mean().median()
    assert curves.axes[0].lines[0].get_ydata()[2] == pytest.approx(valid)
    assert get_legend_labels(curves) == ["valid (12)", "invalid (12)"]


def test_paired_differences_have_the_t_interval_and_none_from_too_few_pairs(table):
    differences = compute_differences(table.query("layer == 1"))
    axes = sl.plot_layers(table.sample(frac=1, random_state=0), paired=True).axes[0]
    assert axes.lines[0].get_ydata()[1] == pytest.approx(differences.mean(), abs=1e-7)
    outline = axes.collections[0].get_paths()[0].vertices
    band = np.unique(outline[outline[:, 0] == 1, 1])
    assert band == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval(), abs=1e-7)

    few = table[table["group"].isin(table["group"].unique()[:9])]
    assert not sl.plot_layers(few, paired=True).axes[0].collections[0].get_paths()
    with pytest.raises(ValueError, match="share a `pair` or a `group`"):
        sl.plot_layers(table.drop(columns=["group", "pair"], errors="ignore"), paired=True)


def test_heads_differ_between_labels_on_a_centered_scale(table):
    image = get_image(sl.plot_heads(table, difference=True))
    expected = compute_differences(table.query("layer == 2 and head == 1")).mean()
    assert image.get_array()[1, 2] == pytest.approx(expected, abs=1e-7)
    assert image.norm.vmin == -image.norm.vmax
    with pytest.raises(ValueError, match="both valid and invalid"):
        sl.plot_heads(table.query("label"), difference=True)


def test_two_models_are_never_averaged(table):
    other = table.assign(hfer=table["hfer"] + 1)
    for plot in sl.plot_layers, sl.plot_heads:
        with pytest.raises(ValueError, match="two models' tables"):
            plot(pd.concat([table, other]))
    both = pd.concat([table.assign(model="a"), other.assign(model=MATHTEXT)])
    assert len(sl.plot_layers(both).axes[0].lines) == 4
    figure = sl.plot_layers(both, by="model")
    higher, lower = (line.get_ydata() for line in figure.axes[0].lines)
    assert higher - lower == pytest.approx([1, 1, 1])
    assert get_legend_labels(figure) == [f"{MATHTEXT} (24)", "a (24)"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def get_panels(figure):
    return {axes.get_title(): axes.images[0] for axes in figure.axes if axes.images}


def test_concatenated_head_scores_get_a_panel_each(lens, make_model_directory):
    deeper = sl.Lens.from_pretrained(make_model_directory(num_hidden_layers=4), device="cpu")
    scores = [sl.induction_scores(model, sequences=2) for model in (lens, deeper)]
    named = pd.concat([scores[0].assign(model="a"), scores[1].assign(model=MATHTEXT)])
    for concatenated, names in [
        (pd.concat(scores, ignore_index=True), ["table 1", "table 2"]),
        (pd.concat(scores, keys=["a", "b"]), ["a", "b"]),
        (named.sort_values("score"), ["a", MATHTEXT]),
    ]:
        panels = get_panels(sl.plot_heads(concatenated))
        assert len(panels) == 6
        images = [panels[f"{name}\ninduction"] for name in names]
        assert images[0].get_clim() == images[1].get_clim()
        for image, expected in zip(images, scores, strict=True):
            np.testing.assert_allclose(image.get_array().T.ravel(), expected["score"])
    with pytest.raises(ValueError, match="`model` column"):
        sl.plot_heads(pd.concat(scores).sort_values("score"))


def test_concatenated_patches_and_tables_get_a_panel_each(table):
    layers = pd.DataFrame({"layer": [0, 1], "head": None, "recovered": [0.1, 0.2]})
    for effects in layers, layers.assign(position=0, token="a"):
        concatenated = pd.concat([effects, effects.assign(recovered=[0.5, 0.6])])
        images = get_panels(sl.plot_heads(concatenated)).values()
        assert [image.get_array().ravel().tolist() for image in images] == [[0.1, 0.2], [0.5, 0.6]]
    both = pd.concat([table.assign(model="a"), table.assign(model="b", hfer=table["hfer"] + 1)])
    lower, higher = (image.get_array() for image in get_panels(sl.plot_heads(both)).values())
    np.testing.assert_allclose(higher - lower, 1, atol=1e-6)


def test_curves_are_grouped_by_any_column(table):
    numbered = table.assign(size=pd.factorize(table["id"])[0], kind=None)
    numbered.loc[numbered["size"] < 4, "kind"] = "early"
    quartiles = get_legend_labels(sl.plot_layers(numbered, by="size"))
    assert [name[-3:] for name in quartiles] == ["(6)"] * 4
    assert get_legend_labels(sl.plot_layers(numbered, by="kind")) == ["early (4)", "no kind (20)"]
    with pytest.raises(ValueError, match="24 curves"):
        sl.plot_layers(table, by="id")


@pytest.mark.parametrize("site", ["head", "mlp"])
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.slow
def test_patches_are_drawn_on_a_centered_scale(lens, sample, site, by_position):
    options = {"site": site, "by_position": by_position, "method": "attribution"}
    effects = sl.patch(lens, sample[:2], "energy@1", **options)
    image = get_image(sl.plot_heads(effects))
    assert image.norm.vmax == -image.norm.vmin == pytest.approx(effects["recovered"].abs().max())
    assert image.get_array().count() == effects["recovered"].count()


@pytest.mark.slow
def test_spectrum_axes_are_labelled_with_tokens(lens):
    spectrum = lens.spectrum(MATHTEXT + "\n", -1, prompt="Q: ", graph="response")
    figure = sl.plot_spectrum(spectrum)
    assert "".join(label.get_text() for label in figure.axes[0].get_yticklabels()) == MATHTEXT + "↵"
    assert render_figure(figure).startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_batch_of_one_that_needs_gradients_is_plotted():
    pattern = torch.rand(1, 3, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    spectrum = sl.spectrum(pattern, torch.eye(3)[None])
    figure = sl.plot_spectrum(spectrum, ["a", MATHTEXT, "c"])
    assert get_image(figure).get_array().tolist() == spectrum.weights[0].tolist()
    assert render_figure(figure).startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="one graph at a time"):
        sl.plot_spectrum(sl.spectrum(pattern.expand(2, 3, 3), torch.eye(3)))


@pytest.mark.slow
def test_report_of_pairs_shows_paired_differences(table):
    assert "Paired differences by layer" in [
        section.title for section in sl.evaluate(table).build_report().sections
    ]


def test_plots_draw_in_the_given_axes(table):
    figure = Figure()
    left, middle, right = figure.subplots(1, 3)
    renamed = table.rename(columns={"hfer": MATHTEXT})
    left.axhline(0.5, color="red")
    assert sl.plot_layers(renamed, MATHTEXT, ax=left) is figure
    curve = sl.plot_layers(table).axes[0].lines[0]
    assert left.lines[1].get_ydata().tolist() == curve.get_ydata().tolist()
    assert left.get_legend().legend_handles[0].get_color() == curve.get_color()
    assert sl.plot_heads(renamed, [MATHTEXT, "n_tokens"], ax=[middle, right]) is figure
    assert (middle.get_title(), right.get_title()) == (MATHTEXT, "n_tokens")
    assert render_figure(figure).startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="ax has 2 Axes, but this plot has 1 panels"):
        sl.plot_heads(table, ax=[left, right])
    with pytest.raises(ValueError, match="ax must be a matplotlib Axes"):
        sl.plot_heads(table, ax=figure)


@pytest.mark.slow
def test_one_axes_is_split_among_the_panels_of_any_plot(lens, table):
    plots = [
        partial(sl.plot_spectrum, lens.spectrum("abc", 0)),
        sl.evaluate(table).plot,
        sl.Verifier.load(Path(__file__).parents[1] / "release" / "v2" / "linear.json").plot,
        lens.explain("abc", "hfer@0", view=False).plot,
        lens.compare("abc", "abd", "hfer@0", view=False).plot,
        lens.trajectory("abc", "hfer@0").plot,
        lens.trajectory("a\nbc", "hfer@0", by="line").plot,
    ]
    for plot in plots:
        figure = Figure()
        left, right = figure.subplots(1, 2)
        assert plot(ax=right) is figure
        assert right.has_data() and not left.has_data()
        titles = [axes.get_title() for axes in plot().axes]
        assert [axes.get_title() for axes in figure.axes[1:]] == titles
        assert all(axes.get_position().x0 > 0.5 for axes in figure.axes[1:])


def test_features_get_a_panel_each_and_named_positions_keep_their_order():
    rows = pd.DataFrame({"layer": 0, "position": ["S1", "IO", "END"], "recovered": [0.1, 0.2, 0.3]})
    table = pd.concat([rows.assign(feature="loss"), rows.assign(feature="kl", recovered=0.5)])
    panels = get_panels(sl.plot_heads(table))
    assert list(panels) == ["loss\nrecovered", "kl\nrecovered"]
    image = panels["loss\nrecovered"]
    assert image.get_array().tolist() == [[0.1, 0.2, 0.3]]
    assert [label.get_text() for label in image.axes.get_xticklabels()] == ["S1", "IO", "END"]
