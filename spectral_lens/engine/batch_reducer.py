"""The protocol of the built-in reducers, which process a whole padded batch on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from spectral_lens.config import SolveOn
from spectral_lens.engine.reducer import (
    READER_ATTRIBUTES,
    LayerView,
    Output,
    Predictions,
    Reducer,
    State,
)
from spectral_lens.errors import BadTextError
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import copy_to_host, move_to_device, to_index_tensor


class BatchContext:
    """The texts of one batch, and their errors by index.

    Checks stay on the device until the next `copy_to_host`, so that they add no synchronization.

    Attributes:
        lengths: Each text's token count. The batch is padded to the largest, `length`.
        firsts: Each text's `Tokens.first`.
    """

    def __init__(self, texts: Sequence[Tokens], solve_on: SolveOn = "auto") -> None:
        self.texts = texts
        self.solve_on: SolveOn = solve_on
        self.lengths = np.array([len(text) for text in texts])
        self.firsts = np.array([text.first for text in texts])
        self.length = int(self.lengths.max())
        self.errors: dict[int, BadTextError] = {}
        self._checks: list[tuple[Tensor, str]] = []

    def mark_tokens(
        self, starts: Int[np.ndarray, " text"] | int, positions: range, device: torch.device
    ) -> Bool[Tensor, "text position"]:
        """Mark the `positions` that lie between each text's `starts` and its padding."""
        index = np.arange(positions.start, positions.stop)[:, None]
        return move_to_device(
            torch.from_numpy(((index >= starts) & (index < self.lengths)).T), device
        )

    def pad_responses(self, rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
        """Stack arrays whose last axis is a response's tokens, from the lowest `firsts` on."""
        offsets = self.firsts - self.firsts.min()
        shape = len(rows), *rows[0].shape[:-1], self.length - self.firsts.min()
        padded = np.zeros(shape, rows[0].dtype)
        for padded_row, row, offset in zip(padded, rows, offsets, strict=True):
            padded_row[..., offset : offset + row.shape[-1]] = row
        return move_to_device(torch.from_numpy(padded), device)

    def add_check(self, has_failed: Bool[Tensor, "*text"], reason: str) -> None:
        """Fail the marked texts for `reason`. A flag without a text axis fails the whole run."""
        self._checks.append((has_failed, reason))

    def check_finite(self, values: Float[Tensor, "text q"], start: int, description: str) -> None:
        """Fail each text that has NaN or inf in `values`, whose tokens begin at `start`."""
        is_token = self.mark_tokens(0, range(start, start + values.shape[1]), values.device)
        reason = f"non-finite {description} (NaN or inf), as from float16 overflow; try float32"
        self.add_check((is_token & ~values.isfinite()).any(1), reason)

    def record_error(self, index: int, reason: str) -> None:
        self.errors.setdefault(index, BadTextError(self.texts[index].id, reason))

    def copy_to_host(self, *tensors: Tensor) -> list[Tensor]:
        """Copy `tensors`, and update `errors`, in one transfer."""
        checks, self._checks = self._checks, []
        copies = copy_to_host([*tensors, *(flags for flags, _ in checks)])
        for flags, (_, reason) in zip(copies[len(tensors) :], checks, strict=True):
            for index in np.flatnonzero(flags.numpy()).tolist():
                if not flags.ndim:
                    raise ValueError(reason)
                self.record_error(index, reason)
        return copies[: len(tensors)]

    def split_by_text(self, values: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Copy tensors whose first axis is the text to the host, and return each text's."""
        columns = map(torch.unbind, self.copy_to_host(*values.values()))
        return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class BatchView:
    """The `LayerView` of a whole batch. It includes padding, and may contain NaN or inf.

    `row_indices` gives each text's row in `pattern` and `values`, which a shared prefix has once.
    """

    context: BatchContext
    layer: int
    pattern: Float[Tensor, "row head q k"]
    signal: Float[Tensor, "text k d"]
    values: Float[Tensor, "row q head d_head"] | None
    row_indices: Sequence[int]

    @property
    def start(self) -> int:
        """The position of the chunk's first token."""
        return self.end - self.pattern.shape[-2]

    @property
    def end(self) -> int:
        return self.pattern.shape[-1]

    @property
    def is_last_chunk(self) -> bool:
        return self.end == self.context.length

    @property
    def shares_rows(self) -> bool:
        return list(self.row_indices) != list(range(len(self.pattern)))

    def expand_rows(self, tensor: Float[Tensor, "row ..."]) -> Float[Tensor, "text ..."]:
        return (
            tensor[to_index_tensor(tensor.device, self.row_indices)] if self.shares_rows else tensor
        )

    def get_text_view(self, index: int) -> LayerView:
        """Return the unpadded view of a text that has tokens in this chunk."""
        text, row = self.context.texts[index], self.row_indices[index]
        end = min(self.end, len(text))
        pattern = self.pattern[row, :, : end - self.start, :end]
        values = None if self.values is None else self.values[row, : end - self.start]
        return LayerView(text, self.layer, pattern, self.signal[index, :end], values)


class BatchReducer(Reducer[State, Output]):
    """A reducer with one mutable state for a batch, and no tensor operation for a single text."""

    def create_state(self, context: BatchContext) -> State:
        raise NotImplementedError

    def update_batch(self, state: State, view: BatchView) -> None:
        raise NotImplementedError

    def needs_another_pass(self, state: State, layer: int) -> bool:
        """Return, after the last chunk of `layer`, whether its chunks are needed again."""
        return False

    def finish_batch(
        self, state: State, context: BatchContext, predictions: Predictions | None
    ) -> Sequence[Output]:
        """Return each text's output. `predictions` has a text axis, and padding of NaN."""
        raise NotImplementedError


@dataclass
class _PerTextState:
    pending_texts: dict[int, list[int]]  # by layer
    states: dict[tuple[int, int], Any] = field(default_factory=dict)  # by text index and layer


class PerTextAdapter(BatchReducer[_PerTextState, Any]):
    """Runs a plain `Reducer` on each text. It never sees padding, NaN or inf."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        for name in "layers", *READER_ATTRIBUTES:
            setattr(self, name, getattr(reducer, name))

    def create_state(self, context: BatchContext) -> _PerTextState:
        return _PerTextState({layer: list(range(len(context.texts))) for layer in self.layers})

    def update_batch(self, state: _PerTextState, view: BatchView) -> None:
        context, layer, states = view.context, view.layer, state.states
        context.copy_to_host()
        for index in state.pending_texts[layer]:
            if context.lengths[index] > view.start and index not in context.errors:
                try:
                    previous = states.get((index, layer))
                    states[index, layer] = self._reducer.update(previous, view.get_text_view(index))
                except BadTextError as error:
                    context.errors[index] = error
        if view.is_last_chunk:
            indices = (i for i in state.pending_texts[layer] if i not in context.errors)
            state.pending_texts[layer] = [
                i for i in indices if self._reducer.again(states[i, layer])
            ]

    def needs_another_pass(self, state: _PerTextState, layer: int) -> bool:
        return bool(state.pending_texts[layer])

    def finish_batch(
        self, state: _PerTextState, context: BatchContext, predictions: Predictions | None
    ) -> list[Any]:
        fields = context.copy_to_host(*(vars(predictions).values() if predictions else ()))
        outputs = [None] * len(context.texts)
        for index, text in enumerate(context.texts):
            if index not in context.errors:
                states = [state.states.pop((index, layer)) for layer in self.layers]
                own = Predictions(*(f[index, : len(text) - 1] for f in fields)) if fields else None
                try:
                    outputs[index] = self._reducer.finish(text, states, own)
                except BadTextError as error:
                    context.errors[index] = error
        return outputs
