"""The commands for pages in the browser."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from demur.bundle.folder import Bundle
from demur.cli.options import BundleName, Device, Port
from demur.system.extras import require, require_label


def serve(
    bundles: Annotated[
        list[str] | None, Argument(metavar="[BUNDLE]...", help="The models to offer. By default, the shipped ones.")
    ] = None,
    port: Port = 8000,
    max_upload: Annotated[int, Option(min=1, metavar="MB", help="The most that one upload may hold.")] = 500,
    device: Device = "auto",
) -> None:
    """Serve a page on this machine: drop in images, and see the answers."""
    require("web", "demur serve")
    from demur.apps.web import offered_bundles, web_app
    from demur.pages.server import listen, run

    offered = offered_bundles(bundles or [])
    with listen(port) as listener:
        run(web_app(offered, max_upload, device), listener)


def label(
    bundle: BundleName,
    studies: Annotated[Path, Option(help="The folder of images to label.")],
    out: Annotated[
        Path | None, Option(help="The folder for labels and rounds. By default, STUDIES/.demur/NAME.")
    ] = None,
    port: Port = 8000,
    device: Device = "auto",
) -> None:
    """Start a MONAI Label server with a page for annotators. Repeat the command to go on."""
    found = Bundle.find(bundle)
    require_label()
    from demur.apps.label.server import label_app
    from demur.pages.server import listen, run

    with listen(port) as listener, label_app(found, studies, out, device) as server:
        run(server, listener)


COMMANDS = (
    serve,
    label,
)
