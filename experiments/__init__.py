"""Reruns of the paper's experiments, and benchmarks. Run each as `python -m experiments.NAME`."""
