from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur.data.formats.further_columns import is_subgroup
from demur.data.formats.label_table import FaultyRows, parse_label, read_label_table
from demur.system.errors import DemurError
from demur.targets import Target
from samples import KL

CLEAN = "image,kl,patient,side,split,site\nknees/é.png,2,007,L,val,Genève\nknees/b.png,,7,R,train,Genève\n"
EXPECTED = [
    ("knees/é.png", {"kl": 2}, "007", "L", "val", {"site": "Genève"}),
    ("knees/b.png", {}, "7", "R", "train", {"site": "Genève"}),
]
FORMS = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal comma": CLEAN.replace(",", ";").replace(";2;", ";2,0;").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "title": f"Knee study; graded, 2024\n\n{CLEAN}".encode(),
    "title that is a header word": f"File,\n{CLEAN}".encode(),
    "separator line": f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    "empty rows": CLEAN.replace("\n", "\n,,,,,\n\n").encode(),
    "trailing separators": CLEAN.replace("\n", ",,\n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "other names": CLEAN.replace("image,kl,patient,side", "File,Grade,Patient ID,Laterality").encode(),
    "camel case": CLEAN.replace("image,kl,patient", "FileName,KL Grade,PatientID").encode(),
    "knee and set": CLEAN.replace("side,split", "Knee,Set").encode(),
    "2.0": CLEAN.replace(",2,", ",2.0,").encode(),
    "KL2": CLEAN.replace(",2,", ",KL2,").encode(),
    "Grade II": CLEAN.replace(",2,", ",Grade II,").encode(),
    "KL grade 2": CLEAN.replace(",2,", ",KL grade 2,").encode(),
    "one character for II": CLEAN.replace(",2,", ",KL-\u2161,").encode(),
    "MRN": CLEAN.replace("patient", "MRN").encode(),
    "participant": CLEAN.replace("patient", "Participant No.").encode(),
    "n/a": CLEAN.replace(",,", ",N/A,").encode(),
    "valid": CLEAN.replace("val", "Valid").encode(),
    "validation": CLEAN.replace("val", "validation").encode(),
    "side in words": CLEAN.replace(",L,", ",left,").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
}


def read(tmp_path, content, targets=(KL,)):
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_label_table(tmp_path / "labels.csv", targets)


def facts(cases):
    return [(c.image, c.labels, c.patient, c.side, c.split, c.extras) for c in cases]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_tables_cases(tmp_path, form):
    cases = read(tmp_path, FORMS[form])
    assert facts(cases) == EXPECTED
    assert cases[0].path == tmp_path / "knees" / "é.png"


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this study"])
    sheet = book.create_sheet()
    for row in (["Knees"], [], CLEAN.split("\n")[0].split(",")):
        sheet.append(row)
    sheet.append(["knees/é.png", 2.0, 7, "L", "val", "Genève"])
    sheet.append(["knees/b.png", None, 7, "R", "train", "Genève"])
    sheet["C4"].number_format = "000"
    book.save(tmp_path / "labels.xlsx")
    assert facts(read_label_table(tmp_path / "labels.xlsx", [KL])) == EXPECTED


def test_a_merged_patient_holds_for_both_rows_and_a_second_sheet_is_not_dropped(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    for row in (["image", "patient"], ["a", "P1"], ["b", None]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(path)
    assert [case.patient for case in read_label_table(path, [KL])] == ["P1", "P1"]
    book.copy_worksheet(book.active)
    book.save(path)
    with pytest.raises(DemurError, match="several sheets"):
        read_label_table(path, [KL])


def test_a_note_of_two_lines_and_an_unknown_age_are_fine(tmp_path):
    cases = read(tmp_path, 'image,age,notes\na,61,"old\nfilm"\nb,N/A,\n')
    assert [case.extras for case in cases] == [{"age": "61"}, {"age": ""}]


def test_yes_and_no_are_labels_only_of_a_binary_target(tmp_path):
    table = "image,kl\na,Yes\nb,no\nc,TRUE\nd,false\n"
    assert [case.labels["kl"] for case in read(tmp_path, table, [replace(KL, classes=2, ill_from=1)])] == [1, 0, 1, 0]
    with pytest.raises(FaultyRows):
        read(tmp_path, table)


def test_any_subset_of_several_targets_may_be_labelled(tmp_path):
    (case,) = read(tmp_path, "image,dr,DR rater 1\na,1,no\n", [Target("glaucoma"), Target("dr")])
    assert (case.labels, case.extras) == ({"dr": 1}, {"dr_rater1": "0"})


RETINOPATHY = [Target(name, grade_column="dr_grade", from_grade=k) for name, k in (("dr", 1), ("referable_dr", 2))]


def test_a_grade_column_gives_the_labels_that_are_not_given(tmp_path):
    cases = read(tmp_path, "image,DR Grade\na,0\nb,1\nc,Grade II\nd,4.0\ne,\nf,yes\n", RETINOPATHY)
    labels = [(case.labels.get("dr"), case.labels.get("referable_dr")) for case in cases]
    assert labels == [(0, 0), (1, 0), (1, 1), (1, 1), (None, None), (1, None)]
    (case,) = read(tmp_path, "image,referable_dr,dr_grade\na,1,1\n", RETINOPATHY)
    assert (case.labels, case.extras) == ({"dr": 1, "referable_dr": 1}, {"dr_grade": "1"})


def test_a_grade_off_the_scale_is_a_fault_unless_its_row_has_a_label_without_it(tmp_path, caplog):
    with pytest.raises(FaultyRows, match='row 2: dr_grade is "5", but grades run from 0 to 4') as caught:
        read(tmp_path, "image,dr,dr_grade\na,,5\nb,1,treated\n", RETINOPATHY)
    assert caught.value.cases[0].labels == {"dr": 1} and "the first is row 3" in caplog.text


def test_every_faulty_row_is_listed_at_once_by_its_number_in_the_file(tmp_path):
    with pytest.raises(FaultyRows) as caught:
        read(
            tmp_path,
            "Title\nimage,kl,side,split\na,5,L,\n\nb,2,X,\nc,1,R,dev\nd,2.5,,\n,1,,\ne,1,L,test,x\nf,-1,,\ng,0,,\n",
        )
    assert caught.value.faults[0] == 'row 3: kl is "5", but grades run from 0 to 4'
    assert [fault.split(":")[0] for fault in caught.value.faults] == [f"row {n}" for n in (3, 5, 6, 7, 8, 9, 10)]
    assert [case.image for case in caught.value.cases] == ["g"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,path,kl\na,b,1\n", r'"file" \(column 1\) and "path" \(column 2\)'),
        ("image,kl,KL\na,1,2\n", "could each be the kl column"),
        ("a.png,1\n", "no header row"),
        ("image,kl\n", "no rows"),
        ('image,kl,notes\na,1,\nb,2,"old film\nc,3,\n', "row 3: a quotation mark is left open"),
        ("image,kl\nfilm,0\nfilm,4\n", "row 3: row 2 gives this image other labels"),
        ('image,kl\n"a,1\nb,2\n', "row 2"),
        ("image,kl\na,Grade V\n", 'row 2: kl is "Grade V"'),
        ("image,kl\na,II-III\n", 'row 2: kl is "II-III"'),
        ("image,kl\na,grade -1\n", 'row 2: kl is "grade -1"'),
        ("image,kl\na,#DIV/0!\n", 'row 2: kl is "#DIV/0!"'),
        ("image,patient\na,1.23457E+11\n", "row 2: patient is a number that a spreadsheet has shortened"),
        ("image;MRN\na;1,23457E+11\n", "row 2: patient is a number that a spreadsheet has shortened"),
        ("image,study\na,#REF!\n", 'row 2: study is "#REF!", the error of a formula'),
        (b"\xd0\xcf\x11\xe0old", "old format"),
    ],
)
def test_an_ambiguous_table_is_an_error(tmp_path, content, cause):
    with pytest.raises(DemurError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("sex", ["F", "M"] * 20, True),
        ("age", [str(40 + n % 30) for n in range(40)], True),
        ("bmi", [f"{20 + n / 7:.1f}" for n in range(40)], True),
        ("bmi", [f"{20 + n / 7:.2E}" for n in range(40)], True),
        ("ref", ["1.23457E+11", "1.23458E+11"] * 20, False),
        ("hospital", ["St Mary", "Royal Free"] * 20, True),
        ("patient_name", ["x", "y"] * 20, False),
        ("birth_year", ["1950", "1960"] * 20, False),
        ("seen", ["2024-01-31", "31.01.2024"] * 20, False),
        ("seen", ["20240131", "20240201"] * 20, False),
        ("who", ["Jane Doe", "Jane Doe", "John Roe"], False),
        ("who", [f"person{n // 2}" for n in range(40)], False),
        ("ref", [str(1000 + n) for n in range(40)], False),
    ],
)
def test_a_column_that_may_identify_somebody_is_no_subgroup(name, values, kept):
    assert is_subgroup(name, values) == kept


def test_every_column_that_is_left_out_is_named_and_none_of_its_values(tmp_path, caplog):
    rows = [f"{n}.png,Doe {n},{'tall' if n == 3 else 150 + n},,x,F,M,1" for n in range(30)]
    cases = read(tmp_path, "\n".join(["image,Patient Name,Height,Smoker,,sex,Sex,dr_rater1", *rows]))
    said = caplog.text
    assert cases[0].extras == {"sex": "F"} and "Doe" not in said
    for part in ('"Patient Name"', '"Height" (row 5 is not a number', '"Smoker"', "column 5", '"Sex"', '"dr_rater1"'):
        assert part in said


def test_one_failed_formula_costs_its_cell_and_not_its_column(tmp_path, caplog):
    cases = read(tmp_path, "image,BMI\n" + "".join(f"{n}.png,{'#DIV/0!' if n == 1 else n + 20.5}\n" for n in range(30)))
    assert [case.extras["bmi"] for case in cases[:3]] == ["20.5", "", "22.5"]
    assert '"BMI" has 1 formula error, read as unknown; the first is #DIV/0! in row 3' in caplog.text


def test_a_workbook_gives_a_long_number_whole_unless_its_digits_are_lost(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    for row in (["image", "patient"], ["a", 123456789012], ["b", 1.23456789012345e17]):
        book.active.append(row)
    book.save(path)
    with pytest.raises(FaultyRows, match="row 3: patient is a number that") as caught:
        read_label_table(path, [KL])
    assert caught.value.cases[0].patient == "123456789012"


SHUFFLED = np.random.default_rng(0).integers(0, 150, 400)


@pytest.mark.parametrize(
    ("title", "cells", "suspected"),
    [
        ("ID", [7, 7, 8], True),
        ("Name", ["Jane Doe", "Jane Doe", "John Roe"], True),
        ("Akte", [f"K-{n * 7}" for n in SHUFFLED], True),
        ("Akte", [n * 7 + 10**6 for n in SHUFFLED], True),
        ("Fall", [n // 2 * 3 for n in range(400)], True),
        ("Fall", [f"P{n % 40}" for n in range(160)], True),
        ("Fall", [f"{n // 2}.0" for n in range(400)], True),
        ("ID", ["1.23457E+11"] * 400, True),
        ("Born", [f"1950-{1 + n % 12}-{1 + n // 12:02}" for n in SHUFFLED], True),
        ("ID", range(400), False),
        ("Seen", [f"2020-{1 + n % 12}-{1 + n // 12:02}" for n in SHUFFLED], False),
        ("Age", sorted(20 + SHUFFLED // 2), False),
        ("WOMAC", np.random.default_rng(0).normal(100, 25, 400).astype(int), False),
        ("Hospital", [f"H{n % 25}" for n in range(400)], False),
        ("Scanner ID", [f"CR{n % 30}" for n in range(400)], False),
        ("Keywords", [f"some words {n}" if n > 60 else "normal fundus" for n in SHUFFLED], False),
    ],
)
def test_a_column_whose_values_repeat_as_patients_do_is_suspected(tmp_path, title, cells, suspected):
    rows = "".join(f"{n}.png,{cell},\n" for n, cell in enumerate(cells))
    assert bool(read(tmp_path, f"image,{title},patient\n{rows}")[0].possible_patient) == suspected
    assert not read(tmp_path, f"image,{title},patient\n{rows}".replace(",\n", ",P1\n"))[0].possible_patient


CELLS = st.sampled_from(["image", "kl", "side", "patient", "2", "9", "KL1", "L", "", '"', "a.png", "\0"]) | st.text(
    max_size=4
)
TABLES = st.builds(
    lambda header, rows, separator, encoding: "\n".join(map(separator.join, [header, *rows])).encode(
        encoding, "replace"
    ),
    st.just(["image", "kl", "other"]) | st.lists(CELLS, max_size=4),
    st.lists(st.lists(CELLS, max_size=4), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)


@given(TABLES | st.binary(max_size=60) | st.binary(max_size=60).map(lambda tail: b"PK\x03\x04" + tail))
def test_any_table_gives_valid_cases_or_an_error_that_names_it(tmp_path, content):
    try:
        cases = read(tmp_path, content)
    except DemurError as error:
        assert "labels.csv" in str(error)
    else:
        assert cases and all(case.image and case.labels.get("kl", 0) in range(5) for case in cases)


@pytest.mark.parametrize(
    ("target", "labels"),
    [
        (KL, {"Normal": 0, "doubtful": 1, "Minimal": 2, "3 - Moderate": 3, "SEVERE": 4, "2 Severe": None, "PDR": None}),
        (Target("dr_grade", 5, 1), {"No_DR": 0, "Mild NPDR": 1, "Moderate": 2, "Proliferate_DR": 4, "doubtful": None}),
        (Target("fracture"), {"Positive": 1, "absent": 0, "Moderate": None}),
    ],
)
def test_a_grade_may_be_given_by_its_name_on_its_own_scale(target, labels):
    assert {text: parse_label(text, target) for text in labels} == labels
