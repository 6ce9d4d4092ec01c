"""Quantities: an answer's rational amount, its units and its qualifiers."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

_INTEGER = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+"
_DECIMAL = rf"(?:(?:{_INTEGER})(?:\.\d+)?|\.\d+)"
_SIGNED = re.compile(r"([-+]?) ?(.+)")
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})| ?(?:\\times|\*) ?10\^\{{([-+]?\d{{1,3}})\}})?"
)
_FRACTIONS = (
    re.compile(rf"(?:(\d+) (?:and )?)?({_DECIMAL}) ?/ ?(-?{_DECIMAL})"),
    re.compile(rf"(?:(\d+) ?)?\\frac ?\{{ ?(-?{_DECIMAL}) ?\}} ?\{{ ?(-?{_DECIMAL}) ?\}}"),
)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?")

_ONES = "one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NAMES_IN_ORDER = f"zero {_ONES} {_TEENS}".split() + [
    f"{tens}-{ones}".rstrip("-") for tens in _TENS.split() for ones in ["", *_ONES.split()]
]
_NUMBER_NAMES = {name: number for number, name in enumerate(_NAMES_IN_ORDER)}

PERCENT = "%"
VARIABLE_PRODUCT = "[xyz]{2,3}|abc?|bc|ac|mn|pq"

_UNITS_WITHOUT_ALIASES = "day week month am pm ohm kohm molar coulomb farad tesla"
_UNIT_ALIASES = {
    PERCENT: "percent pct",
    "$": "dollar usd buck",
    "¢": "cent",
    "€": "euro eur",
    "£": "gbp",
    "¥": "yen yuan",
    "₹": "rupee",
    "°": "degree deg",
    "celsius": "°c",
    "fahrenheit": "°f",
    "rad": "radian",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "inch": "inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "lb": "pound",
    "oz": "ounce",
    "ton": "tonne",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "year": "yr",
    "nm": "nanometer nanometre",
    "μm": "micrometer micrometre micron",
    "dm": "decimeter decimetre",
    "ms": "millisecond",
    "newton": "n",
    "kn": "kilonewton",
    "joule": "j",
    "kj": "kilojoule",
    "watt": "w",
    "kw": "kilowatt",
    "volt": "v",
    "kv": "kilovolt",
    "ampere": "amp",
    "ma": "milliampere",
    "kelvin": "k",
    "pa": "pascal",
    "kpa": "kilopascal",
    "atm": "atmosphere",
    "hz": "hertz",
    "khz": "kilohertz",
    "mol": "mole",
    "cal": "calorie",
    "kcal": "kilocalorie",
    **dict.fromkeys(_UNITS_WITHOUT_ALIASES.split(), ""),
}
_UNIT_SYMBOLS = {
    **{name[0]: name for name in ("meter", "gram", "second", "hour", "liter")},
    **{name[0].upper(): name for name in ("liter", "newton", "joule", "watt", "volt", "kelvin")},
    **{name[0].upper(): name for name in ("ampere", "coulomb", "farad", "tesla", "molar")},
}
_UNITS = {
    alias: unit for unit, aliases in _UNIT_ALIASES.items() for alias in (unit, *aliases.split())
}
_ABBREVIATIONS = {"mph": "mi/h", "kph": "km/h", "a.m": "am", "p.m": "pm", "per cent": "%"}
_ABBREVIATION = re.compile(rf"(?i)(?<=[\d ])(?:{'|'.join(map(re.escape, _ABBREVIATIONS))})\b")
_SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
_POWERS = {"square": "^{2}", "sq": "^{2}", "cubic": "^{3}", "squared": "^{2}", "cubed": "^{3}"}
_RATES = ("/", "per", "a", "an", "each", "every")

_CURRENCY = re.compile(r"(-?) ?(?:US)?([$€£¥₹]) ?(.+)")
_SUFFIX_START = re.compile(
    r" ?[%°¢$€£](?!\d)"
    r"| (?=[A-Za-z]{2,}(?![A-Za-z(])|[mgshL](?:$|\^\{[23]\}$)|[NJWVK]$"
    r"|[mgshLNJWV](?: ?/ ?(?:[smhLK]|[a-z]{2,})\b| ?(?:\\times )?[ms]\^\{-)|N ?(?:\\times )?m$"
    r"|\([a-z]{3}|an? [a-z]{2})"
    r"|(?<=\d)(?=(?:[cmk]m|[km]g|ml|mL|ft|lbs?|oz|mph|[ap]m|st|nd|rd|th)\b|/[a-z]{3})"
    r"|(?<=\d) ?(?=[\u4e00-\u9fff])"
)
_SUFFIX = re.compile(r"(?:[^\W\d_]|[ %°¢$€£/'.()]|(?<=[a-z])-(?=[a-z]{2})|\^\{-?\d\})*")
_UNIT_PRODUCT = re.compile(r"\b([A-Za-z]+)(\^\{-?\d\})? ?\\times ([A-Za-z]+)\b")
_TIME_SPAN = r"(?:sec(?:ond)?|min(?:ute)?|h(?:ou)?r|[hs]|day|night|week|month|year)s?\b"
# A phrase with a number of its own, as in "90 km in 2 hours". "1 in 4 people" is a ratio.
_CONDITION = re.compile(
    r",? \(?(?:(?:for|after|during|within|on|across|among|every"
    r"|at(?= [$€£]| [\d.]+ (?:k?m|mi))"
    r"|(?:in|over|per|by)(?= (?:the|all|those) | \d{4}$"
    rf"|(?: [a-z]+)? [\d.]+ {_TIME_SPAN}| {_TIME_SPAN} \d)"
    r"|(?<=[a-z]{2} )(?:in|at|with|from|per|using|between)(?= \S+ [a-z]))"
    r" (?:[a-z]+ ){0,2}[$€£]?\d[\d.,]*(?:st|nd|rd|th|%)?(?:[ -][A-Za-z/]+)*"
    rf"(?: \d+ {_TIME_SPAN})?)\)?$"
)
_DOMAIN_WORD = (
    r"(?:real|positive|non-?negative|non-?zero|natural|integer|rational|number|constant"
    r"|arbitrary|value|of|an?|any|some)s?"
)
_BOUND = r"(?:[<>]=?|\\ne) ?-?\d+"
_DOMAIN = rf"\\?in (?:R|\\mathbb\{{[RZNQ]\}})(?:\^\{{?\+\}}?)?|{_BOUND}"
_RESTRICTIONS = {
    "integer": r"integer|natural|\{[ZN]\}",
    "rational": r"rational|\{Q\}",
    "positive": r"positive|natural|\{N\}|\+|>0\b|>=1\b",
    "nonnegative": r"negative|>=0\b",
    "nonzero": r"zero|\\ne0\b",
}
_BOUND_VARIABLES = rf"(?:{_DOMAIN_WORD} )*[A-Za-z](?:, ?[a-z])*"
_FOR_ALL = (
    rf"(?:[Ff]or (?:all|every|each|any|some) |\\forall ?){_BOUND_VARIABLES}(?: ?(?:{_DOMAIN}))?"
)
_QUANTIFIER = re.compile(
    rf"^{_FOR_ALL}[,:] ?|(?:[,;] ?| |(?=\\))\(? ?(?:{_FOR_ALL}"
    rf"|(?:(?:where|for|with) )?{_BOUND_VARIABLES} ?\\in \\mathbb\{{[RZN]\}}"
    rf"|(?:where|for) [A-Za-z] (?:is|an?)(?: {_DOMAIN_WORD})+|for n ?>=? ?[012]) ?\)?$"
)
_BASE_NAMES = {"binary": "2", "octal": "8", "decimal": "10", "hexadecimal": "16", "hex": "16"}
_BASE = re.compile(
    r"(?P<open>\()?(?P<digits>-?[\dA-F]+(?:\.\d+)?)(?(open)\))"
    r"(?: ?_\{ ?\(?(?P<subscript>\d+|[a-z]{3,})\)? ?\}"
    rf"| \(?(?:in )?(?:base[ -](?P<base>\w+)|(?P<name>{'|'.join(_BASE_NAMES)}))\)?)"
)
_OPERATOR_WORD = re.compile(
    r"\b(?:or|not|plus|minus|times (?!(?:an?|per|each|every|in)\b)\w+|divided|multiplied|raised to"
    r"|power of|choose|mod|modulo|factorial|root|halves|half(?!-)|if|unless|wrong|incorrect"
    r"|(?:third|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand)th)(?![ -]grade)s?"
    r"|(?:even|odd|prime) [b-z]|[b-z] (?:is )?(?:even|odd|prime)"
    r"|hundred|thousand|[mb]illion|at (?:the )?(?:least|most)|below zero"
    r"|and (?:up|above|over|below)"
    r"|(?:than|over|by|from|to|below|above|under|less|(?:short|left|right) of)"
    r" (?:[b-z]|twice|double))\b"
    r"|^(?:squared|cubed|and|(?:% |percent )?of [b-z]$|(?:point|to|over|by|out of|in) "
    r"(?:one|two|three|four|five|six|seven|eight|nine|ten|twelve|twenty)$|to the \w+(?:th|nd)\b)"
)
_COMPARISON = re.compile(r"(?:(?:less|more|[a-z]+er) than|above|below)\b")
_TOKEN = re.compile(r"(°[cf]\b|[a-zμ]+|[%°¢$€£/])(?:\^\{(-?)(\d)\})?")


class Quantity(NamedTuple):
    """An amount as text, a scale such as a million, and its known units and qualifiers."""

    amount: str
    scale: int
    units: frozenset[str]


def parse_quantity(text: str) -> Quantity:
    """Split a normalized answer. Words that name no known unit, such as "eggs", are dropped.

    Examples:
        >>> parse_quantity("$1.5 million")
        Quantity(amount='1.5', scale=1000000, units=frozenset({'$'}))
    """
    units: set[str] = set()
    if currency := _CURRENCY.fullmatch(text):
        text = currency[1] + currency[3]
        units.add(currency[2])
    if numeral := _parse_base_numeral(text):
        return numeral
    text = _ABBREVIATION.sub(lambda match: f" {_ABBREVIATIONS[match[0].lower()]}", text)
    if (condition := _CONDITION.search(text)) and not _OPERATOR_WORD.search(condition[0]):
        text = text[: condition.start()]
        units.add(" ".join(condition[0].strip(", ()").split()))
    amount, suffix = _split_suffix(text)
    scale = 1
    words = suffix.split()
    while words and words[0].removesuffix("s") in _SCALES:
        scale *= _SCALES[words.pop(0).removesuffix("s")]
    phrase = " ".join(words)
    is_fraction = amount.isalpha() and "quarter" in phrase  # after digits, quarters are coins
    is_difference = not currency and _COMPARISON.match(phrase)
    if is_fraction or is_difference or _OPERATOR_WORD.search(phrase):
        return Quantity(text, 1, frozenset(units))
    return Quantity(amount, scale, frozenset(units | _parse_units(suffix)))


def parse_rational(text: str) -> Fraction | None:
    r"""Parse a normalized `text` that is only a number. Return `None` for any other.

    Examples:
        >>> parse_rational("-3 1/2"), parse_rational(r"0.\overline{3}")
        (Fraction(-7, 2), Fraction(1, 3))
    """
    if text.isdecimal():
        return Fraction(int(text))
    signed = _SIGNED.fullmatch(text)
    if signed is None:
        return None
    magnitude = _parse_unsigned(signed[2])
    if magnitude is not None and signed[1] == "-":
        return -magnitude
    return magnitude


def split_quantifier(text: str) -> tuple[str, frozenset[str]]:
    """Remove a phrase such as "for all x". Return the rest, and the phrase's domain restrictions.

    Examples:
        >>> split_quantifier("f(n) = 2n for all integers n")
        ('f(n) = 2n', frozenset({'integer'}))
    """
    match = _QUANTIFIER.search(text)
    if match is None:
        return text, frozenset()
    body = text[: match.start()] + text[match.end() :]
    phrase = match[0].replace(" ", "")
    restrictions = {name for name, pattern in _RESTRICTIONS.items() if re.search(pattern, phrase)}
    restrictions |= set(re.findall(_BOUND, phrase)) - {">0", ">=0", ">=1", r"\ne0"}
    is_solution_set = re.search(r"[<>]|\\(?:in|ne) ", body)  # x > 0 differs for integer x
    if (restrictions and is_solution_set) or not re.search("[A-Za-z=]", body):
        return text, frozenset()
    return body.strip(), frozenset([" ".join(sorted(restrictions))] if restrictions else [])


def expand_unit_symbols(text: str) -> str:
    r"""Spell out the one-letter units in the content of `\mathrm`, which are not variables."""
    words = re.findall(r"(?<![\\A-Za-z])[A-Za-z]+", text)
    are_units = all(word in _UNIT_SYMBOLS or word.lower() in _UNITS for word in words)
    if "." in text or "(" in text[:2] or not are_units:
        return text
    return re.sub(r"\b[A-Za-z]\b", lambda symbol: _UNIT_SYMBOLS.get(symbol[0], symbol[0]), text)


def convert_to_float(number: Fraction | float) -> float:
    """Convert to the nearest float, which is infinite on overflow."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _parse_unsigned(text: str) -> Fraction | None:
    if match := _SCIENTIFIC.fullmatch(text):
        exponent = int(match[2] or match[3] or 0)
        return _parse_decimal(match[1]) * Fraction(10) ** exponent
    for pattern in _FRACTIONS:
        match = pattern.fullmatch(text)
        if match and _parse_decimal(match[3]) != 0:
            return int(match[1] or 0) + _parse_decimal(match[2]) / _parse_decimal(match[3])
    if match := _REPEATING.fullmatch(text):
        integer_part, preperiod, period = match.groups()
        repeated = Fraction(int(period), 10 ** len(period) - 1)
        return (int(integer_part + preperiod or 0) + repeated) / 10 ** len(preperiod)
    if text.lower() in _NUMBER_NAMES:
        return Fraction(_NUMBER_NAMES[text.lower()])
    return None


def _parse_decimal(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))


def _parse_base_numeral(text: str) -> Quantity | None:
    """Parse `101_{2}` as the digits 101, with the base as their unit."""
    match = _BASE.fullmatch(text)
    if match is None or (match["subscript"] and re.fullmatch("[A-F]", match["digits"])):
        return None
    base = parse_rational(match["subscript"] or match["base"] or _BASE_NAMES[match["name"]])
    if base is None or any(int(digit, 16) >= base for digit in re.findall(r"\w", match["digits"])):
        return None
    return Quantity(match["digits"], 1, frozenset({f"base {base}"}))


def _split_suffix(text: str) -> tuple[str, str]:
    """Return the amount, and the words after it in lower case."""
    for start in _SUFFIX_START.finditer(text):
        amount = text[: start.start()].strip()
        suffix = text[start.start() :]
        while (product := _UNIT_PRODUCT.search(suffix)) and product[3].lower() in _UNITS:
            suffix = suffix.replace(product[0], product[0].replace(r"\times", " "))
        if _SUFFIX.fullmatch(suffix) and _is_amount(amount) and not _is_product(suffix):
            return amount, suffix.lower()
    return text, ""


def _is_amount(text: str) -> bool:
    if re.search(r"\\(?:sin|cos|tan)[^)]*$", text):  # a degree sign would be the angle's
        return False
    is_formula = bool(re.search(r"(?:[\d})]|\\pi)$", text))
    return parse_rational(text) is not None or is_formula


def _is_product(suffix: str) -> bool:
    """Return whether the letters are variables, as in `2 xy`."""
    return bool(re.fullmatch(rf" (?:{VARIABLE_PRODUCT})(?:\^\{{\d\}})?", suffix))


def _parse_units(suffix: str) -> set[str]:
    units = set()
    rate = ""
    power = ""
    suffix = re.sub(r"(?:degrees?|°) ?([cf])(?:elsius|ahrenheit)?\b", r"° °\1", suffix)
    suffix = re.sub(r"(\w+) (squared|cubed)", r"\2 \1", suffix)
    for word, sign, exponent in _TOKEN.findall(suffix):
        unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
        if word in _RATES:
            rate = "/"
        elif word in _POWERS:
            power = _POWERS[word]
        elif unit:
            power = f"^{{{exponent}}}" if exponent not in ("", "1") else power
            units.add(("/" if sign else rate) + unit + power)
            power = ""
    return units
