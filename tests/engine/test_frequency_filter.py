"""`Lens.filter_frequencies` against plain transformers hooks with a SciPy solve."""

import copy
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.linalg
import torch
import transformer_lens
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import spectral_lens as sl
from spectral_lens.model.session import InferenceSession
from spectral_lens.provenance import read_provenance
from tests import reference
from tests.assertions import assert_tables_close

PROMPT_LENGTH = 13
IDS = torch.randint(2, 258, (3, 20), generator=torch.Generator().manual_seed(0))
LOW_PASS = {"layers": [0, 1], "band": (0, 0.5), "prompt_length": PROMPT_LENGTH}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def compute_reference_logits(directory, ids, layers, gains):
    """Filter the last `len(gains)` tokens of the prompt, with one gain for each mode."""
    model, _ = reference.load_model(directory)
    blocks = getattr(model.base_model, "layers", None) or model.base_model.h
    span = slice(PROMPT_LENGTH - len(gains), PROMPT_LENGTH)
    patterns = []

    def filter_output(_module, _args, output):
        residual = output[0] if isinstance(output, tuple) else output
        pattern = patterns[-1][0, :, span, span].numpy()
        merged = np.average(pattern, 0, pattern.sum((1, 2)))
        weights = (merged + merged.T) / 2
        _, modes = scipy.linalg.eigh(np.diag(weights.sum(1)) - weights)
        residual[0, span] = torch.tensor(modes * gains @ modes.T) @ residual[0, span]

    for block in (blocks[layer] for layer in layers):
        attention = getattr(block, "self_attn", None) or getattr(block, "attn", None)
        attention = attention or block.attention
        attention.register_forward_hook(lambda _, __, output: patterns.append(output[1]))
        block.register_forward_hook(filter_output)
    return model(ids[None], use_cache=False).logits[0].float()


def get_residual(lens):
    """Return the prompt's residual stream after layer 1, as layer 2 receives it."""
    name = "blocks.2.hook_resid_pre"
    return lens.model.run_with_cache(IDS[:1, :PROMPT_LENGTH], names_filter=name)[1][name][0]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "gpt_oss", "qwen3_5_text"])
def test_logits_equal_the_reference_with_and_without_a_cache(make_model_directory, family):
    directory = make_model_directory(family)
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    expected = compute_reference_logits(directory, IDS[0], [0, 2], [1] * 6 + [0] * 6)
    with lens.filter_frequencies([0, -1], (0, 0.5), PROMPT_LENGTH):
        torch.testing.assert_close(lens.model(IDS)[0], expected, atol=1e-3, rtol=0)
        model = lens.model.original_model
        cache = model(IDS[:, :15], use_cache=True).past_key_values
        actual = model(IDS[:, 15:], past_key_values=copy.deepcopy(cache)).logits[0]
    torch.testing.assert_close(actual, expected[15:], atol=1e-3, rtol=0)
    assert (lens.model(IDS)[0, 15:] - actual).abs().max() > 0.01


def test_a_scaled_band_with_the_sink_equals_the_reference(lens, model_directory):
    expected = compute_reference_logits(model_directory, IDS[0], [1], [1] * 3 + [2] * 6 + [1] * 4)
    with lens.filter_frequencies([1], (0.25, 0.75), PROMPT_LENGTH, scale=2, include_sink=True):
        torch.testing.assert_close(lens.model(IDS)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize(("band", "scale"), [((0, 1), None), ((0, 0.5), 1)])
def test_a_filter_that_keeps_every_mode_changes_nothing(lens, band, scale, control):
    expected = lens.model(IDS)
    with lens.filter_frequencies(range(3), band, PROMPT_LENGTH, scale=scale, control=control):
        assert torch.equal(lens.model(IDS), expected)


@settings(max_examples=10)
@given(position=st.integers(PROMPT_LENGTH, 19), control=st.booleans(), sink=st.booleans())
def test_no_token_after_the_prompt_changes_an_earlier_logit(lens, position, control, sink):
    edited = IDS.clone()
    edited[:, position:] += 1
    with lens.filter_frequencies(**LOW_PASS, control=control, include_sink=sink):
        assert torch.equal(lens.model(edited)[:, :position], lens.model(IDS)[:, :position])


@pytest.mark.parametrize("band", [(0, 0.5), (0.5, 1)])
def test_the_control_removes_equal_energy_in_other_directions(lens, band):
    residual = get_residual(lens)
    changes = []
    for options in {}, {"control": True}, {"control": True, "seed": 1}:
        with lens.filter_frequencies([1], band, PROMPT_LENGTH, **options):
            changes.append(get_residual(lens) - residual)
    graph = sl.Graph(tokens="no_sink")
    hfer = lens.analyze([IDS[0, :PROMPT_LENGTH].tolist()], layers=[1], graph=graph)["hfer"].item()
    expected = residual[1:].square().sum().item() * (hfer if band[0] == 0 else 1 - hfer)
    for index, change in enumerate(changes):
        assert change.square().sum().item() == pytest.approx(expected, rel=1e-3)
        assert (change - changes[index - 1]).norm() > 0.3 * change.norm()
        torch.testing.assert_close(change.mean(0), changes[0].mean(0))
        assert not change[0].any()  # the sink


def test_tied_modes_at_the_edge_get_their_mean_gain(lens):
    def attend_to_token_1(pattern, hook):
        return torch.eye(PROMPT_LENGTH)[[0] + [1] * 12].expand_as(pattern)

    with lens.model.hooks([("blocks.1.attn.hook_pattern", attend_to_token_1)]):
        residual = get_residual(lens)[1:]
        with lens.filter_frequencies([1], (0, 0.5), PROMPT_LENGTH):
            actual = get_residual(lens)[2:]
    # A star's ten middle modes are the differences between its leaves, and five are in the band.
    expected = residual.mean(0) + 0.5 * (residual[1:] - residual[1:].mean(0))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_generation_from_a_left_padded_batch_equals_uncached_calls(lens):
    prompts = [IDS[0, :PROMPT_LENGTH], IDS[1, :17]]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, True, 1, padding_side="left")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with lens.filter_frequencies(**LOW_PASS):
        output = lens.model.original_model.generate(padded, attention_mask=padded != 1, **options)
        for row, prompt in enumerate(prompts):
            expected = lens.model(output.sequences[row, None, 17 - len(prompt) : -1])[0, -3:]
            actual = torch.stack(output.logits)[:, row]
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        generated = lens.model.generate(prompts[0][None], 3, do_sample=False, verbose=False)
    assert torch.equal(generated[0, -3:], output.sequences[0, -3:])


def test_greedy_samples_equal_those_of_transformers(lens):
    prompt = "Let x be 12."  # with the BOS token, all of it is the prompt
    ids = torch.tensor([lens.tokenizer.encode(prompt)])
    with lens.filter_frequencies(**LOW_PASS):
        actual = lens.sample([prompt], 1, temperature=0, max_new_tokens=6)["text"].item()
        expected = lens.model.original_model.generate(ids, max_new_tokens=6, do_sample=False)
    assert actual == lens.tokenizer.decode(expected[0, PROMPT_LENGTH:])
    assert actual != lens.sample([prompt], 1, temperature=0, max_new_tokens=6)["text"].item()


def test_analysis_is_independent_of_chunks_and_shared_prefixes(lens, force_chunk_size):
    prompt, texts = IDS[0, :PROMPT_LENGTH].tolist(), [IDS[1, :5].tolist(), IDS[2].tolist()] * 4
    options = {"prompts": prompt, "metrics": ["energy", "confidence"]}
    with lens.filter_frequencies(**LOW_PASS):
        expected = lens.analyze(texts[:1], **options)
        logprobs = lens.model(torch.tensor([prompt + texts[0]]))[0, -6:-1].log_softmax(-1)
        force_chunk_size(4)
        actual = lens.analyze(texts, **options)
    assert_tables_close(actual[:3], expected)
    surprisal = -logprobs[range(5), texts[0]].mean().item()
    assert actual["token_surprisal_mean"][0] == pytest.approx(surprisal, abs=1e-4)


@pytest.mark.filterwarnings("ignore:too few independent pairs")
def test_patching_reads_a_filtered_behavior_and_its_gradient(lens):
    clean, corrupted = IDS[0].tolist(), [*IDS[0, :5].tolist(), *IDS[1, 5:].tolist()]
    pairs = sl.make_pairs([clean], [corrupted], answers=[7], distractors=[8])
    with lens.filter_frequencies(**LOW_PASS, control=True):
        logits = lens.model(torch.tensor([clean, corrupted]))[:, -1]
        exact = sl.patch(lens, pairs, "logit_diff", site="resid", layers=[1])
        screen = sl.patch(lens, pairs, "logit_diff", method="attribution")
    gap = -(logits[:, 7] - logits[:, 8]).diff().item()
    assert exact.attrs["spectral_lens"]["gap"] == pytest.approx(gap, abs=1e-4)
    assert exact["recovered"].item() == pytest.approx(1, abs=1e-4)
    assert screen["recovered"].notna().all() and screen["recovered"].any()


def test_provenance_records_the_filter(lens, tmp_path):
    with lens.filter_frequencies(**LOW_PASS):
        sl.write_table(lens.analyze(IDS), tmp_path / "filtered.parquet")
        key = lens.runner.compute_model_key()
    with lens.filter_frequencies(**LOW_PASS, control=True):
        control = read_provenance(lens.analyze(IDS))
        assert lens.runner.compute_model_key() != key
    table = sl.read_table(tmp_path / "filtered.parquet")
    (record,) = table.attrs["spectral_lens"]["ablated"]
    assert (record["mode"], record["layers"], record["band"]) == ("filter", [0, 1], [0, 0.5])
    provenance = read_provenance(table)
    assert provenance.check_compatible(provenance, with_graph=True) == []
    for other in control, read_provenance(lens.analyze(IDS)):
        with pytest.raises(ValueError, match="fitted with .*filter"):
            provenance.check_compatible(other, with_graph=True)


def test_calls_that_cannot_be_filtered_raise(lens):
    model, unfiltered_cache = lens.model.original_model, DynamicCache()
    expected = model(IDS, past_key_values=unfiltered_cache).logits
    padded = IDS.clone()
    padded[0, 10:] = 1
    calls = {
        "exceeds a text's 5 tokens": lambda: model(IDS[:, :5]),
        "exceeds a text's 10 tokens": lambda: model(padded, attention_mask=padded != 1),
        "token ids are padded": lambda: model(padded),
        "filled without this filter": lambda: model(IDS[:, :1], past_key_values=unfiltered_cache),
        "dynamic cache": lambda: model(IDS, attention_mask=torch.zeros(3, 1, 20, 20)),
        "its 5 tokens are fewer": lambda: lens.analyze(IDS[:, :5]),
        "starts at token 0": lambda: lens.analyze(IDS, metrics="confidence"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message), lens.filter_frequencies(**LOW_PASS):
            call()
    assert torch.equal(model(IDS).logits, expected) and not lens.adapter.state.ablations


@pytest.mark.parametrize(
    "options",
    [
        {"band": (0.5, 0.2)},
        {"band": (0, 2)},
        {"band": (0, 0.01)},
        {"band": 0.5},
        {"prompt_length": 2},
        {"scale": float("nan")},
        {"layers": []},
    ],
    ids=str,
)
def test_invalid_arguments_are_named(lens, options):
    with pytest.raises(ValueError, match=next(iter(options))), ExitStack() as stack:
        stack.enter_context(lens.filter_frequencies(**LOW_PASS | options))


@pytest.mark.skipif("HookedTransformer" not in vars(transformer_lens), reason="needs version 3")
def test_a_hooked_transformer_gives_equal_logits_with_and_without_a_cache():
    torch.manual_seed(0)
    config = {"n_layers": 3, "d_model": 16, "n_ctx": 32, "d_head": 4, "d_vocab": 258}
    model = transformer_lens.HookedTransformer(config | {"act_fn": "relu", "device": "cpu"})
    lens = sl.Lens(model)
    with lens.filter_frequencies(**LOW_PASS):
        session = InferenceSession(lens.adapter)
        cached = torch.cat([session.process_chunk(chunk) for chunk in IDS.split(15, 1)], 1)
        torch.testing.assert_close(cached, model(IDS))
    assert (cached - model(IDS))[:, 15:].abs().max() > 0.01
