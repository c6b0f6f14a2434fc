"""What a PACS sends: storing each object safely, withdrawing what it takes back, and deleting what has had its time."""

import hashlib
import hmac
import io
import os
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian
from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session, joinedload

from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.imaging import Header, UnreadableImage, read_image
from demur.imaging.dicom_header import discreetly, header_of, issuer_of, text
from demur.imaging.memory import InMemory
from demur.imaging.picture import MANUFACTURER
from demur.imaging.rejections import rejected_by
from demur.pacs.sources import NotAnImage, has_other_number, pack_filing, read_header, unpack_filing
from demur.site.folder import Site
from demur.site.ledger import forget_in_copy
from demur.site.products import answers_in_report
from demur.site.schema import Answer, Delivery, Instance, Report, Study
from demur.system.console import count, say
from demur.system.files import write_bytes
from demur.uncertainty.decision import REFUSED

MEGABYTE = 1_000_000
DAY = 86_400

_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_LONGEST_UID = 256  # DICOM allows 64 characters, and a database's index some more
_SECONDS_TO_WRITE_A_FILE = 600


class NoRoom(Exception):
    """The object may be sent again when there is room. The message says why not now."""


class NotUnderstood(Exception):
    """The object will never be taken, however often it is sent. The message says why."""


@dataclass(frozen=True)
class _Arrival:
    """An object, and what the ledger files it by."""

    study: str
    series: str
    uid: str
    sop_class: str
    header: Dataset
    content: bytes
    sha256: str

    @classmethod
    def of(cls, content: bytes, megabytes: int) -> "_Arrival":
        try:
            with discreetly():
                is_too_large = _inflates_beyond(content, megabytes * MEGABYTE)
                header = Dataset() if is_too_large else dcmread(io.BytesIO(content), stop_before_pixels=True)
                uids = [text(header, name) for name in _UIDS]
        except Exception as error:  # a parser raises every kind of error on a damaged file
            raise NotUnderstood("its header is damaged") from error
        if is_too_large:
            raise NotUnderstood(f"it would inflate to more than {megabytes:,} MB")
        for name, uid in zip(_UIDS, uids, strict=True):
            if not 0 < len(uid) <= _LONGEST_UID or "\\" in uid or not uid.isprintable():
                raise NotUnderstood(f"it has no single {name}")
        study, series, uid, sop_class = uids
        return cls(study, series, uid, sop_class, header, content, hashlib.sha256(content).hexdigest())

    @property
    def is_image(self) -> bool:
        return "Rows" in self.header or "Image Storage" in UID(self.sop_class).name


def _inflates_beyond(content: bytes, limit: int) -> bool:
    """pydicom would inflate a deflated object whole. Here no more than a megabyte of it is held at once."""
    file = io.BytesIO(content)
    read_preamble(file, force=False)
    about_the_file = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if about_the_file.get("TransferSyntaxUID") != DeflatedExplicitVRLittleEndian:
        return False
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while size <= limit and not inflater.eof and (packed := inflater.unconsumed_tail or file.read(2**16)):
        size += len(inflater.decompress(packed, MEGABYTE))
    return size > limit


def image_path(site: Site, study_uid: str, instance_uid: str, variant: int = 0) -> Path:
    """Named by hashes, since a UID from the network is no safe name for a file."""
    return _study_folder(site, study_uid) / f"{_short_hash(instance_uid)}{f'-{variant}' if variant else ''}.dcm"


def filing_header(study: Study) -> Dataset:
    """The patient and the study as its latest report has them. Once its images are deleted, that lacks the name."""
    if study.filed_under:
        return unpack_filing(study.filed_under)
    header = Dataset()
    with discreetly():
        header.StudyInstanceUID, header.AccessionNumber = study.uid, study.accession
        header.PatientID, header.PatientName = study.patient, study.patient_name
        if study.issuer:
            header.IssuerOfPatientID = study.issuer
    return header


def facts_of(header: Dataset) -> dict[str, str]:
    """The columns of a study that its header gives."""
    named = {"accession": "AccessionNumber", "patient_name": "PatientName", "description": "StudyDescription"}
    with discreetly():
        facts = {column: text(header, keyword) for column, keyword in named.items()}
        number = Dataset()
        number.PatientID = text(header, "PatientID")
        facts |= {"patient": header_of(number).patient, "issuer": issuer_of(header)}
    return {column: value.replace("\0", "")[:_LONGEST_UID] for column, value in facts.items()}


def stray_files(site: Site) -> list[Path]:
    """Those that the ledger lacks, as after a kill between the two, or a restore from a backup. The oldest first."""
    files = set(site.root.glob("images/*/*/*.dcm"))
    with site.ledger.reading() as session:
        kept = select(Study.uid, Instance.uid, Instance.variant).join(Instance)
        known = {image_path(site, *row) for row in session.execute(kept.where(Study.images_kept, ~Instance.withdrawn))}
    return sorted(filter(Path.exists, files - known), key=os.path.getmtime)


def is_past_its_time(site: Site) -> ColumnElement[bool]:
    """Of a study whose images are still kept."""
    return Study.images_kept & (Study.last_received < time.time() - site.settings.storage.keep_images_days * DAY)


def is_unread() -> ColumnElement[bool]:
    """Of a study: whether it is on the worklist, with something to answer."""
    return Study.id.in_(select(Report.study_id).where(Report.to_read, Report.answers.any(Answer.status != REFUSED)))


class Spool:
    """Whoever touches a study's files holds its name in the ledger, so that several nodes can share the folder."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._secret = site.secret
        rules = [Suitability.of(Bundle(site.root / folder)).values for folder in site.bundles.values()]
        self._modalities = [Suitability({key: own[key] for key in own.keys() & {"Modality"}}) for own in rules]

    def store(self, content: bytes, caller: str) -> tuple[str, str]:
        """Return its class and its UID, when the object and its entry in the ledger would both outlast a power cut."""
        arrival = _Arrival.of(content, self.site.settings.node.most_image_megabytes)
        with discreetly():
            # A PACS that forwards everything would otherwise make a loop.
            if text(arrival.header, "Manufacturer").upper() != MANUFACTURER.upper():
                with self.site.ledger.holding(arrival.study):
                    withdrawn = self._take(arrival, caller)
                self._delete(withdrawn)
        return arrival.sop_class, arrival.uid

    def recover(self) -> None:
        """Enter the files that the ledger lacks."""
        for partial in self.site.root.glob("images/*/*/.*.partial"):
            with suppress(FileNotFoundError):  # another node may be writing it
                if time.time() - partial.stat().st_mtime > _SECONDS_TO_WRITE_A_FILE:
                    partial.unlink()
        strays = stray_files(self.site)
        for path in strays:
            try:
                arrival = _Arrival.of(path.read_bytes(), self.site.settings.node.most_image_megabytes)
                with discreetly(), self.site.ledger.holding(arrival.study):
                    withdrawn = self._enter(arrival, int(path.stem.partition("-")[2] or 0), "")
                self._delete(withdrawn)
            except NotUnderstood as error:
                say(f"{path} was left as it is: {error}")
            except FileNotFoundError:  # a note that came before it has withdrawn it
                continue
        if strays:
            say(f"Entered {count(len(strays), 'image')} that the ledger lacked")

    def delete_expired(self, most: int = 200) -> int:
        """Delete the images and the patient's name of studies whose time is up; return how many studies.

        One that is on the worklist keeps them until it has been read.
        """
        ledger = self.site.ledger
        expired = is_past_its_time(self.site) & ~Study.waiting & Study.awaits_result_until.is_(None) & ~is_unread()
        with ledger.reading() as session:
            studies = dict(session.execute(select(Study.id, Study.uid).where(expired).limit(most)).all())
        for copy in self.site.root.glob("ledger.*.sqlite") if studies else ():  # first, or a kill would skip it
            forget_in_copy(copy, studies)
        sent_to = [name for name, each in self.site.settings.outboxes.items() if each.to]
        for number, uid in studies.items():
            with ledger.holding(uid), ledger.writing() as session:
                if not (study := session.scalar(select(Study).where(expired, Study.id == number))):
                    continue  # an image has come since
                if (folder := _study_folder(self.site, uid)).exists():
                    shutil.rmtree(folder)
                study.images_kept, study.patient_name, study.filed_under = False, "", None
                own = Delivery.report_id.in_(select(Report.id).where(Report.study_id == number))
                with_nowhere_to_go = update(Delivery).where(own, Delivery.destination.not_in(sent_to))
                session.execute(with_nowhere_to_go.values(content=None, due=None))  # these name the patient too
        ledger.forget(studies)
        if studies:
            say(f"Deleted the images and the patients' names of studies whose time was up: {len(studies):,}")
        return len(studies)

    def _take(self, arrival: _Arrival, caller: str) -> list[Path]:
        """Return the files that it withdraws."""
        if objection := self._why_none_reads(arrival):
            self._pass_over(arrival, caller, objection)
            return []
        with self.site.ledger.reading() as session:
            namesakes = session.execute(select(Instance, Study).join(Study).where(Instance.uid == arrival.uid)).all()
        own = [instance for instance, study in namesakes if study.uid == arrival.study]
        if any(instance.withdrawn for instance in own) and not self._comes_back(arrival, own):
            return []
        if (variant := self._variant(arrival, own)) is None:
            return []
        path = image_path(self.site, arrival.study, arrival.uid, variant)
        if not path.exists():
            self._check_room(path.parent, len(arrival.content))
        _write_durably(path, arrival.content)
        moved = [
            (study.uid, instance.uid)
            for instance, study in namesakes
            if study.uid != arrival.study and self._was_moved(arrival, instance, study)
        ]
        return self._enter(arrival, variant, caller, moved)

    def _why_none_reads(self, arrival: _Arrival) -> str:
        """Of a CT, say, which has hundreds of images; "" unless its modality alone rules out every bundle."""
        if not arrival.is_image or "Secondary Capture" in UID(arrival.sop_class).name:
            return ""
        header = Header(attributes={name: text(arrival.header, name) for name in ("Modality", "SOPClassUID")})
        objections = [rules.objection(header) if rules.values else "" for rules in self._modalities]
        return objections[0] if all(objections) else ""

    def _pass_over(self, arrival: _Arrival, caller: str, objection: str) -> None:
        """No file is kept. Its study gets one report that says so, or silence would look like an outage."""
        with self.site.ledger.reading() as session:
            images = select(Instance.id).join(Study).where(Study.uid == arrival.study, Instance.is_image)
            if session.scalar(images.limit(1)):
                return
        with self.site.ledger.writing() as session:
            study = self._study(session, arrival.study)
            instance = self._describe(self._instance(study, arrival.uid, 0), arrival, caller)
            instance.passed_over = objection
            self._name(study, arrival)
            study.reopen(time.time())
            with suppress(Exception):  # a parser raises every kind of error on a damaged value
                study.filed_under = pack_filing(arrival.header)

    def _comes_back(self, arrival: _Arrival, own: Sequence[Instance]) -> bool:
        """Whether a PACS has corrected a withdrawn image under its old UIDs. A mere copy of it stays withdrawn."""
        with self.site.ledger.reading() as session:
            filed_under = filing_header(session.get_one(Study, own[0].study_id))
        return has_other_number(filed_under, arrival.header)

    def _variant(self, arrival: _Arrival, own: Sequence[Instance]) -> int | None:
        """Which of the files under its UID it is to be. None if it has nothing to add to those.

        The same picture replaces itself, since its header may have been corrected, and a whole file replaces a damaged
        one. Another picture replaces nothing: the first may be the one with the finding. Nor is an image replaced
        that was answered and has been deleted since, as nothing tells whether this is the same picture.
        """
        paths = {each.variant: image_path(self.site, arrival.study, each.uid, each.variant) for each in own}
        for instance in (each for each in own if each.sha256 == arrival.sha256):
            return None if paths[instance.variant].is_file() else instance.variant
        if not own or not arrival.is_image:
            return 0
        answers = select(Answer.image).join(Report).where(Report.study_id == own[0].study_id, Report.current)
        with self.site.ledger.reading() as session:
            answered = {self.site.root / name for name in session.scalars(answers.where(Answer.status != REFUSED))}
        picture = _picture(arrival.content)
        for instance in own:
            stored, in_its_series = _picture(paths[instance.variant]), instance.series_uid == arrival.series
            if stored is not None and picture is None and in_its_series:
                return None
            is_damaged = stored is None and paths[instance.variant] not in answered
            if instance.withdrawn or (is_damaged and in_its_series) or _is_same_picture(stored, picture):
                return instance.variant
        return max(paths) + 1

    def _was_moved(self, arrival: _Arrival, instance: Instance, study: Study) -> bool:
        """Whether this image of another patient's study is the one that has come: some PACSs send no note of a move."""
        path = image_path(self.site, study.uid, instance.uid, instance.variant)
        try:
            is_another = has_other_number(read_header(path), arrival.header)
        except NotAnImage:
            return False
        return is_another and _is_same_picture(_picture(path), _picture(arrival.content))

    def _check_room(self, folder: Path, size: int) -> None:
        settings = self.site.settings
        if disk_is_full(self.site, size):
            raise NoRoom(f"the disk has under {settings.storage.least_free_megabytes:,} MB free")
        if folder.is_dir() and len(list(folder.iterdir())) >= settings.node.most_study_images:
            raise NotUnderstood(f"its study has {settings.node.most_study_images:,} objects already")

    def _enter(self, arrival: _Arrival, variant: int, caller: str, moved: Sequence[tuple[str, str]] = ()) -> list[Path]:
        now, answers = time.time(), answers_in_report(self.site.settings.products, arrival.header)
        rejected = rejected_by(arrival.header)
        with self.site.ledger.writing() as session:
            study = self._study(session, arrival.study)
            is_new, instance = not study.instances, self._instance(study, arrival.uid, variant)
            if instance.withdrawn and not caller:  # a kill came before its file was deleted
                return [image_path(self.site, study.uid, instance.uid, variant)]
            has_changed, study.images_kept = instance.sha256 != arrival.sha256, True
            self._describe(instance, arrival, caller)
            if arrival.is_image or is_new:
                self._name(study, arrival)
            has_images = any(each.is_image for each in study.instances)
            # A later document or key image of a study changes nothing, and a product's result awaits its images.
            if has_changed and (arrival.is_image or (has_images if answers else is_new and not rejected)):
                study.reopen(now)
                instance.arrival = study.arrivals
            study.last_received = now
            if answers and has_changed:
                session.flush()
                for answer in answers:
                    answer.study_id = study.id
                session.add_all(answers)
            return [path for uids in (*rejected, *moved) for path in self._withdraw(session, *uids)]

    def _withdraw(self, session: Session, study_uid: str, uid: str) -> list[Path]:
        """A note may come before the object that it takes back."""
        study = self._study(session, study_uid)
        own = [each for each in study.instances if each.uid == uid] or [self._instance(study, uid, 0)]
        came = [each for each in own if each.sha256 and not each.withdrawn]
        for instance in own:
            instance.withdrawn = True
        if came and any(each.is_image for each in study.instances):
            study.reopen(time.time())
        return [image_path(self.site, study.uid, uid, each.variant) for each in came]

    def _delete(self, withdrawn: Sequence[Path]) -> None:
        for path in withdrawn:
            path.unlink(missing_ok=True)

    def _study(self, session: Session, uid: str) -> Study:
        query = select(Study).where(Study.uid == uid).options(joinedload(Study.instances))
        if (study := session.scalars(query).unique().one_or_none()) is None:
            now, nobody = (
                time.time(),
                dict.fromkeys(("accession", "patient", "issuer", "patient_name", "description"), ""),
            )
            study = Study(uid=uid, first_received=now, last_received=now, draw=self._draw(uid), **nobody)
            study.arrivals, study.waiting, study.instances = 0, False, []
            session.add(study)
        return study

    def _instance(self, study: Study, uid: str, variant: int) -> Instance:
        instance = next((each for each in study.instances if (each.uid, each.variant) == (uid, variant)), None)
        if instance is None:
            unknown = dict.fromkeys(("series_uid", "sop_class", "sha256", "caller"), "")
            instance = Instance(uid=uid, variant=variant, is_image=False, received=time.time(), **unknown)
            study.instances.append(instance)
        return instance

    def _describe(self, instance: Instance, arrival: _Arrival, caller: str) -> Instance:
        instance.sha256, instance.is_image, instance.withdrawn = arrival.sha256, arrival.is_image, False
        instance.series_uid, instance.sop_class, instance.passed_over = arrival.series, arrival.sop_class, ""
        instance.caller, instance.received = caller, time.time()
        return instance

    def _name(self, study: Study, arrival: _Arrival) -> None:
        """Whom its earlier reports were filed under is kept, since they must be taken back if that was wrong."""
        if study.arrivals and not study.waiting and not study.filed_under:
            study.filed_under = pack_filing(filing_header(study))
        for column, value in facts_of(arrival.header).items():
            setattr(study, column, value)

    def _draw(self, study_uid: str) -> float:
        """Nobody without the key can tell or choose which studies are audited."""
        digest = hmac.digest(self._secret, b"audit " + study_uid.encode(errors="replace"), "sha256")
        return int.from_bytes(digest[:6], "big") / 2**48


def disk_is_full(site: Site, with_bytes: int = 0) -> bool:
    folder = images if (images := site.root / "images").exists() else site.root  # which may be a disk of its own
    return shutil.disk_usage(folder).free - with_bytes < site.settings.storage.least_free_megabytes * MEGABYTE


def _picture(file: Path | bytes) -> np.ndarray | None:
    """None if it is damaged, or has been deleted."""
    try:
        return read_image(file if isinstance(file, Path) else InMemory("", file), uploaded=True).pixels
    except UnreadableImage:
        return None


def _is_same_picture(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is not None and other is not None and np.array_equal(one, other)


def _study_folder(site: Site, study_uid: str) -> Path:
    name = _short_hash(study_uid)
    return site.root / "images" / name[:2] / name


def _short_hash(uid: str) -> str:
    return hashlib.sha256(uid.encode(errors="replace")).hexdigest()[:24]


def _write_durably(path: Path, content: bytes) -> None:
    """A file's name is safe only once its folder is synced too, and a new folder's once its parent is."""
    new_folders = [folder for folder in path.parents[:3] if not folder.exists()]
    write_bytes(path, content)
    if os.name != "posix":
        return
    for folder in (path.parent, *(new.parent for new in new_folders)):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
