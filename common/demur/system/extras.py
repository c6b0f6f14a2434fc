"""The optional parts, and what to say when one is not installed.

The advice names an extra's packages, which is right however Demur was installed: from a clone, a wheel or a git URL.
"""

import shlex
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from demur.system.errors import DemurError

_DICOM = {"highdicom": "highdicom<0.29"}
_WEB = {"fastapi": "fastapi", "python_multipart": "python-multipart", "uvicorn": "uvicorn"}
_SITE = {
    "alembic": "alembic",
    "argon2": "argon2-cffi",
    "authlib": "authlib<2",
    "httpx": "httpx",
    "itsdangerous": "itsdangerous",
    "prometheus_client": "prometheus-client",
    "pynetdicom": "pynetdicom<4",
    "sqlalchemy": "sqlalchemy",
    **({"tomli": "tomli"} if sys.version_info < (3, 11) else {}),
}
EXTRAS = {
    "dicom": _DICOM,
    "itk": {"itk": "itk-io"},
    "postgres": {"psycopg": "psycopg[binary]"},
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
    packages = " ".join(f'"{text}"' if "<" in text or "[" in text else text for text in EXTRAS[extra].values())
    return f"the {extra} extra: `pip install {packages}`"


def how_to_set_up(app: str) -> str:
    """The command that adds MONAI Label ("label") or the Deploy App SDK ("deploy") to this environment."""
    package = Path(__file__).resolve().parents[1]
    scripts = package / "scripts" if (package / "scripts").is_dir() else package.parents[1] / "scripts"
    command = shlex.join(["bash", str(scripts / f"install_{app}.sh"), sys.executable])
    return f"`{command}`, or `make {app}` in a clone"


_OLD_MODULES = ("dl", "DLFCN")


def import_gdcm_safely() -> None:
    """GDCM, which pydicom imports, takes whatever is called `dl` or `DLFCN` for a module of Python 2, and crashes.

    Under `python -m`, any folder of that name in the working directory is such a thing. If there is one, import GDCM
    now with both names hidden. They stay importable for everyone else.
    """
    if "gdcm" in sys.modules or not any(sys.modules.get(name) or find_spec(name) for name in _OLD_MODULES):
        return
    if "pydicom" not in sys.modules:  # MONAI may have tried it already, and left it half imported
        for name in [name for name in sys.modules if name.startswith("pydicom.")]:
            del sys.modules[name]
    imported = {name: sys.modules[name] for name in _OLD_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_OLD_MODULES))  # type: ignore[arg-type]  # None makes an import fail
    try:
        with suppress(ImportError):
            import_module("gdcm")
    finally:
        for name in _OLD_MODULES:
            del sys.modules[name]
        sys.modules.update(imported)
