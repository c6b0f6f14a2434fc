#!/usr/bin/env bash
# Set up the MONAI Deploy App SDK for the environment of PYTHON, which has Demur:  scripts/install_deploy.sh [PYTHON]
#
# The SDK changes the monai package and downgrades protobuf, so it gets an environment of its own, in deploy/ inside
# that one. It borrows every other package, so there is no second torch.
set -euo pipefail
python="${1:-python}"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
deploy="$("$python" -c 'import sys; print(sys.prefix)')/deploy"
monai="$("$python" -c 'from importlib.metadata import version; print(version("monai"))')"

"$python" -m venv "$deploy"
"$deploy/bin/python" -m pip install --upgrade setuptools  # a new environment's own is too old for torch
borrowed="$("$python" -c "$packages")"
echo "import site; site.addsitedir(r'$borrowed')" > "$("$deploy/bin/python" -c "$packages")/zz_borrowed.pth"
"$deploy/bin/python" -m pip install --no-deps --ignore-installed "monai==$monai"
# Later releases of Holoscan have no packager.
"$deploy/bin/python" -m pip install --no-warn-conflicts \
  monai-deploy-app-sdk==4.0.0 holoscan-cu13==4.2.0 holoscan-cli==4.2.0 highdicom
