"""The optional parts, and what to say when one is not installed.

The advice names an extra's packages, which is right however Demur was installed: from a clone, a wheel or a git URL.
"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from demur.errors import DemurError

_DICOM = {"highdicom": "highdicom<0.29"}
_WEB = {"fastapi": "fastapi", "python_multipart": "python-multipart", "uvicorn": "uvicorn"}
_SITE = {
    "alembic": "alembic",
    "argon2": "argon2-cffi",
    "itsdangerous": "itsdangerous",
    "pydantic": "pydantic",
    "pynetdicom": "pynetdicom<4",
    "sqlalchemy": "sqlalchemy",
    **({"tomli": "tomli"} if sys.version_info < (3, 11) else {}),
}
EXTRAS = {
    "dicom": _DICOM,
    "itk": {"itk": "itk-io"},
    "site": _DICOM | _WEB | _SITE,
    "web": _WEB,
}
"""For each extra that a command asks for, its modules and the requirement that brings each."""


def require(extra: str, purpose: str) -> None:
    """Stop before any work is done, unless `extra` is installed."""
    if not all(map(find_spec, EXTRAS[extra])):
        raise DemurError(f"{purpose} needs {how_to_install(extra)}")


def require_label() -> None:
    if not (find_spec("monailabel") and find_spec("pydicom_seg")):
        raise DemurError(f"demur label needs MONAI Label: {how_to_set_up('label')}")


def how_to_install(extra: str) -> str:
    packages = " ".join(f'"{text}"' if "<" in text else text for text in EXTRAS[extra].values())
    return f"the {extra} extra: `pip install {packages}`"


def how_to_set_up(app: str) -> str:
    """The command that adds MONAI Label ("label") or the Deploy App SDK ("deploy") to this environment."""
    package = Path(__file__).resolve().parent
    scripts = package / "scripts" if (package / "scripts").is_dir() else package.parents[1] / "scripts"
    command = shlex.join(["bash", str(scripts / f"install_{app}.sh"), sys.executable])
    return f"`{command}`, or `make {app}` in a clone"
