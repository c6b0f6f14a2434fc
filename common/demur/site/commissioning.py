"""From blind reads to a bundle that is adapted to this site, certified on it, and live; and the record of that."""

import io
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from demur.anatomy.regions import Region
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.seen import KEY_LENGTH
from demur.evaluation.monitoring import STUDY_OUTCOME, monitoring_of
from demur.evaluation.verdicts import judge_error
from demur.imaging.geometry import Box
from demur.imaging.picture import Header, ImageSummary
from demur.inference.calibrating import fit_outputs
from demur.inference.predictor import RawOutput
from demur.network_outputs import NetworkOutputs
from demur.report.page import Section, Table, write_page
from demur.site.audits import audit_table
from demur.site.folder import Site, calibration_of, change_state, day_and_time, latest_change
from demur.site.schema import Answer, Change, Instance, Outputs, Read, Report, Study, Trial
from demur.system.console import SYNTHETIC_NOTICE, count
from demur.system.errors import DemurError
from demur.uncertainty.acceptance import AcceptanceRule
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.monitor import Cusum
from demur.uncertainty.statement import percent, statement
from demur.workflows.calibration import write_recalibrated

_OF_THE_NETWORK = ("answer", "features", "descriptor")


def pack(outputs: Sequence[RawOutput]) -> bytes:
    columns: dict[str, list] = {
        "image": [output.case.image for output in outputs],
        "instance": [output.instance for output in outputs],
        "doubt": [output.region.doubt for output in outputs],
        "empty": [output.region.empty for output in outputs],
        "device": [output.header.device for output in outputs],
        "signature": [output.image.signature for output in outputs],
        "head": [output.network.head for output in outputs],
    }
    for name in _OF_THE_NETWORK:
        if getattr(outputs[0].network, name) is not None:
            columns[name] = [getattr(output.network, name) for output in outputs]
    arrays: dict[str, Any] = {name: np.array(values) for name, values in columns.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # before NumPy 2.2, `allow_pickle=False` would be stored as one more array
    return buffer.getvalue()


def unpack(
    npz: bytes, patient: str, study: str, labels: Mapping[tuple[str, int], Mapping[str, int]]
) -> list[RawOutput]:
    """The outputs that have `labels`, which go by image and instance."""
    stored = dict(np.load(io.BytesIO(npz), allow_pickle=False))
    outputs = []
    for index, (image, instance) in enumerate(zip(stored["image"].tolist(), stored["instance"].tolist(), strict=True)):
        if own := labels.get((image, instance)):
            row = {name: values[index] for name, values in stored.items()}
            outputs.append(
                RawOutput(
                    Case(image, Path(image), own, patient, study),
                    instance,
                    Region(Box(0, 0, 0, 0), doubt=str(row["doubt"]), empty=bool(row["empty"])),
                    ImageSummary(Header(device=str(row["device"])), signature=row["signature"]),
                    NetworkOutputs(row["head"].item(), row["answer"], row.get("features"), row.get("descriptor")),
                )
            )
    return outputs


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


RECORD = "record.html"


def write_record(
    site: Site, earlier: Change, reports: Sequence[int], skipped: int, calibration: Calibration, by: str, path: Path
) -> None:
    """`reports` are the ids of those whose blind reads the `calibration` was fitted on."""
    with site.ledger.reading() as session:
        table = audit_table(session, Report.id.in_(reports))
        given = select(Read.reader, func.count()).where(Read.report_id.in_(reports), Read.blind).group_by(Read.reader)
        readers = dict(session.execute(given).all())
    promises = calibration_of(site.root, earlier).promises
    before = monitoring_of(table, [STUDY_OUTCOME], promises)
    error = before.total.error
    verdict = "It accepted none of them."
    if error.cases:
        verdict = (
            f"It accepted {before.total.accepted:.0%} of these studies, and {error.hits:,} of those {error.cases:,} "
            f"were wrong ({error.value:.1%}; 95% interval {error.low:.1%} to {error.high:.1%}). Its promise of "
            f"{percent(promises.max_error)} was {judge_error(error, promises.max_error).verdict}."
        )
    cusum, bundle = Cusum(calibration.promises.max_error), Bundle(site.root / earlier.folder)
    made = "adapted to" if calibration.adaptation else "fitted on"
    facts = [
        ("Model", f"{bundle.name} {bundle.metadata['version']}, weights {str(calibration.weights)[:12]}"),
        ("Calibration", f"{calibration.identifier}, {made} this site; it replaces {earlier.calibration}"),
        ("Studies", f"{len(reports):,}, dated {table.date.min()} to {table.date.max()}; {skipped:,} more were skipped"),
        ("Blind reads by", _counted(readers)),
        ("Devices", _counted({name or "not stated": tally.volume for name, tally in before.devices.items()})),
        ("The earlier calibration", verdict),
        (
            "Audit",
            f"{percent(site.settings.audit.share)} of all studies are read blind. The monitor suspends the model when "
            f"its sum reaches {cusum.threshold:.1f}. That is set to catch an error rate of {cusum.rate_to_catch:.0%}.",
        ),
    ]
    evidence = Section("The evidence", tables=[Table(["Fact", "Value"], facts)])
    lead = f"{by} put it into service on {day_and_time(time.time())}, after {count(len(reports), 'blind read')}."
    warnings = [SYNTHETIC_NOTICE] * (bundle.synthetic or site.is_synthetic)
    write_page(
        path, f"Commissioning record: {earlier.bundle}", lead, warnings, {}, overview=[evidence, _promise(calibration)]
    )


def _promise(calibration: Calibration) -> Section:
    """The statement, with a table for each of its headings."""
    tables: list[tuple[str, list[list[str]]]] = []
    remarks = []
    for line in statement(calibration):
        if line.endswith(":"):
            tables.append((line, []))
        elif line.startswith("- "):
            tables[-1][1].append([line.removeprefix("- ")])
        else:
            remarks.append(line)
    return Section("The promise", " ".join(remarks), tables=[Table([heading], rows) for heading, rows in tables])


def _counted(numbers: dict[str, int]) -> str:
    return "; ".join(f"{name} ({number:,})" for name, number in numbers.items())


def commission(
    site: Site, bundle: str, by: str, changes: Mapping[str, Any], dry_run: bool = False
) -> tuple[Calibration, Path | None]:
    """Adapt and certify on the blind reads of the present state, and go live; return the record's path too.

    Args:
        changes: replace the promises.
    """
    with site.ledger.reading() as session:
        earlier = latest_change(session, bundle)
        reads = blind_reads(session, earlier)
    given, needed = len(reads.reports), site.settings.audit.reads_to_commission
    if given < needed:
        since = " since it was suspended" if earlier.state == "suspended" else ""
        raise DemurError(
            f"{bundle} has {count(given, 'blind read')} of successive studies{since}, and needs {needed:,}; read "
            f"{needed - given:,} more on the worklist, or bring them in with `demur site import --blind`"
        )
    outputs = labelled_outputs(site, reads)
    calibration = fit_to_site(site, earlier, outputs, changes)
    if images_lacking(calibration) != 0:
        raise DemurError("\n".join([f"nothing can be certified, so {bundle} stays as it is:", *statement(calibration)]))
    if dry_run:
        return calibration, None

    place = f"commissioned/{bundle}-{earlier.id}-{calibration.identifier}"
    shutil.rmtree(site.root / place, ignore_errors=True)  # left by a command that was stopped before its entry
    served = Bundle(site.root / earlier.folder)
    write_recalibrated(served, site.root / place, calibration, len(outputs), 0, site.is_synthetic)
    write_record(site, earlier, reads.reports, reads.skipped, calibration, by, site.root / place / RECORD)
    evidence = f"Certified on {count(given, 'blind read')}, with {reads.skipped:,} skipped. Record: {place}/{RECORD}"
    with site.ledger.writing() as session:
        change_state(session, earlier, "live", by, evidence, place, calibration.identifier)
    return calibration, site.root / place / RECORD
