from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import spectral_lens as sl
from spectral_lens.verify.rules import StepProbe
from spectral_lens.verify.steps import mark_suspect_lines
from tests import reference


@pytest.mark.slow
def test_step_scores_are_causal_and_mark_the_wrong_line(lens, separable_dataset):
    ranker = sl.calibrate(separable_dataset, lens, method="linear", purpose="rerank")
    lines = ["Then 40 + 12 = 52.", "Thus 52 - 20 = 32.", "", "Then 32 + 11 = 43."]
    prompt = "Work out 40 + 12 - 20 + 11, one step at a time.\n"
    full, prefix = (
        sl.step_scores(lens, [{"prompt": prompt, "text": "\n".join(lines[:k])}], ranker)
        for k in (4, 2)
    )
    assert full.lines["line"].tolist() == [0, 1, 3]
    assert full.lines["suspect"].tolist() == [False, True, False]
    assert "".join(full.tokens["token"]) == "\n".join(lines)
    np.testing.assert_allclose(
        prefix.tokens["score"], full.tokens["score"][: len(prefix.tokens)], atol=2e-3
    )
    np.testing.assert_allclose(prefix.lines["score"], full.lines["score"][:2], atol=2e-3)


def test_default_line_score_is_negative_uncertainty_at_arithmetic(lens, model_directory):
    prompt = "Q: 2+7\n"
    text = "So 2 + 7 is\n\nnine, or 9"
    model, tokenizer = reference.load_model(model_directory)
    ids = torch.tensor(tokenizer(prompt + text)["input_ids"])
    with torch.no_grad():
        rows = model(ids[None]).logits[0, -len(text) - 1 : -1].log_softmax(-1)
    uncertainty = -(rows.exp() * rows).sum(-1) - rows[range(len(text)), ids[-len(text) :]]
    actual = sl.step_scores(lens, [{"prompt": prompt, "text": text}])
    expected = [-(uncertainty[3] + uncertainty[5] / 2 + uncertainty[7]), -uncertainty[-1]]
    np.testing.assert_allclose(actual.lines["score"], expected, rtol=0.02)
    assert actual.lines["suspect"].tolist() == [True, False] and actual.record["by"] == "confidence"


@pytest.mark.slow
def test_step_weights_are_stored_only_if_they_beat_confidence(lens, sample, separable_dataset):
    assert sl.calibrate(separable_dataset, lens).steps is not None
    assert sl.calibrate(sample.assign(label=sample.index % 4 % 3 == 0), lens).steps is None


def test_the_command_needs_no_verifier(run_cli, model_directory, sample):
    sl.write_table(sample[:2], "in.jsonl")
    run_cli(
        "steps",
        "in.jsonl",
        "--model",
        model_directory,
        "--out",
        "lines.parquet",
        "--report",
        "s.html",
    )
    assert sl.read_table("lines.parquet").groupby("id")["suspect"].sum().tolist() == [1, 1]


@pytest.fixture(scope="module", name="verifier")
def fit_verifier(lens, separable_dataset):
    return sl.calibrate(separable_dataset, lens, method="linear")


@pytest.fixture(scope="module", name="probe")
def build_probe():
    rng = np.random.default_rng(0)
    residual = {layer: rng.normal(size=32).tolist() for layer in (0, 1)}
    return StepProbe(confidence=(rng.normal(size=20) / 4).tolist(), residual=residual)


def test_one_pass_gives_the_scores_and_verdicts_of_verify(
    lens, verifier, separable_dataset, forward_call_shapes
):
    texts = separable_dataset[:6]
    expected = verifier.verify(texts, lens)
    verify_calls = forward_call_shapes.copy()
    steps = sl.step_scores(lens, texts, verifier)
    assert forward_call_shapes == 2 * verify_calls
    np.testing.assert_allclose(steps.texts["score"], expected["score"], atol=1e-5)
    assert steps.first_errors["id"].tolist() == texts["id"].tolist()
    assert steps.first_errors["first_error"].isna().tolist() == texts["label"].tolist()
    first_errors = steps.first_errors.dropna().set_index("id")["first_error"]
    assert len(first_errors) == 3
    for id, text in texts.set_index("id")["text"][first_errors.index].items():
        assert "Thus" in text.split("\n")[first_errors[id]]


def test_a_text_too_short_for_the_verifier_keeps_its_step_score(lens, verifier, sample):
    texts = [{"prompt": sample["prompt"][0], "text": text} for text in ("7", sample["text"][0])]
    steps = sl.step_scores(lens, texts, verifier)
    assert steps.texts["score"].isna().tolist() == [True, False]
    assert steps.first_errors["first_error"][0] == 0  # as in `verify`, it is not called valid


def test_first_errors_needs_verdicts(lens, verifier, sample):
    for ranker in None, verifier.model_copy(update={"purpose": "rerank"}):
        with pytest.raises(ValueError, match="first_errors needs verdicts"):
            _ = sl.step_scores(lens, sample[:1], ranker).first_errors


@pytest.mark.parametrize("is_chunked", [False, True])
def test_probe_agrees_with_transformers(
    lens, model_directory, verifier, probe, force_chunk_size, is_chunked, tmp_path
):
    prompt, text = "Q: 2+7\n", "So 2+7=9\nok"
    model, tokenizer = reference.load_model(model_directory)
    ids = torch.tensor(tokenizer(prompt + text)["input_ids"])
    with torch.no_grad():
        output = model(ids[None], output_hidden_states=True)
    digit_ids = tokenizer.convert_tokens_to_ids(list("0123456789"))
    expected = []
    for index, character in enumerate(text, len(ids) - len(text)):
        logits = output.logits[0, index - 1].double()
        token, value = logits.log_softmax(0), logits - logits[digit_ids].logsumexp(0)
        value_entropy = -(value.exp() * value)[digit_ids].sum()
        value_surprisal = -(value if character.isdigit() else token)[ids[index]]
        values = [-(token.exp() * token).sum(), -token[ids[index]], value_entropy, value_surprisal]
        kinds = [True, character.isdigit(), character in "27", character in "+="]
        log_rate = np.outer(kinds, [1, *np.log(np.add(values, 0.01))]).ravel() @ probe.confidence
        for layer, weights in probe.residual.items():
            residual = output.hidden_states[layer + 1][0, index].numpy()
            log_rate += residual @ weights / np.linalg.norm(residual)
        expected.append(-np.exp(log_rate))

    if is_chunked:
        force_chunk_size()
    verifier.model_copy(update={"steps": probe}).save(tmp_path / "probe.json")
    steps = sl.step_scores(lens, [{"prompt": prompt, "text": text}], tmp_path / "probe.json")
    np.testing.assert_allclose(steps.tokens["score"], expected, rtol=2e-3)
    assert steps.record["by"] == "probe"


def test_a_warm_start_keeps_the_probe_and_a_ranker_with_one_gives_verdicts(
    lens, verifier, probe, separable_dataset
):
    ranker = verifier.model_copy(update={"steps": probe, "purpose": "rerank"})
    assert sl.calibrate(separable_dataset, lens, verifier=ranker).steps == probe
    first_errors = sl.step_scores(lens, separable_dataset[:4], ranker).first_errors
    assert first_errors["first_error"].isna().tolist() == separable_dataset["label"][:4].tolist()


def test_the_command_marks_and_reports_only_wrong_texts(run_cli, verifier, separable_dataset):
    verifier.save("verifier.json")
    sl.write_table(separable_dataset[:2], "in.jsonl")
    run_cli("steps", "in.jsonl", "--verifier=verifier.json", "--out=a.csv", "--report=a.html")
    assert pd.read_csv("a.csv")["is_first_error"].sum() == 1
    page = Path("a.html").read_text("utf-8")
    assert "judges 1 of 2 texts wrong" in page and page.count('class="suspect"') == 1


def test_a_probe_suspects_the_likeliest_first_error():
    # The first error is at each line with probability 0.4, 0.6 * 0.5; and 0.1, 0.9 * 0.5, 0.
    scores = np.log([0.6, 0.5, 0.9, 0.5, 1.0])
    lines = pd.DataFrame({"id": ["a", "a", "b", "b", "b"], "score": scores})
    assert np.flatnonzero(mark_suspect_lines(lines, is_log_probability=True)).tolist() == [0, 3]
    assert np.flatnonzero(mark_suspect_lines(lines, is_log_probability=False)).tolist() == [1, 3]
