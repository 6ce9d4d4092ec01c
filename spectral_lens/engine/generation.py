"""Sampling candidate responses to prompts, as a table in the input format."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from spectral_lens.data.corpus import Corpus, Texts, read_corpus
from spectral_lens.data.finish_reasons import STATUS_FIELDS, parse_status
from spectral_lens.data.grading import LABEL_OF_GRADE
from spectral_lens.data.normalization import rename_conflicting_columns
from spectral_lens.data.source_tables import normalize_header
from spectral_lens.data.sources import register_inputs
from spectral_lens.engine.batching import FLOAT_BYTES, BatchPlanner, count_cache_bytes
from spectral_lens.engine.memory import GIB, MemoryBudget, map_with_oom_retry
from spectral_lens.errors import BadTextError
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.session import InferenceSession
from spectral_lens.model.tokenization import TextTokenizer, TokenIds, Tokens
from spectral_lens.runner.context import RunContext
from spectral_lens.storage.checkpoints import pack_json, unpack_json

_CACHE_COPIES = 2  # growing a cache, or dropping rows from it, copies it
_LOGIT_COPIES = 8  # the logits, their softmax, and its cumulative sum in float64

# Input columns with these names would be read as properties of the sampled texts.
_PER_TEXT_COLUMNS = ("text", "label", "author", "final_answer", "reward", "finished")

Uniforms = Float[Tensor, "token candidate"]


class Candidate(NamedTuple):
    """A sampled text. `finished` is false if it was truncated at `max_new_tokens`."""

    text: str
    finished: bool


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """A model with the settings of `Lens.sample`."""

    adapter: ModelAdapter
    text_tokenizer: TextTokenizer
    budget: MemoryBudget
    temperature: float
    max_new_tokens: int
    stop: Sequence[str]
    seed: int

    def sample_prompt(self, prompt: Tokens, count: int) -> list[Candidate]:
        """Sample `count` candidates, which depend on neither other prompts nor the budget."""
        generator = torch.Generator().manual_seed(zlib.crc32(prompt.ids.tobytes(), self.seed))
        # One random number for each token: `multinomial` would draw `d_vocab` of them.
        uniforms = torch.rand(self.max_new_tokens, count, generator=generator, dtype=torch.float64)
        batches = uniforms.split(self._get_batch_size(prompt), 1)

        def split_batch(batch: Uniforms) -> Sequence[Uniforms]:
            if batch.shape[1] == 1:
                raise BadTextError(prompt.id, "memory ran out; sample fewer tokens")
            return batch.chunk(2, 1)

        with self.adapter.lock_in_eval_mode(), torch.no_grad():
            session = self._prefill_prompt(prompt)
            results = map_with_oom_retry(
                lambda batch: self._generate_batch(session.fork(), prompt.ids, batch),
                batches,
                split_batch,
            )
            return list(chain.from_iterable(results))

    def _get_batch_size(self, prompt: Tokens) -> int:
        adapter, total_bytes = self.adapter, self.budget.total_bytes
        cache_bytes = count_cache_bytes(
            adapter, len(prompt) + self.max_new_tokens, adapter.n_layers
        )
        byte_count = _CACHE_COPIES * cache_bytes + _LOGIT_COPIES * FLOAT_BYTES * adapter.d_vocab
        if byte_count > total_bytes:
            raise BadTextError(
                prompt.id,
                f"one candidate needs about {byte_count / GIB:.3g} GiB, and "
                f"{total_bytes / GIB:.3g} GiB is free; sample fewer tokens, or use more memory",
            )
        return total_bytes // byte_count

    def _prefill_prompt(self, prompt: Tokens) -> InferenceSession:
        """Process all of `prompt` but its last token. User hooks need it in one call instead."""
        session = InferenceSession(self.adapter)
        if len(prompt) > 1 and not self.adapter.needs_whole_texts:
            batch = BatchPlanner(self.adapter, self.budget, []).create_batch([prompt], 0)
            for chunk in torch.from_numpy(prompt.ids[None, :-1]).long().split(batch.chunk_size, 1):
                session.process_chunk(chunk, stop_after=self.adapter.n_layers - 1)
        return session

    def _generate_batch(
        self, session: InferenceSession, prompt_ids: TokenIds, uniforms: Uniforms
    ) -> list[Candidate]:
        eos_ids = [self.text_tokenizer.required_tokenizer.eos_token_id, *self.adapter.eos_token_ids]
        completions: list[list[int]] = [[] for _ in range(uniforms.shape[1])]
        active = list(range(len(completions)))  # the candidate in each row of the session
        tokens = torch.from_numpy(prompt_ids[None, session.position :]).long()
        for step, step_uniforms in enumerate(uniforms):
            logits = session.process_chunk(tokens)
            assert logits is not None
            if step == 0:
                session.select_rows([0] * len(active))
            logits = logits[:, -1].expand(len(active), -1)
            tokens = self._sample_tokens(logits, step_uniforms[active])
            unfinished_rows = []
            for row, token in enumerate(tokens[:, 0].tolist()):
                if token not in eos_ids:
                    ids = completions[active[row]]
                    ids.append(token)
                    if not any(stop in self._decode_ids(prompt_ids, ids) for stop in self.stop):
                        unfinished_rows.append(row)
            if len(unfinished_rows) < len(active):
                active = [active[row] for row in unfinished_rows]
                if not active:
                    break
                session.select_rows(unfinished_rows)
                tokens = tokens[unfinished_rows]
        texts = [self._decode_ids(prompt_ids, ids) for ids in completions]
        for stop in self.stop:
            texts = [text.partition(stop)[0] for text in texts]
        return [Candidate(text, index not in active) for index, text in enumerate(texts)]

    def _sample_tokens(
        self, logits: Float[Tensor, "row d_vocab"], uniforms: Float[Tensor, " row"]
    ) -> Int[Tensor, "row 1"]:
        logits = logits.float().cpu()
        if not logits.amax(-1).isfinite().all():
            raise ValueError("the model's logits are not finite; try float32")
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        cumulative = (logits / self.temperature).softmax(-1).double().cumsum(-1)
        return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])

    def _decode_ids(self, prompt_ids: TokenIds, ids: list[int]) -> str:
        """Decode after the prompt's last token, since a tokenizer may drop a leading space."""
        decode, last_id = self.text_tokenizer.required_tokenizer.decode, int(prompt_ids[-1])
        text = str(decode([last_id, *ids])).removeprefix(str(decode([last_id])))
        return text.replace("\0", "\ufffd")


def generate_candidates(
    sampler: Sampler, prompts: Texts, count: int, chat: bool, run: RunContext
) -> pd.DataFrame:
    """Sample `count` candidates for each of `prompts`, or load them from the checkpoints."""
    problems = _read_problems(prompts)
    encode_prompt = sampler.text_tokenizer.encode_prompt
    encoded_prompts = [
        Tokens(row.row_index, row.id, encode_prompt(row, chat, sampler.max_new_tokens))
        for row in Corpus(problems.assign(text=""))
    ]
    settings = float(sampler.temperature), sampler.max_new_tokens, list(sampler.stop), count
    prompt_counts: Counter[bytes] = Counter()

    def get_candidates(prompt: Tokens) -> list[list[str | bool]]:
        # A repeated prompt gets another seed, because identical candidates would vote twice.
        repeat = prompt_counts[prompt.ids.tobytes()]
        prompt_counts[prompt.ids.tobytes()] += 1
        seed = zlib.crc32(f"{sampler.seed}:{repeat}".encode()) if repeat else sampler.seed
        arrays = run.get_or_compute(
            [settings, seed, prompt.ids],
            lambda: pack_json(replace(sampler, seed=seed).sample_prompt(prompt, count)),
        )
        return unpack_json(arrays)

    with run.show_progress("Sampling", len(problems)):
        rows = list(chain.from_iterable(run.track_progress(map(get_candidates, encoded_prompts))))
    candidates = pd.DataFrame(rows, columns=Candidate._fields)
    table = _build_candidate_table(problems, candidates, sampler.adapter.name)
    return register_inputs(table, problems)


def _read_problems(prompts: Texts) -> pd.DataFrame:
    """Read one row for each set of candidates to sample."""
    if isinstance(prompts, str):
        prompts = [prompts]
    if isinstance(prompts, list | tuple):
        prompts = [{"prompt": row} if isinstance(row, str) else row for row in prompts]
    rows = read_corpus(prompts, need_text=False)
    if "text" in rows:  # keep each problem once, with the columns on which its texts agree
        key = list(rows.filter(["group", "prompt", "gold_answer"]))
        value_counts = rows.astype(str).groupby(key, dropna=False).nunique(dropna=False).max()
        varying_columns = value_counts.index[value_counts > 1].drop("id", errors="ignore")
        rows = rows.drop_duplicates(key).drop(columns=varying_columns)
    status_columns = [name for name in rows if _holds_status(normalize_header(name), rows[name])]
    return rename_conflicting_columns(rows, [*_PER_TEXT_COLUMNS, *status_columns])


def _holds_status(field: str, cells: pd.Series) -> bool:
    """Return whether a column would be read as the grade or finish reason of the sampled texts."""
    return field in STATUS_FIELDS and any(
        parse_status(field, cell, is_empty=True) or cell in LABEL_OF_GRADE for cell in cells
    )


def _build_candidate_table(
    problems: pd.DataFrame, candidates: pd.DataFrame, author: str
) -> pd.DataFrame:
    count = len(candidates) // len(problems)
    inputs = problems.loc[problems.index.repeat(count)].reset_index(drop=True)
    columns = {
        "id": [f"{id}-{index}" for id in problems["id"] for index in range(count)],
        "prompt": inputs["prompt"],
        "text": candidates["text"],
        "group": inputs["group"],
        "author": author,
        "finished": candidates["finished"],
    }
    table = pd.DataFrame(columns).join(inputs.drop(columns=["id", "prompt", "group"]))
    return read_corpus(table, columns={"gold": "gold_answer"}) if "gold_answer" in table else table
