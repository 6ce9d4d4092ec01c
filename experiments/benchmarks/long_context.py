"""Time confidence and the verifier's features on a long text, against a bare pass with sdpa."""

from functools import partial

from transformers import AutoModelForCausalLM

from experiments.benchmarks.common import time_call
from experiments.benchmarks.device import JOBS, UNSOLVED_JOBS, run_bare_pass
from experiments.common import ExperimentConfig

TOKEN_COUNT = 8000


def run_experiment(config):
    lens, tokenizer = config.lens, config.lens.tokenizer
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=config.dtype)
    solutions = "\n".join(config.load_corpus("math")["text"].sample(200, random_state=0))
    text = tokenizer.decode(tokenizer(solutions)["input_ids"][:TOKEN_COUNT])
    functions = {"bare forward pass": partial(run_bare_pass, model, tokenizer)}
    functions |= {name: partial(lens.analyze, **JOBS[name].options) for name in UNSOLVED_JOBS}
    times = {}
    for name, function in functions.items():
        function([text[:500]])
        times[name], _ = time_call(partial(function, [text]))
    rows = [
        {"job": name, "s": seconds, "cost in bare passes": seconds / times["bare forward pass"]}
        for name, seconds in times.items()
    ]
    config.save_results("speed_long_context", rows)


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
