import numpy as np
import pandas as pd
import pytest

from spectral_lens.identifiers import Feature, Head, list_head_names


def parse_heads(heads):
    return [str(Head.parse(name)) for name in list_head_names(heads)]


@pytest.mark.parametrize(
    "heads",
    [
        ["L2H1", "0.10", (0, 3)],
        {2: 1, 0: [10, 3]},
        {np.int64(2): range(1, 2), 0: np.array([10, 3]), 1: []},
        pd.DataFrame({"score": 0.5, "head": [1, 10, 3], "layer": [2, 0, 0]}, index=[7, 7, 1]),
        pd.DataFrame({"layer": [2.0, 0.0, 0.0], "head": [1.0, 10.0, 3.0]}),
    ],
)
def test_every_form_gives_the_same_heads_in_order(heads):
    assert parse_heads(heads) == ["L2H1", "L0H10", "L0H3"]


@pytest.mark.parametrize(
    "heads",
    [
        pd.DataFrame({"layer": [0]}),
        pd.DataFrame({"layer": [0], "head": [None]}),
        pd.DataFrame({"layer": [0], "head": [1.5]}),
        {0: "12"},
        {0: None},
        5.1,
    ],
)
def test_invalid_heads_raise(heads):
    with pytest.raises(ValueError, match="heads"):
        parse_heads(heads)


def test_feature_accepts_a_head_name():
    assert Feature.parse("energy@L0H10") == Feature.parse("energy@0.10") == ("energy", 0, 10)


def test_ablation_takes_a_table_or_a_mapping(lens):
    tables = []
    for heads in ["L1H2"], {1: [2]}, pd.DataFrame({"layer": [1], "head": [2]}):
        with lens.ablate(heads):
            tables.append(lens.analyze("abc"))
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])
    assert not tables[0].equals(lens.analyze("abc"))
