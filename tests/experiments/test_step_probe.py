import numpy as np
import pytest

import spectral_lens as sl
from experiments.common import ExperimentConfig
from experiments.step_probe import TokenTable
from experiments.token_features import TokenFeatureCache


@pytest.mark.slow
def test_the_stored_probe_finds_the_lines_that_it_was_fitted_to(
    model_directory, separable_dataset, tmp_path
):
    rows = separable_dataset[["id", "prompt", "text", "label", "group"]]
    first_error = [text[: text.find("Thus")].count("\n") for text in rows["text"]]
    rows = rows.assign(first_error=np.where(rows["label"], np.nan, first_error))
    config = ExperimentConfig(model_directory, tmp_path, "float32", tmp_path, tmp_path)
    cache, indices = TokenFeatureCache(config, "a", rows, with_residuals=True), np.arange(len(rows))
    table = TokenTable([cache], rows, indices)
    weights = table.fit_weights(["confidence", *table.layers], indices)
    suspects, is_invalid = table.find_suspect_lines(weights), ~rows["label"]
    assert (suspects == rows["first_error"])[is_invalid].mean() > 0.8

    verifier = sl.calibrate(rows, config.lens, method="linear", chat=True)
    verifier = verifier.model_copy(update={"steps": table.build_probe(weights)})
    lines = sl.step_scores(config.lens, rows, verifier).lines
    assert lines["line"][lines["suspect"]].tolist() == suspects.tolist()
