"""Plays labelled pictures into a running site over DICOM, and reads its worklist from their labels."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pynetdicom import build_context, evt
from sqlalchemy import func, select

from demur.pacs.uids import derived_uid
from demur.site.audits import review
from demur.site.node import new_entity, send_without_delay
from demur.site.reads import BLIND, asked, question_of, reads_of
from demur.site.schema import Report, State, Study
from demur.site.service import Service
from demur.site.states import latest_change
from demur.site.worklist import save_read
from demur.system.errors import DemurError

_SECONDS_FOR_A_REPORT = 600


@dataclass(frozen=True)
class Scene:
    """A study of one radiograph, with its true class for each target. `name` becomes its accession number."""

    name: str
    pixels: np.ndarray
    labels: Mapping[str, int]
    day: date
    patient: str = ""
    side: str = ""
    device: str = ""

    def dataset(self) -> Dataset:
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.SOPClassUID, image.Modality = uid.ComputedRadiographyImageStorage, "CR"
        image.set_pixel_data(np.ascontiguousarray(self.pixels), "MONOCHROME2", 8 * self.pixels.itemsize)
        uids = (derived_uid("scene", self.name, level) for level in range(3))
        image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID = uids
        image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
        image.AccessionNumber, image.PatientID = self.name, self.patient or self.name
        image.StudyDate, image.ImageLaterality, image.Manufacturer = f"{self.day:%Y%m%d}", self.side, self.device
        return image


class Player:
    """The scanner and the reader of a site that has one bundle. The reader is never wrong."""

    def __init__(self, service: Service, reader: str) -> None:
        self.service, self.site, self.reader = service, service.site, reader
        self.bundle = self.site.chosen(None)
        self.truth: dict[str, Mapping[str, int]] = {}
        self.entity = new_entity("PLAYER")

    @property
    def state(self) -> State:
        with self.site.ledger.reading() as session:
            return latest_change(session, self.bundle).state

    def play(self, scenes: Sequence[Scene], read: bool = True) -> None:
        """Send these studies and wait for their reports. Then `read` the worklist."""
        self.truth |= {scene.name: scene.labels for scene in scenes}
        self.send(scene.dataset() for scene in scenes)
        self.wait_for_reports()
        if read:
            self.read_worklist()

    def send(self, images: Iterable[Dataset]) -> None:
        context = build_context(uid.ComputedRadiographyImageStorage, uid.ExplicitVRLittleEndian)
        handlers: list = [(evt.EVT_CONN_OPEN, send_without_delay)]
        association = self.entity.associate(
            "127.0.0.1", self.service.dicom_port, [context], self.site.settings.node.title, evt_handlers=handlers
        )
        try:
            for image in images:
                if not association.is_established or association.send_c_store(image).get("Status") != 0:
                    raise DemurError("the site did not take an image; its log says why")
        finally:
            association.release()

    def wait_for_reports(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_REPORT
        while time.monotonic() < deadline:
            with self.site.ledger.reading() as session:
                if not session.scalar(select(func.count()).where(Study.waiting)):
                    return
            time.sleep(0.05)
        raise DemurError("the site has stopped reporting; its log says why")

    def read_worklist(self, only_blind: bool = False) -> None:
        """When this returns, the monitor has seen the reads."""
        with self.site.ledger.reading() as session:
            reports = session.scalars(select(Report).where(Report.to_read.is_(True)).order_by(Report.id)).all()
            reports = [report for report in reports if report.shown_as == BLIND or not only_blind]
            reads = [
                (
                    report.id,
                    {question_of(each): self.truth[report.study.accession].get(each.target) for each in asked(report)},
                    len(reads_of(session, report.study_id, report.bundle)),
                )
                for report in reports
            ]
        for number, labels, seen in reads:
            save_read(self.site, number, labels, self.reader, seen)
        if any(report.drawn for report in reports):
            review(self.site, self.bundle)
