import warnings

import numpy as np
import pytest
import torch

import spectral_lens as sl
from experiments.benchmarks import device as benchmark
from spectral_lens.config import AnalysisConfig
from spectral_lens.data.corpus import Corpus
from spectral_lens.engine.batching import BatchPlanner
from spectral_lens.metrics import VERIFIER_FAMILIES
from spectral_lens.reducers.registry import build_reducers
from tests.assertions import assert_tables_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
TEXTS = ["If x + 3 = 7 then x = 4,\nand 2x = 8.", "Two and two make four."]
ALL_METRICS = {"per_head": True, "metrics": ["diagnostics", "eigenvalues", "moments"]}


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_matches_the_cpu_with_chunking_and_ablation(lens, model_directory, device, monkeypatch):
    gpu = sl.Lens.from_pretrained(model_directory, device=device, dtype="float32")
    assert_tables_close(gpu.analyze(TEXTS, **ALL_METRICS), lens.analyze(TEXTS, **ALL_METRICS), 1e-3)
    monkeypatch.setattr(BatchPlanner, "_choose_chunk_size", lambda *_: 7)
    with (
        gpu.ablate([(1, 1)], "mean", reference=["abc"]),
        lens.ablate([(1, 1)], "mean", reference=["abc"]),
    ):
        assert_tables_close(
            gpu.analyze(TEXTS, **ALL_METRICS), lens.analyze(TEXTS, **ALL_METRICS), 1e-3
        )


@pytest.mark.parametrize("solve_on", ["cpu", "device"])
def test_either_solver_matches_the_cpu_with_a_shared_prefix(
    lens, model_directory, solve_on, monkeypatch
):
    gpu = sl.Lens.from_pretrained(
        model_directory, device="cuda", dtype="float32", solve_on=solve_on
    )
    expected = lens.analyze(TEXTS, prompts="Prove it: ", **ALL_METRICS)
    monkeypatch.setattr(BatchPlanner, "estimate_cost", lambda *_: 0)
    assert_tables_close(gpu.analyze(TEXTS, prompts="Prove it: ", **ALL_METRICS), expected, 1e-3)


def test_synchronizations_do_not_grow_with_the_batch(model_directory):
    gpu = sl.Lens.from_pretrained(model_directory, device="cuda")
    config = AnalysisConfig.from_options(True, None, VERIFIER_FAMILIES)
    reducers = build_reducers(config.resolve_layers(gpu.adapter.layers), gpu.adapter.n_heads)
    plan = gpu.runner.build_plan(Corpus.from_input(TEXTS * 6), reducers)
    list(plan.run())  # CUDA's initialization also synchronizes
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(plan.run())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("synchronizing" in str(warning.message) for warning in caught) <= 3


def test_benchmark_runs():
    assert (benchmark.run_benchmark("tiny", "cuda")["ms per text"] > 0).all()


def test_confidence_and_patching_match_the_cpu(lens, model_directory):
    gpu = sl.Lens.from_pretrained(model_directory, device="cuda", dtype="float32")
    options = {"per_head": True, "metrics": VERIFIER_FAMILIES, "prompts": "Prove it: "}
    assert_tables_close(gpu.analyze(TEXTS, **options), lens.analyze(TEXTS, **options), 1e-3)
    actual, expected = (sl.head_effects(x, TEXTS, "energy@2", mode="zero") for x in (gpu, lens))
    np.testing.assert_allclose(actual["effect"], expected["change"], rtol=1e-2, atol=0.1)


def test_default_device_is_cuda(model_directory):
    gpu = sl.Lens.from_pretrained(model_directory)
    assert gpu.adapter.device.type == "cuda"
    assert np.isfinite(gpu.analyze(gpu.sample("2 + 2 =", 2, max_new_tokens=8))["hfer"]).all()


def test_lanczos_matches_the_exact_solver():
    torch.manual_seed(0)
    pattern, signal = (3 * torch.randn(2000, 2000)).softmax(-1), torch.randn(2000, 32)
    actual = sl.diagnose(pattern.cuda(), signal.cuda(), solver="lanczos")
    assert float(actual.fiedler) == pytest.approx(
        float(sl.diagnose(pattern, signal).fiedler), rel=1e-3
    )
