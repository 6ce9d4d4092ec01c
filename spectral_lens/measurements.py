"""Measurements in their three forms: arrays by metric, the long table and the feature matrix."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float

from spectral_lens.config import check_layer
from spectral_lens.data.corpus import Corpus
from spectral_lens.data.grading import select_graded
from spectral_lens.data.source_tables import find_column, require_column
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, BadTextError, ParameterError, ShortTextError
from spectral_lens.identifiers import LOGITS_LAYER, Feature
from spectral_lens.metrics import METRICS, MetricSelection, expand_metric_families, is_confidence
from spectral_lens.provenance import Provenance, read_provenance, serialize_skipped, set_metadata
from spectral_lens.storage.tables import INTEGER_COLUMNS

_TOKEN_COUNT_COLUMNS = ("n_tokens", "n_prompt")
_NON_FEATURE_COLUMNS = {"id", "hfer_error", "ill_conditioned", "group", "author", *INTEGER_COLUMNS}
_LONG_CELL_LENGTH = 200  # characters, above which a cell is stored once and not on every row

_LayerAndHead = tuple[int, int | None]


@dataclass(frozen=True)
class Measurements:
    """The results for the texts that could be measured, in input order.

    Attributes:
        texts: One row per text, indexed by its position in the input. It has `n_tokens` and
            `n_prompt`, and `join_input_columns` adds the input's columns.
        values: For each metric, a `[text, layer, head]` array, with one head if it is per layer.
            A confidence feature has one layer too, and a table repeats it on all a text's rows.
        extras: The arrays of additional reducers, with texts on the first axis.
        skipped: The errors of the other texts.
    """

    texts: pd.DataFrame
    values: dict[str, Float[np.ndarray, "text layer head"]]
    extras: dict[str, Float[np.ndarray, "text ..."]]
    skipped: Sequence[BadTextError] = ()

    @staticmethod
    def create_empty(skipped: Sequence[BadTextError] = ()) -> "Measurements":
        texts = pd.DataFrame(columns=list(_TOKEN_COUNT_COLUMNS), dtype=int)
        return Measurements(texts, {}, {}, skipped)

    @staticmethod
    def from_shards(
        shards: Sequence["Measurements"], skipped: Sequence[BadTextError]
    ) -> "Measurements":
        """Concatenate consecutive `shards`, none of which is empty."""
        if not shards:
            return Measurements.create_empty(skipped)
        return Measurements(
            texts=pd.concat([shard.texts for shard in shards]),
            values=_concatenate_arrays([shard.values for shard in shards]),
            extras=_concatenate_arrays([shard.extras for shard in shards]),
            skipped=skipped,
        )

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Measurements":
        """Deserialize a checkpoint from `to_arrays`."""

        def select_arrays(prefix: str) -> dict[str, np.ndarray]:
            names = [name for name in arrays if name.startswith(prefix)]
            return {name.removeprefix(prefix): arrays[name] for name in names}

        skipped = [
            ShortTextError(id, reason) if is_short else BadTextError(id, reason)
            for id, reason, is_short in json.loads(arrays["skipped"].item())
        ]
        counts = {name: arrays[name] for name in _TOKEN_COUNT_COLUMNS}
        texts = pd.DataFrame(counts, index=arrays["position"])
        return Measurements(texts, select_arrays("values."), select_arrays("extras."), skipped)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize as a checkpoint, without the input's columns."""
        skipped = [
            [error.id, error.reason, isinstance(error, ShortTextError)] for error in self.skipped
        ]
        return {
            "position": self.texts.index.to_numpy(int),
            "skipped": np.array(json.dumps(skipped)),
            **{name: self.texts[name].to_numpy(int) for name in _TOKEN_COUNT_COLUMNS},
            **{f"values.{name}": array for name, array in self.values.items()},
            **{f"extras.{name}": array for name, array in self.extras.items()},
        }

    def join_input_columns(self, corpus: Corpus) -> "Measurements":
        """Add the passthrough columns of `corpus`, and each text's size and hash, to `texts`."""
        rows = corpus.select_rows(self.texts.index.to_numpy())
        passthrough = rows.passthrough_columns
        columns = [passthrough.pop("id"), self.texts["n_tokens"], passthrough]
        if corpus.has_prompts:
            columns.append(self.texts["n_prompt"])
        text_metadata = rows.compute_text_metadata()
        columns.append(text_metadata.drop(columns=passthrough.columns, errors="ignore"))
        return replace(self, texts=register_inputs(pd.concat(columns, axis=1), corpus))

    def to_table(self, provenance: Provenance) -> pd.DataFrame:
        """Build the table with one row per text and layer (and head)."""
        if conflicts := set(self.values) & {*self.texts, "layer", "head"}:
            raise ValueError(f"the metric {conflicts.pop()!r} has the name of another column")
        layers = np.array(provenance.layers or ())
        shapes = [values.shape for values in self.values.values()]
        shape = np.broadcast_shapes((len(layers), 1), *shapes)
        text_index, layer_index, head = rearrange(np.indices(shape), "index ... -> index (...)")
        text_rows = categorize_long_strings(self.texts).iloc[text_index].reset_index(drop=True)
        columns = {
            "id": text_rows.pop("id"),
            "n_tokens": text_rows.pop("n_tokens"),
            "layer": layers[layer_index],
        }
        if provenance.per_head:
            columns["head"] = head
        for name, values in self.values.items():
            columns[name] = np.broadcast_to(values, shape).flatten()
        table = pd.concat([pd.DataFrame(columns), text_rows], axis=1)
        set_metadata(table, **provenance.to_metadata(), skipped=serialize_skipped(self.skipped))
        return register_inputs(table, self.texts)


@dataclass(frozen=True)
class FeatureMatrix:
    """A matrix with one row per text, the names of its columns, and the per-text columns."""

    values: Float[np.ndarray, "text feature"]
    names: list[Feature]
    texts: pd.DataFrame

    @staticmethod
    def from_measurements(measurements: Measurements, provenance: Provenance) -> "FeatureMatrix":
        metrics = provenance.metrics or ()
        texts = measurements.texts.reset_index(drop=True)
        if not metrics:
            return FeatureMatrix(np.empty((len(texts), 0)), [], texts)
        n_heads = max(values.shape[-1] for values in measurements.values.values())
        heads = range(n_heads) if provenance.per_head else [None]
        locations = tuple(product(provenance.layers or (), heads))
        names = [name for metric in metrics for name in _list_features(metric, locations)]
        blocks = [measurements.values[metric].reshape(len(texts), -1) for metric in metrics]
        return FeatureMatrix(np.hstack(blocks), names, texts)

    @staticmethod
    def from_table(
        table: pd.DataFrame, metrics: MetricSelection | None = None, widen: bool = True
    ) -> "FeatureMatrix":
        """Pivot a table that has one row per text and layer (and head).

        The values are float64, unless `widen` is false and every metric column is float32.
        """
        texts = extract_text_rows(table)
        text_index, ids = pd.factorize(table["id"])
        location_index, locations = _index_locations(table)
        is_duplicate = pd.Index(text_index * len(locations) + location_index).duplicated()
        if is_duplicate.any():
            id = ids[text_index[is_duplicate.argmax()]]
            location = "layer" if locations[0][1] is None else "layer and head"
            raise ValueError(f"the id {id!r} has two rows for one {location}")

        requested = _get_metric_names(metrics) if metrics else _infer_metric_columns(table, texts)
        columns = [require_column(table.columns, name) for name in requested]
        features_by_column = {
            column: _list_features(_normalize_metric_name(column), locations) for column in columns
        }
        names = [name for features in features_by_column.values() for name in features]
        is_float32 = not widen and all(table[column].dtype == np.float32 for column in columns)
        values = np.full((len(ids), len(names)), np.nan, np.float32 if is_float32 else np.float64)
        start = 0
        for column, features in features_by_column.items():
            offset = 0 if is_confidence(features[0].metric) else location_index
            values[text_index, start + offset] = _get_numeric_column(table, column)
            start += len(features)
        return FeatureMatrix(values, names, texts.drop(columns=columns, errors="ignore"))

    def get_columns(self, names: Sequence[Feature]) -> Float[np.ndarray, "text feature"]:
        """Return the columns `names`, which must be present and finite."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        if missing := [name for name in names if name not in index_by_name]:
            raise ValueError(f"the table has no {missing[0]}")
        values = self.values[:, [index_by_name[name] for name in names]]
        if len(non_finite := np.argwhere(~np.isfinite(values))):
            row, column = non_finite[0]
            raise ValueError(f"text {self.texts['id'][row]!r} has no finite {names[column]}")
        return values

    def select_layers(self, layers: Iterable[int]) -> "FeatureMatrix":
        """Select the features of `layers`, and the confidence features, which have no layer."""
        available = sorted({name.layer for name in self.names} - {LOGITS_LAYER})
        selected = {LOGITS_LAYER, *(check_layer(layer, available) for layer in layers if available)}
        indices = [index for index, name in enumerate(self.names) if name.layer in selected]
        return self._select_indices(indices)

    def drop_ungraded(self, label: str) -> tuple["FeatureMatrix", list[str]]:
        """Drop the texts that could not be graded, and return a note that counts them."""
        is_graded, notes = select_graded(self.texts, label)
        if is_graded.all():
            return self, notes
        texts = self.texts[is_graded].reset_index(drop=True)
        return FeatureMatrix(self.values[is_graded], self.names, texts), notes

    def drop_unusable(self) -> tuple["FeatureMatrix", list[str]]:
        """Drop the constant and the non-finite features, and return a note on each kind."""
        is_finite = np.isfinite(self.values).all(0)
        is_constant = is_finite & (self.values == self.values[0]).all(0)
        notes = []
        for reason, mask in (
            ("NaN or missing values", ~is_finite),
            ("a constant value", is_constant),
        ):
            if count := mask.sum():
                examples = ", ".join(str(self.names[index]) for index in np.flatnonzero(mask)[:5])
                ellipsis = ", ..." if count > 5 else ""
                notes.append(f"Left out {count} feature(s) with {reason}: {examples}{ellipsis}.")
        indices = np.flatnonzero(is_finite & ~is_constant).tolist()
        if not indices:
            raise ValueError(f"no feature can be used. {' '.join(notes)}")
        return self._select_indices(indices), notes

    def _select_indices(self, indices: Sequence[int]) -> "FeatureMatrix":
        if len(indices) == len(self.names):
            return self
        names = [self.names[index] for index in indices]
        return FeatureMatrix(self.values[:, indices], names, self.texts)


def categorize_long_strings(texts: pd.DataFrame) -> pd.DataFrame:
    """Make columns of long strings categorical, so that repeating a row does not copy them."""
    long_columns = [
        name
        for name, cells in texts.items()
        if name != "id"
        and any(isinstance(cell, str) and len(cell) > _LONG_CELL_LENGTH for cell in cells.tolist())
    ]
    return texts.astype(dict.fromkeys(long_columns, "category"))


def extract_text_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return one row per text, with the columns that are constant within each text."""
    for name in ("id", "n_tokens", "layer"):
        require_column(table.columns, name, "; is this a table from `spectral-lens analyze`?")
        if table[name].hasnans or table.empty:
            raise ValueError(f"the table's {name!r} column has missing values, or no rows")
    text_index = pd.factorize(table["id"])[0]
    first_rows = np.unique(text_index, return_index=True)[1]
    first_row_by_row = first_rows[text_index]
    per_row_columns = {*_get_known_metrics(table), "layer", "head", "ill_conditioned"}
    text_columns = [
        name
        for name in table
        if name not in per_row_columns and _is_constant_per_text(table[name], first_row_by_row)
    ]
    if "n_tokens" not in text_columns:
        raise ValueError("n_tokens differs between the rows of one id")
    texts = table.iloc[first_rows][text_columns].reset_index(drop=True)
    return texts.assign(n_tokens=_get_numeric_column(texts, "n_tokens").astype(int))


def _concatenate_arrays(shards: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}


@lru_cache(maxsize=2 * len(METRICS))  # `Monitor.extend` needs the same names on every call
def _list_features(metric: str, locations: tuple[_LayerAndHead, ...]) -> tuple[Feature, ...]:
    if is_confidence(metric):
        return (Feature(metric, LOGITS_LAYER),)
    return tuple(Feature(metric, *location) for location in locations)


def _get_known_metrics(table: pd.DataFrame) -> set[str]:
    return {*METRICS, *(read_provenance(table).metrics or ())}


def _index_locations(table: pd.DataFrame) -> tuple[np.ndarray, tuple[_LayerAndHead, ...]]:
    """Return each row's index into the table's distinct (layer, head) pairs, and those pairs."""
    layers = _get_numeric_column(table, "layer")
    heads = _get_numeric_column(table, "head") if "head" in table else np.nan
    groups = pd.DataFrame({"layer": layers, "head": heads}).groupby(["layer", "head"], dropna=False)
    locations = tuple(
        (int(layer), None if np.isnan(head) else int(head)) for layer, head in groups.size().index
    )
    return groups.ngroup().to_numpy(), locations


def _get_metric_names(metrics: MetricSelection) -> list[str]:
    entries = expand_metric_families(metrics)
    return [entry if isinstance(entry, str) else entry.name for entry in entries]


def _normalize_metric_name(column: str) -> str:
    """Convert a built-in metric's name to lower case, and return any other name unchanged."""
    return str(column).lower() if str(column).lower() in METRICS else column


def _is_constant_per_text(column: pd.Series, first_row_by_row: np.ndarray) -> bool:
    try:
        codes = pd.factorize(column)[0]
    except TypeError:  # unhashable cells, such as lists
        return False
    return bool((codes == codes[first_row_by_row]).all())


def _infer_metric_columns(table: pd.DataFrame, texts: pd.DataFrame) -> list[str]:
    """List the feature columns. An unknown one that is constant per text may leak the label."""
    known_metrics = _get_known_metrics(table)
    numeric_columns = table.select_dtypes("number").columns
    layer_columns = {name for name in numeric_columns if name not in texts}
    columns = [
        name
        for name in table.columns
        if name not in _NON_FEATURE_COLUMNS
        and (_normalize_metric_name(name) in known_metrics or name in layer_columns)
        and name != find_column(table.columns, "label")
    ]
    # With a single layer every column is constant per text, and only fractions can be features.
    columns = columns or [name for name in numeric_columns if (table[name] % 1 > 0).any()]
    if not columns:
        raise ParameterError("no metric columns were found; name them with ", Argument("metrics"))
    return columns


def _get_numeric_column(table: pd.DataFrame, name: str) -> np.ndarray:
    try:
        return table[name].astype(float).to_numpy()
    except (ValueError, TypeError) as error:
        raise ValueError(f"the column {name!r} must hold numbers such as 0.25 ({error})") from None
