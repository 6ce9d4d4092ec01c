"""The public reducer protocol, and the activations and predictions that a reducer receives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, cast

from jaxtyping import Float
from torch import Tensor

from spectral_lens.config import SignalSource
from spectral_lens.model.tokenization import Tokens

READER_ATTRIBUTES = (
    "signal_source",
    "needs_pattern",
    "needs_predictions",
    "needs_values",
    "needs_prompt",
)
"""What a reducer reads, which a reducer that wraps it must copy."""

ReducerSource = SignalSource | Literal["router_logits"]
State = TypeVar("State")
Output = TypeVar("Output")


@dataclass(frozen=True)
class Predictions:
    """Statistics of the model's next-token distribution, for each token but the first.

    Attributes:
        logprob: The log-probability of the actual token.
        entropy: The entropy of the distribution.
        value_logprob: For a token that is a number, its log-probability conditional on the next
            token being a number. For any other token, `logprob`.
        value_entropy: The entropy conditional on the next token being a number.
        top_logprob: The mean log-probability of the 20 likeliest tokens.
        certainty: The Kullback-Leibler divergence of the distribution from the uniform one,
            `-mean(log(V p))` over the `V` tokens of the vocabulary.
    """

    logprob: Float[Tensor, "*text n_minus_1"]
    entropy: Float[Tensor, "*text n_minus_1"]
    value_logprob: Float[Tensor, "*text n_minus_1"]
    value_entropy: Float[Tensor, "*text n_minus_1"]
    top_logprob: Float[Tensor, "*text n_minus_1"]
    certainty: Float[Tensor, "*text n_minus_1"]


@dataclass(frozen=True)
class LayerView:
    """One layer's activations for one text, without padding: all rows, or the next chunk.

    Attributes:
        text: The whole tokenized text.
        layer: The 0-based index of the block.
        pattern: Attention from the chunk's `q` tokens to all `k` tokens so far.
        signal: The reducer's `signal_source`, for all `k` tokens so far.
        values: The heads' outputs for the chunk, if a reducer `needs_values`.
    """

    text: Tokens
    layer: int
    pattern: Float[Tensor, "head q k"]
    signal: Float[Tensor, "k d"]
    values: Float[Tensor, "q head d_head"] | None = None

    @property
    def offset(self) -> int:
        """The position of the chunk's first token."""
        return self.pattern.shape[-1] - self.pattern.shape[-2]

    @property
    def last(self) -> bool:
        """Whether the text ends with this chunk."""
        return self.pattern.shape[-1] == len(self.text)

    def rows_from(self, position: int) -> Float[Tensor, "head rows k"]:
        """Return the pattern's rows for the tokens from `position` on. There may be none."""
        return self.pattern[:, max(0, position - self.offset) :]


class Reducer(Generic[State, Output]):
    """Reduces activations to a small result during the forward pass. Subclass it to add a metric.

    Attributes:
        layers: The layers that `update` sees.
        signal_source: What `LayerView.signal` holds: by default the residual stream after the
            layer, another `Graph.source` with the heads concatenated, or `"router_logits"`.
        needs_pattern: If false, `LayerView.pattern` may have no heads, which saves building it.
        needs_predictions: Run the model to its end, and give `finish` the `Predictions`.
        needs_values: Fill `LayerView.values`.
        needs_prompt: Whether it reads the prompt's rows of the pattern, or the predictions
            of the prompt's tokens. If not, `update` may miss chunks that lie within the prompt,
            and those predictions may be NaN.
        chunked_pass_count: The usual number of passes over a chunked text (see `again`). It only
            informs the choice of prefixes to share.
    """

    layers: Sequence[int] = ()
    signal_source: ReducerSource = "resid_post"
    needs_pattern: bool = True
    needs_predictions: bool = False
    needs_values: bool = False
    needs_prompt: bool = True
    chunked_pass_count: int = 1

    def check(self, text: Tokens) -> None:
        """Raise `BadTextError` for a text that cannot be measured, before the model starts."""

    def update(self, state: State | None, view: LayerView) -> State:
        """Return the state of one text at one layer after `view`. `state` is None at first."""
        raise NotImplementedError

    def finish(self, text: Tokens, states: list[State], predictions: Predictions | None) -> Output:
        """Return the text's result, from its `states` in the order of `layers`."""
        return cast(Output, states)

    def again(self, state: State) -> bool:
        """Return whether `state` needs another pass over the text, from its first chunk."""
        return False

    def memory(self, text: Tokens) -> tuple[int, int]:
        """Return the bytes of one layer's state between chunks, and of its working memory."""
        return 0, 0
