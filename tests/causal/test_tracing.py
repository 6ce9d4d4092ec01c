import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import spectral_lens as sl
from spectral_lens.causal.tracing import PairedDifferences
from spectral_lens.identifiers import Head

pytestmark = pytest.mark.slow

CIRCUIT_HEADS = [Head(1, 2), Head(2, 1)]


@pytest.fixture(scope="module")
def circuit_lens(make_model_directory):
    """The tokens T and F differ only in the sign of one coordinate, which two heads alone read."""
    lens = sl.Lens.from_pretrained(
        make_model_directory(num_key_value_heads=4, num_hidden_layers=4), device="cpu"
    )
    model = lens.model
    true, false = lens.tokenizer("TF")["input_ids"][1:]
    embedding = model.embed.weight.data
    embedding[:, :2] = 0
    embedding[true, 1] = 3
    embedding[false] = embedding[true]
    embedding[[true, false], 0] = embedding.new_tensor([1, -1])
    for block in model.blocks:
        for projection in block.attn.q, block.attn.k, block.attn.v:
            projection.weight.data[:, :2] = 0
        block.attn.o.weight.data[0] = 0
        block.attn.o.weight.data *= 0.01
        block.mlp.out.weight.data *= 0
    for layer, head in CIRCUIT_HEADS:
        attention = model.blocks[layer].attn
        attention.q.weight.data[8 * head :][:8] = 0
        attention.v.weight.data[8 * head, 0] = 10
        attention.o.weight.data[1, 8 * head] = 0.1
    return lens


def build_pairs(count, seed=0):
    words = np.random.default_rng(seed).choice(list("abcdefgh"), (count, 12))
    return pd.DataFrame(
        {
            "text": f"{''.join(w[:6])} {marker} {''.join(w[6:])}",
            "label": marker == "T",
            "pair": pair,
        }
        for pair, w in enumerate(words)
        for marker in "TF"
    )


@pytest.fixture(scope="module")
def circuit_trace(circuit_lens):
    return sl.trace(circuit_lens, build_pairs(25), feature="energy@3", heads=CIRCUIT_HEADS)


def test_trace_recovers_a_known_circuit(circuit_trace):
    assert (
        circuit_trace.found
        and set(circuit_trace.carriers) == set(CIRCUIT_HEADS)
        and circuit_trace.first_layer == 1
    )
    assert "L1H2" in circuit_trace.conclusion and "L2H1" in circuit_trace.conclusion
    assert abs(circuit_trace.gap_left) < 0.02 and circuit_trace.p == 1 / 16
    assert "too few for a test" in circuit_trace.conclusion
    parts = circuit_trace.parts.set_index("part")["recovered"]
    assert parts["suspects"] == pytest.approx(1, abs=0.02)
    assert parts["signal"] + parts["graph"] == pytest.approx(1, abs=0.1)
    assert circuit_trace.positions["token"].iloc[0] == "F"


def test_trace_selects_a_feature_and_its_heads(circuit_lens):
    result = sl.trace(circuit_lens, build_pairs(25), random_sets=1)
    assert result.found and result.feature.layer >= 1 and result.n_pairs == 15
    reachable = {head for head in CIRCUIT_HEADS if head.layer <= result.feature.layer}
    assert set(result.carriers) & reachable


def test_heads_in_the_layer_of_the_feature_lose_their_patterns_too(lens):
    every_head = [Head(0, head) for head in range(4)]
    result = sl.trace(lens, build_pairs(25), feature="loop@0", heads=every_head)
    assert result.gap_left == pytest.approx(0, abs=1e-4)
    assert set(result.heads["site"]) == {"pattern and output"}


@pytest.mark.parametrize("source", ["values", "head_output"])
def test_the_signal_is_patched_at_the_source_of_the_graph(model_directory, source):
    """Layer 0 attends uniformly, so the signal has the whole gap."""
    lens = sl.Lens.from_pretrained(model_directory, device="cpu")
    lens.model.blocks[0].attn.q.weight.data *= 0
    lens.model.embed.weight.data[lens.tokenizer("T")["input_ids"][1]] = 0
    result = sl.trace(lens, build_pairs(14), feature="energy@0", graph=sl.Graph(source=source))
    parts = result.parts.set_index("part")["recovered"]
    assert parts[["signal", "graph"]].tolist() == pytest.approx([1, 0], abs=1e-3)


def test_the_conclusion_starts_with_the_answer_and_gives_the_disjoint_sets(circuit_trace):
    conclusion = circuit_trace.conclusion
    assert conclusion.startswith("The named heads affect the gap in energy@3")
    assert "The 9 of 15 random sets that share no head" in conclusion  # 3 * 3 of 4 * 4 - 1
    assert f"is {circuit_trace.gap['gap']:+.3g} (95% interval" in conclusion


def test_named_heads_are_never_dropped(circuit_lens):
    with pytest.raises(ValueError, match='heads="L3H0" lies after energy@2'):
        sl.trace(circuit_lens, build_pairs(25), feature="energy@2", heads=["1.2", "3.0"])
    result = sl.trace(circuit_lens, build_pairs(25), heads=["3.0"], random_sets=1)
    assert result.feature.layer == 3 and result.suspects == [Head(3, 0)]


def test_top_heads_are_found_on_other_pairs_and_compared_with_a_behavior(circuit_lens, tmp_path):
    def compute_mean_logit(logits):
        return logits[0, -6:, 40].mean()

    result = sl.trace(
        circuit_lens, build_pairs(25), feature="energy@3", behavior=compute_mean_logit, heads="top"
    )
    assert set(result.suspects) == set(CIRCUIT_HEADS) and result.n_pairs == 15
    assert result.behavior["correlation"] > 0.9 and abs(result.behavior["gap_left"]) < 0.1
    result.save(tmp_path / "trace")
    assert (tmp_path / "trace" / "summary.json").read_text().count("compute_mean_logit") > 1

    early = sl.trace(
        circuit_lens, build_pairs(25), feature="energy@1", behavior=compute_mean_logit, heads="top"
    )
    assert early.suspects == CIRCUIT_HEADS[:1] and early.behavior["later"] > 0.2
    assert early.behavior["gap_left"] > 0.2 > abs(early.gap_left)


def test_save_writes_the_summary_tables_and_report(circuit_trace, tmp_path):
    circuit_trace.save(tmp_path / "trace")
    summary = json.loads((tmp_path / "trace" / "summary.json").read_text())
    assert (summary["format_version"], summary["gap_left"]) == (3, circuit_trace.gap_left)
    assert pd.read_parquet(tmp_path / "trace" / "heads.parquet").equals(circuit_trace.heads)
    assert (tmp_path / "trace" / "report.html").read_text().count("<img") == 8


def test_trace_stops_without_a_gap(circuit_lens, forward_call_shapes, tmp_path):
    pairs = build_pairs(25)
    flip = np.random.default_rng(0).random(25) < 0.5
    result = sl.trace(circuit_lens, pairs.assign(label=pairs["label"] ^ flip.repeat(2)))
    assert (
        not result.found
        and result.gap_left is None
        and result.p is None
        and len(forward_call_shapes) == 4
    )
    assert "No gap" in result.conclusion and "90% power" in result.conclusion
    result.save(tmp_path / "trace")
    assert "too few" in sl.trace(circuit_lens, build_pairs(8)).conclusion


def test_the_false_positive_rate_is_about_five_percent_at_most(lens, monkeypatch):
    """The real differences of one pass, with labels flipped at random within pairs."""
    pairs = sl.twins("copy", 20, wording=2)
    measure_differences, cache = PairedDifferences.from_sweep, {}

    def flip_labels(sweep, title):
        if title not in cache:
            cache[title] = measure_differences(sweep, title)
        gaps = cache[title]
        signs = rng.choice([-1, 1], (len(gaps.groups), 1))
        return replace(gaps, differences=signs * gaps.differences)

    class GapConfirmed(Exception):
        pass

    def stop_trace(*_, **__):
        raise GapConfirmed

    monkeypatch.setattr(PairedDifferences, "from_sweep", flip_labels)
    monkeypatch.setattr(PairedDifferences, "to_table", lambda *_: None)
    monkeypatch.setattr("spectral_lens.causal.tracing.induction_scores", stop_trace)
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(60):
        try:
            sl.trace(lens, pairs)
        except GapConfirmed:
            false_positive_count += 1
    assert false_positive_count <= 4


def test_trace_resumes_from_checkpoints(
    circuit_lens, circuit_trace, tmp_path, forward_call_shapes, monkeypatch
):
    options = {"feature": "energy@3", "heads": CIRCUIT_HEADS, "save_as": tmp_path / "trace"}

    def interrupt_run(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("spectral_lens.causal.tracing.run_study", interrupt_run)
        sl.trace(circuit_lens, build_pairs(25), **options)
    assert sl.trace(circuit_lens, build_pairs(25), **options).conclusion == circuit_trace.conclusion
    forward_call_shapes.clear()
    assert sl.trace(circuit_lens, build_pairs(25), **options).heads.equals(circuit_trace.heads)
    assert (
        len(forward_call_shapes) == 3
    )  # the head scores, and the means for the ablation and for the paths


def test_ablation_study_and_head_effects_measure_the_same_paired_gap(circuit_lens):
    pairs = build_pairs(14)
    options = {"reference": ["abc T def", "abc F def"]}
    effects = sl.head_effects(circuit_lens, pairs, "energy@3", **options).set_index(
        ["layer", "head"]
    )
    study = sl.ablation_study(
        circuit_lens, pairs, feature="energy@3", heads=CIRCUIT_HEADS[:1], **options
    )
    target = study.conditions.iloc[0]
    assert effects["effect"][CIRCUIT_HEADS[0]] == pytest.approx(
        target["paired_gap_change"], rel=1e-3
    )
    assert set(effects["effect"].abs().nlargest(2).index) == set(CIRCUIT_HEADS)
    assert study.measure == "paired_gap_change" and study.p == 1 / 4


def test_ablation_without_a_baseline_gap_is_untested(circuit_lens):
    pairs = build_pairs(14)
    pairs["label"] ^= (pairs["pair"] % 2).astype(bool)
    for rows in pairs, pairs.drop(columns="pair"):
        study = sl.ablation_study(
            circuit_lens, rows, feature="energy@3", heads=CIRCUIT_HEADS, ks=[], mode="zero"
        )
        assert study.p is None and "untested" in study.conclusion


def test_few_groups_give_no_interval(circuit_lens):
    effects = sl.head_effects(circuit_lens, build_pairs(1), "energy@1", mode="zero")
    assert effects["effect"].any() and effects["effect_low"].isna().all()
    study = sl.ablation_study(
        circuit_lens, build_pairs(4), feature="energy@3", heads=CIRCUIT_HEADS, ks=[], mode="zero"
    )
    assert study.p is None and "too few groups for an interval" in study.conclusion


@pytest.mark.downloads
def test_gpt2_induction_heads_recover_the_binding_gap():
    lens = sl.Lens.from_pretrained("openai-community/gpt2", device="cpu")
    pairs = sl.twins("binding", 6, seed=3)
    induction = ["5.1", "5.5", "6.9", "7.2", "7.10"]
    assert sl.patch(lens, pairs, "entropy@7", heads=induction, together=True)["recovered"][0] > 0.6
    exact, attribution = (
        sl.patch(lens, pairs, "entropy@7", layers=[5, 6], method=method)["recovered"]
        for method in ("exact", "attribution")
    )
    assert exact.idxmax() == 1 and exact.corr(attribution) > 0.8
