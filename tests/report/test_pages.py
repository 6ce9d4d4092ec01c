import io

import numpy as np
import pytest
from matplotlib.image import imread

import spectral_lens as sl
from spectral_lens.report.figures import create_figure, render_figure, render_panels
from tests.synthetic_tables import simulate_table

pytestmark = pytest.mark.slow

MARKUP_TEXT = "<img src=x onerror=alert(1)>$\\frac{$"


def open_report(browser, result, path, color_scheme="light"):
    sl.write_report(result, path)
    page = browser.new_page(viewport={"width": 420, "height": 800}, color_scheme=color_scheme)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 200)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def test_evaluation_report_escapes_names_and_ids(browser, tmp_path):
    table = simulate_table("planted", 0, 200, 10).rename(columns={"entropy": MARKUP_TEXT})
    result = sl.evaluate(table.assign(id=MARKUP_TEXT + table["id"].astype(str)))
    page = open_report(browser, result, tmp_path / "r.html")
    assert page.inner_text("#verdict") == result.verdict and not page.locator("img[src=x]").count()
    assert MARKUP_TEXT in page.locator("table").last.inner_text()


def test_verifier_and_step_reports_show_their_tables(browser, tmp_path, lens, separable_dataset):
    verifier = sl.calibrate(separable_dataset, lens)
    assert "length" in open_report(browser, verifier, tmp_path / "v.html").inner_text("table")
    page = open_report(
        browser,
        sl.step_scores(lens, [{"prompt": "Q: ", "text": f"first\n{MARKUP_TEXT}"}], verifier),
        tmp_path / "s.html",
    )
    assert page.locator("td.line").all_inner_texts() == ["first", MARKUP_TEXT]
    assert page.locator("tr.suspect").count() == 1


def test_study_report_shows_its_conclusion(browser, tmp_path, lens, sample):
    study = sl.ablation_study(lens, sample[:12], k=2, random_sets=2, curve_sets=1)
    assert (
        open_report(browser, study, tmp_path / "r.html").inner_text("#verdict") == study.conclusion
    )


def test_report_is_legible_on_a_dark_narrow_screen(browser, tmp_path):
    result = sl.evaluate(simulate_table("planted", 0, 100, 10).assign(n_tokens=30))
    page = open_report(browser, result, tmp_path / "r.html", "dark")
    answer = page.inner_text("#verdict strong")
    assert answer.startswith("A signal survives") and answer.endswith("features). ")
    assert imread(io.BytesIO(page.screenshot(full_page=True)))[..., :3].mean() < 0.2
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    assert len(scales) > 10 and min(scales) > 0.65
    for figure in result.plot(), result.build_report().sections[-8].figure:
        titles = [axes.get_title() for axes in figure.axes]
        assert "every text has 30 tokens,\nso length explains no difference" in titles


def test_panels_cover_the_figure():
    def count_dark_pixels(png):
        return np.count_nonzero(imread(io.BytesIO(png))[..., :3].min(-1) < 0.9)

    with create_figure(4) as (figure, panels):
        figure.colorbar(panels[1].imshow([[0, 1]]), ax=panels[1])
        panels[3].set(title="title", ylabel="label")
    counts = [count_dark_pixels(png) for png, _ in render_panels(figure)]
    assert len(counts) == 4
    assert sum(counts) == pytest.approx(count_dark_pixels(render_figure(figure)), abs=20)
    figure.suptitle("shared")
    assert len(list(render_panels(figure))) == 1
