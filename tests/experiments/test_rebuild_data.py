import json
import tarfile

import pandas as pd
import pytest

import spectral_lens as sl
from experiments import rebuild_data


def read_records(path):
    lines = path.read_text("utf-8").split("\n")
    return pd.DataFrame([json.loads(line) for line in lines if line], dtype=object)


@pytest.mark.parametrize("name", ["gsm8k", "mistakes", "lean4"])
def test_upstream_samples_rebuild_the_published_rows(data, tmp_path, name):
    upstream = data / "upstream"
    if not upstream.is_dir():
        pytest.skip("needs samples of the sources")
    with tarfile.open(upstream / "non-overlapping-failures.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = {
        "gsm8k": [upstream / "example_model_solutions.jsonl"],
        "mistakes": [upstream / "multistep_arithmetic.jsonl"],
        "lean4": [tmp_path / "data", upstream / "minif2f.jsonl"],
    }
    sl.write_table(rebuild_data.SOURCES[name](*paths[name]), tmp_path / "rebuilt.jsonl")
    rebuilt = read_records(tmp_path / "rebuilt.jsonl")
    expected = read_records(data / f"{name}.jsonl")
    if name != "lean4":  # these samples skip rows, so the row numbers in their names differ
        rebuilt, expected = (rows.drop(columns=["id", "group"]) for rows in (rebuilt, expected))
    assert len(rebuilt) >= 20
    pd.testing.assert_frame_equal(rebuilt, expected[: len(rebuilt)])


def test_paper_checkout_becomes_a_table_and_an_archive(tmp_path):
    for name in "experiment_ready/valid/t.lean", "experiment_ready/invalid/t_1.lean":
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        (tmp_path / "data" / name).write_text("rfl")
    proof = {"file": "t_1.lean", "label_original": "invalid", "label_corrected": "valid"}
    proof |= {
        "token_baselines": {"n_tokens": 9, "mean_logprob": -1},
        "spectral": {"layer_3": {"hfer": 0.5}},
    }
    (tmp_path / "data/results/rebuttal").mkdir(parents=True)
    (tmp_path / "data/results/rebuttal/llama8b_full_extraction.json").write_text(
        json.dumps([proof])
    )
    rebuild_data.write_paper_files(tmp_path, tmp_path)
    table = pd.read_parquet(tmp_path / "paper_llama8b.parquet")
    assert table.to_numpy().tolist() == [["t_1", "t", False, True, 9, -1, 3, 0.5]]
    with tarfile.open(tmp_path / "paper_proofs.tar.gz") as archive:
        assert "paper_proofs/invalid/t_1.lean" in archive.getnames()


def test_mr_gsm8k_checkout_keeps_wrong_solutions_to_original_questions(tmp_path):
    solution = {"solution": "A: 2", "is_correct": True}
    problems = [{"question": question, "a": solution, "b": solution} for question in "PQ"]
    (tmp_path / "solutions.jsonl").write_text("\n".join(map(json.dumps, problems)))
    wrong = {"uuid": "u", "question": "Q", "question_type": "original"}
    wrong["model_output_steps"] = ["Step 1: 1 + 1 = 2.", "Step 2: #### 3"]
    wrong["model_output_solution_first_error_step"] = 2
    correct = wrong | {"uuid": "v", "model_output_solution_first_error_step": "N/A"}
    graded = tmp_path / "eval_results/gpt4-grading"
    graded.mkdir(parents=True)
    for grader in rebuild_data.GRADERS:
        rows = [wrong, correct, wrong | {"uuid": "w", "question_type": "reversed"}]
        (graded / f"{grader}_eval_results.json").write_text(json.dumps(rows))
    rebuilt = rebuild_data.build_first_errors(tmp_path, tmp_path / "solutions.jsonl")
    assert rebuilt.to_numpy().tolist() == [["u", "Q\n", "1 + 1 = 2.\n#### 3", False, "gsm1", 1]]
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/MR-GSM8K.json").write_text(json.dumps(rows))
    rebuilt = rebuild_data.build_step_labels(tmp_path, tmp_path / "solutions.jsonl")
    assert rebuilt["label"].tolist() == [False, True]
    assert rebuilt["first_error"].tolist() == [1, pd.NA]


def test_zeroeval_results_give_six_usable_solutions_to_a_problem(tmp_path):
    reasoning = "Add the terms.\n" * 10 + "Done."
    replies = {
        f"model{index}": json.dumps({"reasoning": reasoning, "answer": str(index)})
        for index in range(6)
    }
    replies["Phi-3"] = replies["model0"]
    replies["short"] = replies["model0"].replace("Add the terms.", "")
    replies["escaped"] = replies["model0"].replace("Done", r"\frac")  # a form feed in JSON
    replies["fraction"] = replies["model0"].replace('"0"', '"1/2"')
    for author, reply in replies.items():
        item = {"id": 7, "problem": "Q", "answer": "2", "output": [f"```json\n{reply}\n```"]}
        (tmp_path / f"{author}.json").write_text(json.dumps([item]))
    rows = rebuild_data.build_math(tmp_path).set_index("id").sort_index()
    assert rows["label"].tolist() == [index == 2 for index in range(6)]
    assert rows["text"]["math7-model2"] == f"{reasoning}\nThe answer is 2."
