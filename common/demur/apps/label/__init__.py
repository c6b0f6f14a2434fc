"""The MONAI Label app. `server` starts it, and `app` is where MONAI Label meets the rest."""

import sys

import pydicom.uid

# MONAI Label imports pydicom-seg, which looks for a module that pydicom 3 has merged into this one.
sys.modules.setdefault("pydicom._storage_sopclass_uids", pydicom.uid)
