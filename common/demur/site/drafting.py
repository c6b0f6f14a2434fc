"""From a batch of studies to their reports, as rows for the ledger and objects for the PACS. Nothing is stored here."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pydicom import Dataset

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case
from demur.imaging.dicom_header import discreetly
from demur.inference.overlay import Overlays
from demur.inference.predictor import RawOutput, Refusal
from demur.inference.reader import Reader, Results
from demur.pacs.objects import DicomObject, ResultObjects
from demur.pacs.sources import NotAnImage, read_header, unsuitable_entry
from demur.pacs.writing import sources_of
from demur.results.wording import StudyAnswers, by_study
from demur.site.commissioning import pack
from demur.site.folder import Site
from demur.site.schema import Answer, Change, Instance, Report, Study
from demur.site.spool import image_path
from demur.site.standing import Standing, Standings
from demur.system.console import SYNTHETIC_NOTICE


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
            cases.append(Case(name, path, patient=study.patient, study=study.uid, uploaded=True))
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
        return cls(study, latest, cases, headers, faults)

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


Record = dict[str, Any]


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
        intakes = {intake.study.uid: intake for intake, _ in routed}
        results = self._read([entry for _, entries in routed for entry in entries])
        rows = _by_study(results.table)
        standings = {uid: self._standing(intakes[uid], own) for uid, own in rows.items()}
        table = results.table.drop(columns="warning", errors="ignore").assign(
            patient=[intakes[uid].study.patient for uid in results.table.study],
            validated=[standings[uid].validated for uid in results.table.study],
        )
        results, boxes = replace(results, table=table), results.boxes.to_dict("records")
        overlays = Overlays(self.reader, results) if self.with_overlays else None
        drafts = []
        for study in by_study(table, results.boxes, self.reader.calibration):
            intake, standing = intakes[study.study], standings[study.study]
            own = [row | {"patient": study.patient, "validated": study.validated} for row in rows[study.study]]
            warnings = [SYNTHETIC_NOTICE] * self.reader.synthetic + list(standing.warnings)
            objects = self._objects(intake, study, results, warnings, overlays)
            details = {"boxes": [box for box in boxes if box["image"] in intake.headers], "warnings": warnings}
            report = self._report(intake, study, own, standing, objects[0], details)
            outputs = [output for output in results.outputs if output.case.study == study.study]
            drafts.append(Draft(intake, report, study.needs_reader, objects, pack(outputs) if outputs else None))
        return drafts

    def _read(self, entries: Sequence[Case | Refusal]) -> Results:
        read: dict[str, list[RawOutput | Refusal]] = {}
        for entry in self.reader.predictor.run([entry for entry in entries if isinstance(entry, Case)], ""):
            if isinstance(entry, Refusal):  # the file's name is a hash, which tells a person nothing
                entry = replace(entry, reason=entry.reason.removeprefix(f"{entry.case.path.name}: "))
            read.setdefault(entry.case.image, []).append(entry)
        return self.reader.results(
            [each for entry in entries for each in (read[entry.image] if isinstance(entry, Case) else [entry])]
        )

    def _standing(self, intake: Intake, rows: Sequence[Record]) -> Standing:
        leading = _leading(rows)
        devices = [leading["device"], *(row["device"] for row in rows if row["gradable"])]
        return self.standings.of(intake.study.patient or intake.study.uid, devices, _distance(leading))

    def _objects(
        self, intake: Intake, study: StudyAnswers, results: Results, warnings: list[str], overlays: Overlays | None
    ) -> list[DicomObject]:
        """The report, and then any overlays."""
        maker = ResultObjects(self.reader, study.validated, warnings)
        sources, earlier = sources_of(intake.headers, results.boxes, self.reader), self.earlier.get(intake.study.id)
        objects = [
            maker.study_report(study, intake.header, sources, (earlier.series_uid, earlier.uid) if earlier else None)
        ]
        if overlays:
            answered = [image for image in study.images if image.answers]
            for number, image in enumerate(answered, start=1):
                objects.append(maker.capture(image, sources[image.image], number, overlays(image.image)))
        return objects

    def _report(
        self,
        intake: Intake,
        study: StudyAnswers,
        rows: Sequence[Record],
        standing: Standing,
        sent: DicomObject,
        details: Record,
    ) -> Report:
        leading = _leading(rows)
        of_an_answer = ("image", "instance", "side", "target", "status", "prediction")
        said = sorted(json.dumps([row[name] for name in of_an_answer]) for row in rows)
        of_the_outcome = ("outcome", "status", "reason", "findings", "priority", "validated", "calibration")
        return Report(
            study_id=intake.study.id,
            change_id=self.change.id,
            bundle=self.change.bundle,
            uid=sent.uid,
            series_uid=sent.series_uid,
            digest=hashlib.sha256(json.dumps([study.patient, said]).encode()).hexdigest(),
            at=time.time(),
            **{name: getattr(study, name) for name in of_the_outcome},
            device=leading["device"],
            date=leading["date"] or time.strftime("%Y-%m-%d", time.localtime(intake.study.first_received)),
            distance=_distance(leading),
            new_device=standing.new_device,
            audit_chance=standing.audit_chance,
            details=details,
            answers=[Answer(**{name: row[name] for name in of_an_answer}, row=row) for row in rows],
        )


def _by_study(table: pd.DataFrame) -> dict[str, list[Record]]:
    """The rows as JSON has them, with null for what is missing."""
    studies: dict[str, list[Record]] = {}
    for row in json.loads(
        table.drop(columns="warning", errors="ignore").to_json(orient="records", double_precision=15)
    ):
        studies.setdefault(row["study"], []).append(row)
    return studies


def _leading(rows: Sequence[Record]) -> Record:
    """The row that stands for its study in the monitor."""
    return next((row for row in rows if row["gradable"]), rows[0])


def _distance(row: Record) -> float | None:
    return row["u_distance"] if row["gradable"] else None
