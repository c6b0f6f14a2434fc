"""The `demur` command. Each command imports what it needs when it runs, so that --help is instant."""

import os
from typing import Annotated

import typer
from typer import Option

import demur
from demur.cli import evaluation, pages, prediction, site, training, wrapping
from demur.system.console import NOTICE, errors_in_one_line
from demur.system.machine import cores, cpu_quota

app = typer.Typer(
    help=f"Read medical images, and hand a case to a person when the model should not be trusted with it. {NOTICE}",
    epilog="Exit status: 0 done; 1 done, but an input was refused or the audit found a fault; 2 nothing done.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for module in (prediction, training, wrapping, evaluation, pages, site):
    for command in module.COMMANDS:
        app.command()(command)
app.add_typer(site.GROUP, name="site")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(demur.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if cpu_quota():  # torch and NumPy count the machine's cores instead, unless they find this when they are loaded
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    with errors_in_one_line():
        app(arguments, prog_name="demur")
