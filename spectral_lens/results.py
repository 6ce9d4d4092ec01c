"""The base class of results: their report, figure, JSON summary and output directory."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, TypeAlias

import pandas as pd

from spectral_lens.data.values import to_json_compatible
from spectral_lens.identifiers import Feature
from spectral_lens.provenance import Metadata
from spectral_lens.storage.files import check_output, open_output_directory, write_text
from spectral_lens.storage.tables import write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PlotAxes: TypeAlias = "Axes | Sequence[Axes] | None"
"""Where a plot is drawn: in one `Axes` for each panel, in one that is split, or in a new figure."""

# For each result class: its module in `report`, its report builder and its plot function.
_RENDERERS = {
    "Evaluation": ("evaluation", "build_evaluation_page", "plot_separation"),
    "Verifier": ("verification", "build_verifier_page", "plot_scorers"),
    "Audit": ("verification", "build_audit_page", "plot_reasons"),
    "StepScores": ("verification", "build_steps_page", None),
    "Study": ("causal", "build_study_page", "plot_dose_response"),
    "Trace": ("causal", "build_trace_page", "plot_trace"),
    "Circuit": ("circuit", "build_circuit_page", "plot_circuit"),
    "Explanation": ("explanation", "build_explanation_report", "plot_explanation"),
    "Comparison": ("explanation", "build_comparison_report", "plot_comparison"),
    "Trajectory": ("explanation", "build_trajectory_page", "plot_trajectory"),
}


class Report(Protocol):
    """A static page or the interactive view."""

    def render_fragment(self) -> str:
        """Return one HTML element for a notebook, whose styles affect nothing else."""
        ...

    def render_document(self) -> str:
        """Return a self-contained HTML document."""
        ...


class Result:
    """A result with an HTML report, which a notebook displays inline."""

    def report(self, path: str | Path) -> None:
        """Write the report as one HTML file."""
        path = check_output(path, (".html",), self)
        write_text(self.build_report().render_document(), path)

    def build_report(self) -> Report:
        module, builder, _ = self._get_renderers()
        return _import_renderer(module, builder)(self)

    def _repr_html_(self) -> str:
        return self.build_report().render_fragment()

    def _build_figure(self, **options: PlotAxes) -> "Figure":
        module, _, plotter = self._get_renderers()
        return _import_renderer(module, plotter)(self, **options)

    def _get_renderers(self) -> tuple[str, str, str | None]:
        for base in type(self).__mro__:
            if base.__name__ in _RENDERERS:
                return _RENDERERS[base.__name__]
        raise NotImplementedError(f"{type(self).__name__} has no entry in _RENDERERS")

    def _build_summary(self, version: int, names: Iterable[str], **extra: object) -> Metadata:
        """Return the format `version`, the attributes `names` and `extra` as strict JSON types."""
        summary: Metadata = {"format_version": version}
        for name in names:
            value = getattr(self, name)
            summary[name] = str(value) if isinstance(value, Feature) else value
        return to_json_compatible(summary | extra)

    def _save_summary(self, summary: Metadata, path: str | Path) -> None:
        write_text(json.dumps(summary, indent=1), check_output(path, (".json",), self))

    def _save_directory(
        self, summary: Metadata, directory: str | Path, filenames: Collection[str]
    ) -> None:
        """Write `filenames` by suffix: `summary`, figure, report, or the table of that name."""
        with open_output_directory(directory, filenames, self) as directory:
            for path in (directory / name for name in filenames):
                if path.suffix == ".json":
                    self._save_summary(summary, path)
                elif path.suffix == ".png":
                    _import_renderer("figures", "save_figure")(self._build_figure(), path)
                elif path.suffix == ".html":
                    self.report(path)
                else:
                    write_table(getattr(self, path.stem), path)


class PlottableResult(Result):
    """A result with a figure."""

    def plot(self, *, ax: PlotAxes = None) -> "Figure":
        """Draw the figure, in `ax` if given: an `Axes` for each panel, or one to split."""
        return self._build_figure(ax=ax)


def write_report(result: Result | pd.DataFrame, path: str | Path) -> None:
    """Write any result's report as one HTML file, as `result.report(path)` does.

    Args:
        result: What a call such as `evaluate`, `calibrate`, `trace` or `classify_heads` returned.
        path: The `.html` file to write. It loads nothing from the network.
    """
    if "matching_distance" in getattr(result, "columns", ()):
        path = check_output(path, (".html",), result)
        page = _import_renderer("heads", "build_heads_page")(result)
        return write_text(page.render_document(), path)
    if not isinstance(result, Result):
        raise ValueError(f"there is no report for a result of type {type(result).__name__}")
    result.report(path)


def _import_renderer(module: str, name: str | None) -> Callable:
    """Import from `report`, the layer above the results, only when matplotlib is needed."""
    return resolve_name(f"spectral_lens.report.{module}:{name}")
