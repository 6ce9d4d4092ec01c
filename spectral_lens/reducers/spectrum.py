"""Reducers that need a layer's full attention pattern at once, such as that of `Lens.spectrum`."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import Graph
from spectral_lens.engine.batching import FLOAT_BYTES
from spectral_lens.engine.reducer import LayerView, Output, Predictions, Reducer
from spectral_lens.model.tokenization import TextTokenizer, Tokens
from spectral_lens.reducers.diagnostics import check_graph_size
from spectral_lens.spectral.decomposition import Spectrum, spectrum
from spectral_lens.spectral.graph import select_head_signal

LayerResult = TypeVar("LayerResult")

_COPIES_PER_HEAD = 3  # the concatenated chunks, the symmetrized pattern, and a temporary
_DECOMPOSITION_COPIES = 12  # float32 matrices, enough for a solve in float64


@dataclass(frozen=True, repr=False)
class TextSpectrum(Spectrum):
    """A `Spectrum` with the tokens of its text.

    Attributes:
        tokens: The string of each of the graph's tokens.
        first_position: The position of the graph's first token, counted from the prompt's start.
        first_high_mode: The index of the lowest mode that `hfer` counts.
    """

    tokens: list[str]
    first_position: int
    first_high_mode: int


@dataclass
class _ChunkBuffer(Generic[LayerResult]):
    chunks: list[Float[Tensor, "head q n"]] = field(default_factory=list)
    results: list[LayerResult] = field(default_factory=list)


class FullPatternReducer(Reducer[_ChunkBuffer[LayerResult], Output]):
    """Concatenates the chunks of `heads` at each layer, and keeps what `reduce_layer` returns."""

    heads: list[int]

    def needs_layer(self, text: Tokens, layer: int) -> bool:
        return True

    def reduce_layer(self, view: LayerView) -> LayerResult:
        """Compute a layer's result. `view.pattern` has all rows of `heads`, in that order."""
        raise NotImplementedError

    def combine_layers(self, text: Tokens, results: list[LayerResult]) -> Output:
        """Compute the text's output from `results`, which are in the order of `layers`."""
        raise NotImplementedError

    def memory(self, text: Tokens) -> tuple[int, int]:
        matrix_bytes = FLOAT_BYTES * len(text) ** 2
        buffer_bytes = len(self.heads) * matrix_bytes
        return buffer_bytes, _COPIES_PER_HEAD * buffer_bytes + _DECOMPOSITION_COPIES * matrix_bytes

    def update(self, state: _ChunkBuffer | None, view: LayerView) -> _ChunkBuffer[LayerResult]:
        state = state or _ChunkBuffer()
        if not self.needs_layer(view.text, view.layer):
            return state
        state.chunks.append(F.pad(view.pattern[self.heads], (0, len(view.text) - len(view.signal))))
        if view.last:
            full_view = replace(view, pattern=torch.cat(state.chunks, 1))
            state.chunks.clear()
            state.results.append(self.reduce_layer(full_view))
        return state

    def finish(
        self, text: Tokens, states: list[_ChunkBuffer[LayerResult]], predictions: Predictions | None
    ) -> Output:
        return self.combine_layers(text, [result for state in states for result in state.results])


class SpectrumReducer(FullPatternReducer[Spectrum, TextSpectrum]):
    """Computes the spectrum of one head of `layer`, or of all its heads merged."""

    def __init__(
        self,
        layer: int,
        head: int | None,
        n_heads: int,
        graph: Graph,
        text_tokenizer: TextTokenizer,
    ) -> None:
        self.layers = [layer]
        self.heads = select_graph_heads(head, n_heads)
        self.signal_source = graph.source
        self._select_signal = partial(select_head_signal, graph=graph, head=head, n_heads=n_heads)
        self._graph = graph
        self._text_tokenizer = text_tokenizer

    def check(self, text: Tokens) -> None:
        check_graph_size(text, self._graph.get_first_position(text.start))

    def reduce_layer(self, view: LayerView) -> Spectrum:
        signal, start = self._select_signal(view.signal), view.text.start
        return spectrum(
            view.pattern, signal, graph=self._graph, merge_heads=True, response_start=start
        )

    def combine_layers(self, text: Tokens, results: list[Spectrum]) -> TextSpectrum:
        first_position = self._graph.get_first_position(text.start)
        return TextSpectrum(
            **vars(results[0]),
            tokens=self._text_tokenizer.get_token_labels(text.ids)[first_position:],
            first_position=first_position,
            first_high_mode=self._graph.get_cutoff_index(len(text) - first_position),
        )


def select_graph_heads(head: int | None, n_heads: int) -> list[int]:
    """Return the heads in the graph of `head`, where None means the layer's merged graph."""
    return list(range(n_heads)) if head is None else [head]
