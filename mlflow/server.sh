#!/usr/bin/env bash
# Serve the runs under ./runs, and the MLflow UI, at http://127.0.0.1:5000. Further arguments go to `mlflow server`.
set -euo pipefail
mkdir -p runs
export MLFLOW_DISABLE_TELEMETRY=true
exec mlflow server --host 127.0.0.1 --workers 1 \
  --backend-store-uri sqlite:///runs/mlflow.db --artifacts-destination runs/mlflow-artifacts "$@"
