"""From blind reads to a bundle that is adapted to this site, certified on it, and live; and the record of that.

A test that is tried again after every read passes by luck sooner or later. So the looks are fixed beforehand: the first
at `reads_to_commission`, and each next at twice as many. They share `delta`, and each is kept in the ledger.
"""

import io
import itertools
import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session, aliased

from demur.anatomy.regions import Region
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.seen import among, key_of
from demur.evaluation.monitoring import STUDY_OUTCOME, monitoring_of
from demur.evaluation.verdicts import judge_error
from demur.imaging.geometry import Box
from demur.imaging.picture import Header, ImageSummary
from demur.inference.calibrating import calibrate_outputs
from demur.inference.predictor import RawOutput
from demur.network_outputs import NetworkOutputs
from demur.report.page import Section, Table, write_page
from demur.site.audits import audit_table
from demur.site.folder import Site, calibration_of, change_state, day_and_time, latest_change, write_product
from demur.site.schema import PERSON, Answer, Change, Instance, Look, Outputs, Read, Report, Study
from demur.site.spool import image_path
from demur.system.console import SYNTHETIC_NOTICE, count
from demur.system.errors import DemurError
from demur.uncertainty import Plan, Provenance
from demur.uncertainty.calibration import AcceptanceRule, Calibration, ClearRule
from demur.uncertainty.monitor import Cusum
from demur.uncertainty.statement import percent, statement
from demur.workflows.calibration import write_recalibrated

_OF_THE_NETWORK = ("answer", "features", "descriptor")


def pack(outputs: Sequence[RawOutput]) -> bytes:
    """A study's raw outputs as one NumPy archive, with all that a calibration needs of them. It holds no picture."""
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
            if outputs[0].mirror is not None:
                columns[f"mirror_{name}"] = [getattr(output.mirror, name) for output in outputs]
    arrays: dict[str, Any] = {name: np.array(values) for name, values in columns.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # before NumPy 2.2, `allow_pickle=False` would be stored as one more array
    return buffer.getvalue()


def unpack(
    npz: bytes, patient: str, study: str, labels: Mapping[tuple[str, int], Mapping[str, int]], mirrored: bool
) -> list[RawOutput]:
    """The outputs that have `labels`, which go by image and instance.

    Args:
        mirrored: whether the calibration that served takes the mean with the mirror image, so that outputs which
            are stored alone are that mean.
    """
    stored = dict(np.load(io.BytesIO(npz), allow_pickle=False))
    outputs = []
    for index, (image, instance) in enumerate(zip(stored["image"].tolist(), stored["instance"].tolist(), strict=True)):
        if own := labels.get((image, instance)):
            row = {name: values[index] for name, values in stored.items()}
            views = [
                NetworkOutputs(
                    row["head"].item(), row[f"{view}answer"], row.get(f"{view}features"), row.get(f"{view}descriptor")
                )
                for view in ("", "mirror_")
                if f"{view}answer" in row
            ]
            region = Region(Box(0, 0, 0, 0), doubt=str(row["doubt"]), empty=bool(row["empty"]))
            summary = ImageSummary(Header(device=str(row["device"])), signature=row["signature"])
            mirror = views[-1] if mirrored or len(views) > 1 else None
            outputs.append(
                RawOutput(Case(image, Path(image), own, patient, study), instance, region, summary, views[0], mirror)
            )
    return outputs


_MOST_SKIPPED = 0.1
_MOST_READS = 3000  # of a look, the latest ones; more would change little but the time that fitting takes


@dataclass(frozen=True)
class BlindReads:
    """The blind reads that may calibrate.

    Args:
        reports: their ids, in the order of arrival.
        skipped: the ids of the studies among them that were drawn too, but have no blind read.
        apart: how many further ones are left out, since too many studies around them were skipped.
    """

    reports: list[int]
    skipped: list[int]
    apart: int


@dataclass(frozen=True)
class Readiness:
    """Where a bundle stands on its way into service.

    Args:
        look: the latest, if there have been enough reads for one.
        more_reads: 0 when it can be commissioned. Otherwise those up to the first look that is likely to pass, or
            None if the model is too weak for any to help.
    """

    reads: BlindReads
    look: Look | None
    more_reads: int | None


def blind_reads(session: Session, change: Change) -> BlindReads:
    """Those of the best run of successive studies in this state, of which at most one in ten was skipped.

    Reads that were picked from a longer list may be of its easy cases, and would certify too much. And where some
    kinds of study were drawn more often than others, only those count that the lowest chance would have drawn too.
    A study of an earlier state stays that state's, even if a late image has given it a new report.
    """
    other = aliased(Report)
    is_older = exists().where(
        other.study_id == Report.study_id, other.bundle == change.bundle, other.change_id != change.id
    )
    in_state = (Report.change_id == change.id) & Report.current & ~is_older
    lowest_chance = session.scalar(select(func.min(Report.audit_chance)).where(in_state)) or 0
    drawn = select(Report.id, Report.audited).join(Study).where(in_state, Report.drawn, Study.draw < lowest_chance)
    rows = np.array(session.execute(drawn.order_by(Report.id)).all(), int).reshape(-1, 2)
    numbers, is_read = rows[:, 0], rows[:, 1] == 1
    # A skipped study costs what nine reads earn, so the run with the largest sum has at most a tenth skipped.
    earned = np.concatenate([[0], np.cumsum(np.where(is_read, 1, 1 - round(1 / _MOST_SKIPPED)))])
    end = int(np.argmax(earned - np.minimum.accumulate(earned)))
    start = int(np.argmin(earned[: end + 1]))
    run, own = is_read[start:end], numbers[start:end]
    return BlindReads(own[run].tolist(), own[~run].tolist(), int(is_read.sum() - run.sum()))


def look_sizes(first: int) -> Iterator[int]:
    """The number of reads at each look."""
    return (first * 2**number for number in itertools.count())


def readiness(site: Site, change: Change) -> Readiness:
    """If enough reads have come for a look that has not been taken, this takes it."""
    with site.ledger.reading() as session:
        reads, look = blind_reads(session, change), _latest_look(session, change)
    first, given = site.settings.audit.reads_to_commission, len(reads.reports)
    due = list(itertools.takewhile(lambda size: size <= given, look_sizes(first)))
    if len(due) > (look.number if look else 0):
        look = _take_look(site, change, len(due), reads.reports[: due[-1]][-_MOST_READS:], reads.skipped)
    if look is None:
        return Readiness(reads, None, first - given)
    if not look.more_reads:
        return Readiness(reads, look, look.more_reads)
    later = itertools.islice(look_sizes(first), look.number, None)
    return Readiness(reads, look, next(size for size in later if size >= len(look.reports) + look.more_reads) - given)


def _latest_look(session: Session, change: Change) -> Look | None:
    return session.scalar(select(Look).where(Look.change_id == change.id).order_by(Look.number.desc()).limit(1))


def _take_look(site: Site, change: Change, number: int, reports: list[int], skipped: Sequence[int]) -> Look:
    between = sum(reports[0] < report < reports[-1] for report in skipped)
    look = Look(change_id=change.id, number=number, at=time.time(), reports=reports, skipped=between)
    try:
        calibration, images = fit_to_site(site, change, look, {})
        more_images = images_lacking(calibration)
        look.more_reads = more_images and math.ceil(more_images * len(reports) / images)
    except DemurError:  # hardly any read has a label, or any image something to grade
        look.more_reads = len(reports)
    with site.ledger.writing() as session:
        if (taken := _latest_look(session, change)) and taken.number >= number:  # by another process meanwhile
            return taken
        session.add(look)
    return look


def _as_they_stand(session: Session, look: Look) -> list[int]:
    """The current reports of the look's studies. Since it was taken, the PACS may have withdrawn or corrected one."""
    then = aliased(Report)
    same = (then.study_id == Report.study_id) & (then.bundle == Report.bundle)
    return list(session.scalars(select(Report.id).join(then, same).where(then.id.in_(look.reports), Report.current)))


def labelled_outputs(site: Site, reports: Sequence[int], mirrored: bool = False) -> list[RawOutput]:
    labelled = select(Answer.image, Answer.instance, Answer.target, Answer.audit_label)
    stored = select(Outputs.npz, PERSON, Study.uid).select_from(Outputs).join(Report).join(Study)
    labels: dict[tuple[str, int], dict[str, int]] = {}
    with site.ledger.reading() as session:
        for image, instance, target, label in session.execute(labelled.where(Answer.report_id.in_(reports))):
            if label is not None:
                labels.setdefault((image, instance), {})[target] = label
        rows = session.execute(stored.where(Report.id.in_(reports)).order_by(Report.id))
        return [output for npz, patient, study in rows for output in unpack(npz, patient, study, labels, mirrored)]


def fit_to_site(site: Site, change: Change, look: Look, changes: Mapping[str, Any]) -> tuple[Calibration, int]:
    """What `demur calibrate --adapt` makes of the look's reads, and of how many images. `changes` replace promises.

    A product has no features to adapt by, nor have some wrapped models. Those only get thresholds.
    """
    earlier = calibration_of(site.root, change)
    with site.ledger.reading() as session:
        reports = _as_they_stand(session, look)
        files = select(Instance.sha256, Study.uid, Instance.uid, Instance.variant).select_from(Study).join(Instance)
        rows = session.execute(files.join(Report, Report.study_id == Study.id).where(Report.id.in_(look.reports)))
        digests = {image_path(site, study, uid, variant): digest for digest, study, uid, variant in rows}
    outputs, trained = labelled_outputs(site, reports, earlier.mirrored), earlier.seen.get("trained", [])
    keys = [key_of(digests[site.root / output.case.path], output.image.signature) for output in outputs]
    known = {output.case.person for output, seen in zip(outputs, among(keys, trained), strict=True) if seen}
    fair = [output for output in outputs if output.case.person not in known]

    seen = {"trained": trained, "calibrated": sorted(set(keys))}
    provenance = Provenance(earlier.weights, earlier.settings, seen, earlier=earlier)
    adapt = not site.product(change.bundle) and Bundle(site.root / change.folder).has_features
    plan = replace(Plan.of_options(adapt=adapt), look=look.number)
    calibration = calibrate_outputs(fair, earlier.questions, replace(earlier.promises, **changes), plan, provenance)
    return calibration, len(fair)


def images_lacking(calibration: Calibration) -> int | None:
    """0 if some answer or outcome is certified; otherwise the fewest labels that would probably certify one."""
    rules: list[AcceptanceRule | ClearRule] = [
        *(rule for fitted in calibration.targets for rule in fitted.rules),
        calibration.clear,
    ]
    if any(rule.threshold is not None for rule in rules):
        return 0
    shortfalls = [rule.shortfall for rule in rules if rule.shortfall and rule.shortfall.cause != "model"]
    return min((max(shortfall.more_images, 1) for shortfall in shortfalls), default=None)


RECORD = "record.html"


def write_record(site: Site, earlier: Change, look: Look, calibration: Calibration, by: str, path: Path) -> None:
    """One page: who decided, on which reads, and what is promised from now on."""
    reports, skipped = look.reports, look.skipped
    with site.ledger.reading() as session:
        table = audit_table(session, Report.id.in_(_as_they_stand(session, look)))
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
    """Adapt and certify on the reads of the present state's latest look, and go live; return the record's path too.

    Args:
        changes: replace the promises.
    """
    with site.ledger.reading() as session:
        earlier = latest_change(session, bundle)
    ready, first = readiness(site, earlier), site.settings.audit.reads_to_commission
    if (look := ready.look) is None:
        since = " since it was suspended" if earlier.state == "suspended" else ""
        raise DemurError(
            f"{bundle} has {count(len(ready.reads.reports), 'blind read')} of successive studies{since}, and needs "
            f"{first:,}; read {ready.more_reads:,} more on the worklist, or bring them in with "
            "`demur site import --blind`"
        )
    calibration, images = fit_to_site(site, earlier, look, changes)
    reads = count(len(look.reports), "blind read")
    if images_lacking(calibration) != 0:
        lines = [f"nothing can be certified on the {reads} of look {look.number}, so {bundle} stays as it is:"]
        raise DemurError(
            "\n".join([*lines, *statement(calibration), f"The next look is at {first * 2**look.number:,} reads."])
        )
    if dry_run:
        return calibration, None

    place = f"commissioned/{bundle}-{earlier.id}-{calibration.identifier}"
    shutil.rmtree(site.root / place, ignore_errors=True)  # left by a command that was stopped before its entry
    if product := site.product(bundle):
        write_product(site.root / place, product, calibration)
    else:
        served = Bundle(site.root / earlier.folder)
        write_recalibrated(served, site.root / place, calibration, images, site.is_synthetic)
    write_record(site, earlier, look, calibration, by, site.root / place / RECORD)
    evidence = f"Certified at look {look.number}, on {reads}, with {look.skipped:,} skipped. Record: {place}/{RECORD}"
    with site.ledger.writing() as session:
        change_state(session, earlier, "live", by, evidence, place, calibration.identifier)
    site.note_progress()
    return calibration, site.root / place / RECORD
