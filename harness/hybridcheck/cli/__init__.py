"""The command line's entry point: the process's set-up, and its exit status when things go wrong."""

import os
import sys

import typer

from hybridcheck.cli.commands import app
from hybridcheck.core.errors import Undrivable
from hybridcheck.core.signals import TERMINATIONS, interrupt, on_stop


def main() -> None:
    # The models are tiny, so more threads only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Hypothesis would otherwise leave a folder wherever the command is run.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (there may be no home)
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", f"{cache}/hybridcheck/hypothesis")
    try:
        with on_stop(interrupt, TERMINATIONS):
            app()
    except Exception as error:
        from hybridcheck.reports.output import error_text

        typer.echo(error_text(error), err=True)
        sys.exit(3 if isinstance(error, Undrivable) else 2)  # a tree that we do not fit is not verified
