"""Shared code of the experiments: options, samples, cached tables and result files."""

import argparse
import math
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

import spectral_lens as sl
from spectral_lens.config import DEFAULT_MODEL

RESULTS_DIRECTORY = Path(__file__).parent / "results"
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PAPER_GROUP_PATTERN = r"^(mathd_[a-z]+_\d+|.*?)(_\d+)?$"
DIAGNOSTICS = ["fiedler", "hfer", "entropy", "smoothness", "energy"]


@dataclass(frozen=True)
class SampleSpec:
    """A seeded subset of a corpus. Rows over `max_tokens` are dropped before problems are drawn."""

    corpus: str
    max_tokens: int
    problem_count: int | None = None
    rows_per_problem: int | None = None


SAMPLES = {
    "paper": SampleSpec("paper", max_tokens=1024),
    "paper sample": SampleSpec("paper", max_tokens=400, problem_count=48, rows_per_problem=3),
    "lean4 sample": SampleSpec("lean4", max_tokens=240, problem_count=16, rows_per_problem=16),
    "gsm8k sample": SampleSpec("gsm8k", max_tokens=220, problem_count=60, rows_per_problem=4),
}


@dataclass(frozen=True)
class ExperimentConfig:
    """A model, and the directories of the input data, the cache and the result files."""

    model: str
    data: Path
    dtype: str
    cache: Path
    results: Path

    @staticmethod
    def build_parser(description, model=DEFAULT_MODEL, dtype="bfloat16"):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help="the output directory of rebuild_data")
        parser.add_argument("--model", default=model, help="the model's hub name or directory")
        parser.add_argument("--dtype", default=dtype, help="the dtype of the model's weights")
        parser.add_argument(
            "--cache", type=Path, default=Path(".cache"), help="the directory for checkpoints"
        )
        parser.add_argument(
            "--results", type=Path, default=RESULTS_DIRECTORY, help="the directory for result files"
        )
        return parser

    @classmethod
    def parse_arguments(cls, description, **defaults):
        return cls(**vars(cls.build_parser(description, **defaults).parse_args()))

    @cached_property
    def lens(self):
        return sl.Lens.from_pretrained(self.model, dtype=self.dtype)

    @property
    def model_name(self):
        return Path(self.model).name.removesuffix("-Instruct")

    def get_cache_path(self, name):
        """Return the path of `name` in the cache of this model and dtype."""
        directory = self.cache / f"{self.model_name}-{self.dtype}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory / name.replace(" ", "-")

    def load_corpus(self, name):
        if name != "paper":
            return sl.read_corpus(self.data / f"{name}.jsonl")
        directory = self.get_cache_path("proofs")
        with tarfile.open(self.data / "paper_proofs.tar.gz") as archive:
            archive.extractall(directory, filter="data")
        return sl.read_corpus(directory / "paper_proofs", group_pattern=PAPER_GROUP_PATTERN)

    def count_tokens(self, rows):
        """Count the tokens of each row's prompt and text together."""
        token_ids = self.lens.tokenizer(join_prompts(rows), verbose=False)["input_ids"]
        return np.array([len(ids) for ids in token_ids])

    def draw_sample(self, name):
        """Return the rows of `SAMPLES[name]`, and record their counts in samples.csv."""
        spec = SAMPLES[name]
        rows = self.load_corpus(spec.corpus)
        eligible = rows[self.count_tokens(rows) <= spec.max_tokens].sample(frac=1, random_state=0)
        problems = eligible["group"].unique()[: spec.problem_count]
        sample = eligible[eligible["group"].isin(problems)]
        if spec.rows_per_problem is not None:
            sample = sample.groupby("group").head(spec.rows_per_problem)
        counts = {
            "sample": name,
            "token cap": spec.max_tokens,
            "rows over the cap": f"{len(rows) - len(eligible)} of {len(rows)}",
            "rows": len(sample),
            "valid": sample["label"].sum(),
            "problems": len(problems),
        }
        self.save_results("samples", [counts], key="sample")
        return sample.sort_index(ignore_index=True)

    def analyze_sample(self, name, variant="", rows=None, **options):
        """Return the table of the sample `name`, or of `rows`, cached by `name` and `variant`."""
        if rows is None:
            rows = self.draw_sample(name)
        path = self.get_cache_path(f"{name}{variant}.parquet")
        sl.analyze_to_file(self.lens, rows, path, **options)
        return sl.read_table(path)

    def save_results(self, name, rows, key=None):
        """Replace this model's rows in `name`.csv, or only those that match in the column `key`."""
        table = pd.DataFrame(rows).map(_round_float).astype(object)
        table.insert(0, "model", self.model_name)
        path = self.results / f"{name}.csv"
        self.results.mkdir(parents=True, exist_ok=True)
        self.cache.mkdir(parents=True, exist_ok=True)
        with FileLock(self.cache / "results.lock"):
            if path.exists():
                previous = pd.read_csv(path, dtype=object)
                is_replaced = previous["model"] == self.model_name
                if key is not None:
                    is_replaced &= previous[key].isin(table[key])
                table = pd.concat([previous[~is_replaced], table])
            table.sort_values("model", kind="stable").to_csv(path, index=False)


def _round_float(value):
    if isinstance(value, float) and not math.isnan(value):
        return f"{value:.5g}"
    return value


def join_prompts(rows):
    """Return each row's prompt, if any, and text as one string."""
    return (rows.get("prompt", "") + rows["text"]).tolist()


def get_estimate(table, name, measure, column="value", key="scorer", title=None):
    """Return one estimate and its interval from a comparison table, or `{}` if it has none.

    Args:
        table: One row for each scorer and measure, such as `Verifier.figures`.
        name: The value to look up in the column `key`.
        measure: The value to look up in the column `measure`.
        column: `"value"`, or `"lead"` for the first scorer's paired difference from `name`.
        key: The column that names the scorers.
        title: The result has the keys `title`, `title_low` and `title_high`. By default, `measure`.
    """
    rows = table[(table[key] == name) & (table["measure"] == measure)]
    if rows.empty:
        return {}
    row = rows.iloc[0]
    title = title or measure
    prefix = "" if column == "value" else f"{column}_"
    return {
        title: row[column],
        f"{title}_low": row[f"{prefix}low"],
        f"{title}_high": row[f"{prefix}high"],
    }


def summarize_evaluation(evaluation):
    """Return the out-of-sample results of the paper's rule and of its baselines, as one row."""
    comparison = evaluation.headline
    best = evaluation.features.iloc[evaluation.data.names.index(evaluation.best)]
    return {
        "most accurate": str(evaluation.best),
        "its d": best["cohens_d"],
        **get_estimate(comparison, "paper", "accuracy"),
        "length alone": get_estimate(comparison, "length", "accuracy")["accuracy"],
        "counts alone": get_estimate(comparison, "counts", "accuracy").get("accuracy"),
        **get_estimate(comparison, "paper", "matched_auc"),
        "best after size": str(evaluation.strongest),
        "its p": evaluation.p_beyond_length,
    }


def select_full_fits(verifier):
    """Return the rows of `verifier.figures` for fits on all labels, without the majority class."""
    return verifier.figures.query("scorer != 'majority' and labels == labels.max()")


def summarize_aucs(comparison, matched="matched_author_auc"):
    """Return a row of AUCs for each scorer of a comparison table."""
    return [
        {
            "scorer": scorer,
            **get_estimate(comparison, scorer, "auc"),
            **get_estimate(comparison, scorer, "within_problem_auc"),
            **get_estimate(comparison, scorer, matched),
            **get_estimate(comparison, scorer, matched, "lead", title="our lead"),
        }
        for scorer in comparison["scorer"].unique()
    ]
