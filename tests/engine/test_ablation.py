import pytest
import torch

import spectral_lens as sl
from spectral_lens.engine.batching import BatchPlanner
from tests import reference
from tests.assertions import assert_tables_close

TEXT = "If x + 3 = 7 then x = 4, and 2x = 8."
REFERENCE_TEXTS = ["a stitch in time", "saves nine, they say"]
HOOK_Z = "blocks.1.attn.hook_z"


def get_head_outputs(lens, text):
    return lens.model.run_with_cache(torch.tensor([lens.tokenizer(text)["input_ids"]]))[1][HOOK_Z][
        0
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "phi3"])
@pytest.mark.slow
def test_zero_ablation_equals_zeroing_the_output_projection(make_model_directory, family):
    lens, (model, tokenizer) = (
        sl.Lens.from_pretrained(make_model_directory(family), device="cpu"),
        reference.load_model(make_model_directory(family)),
    )
    suffixes = ("1.self_attn.o_proj.weight", "1.attn.c_proj.weight", "1.attention.dense.weight")
    (weight,) = (p.data for name, p in model.named_parameters() if name.endswith(suffixes))
    (weight if family == "gpt2" else weight.T)[24:32] = 0
    baseline = lens.analyze(TEXT)
    with lens.ablate([(1, 3)], mode="zero"):
        table = lens.analyze(TEXT)
    patterns, signals = reference.capture_activations(model, tokenizer(TEXT)["input_ids"])
    for layer, row in table.iterrows():
        reference.assert_agrees(
            row, reference.compute_diagnostics(patterns[layer].mean(0), signals[layer])
        )
    assert table.iloc[0].equals(baseline.iloc[0]) and table["fiedler"][1] == baseline["fiedler"][1]
    assert table["energy"][1] != baseline["energy"][1]
    assert table.attrs["spectral_lens"]["ablated"] == [{"mode": "zero", "heads": [[1, 3]]}]


def test_mean_and_resample_values_come_from_the_reference(lens):
    original, reference_outputs = (
        get_head_outputs(lens, TEXT),
        torch.cat([get_head_outputs(lens, text) for text in REFERENCE_TEXTS]),
    )
    with lens.ablate([(1, 2)], "mean", reference=REFERENCE_TEXTS):
        actual = get_head_outputs(lens, TEXT)
    torch.testing.assert_close(
        actual[:, 2], reference_outputs[:, 2].mean(0).expand(len(original), -1)
    )
    assert torch.equal(actual[:, [0, 1, 3]], original[:, [0, 1, 3]])
    with lens.ablate([(1, 2)], "resample", reference=REFERENCE_TEXTS[:1]):
        actual = get_head_outputs(lens, TEXT)
    torch.testing.assert_close(
        actual[:, 2],
        reference_outputs[torch.arange(len(original)) % (len(REFERENCE_TEXTS[0]) + 1), 2],
    )


def test_resampling_does_not_depend_on_chunks(lens, monkeypatch):
    with lens.ablate([(0, 1)], "resample", reference=REFERENCE_TEXTS):
        expected = lens.analyze(TEXT)
        monkeypatch.setattr(BatchPlanner, "_choose_chunk_size", lambda *_: 5)
        assert_tables_close(lens.analyze(TEXT), expected)


def test_error_removes_the_ablation_and_keeps_user_hooks(lens):
    fired, before = [], lens.analyze(TEXT)
    lens.model.add_hook(HOOK_Z, lambda z, hook: fired.append(1))
    with pytest.raises(ZeroDivisionError), lens.ablate([(1, 0)]):
        lens.analyze(TEXT)
        raise ZeroDivisionError
    assert lens.analyze(TEXT).equals(before) and len(fired) == 2
    with lens.ablate([(1, 0)]):
        lens.model.reset_hooks()
        assert not lens.analyze(TEXT).equals(before)
    assert not lens.adapter.list_user_hooks()


@pytest.mark.parametrize(
    ("heads", "mode", "message"),
    [
        ([(3, 0)], "zero", "layer 3 does not exist; the valid range is 0 to 2"),
        ([(0, -1)], "zero", "head -1 does not exist; the valid range is 0 to 3"),
        ((1, 2), "zero", "pairs"),
        ([(0, 0)], "mean", "needs reference"),
        ([(0, 0)], "noise", "choose from zero, mean, resample"),
    ],
)
def test_invalid_arguments_raise(lens, heads, mode, message):
    with pytest.raises(ValueError, match=message), lens.ablate(heads, mode):
        pass


CLEAN, CORRUPTED = (
    ["one two", "three and four", "six ten"],
    ["one owt", "three dna four", "xis ten"],
)


def compute_paired_logits(directory, clean, corrupted, positions):
    """Patch head 1.2 and the first MLP with hooks on plain transformers."""
    model, tokenizer = reference.load_model(directory)
    projection, mlp, recorded = (
        reference.get_output_projection(model, 1),
        model.model.layers[0].mlp,
        {},
    )

    def patch_values(key, values, columns):
        source = recorded.setdefault(key, values.clone())
        values[0, positions, columns] = source[0, positions, columns]

    projection.register_forward_pre_hook(lambda _, x: patch_values("z", x[0], slice(16, 24)))
    mlp.register_forward_hook(lambda _, __, output: patch_values("mlp", output, slice(None)))
    with torch.no_grad():
        outputs = [model(torch.tensor([tokenizer(t)["input_ids"]])) for t in (corrupted, clean)]
    return outputs[1].logits[0].float()


@pytest.mark.parametrize("positions", [None, [-1, 2]])
def test_paired_ablation_of_heads_and_mlps_matches_hooks(lens, model_directory, positions):
    expected = [
        compute_paired_logits(model_directory, *texts, positions or slice(None))
        for texts in zip(CLEAN, CORRUPTED, strict=True)
    ]
    batch = lens.tokenizer(CLEAN, padding=True, return_tensors="pt")
    with lens.ablate(["1.2", "mlp.0"], "paired", reference=CORRUPTED, positions=positions):
        logits = lens.model(batch["input_ids"], attention_mask=batch["attention_mask"])
        table = lens.analyze(CLEAN, metrics="token_entropy_mean")
    for actual, rows, entropy in zip(logits, expected, table["token_entropy_mean"], strict=True):
        torch.testing.assert_close(actual[: len(rows)], rows, atol=1e-4, rtol=1e-4)
        distributions = torch.distributions.Categorical(logits=rows[:-1])
        assert entropy == pytest.approx(distributions.entropy().mean().item(), abs=1e-4)
    assert table.attrs["spectral_lens"]["ablated"][0]["mlps"] == [0]


def test_negative_positions_count_from_the_end_of_each_text(lens):
    with lens.ablate("mlp.1", "mean", reference=REFERENCE_TEXTS, positions=[-2]):
        table = lens.analyze(CLEAN, layers=[2])
    for text, actual in zip(CLEAN, table["energy"], strict=True):
        with lens.ablate("mlp.1", "mean", reference=REFERENCE_TEXTS, positions=[len(text) - 1]):
            assert actual == pytest.approx(lens.analyze(text)["energy"][2], rel=1e-5)
        assert actual != pytest.approx(lens.analyze(text)["energy"][2], rel=1e-3)


def test_paired_ablation_rejects_texts_without_a_counterpart(lens):
    with lens.ablate(["1.2"], "paired", reference=CORRUPTED):
        with pytest.raises(ValueError, match="needs 3 distinct texts"):
            lens.analyze(CLEAN[:2])
        with pytest.raises(ValueError, match="text 0 has 15 tokens, and its counterpart"):
            lens.analyze([CLEAN[1], CLEAN[0], CLEAN[2]])
    with lens.ablate(["1.2"], positions=[-1]), pytest.raises(ValueError, match="from a cache"):
        lens.sample(["one"], n=1, max_new_tokens=3)
