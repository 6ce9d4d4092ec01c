"""Figure creation, colors, ticks, heatmaps and image output, shared by all plots."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import cast

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.image import imread, imsave
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from spectral_lens.config import IMAGE_SUFFIXES
from spectral_lens.results import PlotAxes
from spectral_lens.storage.files import check_output, write_atomically

# These remain distinguishable with color-vision deficiency.
VALID_COLOR = "#0072b2"
INVALID_COLOR = "#d55e00"
NEUTRAL_COLOR = "#777777"
_ACCENT_COLORS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
PALETTE = (VALID_COLOR, INVALID_COLOR, *_ACCENT_COLORS, NEUTRAL_COLOR)
CLASSES = ((True, "valid", VALID_COLOR), (False, "invalid", INVALID_COLOR))

_DPI = 110
_MAX_HEATMAP_TICKS = 12
_MAX_TOKEN_CHARACTERS = 14
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(ord(" "))}
_CONTROL_PICTURES |= {ord("\n"): ord("↵"), ord("\t"): ord("⇥")}
_RC_PARAMS: dict = {
    "text.parse_math": False,  # users' text is not mathtext
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}


class _NotebookFigure(Figure):
    """A notebook displays a plain `Figure` only after pyplot has drawn one."""

    def _repr_png_(self) -> bytes:
        return render_figure(self)


@contextmanager
def create_figure(
    panel_count: int,
    width: float = 3.6,
    height: float = 2.9,
    column_count: int = 3,
    ax: PlotAxes = None,
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Create a grid of panels of `width` by `height` inches outside pyplot, or use `ax`."""
    columns = min(column_count, panel_count)
    rows = math.ceil(panel_count / column_count)
    with matplotlib.rc_context(_RC_PARAMS):
        if ax is None:
            figure = _NotebookFigure(figsize=(width * columns, height * rows), layout="constrained")
            ax = figure.add_subplot()
        panels = list(np.ravel(np.array(ax, object)))
        if not all(isinstance(axes, Axes) for axes in panels):
            raise ValueError(f"ax must be a matplotlib Axes or several, not {ax!r:.60}")
        if len(panels) == 1 < panel_count and (area := panels[0].get_subplotspec()):
            first, *cells = list(area.subgridspec(rows, columns))[:panel_count]
            panels[0].set_subplotspec(first)
            panels += map(panels[0].figure.add_subplot, cells)
        if len(panels) != panel_count:
            raise ValueError(f"ax has {len(panels)} Axes, but this plot has {panel_count} panels")
        for axes in panels:  # the caller's were created without `_RC_PARAMS`
            for text in axes.title, axes.xaxis.label, axes.yaxis.label:
                text.set_parse_math(False)
        yield panels[0].figure.figure, panels


def render_figure(figure: Figure, image_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=image_format, dpi=_DPI)
    return buffer.getvalue()


def render_panels(figure: Figure) -> Iterator[tuple[bytes, float]]:
    """Yield a PNG of each panel and its width in inches, or one of all if they share a legend."""
    pixels = imread(io.BytesIO(render_figure(figure)))[::-1]
    panels = {axes: [i.colorbar.ax for i in axes.images if i.colorbar] for axes in figure.axes}
    with warnings.catch_warnings(action="ignore"):  # missing glyphs
        boxes = [
            Bbox.union([cast(Bbox, part.get_tightbbox()) for part in (axes, *colorbars)])
            for axes, colorbars in panels.items()
            if not any(axes in others for others in panels.values())
        ]
    if figure.legends or figure.texts or any(a.overlaps(b) for a, b in combinations(boxes, 2)):
        boxes = [figure.bbox]
    for box in boxes:
        bounds = box.padded(3).extents
        left, bottom, right, top = (max(0, int(x * _DPI / figure.dpi)) for x in bounds)
        imsave(buffer := io.BytesIO(), pixels[bottom:top, left:right], origin="lower")
        yield buffer.getvalue(), box.width / figure.dpi


def save_figure(figure: Figure, path: str | Path) -> None:
    path = check_output(path, IMAGE_SUFFIXES)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(render_figure(figure, path.suffix[1:].lower()))


def format_label(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length`, and replace control characters with visible symbols."""
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.translate(_CONTROL_PICTURES)


def set_integer_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def set_token_ticks(
    axis: Axis, tokens: Sequence[str], positions: Sequence[int], max_ticks: int = 90
) -> None:
    """Label every token or, beyond `max_ticks`, evenly spaced ones with their `positions`."""
    step = math.ceil(len(tokens) / max_ticks)
    labels = [format_label(str(token), _MAX_TOKEN_CHARACTERS) for token in tokens[::step]]
    if step > 1:
        labels = [f"{label} ({i})" for label, i in zip(labels, positions[::step], strict=True)]
    rotation = 90 if isinstance(axis, XAxis) else 0
    ticks = range(0, len(tokens), step)
    axis.set_ticks(ticks, labels, rotation=rotation, fontsize=7, parse_math=False)
    axis.set_label_text("")


def draw_reference_line(axes: Axes, y: float = 0) -> None:
    axes.axhline(y, color=NEUTRAL_COLOR, lw=0.6)


def draw_heatmap(
    axes: Axes,
    grid: pd.DataFrame,
    title: str,
    center: float | None = None,
    color_range: pd.DataFrame | None = None,
) -> None:
    """Draw `grid`. Colors span the values of `color_range` or `grid`, diverging from `center`."""
    values = pd.Series((grid if color_range is None else color_range).to_numpy(float).ravel())
    colors: dict = {"cmap": "viridis", "vmin": values.min(), "vmax": values.max()}
    if center is not None:
        radius = float((values - center).abs().max()) or 1.0
        colors = {"cmap": "RdBu", "vmin": center - radius, "vmax": center + radius}
    image = axes.imshow(grid.to_numpy(float), aspect="auto", interpolation="nearest", **colors)
    for axis, labels in (axes.xaxis, grid.columns), (axes.yaxis, grid.index):
        step = math.ceil(len(labels) / _MAX_HEATMAP_TICKS)
        axis.set_ticks(range(0, len(labels), step), labels[::step].map(str), parse_math=False)
        axis.set_label_text("" if labels.name == "metric" else str(labels.name))
    axes.set_title(title)
    axes.figure.colorbar(image, ax=axes)
