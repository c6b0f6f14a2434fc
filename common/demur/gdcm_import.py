"""GDCM, which pydicom imports, takes whatever is called `dl` for a module of Python 2, and then crashes.

Under `python -m`, any folder of that name in the working directory is such a thing.
"""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

_OLD_MODULES = ("dl", "DLFCN")


def import_gdcm_safely() -> None:
    """If either name can be imported, import GDCM now with both hidden. They stay importable for everyone else."""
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
