"""`demur export`: a copy of a bundle that needs no download, and by default no torch either."""

import json
import os
from pathlib import Path

from demur.bundle.folder import Bundle
from demur.bundle.manifest import MODEL
from demur.bundle.writing import write_exported_card
from demur.inference import load_reader
from demur.inference.graphs import write_manifest
from demur.inference.loading import Loader
from demur.results.folder import OutputFolder
from demur.system.errors import DemurError
from demur.system.files import write_bytes, write_json


def export(bundle: Bundle, out: str | os.PathLike[str], with_torch: bool = False) -> Path:
    """Copy the bundle without its torch files. Its graphs were checked against them, so the calibration holds as it is.

    Args:
        with_torch: keep them instead, for a GPU, Grad-CAM and training, and add any backbone that they would download.
    """
    if bundle.exported and not (with_torch or bundle.wrapped):
        raise DemurError(f"{bundle.root} is already exported; copy the folder instead")
    load_reader(bundle.root, "cpu")  # which refuses a bundle whose calibration does not fit it
    with OutputFolder.empty(out, "export", "the exported bundle") as folder, folder.whole() as partial:
        copy = bundle.copy_to(partial)
        if with_torch:
            _add_backbones(copy)
        write_manifest(copy, graphs_required=not with_torch)
        if not (with_torch or bundle.wrapped):
            _remove_torch_files(copy)
    return folder.path


def _add_backbones(bundle: Bundle) -> None:
    if bundle.exported:  # a graph holds its backbone
        return
    for part in Loader(bundle, bundle.manifest).torch_runtime(MODEL, "cpu").network.modules():
        for name, path in getattr(part, "outside_files", dict)().items():
            write_bytes(bundle.models / name, path.read_bytes())


def _remove_torch_files(bundle: Bundle) -> None:
    manifest = bundle.manifest
    needed = json.dumps([manifest.locator, manifest.framing])  # a part of a user's own may read such a file itself
    torch_files = {name for name in manifest.files if name.endswith((".pt", ".safetensors")) and name not in needed}
    for path in (bundle.config("train"), *(bundle.models / name for name in torch_files)):
        path.unlink(missing_ok=True)
    networks = {name: network.model_copy(update={"weights": None}) for name, network in manifest.networks.items()}
    files = {name: digest for name, digest in manifest.files.items() if name not in torch_files}
    manifest.model_copy(update={"networks": networks, "files": files}).write(bundle.manifest_file)
    origin = {"from_weights_sha256": manifest.files[bundle.weights.name]}
    write_json(bundle.config("metadata"), bundle.metadata | {"exported": origin})
    write_exported_card(bundle)
