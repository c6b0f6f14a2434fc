"""Which blind reads may calibrate, what a calibration on them gives, and how many more are needed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.data.seen import KEY_LENGTH
from demur.inference.calibrating import fit_outputs
from demur.inference.predictor import RawOutput
from demur.site.folder import Site
from demur.site.schema import Answer, Change, Instance, Outputs, Report, Study, Trial
from demur.site.states import calibration_of
from demur.site.stored_outputs import unpack
from demur.system.errors import DemurError
from demur.uncertainty.acceptance import AcceptanceRule
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.clearing import ClearRule

_MOST_SKIPPED = 0.1
_MOST_READS = 3000  # the latest ones; more would change little but the time that fitting takes


@dataclass(frozen=True)
class BlindReads:
    """The blind reads that may calibrate.

    Args:
        reports: their ids, in the order of arrival.
        skipped: the studies among them that were drawn too, but have no blind read.
        apart: further blind reads, which are left out since too many studies around them were skipped.
    """

    reports: list[int]
    skipped: int
    apart: int


@dataclass(frozen=True)
class Readiness:
    """`more_reads` is 0 when the bundle can be commissioned, and None if the model is too weak for any to help."""

    reads: BlindReads
    more_reads: int | None


def blind_reads(session: Session, change: Change) -> BlindReads:
    """Those of the best run of successive studies in this state, of which at most one in ten was skipped.

    Reads that were picked from a longer list may be of its easy cases, and would certify too much.
    """
    drawn = select(Report.id, Report.audited).where(Report.change_id == change.id, Report.drawn, Report.current)
    rows = np.array(session.execute(drawn.order_by(Report.id)).all(), int).reshape(-1, 2)
    numbers, is_read = rows[:, 0], rows[:, 1] == 1
    # A skipped study costs what nine reads earn, so the run with the largest sum has at most a tenth skipped.
    earned = np.concatenate([[0], np.cumsum(np.where(is_read, 1, 1 - round(1 / _MOST_SKIPPED)))])
    end = int(np.argmax(earned - np.minimum.accumulate(earned)))
    start = int(np.argmin(earned[: end + 1]))
    run = is_read[start:end]
    return BlindReads(
        numbers[start:end][run].tolist()[-_MOST_READS:], int((~run).sum()), int(is_read.sum() - run.sum())
    )


def readiness(site: Site, change: Change) -> Readiness:
    """Once there are enough reads to try, this makes a trial calibration, which the ledger remembers."""
    with site.ledger.reading() as session:
        reads = blind_reads(session, change)
        given = len(reads.reports)
        trial = session.scalar(select(Trial).where(Trial.change_id == change.id, Trial.reads == given))
    if given < site.settings.audit.reads_to_commission:
        return Readiness(reads, site.settings.audit.reads_to_commission - given)
    if trial is None:
        outputs = labelled_outputs(site, reads)
        try:
            more_images = images_lacking(fit_to_site(site, change, outputs, {}))
            more_reads = more_images and math.ceil(more_images * given / len(outputs))
        except DemurError:  # hardly any read has a label, or any image something to grade
            more_reads = site.settings.audit.reads_to_commission
        with site.ledger.writing() as session:
            session.add(trial := Trial(change_id=change.id, reads=given, more_reads=more_reads))
    return Readiness(reads, trial.more_reads)


def labelled_outputs(site: Site, reads: BlindReads) -> list[RawOutput]:
    labelled = select(Answer.image, Answer.instance, Answer.target, Answer.audit_label)
    stored = select(Outputs.npz, Study.patient, Study.uid).select_from(Outputs).join(Report).join(Study)
    labels: dict[tuple[str, int], dict[str, int]] = {}
    with site.ledger.reading() as session:
        for image, instance, target, label in session.execute(labelled.where(Answer.report_id.in_(reads.reports))):
            if label is not None:
                labels.setdefault((image, instance), {})[target] = label
        rows = session.execute(stored.where(Report.id.in_(reads.reports)).order_by(Report.id))
        return [output for npz, patient, study in rows for output in unpack(npz, patient, study, labels)]


def fit_to_site(site: Site, change: Change, outputs: Sequence[RawOutput], changes: Mapping[str, Any]) -> Calibration:
    earlier = calibration_of(site.root, change)
    targets, promises = [fitted.target for fitted in earlier.targets], replace(earlier.promises, **changes)
    calibration = fit_outputs(outputs, targets, promises, adapt=True, earlier=earlier)
    with site.ledger.reading() as session:
        studies = {output.case.study for output in outputs}
        hashes = session.scalars(select(Instance.sha256).join(Study).where(Study.uid.in_(studies)))
        seen = {"trained": earlier.seen.get("trained", []), "calibrated": sorted(h[:KEY_LENGTH] for h in hashes)}
    return replace(calibration, weights=earlier.weights, settings=earlier.settings, seen=seen)


def images_lacking(calibration: Calibration) -> int | None:
    """0 if some answer or outcome is certified; otherwise the fewest labels that would probably certify one."""
    rules: list[AcceptanceRule | ClearRule] = [
        *(rule for fitted in calibration.targets for rule in fitted.rules),
        *filter(None, [calibration.clear]),
    ]
    if any(rule.threshold is not None for rule in rules):
        return 0
    shortfalls = [rule.shortfall for rule in rules if rule.shortfall and rule.shortfall.cause != "model"]
    return min((max(shortfall.more_images, 1) for shortfall in shortfalls), default=None)
