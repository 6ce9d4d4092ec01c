"""Rebuild the data directory from checkouts of the public sources in docs/experiments.md."""

import argparse
import json
import random
import re
import tarfile
import zlib
from collections import defaultdict
from pathlib import Path

import pandas as pd

import spectral_lens as sl
from experiments.common import PAPER_GROUP_PATTERN

COLUMNS = ["id", "prompt", "text", "label", "group", "author"]
FENCE = "```"
GRADERS = ["Claude", "GPT3_5", "llama2_70b"]
MATH_SOLUTION_COUNT = 6


def build_gsm8k(solutions):
    columns = {"candidates": "*.solution", "prompt": "question", "label": "is_correct"}
    rows = sl.read_corpus(solutions, columns=columns)
    rows["id"] = "gsm" + rows["id"]
    rows["group"] = rows["id"].str.split("-").str[0]
    rows["prompt"] += "\n"
    return rows[COLUMNS]


def build_mistakes(arithmetic):
    columns = {"steps": "steps", "prompt": "input", "label": "mistake_index == `null`"}
    rows = sl.read_corpus(arithmetic, columns=columns)
    rows["id"] = "arithmetic" + rows["id"].astype(str)
    rows["group"] = rows["id"]
    rows["prompt"] += "\n"
    rows["first_error"] = rows["mistake_index"]
    return rows[["id", "prompt", "text", "label", "group", "first_error"]]


def build_first_errors(checkout, solutions):
    """Return the wrong solutions that MR-GSM8K's graders evaluated."""
    graded = checkout / "eval_results/gpt4-grading"
    files = [graded / f"{grader}_eval_results.json" for grader in GRADERS]
    rows = read_step_labels(files, solutions)
    return rows[~rows["label"]].reset_index(drop=True)


def build_step_labels(checkout, solutions):
    return read_step_labels([checkout / "dataset/MR-GSM8K.json"], solutions)


def read_step_labels(files, solutions):
    """Return MR-GSM8K's solutions to original questions, grouped as in `build_gsm8k`."""
    rows = pd.concat(pd.read_json(file, dtype=False) for file in files).drop_duplicates("uuid")
    rows = rows[rows["question_type"] == "original"]
    first_error = pd.to_numeric(rows["model_output_solution_first_error_step"], errors="coerce")
    problems = build_gsm8k(solutions).drop_duplicates("prompt").set_index("prompt")["group"]
    prompts = rows["question"] + "\n"
    columns = {
        "id": rows["uuid"],
        "prompt": prompts,
        "text": rows["model_output_steps"].map(join_steps),
        "label": first_error.isna(),
        "group": prompts.map(problems),
        "first_error": first_error.astype("Int64") - 1,
    }
    return pd.DataFrame(columns).dropna(subset="group").reset_index(drop=True)


def join_steps(steps):
    return "\n".join(re.sub(r"^Step \d+:\s*", "", step) for step in steps)


def build_math(directory):
    """Draw six of ZeroEval's usable solutions to each MATH level-5 problem."""
    solutions = defaultdict(list)
    for file in sorted(directory.glob("*.json")):
        if re.search("^Phi|@hyperbolic", file.stem):
            continue
        for item in json.loads(file.read_text("utf-8")):
            if reply := parse_math_reply(item["output"][0]):
                group = f"math{item['id']}"
                row = {
                    "id": f"{group}-{file.stem}",
                    "prompt": item["problem"] + "\n",
                    "text": "{}\nThe answer is {}.".format(*reply),
                    "label": reply[1] == int(item["answer"]),
                    "group": group,
                    "author": file.stem,
                }
                solutions[group].append(row)
    return pd.DataFrame(
        row
        for group, rows in solutions.items()
        if len(rows) >= MATH_SOLUTION_COUNT
        for row in random.Random(group).sample(rows, MATH_SOLUTION_COUNT)
    )


def parse_math_reply(output):
    """Return the reasoning and the integer answer of a JSON reply, or None if it is unusable."""
    try:
        reply = json.loads(output[output.index("{") : output.rindex("}") + 1])
        reasoning, answer = reply["reasoning"].strip(), int(str(reply["answer"]))
    except (ValueError, KeyError, AttributeError):
        return None
    is_usable = 150 <= len(reasoning) <= 1500 and not re.search(r"[\0-\t\v-\x1f]", reasoning)
    return (reasoning, answer) if is_usable else None


def build_lean4(attempts, statements):
    """Return the complete, distinct attempts of each theorem and prover that has both labels."""
    theorems = sl.read_corpus(statements, columns={"prompt": "formal_statement"}, need_text=False)
    theorems = theorems[theorems["split"] == "test"].to_dict("records")
    outputs = sl.read_corpus(attempts / "proofs_miniF2F-test").set_index("id")["text"]
    outcomes = json.loads((attempts / "proof_outcomes_by_problem.json").read_text())
    rows = []
    for number in sorted(outcomes, key=int):
        theorem = theorems[int(number)]
        for author, labels in sorted(outcomes[number].items()):
            for attempt, label in enumerate(labels, 1):
                output = outputs.get(f"{number}/{author}/{attempt}", "").strip()
                if is_complete(output):
                    row = {
                        "id": f"{theorem['name']}-{author}-{attempt}",
                        "prompt": theorem["prompt"] + "  ",
                        "text": output.removesuffix(FENCE).rstrip(),
                        "label": bool(label),
                        "group": theorem["name"],
                        "author": author,
                        "output": output,
                    }
                    rows.append(row)
    rows = pd.DataFrame(rows)
    rows = rows[rows.groupby(["group", "output"])["label"].transform("nunique") == 1]
    rows = rows.drop_duplicates(["group", "output"])
    rows = rows[rows.groupby(["group", "author"])["label"].transform("nunique") == 2]
    return rows[COLUMNS].reset_index(drop=True)


def is_complete(output):
    """Test whether `output` ends in its only code fence, and has code that skips no goal."""
    text = output.removesuffix(FENCE)
    code = re.sub(r"/-.*?-/|--[^\n]*", "", text, flags=re.DOTALL).strip()
    if not output.endswith(FENCE) or FENCE in text or not code:
        return False
    return not re.search(r"\b(sorry|admit)\b|apply\?", text)


def write_paper_files(checkout, output_directory):
    with tarfile.open(output_directory / "paper_proofs.tar.gz", "w:gz") as archive:
        for kind in "valid", "invalid":
            archive.add(checkout / "data/experiment_ready" / kind, f"paper_proofs/{kind}")
    published = checkout / "data/results/rebuttal/llama8b_full_extraction.json"
    rows = [
        {"id": (id := Path(proof["file"]).stem), "group": re.search(PAPER_GROUP_PATTERN, id)[1]}
        | {"label": proof["label_original"] == "valid"}
        | {"label_corrected": proof["label_corrected"] == "valid"}
        | {key: proof["token_baselines"][key] for key in ("n_tokens", "mean_logprob")}
        | {"layer": int(layer.removeprefix("layer_"))}
        | values
        for proof in json.loads(published.read_text())
        for layer, values in proof["spectral"].items()
    ]
    pd.DataFrame(rows).to_parquet(output_directory / "paper_llama8b.parquet")


def select_published_problems(rows):
    """Select the 70% of problems on which the docs' results were measured."""
    return rows[[zlib.crc32(group.encode()) % 10 >= 3 for group in rows["group"]]]


SOURCES = {
    "gsm8k": build_gsm8k,
    "first_errors": build_first_errors,
    "step_labels": build_step_labels,
    "math": build_math,
    "mistakes": build_mistakes,
    "lean4": build_lean4,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--gsm8k", type=Path, nargs=1, metavar="example_model_solutions.jsonl")
    for option in "--first-errors", "--step-labels":
        metavar = "CHECKOUT", "example_model_solutions.jsonl"
        parser.add_argument(option, type=Path, nargs=2, metavar=metavar)
    parser.add_argument("--math", type=Path, nargs=1, metavar="result_dirs/math-l5")
    parser.add_argument("--mistakes", type=Path, nargs=1, metavar="multistep_arithmetic.jsonl")
    parser.add_argument("--lean4", type=Path, nargs=2, metavar=("DATA_DIRECTORY", "minif2f.jsonl"))
    parser.add_argument("--paper", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, build_rows in SOURCES.items():
        if paths := getattr(arguments, name):
            kept = select_published_problems(build_rows(*paths))
            sl.write_table(kept, arguments.out / f"{name}.jsonl")
    if arguments.paper:
        write_paper_files(arguments.paper, arguments.out)
