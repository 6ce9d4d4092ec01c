"""The fitted verifier: its stored fields, its input checks, and scoring."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from pydantic import BaseModel, Field, JsonValue, PrivateAttr, ValidationError
from scipy.special import expit, logit

from spectral_lens.config import AnalysisConfig, Dtype, Graph, Purpose, SolveOn
from spectral_lens.data.corpus import Corpus, Texts
from spectral_lens.data.readers import read_bytes
from spectral_lens.data.source_tables import SizeLimit
from spectral_lens.data.sources import register_inputs
from spectral_lens.errors import Argument, ParameterError, ShortTextError
from spectral_lens.identifiers import LOGITS_LAYER
from spectral_lens.measurements import FeatureMatrix
from spectral_lens.metrics import METRICS, VERIFIER_FAMILIES, expand_metric_families
from spectral_lens.provenance import Provenance, read_provenance, serialize_skipped, set_metadata
from spectral_lens.results import PlottableResult
from spectral_lens.storage.files import check_output, write_text
from spectral_lens.storage.tables import load_corpus_or_table
from spectral_lens.verify.features import (
    ExtractedFeatures,
    LensOrLoader,
    ReducerFactories,
    RunOptions,
    prepend_result_columns,
    resolve_lens,
)
from spectral_lens.verify.rules import LinearRule, StepProbe, ThresholdRule

if TYPE_CHECKING:
    import torch

    from spectral_lens.lens import Lens

FORMAT = "spectral-lens verifier"
FORMAT_VERSION = 3
SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")

_VERSION_1_PROVENANCE_KEYS = (
    *("model", "fingerprint", "dtype", "centred", "ablated"),
    *("graph", "solver", "chat"),
)


class Verifier(BaseModel, PlottableResult):
    """A rule that scores texts by their features. `calibrate` fits one, and `plot` shows its AUC.

    Attributes:
        purpose: With `"rerank"`, scores compare only within a problem, and predict no labels.
        method: How the rule was fitted.
        verdict: A one-sentence summary of its out-of-sample performance.
        beyond_length: Whether its out-of-sample scores are significant after the control for size.
        controlled_for: The columns in that control. Empty if the file does not record them.
        provenance: The model, the analysis and the input format that it was fitted on.
        rule: Computes the log-odds that a text is valid.
        cut: The decision threshold: a text with a higher probability is predicted valid.
        is_vouched_for: Whether it was warm-started from a verifier with signal beyond length, and
            had too few labels of its own to refute that.
        other_dtypes: Further dtypes of its model, in which its scores were validated.
        fitted_prompts: For a shipped ranker, the `prompt_hash` of each training problem.
        steps: The weights or the probe for `step_scores`, which otherwise uses confidence.
    """

    format: Literal["spectral-lens verifier"] = FORMAT
    format_version: Literal[3] = FORMAT_VERSION
    purpose: Purpose
    method: Literal["threshold", "linear", "paper"]
    verdict: str
    beyond_length: bool
    p_beyond_length: float = Field(ge=0, le=1)
    controlled_for: list[str] = []
    notes: list[str]
    provenance: Provenance
    n_texts: int
    valid_share: float = Field(ge=0, le=1)
    out_of_sample: list[dict[str, JsonValue]]
    length_rule: ThresholdRule
    rule: ThresholdRule | LinearRule = Field(discriminator="kind")
    cut: float = Field(default=0.5, ge=0, le=1)
    is_vouched_for: bool = False
    other_dtypes: list[Dtype] = []
    fitted_prompts: list[str] = []
    steps: LinearRule | StepProbe | None
    _scores: pd.DataFrame | None = PrivateAttr(None)

    def __repr__(self) -> str:
        return f"Verifier({self.verdict!r})"

    __str__ = __repr__

    @property
    def model(self) -> str | None:
        """The name of its model. None if it was fitted on a table that records no model."""
        return self.provenance.model

    @property
    def dtype(self) -> Dtype | None:
        return self.provenance.dtype

    @property
    def is_trusted(self) -> bool:
        """Whether `rerank` uses it by default."""
        return self.beyond_length or self.is_vouched_for

    @property
    def neutral_score(self) -> float:
        """The score of a text that is too short to measure."""
        return self.valid_share if self.purpose == "verify" else 0.0

    @property
    def figures(self) -> pd.DataFrame:
        """Out-of-sample results by `scorer`, `measure` and `labels`, with intervals."""
        return pd.DataFrame(self.out_of_sample).fillna(float("nan")).infer_objects()

    @property
    def scores(self) -> pd.DataFrame | None:
        """Each text's out-of-sample score from each scorer. It is not saved in the file."""
        return self._scores

    def save(self, path: str | Path) -> None:
        """Write the verifier to `path`, a JSON file with one field a line."""
        fields = self.model_dump(mode="json") | {"provenance": self.provenance.to_metadata()}
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        write_text("{\n" + ",\n".join(lines) + "\n}\n", check_output(path, (".json",), self))

    @staticmethod
    def load(path: str | Path) -> "Verifier":
        """Read a file that `save` wrote in this release or an earlier one, compressed or not.

        `"gsm8k"` and `"math"` name the rankers that come with the package.
        """
        try:
            return Verifier.model_validate(_read_fields(path))
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"]))
            raise ValueError(f"{path} is damaged at {location}: {first['msg']}") from None

    @staticmethod
    def resolve(verifier: "Verifier | str | Path") -> "Verifier":
        """Return `verifier`, after loading it if it is a name or a path."""
        return verifier if isinstance(verifier, Verifier) else Verifier.load(verifier)

    def load_lens(
        self,
        name: str | Path | None = None,
        *,
        revision: str | None = None,
        device: "str | torch.device | None" = None,
        dtype: Dtype | None = None,
        memory: float | None = None,
        trust_remote_code: bool = False,
        prepend_bos: bool | None = None,
        solve_on: SolveOn = "auto",
    ) -> "Lens":
        """Load the verifier's model, with its recorded commit, dtype and BOS policy.

        The arguments are those of `Lens.from_pretrained`. Give `name` if the model has moved.
        A verifier that was also validated in float32 uses that on a device without fast bfloat16.
        """
        from spectral_lens.lens import Lens
        from spectral_lens.model.loading import has_fast_bfloat16

        recorded_name = self._require_model()
        if revision is None and name in (None, recorded_name) and not Path(recorded_name).is_dir():
            revision = self.provenance.commit or self.provenance.revision
        if dtype is None and "float32" in self.other_dtypes and not has_fast_bfloat16(device):
            dtype = "float32"
        if prepend_bos is None and self.provenance.prepend_bos in ("added", "removed"):
            prepend_bos = self.provenance.prepend_bos == "added"
        return Lens.from_pretrained(
            name or recorded_name,
            revision=revision,
            device=device,
            dtype=dtype or self.dtype,
            memory=memory,
            trust_remote_code=trust_remote_code,
            prepend_bos=prepend_bos,
            solve_on=solve_on,
        )

    def verify(
        self,
        data: Texts,
        lens: "LensOrLoader | None" = None,
        *,
        skip_bad: bool = False,
        save_as: str | Path | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Score each text. Return `id`, `score` (the probability that it is valid) and `valid`.

        `valid` is true when the score is above `cut`. The input's other columns follow, with the
        counts and the `vote` that `audit` uses as baselines.

        A text that is too short for a graph is not predicted valid. Its score is the fraction of
        valid texts in the training data, and `note` gives the reason.

        Args:
            data: Texts as for `Lens.analyze`, or a table from it.
            lens: The verifier's model, which texts need, or a function that loads it. By default,
                `load_lens` loads it for this call.
            skip_bad: Skip and list texts that cannot be analysed.
            save_as: Keep checkpoints in `<save_as>.work`, and resume from them.
            progress: Show a progress bar.
        """
        if self.purpose == "rerank":
            raise ParameterError(
                "this verifier is for reranking: its scores are not probabilities, so it gives no "
                "verdicts; use rerank, or give it to calibrate as ",
                Argument("verifier"),
                " with a few dozen of your own labels",
            )
        source = load_corpus_or_table(data)
        options = RunOptions(skip_bad, save_as, progress)
        extracted = self.extract_features(source, lens, options).add_votes(source)
        failures = [error for error in extracted.skipped if not isinstance(error, ShortTextError)]
        has_failed = extracted.texts["id"].isin([error.id for error in failures])
        texts = extracted.texts[~has_failed].reset_index(drop=True)
        ids = texts["id"]
        score = ids.map(self.score_by_id(extracted)).astype(float)
        valid = self.predict_valid(score)
        results = {"id": ids, "score": score.fillna(self.neutral_score), "valid": valid}
        table = prepend_result_columns(results, texts)
        skip_reasons = extracted.skip_reasons
        table["note"] = [skip_reasons.get(id, "") for id in ids]
        metadata = extracted.provenance.to_metadata()
        set_metadata(table, **metadata, skipped=serialize_skipped(failures))
        return register_inputs(table, source)

    def extract_features(
        self,
        source: Corpus | pd.DataFrame,
        lens: "LensOrLoader | None",
        options: RunOptions,
        reducer_factories: ReducerFactories = (),
    ) -> ExtractedFeatures:
        """Extract the features that the rule reads, if their provenance matches the verifier's."""
        if not isinstance(source, Corpus):
            self._check_table(source)
            return ExtractedFeatures.from_table(source, self._metric_names)
        lens = self.prepare_lens(lens, source)
        with lens.runner.lock_model():  # one lock, so that the weights are checked once
            analysis = self.build_analysis(lens, source)
            return ExtractedFeatures.from_corpus(source, lens, analysis, options, reducer_factories)

    def prepare_lens(self, lens: "LensOrLoader | None", corpus: Corpus) -> "Lens":
        """Validate `corpus`, and only then load the model if `lens` is not one."""
        if custom_metrics := set(self._metric_names) - set(METRICS):
            raise ValueError(
                f"the metric {custom_metrics.pop()!r} is not built in, so this verifier cannot "
                "compute it from texts; give it a table that has the metric"
            )
        self._require_model()
        input_formats = Provenance(shapes=corpus.list_input_formats(self._uses_chat(corpus)))
        self.provenance.check_compatible(input_formats, with_graph=False)
        return resolve_lens(self.load_lens if lens is None else lens)

    def build_analysis(self, lens: "Lens", corpus: Corpus) -> AnalysisConfig:
        """Return what to measure on `corpus`. Raise if `lens` is not the verifier's model."""
        analysis = AnalysisConfig.from_options(
            per_head=any(name.head is not None for name in self.rule.names),
            layers={name.layer for name in self.rule.names} - {LOGITS_LAYER} or None,
            metrics=self._metric_names,
            graph=self.provenance.graph or Graph(),
            solver=self.provenance.solver or "exact",
            chat=self._uses_chat(corpus),
        )
        # With all layers, a model that has too few is reported as a different model.
        self._check_provenance(lens.runner.get_provenance(replace(analysis, layers=None), corpus))
        return analysis

    def score_features(self, features: FeatureMatrix) -> Float[np.ndarray, " text"]:
        """Return probabilities or, for reranking, log-odds up to a constant for each problem."""
        log_odds = self.rule.score(features.get_columns(self.rule.names))
        return expit(log_odds) if self.purpose == "verify" else log_odds

    def predict_valid(self, scores: pd.Series) -> pd.Series:
        """Compare the results of `score_features` with `cut`. A missing score is not valid."""
        return scores > (self.cut if self.purpose == "verify" else logit(self.cut))

    def score_by_id(self, extracted: ExtractedFeatures) -> pd.Series:
        if extracted.features is None:
            return pd.Series(dtype=float)
        return pd.Series(self.score_features(extracted.features), extracted.features.texts["id"])

    def check_training_overlap(self, texts: pd.DataFrame) -> list[str]:
        """Return a note if some problems of `texts` were in the training data."""
        if "prompt_hash" not in texts:
            return []
        prompts = texts["prompt_hash"].drop_duplicates()
        overlap_count = prompts.isin(self.fitted_prompts).sum()
        if not overlap_count:
            return []
        return [
            f"The ranker was fitted on {overlap_count} of these {len(prompts)} problems, so "
            "figures on them may be too high."
        ]

    @property
    def _metric_names(self) -> list[str]:
        return list(dict.fromkeys(name.metric for name in self.rule.names))

    def _require_model(self) -> str:
        if self.model is None:
            raise ParameterError(
                "this verifier came from a table that names no model, so it scores only tables; "
                "calibrate again with ",
                Argument("model"),
            )
        return self.model

    def _uses_chat(self, corpus: Corpus) -> bool:
        if self.provenance.shapes == ("chat",):  # a prompt and its text are a chat too
            return "text" not in corpus.list_input_formats(chat=False)
        return bool(self.provenance.chat)

    def _check_table(self, table: pd.DataFrame) -> None:
        self._check_provenance(read_provenance(table))
        missing = [name for name in self._metric_names if name in METRICS and name not in table]
        if any(METRICS[name].needs_predictions for name in missing):
            raise ParameterError(
                "this verifier reads the model's confidence, which the table lacks; give it the "
                "texts, or analyze them with ",
                Argument("metrics", list(VERIFIER_FAMILIES)),
            )

    def _check_provenance(self, actual: Provenance) -> None:
        expected = self.provenance
        if actual.dtype in self.other_dtypes:
            expected |= Provenance(dtype=actual.dtype)
        graph_metrics = expand_metric_families(["diagnostics", "eigenvalues"])
        with_graph = not set(self._metric_names).isdisjoint(graph_metrics)
        if unknown := expected.check_compatible(actual, with_graph=with_graph):
            warnings.warn(
                "the scores hold only for features made as the verifier's were, and these could "
                f"not be checked: {', '.join(unknown)}",
                stacklevel=5,
            )


def _read_fields(path: str | Path) -> dict[str, JsonValue]:
    """Read a verifier's file, and migrate its fields to `FORMAT_VERSION`."""
    contents = read_bytes(_resolve_shipped_name(path), SizeLimit())
    try:
        fields = json.loads(contents)
    except RecursionError:
        raise ValueError(f"{path} is not a verifier: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a verifier: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a verifier: its format is not {FORMAT!r}; make one with calibrate"
        )
    version = fields.get("format_version")
    if version == 1:
        return _migrate_version_1(fields)
    if version in (2, FORMAT_VERSION):  # version 3 only added provenance keys and the probe
        return fields | {"format_version": FORMAT_VERSION}
    if not isinstance(version, int | float):
        raise ValueError(f"{path} is damaged at format_version: {version!r:.40} is not a number")
    raise ValueError(f"{path} has format version {version}; upgrade spectral_lens")


def _resolve_shipped_name(path: str | Path) -> Path:
    """Map a shipped ranker's name to its file. A user's file of that name takes precedence."""
    if Path(path).is_file():
        return Path(path)
    shipped = {file.stem: file for file in SHIPPED_DIRECTORY.glob("*.json")}
    return shipped.get(str(path), Path(path))


def _migrate_version_1(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Nest the provenance, which version 1 stored flat and with defaults for unknown values."""
    provenance = {name: fields.pop(name, None) for name in _VERSION_1_PROVENANCE_KEYS}
    if provenance["model"] is not None:
        provenance["closed_replies"] = True
    elif Provenance.model_validate({"graph": provenance["graph"]}).graph == Graph():
        provenance = {}
    else:
        provenance = {"graph": provenance["graph"]}
    return fields | {"format_version": FORMAT_VERSION, "provenance": provenance}
