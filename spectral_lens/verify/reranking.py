"""`rerank`: select a scorer, score each problem's candidates, and rank them."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from spectral_lens.answers.equivalence import compute_vote_shares, count_repeats
from spectral_lens.config import RewardScale, ScorerName, check_choice
from spectral_lens.data.corpus import CONTENT_COLUMNS, Corpus, Texts
from spectral_lens.data.finish_reasons import INCOMPLETE_GRADES, get_completion_statuses
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, ParameterError, ParameterWarning
from spectral_lens.measurements import extract_text_rows
from spectral_lens.provenance import set_metadata
from spectral_lens.storage.tables import load_corpus_or_table
from spectral_lens.verify.features import (
    ExtractedFeatures,
    LensOrLoader,
    RunOptions,
    prepend_result_columns,
)
from spectral_lens.verify.scorers import LABEL_FREE_SCORERS, compute_label_free_scores
from spectral_lens.verify.verifier import Verifier
from spectral_lens.verify.votes import (
    MIN_DEFAULT_VOTE_FRACTION,
    add_vote_column,
    compute_borda_weights,
    compute_deepconf_weights,
    compute_weighted_shares,
    get_final_answers,
)

EMPTY_NOTE = "is empty, or only white space"
_INCOMPLETE_NOTES = {"truncated": "is truncated", "request_failed": "its request failed"}
_MIN_VOTE_FRACTION = 0.1  # of texts with an answer, even in a requested vote; proofs have a few
_PROBABILITY_EPSILON = 1e-12  # keeps the log-odds of the probabilities 0 and 1 finite


def rerank(
    candidates: Texts,
    lens: "LensOrLoader | None" = None,
    *,
    verifier: Verifier | str | Path | None = None,
    by: ScorerName | None = None,
    scores: pd.Series | None = None,
    reward_scale: RewardScale = "auto",
    keep_fraction: float = 0.9,
    layer: int | None = None,
    chat: bool = False,
    skip_bad: bool = False,
    seed: int = 0,
    with_texts: bool = False,
    fallback_lens: "LensOrLoader | None" = None,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Rank each problem's candidates. Return `id`, `group`, `score`, `rank` and `answer`.

    The rows are in input order, and rank 1 is best. In a vote, each distinct answer's best
    candidate comes before any repeated answer. A truncated, failed or empty candidate casts no vote
    and ranks last. One that is too short to score gets its group's median. `note` gives the reason.
    The input's other columns follow, with those that `pass_rates` needs for its baselines.
    `attrs["spectral_lens"]` has the scorer as `by`, and the number of candidates without a final
    answer as `unanswered`.

    Args:
        candidates: Texts with a `group` or a `prompt`, or a table of their features. A `reward`
            or `final_answer` column from `read_corpus` is used.
        lens: The model, or a function that loads it, which is called only if the scorer needs a
            model. Without `lens`, a verifier loads its own model.
        verifier: A verifier from `calibrate`, its file, or `"gsm8k"` or `"math"`, which come
            with the package. One that has shown no signal beyond length is used only when `by`
            requests it.
        by: `"verifier"`; `"reward"`; `"vote"` on the final answer; `"weighted_vote"`, by the odds
            of the verifier, else of the rewards, else of the model's confidence; `"confidence"`
            at the numbers; the published votes `"deepconf"` and `"self_certainty"`; `"logprob"`;
            low token `"entropy"`; low `"hfer"`; the paper's `"ensemble"`, `z(logprob) - z(hfer)`;
            `"shortest"`; or `"random"`. By default the verifier; without one the vote, weighted if
            there are rewards or a `lens`; and without final answers the rewards, or else
            `"entropy"`.
        scores: Precomputed log-odds by id, which replace a verifier's.
        reward_scale: Whether the rewards are `"probabilities"` or `"logits"`. `"auto"` reads a
            problem's rewards as probabilities if all of them lie between 0 and 1.
        keep_fraction: The fraction of each problem's answers, by confidence, that `"deepconf"`
            counts. Its paper uses 0.9 and 0.1.
        layer: The layer of `"hfer"` and `"ensemble"`. By default, the last.
        chat: Apply the chat template to prompt and text. A verifier uses its stored setting.
        skip_bad: Treat texts that cannot be analysed like those that are too short.
        seed: The seed of the random order, which also breaks ties.
        with_texts: Add each candidate's `prompt` and `text`.
        fallback_lens: Replaces a missing `lens`, but has no effect on the default of `by`.
        save_as: Keep checkpoints in `<save_as>.work`, and resume from them.
        progress: Show a progress bar.
    """
    check_choice("reward_scale", reward_scale, RewardScale)
    if not 0 < keep_fraction <= 1:
        raise ParameterError(Argument("keep_fraction", keep_fraction), " must be in (0, 1]")
    source = load_corpus_or_table(candidates)
    pool = _CandidatePool.from_source(source)
    if verifier is not None:
        verifier = Verifier.resolve(verifier)
    has_lens = lens is not None or (by is not None and fallback_lens is not None)
    by, scorer = _select_scorer(pool, by, verifier, scores is not None, has_lens)

    lens = fallback_lens if lens is None else lens
    options = RunOptions(skip_bad, save_as, progress)
    if pool.is_empty.all() or scorer in ("vote", "random"):
        scored = _CandidateScores()
    elif scorer == "shortest":
        scored = _score_by_length(pool)
    elif scorer == "reward":
        scored = _score_by_reward(pool, reward_scale)
    elif scorer in LABEL_FREE_SCORERS:
        corpus = pool.drop_empty()
        assert isinstance(corpus, Corpus)
        by_id, extracted = compute_label_free_scores(corpus, lens, scorer, layer, chat, options)
        scored = _CandidateScores(by_id, extracted=extracted)
    elif verifier is not None:
        scored = _score_by_verifier(pool, lens, verifier, options)
    else:
        assert scores is not None
        if scores.index.has_duplicates or np.isinf(scores.astype(float)).any():
            raise ValueError("scores must hold one finite number for each id")
        scored = _CandidateScores(scores)

    ranks = _rank_candidates(pool, scored, by, keep_fraction, seed)
    if with_texts and isinstance(pool.source, Corpus):
        ranks = ranks.join(pool.source.frame.filter(CONTENT_COLUMNS))
    metadata: dict[str, object] = {"by": by, "unanswered": int(pool.answers.isna().sum())}
    if by == "weighted_vote":
        metadata["weights"] = scorer
    if scorer == "reward":
        metadata["rewards"] = _get_reward_scale(pool, scored)
    return register_inputs(set_metadata(ranks, **metadata), source)


@dataclass(frozen=True)
class _CandidatePool:
    """The candidates of all problems, in input order.

    Attributes:
        source: The texts, or a table of their features.
        texts: One row per candidate, with its id and passthrough columns.
        answers: Each candidate's final answer, or None.
        is_empty: Whether its text is missing or only white space.
        incomplete_grades: Its grade if that is `truncated` or `request_failed`, and else None.
    """

    source: Corpus | pd.DataFrame
    texts: pd.DataFrame
    answers: pd.Series
    is_empty: pd.Series
    incomplete_grades: pd.Series

    @staticmethod
    def from_source(source: Corpus | pd.DataFrame) -> "_CandidatePool":
        if isinstance(source, Corpus):
            source = source.reset_index()
            rows = source.frame
            texts = source.passthrough_columns
            is_blank = [isinstance(text, str) and not text.strip() for text in rows["text"]]
        else:
            rows = texts = extract_text_rows(source)
            is_blank = [False] * len(rows)
        if "group" not in texts or texts["group"].isna().any():
            raise ParameterError(
                "every candidate needs a problem to be ranked in: give prompts, ",
                Argument("columns", {"group": ...}, "read_corpus"),
                " or ",
                Argument("group_pattern", function="read_corpus"),
            )
        is_empty = pd.Series(is_blank, dtype=bool)
        answers = get_final_answers(rows).where(~is_empty, None)
        statuses = get_completion_statuses(texts)
        incomplete_grades = statuses.where(statuses.isin(INCOMPLETE_GRADES), None)
        return _CandidatePool(source, texts, answers, is_empty, incomplete_grades)

    @property
    def is_complete(self) -> pd.Series:
        """Whether each candidate is neither empty, truncated nor failed."""
        return ~self.is_empty & self.incomplete_grades.isna()

    @property
    def has_rewards(self) -> bool:
        if "reward" not in self.texts:
            return False
        rewards = self.texts["reward"]
        return pd.api.types.is_numeric_dtype(rewards) and bool(rewards.notna().any())

    @property
    def answered_fraction(self) -> float:
        """The fraction of the complete candidates that have an answer. NaN if none is complete."""
        return float(self.answers[self.is_complete].notna().mean())

    @property
    def can_vote(self) -> bool:
        return not self.answered_fraction < _MIN_VOTE_FRACTION

    def drop_empty(self) -> Corpus | pd.DataFrame:
        if isinstance(self.source, Corpus):
            return self.source.select_rows(np.flatnonzero(~self.is_empty))
        return self.source


def _select_scorer(
    pool: _CandidatePool,
    by: ScorerName | None,
    verifier: Verifier | None,
    has_scores: bool,
    has_lens: bool,
) -> tuple[ScorerName, ScorerName]:
    """Validate `by` or choose its default. Return it with the scorer of the single candidates.

    The two differ in a weighted vote, where the second gives the weights.
    """
    if by is None and verifier is not None and not verifier.is_trusted:
        by, scorer = _select_scorer(pool, None, None, has_scores, has_lens)
        warning = ParameterWarning(
            f'ranking by {by} and not by the verifier, which says: "{verifier.verdict}" '
            "To use it anyway, give ",
            Argument("by", "verifier"),
        )
        warnings.warn(warning, stacklevel=3)
        return by, scorer

    has_texts = isinstance(pool.source, Corpus)
    weight_scorer: ScorerName | None = None
    if has_scores or verifier is not None:
        weight_scorer = "verifier"
    elif pool.has_rewards:
        weight_scorer = "reward"
    elif has_lens and has_texts:
        weight_scorer = "confidence"

    if by is not None:
        _check_scorer(pool, by, weight_scorer)
    elif weight_scorer != "verifier" and pool.answered_fraction >= MIN_DEFAULT_VOTE_FRACTION:
        by = "weighted_vote" if weight_scorer else "vote"
    elif weight_scorer in ("verifier", "reward"):
        by = weight_scorer
    else:
        by = "entropy" if has_texts else "shortest"
    return by, weight_scorer if by == "weighted_vote" and weight_scorer else by


def _check_scorer(pool: _CandidatePool, by: ScorerName, weight_scorer: ScorerName | None) -> None:
    check_choice("by", by, ScorerName)
    requested = Argument("by", by)
    rewards = "a reward model's scores, named with "
    score_column = Argument("columns", {"score": ...}, "read_corpus")
    if by == "verifier" and weight_scorer != "verifier":
        raise ParameterError(requested, " needs ", Argument("verifier"))
    if by == "weighted_vote" and weight_scorer is None:
        raise ParameterError(requested, f" needs a verifier, a model, or {rewards}", score_column)
    if by == "reward" and not pool.has_rewards:
        raise ParameterError(requested, f" needs {rewards}", score_column)
    if by in LABEL_FREE_SCORERS and not isinstance(pool.source, Corpus):
        raise ParameterError(requested, " needs the texts, not a table")
    if by in ("vote", "weighted_vote") and not pool.can_vote:
        raise ParameterError(
            requested,
            " needs final answers (A: 4, #### 4, the answer is 4, \\boxed{4}), and "
            f"{pool.answers.isna().sum()} of these {len(pool.answers)} candidates have none, as in "
            "Lean proofs; name extracted answers with ",
            Argument("columns", {"answer": ...}, "read_corpus"),
            ", or rank by a verifier or by entropy",
        )


@dataclass(frozen=True)
class _CandidateScores:
    """Each candidate's individual score, before any vote. Higher is better.

    Attributes:
        by_id: The scores, of which some may be missing. None if the scorer gives none.
        is_probability: Whether the scores are probabilities, for all candidates or for each.
        extracted: The features that the scores came from, if any.
    """

    by_id: pd.Series | None = None
    is_probability: bool | pd.Series = False
    extracted: ExtractedFeatures | None = None

    def impute_missing(self, pool: _CandidatePool) -> pd.Series:
        """Return the scores in input order: NaN if empty, and the group's median if missing."""
        scores = self._align_to(pool).mask(pool.is_empty)
        medians = scores.groupby(pool.texts["group"]).transform("median")
        return scores.fillna(medians).fillna(0.5 * self.is_probability).mask(pool.is_empty)

    def to_log_odds(self, pool: _CandidatePool) -> pd.Series:
        scores = self.impute_missing(pool)
        clipped = scores.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON)
        return scores.mask(pd.Series(self.is_probability, scores.index), logit(clipped))

    def build_notes(self, pool: _CandidatePool) -> pd.Series:
        """Explain why each candidate has an imputed score or ranks last, if it does."""
        ids = pool.texts["id"]
        notes = pd.Series("", ids.index)
        if self.extracted is not None:
            notes = ids.map(self.extracted.skip_reasons).astype(object).fillna("")
        elif self.by_id is not None:
            notes = notes.mask(self._align_to(pool).isna(), "no score was given")
        notes = notes.mask(pool.is_empty, EMPTY_NOTE)
        grades = pool.incomplete_grades
        return notes.mask(grades.notna(), grades.map(_INCOMPLETE_NOTES)).astype(str)

    def _align_to(self, pool: _CandidatePool) -> pd.Series:
        ids = pool.texts["id"]
        if self.by_id is None:
            return pd.Series(0.0, ids.index)
        return ids.map(self.by_id).astype(float)


def _score_by_length(pool: _CandidatePool) -> _CandidateScores:
    """Negate the character count, or the token count of a table that has no other."""
    if isinstance(pool.source, Corpus):
        return _CandidateScores(-pool.source.frame.set_index("id")["text"].map(len))
    texts = pool.texts.set_index("id")
    return _CandidateScores(-texts.get("n_characters", texts["n_tokens"]))


def _score_by_reward(pool: _CandidatePool, scale: RewardScale) -> _CandidateScores:
    texts = pool.texts
    rewards = texts["reward"].astype(float)
    is_outside = ((rewards < 0) | (rewards > 1)) & ~pool.is_empty
    if scale == "probabilities" and is_outside.any():
        raise ParameterError(
            Argument("reward_scale", scale),
            f" needs rewards from 0 to 1, but candidate {texts['id'][is_outside].tolist()[0]!r} "
            f"has {rewards[is_outside].iloc[0]}",
        )
    is_logit = is_outside.groupby(texts["group"]).transform("any") | (scale == "logits")
    return _CandidateScores(rewards.set_axis(texts["id"]), ~is_logit)


def _score_by_verifier(
    pool: _CandidatePool, lens: "LensOrLoader | None", verifier: Verifier, options: RunOptions
) -> _CandidateScores:
    if not verifier.is_trusted:
        warnings.warn(f'the verifier says: "{verifier.verdict}"', stacklevel=3)
    extracted = verifier.extract_features(pool.drop_empty(), lens, options)
    if "label" in pool.texts:
        for note in verifier.check_training_overlap(extracted.texts):
            warnings.warn(note, stacklevel=3)
    by_id = verifier.score_by_id(extracted)
    return _CandidateScores(by_id, verifier.purpose == "verify", extracted)


def _get_reward_scale(pool: _CandidatePool, scored: _CandidateScores) -> str:
    """Return how the rewards were read: "probabilities", "logits", or "mixed" across problems."""
    has_reward = pool.texts["reward"].notna() & ~pool.is_empty
    is_probability = pd.Series(scored.is_probability, has_reward.index)[has_reward]
    if is_probability.all():
        return "probabilities"
    return "mixed" if is_probability.any() else "logits"


def _rank_candidates(
    pool: _CandidatePool, scored: _CandidateScores, by: ScorerName, keep_fraction: float, seed: int
) -> pd.DataFrame:
    texts = _join_size_columns(pool, scored.extracted)
    group = texts["group"]
    answers = pool.answers
    votes = pd.Series(compute_vote_shares(answers, group), texts["id"]) if pool.can_vote else None

    score = individual = scored.impute_missing(pool)
    tie_breaker = texts["id"].map(lambda id: _hash_to_uniform(id, seed))
    share = None
    if by == "vote":
        score = share = texts["id"].map(votes)
    elif by == "weighted_vote":
        score, share = compute_weighted_shares(answers, group, scored.to_log_odds(pool))
    elif by == "deepconf" and pool.can_vote:
        weights = compute_deepconf_weights(individual.where(answers.notna()), group, keep_fraction)
        score = share = compute_vote_shares(answers, group, weights)
    elif by == "self_certainty" and pool.can_vote:
        weights = compute_borda_weights(individual.where(pool.is_complete), group)
        score = share = compute_vote_shares(answers, group, weights)
    elif by == "random":
        score = tie_breaker.mask(pool.is_empty)

    # The sort keys, by priority. Higher values rank first.
    keys = pd.DataFrame({"is_complete": pool.is_complete, "has_text": ~pool.is_empty})
    score_keys = pd.DataFrame({"individual": individual, "tie_breaker": tie_breaker})
    if share is not None:
        by_score = _sort_descending(score_keys)
        repeats = pd.Series(count_repeats(answers[by_score], group[by_score]), by_score)
        keys = keys.assign(has_answer=answers.notna(), repeats=-repeats, share=share)
    order = _sort_descending(keys.join(score_keys))
    rank = group[order].groupby(group[order]).cumcount().sort_index() + 1
    results = {"id": texts["id"], "group": group, "score": score, "rank": rank, "answer": answers}
    if by in ("deepconf", "self_certainty"):
        results[by] = individual
    ranks = prepend_result_columns(results, add_vote_column(texts, votes))
    return ranks.assign(note=scored.build_notes(pool))


def _sort_descending(keys: pd.DataFrame) -> pd.Index:
    return keys.sort_values(list(keys), ascending=False).index


def _join_size_columns(pool: _CandidatePool, extracted: ExtractedFeatures | None) -> pd.DataFrame:
    texts = pool.texts
    if not isinstance(pool.source, Corpus):
        return texts
    if extracted is not None:
        texts = texts.join(extracted.texts.filter(["n_tokens", "n_prompt"]))
    # Short texts without a prompt recur across problems, and their hashes would join them all.
    return texts.join(pool.source.compute_text_metadata().drop(columns="text_hash"))


def _hash_to_uniform(id: str | int, seed: int) -> float:
    """Map `id` to a pseudorandom number in [0, 1), so that input order breaks no ties."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{id}".encode()).digest()[:6]) / 2**48
