"""The commands for a checkout's own driver."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from hybridcheck.cli.help import Command, Group
from hybridcheck.cli.options import Python

app = typer.Typer(
    cls=Group, no_args_is_help=True, help="Copy and test the driver, the code that starts and observes your engine."
)
Checkout = Annotated[Path, Argument(help="The top of a checkout of LightLLM, SGLang or vLLM.")]


@app.command(cls=Command)
def copy(
    path: Checkout = Path(),
    to: Annotated[str, Option(help="Where to put it, relative to the checkout.")] = "tests/hybridcheck_driver",
) -> None:
    """Put this engine's driver and probes in the checkout, and name them in hybridcheck.yaml."""
    from hybridcheck.commands.driver import copy_driver

    typer.echo(copy_driver(path, to))


@app.command(cls=Command)
def test(path: Checkout = Path(), python: Python = None) -> None:
    """Test that each probe fits the engine, and that a few deliberate bugs are caught. Exits 3 if not."""
    from hybridcheck.cli.progress import showing
    from hybridcheck.commands.driver import try_driver

    with showing() as show:
        outcomes = [*try_driver(path, python, show)]
    for outcome in outcomes:
        typer.echo(f"{'ok  ' if outcome.is_ok else 'FAIL'} {outcome.text}")
    raise typer.Exit(0 if all(outcome.is_ok for outcome in outcomes) else 3)
