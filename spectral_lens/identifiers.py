"""Identifiers of heads, of features and of patching sites, and their parsing."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple

from spectral_lens.metrics import is_confidence

LOGITS_LAYER = -1
"""The layer of a confidence feature, which is computed from the logits."""

SiteName = Literal["head", "pattern", "mlp", "resid"]
HeadInput = Literal["queries", "keys", "values"]
PatchDirection = Literal["restore", "break"]
HeadName = str | Iterable[int]
FeatureName = str | tuple[str, int] | tuple[str, int, int | None]


class Head(NamedTuple):
    """One attention head. Both indices are 0-based."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"

    @staticmethod
    def parse(name: HeadName) -> "Head":
        """Parse `"5.1"`, `"L5H1"` or `(5, 1)`.

        Examples:
            >>> Head.parse("L7H10") == Head.parse("7.10") == (7, 10)
            True
        """
        if isinstance(name, str):
            if match := re.fullmatch(r"L?(-?\d+)[.H](\d+)", name.strip()):
                return Head(int(match[1]), int(match[2]))
        elif isinstance(name, Iterable):
            indices = tuple(name)
            if len(indices) == 2 and all(isinstance(index, Integral) for index in indices):
                return Head(*map(int, indices))
        raise ValueError(f"write heads as L5H1 or 5.1, or as pairs, such as [(5, 1)], not {name!r}")


def list_head_names(heads: Any) -> list[Any]:
    """List the items of a name, an iterable, `{layer: heads}`, or a table of `layer` and `head`."""
    if hasattr(heads, "columns"):  # a DataFrame; importing pandas would slow down `--help`
        if not {"layer", "head"} <= set(heads.columns):
            raise ValueError(f"a table of heads needs `layer` and `head`, not {list(heads)}")
        return list(heads[["layer", "head"]].convert_dtypes().itertuples(False, None))
    if isinstance(heads, Mapping):
        return [(layer, head) for layer in heads for head in list_head_names(heads[layer])]
    return list(heads) if isinstance(heads, Iterable) and not isinstance(heads, str) else [heads]


class Feature(NamedTuple):
    """One metric at one layer, and optionally one head."""

    metric: str
    layer: int
    head: int | None = None

    def __str__(self) -> str:
        if is_confidence(self.metric):
            return self.metric
        return f"{self.metric}@{self.layer}" + ("" if self.head is None else f".{self.head}")

    @staticmethod
    def parse(name: FeatureName) -> "Feature":
        """Parse `"hfer@30"`, `"energy@5.1"` (the same as `"energy@L5H1"`) or a tuple.

        A confidence feature is written without a layer.
        """
        if isinstance(name, str) and is_confidence(name):
            return Feature(name, LOGITS_LAYER)
        try:
            if not isinstance(name, str):
                return Feature(*name)  # pyright: ignore[reportArgumentType]
            metric, location = name.split("@")
            return Feature(metric, *map(int, re.split("[.H]", location.removeprefix("L"))))
        except (ValueError, TypeError):
            raise ValueError(f"write a feature as hfer@10 or energy@5.1, not {name!r}") from None
