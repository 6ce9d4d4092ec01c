"""The interactive view, driven in a browser."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from spectral_lens import Graph
from spectral_lens.explain import results

pytestmark = pytest.mark.slow

PROMPT = "Q: "
TEXT = "So x = 2.\nThen x = 5."
TWIN = "So x = 2.\nThen x = 6."
MARKUP_TEXT = "</script><img src=x onerror=alert(1)>'\"{{7*7}}$x$<!--"


@pytest.fixture(scope="module")
def explanation(lens):
    return lens.explain(TEXT, "hfer@1", PROMPT)


@pytest.fixture
def open_view(browser, tmp_path):
    """Open HTML as a file, and fail on any other request, page error or console message."""
    page = browser.new_page(viewport={"width": 420, "height": 900})
    path = tmp_path / "view.html"
    errors = []
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_html(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        expect(page.locator("#headline strong").first).to_be_visible()
        return page

    yield open_html
    page.close()
    assert not errors


def read_headline_value(view):
    return float(view.locator("#headline strong").last.inner_text())


def select_options(view, **choices):
    for name, choice in choices.items():
        view.locator(f"select[name={name}]").select_option(str(choice))


def test_controls_show_the_values_of_analyze(open_view, lens, explanation):
    page = open_view(explanation.build_report().render_document())
    assert read_headline_value(page) == pytest.approx(explanation.value, rel=1e-3)
    select_options(page, metric="energy", layer=2, head=3)
    heads = lens.analyze(TEXT, True, [2], prompts=PROMPT)
    assert read_headline_value(page) == pytest.approx(heads["energy"][3], rel=1e-3)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.get_by_label("Sink").uncheck()
    page.locator(".cell", has_text="layer 0:").click()
    select_options(page, metric="entropy")
    layers = lens.analyze(TEXT, prompts=PROMPT, graph=Graph(tokens="no_sink"))
    assert read_headline_value(page) == pytest.approx(layers["entropy"][0], rel=1e-3)
    expect(page.locator(".token.excluded")).to_have_text(["<s>"])
    expect(page.locator("#spectrum")).to_contain_text(f"cutoff at {len(PROMPT + TEXT) // 2}")


def test_pointer_and_keys_show_token_contribution_and_edges(open_view, lens, explanation):
    page = open_view(explanation.build_report().render_document())
    spectrum = lens.spectrum(TEXT, 1, prompt=PROMPT)
    page.locator(".token").nth(7).hover()
    readout = page.locator("#readout")
    contribution = re.search(r"position 7 contributes (\S+),", readout.inner_text())[1]
    assert float(contribution) == pytest.approx(explanation.tokens["contribution"][7], rel=1e-2)
    heaviest = spectrum.weights.fill_diagonal_(0)[7].topk(6).indices.tolist()
    expect(readout.locator("sub")).to_have_text(list(map(str, heaviest)))
    expect(page.locator(".arcs path")).to_have_count(6)

    page.mouse.move(0, 0)
    select_options(page, color="Fiedler vector")
    page.get_by_label("Sink").focus()
    for key in "Tab", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    entry = re.search(r"position 2 .* Fiedler vector: (\S+)\.", readout.inner_text())[1]
    assert float(entry) == pytest.approx(spectrum.fiedler_vector[2].item(), rel=1e-2)


def test_views_share_a_page_and_inherit_its_theme(open_view, lens, explanation):
    comparison = lens.compare(TEXT, TWIN, "degree@2.1", PROMPT, graph="response")
    longer = lens.compare(TEXT, TEXT + "!!", "fiedler@0")
    views = "".join(
        result._repr_html_() for result in (explanation, comparison, explanation, longer)
    )
    page = open_view(f'<meta charset="utf-8"><body style="background: #111; color: #eee">{views}')
    expect(page.locator("#headline strong")).to_have_count(8)
    first, twins, duplicate, unequal = page.locator("[data-view]").all()
    select_options(first, layer=0)
    assert (
        read_headline_value(duplicate)
        == pytest.approx(explanation.value, rel=1e-3)
        != read_headline_value(first)
    )
    assert read_headline_value(twins) == pytest.approx(comparison.gap, rel=1e-2)
    expect(twins.locator(".token.changed")).to_have_text(["5", "6"])
    expect(unequal.locator(".token.changed")).to_have_text(["!", "!"])
    twins.locator(".token.changed").first.hover()
    expect(twins.locator(".token.active")).to_have_text(["5", "6"])
    expect(first.locator(".token").first).to_have_css("color", "rgb(238, 238, 238)")


def test_user_text_is_escaped(open_view, lens, explanation):
    pieces = [MARKUP_TEXT] * len(explanation.pieces)
    tokens = explanation.tokens.assign(token=MARKUP_TEXT)
    with_markup = replace(
        explanation,
        pieces=pieces,
        tokens=tokens,
        record=explanation.record | {"model": MARKUP_TEXT},
    )
    page = open_view(
        '<meta charset="utf-8">' + with_markup._repr_html_()
    )  # with no policy to rely on
    page.locator(".token").nth(3).hover()
    expect(page.locator(".token")).to_have_text(pieces)
    assert page.locator("img").count() == 0


def test_large_model_view_keeps_the_nearest_graphs(open_view, lens, monkeypatch):
    monkeypatch.setattr(results, "_MAX_VIEWER_ROWS", 7 * (1 + len(TEXT)))
    page = open_view(lens.explain(TEXT, "hfer@2.1").build_report().render_document())
    expect(page.locator(".cell")).to_have_count(7)
    select_options(page, layer=0)
    expect(page.locator("select[name=head]")).to_have_value("all")


def test_report_is_static_above_the_token_limit(lens, monkeypatch):
    monkeypatch.setattr(results, "MAX_VIEWER_TOKENS", 10)
    report = lens.explain(TEXT, "energy@1").build_report().render_document()
    assert "<script" not in report and "takes up to 10 tokens" in report


def test_explain_command_writes_the_view(run_cli, model_directory, lens, open_view):
    Path("proof.lean").write_text(TEXT)
    options = "--feature", "hfer@1", "--model", model_directory
    output = run_cli("explain", "proof.lean", "--twin", TWIN, "--out", "v.html", *options)
    comparison = lens.compare(TEXT, TWIN, "hfer@1", view=False)
    assert output.out == comparison.summary + "\n"
    page = open_view(Path("v.html").read_text("utf-8"))
    assert read_headline_value(page) == pytest.approx(comparison.gap, rel=1e-2)
    assert "contribution" in run_cli("explain", "--text", TEXT, *options).out
    assert "give one text" in run_cli("explain", *options, fails=True)
    assert "file's name" in run_cli("explain", "--text", "proof.lean", *options, fails=True)


def open_with_pieces(open_view, explanation, pieces):
    padding = ["."] * (len(explanation.pieces) - len(pieces))
    return open_view(replace(explanation, pieces=pieces + padding).build_report().render_document())


def test_split_characters_read_as_typed(open_view, explanation):
    pieces = ["<s>", "√", "", "2", " 日", "", "", "👍", "🏽", "", "e", "\u0301", "\n"]
    page = open_with_pieces(open_view, explanation, pieces)
    assert page.locator(".passage > div").first.text_content() == "<s>√2 日👍🏽e\u0301↵"
    expect(page.locator(".cluster")).to_have_text(["√", " 日", "👍🏽", "e\u0301"])
    page.locator(".token").nth(5).hover()
    expect(page.locator("#readout")).to_contain_text("日\u200e (2/3) at position 5")
    tokens = explanation.tokens.assign(contribution=explanation.tokens["position"].eq(2) * 1.0)
    assert "“√” at position 2" in replace(explanation, pieces=pieces, tokens=tokens).summary


@pytest.mark.parametrize("word", ["שלום", "سلام"])
def test_right_to_left_text_reads_as_typed(open_view, explanation, word):
    page = open_with_pieces(open_view, explanation, ["<s>", *word, " ", "1", "2", "\n", "a", "b"])
    tokens = page.locator(".token")
    x = [tokens.nth(position).bounding_box()["x"] for position in range(11)]
    assert x[0] > x[1] > x[2] > x[4] > x[7] > x[6] and x[9] < x[10]
    tokens.nth(1).focus()
    page.keyboard.press("ArrowLeft")
    expect(tokens.nth(2)).to_be_focused()


def test_pinned_token_stays_until_it_is_unpinned(open_view, explanation):
    page = open_view(explanation.build_report().render_document())
    tokens, readout = page.locator(".token"), page.locator("#readout")
    tokens.nth(7).click()
    tokens.nth(2).hover()
    select_options(page, layer=2)
    expect(readout).to_contain_text(re.compile("position 7 .*Pinned"))
    page.get_by_label("Sink").press("Escape")
    expect(page.locator(".token.active")).to_have_count(0)
    tokens.nth(3).press("Enter")
    expect(readout).to_contain_text(re.compile("position 3 .*Pinned"))
    tokens.nth(3).click()
    expect(readout).not_to_contain_text("Pinned")


def test_page_explains_the_sink_and_its_colors(open_view, explanation):
    page = open_view(explanation.build_report().render_document())
    expect(page.get_by_text("The sink is the first token")).to_be_visible()
    select_options(page, head=1, color="Fiedler vector")
    expect(page.locator("#color-key")).to_contain_text("most weakly connected")
    page.get_by_label("Sink").uncheck()
    expect(page.locator("#headline")).to_contain_text("hfer at L1H1, without the sink, is")


@pytest.mark.parametrize(
    ("sign", "low", "high"), [(1, "-1.0", "1.0 or more"), (-1, "-1.0 or less", "1.0")]
)
def test_legend_marks_the_clipped_end(open_view, explanation, sign, low, high):
    location = results.GraphLocation(1, None)
    pair = explanation.atlas[location]
    vector = np.r_[5.0 * sign, np.ones(len(explanation.pieces) - 1)]
    atlas = {location: pair._replace(with_sink=replace(pair.with_sink, fiedler_vector=vector))}
    page = open_view(replace(explanation, atlas=atlas).build_report().render_document())
    select_options(page, color="Fiedler vector")
    expect(page.locator("#low, #high")).to_have_text([low, high])


def test_head_graph_opens_without_the_sink(open_view, lens):
    explanation = lens.explain(TEXT, "hfer@1.2", graph="head")
    page = open_view(explanation.build_report().render_document())
    assert read_headline_value(page) == pytest.approx(explanation.value, rel=1e-3)
    expect(page.locator("header")).to_contain_text(re.compile("without the sink.*head graph", re.S))
