"""The entry point. Commands import their libraries when they run, so that `--help` is fast."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Group, Parameter

import spectral_lens as sl
from spectral_lens.cli import analyze, causal, circuit, lean, verify
from spectral_lens.cli.output import print_message
from spectral_lens.errors import SkippedWarning, format_for_command

_OPTION_BY_PARAMETER = {"purpose": "--for", "paired": "--difference"}
"""The options that are not named after their parameter."""

_DESCRIPTION = """Measure a transformer's attention as graphs over tokens, test whether that
separates valid from invalid reasoning beyond the texts' length, and trace it to attention heads.

Run spectral-lens COMMAND --help for a command's options."""
_COMMAND_GROUPS = {
    "Start here": [causal.demo],
    "Measure texts, and test the result": [analyze.analyze, analyze.plot, analyze.evaluate],
    "Inspect one text": [analyze.explain, analyze.spectrum],
    "Trace a difference to its cause": [
        causal.twins,
        causal.corrupt,
        causal.trace,
        causal.patch,
        circuit.circuit,
        causal.heads,
        causal.ablate,
        causal.effects,
    ],
    "Rank and verify solutions": [
        verify.sample,
        verify.rerank,
        verify.calibrate,
        verify.verify,
        verify.steps,
        verify.audit,
    ],
}
"""The commands, in the order of a typical workflow."""

app = App(
    name="spectral-lens",
    help=_DESCRIPTION,
    version=lambda: str(sl.__version__),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

for title, commands in _COMMAND_GROUPS.items():
    group = Group.create_ordered(title)
    for order, command in enumerate(commands):
        app.command(command, group=group, sort_key=order)
lean.app.group = (Group.create_ordered("Label proofs"),)
app.command(lean.app)
app["--help"].group = app["--version"].group = (Group.create_ordered("Options"),)


def run_command(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            warnings.simplefilter("ignore", SkippedWarning)  # commands list such texts in full
            app(arguments, print_error=False, exit_on_error=False)
    except BrokenPipeError:
        return 1
    except (CycloptsError, ValueError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) and not error.filename else None
        print_message(f"error: {_format_message(cause or error)}", stderr=True)
        return 2 if isinstance(error, CycloptsError) else 1
    return 0


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # oneDNN and torch each cache kernels for 1,024 shapes, and every text length is a new shape.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that cleanup handlers run
    gc.set_threshold(100_000)  # importing torch and transformers triggers needless collections
    status = 130
    with suppress(KeyboardInterrupt):
        status = run_command(sys.argv[1:])
    gc.freeze()  # skips the collection at exit
    sys.exit(status)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_message(f"note: {_format_message(message)}", stderr=True)


def _format_message(message: object) -> str:
    """Format an error or a warning on one line, with options in place of parameters."""
    return " ".join(format_for_command(message, _OPTION_BY_PARAMETER).split())
