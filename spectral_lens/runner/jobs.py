"""Analysis of a corpus in checkpointed shards, in this process or on Ray workers."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa

from spectral_lens.config import TABLE_SUFFIXES, AnalysisConfig, Graph, GraphName, Solver
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.sources import materialize_iterator
from spectral_lens.engine.executor import ExecutionPlan
from spectral_lens.engine.reducer import Reducer
from spectral_lens.errors import BadTextError, ShortTextError, raise_if_all_skipped
from spectral_lens.lens import Lens
from spectral_lens.measurements import Measurements, categorize_long_strings
from spectral_lens.metrics import MetricSelection
from spectral_lens.model.adapter import ModelAdapter
from spectral_lens.model.tokenization import Tokens
from spectral_lens.progress import ProgressCallback, ignore_progress
from spectral_lens.provenance import Metadata, Provenance, compute_cache_key, serialize_skipped
from spectral_lens.reducers.registry import build_reducers, collect_measurements
from spectral_lens.runner.context import RunContext, open_run
from spectral_lens.runner.model_runner import ModelRunner
from spectral_lens.runner.ray_cluster import Cluster
from spectral_lens.storage.checkpoints import Arrays
from spectral_lens.storage.files import check_output
from spectral_lens.storage.tables import read_verified_metadata, write_table_chunks

# An interruption loses at most one shard: about half a minute of a small model on two cores.
_MAX_SHARD_TOKENS = 24_000
_MAX_SHARD_TEXTS = 128


def analyze_to_file(
    lens: Lens | Cluster,
    texts: Texts,
    out: str | Path,
    *,
    per_head: bool = False,
    layers: Iterable[int] | None = None,
    metrics: MetricSelection | None = None,
    graph: GraphName | Graph = "paper",
    solver: Solver = "exact",
    chat: bool = False,
    skip_bad: bool = False,
    progress: bool = False,
) -> Metadata:
    """Write the table of `Lens.analyze` shard by shard, and return its metadata.

    Checkpoints are saved in `<out>.work`, so the same call resumes an interrupted run. `out` is
    created or replaced only when the table is complete. An unmodified Parquet table that the
    same call wrote is not computed again. The other arguments are those of `Lens.analyze`.

    Args:
        lens: The model, or a `Cluster` of Ray workers that each load it.
        out: The .parquet or .csv file to write. It may not be an input file.
    """
    config = AnalysisConfig.from_options(per_head, layers, metrics, graph, solver, chat)
    job = AnalysisJob(config, BadTextError if skip_bad else None)
    texts = materialize_iterator(texts)
    out = check_output(out, TABLE_SUFFIXES, texts)
    corpus = Corpus.from_input(texts)
    model = lens if isinstance(lens, Cluster) else lens.runner
    with open_run(model, out, progress=progress, keep_checkpoints=False) as run:
        shards = _ShardedRun(run, corpus, job)
        run_key = compute_cache_key(shards.keys, corpus.passthrough_columns)
        existing_metadata = read_verified_metadata(out)
        if existing_metadata.get("run") == run_key:
            return existing_metadata
        measurements, skipped = shards.measure_shards()
        raise_if_all_skipped(skipped, len(corpus))
        metadata = shards.provenance.to_metadata()
        metadata |= {"skipped": serialize_skipped(skipped), "run": run_key}
        _write_shards(measurements, shards.provenance, corpus, out, metadata)
    return metadata


def measure_corpus(
    lens: Lens, corpus: Corpus, job: "AnalysisJob", save_as: str | Path | None, progress: bool
) -> tuple[Measurements, Provenance]:
    """Run `job` on `corpus` and return all results in memory, keeping the checkpoints."""
    with open_run(lens.runner, save_as, progress=progress) as run:
        shards = _ShardedRun(run, corpus, job)
        measurements, skipped = shards.measure_shards()
        return Measurements.from_shards(list(measurements), skipped), shards.provenance


def split_into_shards(token_counts: Mapping[int, int]) -> list[list[int]]:
    """Split positions into consecutive shards, given each text's token count by its position."""
    shards: list[list[int]] = []
    shard_tokens = 0
    for position, token_count in token_counts.items():
        exceeds_limit = shard_tokens + token_count > _MAX_SHARD_TOKENS
        if not shards or exceeds_limit or len(shards[-1]) == _MAX_SHARD_TEXTS:
            shards.append([])
            shard_tokens = 0
        shards[-1].append(position)
        shard_tokens += token_count
    return shards


@dataclass(frozen=True)
class AnalysisJob:
    """The work on each shard, in a form that can be sent to a Ray worker.

    Attributes:
        skipped_error_type: The type of error for which a text is skipped, if any.
        reducer_factories: Build additional reducers for the same forward pass.
    """

    config: AnalysisConfig
    skipped_error_type: type[BadTextError] | None = None
    reducer_factories: tuple[Callable[[ModelAdapter], Reducer], ...] = ()

    def tokenize_corpus(
        self, runner: ModelRunner, corpus: Corpus
    ) -> tuple[Provenance, dict[int, Tokens], list[BadTextError]]:
        """Return the provenance, the valid texts by position in compact dtypes, and the skipped."""
        run = RunContext(runner, skip=self.skipped_error_type)
        reducers = self._build_reducers(runner.adapter)
        positions = corpus.frame.index.to_numpy()
        texts = {}
        for start in range(0, len(corpus), _MAX_SHARD_TEXTS):
            rows = corpus.select_rows(positions[start : start + _MAX_SHARD_TEXTS])
            plan = runner.build_plan(rows, reducers, self.config.chat, run.handle_error)
            texts |= {text.position: text.narrowed() for text in plan.texts}
        return runner.get_provenance(self.config, corpus), texts, run.skipped

    def measure_shard(
        self,
        runner: ModelRunner,
        texts: Sequence[Tokens],
        advance: ProgressCallback = ignore_progress,
    ) -> Arrays:
        """Measure `texts` from `tokenize_corpus`, and return the shard's checkpoint."""
        run = RunContext(runner, skip=self.skipped_error_type, advance=advance)
        planner = runner.build_planner(self._build_reducers(runner.adapter))
        plan = ExecutionPlan.from_texts(planner, map(Tokens.widened, texts), run.handle_error)
        results = run.track_progress(plan.run())
        return collect_measurements(results, self.config.metric_names, run.skipped).to_arrays()

    def compute_key(self) -> str:
        """Hash the job. A custom reducer makes the key unique, since its code may have changed."""
        is_custom = any(isinstance(metric.reducer, Reducer) for metric in self.config.metrics)
        names = [factory.__name__ for factory in self.reducer_factories]
        return compute_cache_key(self.skipped_error_type, names, is_custom and uuid.uuid4().hex)

    def _build_reducers(self, adapter: ModelAdapter) -> list[Reducer]:
        reducers = build_reducers(self.config.resolve_layers(adapter.layers), adapter.n_heads)
        return reducers + [factory(adapter) for factory in self.reducer_factories]


class _ShardedRun:
    """A job on a corpus, split into shards whose boundaries depend only on the texts."""

    def __init__(
        self, run: RunContext[ModelRunner | Cluster], corpus: Corpus, job: AnalysisJob
    ) -> None:
        self._run = run
        self._job = job
        if isinstance(run.model, Cluster):
            tokenized = run.model.call_worker(job.tokenize_corpus, corpus.content)
        else:
            tokenized = job.tokenize_corpus(run.model, corpus.content)
        self.provenance, texts, self._skipped = tokenized
        if job.skipped_error_type is not ShortTextError:
            raise_if_all_skipped(self._skipped, len(corpus))
        job_key = run.compute_key(self.provenance.to_metadata(), job.compute_key())
        self._shards: dict[str, list[Tokens]] = {}
        for positions in split_into_shards({position: len(texts[position]) for position in texts}):
            key = compute_cache_key(job_key, corpus.select_rows(positions).content.frame)
            self._shards[key] = [texts[position] for position in positions]
        self.keys = list(self._shards)

    def measure_shards(self) -> tuple[Iterator[Measurements], list[BadTextError]]:
        """Measure the shards that have no checkpoint.

        Returns:
            An iterator that loads the non-empty shards one at a time, and all skipped texts.
        """
        load = self._run.get_or_compute_many("Analysing", self._shards, self._compute_pending, len)
        skipped = list(self._skipped)
        for key in self.keys:
            skipped += Measurements.from_arrays(load(key)).skipped
        shards = (Measurements.from_arrays(load(key)) for key in self.keys)
        return (shard for shard in shards if len(shard.texts)), skipped

    def _compute_pending(self, pending: dict[str, list[Tokens]]) -> Iterator[tuple[str, Arrays]]:
        run = self._run
        if isinstance(run.model, Cluster):
            measure_shard = partial(_measure_on_worker, self._job, run.model_key)
            for key, arrays in run.model.map_unordered(measure_shard, pending.items()):
                yield key, arrays
                run.advance(len(pending[key]))
        else:
            for key, texts in pending.items():
                yield key, self._job.measure_shard(run.model, texts, run.advance)


def _measure_on_worker(
    job: AnalysisJob, model_key: str | None, runner: ModelRunner, texts: Sequence[Tokens]
) -> Arrays:
    # Each worker loads the model itself, perhaps after its branch or directory has changed.
    if runner.compute_model_key() != model_key:
        raise ValueError(
            f"the Ray workers loaded different versions of the model {runner.adapter.name!r}; give "
            "each machine the same files, and fix revision to a commit and dtype to one value"
        )
    return job.measure_shard(runner, texts)


def _write_shards(
    shards: Iterable[Measurements],
    provenance: Provenance,
    corpus: Corpus,
    path: Path,
    metadata: Metadata,
) -> None:
    tables = (shard.join_input_columns(corpus).to_table(provenance) for shard in shards)
    chunks = (pa.Table.from_pandas(table, preserve_index=False) for table in tables)
    first_chunk = next(chunks)
    # A column may be null throughout one shard, so its type comes from the whole corpus.
    input_columns = categorize_long_strings(corpus.passthrough_columns)
    input_schema = pa.Schema.from_pandas(input_columns, preserve_index=False)
    input_fields = {field.name: field for field in input_schema}
    fields = [input_fields.get(field.name, field) for field in first_chunk.schema]
    schema = pa.schema(fields, first_chunk.schema.metadata)
    write_table_chunks(chain([first_chunk], chunks), path, metadata, schema)
