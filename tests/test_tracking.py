import subprocess
import sys
from contextlib import ExitStack

import pytest
from mlflow import MlflowClient

FIRST_RUN = """
import sys, mlflow.store.tracking.sqlalchemy_store
from demur.tracking.runs import Tracker

print("ready", flush=True)
sys.stdin.read()
tracker = Tracker("knees", sys.argv[1])
tracker.end()
sys.exit(tracker.behind)
"""


@pytest.mark.slow
def test_two_first_runs_both_reach_one_new_store(tmp_path):
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
        runs = [stack.enter_context(subprocess.Popen([sys.executable, "-c", FIRST_RUN, n], **pipes)) for n in "ab"]
        assert all(run.stdout.readline() for run in runs)
        for run in runs:
            run.stdin.close()
    assert [run.returncode for run in runs] == [0, 0]
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("knees").experiment_id])
    assert sorted((run.info.run_name, run.info.status) for run in found) == [("a", "FINISHED"), ("b", "FINISHED")]
