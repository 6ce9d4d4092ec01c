"""A cache of each token's moments and predictions, from which any pooling or prefix is computed."""

from dataclasses import astuple, replace

import numpy as np
import torch

import spectral_lens as sl
from spectral_lens.config import AnalysisConfig
from spectral_lens.data.corpus import Corpus
from spectral_lens.engine.batch_reducer import BatchContext, PerTextAdapter
from spectral_lens.engine.dispatch import TextResult
from spectral_lens.engine.reducer import Predictions
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.metrics import METRICS, VERIFIER_FAMILIES, expand_metric_families
from spectral_lens.reducers.baselines import LikelihoodReducer
from spectral_lens.reducers.moments import TokenMomentsReducer
from spectral_lens.reducers.registry import build_reducers, collect_measurements
from spectral_lens.runner.context import open_run
from spectral_lens.storage.files import write_atomically
from spectral_lens.verify.votes import add_vote_column, compute_votes

MOMENTS = ["degree", "distance", "focus", "loop"]
# Pooling by line is excluded: it depends on an author's layout, and does not transfer.
RANKER_METRICS = [
    name for name in expand_metric_families(VERIFIER_FAMILIES) if METRICS[name].pooling != "line"
]
PROBE_DEPTH_EIGHTHS = (4, 5, 6, 8)
SHARD_SIZE = 64


class TokenFeatureCache:
    """One file for each row, read as a chat. The constructor computes the missing files.

    With `with_residuals`, a file also has each token's residual stream at `residual_layers`.
    """

    def __init__(self, config, name, rows, with_residuals=False):
        self.lens = config.lens
        self.directory = config.get_cache_path(f"{name} tokens")
        self.corpus = Corpus.from_input(rows)
        self.texts = [self.lens.runner.text_tokenizer(row, chat=True) for row in self.corpus]
        adapter = self.lens.adapter
        analysis = AnalysisConfig.from_options(per_head=True, metrics=RANKER_METRICS, chat=True)
        self.provenance = self.lens.runner.get_provenance(analysis, self.corpus)
        self.reducers = build_reducers(analysis.resolve_layers(adapter.layers), adapter.n_heads)
        self.reducers.append(PerTextAdapter(LikelihoodReducer()))
        self.probe_reducer = _ProbeReducer(adapter.n_layers)
        self.residual_layers = self.probe_reducer.layers[:-1] if with_residuals else []
        self._compute_missing()

    def pool_texts(self):
        """Return the features that `calibrate` computes on whole texts, and the baselines' own."""
        results = []
        for text in self.texts:
            arrays = self.load_arrays(text)
            outputs = [*finish_reducers(self.reducers, text, arrays), {"probe": arrays["probe"]}]
            results.append(TextResult(text, outputs))
        measurements = collect_measurements(results, self.provenance.metrics)
        measurements = measurements.join_input_columns(self.corpus)
        features = FeatureMatrix.from_measurements(measurements, self.provenance)
        texts = add_vote_column(features.texts, compute_votes(self.corpus.frame))
        return replace(features, texts=texts), measurements.extras

    def pool_prefixes(self, index):
        """Return the response's token count at each line end, and those prefixes' features."""
        text = self.texts[index]
        response_length = len(text) - text.first
        line_ends = [end for end, token in enumerate(text.pieces(), 1) if "\n" in token]
        line_ends = [end for end in line_ends if 1 < end < response_length] + [response_length]
        arrays = self.load_arrays(text)
        results = []
        for line, end in enumerate(line_ends):
            prefix = replace(text.prefix(text.first + end), position=line)
            results.append(TextResult(prefix, finish_reducers(self.reducers, prefix, arrays)))
        measurements = collect_measurements(results, self.provenance.metrics)
        return line_ends, FeatureMatrix.from_measurements(measurements, self.provenance)

    def load_arrays(self, text, names=("moments", "predictions", "probe")):
        with np.load(self._get_path(text)) as archive:
            return {name: torch.from_numpy(archive[name]).float() for name in names}

    def _get_path(self, text):
        return self.directory / f"{text.id}.npz"

    def _compute_missing(self):
        adapter = self.lens.adapter
        reducers = [
            _UnpooledMomentsReducer(MOMENTS, adapter.layers, adapter.n_heads),
            self.probe_reducer,
            _ResidualReducer(self.residual_layers),
        ]
        missing = [text.position for text in self.texts if not self._get_path(text).exists()]
        self.directory.mkdir(exist_ok=True)
        with (
            open_run(self.lens.runner, progress=bool(missing)) as run,
            run.show_progress("Analysing", len(missing)),
        ):
            for start in range(0, len(missing), SHARD_SIZE):
                shard = self.corpus.select_rows(missing[start : start + SHARD_SIZE])
                plan = run.model.build_plan(shard, reducers, chat=True)
                for text, (arrays, probe, residuals) in plan.run():
                    with write_atomically(self._get_path(text)) as path, path.open("wb") as file:
                        np.savez(file, probe=probe, hidden=np.array(residuals), **arrays)
                    run.advance(1)


def finish_reducers(reducers, text, arrays):
    """Return each reducer's output for `text`, which may be a prefix of the one in `arrays`."""
    context, length = BatchContext([text]), len(text) - text.first
    padded = pad_predictions(text, arrays["predictions"][:, :length])
    outputs = []
    for reducer in reducers:
        state = reducer.create_state(context)
        for layer, moments in zip(reducer.layers, arrays["moments"].unbind(1), strict=False):
            state[layer].append(moments[:, None, :, :length])
        outputs += reducer.finish_batch(state, context, Predictions(*padded[:, None]))
    return outputs


def pad_predictions(text, predictions):
    """Give the response's `predictions` the positions that they have in `Predictions`."""
    return torch.nn.functional.pad(predictions, (text.first - 1, 0))


class _UnpooledMomentsReducer(TokenMomentsReducer):
    needs_predictions = True

    def finish_batch(self, state, context, predictions):
        first = context.firsts.min()
        values = {
            "moments": self.stack_token_moments(state, context).half(),
            "predictions": torch.stack(astuple(predictions), 1)[..., first - 1 :],
        }
        return [
            {name: x[..., text.first - first : len(text) - first] for name, x in row.items()}
            for text, row in zip(context.texts, context.split_by_text(values), strict=True)
        ]


class _ProbeReducer(sl.Reducer):
    """The response's mean residual stream at the layers of `PROBE_DEPTH_EIGHTHS`."""

    needs_prompt = False

    def __init__(self, n_layers):
        self.layers = sorted({max(0, depth * n_layers // 8 - 1) for depth in PROBE_DEPTH_EIGHTHS})

    def update(self, state, view):
        return view.signal[view.text.first :].float().mean(0).cpu() if view.last else None

    def finish(self, text, states, predictions):
        return torch.cat(states)


class _ResidualReducer(sl.Reducer):
    """The response's residual stream at `layers`, in float16."""

    needs_prompt = False

    def __init__(self, layers):
        self.layers = layers

    def update(self, state, view):
        limit = torch.finfo(torch.float16).max
        rows = view.signal[view.text.first :]
        return rows.float().clamp(-limit, limit).half().numpy(force=True) if view.last else None
