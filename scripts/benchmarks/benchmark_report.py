"""How `demur report` scales, as a whole process:  python scripts/benchmarks/benchmark_report.py"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from demur.report.names import spread


def simulated(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    probabilities = np.exp(-((np.arange(5) - rng.uniform(-0.7, 4.7, (rows, 1))) ** 2))
    probabilities /= probabilities.sum(1, keepdims=True)
    return (
        pd.DataFrame(probabilities)
        .add_prefix("p")
        .assign(
            label=(rng.random((rows, 1)) > probabilities.cumsum(1)[:, :-1]).sum(1),
            patient=np.arange(rows) // 2,
            status=np.where(probabilities.max(1) > 0.53, "accepted", "referred"),
            set=[str(set(np.flatnonzero(row > 0.1).tolist())) for row in probabilities],
            sex=rng.choice(["F", "M"], rows),
            age=rng.integers(40, 90, rows),
        )
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1000, 100_000):
            simulated(rows).to_csv(Path(folder, f"{rows}.csv"), index=False)

        def seconds(rows: int) -> float:
            start = time.perf_counter()
            command = [sys.executable, "-m", "demur", "report", f"{rows}.csv", "--out", "report", "--overwrite"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        seconds(1000)  # which also creates the MLflow database
        few, many = np.array([[seconds(1000), seconds(100_000)] for _ in range(3)]).T
    print(f"100,000 rows: {spread(many, 0)} seconds, {spread(many / few, 1)} times as long as 1,000")


if __name__ == "__main__":
    main()
