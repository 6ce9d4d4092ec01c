"""Rerun every experiment that tests the paper, on one model or on a preset of models."""

from dataclasses import replace
from importlib import import_module

from experiments.common import ExperimentConfig

EXPERIMENTS = [
    "main_results",
    "protocols",
    "graph_variants",
    "sliding_window",
    "threshold_transfer",
    "same_author",
    "informal_reasoning",
    "best_of_n",
    "baselines",
    "head_scan",
    "perturbation",
    "rejected_sound_proofs",
    "benchmarks.lanczos",
]
FLOAT32_EXPERIMENTS = [
    "induction",
    "behavior_heads",
    "circuit_edges",
    "head_variance",
    "head_types",
    "frequency_filters",
]
PRESETS = {
    "small": ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    "paper": [
        "meta-llama/Llama-3.2-1B-Instruct",
        "meta-llama/Llama-3.2-3B-Instruct",
        "meta-llama/Llama-3.1-8B-Instruct",
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen2.5-7B-Instruct",
        "microsoft/Phi-3.5-mini-instruct",
        "mistralai/Mistral-7B-Instruct-v0.1",
        "Qwen/Qwen1.5-MoE-A2.7B-Chat",
    ],
}


def run_experiments(names, config):
    """Run the modules `names`. The model of `config` is freed on return."""
    for name in names:
        print(config.model, name, flush=True)
        import_module(f"experiments.{name}").run_experiment(config)


if __name__ == "__main__":
    parser = ExperimentConfig.build_parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, help="a set of models, instead of --model")
    arguments = vars(parser.parse_args())
    preset = arguments.pop("preset")
    base_config = ExperimentConfig(**arguments)
    for model in PRESETS.get(preset, [base_config.model]):
        run_experiments(EXPERIMENTS, replace(base_config, model=model))
        run_experiments(FLOAT32_EXPERIMENTS, replace(base_config, model=model, dtype="float32"))
