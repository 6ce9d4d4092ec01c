"""A static, self-contained HTML report. It has no script and makes no request."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from spectral_lens.report.figures import render_panels


@dataclass(frozen=True)
class ScoredLine:
    """One line of a user's text. Each of `spans` is a string and its background color."""

    number: int
    score: float
    is_outlined: bool
    spans: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Section:
    title: str
    caption: str = ""
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    lines: Sequence[ScoredLine] = ()


@dataclass(frozen=True, kw_only=True)
class Page:
    """A report, with its fields in display order. Empty items of `subtitle` are omitted."""

    title: str
    subtitle: Sequence[str | None] = ()
    summary: str
    notes: Sequence[str] = ()
    sections: Sequence[Section]

    def render_fragment(self) -> str:
        return render_template("report.html.j2", **vars(self))

    def render_document(self) -> str:
        return render_template("page.html.j2", **vars(self))


def render_template(name: str, /, **values: object) -> str:
    """Render a template of this package, with all `values` escaped."""
    return _create_environment().get_template(name).render(values)


@cache
def _create_environment() -> Environment:
    environment = Environment(loader=PackageLoader("spectral_lens.report", "."), autoescape=True)
    environment.filters.update(panels=render_panels, base64=lambda data: b64encode(data).decode())
    return environment
