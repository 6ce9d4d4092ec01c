"""Pairs with answers, and behaviours against hooks on plain transformers in float64."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import spectral_lens as sl
from spectral_lens.causal.sweep import Sweep
from tests import reference

CLEAN = ["ab cd ab", "xy zw xy q", "one two on"]
CORRUPTED = ["ab cd cd", "xy zw zw q", "one two tw"]
ANSWERS, DISTRACTORS = ["c", "z", "e"], ["a", "x", "o"]
PAIRS = sl.make_pairs(CLEAN, CORRUPTED, answers=ANSWERS, distractors=DISTRACTORS)
pytestmark = pytest.mark.filterwarnings(
    "ignore:these pairs have no clear gap", "ignore:too few independent pairs"
)


def compute_first_logit(logits):
    return logits[:, 0, 5] + logits[:, -1, 7]


def compute_expected_recovery(directory, behavior, layer, head, has_answers=True):
    model, tokenizer = reference.load_model(directory)
    projection = reference.get_output_projection(model, layer)

    def run_model(text, hook):
        with projection.register_forward_pre_hook(hook), torch.no_grad():
            return model(torch.tensor([tokenizer(text)["input_ids"]])).logits

    def run_pair(clean, corrupted, answer, distractor):
        recorded = []

        def patch_head(_, inputs):
            outputs = inputs[0].unflatten(-1, (4, -1)).clone()
            outputs[:, :, head] = recorded[0].unflatten(-1, (4, -1))[:, :, head]
            return outputs.flatten(-2)

        clean_logits = run_model(clean, lambda _, inputs: recorded.append(inputs[0]))
        answer, distractor = tokenizer.convert_tokens_to_ids([answer, distractor])

        def score_logits(logits, text):
            if callable(behavior):
                return behavior(logits).item()
            positions = slice(-1, None) if has_answers else slice(-1)
            logprobs, expected = (x[0, positions].log_softmax(-1) for x in (logits, clean_logits))
            targets = torch.tensor([answer] if has_answers else tokenizer(text)["input_ids"][1:])
            return {
                "logit_diff": logits[0, -1, answer] - logits[0, -1, distractor],
                "loss": torch.nn.functional.nll_loss(logprobs, targets),
                "kl": (expected.exp() * (expected - logprobs)).sum(-1).mean(),
            }[behavior].item()

        baseline = score_logits(run_model(corrupted, lambda *_: None), corrupted)
        patched = score_logits(run_model(corrupted, patch_head), corrupted)
        return patched - baseline, score_logits(clean_logits, clean) - baseline

    change, gap = np.sum([*map(run_pair, CLEAN, CORRUPTED, ANSWERS, DISTRACTORS)], 0)
    return change / gap


@pytest.mark.parametrize("behavior", ["logit_diff", "loss", "kl", compute_first_logit])
def test_behavior_patching_matches_hooks(lens, model_directory, behavior):
    actual = sl.patch(lens, PAIRS, behavior, heads=["0.1", "2.3"])["recovered"].tolist()
    expected = [compute_expected_recovery(model_directory, behavior, *h) for h in ((0, 1), (2, 3))]
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("behavior", ["loss", "kl"])
def test_without_answers_the_response_is_scored(lens, model_directory, behavior):
    actual = sl.patch(lens, sl.make_pairs(CLEAN, CORRUPTED), behavior, heads=["1.2"])
    expected = compute_expected_recovery(model_directory, behavior, 1, 2, has_answers=False)
    assert actual["recovered"].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("gemma3_text", {"final_logit_softcapping": 1.0})]
)
def test_logits_include_the_final_norm_and_soft_cap(make_model_directory, family, options):
    directory = make_model_directory(family, **options)
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    actual = sl.patch(lens, PAIRS, "logit_diff", heads=["1.0"])["recovered"].item()
    expected = compute_expected_recovery(directory, "logit_diff", 1, 0)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_attribution_of_a_behavior_is_its_derivative(make_model_directory):
    """With small weights the model is nearly linear, so the estimate approaches the patch."""
    lens = sl.Lens.from_pretrained(make_model_directory(initializer_range=0.01), device="cpu")
    exact, estimate = (
        sl.patch(lens, PAIRS, "logit_diff", method=method)["recovered"]
        for method in ("exact", "attribution")
    )
    assert (estimate - exact).abs().max() < 0.1 * exact.abs().max()


def test_attribution_rejects_a_function_without_a_gradient(lens):
    with pytest.raises(ValueError, match="lambda has no gradient"):
        sl.patch(lens, PAIRS, lambda logits: logits[0, -1, 3].item(), method="attribution")


def test_a_function_may_take_the_row(lens):
    def compute_difference(logits, row):
        tokens = json.loads(row["answer_tokens"]) + json.loads(row["distractor_tokens"])
        answer, distractor = lens.tokenizer.convert_tokens_to_ids(tokens)
        return logits[0, -1, answer] - logits[0, -1, distractor]

    actual, expected = (
        sl.patch(lens, PAIRS, behavior, layers=[1])["recovered"].tolist()
        for behavior in (compute_difference, "logit_diff")
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_token_ids_give_the_results_of_strings(lens):
    clean, corrupted = (lens.tokenizer(texts)["input_ids"] for texts in (CLEAN, CORRUPTED))
    answers, distractors = map(lens.tokenizer.convert_tokens_to_ids, (ANSWERS, DISTRACTORS))
    pairs = sl.make_pairs(clean, corrupted, answers=torch.tensor(answers), distractors=distractors)
    actual, expected = (sl.patch(lens, p, "logit_diff", layers=[0]) for p in (pairs, PAIRS))
    pd.testing.assert_frame_equal(actual, expected)


def test_checkpoints_are_not_shared_between_answers_or_functions(lens, tmp_path):
    swapped = sl.make_pairs(CLEAN, CORRUPTED, answers=DISTRACTORS, distractors=ANSWERS)
    jobs = [(PAIRS, "loss"), (swapped, "loss")]
    jobs += [(PAIRS, lambda logits: logits[0, -1, 3]), (PAIRS, lambda logits: logits[0, -1, 4])]
    tables = [sl.patch(lens, *job, heads=["0.0"], save_as=tmp_path / "out") for job in jobs]
    assert len({table["recovered"].item() for table in tables}) == 4


def test_unequal_pairs_are_listed_or_skipped(lens):
    clean, corrupted = ["ab", "abc", "abcd"], ["abc", "abd", "ab"]
    with pytest.raises(ValueError, match="2 of 3 pairs do not: 0 has 3 and 4, 2 has 5 and 3"):
        sl.make_pairs(clean, corrupted, tokenizer=lens.tokenizer)
    with pytest.raises(ValueError, match=r"'0-corrupted' has 3 and 4, '2-corrupted' has 5 and 3"):
        sl.patch(lens, sl.make_pairs(clean, corrupted), "kl")
    with pytest.warns(UserWarning, match="they are skipped"):
        pairs = sl.make_pairs(
            clean, corrupted, answers=[1, 2, 3], tokenizer=lens.tokenizer, skip_bad=True
        )
    assert pairs[["text", "answer_tokens"]].values.tolist() == [["abc", "[2]"], ["abd", "[2]"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answers": "c"}, "needs an answer and a distractor"),
        ({"answers": "cd", "distractors": "a"}, "'cd' in answer_tokens is not one token"),
        ({"answers": 5, "distractors": 999}, "999 in distractor_tokens is not one token"),
        ({"answers": ["a", "b"]}, "answers has 2 entries, but clean has 3"),
        ({"skip_bad": True}, "skip_bad=True needs tokenizer"),
    ],
)
def test_bad_answers_raise(lens, options, message):
    with pytest.raises(ValueError, match=message):
        sl.patch(lens, sl.make_pairs(CLEAN, CORRUPTED, **options), "logit_diff")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_files_with_clean_and_corrupted_columns_are_pairs(tmp_path, suffix):
    frame = pd.DataFrame({"clean": CLEAN, "corrupted": CORRUPTED, "answer": [" c", "7", " "]})
    path = tmp_path / f"pairs.{suffix}"
    if suffix == "csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True)
    corpus = sl.read_corpus(path)
    assert corpus["text"][corpus["label"]].tolist() == CLEAN
    assert corpus["answer_tokens"][1::2].tolist() == ['[" c"]', '["7"]', '[" "]']
    pd.testing.assert_frame_equal(sl.read_corpus(corpus), corpus)


@pytest.mark.parametrize("wording", range(3))
def test_answers_of_the_built_in_prompts_hold_by_construction(wording):
    for task, corrupted_counts in {"ioi": [2, 1], "ioi_abc": [1, 1]}.items():
        for row in sl.twins(task, 30, wording=wording).itertuples():
            tokens = json.loads(row.answer_tokens) + json.loads(row.distractor_tokens)
            expected = [1, 2] if row.label else corrupted_counts
            assert [row.text.count(name) for name in tokens] == expected
    for row in sl.twins("greater_than", 30, wording=wording)[::2].itertuples():
        start = int(json.loads(row.positions)["YEAR"][2:])
        assert list(map(int, json.loads(row.answer_tokens))) == list(range(start + 1, 100))
        assert list(map(int, json.loads(row.distractor_tokens))) == list(range(start + 1))


class SignalNorm(sl.Reducer):
    def update(self, state, view):
        return view.signal.norm()


FEATURES = ["logit_diff", "energy@1", "fiedler@2.1", (sl.Metric("norm", SignalNorm()), 1)]


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("function", [sl.patch, sl.head_effects])
def test_a_list_of_features_equals_a_sweep_for_each(lens, function, method):
    options = {"method": method} | (
        {"layers": [0, 2]} if function is sl.patch else {"mode": "zero"}
    )
    table = function(lens, PAIRS, FEATURES, **options)
    column = "recovered" if function is sl.patch else "effect"
    assert table["feature"].unique().tolist() == ["logit_diff", "energy@1", "fiedler@2.1", "norm@1"]
    for feature, (_, rows) in zip(FEATURES, table.groupby("feature", sort=False), strict=True):
        expected = function(lens, PAIRS, feature, **options)[column]
        assert expected.any()
        np.testing.assert_allclose(rows[column], expected, atol=1e-3 * expected.abs().max())


@pytest.mark.slow
def test_a_study_tests_a_behavior_and_describes_the_other_features(lens):
    options = {"heads": ["2.1"], "mode": "zero", "random_sets": 1}
    study = sl.ablation_study(lens, PAIRS, feature=["logit_diff", FEATURES[-1]], **options)
    expected = sl.head_effects(lens, PAIRS, "logit_diff", mode="zero")["effect"][9]
    assert study.conditions["paired_gap_change"][0] == pytest.approx(expected, abs=1e-4)
    assert study.summary()["feature"] == "logit_diff" and "norm" in set(study.changes["metric"])


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_named_positions_pool_pairs_of_different_templates(lens, method):
    positions = {"second": ["cd a", "zw x", 9], "END": -1}
    pairs = sl.make_pairs(CLEAN, CORRUPTED, answers="c", distractors="a", positions=positions)
    options = {"heads": ["0.1"], "by_position": True, "method": method}
    table = sl.patch(lens, pairs, "logit_diff", **options)
    changes, total_gap = 0, 0
    for index, position in enumerate([7, 7, 9]):  # after the BOS token
        pair = pairs[2 * index :][:2].drop(columns="positions")
        by_index = sl.patch(lens, pair, "logit_diff", **options)
        gap = by_index.attrs["spectral_lens"]["gap"]
        changes += gap * by_index["recovered"].to_numpy()[[position, -1]]
        total_gap += gap
    assert table["position"].tolist() == ["second", "END"]
    np.testing.assert_allclose(table["recovered"], changes / total_gap, atol=1e-4)


def test_sites_share_forward_calls_while_the_device_has_room(
    lens, forward_call_shapes, simulate_oom, monkeypatch
):
    def run_sweep():
        forward_call_shapes.clear()
        table = sl.patch(lens, PAIRS, ["logit_diff", "entropy@1"], by_position=True)
        return table["recovered"].to_numpy(), len(forward_call_shapes)

    tiled, tiled_call_count = run_sweep()
    simulate_oom(40)
    after_oom, _ = run_sweep()
    monkeypatch.setattr(Sweep, "_count_tiles", lambda *_: 1)
    expected, call_count = run_sweep()
    assert call_count > 4 * 12 and tiled_call_count < 16  # 12 heads at 4 positions after the prefix
    np.testing.assert_allclose([tiled, after_oom], [expected, expected], atol=1e-3)
    assert ((tiled == 0) == (expected == 0)).all()
