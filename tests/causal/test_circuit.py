import json
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import spectral_lens as sl
from spectral_lens.causal import circuit_discovery
from tests import tiny_models

ANSWER, DISTRACTOR = 5, 9
PLANTED_EDGES = {("embed", "L0H0-1.v"), ("L0H1", "L2H2-3.v"), ("L2H3", "output")}


def make_token_pairs(count=4, lengths=(6,)):
    """Return pairs that share two tokens, and then have different tokens in two positions."""
    rng = np.random.default_rng(0)
    clean = [rng.integers(2, 100, lengths[index % len(lengths)]) for index in range(count)]
    corrupted = [ids + 100 * np.isin(np.arange(len(ids)), [2, 4]) for ids in clean]
    clean, corrupted = ([ids.tolist() for ids in rows] for rows in (clean, corrupted))
    return sl.make_pairs(clean, corrupted, answers=ANSWER, distractors=DISTRACTOR)


def split_tokens(pairs, circuit):
    """Return the training pairs and the test pairs, as clean and corrupted `[1, token]` tensors."""
    is_test = pairs["id"].isin(circuit.record["test_ids"])
    halves = [[torch.tensor([ids]) for ids in pairs["text"][rows]] for rows in (~is_test, is_test)]
    return [list(zip(half[::2], half[1::2], strict=True)) for half in halves]


def compute_logit_diff(logits):
    return logits[0, -1, ANSWER] - logits[0, -1, DISTRACTOR]


def get_scores(circuit):
    return circuit.edges.set_index(["sender", "receiver"])["score"]


def run_llama(model, tokens, masks=None, source=None, last_layer=2):
    """Run a Llama edge by edge. Return the senders' outputs, the stream and the last pattern."""
    outputs = {"embed": model.model.embed_tokens(tokens)[0]}

    def read_stream(receiver, senders):
        if masks is None:
            return sum(outputs[name] for name in senders)
        return sum(source[s] + masks[s, receiver] * (outputs[s] - source[s]) for s in senders)

    n = tokens.shape[1]
    cos, sin = model.model.rotary_emb(outputs["embed"], torch.arange(n)[None])
    for layer, block in enumerate(model.model.layers[: last_layer + 1]):
        senders, attention, patterns = list(outputs), block.self_attn, []
        for head in range(4):
            shared = f"{head // 2 * 2}-{head // 2 * 2 + 1}", head // 2
            q, k, v = (
                getattr(attention, f"{name}_proj")(
                    block.input_layernorm(read_stream(f"L{layer}H{span}.{name}", senders))
                ).view(n, -1, 8)[:, index]
                for name, span, index in [("q", head, head), ("k", *shared), ("v", *shared)]
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=0)
            scores = q[0, 0] @ k[0, 0].T / 8**0.5 + torch.full((n, n), -torch.inf).triu(1)
            patterns.append(scores.softmax(-1))
            output_weight = attention.o_proj.weight[:, 8 * head : 8 * head + 8]
            outputs[f"L{layer}H{head}"] = patterns[-1] @ v @ output_weight.T
        stream = read_stream(f"MLP{layer}", list(outputs))
        outputs[f"MLP{layer}"] = block.mlp(block.post_attention_layernorm(stream))
    return outputs, read_stream("output", list(outputs)), torch.stack(patterns)


@pytest.mark.parametrize("feature", ["logit_diff", "energy@1"])
def test_grouped_query_attention_matches_a_model_with_explicit_edges(
    lens, model_directory, feature
):
    pairs = make_token_pairs(lengths=(6, 8, 7))
    circuit = sl.find_circuit(lens, pairs, feature, edge_counts=[25])
    training, test = split_tokens(pairs, circuit)
    model = AutoModelForCausalLM.from_pretrained(model_directory).requires_grad_(False)
    edges = get_scores(circuit).index

    def measure_feature(clean, corrupted, mask):
        source, *_ = run_llama(model, corrupted)
        masks = dict(zip(edges, mask, strict=True))
        _, stream, pattern = run_llama(model, clean, masks, source, 1 if "@" in feature else 2)
        if feature == "logit_diff":
            return compute_logit_diff(model.lm_head(model.model.norm(stream))[None])
        weights = (pattern + pattern.mT).mean(0) / 2
        return torch.trace(stream.T @ (weights.sum(1).diag() - weights) @ stream)

    gradients = []
    for pair in training:
        for value in 1 / 6, 1 / 2, 5 / 6:
            mask = torch.full([len(edges)], value, requires_grad=True)
            gradients += torch.autograd.grad(measure_feature(*pair, mask), mask)
    expected = torch.stack(gradients).mean(0)
    np.testing.assert_allclose(get_scores(circuit), expected, atol=1e-4 * expected.abs().max())

    empty, kept, whole = (
        sum(measure_feature(*pair, 1.0 * (torch.arange(len(edges)) < count)) for pair in test)
        for count in (0, 25, len(edges))
    )
    assert circuit.gap["gap"] == pytest.approx((whole - empty).item() / len(test), rel=1e-3)
    actual = circuit.faithfulness["faithfulness"].item()
    assert actual == pytest.approx(((kept - empty) / (whole - empty)).item(), abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_scores_and_faithfulness_match_transformer_lens(make_model_directory, family):
    oracle = pytest.importorskip("transformer_lens.tools.analysis.attribution_patching")
    if not hasattr(oracle, "faithfulness"):
        pytest.skip("this TransformerLens has no faithfulness")
    from experiments.benchmarks.circuit import name_node, sum_positions

    lens = sl.Lens.from_pretrained(make_model_directory(family), device="cpu")
    pairs = make_token_pairs(2)
    circuit = sl.find_circuit(lens, pairs, "logit_diff", method="eap", edge_counts=[40])
    ((clean, corrupted),), (test_pair,) = split_tokens(pairs, circuit)

    # The oracle differentiates its second input, and has an edge for each position.
    config = oracle.EdgeAttributionConfig(granularity="edge")
    result = oracle.attribution_patch(
        lens.model.eval(), corrupted, clean, compute_logit_diff, config
    )
    expected = -sum_positions(result.edge_scores)
    scores = get_scores(circuit)
    assert set(scores.index) == set(expected.index)
    np.testing.assert_allclose(scores, expected[scores.index], atol=1e-4)

    top_edges = set(scores.index[:40])
    kept = [edge for edge in result.edge_scores if tuple(map(name_node, edge)) in top_edges]
    expected = oracle.faithfulness(lens.model, *test_pair, compute_logit_diff, kept).recovered
    assert circuit.faithfulness["faithfulness"].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "edge_count"), [("qwen3_moe", 82), ("gpt_neox", 102), ("opt", 110)]
)
def test_all_edges_keep_the_whole_gap_and_no_edges_none(
    make_model_directory, monkeypatch, family, edge_count
):
    if family == "opt" and version("transformer-lens").startswith("3."):
        pytest.skip("this TransformerLens cannot replace the input of OPT's MLP")
    monkeypatch.setitem(
        tiny_models.FAMILIES, "opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}
    )
    lens = sl.Lens.from_pretrained(make_model_directory(family), device="cpu")
    pairs = make_token_pairs()
    circuit = sl.find_circuit(lens, pairs, "entropy@1", method="eap", edge_counts=[0, edge_count])
    assert len(circuit.edges) == edge_count
    actual = circuit.faithfulness[["faithfulness", "random"]]
    np.testing.assert_allclose(actual, [[0, 0], [1, 1]], atol=1e-3)
    table = lens.analyze(pairs[pairs["id"].isin(circuit.record["test_ids"])], layers=[1])
    means = table.groupby("label")["entropy"].mean()
    assert circuit.gap["gap"] == pytest.approx(means[True] - means[False], abs=1e-5)


def test_integrated_gradients_sum_to_the_gap(lens, monkeypatch):
    midpoints = tuple((index + 0.5) / 24 for index in range(24))
    monkeypatch.setitem(circuit_discovery._MASK_VALUES, "eap-ig", midpoints)
    pairs = make_token_pairs(2)
    circuit = sl.find_circuit(lens, pairs, "energy@0", edge_counts=[0])
    training = pairs[~pairs["id"].isin(circuit.record["test_ids"])]
    clean, corrupted = lens.analyze(training, layers=[0])["energy"]
    assert circuit.edges["score"].sum() == pytest.approx(clean - corrupted, rel=0.01)


@pytest.fixture(scope="module")
def planted_circuit(tmp_path_factory):
    """Two heads relay whether a token is above 100, through dimensions 1, 2 and 3 of the stream."""
    directory = tiny_models.save_model(tmp_path_factory.mktemp("planted"), initializer_range=0.02)
    model = AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 5
    model.model.embed_tokens.weight[:, 1] = torch.where(torch.arange(264) < 100, 1.0, -1.0)
    for layer, head, dimension in (0, 1, 1), (2, 3, 2):
        attention = model.model.layers[layer].self_attn
        attention.v_proj.weight[8 * (head // 2), dimension] = 1
        attention.o_proj.weight[dimension + 1, 8 * head] = 1
    model.lm_head.weight[ANSWER, 3] = 5
    model.save_pretrained(directory)
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    return sl.find_circuit(lens, make_token_pairs(24), "logit_diff", edge_counts=[2, 3, 20])


def test_planted_edges_come_first_and_are_faithful(planted_circuit):
    assert set(get_scores(planted_circuit).index[:3]) == PLANTED_EDGES
    curve = planted_circuit.faithfulness
    np.testing.assert_allclose(curve["faithfulness"], [0, 1, 1], atol=0.1)
    np.testing.assert_allclose(curve["random"], 0, atol=0.1)
    assert (curve["faithfulness_low"] <= curve["faithfulness_high"]).all()
    assert planted_circuit.edge_count == 3
    assert "The top 3 of 190 edges keep" in planted_circuit.conclusion


def test_a_saved_circuit_loads_again(planted_circuit, tmp_path):
    planted_circuit.save(tmp_path)
    loaded = sl.Circuit.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.edges, planted_circuit.edges)
    pd.testing.assert_frame_equal(loaded.faithfulness, planted_circuit.faithfulness)
    assert loaded.summary() == planted_circuit.summary()
    labels = {text.get_text() for text in loaded.plot().axes[0].texts}
    assert labels - {""} == {"embed", "L0H1", "L2H3", "output"}

    summary_path = tmp_path / "summary.json"
    summary_path.write_text(json.dumps(loaded.summary() | {"format_version": 2}))
    with pytest.raises(ValueError, match="format_version 2"):
        sl.Circuit.load(tmp_path)
    summary_path.write_text('{"format_version": 1}')
    with pytest.raises(ValueError, match="does not hold a saved circuit"):
        sl.Circuit.load(tmp_path)


@pytest.mark.parametrize(
    ("estimates", "half_width", "expected"),
    [([0.5, 0.9, 1.0], 0.05, 20), ([0.9, 0.1, 0.9], 0.05, 30), ([1.0, 1.0, 1.0], 0.3, None)],
)
def test_a_faithful_circuit_needs_a_narrow_interval_and_a_stable_curve(
    estimates, half_width, expected
):
    values = np.array([*estimates, 1.0])
    widths = np.array([half_width] * 3 + [0])
    curve = pd.DataFrame({"edge_count": [10, 20, 30, 40], "faithfulness": values})
    curve = curve.assign(faithfulness_low=values - widths, faithfulness_high=values + widths)
    assert sl.Circuit("loss", pd.DataFrame(index=range(40)), curve, {}, {}).edge_count == expected


def test_an_unclear_gap_confirms_no_circuit(lens):
    def sign_by_pair(logits, row):
        return compute_logit_diff(logits) * (-1) ** int(row["pair"])

    circuit = sl.find_circuit(lens, make_token_pairs(24), sign_by_pair, edge_counts=[189])
    assert circuit.gap["gap_low"] < 0 < circuit.gap["gap_high"]
    assert circuit.faithfulness["faithfulness_low"].isna().all()
    assert "No gap was confirmed" in circuit.conclusion


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "qwen3_5_text", "deepseek_v3"])
def test_other_architectures_raise(make_model_directory, family):
    lens = sl.Lens.from_pretrained(make_model_directory(family), device="cpu")
    with pytest.raises(ValueError, match="plain sum"):
        sl.find_circuit(lens, make_token_pairs(), "energy@2")


def test_bfloat16_passes_the_check_and_agrees_with_float32(lens, model_directory):
    half_lens = sl.Lens.from_pretrained(model_directory, device="cpu", dtype="bfloat16")
    rounded, precise = (
        get_scores(sl.find_circuit(model, make_token_pairs(), "kl", edge_counts=[0]))
        for model in (half_lens, lens)
    )
    assert rounded.corr(precise) > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact"}, "method"),
        ({"edge_counts": [191]}, r"edge_counts=\[191\] must be integers in 0 to 190"),
        ({"edge_counts": [0.01]}, "edge_counts"),
        ({"feature": ["loss", "kl"]}, "must be only one"),
        ({"feature": lambda logits: logits.sum().item()}, "has no gradient"),
        ({"feature": lambda logits: logits[0, 0, 0]}, "too little to divide by"),
        ({"pairs": make_token_pairs(1)}, "several problems"),
    ],
)
def test_bad_input_raises(lens, options, message):
    with pytest.raises(ValueError, match=message):
        sl.find_circuit(lens, **{"pairs": make_token_pairs(), "feature": "logit_diff"} | options)
