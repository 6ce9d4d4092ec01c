"""Interventions: a site in the model, and a source of replacement activations for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.model.adapter import HOOK_PATTERN, HOOK_Z, Hook, HookName, ModelAdapter
from spectral_lens.model.transfers import move_to_device

# These broadcast weights by text, token and head against a hook point's activation.
_LAYOUTS = {HOOK_Z: "b q head -> b q head 1", HOOK_PATTERN: "b q head -> b head q 1"}


@dataclass(frozen=True)
class Site:
    """A subset of the heads and token positions at one hook point. None selects all."""

    layer: int
    hook_name: HookName
    heads: Sequence[int] | None = None
    positions: Sequence[int] | None = None


class ActivationSource:
    """Replacement activations for a site."""

    @property
    def start(self) -> int:
        """The first position that has a replacement."""
        return 0

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        """Return a tensor that broadcasts to `activation`, whose tokens are at `positions`."""
        raise NotImplementedError


class ZeroSource(ActivationSource):
    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        return activation.new_zeros(())


@dataclass(frozen=True, eq=False)
class CyclicRowSource(ActivationSource):
    """Head outputs for all texts: position `t` gets row `t % len(rows)`. A mean has one row.

    The row depends only on the position, so batching changes no result.
    """

    rows: Float[Tensor, "row head d_head"]

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        return self.rows[(positions % len(self.rows)).to(self.rows.device)]


@dataclass(frozen=True, eq=False)
class RecordedSource(ActivationSource):
    """Activations of another batch with the same chunk shapes, keyed by each chunk's start.

    A chunk that is not in `chunks` is left unchanged.
    """

    chunks: Mapping[int, Tensor]

    @property
    def start(self) -> int:
        return min(self.chunks)

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        return self.chunks.get(int(positions[0, 0]), activation)


@dataclass(frozen=True, eq=False)
class Intervention:
    """A replacement of the activations at `site` by those of `source`.

    `strength` interpolates between the original (0) and the replacement (1, the default).
    Attribution patching takes its gradient.
    """

    site: Site
    source: ActivationSource
    strength: Float[Tensor, "batch position #head"] | None = None

    @property
    def start(self) -> int:
        """The first position that can change."""
        return max(self.source.start, min(self.site.positions or [0]))

    def apply(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        site, device, dtype = self.site, activation.device, activation.dtype
        replacement = self.source.get_values(activation, positions)
        replacement = move_to_device(replacement, device).to(dtype)
        if site.heads is None and site.positions is None and self.strength is None:
            return replacement.expand_as(activation).clone()
        weight = torch.ones(*positions.shape, 1)
        if site.positions is not None:
            weight = weight * torch.isin(positions, torch.tensor(site.positions))[..., None]
        if site.heads is not None:
            n_heads = activation.shape[1 if site.hook_name == HOOK_PATTERN else 2]
            weight = weight * torch.isin(torch.arange(n_heads), torch.tensor(site.heads))
        if self.strength is not None:
            weight = weight * self.strength[:, positions[0]]
        if site.hook_name in _LAYOUTS:
            weight = rearrange(weight, _LAYOUTS[site.hook_name])
        return torch.lerp(activation, replacement, move_to_device(weight, device).to(dtype))


@contextmanager
def apply_interventions(
    adapter: ModelAdapter, interventions: Sequence[Intervention]
) -> Iterator[None]:
    """Apply `interventions` to every forward call in the block, including the user's calls."""
    if not interventions:
        yield
        return

    def replace_activation(intervention: Intervention, activation: Tensor) -> Tensor:
        token_count = activation.shape[2 if intervention.site.hook_name == HOOK_PATTERN else 1]
        return intervention.apply(activation, tracker.get_positions(token_count))

    hooks = [
        Hook(item.site.layer, item.site.hook_name, partial(replace_activation, item))
        for item in interventions
    ]
    with track_calls(adapter) as tracker, adapter.attach_hooks(hooks):
        yield


@contextmanager
def track_calls(adapter: ModelAdapter) -> Iterator["CallTracker"]:
    """Yield a tracker that reads the arguments of every forward call in the block."""
    module = adapter.model.blocks[0] if adapter.hf_model is None else adapter.hf_model.base_model
    module = getattr(module, "decoder", module)  # OPT calls its decoder, and not its base model
    tracker = CallTracker(module)
    handle = module.register_forward_pre_hook(tracker.read_arguments, with_kwargs=True)
    with adapter.register_internal_hook(handle):
        yield tracker


@dataclass
class CallTracker:
    """The arguments of the latest call to `module`, so also correct under `generate`."""

    module: torch.nn.Module
    token_ids: Int[Tensor, "batch q"] | None = None
    attention_mask: Any = None
    cache: object = None
    offset: int = 0  # the number of tokens in `cache` before the call
    _position_ids: Int[Tensor, "batch q"] | None = None

    def read_arguments(self, _module: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        inputs = args[0] if args else kwargs.get("input_ids")  # a block gets the residual stream
        self.token_ids = None if inputs is None or inputs.is_floating_point() else inputs
        self.attention_mask = kwargs.get("attention_mask")
        position_ids = kwargs.get("position_ids")
        if position_ids is not None and position_ids.ndim == 3:  # multimodal: a copy for each axis
            position_ids = position_ids[0]
        self._position_ids = None if position_ids is None else position_ids.cpu()
        self.cache, self.offset = None, 0
        if (cache := kwargs.get("past_key_values")) is not None:
            self.cache, self.offset = cache, int(cache.get_seq_length())
        elif (entry := kwargs.get("past_kv_cache_entry")) is not None:  # HookedTransformer
            self.cache, self.offset = entry, entry.past_keys.shape[1]

    def get_positions(self, token_count: int) -> Int[Tensor, "#batch q"]:
        if self._position_ids is not None:
            return self._position_ids
        return torch.arange(self.offset, self.offset + token_count)[None]
