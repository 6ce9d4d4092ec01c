"""A feature on each prefix of a text. A prefix's pattern is a leading principal submatrix."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from spectral_lens.engine.executor import ExecutionPlan
from spectral_lens.engine.reducer import LayerView
from spectral_lens.errors import ShortTextError
from spectral_lens.explain.attribution import FeatureEvaluator
from spectral_lens.explain.results import ExplanationRequest, Trajectory
from spectral_lens.model.tokenization import TextTokenizer, Tokens
from spectral_lens.provenance import set_metadata
from spectral_lens.reducers.spectrum import FullPatternReducer, select_graph_heads
from spectral_lens.runner.context import RunContext
from spectral_lens.spectral.graph import select_head_signal

PrefixUnit = Literal["token", "line"]


def compute_trajectory(
    plan: ExecutionPlan,
    request: ExplanationRequest,
    text_tokenizer: TextTokenizer,
    by: PrefixUnit,
    run: RunContext,
) -> Trajectory:
    """Measure each prefix of the single text in `plan`."""
    (text,) = plan.texts
    adapter = plan.planner.adapter
    feature = request.feature
    evaluator = FeatureEvaluator(feature, request.graph)
    evaluator.check_text(text)
    rows = _list_line_prefixes(text) if by == "line" else _list_token_prefixes(text, text_tokenizer)
    rows = rows[rows["n_tokens"] >= _find_min_prefix_length(text, evaluator)]
    lengths = rows["n_tokens"].to_numpy()

    values: list[float] = []
    # Above LongRoPE's threshold every token's rotation changes, so each side has its own pass.
    is_short = lengths <= adapter.rope_threshold
    with run.show_progress("Measuring prefixes", len(lengths)):
        for side in filter(len, [lengths[is_short], lengths[~is_short]]):
            reducer = _PrefixReducer(request, adapter.n_heads, evaluator, side.tolist(), run)
            planner = replace(plan.planner, reducers=[reducer])
            longest = text.prefix(side[-1])
            planner.check_text(longest)
            ((_, (side_values,)),) = ExecutionPlan(planner, [longest]).run()
            values += side_values
    rows = rows.assign(**{feature.metric: values}).reset_index(drop=True)
    trajectory = Trajectory(rows)  # pyright: ignore[reportCallIssue]
    set_metadata(trajectory, **request.build_metadata())
    return trajectory


class _PrefixReducer(FullPatternReducer[list[float], list[float]]):
    def __init__(
        self,
        request: ExplanationRequest,
        n_heads: int,
        evaluator: FeatureEvaluator,
        lengths: list[int],
        run: RunContext,
    ) -> None:
        self.layers = [request.feature.layer]
        self.heads = select_graph_heads(request.feature.head, n_heads)
        self.signal_source = evaluator.signal_source
        head = request.feature.head if self.signal_source == request.graph.source else None
        self._select_signal = partial(
            select_head_signal, graph=request.graph, head=head, n_heads=n_heads
        )
        self._evaluator = evaluator
        self._lengths = lengths
        self._run = run

    def reduce_layer(self, view: LayerView) -> list[float]:
        view = replace(view, signal=self._select_signal(view.signal))
        values = self._evaluator.evaluate_prefixes(view, self._lengths)
        return list(map(float, self._run.track_progress(values)))

    def combine_layers(self, text: Tokens, results: list[list[float]]) -> list[float]:
        return results[0]


def _find_min_prefix_length(text: Tokens, evaluator: FeatureEvaluator) -> int:
    """Return the length of the shortest measurable prefix that extends past the prompt."""
    for n in range(text.first + 1, len(text)):
        try:
            evaluator.check_text(text.prefix(n))
        except ShortTextError:
            continue
        return n
    return len(text)


def _list_token_prefixes(text: Tokens, text_tokenizer: TextTokenizer) -> pd.DataFrame:
    positions = np.arange(len(text))
    tokens = text_tokenizer.get_token_labels(text.ids)
    return pd.DataFrame({"n_tokens": positions + 1, "position": positions, "token": tokens})


def _list_line_prefixes(text: Tokens) -> pd.DataFrame:
    """End each line's prefix at its last visible token, and the last line's at the text's end."""
    if text.spans is None:
        raise ValueError("lines need the tokens' characters; pass tokenizer= to Lens")
    ends = {}
    tokens = zip(text.lines().tolist(), text.pieces(), strict=True)
    is_visible = False
    for position, (line, token_string) in enumerate(tokens, text.first):
        if token_string:  # an empty string continues a multi-byte character
            is_visible = bool(token_string.strip())
        if is_visible:
            ends[line] = position + 1
    ends[max(ends, default=0)] = len(text)
    lines = text.text.split("\n")
    texts = [lines[line].removesuffix("\r") for line in ends]
    return pd.DataFrame({"n_tokens": list(ends.values()), "line": list(ends), "text": texts})
