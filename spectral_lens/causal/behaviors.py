"""Behaviours: differentiable features of the logits, such as the logit difference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from spectral_lens.data.corpus import Corpus
from spectral_lens.data.values import parse_json_cell
from spectral_lens.engine.batching import FLOAT_BYTES
from spectral_lens.engine.executor import ExecutionPlan
from spectral_lens.engine.frequency_filter import check_filtered_text, get_filtered_length
from spectral_lens.engine.reducer import LayerView, Predictions, Reducer
from spectral_lens.errors import BadTextError
from spectral_lens.identifiers import Feature
from spectral_lens.metrics import METRICS
from spectral_lens.model.adapter import HOOK_RESID_POST, Hook, ModelAdapter
from spectral_lens.model.session import InferenceSession
from spectral_lens.model.tokenization import TextTokenizer, TokenIds, Tokens
from spectral_lens.spectral.graph import upcast_for_solver

BehaviorName = Literal["logit_diff", "loss", "kl"]
LogitsFunction = Callable[..., object]
"""Takes one text's logits `[1, token, d_vocab]`, and optionally its row. Returns one number."""

_LOGIT_COPIES = 5  # the logits and log-probabilities of two runs, and their product
_UNEMBEDDING_TOLERANCE = 0.02  # relative, and above the rounding of bfloat16


class Behavior(Feature):
    """A feature of the logits. Its `layer` is the last, whose residual stream determines them."""

    function: LogitsFunction | None = None

    def __str__(self) -> str:
        return self.metric

    @staticmethod
    def from_input(value: object, adapter: ModelAdapter) -> "Behavior | None":
        """Parse a behaviour's name or a function of the logits. Return None for other values."""
        if not callable(value) and not (isinstance(value, str) and value in get_args(BehaviorName)):
            return value if isinstance(value, Behavior) else None
        name = value if isinstance(value, str) else getattr(value, "__name__", "function")
        name = f"{name}_of_logits" if name in METRICS else name.strip("<>")
        behavior = Behavior(name, adapter.n_layers - 1)
        behavior.function = None if isinstance(value, str) else value
        return behavior


@dataclass(frozen=True)
class TargetTokens(Tokens):
    """A text with what its behaviours need.

    Attributes:
        row: Its row of the corpus.
        answers: The ids of the correct next tokens. Without any, the response is scored.
        clean_ids: For `"kl"`, the tokens of the pair's clean text, or else its own.
        clean_residual: Their final residual stream at `scored_positions`.
    """

    row: dict[Any, Any] = field(default_factory=dict)
    answers: Sequence[int] = ()
    distractors: Sequence[int] = ()
    clean_ids: TokenIds | None = None
    clean_residual: Float[Tensor, "position d_model"] | None = None

    @property
    def scored_positions(self) -> slice:
        """The positions that predict the answer or, without one, the response."""
        return slice(-1, None) if self.answers else slice(self.first - 1, -1)


class ResidualReducer(Reducer[Tensor | None, Tensor]):
    """Returns the final residual stream at the scored positions, or at all for a function."""

    needs_prompt = False
    needs_pattern = False

    def __init__(self, behaviors: Sequence[Behavior], adapter: ModelAdapter) -> None:
        self.layers = [adapter.n_layers - 1]
        self._reads_all = any(behavior.function for behavior in behaviors)
        self._d_vocab = adapter.d_vocab

    def update(self, state: Tensor | None, view: LayerView) -> Tensor | None:
        return view.signal[self._get_positions(view.text)].clone() if view.last else None

    def finish(self, text: Tokens, states: list, predictions: Predictions | None) -> Tensor:
        return states[0]

    def memory(self, text: Tokens) -> tuple[int, int]:
        position_count = len(text.ids[self._get_positions(text)])
        return 0, _LOGIT_COPIES * FLOAT_BYTES * position_count * self._d_vocab

    def _get_positions(self, text: Tokens) -> slice:
        assert isinstance(text, TargetTokens)
        return slice(None) if self._reads_all else text.scored_positions


def check_differentiable(feature: Feature, values: Tensor) -> None:
    """Raise if the user's `feature` has no gradient, which would read as an effect of 0."""
    if not values.requires_grad:
        raise ValueError(f"{feature} has no gradient; compute it in torch, or use exact patching")


def get_pattern_layer(feature: Feature) -> int | None:
    """Return the layer whose attention patterns `feature` reads. A behaviour reads none."""
    return None if isinstance(feature, Behavior) else feature.layer


def add_targets(
    plan: ExecutionPlan,
    corpus: Corpus,
    behaviors: Sequence[Behavior],
    tokenizer: TextTokenizer,
    clean_indices: Iterable[int],
) -> ExecutionPlan:
    """Convert the texts of `plan` to `TargetTokens`, and check that they support `behaviors`."""
    adapter = plan.planner.adapter
    _check_unembedding(adapter)
    names = {behavior.metric for behavior in behaviors if not behavior.function}
    texts = []
    for text, row in zip(plan.texts, corpus.frame.to_dict("records"), strict=True):
        answers = _encode_tokens(row, "answer_tokens", tokenizer) if names else []
        distractors = []
        if "logit_diff" in names:
            distractors = _encode_tokens(row, "distractor_tokens", tokenizer)
            if not answers or not distractors:
                reason = "logit_diff needs an answer and a distractor; see `make_pairs`"
                raise BadTextError(text.id, reason)
        if names and not answers and text.first >= len(text):
            raise BadTextError(text.id, "has neither an answer nor a response token to score")
        check_filtered_text(text, get_filtered_length(adapter), bool(names) and not answers)
        texts.append(TargetTokens(**vars(text), row=row, answers=answers, distractors=distractors))
    if "kl" in names:
        sources = [replace(t, ids=texts[i].ids) for t, i in zip(texts, clean_indices, strict=True)]
        planner = replace(plan.planner, reducers=[ResidualReducer([], adapter)])
        outputs = ExecutionPlan(planner, sources).run()
        residuals = {text.position: residual.cpu() for text, (residual,) in outputs}
        texts = [
            replace(text, clean_ids=source.ids, clean_residual=residuals[text.position])
            for text, source in zip(texts, sources, strict=True)
        ]
    return replace(plan, texts=texts)


def compute_behaviors(
    behaviors: Sequence[Behavior],
    adapter: ModelAdapter,
    texts: Sequence[TargetTokens],
    residuals: Sequence[Float[Tensor, "position d_model"]],
) -> Float[Tensor, "text behavior"]:
    """Compute `behaviors`, on the CPU, from the outputs of their `ResidualReducer`."""

    def unembed_texts(rows: Sequence[Tensor]) -> Sequence[Tensor]:
        return compute_logits(adapter, torch.cat([*rows])).split([*map(len, rows)])

    reads_all = any(behavior.function for behavior in behaviors)
    logits = unembed_texts(residuals)
    clean_logits = logits
    if any(behavior.metric == "kl" and not behavior.function for behavior in behaviors):
        clean_logits = unembed_texts([text.clean_residual for text in texts])  # pyright: ignore[reportArgumentType]
    values = []
    for text, own, clean in zip(texts, logits, clean_logits, strict=True):
        scored = own[text.scored_positions] if reads_all else own
        for behavior in behaviors:
            if behavior.function:
                values.append(_call_function(behavior, own, text))
            else:
                values.append(_score_logits(behavior.metric, scored, clean, text))
    table = torch.stack(values).view(len(texts), -1).cpu()
    for row, column in (~table.isfinite()).nonzero().tolist():
        raise BadTextError(texts[row].id, f"its {behaviors[column]} is not finite")
    return table


def compute_logits(
    adapter: ModelAdapter, residual: Float[Tensor, "position d_model"]
) -> Float[Tensor, "position d_vocab"]:
    """Apply all that follows the last block. The result is in float32 or better."""
    model, output = adapter.model, residual[None].to(adapter.device)
    for name in "ln_final", "project_out", "unembed":
        output = getattr(model, name, torch.nn.Identity())(output)
    if adapter.hf_model is not None:
        output = model.adapter.apply_output_logits_transform(output)
    elif (cap := model.cfg.output_logits_soft_cap) > 0:
        output = cap * torch.tanh(output / cap)
    return upcast_for_solver(output[0])


def _score_logits(
    name: str,
    logits: Float[Tensor, "position d_vocab"],
    clean_logits: Float[Tensor, "position d_vocab"],
    text: TargetTokens,
) -> Float[Tensor, ""]:
    if name == "logit_diff":
        return logits[0, text.answers].logsumexp(0) - logits[0, text.distractors].logsumexp(0)
    logprobs = logits.log_softmax(-1)
    if name == "kl":
        clean = clean_logits.log_softmax(-1)
        return torch.linalg.vecdot(clean.exp(), clean - logprobs).mean()
    if text.answers:
        return -logprobs[0, text.answers].logsumexp(0)
    return -logprobs[range(len(logprobs)), text.ids[text.first :].tolist()].mean()


def _call_function(
    behavior: Behavior, logits: Float[Tensor, "token d_vocab"], text: TargetTokens
) -> Float[Tensor, ""]:
    assert behavior.function is not None
    parameters = signature(behavior.function).parameters.values()
    takes_row = sum(parameter.default is parameter.empty for parameter in parameters) > 1
    value = torch.as_tensor(behavior.function(logits[None], *[text.row] * takes_row))
    if value.numel() != 1:
        raise ValueError(f"{behavior} must return one number, not the shape {list(value.shape)}")
    if logits.requires_grad:
        check_differentiable(behavior, value)
    return value.reshape(()).to(logits)


def _encode_tokens(row: dict, column: str, tokenizer: TextTokenizer) -> list[int]:
    """Convert the tokens in a cell to distinct ids."""
    cell = parse_json_cell(row.get(column))
    ids = []
    for token in cell if isinstance(cell, list) else [cell] * isinstance(cell, str | int):
        token_ids: list = [token]
        if isinstance(token, str):
            # After a newline, so that SentencePiece adds no space of its own.
            encode = tokenizer.required_tokenizer.encode
            prefix, joined = (encode(s, add_special_tokens=False) for s in ("\n", "\n" + token))
            token_ids = joined[len(prefix) :] if joined[: len(prefix)] == prefix else []
        if len(token_ids) != 1 or token_ids[0] not in range(tokenizer.d_vocab):
            reason = f"{token!r} in {column} is not one token of the vocabulary"
            raise BadTextError(row["id"], reason)
        ids.append(int(token_ids[0]))
    return sorted(set(ids))


def _check_unembedding(adapter: ModelAdapter) -> None:
    """Raise unless `compute_logits` reproduces the model's own logits."""
    last_layer, streams = adapter.n_layers - 1, []
    if last_layer not in adapter.layers:
        raise ValueError(f"behaviours need attention in the last layer, which {adapter.name} lacks")
    if adapter.list_user_hooks() or adapter.state.ablations:  # They may expect the user's texts.
        return
    hooks = [Hook(last_layer, HOOK_RESID_POST, streams.append)]
    with adapter.lock_in_eval_mode(), torch.no_grad():
        expected = InferenceSession(adapter, length=2).process_chunk(torch.tensor([[0, 1]]), hooks)
        actual = compute_logits(adapter, streams[0][0])
    assert expected is not None
    if (actual - expected[0]).norm() > _UNEMBEDDING_TOLERANCE * actual.norm():
        raise ValueError(f"behaviours do not support the unembedding of {adapter.name}")
