"""A copy of a bundle that needs no network."""

import os
from pathlib import Path

from demur.bundle.folder import Bundle
from demur.inference.loading import load_predictor
from demur.networks import FrozenEncoder
from demur.system.files import new_folder, write_bytes
from demur.system.locks import job
from demur.workflows.outputs import empty_folder


@job
def copy_for_offline(bundle: Bundle, out: str | os.PathLike[str]) -> Path:
    """Write the bundle to `out`, with whatever it would download on first use inside it."""
    folder = empty_folder(out, "offline", "the copy")
    network = load_predictor(bundle, "cpu", on_torch=True).network  # an exported bundle has none, and is whole already
    encoders = [part for part in network.modules() if isinstance(part, FrozenEncoder)] if network is not None else []
    with new_folder(folder) as partial:
        copy = bundle.copy_to(partial)
        for encoder in encoders:
            for name, path in encoder.outside_files().items():
                write_bytes(copy.models / name, path.read_bytes())
    return folder
