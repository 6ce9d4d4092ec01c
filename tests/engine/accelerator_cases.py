"""Run by test_accelerator.py: the main features, on the simulated accelerator and on the CPU."""

import json
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import spectral_lens as sl
from spectral_lens.config import AnalysisConfig
from spectral_lens.data.corpus import Corpus
from spectral_lens.engine.ablation import AblationValues
from spectral_lens.engine.batching import BatchPlanner
from spectral_lens.metrics import VERIFIER_FAMILIES
from spectral_lens.reducers.baselines import BaselinesReducer, LikelihoodReducer
from spectral_lens.reducers.registry import build_reducers
from tests import simulated_accelerator

TEXTS = ["If x + 3 = 7 then x = 4,\nand 2x = 8.", "Two and two make four."]
ALL_METRICS = {"per_head": True, "metrics": ["diagnostics", "moments"], "layers": [1]}
PAIRS = sl.twins("copy", 6, wording=2)


def analyze_ablated(lens, mode):
    with lens.ablate([(0, 1)], mode, reference=["abc"]):
        return lens.analyze(TEXTS)


def analyze_in_chunks(lens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchPlanner, "_choose_chunk_size", lambda *_: 20)
        patch.setattr(BatchPlanner, "estimate_cost", lambda *_: 0)
        return lens.analyze(TEXTS, prompts="Prove it: ", graph="response")


def analyze_from_cache(lens):
    batch = lens.tokenizer(TEXTS, padding=True, return_tensors="pt").to(lens.adapter.device)
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    _, cache = lens.model.run_with_cache(tokens, attention_mask=mask)
    cached = sl.analyze_cache(cache, attention_mask=mask, tokens=tokens, **ALL_METRICS)
    return pd.concat([cached, lens.analyze(tokens, attention_mask=mask, **ALL_METRICS)])


def calibrate_and_verify(lens):
    verifier = sl.calibrate(PAIRS, lens, baselines=True, method="linear", layers=[0])
    steps = sl.step_scores(lens, PAIRS[:1], verifier).lines
    return pd.concat([verifier.verify(PAIRS[:2], lens), steps])[["score"]]


def analyze_unequal_masses(lens):
    graph = sl.Graph(tokens="no_sink")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchPlanner, "estimate_cost", lambda *_: 0)
        return lens.analyze(TEXTS, prompts="Prove it: ", graph=graph, layers=[1])


def solve_on_device(lens):
    return sl.Lens(lens.model, tokenizer=lens.tokenizer, solve_on="device").analyze(
        TEXTS, **ALL_METRICS
    )


def analyze_with_overflow(lens):
    """The finiteness check runs after the batch's last layer, and no solver may fail earlier."""
    row = lens.model.W_E.data[lens.tokenizer("7")["input_ids"][-1]]
    original = row.clone()
    row.fill_(torch.inf)
    tables = []
    for solve_on in "cpu", "device":
        other_lens = sl.Lens(lens.model, tokenizer=lens.tokenizer, solve_on=solve_on)
        tables.append(other_lens.analyze(TEXTS, skip_bad=True, **ALL_METRICS))
        (skipped,) = tables[-1].attrs["spectral_lens"]["skipped"]
        assert "non-finite attention or activations at layer 1" in str(skipped)
    row.copy_(original)
    return pd.concat(tables)


def diagnose_with_lanczos(lens):
    generator = torch.Generator().manual_seed(0)
    pattern = (3 * torch.randn(1600, 1600, generator=generator)).softmax(-1)
    signal = torch.randn(1600, 16, generator=generator)
    device = lens.adapter.device
    actual = sl.diagnose(pattern.to(device), signal.to(device), solver="lanczos", metrics="fiedler")
    return pd.DataFrame({"fiedler": [float(actual.fiedler)]})


CASES = {
    "per head": lambda lens: lens.analyze(TEXTS, **ALL_METRICS),
    "in chunks": analyze_in_chunks,
    "unequal masses": analyze_unequal_masses,
    "solved on the device": solve_on_device,
    "an overflow": analyze_with_overflow,
    "mean ablation": lambda lens: analyze_ablated(lens, "mean"),
    "resampling": lambda lens: analyze_ablated(lens, "resample"),
    "a cache": analyze_from_cache,
    "lanczos": diagnose_with_lanczos,
    "a spectrum": lambda lens: pd.DataFrame(lens.spectrum(TEXTS[0], 1).eigenvalues.tolist()),
    "sampling": lambda lens: lens.analyze(lens.sample("2 + 2 =", 2, max_new_tokens=4)),
    "a verifier": calibrate_and_verify,
    "reranking": lambda lens: sl.rerank(PAIRS[:2], lens, by="ensemble"),
    "a study": lambda lens: sl.ablation_study(lens, PAIRS[:4], k=1, random_sets=1).conditions,
    "a screen": lambda lens: sl.head_effects(lens, TEXTS, "hfer@1", method="attribution"),
    "a patch": lambda lens: sl.patch(lens, PAIRS[:4], "energy@1", heads=["0.1"]),
    "a path": lambda lens: sl.patch(lens, PAIRS[:4], "energy@1", heads=["0.1"], receivers=["1.0"]),
    "attribution": lambda lens: sl.patch(lens, PAIRS[:4], "energy@1", method="attribution"),
}


def count_batch_operations(lens, copies, solve_on="auto", reducer=None, **options):
    """Count the device's operations for one batch, with texts of two lengths."""
    other_lens = sl.Lens(lens.model, tokenizer=lens.tokenizer, solve_on=solve_on)
    config = AnalysisConfig.from_options(**options).resolve_layers(other_lens.adapter.layers)
    reducers = [reducer] if reducer else build_reducers(config, other_lens.adapter.n_heads)
    plan = other_lens.runner.build_plan(Corpus.from_input(TEXTS * copies), reducers)
    return count_operations(lambda: list(plan.run()))


def count_operations(function):
    simulated_accelerator.COUNTS.clear()
    function()
    return dict(simulated_accelerator.COUNTS)


def count_model_operations(lens):
    tokens = torch.ones(2, 9, dtype=torch.long).to(lens.adapter.device)
    with torch.no_grad():
        return count_operations(lambda: lens.model(tokens, use_cache=False))


def count_reference_mean_operations(lens):
    plan = lens.runner.build_plan(Corpus.from_input(TEXTS * 6), [])
    return count_operations(
        lambda: AblationValues.from_reference(
            [(0, "attn.hook_z"), (1, "hook_mlp_out")], "mean", plan, 0
        )
    )


def count_ablated_operations(lens):
    with lens.ablate([(0, 1), (1, 0)], "mean", reference=["abc"]):
        return count_batch_operations(lens, 6)


def collect_counts(lens):
    moments = {"per_head": True, "metrics": "moments"}
    return {
        "the bare model": count_model_operations(lens),
        "moments": count_batch_operations(lens, 1, **moments),
        "moments of more texts": count_batch_operations(lens, 6, **moments),
        "diagnostics": count_batch_operations(lens, 6),
        "everything per head": count_batch_operations(
            lens, 6, per_head=True, metrics=ALL_METRICS["metrics"]
        ),
        "likelihood": count_batch_operations(lens, 6, reducer=LikelihoodReducer()),
        "a verifier's features": count_batch_operations(
            lens, 6, per_head=True, metrics=VERIFIER_FAMILIES
        ),
        "baselines": count_batch_operations(lens, 6, reducer=BaselinesReducer(lens.adapter)),
        "under ablation": count_ablated_operations(lens),
        "mean outputs": count_reference_mean_operations(lens),
        "solved on the device": count_batch_operations(lens, 6, solve_on="device"),
    }


def main(directory):
    warnings.simplefilter("ignore")
    host = sl.Lens.from_pretrained(directory, device="cpu")
    device = simulated_accelerator.install()  # after transformers has imported its modules
    with pytest.raises(RuntimeError, match="both the CPU and the accelerator"):
        torch.ones(2, device=device) + torch.ones(2)
    simulated = sl.Lens.from_pretrained(directory)
    assert all(weight.device == device for weight in simulated.model.parameters())
    for name, run_case in CASES.items():
        expected, actual = (run_case(lens).select_dtypes(float) for lens in (host, simulated))
        assert expected.size
        np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.01, err_msg=name)
        print(name)
    print(json.dumps(collect_counts(simulated)))


if __name__ == "__main__":
    main(sys.argv[1])
