"""Spectral diagnostics of transformer attention, each beside its control for length."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# This block is the list of public names. Each is imported on first use, so that
# `spectral-lens --help` and `evaluate` never import torch.
if TYPE_CHECKING:
    from spectral_lens.activation_cache import analyze_cache as analyze_cache
    from spectral_lens.causal.ablation import ablation_study as ablation_study
    from spectral_lens.causal.ablation import head_effects as head_effects
    from spectral_lens.causal.circuit import Circuit as Circuit
    from spectral_lens.causal.circuit_discovery import find_circuit as find_circuit
    from spectral_lens.causal.corruption import corrupt as corrupt
    from spectral_lens.causal.head_scores import classify_heads as classify_heads
    from spectral_lens.causal.head_scores import induction_scores as induction_scores
    from spectral_lens.causal.patching import patch as patch
    from spectral_lens.causal.results import Study as Study
    from spectral_lens.causal.results import Trace as Trace
    from spectral_lens.causal.tasks import arithmetic_sample as arithmetic_sample
    from spectral_lens.causal.tasks import twins as twins
    from spectral_lens.causal.tracing import trace as trace
    from spectral_lens.config import Graph as Graph
    from spectral_lens.data.corpus import read_corpus as read_corpus
    from spectral_lens.data.pairs import make_pairs as make_pairs
    from spectral_lens.engine.reducer import LayerView as LayerView
    from spectral_lens.engine.reducer import Predictions as Predictions
    from spectral_lens.engine.reducer import Reducer as Reducer
    from spectral_lens.errors import BadTextError as BadTextError
    from spectral_lens.explain.results import Comparison as Comparison
    from spectral_lens.explain.results import Explanation as Explanation
    from spectral_lens.explain.results import Trajectory as Trajectory
    from spectral_lens.lean.checker import check_proofs as check_proofs
    from spectral_lens.lean.mutation import perturb_proofs as perturb_proofs
    from spectral_lens.lens import Lens as Lens
    from spectral_lens.metrics import Metric as Metric
    from spectral_lens.model.tokenization import Tokens as Tokens
    from spectral_lens.reducers.differentiable import Watched as Watched
    from spectral_lens.reducers.spectrum import TextSpectrum as TextSpectrum
    from spectral_lens.report.heads import plot_spectra as plot_spectra
    from spectral_lens.report.plots import plot_heads as plot_heads
    from spectral_lens.report.plots import plot_layers as plot_layers
    from spectral_lens.report.plots import plot_spectrum as plot_spectrum
    from spectral_lens.results import Result as Result
    from spectral_lens.results import write_report as write_report
    from spectral_lens.runner.jobs import analyze_to_file as analyze_to_file
    from spectral_lens.runner.ray_cluster import Cluster as Cluster
    from spectral_lens.spectral.decomposition import Spectrum as Spectrum
    from spectral_lens.spectral.decomposition import spectrum as spectrum
    from spectral_lens.spectral.diagnostics import Diagnostics as Diagnostics
    from spectral_lens.spectral.diagnostics import diagnose as diagnose
    from spectral_lens.stats.evaluation import Evaluation as Evaluation
    from spectral_lens.stats.evaluation import evaluate as evaluate
    from spectral_lens.stats.pass_at_k import pass_rates as pass_rates
    from spectral_lens.storage.tables import read_table as read_table
    from spectral_lens.storage.tables import write_table as write_table
    from spectral_lens.verify.audit import Audit as Audit
    from spectral_lens.verify.audit import audit as audit
    from spectral_lens.verify.calibration import calibrate as calibrate
    from spectral_lens.verify.monitor import Monitor as Monitor
    from spectral_lens.verify.reranking import rerank as rerank
    from spectral_lens.verify.steps import StepScores as StepScores
    from spectral_lens.verify.steps import step_scores as step_scores
    from spectral_lens.verify.verifier import Verifier as Verifier

_MODULE_BY_NAME = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
__all__ = sorted(_MODULE_BY_NAME)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("spectral-lens")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'spectral_lens' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
