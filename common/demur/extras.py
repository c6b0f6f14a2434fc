"""The optional parts, and what to say when one is not installed."""

from importlib.util import find_spec

from demur.errors import DemurError

_EXTRAS = {
    "dicom": (["highdicom"], 'the dicom extra: `pip install ".[dicom]"`'),
    "web": (["fastapi", "uvicorn", "python_multipart"], 'the web extra: `pip install ".[web]"`'),
    "onnx": (["onnxruntime"], 'the onnx extra: `pip install ".[onnx]"`'),
    "export": (["onnx", "onnxruntime", "onnxscript"], 'the export extra: `pip install ".[export]"`'),
    "site": (
        ["pynetdicom", "highdicom", "fastapi", "uvicorn", "sqlalchemy", "alembic", "argon2", "itsdangerous"],
        'the site extra: `pip install ".[site]"`',
    ),
    "label": (["monailabel", "pydicom_seg"], "MONAI Label: `make label`, or `scripts/install_label.sh`"),
}


def require(extra: str, purpose: str) -> None:
    """Stop before any work is done, unless `extra` is installed."""
    modules, way_out = _EXTRAS[extra]
    if not all(map(find_spec, modules)):
        raise DemurError(f"{purpose} needs {way_out} in Demur's folder")
