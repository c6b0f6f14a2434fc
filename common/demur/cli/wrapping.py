"""The command that makes a bundle of a model from elsewhere."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from demur.bundle.folder import Bundle
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError

_MODEL_HELP = "An ONNX, TorchScript or exported torch file; timm:NAME; module:factory; or a MONAI bundle's folder."


def wrap(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)],
    target: Annotated[list[str], Option(metavar="NAME", help="The disease, and its labels' column; repeatable.")],
    out: Annotated[Path, Option(help="The folder for the bundle.")],
    like: Annotated[
        str | None, Option(metavar="BUNDLE", help="Borrow its locator, quality gate and header rules.")
    ] = None,
    weights: Annotated[Path | None, Option(help="For timm:NAME, a factory or a MONAI bundle: a state dict.")] = None,
    size: Annotated[str | None, Option(help="Its input's, as 224, or as rows and columns: 224x320.")] = None,
    channels: Annotated[int | None, Option(help="1 for grey, or 3 for RGB.")] = None,
    mean: Annotated[str, Option(help="Taken off pixels of 0 to 1: one number, or as 0.485,0.456,0.406.")] = "",
    std: Annotated[str, Option(help="What they are then divided by.")] = "",
    output: Annotated[str | None, Option(help="Which of several outputs is the answer.")] = None,
    index: Annotated[list[int] | None, Option(help="Which of many logits is a target's, from 0; one for each.")] = None,
    ill_from: Annotated[int | None, Option(help="If its classes are grades: the first that is disease.")] = None,
    names: Annotated[str, Option(help="Of its classes, with commas between them.")] = "",
) -> None:
    """Make a bundle of a classifier that was trained elsewhere, to calibrate, check and serve as any other."""
    lengths = [int(length) for length in _numbers("--size", (size or "").lower().replace("x", ","))]
    if len(lengths) > 2 or min(lengths, default=16) < 16 or channels not in (None, 1, 3):
        raise DemurError("--size takes one or two numbers of 16 or more, as in 224x320, and --channels 1 or 3")
    from demur.workflows import wrapping

    hints = wrapping.Hints(
        weights,
        (lengths[0], lengths[-1]) if lengths else None,
        channels,
        _numbers("--mean", mean),
        _numbers("--std", std),
        output,
        index or (),
        ill_from,
        [name.strip() for name in names.split(",") if name.strip()],
        Bundle.find(like) if like else None,
    )
    print("\n".join(wrapping.wrap(model, target, out, hints)))
    command = f"demur calibrate {out} --data LABELLED --out NEW"
    say(f"It refers every case until you set its thresholds with: {command}\n{NOTICE}")


def _numbers(option: str, text: str) -> list[float]:
    words = re.findall(r"[^\s,\[\]()]+", text)
    if not all(re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", word) for word in words):
        raise DemurError(f'{option} is "{text}", but must be numbers with commas between them')
    return list(map(float, words))


COMMANDS = (wrap,)
