"""The attention that skips unread patterns, against the bridge's own."""

import pytest
import torch
import torch.nn.functional as F

import spectral_lens as sl
from spectral_lens.model.attention import SDPA_MODEL_TYPES
from spectral_lens.model.session import InferenceSession
from spectral_lens.spectral import cpu_backend

TOKENS = torch.arange(2, 48).view(2, 23)
TEXT = "If x + 3 = 7 then x = 4."


@pytest.fixture
def sdpa_calls(monkeypatch):
    calls = []
    sdpa = F.scaled_dot_product_attention

    def record_call(queries, *args, **kwargs):
        calls.append(queries.shape)
        return sdpa(queries, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_call)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("family", SDPA_MODEL_TYPES)
@torch.no_grad()
def test_chunks_match_the_bridge_under_an_ablation(make_model_directory, family, sdpa_calls):
    lens = sl.Lens.from_pretrained(make_model_directory(family), device="cpu")
    with lens.ablate(["1.2"]):
        expected = lens.model(TOKENS)
        assert not sdpa_calls
        session = InferenceSession(lens.adapter)
        chunks = [session.process_chunk(chunk) for chunk in TOKENS.split([8, 1, 14], 1)]
    assert len(sdpa_calls) == 3 * lens.adapter.n_layers
    torch.testing.assert_close(torch.cat(chunks, 1), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"metrics": "confidence"}, 3), ({"layers": [2]}, 2), ({"layers": [0, 2]}, 1), ({}, 0)],
)
def test_only_unread_layers_use_sdpa(lens, sdpa_calls, options, expected):
    lens.analyze(TEXT, **options)
    assert len(sdpa_calls) == expected


@pytest.mark.parametrize(
    "name", ["attn.hook_pattern", "attn.hook_attn_scores", "attn.hook_rot_q", "hook_attn_out"]
)
def test_user_hooks_in_an_unread_layer_fire(lens, name):
    def shrink_activation(activation, hook):
        return activation / 10

    original = lens.analyze(TEXT, layers=[2])
    with lens.model.hooks(fwd_hooks=[(f"blocks.0.{name}", shrink_activation)]):
        actual = lens.analyze(TEXT, layers=[2])
        _, cache = lens.model.run_with_cache(torch.tensor([lens.tokenizer(TEXT)["input_ids"]]))
    expected = sl.analyze_cache(cache, layers=[2])
    assert actual["energy"].item() == pytest.approx(expected["energy"].item(), rel=1e-5)
    assert actual["energy"].item() != pytest.approx(original["energy"].item(), rel=2e-4)


def test_bfloat16_patterns_round_as_the_bridge_does(model_directory):
    lens = sl.Lens.from_pretrained(model_directory, device="cpu", dtype="bfloat16")
    _, cache = lens.model.run_with_cache(TOKENS[:1])
    expected = sl.analyze_cache(cache, per_head=True, layers=[0], metrics="fiedler")
    actual = lens.analyze(TOKENS[:1], per_head=True, layers=[0], metrics="fiedler")
    assert actual["fiedler"].tolist() == pytest.approx(expected["fiedler"].tolist(), abs=1e-6)


def test_product_in_numpy_memory_equals_matmul(monkeypatch):
    monkeypatch.setattr(cpu_backend, "_MIN_MMAP_BYTES", 0)
    left, right = torch.randn(2, 3, 5, 4), torch.randn(2, 3, 4, 7)
    torch.testing.assert_close(cpu_backend.multiply_into_huge_pages(left, right), left @ right)
