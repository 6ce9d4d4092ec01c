"""Measure how much of the variance of heads' mean `hfer` is explained by their layer."""

from experiments.common import ExperimentConfig

TEXT_COUNT = 8


def run_experiment(config):
    texts = config.load_corpus("gsm8k").sample(TEXT_COUNT, random_state=26)
    row = {}
    for graph in "paper", "head":
        table = config.lens.analyze(texts, per_head=True, metrics="hfer", graph=graph)
        by_head = table.groupby(["layer", "head"])["hfer"].mean()
        row[f"{graph} graph"] = by_head.groupby("layer").transform("mean").var() / by_head.var()
    config.save_results("head_variance", [row])


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
