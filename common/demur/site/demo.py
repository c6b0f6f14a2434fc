"""`demur site demo`: a bundle's whole life at a site, played over DICOM with synthetic knees, in a few minutes."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import count as counting
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pynetdicom import build_context, evt
from sqlalchemy import func, select

from demur.bundle.folder import Bundle
from demur.pacs.content_items import derived_uid
from demur.site.audits import review
from demur.site.commissioning import commission
from demur.site.folder import Site, create_site, latest_change
from demur.site.node import new_entity, send_without_delay
from demur.site.schema import Report, State, Study
from demur.site.service import Service
from demur.site.status import status_of
from demur.site.worklist import BLIND, asked, question_of, reads_of, save_read
from demur.synthetic import SYNTHETIC_MARK
from demur.synthetic.knees import draw_knee
from demur.system.console import logger, say
from demur.system.errors import DemurError
from demur.system.files import write_text
from demur.uncertainty.statement import statement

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


_SETTINGS = {"node": {"port": 0, "quiet_seconds": 0}, "audit": {"share": 0.3, "reads_to_commission": 150}}
_GRADE_SHARES = (0.35, 0.15, 0.15, 0.2, 0.15)
_STUDIES_A_DAY = 15
_LIVE_DAYS, _MOST_DAYS_A_STAGE = 4, 30
_GRADES_HIDDEN = 2


def demo_site(folder: Path | None, bundle: Bundle, page: Mapping[str, Any]) -> Site:
    if [target.classes for target in bundle.targets] != [5]:
        raise DemurError(
            f"the demo plays knees, so it needs a bundle of five grades such as knee_kl, not {bundle.name}"
        )
    site = create_site(folder, [bundle], _SETTINGS | {"page": page})
    write_text(site.root / SYNTHETIC_MARK, "This site's images were drawn by a program. They show no patient.\n")
    return site


def play_demo(service: Service) -> None:
    """The log's line for each study is left out meanwhile, since it would bury the story."""
    logger.addFilter(_is_not_of_one_study)
    try:
        _play(Player(service, "the demo's script"))
    finally:
        logger.removeFilter(_is_not_of_one_study)


def _play(player: Player) -> None:
    site, knees = player.site, _Knees(Bundle(player.site.root / player.site.bundles[player.bundle]).targets[0].name)
    say(
        f"\nThe site is in {site.root}. Its knees are synthetic: they show how it works, not how accurate it is.\n"
        "\n1. SHADOW. Every study is read blind. Here a script reads them, with each knee's true grade."
    )
    for _ in range(_MOST_DAYS_A_STAGE // 2):
        player.play([*knees.day(), *knees.day()])
        [status] = status_of(site).bundles
        say(f"   {status.next_step}")
        if not status.reads_needed:
            break

    say("\n2. COMMISSIONING. The model is adapted to these reads, and certified on them.")
    calibration, record = commission(site, player.bundle, "Demo", {})
    say("\n".join(f"   {line}" for line in [*statement(calibration), f"The record is {record}"]))

    say(
        f"\n3. LIVE. People read what the model is unsure of, and {site.settings.audit.share:.0%} of all studies blind."
    )
    for _ in range(_LIVE_DAYS):
        player.play(knees.day())
    _say_audits(site)

    say("\n4. A FAULT. A new way of positioning hides the narrowing of the joint. The images look as usual.")
    for _ in range(_MOST_DAYS_A_STAGE):
        player.play(knees.day(_GRADES_HIDDEN), read=False)
        player.read_worklist(only_blind=True)
        _say_audits(site)
        if player.state == "suspended":
            break
    else:
        raise DemurError("no alarm was raised; this bundle accepts too few of the synthetic knees for the demo")

    player.play(knees.day()[:5], read=False)
    say("\n5. SUSPENDED. Results are void, and people read every study again. The worklist is now yours to try.")


class _Knees:
    """Synthetic patients, day by day. The first day lies in the past, so that the charts end about today."""

    def __init__(self, target: str) -> None:
        self.target, self.rng = target, np.random.default_rng(0)
        self.numbers: Iterator[int] = counting(1)
        self.today = date.today() - timedelta(days=22)

    def day(self, grades_hidden: int = 0) -> list[Scene]:
        self.today += timedelta(days=1)
        return [self._scene(number, grades_hidden) for number in islice(self.numbers, _STUDIES_A_DAY)]

    def _scene(self, number: int, grades_hidden: int) -> Scene:
        shown, side = int(self.rng.choice(5, p=_GRADE_SHARES)), str(self.rng.choice(["L", "R"]))
        pixels = draw_knee(shown + self.rng.normal(0, 0.3), side, self.rng, 224)
        labels = {self.target: min(shown + grades_hidden, 4)}
        return Scene(
            f"A{number:04}", pixels, labels, self.today, f"SYNTHETIC-{number:04}", side, f"Room {1 + number % 2}"
        )


def _say_audits(site: Site) -> None:
    watch = status_of(site).bundles[0].watches[0]
    say(f"   {watch.faults} of {watch.audits} audits wrong; sum {watch.sum:.1f}, alarm at {watch.threshold:.1f}")


def _is_not_of_one_study(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Study ")
