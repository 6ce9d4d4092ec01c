"""Time step scores, which include each text's score, against the texts' scores alone."""

import spectral_lens as sl
from experiments.benchmarks.common import time_call
from experiments.common import ExperimentConfig
from experiments.gsm8k import SCORING_MODEL

TEXT_COUNT = 4


def run_experiment(config):
    lens, ranker = config.lens, sl.Verifier.load("math")
    verifier = ranker.model_copy(update={"purpose": "verify"})
    jobs = {
        "verify": lambda rows: verifier.verify(rows, lens),
        "step scores": lambda rows: sl.step_scores(lens, rows, verifier),
    }
    rows = config.load_corpus("step_labels").sample(TEXT_COUNT + 1, random_state=0)
    jobs["step scores"](rows[:1])
    seconds = dict.fromkeys(jobs, 0.0)
    for index in range(1, len(rows)):  # alternate the order, so that load affects both equally
        for name in [*jobs, *reversed(jobs)]:
            seconds[name] += time_call(lambda: jobs[name](rows.iloc[[index]]))[0]  # noqa: B023
    row = {f"{name}, s per text": total / (2 * TEXT_COUNT) for name, total in seconds.items()}
    config.save_results(
        "speed_steps", [row | {"ratio": seconds["step scores"] / seconds["verify"]}]
    )


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, model=SCORING_MODEL, dtype="float32"))
