"""The package's internal interface to the model of a `Lens`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from spectral_lens.config import AnalysisConfig, SolveOn
from spectral_lens.data.corpus import Corpus, parse_token_rows
from spectral_lens.engine.ablation import bind_counterparts
from spectral_lens.engine.batching import BatchPlanner
from spectral_lens.engine.executor import ExecutionPlan
from spectral_lens.engine.frequency_filter import check_filtered_text, get_filtered_length
from spectral_lens.engine.memory import MemoryBudget
from spectral_lens.engine.padding import get_pad_token_ids
from spectral_lens.engine.reducer import Reducer
from spectral_lens.errors import BadTextError, ErrorHandler, raise_error
from spectral_lens.model import fingerprint
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import TextTokenizer, Tokens, check_unpadded, configure_bos
from spectral_lens.provenance import BosPolicy, Provenance
from spectral_lens.runner.context import RunContext


@dataclass(eq=False)
class ModelRunner:
    """A model with its tokenizer and the execution options of `Lens`.

    Attributes:
        base_tokenizer: The tokenizer as it was loaded or passed.
        tokenizer: `base_tokenizer` with `prepend_bos` applied.
    """

    adapter: ModelAdapter
    base_tokenizer: PreTrainedTokenizerBase | None
    memory: float | None
    prepend_bos: bool | None
    solve_on: SolveOn

    def __post_init__(self) -> None:
        self.tokenizer, bos_policy = configure_bos(self.base_tokenizer, self.prepend_bos)
        self._bos_policy: BosPolicy = bos_policy
        self.text_tokenizer = TextTokenizer(
            self.tokenizer, self.adapter.n_ctx, self.adapter.d_vocab
        )

    def lock_model(self) -> AbstractContextManager[None]:
        return self.adapter.state.lock_model()

    def compute_model_key(self) -> str:
        return fingerprint.compute_model_key(self.adapter, self.tokenizer)

    def build_plan(
        self,
        corpus: Corpus,
        reducers: Sequence[Reducer],
        chat: bool = False,
        on_error: ErrorHandler = raise_error,
    ) -> ExecutionPlan:
        """Tokenize and validate every text of `corpus`, without running the model."""
        pad_token_ids = get_pad_token_ids(self.adapter.model, self.tokenizer)
        if not corpus.has_attention_mask:
            check_unpadded(corpus.frame["text"].tolist(), pad_token_ids)
        if prompts := parse_token_rows(corpus.frame.get("prompt")):
            check_unpadded(list(map(np.array, prompts)), pad_token_ids)
        planner = self.build_planner(reducers)
        texts = self._tokenize_corpus(corpus, chat, planner.needs_predictions, on_error)
        plan = ExecutionPlan.from_texts(planner, texts, on_error)
        bind_counterparts(self.adapter, plan.texts, len(corpus))
        return plan

    def build_planner(self, reducers: Sequence[Reducer]) -> BatchPlanner:
        """Build a planner for the memory that is free and the hooks that are attached now."""
        disable_batching = self.adapter.needs_whole_texts
        budget = MemoryBudget.for_model(self.adapter, self.memory)
        planner = BatchPlanner(
            self.adapter, budget, reducers, disable_batching, solve_on=self.solve_on
        )
        if planner.needs_predictions:
            return replace(planner, numeral_ids=self.text_tokenizer.numeral_ids)
        return planner

    def get_provenance(self, config: AnalysisConfig, corpus: Corpus) -> Provenance:
        """Describe all that would now determine the results for `corpus`, apart from its texts."""
        shapes = corpus.list_input_formats(config.chat)
        has_strings = any(isinstance(text, str) for text in corpus.frame["text"])
        uses_bos_policy = has_strings and shapes != ("chat",)
        template_hash = None
        if "chat" in shapes:
            template = str(getattr(self.tokenizer, "chat_template", None))
            template_hash = hashlib.sha256(template.encode()).hexdigest()[:16]
        with self.lock_model():
            run_provenance = Provenance(
                tokenizer_hash=fingerprint.hash_tokenizer(self.base_tokenizer),
                shapes=shapes,
                prepend_bos=self._bos_policy if uses_bos_policy else "default",
                chat_template=template_hash,
                closed_replies=False,
                ablated=tuple(self.adapter.state.ablations),
                hooks=tuple(self.adapter.list_user_hooks()),
            )
            model_provenance = fingerprint.describe_model(self.adapter)
        config = config.resolve_layers(self.adapter.layers)
        return model_provenance | Provenance.from_config(config) | run_provenance

    def _tokenize_corpus(
        self, corpus: Corpus, chat: bool, needs_predictions: bool, on_error: ErrorHandler
    ) -> Iterator[Tokens]:
        prompt_length = get_filtered_length(self.adapter)
        for row in corpus:
            try:
                text = self.text_tokenizer(row, chat)
                check_filtered_text(text, prompt_length, needs_predictions)
                yield text
            except BadTextError as error:
                on_error(error)


ModelRun = RunContext[ModelRunner]
