"""`Lens`, the public interface to a model."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import pandas as pd
import torch
from numpy.typing import ArrayLike
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from spectral_lens.config import (
    AblationMode,
    AnalysisConfig,
    Dtype,
    Graph,
    GraphName,
    SolveOn,
    Solver,
    check_choice,
    check_index,
    check_layer,
)
from spectral_lens.data.corpus import Corpus, Prompt, Prompts, SingleText, Texts, parse_token_rows
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.ablation import apply_ablation, parse_ablation
from spectral_lens.engine.frequency_filter import apply_filter
from spectral_lens.engine.generation import Sampler, generate_candidates
from spectral_lens.engine.memory import MemoryBudget
from spectral_lens.engine.padding import get_pad_token_ids
from spectral_lens.engine.reducer import Output, Reducer, State
from spectral_lens.errors import (
    Argument,
    BadTextError,
    ParameterError,
    SkippedWarning,
    raise_if_all_skipped,
)
from spectral_lens.explain.attribution import ExplanationReducer
from spectral_lens.explain.prefixes import PrefixUnit, compute_trajectory
from spectral_lens.explain.results import Comparison, Explanation, ExplanationRequest, Trajectory
from spectral_lens.identifiers import FeatureName, HeadName
from spectral_lens.metrics import MetricSelection
from spectral_lens.model import loading
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.provenance import FilterRecord
from spectral_lens.reducers.differentiable import Watched, watch_feature
from spectral_lens.reducers.registry import build_reducers, collect_measurements
from spectral_lens.reducers.spectrum import SpectrumReducer, TextSpectrum
from spectral_lens.runner.context import open_run
from spectral_lens.runner.model_runner import ModelRunner


class Lens:
    """A model whose attention is analysed as graphs over tokens. The model is not modified.

    Args:
        model: A `TransformerBridge`, a `HookedTransformer`, or a causal model of transformers.
            For the last, `lens.model` is a bridge that shares its weights and nothing else.
        tokenizer: By default the model's own, as Hugging Face loads it.
        memory: GiB that a forward pass may use beyond the weights. By default, 80% of what is free.
        prepend_bos: Whether each text begins with a BOS token. By default the tokenizer decides.
            Token ids and the output of a chat template are never changed.
        solve_on: Where graphs are solved when the model is on an accelerator: on the `"cpu"` or
            on the `"device"`. `"auto"` uses a CUDA device from torch 2.12 on, and any device for
            graphs of over 1,024 tokens. The results are equal up to rounding.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        memory: float | None = None,
        prepend_bos: bool | None = None,
        solve_on: SolveOn = "auto",
    ) -> None:
        check_choice("solve_on", solve_on, SolveOn)
        if memory is not None and not memory > 0:
            raise ParameterError(Argument("memory", memory), " must be a positive number of GiB")
        if isinstance(model, PreTrainedModel):
            if tokenizer is None and model.name_or_path:
                commit = getattr(model.config, "_commit_hash", None)
                tokenizer = loading.load_tokenizer(model.name_or_path, commit)
            model = loading.get_or_build_bridge(model, tokenizer)
        self.adapter = ModelAdapter(model)
        self.model = self.adapter.model
        if tokenizer is None:
            commit = self.adapter.state.commit
            tokenizer = loading.load_original_tokenizer(self.model.tokenizer, commit)
        self.runner = ModelRunner(self.adapter, tokenizer, memory, prepend_bos, solve_on)
        self.tokenizer = self.runner.tokenizer

    def __repr__(self) -> str:
        adapter = self.adapter
        dtype = str(adapter.dtype).removeprefix("torch.")
        shape = f"{adapter.n_layers} layers of {adapter.n_heads} heads"
        return f"Lens({adapter.name!r}, {shape}, {dtype} on {adapter.device})"

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: Dtype | torch.dtype | None = None,
        memory: float | None = None,
        prepend_bos: bool | None = None,
        solve_on: SolveOn = "auto",
        trust_remote_code: bool = False,
        **options: object,
    ) -> "Lens":
        """Load a model with safetensors weights. The other arguments are those of `Lens`.

        Args:
            name: A hub name or a directory. A LoRA adapter is merged into its base model, which
                needs the peft package.
            revision: A hub model's branch, tag or commit. By default `main`.
            device: By default the best one available. `"auto"` spreads the model over all GPUs.
            dtype: By default float32, or bfloat16 on a CUDA device that supports it natively.
            trust_remote_code: Allow the model's repository to run its own code.
            **options: For transformers' `from_pretrained`, such as `quantization_config`.
        """
        model, tokenizer = loading.load_model(
            name, revision, device, dtype, trust_remote_code, options
        )
        return cls(
            model, tokenizer=tokenizer, memory=memory, prepend_bos=prepend_bos, solve_on=solve_on
        )

    def analyze(
        self,
        texts: Texts,
        per_head: bool = False,
        layers: Iterable[int] | None = None,
        metrics: MetricSelection | None = None,
        *,
        prompts: Prompts | None = None,
        attention_mask: ArrayLike | None = None,
        graph: GraphName | Graph = "paper",
        solver: Solver = "exact",
        chat: bool = False,
        prepend_bos: bool | None = None,
        skip_bad: bool = False,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Measure texts, and return one row per text and layer (and head), in input order.

        Args:
            texts: A string, strings, token ids, a DataFrame, a Hugging Face data set, or a `Path`.
            per_head: Return one row per head instead of one per layer.
            layers: By default, all with attention. Negative ones count from the end. The forward
                pass stops after the last.
            metrics: Names of metrics or of their families, or your own `Metric`. The families
                are `"diagnostics"` (the default), `"eigenvalues"`, `"moments"`, `"gated"`,
                `"confidence"` and, for a mixture of experts, `"routing"`.
            prompts: What precedes each text: a string or token ids, one for all or one for each.
            attention_mask: For a padded batch of token ids, 1 at each real token.
            graph: `"paper"`, `"response"`, `"head"` or a `Graph`. It does not affect the moments.
            solver: `"lanczos"` is for thousands of tokens, and gives no `entropy`.
            chat: Apply the model's chat template to prompt and text.
            prepend_bos: Overrides the lens's setting for this call.
            skip_bad: Skip texts that cannot be analysed. They are listed in a warning and in
                `table.attrs["spectral_lens"]["skipped"]`.
            progress: Show a progress bar.
        """
        runner = self.runner
        if prepend_bos is not None:
            runner = replace(runner, prepend_bos=prepend_bos)
        config = AnalysisConfig.from_options(per_head, layers, metrics, graph, solver, chat)
        config = config.resolve_layers(self.adapter.layers)
        corpus = Corpus.from_input(texts, prompts, attention_mask)
        reducers = build_reducers(config, self.adapter.n_heads)
        with (
            open_run(runner, progress=progress, skip=BadTextError if skip_bad else None) as run,
            run.show_progress("Analysing", len(corpus)),
        ):
            plan = runner.build_plan(corpus, reducers, chat, run.handle_error)
            results = run.track_progress(plan.run())
            measurements = collect_measurements(results, config.metric_names, run.skipped)
            provenance = runner.get_provenance(config, corpus)
        raise_if_all_skipped(run.skipped, len(corpus))
        if run.skipped:
            message = "skipped " + "; ".join(map(str, run.skipped))
            warnings.warn(message, SkippedWarning, stacklevel=2)
        return measurements.join_input_columns(corpus).to_table(provenance)

    def spectrum(
        self,
        text: SingleText,
        layer: int,
        head: int | None = None,
        *,
        prompt: Prompt | None = None,
        graph: GraphName | Graph = "paper",
    ) -> TextSpectrum:
        """Compute one text's graph at a layer or head, with its eigenvalues and mode energies."""
        layer = check_layer(layer, self.adapter.layers, "layer")
        if head is not None:
            head = check_index("head", head, range(self.adapter.n_heads))
        n_heads = self.adapter.n_heads
        reducer = SpectrumReducer(
            layer, head, n_heads, Graph.named(graph), self.runner.text_tokenizer
        )
        return self.reduce(Corpus.from_single_text(text, prompt), reducer)[0]

    def explain(
        self,
        text: SingleText,
        feature: FeatureName,
        prompt: Prompt | None = None,
        *,
        graph: GraphName | Graph = "paper",
        chat: bool = False,
        view: bool = True,
    ) -> Explanation:
        """Attribute a feature of one text exactly to its tokens, and to edges where possible.

        Args:
            text: A string, token ids, or one row of a corpus.
            feature: Such as `"hfer@3"`, or `"energy@5.1"` for layer 5, head 1.
            prompt: What precedes the text, as a string or token ids.
            graph: How attention becomes a graph: `"paper"`, `"response"`, `"head"` or a `Graph`.
            chat: Apply the model's chat template to prompt and text.
            view: Also solve the other layers and heads, for the interactive view. That is most
                of the work, so turn it off when you need only the numbers.
        """
        corpus = Corpus.from_single_text(text, prompt)
        with open_run(self.runner):
            request = self._build_request(corpus, feature, graph, chat)
            reducer = ExplanationReducer(request, self.adapter, self.runner.text_tokenizer, view)
            return register_inputs(self.reduce(corpus, reducer, chat=chat)[0], corpus)

    def compare(
        self,
        valid: SingleText,
        twin: SingleText,
        feature: FeatureName,
        prompt: Prompt | None = None,
        *,
        graph: GraphName | Graph = "paper",
        chat: bool = False,
        view: bool = True,
    ) -> Comparison:
        """Explain a feature of a minimal pair, and attribute the difference to the tokens.

        Both texts follow the same prompt. The other arguments are those of `explain`.
        """
        explain = partial(self.explain, feature=feature, prompt=prompt, graph=graph, chat=chat)
        with open_run(self.runner):
            explanations = explain(valid, view=view), explain(twin, view=view)
        return register_inputs(Comparison(*explanations), *explanations)

    def trajectory(
        self,
        text: SingleText,
        feature: FeatureName,
        prompt: Prompt | None = None,
        *,
        by: PrefixUnit = "token",
        graph: GraphName | Graph = "paper",
        chat: bool = False,
        progress: bool = False,
    ) -> Trajectory:
        """Measure a feature on each prefix of a text as `analyze` would, in one forward pass.

        A prefix includes all of `prompt`, and ends at a token or, with `by="line"`, at a line
        that is not blank. The other arguments are those of `explain` and `analyze`.
        """
        check_choice("by", by, PrefixUnit)
        corpus = Corpus.from_single_text(text, prompt)
        with open_run(self.runner, progress=progress) as run:
            request = self._build_request(corpus, feature, graph, chat)
            plan = self.runner.build_plan(corpus, [], chat)
            trajectory = compute_trajectory(plan, request, self.runner.text_tokenizer, by, run)
        return register_inputs(trajectory, corpus)

    def reduce(
        self,
        texts: Texts,
        reducer: Reducer[State, Output],
        *,
        prompts: Prompts | None = None,
        attention_mask: ArrayLike | None = None,
        chat: bool = False,
    ) -> list[Output]:
        """Run your own `Reducer` during the forward pass, and return its result for each text."""
        for layer in reducer.layers:
            check_index("layer", layer, self.adapter.layers, "reducer")
        corpus = Corpus.from_input(texts, prompts, attention_mask)
        with open_run(self.runner):
            plan = self.runner.build_plan(corpus, [reducer], chat)
            outputs = {text.position: output for text, (output,) in plan.run()}
        return [outputs[position] for position in sorted(outputs)]

    @contextmanager
    def ablate(
        self,
        heads: Iterable[HeadName],
        mode: AblationMode | Literal["paired"] = "zero",
        *,
        reference: Texts | None = None,
        positions: Iterable[int] | None = None,
        chat: bool = False,
        seed: int = 0,
    ) -> Iterator[None]:
        """Replace the outputs of heads and MLPs, for every use of the model inside the block.

        Other threads' calls on the model's lenses wait until the block ends.

        Args:
            heads: `(layer, head)` pairs, or names such as `"L5H1"`, `"5.1"` and `"mlp.3"`.
            mode: `"zero"`; `"mean"`, the mean over the reference's tokens; `"resample"`, the
                outputs on the reference's texts, position by position; or `"paired"`, which gives
                each text the outputs on the equally long reference text with the same index.
            reference: Texts other than those you analyse. Every mode but `"zero"` needs them.
            positions: The only tokens to ablate. Negative indices count from each text's end.
                They, like `"paired"`, need whole texts, and so exclude generation.
            chat: Apply the chat template to the reference.
            seed: Determines the order of the reference's texts for `"resample"`.
        """
        check_choice("mode", mode, [*get_args(AblationMode), "paired"])
        record = parse_ablation(self.adapter, heads, mode, positions)
        with self.adapter.state.lock:
            plan = None
            if mode != "zero" and reference is not None:
                plan = self.runner.build_plan(Corpus.from_input(reference), [], chat)
            pad_token_ids = get_pad_token_ids(self.model, self.tokenizer)
            with apply_ablation(self.adapter, record, plan, pad_token_ids, seed):
                yield

    def filter_frequencies(
        self,
        layers: Iterable[int],
        band: tuple[float, float],
        prompt_length: int,
        *,
        scale: float | None = None,
        include_sink: bool = False,
        control: bool = False,
        seed: int = 0,
    ) -> AbstractContextManager[None]:
        """Filter the prompt's residual stream `X`, for every use of the model inside the block.

        After each of `layers`, `X` becomes `U diag(gain) U' X`, where `U` holds the modes of that
        layer's graph on the prompt. That mixes the prompt's tokens, so logits are predictions only
        from its last token on. Other threads' calls wait, as for `ablate`.

        Args:
            band: The modes to keep, as fractions of their ranks. `(0.5, 1)` is those that `hfer`
                counts. Tied modes get their mean gain.
            prompt_length: How many of each text's first tokens are the prompt, including a BOS
                token and excluding padding. The model must get them in one call.
            scale: Multiply the band by this, and leave the other modes unchanged.
            include_sink: Put the first token in the graph, as the paper does. Its residual can
                hold 99% of the energy, which the filter then spreads over the other tokens.
            control: Make a change of equal energy along random orthogonal modes instead.
            seed: The seed of the control's modes.
        """
        config = AnalysisConfig.from_options(layers=layers).resolve_layers(self.adapter.layers)
        record = FilterRecord(
            layers=config.layers or (),
            band=band,
            prompt_length=prompt_length,
            scale=scale,
            include_sink=include_sink,
            control_seed=seed if control else None,
        )
        return apply_filter(self.adapter, record, get_pad_token_ids(self.model, self.tokenizer))

    def watch(
        self, feature: FeatureName, *, graph: GraphName | Graph = "paper", response_start: int = 0
    ) -> AbstractContextManager[Watched]:
        """Compute a differentiable feature of your own calls to the model inside the block.

        The block gives a function that TransformerLens's patching functions take as their metric.
        It ignores its argument, and returns the feature's mean over the latest call's texts.
        A padded batch needs the `attention_mask` in your call to the model.

        Args:
            feature: Such as `"entropy@7"`, or `"fiedler@5.1"` for layer 5, head 1.
            graph: How attention becomes a graph: `"paper"`, `"response"`, `"head"` or a `Graph`.
            response_start: The number of prompt tokens in each text.
        """
        graph = Graph.named(graph)
        return watch_feature(self.adapter, feature, graph, response_start, self.tokenizer)

    def sample(
        self,
        prompts: Texts,
        n: int = 16,
        *,
        temperature: float = 0.7,
        max_new_tokens: int = 256,
        stop: Sequence[str] = (),
        chat: bool = False,
        seed: int = 0,
        save_as: str | Path | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Sample `n` candidates for each prompt, and return them as a corpus.

        Args:
            prompts: Strings, token ids, or rows with a `prompt` (and optionally an `id`).
            temperature: Divides the logits before the softmax. At 0, decoding is greedy.
            max_new_tokens: A candidate that is truncated here has `finished` false.
            stop: Strings at which a candidate ends.
            chat: Apply the chat template to each prompt.
            seed: The same seed, prompt and `n` give the same candidates.
            save_as: Save checkpoints in `<save_as>.work`, and resume from them.
            progress: Show a progress bar.
        """
        for name, count in ("n", n), ("max_new_tokens", max_new_tokens):
            if not count >= 1:
                raise ParameterError(Argument(name, count), " must be positive")
        if not temperature >= 0:
            raise ParameterError(Argument("temperature", temperature), " must be at least 0")
        stop = [stop] if isinstance(stop, str) else stop
        if "" in stop:
            raise ParameterError(Argument("stop", ""), " must not be empty")
        text_tokenizer = self.runner.text_tokenizer
        if token_rows := parse_token_rows(prompts):
            prompts = [text_tokenizer.decode_prompt(token_ids) for token_ids in token_rows]
        sampler = Sampler(
            adapter=self.adapter,
            text_tokenizer=text_tokenizer,
            budget=MemoryBudget.for_model(self.adapter, self.runner.memory),
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            stop=stop,
            seed=seed,
        )
        with open_run(self.runner, save_as, progress=progress) as run:
            return generate_candidates(sampler, prompts, n, chat, run)

    def _build_request(
        self, corpus: Corpus, name: FeatureName, graph: GraphName | Graph, chat: bool
    ) -> ExplanationRequest:
        feature = self.adapter.check_feature(name)
        per_head = feature.head is not None
        config = AnalysisConfig.from_options(
            per_head, feature.layer, feature.metric, graph, chat=chat
        )
        return ExplanationRequest(feature, config.graph, self.runner.get_provenance(config, corpus))
