"""Fit a step probe, which gives each token a rate of errors.

A span of tokens with the summed rate `r` is free of errors with probability `exp(-r)`. So one
likelihood takes step labels and, as in multiple-instance learning, labels of whole texts.
"""

import numpy as np
import pandas as pd
import torch

from experiments.token_features import pad_predictions
from spectral_lens.engine.reducer import Predictions
from spectral_lens.verify.rules import StepProbe
from spectral_lens.verify.steps import mark_suspect_lines
from spectral_lens.verify.token_scorers import (
    UncertaintyTokenScorer,
    build_confidence_features,
    normalize_residual,
)

COMPONENT_COUNT = 256  # principal components of the moments, and of each residual stream
PROJECTION_TOKEN_COUNT = 12_000
CONFIDENCE_PRIOR_STD = 0.5
COMPONENT_PRIOR_STD = 1.0
TYPICAL_LOG_RATE = -5.0
ITERATION_COUNT = 60


class TokenTable:
    """The response tokens of `caches`, which hold `rows` in order.

    Attributes:
        tokens: Each token's `id` (a row's index), `line`, and label-free `default` score.
        blocks: The features, in units of their weights' prior standard deviation. The keys are
            `"confidence"`, `"moments"` and the layers of the residual stream.
    """

    def __init__(self, caches, rows, training_indices):
        texts = [(cache, text) for cache in caches for text in cache.texts]
        self.layers = caches[0].residual_layers
        self._projections = self._fit_projections([texts[index] for index in training_indices])
        tables, blocks = [], []
        for index, (cache, text) in enumerate(texts):
            predictions, activations = self._load_features(cache, text)
            is_visible = np.array([bool(piece.strip()) for piece in text.pieces()])
            default = UncertaintyTokenScorer().finish(text, [], predictions)
            table = pd.DataFrame({"id": index, "line": text.lines(), "default": default})
            confidence = torch.tensor(build_confidence_features(text, predictions)).float()
            features = {"confidence": confidence * CONFIDENCE_PRIOR_STD}
            for name, (center, matrix) in self._projections.items():
                features[name] = (activations[name] - center) @ matrix
            tables.append(table[is_visible])
            blocks.append({name: values[is_visible] for name, values in features.items()})
        self.tokens = pd.concat(tables, ignore_index=True)
        self.blocks = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}

        labels = rows.iloc[self.tokens["id"]]
        line, first_error = self.tokens["line"].to_numpy(), labels["first_error"].to_numpy(float)
        self._is_correct = labels["label"].to_numpy(bool) | (line < first_error)
        self._may_be_error = ~self._is_correct & ~(line > first_error)

    def fit_weights(self, names, indices):
        """Return the `"bias"` and the weights of the blocks `names`, fitted on `indices`."""
        is_used = self.tokens["id"].isin(indices) & (self._is_correct | self._may_be_error)
        is_used = is_used.to_numpy(copy=True)
        features = torch.cat([self.blocks[name][is_used] for name in names], 1)
        is_error = torch.from_numpy(self._may_be_error[is_used])
        spans = torch.tensor(pd.factorize(self.tokens["id"][is_used & self._may_be_error])[0])
        weights = torch.zeros(features.shape[1], requires_grad=True)
        bias = torch.tensor(TYPICAL_LOG_RATE, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weights, bias], max_iter=ITERATION_COUNT, line_search_fn="strong_wolfe"
        )

        def compute_loss():
            optimizer.zero_grad()
            rates = (features @ weights + bias).clamp_max(8).exp()
            span_rates = torch.full((spans.max() + 1,), 1e-6).index_add(0, spans, rates[is_error])
            likelihood = (-(-span_rates).expm1()).log().sum() - rates[~is_error].sum()
            loss = (weights.square().sum() / 2 - likelihood) / len(indices)
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        sizes = [self.blocks[name].shape[1] for name in names]
        return dict(zip(names, weights.detach().split(sizes), strict=True)) | {"bias": bias.item()}

    def find_suspect_lines(self, weights):
        """Return each text's suspect line under `weights` or, with None, the default scores."""
        scores = self.tokens["default"]
        if weights is not None:
            terms = [
                block @ weights[name] for name, block in self.blocks.items() if name in weights
            ]
            scores = -(sum(terms) + weights["bias"]).exp().numpy()
        lines = (
            self.tokens.assign(score=scores)
            .groupby(["id", "line"], as_index=False)[["score"]]
            .sum()
        )
        return lines["line"][mark_suspect_lines(lines, weights is not None)].to_numpy()

    def build_probe(self, weights):
        """Express weights on the confidence and the residual streams in their original units."""
        residual, bias = {}, weights["bias"]
        for layer in self.layers:
            center, matrix = self._projections[layer]
            residual[layer] = [float(f"{value:.5g}") for value in matrix @ weights[layer]]
            bias -= float(center @ matrix @ weights[layer])
        confidence = (weights["confidence"] * CONFIDENCE_PRIOR_STD).tolist()
        confidence[0] += bias
        return StepProbe(confidence=confidence, residual=residual)

    def _load_features(self, cache, text):
        arrays = cache.load_arrays(text, ["moments", "predictions", "hidden"])
        activations = dict(zip(self.layers, normalize_residual(arrays["hidden"]), strict=True))
        activations["moments"] = (arrays["moments"].flatten(0, 2).T.clamp_min(0) + 1e-3).log()
        return Predictions(*pad_predictions(text, arrays["predictions"])), activations

    def _fit_projections(self, texts):
        """Return each block's mean, and the matrix from its deviations to principal components."""
        torch.manual_seed(0)
        fraction = PROJECTION_TOKEN_COUNT / sum(len(text) - text.first for _, text in texts)
        samples = [
            {name: x[torch.rand(len(x)) < fraction] for name, x in activations.items()}
            for _, activations in (self._load_features(*pair) for pair in texts)
        ]
        projections = {}
        for name in samples[0]:
            values = torch.cat([sample[name] for sample in samples])
            scale = values.std(0).clamp_min(1e-5) * values.shape[1] ** 0.5
            basis = torch.pca_lowrank(values / scale, min(COMPONENT_COUNT, *values.shape))[2]
            projections[name] = values.mean(0), COMPONENT_PRIOR_STD * basis / scale[:, None]
        return projections
