"""Is the signature weaker in a mixture of experts, and does its routing mark invalid texts?

Run it once on a mixture, and once with `--model` on a dense model of similar size.
"""

import spectral_lens as sl
from experiments.common import DIAGNOSTICS, ExperimentConfig, get_estimate, summarize_evaluation
from experiments.induction import PAIR_COUNT, SEED

MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run_experiment(config):
    feature_sets = {"diagnostics": DIAGNOSTICS}
    if "router_logits" in config.lens.adapter.hf_model.can_record_outputs:
        feature_sets["router entropy"] = ["router_entropy"]
    corpora = {
        "paper sample": config.draw_sample("paper sample"),
        "binding twins": sl.twins("binding", PAIR_COUNT, SEED),
    }
    metrics = [name for names in feature_sets.values() for name in names]
    results = []
    for corpus, rows in corpora.items():
        table = config.analyze_sample(corpus, " routed", rows, metrics=metrics)
        for title, names in feature_sets.items():
            evaluation = sl.evaluate(table, metrics=names)
            row = {"corpus": corpus, "features": title} | summarize_evaluation(evaluation)
            if corpus == "binding twins":
                measure = "after_length", "within_problem_auc"
                row |= get_estimate(evaluation.headline, *measure, title="in-pair AUC")
            results.append(row)
    config.save_results("mixture_of_experts", results)


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, model=MIXTURE_MODEL, dtype="float32"))
