#!/usr/bin/env bash
# Install Demur's wheel on the oldest Python, with every dependency at its lower bound, and test it end to end:
#
#   scripts/test_oldest.sh [FOLDER [PYTEST_OPTION...]]
#
# The environment is kept in FOLDER/env, if that is given. uv finds or downloads Python 3.10, unless UV_PYTHON names it.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
if [ "$#" -gt 0 ]; then
  folder="$1"
  shift
else
  folder="$(mktemp -d)"
  trap 'rm -rf "$folder"' EXIT
fi
mkdir -p "$folder"
cd "$folder"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE  # uv compiles nothing, so the first import has to

python3 -m venv tools
tools/bin/pip install --quiet "uv>=0.9"
PATH="$PWD/tools/bin:$PATH"
export UV_PYTHON="${UV_PYTHON:-3.10}"

uv build --wheel --clear --out-dir dist "$checkout"
uv venv --clear env
# The dependencies' own dependencies are those of their time. Typer 0.15 is older than Click 8.2, and fails with it.
uv pip install --python env --requirements "$checkout/pyproject.toml" --extra all --resolution lowest-direct \
  --exclude-newer 2025-07-01 --exclude-newer-package timm=2025-11-01 --constraints <(echo "click<8.2")
uv pip install --python env dist/demur-*.whl hypothesis pytest

OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 env/bin/pytest -p no:cacheprovider "$@" \
  "$checkout/tests/oldest_versions.py" \
  "$checkout/tests/test_stored.py::test_a_stored_bundle_gives_the_results_that_its_release_gave"
