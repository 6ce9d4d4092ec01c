"""Mutation of Lean proofs into invalid minimal pairs. Statements are never changed."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.normalization import rename_conflicting_columns
from spectral_lens.data.sources import register_inputs
from spectral_lens.lean.checker import LeanChecker
from spectral_lens.lean.results import CheckResult, Reason, add_result_columns
from spectral_lens.lean.source import (
    Attempt,
    build_attempt,
    find_first_command,
    mask_non_code,
    parse_theorems,
)
from spectral_lens.provenance import set_metadata
from spectral_lens.runner.context import open_run

_LEMMA = re.compile(r"(?<![\w.'])(?:[A-Z]\w*\.)+[a-z][\w']*|(?<![\w.'])[a-z]+(?:_[a-z][\w']*)+")
_STEP = re.compile(r"^(?P<indent>[ \t]*)\S.*(?:\n|$)", re.MULTILINE)
_CORE_LEMMA_NAMES = """
    Nat.add_comm Nat.mul_comm Nat.add_zero Nat.zero_add Nat.mul_zero Nat.zero_mul Nat.sub_self
    Nat.add_assoc Nat.mul_assoc Nat.mul_one Nat.one_mul Nat.mul_add Nat.add_mul Nat.le_refl
    Nat.le_trans Nat.lt_trans Nat.le_of_lt Nat.lt_irrefl Nat.succ_pos Nat.sub_le Nat.mod_lt
    Nat.le_add_left Nat.le_add_right Nat.lt_succ_self List.append_nil List.nil_append
    List.length_map List.append_assoc List.length_append List.length_reverse List.reverse_append
    Or.inl Or.inr And.left And.right And.intro Eq.symm Eq.trans
"""

Tokenizer = Callable[[str], Mapping[str, Sized]]
Row = Mapping[str, object]

_UNCHANGED = "none"
_DELETED = "deleted step"
_SWAPPED = "swapped lemma"
_KINDS = (_UNCHANGED, _DELETED, _SWAPPED)
_MAX_MUTANTS_CHECKED = 4


def perturb_proofs(
    proofs: Texts,
    *,
    project: str | Path | None = None,
    header: str = "",
    timeout: float = 60,
    jobs: int | None = None,
    sandbox: bool = True,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    save_as: str | Path | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Pair each accepted proof with two mutants: one step deleted, and one lemma swapped.

    A mutant is kept only if Lean rejects it as a failed proof: a syntax error, an unknown name or
    a timeout would not show that its logic is wrong. The rest of its text is unchanged. The other
    arguments are those of `check_proofs`.

    Args:
        sandbox: Whether Lean runs in bubblewrap. With `False`, the proofs' code has your rights.
        tokenizer: A swap always keeps the number of characters. With a model's tokenizer it keeps
            the number of tokens too, so that each pair is aligned.
        seed: The seed for the choice of steps and lemmas.

    Returns:
        Originals and mutants, which share `pair` and `group`, with the kind of `perturbation`.
        Proofs that gave no pair are listed in `attrs["spectral_lens"]["skipped"]`.
    """
    corpus = rename_conflicting_columns(Corpus.from_input(proofs).frame, ["pair", "perturbation"])
    rows = corpus.to_dict("records")

    def make_variant(index: int, kind: str, text: str) -> _Variant:
        return _Variant(index, kind, text, build_attempt(rows[index] | {"text": text}, header))

    sources = [make_variant(index, _UNCHANGED, row["text"]) for index, row in enumerate(rows)]
    with (
        open_run(None, save_as, progress=progress) as run,
        LeanChecker(run, project, header, timeout, jobs, sandbox) as checker,
    ):
        results = checker.check_attempts([source.attempt for source in sources])
        valid = [source for source in sources if results[source.row_index].label]
        mutations = _generate_mutations(valid, rows, tokenizer, random.Random(seed))
        generators = [
            map(partial(make_variant, row, kind), texts) for row, kind, texts in mutations
        ]
        rejected = _find_rejected_variants(checker, generators)
    if not rejected:
        raise ValueError(f"no pair could be made: Lean accepts {len(valid)} of {len(rows)} proofs")

    paired = {variant.row_index for variant in rejected}
    originals = {sources[index]: results[index] for index in paired}
    skipped = [
        {"id": row["id"], "reason": "no twin was rejected" if result.label else result.reason.value}
        for index, (row, result) in enumerate(zip(rows, results, strict=True))
        if index not in paired
    ]
    table = _build_table(rows, originals | rejected)
    return register_inputs(set_metadata(table, skipped=skipped), corpus)


class ProofMutator:
    """The mutations of `text`, all inside the code that `attempt` extracted from it."""

    def __init__(self, text: str, attempt: Attempt) -> None:
        self._text = text
        start = text.rfind(attempt.proof_code)
        self._proof_code = attempt.proof_code if start >= 0 else ""
        self._before = text[:start]
        self._after = text[start + len(self._proof_code) :]
        self._code = mask_non_code(self._proof_code)
        self._proofs = _find_proof_spans(attempt)

    def find_lemmas(self) -> list[re.Match[str]]:
        """Find each use of a lemma in a proof."""
        return [match for span in self._proofs for match in _LEMMA.finditer(self._code, *span)]

    def generate_deletions(self, rng: random.Random) -> Iterator[str]:
        """Yield the text without one line of a proof, for each line in random order."""
        steps = []
        for start, end in self._proofs:
            lines = list(_STEP.finditer(self._code, start, end))
            if len(lines) > 1:
                steps += lines
        for step in rng.sample(steps, len(steps)):
            rest = self._proof_code[step.end() :]
            if step.start() == 0 and not step["indent"]:  # the prompt holds this line's indent
                rest = rest.lstrip(" ")
            yield self._replace_code(self._proof_code[: step.start()] + rest)

    def generate_swaps(
        self, replacements: Sequence[str], count_tokens: Callable[[str], int], rng: random.Random
    ) -> Iterator[str]:
        """Yield the text with one lemma replaced, keeping its numbers of characters and tokens."""
        swaps = [
            (match, replacement)
            for match in self.find_lemmas()
            for replacement in replacements
            if replacement != match[0] and len(replacement) == len(match[0])
        ]
        length = count_tokens(self._text)
        for match, replacement in rng.sample(swaps, len(swaps)):
            mutant = self._replace_code(
                self._proof_code[: match.start()] + replacement + self._proof_code[match.end() :]
            )
            if count_tokens(mutant) == length:
                yield mutant

    def _replace_code(self, code: str) -> str:
        return self._before + code + self._after


def _find_proof_spans(attempt: Attempt) -> list[tuple[int, int]]:
    """Find the spans of the proofs in `attempt.proof_code`, which may start inside one."""
    proof_code = attempt.proof_code
    spans = [(theorem.proof_start, theorem.end) for theorem in parse_theorems(proof_code)]
    if attempt.goal_name:
        spans.insert(0, (0, find_first_command(proof_code)))
    return spans


class _Variant(NamedTuple):
    """A replacement for the text of the row at `row_index`."""

    row_index: int
    kind: str
    text: str
    attempt: Attempt


def _generate_mutations(
    valid: list[_Variant], rows: list[Row], tokenizer: Tokenizer | None, rng: random.Random
) -> Iterator[tuple[int, str, Iterator[str]]]:
    """Yield the candidate texts for each valid proof and kind of perturbation."""
    mutators = {source.row_index: ProofMutator(source.text, source.attempt) for source in valid}
    used_lemmas = {match[0] for mutator in mutators.values() for match in mutator.find_lemmas()}
    lemmas = sorted(used_lemmas.union(_CORE_LEMMA_NAMES.split()))
    for index, mutator in mutators.items():
        count_tokens = partial(_count_tokens, tokenizer, str(rows[index].get("prompt", "")))
        yield index, _DELETED, mutator.generate_deletions(rng)
        yield index, _SWAPPED, mutator.generate_swaps(lemmas, count_tokens, rng)


def _count_tokens(tokenizer: Tokenizer | None, prompt: str, text: str) -> int:
    return 0 if tokenizer is None else len(tokenizer(prompt + text)["input_ids"])


def _find_rejected_variants(
    checker: LeanChecker, generators: Sequence[Iterator[_Variant]]
) -> dict[_Variant, CheckResult]:
    """Find in each generator's first `_MAX_MUTANTS_CHECKED` variants one that is a failed proof."""
    rejected = {}
    for _ in range(_MAX_MUTANTS_CHECKED):
        candidates = {
            variant: generator for generator in generators if (variant := next(generator, None))
        }
        if not candidates:
            break
        results = checker.check_attempts([variant.attempt for variant in candidates])
        for variant, result in zip(candidates, results, strict=True):
            if result.reason == Reason.FAILED:
                rejected[variant] = result
        generators = [
            generator for variant, generator in candidates.items() if variant not in rejected
        ]
    return rejected


def _build_table(rows: list[Row], results: dict[_Variant, CheckResult]) -> pd.DataFrame:
    variants = sorted(results, key=lambda variant: (variant.row_index, _KINDS.index(variant.kind)))
    pairs = pd.DataFrame([_build_row(rows[variant.row_index], variant) for variant in variants])
    return add_result_columns(
        pairs.drop(columns=["label", "input_label"], errors="ignore"),  # not true of the mutants
        [results[variant] for variant in variants],
        [variant.attempt for variant in variants],
    )


def _build_row(row: Row, variant: _Variant) -> Row:
    pair = str(row["id"])
    suffix = "" if variant.kind == _UNCHANGED else f"~{variant.kind.split()[0]}"
    group = row.get("group")
    return {
        **row,
        "id": pair + suffix,
        "text": variant.text,
        "perturbation": variant.kind,
        "pair": pair,
        "group": pair if pd.isna(group) else str(group),
    }
