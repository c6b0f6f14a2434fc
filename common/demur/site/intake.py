"""A received study's files, and which of them each bundle is to read."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydicom import Dataset

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case
from demur.imaging.dicom_header import discreetly
from demur.inference.predictor import Refusal
from demur.pacs.headers import NotAnImage, read_header
from demur.pacs.unsuitable import unsuitable_entry
from demur.site.folder import Site
from demur.site.schema import Instance, Study
from demur.site.spool import image_path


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
