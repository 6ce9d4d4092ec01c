"""Patches against hooks on plain transformers, in float64."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens import patching

import spectral_lens as sl
from tests import reference

PAIRS = sl.twins("copy", 3, wording=2)
pytestmark = pytest.mark.filterwarnings(
    "ignore:these pairs have no clear gap", "ignore:too few independent pairs"
)


class ReferencePatcher:
    """A feature on plain transformers, with modules' inputs or outputs taken from another run."""

    def __init__(self, directory, metric="energy", layer=2, head=None):
        self.model, self.tokenizer = reference.load_model(directory)
        self.feature = metric, layer, head
        self.blocks = getattr(self.model.base_model, "layers", None) or self.model.base_model.h

    def measure_feature(self, row, pre_hooks=(), hooks=()):
        metric, layer, head = self.feature
        with ExitStack() as stack:
            for module, hook in pre_hooks:
                stack.enter_context(module.register_forward_pre_hook(hook))
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            ids = self.tokenizer(row.prompt + row.text)["input_ids"]
            patterns, signals = reference.capture_activations(self.model, ids)
        pattern = patterns[layer]
        merged = np.average(pattern, 0, pattern.sum((1, 2))) if head is None else pattern[head]
        return reference.compute_diagnostics(merged, signals[layer])[metric]

    def record_input(self, module, row):
        recorded = []
        self.measure_feature(
            row, pre_hooks=[(module, lambda _, inputs: recorded.append(inputs[0].clone()))]
        )
        return recorded[0]

    def record_output(self, module, row):
        recorded = []
        self.measure_feature(
            row, hooks=[(module, lambda _, __, output: recorded.append(output.clone()))]
        )
        return recorded[0]

    def compute_recovery(self, measure_patched, reverse=False):
        rows = list(PAIRS.itertuples())
        pairs = [(rows[i + 1], rows[i]) for i in range(0, len(rows), 2)]
        pairs = [pair[::-1] for pair in pairs] if reverse else pairs
        change = sum(
            measure_patched(row, source) - self.measure_feature(row) for row, source in pairs
        )
        return change / sum(
            self.measure_feature(source) - self.measure_feature(row) for row, source in pairs
        )

    def make_head_patch(self, layer, head, positions=slice(None)):
        projection = reference.get_output_projection(self.model, layer)

        def measure_patched(row, source):
            source_values = self.record_input(projection, source).unflatten(-1, (4, -1))

            def patch_head(_, inputs):
                outputs = inputs[0].unflatten(-1, (4, -1)).clone()
                outputs[:, positions, head] = source_values[:, positions, head]
                return outputs.flatten(-2)

            return self.measure_feature(row, pre_hooks=[(projection, patch_head)])

        return measure_patched


def compute_recovered(lens, feature="energy@2", **options):
    return sl.patch(lens, PAIRS, feature, **options)["recovered"].tolist()


@pytest.mark.parametrize(
    "family", ["gpt2", "gemma3_text", "qwen3_5_text", "deepseek_v3", "gpt_oss"]
)
@pytest.mark.slow
def test_head_patching_matches_hooks_in_both_directions(make_model_directory, family):
    lens, patcher = (
        sl.Lens.from_pretrained(make_model_directory(family), device="cpu"),
        ReferencePatcher(make_model_directory(family)),
    )
    expected = [
        patcher.compute_recovery(patcher.make_head_patch(0, 1)),
        patcher.compute_recovery(patcher.make_head_patch(2, 3)),
    ]
    assert compute_recovered(lens, heads=["0.1", "2.3"]) == pytest.approx(expected, abs=0.005)
    expected = patcher.compute_recovery(patcher.make_head_patch(0, 1), reverse=True)
    assert compute_recovered(lens, heads=["0.1"], direction="break") == pytest.approx(
        [expected], abs=0.005
    )
    assert np.isfinite(compute_recovered(lens, method="attribution")).all()


@pytest.mark.parametrize(("metric", "head"), [("entropy", None), ("hfer", 1), ("fiedler", 2)])
@pytest.mark.slow
def test_layer_and_head_features_match_hooks(lens, model_directory, metric, head):
    patcher = ReferencePatcher(model_directory, metric, 2, head)
    actual = compute_recovered(lens, (metric, 2, head), heads=[(1, 0)])
    assert actual == pytest.approx(
        [patcher.compute_recovery(patcher.make_head_patch(1, 0))], abs=0.02
    )


@pytest.mark.slow
def test_patching_by_position_matches_hooks(lens, model_directory):
    table = sl.patch(lens, PAIRS, "energy@2", heads=["0.1"], by_position=True)
    assert "".join(table["token"]) == "<s>" + PAIRS["prompt"][1] + PAIRS["text"][1]
    assert (table["recovered"][: len(PAIRS["prompt"][0])] == 0).all()
    patcher, top = ReferencePatcher(model_directory), table["recovered"].abs().idxmax()
    assert table["recovered"][top] == pytest.approx(
        patcher.compute_recovery(patcher.make_head_patch(0, 1, top)), abs=0.005
    )


def test_mlp_and_residual_patching_match_hooks(lens, model_directory):
    patcher = ReferencePatcher(model_directory)
    mlp = patcher.blocks[1].mlp

    def measure_patched(row, source):
        source_values = patcher.record_output(mlp, source)
        return patcher.measure_feature(row, hooks=[(mlp, lambda *_: source_values)])

    assert compute_recovered(lens, site="mlp", layers=[1]) == pytest.approx(
        [patcher.compute_recovery(measure_patched)], abs=0.005
    )
    assert compute_recovered(lens, site="resid") == pytest.approx([1, 1, 1], abs=0.002)


@pytest.mark.slow
def test_pattern_patching_equals_patching_queries_and_keys(make_model_directory):
    directory = make_model_directory(num_key_value_heads=4)
    lens, patcher = (
        sl.Lens.from_pretrained(directory, device="cpu"),
        ReferencePatcher(directory, "fiedler"),
    )
    attention = patcher.blocks[2].self_attn

    def measure_patched(row, source):
        def make_hook(module):
            source_values = patcher.record_output(module, source)
            return module, lambda _, __, out: torch.cat([source_values[..., :8], out[..., 8:]], -1)

        return patcher.measure_feature(
            row, hooks=[make_hook(attention.q_proj), make_hook(attention.k_proj)]
        )

    actual = compute_recovered(lens, "fiedler@2", site="pattern", heads=["2.0"])
    assert actual == pytest.approx([patcher.compute_recovery(measure_patched)], abs=0.005)
    assert compute_recovered(
        lens, "fiedler@2", site="pattern", layers=[2], together=True
    ) == pytest.approx([1], abs=0.005)
    assert compute_recovered(lens, "fiedler@2", layers=[2]) == [0] * 4


@pytest.mark.parametrize(("into", "name"), [("queries", "q"), ("keys", "k"), ("values", "v")])
@pytest.mark.slow
def test_path_patching_adds_the_sender_output_to_one_input(make_model_directory, into, name):
    directory = make_model_directory(num_key_value_heads=4)
    lens, patcher = sl.Lens.from_pretrained(directory, device="cpu"), ReferencePatcher(directory)
    sender = reference.get_output_projection(patcher.model, 0)
    norm = patcher.blocks[2].input_layernorm
    projection = getattr(patcher.blocks[2].self_attn, f"{name}_proj")

    @torch.no_grad()
    def measure_patched(row, source):
        change = (patcher.record_input(sender, source) - patcher.record_input(sender, row))[
            ..., 8:16
        ]
        stream = patcher.record_input(norm, row) + change @ sender.weight[:, 8:16].T
        projected = projection(norm(stream))[..., :8]
        return patcher.measure_feature(
            row, hooks=[(projection, lambda _, __, out: torch.cat([projected, out[..., 8:]], -1))]
        )

    actual = compute_recovered(lens, heads=["0.1"], receivers=["2.0"], into=into)
    assert (
        actual == pytest.approx([patcher.compute_recovery(measure_patched)], abs=1e-3)
        and abs(actual[0]) > 1e-3
    )


@pytest.mark.parametrize("site", ["head", "pattern", "mlp", "resid"])
@pytest.mark.parametrize("feature", ["hfer@2", "entropy@1.2"])
@pytest.mark.slow
def test_attribution_is_exact_for_nearly_equal_inputs(model_directory, site, feature):
    lens = sl.Lens.from_pretrained(model_directory, device="cpu", dtype="float64")
    a, b = lens.tokenizer("xy")["input_ids"][1:]
    embedding = lens.model.embed.weight.data
    embedding[b] = embedding[a] + 0.002 * embedding[b]
    pair = [{"text": f"Let it be {v}, so {v} + 1 = 2.", "label": v == "x", "pair": 0} for v in "xy"]
    exact, attribution = (
        sl.patch(lens, pair, feature, site=site, method=method)["recovered"]
        for method in ("exact", "attribution")
    )
    np.testing.assert_allclose(attribution, exact, atol=0.03, rtol=0.03)


@pytest.mark.slow
def test_user_hooks_receive_whole_sequences(lens):
    expected = compute_recovered(lens, layers=[1])
    recorded = set()
    with lens.model.hooks([("blocks.1.attn.hook_z", lambda z, hook: recorded.add(z.shape[:2]))]):
        assert compute_recovered(lens, layers=[1]) == pytest.approx(expected, abs=0.002)
    assert recorded == {(1, 1 + len(PAIRS["prompt"][0] + PAIRS["text"][0]))}


@pytest.mark.slow
def test_intervals_resample_pairs_and_need_ten(lens, separable_dataset):
    assert sl.patch(lens, PAIRS, "energy@1", site="mlp")["recovered_low"].isna().all()
    row = sl.patch(
        lens, separable_dataset.sample(frac=1, random_state=0), "energy@1", site="mlp"
    ).iloc[1]
    assert row["recovered_low"] < row["recovered"] < row["recovered_high"]


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_too_few_pairs_warn(lens, method):
    with pytest.warns(UserWarning, match="too few independent pairs"):
        sl.patch(lens, PAIRS, "energy@1", site="mlp", method=method)


def test_an_insignificant_gap_gives_no_interval(lens):
    pairs = sl.twins("copy", 6, wording=2)
    flipped = pairs.assign(label=~pairs["label"], prompt="So " + pairs["prompt"])
    both = pd.concat([pairs, flipped])[["prompt", "text", "label"]]
    both["pair"] = np.arange(len(both)) // 2
    with pytest.warns(UserWarning, match="no clear gap"):
        table = sl.patch(lens, both, "energy@1", site="mlp")
    assert table["recovered"].notna().all() and table["recovered_low"].isna().all()


@pytest.mark.slow
def test_clean_and_corrupted_columns_are_read(lens, model_directory, run_cli):
    texts = (PAIRS["prompt"] + PAIRS["text"]).to_numpy()
    wide = pd.DataFrame({"clean": texts[PAIRS["label"]], "corrupted": texts[~PAIRS["label"]]})
    expected = sl.patch(lens, PAIRS, "energy@1", site="mlp")["recovered"]
    path = "[{text: clean, label: `true`}, {text: corrupted, label: `false`}]"
    for pairs in wide, sl.read_corpus(wide, columns={"candidates": path}):
        actual = sl.patch(lens, pairs, "energy@1", site="mlp")
        np.testing.assert_allclose(actual["recovered"], expected, atol=1e-3)

    wide.to_csv("wide.csv", index=False)
    options = "--feature", "energy@1", "--site", "mlp", "--out", "shares.csv"
    run_cli("patch", "wide.csv", "--model", model_directory, *options)
    np.testing.assert_allclose(pd.read_csv("shares.csv")["recovered"], expected, atol=1e-3)


def test_only_swapped_lemma_perturbations_are_paired(lens):
    kinds = {"exact add_comm": "none", "exact mul_comm": "swapped lemma", "exact": "deleted step"}
    rows = [
        {"text": t, "perturbation": k, "label": k == "none", "pair": "a"} for t, k in kinds.items()
    ]
    with pytest.warns(UserWarning, match="only pairs with a swapped lemma"):
        assert sl.patch(lens, rows, "energy@0", site="resid")["recovered"][0] == pytest.approx(
            1, abs=1e-3
        )


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            PAIRS.assign(text=PAIRS["text"] + [*"." * 5, ""]),
            {},
            "same number of tokens.*'copy2-wrong'",
        ),
        (PAIRS.assign(text="Next come 1 and 2."), {}, "too small to divide by"),
        (
            PAIRS.assign(text="Next come 1 and 2."),
            {"method": "attribution"},
            "too small to divide by",
        ),
        (PAIRS[:5], {}, "'copy2-right' has 1 clean and 0 corrupted"),
        (PAIRS.drop(columns="label"), {}, "one row for each input, with a `label`"),
        (PAIRS, {"site": "neuron"}, "choose from head, pattern, mlp, resid"),
        (PAIRS, {"layers": [7]}, "layer 7 does not exist"),
        (PAIRS, {"receivers": ["2.1"], "site": "mlp"}, 'conflicts with site="mlp"'),
        (PAIRS, {"heads": ["1.0"], "layers": [1]}, "conflicts with layers="),
        (PAIRS, {"heads": ["1.0"], "receivers": ["1.1"]}, "must start in an earlier layer"),
    ],
)
def test_invalid_arguments_raise(lens, rows, options, message):
    with pytest.raises(ValueError, match=message):
        sl.patch(lens, rows, "energy@2", **options)


@pytest.mark.parametrize("feature", ["entropy@2", "fiedler@1.3"])
@pytest.mark.slow
def test_a_feature_is_a_metric_for_transformerlens(lens, feature):
    pair = PAIRS[:2]
    clean, corrupted = lens.tokenizer(
        (pair["prompt"] + pair["text"]).tolist(), return_tensors="pt"
    )["input_ids"].split(1)
    with lens.watch(feature) as metric:
        _, cache = lens.model.run_with_cache(clean)
        clean_value = metric().item()
        lens.model(corrupted)
        (gradient,) = torch.autograd.grad(metric(), lens.model.embed.weight)
        corrupted_value = metric().item()
        values = patching.get_act_patch_attn_head_pattern_all_pos(
            lens.model, corrupted, cache, metric
        )
    actual = sl.patch(lens, pair, feature, site="pattern", layers=range(3))["recovered"]
    np.testing.assert_allclose(
        (values.detach().flatten() - corrupted_value) / (clean_value - corrupted_value),
        actual,
        atol=0.02,
    )
    assert gradient.isfinite().all() and gradient.any() and not lens.adapter.list_user_hooks()
