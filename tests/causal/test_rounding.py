"""Half precision: the measured rounding error, and the gaps that it leaves without a conclusion."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import spectral_lens as sl
from spectral_lens.causal.rounding import Float32Mode
from spectral_lens.provenance import get_metadata
from tests.assertions import assert_tables_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:too few independent pairs")]


def build_pairs(markers, count=12):
    words = np.random.default_rng(0).choice(list("abcdefgh"), (count, 8))
    return pd.DataFrame(
        {"text": marker + "".join(word), "label": marker == markers[0], "pair": pair}
        for pair, word in enumerate(words)
        for marker in markers
    )


SMALL_GAP, LARGE_GAP = build_pairs("TF"), build_pairs("TX")
STUDY_OPTIONS = {"feature": "energy@1", "heads": ["0.1"], "mode": "zero", "random_sets": 1}


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16])
def lenses(request, model_directory):
    """A half-precision model and its float32 copy. F nearly has T's embedding, and X is far."""
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=request.param)
    true, false, far = sl.Lens(model).tokenizer("TFX")["input_ids"][1:]
    embedding = model.get_input_embeddings().weight.data
    embedding[false] = embedding[true]
    embedding[false, 0] *= 1 + 2 * torch.finfo(request.param).eps
    embedding[far] *= 200
    return sl.Lens(model), sl.Lens(copy.deepcopy(model).float())


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_next", "gpt_oss"])
def test_float32_mode_equals_a_float32_copy_and_changes_nothing(make_model_directory, family):
    model = AutoModelForCausalLM.from_pretrained(make_model_directory(family), dtype=torch.bfloat16)
    lens, options = sl.Lens(model), {"metrics": ["diagnostics", "confidence"]}
    before = lens.analyze(SMALL_GAP[:2], **options)
    with lens.adapter.state.lock_model(), Float32Mode():
        actual = lens.analyze(SMALL_GAP[:2], **options)
    assert_tables_close(
        actual, sl.Lens(copy.deepcopy(model).float()).analyze(SMALL_GAP[:2], **options)
    )
    after = lens.analyze(SMALL_GAP[:2], **options)
    assert after.equals(before) and get_metadata(after) == get_metadata(before)


def test_the_error_is_the_difference_from_a_float32_copy(lenses, tmp_path):
    pairs = LARGE_GAP[:8]
    rounded, precise = (
        np.diff(lens.analyze(pairs, layers=[1])["energy"].to_numpy(float))[::2] for lens in lenses
    )
    expected = np.sqrt(np.mean((rounded - precise) ** 2))
    for _ in range(2):  # the second run reads its checkpoints
        table = sl.patch(lenses[0], pairs, "energy@1", site="resid", save_as=tmp_path / "table")
        assert get_metadata(table)["rounding_error"] == pytest.approx(expected, rel=0.05)
    assert (
        get_metadata(sl.patch(lenses[1], pairs, "energy@1", site="resid"))["rounding_error"] is None
    )


def test_a_gap_within_rounding_gets_no_conclusion(lenses):
    lens = lenses[0]
    for method in "exact", "attribution":
        with pytest.raises(ValueError, match=r"within the rounding error of b?float16"):
            sl.patch(lens, SMALL_GAP, "energy@1", method=method)
    trace = sl.trace(lens, SMALL_GAP, feature="energy@1")
    assert not trace.found and trace.p_gap is None and np.isnan(trace.gap["p"])
    study = sl.ablation_study(lens, SMALL_GAP, **STUDY_OPTIONS)
    unpaired = sl.ablation_study(lens, SMALL_GAP.drop(columns="pair"), **STUDY_OPTIONS)
    for result in trace, study, unpaired:
        assert result.p is None and result.conclusion.startswith("There is no conclusion")
        assert result.summary()["rounding_error"] > 0
    with pytest.raises(ValueError, match="paired gap in energy@1"):
        sl.head_effects(lens, SMALL_GAP, "energy@1", mode="zero")


def test_a_gap_beyond_rounding_gets_its_conclusion(lenses):
    lens = lenses[0]
    assert sl.trace(lens, LARGE_GAP, feature="energy@1", heads=["1.0"], random_sets=1).found
    for texts in LARGE_GAP, LARGE_GAP.drop(columns="pair"), SMALL_GAP["text"].tolist():
        assert sl.ablation_study(lens, texts, **STUDY_OPTIONS).p is not None


def test_head_effects_within_rounding_are_missing(model_directory):
    lens = sl.Lens.from_pretrained(model_directory, device="cpu", dtype="bfloat16")
    lens.model.blocks[1].attn.o.weight.data[:, :8] *= 1e-4
    table = sl.head_effects(lens, SMALL_GAP["text"].tolist(), "energy@1", mode="zero")
    effects = table.set_index(["layer", "head"])["effect"]
    assert np.isnan(effects[1, 0]) and (effects[2] == 0).all()
    assert effects.loc[:1].abs().min() > get_metadata(table)["rounding_error"]
    for block in lens.model.blocks:
        block.attn.o.weight.data *= 1e-6
    with pytest.raises(ValueError, match="largest effect on energy@1"):
        sl.head_effects(lens, SMALL_GAP["text"].tolist(), "energy@1", mode="zero")


def test_each_head_effect_is_checked_against_its_own_rounding_error(model_directory):
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.bfloat16)
    projection = model.model.layers[0].self_attn.o_proj.weight.data
    projection[:, :8] = 0  # Ablating head 0.0 changes nothing, so its rounding error is 0.
    projection[:, 8:] *= 0.001
    lens, texts = sl.Lens(model), SMALL_GAP["text"][:8].tolist()

    def measure_effects(lens):
        values = [lens.analyze(texts, layers=[1], metrics="energy")["energy"]]
        for head in lens.adapter.heads[:8]:
            with lens.ablate([head], "zero"):
                values.append(lens.analyze(texts, layers=[1], metrics="energy")["energy"])
        return np.array(values[1:], float) - np.array(values[0], float)

    rounded, precise = measure_effects(lens), measure_effects(sl.Lens(copy.deepcopy(model).float()))
    magnitudes, errors = np.abs(rounded.mean(1)), np.sqrt(np.square(rounded - precise).mean(1))
    is_noise, is_clear = (magnitudes > 0) & (magnitudes < errors / 2), magnitudes > 2 * errors
    table = sl.head_effects(lens, texts, "energy@1", mode="zero")
    assert get_metadata(table)["rounding_error"] == 0 and is_noise.any() and is_clear.any()
    assert (
        table["effect"][:8][is_noise].isna().all() and table["effect"][:8][is_clear].notna().all()
    )
