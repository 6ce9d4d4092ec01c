"""Minimal pairs from valid derivations: a corrupted copy of each, with one numerical error."""

import operator
import os
import random
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations, islice
from typing import Literal, get_args

import pandas as pd

from spectral_lens.config import check_choice
from spectral_lens.data.corpus import Corpus, Text, Texts
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import BadTextError, SkippedWarning
from spectral_lens.lens import Lens
from spectral_lens.provenance import serialize_skipped, set_metadata

ErrorType = Literal["miscopied", "swapped", "result"]

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?"
_NUMBER = re.compile(rf"(?<![\w.#]){_DIGITS}(?!\w|[.,]\d)")
_STEP_NUMBER = re.compile(r"(?im)^\W*(?:step\s*\d+|\d+[.):](?!\d))")
_OPERATOR = r"(?:[-+*/x×÷−]|\\times|\\cdot|\\div)"
_TERM = rf"\$?{_DIGITS}"
_EQUATION = re.compile(
    rf"(?<![\w.,])({_TERM}(?: ?{_OPERATOR} ?{_TERM}){{1,12}}) ?= ?(?:<<[^>]*>>)?({_TERM})"
)
_ASSIGNMENT = re.compile(rf"\b([A-Za-z]\w*) ?= ?({_DIGITS})(?! ?{_OPERATOR}|\w)")
_RESULT_PREFIX = re.compile(rf"{_OPERATOR}[^=\n]*[\w)%}}] ?= ?\\?\$?$")
_ADDITIVE_OPERATORS = {"-": operator.sub, "−": operator.sub, "+": operator.add}
_DIVISION_OPERATORS = ("/", "÷", "\\div")

_MAX_ATTEMPTS = 40  # For each error type, to find a corruption that keeps the token count.
_MAX_REPLACEMENTS = 6  # For each number.
_MAX_SWAP_CANDIDATES = 30  # Every pair of these numbers is tried.
_MAX_LISTED_TEXTS = 5
# The output overwrites the first three. Grading by the last two would overwrite the labels.
_RENAMED_COLUMNS = ("pair", "slip", "first_error", "gold_answer", "final_answer")


def corrupt(
    texts: Texts,
    lens: Lens,
    *,
    slips: str | Iterable[str] = ("miscopied", "swapped", "result"),
    chat: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Follow each valid text with a corrupted copy that has one error and equally many tokens.

    The two rows share a `pair` and a `group`. The corrupted one has its error type in `slip`, and
    the line of its `first_error`. Texts that cannot be corrupted are named in a warning, and
    listed with their reasons in `attrs["spectral_lens"]["skipped"]`.

    Args:
        texts: Any input of `Lens.analyze`. Texts count as valid unless they are labelled invalid.
        lens: The model whose tokens are counted.
        slips: The error types to choose among. `"miscopied"` changes a number that occurred
            earlier, `"result"` changes the result of a calculation, and `"swapped"` exchanges two
            numbers so that an equation or a restated value is false.
        chat: Count each prompt's and text's tokens as a user's and an assistant's turn.
        seed: The seed that selects each text's error.
    """
    requested = [slips] if isinstance(slips, str) else list(slips)
    for error_type in requested or [""]:
        check_choice("slips", error_type, ErrorType)
    error_types = [error_type for error_type in get_args(ErrorType) if error_type in requested]
    corpus = Corpus.from_input(texts)
    frame = corpus.frame.rename(columns={name: f"input_{name}" for name in _RENAMED_COLUMNS})
    rows = []
    skipped = []
    for text, row in zip(corpus, frame.to_dict("records"), strict=True):
        try:
            if row.get("label") is False:
                raise BadTextError(text.id, "is labelled invalid")
            corruption = _sample_corruption(text, lens, error_types, chat, seed)
        except BadTextError as error:
            skipped.append(error)
            continue
        name = str(row["id"])
        row |= {"pair": name, "group": name if pd.isna(row.get("group")) else str(row["group"])}
        rows.append(row | {"id": name, "label": True, "slip": None, "first_error": None})
        rows.append(row | {"id": f"{name}~{corruption['slip']}", "label": False} | corruption)
    if not rows:
        raise ValueError(f"no text could be paired; {skipped[0]}")
    if skipped:
        reasons = "; ".join(map(str, skipped[:_MAX_LISTED_TEXTS]))
        message = f"{len(skipped)} of {len(corpus)} texts could not be corrupted: {reasons}"
        warnings.warn(message, SkippedWarning, stacklevel=2)
    pairs = pd.DataFrame(rows).astype({"first_error": "Int64"})
    return register_inputs(set_metadata(pairs, skipped=serialize_skipped(skipped)), corpus)


def generate_corruptions(
    prompt: str, text: str, error_type: ErrorType, rng: random.Random
) -> Iterator[str]:
    """Yield copies of `text` that differ from it by one error of `error_type`, in random order."""
    step_spans = [range(*match.span()) for match in _STEP_NUMBER.finditer(text)]
    numbers = [
        match
        for match in _NUMBER.finditer(text)
        if not any(match.start() in span for span in step_spans)
    ]
    rng.shuffle(numbers)
    if error_type == "swapped":
        yield from _generate_swaps(prompt, text, numbers[:_MAX_SWAP_CANDIDATES])
        return
    for number in numbers:
        if error_type == "result":
            is_eligible = _is_result(text, number)
        else:
            earlier_numbers = _NUMBER.findall(f"{prompt}\n{text[: number.start()]}")
            is_eligible = number[0] in earlier_numbers and not _is_result(text, number)
        if is_eligible:
            yield from _generate_replacements(prompt, text, number, rng)


def _sample_corruption(
    text: Text, lens: Lens, error_types: Sequence[ErrorType], chat: bool, seed: int
) -> dict[str, object]:
    """Return the `text`, `slip` and `first_error` of a corruption that keeps the token count."""
    if not isinstance(text.text, str) or not isinstance(text.prompt, str):
        raise ValueError(f"`corrupt` needs strings, and text {text.id!r} has token ids")
    tokenize = lens.runner.text_tokenizer
    token_count = len(tokenize(text, chat))
    prompt = "\n".join([text.prompt, *(turn["content"] for turn in text.messages or ())])
    rng = random.Random(f"{seed} {text.text}")  # Other rows do not affect this one.
    reason = "has no number that these error types could change"
    for error_type in rng.sample(error_types, len(error_types)):
        corruptions = generate_corruptions(prompt, text.text, error_type, rng)
        for corrupted in islice(corruptions, _MAX_ATTEMPTS):
            if len(tokenize(text._replace(text=corrupted), chat)) == token_count:
                first_error = os.path.commonprefix([text.text, corrupted]).count("\n")
                return {"text": corrupted, "slip": error_type, "first_error": first_error}
            reason = "has no corruption with the same number of tokens"
    raise BadTextError(text.id, reason)


def _generate_swaps(prompt: str, text: str, numbers: Sequence[re.Match[str]]) -> Iterator[str]:
    """Swap two of `numbers`. Many swaps are harmless, so each must make a statement false."""
    false_count = _count_false_statements(prompt, text)
    for first, second in combinations(numbers, 2):
        if first[0] != second[0] and len(first[0]) == len(second[0]):
            swapped = _replace_number(_replace_number(text, first, second[0]), second, first[0])
            if _count_false_statements(prompt, swapped) > false_count:
                yield swapped


def _generate_replacements(
    prompt: str, text: str, number: re.Match[str], rng: random.Random
) -> Iterator[str]:
    """Change one digit of `number`, to give a value that is in neither `prompt` nor `text`."""
    existing = set(_NUMBER.findall(f"{prompt}\n{text}"))
    digits = number[0]
    values = [
        digits[:index] + digit + digits[index + 1 :]
        for index in range(len(digits))
        if digits[index].isdigit()
        for digit in ("123456789" if index == 0 else "0123456789")
    ]
    values = [value for value in values if value not in existing]
    for value in rng.sample(values, min(_MAX_REPLACEMENTS, len(values))):
        yield _replace_number(text, number, value)


def _replace_number(text: str, number: re.Match[str], digits: str) -> str:
    return text[: number.start()] + digits + text[number.end() :]


def _is_result(text: str, number: re.Match[str]) -> bool:
    """Return whether `number` is the whole right-hand side of a calculation."""
    line_start = text.rfind("\n", 0, number.start()) + 1
    is_operand = re.match(rf" ?{_OPERATOR} ?[\d($]", text[number.end() :])
    return not is_operand and bool(_RESULT_PREFIX.search(text[line_start : number.start()]))


def _count_false_statements(prompt: str, text: str) -> int:
    """Count the false numerical equations of `text`, and its values that contradict `prompt`."""
    assigned = dict(_ASSIGNMENT.findall(prompt))
    count = sum(assigned.get(name, value) != value for name, value in _ASSIGNMENT.findall(text))
    for left, right in _EQUATION.findall(text):
        count += _evaluate_expression(left) != _evaluate_expression(right)
    return count


def _evaluate_expression(expression: str) -> Fraction | None:
    """Evaluate numbers joined by the four operators. Return None for a division by zero."""
    tokens = re.split(rf" ?({_OPERATOR}) ?", re.sub("[$,]", "", expression))
    total = Fraction(0)
    combine = operator.add
    term = Fraction(tokens[0])
    for symbol, digits in zip(tokens[1::2], tokens[2::2], strict=True):
        number = Fraction(digits)
        if symbol in _ADDITIVE_OPERATORS:
            total = combine(total, term)
            combine = _ADDITIVE_OPERATORS[symbol]
            term = number
        elif symbol not in _DIVISION_OPERATORS:
            term *= number
        elif number:
            term /= number
        else:
            return None
    return combine(total, term)
