"""The commands for service beside a PACS."""

from typing import Annotated

import typer
from typer import Argument

from demur.apps.cli.options import BundleName, Out
from demur.bundle import Bundle


def package(
    bundle: BundleName,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- OPTION...]", help="Passed on to `monai-deploy package`.")
    ] = None,
    out: Out = None,
) -> None:
    """Write a MONAI Deploy app that holds all it needs, and have MONAI's packager build its image."""
    found = Bundle.find(bundle)
    from demur.apps.deploy.packaging import package_app

    raise typer.Exit(int(not package_app(found, out, arguments or [])))


COMMANDS = (package,)
