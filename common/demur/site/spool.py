"""The images on the disk: storing each safely, finding it again, and deleting it when its time is up."""

import hashlib
import hmac
import io
import os
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import UID
from sqlalchemy import select, update

from demur.imaging.dicom_header import discreetly, header_of, text
from demur.site.folder import Site
from demur.site.schema import Delivery, Instance, Report, Study
from demur.system.console import count, say
from demur.system.files import remove_partial_files, write_bytes

MEGABYTE = 1_000_000
DAY = 86_400
_LOCKS = 32
_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_SHOWN = ("AccessionNumber", "PatientName", "StudyDescription")


class NoRoom(Exception):
    """The object may be sent again when there is room. The message says why not now."""


class NotUnderstood(Exception):
    """The object cannot be filed in a study. The message says why."""


@dataclass(frozen=True)
class _Arrival:
    """What the ledger keeps of an object's header."""

    study: str
    series: str
    uid: str
    sop_class: str
    accession: str
    patient_name: str
    description: str
    patient: str
    is_own_result: bool
    is_image: bool
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> "_Arrival":
        wanted = [*_UIDS, *_SHOWN, "PatientID", "Manufacturer", "Rows"]
        try:
            with discreetly():
                dataset = dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=wanted)
                texts, header = {name: text(dataset, name) for name in (*_UIDS, *_SHOWN)}, header_of(dataset)
                is_image = "Rows" in dataset or "Image Storage" in UID(texts["SOPClassUID"]).name
        except Exception as error:  # a parser raises every kind of error on a damaged file
            raise NotUnderstood("its header is damaged") from error
        if faulty := [name for name in _UIDS if not texts[name] or "\\" in texts[name]]:
            raise NotUnderstood(f"it has no single {faulty[0]}")
        study, series, uid, sop_class, accession, name, description = texts.values()
        facts = header.patient, header.is_own_result, is_image, hashlib.sha256(content).hexdigest()
        return cls(study, series, uid, sop_class, accession, name, description, *facts)


def image_path(site: Site, study_uid: str, instance_uid: str) -> Path:
    """Named by hashes, since a UID from the network is no safe name for a file."""
    return _study_folder(site, study_uid) / f"{_short_hash(instance_uid)}.dcm"


class Spool:
    """Only the running site has one, so its locks need hold only between threads."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._secret = site.secret
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def store(self, content: bytes, caller: str) -> None:
        """When this returns, the object and its entry in the ledger would both outlast a power cut."""
        arrival = _Arrival.of(content)
        if arrival.is_own_result:  # a PACS that forwards everything would otherwise make a loop
            return
        path = image_path(self.site, arrival.study, arrival.uid)
        with self._lock(arrival.study):
            if not path.exists():
                self._check_room(path.parent, len(content))
            _write_durably(path, content)
            self._enter(arrival, caller)

    def recover(self) -> None:
        """Enter the files that the ledger lacks, as after a kill between the two, or a restore from a backup."""
        images = self.site.root / "images"
        remove_partial_files(images)
        with self.site.ledger.reading() as session:
            kept = session.execute(select(Study.uid, Instance.uid).join(Instance).where(Study.images_kept))
            known = {image_path(self.site, study, instance) for study, instance in kept}
        strays = sorted(set(images.glob("*/*/*.dcm")) - known, key=os.path.getmtime)
        for path in strays:
            try:
                self._enter(_Arrival.of(path.read_bytes()), "")
            except NotUnderstood as error:
                say(f"{path} was left as it is: {error}")
        if strays:
            say(f"Entered {count(len(strays), 'image')} that the ledger lacked")

    def delete_expired(self, most: int = 200) -> int:
        """Delete the images and the patient's name of studies whose time is up; return how many studies."""
        settings, ledger = self.site.settings, self.site.ledger
        expired = Study.images_kept & ~Study.waiting
        expired &= Study.last_received < time.time() - settings.storage.keep_images_days * DAY
        with ledger.reading() as session:
            studies = session.execute(select(Study.id, Study.uid).where(expired).limit(most)).all()
        for number, uid in studies:
            with self._lock(uid), ledger.writing() as session:
                if not (study := session.scalar(select(Study).where(expired, Study.id == number))):
                    continue  # an image has come since
                if (folder := _study_folder(self.site, uid)).exists():
                    shutil.rmtree(folder)
                study.images_kept, study.patient_name = False, ""
                if settings.results.send_to is None:  # these name the patient too, and have nowhere to go
                    own = Delivery.report_id.in_(select(Report.id).where(Report.study_id == number))
                    session.execute(update(Delivery).where(own).values(content=None, due=None))
        return len(studies)

    def _lock(self, study_uid: str) -> threading.Lock:
        return self._locks[hash(study_uid) % _LOCKS]

    def _check_room(self, folder: Path, size: int) -> None:
        settings = self.site.settings
        if shutil.disk_usage(self.site.root).free - size < settings.storage.least_free_megabytes * MEGABYTE:
            raise NoRoom(f"the disk has under {settings.storage.least_free_megabytes:,} MB free")
        if folder.is_dir() and len(list(folder.iterdir())) >= settings.node.most_study_images:
            raise NoRoom(f"its study has {settings.node.most_study_images:,} objects already")

    def _enter(self, arrival: _Arrival, caller: str) -> None:
        now = time.time()
        with self.site.ledger.writing() as session:
            study = session.scalar(select(Study).where(Study.uid == arrival.study))
            is_new = study is None
            if study is None:
                study = Study(uid=arrival.study, first_received=now, draw=self._draw(arrival.study), arrivals=0)
            instance = next((known for known in study.instances if known.uid == arrival.uid), None)
            if instance is None:
                study.instances.append(instance := Instance(uid=arrival.uid, sha256=""))
            has_changed = instance.sha256 != arrival.sha256
            if has_changed:  # other bytes under a known UID are a repair, or a corrected name
                instance.sha256, instance.is_image = arrival.sha256, arrival.is_image
                instance.series_uid, instance.sop_class = arrival.series, arrival.sop_class
                instance.caller, instance.received = caller, now
            if arrival.is_image or is_new:  # a later report or key image of the study changes nothing
                study.accession, study.patient = arrival.accession, arrival.patient
                study.patient_name, study.description = arrival.patient_name, arrival.description
                if has_changed:
                    study.waiting, study.attempts, study.arrivals = True, 0, study.arrivals + 1
            study.last_received, study.images_kept = now, True
            session.add(study)

    def _draw(self, study_uid: str) -> float:
        """Nobody without the key can tell or choose which studies are audited."""
        digest = hmac.digest(self._secret, b"audit " + study_uid.encode(errors="replace"), "sha256")
        return int.from_bytes(digest[:6], "big") / 2**48


def _study_folder(site: Site, study_uid: str) -> Path:
    name = _short_hash(study_uid)
    return site.root / "images" / name[:2] / name


def _short_hash(uid: str) -> str:
    return hashlib.sha256(uid.encode(errors="replace")).hexdigest()[:24]


def _write_durably(path: Path, content: bytes) -> None:
    """A file's name is safe only once its folder is synced too, and a new folder's once its parent is."""
    new_folders = [folder for folder in path.parents if not folder.exists()]
    write_bytes(path, content)
    if os.name != "posix":
        return
    for folder in (path.parent, *(new.parent for new in new_folders)):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
