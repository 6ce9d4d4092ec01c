"""`classify_heads` against patterns solved by hand, plain transformers and real models."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from matplotlib.figure import Figure
from scipy.sparse.csgraph import laplacian

import spectral_lens as sl
from experiments.head_types import compare_with_detector
from spectral_lens.causal.head_scores import sample_repeated_tokens
from tests import reference

PERIOD = 10
TYPES = ["induction", "duplicate_token", "previous_token", "self", "sink", "other"]


@pytest.fixture(scope="module")
def ideal_heads(lens):
    """Layer 0 and half of layer 1 have one head of each type, after a BOS token."""
    positions = torch.arange(2 * PERIOD + 1)
    is_repeat = positions > PERIOD
    targets = [is_repeat * (positions - lag) for lag in (PERIOD - 1, PERIOD)]
    targets += [positions - 1, positions, 0 * positions, positions - 2, positions, positions]
    patterns = torch.eye(len(positions))[torch.stack(targets).clamp_min(0)].view(2, 1, 4, 21, 21)
    hooks = [
        (f"blocks.{layer}.attn.hook_pattern", lambda _, hook: patterns[hook.layer()])
        for layer in (0, 1)
    ]
    with lens.model.hooks(hooks):
        return sl.classify_heads(lens, sequences=2, length=PERIOD)


def test_ideal_heads_get_their_types_and_zero_distances(ideal_heads):
    heads = ideal_heads.head(6)
    assert heads["type"].tolist() == TYPES
    scores = heads[["score", "duplicate_token", "previous_token", "self", "sink"]]
    np.testing.assert_allclose(scores, np.eye(6, 5), atol=1e-6)
    # Two of the induction head's edges share a token, which gives the eigenvalues 0.5 and 1.5.
    np.testing.assert_allclose(heads["matching_distance"][:5], [0.05, 0, 0.45, 0.5, 0.5], atol=1e-6)
    assert heads["path_distance"][2] < 1e-6 and heads["path_distance"][:2].min() > 0.4


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gpt_oss", "qwen3_5_text"])
def test_chunked_scores_and_spectra_equal_the_reference(
    make_model_directory, force_chunk_size, family
):
    directory = make_model_directory(family)
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    force_chunk_size(4)
    heads = sl.classify_heads(lens, sequences=1, length=PERIOD)
    (ids,), period = sample_repeated_tokens(lens.runner, 1, PERIOD, 0)
    assert period == {"mistral": 3, "gpt_oss": 8}.get(family, PERIOD)  # within the window
    assert len(ids) == 2 * period + (family in ("llama", "mistral"))
    patterns, _ = reference.capture_activations(reference.load_model(directory)[0], ids.tolist())
    assert len(heads) == 4 * sum(pattern is not None for pattern in patterns)
    queries = np.arange(len(ids) - period, len(ids))
    for row in heads.to_dict("records"):
        pattern = patterns[row["layer"]][row["head"]]
        expected = scipy.linalg.eigvalsh(laplacian((pattern + pattern.T)[1:, 1:] / 2))
        np.testing.assert_allclose(row["eigenvalues"], expected, atol=1e-4)
        learned_sink = 1 - pattern[queries].sum(1)
        assert row["sink"] == pytest.approx((pattern[queries, 0] + learned_sink).mean(), abs=1e-4)
        assert row["score"] == pytest.approx(
            pattern[queries, queries - period + 1].mean(), abs=1e-4
        )
    scores = sl.induction_scores(lens, sequences=1, length=PERIOD)
    pd.testing.assert_frame_equal(scores, heads[scores.columns])


@pytest.mark.parametrize(
    ("overrides", "expected"), [({"vocab_size": 12}, 10), ({"max_position_embeddings": 12}, 5)]
)
def test_tokens_are_distinct_and_fit_a_small_model(make_model_directory, overrides, expected):
    lens = sl.Lens.from_pretrained(make_model_directory(**overrides), device="cpu")
    tokens, period = sample_repeated_tokens(lens.runner, 20, 50, 0)
    assert period == expected
    assert all(len(set(row) - {0, 1}) == period for row in tokens)  # 0 and 1 are special
    assert len(sl.classify_heads(lens, sequences=1)["eigenvalues"][0]) == 2 * period


def test_a_length_that_confuses_two_types_is_rejected(lens):
    with pytest.raises(ValueError, match="length=2 must be at least 3"):
        sl.classify_heads(lens, length=2)


def test_spectra_of_a_saved_table_are_drawn_in_the_given_axes(ideal_heads, tmp_path):
    for name in "heads.parquet", "heads.csv":
        sl.write_table(ideal_heads, tmp_path / name)
    heads, ax = pd.read_parquet(tmp_path / "heads.parquet"), Figure().add_subplot()
    assert sl.plot_spectra(heads.query("type == 'previous_token'").head(1), ax=ax) is ax.figure
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert labels == ["L0H2 previous_token", "matching", "path"]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), ax.lines[2].get_xydata(), atol=1e-6)
    for invalid in heads[:0], pd.read_csv(tmp_path / "heads.csv"), heads[["layer", "head", "type"]]:
        with pytest.raises(ValueError, match="eigenvalues"):
            sl.plot_spectra(invalid)


def test_the_report_counts_and_lists_the_types(ideal_heads, tmp_path):
    sl.write_report(ideal_heads.head(6), tmp_path / "heads.html")
    page = (tmp_path / "heads.html").read_text("utf-8")
    assert "1 induction, 1 previous_token, 1 duplicate_token, 1 self, 1 sink, 1 other" in page
    assert [name for name in TYPES if f">{name}</td>" in page] == TYPES[:4]


@pytest.mark.downloads
def test_types_agree_with_the_head_detector_of_transformer_lens():
    lens = sl.Lens.from_pretrained("distilbert/distilgpt2", device="cpu")
    for row in compare_with_detector(lens, sequences=2):
        assert row["both"] >= max(1, row["ours"] - 1, row["detector"] - 1), row
        assert row["AUC for the detector's"] > 0.95, row
