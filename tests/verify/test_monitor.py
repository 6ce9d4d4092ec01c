import gc
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

import spectral_lens as sl
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.stats.linear import LinearScorer
from spectral_lens.verify.rules import LinearRule, apply_log_scale
from tests import tiny_models

pytestmark = pytest.mark.slow

PROMPT = "Work out 40 + 12 - 20, one step at a time.\n"
TEXT = "Then 40 + 12 = 52.\n\nThus 52 - 20 = 32.\nA: 32"


@pytest.fixture(scope="module")
def verifier(lens, separable_dataset):
    """A verifier with a nonzero weight on every default feature."""
    return use_all_features(
        sl.calibrate(separable_dataset, lens, method="linear"), lens, separable_dataset
    )


def use_all_features(verifier, lens, texts, **options):
    options = {"per_head": True, "metrics": ["moments", "gated", "confidence"]} | options
    features = FeatureMatrix.from_table(lens.analyze(texts, **options))
    values = apply_log_scale(features.values, features.names)
    count = len(features.names)
    weights = np.random.default_rng(0).normal(size=count) / count**0.5
    fit = LinearScorer(np.arange(count), values.mean(0), values.std(0) + 0.05, weights, bias=0.0)
    rule = LinearRule.from_fit(fit, features.names, log_moments=True)
    return verifier.model_copy(update={"rule": rule})


def split_randomly(text, seed):
    boundaries = np.random.default_rng(seed).choice(len(text), 9, replace=False)
    return [text[low:high] for low, high in pairwise([0, *sorted(boundaries), len(text)])]


def assert_matches_verify(lens, verifier, prompt=PROMPT, seed=0):
    monitor = sl.Monitor(lens, verifier, prompt)
    fragments = split_randomly(TEXT, seed)
    actual = [monitor.extend(fragment) for fragment in fragments]
    prefixes = [{"prompt": prompt, "text": text} for text in accumulate(fragments)]
    np.testing.assert_allclose(actual, verifier.verify(prefixes, lens)["score"], atol=2e-3)
    assert np.ptp(actual) > 0.02 and monitor.text == TEXT


@pytest.mark.parametrize("seed", range(3))
def test_prefix_scores_match_verify(lens, verifier, seed):
    assert_matches_verify(lens, verifier, seed=seed)


def test_scores_match_verify_with_chunked_passes(lens, verifier, force_chunk_size):
    force_chunk_size(3)
    assert_matches_verify(lens, verifier)


@pytest.mark.parametrize(
    "options", [{"chat": True}, {"metrics": ["hfer", "degree"], "layers": [1]}]
)
def test_scores_match_verify_with_chat_and_diagnostics(lens, separable_dataset, options):
    verifier = sl.calibrate(separable_dataset, lens, method="linear", **options)
    assert_matches_verify(lens, use_all_features(verifier, lens, separable_dataset, **options))


def test_scores_match_verify_without_a_prompt(lens, separable_dataset):
    texts = separable_dataset.drop(columns="prompt")
    assert_matches_verify(lens, use_all_features(sl.calibrate(texts, lens), lens, texts), prompt="")


@pytest.mark.downloads
def test_scores_match_verify_when_earlier_tokens_change(separable_dataset):
    lens = sl.Lens.from_pretrained("distilgpt2", device="cpu")
    subset = separable_dataset[:20].assign(prompt=separable_dataset["prompt"] + "Answer: ")
    verifier = use_all_features(sl.calibrate(subset, lens, layers=[0]), lens, subset, layers=[0, 2])
    assert_matches_verify(lens, verifier, prompt=PROMPT + "Answer: ")


def test_forks_share_their_prefix_and_process_only_new_tokens(lens, verifier, forward_call_shapes):
    root = sl.Monitor(lens, verifier, PROMPT)
    root.extend("Then 40 + ")
    forward_call_shapes.clear()
    endings = ["12 = 52.", "12 = 99, or so."]
    actual = [root.fork().extend(ending) for ending in endings]
    assert [length for _, length in forward_call_shapes] == list(map(len, endings))
    assert root.text == "Then 40 + " and root.extend(endings[0]) == actual[0]
    full_texts = [{"prompt": PROMPT, "text": "Then 40 + " + ending} for ending in endings]
    np.testing.assert_allclose(actual, verifier.verify(full_texts, lens)["score"], atol=2e-3)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def load_lens_and_verifier(directory, texts, **options):
    lens = sl.Lens.from_pretrained(directory, device="cpu")
    return lens, use_all_features(
        sl.calibrate(texts, lens, method="linear", **options), lens, texts, **options
    )


@pytest.mark.parametrize("threshold", [20, len(PROMPT), len(PROMPT) + 20])
def test_scores_match_verify_across_the_longrope_threshold(
    tmp_path, separable_dataset, force_chunk_size, threshold
):
    tiny_models.save_model(
        tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=threshold
    )
    lens, verifier = load_lens_and_verifier(tmp_path, separable_dataset)
    assert_matches_verify(lens, verifier)
    force_chunk_size(9)
    assert_matches_verify(lens, verifier, seed=1)


def count_tensor_bytes():
    gc.collect()
    storages = [
        value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"metrics": ["energy"], "layers": [1]}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 435}, {}),
    ],
)
def test_forks_store_the_prompt_cache_once(tmp_path, separable_dataset, family, changes, options):
    lens, verifier = load_lens_and_verifier(
        tiny_models.save_model(tmp_path, family, **changes), separable_dataset, **options
    )
    baseline = count_tensor_bytes()
    root = sl.Monitor(lens, verifier, PROMPT * 10)
    prompt_bytes = count_tensor_bytes() - baseline
    forks = [root.fork() for _ in range(20)]
    for fork in forks:
        fork.extend("Then 52.")
    copies = 2 if changes else 1  # LongRoPE needs one on each side of its threshold
    assert count_tensor_bytes() - baseline < (copies + 1) * prompt_bytes


def test_a_recurrent_model_restarts_from_the_prompt_when_tokens_change(
    tmp_path, separable_dataset, forward_call_shapes
):
    tiny_models.save_model(tmp_path, "qwen3_next")
    tokenizer = tiny_models.build_tokenizer(adds_bos=False)
    tokenizer.add_tokens(["52"])
    tokenizer.save_pretrained(tmp_path)
    lens, verifier = load_lens_and_verifier(tmp_path, separable_dataset)
    monitor = sl.Monitor(lens, verifier, PROMPT)
    monitor.extend("Then 5")
    forward_call_shapes.clear()
    actual = monitor.extend("2.")
    assert [length for _, length in forward_call_shapes] == [7]
    expected = verifier.verify([{"prompt": PROMPT, "text": "Then 52."}], lens)["score"][0]
    assert actual == pytest.approx(expected, abs=2e-3)


def test_message_prompt_equals_string_prompt(lens, separable_dataset):
    verifier = sl.calibrate(separable_dataset, lens, chat=True)
    prompts = [PROMPT, [{"role": "user", "content": PROMPT}]]
    first, second = (sl.Monitor(lens, verifier, prompt).extend(TEXT) for prompt in prompts)
    assert first == second


def test_error_leaves_the_monitor_unchanged(lens, verifier):
    monitor = sl.Monitor(lens, verifier, PROMPT)
    monitor.extend(TEXT[:9])
    with pytest.raises(sl.BadTextError, match="beyond the model's context"):
        monitor.extend("x" * lens.adapter.n_ctx)
    with pytest.raises(ValueError, match="ablated"), lens.ablate([(0, 0)]):
        monitor.extend("x")
    expected = sl.Monitor(lens, verifier, PROMPT).extend(TEXT)
    assert monitor.extend(TEXT[9:]) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="not on texts without prompts"):
        sl.Monitor(lens, verifier)


@pytest.mark.filterwarnings("ignore:the scores hold only")
@pytest.mark.parametrize("is_created_under_hook", [False, True])
def test_user_hooks_apply_as_in_verify_and_are_not_cached(lens, verifier, is_created_under_hook):
    def verify_text(text):
        return verifier.verify([{"prompt": PROMPT, "text": text}], lens)["score"][0]

    def steer(value, hook):
        value[:, 2] += 3
        return value

    monitor = sl.Monitor(lens, verifier, PROMPT)
    unhooked = verify_text(TEXT[:20])
    with lens.model.hooks([("blocks.0.hook_resid_post", steer)]):
        if is_created_under_hook:
            monitor = sl.Monitor(lens, verifier, PROMPT)
        monitor.extend(TEXT[:9])
        assert monitor.extend(TEXT[9:20]) == pytest.approx(verify_text(TEXT[:20]), rel=1e-3)
        assert monitor.score != pytest.approx(unhooked, rel=1e-2)
    assert monitor.extend(TEXT[20:]) == pytest.approx(verify_text(TEXT), rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_monitors_extended_together_match_verify(
    make_model_directory, family, separable_dataset, forward_call_shapes
):
    lens = sl.Lens.from_pretrained(make_model_directory(family), device="cpu")
    verifier = sl.calibrate(separable_dataset, lens, method="linear")
    verifier = use_all_features(verifier, lens, separable_dataset)
    prompts = [PROMPT, PROMPT, "Add 2 and 3.\n", "Q:"]
    monitors = [sl.Monitor(lens, verifier, prompt) for prompt in prompts]
    monitors[1] = monitors[0].fork()
    for fragments in zip(*(split_randomly(TEXT, seed)[1:] for seed in range(4)), strict=True):
        forward_call_shapes.clear()
        actual = sl.Monitor.extend_all(monitors, fragments)
        assert len(forward_call_shapes) == 1 or family == "gpt2"
    for prompt, monitor, score in zip(prompts, monitors, actual, strict=True):
        expected = verifier.verify([{"prompt": prompt, "text": monitor.text}], lens)["score"].item()
        assert score == monitor.score == pytest.approx(expected, abs=2e-3)


def test_an_error_leaves_all_monitors_unchanged(lens, verifier):
    monitors = [sl.Monitor(lens, verifier, PROMPT) for _ in range(2)]
    for texts in ["It is 4.", "x" * 600], ["It is 4."], ["It is 4.", None]:
        with pytest.raises(ValueError, match=r"tokens|one string for each|must be a string"):
            sl.Monitor.extend_all(monitors, texts)
    assert [monitor.text for monitor in monitors] == ["", ""]
