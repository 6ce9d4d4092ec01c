"""The commands that measure texts, evaluate and plot the table, and inspect one text."""

import json as json_module
import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import spectral_lens as sl
from spectral_lens.cli.options import (
    GraphOptions,
    InputOptions,
    ModelOptions,
    TextsInput,
    parse_int_ranges,
    parse_names,
)
from spectral_lens.cli.output import (
    check_output_file,
    check_resumable_output,
    print_comparison,
    print_message,
    print_skipped,
    print_table,
    print_written,
    save_report,
    write_figure,
    write_or_print_table,
)
from spectral_lens.config import IMAGE_SUFFIXES, TABLE_SUFFIXES, AnalysisConfig, Solver
from spectral_lens.identifiers import Feature

TextOption = Annotated[str, Parameter(allow_leading_hyphen=True)]


def analyze(
    input: TextsInput = "",
    /,
    *,
    text: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    out: Path | None = None,
    per_head: bool = False,
    layers: str | None = None,
    metrics: str | None = None,
    solver: Solver = "exact",
    chat: bool = False,
    skip_bad: bool = False,
    ray: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    workers: int | None = None,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Measure the attention graph of every layer or head, for each text.

    The five diagnostics are fiedler (the algebraic connectivity), hfer (the high-frequency
    energy ratio), entropy, smoothness and energy. The moments are cheaper sums over attention.

    Args:
        text: A text to analyse, in place of INPUT. Repeat the option for more.
        out: The .parquet or .csv file for the table. An interrupted run resumes. Without
            this option, the table is printed.
        per_head: Give one row for each head, and not one for each layer.
        layers: The layers to measure, counting from 0, such as 3,10 or 0-5. Default: all.
        metrics: The metrics to measure, such as hfer,fiedler. The names diagnostics (the
            default), eigenvalues, moments, gated, confidence and routing are whole families.
        solver: The eigensolver for each graph. lanczos is an estimate for texts of thousands of
            tokens, and gives no entropy.
        chat: Apply the model's chat template to each prompt and text.
        skip_bad: Skip and list the texts that cannot be analysed, such as overlong ones.
        ray: Run on the Ray cluster at this address, or on a local one if no address is given.
        workers: The number of Ray workers. Default: one per GPU, or else one per four cores and at
            least two.
    """
    if bool(input) == bool(text):
        raise ValueError("give either an INPUT file or --text")
    if ray is not None and (out is None or len(ray) > 1):
        raise ValueError("--ray takes one address at most, and needs --out")
    analysis = AnalysisConfig.from_options(
        per_head, parse_int_ranges(layers), parse_names(metrics), graph.build_graph(), solver, chat
    )
    options = {**vars(analysis), "skip_bad": skip_bad, "progress": True}
    check_resumable_output(out, TABLE_SUFFIXES, input or None)
    corpus = columns.read_corpus(input or text)
    if out is None:
        write_or_print_table(model.load_lens().analyze(corpus, **options), out)
        return
    if ray is None:
        metadata = sl.analyze_to_file(model.load_lens(), corpus, out, **options)
    else:
        address = next(iter(ray), None)
        with sl.Cluster(model.name, address, workers, **model.loading_options) as cluster:
            metadata = sl.analyze_to_file(cluster, corpus, out, **options)
    print_skipped(metadata)
    print_written(out)


def evaluate(
    table: Path,
    /,
    *,
    label: str = "label",
    out: Path | None = None,
    json: bool = False,
    metrics: str | None = None,
    strata: str | None = None,
    transfer: Path | None = None,
    seed: int = 0,
) -> None:
    """Test whether any feature separates valid from invalid texts, beyond their length.

    A feature is one metric at one layer or head. Each is compared with a length baseline.

    Args:
        table: A table from analyze, or any other with id, n_tokens, layer, metrics and a label.
        label: The column that says whether each text is valid.
        out: The .html file for a full report. A summary is printed in any case.
        json: Print all results as one JSON object, in place of the summary.
        metrics: The columns to test, such as hfer,fiedler. Default: the built-in metrics, and any
            number that varies between a text's rows.
        strata: The columns to stratify the results by, such as author,tactics.
        transfer: Another labelled table, on which to test the threshold fitted on TABLE.
        seed: The seed of the folds, the bootstrap and the test.
    """
    from spectral_lens.report.tables import SCORER_LABELS

    check_output_file(out, (".html",), table, transfer)
    result = sl.evaluate(
        table,
        label,
        metrics=parse_names(metrics),
        strata=parse_names(strata) or (),
        transfer=transfer,
        seed=seed,
    )
    if json:
        print(json_module.dumps(result.to_dict()))
    else:
        print_comparison(result.verdict, result.headline.replace({"scorer": SCORER_LABELS}))
        print_message("")
        print_table(result.protocols)
        if strata:
            print_message("")
            print_table(result.strata)
        for note in filter(None, [*result.notes, result.next_step]):
            print_message(f"\n{note}")
    save_report(result, out)


def plot(
    table: Path,
    /,
    *,
    out: Path,
    metrics: str | None = None,
    by: str | None = None,
    difference: bool = False,
) -> None:
    """Plot a table as curves across layers, or as heatmaps if it is per head.

    Args:
        table: The table to draw, from analyze, heads, effects or patch.
        out: The .png, .svg or .pdf file for the figure.
        metrics: The columns to draw, such as hfer,fiedler. Default: all the table's metrics.
        by: The columns whose values each get a curve, with heads averaged. Default: label.
        difference: Draw valid minus invalid texts. Curves take that within each pair or group.
    """
    check_output_file(out, IMAGE_SUFFIXES, table)
    frame = sl.read_table(table)
    if by is None and ("head" in frame or "recovered" in frame):
        figure = sl.plot_heads(frame, parse_names(metrics), difference=difference)
    else:
        figure = sl.plot_layers(frame, parse_names(metrics), by=parse_names(by), paired=difference)
    write_figure(figure, out)


def spectrum(
    *,
    text: TextOption,
    layer: int,
    out: Path,
    head: int | None = None,
    prompt: TextOption = "",
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
) -> None:
    """Plot one text's attention graph, and the signal's energy in each eigenvector.

    Args:
        text: The text whose graph is drawn.
        layer: The layer whose graph is drawn, counting from 0.
        out: The .png, .svg or .pdf file for the figure.
        head: The head whose graph is drawn, counting from 0. Default: the layer's heads, merged.
        prompt: The prompt that precedes the text.
    """
    check_output_file(out, IMAGE_SUFFIXES)
    result = model.load_lens().spectrum(text, layer, head, prompt=prompt, graph=graph.build_graph())
    write_figure(sl.plot_spectrum(result), out)


def explain(
    *files: Path,
    feature: str,
    text: TextOption | None = None,
    twin: TextOption | None = None,
    prompt: TextOption | None = None,
    chat: bool = False,
    out: Path | None = None,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
) -> None:
    """Attribute a feature, or its difference between two texts, to their tokens.

    Args:
        files: A file that holds one text, and perhaps a second with a text to compare it with.
        feature: The metric to explain and its layer, such as hfer@3, or energy@5.1 for layer 5,
            head 1.
        text: The text to explain, in place of a file.
        twin: A second text to compare with the first, such as one with a mistake in it.
        prompt: The prompt that precedes both texts.
        chat: Apply the model's chat template to each prompt and text.
        out: The .html file for an interactive view. Without it, the attributions are printed.
    """
    inline_texts = [value for value in (text, twin) if value is not None]
    texts = [*files, *inline_texts]
    if bool(files) == (text is not None) or len(texts) > 2:
        raise ValueError(
            "give one text, as a file or with --text, and at most one second text or --twin"
        )
    for value in inline_texts:
        if os.path.isfile(value):  # noqa: PTH113 (accepts a name of any length)
            raise ValueError(f"{value!r} is a file's name; give files without --text or --twin")
    Feature.parse(feature)
    graph_config = graph.build_graph()
    check_output_file(out, (".html",), *files)
    lens = model.load_lens()
    attribute = lens.compare if len(texts) == 2 else lens.explain
    arguments = [*texts, feature, prompt]
    result = attribute(*arguments, graph=graph_config, chat=chat, view=out is not None)
    print_message(result.summary)
    for note in result.notes:
        print_message(f"note: {note}", stderr=True)
    if out is None:
        print_table(result.tokens)
    save_report(result, out)
