"""A common interface to TransformerBridge and HookedTransformer: dimensions, hooks and the lock."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from einops import rearrange
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint, LensHandle
from transformers import PreTrainedModel

from spectral_lens.config import check_choice, check_index, check_layer
from spectral_lens.identifiers import Feature, FeatureName, Head, HeadName, list_head_names
from spectral_lens.metrics import LAYER_METRIC_NAMES, METRICS
from spectral_lens.provenance import InterventionRecord

HookName = Literal[
    "hook_resid_pre",
    "attn.hook_q",
    "attn.hook_k",
    "attn.hook_v",
    "attn.hook_pattern",
    "attn.hook_z",
    "ln2.hook_in",
    "mlp.hook_in",
    "router_logits",
    "hook_mlp_out",
    "hook_resid_post",
]
HookLocation = tuple[int, HookName]

HOOK_RESID_PRE = "hook_resid_pre"
HOOK_PATTERN = "attn.hook_pattern"
HOOK_Z = "attn.hook_z"
HOOK_ROUTER = "router_logits"  # read with a torch hook, as few bridges have a point for it
HOOK_MLP_OUT = "hook_mlp_out"
HOOK_RESID_POST = "hook_resid_post"

# Torch hooks that these libraries register are part of the model, and are not user hooks.
_LIBRARIES = ("transformers", "transformer_lens", "accelerate", "peft", "torch")
# This module adds hooks that only forward activations, where an MLP has no module (OPT).
_BRIDGE_SETUP_MODULE = "transformer_lens.model_bridge.component_setup"


class Hook(NamedTuple):
    """A function that reads a block's activation, and may return a replacement."""

    layer: int
    hook_name: HookName
    function: Callable[[Tensor], Tensor | None]


class ModelAdapter:
    """A model's dimensions and hook points.

    Attributes:
        model: A `TransformerBridge` or a `HookedTransformer`. They share no base class.
        hf_model: The transformers model inside a bridge.
        d_kv: The width of one token's keys, over all key-value heads.
        attention_points: By layer, the hook points inside its attention.
        layers: The layers that have attention. A hybrid model also has recurrent layers.
        rope_threshold: The text length above which LongRoPE changes the rotary frequencies of
            every position. For other models it is `n_ctx`.
    """

    def __init__(self, model: Any) -> None:
        if not all(hasattr(model, name) for name in ("hook_dict", "cfg", "blocks")):
            raise ValueError(
                f"expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}; "
                "to load by name, use Lens.from_pretrained"
            )
        self.model = model
        self.hf_model: PreTrainedModel | None = getattr(model, "original_model", None)
        self.config = None if self.hf_model is None else self.hf_model.config
        self.state = get_model_state(model if self.hf_model is None else self.hf_model)
        self._hook_points: dict[str, HookPoint] = model.hook_dict

        cfg = model.cfg
        self.name = str(getattr(self.config, "name_or_path", None) or cfg.model_name)
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.d_model: int = cfg.d_model
        self.n_ctx: int = cfg.n_ctx
        self.d_vocab: int = cfg.d_vocab
        self.d_kv: int = (getattr(cfg, "n_key_value_heads", None) or cfg.n_heads) * cfg.d_head
        self.attention_points: dict[int, set[HookPoint]] = {}
        for name, point in self._hook_points.items():
            if match := re.match(r"blocks\.(\d+)\.attn\.", name):
                self.attention_points.setdefault(int(match[1]), set()).add(point)
        self.layers = sorted(self.attention_points)
        if not self.layers:
            raise ValueError(f"model {self.name!r} has no attention pattern hook in any layer")
        text_config = self.config and self.config.get_text_config()
        rope = getattr(text_config, "rope_parameters", None) or {}
        self.rope_threshold = self.n_ctx
        for parameters in rope, *rope.values():  # they may be keyed by layer type
            if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
                self.rope_threshold = parameters["original_max_position_embeddings"]

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(p.dtype for p in self.model.parameters() if p.is_floating_point())

    @property
    def heads(self) -> list[Head]:
        return [Head(layer, head) for layer in self.layers for head in range(self.n_heads)]

    @property
    def eos_token_ids(self) -> list[int]:
        generation_config = getattr(self.hf_model, "generation_config", None)
        token_ids = getattr(generation_config, "eos_token_id", None)
        return [token_ids] if isinstance(token_ids, int) else list(token_ids or [])

    @property
    def needs_whole_texts(self) -> bool:
        """Whether user hooks or an active intervention must see each text in one call."""
        if any(r.mode == "filter" or r.needs_whole_texts for r in self.state.ablations):
            return True
        return bool(self.list_user_hooks())

    def check_heads(self, names: Iterable[HeadName], parameter: str = "heads") -> list[Head]:
        """Parse `names` and drop duplicates. Raise `ValueError` if a head does not exist."""
        heads = []
        for head in map(Head.parse, list_head_names(names)):
            layer = check_layer(head.layer, self.layers, parameter)
            index = check_index("head", head.head, range(self.n_heads), parameter)
            heads.append(Head(layer, index))
        return list(dict.fromkeys(heads))

    def check_feature(self, name: FeatureName) -> Feature:
        """Parse `name`. Raise `ValueError` unless it is a metric of an existing layer or head."""
        feature = Feature.parse(name)
        if feature.metric in METRICS and METRICS[feature.metric].needs_predictions:
            raise ValueError(f"{feature} needs the model's output, and is not from a layer alone")
        check_choice("metric", feature.metric, LAYER_METRIC_NAMES, "feature")
        if feature.head is not None:
            check_index("head", feature.head, range(self.n_heads), "feature")
        return feature._replace(layer=check_layer(feature.layer, self.layers, "feature"))

    def get_hook_point(self, layer: int, hook_name: HookName) -> HookPoint:
        if (point := self._hook_points.get(f"blocks.{layer}.{hook_name}")) is None:
            raise ValueError(f"layer {layer} has no {hook_name} hook")
        return point

    def has_user_hooks(self, module: torch.nn.Module) -> bool:
        hooks = module._forward_hooks | module._forward_pre_hooks
        return bool(hooks) and any(self._is_user_hook(module, *item) for item in hooks.items())

    def list_user_hooks(self) -> list[str]:
        """List the modules that have a user's hook, added through TransformerLens or torch."""
        names = {}
        with self.state.lock:
            for name, module in self._iterate_modules():
                if self.has_user_hooks(module):
                    names.setdefault(module, getattr(module, "name", None) or name)
        return sorted(set(names.values()))

    @contextmanager
    def attach_hooks(self, hooks: Iterable[Hook], run_last: bool = False) -> Iterator[None]:
        """Run `hooks` after the existing ones and, with `run_last`, also after any added later.

        `hook_z` always has the shape `[batch, token, head, d_head]`.
        """
        with ExitStack() as stack:
            for hook in hooks:
                if hook.hook_name == HOOK_ROUTER:
                    stack.enter_context(self.register_internal_hook(self._hook_router(hook)))
                    continue
                point = self.get_hook_point(hook.layer, hook.hook_name)
                # Permanent, so that a user's reset_hooks() cannot silently end an ablation.
                point.add_hook(partial(self._call_hook, hook), is_permanent=True)
                handle = point.fwd_hooks[-1]
                stack.enter_context(self.register_internal_hook(handle.hook))
                stack.callback(_remove_lens_handle, point, handle)
                if run_last:
                    pre_hook = point.register_forward_pre_hook(partial(_move_to_end, handle.hook))
                    stack.enter_context(self.register_internal_hook(pre_hook))
            yield

    @contextmanager
    def register_internal_hook(self, handle: RemovableHandle) -> Iterator[None]:
        """Exclude a torch hook from `list_user_hooks`, and remove it on exit."""
        self.state.internal_hook_ids.add(handle.id)
        try:
            yield
        finally:
            handle.remove()
            self.state.internal_hook_ids.discard(handle.id)

    @contextmanager
    def lock_in_eval_mode(self) -> Iterator[None]:
        """Lock the model for one batch or step, with dropout disabled."""
        with self.state.lock_model(check_values=False), ExitStack() as stack:
            for _, module in self._iterate_modules():
                if module.training:
                    stack.callback(setattr, module, "training", True)
                    module.training = False
            yield

    @contextmanager
    def freeze_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for weight in self.model.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
            yield

    def _hook_router(self, hook: Hook) -> RemovableHandle:
        """Pass `hook` the `[batch * token, expert]` logits that transformers would record."""
        recorder = getattr(self.hf_model, "can_record_outputs", {}).get("router_logits")
        router_class = getattr(recorder, "target_class", ())
        modules = self.model.blocks[hook.layer].modules()
        router = next((module for module in modules if isinstance(module, router_class)), None)
        if recorder is None or router is None:
            raise ValueError(
                f"layer {hook.layer} of {self.name!r} has no router that transformers records"
            )

        def read_logits(_module: object, _args: object, output: Tensor | tuple) -> None:
            hook.function(output if isinstance(output, Tensor) else output[recorder.index])

        return router.register_forward_hook(read_logits)

    def _iterate_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        seen: set[torch.nn.Module] = set()
        yield from torch.nn.Module.named_modules(self.model, seen)
        if self.hf_model is not None:
            yield from self.hf_model.named_modules(seen)

    def _is_user_hook(self, module: torch.nn.Module, hook_id: int, hook: Callable) -> bool:
        if hook_id in self.state.internal_hook_ids:
            return False
        if isinstance(module, HookPoint):
            functions = {handle.hook.id: handle.user_hook for handle in module.fwd_hooks}
            return getattr(functions.get(hook_id), "__module__", None) != _BRIDGE_SETUP_MODULE
        library = getattr(getattr(hook, "func", hook), "__module__", "") or ""
        return library.partition(".")[0] not in _LIBRARIES

    def _call_hook(self, spec: Hook, tensor: Tensor, hook: HookPoint) -> Tensor | None:
        if spec.hook_name != HOOK_Z:
            return spec.function(tensor)
        # TransformerLens splits heads wrongly, or not at all, where values are narrower than keys.
        z = rearrange(tensor.flatten(2), "b q (head d) -> b q head d", head=self.n_heads)
        replacement = spec.function(z)
        return None if replacement is None else replacement.reshape(tensor.shape)


class ModelState:
    """The state that all lenses and threads share for one model.

    Attributes:
        lock: Serializes calls, because hooks apply to every thread. A block that runs the user's
            code, such as `Lens.ablate`, acquires it directly. A library call uses `lock_model`.
        weight_checksums: By `id(weight)`, for the duration of the outermost `lock_model`.
        weight_hashes: The latest `weights_hash` and `fingerprint`, by the checksum of all weights.
        check_source: Raises if the model is a stale copy. Its argument is `check_values`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ablations: list[InterventionRecord] = []
        self.internal_hook_ids: set[int] = set()
        self.revision: str | None = None
        self.commit: str | None = None
        self.weight_checksums: dict[int, str] = {}
        self.weight_hashes: dict[str, tuple[str, str]] = {}
        self.check_source: Callable[[bool], None] | None = None
        self._depth = 0

    @contextmanager
    def lock_model(self, check_values: bool = True) -> Iterator[None]:
        """Lock the model for one library call, during which each weight is checksummed only once.

        A per-step call passes `check_values=False`, so that `check_source` reads no weights.
        """
        with self.lock:
            self._depth += 1
            try:
                if self.check_source and self._depth == 1:
                    self.check_source(check_values)
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self.weight_checksums.clear()


_MODEL_STATES: WeakKeyDictionary[torch.nn.Module, ModelState] = WeakKeyDictionary()


def get_model_state(model: torch.nn.Module) -> ModelState:
    return _MODEL_STATES.setdefault(model, ModelState())


def _remove_lens_handle(point: HookPoint, handle: LensHandle) -> None:
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _move_to_end(handle: RemovableHandle, point: torch.nn.Module, _: object) -> None:
    point._forward_hooks[handle.id] = point._forward_hooks.pop(handle.id)
