"""Reads in from a RIS, and Demur's usual tables out."""

import csv

import pandas as pd
import pytest

from clinic import save_sample
from demur.bundle.folder import Bundle
from demur.data.sources import load_labelled
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.site.commissioning import labelled_outputs
from demur.site.importing import import_reads, with_followers
from demur.site.worklist import BLIND, question_of, save_read
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.sample import UNGRADABLE
from samples import STORED, run_cli
from ward import HEALTHY, ILL, Ward, image, new_site


@pytest.fixture
def imported(ward, tmp_path, capsys):
    ward.receive(image("A1", ILL), image("A2", HEALTHY))
    ward.receive(image("A3", ILL, ImageLaterality="L"), image("A3", HEALTHY, number=1, ImageLaterality="R"))

    def run(text, *options):
        (tmp_path / "ris.csv").write_text(text)
        capsys.readouterr()
        return run_cli("site", "import", ward.site.root, tmp_path / "ris.csv", *options), capsys.readouterr().err

    return run


def labels(ward, name="audit_label"):
    return [getattr(answer, name) for report in ward.reports() for answer in report.answers]


def test_reads_are_matched_by_accession_number_and_side(imported, ward):
    table = "Accession Number;Side;Fracture;Radiologist\n"
    table += "A1;;yes;Dr Ames\nA3;left;1;Dr Boyd\nA3;R;0;Dr Boyd\nZ9;;0;Dr Ames\n"
    status, said = imported(table, "--blind")
    assert status == 0 and "Imported 2 reads" in said and "no reported study here: 1" in said
    assert labels(ward) == [1, None, 1, 0]
    assert "Imported 0 reads. Already in the ledger: 2" in imported(table, "--blind")[1]


def test_a_read_that_saw_the_answer_never_calibrates(imported, ward):
    assert "--blind if not" in imported("accession,fracture\nA1,1\n", "--reader", "Dr Ames")[1]
    assert imported("accession,fracture\nA1,1\n", "--not-blind", "--reader", "Dr Ames")[0] == 0
    assert (labels(ward, "label")[0], labels(ward)[0], ward.status.blind_reads) == (1, None, 0)


@pytest.mark.slow
def test_a_correction_must_be_asked_for_and_leaves_the_audit_as_it_was(imported, ward):
    imported("accession,fracture,reader\nA1,1,Dr Ames\n", "--blind")
    status, said = imported("accession,fracture,reader\nA1,0,Dr Boyd\n", "--blind")
    assert status == 2 and "row 2: the ledger has another read" in said
    assert imported("accession,fracture,reader\nA1,0,Dr Boyd\n", "--blind", "--replace")[0] == 0
    assert (labels(ward, "label")[0], labels(ward)[0]) == (0, 1)


def test_a_faulty_table_is_not_imported_at_all_and_no_accession_number_is_quoted(imported, ward):
    status, said = imported("accession,fracture\nA1,1\nA2,perhaps\nA3,1\n", "--blind", "--reader", "Dr Ames")
    assert status == 2 and 'row 3: fracture is "perhaps"' in said and "row 4: its study shows two sides" in said
    assert "A2" not in said and labels(ward, "label") == [None] * 4
    assert "every read carries its reader" in imported("accession,fracture\nA1,1\n", "--blind")[1]


def test_the_export_is_read_by_demurs_other_commands(imported, ward, tmp_path):
    imported("accession,fracture,reader\nA1,1,Dr Ames\n", "--blind")
    imported("accession,fracture,reader\nA2,0,Dr Boyd\n", "--not-blind")
    out = tmp_path / "tables"
    assert run_cli("site", "export", ward.site.root, "--out", out) == 0
    assert out.stat().st_mode & 0o077 == 0

    table = read_results(out / "predictions.csv")
    assert table.prediction.tolist() == [1, 0, 1, 0] and table.label.isna().tolist() == [False, True, True, True]
    calibration = Context.beside(out / "predictions.csv").calibration
    assert set(table.calibration) == {calibration.identifier}
    outcomes = pd.read_csv(out / "outcomes.csv")
    assert dict(zip(outcomes.accession, outcomes.outcome, strict=True)) == {
        "A1": "finding",
        "A2": "clear",
        "A3": "finding",
    }
    cases = load_labelled(out, [fitted.target for fitted in calibration.targets])
    assert {case.patient: case.labels["fracture"] for case in cases if case.path.is_file()} == {"P-A1": 1, "P-A2": 0}
    assert pd.read_csv(out / "reads.csv")[["reader", "blind"]].to_numpy().tolist() == [["Dr Ames", 1], ["Dr Boyd", 0]]
    assert not any("Müller" in path.read_text() for path in out.iterdir())


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ("B,L,P-B,1\nB,R,P-B,0", ""),
        ("B,,P-B,0", "row 2: its accession number has several studies"),
        ("B,L,P-C,1", "row 2: its patient is not that of the study"),
        ("C,R,P-C,0\nC,L,P-C,1", "row 3: the study has no image of that side"),
        ("D,L,P-D,1", "row 2: its accession number has several studies"),
    ],
)
def test_a_read_lands_on_its_own_knee_and_patient_or_is_refused(imported, ward, rows, fault):
    """B has a study for each knee, C only a right one, and D one of a right knee and one that names no side."""
    for accession, sides in {"B": ("L", "R"), "C": ("R",), "D": ("R", "")}.items():
        of_it = {"AccessionNumber": accession, "PatientID": f"P-{accession}"}
        ward.receive(*(image(accession + side, ImageLaterality=side, **of_it) for side in sides))
    status, said = imported(f"accession,knee,Patient ID,fracture\n{rows}\n", "--blind", "--reader", "A")
    assert status == 2 * bool(fault) and fault in said
    assert labels(ward)[4:] == ([None] * 5 if fault else [1, 0, None, None, None])


def test_one_number_from_two_issuers_is_two_people(imported, ward, tmp_path):
    same = {"PatientID": "7", "AccessionNumber": "E"}
    ward.receive(*(image(issuer, IssuerOfPatientID=issuer, **same) for issuer in ("NORTH", "SOUTH")))
    assert "several patients' studies" in imported("accession,patient,fracture\nE,7,1\n", "--blind", "--reader", "A")[1]
    table = "accession,patient,issuer,fracture\nE,007,SOUTH,1\nE,7,NORTH,0\n"
    assert imported(table, "--blind", "--reader", "A")[0] == 0 and labels(ward)[4:] == [0, 1]
    people = [output.case.person for output in labelled_outputs(ward.site, [r.id for r in ward.reports("E")])]
    assert people == ["7^^^NORTH", "7^^^SOUTH"]
    assert run_cli("site", "export", ward.site.root, "--out", tmp_path / "tables") == 0
    assert pd.read_csv(tmp_path / "tables/outcomes.csv").patient.tolist() == ["P-A1", "P-A2", "P-A3", *people]


def test_no_exported_table_has_a_formula_or_a_split_row(ward, tmp_path):
    ward.receive(image("a", PatientID="a\r=1+1", AccessionNumber="=2+2", Manufacturer="@SUM(1)"))
    [report] = ward.reports()
    save_read(ward.site, report.id, {question_of(answer): 0 for answer in report.answers}, "=cmd()", 0)
    assert run_cli("site", "export", ward.site.root, "--out", tmp_path / "tables") == 0
    for path in (tmp_path / "tables").glob("*.csv"):
        with path.open(newline="") as file:
            header, *rows = csv.reader(file)
        assert all(len(row) == len(header) for row in rows), path.name
        assert not [cell for row in rows for cell in row if cell.startswith(("=", "@"))], path.name
    assert pd.read_csv(tmp_path / "tables/outcomes.csv").patient.tolist() == ["a\r=1+1"]


def test_labels_that_no_grade_could_give_are_refused_in_one_row_or_across_tables(tmp_path):
    ward = Ward(new_site(tmp_path / "site", [Bundle(STORED / "fundus_manifest_1")]))
    ward.receive(save_sample("fundus_screening", tmp_path / "eye.dcm").read_bytes())

    def enter(columns, cells):
        (tmp_path / "ris.csv").write_text(f"accession,{columns}\nA1,{cells}\n")
        return import_reads(ward.site, *ward.site.bundles, tmp_path / "ris.csv", "Dr Ames", blind=True)

    with pytest.raises(DemurError, match=r"row 2: .* cannot all be true"):
        enter("dr,referable_dr", "0,1")
    assert enter("dr", "0").new == 1
    with pytest.raises(DemurError, match=r"row 2: .* cannot all be true"):
        enter("referable_dr", "1")
    ward.site.ledger.close()


@pytest.mark.parametrize(("grade", "dr", "referable"), [(0, 0, 0), (1, 1, 0), (3, 1, 1), (None, None, None)])
def test_an_imported_grade_answers_what_follows_from_it(grade, dr, referable):
    followers = [Target(name, grade_column="dr_grade", from_grade=n) for n, name in enumerate(("dr", "referable"), 1)]
    targets = [Target("dr_grade", 5, 1), *followers, Target("amd")]
    assert with_followers({"dr_grade": grade}, targets) == {"dr_grade": grade, "dr": dr, "referable": referable}


@pytest.mark.parametrize(("first", "label"), [("1", 1), ("ungradable", UNGRADABLE)])
def test_a_study_awaits_its_blind_read_until_each_side_has_a_row(imported, ward, first, label):
    left = f"accession,side,fracture,reader\nA3,L,{first},Dr Ames\n"
    assert "Imported 1 read" in imported(left, "--blind")[1]
    assert "Already in the ledger: 1" in imported(left, "--blind")[1]
    [report] = ward.reports("A3")
    assert (report.to_read, report.shown_as, report.audited) == (True, BLIND, False)  # which holds its delivery
    imported("accession,side,fracture,reader\nA3,R,0,Dr Boyd\n", "--blind")
    [report] = ward.reports("A3")
    assert (report.to_read, report.shown_as, report.audited, report.audit_label) == (False, "finding", True, label)
    assert labels(ward)[2:] == [label, 0]


def test_a_study_is_no_audit_if_its_first_side_was_read_with_the_answer_in_view(imported, ward):
    imported("accession,side,fracture,reader\nA3,L,1,Dr Ames\n", "--not-blind")
    assert ward.reports("A3")[0].to_read
    imported("accession,side,fracture,reader\nA3,R,0,Dr Boyd\n", "--blind")
    [report] = ward.reports("A3")
    assert (report.to_read, report.audited, labels(ward)[2:]) == (False, False, [None, None])
