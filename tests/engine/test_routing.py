import numpy as np
import pytest
import torch
from scipy.stats import entropy

import spectral_lens as sl
from tests import reference

PROMPT = "Add 12 and 30, then double the sum.\n"
TEXTS = ["12 + 30 = 42, and 2 * 42 = 84.", "It is 84."]


def compute_expected_entropy(directory, text):
    model, tokenizer = reference.load_model(directory)
    with torch.no_grad():
        output = model(**tokenizer(PROMPT + text, return_tensors="pt"), output_router_logits=True)
    if output.router_logits is None:
        pytest.skip("this version of transformers does not record the family's routers")
    return [entropy(x[-len(text) :].softmax(-1), axis=-1).mean() for x in output.router_logits]


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gpt_oss"])
def test_router_entropy_agrees_with_transformers(make_model_directory, force_chunk_size, family):
    directory = make_model_directory(family)
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    expected = np.ravel([compute_expected_entropy(directory, text) for text in TEXTS])
    table = lens.analyze(TEXTS, prompts=PROMPT, metrics="router_entropy")
    np.testing.assert_allclose(table["router_entropy"], expected, atol=1e-4)
    force_chunk_size()
    metrics = ["router_entropy", "fiedler"]
    table = lens.analyze(TEXTS, prompts=PROMPT, metrics=metrics, per_head=True)
    np.testing.assert_allclose(table["router_entropy"], expected.repeat(4), atol=1e-4)


@pytest.mark.filterwarnings("ignore:these pairs have no clear gap")
def test_router_entropy_can_be_watched_and_patched(make_model_directory):
    directory = make_model_directory("qwen3_moe")
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    start = len(lens.tokenizer(PROMPT)["input_ids"])
    with lens.watch("router_entropy@2", response_start=start) as watched:
        lens.model(lens.tokenizer(PROMPT + TEXTS[0], return_tensors="pt")["input_ids"])
    assert watched().item() == pytest.approx(compute_expected_entropy(directory, TEXTS[0])[2], 1e-4)
    table = sl.patch(lens, sl.twins("binding", 12), "router_entropy@2", site="resid", layers=[0])
    assert table["recovered"].item() == pytest.approx(1, abs=1e-3)  # the whole input is restored


def test_router_entropy_needs_a_router_and_a_lens(lens):
    with pytest.raises(ValueError, match="layer 0 of .* has no router"):
        lens.analyze(TEXTS, metrics="router_entropy")
    with pytest.raises(ValueError, match="no attention graph"):
        lens.explain(TEXTS[0], "router_entropy@0")
    with pytest.raises(ValueError, match="which no cache holds"):
        sl.analyze_cache({}, metrics="router_entropy")
