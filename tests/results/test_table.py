import pandas as pd
import pytest

from demur.results.any_model import read_results
from demur.system.errors import DemurError
from demur.system.files import write_table


def read(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    return read_results(tmp_path / "p.csv")


def test_text_is_no_formula_in_a_spreadsheet_and_comes_back_unchanged(tmp_path):
    names = ["=1+1", "+x.png", "-y.png", "@z", "'=quoted", "it's.png", "007"]
    write_table(tmp_path / "p.csv", pd.DataFrame({"image": names, "label": 0, "p0": 0.5, "p1": 0.5, "severity": -0.5}))
    assert all(
        line[0] not in "=+-@" and line.endswith(",-0.5") for line in (tmp_path / "p.csv").read_text().splitlines()[1:]
    )
    assert read_results(tmp_path / "p.csv").image.tolist() == names


def test_a_european_table_with_one_probability_is_enough(tmp_path):
    table = read(tmp_path, "Label;P1;Patient Name\nyes;0,75;Jane Doe\n0;0,25;John Roe\n")
    assert table[["label", "p0", "p1"]].to_numpy().tolist() == [[1, 0.25, 0.75], [0, 0.75, 0.25]]
    assert "Doe" not in table.to_csv()


def test_the_label_tables_other_names_hold_here_too(tmp_path):
    table = read(tmp_path, "File,Subject ID,Set,label,p1\na.png,007,Training,1,0.5\n")
    assert table[["image", "patient", "split"]].to_numpy().tolist() == [["a.png", "007", "train"]]
    assert "set" not in table


def test_every_faulty_row_is_named(tmp_path):
    with pytest.raises(DemurError) as caught:
        read(tmp_path, "label,p0,p1\n0,0.5,0.5\n2,0.5,0.5\n0,2.1,-1.1\n1,0.2,0.2\n1.5,0.5,0.5\n1,high,0.5\n1,,\n")
    assert [part.split(":")[0] for part in str(caught.value).split("row ")[1:]] == ["3", "4", "5", "6", "7", "8"]


@pytest.mark.parametrize(
    ("text", "cause"), [("label,output\n1,1\n", "no header row"), ("label,p1,p2\n1,0,1\n", "none left out")]
)
def test_a_table_without_its_probabilities_is_an_error(tmp_path, text, cause):
    with pytest.raises(DemurError, match=cause):
        read(tmp_path, text)
