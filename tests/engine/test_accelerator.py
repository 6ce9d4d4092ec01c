import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.accelerator_cases import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def completed_process(model_directory):
    return subprocess.run(
        [sys.executable, "-m", "tests.engine.accelerator_cases", model_directory],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def counts(completed_process):
    assert not completed_process.returncode, completed_process.stderr[-3000:]
    return json.loads(completed_process.stdout.splitlines()[-1])


def test_simulated_accelerator_matches_the_cpu(completed_process):
    assert completed_process.stdout.splitlines()[:-1] == list(CASES), completed_process.stderr[
        -3000:
    ]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("moments of more texts", 1),
        ("likelihood", 1),
        ("baselines", 1),
        ("mean outputs", 1),
        ("a verifier's features", 2),
        ("diagnostics", 3),  # the Laplacians, the ill-conditioned graphs' indices, and the results
        ("under ablation", 3),
        ("everything per head", 4),
    ],
)
def test_batch_adds_few_synchronizations_to_those_of_the_model(counts, case, expected):
    assert counts[case]["waits"] == counts["the bare model"]["waits"] + expected
    assert counts[case]["solves"] == 0


def test_operation_count_of_moments_is_independent_of_batch_size(counts):
    assert counts["moments of more texts"] == counts["moments"]


def test_device_solves_all_texts_and_layers_in_one_call(counts):
    assert counts["solved on the device"]["solves"] == 1
