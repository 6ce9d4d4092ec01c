"""Builds the reducers for an analysis, and collects their results into `Measurements`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from itertools import islice

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spectral_lens.config import AnalysisConfig
from spectral_lens.engine.dispatch import TextResult
from spectral_lens.engine.reducer import READER_ATTRIBUTES, LayerView, Predictions, Reducer
from spectral_lens.errors import BadTextError
from spectral_lens.measurements import Measurements
from spectral_lens.metrics import Metric, MetricFamily
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.confidence import ConfidenceReducer
from spectral_lens.reducers.diagnostics import DiagnosticsReducer
from spectral_lens.reducers.moments import MomentsReducer
from spectral_lens.reducers.routing import RouterEntropyReducer
from spectral_lens.spectral.graph import upcast_for_solver

_ReducerFactory = Callable[[Sequence[Metric], AnalysisConfig, int], Reducer]
_REDUCER_FACTORIES: dict[MetricFamily, _ReducerFactory] = {
    "diagnostics": DiagnosticsReducer,
    "eigenvalues": DiagnosticsReducer,
    "moments": MomentsReducer,
    "gated": MomentsReducer,
    "confidence": lambda metrics, _config, _n_heads: ConfidenceReducer(metrics),
    "routing": lambda _metrics, config, n_heads: RouterEntropyReducer(config, n_heads),
}
_BLOCK_SIZE = 256  # results that are stacked at once, which frees the tensors that they view
_AUXILIARY_COLUMNS = ("hfer_error", "ill_conditioned")  # added by a reducer without a request


def build_reducers(config: AnalysisConfig, n_heads: int) -> list[Reducer]:
    """Build reducers that return `[layer, head]` tensors. `config.layers` must be resolved."""
    groups: dict[_ReducerFactory, list[Metric]] = defaultdict(list)
    custom_reducers = []
    for metric in config.metrics:
        if isinstance(metric.reducer, Reducer):
            reducer = CustomMetricReducer(metric.name, metric.reducer, config, n_heads)
            custom_reducers.append(reducer)
        else:
            groups[_REDUCER_FACTORIES[metric.reducer]].append(metric)
    built_in = [factory(metrics, config, n_heads) for factory, metrics in groups.items()]
    return built_in + custom_reducers


def collect_measurements(
    results: Iterable[TextResult], metrics: Sequence[str], skipped: Sequence[BadTextError] = ()
) -> Measurements:
    """Stack the named tensors of `results` in input order. Names not in `metrics` become extras."""
    counts, blocks, results = {}, [], iter(results)
    while block := list(islice(results, _BLOCK_SIZE)):
        counts |= {t.position: {"n_tokens": len(t), "n_prompt": t.start} for t, _ in block}
        rows = [
            {name: x for output in outputs for name, x in output.items()} for _, outputs in block
        ]
        blocks.append({name: torch.stack([row[name] for row in rows]) for name in rows[0]})
    if not blocks:
        return Measurements.create_empty(skipped)
    positions, order = sorted(counts), np.argsort(list(counts))
    arrays = {
        name: torch.cat([block.pop(name) for block in blocks]).numpy(force=True)[order]
        for name in list(blocks[0])
    }
    values = {name: arrays.pop(name) for name in (*metrics, *_AUXILIARY_COLUMNS) if name in arrays}
    texts = pd.DataFrame([counts[position] for position in positions], positions)
    return Measurements(texts, values, arrays, skipped)


class CustomMetricReducer(Reducer[object, dict[str, Tensor]]):
    """Runs a user's reducer on `config.layers`. Unless `config.per_head`, heads are averaged."""

    def __init__(self, name: str, reducer: Reducer, config: AnalysisConfig, n_heads: int) -> None:
        self._name = name
        self._per_head = config.per_head
        self._n_heads = n_heads
        self._inner = copy(reducer)
        self._inner.layers = self.layers = config.layers or ()
        for attribute in READER_ATTRIBUTES:
            setattr(self, attribute, getattr(reducer, attribute))

    def check(self, text: Tokens) -> None:
        self._inner.check(text)

    def update(self, state: object, view: LayerView) -> object:
        return self._inner.update(state, view)

    def again(self, state: object) -> bool:
        return self._inner.again(state)

    def memory(self, text: Tokens) -> tuple[int, int]:
        return self._inner.memory(text)

    def finish(
        self, text: Tokens, states: list[object], predictions: Predictions | None
    ) -> dict[str, Tensor]:
        output = self._inner.finish(text, states, predictions)
        rows = [upcast_for_solver(torch.as_tensor(row)).cpu().reshape(-1) for row in output]
        sizes = {len(row) for row in rows}
        valid_sizes = {self._n_heads} if self._per_head else {1, self._n_heads}
        if len(rows) != len(self.layers) or not sizes <= valid_sizes:
            entry = "a value for each head" if self._per_head else "a number, or one for each head,"
            raise ValueError(
                f"the reducer of {self._name!r} must give {entry} at each layer; got {len(rows)} "
                f"entries of sizes {sorted(sizes)} for {len(self.layers)} layers"
            )
        values = torch.stack(rows)
        if not values.isfinite().all():
            raise BadTextError(text.id, f"its {self._name} is not finite")
        return {self._name: values if self._per_head else values.mean(1, keepdim=True)}
