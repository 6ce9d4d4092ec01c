"""Filters on the graph frequencies of the residual stream, within the prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import Graph, get_mode_index
from spectral_lens.engine.padding import resolve_mask
from spectral_lens.errors import Argument, BadTextError, ParameterError
from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_RESID_POST, Hook, ModelAdapter
from spectral_lens.model.interventions import CallTracker, track_calls
from spectral_lens.model.tokenization import Tokens
from spectral_lens.provenance import FilterRecord
from spectral_lens.spectral.decomposition import average_within_ties, decompose_laplacian
from spectral_lens.spectral.graph import build_graph_signal, merge_heads, upcast_for_solver

# Set on a key-value cache, so that its copies have it too: the interventions on its prompt.
_CACHE_ATTRIBUTE = "spectral_lens_interventions"


def get_filtered_length(adapter: ModelAdapter) -> int:
    """Return the largest `prompt_length` of the active filters, or 0 if there is none."""
    filters = (record for record in adapter.state.ablations if isinstance(record, FilterRecord))
    return max((record.prompt_length for record in filters), default=0)


def check_filtered_text(text: Tokens, prompt_length: int, needs_predictions: bool) -> None:
    """Raise `BadTextError` if `text` is too short, or is predicted within `prompt_length`."""
    length = f"the filter's prompt_length={prompt_length}"
    if len(text) < prompt_length:
        raise BadTextError(text.id, f"its {len(text)} tokens are fewer than {length}")
    if needs_predictions and text.start < prompt_length:
        reason = f"its response starts at token {text.start}, within {length}"
        raise BadTextError(text.id, f"{reason}, where predictions depend on later tokens")


@contextmanager
def apply_filter(
    adapter: ModelAdapter, record: FilterRecord, pad_token_ids: set[int]
) -> Iterator[None]:
    """Apply `record` to every forward call in the block that processes a prompt."""
    _check_filter(record)
    patterns: dict[int, Tensor] = {}

    def tag_cache(cache: object) -> None:
        if cache is not None:
            setattr(cache, _CACHE_ATTRIBUTE, list(adapter.state.ablations))

    def filter_layer(layer: int, residual: Float[Tensor, "batch q d"]) -> Tensor | None:
        pattern = patterns.pop(layer)
        prompt_indices = _locate_prompts(record, call, residual.shape[:2], pad_token_ids)
        if call.offset:
            return None
        tag_cache(call.cache)
        output = residual.clone()
        for row, indices in enumerate(prompt_indices):
            weights = pattern[row][:, indices[:, None], indices]
            change = _compute_change(record, layer, weights, residual[row, indices])
            output[row, indices] += change.to(residual.dtype).to(residual.device)
        return output

    readers = [Hook(i, HOOK_PATTERN, partial(patterns.__setitem__, i)) for i in record.layers]
    writers = [Hook(i, HOOK_RESID_POST, partial(filter_layer, i)) for i in record.layers]
    with adapter.state.lock, track_calls(adapter) as call, ExitStack() as stack:
        handle = call.module.register_forward_hook(  # a call that gets no cache returns a new one
            lambda _module, _args, output: tag_cache(getattr(output, "past_key_values", None))
        )
        stack.enter_context(adapter.register_internal_hook(handle))
        stack.enter_context(adapter.attach_hooks(readers, run_last=True))
        stack.enter_context(adapter.attach_hooks(writers))
        adapter.state.ablations.append(record)
        stack.callback(adapter.state.ablations.pop)
        yield


def _check_filter(record: FilterRecord) -> None:
    """Raise `ParameterError` unless the band selects a mode of the prompt's graph."""
    first_position = 0 if record.include_sink else 1
    mode_count = record.prompt_length - first_position
    band, length = Argument("band", record.band), Argument("prompt_length", record.prompt_length)
    if mode_count < 2:
        raise ParameterError(length, f" must be at least {first_position + 2}")
    if not 0 <= record.band[0] < record.band[1] <= 1:
        raise ParameterError(band, " must be two ascending fractions between 0 and 1")
    if not _select_band(record.band, mode_count).any():
        raise ParameterError(band, f" contains none of the {mode_count} modes at ", length)


def _locate_prompts(
    record: FilterRecord, call: CallTracker, shape: torch.Size, pad_token_ids: set[int]
) -> list[Tensor]:
    """Return each row's indices of the graph's tokens. All must be in the first call."""
    length = Argument("prompt_length", record.prompt_length)
    if call.offset and record not in getattr(call.cache, _CACHE_ATTRIBUTE, ()):
        raise ValueError("the key-value cache was filled without this filter; use a new cache")
    if call.attention_mask is not None and getattr(call.attention_mask, "ndim", None) != 2:
        raise ValueError("a filter needs a [batch, token] attention_mask, and so a dynamic cache")
    token_count = call.offset or shape[1]
    if call.attention_mask is None:  # padding after the prompt is harmless
        token_count = min(token_count, record.prompt_length)
    tokens = None if call.offset else call.token_ids
    mask, tokens = (x if x is None else x[:, :token_count] for x in (call.attention_mask, tokens))
    mask = resolve_mask(mask, tokens, pad_token_ids, shape[0], token_count)
    if (shortest := int(mask.sum(1).min())) < record.prompt_length:
        raise ParameterError(length, f" exceeds a text's {shortest} tokens in the first call")
    first_position = 0 if record.include_sink else 1
    return [row.nonzero()[first_position : record.prompt_length, 0] for row in mask]


def _compute_change(
    record: FilterRecord,
    layer: int,
    pattern: Float[Tensor, "head n n"],
    signal: Float[Tensor, "n d"],
) -> Float[Tensor, "n d"]:
    """Compute `U diag(gain - 1) U' X`, in float64 so that close modes at an edge stay apart."""
    pattern, signal = upcast_for_solver(pattern).double(), upcast_for_solver(signal).double()
    merged = merge_heads(pattern, "mass")[None, None]
    modes = decompose_laplacian(build_graph_signal(merged, signal[None], Graph()), Graph())
    in_band = _select_band(record.band, len(signal)).to(signal)
    selected = 1 - in_band if record.scale is None else in_band
    # The basis of a tie is arbitrary, so all its modes get their mean gain.
    selected = average_within_ties(selected, modes.ties[0, 0])
    basis = modes.eigenvectors[0, 0]
    component = (basis * selected) @ basis.T @ signal
    if record.control_seed is not None:
        rng = np.random.default_rng([record.control_seed, layer])
        component = _draw_random_component(signal, component, rng)
    return ((record.scale or 0) - 1) * component


def _draw_random_component(
    signal: Float[Tensor, "n d"], component: Float[Tensor, "n d"], rng: np.random.Generator
) -> Float[Tensor, "n d"]:
    """Project `signal` on random modes until the result has the energy of `component`.

    The constant mode is the same in every graph, so it keeps its part of `component`.
    """
    n, mean = len(signal), component.mean(0)
    gaussian = torch.from_numpy(rng.standard_normal((n, n - 1))).to(signal)
    basis = torch.linalg.qr(gaussian - gaussian.mean(0)).Q
    tiny = torch.finfo(torch.float32).tiny
    energies = (basis.T @ signal).square().sum(1) + tiny
    remaining = (component - mean).square().sum() - (energies.cumsum(0) - energies)
    return mean + (basis * (remaining / energies).clamp(tiny, 1).sqrt()) @ basis.T @ signal


def _select_band(band: tuple[float, float], n: int) -> Tensor:
    """Mark the ranks from `floor(low * n)` up to, but excluding, `floor(high * n)`."""
    low, high = (get_mode_index(n, edge) for edge in band)
    return (torch.arange(n) >= low) & (torch.arange(n) < high)
