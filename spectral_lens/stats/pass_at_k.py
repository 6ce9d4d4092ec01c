"""Pass@k of a ranking of candidates, compared with a random order, baselines and the oracle."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import hypergeom

from spectral_lens.answers.equivalence import count_repeats
from spectral_lens.data.finish_reasons import INCOMPLETE_GRADES, get_completion_statuses
from spectral_lens.data.grading import get_ungraded_reasons
from spectral_lens.data.source_tables import require_column
from spectral_lens.data.values import parse_answer
from spectral_lens.stats.array_ops import Codes, Vector
from spectral_lens.stats.bootstrap import (
    compute_weighted_mean,
    iter_bootstrap_weights,
    mask_if_too_few_groups,
)
from spectral_lens.stats.cross_validation import (
    ReplicatesByMeasure,
    build_baselines,
    predict_out_of_fold,
    tabulate_paired_differences,
)
from spectral_lens.stats.design import FOLD_COUNT, Design, encode_groups, read_labels

_OutcomesByMeasure = dict[str, Float[np.ndarray, " problem"]]


def pass_rates(
    ranks: pd.DataFrame, ks: Sequence[int] = (1, 2, 4, 8), seed: int = 0
) -> pd.DataFrame:
    """Compute pass@k and the checks until the first valid candidate, with intervals over problems.

    The `ranking` is compared with a `random` order and the `oracle`. Where the columns allow, the
    baselines are `shortest` first, the `counts` (fitted on other problems), the `best author`
    (selected in sample, so optimistic) and the `vote`. A tie counts by its exact expectation under
    a random order. `lead` is the ranking's paired difference from each. Checks are counted on the
    problems that have a valid candidate. Fewer than ten problems give no intervals.

    A candidate without a label fails if its grade is `no_answer`, `truncated` or `request_failed`.
    Problems with an `unreadable_gold` are left out, and a warning counts them.

    Args:
        ranks: The result of `rerank`, with labels.
        ks: The numbers of candidates that may be checked. Those that would cover the largest
            group are left out.
        seed: The seed of the folds and the bootstrap.
    """
    for name in "group", "rank":
        require_column(ranks.columns, name)
    if ranks.empty:
        raise ValueError("ranks has no rows, so there are no candidates to count")
    ranks = _label_failures(ranks)
    design = Design.from_labels(ranks, read_labels(ranks))
    max_candidates = np.bincount(design.problem).max()
    ks = [k for k in ks if k == 1 or k < max_candidates]
    scores = _compute_ranker_scores(ranks, design, seed)
    outcomes = {name: _compute_outcomes(score, design, ks) for name, score in scores.items()}
    group = design.group[np.unique(design.problem, return_index=True)[1]]
    return tabulate_paired_differences(_bootstrap_outcomes(outcomes, group, seed), "ranker")


def _label_failures(ranks: pd.DataFrame) -> pd.DataFrame:
    """Label the ungraded candidates False, and drop the problems with an unreadable gold answer."""
    label = require_column(ranks.columns, "label")
    reasons = get_ungraded_reasons(ranks)
    problem = encode_groups(ranks)
    unreadable = np.unique(problem[reasons == "unreadable_gold"])
    is_scored = ~np.isin(problem, unreadable)
    if not is_scored.any():
        raise ValueError("no problem can be scored: each has the grade unreadable_gold")
    if len(unreadable):
        warnings.warn(f"left out {len(unreadable)} problem(s) with unreadable_gold", stacklevel=3)
    labels = ranks[label].astype(object).mask(reasons.notna(), False)
    return ranks.assign(**{label: labels})[is_scored].reset_index(drop=True)


def _compute_ranker_scores(ranks: pd.DataFrame, design: Design, seed: int) -> dict[str, Vector]:
    """Return each ranker's scores. Higher scores are checked first."""
    baselines = {}
    # The baselines check truncated, failed and empty candidates last, as `rerank` does.
    is_incomplete = get_completion_statuses(ranks).isin(INCOMPLETE_GRADES)
    if "n_characters" in ranks:
        is_incomplete |= ranks["n_characters"].isin([0])
        baselines["shortest"] = -ranks["n_characters"].to_numpy(float, na_value=np.nan)
    counts = build_baselines(design, within=True, seed=seed).get("counts")
    if counts and design.can_cross_validate and design.mixed_problems.problem_count >= FOLD_COUNT:
        baselines["counts"] = predict_out_of_fold(counts, design, design.split_folds(seed)).score
    if design.author is not None:
        is_best = design.author == _find_best_author(design)
        baselines[f"best author ({ranks['author'][is_best].iloc[0]})"] = is_best.astype(float)
    if design.vote is not None:
        baselines["vote"] = design.vote - _count_answer_repeats(ranks, design, seed)
    return {
        "ranking": -ranks["rank"].to_numpy(float),
        "random": np.zeros(len(design)),
        **{name: np.where(is_incomplete, -np.inf, score) for name, score in baselines.items()},
        "oracle": design.valid.astype(float),
    }


def _count_answer_repeats(ranks: pd.DataFrame, design: Design, seed: int) -> Vector:
    """Apply `count_repeats` in a seeded order that ignores the ranking. No answer gives inf."""
    if "answer" not in ranks:
        return np.zeros(len(ranks))
    answers = np.array([parse_answer(cell) for cell in ranks["answer"].tolist()], dtype=object)
    order = pd.util.hash_array(np.array([f"{seed}:{id}" for id in ranks["id"]], object)).argsort()
    repeats = count_repeats(answers[order], design.problem[order])[order.argsort()]
    return np.where(pd.isna(answers), np.inf, repeats)


def _find_best_author(design: Design) -> int:
    """Return the author with the largest gain over a random candidate, summed over problems."""
    valid = pd.Series(design.valid, dtype=float)
    gain = valid - valid.groupby(design.problem).transform("mean")
    gains = gain.groupby([design.author, design.problem]).mean()
    return int(gains.groupby(level=0).sum().to_numpy().argmax())


def _compute_outcomes(score: Vector, design: Design, ks: Sequence[int]) -> _OutcomesByMeasure:
    """Compute exact expectations from the ties with each problem's best valid candidate."""
    problem = design.problem
    score = np.where(np.isnan(score), -np.inf, score)
    best_valid = np.full(problem.max() + 1, -np.inf)
    np.maximum.at(best_valid, problem[design.valid], score[design.valid])
    is_tied = score == best_valid[problem]
    higher = np.bincount(problem, score > best_valid[problem])
    tied = np.bincount(problem, is_tied).clip(1)
    tied_valid = np.bincount(problem, is_tied & design.valid)
    outcomes = {
        f"pass@{k}": hypergeom.sf(0, tied, tied_valid, (k - higher).clip(0, tied)) for k in ks
    }
    outcomes["checks"] = np.where(tied_valid > 0, higher + (tied + 1) / (tied_valid + 1), np.nan)
    return outcomes


def _bootstrap_outcomes(
    outcomes: dict[str, _OutcomesByMeasure], group: Codes, seed: int
) -> dict[str, ReplicatesByMeasure]:
    keys = [(name, measure) for name in outcomes for measure in outcomes[name]]
    blocks = [
        [compute_weighted_mean(outcomes[name][measure], weights) for name, measure in keys]
        for weights in iter_bootstrap_weights(group, seed)
    ]
    replicates = {name: {} for name in outcomes}
    for (name, measure), means in zip(keys, np.hstack(blocks), strict=True):
        is_counted = ~np.isnan(outcomes[name][measure])
        replicates[name][measure] = mask_if_too_few_groups(means, group[is_counted])
    return replicates
