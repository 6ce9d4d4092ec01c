import math

import numpy as np
import pytest
import torch

import spectral_lens as sl
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.metrics import list_family_metrics
from spectral_lens.spectral.decomposition import find_ties
from tests import reference

LAPLACIANS = ["combinatorial", "symmetric", "random_walk"]


def make_causal_pattern(*shape, seed=0):
    torch.manual_seed(seed)
    future = torch.ones(shape[-1], shape[-1]).triu(1).bool()
    return (2 * torch.randn(*shape, shape[-1])).masked_fill(future, -torch.inf).softmax(-1)


def make_star(n):
    return torch.zeros(n, n).index_fill(1, torch.tensor(0), 1.0)


def test_star_and_path_match_closed_forms():
    values = sl.spectrum(make_star(64), torch.eye(64)).eigenvalues
    np.testing.assert_allclose(values, [0, *[0.5] * 62, 32], atol=1e-5)
    actual = sl.diagnose(make_star(64), torch.eye(64))
    assert float(actual.hfer) == pytest.approx(0.5)
    assert float(actual.entropy) == pytest.approx(math.log(64))
    assert float(actual.energy) == pytest.approx(63)
    assert float(actual.smoothness) == pytest.approx(1 - 63 / (32 * 64))
    path = sl.spectrum(torch.ones(63).diag(-1), torch.eye(64))
    assert float(path.eigenvalues[1]) == pytest.approx(1 - math.cos(math.pi / 64), abs=1e-6)
    cosine = torch.cos(math.pi * (torch.arange(64) + 0.5) / 64) / 32**0.5
    assert abs(float(path.fiedler_vector @ cosine)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("laplacian", LAPLACIANS)
@pytest.mark.parametrize(("n", "cutoff"), [(2, 0.5), (7, 0.5), (40, 0.8), (150, 0.25), (600, 0.5)])
@pytest.mark.slow
def test_agrees_with_scipy(laplacian, n, cutoff):
    pattern, signal = make_causal_pattern(n, seed=n), torch.randn(n, 96) + 1
    expected = reference.compute_diagnostics(
        pattern.double().numpy(), signal.double().numpy(), laplacian, cutoff
    )
    graph = sl.Graph(laplacian=laplacian, cutoff=cutoff)
    reference.assert_agrees(vars(sl.diagnose(pattern, signal, graph=graph)), expected)
    for name in list_family_metrics("diagnostics"):
        single = vars(sl.diagnose(pattern, signal, graph=graph, metrics=[name]))
        reference.assert_agrees(single, expected, [name])
        assert [key for key in single if single[key] is not None] == [name]


@pytest.mark.parametrize("aggregation", ["mass", "uniform", "max"])
def test_head_aggregations_match_the_reference(aggregation):
    pattern, signal = (
        torch.rand(3, 9, 9) * torch.tensor([1, 0.2, 0.6])[:, None, None],
        torch.randn(9, 4),
    )
    w = ((pattern + pattern.mT) / 2).double().numpy()
    merged = {"mass": np.average(w, 0, w.sum((1, 2))), "uniform": w.mean(0), "max": w.max(0)}
    actual = sl.diagnose(pattern, signal, graph=sl.Graph(aggregation=aggregation), merge_heads=True)
    reference.assert_agrees(
        vars(actual), reference.compute_diagnostics(merged[aggregation], signal.numpy())
    )


@pytest.mark.parametrize("laplacian", LAPLACIANS)
@pytest.mark.parametrize(
    "pattern",
    [
        make_star(48),
        torch.eye(48),
        torch.zeros(48, 48),
        torch.block_diag(*[torch.ones(16, 16) / 16] * 3),
    ],
    ids=["sink", "identity", "empty", "disconnected"],
)
def test_tied_graphs_are_permutation_invariant(pattern, laplacian):
    torch.manual_seed(0)
    signal, graph = torch.randn(48, 5), sl.Graph(laplacian=laplacian)
    expected = sl.diagnose(pattern, signal, graph=graph)
    for order in (torch.randperm(48) for _ in range(5)):
        actual = sl.diagnose(pattern[order][:, order], signal[order], graph=graph)
        for name in list_family_metrics("diagnostics"):
            torch.testing.assert_close(
                getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=1e-4
            )


def test_empty_graph_and_zero_signal_have_smoothness_one():
    assert sl.diagnose(torch.eye(5), torch.randn(5, 3)).smoothness == 1
    actual = sl.diagnose(make_causal_pattern(5), torch.zeros(5, 3))
    assert (actual.smoothness, actual.hfer, actual.entropy, actual.energy) == (1, 0, 0, 0)


def test_a_chain_of_small_gaps_is_not_a_tie():
    dense = torch.cat([0.5 + 1e-4 * torch.arange(50), torch.tensor([2.0, 2.0, 100.0])])
    assert find_ties(dense).tolist() == [*range(50), 50, 50, 52]


def test_a_repeated_eigenvalue_inside_a_dense_spectrum_is_a_tie():
    values = 0.5 + 1e-4 * torch.tensor([0, 1, 2, 2, 2, 3, 4, 1e6])
    assert find_ties(values).tolist() == [0, 1, 2, 2, 2, 5, 6, 7]


def make_perturbed_star(n, spread, dtype=torch.float64):
    """Its leaves' eigenvalues are spread evenly over `spread / 2`."""
    weights = 1 - spread * torch.linspace(0, 1, n, dtype=torch.float64)
    return (make_star(n) * weights[:, None]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spread", [1e-12, 1e-8, 1e-5])
def test_a_near_tie_has_the_values_and_gradients_of_a_tie_in_every_dtype(dtype, spread):
    signal = torch.randn(64, 2, generator=torch.Generator().manual_seed(0)).to(dtype)

    def get_values_and_gradient(pattern):
        result = sl.diagnose(pattern.requires_grad_(), signal)
        return result.hfer, result.entropy, *torch.autograd.grad(result.entropy, pattern)

    actual = get_values_and_gradient(make_perturbed_star(64, spread, dtype))
    expected = get_values_and_gradient(make_star(64).to(dtype))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_ill_conditioned_column_marks_a_dense_spectrum_that_float32_cannot_resolve():
    patterns = [make_perturbed_star(64, spread) for spread in (0, 3e-4, 0.1)]
    signal = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
    for dtype in torch.float32, torch.float64:
        cache = {
            "blocks.0.attn.hook_pattern": torch.stack(patterns).to(dtype),
            "blocks.0.hook_resid_post": signal.to(dtype),
        }
        table = sl.analyze_cache(cache, per_head=True)
        assert table["ill_conditioned"].tolist() == [False, True, False]
        for pattern, row in zip(patterns, table.to_dict("records"), strict=True):
            expected = reference.compute_diagnostics(pattern.numpy(), signal.double().numpy())
            reference.assert_agrees(row, expected)


def test_heads_that_share_a_wide_signal_agree_with_the_reference():
    patterns, signal = make_causal_pattern(4, 30), torch.randn(30, 200) + 5
    signal[0] *= 300
    actual = vars(sl.diagnose(patterns, signal))
    for head, pattern in enumerate(patterns):
        expected = reference.compute_diagnostics(pattern.double().numpy(), signal.double().numpy())
        reference.assert_agrees(
            {name: actual[name][head] for name in list_family_metrics("diagnostics")}, expected
        )


@pytest.mark.parametrize("laplacian", LAPLACIANS)
def test_gram_matrix_path_restores_the_signal_mean_on_a_disconnected_graph(laplacian):
    pattern = torch.block_diag(make_causal_pattern(12), make_causal_pattern(20))
    signal = torch.randn(32, 50) + 2
    graph = sl.Graph(laplacian=laplacian)
    wide = sl.spectrum(pattern, signal, graph=graph).energies
    columns = sl.spectrum(pattern[None], signal.T[..., None], graph=graph).energies
    torch.testing.assert_close(wide, columns.sum(0), rtol=1e-3, atol=0)


def test_energy_is_accurate_under_a_large_common_offset():
    pattern, signal = make_causal_pattern(30), torch.randn(30, 8) + 3000
    expected = reference.compute_diagnostics(pattern.double().numpy(), signal.double().numpy())
    reference.assert_agrees(vars(sl.diagnose(pattern, signal)), expected, ["energy"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_upcast(dtype):
    pattern, signal = make_causal_pattern(20).to(dtype), (300 * torch.randn(20, 6)).to(dtype)
    expected = reference.compute_diagnostics(pattern.double().numpy(), signal.double().numpy())
    reference.assert_agrees(vars(sl.diagnose(pattern, signal)), expected)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_mps_tensors_are_solved_on_the_cpu():
    assert float(
        sl.diagnose(make_star(8).to("mps"), torch.eye(8).to("mps")).fiedler
    ) == pytest.approx(0.5)


def test_signal_broadcasts_over_the_heads_of_its_batch_row():
    pattern, signal = make_causal_pattern(3, 3, 200), torch.randn(3, 200, 64)
    for broadcast in signal, signal[:, None], signal[:, None].expand(3, 3, 200, 64):
        actual = sl.diagnose(pattern, broadcast)
        assert actual.hfer.shape == (3, 3)
        torch.testing.assert_close(
            actual.hfer[2, 0], sl.diagnose(pattern[2, 0], signal[2]).hfer, atol=1e-3, rtol=0
        )


def test_inputs_and_thread_count_are_unchanged():
    pattern, thread_count = make_causal_pattern(4, 600), torch.get_num_threads()
    before = pattern.clone()
    torch.set_num_threads(2)
    sl.diagnose(pattern, torch.randn(600, 4))
    assert torch.get_num_threads() == 2 and torch.equal(pattern, before)
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(
    ("pattern", "signal", "options", "message"),
    [
        (torch.ones(3, 4), torch.ones(3, 2), {}, "expected a pattern"),
        (torch.ones(1, 1), torch.ones(1, 2), {}, "at least 2 tokens"),
        (torch.full((3, 3), torch.nan), torch.ones(3, 2), {}, "pattern is not finite"),
        (torch.ones(3, 3), torch.full((3, 2), torch.inf), {}, "signal is not finite"),
        (-torch.ones(3, 3), torch.ones(3, 2), {}, "negative"),
        (torch.ones(2, 3, 3), torch.ones(4, 3, 2), {}, "leading axes"),
        (torch.ones(3, 3), torch.ones(3, 2), {"metrics": ["hfr"]}, "choose from fiedler"),
        (
            torch.ones(3, 3),
            torch.ones(3, 2),
            {"solver": "lanczos", "metrics": ["entropy"]},
            "whole spectrum",
        ),
    ],
)
def test_invalid_input_raises(pattern, signal, options, message):
    with pytest.raises(ValueError, match=message):
        sl.diagnose(pattern, signal, **options)


def test_clustered_modes_with_energy_are_solved_in_float64():
    """A sink's large eigenvalue, and a cluster of small ones, as a repetitive text gives."""
    generator = torch.Generator().manual_seed(0)
    n = 500
    pattern = torch.zeros(n, n)
    pattern[:, 0] = 0.9 + 0.03 * torch.rand(n, generator=generator)
    pattern[1:, 1] = 0.02 * torch.rand(n - 1, generator=generator)
    pattern[1::2, 0] = pattern[:-1:2, 0] + 2e-5
    signal = torch.randn(n, 2, generator=generator)
    expected = reference.compute_diagnostics(pattern.double().numpy(), signal.double().numpy())
    reference.assert_agrees(vars(sl.diagnose(pattern, signal)), expected)


@pytest.mark.parametrize("metric", list_family_metrics("diagnostics"))
def test_gradients_are_finite_at_ties(metric):
    star = make_star(16).requires_grad_()
    signal = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    value = getattr(sl.diagnose(star, signal, metrics=[metric]), metric)
    for gradient in torch.autograd.grad(value, [star, signal], materialize_grads=True):
        assert gradient.isfinite().all() and gradient.abs().max() < 1e3


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("graph", ["paper", "response", sl.Graph(laplacian="random_walk")])
@pytest.mark.slow
def test_gradients_equal_finite_differences(graph, width):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(7, 7, generator=generator, dtype=torch.float64).requires_grad_()
    signal = torch.randn(7, width, generator=generator, dtype=torch.float64).requires_grad_()

    def compute_metrics(scores, signal):
        actual = sl.diagnose(scores.softmax(-1), signal, graph=graph)
        return torch.stack([getattr(actual, name) for name in list_family_metrics("diagnostics")])

    assert torch.autograd.gradcheck(compute_metrics, (scores, signal))


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])
@pytest.mark.slow
def test_ill_conditioned_is_saved_and_excluded_from_features(lens, sample, tmp_path, suffix):
    table = lens.analyze(sample, per_head=True, metrics=["hfer"])
    table["ill_conditioned"] = table.index % 3 == 0
    sl.write_table(table, tmp_path / f"table{suffix}")
    loaded = sl.read_table(tmp_path / f"table{suffix}")
    assert loaded["ill_conditioned"].tolist() == table["ill_conditioned"].tolist()
    for candidate in loaded, table.astype({"ill_conditioned": int}):
        assert {name.metric for name in FeatureMatrix.from_table(candidate).names} == {"hfer"}
