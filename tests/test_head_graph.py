"""The signal's source and the eigenvalue metrics, against plain transformers and known graphs."""

import numpy as np
import pytest
import torch

import spectral_lens as sl
from tests import reference
from tests.assertions import assert_tables_close

TEXT = "If x + 3 = 7 then x = 4."
SOURCES = ["resid_pre", "values", "head_output"]


@pytest.fixture(scope="module")
def activations(model_directory):
    """Layer 1's pattern, and each source as `[head, token, width]`."""
    model, tokenizer = reference.load_model(model_directory)
    attention, captured = model.model.layers[1].self_attn, {}
    attention.v_proj.register_forward_hook(lambda _, __, v: captured.update(values=v[0]))
    attention.o_proj.register_forward_pre_hook(lambda _, z: captured.update(head_output=z[0][0]))
    patterns, signals = reference.capture_activations(model, tokenizer(TEXT)["input_ids"])
    sources = {name: np.stack(x.split(8, -1)) for name, x in captured.items()}
    sources["values"] = sources["values"][[0, 0, 1, 1]]
    return patterns[1], sources | {"resid_pre": np.stack([signals[0]] * 4)}


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_matches_transformers(lens, activations, source):
    pattern, signals = activations[0], activations[1][source]
    graph = sl.Graph(source=source)
    heads = lens.analyze(TEXT, per_head=True, layers=[1], graph=graph)
    for head, row in heads.iterrows():
        reference.assert_agrees(row, reference.compute_diagnostics(pattern[head], signals[head]))
    signal = signals[0] if source == "resid_pre" else np.hstack(list(signals))
    expected = reference.compute_diagnostics(pattern.mean(0), signal)
    reference.assert_agrees(lens.analyze(TEXT, layers=[1], graph=graph).iloc[0], expected)


def test_head_graph_is_the_same_through_every_entry_point(lens, activations):
    output = activations[1]["head_output"][2, 1:]
    expected = reference.compute_diagnostics(activations[0][2, 1:, 1:], output - output.mean(0))
    table = lens.analyze(TEXT, per_head=True, layers=[1], graph="head")
    reference.assert_agrees(table.iloc[2], expected)

    tokens = torch.tensor([lens.tokenizer(TEXT)["input_ids"]])
    with lens.watch("energy@1.2", graph="head") as watched:
        _, cache = lens.model.run_with_cache(tokens)
    assert_tables_close(sl.analyze_cache(cache, True, layers=[1], graph="head"), table)
    spectrum = lens.spectrum(TEXT, 1, 2, graph="head")
    explanation = lens.explain(TEXT, "energy@1.2", graph="head")
    energies = [
        watched().item(),
        explanation.value,
        explanation.edges["contribution"].sum(),
        lens.trajectory(TEXT, "energy@1.2", graph="head")["energy"].iloc[-1],
        float(spectrum.eigenvalues @ spectrum.energies),
    ]
    assert energies == pytest.approx([expected["energy"]] * 5, rel=1e-3)


def test_zeroing_a_head_removes_its_signal(lens):
    before = lens.analyze(TEXT, per_head=True, layers=[1], graph="head")["energy"]
    effects = sl.head_effects(lens, [TEXT], "energy@1.2", graph="head", mode="zero")
    changes = effects.query("layer == 1")["effect"]
    assert changes.tolist() == pytest.approx([0, 0, -before[2], 0], abs=0.01)


@pytest.mark.parametrize("n", [8, 100])
@pytest.mark.parametrize("other_metrics", [[], ["hfer"]])
def test_eigenvalue_metrics_of_a_star(n, other_metrics):
    star = torch.zeros(n, n).index_fill(1, torch.tensor(0), 1.0)
    actual = sl.diagnose(star, torch.eye(n), metrics=["eigenvalues", *other_metrics])
    eigenvalues = np.array([0.5] * (n - 2) + [n / 2])
    p = eigenvalues / eigenvalues.sum()
    assert float(actual.spectral_radius) == pytest.approx(n / 2, rel=1e-5)
    assert float(actual.connectivity_ratio) == pytest.approx(1 / n, abs=1e-6)
    assert float(actual.eigenvalue_entropy) == pytest.approx(-p @ np.log(p), rel=1e-4)
    assert float(actual.upper_share) == pytest.approx(p[-n // 2 :].sum(), rel=1e-4)


def test_eigenvalue_metrics_need_no_signal_and_no_eigenvectors(lens, monkeypatch):
    expected = lens.analyze(TEXT, True, metrics="eigenvalues")
    tokens = torch.tensor([lens.tokenizer(TEXT)["input_ids"]])
    _, cache = lens.model.run_with_cache(tokens, names_filter=lambda name: "pattern" in name)
    monkeypatch.delattr(torch.linalg, "eigh")
    assert_tables_close(sl.analyze_cache(cache, True, metrics="eigenvalues"), expected)


def test_unsupported_uses_of_eigenvalue_metrics_raise(lens):
    with pytest.raises(ValueError, match="spectral_radius needs the whole spectrum"):
        lens.analyze(TEXT, metrics="eigenvalues", solver="lanczos")
    with pytest.raises(ValueError, match="upper_share@1 is not a sum over tokens"):
        lens.explain(TEXT, "upper_share@1")


@pytest.mark.parametrize("laplacian", ["combinatorial", "symmetric", "random_walk"])
def test_spectrum_has_the_laplacian_and_its_eigenvectors(lens, laplacian):
    spectrum = lens.spectrum(TEXT, 1, graph=sl.Graph(laplacian=laplacian))
    degree, vectors = spectrum.weights.sum(1), spectrum.eigenvectors
    scale = {"combinatorial": 1, "symmetric": degree.outer(degree).sqrt()}
    expected = (degree.diag() - spectrum.weights) / scale.get(laplacian, degree[:, None])
    torch.testing.assert_close(spectrum.laplacian, expected)
    torch.testing.assert_close(
        expected @ vectors, vectors * spectrum.eigenvalues, atol=1e-4, rtol=0
    )
