"""A folder that holds the app and all it needs, and the call to MONAI's packager."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import yaml

import demur
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.results.folder import OutputFolder
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.extras import how_to_set_up
from demur.system.files import write_json, write_text
from demur.workflows.export import export

_MAIN = '''"""A Demur bundle as a MONAI Deploy app:  python THIS_FOLDER --input STUDY --output OUT"""

from pathlib import Path

from demur.apps.deploy.__main__ import main

main(Path(__file__).parent / "models")
'''
# The packager would otherwise download this from a branch that keeps changing. It needs the three kinds of build
# image to be named, but uses one only for an app in C++.
_HOLOSCAN = "4.2.0"
_MANIFEST = {
    _HOLOSCAN: {
        "holoscan": {
            "wheel-version": _HOLOSCAN,
            "debian-version": "4.2.0.1-1",
            "base-images": {"dgpu": "nvcr.io/nvidia/cuda:13.0.0-runtime-ubuntu24.04"},
            "build-images": {"dgpu": {}, "igpu": {}, "cpu": {}},
        }
    }
}


def package_app(bundle: Bundle, out: str | os.PathLike[str] | None, options: Sequence[str] = ()) -> bool:
    """Write the app's folder and call the packager, with `options` after ours. Returns whether it built an image."""
    folder, programs = write_app(bundle, out), deploy_programs()
    say(f"The app is in {folder}. Run it with: {programs / 'python'} {folder} --input STUDY --output OUT")
    command = [
        *(str(programs / "monai-deploy"), "package", str(folder)),
        *("--config", str(folder / "app.yaml"), "--models", str(folder / "models")),
        *("--source", str(folder / "artifacts.json")),
        *("--tag", f"demur-{bundle.name.lower()}:{bundle.metadata['version']}", "--platform", "x86_64"),
        *options,
    ]
    built = subprocess.run(command, check=False).returncode == 0
    if not built:
        say(
            "The folder is complete, but the packager built no image; it needs Docker and the network. Where it has "
            f"both, repeat: {shlex.join(command)}"
        )
    return built


def write_app(bundle: Bundle, out: str | os.PathLike[str] | None) -> Path:
    Suitability.of(bundle)
    with OutputFolder.empty(out, f"{bundle.name}-app", "the app") as folder, folder.whole() as partial:
        write_text(partial / "requirements.txt", _requirements("demur[dicom]"))
        # Loading it now shows a broken bundle here, and not at the hospital.
        export(bundle, partial / "models" / bundle.name, with_torch=True)
        source = Path(demur.__file__).parent
        shutil.copytree(source, partial / "demur", ignore=shutil.ignore_patterns("__pycache__", "shipped"))
        write_text(partial / "LICENSE", distribution("demur").read_text("licenses/LICENSE") or "Apache-2.0\n")
        write_text(partial / "__main__.py", _MAIN)
        write_text(partial / "app.yaml", yaml.safe_dump(_configuration(bundle), sort_keys=False))
        write_json(partial / "artifacts.json", _MANIFEST)
    return folder.path


def deploy_programs() -> Path:
    """The `bin` of the environment with the SDK: the one that `make deploy` sets up inside this, or this."""
    for environment in (Path(sys.prefix, "deploy"), Path(sys.prefix)):
        if (environment / "bin" / "monai-deploy").is_file():
            return environment / "bin"
    raise DemurError(f"demur package needs the MONAI Deploy App SDK: {how_to_set_up('deploy')}")


def _requirements(wanted: str) -> str:
    command = [str(deploy_programs() / "python"), "-m", "demur.apps.deploy.requirements", wanted]
    # Python imports from the working folder first, and the user's could hide a library.
    listed = subprocess.run(command, cwd=deploy_programs(), capture_output=True, text=True, check=False)
    if listed.returncode:
        cause = listed.stderr.strip().rpartition("\n")[2]
        raise DemurError(
            f"{deploy_programs().parent} is incomplete ({cause}); set it up again with {how_to_set_up('deploy')}"
        )
    return listed.stdout


def _configuration(bundle: Bundle) -> dict[str, object]:
    application = {
        "title": f"Demur {bundle.name} (research use only)",
        "version": bundle.metadata["version"],
        "input-formats": ["file"],
        "output-formats": ["file"],
    }
    return {"application": application, "resources": {"cpu": 2, "gpu": 0, "memory": "4Gi"}}
