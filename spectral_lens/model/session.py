"""The inference session, through which every forward call to the model goes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from importlib.metadata import version

import torch
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.model.adapter import HOOK_RESID_POST, Hook, ModelAdapter
from spectral_lens.model.attention import override_attribute, skip_unread_patterns
from spectral_lens.model.interventions import Intervention, apply_interventions
from spectral_lens.model.kv_cache import BridgeCache, KeyValueCache, create_cache
from spectral_lens.model.transfers import to_index_tensor
from spectral_lens.spectral.cpu_backend import use_fast_matmul

_REBUILD_CHUNK_SIZE = 256


@dataclass(frozen=True)
class LayerResumePoint:
    """The state with which a call starts at `layer`, from an earlier call on the same tokens.

    Attributes:
        block_output: What block `layer - 1` returned in that call.
        session: The session after that call, whose cache has the skipped layers' entries.
    """

    layer: int
    block_output: object
    session: "InferenceSession"


class InferenceSession:
    """A batch of texts that is processed chunk by chunk, with its key-value cache.

    Use it inside `ModelAdapter.lock_in_eval_mode`.

    Args:
        length: The texts' final length, if known. The chunk that reaches it needs no cache, and
            LongRoPE uses this length's frequencies for every chunk.
        segmented: Store the common prefix of forks once. This enables `rewind`, and disables
            `select_rows`.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        interventions: Sequence[Intervention] = (),
        length: int | None = None,
        segmented: bool = False,
    ) -> None:
        self.adapter = adapter
        self.interventions = interventions
        self.length = length
        self._segmented = segmented
        self._tokens: Int[Tensor, "batch position"] | None = None
        self._cache: KeyValueCache | None = None
        self._last_layer = adapter.n_layers - 1
        self._padding_options: dict[str, Tensor] = {}

    @staticmethod
    def stack_sessions(
        sessions: Sequence["InferenceSession"], chunks: Sequence[Int[Tensor, " q"]]
    ) -> "InferenceSession":
        """Return a session whose next call, on the right-padded `chunks`, advances `sessions`.

        They must be segmented, and the model must support sdpa. In that call's patterns, every
        row's earlier tokens end at the largest `position` of `sessions`.
        """
        adapter, counts = sessions[0].adapter, [len(chunk) for chunk in chunks]
        positions = torch.tensor([session.position for session in sessions])[:, None]
        start = int(positions.max())
        position_ids = torch.arange(-start, max(counts)) + positions
        for session, chunk in zip(sessions, chunks, strict=True):
            session._cache = session._cache or create_cache(adapter, 1, segmented=True)
            session._append_tokens(chunk[None])
        stacked = InferenceSession(adapter)
        stacked._tokens = positions.expand(-1, start)  # only its shape is read
        stacked._cache = BridgeCache(adapter, segmented=True)
        stacked._cache.stack_caches([session._cache for session in sessions], counts, start)
        stacked._padding_options = {
            "attention_mask": to_index_tensor(adapter.device, position_ids >= 0),
            "position_ids": to_index_tensor(
                adapter.device, position_ids[:, start:].clamp_max(adapter.n_ctx - 1)
            ),
        }
        return stacked

    @property
    def position(self) -> int:
        """The number of tokens processed so far."""
        return 0 if self._tokens is None else self._tokens.shape[1]

    def fork(self, interventions: Sequence[Intervention] | None = None) -> "InferenceSession":
        """Return an independent copy, with other `interventions` if they are given."""
        session = copy(self)
        session._cache = self._cache and self._cache.fork()
        if interventions is not None:
            session.interventions = interventions
        return session

    def select_rows(self, rows: Sequence[int]) -> None:
        """Repeat or drop texts."""
        assert self._tokens is not None and self._cache is not None
        self._tokens = self._tokens[list(rows)]
        self._cache.select_rows(to_index_tensor(self.adapter.device, rows))

    def rewind(self, position: int) -> bool:
        """Drop the tokens from `position` on. Return false, unchanged, if a state is recurrent."""
        assert self._tokens is not None and self._cache is not None
        if not self._cache.truncate(position):
            return False
        self._tokens = self._tokens[:, :position]
        return True

    def process_chunk(
        self,
        tokens: Int[Tensor, "batch q"],
        hooks: Sequence[Hook] = (),
        *,
        stop_after: int | None = None,
        resume_point: LayerResumePoint | None = None,
        logits_from: int = 0,
    ) -> Float[Tensor, "batch q d_vocab"] | None:
        """Run the model on the next `tokens` (on the CPU, right-padded), and return the logits.

        Args:
            hooks: Attached for this chunk only. They run after the interventions.
            stop_after: The last layer to run. The result is then None, and no later chunk may
                run more layers.
            logits_from: The logits of earlier positions may be omitted.
        """
        adapter = self.adapter
        end = self.position + tokens.shape[1]
        if stop_after is not None:
            self._last_layer = stop_after
            hooks = [*hooks, Hook(stop_after, HOOK_RESID_POST, _stop_forward)]
        if self.length is None and 0 < self.position <= adapter.rope_threshold < end:
            self._rebuild_cache(end)
        if self._cache is None and end != self.length:
            self._cache = create_cache(adapter, len(tokens), self._segmented)

        logits = None
        with ExitStack() as stack, suppress(_StopForward):
            stack.enter_context(apply_interventions(adapter, self.interventions))
            stack.enter_context(adapter.attach_hooks(hooks))
            stack.enter_context(skip_unread_patterns(adapter, bool(self._padding_options)))
            if resume_point is not None:
                output = deepcopy(resume_point.block_output)  # a hook may edit it in place
                for block in adapter.model.blocks[: resume_point.layer]:
                    stack.enter_context(
                        override_attribute(block, "forward", lambda *_, **__: output)
                    )
            if (length := self.length or end) > adapter.rope_threshold:
                stack.enter_context(_override_rope_length(adapter, length))
            if logits_from > self.position:
                stack.enter_context(_restrict_unembedding(adapter, logits_from - self.position))
            logits = self._call_model(to_index_tensor(adapter.device, tokens))
        if resume_point and self._cache and resume_point.session._cache:
            self._cache.copy_layers_from(resume_point.session._cache, resume_point.layer)
        self._check_cache_length(end)
        self._append_tokens(tokens)
        return logits

    def _append_tokens(self, tokens: Int[Tensor, "batch q"]) -> None:
        self._tokens = tokens if self._tokens is None else torch.cat([self._tokens, tokens], 1)

    def _call_model(self, tokens: Int[Tensor, "batch q"]) -> Float[Tensor, "batch q d_vocab"]:
        cache = self._cache and self._cache.cache
        options: dict[str, object]
        if self.adapter.hf_model is None:
            options = {"past_kv_cache": cache, "attention_mask": torch.ones_like(tokens)}
        elif cache is None:
            options = {"use_cache": False, "output_attentions": False}
        else:
            options = {"use_cache": True, "output_attentions": False, "past_key_values": cache}
        with use_fast_matmul(self.adapter.device, self.adapter.dtype):
            return self.adapter.model(tokens, **options, **self._padding_options)

    def _check_cache_length(self, expected: int) -> None:
        """Raise if the model ignores its cache, so that a chunk does not see the earlier tokens."""
        layer = self.adapter.layers[0]
        if self._cache is None or layer > self._last_layer:
            return
        if (actual := self._cache.count_tokens(layer)) != expected:
            raise ValueError(
                f"the key-value cache holds {actual} tokens after {expected} were processed, so "
                f"{self.adapter.name} does not use it; install a transformers that "
                f"transformer-lens {version('transformer-lens')} supports, in place of "
                f"{version('transformers')}"
            )

    def _rebuild_cache(self, length: int) -> None:
        """Recompute all keys, whose rotation changes when `length` passes `rope_threshold`."""
        assert self._tokens is not None
        session = InferenceSession(self.adapter, self.interventions, length, self._segmented)
        for chunk in self._tokens.split(_REBUILD_CHUNK_SIZE, 1):
            session.process_chunk(chunk, stop_after=self._last_layer)
        self._cache = session._cache


class _StopForward(Exception):
    """Ends a forward call after the last layer that is needed."""


def _stop_forward(_: Tensor) -> None:
    raise _StopForward


def _override_rope_length(adapter: ModelAdapter, length: int) -> AbstractContextManager[None]:
    """Make LongRoPE rotate a chunk with the frequencies of a text of `length` tokens."""
    rotary = adapter.model.rotary_emb.original_component

    def forward(x: Tensor, position_ids: Tensor, *args: str, **kwargs: str) -> tuple[Tensor, ...]:
        padded_ids = torch.nn.functional.pad(position_ids, (0, 1), value=length - 1)
        embeddings = type(rotary).forward(rotary, x, padded_ids, *args, **kwargs)
        return tuple(embedding[:, :-1] for embedding in embeddings)

    return override_attribute(rotary, "forward", forward)


def _restrict_unembedding(adapter: ModelAdapter, start: int) -> AbstractContextManager[None]:
    """Compute logits only for a chunk's tokens from index `start` on."""

    def slice_input(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0][:, start:], *inputs[1:])

    handle = adapter.model.unembed.register_forward_pre_hook(slice_input)
    return adapter.register_internal_hook(handle)
