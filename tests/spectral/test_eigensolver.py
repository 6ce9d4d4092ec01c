import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.linalg import cython_lapack
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils._pytree import tree_map

import spectral_lens as sl
from spectral_lens.spectral import eigensolver
from spectral_lens.spectral.eigensolver import compute_eigenpairs, compute_eigenvalues

requires_lapack = pytest.mark.skipif(
    not eigensolver.has_lp64_interface(), reason="SciPy's LAPACK does not take C integers"
)


def make_laplacians(*shape, dtype=torch.float32):
    weights = torch.rand(*shape, shape[-1], generator=torch.Generator().manual_seed(0), dtype=dtype)
    weights = weights + weights.mT
    return torch.diag_embed(weights.sum(-1)) - weights


@pytest.fixture(autouse=True)
def use_lapack_on_every_processor(monkeypatch):
    monkeypatch.setattr(eigensolver, "HAS_FAST_MKL", False)


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "n", [5, pytest.param(90, marks=requires_lapack), pytest.param(210, marks=requires_lapack)]
)
@pytest.mark.slow
def test_agrees_with_numpy_and_does_not_modify_its_input(n, dtype, two_threads):
    matrices = make_laplacians(2, 3, n, dtype=dtype).transpose(0, 1).mT
    before = matrices.clone()
    expected = np.linalg.eigvalsh(matrices.double().numpy())
    tolerance = 100 * torch.finfo(dtype).eps

    values, vectors = compute_eigenpairs(matrices)
    np.testing.assert_allclose(values, expected, atol=n * tolerance)
    np.testing.assert_allclose(
        vectors * values[..., None, :], matrices @ vectors, atol=n * tolerance
    )
    assert (vectors.mT @ vectors - torch.eye(n)).abs().max() < tolerance
    selected = compute_eigenvalues(matrices, [1, n - 1])
    np.testing.assert_allclose(selected, expected[..., [1, -1]], atol=n * tolerance)
    assert torch.equal(matrices, before)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_entries_whose_squares_underflow_or_overflow_float32(scale):
    matrix = make_laplacians(210)
    expected = scale * np.linalg.eigvalsh(matrix.double().numpy())[1]
    assert float(compute_eigenvalues(scale * matrix, [1])) == pytest.approx(
        expected, rel=1e-5, abs=0
    )
    assert float(compute_eigenpairs(scale * matrix)[0][1]) == pytest.approx(
        expected, rel=1e-5, abs=0
    )


@pytest.mark.parametrize(
    ("pattern", "fiedler"),
    [
        (torch.zeros(240, 240).index_fill(1, torch.tensor(0), 1.0), 0.5),
        (torch.ones(239).diag(-1), 1 - np.cos(np.pi / 240)),
        (torch.block_diag(*[torch.ones(80, 80) / 80] * 3), 0),
        (torch.eye(240), 0),
    ],
    ids=["sink", "path", "disconnected", "identity"],
)
def test_fiedler_without_eigenvectors_matches_closed_forms(pattern, fiedler):
    actual = sl.diagnose(pattern, torch.ones(240, 1), metrics=["fiedler"])
    assert float(actual.fiedler) == pytest.approx(fiedler, abs=1e-5)


@pytest.mark.parametrize("sinks", [[100], [0, 7]])
@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.slow
def test_fiedler_without_eigenvectors_is_accurate_with_sinks(sinks, with_gradient):
    pattern = torch.zeros(1000, 1000).index_fill(1, torch.tensor(sinks), 1 / len(sinks))
    pattern.requires_grad_(with_gradient)
    actual = sl.diagnose(pattern, torch.ones(1000, 1), metrics=["fiedler"])
    assert actual.fiedler.item() == pytest.approx(0.5, abs=1e-5)


def test_energy_is_averaged_over_a_large_tie():
    star = torch.zeros(240, 240).index_fill(1, torch.tensor(0), 1.0)
    signal = torch.randn(240, 3, generator=torch.Generator().manual_seed(0))
    leaves = signal[1:] - signal[1:].mean(0)
    energies = sl.spectrum(star, signal).energies
    np.testing.assert_allclose(energies[1:-1], leaves.square().sum() / 238, rtol=1e-4)


@pytest.mark.parametrize("metric", ["fiedler", "entropy"])
def test_gradients_of_a_large_graph_equal_a_finite_difference(metric):
    generator = torch.Generator().manual_seed(0)
    scores, step = torch.randn(2, 210, 210, generator=generator, dtype=torch.float64)
    signal = torch.randn(210, 3, generator=generator, dtype=torch.float64)

    def compute_metric(scores):
        return getattr(sl.diagnose(scores.softmax(-1), signal, metrics=[metric]), metric)

    difference = (
        compute_metric(scores + 1e-7 * step) - compute_metric(scores - 1e-7 * step)
    ) / 2e-7
    (gradient,) = torch.autograd.grad(compute_metric(scores.requires_grad_()), scores)
    assert float((gradient * step).sum()) == pytest.approx(float(difference), rel=1e-4)


@requires_lapack
def test_blas_thread_count_is_restored_after_concurrent_solves():
    matrix = make_laplacians(210)
    compute_eigenpairs(matrix)
    with threadpool_limits(2, user_api="blas"):
        before = threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(compute_eigenpairs, [matrix] * 16))
        assert threadpool_info() == before


@requires_lapack
def test_a_failure_in_lapack_is_raised():
    negative_definite = -np.eye(3)
    with pytest.raises(torch.linalg.LinAlgError, match="dpotrf failed with code 1"):
        eigensolver.call_lapack("potrf", negative_definite.dtype, b"L", 3, negative_definite, 3)


@pytest.mark.parametrize("failure", ["nan", "error"])
@pytest.mark.parametrize("solver", ["eigh", "eigvalsh"])
def test_a_failed_float32_solve_is_repeated_in_float64(monkeypatch, solver, failure):
    solve = getattr(torch.linalg, solver)

    def fail_in_float32(matrices):
        if matrices.dtype == torch.float64:
            return solve(matrices)
        if failure == "error":
            raise torch.linalg.LinAlgError
        return tree_map(lambda result: result * torch.nan, solve(matrices))

    monkeypatch.setattr(torch.linalg, solver, fail_in_float32)
    path = torch.ones(19).diag(-1).requires_grad_()
    metrics = ["fiedler", "entropy"] if solver == "eigh" else ["fiedler"]
    fiedler = sl.diagnose(path, torch.eye(20), metrics=metrics).fiedler
    assert fiedler.item() == pytest.approx(1 - np.cos(np.pi / 20), abs=1e-6)
    # An eigenvalue is homogeneous of degree 1 in the weights.
    torch.testing.assert_close((torch.autograd.grad(fiedler, path)[0] * path).sum(), fiedler)


@pytest.mark.parametrize("integer", [b"int64_t", b"long", b"long long int", b"__pyx_t_blas_int"])
@requires_lapack
def test_lapack_with_another_integer_type_is_never_called(monkeypatch, integer):
    signature = b"void (char *, %b *, float *, %b *)" % (integer, integer)
    make_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    monkeypatch.setitem(cython_lapack.__pyx_capi__, "ssytrd", make_capsule(1, signature, None))
    monkeypatch.delattr(eigensolver, "call_lapack")

    matrix = make_laplacians(210)
    expected = np.linalg.eigvalsh(matrix.double().numpy())
    np.testing.assert_allclose(compute_eigenpairs(matrix)[0], expected, atol=1e-3)
    np.testing.assert_allclose(compute_eigenvalues(matrix, [1]), expected[1], atol=1e-3)
