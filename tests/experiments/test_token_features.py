import numpy as np

from experiments.common import ExperimentConfig
from experiments.token_features import RANKER_METRICS, TokenFeatureCache
from spectral_lens.measurements import FeatureMatrix


def test_cached_tokens_pool_to_the_features_of_analyze(model_directory, sample, tmp_path):
    config = ExperimentConfig(model_directory, tmp_path, "float32", tmp_path, tmp_path)
    cache = TokenFeatureCache(config, "sample", sample[:4])
    features, _ = cache.pool_texts()
    table = config.lens.analyze(sample[:4], per_head=True, metrics=RANKER_METRICS, chat=True)
    expected = FeatureMatrix.from_table(table).get_columns(features.names)
    np.testing.assert_allclose(features.values, expected, rtol=2e-3, atol=1e-4)  # float16 on disk
    np.testing.assert_allclose(cache.pool_prefixes(0)[1].values[-1], features.values[0])
