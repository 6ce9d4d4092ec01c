"""The commands that sample and rank candidates, and that fit and apply verifiers."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

import spectral_lens as sl
from spectral_lens.cli.options import (
    CandidatesInput,
    GraphOptions,
    InputOptions,
    LabelledInput,
    ModelOptions,
    PromptsInput,
    ScorableInput,
    TextsInput,
    parse_int_ranges,
    parse_names,
)
from spectral_lens.cli.output import (
    check_distinct_paths,
    check_output_file,
    check_resumable_output,
    delete_checkpoints,
    print_comparison,
    print_message,
    print_table,
    print_written,
    save_report,
    write_or_print_table,
)
from spectral_lens.config import (
    CORPUS_SUFFIXES,
    TABLE_SUFFIXES,
    CalibrationMethod,
    Purpose,
    RewardScale,
    ScorerName,
    Solver,
)

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_COLUMNS = ("id", "group", "score", "rank", "answer", "label", "grade", "author", "note")


def sample(
    input: PromptsInput,
    /,
    *,
    out: Path,
    n: int = 16,
    temperature: float = 0.7,
    max_new_tokens: int = 256,
    stop: list[str] | None = None,
    chat: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Sample candidates for each prompt, in the input format.

    Args:
        out: The .jsonl or .parquet file for the candidates. An interrupted run resumes.
        n: The number of candidates for each prompt.
        temperature: The sampling temperature, which divides the logits. 0 is greedy decoding.
        max_new_tokens: The token limit of a candidate. A truncated one has `finished` false.
        stop: A string at which a candidate ends. Repeat the option for more.
        chat: Apply the model's chat template to each prompt.
        seed: The seed of the sampling.
    """
    check_resumable_output(out, CORPUS_SUFFIXES, input)
    prompts = columns.read_corpus(input, need_text=False)
    candidates = model.load_lens().sample(
        prompts,
        n,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        stop=stop or (),
        chat=chat,
        seed=seed,
        save_as=out,
        progress=True,
    )
    write_or_print_table(candidates, out)
    delete_checkpoints(out)


def rerank(
    input: CandidatesInput,
    /,
    *,
    out: Path | None = None,
    top: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    verifier: Path | None = None,
    by: ScorerName | None = None,
    reward_scale: RewardScale = "auto",
    keep_fraction: float = 0.9,
    layer: int | None = None,
    chat: bool = False,
    skip_bad: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Rank each problem's candidates. With labels, also print the pass rates.

    Args:
        out: A .parquet or .csv file for the ranks, or a .jsonl file for the ranks and the texts.
            An interrupted run resumes. Without it, the ranks are printed.
        top: Keep only this many of each problem's best candidates. 1 is best-of-n selection.
        verifier: A verifier's file from calibrate, or gsm8k or math, which come with the
            package and download SmolLM2-1.7B (3.4 GB).
        by: The scorer to rank by. Default: the verifier, if it beats length; else the vote,
            weighted by any --score-column or else by the confidence of any --model; and without
            final answers that column, or else entropy, which loads a model.
        reward_scale: What --score-column holds. auto reads a problem's scores as probabilities if
            all of them lie between 0 and 1, and else as logits.
        keep_fraction: The fraction of each problem's answers, by confidence, that deepconf counts.
        layer: The layer that hfer and ensemble read. Default: the last.
        chat: Apply the model's chat template to each prompt and text.
        skip_bad: Give texts that cannot be analysed a neutral score, as short ones get.
        seed: The seed of the random order, which also breaks ties.
    """
    check_resumable_output(out, (*TABLE_SUFFIXES, ".jsonl"), input, verifier)
    ranker = None if verifier is None else sl.Verifier.load(verifier)
    model_source = ranker if ranker and ranker.model else None

    def load_lens() -> "sl.Lens":
        if model.model is None:
            name = model_source.model if model_source else model.name
            message = f"Loading {name}, since the ranking needs a model and no --model was given."
            if by is None and model_source is None:
                message += (
                    " Too few candidates have a final answer for a vote, so they are ranked by "
                    "entropy. To load no model, use --by shortest."
                )
            print_message(message, stderr=True)
        return model.load_lens(model_source)

    ranks = sl.rerank(
        columns.read_texts_or_table(input),
        load_lens if model.model or model_source else None,
        verifier=ranker,
        by=by,
        reward_scale=reward_scale,
        keep_fraction=keep_fraction,
        layer=layer,
        chat=chat,
        skip_bad=skip_bad,
        seed=seed,
        with_texts=out is not None and out.suffix.lower() == ".jsonl",
        fallback_lens=load_lens,
        save_as=out,
        progress=True,
    )
    top_ranks = ranks[ranks["rank"] <= (top or len(ranks))]
    write_or_print_table(top_ranks if out else top_ranks.filter(_PRINTED_COLUMNS), out)
    delete_checkpoints(out)
    _print_ranking_summary(ranks)
    if "label" in ranks:
        _print_pass_rates(ranks, seed)


def calibrate(
    input: LabelledInput,
    /,
    *,
    out: Path,
    verifier: Path | None = None,
    method: CalibrationMethod = "auto",
    purpose: Annotated[Purpose, Parameter(name="--for")] = "verify",
    label: str = "label",
    baselines: bool = False,
    holdout: str | None = None,
    report: Path | None = None,
    per_head: bool | None = None,
    layers: str | None = None,
    metrics: str | None = None,
    solver: Solver | None = None,
    chat: bool | None = None,
    skip_bad: bool = False,
    seed: int = 0,
    model: ModelOptions = ModelOptions(),
    graph: GraphOptions = GraphOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Fit a verifier to labelled texts, or to a table from analyze.

    Args:
        out: The verifier's .json file. The features are cached in OUT.work, and reused.
        verifier: A linear verifier's file for a warm start, or the shipped gsm8k or math.
            It determines the model and the features, and a few dozen labels suffice.
        method: The kind of rule. threshold takes the feature with most evidence beyond length,
            paper the most accurate one, and linear all. auto chooses threshold or linear.
        purpose: The verifier's purpose. rerank fits differences within a problem, and predicts no
            labels.
        label: The column that says whether each text is valid.
        baselines: Compare with the baselines on the same folds, at 50, 200 and all labels.
        holdout: A boolean column that marks the test set, which is never fitted.
        report: An .html file for a report.
        per_head: Use each head's features, and not each layer's. Default: on for the moments.
        layers: The layers to use, such as 0-15. Naming them omits confidence, so that the
            model can stop early. Default: all.
        metrics: The metrics to use, such as hfer,fiedler. Default: diagnostics for threshold and
            paper, and else moments,gated,confidence.
        solver: How spectra are computed. lanczos is for thousands of tokens. Default: exact.
        chat: Apply the model's chat template to each prompt and text.
        skip_bad: Skip and list the texts that cannot be analysed.
        seed: The seed of the folds and the bootstrap.
    """
    check_resumable_output(out, (".json",), input, verifier, model.files)
    check_output_file(report, (".html",), input, verifier)
    check_distinct_paths(out, report)
    initial_verifier = None if verifier is None else sl.Verifier.load(verifier)
    result = sl.calibrate(
        columns.read_texts_or_table(input),  # unnamed, so that calibrate can free it
        partial(model.load_lens, initial_verifier),
        verifier=initial_verifier,
        method=method,
        purpose=purpose,
        label=label,
        baselines=baselines,
        holdout=holdout,
        per_head=per_head,
        layers=parse_int_ranges(layers),
        metrics=parse_names(metrics),
        graph=None if graph == GraphOptions() else graph.build_graph(),
        solver=solver,
        chat=chat,
        skip_bad=skip_bad,
        model=model.model,
        dtype=model.dtype,
        revision=model.revision,
        seed=seed,
        save_as=out,
        progress=True,
    )
    result.save(out)
    print_comparison(result.verdict, result.figures.query("labels == labels.max()"))
    for note in result.notes:
        print_message(note)
    print_written(out)
    save_report(result, report)


def verify(
    input: ScorableInput,
    /,
    *,
    verifier: Path,
    out: Path | None = None,
    skip_bad: bool = False,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Predict whether each text is valid, with a probability.

    Args:
        verifier: A verifier's file, from calibrate.
        out: A .parquet or .csv file for the scores. An interrupted run resumes. Without
            it, the scores are printed.
        skip_bad: Skip and list the texts that cannot be analysed.
    """
    check_resumable_output(out, TABLE_SUFFIXES, input, verifier)
    loaded_verifier = sl.Verifier.load(verifier)
    data = columns.read_texts_or_table(input)
    load_lens = partial(model.load_lens, loaded_verifier)
    scores = loaded_verifier.verify(data, load_lens, skip_bad=skip_bad, save_as=out, progress=True)
    print_message(loaded_verifier.verdict, stderr=True)
    write_or_print_table(scores, out)
    delete_checkpoints(out)


def steps(
    input: TextsInput,
    /,
    *,
    verifier: Path | None = None,
    out: Path | None = None,
    tokens: Path | None = None,
    report: Path | None = None,
    chat: bool = False,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """Score each line and token, and mark each text's most suspect line.

    With math, or a verifier that gives verdicts, is_first_error marks only the wrong texts' lines.

    Args:
        verifier: A verifier's file from calibrate, math or gsm8k. It determines the model, and its
            step weights are used if it has any. Default: score by the model's confidence.
        chat: Apply the model's chat template to each prompt and text.
        out: A .parquet or .csv file for the lines' scores. Without it, they are printed. With any
            output, an interrupted run resumes.
        tokens: A .parquet or .csv file for the tokens' scores.
        report: An .html file for a view of the texts, coloured by score.
    """
    from spectral_lens.storage.checkpoints import check_checkpoint_directory

    check_output_file(out, TABLE_SUFFIXES, input, verifier)
    check_output_file(tokens, TABLE_SUFFIXES, input, verifier)
    check_output_file(report, (".html",), input, verifier)
    check_distinct_paths(out, tokens, report)
    first_output = out or tokens or report
    check_checkpoint_directory(first_output)
    loaded_verifier = None if verifier is None else sl.Verifier.load(verifier)
    texts = columns.read_corpus(input)
    lens = partial(model.load_lens, loaded_verifier)
    scores = sl.step_scores(
        lens, texts, loaded_verifier, chat=chat, save_as=first_output, progress=True
    )
    write_or_print_table(scores.lines, out)
    if tokens is not None:
        write_or_print_table(scores.tokens, tokens)
    save_report(scores, report)
    delete_checkpoints(first_output)


def audit(
    input: LabelledInput,
    /,
    *,
    verifier: Path,
    out: Path | None = None,
    skip_bad: bool = False,
    model: ModelOptions = ModelOptions(),
    columns: InputOptions = InputOptions(),
) -> None:
    """List the texts on which a verifier and the compiler's labels disagree.

    This command changes no label, and does not run Lean.

    Args:
        verifier: A verifier's file, from calibrate.
        out: A .parquet or .csv file for the disagreements. An interrupted run resumes.
            Without this option, they are printed.
        skip_bad: Skip and list the texts that cannot be analysed.
    """
    from spectral_lens.data.corpus import Corpus
    from spectral_lens.data.source_tables import require_column

    check_resumable_output(out, TABLE_SUFFIXES, input, verifier)
    loaded_verifier = sl.Verifier.load(verifier)
    data = columns.read_texts_or_table(input)
    rows = data.frame if isinstance(data, Corpus) else data
    require_column(rows.columns, "label", "; lean check gives labels")
    load_lens = partial(model.load_lens, loaded_verifier)
    scores = loaded_verifier.verify(data, load_lens, skip_bad=skip_bad, save_as=out, progress=True)
    result = sl.audit(scores, loaded_verifier)
    print_message(result.summary)
    print_table(result.by_reason)
    write_or_print_table(result.disagreements, out)
    delete_checkpoints(out)


def _print_ranking_summary(ranks: "pd.DataFrame") -> None:
    from spectral_lens.data.finish_reasons import INCOMPLETE_GRADES, get_completion_statuses
    from spectral_lens.data.grading import format_grade_counts

    metadata = ranks.attrs["spectral_lens"]
    by = metadata["by"]
    print_message(f"Ranked by {by}.")
    if metadata.get("weights") == "confidence":
        print_message("Each vote is weighted by the model's confidence at the candidate's numbers.")
    if by == "verifier" and "vote" in ranks:
        print_message("To count the final answers too, add --by weighted_vote.")
    scale = metadata.get("rewards") if by == "weighted_vote" else None
    if scale == "mixed":
        print_message(
            "The scores were read as probabilities in the problems where all lie between 0 and 1, "
            "and as logits in the others. Give --reward-scale to read all on one scale."
        )
    elif scale:
        print_message(f"The scores were read as {scale}, and each vote is weighted by its odds.")
    if metadata["unanswered"] < len(ranks):
        print_message(f"{metadata['unanswered']} of {len(ranks)} candidates had no final answer.")
    else:
        print_message("No candidate had a final answer.")
    statuses = get_completion_statuses(ranks)
    if counts := format_grade_counts(statuses[statuses.isin(INCOMPLETE_GRADES)]):
        print_message(f"Ranked last, with no vote: {counts}.")


def _print_pass_rates(ranks: "pd.DataFrame", seed: int) -> None:
    """Print the pass rates of the problems whose candidates each have a label or failed."""
    from spectral_lens.data.grading import format_grade_counts, get_ungraded_reasons
    from spectral_lens.report.tables import pivot_measures
    from spectral_lens.verify.reranking import EMPTY_NOTE

    reasons = get_ungraded_reasons(ranks)
    is_unlabelled_empty = (ranks["note"] == EMPTY_NOTE) & ranks["label"].isna()
    reasons = reasons.mask(reasons.isna() & is_unlabelled_empty, "no_answer")
    has_failed = reasons.notna() & (reasons != "unreadable_gold")
    labels = ranks["label"].astype(object).mask(has_failed, False)
    is_scored = labels.notna().groupby(ranks["group"]).transform("all")
    if unscored_count := ranks["group"][~is_scored].nunique():
        print_message(f"{unscored_count} problem(s) lack labels, and are not scored.")
    if counts := format_grade_counts(reasons[is_scored]):
        print_message(f"Counted as failures: {counts}.")
    if is_scored.any():
        rates = sl.pass_rates(ranks.assign(label=labels)[is_scored], seed=seed)
        print_table(pivot_measures(rates, "ranker"))
