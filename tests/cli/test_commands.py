import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import spectral_lens as sl
from spectral_lens.cli import main
from tests.assertions import assert_tables_close
from tests.synthetic_tables import simulate_table


@pytest.mark.slow
def test_help_evaluate_and_tables_do_not_import_torch(tmp_path):
    simulate_table("planted", 0, 80, 10).to_parquet(tmp_path / "t.parquet")
    commands = [
        "--help",
        "analyze --help",
        "evaluate t.parquet",
        "calibrate t.parquet --out v.json",
        "verify t.parquet --verifier v.json",
    ]
    script = (
        "import sys; from spectral_lens.cli.main import run_command; "
        f"sys.exit(any(run_command(c.split()) for c in {commands}) or 'torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).returncode
        == 0
    )


@pytest.mark.slow
def test_demo_prints_the_summary_of_its_report(run_cli, model_directory):
    printed = run_cli("demo", "--model", model_directory, "--pairs", 30)
    page = re.sub("</?strong>", "", Path("spectral-lens-demo/report.html").read_text())
    assert printed.out.splitlines()[0] in page.replace("&#39;", "'")


def test_analyze_forwards_its_options(run_cli, model_directory, lens):
    Path("in.csv").write_text("Name;Proof\na;1 + 1 = 2\nb;\n")
    options = [
        "--model",
        model_directory,
        "--text-column",
        "proof",
        "--id-column",
        "name",
        "--out",
        "t.csv",
    ]
    assert "text 'b'" in run_cli("analyze", "in.csv", *options, fails=True)
    printed = run_cli(
        "analyze", "in.csv", *options, "--skip-bad", "--per-head", "--layers", "0,2",
        "--laplacian", "random_walk", "--cutoff", 0.3, "--solver", "lanczos",
    )  # fmt: skip
    graph = sl.Graph(laplacian="random_walk", cutoff=0.3)
    assert_tables_close(
        sl.read_table("t.csv"),
        lens.analyze("1 + 1 = 2", True, [0, 2], graph=graph, solver="lanczos"),
    )
    assert "skipped 'b'" in printed.err
    assert "fiedler" in run_cli("analyze", "--text", "-1 + 1", "--model", model_directory).out


def test_failed_run_prints_only_the_error(model_directory, capsys):
    assert main.run_command(["analyze", "--text", "[1, 2]" * 100, "--model", model_directory]) == 1
    printed = capsys.readouterr().err
    assert "Analysing" not in printed and "text 0: has 601 tokens" in printed


def test_evaluate_prints_one_json_object(run_cli):
    simulate_table("planted", 0).rename(columns={"label": "ok"}).to_parquet("t.parquet")
    actual = json.loads(run_cli("evaluate", "t.parquet", "--label", "ok", "--json").out)
    assert actual["beyond_length"] is True and {"auc", "accuracy"} <= set(actual["length"])
    expected_keys = {
        "metric",
        "layer",
        "cohens_d",
        "p_mannwhitney",
        "p_welch",
        "auc",
        "accuracy",
        "matched_auc",
    }
    assert expected_keys <= set(actual["features"][0]) and len(actual["features"]) == 60


@pytest.mark.slow
def test_verify_and_rerank_agree_on_a_calibrated_verifier(
    run_cli, model_directory, make_model_directory, separable_dataset
):
    sl.write_table(separable_dataset, "in.jsonl")
    run_cli("calibrate", "in.jsonl", "--model", model_directory, "--out", "v.json")
    run_cli("verify", "in.jsonl", "--verifier", "v.json", "--out", "s.parquet")
    printed = run_cli("rerank", "in.jsonl", "--verifier", "v.json", "--out", "r.parquet")
    assert pd.read_parquet("r.parquet")["score"].equals(pd.read_parquet("s.parquet")["score"])
    assert "oracle" in printed.out and "pass@1" in printed.out
    assert "kappa" in run_cli("audit", "in.jsonl", "--verifier", "v.json").out
    other = ["--model", make_model_directory(seed=1)]
    assert "is for the model" in run_cli(
        "verify", "in.jsonl", "--verifier", "v.json", *other, fails=True
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("analyze", "either an INPUT file or --text"),
        ("analyze missing.jsonl", "no such file"),
        ("analyze in.csv --out in.csv", "also an input"),
        ("analyze in.csv --out t.xlsx", "must end in .parquet or .csv"),
        ("analyze in.csv --layers two", "such as 3,10"),
        ("analyze in.csv --solver lanczos --metrics entropy", "whole spectrum"),
        ("analyze in.csv --dtype int3", "float32"),
        ("analyze in.csv --ray", "needs --out"),
        ("calibrate in.csv --out v.json", "no 'label' column"),
        ("verify in.csv --verifier in.csv", "not a verifier"),
        ("rerank in.csv", "needs a problem"),
        ("ablate in.csv --out o --heads 5", "L5H1"),
    ],
)
def test_invalid_arguments_fail_before_the_model_loads(run_cli, monkeypatch, arguments, cause):
    Path("in.csv").write_text("text\n1 + 1\n")
    monkeypatch.setattr(sl.Lens, "from_pretrained", None)
    error = run_cli(*arguments.split(), fails=True)
    assert error.startswith("error: ") and cause in error


def test_the_bos_options_reach_the_model(run_cli, model_directory):
    for option, count in ("--no-bos", 5), ("--prepend-bos", 6):
        run_cli(
            "analyze", "--text", "1 + 1", "--model", model_directory, option, "--out", "t.parquet"
        )
        assert set(pd.read_parquet("t.parquet")["n_tokens"]) == {count}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("plot t.parquet --out p.png --by author", "--by author would make"),
        ("plot t.parquet --out p.png --difference", "--difference needs"),
        ("rerank t.parquet --keep-fraction 0", "--keep-fraction 0.0 must"),
        (
            "rerank t.parquet --by reward",
            "--by reward needs a reward model's scores, named with --",
        ),
        ("calibrate t.parquet --out v.json --for rerank", "--for rerank needs"),
        ("calibrate t.parquet --out v.json --verifier gsm8k --layers 0", "omit --layers"),
        ('evaluate t.parquet --label by="vote"', """no 'by="vote"' column"""),
    ],
)
def test_errors_name_options_and_quote_user_text_unchanged(run_cli, arguments, expected):
    table = simulate_table("planted", 0, 80, 10)
    table.assign(group=table["id"], author=table["id"].astype(str)).to_parquet("t.parquet")
    assert expected in run_cli(*arguments.split(), fails=True)
