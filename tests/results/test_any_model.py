import pytest

from demur.results.any_model import read_results
from demur.system.errors import DemurError


def read(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    return read_results(tmp_path / "p.csv")


def test_percentages_and_roman_grades_are_read(tmp_path):
    table = read(tmp_path, "label;p0;p1;p2;label_rater1\nGrade II;0,5 %;6.5%;93%;Grade I\n0;0,9;0,1;0;unreadable\n")
    assert table.label.tolist() == [2, 0] and table.label_rater1.tolist() == ["1", ""]
    assert table.loc[0, ["p0", "p1", "p2"]].tolist() == pytest.approx([0.005, 0.065, 0.93])


def test_every_column_is_kept_or_named(tmp_path, caplog):
    rows = [
        f"1,0.5,{n}00,{'#DIV/0!' if n == 4 else 20 + n / 3},2026-01-{n + 1:02},Acme Ray,Doe{n},x" for n in range(30)
    ]
    table = read(tmp_path, "\n".join(["label,p1,MRN,BMI,date,device,Surname,", *rows]))
    assert table.loc[3, ["patient", "bmi", "date", "device"]].tolist() == ["300", "21.0", "2026-01-04", "Acme Ray"]
    said = caplog.text
    assert table.bmi[4] == "" and "#DIV/0! in row 6" in said
    assert "Left out 2 columns" in said and '"Surname"' in said and "column 8" in said


def test_a_column_that_may_be_the_patient_is_pointed_out(tmp_path, caplog):
    read(tmp_path, "ID,label,p1\n7,1,0.9\n7,1,0.8\n8,0,0.1\n")
    assert 'has no patient column, but "ID" may be one' in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [("1.23457E+11,0.5", "patient is a number that"), ("7,#DIV/0!", 'p1 is "#DIV/0!"'), ("7,93", "from 0 to 1")],
)
def test_a_cell_that_a_spreadsheet_spoilt_is_an_error(tmp_path, row, cause):
    with pytest.raises(DemurError, match=f"row 2: .*{cause}"):
        read(tmp_path, f"label,patient,p1\n1,{row}\n0,8,0.5\n")


def test_a_score_is_the_probability_and_an_accession_number_is_a_study(tmp_path):
    table = read(tmp_path, "Accession Number,patient,Score,label\n007,P1,0.25,no\n008,P1,80%,yes\n009,P2,,no\n")
    assert table.p1[:2].tolist() == [0.25, 0.8] and table.p1.isna()[2] and "status" not in table
    assert table.accession.tolist() == table.study.tolist() == table.image.tolist() == ["007", "008", "009"]
    with pytest.raises(DemurError, match="row 2: score is 93, but must be from 0 to 1; scale it"):
        read(tmp_path, "score,label\n93,1\n")


def test_a_yes_or_no_counts_as_accepted_and_an_empty_one_as_no_answer(tmp_path):
    table = read(tmp_path, "prediction,label\nPositive,1\nno,1\n,0\n")
    assert table.p1[:2].tolist() == [1, 0] and table.status.tolist() == ["accepted", "accepted", "referred"]
    with pytest.raises(DemurError, match="row 2: prediction is 3, but must be from 0 to 1"):
        read(tmp_path, "prediction,label\n3,1\n")
