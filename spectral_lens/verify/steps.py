"""Scores for the tokens and lines of a text. Appending a line changes no earlier score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool

from spectral_lens.config import AnalysisConfig
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.dispatch import TextResult
from spectral_lens.engine.executor import ExecutionPlan
from spectral_lens.errors import Argument, ParameterError, ShortTextError
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.model.tokenization import Tokens
from spectral_lens.provenance import Metadata, Provenance
from spectral_lens.reducers.registry import build_reducers, collect_measurements
from spectral_lens.results import Result
from spectral_lens.runner.context import RunContext, open_run
from spectral_lens.runner.jobs import split_into_shards
from spectral_lens.runner.model_runner import ModelRun
from spectral_lens.storage.checkpoints import Arrays
from spectral_lens.storage.tables import write_table
from spectral_lens.verify.features import LensOrLoader, resolve_lens
from spectral_lens.verify.rules import StepProbe
from spectral_lens.verify.token_scorers import build_token_scorer
from spectral_lens.verify.verifier import Verifier


@dataclass(frozen=True, repr=False)
class StepScores(Result):
    """The result of `step_scores`. A higher score indicates a valid step.

    Attributes:
        tokens: `id`, `line`, `token` and `score`, for each token of each response.
        lines: `id`, `line` (from 0), `text`, `score` (its tokens' sum, or their mean under a
            verifier's step weights) and `suspect`, which marks each text's lowest-scoring line
            or, under a probe, its likeliest first error. Blank lines have no row. If the verifier
            gives verdicts, `is_first_error` marks the suspect lines of the texts it judges wrong.
        texts: `id` and the verifier's `score`, as in `verify` or `rerank`. That is missing without
            a verifier, and for a text that is too short for one.
        record: The model, its dtype, and as `by` whether `confidence`, `moments` or a `probe` gave
            the scores.
    """

    tokens: pd.DataFrame
    lines: pd.DataFrame
    texts: pd.DataFrame
    record: Metadata

    @property
    def first_errors(self) -> pd.DataFrame:
        """`id` and `first_error`: a 0-based line, or missing where no step is judged wrong."""
        if "is_first_error" not in self.lines:
            raise ParameterError(
                "first_errors needs verdicts; pass ",
                Argument("verifier", "math"),
                ', or one that calibrate fitted for the purpose "verify"',
            )
        lines = self.lines[self.lines["is_first_error"]].set_index("id")["line"]
        ids = self.texts[["id"]]
        return register_inputs(ids.assign(first_error=ids["id"].map(lines).astype("Int64")), self)

    def __repr__(self) -> str:
        return f"StepScores({self.lines['id'].nunique()} texts, {len(self.lines)} lines)"

    def save(self, path: str | Path) -> None:
        """Write `lines` as a Parquet or CSV file."""
        write_table(self.lines, path)


def step_scores(
    lens: "LensOrLoader",
    texts: Texts,
    verifier: Verifier | str | Path | None = None,
    *,
    chat: bool = False,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> StepScores:
    """Score each token and line, to find the first wrong step.

    A line scores low where the model is uncertain of its digits and operators, which needs no
    labels. A verifier may have its own step weights or probe, and scores the whole text in the
    same forward pass.

    Args:
        lens: The model, or a function that loads it. With a verifier, it must be the verifier's.
        texts: The texts, in any form that `Lens.analyze` takes, with one step to a line.
        verifier: A verifier, its file, `"gsm8k"` or `"math"`.
        chat: Apply the chat template to prompt and text. A verifier uses its stored setting.
        save_as: Keep checkpoints in `<save_as>.work`, and resume from them.
        progress: Show a progress bar.
    """
    corpus = Corpus.from_input(texts)
    if not all(isinstance(text, str) for text in corpus.frame["text"]):
        raise ValueError("step scores need texts, not token ids")
    verifier = None if verifier is None else Verifier.resolve(verifier)
    lens = verifier.prepare_lens(lens, corpus) if verifier else resolve_lens(lens)
    adapter, rule = lens.adapter, verifier and verifier.steps
    with open_run(lens.runner, save_as, progress=progress) as run:
        analysis = verifier and verifier.build_analysis(lens, corpus).resolve_layers(adapter.layers)
        scorer = build_token_scorer(rule, adapter)
        plan = lens.runner.build_plan(corpus, [scorer], analysis.chat if analysis else chat)
        tokens, scores = _score_shards(run, _ShardScorer(plan, verifier, analysis))
    lines = _aggregate_lines(tokens, corpus, scorer.line_statistic)
    lines["suspect"] = mark_suspect_lines(lines, isinstance(rule, StepProbe))
    if verifier and (verifier.purpose == "verify" or isinstance(rule, StepProbe)):
        valid_ids = scores["id"][verifier.predict_valid(scores["score"])]
        lines["is_first_error"] = lines["suspect"] & ~lines["id"].isin(valid_ids)
    dtype = str(adapter.dtype).removeprefix("torch.")
    tables = (register_inputs(table, corpus) for table in (tokens, lines, scores))
    record = {"model": adapter.name, "dtype": dtype, "by": scorer.name}
    return register_inputs(StepScores(*tables, record=record), corpus)


@dataclass(frozen=True)
class _ShardScorer:
    """Runs the token scorer of `plan` together with the reducers of the verifier's `analysis`."""

    plan: ExecutionPlan
    verifier: Verifier | None
    analysis: AnalysisConfig | None

    def score_texts(self, texts: Sequence[Tokens], run: ModelRun) -> Arrays:
        """Return each text's token scores by its position, and all texts' `scores`."""
        planner, analysis = self.plan.planner, self.analysis
        reducers = build_reducers(analysis, planner.adapter.n_heads) if analysis else []
        planner = run.model.build_planner([*planner.reducers, *reducers])
        skip_short_text = RunContext(run.model, skip=ShortTextError).handle_error
        plan = ExecutionPlan.from_texts(planner, texts, skip_short_text)
        results = list(run.track_progress(plan.run()))
        scores = pd.Series(np.nan, [text.position for text in texts])
        if self.verifier and analysis and results:
            outputs = (TextResult(text, outputs[1:]) for text, outputs in results)
            measurements = collect_measurements(outputs, analysis.metric_names)
            features = FeatureMatrix.from_measurements(
                measurements, Provenance.from_config(analysis)
            )
            scores.loc[measurements.texts.index] = self.verifier.score_features(features)
        scored = {text.position for text in plan.texts}
        short_texts = [text for text in texts if text.position not in scored]
        results += run.track_progress(replace(self.plan, texts=short_texts).run())
        arrays = {str(text.position): outputs[0] for text, outputs in results}
        return arrays | {"scores": scores.to_numpy()}


def _score_shards(run: ModelRun, scorer: _ShardScorer) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the tables of the tokens and of the texts, with one checkpoint per shard."""
    plan, verifier = scorer.plan, scorer.verifier
    verifier_key = run.compute_key(verifier and verifier.model_dump(mode="json"))
    shards = {}
    for indices in split_into_shards(dict(enumerate(map(len, plan.texts)))):
        texts = [plan.texts[index] for index in indices]
        inputs = [(text.position, text.ids, text.start, text.text) for text in texts]
        shards[run.compute_key(verifier_key, inputs)] = texts

    def score_pending(pending: dict[str, list[Tokens]]) -> Iterator[tuple[str, Arrays]]:
        return ((key, scorer.score_texts(texts, run)) for key, texts in pending.items())

    load_shard = run.get_or_compute_many("Scoring", shards, score_pending, len)
    tables, scores = [], []
    for key, texts in shards.items():
        arrays = load_shard(key)
        scores += arrays["scores"].tolist()
        for text in texts:
            columns = {"id": text.id, "line": text.lines(), "token": text.pieces()}
            tables.append(pd.DataFrame(columns | {"score": arrays[str(text.position)]}))
    ids = [text.id for text in plan.texts]
    return pd.concat(tables, ignore_index=True), pd.DataFrame({"id": ids, "score": scores})


def _aggregate_lines(tokens: pd.DataFrame, corpus: Corpus, statistic: str) -> pd.DataFrame:
    # White space can merge with what follows it, so it would let later text into a line's score.
    non_blank = tokens[tokens["token"].str.strip() != ""]
    lines = non_blank.groupby(["id", "line"], sort=False, as_index=False)[["score"]].agg(statistic)
    lines_by_id = dict(zip(corpus.frame["id"], corpus.frame["text"].str.split("\n"), strict=True))
    texts = [lines_by_id[id][line] for id, line in zip(lines["id"], lines["line"], strict=True)]
    lines.insert(2, "text", texts)
    return lines


def mark_suspect_lines(lines: pd.DataFrame, is_log_probability: bool) -> Bool[np.ndarray, " line"]:
    """Mark each text's lowest line or, for log-probabilities, its likeliest first error."""
    scores = lines["score"]
    if is_log_probability:  # minus the log-probability that this line is wrong and no earlier one
        earlier = scores.groupby(lines["id"]).cumsum() - scores
        scores = -earlier - np.log(-np.expm1(scores.clip(upper=-1e-30)))
    return lines.index.isin(scores.groupby(lines["id"]).idxmin())
