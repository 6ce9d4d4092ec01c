"""The features that a sweep measures: built-in metrics, behaviours and the user's own."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from uuid import uuid4

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.causal.behaviors import (
    Behavior,
    LogitsFunction,
    ResidualReducer,
    check_differentiable,
    compute_behaviors,
)
from spectral_lens.config import AnalysisConfig, Graph, GraphName, resolve_metrics
from spectral_lens.engine.executor import ForwardPass
from spectral_lens.engine.reducer import Reducer
from spectral_lens.errors import Argument, ParameterError
from spectral_lens.identifiers import Feature, FeatureName
from spectral_lens.metrics import METRICS, Metric
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.reducers.baselines import LikelihoodReducer
from spectral_lens.reducers.registry import build_reducers

FeatureValues = Float[np.ndarray, "text feature"]

Features = FeatureName | tuple[Metric, int] | LogitsFunction | Sequence[object]
"""A feature's or behaviour's name, a `Metric` with its layer, a function, or a list of those."""

LOSS = Feature("loss", sys.maxsize)
"""The response's loss, whatever its answer and length. Its layer sorts after every block."""


@dataclass(frozen=True)
class Readout:
    """The features that are measured in a forward pass.

    Attributes:
        config: The graph, the chat option, and every metric that `features` may name.
        is_list: Whether the user passed a list, whose tables have the column `feature`.
    """

    config: AnalysisConfig
    features: Sequence[Feature]
    is_list: bool = False

    @staticmethod
    def from_features(
        adapter: ModelAdapter, names: Features, graph: GraphName | Graph, chat: bool
    ) -> "Readout":
        """Parse one feature or a list of them, or raise `ValueError`."""
        features, metrics = [], []
        is_list = isinstance(names, list | tuple) and not any(
            isinstance(n, Integral) for n in names
        )
        for name in names if is_list else [names]:  # pyright: ignore[reportGeneralTypeIssues]
            if behavior := Behavior.from_input(name, adapter):
                feature = behavior
            elif isinstance(name, tuple) and isinstance(metric := name[0], Metric):
                feature = adapter.check_feature(("energy", *name[1:]))._replace(metric=metric.name)
                metrics.append(metric)
            elif isinstance(name, Metric):
                raise ValueError(f"give the metric {name.name!r} a layer, as in (metric, 10)")
            else:
                feature = adapter.check_feature(name)
                metrics.append(feature.metric)
            features.append(feature)
        if not features or len(set(features)) < len(features):
            raise ParameterError(Argument("feature", [*map(str, features)]), " must be distinct")
        per_head = any(feature.head is not None for feature in features)
        config = AnalysisConfig.from_options(per_head, None, metrics or None, graph, chat=chat)
        return Readout(config, features, is_list).with_features(features)

    @property
    def names(self) -> str | list[str]:
        return [*map(str, self.features)] if self.is_list else str(self.features[0])

    @property
    def behaviors(self) -> list[Behavior]:
        return [feature for feature in self.features if isinstance(feature, Behavior)]

    def get_checkpoint_key(self) -> str:
        """Return its `repr` or, if it runs the user's code, a key that is never reused."""
        is_custom = any(metric.name not in METRICS for metric in self.config.metrics)
        return uuid4().hex if is_custom or any(b.function for b in self.behaviors) else repr(self)

    def with_diagnostics(self, layers: Sequence[int]) -> "Readout":
        """Return the readout of its behaviours, and of its metrics and all diagnostics by layer."""
        metrics = resolve_metrics(["diagnostics", *self.config.metrics], self.config.solver)
        features = [Feature(metric.name, layer) for metric in metrics for layer in layers]
        readout = replace(self, config=replace(self.config, metrics=metrics))
        return readout.with_features([*features, *self.behaviors])

    def join_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Concatenate one table for each feature."""
        if not self.is_list:
            return tables[0]
        joined = pd.concat(tables, keys=[*map(str, self.features)], names=["feature"])
        return joined.reset_index("feature").reset_index(drop=True)

    def with_features(self, features: Sequence[Feature]) -> "Readout":
        """Return the readout of only `features`, whose metrics must be in `config`."""
        return replace(self, config=self._restrict_config(features), features=features)

    def build_reducers(self, adapter: ModelAdapter) -> list[Reducer]:
        return [reducer for reducer, _ in self._pair_reducers(adapter)]

    def measure_features(self, forward_pass: ForwardPass) -> Float[Tensor, "text feature"]:
        """Run `forward_pass`, which must have this readout's reducers."""
        adapter = forward_pass.planner.adapter
        texts, outputs = zip(*forward_pass.run(), strict=True)
        columns: dict[Feature, Tensor] = {}
        by_reducer = zip(*outputs, strict=True)
        for (reducer, features), rows in zip(self._pair_reducers(adapter), by_reducer, strict=True):
            if isinstance(reducer, ResidualReducer):
                values = compute_behaviors(self.behaviors, adapter, texts, rows)
                columns.update(zip(features, values.T, strict=True))
                continue
            values = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
            for feature in features:
                if feature == LOSS:
                    columns[feature] = -values["logprob"]
                elif feature.metric in values:
                    layer_index = list(reducer.layers).index(feature.layer)
                    columns[feature] = values[feature.metric][:, layer_index, feature.head or 0]
                    if torch.is_grad_enabled() and feature.metric not in METRICS:
                        check_differentiable(feature, columns[feature])
        return torch.stack([columns[feature].double() for feature in self.features], 1)

    def get_columns(self, values: FeatureValues, features: Sequence[Feature]) -> FeatureValues:
        """Copy the columns of `features` from the `values` that this readout measured."""
        return values[:, [self.features.index(feature) for feature in features]]

    def _restrict_config(self, features: Sequence[Feature]) -> AnalysisConfig:
        names = {feature.metric for feature in features}
        return replace(
            self.config,
            per_head=any(feature.head is not None for feature in features),
            metrics=tuple(metric for metric in self.config.metrics if metric.name in names),
            layers=tuple(sorted({feature.layer for feature in features if feature != LOSS})),
        )

    def _pair_reducers(self, adapter: ModelAdapter) -> list[tuple[Reducer, Sequence[Feature]]]:
        """Build the reducers, each with the features that it may compute."""
        pairs: list[tuple[Reducer, Sequence[Feature]]] = []
        metrics = [feature for feature in self.features if feature not in (LOSS, *self.behaviors)]
        for per_head in False, True:
            if features := [f for f in metrics if (f.head is not None) == per_head]:
                reducers = build_reducers(self._restrict_config(features), adapter.n_heads)
                pairs += [(reducer, features) for reducer in reducers]
        if LOSS in self.features:
            pairs.append((LikelihoodReducer(), [LOSS]))
        if self.behaviors:
            pairs.append((ResidualReducer(self.behaviors, adapter), self.behaviors))
        return pairs
