"""The oneDNN route against float64 products."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from spectral_lens.spectral import cpu_backend

pytestmark = pytest.mark.skipif(not cpu_backend.USE_ONEDNN, reason="oneDNN needs AVX-512")


@pytest.fixture
def onednn_linear(monkeypatch):
    spy = Mock(wraps=torch.ops.mkldnn._linear_pointwise)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", spy)
    return spy


def make_operands():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 128, generator=generator)
    strided_weight = torch.randn(128, 600, generator=generator).T[:200]
    expected = (x.double() @ strided_weight.double().T + 1).float()
    return x, strided_weight, torch.ones(200), expected


def test_apply_linear_accepts_strided_and_contiguous_weights(onednn_linear):
    x, strided_weight, bias, expected = make_operands()
    for weight in strided_weight, strided_weight.contiguous():
        actual = cpu_backend.apply_linear(x.view(2, 100, -1), weight, bias)
        torch.testing.assert_close(actual, expected.view(2, 100, -1), atol=1e-4, rtol=1e-4)
    assert onednn_linear.call_count == 2


def test_fast_matmul_reroutes_linear_layers_only(onednn_linear):
    x, weight, bias, expected = make_operands()
    with cpu_backend.use_fast_matmul(torch.device("cpu"), torch.float32):
        results = [
            F.linear(x, weight, bias),
            torch.addmm(bias, x, weight.T),
            torch.addmm(bias.expand(200, -1), x, weight.T),
            torch.addmm(2 * bias, x, weight.T, beta=0.5),
        ]
    torch.testing.assert_close(results, [expected] * 4, atol=1e-4, rtol=1e-4)
    assert onednn_linear.call_count == 2


@pytest.mark.parametrize("has_bias", [False, True])
def test_tiled_linear_equals_torch(monkeypatch, has_bias):
    monkeypatch.setattr(cpu_backend, "_MIN_MMAP_BYTES", 0)
    x, weight = torch.randn(2, 40, 32), torch.randn(3500, 32)
    bias = torch.randn(3500) if has_bias else None
    expected = torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(
        cpu_backend.apply_linear(x, weight, bias), expected, atol=1e-4, rtol=0
    )
