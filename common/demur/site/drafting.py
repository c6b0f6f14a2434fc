"""From received studies to their reports, as rows for the ledger and objects for the PACS. Nothing is stored here."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pydicom import Dataset

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case
from demur.imaging.dicom_header import discreetly, text
from demur.inference.overlay import Overlays
from demur.inference.predictor import Refusal
from demur.inference.reader import Reader
from demur.pacs.objects import DicomObject, ResultObjects
from demur.pacs.sources import NotAnImage, read_header, unsuitable_entry
from demur.pacs.writing import sources_of
from demur.results.record import StudyResult, devices_of
from demur.results.table import answer_rows, box_rows
from demur.site.commissioning import pack
from demur.site.folder import Site
from demur.site.schema import Answer, Change, Instance, Report, Study
from demur.site.spool import image_path
from demur.site.standing import Standing, Standings, distance_of


@dataclass(frozen=True)
class Intake:
    """A study's images, each by its path in the site's folder.

    Args:
        header: gives the patient and the study, as the latest image has them.
        faults: why an image cannot be read, as far as that is known before it is decoded.
    """

    study: Study
    header: Dataset
    cases: list[Case]
    headers: Mapping[str, Dataset]
    faults: Mapping[str, str]

    @classmethod
    def of(cls, site: Site, study: Study, fault: str = "") -> "Intake":
        """With a `fault`, no file is opened, and every image has it."""
        images = [instance for instance in study.instances if instance.is_image]
        cases, headers, faults, latest = [], {}, {}, _from_ledger(study, study.instances[0])
        for instance in sorted(images or study.instances[:1], key=lambda instance: instance.received):
            path = image_path(site, study.uid, instance.uid)
            name = path.relative_to(site.root).as_posix()
            cases.append(Case(name, path, study=study.uid, uploaded=True))
            if fault or not path.is_file():
                faults[name] = fault or "it was deleted when its time was up; send the whole study again"
            else:
                try:
                    headers[name] = latest = read_header(path)
                except NotAnImage as error:
                    faults[name] = str(error)
            if name in faults and instance.is_image:
                headers[name] = _from_ledger(study, instance)
        for name in headers.keys() - faults.keys():
            if headers[name].get("PatientID") != latest.get("PatientID"):
                faults[name] = "it names another patient than the study's latest image does"
        # All are given one patient, or an image that names another would be a study of its own.
        patient = study.patient or text(latest, "PatientID")
        return cls(study, latest, [replace(case, patient=patient) for case in cases], headers, faults)

    def sorted_for(self, suitability: Suitability) -> list[Case | Refusal]:
        """For each image, a case to read or else why not."""
        entries: list[Case | Refusal] = []
        for case in self.cases:
            if case.image in self.faults:
                entries.append(Refusal(case, self.faults[case.image], suits=case.image in self.headers))
            else:
                entries.append(unsuitable_entry(case, self.headers[case.image], suitability) or case)
        return entries


def routes(intake: Intake, suitabilities: Mapping[str, Suitability]) -> dict[str, list[Case | Refusal]]:
    """The study's entries for each bundle that one of its images suits.

    A study that suits none goes to the first, whose report then says so. Silence would look like an outage.
    """
    every = {name: intake.sorted_for(suitability) for name, suitability in suitabilities.items()}
    suited = {name: entries for name, entries in every.items() if any(isinstance(entry, Case) for entry in entries)}
    return suited or dict([next(iter(every.items()))])


def _from_ledger(study: Study, instance: Instance) -> Dataset:
    """Enough of a header to file a report by, for an image whose own cannot be had."""
    header = Dataset()
    with discreetly():
        header.StudyInstanceUID, header.SeriesInstanceUID = study.uid, instance.series_uid
        header.SOPInstanceUID, header.SOPClassUID = instance.uid, instance.sop_class
        header.PatientID, header.PatientName, header.AccessionNumber = (
            study.patient,
            study.patient_name,
            study.accession,
        )
    return header


@dataclass(frozen=True)
class Draft:
    """A report that does not yet know of the study's reads, nor of its place on the worklist."""

    intake: Intake
    report: Report
    needs_reader: bool
    objects: list[DicomObject]
    outputs: bytes | None


@dataclass(frozen=True)
class Drafter:
    """One bundle in one state. `earlier` has the current report of each study that has one, by the study's id."""

    reader: Reader
    change: Change
    standings: Standings
    earlier: Mapping[int, Report]
    with_overlays: bool

    def drafts(self, routed: Sequence[tuple[Intake, Sequence[Case | Refusal]]]) -> list[Draft]:
        """The network takes all the studies' images at once, which changes no answer."""
        entries = [entry for _, own in routed for entry in own]
        # A file's name is a hash, which tells a person nothing.
        results = self.reader.run(entries, "", validity=self.standings, for_adapting=True, name_files=False)
        overlays = Overlays(self.reader.predictor, results) if self.with_overlays else None
        drafts = []
        for (intake, _), study in zip(routed, results.studies, strict=True):
            objects = self._objects(intake, study, overlays)
            outputs = [output for output in results.outputs if output.case.study == study.study]
            report = self._report(intake, study, objects[0])
            drafts.append(Draft(intake, report, study.needs_reader, objects, pack(outputs) if outputs else None))
        return drafts

    def _objects(self, intake: Intake, study: StudyResult, overlays: Overlays | None) -> list[DicomObject]:
        """The report, and then any overlays."""
        maker, sources = ResultObjects(self.reader, study), sources_of(study.images, intake.headers)
        earlier = self.earlier.get(intake.study.id)
        objects = [maker.study_report(intake.header, sources, (earlier.series_uid, earlier.uid) if earlier else None)]
        if overlays:
            for number, image in enumerate((image for image in study.images if not image.refusal), start=1):
                objects.append(maker.capture(image, sources[image.name], number, overlays(image.name)))
        return objects

    def _report(self, intake: Intake, study: StudyResult, sent: DicomObject) -> Report:
        standing, rows = study.validity, [row for image in study.images for row in answer_rows(image, study)]
        assert isinstance(standing, Standing)
        of_an_answer = ("image", "instance", "side", "target", "status", "prediction")
        said = sorted(json.dumps([row[name] for name in of_an_answer]) for row in rows)
        received = time.strftime("%Y-%m-%d", time.localtime(intake.study.first_received))
        return Report(
            study_id=intake.study.id,
            change_id=self.change.id,
            bundle=self.change.bundle,
            uid=sent.uid,
            series_uid=sent.series_uid,
            digest=hashlib.sha256(json.dumps([study.patient, said]).encode()).hexdigest(),
            at=time.time(),
            **study.decision._asdict(),
            threshold_outcome=study.by_thresholds.outcome,
            threshold_status=study.by_thresholds.status,
            findings=study.words.findings,
            priority=study.priority,
            validated=study.validated,
            calibration=study.calibration.identifier,
            device=devices_of(study.images)[0],
            date=next((row["date"] for row in rows if row["date"]), received),
            distance=distance_of(study.images),
            new_device=standing.new_device,
            audit_chance=standing.audit_chance,
            details={"boxes": box_rows(study.images), "warnings": [*self.reader.notices, *standing.warnings]},
            answers=[Answer(**{name: row[name] for name in of_an_answer}, row=row) for row in rows],
        )
