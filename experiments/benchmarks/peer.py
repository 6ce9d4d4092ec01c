"""Time this package against spectral-trust 0.3.0 at its best settings, and a bare forward pass.

All three run the model in the same dtype. spectral-trust is AGPL, so it is installed in a
separate environment and only run as a subprocess.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForCausalLM

import spectral_lens as sl
from experiments.benchmarks.common import make_dense_verifier, sample_lean_texts, time_call
from experiments.common import ExperimentConfig, join_prompts
from spectral_lens.model.loading import has_fast_bfloat16

TEXT_COUNT = 10
TEXTS_PER_CALL = 2
ROUND_COUNT = 2
BARE_PASS = "bare forward pass"
SEED = 1729  # selects texts on which no setting was tuned
WORKER_PATH = Path(__file__).with_name("peer_worker.py").resolve()


@contextmanager
def start_peer(python, model, dtype, directory):
    """Start the worker, and yield a function that times one of spectral-trust's passes."""
    log = directory / "peer.log"
    with log.open("w") as log_file:
        worker = subprocess.Popen(
            [python, WORKER_PATH, model, dtype],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"},
            cwd=directory,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
        )

    def time_pass(kind, texts):
        print(json.dumps([kind, texts]), file=worker.stdin, flush=True)
        reply = worker.stdout.readline()
        if not reply:
            raise RuntimeError(f"spectral-trust stopped; see {log}")
        return float(reply)

    with worker:
        yield time_pass


def make_bare_pass(config):
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=config.dtype)

    @torch.no_grad()
    def run_forward(rows):
        for text in join_prompts(rows):
            model(**config.lens.tokenizer(text, return_tensors="pt"))

    return run_forward


def build_jobs(lens):
    """Return our jobs, grouped by the peer's pass that they are compared with."""
    verifier = make_dense_verifier(lens)
    moments_verifier = sl.calibrate(
        sl.arithmetic_sample(6), lens, method="linear", metrics="moments"
    )

    def analyze(rows, **options):
        lens.analyze(join_prompts(rows), **options)

    return {
        "per layer": {"per layer": analyze},
        "per head": {
            "per head": partial(analyze, per_head=True),
            "per head, fiedler": partial(analyze, per_head=True, metrics=["fiedler"]),
            "per head, eigenvalues": partial(analyze, per_head=True, metrics="eigenvalues"),
            "verify": lambda rows: verifier.verify(rows, lens),
            "verify, moments alone": lambda rows: moments_verifier.verify(rows, lens),
        },
    }


def measure_mean_seconds(timers, rows, warm_up):
    """Return seconds per text. The timers alternate often, so that load affects them equally."""
    for timer in timers.values():
        timer(warm_up)
    calls = [rows[start : start + TEXTS_PER_CALL] for start in range(0, len(rows), TEXTS_PER_CALL)]
    seconds = [
        {name: timer(call) for name, timer in timers.items()} for call in calls * ROUND_COUNT
    ]
    return pd.DataFrame(seconds).sum() / (ROUND_COUNT * len(rows))


def make_timer(function):
    return lambda rows: time_call(partial(function, rows))[0]


def compare_with_peer(config, python, rows, warm_up):
    """Return the result rows for `config.dtype`."""
    jobs = build_jobs(config.lens)
    with start_peer(python, config.model, config.dtype, config.get_cache_path(".")) as time_pass:
        timers = {BARE_PASS: make_timer(make_bare_pass(config))}
        for kind, functions in jobs.items():
            timers[f"peer, {kind}"] = lambda rows, kind=kind: time_pass(kind, join_prompts(rows))
            timers |= {job: make_timer(function) for job, function in functions.items()}
        times = measure_mean_seconds(timers, rows, warm_up)

    results = [{"job": BARE_PASS, "dtype": config.dtype, "s per text": times[BARE_PASS]}]
    for kind, functions in jobs.items():
        peer_seconds = times[f"peer, {kind}"]
        results += [
            {
                "job": job,
                "dtype": config.dtype,
                "s per text": times[job],
                "peer, s per text": peer_seconds,
                "times faster": peer_seconds / times[job],
                "cost in bare passes": times[job] / times[BARE_PASS],
            }
            for job in functions
        ]
    return results


def get_result_name():
    """Name the result file by the CPU's instruction set, on which the speed ratios depend."""
    parts = ["speed_peer", torch.backends.cpu.get_cpu_capability()]
    # Both libraries solve with OpenBLAS, and this variable selects an older CPU's kernels.
    if core_type := os.getenv("OPENBLAS_CORETYPE"):
        parts.append(core_type)
    return "_".join(parts).lower()


def run_experiment(config, python):
    rows = sample_lean_texts(config, TEXT_COUNT, 100, 500, SEED)
    warm_up = sample_lean_texts(config, 1, 200, 250, SEED + 1)
    results = compare_with_peer(replace(config, dtype="float32"), python, rows, warm_up)
    if has_fast_bfloat16("cpu"):
        results += compare_with_peer(replace(config, dtype="bfloat16"), python, rows, warm_up)
    config.save_results(get_result_name(), results)
    print(f"{config.count_tokens(rows).mean():.0f} tokens on average")


if __name__ == "__main__":
    parser = ExperimentConfig.build_parser(__doc__, dtype="float32")
    parser.add_argument("--peer", required=True, help="a Python that has spectral-trust 0.3.0")
    arguments = vars(parser.parse_args())
    python = os.path.abspath(arguments.pop("peer"))  # noqa: PTH100 (keeps the venv's symlink)
    run_experiment(ExperimentConfig(**arguments), python)
