"""Time an accelerator's jobs against a bare forward pass and, with --peer, against spectral-trust.

The model has random weights and reads random words, so nothing is downloaded. With the shape of
Llama-3.1-8B it needs about 60 GiB on the device.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import spectral_lens as sl
from experiments.benchmarks.common import time_call
from experiments.benchmarks.peer import start_peer
from experiments.common import RESULTS_DIRECTORY
from spectral_lens.metrics import VERIFIER_FAMILIES
from spectral_lens.model.loading import has_fast_bfloat16


class Job(NamedTuple):
    options: dict
    peer_pass: str | None = None
    solve_on: str = "auto"


class Case(NamedTuple):
    tokens: int
    texts: int
    jobs: list[str]


JOBS = {
    "per layer": Job({}, "per layer"),
    "per layer, solved on the host": Job({}, "per layer", "cpu"),
    "per head, fiedler": Job({"per_head": True, "metrics": "fiedler"}, "per head"),
    "verifier's features": Job({"per_head": True, "metrics": VERIFIER_FAMILIES}),
    "confidence": Job({"metrics": "confidence"}),
}
UNSOLVED_JOBS = ["verifier's features", "confidence"]
PRESETS = {
    "llama-8b": (
        {
            "vocab_size": 128_256,
            "hidden_size": 4096,
            "intermediate_size": 14_336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
        },
        [
            Case(300, 48, ["per layer", "per layer, solved on the host", *UNSOLVED_JOBS]),
            Case(300, 8, ["per head, fiedler"]),
            Case(32_000, 1, UNSOLVED_JOBS),
        ],
    ),
    "tiny": (
        {
            "vocab_size": 256,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        },
        [Case(24, 2, list(JOBS))],
    ),
}
PEER_TEXT_COUNT = 2


def build_random_llama(config, device):
    """Return a model and a tokenizer whose words are numbers and names."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**config), dtype=dtype
        )
    letters = str.maketrans("0123456789", "abcdefghij")
    words = [str(i).translate(letters) if i % 8 else str(i) for i in range(config["vocab_size"])]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "b"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="0", pad_token="0"
    )
    return model.eval(), tokenizer


def make_texts(tokenizer, case):
    """Make texts of 20 words a line, whose lengths differ as those of real texts do."""
    ids = np.random.default_rng(0).integers(1, len(tokenizer), (case.texts, case.tokens))
    words = [tokenizer.convert_ids_to_tokens(row[: case.tokens - i]) for i, row in enumerate(ids)]
    return ["\n".join(" ".join(w[i : i + 20]) for i in range(0, len(w), 20)) for w in words]


@torch.no_grad()
def run_bare_pass(model, tokenizer, texts):
    """Run transformers with sdpa and logits on one padded batch, and wait for the device."""
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    model(ids.to(model.device), use_cache=False).logits[0, 0, 0].item()


def time_case(model, tokenizer, case, time_peer=None):
    """Yield one row for each job. The first of its three runs warms the device up."""
    texts = make_texts(tokenizer, case)
    bare_seconds, _ = time_call(partial(run_bare_pass, model, tokenizer, texts), 3)
    for name in case.jobs:
        job = JOBS[name]
        lens = sl.Lens(model, tokenizer=tokenizer, solve_on=job.solve_on)
        seconds, _ = time_call(partial(lens.analyze, texts, **job.options), 3)
        row = {"job": name, "tokens": case.tokens, "ms per text": 1000 * seconds / case.texts}
        row["cost in bare passes"] = seconds / bare_seconds
        if time_peer and job.peer_pass:
            times = [time_peer(job.peer_pass, texts[:PEER_TEXT_COUNT]) for _ in range(2)]
            row["times faster than the peer"] = min(times) / PEER_TEXT_COUNT * case.texts / seconds
        print(row, flush=True)
        yield row


def run_benchmark(shape, device, peer=None):
    config, cases = PRESETS[shape]
    model, tokenizer = build_random_llama(config, device)
    with ExitStack() as stack:
        time_peer = None
        if peer:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model.save_pretrained(directory)
            tokenizer.save_pretrained(directory)
            dtype = str(model.dtype).removeprefix("torch.")
            time_peer = stack.enter_context(start_peer(peer, directory, dtype, directory))
        rows = [row for case in cases for row in time_case(model, tokenizer, case, time_peer)]
    return pd.DataFrame(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=PRESETS, default="llama-8b", help="tiny is a smoke test")
    parser.add_argument("--device", help="such as cuda:1; by default the accelerator present")
    parser.add_argument("--peer", help="the absolute path of a Python with spectral-trust 0.3.0")
    parser.add_argument("--out", type=Path, help="by default, the result file of docs/speed.md")
    arguments = parser.parse_args()
    if arguments.device is None and not torch.accelerator.is_available():
        parser.error("there is no accelerator; for a smoke test, pass --shape tiny --device cpu")
    device = torch.device(arguments.device or torch.accelerator.current_accelerator() or "cpu")

    results = run_benchmark(arguments.shape, device, arguments.peer)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    results["hardware"] = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    if arguments.out or arguments.shape != "tiny":
        path = arguments.out or RESULTS_DIRECTORY / "speed_gpu.csv"
        results.to_csv(path, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
