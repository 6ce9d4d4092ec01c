import sys

import pandas as pd
import pytest

from experiments.benchmarks import device


@pytest.mark.slow
def test_smoke_run_writes_a_row_for_each_job(monkeypatch, tmp_path):
    path = tmp_path / "times.csv"
    arguments = ["device", "--shape", "tiny", "--device", "cpu", "--out", str(path)]
    monkeypatch.setattr(sys, "argv", arguments)
    device.main()
    results = pd.read_csv(path)
    assert results["job"].tolist() == list(device.JOBS)
    assert (results["cost in bare passes"] > 0).all()
