"""The padded batch: its cost in torch calls, and its results for every kind of graph."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode

import spectral_lens as sl
from spectral_lens.metrics import VERIFIER_FAMILIES
from spectral_lens.spectral import eigensolver
from tests.assertions import assert_tables_close

TEXTS = ["So 12 + 3 = 15,\nand 15 - 1 = 14.", "No.", "It is 7,\n\nnot 8 or 90.", "Yes it is"]
PROMPTS = ["Add: ", "Is it? Think, then say so. ", "Q: ", "Is 2 even? "]


class CallCounter(TorchFunctionMode):
    count = 0
    is_paused = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += not self.is_paused
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_head": True},
        {"per_head": True, "graph": "head", "metrics": ["diagnostics", "eigenvalues"]},
        {"per_head": True, "metrics": VERIFIER_FAMILIES},
    ],
)
def test_each_further_text_and_layer_costs_at_most_two_torch_calls(lens, options, monkeypatch):
    counter, solve = CallCounter(), eigensolver._solve_on_host

    def solve_uncounted(*arguments):
        counter.is_paused = True
        results = solve(*arguments)
        counter.is_paused = False
        return results

    def count_calls(text_count):
        counter.count = 0
        with counter:
            lens.analyze([f"{index**5} is odd." for index in range(text_count)], **options)
        return counter.count

    monkeypatch.setattr(eigensolver, "_solve_on_host", solve_uncounted)
    count_calls(2)
    assert count_calls(40) - count_calls(8) <= 2 * (40 - 8) * lens.adapter.n_layers


@pytest.mark.parametrize("chunk_size", [6, 99])
@pytest.mark.parametrize("solver", ["_solve_on_host", "_solve_on_device"])
@pytest.mark.parametrize(
    ("per_head", "graph"),
    [
        (False, sl.Graph(tokens="response", laplacian="random_walk")),
        (False, sl.Graph(tokens="no_sink", aggregation="max", source="resid_pre")),
        (True, sl.Graph.named("response")),
        (True, sl.Graph(tokens="response", source="values", signal="centered", cutoff=0.3)),
    ],
)
def test_padding_of_prompts_and_texts_changes_no_result(
    lens, per_head, graph, solver, chunk_size, force_chunk_size, forward_call_shapes, monkeypatch
):
    metrics = ["diagnostics", "eigenvalues", *VERIFIER_FAMILIES]
    options = {"per_head": per_head, "graph": graph, "metrics": metrics, "layers": [1, 2]}
    singles = [lens.analyze([t], prompts=p, **options) for t, p in zip(TEXTS, PROMPTS, strict=True)]
    monkeypatch.setattr(eigensolver, "_solve_on_host", getattr(eigensolver, solver))
    force_chunk_size(chunk_size)
    assert_tables_close(lens.analyze(TEXTS, prompts=PROMPTS, **options), pd.concat(singles))
    assert forward_call_shapes[-1][0] == len(TEXTS)


@pytest.mark.parametrize("solve", [eigensolver._solve_on_host, eigensolver._solve_on_device])
@pytest.mark.parametrize("scale", [0, 1e-6, 100])
def test_padded_spectra_equal_numpy(solve, scale):
    sizes = np.array([2, 9, 90, 210])
    stack = torch.zeros(len(sizes), 210, 210)
    for matrix, n in zip(stack, sizes, strict=True):
        weights = scale * torch.rand(n, n, generator=torch.Generator().manual_seed(0))
        matrix[:n, :n] = (weights + weights.T).sum(1).diag() - weights - weights.T
    values, modes = solve(stack, sizes, None, with_vectors=True)
    (all_values,) = solve(stack, sizes, None, with_vectors=False)
    (selected,) = solve(stack, sizes, [1, -1], with_vectors=False)
    for index, n in enumerate(sizes):
        expected = np.linalg.eigvalsh(stack[index, :n, :n].double().numpy())
        expected, tolerance = np.pad(expected, (0, 210 - n), "edge"), 1e-5 * expected[-1]
        np.testing.assert_allclose([values[index], all_values[index]], [expected] * 2, 0, tolerance)
        np.testing.assert_allclose(selected[index], expected[[1, -1]], 0, tolerance)
        product = modes[index].T * values[index] @ modes[index]
        np.testing.assert_allclose(product, stack[index], 0, tolerance)
        assert not modes[index, n:].any()


@pytest.mark.parametrize("metric", ["hfer", "smoothness", "fiedler", "spectral_radius"])
def test_padding_changes_no_gradient(lens, metric):
    def compute_effects(texts):
        table = sl.head_effects(lens, texts, f"{metric}@2", method="attribution", mode="zero")
        return table["effect"].to_numpy()

    expected = np.mean([compute_effects([text]) for text in TEXTS], 0)
    np.testing.assert_allclose(compute_effects(TEXTS), expected, 0, 2e-3 * abs(expected).max())
