from collections import Counter

import numpy as np
import pytest
import torch

import spectral_lens as sl
from spectral_lens.causal.ablation import sample_matched_sets
from spectral_lens.engine.batching import BatchPlanner
from spectral_lens.identifiers import Head
from spectral_lens.reducers.baselines import LikelihoodReducer

pytestmark = pytest.mark.slow

REFERENCE_TEXTS = ["a stitch in time", "saves nine, they say"]


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "published"),
    [
        (
            "openai-community/gpt2",
            {(5, 5): 0.93, (5, 1): 0.92, (6, 9): 0.92, (7, 10): 0.92, (7, 2): 0.86},
        ),
        ("distilbert/distilgpt2", {(3, 10): 0.94, (3, 2): 0.87, (4, 9): 0.65, (4, 6): 0.64}),
    ],
)
def test_induction_scores_match_the_published_values(name, published):
    scores = sl.induction_scores(sl.Lens.from_pretrained(name, device="cpu")).set_index(
        ["layer", "head"]
    )
    assert scores["score"].nlargest(len(published)).to_dict() == pytest.approx(published, abs=0.05)
    assert scores["previous_token"].max() > 0.8 and scores["duplicate_token"].max() > 0.5


def test_a_fixed_lag_pattern_scores_one(lens, monkeypatch):
    def set_pattern(pattern, hook):
        rows, keys = pattern.shape[-2:]
        for head, lag in enumerate([9, 1, 10]):
            pattern[:, head] = torch.eye(keys)[(torch.arange(keys - rows, keys) - lag).clamp_min(0)]
        return pattern

    monkeypatch.setattr(BatchPlanner, "_choose_chunk_size", lambda *_: 8)
    with lens.model.hooks([("blocks.1.attn.hook_pattern", set_pattern)]):
        scores = sl.induction_scores(lens, length=10).query("layer == 1 and head < 3")
    np.testing.assert_allclose(scores[["score", "previous_token", "duplicate_token"]], np.eye(3))


def test_random_sets_are_matched_and_distinct():
    target = [Head(1, 0), Head(1, 2), Head(2, 3)]
    sets = sample_matched_sets(target, 4, 1000, np.random.default_rng(0))
    assert len({tuple(heads) for heads in sets} - {tuple(target)}) == len(sets) == 6 * 4 - 1
    assert all(Counter(layer for layer, _ in heads) == {1: 2, 2: 1} for heads in sets)


def test_random_sets_have_low_overlap_and_are_exchangeable_with_the_target():
    rng = np.random.default_rng(0)
    induction = [Head.parse(name) for name in ("5.1", "5.5", "6.9", "7.2", "7.10")]
    overlaps = [
        len({*heads} & {*induction}) for heads in sample_matched_sets(induction, 12, 19, rng)
    ]
    assert sorted(overlaps)[-2] == 1  # plain random draws share two or more in one set of six

    is_target_largest = []
    for _ in range(400):
        effect = rng.standard_cauchy((3, 4))
        target = [Head(1, 0), Head(1, 2), Head(2, 3)]
        sets = [target, *sample_matched_sets(target, 4, 3, rng)]
        is_target_largest.append(
            np.argmax([sum(effect[head] for head in heads) for heads in sets]) == 0
        )
    assert np.mean(is_target_largest) == pytest.approx(1 / 4, abs=0.05)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_study_equals_a_loop_over_ablate(make_model_directory, sample, family):
    lens, texts = sl.Lens.from_pretrained(make_model_directory(family), device="cpu"), sample[:12]
    study = sl.ablation_study(
        lens,
        texts,
        heads=[(1, 1), (0, 0)],
        reference=REFERENCE_TEXTS,
        random_sets=3,
        curve_sets=1,
        feature="energy@2",
    )

    def measure_texts():
        loss = -np.mean([output["logprob"] for output in lens.reduce(texts, LikelihoodReducer())])
        return lens.analyze(texts), loss

    def compute_d(table):
        valid, invalid = (
            table.query(f"layer == 2 and label == {label}")["energy"] for label in (True, False)
        )
        return (valid.mean() - invalid.mean()) / np.sqrt((valid.var() + invalid.var()) / 2)

    baseline, baseline_loss = measure_texts()
    for row in study.conditions.itertuples():
        heads = [tuple(map(int, name[1:].split("H"))) for name in row.heads.split()]
        with lens.ablate(heads, "mean", reference=REFERENCE_TEXTS):
            table, loss = measure_texts()
        changes = study.changes.query(f"condition == {row.condition} and metric == 'smoothness'")
        expected = (table["smoothness"] - baseline["smoothness"]).groupby(table["layer"]).mean()
        np.testing.assert_allclose(changes["change"], expected, atol=1e-5)
        assert row.loss_change == pytest.approx(loss - baseline_loss, abs=1e-4)
        differences = (table["energy"] - baseline["energy"])[table["layer"] == 2].to_numpy()
        paired = (differences[::2] - differences[1::2]).mean()
        assert row.paired_gap_change == pytest.approx(
            paired, abs=1e-5 * float(baseline["energy"].max())
        )
        assert row.gap_change == pytest.approx(compute_d(table) - compute_d(baseline), abs=1e-3)
    assert study.measure == "paired_gap_change"
    assert not lens.adapter.list_user_hooks()


def test_amplified_heads_are_significant_without_labels(model_directory, sample):
    lens = sl.Lens.from_pretrained(model_directory, device="cpu")
    for layer in 1, 2:
        lens.model.blocks[layer].attn.o.weight.data[:, :16] *= 20
    texts = sample[:10].drop(columns="label")
    study = sl.ablation_study(
        lens, texts, heads=[(1, 0), (1, 1), (2, 0), (2, 1)], ks=[], feature="energy@2", mode="zero"
    )
    assert study.p == pytest.approx(1 / 36) and "is more than random" in study.conclusion


@pytest.mark.parametrize("feature", ["hfer@0", "fiedler@0"])
def test_an_upstream_feature_gets_no_p_value(lens, sample, feature):
    study = sl.ablation_study(lens, sample[:10], heads=[(1, 0)], feature=feature, random_sets=1)
    assert "cannot affect" in study.conclusion and study.p is None
    assert study.conditions.query("kind == 'target'")["change"].item() == pytest.approx(0, abs=1e-6)
    assert len(study.record["reference"]) == 2 and study.record["n_texts"] == 8


@pytest.mark.parametrize("mode", ["mean", "zero"])
def test_a_study_ablates_the_patterns_in_the_layer_of_its_feature(lens, mode):
    texts, name = ["a stitch in time saves nine, they say", "or so"], "blocks.1.attn.hook_pattern"
    references = REFERENCE_TEXTS if mode == "mean" else []
    options = {"mode": mode, "reference": REFERENCE_TEXTS, "random_sets": 1}
    study = sl.ablation_study(lens, texts, heads=["1.2"], feature="fiedler@1", **options)
    patterns = [lens.model.run_with_cache(text)[1][name][0, 2] for text in references]

    def replace_pattern(pattern, hook):
        for q in range(pattern.shape[-1]):
            rows = [other[q, : q + 1] for other in patterns if q < len(other)]
            pattern[0, 2, q, : q + 1] = torch.stack(rows).mean(0) if rows else 1 / (q + 1)
        return pattern

    baseline = lens.analyze(texts, layers=[1])["fiedler"].mean()
    with lens.model.hooks([(name, replace_pattern)]):
        expected = lens.analyze(texts, layers=[1])["fiedler"].mean() - baseline
    assert study.conditions["change"][0] == pytest.approx(expected, abs=1e-5)


def test_a_study_reuses_its_checkpoints(lens, sample, tmp_path, forward_call_shapes):
    options = {
        "k": 2,
        "random_sets": 2,
        "curve_sets": 0,
        "mode": "zero",
        "save_as": tmp_path / "study",
    }
    first = sl.ablation_study(lens, sample[:6], **options)
    forward_call_shapes.clear()
    assert sl.ablation_study(lens, sample[:6], **options).conditions.equals(first.conditions)
    assert len(forward_call_shapes) == 1  # the head scores


@pytest.mark.parametrize(
    "feature", ["energy@1", "smoothness@2", "fiedler@2", "hfer@1", "entropy@2", "distance@2.1"]
)
def test_attribution_equals_the_finite_difference(model_directory, sample, feature):
    lens = sl.Lens.from_pretrained(model_directory, device="cpu", dtype="float64")
    texts, name = sample[:3], feature.partition("@")[0]
    location = dict(
        zip(["layer", "head"], map(int, feature.partition("@")[2].split(".")), strict=False)
    )

    def measure_feature():
        table = lens.analyze(texts, "head" in location, metrics=[name])
        return (
            table[(table[list(location)] == list(location.values())).all(axis=1)][name]
            .astype(float)
            .mean()
        )

    def measure_scaled(factor):
        scale = torch.tensor([1, 1, factor, 1], dtype=torch.float64)[:, None]
        with lens.model.hooks([("blocks.0.attn.hook_z", lambda z, hook: z * scale)]):
            return measure_feature()

    exact, attribution = (
        sl.head_effects(lens, texts, feature, method=m, mode="zero")
        for m in ("exact", "attribution")
    )
    assert exact["effect"][2] == pytest.approx(
        measure_scaled(0.0) - measure_feature(), rel=1e-3, abs=1e-6
    )
    assert attribution["effect"][2] == pytest.approx(
        (measure_scaled(0.9999) - measure_scaled(1.0001)) / 0.0002, rel=0.05, abs=1e-4
    )
    assert (exact.query(f"layer > {location['layer']}")["effect"] == 0).all() and len(exact) == 12
    assert all(p.requires_grad and p.grad is None for p in lens.model.blocks[0].mlp.parameters())


def test_invalid_arguments_raise(lens, sample):
    with pytest.raises(ValueError, match="unknown metric 'moments'; choose from fiedler"):
        sl.head_effects(lens, sample, "moments@0")
    with pytest.raises(ValueError, match="valid range is 1 to 12"):
        sl.ablation_study(lens, sample, k=13)
    with pytest.raises(ValueError, match="valid range is 0 to 2"):
        sl.ablation_study(lens, sample, feature="hfer@9")


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("k", 0), ("ks", [1, 13]), ("heads", []), ("random_sets", 0), ("feature", "hfer@1.0")],
)
def test_a_study_error_names_its_parameter(lens, sample, parameter, value):
    with pytest.raises(ValueError) as error:
        sl.ablation_study(lens, sample, **{parameter: value})
    assert error.value.parameter == parameter
