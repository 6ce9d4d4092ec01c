import os

import pytest

import spectral_lens as sl
from spectral_lens.model.fingerprint import hash_tokenizer
from spectral_lens.model.loading import load_tokenizer

QUESTION = "A pen costs 3 dollars. What do 4 pens and a 5-dollar book cost?"
RIGHT = "The pens cost 4 * 3 = 12 dollars.\nWith the book that is 12 + 5 = 17.\nA: 17"
WRONG = "The pens cost 4 + 3 = 7 dollars.\nWith the book that is 7 * 5 = 35.\nA: 35"


def test_ranker_loads_by_name_despite_a_directory_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gsm8k").mkdir()
    ranker = sl.Verifier.load("gsm8k")
    assert ranker.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct" and ranker.is_trusted
    assert {"commit", "weights_hash", "tokenizer_hash"} <= set(ranker.provenance.to_metadata())
    assert ranker.other_dtypes == ["float32"] and "OpenAI" in " ".join(ranker.notes)
    assert {"counts", "confidence alone", "hidden-state probe"} <= set(ranker.figures["scorer"])


def test_ranker_rejects_verify_and_other_models(lens):
    ranker = sl.Verifier.load("gsm8k")
    candidates = [{"prompt": QUESTION, "text": RIGHT}]
    with pytest.raises(ValueError, match="a few dozen of your own labels"):
        ranker.verify(candidates)
    with pytest.raises(ValueError, match="is for the model HuggingFaceTB"):
        sl.rerank(candidates, lens, verifier="gsm8k")


@pytest.mark.downloads
def test_installed_transformers_reproduces_the_tokenizer_hash():
    provenance = sl.Verifier.load("gsm8k").provenance
    tokenizer = load_tokenizer(provenance.model, provenance.commit)
    assert hash_tokenizer(tokenizer) == provenance.tokenizer_hash


@pytest.mark.skipif("SPECTRAL_LENS_LARGE" not in os.environ, reason="downloads 3.4 GB")
def test_ranker_prefers_the_correct_solution_and_matches_the_monitor():
    lens = sl.Verifier.load("gsm8k").load_lens()
    candidates = [{"prompt": QUESTION, "text": text} for text in (RIGHT, WRONG)]
    right, wrong = sl.rerank(candidates, lens, verifier="gsm8k")["score"]
    assert right > wrong + 1
    monitor = sl.Monitor(lens, "gsm8k", QUESTION)
    scores = [monitor.extend(line) for line in RIGHT.splitlines(keepends=True)]
    assert scores[-1] == pytest.approx(right, abs=0.5)


def test_math_ranker_has_a_probe_for_the_model_of_gsm8k():
    ranker = sl.Verifier.load("math")
    assert ranker.provenance == sl.Verifier.load("gsm8k").provenance and ranker.is_trusted
    assert {len(weights) for weights in ranker.steps.residual.values()} == {2048}
    assert {"gsm8k", "confidence", "hidden-state probe", "counts"} <= set(ranker.figures["scorer"])


@pytest.mark.skipif("SPECTRAL_LENS_LARGE" not in os.environ, reason="downloads 3.4 GB")
def test_math_ranker_finds_the_only_wrong_line():
    wrong = RIGHT.replace("12 + 5", "12 * 5").replace("17", "60")
    candidates = [{"prompt": QUESTION, "text": text} for text in (RIGHT, wrong)]
    steps = sl.step_scores(sl.Verifier.load("math").load_lens, candidates, "math")
    assert steps.first_errors["first_error"].fillna(-1).tolist() == [-1, 1]
