"""The edges of a model's computational graph, and forward passes that patch or score them.

The residual stream is the sum of the senders' outputs: the embedding, the heads and the MLPs. An
edge is one sender's term in the input of one receiver: a head's query, key or value projection,
an MLP, or the output. A patched receiver reads `source + sum(mask * (output - source output))`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.model.adapter import (
    HOOK_MLP_OUT,
    HOOK_RESID_POST,
    HOOK_RESID_PRE,
    HOOK_Z,
    Hook,
    HookLocation,
    ModelAdapter,
)
from spectral_lens.model.interventions import ActivationSource, Intervention, Site
from spectral_lens.model.session import InferenceSession

_SUM_TOLERANCE = 5e-3  # Relative to a token's residual stream. It allows for TensorFloat-32.


@dataclass(frozen=True, eq=False)
class ReceiverGroup:
    """The receivers at one hook point, each with an edge from the first `sender_count` senders.

    Attributes:
        stream: Where the residual stream that they read is.
        edges: Their indices among all edges, by receiver and then by sender.
        norm: The normalization between `stream` and `location`.
        weight: The projection after `norm`, for queries, keys and values.
    """

    names: list[str]
    location: HookLocation
    stream: HookLocation
    sender_count: int
    edges: slice
    norm: Callable[[Tensor], Tensor] = torch.clone
    weight: Float[Tensor, "receiver d_model d_head"] | None = None
    bias: Float[Tensor, "receiver d_head"] | None = None

    def compute_activation(self, inputs: Float[Tensor, "batch #receiver q d_model"]) -> Tensor:
        """Compute the activation at `location` from each receiver's residual stream."""
        normalized = self.norm(inputs)
        if self.weight is None:
            return normalized[:, 0]
        projected = einsum(normalized, self.weight, "b r q d, r d e -> b q r e")
        return projected if self.bias is None else projected + self.bias

    @torch.enable_grad()
    def split_gradient(
        self, stream: Float[Tensor, "batch 1 q d_model"], gradient: Tensor
    ) -> Float[Tensor, "batch receiver q d_model"]:
        """Split the `gradient` at `location` by receiver, all of which have read `stream`."""
        if self.weight is None:
            gradient = gradient[:, None]
        else:
            gradient = einsum(gradient, self.weight, "b q r e, r d e -> b r q d")
        inputs = stream.detach().expand_as(gradient).requires_grad_()
        return torch.autograd.grad(self.norm(inputs), inputs, gradient)[0]


class EdgeGraph:
    """The senders and receivers up to `last_layer`, in order of execution.

    Query heads that share keys and values share those receivers, which are named as `L5H3-5.k`.
    """

    def __init__(self, adapter: ModelAdapter, last_layer: int) -> None:
        if adapter.hf_model is None:
            raise ValueError("edges need a TransformerBridge; load with Lens.from_pretrained")
        self.adapter = adapter
        self.senders = ["embed"]
        self.sender_indices: dict[HookLocation, int] = {(0, HOOK_RESID_PRE): 0}
        self.output_weights: dict[int, Float[Tensor, "head d_head d_model"]] = {}
        self.groups: list[ReceiverGroup] = []
        self.edge_count = 0
        for layer in range(last_layer + 1):
            try:
                self._add_block(layer)
            except (AttributeError, NotImplementedError, ValueError) as error:
                raise self.build_error(f"layer {layer} has another structure") from error
        self.output = last_layer, HOOK_RESID_POST
        self._add_group(["output"], self.output, self.output, len(self.senders))
        self.recorded_hooks = {*self.sender_indices, *(group.stream for group in self.groups)}

    def iterate_edges(self) -> Iterator[tuple[str, str]]:
        """Yield the names of each edge's sender and receiver."""
        for group in self.groups:
            for receiver in group.names:
                yield from ((sender, receiver) for sender in self.senders[: group.sender_count])

    def build_error(self, reason: str) -> ValueError:
        return ValueError(
            "a circuit needs a residual stream that is a plain sum of heads and MLPs, which read "
            f"it through a norm and a linear projection; in {self.adapter.name}, {reason}. "
            "`patch` has no such requirement"
        )

    def _add_block(self, layer: int) -> None:
        block, n_heads = self.adapter.model.blocks[layer], self.adapter.n_heads
        stream, count = (layer, HOOK_RESID_PRE), len(self.senders)
        for name in "qkv":
            weight, bias = (getattr(block.attn, f"{kind}_{name.upper()}") for kind in "Wb")
            size = n_heads // len(weight)
            spans = (f"{h}-{h + size - 1}" if size > 1 else h for h in range(0, n_heads, size))
            self._add_group(
                [f"L{layer}H{span}.{name}" for span in spans],
                (layer, f"attn.hook_{name}"),
                stream,
                count,
                norm=block.ln1.original_component,
                weight=weight.detach(),
                bias=None if bias is None else bias.detach().view(len(weight), -1),
            )
        self.output_weights[layer] = block.attn.W_O.detach()
        self.sender_indices[layer, HOOK_Z] = count
        self.senders += [f"L{layer}H{head}" for head in range(n_heads)]
        if not self.adapter.model.cfg.parallel_attn_mlp:
            stream, count = (layer, "ln2.hook_in"), len(self.senders)
        norm = getattr(block, "ln2", block.ln1).original_component
        self._add_group([f"MLP{layer}"], (layer, "mlp.hook_in"), stream, count, norm=norm)
        self.sender_indices[layer, HOOK_MLP_OUT] = len(self.senders)
        self.senders.append(f"MLP{layer}")

    def _add_group(
        self, names: list[str], location: tuple, stream: tuple, sender_count: int, **modules: Any
    ) -> None:
        edges = slice(self.edge_count, self.edge_count + len(names) * sender_count)
        self.groups.append(ReceiverGroup(names, location, stream, sender_count, edges, **modules))
        self.edge_count = edges.stop


class EdgePass:
    """The state of one forward pass in which an edge with a `mask` of 0 has its `source` value.

    Args:
        source: The graph's `recorded_hooks` on the source inputs, in one chunk from `start` on.
            The inputs must be equal before that position.
        mask: A value for each edge, or one for all of them. Only the latter can be differentiated.
    """

    def __init__(
        self,
        graph: EdgeGraph,
        source: Mapping[HookLocation, Tensor],
        start: int,
        mask: Float[Tensor, " edge"] | float,
    ) -> None:
        self._graph, self._source, self._start = graph, source, start
        embedding = source[0, HOOK_RESID_PRE]
        self._mask = mask.to(embedding) if isinstance(mask, Tensor) else mask
        batch_size, *shape = embedding.shape
        self._differences = embedding.new_empty(batch_size, len(graph.senders), *shape)
        self._streams: dict[HookLocation, Tensor] = {}
        self._reads: list[tuple[ReceiverGroup, Tensor, Tensor]] = []

    def build_interventions(self) -> list[Intervention]:
        graph = self._graph
        callbacks = [(key, partial(self._record_activation, key)) for key in graph.recorded_hooks]
        callbacks += [(group.location, partial(self._patch_group, group)) for group in graph.groups]
        return [
            Intervention(Site(*location), _CallbackSource(callback, self._start))
            for location, callback in callbacks
        ]

    def compute_scores(self, total: Float[Tensor, ""]) -> Float[Tensor, "batch edge"]:
        """Differentiate `total`, a sum over the texts, with respect to each text's mask."""
        activations = [activation for *_, activation in self._reads]
        gradients = torch.autograd.grad(total, activations, materialize_grads=True)
        scores = torch.zeros(len(self._differences), self._graph.edge_count, device=total.device)
        for (group, stream, _), gradient in zip(self._reads, gradients, strict=True):
            terms = self._differences[:, : group.sender_count].flatten(2)
            products = group.split_gradient(stream, gradient).flatten(2) @ terms.mT
            scores[:, group.edges] += products.flatten(1).to(scores)
        return scores

    def _record_activation(self, location: HookLocation, activation: Tensor) -> Tensor:
        self._streams[location] = activation
        if (index := self._graph.sender_indices.get(location)) is not None:
            difference = activation.detach() - self._source[location]
            terms = difference[:, None]
            if location[1] == HOOK_Z:
                weight = self._graph.output_weights[location[0]]
                terms = einsum(difference, weight, "b q h e, h e d -> b h q d")
            self._differences[:, index : index + terms.shape[1]] = terms
        return activation

    def _patch_group(self, group: ReceiverGroup, _activation: Tensor) -> Tensor:
        source = self._source[group.stream][:, None]
        if isinstance(self._mask, Tensor):
            mask = self._mask[group.edges].view(-1, group.sender_count)
            terms = self._differences[:, : group.sender_count].flatten(2)
            inputs = torch.baddbmm(source.flatten(2), mask.expand(len(terms), -1, -1), terms)
            return group.compute_activation(inputs.unflatten(2, source.shape[2:]))
        # All receivers read the same stream, so the pass retains one copy and not one for each.
        stream = torch.lerp(source, self._streams[group.stream][:, None], self._mask)
        activation = group.compute_activation(stream).requires_grad_()
        self._reads.append((group, stream, activation))
        return activation


def check_residual_sum(
    graph: EdgeGraph, clean: Int[Tensor, "1 q"], corrupted: Int[Tensor, "1 q"]
) -> None:
    """Raise unless all edges give the `clean` residual stream, and none the `corrupted` one."""

    def record_pass(tokens: Tensor, interventions: list[Intervention]) -> dict:
        recording: dict[HookLocation, Tensor] = {}
        hooks = [Hook(*key, partial(recording.__setitem__, key)) for key in graph.recorded_hooks]
        session = InferenceSession(graph.adapter, interventions, tokens.shape[1])
        session.process_chunk(tokens, hooks, stop_after=graph.output[0])
        return recording

    source = record_pass(corrupted, [])
    # The output reads every head and MLP, so that it shows any that the patch did not reach.
    into_output = torch.arange(graph.edge_count) > graph.groups[-1].edges.start
    masks = torch.ones_like(into_output), into_output
    for mask, expected in zip(masks, (record_pass(clean, []), source), strict=True):
        try:
            actual = record_pass(clean, EdgePass(graph, source, 0, mask).build_interventions())
        except (KeyError, RuntimeError) as error:  # A hook does not fire, or has another shape.
            raise graph.build_error(f"the blocks have another structure ({error})") from error
        stream = expected[graph.output]
        error = ((actual[graph.output] - stream).norm(dim=-1) / stream.norm(dim=-1)).max()
        if not error <= _SUM_TOLERANCE:
            raise graph.build_error(f"that sum has a relative error of {error:.2g}")


@dataclass(frozen=True, eq=False)
class _CallbackSource(ActivationSource):
    """Replacements that `callback` computes from the activations, from `first_position` on."""

    callback: Callable[[Tensor], Tensor]
    first_position: int

    @property
    def start(self) -> int:
        return self.first_position

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        return activation if positions[0, 0] < self.start else self.callback(activation)
