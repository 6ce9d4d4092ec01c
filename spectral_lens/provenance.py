"""A table's provenance, its storage as metadata, and the check that two are compatible."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from pydantic import (
    BaseModel,
    FiniteFloat,
    JsonValue,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from spectral_lens.config import AblationMode, AnalysisConfig, Dtype, Graph, Solver
from spectral_lens.errors import BadTextError

FORMAT_VERSION = 3
METADATA_KEY = "spectral_lens"

Metadata = dict[str, Any]
"""The JSON object in a table's `attrs`, as users see it and as it is stored."""

InputShape = Literal["text", "prompt", "chat"]

BosPolicy = Literal["default", "added", "removed"]
"""How `prepend_bos` changed the tokenizer's default."""

_SHAPE_DESCRIPTIONS: dict[InputShape, str] = {
    "text": "texts without prompts",
    "prompt": "texts joined to their prompts",
    "chat": "replies in the chat template",
}
_OPTIONAL_SETTINGS = re.compile(r"rope_parameters\.(?!(.*\.)?type$)|is_causal$")


class AblationRecord(BaseModel, frozen=True):
    """The arguments of `Lens.ablate`, with a hash of the reference texts if there were any."""

    mode: AblationMode | Literal["paired"]
    heads: tuple[tuple[int, int], ...]
    mlps: tuple[int, ...] | None = None
    positions: tuple[int, ...] | None = None
    reference: str | None = None

    @property
    def needs_whole_texts(self) -> bool:
        return self.mode == "paired" or min(self.positions or [0]) < 0


class FilterRecord(BaseModel, frozen=True):
    """The arguments of `Lens.filter_frequencies`. Only a control has a `control_seed`."""

    mode: Literal["filter"] = "filter"
    layers: tuple[int, ...]
    band: tuple[float, float]
    prompt_length: int
    scale: FiniteFloat | None = None
    include_sink: bool = False
    control_seed: NonNegativeInt | None = None


InterventionRecord = AblationRecord | FilterRecord


class Provenance(BaseModel, frozen=True):
    """The model, the analysis, the shape of the input and the interventions. None is unknown.

    docs/formats.md describes each field.
    """

    model: str | None = None
    revision: str | None = None
    commit: str | None = None
    weights_hash: str | None = None
    fingerprint: str | None = None
    tokenizer_hash: str | None = None
    settings: dict[str, JsonValue] | None = None
    dtype: Dtype | None = None
    n_heads: int | None = None
    centred: bool | None = None
    processed: bool | None = None

    graph: Graph | None = None
    solver: Solver | None = None
    chat: bool | None = None
    per_head: bool | None = None
    layers: tuple[int, ...] | None = None
    metrics: tuple[str, ...] | None = None

    shapes: tuple[InputShape, ...] | None = None
    prepend_bos: BosPolicy | None = None
    chat_template: str | None = None
    closed_replies: bool | None = None

    ablated: tuple[InterventionRecord, ...] | None = None
    hooks: tuple[str, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_version_1_defaults(cls, fields: object) -> object:
        """Only format version 1 closed replies, and it left the BOS token to the tokenizer."""
        if isinstance(fields, Mapping) and fields.get("closed_replies"):
            return {"prepend_bos": "default", **fields}
        return fields

    @staticmethod
    def from_config(config: AnalysisConfig) -> "Provenance":
        return Provenance(
            graph=config.graph,
            solver=config.solver,
            chat=config.chat,
            per_head=config.per_head,
            layers=config.layers,
            metrics=config.metric_names,
        )

    @staticmethod
    def from_metadata(metadata: Mapping[str, object]) -> "Provenance":
        """Parse stored `metadata` of any format version."""
        if metadata.get("format_version") == 1 and "model" in metadata:
            metadata = {"closed_replies": True, **metadata}
        return Provenance.model_validate(metadata)

    def to_metadata(self) -> dict[str, JsonValue]:
        """Serialize the known fields as JSON types."""
        return self.model_dump(mode="json", exclude_none=True)

    def __or__(self, other: "Provenance") -> "Provenance":
        """Merge the known fields of both, preferring those of `other`."""
        return self.model_copy(update={name: value for name, value in other if value is not None})

    @property
    def uses_chat(self) -> bool:
        return bool(self.chat) or "chat" in (self.shapes or ())

    def check_compatible(self, actual: "Provenance", *, with_graph: bool) -> list[str]:
        """Raise unless a verifier fitted with this provenance can score features from `actual`.

        `with_graph` is whether the features depend on the graph's options, as the diagnostics do.

        Returns:
            The fields that are unknown on either side, and so could not be compared.
        """
        _check_weights(self, actual)
        _check_input(self, actual)
        unknown = []
        for name, expected_value, actual_value in _list_field_pairs(self, actual, with_graph):
            if expected_value is None or actual_value is None:
                unknown.append(name)
            elif expected_value != actual_value:
                raise ValueError(
                    f"this verifier was fitted with {name} {expected_value}, not {actual_value}"
                )
        if len({self.tokenizer_hash, actual.tokenizer_hash} - {None}) > 1:
            raise ValueError(
                f"this verifier is for the model {self.model}, and was fitted with another "
                "tokenizer: the vocabulary, merges, normalizer, special tokens or BOS policy differ"
            )
        for name in "model", "weights_hash", "tokenizer_hash", "settings", "shapes":
            if getattr(self, name) is None or getattr(actual, name) is None:
                unknown.append(name)
        if self.hooks != () or actual.hooks != ():  # the effect of a hook is never known
            unknown.append("hooks")
        return unknown


def get_metadata(table: pd.DataFrame) -> Metadata:
    """Return the metadata of `table`, which is empty for a table from another program."""
    return table.attrs.get(METADATA_KEY, {})


def set_metadata(table: pd.DataFrame, **fields: object) -> pd.DataFrame:
    """Add `fields` to the metadata of `table`, in place."""
    table.attrs[METADATA_KEY] = {"format_version": FORMAT_VERSION} | get_metadata(table) | fields
    return table


def read_provenance(table: pd.DataFrame) -> Provenance:
    try:
        return Provenance.from_metadata(get_metadata(table))
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise ValueError(f"the table's metadata is damaged at {field}") from None


def serialize_skipped(skipped: Iterable[BadTextError]) -> list[Metadata]:
    return [{"id": error.id, "reason": error.reason} for error in skipped]


def compute_cache_key(*parts: object) -> str:
    """Hash JSON values, arrays and frames by content, and any other object by its `repr`."""

    def encode_value(value: object) -> object:
        if isinstance(value, pd.DataFrame):
            frame = cast(pd.DataFrame, value)
            return [frame.index.tolist(), frame.to_dict("list")]
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)

    hasher = hashlib.sha256()
    for chunk in json.JSONEncoder(default=encode_value, sort_keys=True).iterencode(parts):
        hasher.update(chunk.encode())
    return hasher.hexdigest()[:32]


def _check_weights(expected: Provenance, actual: Provenance) -> None:
    if expected.model is None or actual.model is None:
        return
    hashes = expected.weights_hash, actual.weights_hash
    if not all(hashes):
        hashes = expected.fingerprint, actual.fingerprint
    is_same = all(hashes) and hashes[0] == hashes[1]
    # A cast may round the weights, so between dtypes unequal hashes prove nothing.
    if not is_same and not (all(hashes) and expected.dtype == actual.dtype):
        revisions = None, actual.revision or "main", actual.commit
        is_same = expected.model == actual.model and expected.revision in revisions
    if not is_same:
        expected_name, actual_name = _format_model(expected), _format_model(actual)
        other = "other weights" if expected_name == actual_name else actual_name
        raise ValueError(f"this verifier is for the model {expected_name}, not for {other}")


def _format_model(provenance: Provenance) -> str:
    revision = provenance.commit or provenance.revision
    return f"{provenance.model} at revision {revision}" if revision else str(provenance.model)


def _check_input(expected: Provenance, actual: Provenance) -> None:
    for shape in actual.shapes or ():
        if expected.shapes is not None and shape not in expected.shapes:
            fitted_on = " and ".join(_SHAPE_DESCRIPTIONS[shape] for shape in expected.shapes)
            raise ValueError(
                f"this verifier was fitted on {fitted_on}, not on {_SHAPE_DESCRIPTIONS[shape]}"
            )
    uses_chat = expected.uses_chat or actual.uses_chat
    if uses_chat and {expected.closed_replies, actual.closed_replies} == {True, False}:
        raise ValueError(
            "format version 1 read a chat reply as its template rewrites and closes it, and "
            "replies are now read as they are, so the two cannot be compared; analyse the "
            "labelled texts again, and calibrate on those"
        )


def _list_field_pairs(
    expected: Provenance, actual: Provenance, with_graph: bool
) -> Iterator[tuple[str, object, object]]:
    """Yield the name and both values of each field that must be equal."""
    names = ["dtype", "centred", "processed", "prepend_bos"]
    if with_graph:
        names.append("graph")
    if expected.uses_chat and actual.uses_chat:
        names.append("chat_template")
    if expected.shapes is None or actual.shapes is None:  # known shapes are more specific
        yield "chat", _get_chat_flag(expected), _get_chat_flag(actual)
    for name in names:
        yield name, getattr(expected, name), getattr(actual, name)

    if expected.settings and actual.settings:
        for name in expected.settings | actual.settings:
            expected_value, actual_value = expected.settings.get(name), actual.settings.get(name)
            # Versions of transformers add and drop settings, so an absent one is no difference,
            # unless it is one that a configuration has only when it is in use.
            is_in_both = name in expected.settings and name in actual.settings
            if expected_value != actual_value and (is_in_both or _OPTIONAL_SETTINGS.search(name)):
                yield name, str(expected_value), str(actual_value)

    yield "ablated heads", _list_ablated_heads(expected), _list_ablated_heads(actual)
    for first, second in zip(expected.ablated or (), actual.ablated or (), strict=False):
        if isinstance(first, FilterRecord) or isinstance(second, FilterRecord):
            yield "the frequency filter", first, second
            continue
        yield "ablated MLPs", first.mlps or (), second.mlps or ()
        yield "ablated positions", first.positions or "all", second.positions or "all"
        if first.mode != "zero":
            yield "the reference texts", first.reference, second.reference


def _get_chat_flag(provenance: Provenance) -> bool | None:
    return None if provenance.chat is None else provenance.uses_chat


def _list_ablated_heads(provenance: Provenance) -> list[tuple[str, list[tuple[int, int]]]] | None:
    if provenance.ablated is None:
        return None
    return [
        (record.mode, [] if record.mode == "filter" else sorted(record.heads))
        for record in provenance.ablated
    ]
