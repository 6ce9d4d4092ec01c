"""Run the programs of the README and the guides on a tiny model, and check their output.

The docs' tables and figures are also checked against the result files.
"""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import spectral_lens as sl
from experiments.common import DOCS_DIRECTORY
from experiments.figures import FIGURES, get_figure_path
from experiments.tables import update_tables
from spectral_lens.config import DEFAULT_MODEL
from spectral_lens.verify.rules import StepProbe
from tests.assertions import assert_tables_close

GUIDES = [
    DOCS_DIRECTORY.parent / "README.md",
    DOCS_DIRECTORY / "index.md",
    *sorted(DOCS_DIRECTORY.glob("guides/*.md")),
]
RELEASED_GUIDES = sorted(Path(__file__).parent.glob("release/**/guides/*.md"))
N_LAYERS = N_HEADS = 8


def read_programs(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def read_released_programs(page):
    """Return the programs of `page`, without the trailing ones that a current guide also runs."""
    programs = read_programs(page)
    current = [program for guide in GUIDES for program in read_programs(guide)]
    while programs and programs[-1] in current:
        programs.pop()
    return programs


@pytest.fixture(scope="module")
def model(make_model_directory):
    return make_model_directory(
        num_hidden_layers=N_LAYERS, num_attention_heads=N_HEADS, max_position_embeddings=4096
    )


@pytest.fixture(scope="module")
def shipped_directory(model, separable_dataset, tmp_path_factory):
    """A directory in which the shipped rankers are for the tiny model."""
    lens = sl.Lens.from_pretrained(model)
    directory = tmp_path_factory.mktemp("shipped")
    ranker = sl.calibrate(separable_dataset, lens, method="linear", purpose="rerank", chat=True)
    ranker.save(directory / "gsm8k.json")
    probe = StepProbe(confidence=[-1.0] * 20, residual={})
    ranker.model_copy(update={"steps": probe}).save(directory / "math.json")
    return directory


@pytest.fixture
def run_programs(model, shipped_directory, run_cli, capsys, monkeypatch):
    """A function that runs programs in order, and returns their variables and standard output."""
    monkeypatch.setattr("spectral_lens.cli.options.DEFAULT_MODEL", model)
    monkeypatch.setattr("spectral_lens.verify.verifier.SHIPPED_DIRECTORY", shipped_directory)

    def execute_programs(programs):
        if any("check_proofs" in code for _, code in programs) and not shutil.which("lean"):
            pytest.skip("needs Lean 4")
        variables, output = {}, ""
        for language, code in programs:
            code = code.replace(DEFAULT_MODEL, model).replace("openai-community/gpt2", model)
            if language == "python":
                exec(code, variables)
                output += capsys.readouterr().out
                continue
            for line in code.splitlines():
                output += run_cli(*shlex.split(line.removeprefix("spectral-lens "))).out
                for path in re.findall(r"--(?:out|report) (\S+)", line):
                    assert Path(path).stat().st_size > 0, line
        return SimpleNamespace(**variables), output

    return execute_programs


def check_readme(variables, output):
    assert variables.table["layer"].tolist() == list(range(N_LAYERS))
    assert variables.table["hfer"].between(0, 1).all()
    assert re.search(r"paired d of -?\d", output)
    assert re.search(r" 56 +[\d.]+ +1$", output, re.MULTILINE)  # the majority's answer ranks first


def check_index(variables, output):
    assert len(variables.table) == len(variables.texts) * N_LAYERS
    assert_tables_close(sl.read_table("table.parquet"), variables.table)
    assert sl.evaluate(variables.table).verdict in output


def check_ablation(variables, output):
    assert variables.table.attrs != variables.lens.analyze(variables.texts[:1]).attrs
    assert variables.study.conclusion in output
    assert len(pd.read_csv("heads.csv")) == N_LAYERS * N_HEADS
    assert variables.exact["effect"].corr(variables.screen["effect"]) > 0


def check_circuits(variables, output):
    circuit = variables.circuit
    assert output.count(circuit.conclusion) == 2  # the command agrees with the library
    assert circuit.faithfulness["edge_count"].tolist() == [100, 325, 1000]
    pd.testing.assert_frame_equal(variables.loaded.edges, circuit.edges)


def check_evaluating(variables, output):
    assert output.startswith(f"{variables.result.verdict} False")  # the weights are random
    assert output.count(variables.result.verdict) >= 2  # the command agrees with the library
    assert 'id="verdict"' in Path("report.html").read_text("utf-8")


def check_explaining(variables, output):
    why = variables.why
    table = variables.lens.analyze([variables.text], prompts=[variables.prompt]).set_index("layer")
    assert why.value == pytest.approx(table["energy"][3], rel=1e-4)
    assert why.tokens["contribution"].sum() == pytest.approx(why.value, rel=1e-4)
    assert variables.steps["hfer"].iloc[-1] == pytest.approx(table["hfer"][3], abs=2e-3)
    assert variables.both.tokens["changed"].sum() == 4  # each digit is one token


def check_heads(variables, output):
    saved = pd.read_parquet("heads.parquet")
    np.testing.assert_allclose(saved["path_distance"], variables.heads["path_distance"], atol=1e-5)
    assert f"The {N_LAYERS * N_HEADS} heads by type" in output
    assert not variables.filtered.allclose(variables.control, atol=1e-3)
    assert len(variables.samples) == 2


def check_lean(variables, output):
    assert sl.read_corpus("checked.jsonl")["label"].tolist() == [True] * len(variables.proofs)
    pairs = sl.read_corpus("pairs.jsonl")
    assert pairs["label"].tolist() == (pairs["perturbation"] == "none").tolist()
    assert sl.Verifier.load("verifier.json").n_texts == len(pairs)


def check_measuring(variables, output):
    heads = sl.read_table("heads.parquet")
    assert len(heads) == len(variables.texts) * 2 * N_HEADS
    assert "fiedler" in heads and "entropy" not in heads
    eigenvalues = np.asarray(variables.spectrum.eigenvalues)
    assert eigenvalues[0] == pytest.approx(0, abs=1e-5)
    assert (np.diff(eigenvalues) >= 0).all()


def check_monitoring(variables, output):
    score, step = output.splitlines()[0].split(" ", 1)
    text = {"prompt": variables.question, "text": step + "\n"}
    ranks = sl.rerank([text], variables.reader, verifier=variables.ranker, by="verifier")
    assert float(score) == pytest.approx(ranks["score"].item(), abs=1e-3)
    assert f"{4 - len(variables.texts)} of 4 were stopped" in output


def check_own_model(variables, output):
    assert variables.result.hfer.shape == (1, N_HEADS)
    assert variables.first[1].shape == (N_HEADS,)
    sink_share = variables.table.set_index("layer")["sink_share"]
    assert sink_share[[0, 5]].between(0, 1).all()
    assert "sink_share" in {feature.metric for feature in variables.verifier.rule.names}


def check_ranking(variables, output):
    winners = pd.read_json("winners.jsonl", lines=True)
    assert winners["rank"].tolist() == [1]
    assert winners["text"].item() in variables.solutions
    assert variables.ranks.sort_values("rank")["answer"].tolist() == ["7", "8", "8"]
    assert len(sl.read_corpus("samples.jsonl")) == 4


def check_scale(variables, output):
    assert len(variables.trace) > 1536 and "n_tokens" in output  # too long for the dense solver
    assert_tables_close(sl.read_table("ray.parquet"), sl.read_table("table.parquet"))


def check_tracing(variables, output):
    assert variables.found.conclusion in output
    assert {"report.html", "trace.png", "summary.json"} <= {p.name for p in Path("trace").iterdir()}
    assert variables.own["label"].tolist() == [True, False] * len(variables.solutions)
    assert len(variables.heads) == 2 * N_HEADS
    assert variables.values.shape == (N_LAYERS, N_HEADS)


def check_verifying(variables, output):
    assert output.startswith(variables.verifier.verdict)
    expected = sl.Verifier.load("verifier.json").verify(variables.new, variables.lens)["score"]
    np.testing.assert_allclose(pd.read_parquet("scores.parquet")["score"], expected, atol=1e-3)
    first_errors = variables.judged.first_errors["first_error"].dropna().tolist()
    assert pd.read_csv("lines.csv").query("is_first_error")["line"].tolist() == first_errors
    lines = variables.steps.lines
    assert lines["id"][lines["suspect"]].tolist() == variables.new["id"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_guide_programs_give_the_expected_output(page, run_programs):
    check_output = globals()[f"check_{page.stem.lower().replace('-', '_')}"]
    check_output(*run_programs(read_programs(page)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in RELEASED_GUIDES if read_released_programs(page)],
    ids=lambda page: f"{page.parents[1].name} {page.stem}",
)
def test_released_guide_programs_still_run(page, run_programs):
    _, output = run_programs(read_released_programs(page))
    assert output or any(Path().iterdir())


@pytest.mark.parametrize("page", sorted(DOCS_DIRECTORY.rglob("*.md")), ids=lambda page: page.stem)
def test_tables_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert update_tables(text) == text, "run python -m experiments.tables"


@pytest.mark.parametrize("name", FIGURES)
def test_figures_are_up_to_date(name):
    with Image.open(get_figure_path(name)) as image:
        stored_hash = image.text["Source"]
    assert stored_hash == FIGURES[name].compute_hash(), "run python -m experiments.figures"
