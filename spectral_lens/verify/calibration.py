"""`calibrate`: from labelled texts, or their feature table, to a verifier."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from spectral_lens.config import (
    AnalysisConfig,
    CalibrationMethod,
    Dtype,
    Graph,
    GraphName,
    Purpose,
    Solver,
    check_choice,
)
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.grading import select_graded
from spectral_lens.data.readers import release_arrow_memory
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, ParameterError, check_seed
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.metrics import VERIFIER_FAMILIES, MetricSelection
from spectral_lens.provenance import Provenance
from spectral_lens.stats.design import Design, read_labels
from spectral_lens.stats.summaries import describe_missing_values
from spectral_lens.storage.tables import load_corpus_or_table
from spectral_lens.verify.features import ExtractedFeatures, LensOrLoader, RunOptions, resolve_lens
from spectral_lens.verify.rules import LinearRule
from spectral_lens.verify.training import VerifierTrainer, build_model_baselines
from spectral_lens.verify.verifier import Verifier


def calibrate(
    data: Texts,
    lens: "LensOrLoader | None" = None,
    *,
    verifier: Verifier | str | Path | None = None,
    method: CalibrationMethod = "auto",
    purpose: Purpose = "verify",
    label: str = "label",
    baselines: bool = False,
    holdout: str | None = None,
    per_head: bool | None = None,
    layers: Iterable[int] | None = None,
    metrics: MetricSelection | None = None,
    graph: GraphName | Graph | None = None,
    solver: Solver | None = None,
    chat: bool | None = None,
    skip_bad: bool = False,
    model: str | None = None,
    dtype: Dtype | None = None,
    revision: str | None = None,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> Verifier:
    """Fit a verifier to labelled texts, or to a table from `Lens.analyze`.

    Args:
        data: Labelled texts in any form that `Lens.analyze` takes, or a table from it.
        lens: The model, which texts need, or a function that loads it. The function is called
            after the input has been validated, and its model is released before the fit.
        verifier: A linear verifier to warm-start from, its file, `"gsm8k"` or `"math"`. It
            determines the model and the features, and a few dozen labels then suffice. By default
            the fit starts from the model's confidence at the numbers.
        method: `"threshold"` on the feature with most evidence beyond length; `"paper"`, on the
            most accurate feature, which tends to be a proxy for length; `"linear"`, ridge on all
            features; or `"auto"`, whichever of threshold and linear has more cross-validated
            evidence beyond length.
        purpose: `"rerank"` fits differences within a problem, and predicts no labels.
        label: The column that says whether each text is valid. Texts that could not be graded are
            excluded, and the verifier's `notes` count them.
        baselines: Fit the baselines on the same folds, and all scorers on 50 and 200 labels too.
        holdout: A boolean column that marks the test set, which is never fitted.
        per_head: Use each head's features. This is the default for all but the diagnostics.
        layers: The layers to use. By default, all.
        metrics: The metrics to use. By default the diagnostics for `"threshold"` and `"paper"`,
            else `"moments"` and, without `layers`, `"gated"` and `"confidence"`; from a table, all
            that it has.
        graph: How attention becomes a graph. By default, as in the paper.
        solver: `"lanczos"` is for texts of thousands of tokens. By default, `"exact"`.
        chat: Apply the model's chat template to prompt and text.
        skip_bad: Skip and list texts that cannot be analysed. Short texts are always skipped.
        model: The model of a table that does not record it. `graph`, `solver`, `chat` and `dtype`
            then describe that table too. A value that contradicts a table's metadata is an error.
        dtype: The dtype of a table that does not record it.
        revision: The hub revision of a table that does not record it.
        seed: The seed of the folds and the bootstrap.
        save_as: Keep the features as checkpoints in `<save_as>.work`, and reuse them.
        progress: Show a progress bar.
    """
    check_choice("method", method, CalibrationMethod)
    check_choice("purpose", purpose, Purpose)
    check_seed(seed)
    if verifier is not None:
        verifier = Verifier.resolve(verifier)
        selection = {"per_head": per_head, "layers": layers, "metrics": metrics}
        _check_warm_start(verifier, method, **selection, graph=graph, solver=solver, chat=chat)

    source = load_corpus_or_table(Path(data) if isinstance(data, str) else data)
    if isinstance(source, Corpus):
        analysis = verifier or _build_analysis(
            method, per_head, layers, metrics, graph, solver, chat
        )
        options = RunOptions(skip_bad, save_as, progress)
        training = _prepare_corpus(source, lens, analysis, label, holdout, baselines, options)
    else:
        stated = Provenance(
            model=str(Path(model).resolve()) if model and Path(model).is_dir() else model,
            revision=revision,
            dtype=dtype,
            graph=graph and Graph.named(graph),
            solver=solver,
            chat=chat,
            per_head=per_head,
        )
        training = _prepare_table(source, verifier, stated, label, layers, metrics)
        if baselines:
            training.notes.append("The other baselines need texts, not a table.")
    register_inputs(training.features, source)
    del data, source  # a table takes several times the memory of its features
    release_arrow_memory()

    features, provenance, notes, extras, texts = training
    within_problem = purpose == "rerank"
    trainer = VerifierTrainer(features, label, holdout, within_problem, seed, verifier)
    extra_baselines = {}
    if baselines:
        extra_baselines = build_model_baselines(
            features.values, extras, texts, within_problem, seed
        )
    fields = {"provenance": provenance, "notes": notes, "purpose": purpose}
    return register_inputs(trainer.fit_verifier(method, extra_baselines, fields), features)


class _TrainingData(NamedTuple):
    """One row for each usable text. Only the baselines read `extras` and `texts`."""

    features: FeatureMatrix
    provenance: Provenance
    notes: list[str]
    extras: Mapping[str, Float[np.ndarray, "text ..."]]
    texts: Sequence[str]


def _check_warm_start(verifier: Verifier, method: CalibrationMethod, **options: object) -> None:
    if not isinstance(verifier.rule, LinearRule):
        raise ParameterError(Argument("verifier"), f" must be linear; got a {verifier.method} rule")
    if method not in ("auto", "linear"):
        raise ParameterError(
            "only a linear fit can start from a verifier; got ", Argument("method", method)
        )
    for name, value in options.items():
        if value is not None:
            raise ParameterError(
                Argument("verifier"), " determines the features; omit ", Argument(name)
            )


def _build_analysis(
    method: CalibrationMethod,
    per_head: bool | None,
    layers: Iterable[int] | None,
    metrics: MetricSelection | None,
    graph: GraphName | Graph | None,
    solver: Solver | None,
    chat: bool | None,
) -> AnalysisConfig:
    """Replace each None by the default for `method`."""
    default_metrics = VERIFIER_FAMILIES
    if method in ("threshold", "paper"):
        default_metrics = ["diagnostics"]
    elif layers is not None:  # confidence would need all the later layers too
        default_metrics = ["moments"]
    analysis = AnalysisConfig.from_options(
        layers=layers,
        metrics=metrics or default_metrics,
        graph=graph or "paper",
        solver=solver or "exact",
        chat=bool(chat),
    )
    if per_head is None:
        reducers = {metric.reducer for metric in analysis.metrics}
        per_head = not reducers <= {"diagnostics", "confidence"}
    return replace(analysis, per_head=per_head)


def _prepare_corpus(
    corpus: Corpus,
    lens: "LensOrLoader | None",
    analysis: AnalysisConfig | Verifier,
    label: str,
    holdout: str | None,
    baselines: bool,
    options: RunOptions,
) -> _TrainingData:
    """Validate the labels, then extract the features that `analysis` specifies or reads."""
    is_graded, notes = select_graded(corpus.frame, label)
    graded = corpus.select_rows(corpus.frame.index[is_graded].to_numpy()).reset_index()
    Design.from_texts(graded.frame.assign(n_tokens=0), label).require_folds()
    if holdout:
        read_labels(graded.frame, holdout)

    factories = ()
    if baselines:
        from spectral_lens.reducers.baselines import BaselinesReducer, LikelihoodReducer  # torch

        factories = (LikelihoodReducer, BaselinesReducer)
    if isinstance(analysis, Verifier):
        verifier = analysis
        extracted = verifier.extract_features(graded, lens, options, factories)
    else:
        verifier = None
        lens = resolve_lens(lens)
        extracted = ExtractedFeatures.from_corpus(graded, lens, analysis, options, factories)
    extracted = extracted.add_votes(corpus)
    if extracted.features is None:
        raise ValueError(f"no text could be analysed; {extracted.skipped[0]}")
    features, feature_notes = _select_usable_features(extracted.features, verifier)
    notes += feature_notes
    notes += [f"Left out {error.id!r}: {error.reason}." for error in extracted.skipped]
    texts = corpus.frame.set_index("id")["text"].loc[features.texts["id"]].tolist()
    return _TrainingData(features, extracted.provenance, notes, extracted.extras, texts)


def _prepare_table(
    table: pd.DataFrame,
    verifier: Verifier | None,
    stated: Provenance,
    label: str,
    layers: Iterable[int] | None,
    metrics: MetricSelection | None,
) -> _TrainingData:
    if verifier is None:
        extracted = ExtractedFeatures.from_table(table, metrics)
    else:
        extracted = verifier.extract_features(table, None, RunOptions())
    extracted = extracted.add_votes(table)
    provenance, notes = _merge_provenance(extracted.provenance, stated)
    assert extracted.features is not None
    features, grade_notes = extracted.features.drop_ungraded(label)
    if layers is not None:
        features = features.select_layers(layers)
    features, feature_notes = _select_usable_features(features, verifier)
    return _TrainingData(features, provenance, notes + grade_notes + feature_notes, {}, ())


def _select_usable_features(
    features: FeatureMatrix, verifier: Verifier | None
) -> tuple[FeatureMatrix, list[str]]:
    """Drop constant and incomplete features, except in a warm start, which needs all its own."""
    if verifier is None:
        usable, notes = features.drop_unusable()
        return usable, notes + describe_missing_values(features)
    names = list(dict.fromkeys(verifier.rule.names))
    selected = FeatureMatrix(features.get_columns(names), names, features.texts)
    return selected, verifier.check_training_overlap(features.texts)


def _merge_provenance(recorded: Provenance, stated: Provenance) -> tuple[Provenance, list[str]]:
    """Complete a table's `recorded` provenance with the values that the caller `stated`."""
    for name, value in stated:
        recorded_value = getattr(recorded, name)
        if value is not None and recorded_value is not None and value != recorded_value:
            raise ParameterError(
                f"the table was made with the {name} {recorded_value}, not {value}; omit ",
                Argument(name),
            )
    if recorded.model is not None:
        return stated | recorded, []
    if stated.model is None:
        return stated | recorded, ["The table names no model, so this verifier scores only tables."]
    defaults = Provenance(graph=Graph(), solver="exact", chat=False, centred=False, ablated=())
    merged = defaults | stated | recorded
    note = f"The table does not record its model; taken to be {merged.model} with {merged.graph}."
    return merged, [note]
