"""Built-in tasks of minimal pairs, whose labels hold by construction.

In a derivation every number has two digits, so a clean and a corrupted input have equally many
characters, and under common tokenizers equally many tokens.
"""

import random
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, permutations, product
from typing import Literal, NamedTuple

import pandas as pd

from spectral_lens.config import check_choice, check_index
from spectral_lens.data.pairs import make_pairs
from spectral_lens.errors import Argument, ParameterError

Task = Literal["binding", "copy", "arithmetic", "ioi", "ioi_abc", "greater_than"]
WORDING_COUNT = 3

_VARIABLE_NAMES = "bcdfghjkmnpqrstvwxyz"
_ADDENDS = range(11, 50)  # A sum of two of these has two digits too.
_TWO_DIGITS = range(10, 100)


def twins(task: Task, pairs: int = 60, seed: int = 0, *, wording: int = 0) -> pd.DataFrame:
    """Generate minimal pairs of a clean input (`label` true) and a corrupted input.

    The columns are `id`, `prompt`, `text`, `label`, `group`, and `first_error`, the 0-based index
    of the corrupted input's first wrong line. The IOI tasks and `"greater_than"` are prompts with
    answers and named positions, and have the columns of `make_pairs`.

    Args:
        task: The corruption. In `"binding"` the prompt gives four names their values, and the
            corrupted input swaps two. In `"copy"` it restates a value that the prompt never gave.
            In `"arithmetic"` one sum is wrong. Each continues correctly from its error.
            In `"ioi"`, indirect object identification, the other name is repeated, and each
            wording fixes the order of the names. In `"ioi_abc"` a third name replaces the repeat.
            In `"greater_than"` the first year ends in 01; its answers are tokens of two digits.
        pairs: The number of pairs.
        wording: Which of the task's three wordings to use: 0, 1 or 2.

    Examples:
        >>> twins("binding", pairs=1)[["id", "label"]].values.tolist()
        [['binding0-right', True], ['binding0-wrong', False]]
    """
    check_choice("task", task, Task)
    check_index("wording", wording, range(WORDING_COUNT))
    if pairs < 1:
        raise ParameterError(Argument("pairs", pairs), " must be at least 1")
    rng = random.Random(f"{task.removesuffix('_abc')} {seed}")  # both IOI tasks draw the same words
    if task in ("ioi", "ioi_abc"):
        return _build_ioi_pairs(rng, pairs, wording, has_third_name=task == "ioi_abc")
    if task == "greater_than":
        return _build_greater_than_pairs(rng, pairs, wording)
    sample_pair, templates = _TASKS[task]
    pairs_by_prompt: dict[str, _TextPair] = {}
    while len(pairs_by_prompt) < pairs:
        pair = sample_pair(rng, templates[wording])
        pairs_by_prompt.setdefault(pair.prompt, pair)
    return _tabulate_pairs(pairs_by_prompt.values(), task)


def arithmetic_sample(pairs: int = 60, seed: int = 0) -> pd.DataFrame:
    """Generate minimal pairs of derivations, with the columns of `twins`.

    The corrupted input has one wrong step, and continues correctly from it.

    Examples:
        >>> sample = arithmetic_sample(pairs=3)
        >>> sample.groupby("group")["text"].agg(lambda t: t.str.len().nunique()).tolist()
        [1, 1, 1]
    """
    rng = random.Random(seed)
    samples = [_sample_arithmetic_pair(rng, _ARITHMETIC[0], max_steps=6) for _ in range(pairs)]
    return _tabulate_pairs(samples, "sum")


class _TextPair(NamedTuple):
    prompt: str
    clean_lines: Sequence[str]
    corrupted_lines: Sequence[str]


class _Template(NamedTuple):
    """Format strings for a premise and the question of the prompt, and for a line of the text."""

    premise: str
    question: str
    line: str


_BINDING = (
    _Template(
        "Let {name} = {value}.",
        "Find {0} + {1} and {2} + {3}.",
        "We have {a} = {x} and {b} = {y}, so the sum is {x} + {y} = {total}.",
    ),
    _Template(
        "Box {name} holds {value} coins.",
        "Count the coins in {0} and {1}, then in {2} and {3}.",
        "Box {a} holds {x} coins and box {b} holds {y} coins, which makes {total}.",
    ),
    _Template(
        "{name}: {value};",
        "add {0} to {1}, and {2} to {3}.",
        "Since {a} is {x} and {b} is {y}, together they give {total}.",
    ),
)
_COPY = (
    _BINDING[0],
    _Template(
        "Day {name}: {value} mm of rain.",
        "Write the readings out again.",
        "Day {a} had {x} mm, and day {b} had {y} mm.",
    ),
    _Template("{value}", "Repeat these numbers in order.", "Next come {x} and {y}."),
)
_ARITHMETIC = (
    _Template("", "Work out {0}, one step at a time.", "Then {x} {sign} {y} = {total}."),
    _Template("", "Q: What is {0}?", "{x} {sign} {y} = {total}"),
    _Template("", "A counter does {0}. Where does it end?", "From {x}, {sign} {y} gives {total}."),
)
_IOI = (
    "After {0} and {1} left the {place}, {subject} handed the {thing} to",
    "While {0} and {1} were waiting at the {place}, {subject} passed a {thing} to",
    "Yesterday {0} and {1} met near the {place}, and {subject} sold a {thing} to",
)
_GREATER_THAN = (
    "The {0} {1} ran from the year {century}{year:02} to the year {century}",
    "Their {0} {1} began in {century}{year:02} and ended in {century}",
    "Records date the {0} {1} between {century}{year:02} and {century}",
)
_PEOPLE = "Mary John Alice Paul Sarah David Anna Peter Laura James Emma Tom Kate Mark Lucy Henry"
_PLACES = "library station museum market harbor office"
_THINGS = "book ticket map letter camera basket"
_ADJECTIVES = "long great first second last famous bitter costly northern southern royal secret"
_EVENTS = "war siege voyage reign famine revolt dispute alliance campaign expedition trial drought"


def _sample_combinations(rng: random.Random, count: int, *factors: Iterable) -> list[tuple]:
    combinations = list(product(*factors))
    if count > len(combinations):
        raise ParameterError(Argument("pairs", count), f" exceeds the task's {len(combinations)}")
    return rng.sample(combinations, count)


def _build_ioi_pairs(
    rng: random.Random, count: int, wording: int, has_third_name: bool
) -> pd.DataFrame:
    factors = permutations(_PEOPLE.split(), 2), _PLACES.split(), _THINGS.split()
    rows = []
    for names, place, thing in _sample_combinations(rng, count, *factors):
        subject, indirect = rng.sample(names, 2)
        third = rng.choice([name for name in _PEOPLE.split() if name not in names])
        if not has_third_name:
            # In a random order, clean and corrupted prompts would have the same distribution.
            subject, indirect = names if wording == 1 else names[::-1]
        clean, corrupted = (
            _IOI[wording].format(*names, place=place, thing=thing, subject=name)
            for name in (subject, third if has_third_name else indirect)
        )
        repeat_prefix = clean[: clean.rindex(subject)] + subject
        rows.append((clean, corrupted, f" {indirect}", f" {subject}", repeat_prefix))
    clean, corrupted, answers, distractors, prefixes = zip(*rows, strict=True)
    positions = {"IO": answers, "S1": distractors, "S2": prefixes, "END": -1}
    return make_pairs(
        clean, corrupted, answers=answers, distractors=distractors, positions=positions
    )


def _build_greater_than_pairs(rng: random.Random, count: int, wording: int) -> pd.DataFrame:
    # GPT-2 splits every year of these two centuries into two tokens of two digits.
    factors = _ADJECTIVES.split(), _EVENTS.split(), (16, 17)
    template, years = _GREATER_THAN[wording], [f"{year:02}" for year in range(100)]
    rows = []
    for *words, century in _sample_combinations(rng, count, *factors):
        year = rng.randint(10, 90)
        texts = (template.format(*words, century=century, year=start) for start in (year, 1))
        rows.append((*texts, years[year + 1 :], years[: year + 1], f"{century}{year}"))
    clean, corrupted, answers, distractors, starts = zip(*rows, strict=True)
    positions = {"YEAR": starts, "END": -1}
    return make_pairs(
        clean, corrupted, answers=answers, distractors=distractors, positions=positions
    )


def _tabulate_pairs(pairs: Iterable[_TextPair], id_prefix: str) -> pd.DataFrame:
    rows = []
    for index, (prompt, clean, corrupted) in enumerate(pairs):
        group = f"{id_prefix}{index}"
        first_error = [a != b for a, b in zip(clean, corrupted, strict=True)].index(True)
        rows.append((f"{group}-right", prompt, "\n".join(clean), True, group, None))
        rows.append((f"{group}-wrong", prompt, "\n".join(corrupted), False, group, first_error))
    columns = ["id", "prompt", "text", "label", "group", "first_error"]
    return pd.DataFrame(rows, columns=columns).astype({"first_error": "Int64"})


def _sample_binding_pair(rng: random.Random, template: _Template) -> _TextPair:
    names = rng.sample(_VARIABLE_NAMES, 4)
    values = rng.sample(_ADDENDS, 4)
    swapped = list(values)
    first = rng.choice((0, 1))
    second = rng.choice((2, 3))  # In the other sum, so that both totals are wrong.
    swapped[first], swapped[second] = values[second], values[first]
    return _format_restatement(template, names, values, swapped)


def _sample_copy_pair(rng: random.Random, template: _Template) -> _TextPair:
    names = rng.sample(_VARIABLE_NAMES, 4)
    *values, distractor = rng.sample(_ADDENDS, 5)
    miscopied = list(values)
    miscopied[rng.randrange(4)] = distractor
    return _format_restatement(template, names, values, miscopied)


def _format_restatement(
    template: _Template, names: Sequence[str], clean: Sequence[int], corrupted: Sequence[int]
) -> _TextPair:
    def format_lines(values: Sequence[int]) -> list[str]:
        return [
            template.line.format(a=a, b=b, x=x, y=y, total=x + y)
            for (a, b), (x, y) in ((names[:2], values[:2]), (names[2:], values[2:]))
        ]

    premises = [template.premise.format(name=n, value=v) for n, v in zip(names, clean, strict=True)]
    prompt = " ".join([*premises, template.question.format(*names)]) + "\n"
    return _TextPair(prompt, format_lines(clean), format_lines(corrupted))


def _sample_arithmetic_pair(
    rng: random.Random, template: _Template, max_steps: int | None = None
) -> _TextPair:
    """Sample three steps or, with `max_steps`, up to that many and a line with the answer."""
    while True:
        start = rng.randint(30, 70)
        step_count = 3 if max_steps is None else rng.randint(3, max_steps)
        steps = [rng.choice((-1, 1)) * rng.randint(10, 29) for _ in range(step_count)]
        error_index = 1 + rng.randrange(step_count)
        error = rng.choice((-1, 1)) * rng.randint(1, 9)
        clean = list(accumulate(steps, initial=start))
        corrupted = clean[:error_index] + [value + error for value in clean[error_index:]]
        if all(value in _TWO_DIGITS for value in clean + corrupted):
            break
    signs = ["+" if step > 0 else "-" for step in steps]

    def format_lines(values: Sequence[int]) -> list[str]:
        lines = [
            template.line.format(x=values[i], sign=signs[i], y=abs(step), total=values[i + 1])
            for i, step in enumerate(steps)
        ]
        return lines if max_steps is None else [*lines, f"The answer is {values[-1]}."]

    terms = [f"{sign} {abs(step)}" for sign, step in zip(signs, steps, strict=True)]
    prompt = template.question.format(" ".join([str(start), *terms])) + "\n"
    return _TextPair(prompt, format_lines(clean), format_lines(corrupted))


_TASKS: dict[Task, tuple[Callable[[random.Random, _Template], _TextPair], Sequence[_Template]]] = {
    "binding": (_sample_binding_pair, _BINDING),
    "copy": (_sample_copy_pair, _COPY),
    "arithmetic": (_sample_arithmetic_pair, _ARITHMETIC),
}
