"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

BundleName = Annotated[str, Argument(metavar="BUNDLE", help="A shipped name, such as knee_kl, or a bundle's folder.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default, a new one under runs/.")]
Device = Annotated[str, Option(help="auto, cpu or cuda:N.")]
Port = Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any that is free.")]
