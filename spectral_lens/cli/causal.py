"""The commands for minimal pairs, head scores, ablation, activation patching and tracing."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import spectral_lens as sl
from spectral_lens.cli.analyze import evaluate, plot
from spectral_lens.cli.options import (
    GraphOptions,
    InputOptions,
    ModelOptions,
    PairsInput,
    TextsInput,
    parse_heads,
    parse_int_ranges,
    parse_names,
)
from spectral_lens.cli.output import (
    check_distinct_paths,
    check_output_file,
    check_resumable_output,
    check_run_directory,
    delete_checkpoints,
    print_message,
    print_table,
    print_written,
    save_report,
    write_figure,
    write_or_print_table,
)
from spectral_lens.config import (
    CORPUS_SUFFIXES,
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    AblationMode,
    EffectMethod,
)
from spectral_lens.identifiers import HeadInput, PatchDirection, SiteName

if TYPE_CHECKING:
    import pandas as pd

    from spectral_lens.causal.results import Trace

DEMO_MODEL = "openai-community/gpt2"
_DEMO_FILES = ("sample.jsonl", "table.parquet", "layers.png", "report.html")
_PRINTED_ROW_COUNT = 10


def heads(
    *,
    out: Path | None = None,
    plot: Path | None = None,
    report: Path | None = None,
    sequences: int = 10,
    length: int = 50,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
) -> None:
    """Classify every head as induction, previous-token, duplicate-token, self, sink or other.

    On repeated random tokens, the first three attend to what followed the current token last time,
    to the preceding token, and to the current token's earlier occurrence.

    Args:
        out: The .parquet or .csv file for the types, spectral distances and scores. Only Parquet
            has the eigenvalues. The ten best induction heads are printed.
        plot: The .png, .svg or .pdf file for the heat maps. Default: a .png beside --out.
        report: The .html file for a map of the types, with the spectra.
        sequences: The number of random sequences, each of which is repeated once.
        length: The number of tokens in each random sequence.
        seed: The seed of the random sequences.
    """
    from spectral_lens.causal.head_types import summarize_types

    _check_head_outputs(out, plot)
    check_output_file(report, (".html",))
    check_distinct_paths(out, plot, report)
    table = sl.classify_heads(model.load_lens(), sequences=sequences, length=length, seed=seed)
    print_message(summarize_types(table))
    omitted = ["eigenvalues"] if out and out.suffix.lower() == ".csv" else []
    _write_head_outputs(table.drop(columns=omitted), "score", out, plot)
    save_report(table, report)


def effects(
    input: TextsInput,
    /,
    *,
    feature: str,
    out: Path | None = None,
    plot: Path | None = None,
    method: EffectMethod = "exact",
    mode: AblationMode = "mean",
    reference: Path | None = None,
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Ablate each head in turn, and map its effect on one feature.

    Args:
        feature: The metric to follow and its layer, such as energy@10 or, for head 3,
            energy@10.3; or logit_diff, loss or kl; or several, separated by commas.
        out: The .parquet or .csv file for all the effects. The ten largest are printed. With any
            output, an interrupted run resumes from its checkpoints.
        plot: The .png, .svg or .pdf file for the heat map. Default: a .png beside --out.
        method: How the effects are computed. exact ablates each head in turn. attribution
            estimates them all from one gradient, so confirm its top results with exact.
        mode: What replaces a head's output: zero, its mean, or its output on other texts.
        reference: A file of texts on which the heads' means or other outputs are taken. Default:
            some of INPUT's texts, which are then held out.
        chat: Give each prompt and text to the model as a user's and an assistant's turn.
        seed: The seed of the choice of reference texts, and of the intervals.
    """
    from spectral_lens.storage.checkpoints import check_checkpoint_directory

    _check_head_outputs(out, plot, input, reference)
    check_checkpoint_directory(out or plot)
    corpus = columns.read_corpus(input)
    reference_texts = reference and columns.read_corpus(reference)
    table = sl.head_effects(
        model.load_lens(),
        corpus,
        _parse_features(feature),
        method=method,
        mode=mode,
        reference=reference_texts,
        graph=graph.build_graph(),
        chat=chat,
        seed=seed,
        save_as=out or plot,
        progress=True,
    )
    _write_head_outputs(table, "effect", out, plot)
    delete_checkpoints(out or plot)


def ablate(
    input: TextsInput,
    /,
    *,
    out: Path,
    feature: str | None = None,
    k: int | None = None,
    ks: str | None = None,
    heads: str | None = None,
    mode: AblationMode = "mean",
    reference: Path | None = None,
    random_sets: int = 49,
    curve_sets: int = 5,
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Test whether ablating some heads changes a feature more than ablating random heads.

    Ablation replaces a head's output. Each random set has as many heads in each layer.

    Args:
        out: The directory for the tables, the plot and the report. Checkpoints there are reused.
        feature: The metric to test and its layer, such as hfer@10. Default: hfer at the last layer.
        k: The number of heads whose ablation is tested. Default: the largest of --ks, all of
            --heads, or 10.
        ks: Further numbers of heads, for a curve of the effect against them. Default: 1,2,4,... up
            to --k.
        heads: The heads to ablate, most important first, such as L5H1,L6H9.
            Default: the strongest induction heads.
        mode: What replaces a head's output: zero, its mean, or its output on other texts.
        reference: A file of texts on which the heads' means or other outputs are taken. Default:
            some of INPUT's texts, which are then held out.
        random_sets: The number of random sets of --k heads that the test compares with.
        curve_sets: The number of random sets at each of the other numbers of heads, --ks.
        chat: Give each prompt and text to the model as a user's and an assistant's turn.
        seed: The seed of the head scores, the random sets and the intervals.
    """
    from spectral_lens.causal.results import STUDY_FILES

    check_run_directory(out / "study", STUDY_FILES, input, reference)
    named_heads = parse_heads(heads)
    corpus = columns.read_corpus(input)
    reference_texts = reference and columns.read_corpus(reference)
    study = sl.ablation_study(
        model.load_lens(),
        corpus,
        feature=_parse_features(feature),
        k=k,
        ks=parse_int_ranges(ks, "--ks"),
        heads=named_heads,
        mode=mode,
        reference=reference_texts,
        random_sets=random_sets,
        curve_sets=curve_sets,
        graph=graph.build_graph(),
        chat=chat,
        seed=seed,
        save_as=out / "study",
        progress=True,
    )
    print_message(study.conclusion)
    study.save(out)
    print_written(out)


def _check_head_outputs(out: Path | None, plot: Path | None, *inputs: object) -> None:
    from spectral_lens.storage.files import check_output_directory

    check_output_file(out, TABLE_SUFFIXES, *inputs)
    check_output_file(plot, IMAGE_SUFFIXES, *inputs)
    if out is not None and plot is None:
        plot = out.with_suffix(".png")
        check_output_directory(plot.parent, [plot.name], *inputs)
    check_distinct_paths(out, plot)


def _write_head_outputs(
    table: "pd.DataFrame", column: str, out: Path | None, plot: Path | None
) -> None:
    from spectral_lens.storage.files import open_output_directory

    print_table(table.loc[table[column].abs().nlargest(_PRINTED_ROW_COUNT).index])
    if out is not None and plot is None:
        plot = out.with_suffix(".png")
        with open_output_directory(plot.parent, [plot.name]):
            write_or_print_table(table, out)
            write_figure(sl.plot_heads(table), plot)
        return
    if out is not None:
        write_or_print_table(table, out)
    if plot is not None:
        write_figure(sl.plot_heads(table), plot)


def demo(
    *,
    out: Path = Path("spectral-lens-demo"),
    pairs: int = 60,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
) -> None:
    """Run a whole example on GPT-2, from built-in texts to the heads that separate them.

    The texts are minimal pairs of short derivations. The corrupted input swaps two names' values.

    Args:
        out: The directory for the pairs, their table and its report. The trace goes in OUT/trace.
        pairs: The number of minimal pairs to generate.
        seed: The seed of the pairs, and of the trace's random choices.
    """
    from spectral_lens.storage.checkpoints import check_checkpoint_directory
    from spectral_lens.storage.files import open_output_directory

    _check_trace_directory(out / "trace")
    check_checkpoint_directory(out / "table.parquet")
    with open_output_directory(out, _DEMO_FILES):
        sample = sl.twins("binding", pairs, seed)
        lens = load_float32_lens(replace(model, model=model.model or DEMO_MODEL))
        sl.write_table(sample, out / "sample.jsonl")
        sl.analyze_to_file(lens, sample, out / "table.parquet", progress=True)
        plot(out / "table.parquet", out=out / "layers.png")
        evaluate(out / "table.parquet", out=out / "report.html")
    result = sl.trace(lens, sample, seed=seed, save_as=out / "trace" / "trace", progress=True)
    print_message("\nWith each clean input compared only with its corrupted input:")
    _save_trace(result, out / "trace")


def twins(
    task: Literal["binding", "copy", "arithmetic", "ioi", "ioi_abc", "greater_than"],
    /,
    *,
    out: Path,
    pairs: int = 60,
    wording: int = 0,
    seed: int = 0,
) -> None:
    """Write built-in minimal pairs: a clean and a corrupted input of the same length.

    Args:
        task: The type of corruption. binding swaps two names' values, copy states a value that
            was never given, and arithmetic gets a sum wrong. ioi, ioi_abc and greater_than are
            prompts with answers.
        out: The .jsonl or .parquet file for the pairs.
        pairs: The number of pairs to write.
        wording: Which of the task's three wordings to use: 0, 1 or 2.
        seed: The seed of the names, the values and the errors.
    """
    check_output_file(out, CORPUS_SUFFIXES)
    write_or_print_table(sl.twins(task, pairs, seed, wording=wording), out)


def corrupt(
    input: TextsInput,
    /,
    *,
    out: Path,
    slips: str = "miscopied,swapped,result",
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Pair each of your valid texts with a corrupted copy that has equally many tokens.

    Args:
        out: The .jsonl or .parquet file for the clean and corrupted inputs.
        slips: The types of error to choose among. miscopied changes a number that was given
            before, swapped exchanges two numbers, and result changes the result of a sum.
        chat: Count each prompt's and text's tokens as a user's and an assistant's turn.
        seed: The seed that selects each text's error.
    """
    check_output_file(out, CORPUS_SUFFIXES, input)
    texts = columns.read_corpus(input)
    write_or_print_table(
        sl.corrupt(texts, model.load_lens(), slips=parse_names(slips) or [], chat=chat, seed=seed),
        out,
    )


def trace(
    input: PairsInput,
    /,
    *,
    out: Path = Path("spectral-lens-trace"),
    feature: str | None = None,
    behavior: Literal["logit_diff", "loss", "kl"] | None = None,
    heads: str | None = None,
    random_sets: int = 19,
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Find a feature that separates minimal pairs, and the heads that cause the gap.

    A minimal pair is a clean and a corrupted input of the same length, as twins and corrupt write
    them. Its gap is the difference in a feature, which is one metric at one layer.

    Args:
        out: The directory for the report, the plot and the tables. Checkpoints there are reused.
        feature: The metric to trace and its layer, such as entropy@7. Default: the one with the
            clearest gap on two fifths of the pairs.
        behavior: A behaviour whose heads are compared with the feature's.
        heads: The heads to ablate, such as L5H1,L6H9, or top for those that patching finds on
            other pairs. Default: the induction heads.
        random_sets: The number of random sets of heads that the ablation is compared with. With
            fewer than 19, p cannot reach 0.05.
        chat: Give each prompt and text to the model as a user's and an assistant's turn.
        seed: The seed of the pairs' split, the random sets and the intervals.
    """
    _check_trace_directory(out, input)
    result = sl.trace(
        partial(load_float32_lens, model),
        columns.read_corpus(input),
        feature=_parse_features(feature),
        behavior=behavior,
        heads="top" if heads == "top" else parse_heads(heads),
        random_sets=random_sets,
        graph=graph.build_graph(),
        chat=chat,
        seed=seed,
        save_as=out / "trace",
        progress=True,
    )
    _save_trace(result, out)


def patch(
    input: PairsInput,
    /,
    *,
    feature: str,
    out: Path | None = None,
    site: SiteName = "head",
    method: EffectMethod = "exact",
    layers: str | None = None,
    heads: str | None = None,
    together: bool = False,
    by_position: bool = False,
    receivers: str | None = None,
    into: HeadInput = "keys",
    direction: PatchDirection = "restore",
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Run activation patching or path patching on each head, MLP or layer.

    Each corrupted input is run with one site's activations from its clean input. The result,
    recovered, is the fraction of the pairs' gap in the feature that this restores.

    Args:
        feature: The metric to follow and its layer, such as entropy@7 or, for head 1,
            fiedler@5.1; or logit_diff, loss or kl; or several, separated by commas.
        out: The .parquet or .csv file for all the results. The ten largest are printed.
        site: Which activation is patched: a head's output, its attention pattern, an MLP's
            output, or the residual stream as it enters a layer.
        method: How the results are computed. exact patches each site in turn. attribution estimates
            them all from one gradient, so confirm its top results with exact.
        layers: The layers to patch, such as 3,10 or 0-5. Default: all up to the feature's layer.
        heads: The only heads to patch, such as L5H1,L6H9.
        together: Patch all the selected sites at once, which gives one row.
        by_position: Patch one token at a time, which gives a row for each position.
        receivers: The heads for path patching, such as 5.1. Each earlier head is patched only along
            its direct path into them.
        into: Which input of the --receivers the patched path ends in.
        direction: Which input is patched. restore patches from the clean input into the corrupted
            one, and break does the reverse.
        chat: Give each prompt and text to the model as a user's and an assistant's turn.
        seed: The seed of the bootstrap intervals.
    """
    check_resumable_output(out, TABLE_SUFFIXES, input)
    pairs = columns.read_corpus(input)
    table = sl.patch(
        load_float32_lens(model),
        pairs,
        _parse_features(feature),
        site=site,
        method=method,
        layers=parse_int_ranges(layers),
        heads=parse_heads(heads),
        receivers=parse_heads(receivers),
        together=together,
        by_position=by_position,
        into=into,
        direction=direction,
        graph=graph.build_graph(),
        chat=chat,
        seed=seed,
        save_as=out,
        progress=True,
    )
    print_table(table.loc[table["recovered"].abs().nlargest(_PRINTED_ROW_COUNT).index])
    if out is not None:
        write_or_print_table(table, out)
    delete_checkpoints(out)


def _parse_features(text: str | None) -> Any:
    return parse_names(text) if text and "," in text else text


def load_float32_lens(model: ModelOptions) -> "sl.Lens":
    """Default to float32 on a GPU too, since a paired gap is often within bfloat16's rounding."""
    return replace(model, dtype=model.dtype or "float32").load_lens()


def _check_trace_directory(out: Path, *inputs: object) -> None:
    from spectral_lens.causal.results import TRACE_FILES

    check_run_directory(out / "trace", TRACE_FILES, *inputs)


def _save_trace(result: "Trace", out: Path) -> None:
    print_message(result.conclusion)
    result.save(out)
    print_written(out / "report.html")
