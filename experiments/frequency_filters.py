"""Do IOI and copying depend on the low or the high graph frequencies of the prompt?

One band is removed from the prompt after one layer, and a logit difference is read after the
prompt. Each batch has its own control, so intervals are over batches. Ten batches of four give
90% power at a paired d of 0.58 between prompts, if prompts vary more than controls do.
"""

import json
from itertools import product

import pandas as pd
import torch
from scipy import stats

import spectral_lens as sl
from experiments.common import DOCS_DIRECTORY, RESULTS_DIRECTORY, ExperimentConfig
from spectral_lens.causal.head_scores import sample_repeated_tokens
from spectral_lens.model.adapter import HOOK_RESID_POST, HOOK_RESID_PRE, Hook
from spectral_lens.model.session import InferenceSession, LayerResumePoint
from spectral_lens.report.figures import PALETTE, create_figure, save_figure, set_integer_ticks

BATCH_COUNT = 10
BATCH_SIZE = 4
BANDS = {"low": (0, 0.5), "high": (0.5, 1)}


def build_ioi_batch(lens, seed):
    """Return token ids, the prompt's length, answers and distractors. Only " to" is unfiltered."""
    rows = sl.twins("ioi_abc", 10 * BATCH_SIZE, seed, wording=seed % 3).query("label")
    ids = rows["text"].map(lens.tokenizer.encode)
    answers, distractors = (
        rows[column].map(lambda cell: lens.tokenizer.tokenize(json.loads(cell)[0]))
        for column in ("answer_tokens", "distractor_tokens")
    )
    rows = rows[(answers.str.len() == 1) & (distractors.str.len() == 1)]
    lengths = ids[rows.index].str.len()
    index = lengths.index[lengths == lengths.mode()[0]][:BATCH_SIZE]
    targets = (
        lens.tokenizer.convert_tokens_to_ids(t[index].str[0]) for t in (answers, distractors)
    )
    return torch.tensor(ids[index].tolist()), lengths[index[0]] - 1, *targets


def build_copying_batch(lens, seed):
    """The prompt is 16 random tokens. Tokens 6 to 9 follow again, and token 10 should beat 13."""
    ids = torch.from_numpy(sample_repeated_tokens(lens.runner, BATCH_SIZE, 16, seed)[0])
    return torch.cat([ids[:, :16], ids[:, 6:10]], 1), 16, ids[:, 10], ids[:, 13]


TASKS = {"IOI": build_ioi_batch, "copying": build_copying_batch}


@torch.no_grad()
def measure_batch(lens, task, seed):
    """Return the batch's mean logit difference under each filter and control."""
    ids, prompt_length, answers, distractors = TASKS[task](lens, seed)
    streams = []

    def run_layers(tokens, first_layer=0, residual=None, **options):
        """Run the model from `first_layer`, whose input is `residual`."""
        session = InferenceSession(lens.adapter, length=ids.shape[1])
        resume_point = LayerResumePoint(first_layer, residual, session) if first_layer else None
        return session.process_chunk(
            tokens, resume_point=resume_point, logits_from=ids.shape[1] - 1, **options
        )

    def compute_logit_diffs(logits):
        logits, rows = logits[:, -1].unflatten(0, (-1, len(ids))), range(len(ids))
        return (logits[:, rows, answers] - logits[:, rows, distractors]).mean(1).tolist()

    hooks = [Hook(layer, HOOK_RESID_PRE, streams.append) for layer in range(lens.adapter.n_layers)]
    (baseline,) = compute_logit_diffs(run_layers(ids, hooks=hooks))
    graph = sl.Graph(tokens="no_sink")
    table = lens.analyze(ids[:, :prompt_length], metrics=["hfer"], graph=graph)
    rows = []
    # Nothing reads the prompt after the last layer.
    for layer, hfer in table.groupby("layer")["hfer"].mean().iloc[:-1].items():
        filtered = []
        for band, control in product(BANDS.values(), (False, True)):
            options = {"scale": 0, "control": control, "seed": seed}
            with lens.filter_frequencies([layer], band, prompt_length, **options):
                hooks = [Hook(layer, HOOK_RESID_POST, filtered.append)]
                run_layers(ids, layer, streams[layer], hooks=hooks, stop_after=layer)
        # The later layers run once for all four conditions, which is faster.
        values = compute_logit_diffs(run_layers(ids.repeat(4, 1), layer + 1, torch.cat(filtered)))
        rows += [(layer, "low", 1 - hfer, *values[:2]), (layer, "high", hfer, *values[2:])]
    table = pd.DataFrame(rows, columns=["layer", "band", "energy", "filter", "control"])
    return table.assign(task=task, seed=seed, baseline=baseline)


def summarize_batches(rows):
    """Estimate the shares of the logit difference that remain, with delta-method t intervals."""
    batches = rows.groupby("seed")[["baseline", "filter", "control", "energy"]].mean()
    batches["difference"] = batches["filter"] - batches["control"]
    baseline = batches["baseline"]
    summary = {"baseline": baseline.mean(), "energy removed": batches["energy"].mean()}
    for name in "filter", "control", "difference":
        share = batches[name].mean() / baseline.mean()
        error = stats.sem(batches[name] - share * baseline) / abs(baseline.mean())
        margin = stats.t.ppf(0.975, len(batches) - 1) * error
        summary |= {name: share, f"{name}_low": share - margin, f"{name}_high": share + margin}
    return summary


def run_experiment(config):
    batches = []
    for seed, task in product(range(BATCH_COUNT), TASKS):
        path = config.get_cache_path(f"filters {task} {seed}.parquet")
        if not path.exists():
            sl.write_table(measure_batch(config.lens, task, seed), path)
        batches.append(pd.read_parquet(path))
    for name, keys in {
        "frequency_filters": ["task", "band"],
        "frequency_filter_layers": ["task", "band", "layer"],
    }.items():
        groups = pd.concat(batches).groupby(keys, sort=False)
        rows = [dict(zip(keys, key, strict=True)) | summarize_batches(g) for key, g in groups]
        config.save_results(name, rows)


def draw_figure():
    """Draw the docs' figure from the result file."""
    table = pd.read_csv(RESULTS_DIRECTORY / "frequency_filter_layers.csv")
    groups = table.groupby(["model", "task"], sort=False)
    with create_figure(len(groups), 4.2, 2.8, column_count=len(TASKS)) as (figure, panels):
        for axes, ((model, task), rows) in zip(panels, groups, strict=True):
            for (band, curve), color in zip(
                rows.groupby("band", sort=False), PALETTE, strict=False
            ):
                layers = curve["layer"]
                for name, style, label in ("filter", "-", "removed"), ("control", ":", "control"):
                    axes.plot(layers, curve[name], style, color=color, label=f"{band} band {label}")
                    bounds = curve[f"{name}_low"], curve[f"{name}_high"]
                    axes.fill_between(layers, *bounds, color=color, alpha=0.12, lw=0)
            axes.set(title=f"{model}, {task}", xlabel="layer", ylabel="share of logit difference")
            set_integer_ticks(axes)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    save_figure(figure, DOCS_DIRECTORY / "img" / "frequency_filters.png")


if __name__ == "__main__":
    run_experiment(ExperimentConfig.parse_arguments(__doc__, dtype="float32"))
    draw_figure()
