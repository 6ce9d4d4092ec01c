"""Errors and warnings. All bad input raises `ValueError` or a subclass."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NoReturn


class BadTextError(ValueError):
    """One text cannot be analysed. The other texts are not affected."""

    def __init__(self, id: str | int, reason: str) -> None:
        super().__init__(id, reason)
        self.id = id
        self.reason = reason

    def __str__(self) -> str:
        return f"text {self.id!r}: {self.reason}"


class ShortTextError(BadTextError):
    """A text has too few tokens to make a graph."""


class SkippedWarning(UserWarning):
    """Some texts were omitted from a table, whose metadata lists them."""


@dataclass(frozen=True)
class Argument:
    """A parameter in a message, which a command prints as its own option.

    Attributes:
        name: The parameter's name in Python.
        value: The value that was passed or is advised, or `...` for any value.
        function: The function that takes the parameter, if it is not the one that was called.

    Examples:
        >>> vote = Argument("by", "vote")
        >>> print(vote, vote.format_option())
        by="vote" --by vote
        >>> column = Argument("columns", {"text": ...}, "read_corpus")
        >>> print(column, column.format_option())
        read_corpus(..., columns={"text": ...}) --text-column
    """

    name: str
    value: object = ...
    function: str | None = None

    def __str__(self) -> str:
        keyword = f"{self.name}={_format_literal(self.value)}"
        return f"{self.function}(..., {keyword})" if self.function else keyword

    def format_option(self, option: str | None = None) -> str:
        """Format as a command-line option, named `option` or else after the parameter."""
        if self.name == "columns" and isinstance(self.value, Mapping):
            columns = [Argument(f"{field}_column", name) for field, name in self.value.items()]
            return " ".join(column.format_option() for column in columns)
        option = option or "--" + self.name.replace("_", "-")
        if self.value is ... or self.value is True:
            return option
        if self.value is False:
            return option.replace("--", "--no-", 1)
        values = self.value if isinstance(self.value, list | tuple) else [self.value]
        return f"{option} {shlex.quote(','.join(map(str, values)))}"


class _ParameterMessage(Exception):
    """A message made of strings, `Argument`s and other errors, in order."""

    def __init__(self, *parts: str | Argument | Exception) -> None:
        super().__init__(*(item for part in parts for item in _get_parts(part)))

    def __str__(self) -> str:
        return "".join(map(str, self.args))

    @property
    def parameter(self) -> str | None:
        """The name of the first parameter in the message."""
        return next((part.name for part in self.args if isinstance(part, Argument)), None)


class ParameterError(_ParameterMessage, ValueError):
    """Bad input, with a message that names the invalid or advised parameters."""


class ParameterWarning(_ParameterMessage, UserWarning):
    """A warning whose message names parameters."""


ErrorHandler = Callable[[BadTextError], None]


def format_for_command(message: object, options: Mapping[str, str]) -> str:
    """Format an error or warning with command-line options in place of its arguments.

    Args:
        message: Any error, warning or string.
        options: By parameter, the options with another name, such as `{"purpose": "--for"}`.
    """
    return "".join(
        part.format_option(options.get(part.name)) if isinstance(part, Argument) else str(part)
        for part in _get_parts(message)
    )


def check_seed(seed: int) -> int:
    """Return `seed`, or raise if NumPy's generators would reject it."""
    if not isinstance(seed, Integral) or seed < 0:
        raise ParameterError(Argument("seed", seed), " must be a non-negative integer")
    return seed


def raise_error(error: BadTextError) -> NoReturn:
    """Raise `error`. This is the `ErrorHandler` that skips no text."""
    raise error


def raise_if_all_skipped(skipped: Sequence[BadTextError], text_count: int) -> None:
    if len(skipped) == text_count:
        raise ValueError(f"no text could be analysed; {skipped[0]}")


def _get_parts(message: object) -> tuple[object, ...]:
    return message.args if isinstance(message, _ParameterMessage) else (message,)


def _format_literal(value: object) -> str:
    """Format `value` as Python source, with double-quoted strings."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_literal, value)) + "]"
    return "..." if value is ... else repr(value)
