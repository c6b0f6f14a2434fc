#!/usr/bin/env bash
# Add MONAI Label to the environment of PYTHON, which has Demur:  scripts/install_label.sh [PYTHON]
set -euo pipefail
python="${1:-python}"

# What MONAI Label's server imports. What it declares is far more: SAM 2, built against a second torch.
"$python" -m pip install fastapi uvicorn python-multipart \
  dicomweb-client expiring_dict expiringdict filelock girder-client google-auth httpx itk-io jsonschema passlib \
  psutil pydantic-settings pyjwt pynetdicom pynrrd requests-toolbelt schedule SimpleITK timeloop watchdog
"$python" -m pip install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
