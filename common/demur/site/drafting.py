"""From received studies to their reports, as rows for the ledger and objects for the PACS. Nothing is stored here."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from pydicom import Dataset
from sqlalchemy.orm import Session

from demur.anatomy.regions import Framing
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.imaging.dicom_header import discreetly, header_of, text
from demur.inference import load_reader
from demur.inference.answers import image_results
from demur.inference.overlay import Overlays
from demur.inference.predictor import RawOutput, Refusal
from demur.inference.reader import Reader, Results
from demur.pacs.content_items import derived_uid
from demur.pacs.objects import Author, DicomObject, ResultObjects, Succession
from demur.pacs.sources import (
    NotAnImage,
    has_other_number,
    identity_of,
    names_another_person,
    read_header,
    unsuitable_entry,
)
from demur.pacs.writing import sources_of
from demur.results.context import Context
from demur.results.record import Answer as AnswerResult
from demur.results.record import ImageResult, RegionResult, StudyResult, Validity, devices_of, studies_of
from demur.results.table import answer_rows, box_rows
from demur.results.wording import VOID
from demur.site.commissioning import pack
from demur.site.folder import Site, calibration_of
from demur.site.products import Shown, outputs_of, standing_answers
from demur.site.records import drawn_on, images_in, page_of
from demur.site.schema import Answer, Change, Instance, Report, Study
from demur.site.settings import Product
from demur.site.spool import facts_of, filing_header, image_path
from demur.site.standing import Standing, Standings, distance_of
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFERRED, REFUSED

WITHDRAWN = "the PACS has withdrawn its images, so no earlier result of this study stands"
_REFILED = "it has been moved to another patient, so no earlier result under this one stands"
_DELETED = "it was deleted when its time was up; send the whole study again"
_ANOTHER_PERSON = "it names another patient than the study's latest image does"
_READ_BEFORE = "one of its images was read under an earlier calibration, and has been deleted since"


@dataclass(frozen=True)
class Intake:
    """A study's images that have not been withdrawn, each by its path in the site's folder.

    Args:
        header: gives the patient and the study, as the latest image has them.
        faults: why an image cannot be read, as far as that is known before it is decoded.
        unsuited: those of them that do not count against the study, such as a document.
    """

    study: Study
    header: Dataset
    cases: list[Case]
    headers: Mapping[str, Dataset]
    faults: Mapping[str, str]
    unsuited: Collection[str]

    @classmethod
    def of(cls, site: Site, study: Study, fault: str = "") -> "Intake":
        """With a `fault`, no file is opened, and every image has it."""
        images = sorted((each for each in study.instances if each.is_image), key=lambda i: (i.arrival, i.received))
        standing = [each for each in images if not each.withdrawn]
        chosen = [each for each in standing if not each.passed_over] or standing or images[:1] or study.instances[:1]
        paths, headers, faults, unsuited, before = {}, {}, {}, set(), filing_header(study)
        for instance in chosen:
            path = image_path(site, study.uid, instance.uid, instance.variant)
            name = path.relative_to(site.root).as_posix()
            paths[name] = path
            if instance.withdrawn or instance.passed_over:
                faults[name] = WITHDRAWN if instance.withdrawn else instance.passed_over
            elif fault or not path.is_file():
                faults[name] = fault or _DELETED
            else:
                try:
                    headers[name] = read_header(path)
                except NotAnImage as error:
                    faults[name] = str(error)
            if instance.withdrawn or instance.passed_over or not instance.is_image:
                unsuited.add(name)
            if name in faults and instance.is_image and not instance.withdrawn:
                headers[name] = _from_ledger(before, instance)

        latest = next((headers[name] for name in reversed(headers) if name not in faults), before)
        for name, header in headers.items():
            has_no_number = name not in faults and text(header, "PatientID") != text(latest, "PatientID")
            if faults.get(name) in (None, _DELETED) and (has_no_number or names_another_person(header, latest)):
                faults[name] = _ANOTHER_PERSON
        # All are given one patient, or an image that names another would be a study of its own.
        patient = facts_of(latest)["patient"] or text(latest, "PatientID")
        cases = [Case(name, path, patient=patient, study=study.uid, uploaded=True) for name, path in paths.items()]
        return cls(study, latest, cases, headers, faults, unsuited)

    @property
    def is_withdrawn(self) -> bool:
        return WITHDRAWN in self.faults.values()

    def sorted_for(self, suitability: Suitability) -> list[Case | Refusal]:
        """For each image, a case to read or else why not."""
        entries: list[Case | Refusal] = []
        for case in self.cases:
            if case.image in self.faults:
                entries.append(Refusal(case, self.faults[case.image], suits=case.image not in self.unsuited))
            else:
                entries.append(unsuitable_entry(case, self.headers[case.image], suitability) or case)
        return entries


def _from_ledger(filed_under: Dataset, instance: Instance) -> Dataset:
    """Enough of a header to refer to an image by, if its own cannot be had."""
    header = Dataset()
    with discreetly():
        header.update({element.tag: element for element in filed_under})
        header.SeriesInstanceUID, header.SOPInstanceUID = instance.series_uid, instance.uid
        header.SOPClassUID = instance.sop_class
    return header


Routed = Sequence[tuple[Intake, Sequence[Case | Refusal]]]


def routes(
    intake: Intake, suitabilities: Mapping[str, Suitability], reported: Collection[str]
) -> dict[str, list[Case | Refusal]]:
    """The study's entries for each bundle that one of its images suits, or that has `reported` on it before.

    A study that suits none goes to the first, whose report then says so. Silence would look like an outage.
    """
    every = {name: intake.sorted_for(suitability) for name, suitability in suitabilities.items()}
    suited = {name: own for name, own in every.items() if name in reported or any(isinstance(e, Case) for e in own)}
    return suited or dict([next(iter(every.items()))])


@dataclass(frozen=True)
class Model:
    """What answers for a bundle in one state: its `reader`, or else the `product` whose results are in the ledger."""

    author: Author
    suitability: Suitability
    calibration: Calibration
    reader: Reader | None
    product: Product | None

    @classmethod
    def of(cls, site: Site, change: Change) -> "Model":
        bundle, calibration = Bundle(site.root / change.folder), calibration_of(site.root, change)
        product = site.product(change.bundle)
        reader = None if product else load_reader(bundle.root, site.settings.device)
        return cls(Author.of(bundle), Suitability.of(bundle), calibration, reader, product)

    def read(self, session: Session, routed: Routed) -> Results:
        """The network takes all the studies' images at once, which changes no answer."""
        if self.reader:
            entries = [entry for _, own in routed for entry in own]
            # A file's name is a hash, which tells a person nothing.
            return self.reader.run(entries, "", validity=_not_judged_yet, for_adapting=True, name_files=False)
        assert self.product is not None
        found: list[RawOutput | Refusal] = []
        for intake, own in routed:
            suited = [(each, intake.headers[each.image]) for each in own if isinstance(each, Case)]
            with discreetly():
                shown = [Shown(case, text(header, "SOPInstanceUID"), header_of(header)) for case, header in suited]
            found += outputs_of(self.product, shown, standing_answers(session, self.product, intake.study))
            found += [each for each in own if isinstance(each, Refusal)]
        images = image_results(found, self.calibration, cast(Framing, None))  # only boxes need one
        images = [replace(each, regions=tuple(replace(own, view=None) for own in each.regions)) for each in images]
        return Results(
            [], images, Context(self.author.name), outputs=[each for each in found if isinstance(each, RawOutput)]
        )


@dataclass(frozen=True)
class Draft:
    """A report that does not yet know of the study's reads, nor of its place on the worklist.

    Args:
        retracts: whether what the earlier reports say is now known to be false, or of another patient.
        is_refiled: whether the study now has another patient or accession number, or an image another side.
        farewell: the report that takes the earlier ones back from the patient whom they were filed under.
    """

    intake: Intake
    report: Report
    needs_reader: bool
    objects: list[DicomObject]
    outputs: bytes | None
    retracts: bool
    is_refiled: bool
    farewell: DicomObject | None
    maker: ResultObjects


def succession(
    earlier: Report | None, study: Study, bundle: str, retracts: bool, after: Sequence[str] = ()
) -> Succession:
    """The place of the next report. It names every earlier one if it `retracts`, since some may then not be sent.

    Args:
        after: the UIDs of reports that come between the two.
    """
    if earlier is None:  # a restored ledger may have forgotten one, so the series does not depend on the report
        return Succession(derived_uid("series", study.uid, bundle))
    before = [*after, earlier.uid, *earlier.details.get("predecessors", [])]
    return Succession(earlier.series_uid, len(before) + 1, before if retracts else before[:1])


@dataclass(frozen=True)
class Drafter:
    """One bundle in one state.

    Args:
        earlier: the current report of each study that has one, by the study's id.
        kinds: those of the objects that some destination wants.
    """

    site: Site
    model: Model
    change: Change
    standings: Standings
    earlier: Mapping[int, Report]
    kinds: Collection[str]

    def drafts(self, routed: Routed) -> list[Draft]:
        results = self.model.read(self.standings.session, routed)
        kept = {image.name: image for intake, _ in routed for image in self._read_before(intake)}
        images = [kept.get(image.name, image) for image in results.images]
        studies, reader = studies_of(images, self.model.calibration, self.standings), self.model.reader
        overlays = (
            Overlays(reader.predictor, replace(results, studies=studies))
            if reader and "overlay" in self.kinds
            else None
        )
        return [
            self._draft(intake, study, [each for each in results.outputs if each.case.study == study.study], overlays)
            for (intake, _), study in zip(routed, studies, strict=True)
        ]

    def _read_before(self, intake: Intake) -> list[ImageResult]:
        """What the earlier report found on the images that have been deleted since. A late one must not undo it."""
        earlier, calibration = self.earlier.get(intake.study.id), self.model.calibration
        if earlier is None or _DELETED not in intake.faults.values():
            return []
        answers = [answer for answer in earlier.answers if intake.faults.get(answer.image) == _DELETED]
        if {answer.target for answer in answers} != {target.name for target in calibration.questions}:
            return []
        images = [replace(image, patient=intake.cases[0].patient) for image in images_in(earlier, answers, calibration)]
        if earlier.calibration == calibration.identifier:
            return images
        return [replace(image, regions=tuple(map(_outside_the_promise, image.regions))) for image in images]

    def _draft(
        self, intake: Intake, study: StudyResult, outputs: Sequence[RawOutput], overlays: Overlays | None
    ) -> Draft:
        earlier, before = self.earlier.get(intake.study.id), filing_header(intake.study)
        has_moved = earlier is not None and has_other_number(before, intake.header)
        is_refiled = has_moved or (earlier is not None and _is_relabelled(earlier, before, intake.header, study))
        has_lost_an_image = earlier is not None and any(
            a.image not in intake.headers and a.status != REFUSED for a in earlier.answers
        )
        retracts = is_refiled or has_lost_an_image or bool(earlier and earlier.to_void)

        farewell = self._farewell(intake, earlier, before, study) if earlier and has_moved else None
        between = [farewell.uid] if farewell else []
        place = succession(earlier, intake.study, self.change.bundle, retracts, between)
        maker, sources = ResultObjects(self.model.author, study), sources_of(study.images, intake.headers)
        objects = [maker.study_report(intake.header, sources, place, "withdrawn" * intake.is_withdrawn)]
        if "pdf" in self.kinds and (pdf := self._page(intake, study)):
            objects.append(maker.page(intake.header, objects[0], place, pdf))
        if overlays:
            drawn = [image for image in study.images if not image.refusal and image.name not in intake.faults]
            objects += [
                maker.capture(each, sources[each.name], n, overlays(each.name)) for n, each in enumerate(drawn, 1)
            ]

        predecessors = [*between, earlier.uid, *earlier.details.get("predecessors", [])] if earlier else []
        report = self._report(intake, study, objects[0], predecessors)
        needs_reader, packed = study.needs_reader and not intake.is_withdrawn, pack(outputs) if outputs else None
        return Draft(intake, report, needs_reader, objects, packed, retracts, is_refiled, farewell, maker)

    def _page(self, intake: Intake, study: StudyResult) -> bytes | None:
        """Under the name and numbers of its header, which the ledger takes only when the report is filed."""
        row = Study(id=intake.study.id, **facts_of(intake.header))
        return page_of(self.standings.session, self.site, self.change.bundle, self.model.author, row, study)

    def _farewell(self, intake: Intake, earlier: Report, before: Dataset, study: StudyResult) -> DicomObject:
        """A PACS that files by patient would never show the new report beside the old one."""
        answers = tuple(AnswerResult(target, REFUSED, _REFILED) for target in study.calibration.questions)
        nothing = ImageResult("", (RegionResult(0, "", answers, suits=False, gradable=False),))
        maker = ResultObjects(self.model.author, StudyResult.of([nothing], study.calibration, Validity(VOID)))
        return maker.study_report(before, {}, succession(earlier, intake.study, self.change.bundle, True), "withdrawn")

    def _report(self, intake: Intake, study: StudyResult, sent: DicomObject, predecessors: list[str]) -> Report:
        standing, rows = study.validity, [row for image in study.images for row in answer_rows(image, study)]
        assert isinstance(standing, Standing)
        of_an_answer = ("image", "instance", "side", "target", "status", "prediction")
        # A further image that does not suit, such as another program's capture, is no reason for another report.
        said = sorted(json.dumps([row[name] for name in of_an_answer]) for row in rows if row["suits"])
        received = time.strftime("%Y-%m-%d", time.localtime(intake.study.first_received))
        warnings = [*self.model.author.notices, *standing.warnings]
        return Report(
            study_id=intake.study.id,
            change_id=self.change.id,
            bundle=self.change.bundle,
            uid=sent.uid,
            series_uid=sent.series_uid,
            digest=hashlib.sha256(
                json.dumps([identity_of(intake.header), study.by_thresholds, said]).encode()
            ).hexdigest(),
            at=time.time(),
            **study.decision._asdict(),
            threshold_outcome=study.by_thresholds.outcome,
            threshold_status=study.by_thresholds.status,
            findings=study.words.findings,
            priority=study.priority,
            validated=study.validated,
            calibration=study.calibration.identifier,
            device=devices_of(study.images)[0],
            date=next((row["date"] for row in rows if row.get("date")), received),
            distance=distance_of(study.images),
            new_device=standing.new_device,
            audit_chance=standing.audit_chance,
            details={
                "boxes": box_rows(study.images),
                "warnings": warnings,
                "predecessors": predecessors,
                "regions": drawn_on(study.images),
            },
            answers=[Answer(**{name: row[name] for name in of_an_answer}, row=row) for row in rows],
        )


def _is_relabelled(earlier: Report, before: Dataset, header: Dataset, study: StudyResult) -> bool:
    """Whether its accession number has been corrected, or the side of one of its images."""
    sides = {(answer.image, answer.instance): answer.side for answer in earlier.answers if answer.status != REFUSED}
    now = [((each.name, own.instance), own.side) for each in study.images if not each.refusal for own in each.regions]
    has_other_side = any(sides.get(place, side) != side for place, side in now)
    return has_other_side or text(before, "AccessionNumber") != text(header, "AccessionNumber")


def _outside_the_promise(region: RegionResult) -> RegionResult:
    if not region.gradable:
        return region
    answers = tuple(replace(answer, status=REFERRED, reason=_READ_BEFORE) for answer in region.answers)
    return replace(region, answers=answers, in_distribution=False, distance=None)


def _not_judged_yet(studies: Sequence[Sequence[ImageResult]]) -> list[Validity]:
    """The site's rule keeps a window of patients, so it is applied once, when the studies are whole."""
    return [Validity(VOID)] * len(studies)
