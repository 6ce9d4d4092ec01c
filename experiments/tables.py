"""Fill the docs' tables from experiments/results. Each table is between two marker comments.

The first may list columns, as in `<!-- results: induction: twins, p -->`. Only those are then
shown, with their intervals, and only the rows that have the last.
"""

import re

import pandas as pd

from experiments.common import DOCS_DIRECTORY, RESULTS_DIRECTORY
from spectral_lens.report.tables import format_table

_TABLE_PATTERN = re.compile(
    r"(?P<start><!-- results: (?P<name>\w+)(?:: (?P<columns>[^>]+))? -->\n)"
    r".*?(?P<end><!-- end -->)",
    re.DOTALL,
)


def render_table(name, columns=None):
    path = RESULTS_DIRECTORY / f"{name}.csv"
    if not path.exists():
        return f"`{path.name}` has not been recorded.\n"
    frame = pd.read_csv(path).convert_dtypes()
    if columns:
        selected = ["model", *columns.split(", ")]
        with_intervals = [
            column + suffix for column in selected for suffix in ("", "_low", "_high")
        ]
        frame = frame.dropna(subset=selected[-1]).filter(with_intervals)
    if "model" in frame and frame["model"].nunique() == 1:
        frame = frame.drop(columns="model")
    cells = format_table(frame)
    rows = [cells.columns, ["---"] * cells.shape[1], *cells.to_numpy()]
    return "".join("| " + " | ".join(row) + " |\n" for row in rows)


def update_tables(text):
    def replace_table(match):
        return f"{match['start']}\n{render_table(match['name'], match['columns'])}\n{match['end']}"

    return _TABLE_PATTERN.sub(replace_table, text)


if __name__ == "__main__":
    for page in DOCS_DIRECTORY.rglob("*.md"):
        page.write_text(update_tables(page.read_text("utf-8")), "utf-8")
