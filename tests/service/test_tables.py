"""Reads in from a RIS, and Demur's usual tables out."""

import pandas as pd
import pytest

from demur.data.sources import load_labelled
from demur.results.any_model import read_results
from demur.results.context import Context
from samples import run_cli
from ward import HEALTHY, ILL, image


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
