"""Incremental verifier scores for a text during its generation."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from spectral_lens.data.corpus import Corpus
from spectral_lens.errors import ShortTextError
from spectral_lens.lens import Lens
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.model.tokenization import Tokens
from spectral_lens.reducers.incremental import IncrementalState, advance_states
from spectral_lens.reducers.registry import build_reducers, collect_measurements
from spectral_lens.verify.verifier import Verifier

Messages = Sequence[Mapping[str, str]]

_PLACEHOLDER_TEXT = "a short reply"  # lets the prompt be validated and processed before any text


class Monitor:
    """Scores a growing text, and runs the model only on the new tokens.

    The score equals that of `verify` or `rerank` on the whole text so far, however the text was
    split. While your own hooks are attached, the model processes the whole text each time.

    Args:
        lens: The verifier's model.
        verifier: A verifier, its file, `"gsm8k"` or `"math"`.
        prompt: What precedes the text: a string, or the messages of a chat. It is processed
            immediately, so that forks share its cache.

    Attributes:
        text: The text so far.
        score: Its score. For a text that is too short to measure, it is what `verify` gives such a
            text, or 0 for a ranker.
    """

    def __init__(
        self, lens: Lens, verifier: Verifier | str | Path, prompt: str | Messages = ""
    ) -> None:
        self._runner = lens.runner
        self._verifier = Verifier.resolve(verifier)
        corpus = _build_placeholder_corpus(prompt)
        (self._row,) = corpus
        adapter = self._verifier.prepare_lens(lens, corpus).adapter
        with lens.runner.lock_model():
            analysis = self._verifier.build_analysis(lens, corpus).resolve_layers(adapter.layers)
            self._analysis = analysis
            self._ablations = list(adapter.state.ablations)
            self._provenance = lens.runner.get_provenance(analysis, corpus)
            reducers = build_reducers(analysis, adapter.n_heads)
            plan = lens.runner.build_plan(corpus, reducers, analysis.chat)
            (tokens,) = plan.texts
            self._prompt = tokens.prefix(tokens.start) if tokens.start else None
            self._prompt_states: dict[bool, IncrementalState] = {}  # one dict for all forks
            self._state = IncrementalState.create_empty(plan.planner, past_rope_switch=False)
            if not adapter.needs_whole_texts:
                self._state = self._get_prompt_state(tokens.start >= adapter.rope_threshold)
        self.text = ""
        self.score = self._verifier.neutral_score

    def __repr__(self) -> str:
        return f"Monitor({len(self.text)} characters, score {self.score:.3g})"

    def extend(self, text: str) -> float:
        """Append `text`, and return the new score. An error leaves the monitor unchanged."""
        return Monitor.extend_all([self], [text])[0]

    @staticmethod
    def extend_all(monitors: Sequence["Monitor"], texts: Sequence[str]) -> list[float]:
        """Extend each monitor by its text, and return the new scores.

        Forks, and monitors of the same lens and `Verifier` object, share a call to the model. An
        error leaves all monitors unchanged.
        """
        if isinstance(texts, str) or not len(texts) == len(monitors) == len(set(monitors)):
            raise ValueError(
                f"texts must have one string for each of {len(monitors)} distinct monitors"
            )
        groups = defaultdict(dict)
        for monitor, text in zip(monitors, texts, strict=True):
            if not isinstance(text, str):
                raise ValueError(f"text must be a string; got {type(text).__name__}")
            groups[id(monitor._runner), id(monitor._verifier)][monitor] = monitor.text + text
        scores = {}
        for group in groups.values():
            scores |= _score_monitors(group)
        for monitor, text in zip(monitors, texts, strict=True):
            monitor.text, monitor.score = monitor.text + text, scores[monitor]
        return [monitor.score for monitor in monitors]

    def fork(self) -> "Monitor":
        """Return an independent monitor at the same text. The two share their cached state."""
        return copy.copy(self)

    def _tokenize_text(self, text: str) -> Tokens:
        if self._runner.adapter.state.ablations != self._ablations:
            raise ValueError("the ablated heads have changed since this monitor was created")
        tokens = self._runner.text_tokenizer(self._row._replace(text=text), self._analysis.chat)
        self._state.planner.check_text(tokens)
        return tokens

    def _rewind_state(self, tokens: Tokens, needs_whole_text: bool) -> IncrementalState:
        """Return the longest cached state that `tokens` continue."""
        planner, past_rope_switch = (
            self._state.planner,
            len(tokens) > self._runner.adapter.rope_threshold,
        )
        if needs_whole_text:
            planner = replace(planner, disable_batching=True)
            return IncrementalState.create_empty(planner, past_rope_switch)
        # Across LongRoPE's switch every token's activations change, the prompt's too.
        is_reusable = past_rope_switch == self._state.past_rope_switch
        return (
            (self._state.rewind_for(tokens) if is_reusable else None)
            or self._get_prompt_state(past_rope_switch).rewind_for(tokens)
            or IncrementalState.create_empty(planner, past_rope_switch)
        )

    def _score_state(self, state: IncrementalState, tokens: Tokens) -> float:
        results = [state.compute_results(tokens)]
        measurements = collect_measurements(results, self._analysis.metric_names)
        features = FeatureMatrix.from_measurements(measurements, self._provenance)
        return self._verifier.score_features(features).item()

    def _get_prompt_state(self, past_rope_switch: bool) -> IncrementalState:
        """Process the prompt for one side of LongRoPE's switch, once for all forks."""
        if past_rope_switch not in self._prompt_states:
            state = IncrementalState.create_empty(self._state.planner, past_rope_switch)
            self._prompt_states[past_rope_switch] = (
                advance_states([state], [self._prompt])[0] if self._prompt else state
            )
        return self._prompt_states[past_rope_switch]


def _score_monitors(texts: Mapping[Monitor, str]) -> dict[Monitor, float]:
    """Score the whole `texts` of monitors with one lens and verifier, and cache their states."""
    adapter = next(iter(texts))._runner.adapter
    scores, pending = {monitor: monitor._verifier.neutral_score for monitor in texts}, {}
    with adapter.state.lock_model(check_values=False):  # a checksum would cost more than a step
        for monitor, text in texts.items():
            with suppress(ShortTextError):
                pending[monitor] = monitor._tokenize_text(text)
        needs_whole_text = adapter.needs_whole_texts
        states = [
            monitor._rewind_state(tokens, needs_whole_text) for monitor, tokens in pending.items()
        ]
        states = advance_states(states, list(pending.values())) if states else []
        for (monitor, tokens), state in zip(pending.items(), states, strict=True):
            scores[monitor] = monitor._score_state(state, tokens)
            if not needs_whole_text:
                monitor._state = state
    return scores


def _build_placeholder_corpus(prompt: str | Messages) -> Corpus:
    if isinstance(prompt, str):
        return Corpus.from_input([_PLACEHOLDER_TEXT], prompt or None)
    reply = {"role": "assistant", "content": _PLACEHOLDER_TEXT}
    return Corpus.from_input([{"messages": [*prompt, reply]}])
