"""Compare the diagnostics of several models, or revisions of one, by relative depth."""

import argparse
from pathlib import Path

import pandas as pd

import spectral_lens as sl
from spectral_lens.config import IMAGE_SUFFIXES
from spectral_lens.report.figures import save_figure
from spectral_lens.storage.files import check_output


def analyze_model(name, texts, graph):
    """Return the table of `name`, a model or `model@revision`, with a column `depth`."""
    model, _, revision = name.partition("@")
    lens = sl.Lens.from_pretrained(model, revision=revision or None, dtype="float32")
    table = lens.analyze(texts, graph=graph, progress=True)
    return table.assign(model=name, depth=(table["layer"] + 1) / lens.adapter.n_layers)


def plot_depths(table):
    """Plot each metric's median and quartiles against the fraction of the layers that have run."""
    figure = sl.plot_layers(table.assign(layer=table["depth"]), by="model")
    for axes in figure.axes:
        if axes.get_xlabel() == "layer":
            axes.set(xlabel="relative depth", xticks=[0, 0.25, 0.5, 0.75, 1])
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names or directories, as MODEL[@REVISION]")
    parser.add_argument("--texts", type=Path, help="a corpus; by default, arithmetic solutions")
    parser.add_argument("--graph", default="response", help="the name of the graph")
    parser.add_argument("--out", type=Path, default=Path("models.png"), help="the figure to write")
    arguments = parser.parse_args()
    check_output(arguments.out, IMAGE_SUFFIXES, arguments.texts)
    texts = sl.read_corpus(arguments.texts) if arguments.texts else sl.arithmetic_sample(4)
    names = dict.fromkeys(arguments.models)
    tables = [analyze_model(name, texts, arguments.graph) for name in names]
    save_figure(plot_depths(pd.concat(tables, ignore_index=True)), arguments.out)
