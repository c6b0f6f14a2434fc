"""The commands for reading images, and copying a bundle for another machine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import demur
from demur.bundle.folder import Bundle
from demur.cli.options import BundleName, Device, Out, Overwrite, exit_if_refused
from demur.system import processes
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError

_ROWS_SHOWN = 20


def predict(
    bundle: BundleName,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Image files, folders, or a table of images.")],
    out: Out = None,
    explain: Annotated[bool, Option("--explain", help="Save each image with its marks and its answers.")] = False,
    maps: Annotated[bool, Option("--maps", help="The same, with the network's attention or Grad-CAM.")] = False,
    pdf: Annotated[bool, Option("--pdf", help="Write one page for each study, to print and sign.")] = False,
    dicom: Annotated[bool, Option("--dicom", help="For DICOM images, add a report and an overlay as DICOM.")] = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Read images. With thresholds from `calibrate` as BUNDLE, apply them to another model's table instead.

    If a long prediction is stopped, repeat the command with the same --out to go on.
    """
    if (Path(bundle) / "calibration.json").is_file():
        if dicom or pdf:
            raise DemurError(f"{bundle} holds thresholds for a table, which has no images; leave --dicom and --pdf out")
        from demur.workflows.prediction import apply_thresholds

        table = apply_thresholds(Path(bundle), paths, out, overwrite)
    else:
        found = Bundle.find(bundle)
        from demur.workflows import prediction

        processes.join(found, paths, out)
        table = prediction.predict(demur.load(found.root, device), paths, out, explain, overwrite, dicom, pdf, maps)
    if len(table) <= _ROWS_SHOWN and processes.rank() == 0:
        shown = ["image", "side", "target", "prediction", "set", "outcome", "needs_reader", "validated", "reason"]
        print(table.filter(shown).astype("string").fillna("").to_string(index=False))
    say(NOTICE)
    exit_if_refused(table)


def export(
    bundle: BundleName,
    out: Annotated[Path, Option(help="The folder for the exported bundle.")],
    with_torch: Annotated[bool, Option("--with-torch", help="Keep what a GPU, Grad-CAM and training need.")] = False,
) -> None:
    """Copy a bundle for a machine with no network, which need not have torch."""
    found = Bundle.find(bundle)
    from demur.workflows import export

    say(f"Use the exported bundle with: demur predict {export.export(found, out, with_torch)} IMAGES\n{NOTICE}")


COMMANDS = (
    predict,
    export,
)
