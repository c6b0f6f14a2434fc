"""The ledger's tables. Times are seconds since 1970. A change here needs a migration in `demur/migrations/ledger`."""

from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, ForeignKey, Index, MetaData, String, UniqueConstraint, case, false
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

State = Literal["shadow", "live", "suspended"]
BLIND = "blind"


class Base(DeclarativeBase):
    metadata = MetaData(  # SQLite can alter only constraints that have names
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[Any]: JSON, State: String}

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)


class Study(Base):
    """A study as it was received. Logs name it by its `id` alone.

    Args:
        patient, issuer: its Patient ID, and who gave that out. The two together are a person.
        draw: a keyed hash of the UID, from 0 to 1. The study is read blind if that is below the audit share.
        arrivals: how often its images have changed.
        waiting, waiting_since: whether it has images that no report covers yet, and since when.
        attempts: how often reading it has begun since then.
        awaits_result_until: when it is reported even though a product's result has not come.
        filed_under: the patient and study of its latest report, as `pack_filing` gives them. It goes with the images.
    """

    __tablename__ = "studies"

    uid: Mapped[str] = mapped_column(unique=True)
    accession: Mapped[str] = mapped_column(index=True)
    patient: Mapped[str] = mapped_column(index=True)
    patient_name: Mapped[str]
    description: Mapped[str]
    first_received: Mapped[float]
    last_received: Mapped[float]
    draw: Mapped[float]
    arrivals: Mapped[int] = mapped_column(default=0)
    waiting: Mapped[bool] = mapped_column(default=True, index=True)
    attempts: Mapped[int] = mapped_column(default=0)
    images_kept: Mapped[bool] = mapped_column(default=True)
    issuer: Mapped[str] = mapped_column(default="", server_default="")
    waiting_since: Mapped[float] = mapped_column(default=0.0, server_default="0")
    awaits_result_until: Mapped[float | None] = mapped_column(index=True)
    filed_under: Mapped[bytes | None]

    instances: Mapped[list["Instance"]] = relationship(order_by="Instance.id")

    __table_args__ = (Index(None, "images_kept", "last_received"),)

    def reopen(self, now: float) -> None:
        """Have it reported again, once it has gone quiet."""
        if not self.waiting:
            self.waiting_since = now
        self.waiting, self.attempts, self.arrivals, self.last_received = True, 0, self.arrivals + 1, now


PERSON = Study.patient + case(((Study.patient != "") & (Study.issuer != ""), "^^^" + Study.issuer), else_="")
"""Who a study is of, as HL7 writes a number with its issuer."""


class Instance(Base):
    """One DICOM object of a study.

    Args:
        variant: tells apart different pictures that came under one UID, from 0.
        arrival: its study's `arrivals` when it came, which orders the images whatever the clock does.
        withdrawn: whether the PACS has taken it back. It then decides nothing, even if it is sent again.
        passed_over: why it was not kept, if no bundle could ever read it.
    """

    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("study_id", "uid", "variant"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    uid: Mapped[str] = mapped_column(index=True)
    series_uid: Mapped[str]
    sop_class: Mapped[str]
    sha256: Mapped[str]
    is_image: Mapped[bool]
    caller: Mapped[str]
    received: Mapped[float]
    variant: Mapped[int] = mapped_column(default=0, server_default="0")
    arrival: Mapped[int] = mapped_column(default=0, server_default="0")
    withdrawn: Mapped[bool] = mapped_column(default=False, server_default=false())
    passed_over: Mapped[str] = mapped_column(default="", server_default="")


class ProductAnswer(Base):
    """What a product that Demur does not run said of one target. A later one for the same question replaces it.

    Args:
        study_id, source: the study and the UID of the report that had it. One from a table has neither.
        accession, patient: what one from a table goes by.
        made: when, by the report or else by this clock, as YYYYMMDDHHMMSS.
        version: of the product, where the report states it.
        side, image: the side and the UID of the image that it speaks of, where it names them.
        evidence: the UIDs of the images that the product was given, where the report lists them.
    """

    __tablename__ = "product_answers"

    product: Mapped[str]
    study_id: Mapped[int | None] = mapped_column(ForeignKey("studies.id"), index=True)
    source: Mapped[str] = mapped_column(default="")
    accession: Mapped[str] = mapped_column(default="", index=True)
    patient: Mapped[str] = mapped_column(default="")
    made: Mapped[str]
    version: Mapped[str] = mapped_column(default="")
    side: Mapped[str]
    image: Mapped[str] = mapped_column(default="")
    target: Mapped[str]
    probabilities: Mapped[list[Any]]
    evidence: Mapped[list[Any]] = mapped_column(default=list)


class Change(Base):
    """A bundle's change of state: who made it, when, with which calibration, and on what evidence.

    Args:
        folder: of the bundle that serves from now on, relative to the site.
        origin: the calibration of the bundle in `site.toml`, which all its commissioned ones are made from.
    """

    __tablename__ = "changes"

    bundle: Mapped[str] = mapped_column(index=True)
    state: Mapped[State]
    at: Mapped[float]
    by: Mapped[str]
    evidence: Mapped[str]
    folder: Mapped[str]
    calibration: Mapped[str]
    origin: Mapped[str]


class Report(Base):
    """What one bundle said of one study. After a late image, a new report becomes the `current` one.

    Args:
        change_id: the state that the bundle was in.
        digest: of the images and their answers. A study that is read again to the same end gets no new report.
        outcome, status, reason: as they were reported.
        threshold_outcome, threshold_status: what the thresholds alone decided, which audits test. They differ from
            those reported only for a void study.
        distance: of its first gradable image from the training images.
        new_device: whether it came from a device that was neither calibrated on nor audited.
        audit_chance, drawn: its chance of being drawn for a blind read, and whether it was.
        audited, audit_label: whether that read was given; and 1 if it found disease, 0 if none, -2 if it found the
            study ungradable, and null if it cannot say.
        to_read, recalled: whether it is on the worklist, and whether a suspension put it there.
        to_void: why the PACS is owed a report that declares this one void; "" if it is not.
        shown_as, rank: its outcome, or "blind" while that is hidden; and its place in the worklist.
        details: its "boxes", "warnings" and "regions", and the UIDs of all its "predecessors", the latest first.
    """

    __tablename__ = "reports"
    __table_args__ = (
        Index(None, "to_read", "rank"),
        Index(None, "current", "shown_as"),
        Index(None, "change_id", "drawn"),
        Index(None, "change_id", "device"),
    )

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    change_id: Mapped[int] = mapped_column(ForeignKey("changes.id"))
    bundle: Mapped[str]
    uid: Mapped[str]
    series_uid: Mapped[str]
    digest: Mapped[str]
    current: Mapped[bool] = mapped_column(default=True)
    at: Mapped[float]
    outcome: Mapped[str]
    status: Mapped[str]
    reason: Mapped[str]
    threshold_outcome: Mapped[str] = mapped_column(server_default="")
    threshold_status: Mapped[str] = mapped_column(server_default="")
    findings: Mapped[str]
    priority: Mapped[float | None]
    validated: Mapped[str]
    calibration: Mapped[str]
    device: Mapped[str]
    date: Mapped[str]
    distance: Mapped[float | None]
    new_device: Mapped[bool]
    audit_chance: Mapped[float]
    drawn: Mapped[bool]
    audited: Mapped[bool] = mapped_column(default=False)
    audit_label: Mapped[int | None]
    to_read: Mapped[bool]
    recalled: Mapped[bool] = mapped_column(default=False)
    shown_as: Mapped[str]
    rank: Mapped[float]
    details: Mapped[dict[str, Any]]
    to_void: Mapped[str] = mapped_column(default="", server_default="", index=True)

    study: Mapped[Study] = relationship()
    change: Mapped[Change] = relationship()
    answers: Mapped[list["Answer"]] = relationship(order_by="Answer.id")


class Answer(Base):
    """One row of the results table. `image` is the file's path in the site's folder.

    Args:
        label: from the latest read.
        audit_label: from the blind read of a study that was drawn. Only these calibrate and audit. It is -2 where
            the reader could not judge the image.
        row: every column of the results table.
    """

    __tablename__ = "answers"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), index=True)
    image: Mapped[str]
    instance: Mapped[int]
    side: Mapped[str]
    target: Mapped[str]
    status: Mapped[str]
    prediction: Mapped[int | None]
    label: Mapped[int | None]
    audit_label: Mapped[int | None]
    row: Mapped[dict[str, Any]]


class Outputs(Base):
    """The network's raw outputs for a study that was drawn, so that commissioning needs no images."""

    __tablename__ = "outputs"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), unique=True)
    npz: Mapped[bytes]


class Read(Base):
    """A person's answers for a study. A later read corrects it, but none is ever changed or deleted.

    Args:
        blind: whether the model's answer was out of view.
        source: "page", "import", or "second opinion" for one that changed nothing.
        labels: each as [image, instance, target, class]. The class is null for "cannot be judged".
    """

    __tablename__ = "reads"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), index=True)
    reader: Mapped[str]
    at: Mapped[float]
    blind: Mapped[bool]
    source: Mapped[str]
    labels: Mapped[list[Any]]

    report: Mapped[Report] = relationship()


class Delivery(Base):
    """A DICOM object for the PACS. It is stored with its report in one transaction, and let go once it was taken.

    Args:
        destination: its name in the settings; "" for `send_to`.
        kind, series_uid: what a rejection note needs of it; "" where they were not kept.
        due: when to try next; null once there is nothing more to do.
    """

    __tablename__ = "deliveries"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), index=True)
    uid: Mapped[str]
    due: Mapped[float | None] = mapped_column(index=True)
    attempts: Mapped[int] = mapped_column(default=0)
    error: Mapped[str] = mapped_column(default="")
    sent_at: Mapped[float | None]
    sent_to: Mapped[str] = mapped_column(default="")
    content: Mapped[bytes | None] = mapped_column(deferred=True)
    destination: Mapped[str] = mapped_column(default="", server_default="")
    kind: Mapped[str] = mapped_column(server_default="")
    series_uid: Mapped[str] = mapped_column(server_default="")


class AuditedDevice(Base):
    """A device that came after commissioning, and whose audits have since shown that the promise holds on it."""

    __tablename__ = "audited_devices"

    change_id: Mapped[int] = mapped_column(ForeignKey("changes.id"))
    device: Mapped[str]
    at: Mapped[float]
    audits: Mapped[int]


class Look(Base):
    """One of the tests, fixed beforehand, of whether a state's blind reads certify the bundle. It is taken once.

    Args:
        number: from 1. Each has twice the reads of the one before, and half of its share of `delta`.
        reports: the ids of those whose reads it is taken on.
        skipped: the studies among them that were drawn too, but had no blind read.
        more_reads: 0 if it certifies something; else about how many more would, or null if none would help.
    """

    __tablename__ = "looks"
    __table_args__ = (UniqueConstraint("change_id", "number"),)

    change_id: Mapped[int] = mapped_column(ForeignKey("changes.id"))
    number: Mapped[int]
    at: Mapped[float]
    reports: Mapped[list[Any]]
    skipped: Mapped[int]
    more_reads: Mapped[int | None]


class Account(Base):
    """A reader who may sign in. One who was removed has no hash, and keeps the site closed to strangers."""

    __tablename__ = "accounts"

    name: Mapped[str] = mapped_column(unique=True)
    password_hash: Mapped[str]


class Visit(Base):
    """A reader's session, which every node knows.

    Args:
        key: the hash of its cookie.
        token: what the page must send with each change, which another site's page cannot know.
        active: when the reader last did something.
    """

    __tablename__ = "visits"

    key: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    token: Mapped[str]
    since: Mapped[float]
    active: Mapped[float]


class AccessEntry(Base):
    """A line of the log of who signed in, and who saw which study. None is ever changed or deleted."""

    __tablename__ = "access_log"

    at: Mapped[float]
    who: Mapped[str]
    action: Mapped[str]
    address: Mapped[str]
    study_id: Mapped[int | None] = mapped_column(ForeignKey("studies.id"), index=True)
