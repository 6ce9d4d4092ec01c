"""The command for circuit discovery."""

from pathlib import Path
from typing import Literal

import spectral_lens as sl
from spectral_lens.cli.causal import load_float32_lens
from spectral_lens.cli.options import (
    GraphOptions,
    InputOptions,
    ModelOptions,
    PairsInput,
    parse_int_ranges,
)
from spectral_lens.cli.output import check_run_directory, print_message, print_table, print_written


def circuit(
    input: PairsInput,
    /,
    *,
    feature: str,
    out: Path = Path("spectral-lens-circuit"),
    method: Literal["eap-ig", "eap"] = "eap-ig",
    edge_counts: str | None = None,
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Score every edge between heads and MLPs, and test the top edges on held-out pairs.

    Faithfulness is the fraction of the pairs' gap that remains when all other edges carry their
    values on the corrupted input.

    Args:
        feature: A behaviour, such as logit_diff, or a metric and its layer, such as entropy@7.
        out: The directory for the report, the plot and the tables. Checkpoints there are reused.
        method: How the edges are scored. eap-ig integrates the gradient between the corrupted and
            the clean run. eap takes one gradient, which is faster and less faithful.
        edge_counts: The sizes of the circuits to test, such as 100,300. Default: ten sizes, from
            0.1% to 100% of the edges.
        chat: Give each prompt and text to the model as a user's and an assistant's turn.
        seed: The seed of the pairs' split, the random edges and the intervals.
    """
    from spectral_lens.causal.circuit import CIRCUIT_FILES

    check_run_directory(out / "circuit", CIRCUIT_FILES, input)
    counts = parse_int_ranges(edge_counts, "--edge-counts")
    pairs = columns.read_corpus(input)
    result = sl.find_circuit(
        load_float32_lens(model),
        pairs,
        feature,
        method=method,
        edge_counts=counts,
        graph=graph.build_graph(),
        chat=chat,
        seed=seed,
        save_as=out / "circuit",
        progress=True,
    )
    print_table(result.faithfulness)
    print_message(result.conclusion)
    result.save(out)
    print_written(out / "report.html")
