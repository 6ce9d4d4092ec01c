import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM

import spectral_lens as sl
from spectral_lens.metrics import list_family_metrics
from spectral_lens.model.adapter import HOOK_PATTERN, Hook
from tests.assertions import assert_tables_close

DIAGNOSTICS = list_family_metrics("diagnostics")
SHORT, LONG = "1 + 1 = 2", "The sum of two even numbers is always even, since 2a + 2b = 2(a + b)."


def test_table_has_standard_columns_and_input_order(lens):
    texts = pd.DataFrame(
        {"id": ["z", "a"], "text": [SHORT, LONG], "label": [True, False], "topic": ["x", "y"]}
    )
    table = lens.analyze(texts, per_head=True, layers=[2, 0])
    leading = ["id", "n_tokens", "layer", "head", *DIAGNOSTICS, "ill_conditioned", "label", "topic"]
    assert list(table) == [*leading, "n_lines", "n_characters", "text_hash"]
    assert table["id"].tolist() == ["z"] * 8 + ["a"] * 8
    assert table["layer"].tolist() == ([0] * 4 + [2] * 4) * 2
    assert table["topic"].tolist() == ["x"] * 8 + ["y"] * 8


def test_token_ids_equal_their_text(lens):
    ids = lens.tokenizer(LONG)["input_ids"]
    for form in ids, [ids], torch.tensor([ids]), [torch.tensor(ids)], np.array(ids):
        assert_tables_close(lens.analyze(form), lens.analyze(LONG))


def test_bos_token_is_not_duplicated(lens):
    assert_tables_close(lens.analyze("<s>" + SHORT), lens.analyze(SHORT))
    assert lens.analyze(SHORT)["n_tokens"][0] == len(SHORT) + 1


def test_user_bridge_uses_the_original_tokenizer_and_is_not_modified(make_model_directory):
    bridge = TransformerBridge.boot_transformers(make_model_directory("gpt2"), device="cpu").train()
    before = {name: (p.data_ptr(), p.stride()) for name, p in bridge.named_parameters()}
    table = sl.Lens(bridge).analyze(LONG)
    assert_tables_close(
        table, sl.Lens.from_pretrained(make_model_directory("gpt2"), device="cpu").analyze(LONG)
    )
    assert table["n_tokens"][0] == len(LONG) and not table.attrs["spectral_lens"]["centred"]
    assert bridge.training and not any(point.fwd_hooks for point in bridge.hook_dict.values())
    assert before == {name: (p.data_ptr(), p.stride()) for name, p in bridge.named_parameters()}
    bridge.enable_compatibility_mode(disable_warnings=True)
    assert sl.Lens(bridge).analyze(LONG).attrs["spectral_lens"]["centred"]


def test_a_model_loaded_with_sdpa_gives_causal_patterns(lens, model_directory):
    model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="sdpa")
    bridge = build_bridge_from_module(model, "LlamaForCausalLM", hf_config=model.config)
    assert_tables_close(sl.Lens(bridge, tokenizer=lens.tokenizer).analyze(LONG), lens.analyze(LONG))


def test_missing_pattern_error_names_the_layer(make_model_directory, monkeypatch):
    lens = sl.Lens.from_pretrained(make_model_directory("gpt2"))
    unused_hook_point = type(lens.model.hook_dict["blocks.1.attn.hook_pattern"])()
    monkeypatch.setitem(lens.adapter._hook_points, "blocks.1.attn.hook_pattern", unused_hook_point)
    with pytest.raises(ValueError, match="layer 1 gave no attention pattern"):
        lens.analyze(SHORT)


def test_invalid_input_raises_before_any_forward_pass(lens, forward_call_shapes):
    for text, cause in (
        ("x" * 512, "513 tokens.*context of 512"),
        ("", "at least 2"),
        ([5, 999], "token id"),
    ):
        with pytest.raises(sl.BadTextError, match=f"'bad'.*{cause}"):
            lens.analyze([{"id": "good", "text": SHORT}, {"id": "bad", "text": text}])
    with pytest.raises(sl.BadTextError, match="is empty"):
        lens.analyze([" "], prompts=[LONG])
    with pytest.raises(ValueError, match="'twin' is repeated"):
        lens.analyze([{"id": "twin", "text": SHORT}] * 2)
    with pytest.raises(ValueError, match="layer 3 does not exist; the valid range is 0 to 2"):
        lens.analyze(SHORT, layers=[3])
    assert not forward_call_shapes


def test_overflow_affects_only_its_text(model_directory):
    lens = sl.Lens.from_pretrained(model_directory, dtype="float16", device="cpu")
    lens.model.embed.weight.data[lens.tokenizer("!")["input_ids"][-1]] = torch.inf
    with pytest.raises(sl.BadTextError, match="text 1: non-finite attention.*float16"):
        lens.analyze([SHORT, "oh no!"])
    with pytest.warns(UserWarning, match="text 1.*text 2|text 2.*text 1"):
        table = lens.analyze([SHORT, "oh no!", ""], skip_bad=True)
    assert set(table["id"]) == {0} and np.isfinite(table[list(DIAGNOSTICS)]).all(axis=None)
    assert {text["id"] for text in table.attrs["spectral_lens"]["skipped"]} == {1, 2}


def test_forward_pass_stops_after_the_last_requested_layer(lens):
    hook_calls = []
    with lens.model.hooks([("blocks.2.attn.hook_pattern", lambda _, hook: hook_calls.append(1))]):
        lens.analyze(LONG, layers=[1])
        assert not hook_calls
        lens.analyze(LONG)
    assert hook_calls


@pytest.mark.slow
def test_activations_are_freed_between_batches(lens):
    references, live_counts = [], []

    def count_live_patterns(pattern):
        live_counts.append(sum(ref() is not None for ref in references))
        references.append(weakref.ref(pattern))

    with lens.adapter.attach_hooks([Hook(0, HOOK_PATTERN, count_live_patterns)]):
        table = lens.analyze(
            [f"{i} + 1" * 9 for i in range(2000)], per_head=True, layers=[0], metrics="energy"
        )
    assert len(table) == 8000 and 5 < len(references) < 200 and max(live_counts) <= 1


def test_the_spectrum_matches_the_table(lens):
    row = lens.analyze(LONG, per_head=True, layers=[1]).iloc[2]
    actual = lens.spectrum(LONG, 1, 2)
    assert float(actual.eigenvalues[1]) == pytest.approx(row["fiedler"], abs=1e-5)
    assert float(actual.eigenvalues @ actual.energies) == pytest.approx(row["energy"], rel=1e-3)


def test_custom_reducer_returns_results_in_input_order(lens):
    class RowSumReducer(sl.Reducer):
        layers = [0, 2]

        def update(self, state, view):
            return (state or 0) + round(float(view.pattern[0].sum()))

    assert lens.reduce([LONG, SHORT], RowSumReducer()) == [
        [len(LONG) + 1] * 2,
        [len(SHORT) + 1] * 2,
    ]


def test_load_errors_are_one_line(tmp_path, model_directory, monkeypatch):
    with pytest.raises(
        ValueError, match=r"^cannot load model '.*missing': no such directory[^\n]*$"
    ):
        sl.Lens.from_pretrained(tmp_path / "a" / "missing")
    with pytest.raises(ValueError, match='device="cuda:99" is not available'):
        sl.Lens.from_pretrained(model_directory, device="cuda:99")

    def raise_gated(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", raise_gated)
    with pytest.raises(ValueError, match=r"it is gated[^\n]*$"):
        sl.Lens.from_pretrained("some/model")


def test_device_map_is_passed_to_transformers(lens, model_directory):
    assert_tables_close(
        sl.Lens.from_pretrained(model_directory, device_map="cpu", dtype="float32").analyze(LONG),
        lens.analyze(LONG),
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_cache_equals_analyze(lens, side):
    batch = lens.tokenizer([SHORT, LONG], padding=True, padding_side=side, return_tensors="pt")
    _, cache = lens.model.run_with_cache(batch["input_ids"], attention_mask=batch["attention_mask"])
    for per_head in False, True:
        actual = sl.analyze_cache(cache, per_head, attention_mask=batch["attention_mask"])
        assert_tables_close(actual, lens.analyze([SHORT, LONG], per_head))
    with pytest.raises(ValueError, match="attention_mask"):
        sl.analyze_cache(cache)


def test_cache_that_attended_to_padding_is_rejected(lens):
    batch = lens.tokenizer([SHORT, LONG], padding=True, padding_side="left", return_tensors="pt")
    _, cache = lens.model.run_with_cache(batch["input_ids"])
    with pytest.raises(ValueError, match="attends to padding"):
        sl.analyze_cache(cache, attention_mask=batch["attention_mask"])


def test_every_public_name_can_be_imported():
    assert {"Lens", "Trace", "Tokens"} <= set(sl.__all__)
    assert [getattr(sl, name).__name__ for name in sl.__all__] == sl.__all__


def test_explanations_do_not_overwrite_their_corpus(lens, tmp_path):
    path = tmp_path / "corpus.csv"
    sl.write_table(pd.DataFrame({"text": [SHORT]}), path)
    row = sl.read_corpus(path).iloc[0]
    for result in (
        lens.explain(row, "hfer@1", view=False),
        lens.compare(SHORT, row, "hfer@1", view=False),
        lens.trajectory(row, "hfer@1"),
    ):
        with pytest.raises(ValueError, match="also an input"):
            result.save(path)
