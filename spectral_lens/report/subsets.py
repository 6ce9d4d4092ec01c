"""Splitting and aggregating a long table into the subsets that a plot compares."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from spectral_lens.data.source_tables import require_column
from spectral_lens.data.values import is_missing, parse_label
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.report.figures import CLASSES, NEUTRAL_COLOR, PALETTE
from spectral_lens.stats.bootstrap import MIN_GROUP_COUNT

_CLASS_COLORS = {name: color for _, name, color in CLASSES} | {"unlabelled": NEUTRAL_COLOR}
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_CURVES = 12


class Subset(NamedTuple):
    """The rows of one curve, and its style."""

    name: str
    color: str
    line_style: str
    rows: pd.DataFrame


class Band(NamedTuple):
    """A curve and its bounds, as layer-by-metric tables, from `size` texts or pairs."""

    low: pd.DataFrame
    center: pd.DataFrame
    high: pd.DataFrame
    size: int


def split_subsets(table: pd.DataFrame, by: Sequence[str]) -> list[Subset]:
    """Group `table` by the columns `by`. The first sets the color, and the rest the line style."""
    if not by:
        return [Subset("all", PALETTE[0], _LINE_STYLES[0], _require_unique_rows(table))]
    keys = [_categorize_column(table, column) for column in by]
    groups = table.groupby([key.array for key in keys], observed=True)
    if groups.ngroups > _MAX_CURVES:
        raise ParameterError(
            Argument("by", list(by)),
            f" would make {groups.ngroups} curves; at most {_MAX_CURVES} are drawn, so select some "
            "rows first",
        )
    colors = dict(zip(keys[0].cat.categories, cycle(PALETTE), strict=False))
    if by[0] == "label":
        colors = _CLASS_COLORS
    styles = dict(zip(sorted({key[1:] for key, _ in groups}), cycle(_LINE_STYLES), strict=False))
    return [
        Subset(", ".join(key), colors[key[0]], styles[key[1:]], _require_unique_rows(rows))
        for key, rows in groups
    ]


def has_several_models(table: pd.DataFrame) -> bool:
    """Return whether `model` names several analyzed models, and not each text's author."""
    if "model" not in table:
        return False
    if "id" not in table:
        return table["model"].nunique(dropna=False) > 1
    return table.groupby("id", observed=True)["model"].nunique(dropna=False).max() > 1


def split_concatenated(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Split concatenated results into the original tables, with names if there are several."""
    has_several_features = "id" not in table and len(set(table.get("feature", ()))) > 1
    if has_several_features or has_several_models(table):
        column = "model" if has_several_models(table) else "feature"
        groups = table.groupby(table[column].to_numpy(), sort=False, dropna=False)
        return [
            (", ".join(filter(None, [_format_category(column, value), name])), part)
            for value, rows in groups
            for name, part in split_concatenated(rows)
        ]
    if "id" in table:
        return [("", _require_unique_rows(table))]
    keys = [name for name in ("layer", "head", "position") if name in table]
    sites = table.groupby(keys, dropna=False).ngroup().to_numpy()
    copy_count = np.bincount(sites).max()
    if copy_count == 1:
        return [("", table)]
    if isinstance(table.index, pd.MultiIndex):  # from `pd.concat` with keys
        parts = table.groupby(level=0, sort=False)
        if not any(rows.duplicated(keys).any() for _, rows in parts):
            return [(str(name), rows) for name, rows in parts]
    # Each result lists its sites in order, so the next one begins where that order breaks.
    numbers = np.cumsum(np.diff(sites, prepend=sites[0]) <= 0)
    if numbers[-1] != copy_count:
        raise ValueError(
            f"table has several rows for one {' and '.join(keys)}, as when results are joined; "
            "give each result its own value in a `model` column"
        )
    return [(f"table {number}", rows) for number, rows in table.groupby(numbers)]


def compute_quartile_band(rows: pd.DataFrame, metrics: list[str]) -> Band:
    """Return the median and quartiles over texts. Heads are averaged first."""
    by_layer = rows.groupby(["id", "layer"], observed=True)[metrics].mean().groupby("layer")
    low, median, high = (by_layer.quantile(q) for q in (0.25, 0.5, 0.75))
    return Band(low, median, high, rows["id"].nunique())


def compute_paired_band(rows: pd.DataFrame, metrics: list[str]) -> Band:
    """Return the mean paired difference and, with enough pairs, its 95% t interval."""
    differences = compute_paired_differences(rows, metrics, ["layer"])
    if differences.empty:
        raise ParameterError(
            Argument("paired", True),
            " needs a valid and an invalid text that share a `pair` or a `group`",
        )
    by_layer = differences.groupby("layer")
    counts = by_layer.count()
    radius = (by_layer.sem() * stats.t.ppf(0.975, counts - 1)).where(counts >= MIN_GROUP_COUNT)
    mean = by_layer.mean()
    return Band(mean - radius, mean, mean + radius, int(counts.to_numpy().max()))


def compute_mean_difference(
    rows: pd.DataFrame, metrics: list[str], keys: list[str]
) -> pd.DataFrame:
    """Return valid minus invalid by `keys`: paired where possible, and otherwise of the means."""
    differences = compute_paired_differences(rows, metrics, keys)
    if differences.empty:
        differences = _subtract_class_means(rows, metrics, keys)
    if differences.empty:
        raise ParameterError(Argument("difference", True), " needs both valid and invalid texts")
    return differences.groupby(keys).mean()


def compute_paired_differences(
    rows: pd.DataFrame, metrics: list[str], keys: list[str]
) -> pd.DataFrame:
    """Return valid minus invalid by pair and `keys`, or an empty table if nothing is paired.

    The pairs of one `group` are not independent, so their differences are averaged.
    """
    units = [name for name in ("group", "pair") if name in rows and rows[name].notna().any()]
    if not units or "label" not in rows:
        return pd.DataFrame()
    unpaired = list(filter(is_missing, rows[units[-1]].unique()))
    rows = rows[~rows[units[-1]].isin(unpaired)]
    differences = _subtract_class_means(rows, metrics, [*units, *keys])
    return differences.groupby([units[0], *keys], observed=True, dropna=False).mean()


def _subtract_class_means(rows: pd.DataFrame, metrics: list[str], keys: list[str]) -> pd.DataFrame:
    classes = _categorize_column(rows, "label").to_numpy()
    valid, invalid = (
        rows[classes == name].groupby(keys, observed=True, dropna=False)[metrics].mean()
        for name in ("valid", "invalid")
    )
    return (valid - invalid).dropna(how="all")


def _require_unique_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Raise ValueError rather than average two measurements of one text."""
    if "id" not in table:
        return table
    is_repeated = table.duplicated([name for name in ("id", "layer", "head") if name in table])
    if is_repeated.any():
        raise ValueError(
            f"the text {table['id'][is_repeated].tolist()[0]!r} has several rows for one layer, as "
            "when two models' tables are joined; give each its own value in a `model` column"
        )
    return table


def _categorize_column(table: pd.DataFrame, column: str) -> pd.Series:
    """Return each row's legend label. A column of many distinct numbers is binned by quartile."""
    values = table[require_column(table.columns, column)]
    if column == "label":
        names = {value: name for value, name, _ in CLASSES} | {None: "unlabelled"}
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        classes = [names[parse_label(value)] for value in distinct]
        return pd.Series(pd.Categorical(classes, list(_CLASS_COLORS))[codes])
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > _MAX_CURVES:
        values = pd.Series(pd.qcut(values, 4, precision=2, duplicates="drop"))
    codes, distinct = pd.factorize(values, sort=True, use_na_sentinel=False)
    labels = [_format_category(column, value) for value in distinct]
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(labels)))


def _format_category(column: str, value: object) -> str:
    if isinstance(value, str):
        return value
    return f"no {column}" if is_missing(value) else f"{column} {value}"
