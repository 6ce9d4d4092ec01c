"""The output of commands: checking paths before any work, writing results, and printing."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import spectral_lens as sl

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from spectral_lens.provenance import Metadata
    from spectral_lens.results import Result


def print_message(text: object, *, stderr: bool = False) -> None:
    """Print `text` with its control characters escaped, since it may quote users' data."""
    escaped = re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text)
    )
    print(escaped, file=sys.stderr if stderr else sys.stdout)


def print_table(frame: "pd.DataFrame") -> None:
    from spectral_lens.report.tables import format_table

    frame = frame.drop(columns=["text_hash", "prompt_hash", "eigenvalues"], errors="ignore")
    print_message(format_table(frame).to_string(index=False) if len(frame) else "(none)")


def print_comparison(summary: str, comparison: "pd.DataFrame") -> None:
    """Print `summary`, then the long table `comparison` with one row per scorer."""
    from spectral_lens.report.tables import pivot_measures

    print_message(f"{summary}\n\nOut of sample, with 95% intervals:")
    print_table(pivot_measures(comparison, "scorer"))


def print_written(path: Path) -> None:
    print_message(f"Wrote {path}", stderr=True)


def print_skipped(metadata: "Metadata") -> None:
    for text in metadata.get("skipped", []):
        print_message(f"skipped {text['id']!r}: {text['reason']}", stderr=True)


def check_output_file(out: Path | None, suffixes: tuple[str, ...], *inputs: object) -> None:
    from spectral_lens.storage.files import check_output

    if out is not None:
        check_output(out, suffixes, *inputs)


def check_resumable_output(out: Path | None, suffixes: tuple[str, ...], *inputs: object) -> None:
    """Check `out`, and its checkpoint directory `OUT.work`."""
    from spectral_lens.storage.checkpoints import check_checkpoint_directory

    check_output_file(out, suffixes, *inputs)
    check_checkpoint_directory(out)


def check_run_directory(save_as: Path, files: Sequence[str], *inputs: object) -> None:
    """Check the outputs `files` beside `save_as`, and its checkpoint directory."""
    from spectral_lens.storage.checkpoints import check_checkpoint_directory
    from spectral_lens.storage.files import check_output_directory

    check_output_directory(save_as.parent, files, *inputs)
    check_checkpoint_directory(save_as)


def check_distinct_paths(*paths: Path | None) -> None:
    from spectral_lens.storage.files import check_distinct_outputs

    check_distinct_outputs(*paths)


def delete_checkpoints(out: Path | None) -> None:
    """Delete `OUT.work`, once every output has been written."""
    from spectral_lens.storage.checkpoints import clear_checkpoints

    clear_checkpoints(out)


def write_or_print_table(table: "pd.DataFrame", out: Path | None) -> None:
    """Write `table` to `out`, or print it if `out` is None. List its skipped texts."""
    print_skipped(table.attrs.get("spectral_lens", {}))
    if out is None:
        print_table(table)
        return
    sl.write_table(table, out)
    print_written(out)


def save_report(result: "Result | pd.DataFrame", out: Path | None) -> None:
    if out is not None:
        sl.write_report(result, out)
        print_written(out)


def write_figure(figure: "Figure", out: Path) -> None:
    from spectral_lens.report.figures import save_figure

    save_figure(figure, out)
    print_written(out)
