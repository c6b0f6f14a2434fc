import pytest

from demur import DemurError
from demur.results.folder import OutputFolder
from demur.system.files import write_text

OUTCOMES = "study,outcome,priority\n"


def test_one_job_at_a_time_owns_a_folder_and_one_that_wrote_nothing_leaves_none(tmp_path):
    with OutputFolder(tmp_path / "a" / "b", "job"), pytest.raises(DemurError, match="another command is writing"):
        OutputFolder(tmp_path / "a" / "b", "job")
    assert not list(tmp_path.iterdir())


def test_a_refused_job_keeps_no_lock(tmp_path):
    (tmp_path / "outcomes.csv").write_text("my own notes")
    with pytest.raises(DemurError, match="which Demur did not write"):
        OutputFolder(tmp_path, "job", ["outcomes.csv"], overwrite=True)
    with pytest.raises(DemurError, match="is not empty"):
        OutputFolder.empty(tmp_path, "job", "the bundle")
    OutputFolder(tmp_path, "job").close()


def test_a_job_removes_an_earlier_jobs_results_but_not_those_that_it_has_just_written(tmp_path):
    with OutputFolder(tmp_path, "job") as first:
        path = first.write("outcomes.csv", write_text, OUTCOMES)
        first.remove_earlier(["outcomes.csv"])
    assert first.written == [path] and path.exists()
    with OutputFolder(tmp_path, "job") as second:
        second.remove_earlier(["outcomes.csv"])
    assert not path.exists()
