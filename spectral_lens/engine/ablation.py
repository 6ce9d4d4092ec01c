"""What replaces ablated activations: zeros, means, resampled rows, or each text's counterpart."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.config import AblationMode, check_layer
from spectral_lens.engine.batching import Batch
from spectral_lens.engine.executor import ExecutionPlan, ForwardPass
from spectral_lens.engine.padding import resolve_mask
from spectral_lens.errors import Argument, ParameterError, check_seed
from spectral_lens.identifiers import Head, HeadName
from spectral_lens.model.adapter import (
    HOOK_MLP_OUT,
    HOOK_PATTERN,
    HOOK_Z,
    Hook,
    HookLocation,
    ModelAdapter,
    ModelState,
)
from spectral_lens.model.interventions import (
    ActivationSource,
    CallTracker,
    CyclicRowSource,
    Intervention,
    Site,
    ZeroSource,
    apply_interventions,
    track_calls,
)
from spectral_lens.model.tokenization import Tokens
from spectral_lens.model.transfers import copy_to_host
from spectral_lens.provenance import AblationRecord
from spectral_lens.spectral.graph import upcast_for_solver

_RESAMPLE_TOKEN_COUNT = 4096
_COUNTERPARTS: WeakKeyDictionary[ModelState, list["Counterparts"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class AblationValues:
    """Replacement activations by hook point. `reference` is the hash of their texts, if any."""

    sources: Mapping[HookLocation, ActivationSource] = field(repr=False)
    mode: AblationMode = "zero"
    reference: str | None = None

    @classmethod
    def from_reference(
        cls,
        hooks: Sequence[HookLocation],
        mode: AblationMode,
        plan: ExecutionPlan | None,
        seed: int,
    ) -> "AblationValues":
        """Compute zeros, the mean over the tokens of `plan`, or its shuffled texts in turn."""
        patterns = {hook: _MeanPatternSource() for hook in hooks if HOOK_PATTERN in hook}
        sources: dict[HookLocation, ActivationSource] = {
            hook: patterns.get(hook, ZeroSource()) for hook in hooks
        }
        if mode == "zero" or not hooks:
            return cls(sources)
        plan = _require_reference(plan, mode)
        texts = plan.texts if mode == "mean" else _sample_texts(plan.texts, seed)
        rows: dict[HookLocation, dict[int, Tensor]] = defaultdict(dict)
        plan = replace(plan, texts=texts)
        for text, hook, values in _record_activations(plan, hooks, sum_tokens=mode == "mean"):
            if hook in patterns:
                patterns[hook].add_text(values)
            else:
                rows[hook][text.position] = values
        for hook, by_text in rows.items():
            values = torch.cat([by_text[text.position] for text in texts])
            mean = values.sum(0)[None] / sum(map(len, texts))
            sources[hook] = CyclicRowSource(mean if mode == "mean" else values)
        return cls(sources, mode, _hash_texts(texts))


class Counterparts:
    """The activations of the reference texts, each of which replaces those of one input.

    The rows of a call match the texts in order, unless `bind_texts` has identified them.
    """

    def __init__(self, hooks: Sequence[HookLocation], plan: ExecutionPlan) -> None:
        self._count = len(plan.texts)
        self._indices: dict[tuple[int, ...], int] = {}
        recorded = _record_activations(plan, hooks) if hooks else ()
        self._values = {(text.position, hook): values for text, hook, values in recorded}

    def bind_texts(self, texts: Sequence[Tokens], text_count: int) -> None:
        """Identify `texts` by their tokens, since the engine runs them in any order."""
        self._indices = {tuple(text.ids.tolist()): text.position for text in texts}
        if text_count != self._count or len(self._indices) < len(texts):
            raise ValueError(
                f"paired ablation needs {self._count} distinct texts, one for each of reference; "
                f"got {text_count}, of which {len(self._indices)} are distinct"
            )

    def get_values(self, hook: HookLocation, rows: Sequence[list[int]]) -> list[Tensor]:
        """Return the counterpart's activations for each of `rows`, which are token ids."""
        indices = [self._indices.get(tuple(row), -1) for row in rows]
        if -1 in indices and len(rows) != self._count:
            raise ValueError(f"the call has {len(rows)} texts, and reference has {self._count}")
        indices = range(len(rows)) if -1 in indices else indices
        values = [self._values[index, hook] for index in indices]
        for index, row, rows_of_counterpart in zip(indices, rows, values, strict=True):
            if len(row) != len(rows_of_counterpart):
                raise ValueError(
                    f"text {index} has {len(row)} tokens, and its counterpart in reference has "
                    f"{len(rows_of_counterpart)}"
                )
        return values


@dataclass(frozen=True, eq=False)
class _WholeTextSource(ActivationSource):
    """Replacements at `positions` of each unpadded text, which must be whole in the `call`."""

    hook: HookLocation
    source: ActivationSource | Counterparts
    positions: Sequence[int] | None
    call: CallTracker
    pad_token_ids: set[int]

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        call, (size, length) = self.call, activation.shape[:2]
        if call.offset:
            raise ValueError("paired ablation and negative positions cannot continue from a cache")
        mask = resolve_mask(call.attention_mask, call.token_ids, self.pad_token_ids, size, length)
        if isinstance(self.source, Counterparts):
            ids = torch.zeros(size, length) if call.token_ids is None else call.token_ids.cpu()
            rows = [row[is_real].tolist() for row, is_real in zip(ids, mask, strict=True)]
            values = self.source.get_values(self.hook, rows)
        else:
            padded = self.source.get_values(activation, positions).expand_as(activation)
            values = [row[is_real] for row, is_real in zip(padded, mask, strict=True)]
        output = activation.clone()
        for row, replacement in enumerate(values):
            count = len(replacement)
            selected = [i for i in self.positions or range(count) if -count <= i < count]
            output[row, mask[row].nonzero()[selected, 0]] = replacement[selected].to(output)
        return output


def parse_ablation(
    adapter: ModelAdapter, names: Iterable[HeadName], mode: str, positions: Iterable[int] | None
) -> AblationRecord:
    """Validate the arguments of `Lens.ablate`."""
    heads, mlps = names, set()
    if isinstance(names, str | list | tuple | set):
        heads = []
        for name in [names] if isinstance(names, str) else names:
            if isinstance(name, str) and (match := re.fullmatch(r"(?i)mlp\.?(-?\d+)", name)):
                mlps.add(check_layer(int(match[1]), range(adapter.n_layers), "heads"))
            else:
                heads.append(name)
    if positions is not None:
        positions = list(positions) if isinstance(positions, Iterable) else [positions]
        if not positions or not all(isinstance(position, Integral) for position in positions):
            raise ParameterError(Argument("positions", positions), " must be token indices")
    fields = {"heads": adapter.check_heads(heads), "mlps": sorted(mlps) or None}
    return AblationRecord.model_validate(fields | {"mode": mode, "positions": positions})


@contextmanager
def apply_ablation(
    adapter: ModelAdapter,
    record: AblationRecord,
    reference: ExecutionPlan | None,
    pad_token_ids: set[int],
    seed: int,
) -> Iterator[None]:
    """Apply `record` to every forward call in the block."""
    sites = get_head_sites([Head(*head) for head in record.heads])
    sites += [Site(layer, HOOK_MLP_OUT) for layer in record.mlps or ()]
    hooks: list[HookLocation] = [(site.layer, site.hook_name) for site in sites]
    with ExitStack() as stack:
        if record.mode == "paired":
            reference = _require_reference(reference, record.mode)
            counterparts = Counterparts(hooks, reference)
            sources, text_hash = dict.fromkeys(hooks, counterparts), _hash_texts(reference.texts)
            _COUNTERPARTS.setdefault(adapter.state, []).append(counterparts)
            stack.callback(_COUNTERPARTS[adapter.state].pop)
        else:
            values = AblationValues.from_reference(hooks, record.mode, reference, seed)
            sources, text_hash = values.sources, values.reference
        call = stack.enter_context(track_calls(adapter))
        interventions = []
        for site, (hook, source) in zip(sites, sources.items(), strict=True):
            if record.needs_whole_texts or isinstance(source, Counterparts):
                source = _WholeTextSource(hook, source, record.positions, call, pad_token_ids)
            else:
                site = replace(site, positions=record.positions)
            interventions.append(Intervention(site, source))
        stack.enter_context(apply_interventions(adapter, interventions))
        adapter.state.ablations.append(record.model_copy(update={"reference": text_hash}))
        stack.callback(adapter.state.ablations.pop)
        yield


def bind_counterparts(adapter: ModelAdapter, texts: Sequence[Tokens], text_count: int) -> None:
    """Match `texts`, of `text_count` inputs, with the references of the active paired ablations."""
    for counterparts in _COUNTERPARTS.get(adapter.state, ()):
        counterparts.bind_texts(texts, text_count)


def _record_activations(
    plan: ExecutionPlan, hooks: Sequence[HookLocation], sum_tokens: bool = False
) -> Iterator[tuple[Tokens, HookLocation, Float[Tensor, "token ..."]]]:
    """Yield each text's activations at each of `hooks`, on the host and in float32 or better.

    With `sum_tokens`, all but patterns have one row for each chunk.
    """
    adapter = plan.planner.adapter

    def record_batch(batch: Batch) -> list[tuple[Tokens, HookLocation, Tensor]]:
        chunks: dict[tuple[int, HookLocation], list[Tensor]] = defaultdict(list)

        def store_chunk(hook: HookLocation, chunk: Tensor) -> None:
            if HOOK_PATTERN in hook:
                chunk = F.pad(chunk, (0, batch.length - chunk.shape[-1])).transpose(1, 2)
            for index, text in enumerate(batch.texts):
                start = batch.spans[len(chunks[index, hook])].start
                rows = upcast_for_solver(chunk[index, : max(0, len(text) - start)])
                is_summed = sum_tokens and HOOK_PATTERN not in hook
                chunks[index, hook].append(rows.sum(0)[None] if is_summed else rows.clone())

        with adapter.attach_hooks(Hook(*hook, partial(store_chunk, hook)) for hook in hooks):
            ForwardPass(plan.planner, batch, last_layer=max(hooks)[0]).run()
        copies = copy_to_host([torch.cat(rows) for rows in chunks.values()])
        return [
            (batch.texts[i], hook, rows) for (i, hook), rows in zip(chunks, copies, strict=True)
        ]

    for records in plan.map_batches(record_batch, plan.planner.pack_texts(plan.texts)):
        yield from records


def _require_reference(plan: ExecutionPlan | None, mode: str) -> ExecutionPlan:
    if plan is None:
        advice = ", a separate set of texts"
        raise ParameterError(f"{mode} ablation needs ", Argument("reference"), advice)
    return plan


def _hash_texts(texts: Sequence[Tokens]) -> str:
    return hashlib.sha256(str([text.ids.tolist() for text in texts]).encode()).hexdigest()[:16]


def get_head_sites(heads: Sequence[Head], pattern_layer: int | None = None) -> list[Site]:
    """Return one `hook_z` site for each layer in `heads`, and their patterns in `pattern_layer`.

    A head enters its own layer's graph through its pattern, which no edit of its output reaches.
    """
    sites = [
        Site(layer, HOOK_Z, [head.head for head in heads if head.layer == layer])
        for layer in sorted({head.layer for head in heads})
    ]
    return [replace(s, hook_name=HOOK_PATTERN) for s in sites if s.layer == pattern_layer] + sites


def _sample_texts(texts: Sequence[Tokens], seed: int) -> list[Tokens]:
    order = np.random.default_rng(check_seed(seed)).permutation(len(texts))
    shuffled = [texts[index] for index in order]
    last_index = np.searchsorted(np.cumsum([len(text) for text in shuffled]), _RESAMPLE_TOKEN_COUNT)
    return shuffled[: last_index + 1]


class _MeanPatternSource(ActivationSource):
    """Each row's mean over the texts that reach it. A row that none reaches attends uniformly."""

    def __init__(self) -> None:
        self._sums = torch.zeros(0, 1, 0)
        self._counts = torch.zeros(0)

    def add_text(self, pattern: Float[Tensor, "q head k"]) -> None:
        if not len(self._sums):  # The longest text comes first.
            self._sums, self._counts = torch.zeros_like(pattern), torch.zeros(len(pattern))
        self._sums[: len(pattern), :, : pattern.shape[-1]] += pattern
        self._counts[: len(pattern)] += 1

    def get_values(self, activation: Tensor, positions: Int[Tensor, "#batch q"]) -> Tensor:
        _, n_heads, _, key_count = activation.shape
        queries = positions[0, :, None, None]
        rows = ((torch.arange(key_count) <= queries) / (queries + 1)).repeat(1, n_heads, 1)
        known = positions[0][positions[0] < len(self._sums)]
        means = self._sums[known] / self._counts[known, None, None]
        rows[: len(known), :, : len(self._sums)] = means[..., :key_count]
        return rows.transpose(0, 1)
