import pickle

import pytest

import spectral_lens as sl
from spectral_lens.errors import Argument, ParameterError, ParameterWarning, format_for_command
from tests.synthetic_tables import simulate_table


@pytest.mark.parametrize(
    ("argument", "in_python", "in_command"),
    [
        (Argument("by", "vote"), 'by="vote"', "--by vote"),
        (Argument("group_pattern"), "group_pattern=...", "--group-pattern"),
        (Argument("purpose", "rerank"), 'purpose="rerank"', "--for rerank"),
        (Argument("chat", True), "chat=True", "--chat"),
        (Argument("sandbox", False), "sandbox=False", "--no-sandbox"),
        (Argument("n", 1), "n=1", "--n 1"),
        (Argument("metrics", ["hfer", "loop"]), 'metrics=["hfer", "loop"]', "--metrics hfer,loop"),
        (Argument("columns", {"label": ""}), 'columns={"label": ""}', "--label-column ''"),
        (Argument("stop", 'a "b"; c'), r'stop="a \"b\"; c"', """--stop 'a "b"; c'"""),
    ],
)
def test_argument_is_formatted_for_python_and_for_a_command(argument, in_python, in_command):
    for message in ParameterError("use ", argument), ParameterWarning("use ", argument):
        assert str(message) == f"use {in_python}"
        assert format_for_command(message, {"purpose": "--for"}) == f"use {in_command}"


def test_arguments_survive_wrapping_and_transfer_between_processes():
    error = ParameterError("line 3: ", ParameterError("use ", Argument("verifier")))
    error = pickle.loads(pickle.dumps(error))
    assert isinstance(error, ValueError) and error.parameter == "verifier"
    assert format_for_command(error, {}) == "line 3: use --verifier"


def test_text_that_resembles_an_argument_is_not_rewritten():
    assert format_for_command(ValueError('the id by="vote"'), {}) == 'the id by="vote"'


@pytest.mark.parametrize("seed", [-1, 0.5, "0"])
def test_invalid_seed_names_its_parameter(seed):
    table = simulate_table("noise", 0, 40, 5)
    for function in sl.evaluate, sl.calibrate:
        with pytest.raises(ValueError, match=r"seed=.* must be a non-negative integer"):
            function(table, seed=seed)


def test_invalid_seed_names_its_option(run_cli):
    simulate_table("noise", 0, 40, 5).to_csv("table.csv", index=False)
    message = run_cli("evaluate", "table.csv", "--seed", "-1", fails=True)
    assert message == "error: --seed -1 must be a non-negative integer"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["analyze", "texts.jsonl", "--layers", "7"], "--layers: layer 7 does not exist"),
        (["analyze", "texts.jsonl", "--metrics", "hfr"], "--metrics: unknown metric 'hfr'"),
        (["explain", "--text", "abc", "--feature", "hfer@0.9"], "--feature: head 9 does not"),
        (["ablate", "texts.jsonl", "--heads", "7.0", "--out", "o"], "--heads: layer 7 does not"),
        (["corrupt", "texts.jsonl", "--slips", "x", "--out", "o.jsonl"], "unknown --slips x"),
    ],
)
def test_invalid_choice_or_index_names_its_option(run_cli, model_directory, arguments, expected):
    sl.arithmetic_sample(12).to_json("texts.jsonl", orient="records", lines=True)
    assert expected in run_cli(*arguments, "--model", model_directory, fails=True)
