"""Time a monitor, extended line by line, against `verify` after each line and on all prefixes."""

from itertools import accumulate

import numpy as np

import spectral_lens as sl
from experiments.benchmarks.common import make_dense_verifier, sample_lean_texts, time_call
from experiments.common import ExperimentConfig

TOKEN_RANGES = [(100, 200), (400, 500)]


def time_monitor(lens, verifier, row):
    lines = row["text"].splitlines(keepends=True)
    prefixes = [{"prompt": row["prompt"], "text": text} for text in accumulate(lines)]

    def score_lines():
        monitor = sl.Monitor(lens, verifier, row["prompt"])
        return [monitor.extend(line) for line in lines]

    monitor_seconds, scores = time_call(score_lines, repeats=2)
    online_seconds, _ = time_call(lambda: [verifier.verify([row], lens) for row in prefixes])
    batch_seconds, expected = time_call(lambda: verifier.verify(prefixes, lens))
    return {
        "tokens": expected["n_tokens"].max(),
        "lines": len(lines),
        "monitor, s": monitor_seconds,
        "times faster than verify after each line": online_seconds / monitor_seconds,
        "than verify on all prefixes at once": batch_seconds / monitor_seconds,
        "largest difference": np.abs(expected["score"] - scores).max(),
    }


def run_experiment(config):
    verifier = make_dense_verifier(config.lens)
    texts = [sample_lean_texts(config, 1, *bounds, seed=3).iloc[0] for bounds in TOKEN_RANGES]
    rows = [time_monitor(config.lens, verifier, text) for text in texts]
    config.save_results("speed_monitor", rows)


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
