import numpy as np
import pytest
import torch
from scipy import special, stats

from spectral_lens.engine.predictions import compute_token_statistics
from spectral_lens.engine.reducer import Predictions


@pytest.mark.parametrize("d_vocab", [7, 300, 2048, 50_257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_field_matches_scipy(d_vocab, dtype):
    generator = torch.Generator().manual_seed(d_vocab)
    logits = 3 * torch.randn(4, d_vocab, generator=generator) - 100
    logits[1, -5:] += 20  # the likeliest tokens come last
    logits[2, 2:40] += 20  # or they are neighbours
    logits = logits.to(dtype)
    next_token_ids = torch.tensor([0, 1, 2, 5])
    actual = Predictions(
        *compute_token_statistics(
            logits.float().clone(), next_token_ids, numeral_ids=torch.tensor([1, 2, 3])
        )
    )

    logprobs = special.log_softmax(logits.double().numpy(), axis=1)
    next_logprob = logprobs[range(4), next_token_ids]
    log_numeral_mass = special.logsumexp(logprobs[:, 1:4], axis=1)
    expected = {
        "logprob": next_logprob,
        "entropy": stats.entropy(np.exp(logprobs), axis=1),
        "value_logprob": next_logprob - np.where([False, True, True, False], log_numeral_mass, 0),
        "value_entropy": stats.entropy(np.exp(logprobs[:, 1:4]), axis=1),
        "top_logprob": np.sort(logprobs)[:, -20:].mean(1),
        "certainty": stats.entropy(np.ones(d_vocab), np.exp(logprobs), axis=1),
    }
    for name, values in expected.items():
        assert getattr(actual, name).numpy() == pytest.approx(values, abs=1e-4), name


def test_logit_of_minus_infinity_gives_finite_statistics():
    logits = torch.tensor([[0.0, 0.0, -torch.inf]])
    fields = compute_token_statistics(
        logits.clone(), torch.tensor([0]), numeral_ids=torch.tensor([1, 2])
    )
    assert fields.isfinite().all()
    assert Predictions(*fields).entropy.item() == pytest.approx(np.log(2))
